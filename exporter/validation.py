"""Checks for faults that parity cannot detect, because the reference loads the checkpoint in the same wrong way."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import SHORT_TEXTS, Probe
from vecpact.serving.modeling.checkpoint import get_base_transformer
from vecpact.serving.modeling.custom_code import is_custom_model, read_config
from vecpact.serving.preprocessing import find_special_token_ids
from vecpact.serving.vocabulary import VocabularyChecker

# Embedding tables are padded to a multiple of 128 rows, and large ones reserve up to 2% for new tokens.
_MAX_PADDING_ROWS = 127
_MAX_RESERVED_FRACTION = 0.02

# transformers 4 rebuilt the post-processor of these tokenizer classes from add_bos_token and add_eos_token.
_CONFIGURABLE_TOKENIZERS = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")

_NORM_TOLERANCE = 1e-3  # the relative difference up to which two vectors have the same norm
_VECTOR_TOLERANCE = 1e-6  # the absolute difference below which two vectors are the same
_TOKENIZER_ADVICE = "Copy the tokenizer files of the model that it was trained from into the checkpoint."


def check_tokenizer(model: SentenceTransformer, tokenizer: Tokenizer, directory: Path) -> int | None:
    """Refuse a tokenizer that the model cannot have been trained with.

    Args:
        model: The loaded checkpoint.
        tokenizer: Its tokenizer.
        directory: Its directory.

    Returns:
        The number of rows in the embedding table if the padding token or a media token is beyond it, or else None.

    Raises:
        InputError: If the tokenizer does not fit the embedding table, recognizes no probe text, or ignores the
            checkpoint's settings for special tokens.
    """
    embedding_table = get_base_transformer(model).get_input_embeddings().weight
    assert isinstance(embedding_table, torch.Tensor)
    row_count = len(embedding_table)
    vocabulary = tokenizer.get_vocab()
    prefix_token_ids, suffix_token_ids = find_special_token_ids(tokenizer)

    # A text has a padding or media token only if it spells that token out, so these need no embedding.
    placeholder_tokens = set(model.tokenizer.special_tokens_map.values())
    text_token_ids = [token_id for token, token_id in vocabulary.items() if token not in placeholder_tokens]
    max_token_id = max([*text_token_ids, *prefix_token_ids, *suffix_token_ids])
    if max_token_id >= row_count:
        token = format_value(tokenizer.id_to_token(max_token_id))
        raise InputError(
            f"the tokenizer of {directory} has token id {max_token_id} ({token}), but the model embeds only ids below "
            f"{row_count}. {_TOKENIZER_ADVICE}"
        )

    max_unused_rows = max(min(_MAX_PADDING_ROWS, row_count // 2), _MAX_RESERVED_FRACTION * row_count)
    if row_count - len(vocabulary) > max_unused_rows:
        raise InputError(
            f"the tokenizer of {directory} has {len(vocabulary)} tokens, but the model was trained with {row_count}, "
            f"so its tokenizer files are missing or belong to another model. {_TOKENIZER_ADVICE}"
        )

    if len(VocabularyChecker(tokenizer).find_unknown_texts(SHORT_TEXTS)) == len(SHORT_TEXTS):
        raise InputError(f"the tokenizer of {directory} reads every probe text as unknown tokens. {_TOKENIZER_ADVICE}")

    _check_special_token_setting(directory, "add_bos_token", model.tokenizer.bos_token_id, prefix_token_ids)
    _check_special_token_setting(directory, "add_eos_token", model.tokenizer.eos_token_id, suffix_token_ids)
    return row_count if max(vocabulary.values()) >= row_count else None


def check_model_settings(model: SentenceTransformer, directory: Path) -> None:
    """Raise InputError if the checkpoint's config describes a model that the loaded class does not implement."""
    transformer = get_base_transformer(model)
    if not is_custom_model(transformer):
        _check_position_embeddings(transformer, directory)
        _check_attention_direction(transformer, directory)


def check_similarity(model: SentenceTransformer, directory: Path) -> None:
    """Raise InputError if the model's ranking depends on the norms of its vectors, which the contract normalizes."""
    similarity = model.similarity_fn_name
    if similarity == "cosine":
        return

    norms = np.linalg.norm(model.encode(list(SHORT_TEXTS), show_progress_bar=False), axis=1)
    if similarity == "manhattan" or not np.allclose(norms, norms[0], rtol=_NORM_TOLERANCE):
        raise InputError(
            f"{directory} was trained for {similarity} similarity, but vecpact compares normalized vectors by cosine "
            "similarity, which ranks its results differently. Choose a model that was trained for cosine similarity, "
            f"or export this one with {format_parameter('normalize', True)} and measure it with `vecpact eval`."
        )


def check_probes_differ(probes: Sequence[Probe], directory: Path) -> None:
    """Raise InputError if the model gives every text the same vector."""
    vectors = np.stack([probe.vector for probe in probes if probe.role == "document" and not probe.is_long])
    if np.abs(vectors - vectors[0]).max() < _VECTOR_TOLERANCE:
        raise InputError(
            f"{directory} gives the same vector for every probe text. Check its weights and its pooling. In a causal "
            f"model, the first token does not attend to the text, so it needs {format_parameter('pooling')} set to "
            "lasttoken or mean."
        )


def _check_special_token_setting(directory: Path, setting: str, token_id: int | None, added_ids: Sequence[int]) -> None:
    """Refuse an add_bos_token or add_eos_token that contradicts tokenizer.json, because transformers 5 ignores it."""
    config = read_config(directory, "tokenizer_config.json")
    declared_value = config.get(setting)
    is_configurable = str(config.get("tokenizer_class")).startswith(_CONFIGURABLE_TOKENIZERS)
    if is_configurable and token_id is not None:
        is_ignored = declared_value is not None and declared_value != (token_id in added_ids)
    else:
        is_ignored = bool(declared_value) and not added_ids

    if is_ignored:
        raise InputError(
            f"{directory} sets {setting} to {declared_value} in tokenizer_config.json, but tokenizer.json specifies "
            "the opposite, and transformers 5 follows tokenizer.json. If the model was trained with the setting, apply "
            f"it: load the tokenizer, set tokenizer.{setting} = {declared_value} and call save_pretrained. Otherwise, "
            "remove the setting."
        )


def _check_position_embeddings(transformer: transformers.PreTrainedModel, directory: Path) -> None:
    config = transformer.config.get_text_config()
    position_type = getattr(config, "position_embedding_type", None)
    if position_type in (None, "absolute"):
        return

    default_config = type(config)()
    if not hasattr(default_config, "position_embedding_type"):
        raise InputError(
            f"{directory} sets position_embedding_type to {format_value(position_type)}, which "
            f"{type(transformer).__name__} ignores in transformers {transformers.__version__}. Choose a model with "
            "absolute position embeddings."
        )


def _check_attention_direction(transformer: transformers.PreTrainedModel, directory: Path) -> None:
    """Refuse a causal model whose config suggests that it was trained with bidirectional attention."""
    indications = []
    for key, value in transformer.config.get_text_config().to_dict().items():
        if "bidirectional" in key and value is True:
            indications.append(f"sets {key}")
    for class_name in transformer.config.architectures or ():
        if not hasattr(transformers, class_name):
            indications.append(f"names the class {format_value(class_name)}")

    if indications and _is_causal(transformer):
        raise InputError(
            f"the config of {directory} {indications[0]}, but transformers loads it as the causal "
            f'{type(transformer).__name__}. If the model is bidirectional, set "is_causal": false in config.json, or '
            f"add its code to auto_map and use {format_parameter('trust_remote_code', True)}. If it is causal, remove "
            "that entry from config.json."
        )


def _is_causal(transformer: transformers.PreTrainedModel) -> bool:
    """Return whether the first token's hidden state is independent of the token after it."""
    with torch.inference_mode():
        first_output = transformer(input_ids=torch.tensor([[3, 4]]))
        second_output = transformer(input_ids=torch.tensor([[3, 5]]))
    return torch.equal(first_output.last_hidden_state[0, 0], second_output.last_hidden_state[0, 0])
