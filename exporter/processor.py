"""The tokenizer that the reference model uses, and the record of how a text becomes one pooled vector."""

import json
import logging
from pathlib import Path

from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import compute_revision
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import SHORT_TEXTS
from vecpact.contract.records import PoolingMode, ProcessorRecord
from vecpact.serving.modeling.checkpoint import get_base_transformer, get_pooling_module
from vecpact.serving.preprocessing import find_special_token_ids

logger = logging.getLogger("vecpact")

_DEFAULT_MAX_TOKENS = 8192


def extract_tokenizer(model: SentenceTransformer, directory: Path) -> Tokenizer:
    """Return a copy of the tokenizer that `model` uses, without padding or truncation.

    transformers applies settings from other files on top of tokenizer.json, so that file can differ from the result.

    Args:
        model: The loaded checkpoint.
        directory: Its directory.

    Raises:
        InputError: If the tokenizer has no implementation in the `tokenizers` library.
    """
    if not hasattr(model.tokenizer, "backend_tokenizer"):
        raise InputError(f"{directory} has a tokenizer that runs only in Python. Convert it to a tokenizer.json.")
    tokenizer = Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str())
    _disable_padding_and_truncation(tokenizer)

    tokenizer_path = directory / "tokenizer.json"
    if tokenizer_path.is_file():
        _warn_if_file_differs(tokenizer, tokenizer_path)
    return tokenizer


def build_processor_record(model: SentenceTransformer, tokenizer: Tokenizer, max_tokens: int | None) -> ProcessorRecord:
    """Describe the tokenization, truncation and pooling of a model.

    Args:
        model: The loaded checkpoint.
        tokenizer: The result of `extract_tokenizer`.
        max_tokens: The requested token limit, or None for the model's.

    Raises:
        InputError: If `max_tokens` exceeds the model's number of positions.
    """
    config = json.loads(tokenizer.to_str())
    prefix_token_ids, suffix_token_ids = find_special_token_ids(tokenizer)
    pooling_module = get_pooling_module(model)
    pooling_mode = pooling_module.pooling_mode
    pooling_modes = [pooling_mode] if isinstance(pooling_mode, str) else pooling_mode

    return ProcessorRecord(
        max_tokens=_resolve_max_tokens(model, max_tokens),
        prefix_token_ids=prefix_token_ids,
        suffix_token_ids=suffix_token_ids,
        truncation_side=model.tokenizer.truncation_side,
        pooling=tuple(map(PoolingMode, pooling_modes)),
        include_prompt=pooling_module.include_prompt,
        vocabulary_hash=compute_revision(_remove_unset_options([config["model"], config["added_tokens"]])),
        normalizer_hash=compute_revision(_remove_unset_options(config["normalizer"])),
        pre_tokenizer_hash=compute_revision(_remove_unset_options(config["pre_tokenizer"])),
    )


def _disable_padding_and_truncation(tokenizer: Tokenizer) -> None:
    tokenizer.no_padding()
    tokenizer.no_truncation()


def _warn_if_file_differs(tokenizer: Tokenizer, tokenizer_path: Path) -> None:
    file_tokenizer = Tokenizer.from_file(str(tokenizer_path))
    _disable_padding_and_truncation(file_tokenizer)

    differing_texts = [text for text in SHORT_TEXTS if file_tokenizer.encode(text).ids != tokenizer.encode(text).ids]
    if differing_texts:
        logger.warning(
            "the checkpoint's tokenizer.json disagrees with the tokenizer that sentence-transformers builds on %d of "
            "%d probe texts, such as %r. The bundle uses the tokenizer of sentence-transformers.",
            len(differing_texts),
            len(SHORT_TEXTS),
            differing_texts[0],
        )


def _resolve_max_tokens(model: SentenceTransformer, requested: int | None) -> int:
    position_count = _count_positions(model)
    if requested is None:
        return min(int(model.max_seq_length or position_count), position_count, _DEFAULT_MAX_TOKENS)
    if requested > position_count:
        raise InputError(
            f"{format_parameter('max_tokens')} is {requested}, but this model has position embeddings for "
            f"{position_count} tokens. Choose at most {position_count}."
        )
    return requested


def _count_positions(model: SentenceTransformer) -> int:
    transformer = get_base_transformer(model)
    config = transformer.config.get_text_config()
    position_count: int = getattr(config, "max_position_embeddings", None) or _DEFAULT_MAX_TOKENS

    embeddings = getattr(transformer, "embeddings", None)
    position_table = getattr(embeddings, "position_embeddings", None)
    padding_index = getattr(position_table, "padding_idx", None)
    if padding_index is not None:  # RoBERTa's positions start after its padding index
        position_count -= padding_index + 1
    return position_count


def _remove_unset_options(value: object) -> object:
    """Remove null and false options from JSON, so that one that `tokenizers` adds does not change the fingerprint."""
    if isinstance(value, list):
        return [_remove_unset_options(item) for item in value]
    if isinstance(value, dict):
        return {key: _remove_unset_options(item) for key, item in value.items() if _is_set(key, item)}
    return value


def _is_set(key: str, value: object) -> bool:
    if key == "strip_accents":  # null means "the same as lowercase", so false is a setting of its own
        return value is not None
    return value is not None and value is not False
