"""The texts and batches on which a dtype is calibrated and evaluated."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from vecpact.contract.dtypes import Dtype
from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import ROLES, Role
from vecpact.serving.batching import Batch
from vecpact.serving.bundle import Bundle
from vecpact.serving.parity import MAX_BATCHED_PROBE_TOKENS
from vecpact.serving.preprocessing import TextPreprocessor, encode_text

_MIN_TEXTS = 64
_MAX_SELECTED_TEXTS = 256
_MAX_READ_TEXTS = 100_000
_MAX_TEXT_CHARACTERS = 20_000
_RANDOM_TEXT_COUNT = 400
_RANDOM_TEXT_LENGTHS = (1, 2, 4, 8, 16, 32, 64)  # in tokens
_TOKEN_ID_SKEW = 3  # an exponent that favors low token ids, which are the frequent tokens
_SEED = 0


@dataclass(frozen=True)
class CalibrationBatches:
    """Batches of one text each.

    Attributes:
        measured: The batches on which activations are measured: half of the user's texts, the probes, and for w8a8
            also random tokens.
        held_out: The other half of the user's texts, on which the result is evaluated.
    """

    measured: list[Batch]
    held_out: list[Batch]


def select_calibration_texts(texts: Iterable[str] | None, dtype: str) -> list[str]:
    """Return a reproducible sample of the distinct, non-blank `texts`.

    Args:
        texts: The user's calibration texts, if any. Only the first 100,000 are read.
        dtype: The dtype of the export. Only int8 requires texts.

    Raises:
        InputError: If a text is not valid Unicode, or there are too few texts.
    """
    if texts is None and dtype != Dtype.INT8:
        return []

    distinct_texts = _read_distinct_texts(texts or ())
    if len(distinct_texts) < _MIN_TEXTS:
        raise InputError(
            f"{dtype} needs at least {_MIN_TEXTS} distinct texts that resemble your documents, but got "
            f"{len(distinct_texts)}. Pass them with {format_parameter('calibration')}."
        )
    return random.Random(_SEED).sample(distinct_texts, min(_MAX_SELECTED_TEXTS, len(distinct_texts)))


def build_calibration_batches(
    bundle: Bundle, preprocessor: TextPreprocessor, texts: Sequence[str], vocabulary_size: int
) -> CalibrationBatches:
    """Tokenize the calibration inputs, and split them into measured and held-out batches.

    Args:
        bundle: The bundle that is being exported, with its probes.
        preprocessor: The bundle's preprocessor.
        texts: The result of `select_calibration_texts`.
        vocabulary_size: The number of token ids that the model has embeddings for.
    """

    def build_batch(token_ids: list[int], role: Role) -> Batch:
        return preprocessor.build_batch([token_ids[:MAX_BATCHED_PROBE_TOKENS]], role)

    batches = [build_batch(text.token_ids, "document") for text in preprocessor.tokenize(texts, "document")]
    batches += [build_batch(probe.token_ids, probe.role) for probe in bundle.probes]
    if bundle.manifest.default_dtype == Dtype.W8A8:
        random_texts = _generate_random_tokens(preprocessor, vocabulary_size)
        batches += [build_batch(token_ids, role) for token_ids, role in random_texts]

    held_out_count = len(texts) // 2
    return CalibrationBatches(measured=batches[held_out_count:], held_out=batches[:held_out_count])


def _read_distinct_texts(texts: Iterable[str]) -> list[str]:
    distinct_texts = []
    seen_texts = set()
    for text in islice(texts, _MAX_READ_TEXTS):
        is_blank = not encode_text(text, "a calibration text").strip()
        truncated_text = text[:_MAX_TEXT_CHARACTERS]
        if not is_blank and truncated_text not in seen_texts:
            seen_texts.add(truncated_text)
            distinct_texts.append(truncated_text)
    return distinct_texts


def _generate_random_tokens(preprocessor: TextPreprocessor, vocabulary_size: int) -> Iterator[tuple[list[int], Role]]:
    """Yield each prompt followed by random tokens. Their activations show which channels are correlated."""
    rng = random.Random(_SEED)
    for index in range(_RANDOM_TEXT_COUNT):
        role = ROLES[index % len(ROLES)]
        prompt_ids = preprocessor.tokenize([""], role)[0].token_ids  # with the special tokens
        max_length = preprocessor.max_tokens - len(prompt_ids)
        length = min(_RANDOM_TEXT_LENGTHS[index % len(_RANDOM_TEXT_LENGTHS)], max_length)
        random_ids = [int(vocabulary_size * rng.random() ** _TOKEN_ID_SKEW) for _ in range(length)]

        suffix_start = len(prompt_ids) - len(preprocessor.processor.suffix_token_ids)
        yield prompt_ids[:suffix_start] + random_ids + prompt_ids[suffix_start:], role
