"""The record of a loaded model, whose hash is the `model_revision` of a contract."""

import hashlib
import json

import torch
import transformers
from sentence_transformers import SentenceTransformer

from vecpact.contract.json_types import JsonObject
from vecpact.contract.records import ModelRecord
from vecpact.serving.modeling.custom_code import hash_overriding_code

# BERT's classification head. It is never used, and it is random if the checkpoint lacks it.
UNUSED_WEIGHT_PREFIX = "pooler."

# A config key that contains one of these cannot change a vector.
_IRRELEVANT_KEY_PARTS = (
    "dropout",
    "_pdrop",
    "initializer",
    "use_cache",
    "tie_word_embeddings",
    "bos_token_id",
    "eos_token_id",
)
_HEAD_SETTINGS = ("use_residual", "module_input_name", "module_output_name", "layer_start")


def build_model_record(model: SentenceTransformer) -> ModelRecord:
    """Describe a model by its loaded values, so that file names, file formats and library versions do not matter."""
    heads = [module for module in list(model)[1:] if type(module).__name__ not in ("Pooling", "Dropout")]
    while heads and type(heads[-1]).__name__ == "Normalize":  # the final vector is always normalized
        heads.pop()

    base_transformer = model[0].model
    assert isinstance(base_transformer, transformers.PreTrainedModel)
    return ModelRecord(
        architecture=base_transformer.config.model_type,
        settings=get_non_default_settings(base_transformer.config.get_text_config()),
        weights_hash=hash_weights(base_transformer),
        heads=[_describe_head(head) for head in heads],
        code_hash=hash_overriding_code(base_transformer),
    )


def get_non_default_settings(config: transformers.PretrainedConfig) -> JsonObject:
    """Return the settings of a config that differ from its defaults, as they are after a JSON round trip.

    Defaults are omitted so that a setting which a later transformers version adds does not change the fingerprint.
    """
    values = config.to_dict()
    defaults = type(config)().to_dict()
    architecture_keys = defaults.keys() - transformers.PretrainedConfig().to_dict().keys()

    settings = {}
    for key in architecture_keys | {"is_causal"}:
        is_relevant = not any(part in key for part in _IRRELEVANT_KEY_PARTS)
        if is_relevant and values.get(key) != defaults.get(key):
            settings[key] = values.get(key)
    return dict(json.loads(json.dumps(settings)))


def hash_weights(module: torch.nn.Module) -> str:
    """Return the SHA-256 of the names, shapes and values of a module's weights."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        if not name.startswith(UNUSED_WEIGHT_PREFIX):
            hasher.update(f"{name}{list(tensor.shape)}".encode())
            hasher.update(tensor.contiguous().numpy())
    return f"sha256:{hasher.hexdigest()}"


def _describe_head(head: torch.nn.Module) -> JsonObject:
    description: JsonObject = {"type": type(head).__name__, "weights": hash_weights(head)}
    for key in _HEAD_SETTINGS:
        if hasattr(head, key):
            description[key] = getattr(head, key)
    if hasattr(head, "activation_function"):
        description["activation"] = type(head.activation_function).__name__
    return description
