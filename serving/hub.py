"""Resolution of a model name to a checkpoint directory, and the files in such a directory."""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from vecpact.contract.errors import InputError, format_value
from vecpact.utils.json_files import read_json
from vecpact.utils.progress import ProgressBar

ADAPTER_CONFIG_FILE = "adapter_config.json"
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)

_CHECKPOINT_MARKERS = ("modules.json", "config.json", ADAPTER_CONFIG_FILE)
_CONTENT_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model", ".jinja")
_SMALL_FILE_PATTERNS = ["*.json", "*.txt", "*.model", "*.py", "*.jinja", "README.md", "*/pytorch_model.bin"]
_IGNORED_PATTERNS = ["onnx/*", "openvino/*"]
_MEDIA_CONFIG_KEYS = {"embedding_gemma2": ("vision_config", "audio_config")}  # by model type


def resolve_checkpoint(model: str) -> Path:
    """Return the directory of a checkpoint. The Hub is contacted only if its cache lacks the model.

    Args:
        model: A directory or a Hub id.

    Raises:
        InputError: If `model` is neither a checkpoint directory nor a model that can be downloaded.
    """
    path = Path(model)
    if path.is_dir():
        if not any((path / name).is_file() for name in _CHECKPOINT_MARKERS):
            raise InputError(f"{model} has no modules.json or config.json, so it is not a checkpoint. Check the path.")
        return path.resolve()
    if not HUB_ID.fullmatch(model) or path.exists():
        raise InputError(
            f"{format_value(model, 200)} is not a directory or a Hub id such as "
            "sentence-transformers/all-MiniLM-L6-v2. Check the name."
        )

    with suppress(Exception):  # the download below reports any error
        directory = _download_snapshot(model, local_files_only=True)
        # With this file list, the Hub client has checked that the cached snapshot is complete.
        if (directory.parents[1] / "trees" / f"{directory.name}.json").exists():
            return directory
    try:
        return _download_snapshot(model, local_files_only=False)
    except Exception as error:  # the errors of the Hub, its HTTP client and the system have no other common base
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{model} is not a local directory, and its download from the Hub failed ({cause}). Check the name and "
            "the network, and set HF_TOKEN for a private model."
        ) from error


def list_checkpoint_files(directory: Path) -> list[Path]:
    """Return the files of a checkpoint and of its numbered modules, without a trainer's `checkpoint-*` models."""
    paths = [*directory.glob("*"), *directory.glob("[0-9]*/*")]
    return [path for path in paths if path.suffix in _CONTENT_SUFFIXES]


def get_media_config_keys(directory: Path) -> tuple[str, ...]:
    """Return the keys of a checkpoint's config that describe its vision and audio encoders."""
    config_path = directory / "config.json"
    if not config_path.is_file():
        return ()
    with read_json(config_path, None, "Save or download the checkpoint again.") as config:
        keys = _MEDIA_CONFIG_KEYS.get(config.get("model_type", ""), ())
        return tuple(key for key in keys if config.get(key))


def has_media_encoders(directory: Path) -> bool:
    """Return whether a checkpoint has both a vision and an audio encoder."""
    return len(get_media_config_keys(directory)) == 2


def get_base_model(directory: Path) -> str | None:
    """Return the name of an adapter's base model, or None if the checkpoint is not an adapter."""
    if not (directory / ADAPTER_CONFIG_FILE).is_file():
        return None
    with read_json(directory / ADAPTER_CONFIG_FILE, None, "Save the adapter again.") as config:
        return str(config["base_model_name_or_path"])


def _download_snapshot(model: str, local_files_only: bool) -> Path:
    from huggingface_hub import snapshot_download

    download = partial(
        snapshot_download,
        model,
        ignore_patterns=_IGNORED_PATTERNS,
        tqdm_class=ProgressBar,
        local_files_only=local_files_only,
    )
    directory = Path(str(download(allow_patterns=[*_SMALL_FILE_PATTERNS, "*.safetensors"])))
    if not any(directory.glob("*.safetensors")):
        commit = directory.name  # all files must come from one commit
        download(revision=commit, allow_patterns=["pytorch_model*.bin"])
    return directory
