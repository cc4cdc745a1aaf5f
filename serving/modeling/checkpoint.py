"""Loading of a checkpoint with sentence-transformers."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import PreTrainedModel

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.contract.records import PoolingMode
from vecpact.serving.bundle import Bundle
from vecpact.serving.hub import get_media_config_keys
from vecpact.serving.modeling.adapters import link_base_model, merge_adapter
from vecpact.serving.modeling.custom_code import build_custom_code_error, find_custom_class, read_config
from vecpact.serving.modeling.log_suppression import suppress_library_logs
from vecpact.serving.modeling.model_record import UNUSED_WEIGHT_PREFIX, build_model_record
from vecpact.utils.forking import TORCH_FORK_GUARD

_SUPPORTED_MODULES = ("Transformer", "WeightedLayerPooling", "Pooling", "Dense", "LayerNorm", "Dropout", "Normalize")
_RERANKER_CLASS_SUFFIXES = ("ForSequenceClassification", "ForRanking", "CrossEncoder")


def load_sentence_transformer(
    directory: Path, pooling: Sequence[PoolingMode] | None, trust_remote_code: bool = False, *, media: bool = False
) -> SentenceTransformer:
    """Load a checkpoint on the CPU in float32, whatever its config says. An adapter is merged into its base model.

    Args:
        directory: The checkpoint's directory.
        pooling: Replaces the checkpoint's pooling modes. It is required for a checkpoint that declares none.
        trust_remote_code: Whether to run Python code that is part of the checkpoint.
        media: Whether to load the vision and audio encoders too.

    Raises:
        InputError: If the checkpoint is damaged, is not an embedding model, or cannot be loaded as its authors ran it.
    """
    TORCH_FORK_GUARD.check()
    try:
        with suppress_library_logs(), link_base_model(directory) as complete_directory:
            _check_not_reranker(complete_directory, directory)
            _check_modules(complete_directory, directory, has_pooling_override=bool(pooling))
            if not trust_remote_code and (class_name := find_custom_class(complete_directory)):
                raise build_custom_code_error(directory, class_name)

            model = _load_weights(complete_directory, trust_remote_code, media)
            _check_weights_complete(model, directory)
            if complete_directory != directory:
                merge_adapter(get_transformer(model), directory)
    except InputError:
        raise
    except Exception as error:  # the library of each file format has its own exception types
        if "trust_remote_code" in str(error):
            raise build_custom_code_error(directory) from error
        raise InputError(f"{directory} cannot be loaded ({format_value(error, 300)}). Check its files.") from error

    if pooling:
        get_pooling_module(model).pooling_mode = tuple(mode.value for mode in pooling)
    return model.eval()


def load_source_model(bundle: Bundle) -> SentenceTransformer:
    """Load the checkpoint that a bundle was exported from, or raise InputError if it is missing or has changed."""
    directory = Path(bundle.manifest.source.checkpoint_directory)
    if directory.is_dir():
        model = load_sentence_transformer(directory, bundle.records.processor.pooling)
        if build_model_record(model) == replace(bundle.records.model, media=None):
            return model
    raise InputError(
        f"torch needs this bundle's checkpoint, but {directory} is missing or does not match its hash. Restore the "
        "checkpoint, or export it again."
    )


def get_transformer(model: SentenceTransformer) -> Transformer:
    """Return the first module of a loaded model."""
    return cast(Transformer, model[0])  # the list of modules was checked before loading


def get_base_transformer(model: SentenceTransformer) -> PreTrainedModel:
    """Return the transformers model inside a loaded model."""
    base_transformer: PreTrainedModel = get_transformer(model).model
    return base_transformer


def get_pooling_module(model: SentenceTransformer) -> Pooling:
    """Return the only Pooling module of a loaded model."""
    pooling_modules: list[Pooling] = [module for module in model if isinstance(module, Pooling)]
    return pooling_modules[0]


def supports_bfloat16(device: str) -> bool:
    """Return whether "cpu" or "cuda" has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def _load_weights(directory: Path, trust_remote_code: bool, media: bool) -> SentenceTransformer:
    model = SentenceTransformer(
        str(directory),
        device="cpu",
        local_files_only=True,
        trust_remote_code=trust_remote_code,
        model_kwargs={"dtype": torch.float32, "use_kernels": False},  # kernels are code from the Hub
        config_kwargs={} if media else dict.fromkeys(get_media_config_keys(directory), None),
    )
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()  # it may be memory-mapped, and would then change with its file
    return model


def _check_weights_complete(model: SentenceTransformer, directory: Path) -> None:
    """Refuse missing weights, which transformers fills with random numbers and only warns about."""
    for name, weight in get_base_transformer(model).named_parameters():
        if not getattr(weight, "_is_hf_initialized", False) and not name.startswith(UNUSED_WEIGHT_PREFIX):
            raise InputError(f"{directory} has no weights for {name}. Save or download the checkpoint again.")


def _check_not_reranker(complete_directory: Path, directory: Path) -> None:
    modules_path = complete_directory / "modules.json"
    if modules_path.exists() and "Pooling" in modules_path.read_text():
        return  # it is an embedding model, whichever model its config was copied from

    architectures = read_config(complete_directory, "config.json").get("architectures") or ()
    model_type = read_config(complete_directory, "config_sentence_transformers.json").get("model_type", "")
    for class_name in (*architectures, model_type):
        if class_name.endswith(_RERANKER_CLASS_SUFFIXES):
            raise InputError(
                f"{directory} is a reranker or classifier ({class_name}): it outputs scores, and its hidden states "
                "were not trained as embeddings. Choose an embedding model."
            )


def _check_modules(complete_directory: Path, directory: Path, has_pooling_override: bool) -> None:
    modules_path = complete_directory / "modules.json"
    modules = json.loads(modules_path.read_bytes()) if modules_path.exists() else []
    if not modules:
        if has_pooling_override:
            return
        raise InputError(
            f"{directory} does not declare how it pools tokens, and a guess could give wrong vectors. Export it with "
            f"{format_parameter('pooling')} set to mean, cls, max or lasttoken, as its model card says."
        )

    class_names = []
    for module in modules:
        class_name = module["type"].rpartition(".")[2]
        if not module["type"].startswith("sentence_transformers.") or class_name not in _SUPPORTED_MODULES:
            raise InputError(
                f"{directory} has the module {format_value(module['type'], 200)}. Only these modules can be exported: "
                f"{', '.join(_SUPPORTED_MODULES)}."
            )
        class_names.append(class_name)
    if class_names[0] != "Transformer" or class_names.count("Pooling") != 1:
        raise InputError(
            f"{directory} must have a Transformer module first and exactly one Pooling module, but it has "
            f"{', '.join(class_names)}."
        )
