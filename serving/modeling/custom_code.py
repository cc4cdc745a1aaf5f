"""Detection of checkpoints that transformers would load as a different model than their authors ran."""

import inspect
import json
from pathlib import Path

import transformers

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.serving.integrity import hash_file
from vecpact.serving.modeling.architectures import BidirectionalLlamaConfig

_CONFIG_FILES = ("config.json", "tokenizer_config.json", "processor_config.json", "preprocessor_config.json")
_LOADED_AUTO_CLASSES = ("AutoConfig", "AutoModel", "AutoTokenizer", "AutoProcessor")


def read_config(directory: Path, name: str) -> JsonObject:
    """Return the content of a checkpoint's JSON file, or an empty dict if it has no such file."""
    path = directory / name
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def find_custom_class(directory: Path) -> str | None:
    """Return a class that the checkpoint's `auto_map` names and that vecpact does not implement."""
    for name in _CONFIG_FILES:
        config = read_config(directory, name)
        if config.get("model_type") == BidirectionalLlamaConfig.model_type:
            continue
        auto_map = config.get("auto_map") or {}
        if isinstance(auto_map, list):  # the older form in tokenizer_config.json
            auto_map = {"AutoTokenizer": auto_map}
        for auto_class in _LOADED_AUTO_CLASSES:
            value = auto_map.get(auto_class)
            references = value if isinstance(value, list) else [value]
            for reference in references:
                if reference:
                    return str(reference)
    return None


def build_custom_code_error(directory: Path, class_name: str | None = None) -> InputError:
    """Build the error for a checkpoint whose own code the user has not allowed to run."""
    detail = f" ({format_value(class_name, 200)})" if class_name else ""
    return InputError(
        f"{directory} needs its own Python code{detail}. Review that code, then export it with "
        f"{format_parameter('trust_remote_code', True)}."
    )


def is_custom_model(model: transformers.PreTrainedModel) -> bool:
    """Return whether the model's class was loaded from the checkpoint's own code."""
    return type(model).__module__.startswith("transformers_modules.")


def hash_overriding_code(model: transformers.PreTrainedModel) -> str | None:
    """Return the hash of custom code that replaces a built-in model type, whose name then does not identify it."""
    if not is_custom_model(model) or model.config.model_type not in transformers.CONFIG_MAPPING:
        return None
    return f"sha256:{hash_file(Path(inspect.getfile(type(model))))}"
