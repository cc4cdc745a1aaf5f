"""The reference outputs that a bundle must reproduce, which sentence-transformers computes in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from sentence_transformers import SentenceTransformer

from vecpact.contract.probes import ROLES, SHORT_TEXTS, Probe, Role
from vecpact.contract.vectors import Vectors, validate_and_normalize
from vecpact.serving.batching import Batch, pad_batch
from vecpact.serving.parity import MAX_BATCHED_PROBE_TOKENS
from vecpact.serving.preprocessing import TextPreprocessor

_ODD_SHAPES = ((1, 1), (1, 3), (5, 17), (3, 512))  # (batch size, length); the token limit also caps each length
_TOKENS_OVER_LIMIT = 8
_LONG_PROBE_SOURCE = (
    "The harbour froze early that winter, and the ferry stayed at its mooring until March. Engineers measured the ice "
    "each morning, wrote 14 figures in a ledger, and argued about salt. Meanwhile a baker on the hill tried rye, "
    "honey and caraway; her bread sold out by nine. Did anyone expect the comet? Children drew it in chalk, while the "
    "council debated a new bridge, taxes on timber, and whether the library should lend telescopes."
)


@dataclass(frozen=True, eq=False)
class ReferenceOutput:
    """The inputs of a graph and their expected output.

    Attributes:
        batch: The inputs.
        vectors: The expected vector of each row. It need not be normalized.
    """

    batch: Batch
    vectors: Vectors


def compute_probes(model: SentenceTransformer, preprocessor: TextPreprocessor, dimension: int) -> tuple[Probe, ...]:
    """Embed the short and the long probe texts in each role, one text at a time.

    Args:
        model: The reference model. Its token limit is set to that of `preprocessor`.
        preprocessor: The bundle's preprocessor, which has the prompts.
        dimension: The dimension that the vectors are truncated to.
    """
    model.max_seq_length = preprocessor.max_tokens
    probes = []
    for role in ROLES:
        for text in (*SHORT_TEXTS, *_build_long_texts(preprocessor, role)):
            probes.append(_compute_probe(model, preprocessor, text, role, dimension))
    return tuple(probes)


def compute_odd_shape_references(
    model: SentenceTransformer, preprocessor: TextPreprocessor, probes: Sequence[Probe]
) -> list[ReferenceOutput]:
    """Run the model on shapes that real texts may never have. A graph with a constant traced size fails on them.

    Args:
        model: The reference model.
        preprocessor: The bundle's preprocessor.
        probes: The bundle's probes. The long ones supply the token ids.
    """
    source_ids = []
    for probe in probes:
        if probe.is_long:
            source_ids += probe.token_ids
    token_ids = cycle(source_ids)
    dimension = len(probes[0].vector)
    prompt_length = None if preprocessor.prompt_lengths is None else 0  # these rows have no prompt

    references = []
    for batch_size, max_length in _ODD_SHAPES:
        length = min(max_length, preprocessor.max_tokens)
        rows = [list(islice(token_ids, length)) for _ in range(batch_size)]
        features = {name: torch.from_numpy(array) for name, array in pad_batch(rows).items()}
        with torch.inference_mode():
            vectors = model(features)["sentence_embedding"]
        references.append(ReferenceOutput(pad_batch(rows, prompt_length), vectors[:, :dimension].numpy()))
    return references


def _compute_probe(
    model: SentenceTransformer, preprocessor: TextPreprocessor, text: str, role: Role, dimension: int
) -> Probe:
    model_input = text
    if preprocessor.processor.truncation_keeps_prompt and preprocessor.tokenize([text], role)[0].is_truncated:
        # sentence-transformers would remove the prompt when it truncates on the left.
        model_input = preprocessor.truncate_text(text, role, keep_end=True)

    prompt = preprocessor.get_prompt(role)
    token_ids = model.preprocess([model_input], prompt=prompt, task=role)["input_ids"][0].tolist()
    encode = model.encode_query if role == "query" else model.encode_document
    vectors = encode([model_input], prompt=prompt, truncate_dim=dimension, show_progress_bar=False)
    return Probe(text, role, token_ids, validate_and_normalize(vectors, dimension)[0], is_long=text not in SHORT_TEXTS)


def _build_long_texts(preprocessor: TextPreprocessor, role: Role) -> list[str]:
    """Return texts of about a third of the token limit, just under the limit, and over it.

    A text of thousands of tokens takes a minute on a CPU. If the limit is high, only one document exceeds it, and the
    other texts stay near the size of the usual attention windows.
    """
    capped_limit = min(preprocessor.max_tokens, MAX_BATCHED_PROBE_TOKENS)
    available_tokens = capped_limit - preprocessor.count_tokens([preprocessor.get_prompt(role)])[0]
    token_counts = [available_tokens // 3, available_tokens - 1]
    if role == "document" or capped_limit == preprocessor.max_tokens:
        token_counts.append(preprocessor.max_tokens + _TOKENS_OVER_LIMIT)

    source_text = " ".join(islice(cycle(_LONG_PROBE_SOURCE.split()), 2 * preprocessor.max_tokens))
    token_starts = preprocessor.get_token_starts(source_text)
    texts = []
    for token_count in token_counts:
        end_token = min(max(1, token_count), len(token_starts) - 1)
        texts.append(source_text[: token_starts[end_token]].strip())
    return texts
