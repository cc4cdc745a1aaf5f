"""Generation of a Triton model repository for a bundle, with the files that deploy it."""

import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2

from vecpact.contract.dtypes import AUTO
from vecpact.contract.errors import InputError
from vecpact.contract.fingerprint import hash_json
from vecpact.contract.parameters import format_parameter
from vecpact.exporter.output import check_no_other_files, is_absent_or_empty
from vecpact.exporter.triton_settings import ENCODER_SUFFIX, TritonBackend, TritonSettings, resolve_triton_settings
from vecpact.serving.bundle import MANIFEST_FILE, PROBES_FILE, TOKENIZER_FILE, Bundle, list_bundle_files
from vecpact.utils.dependencies import require_extra
from vecpact.utils.filesystem import recover_directory, replace_directory_atomically

_PACKAGE_DIRECTORY = Path(str(files("vecpact")))
_ENTRY_POINT = _PACKAGE_DIRECTORY / "triton_models" / "model.py"
_TEMPLATE_DIRECTORY = _PACKAGE_DIRECTORY / "triton_models" / "deploy"
_TENSORRT_TEMPLATE = "build-plan.sh.jinja"

_MARKER_FILE = ".vecpact-repository"
_CONFIG_FILE = "config.pbtxt"
_MODEL_VERSION = "1"
_PACKAGE_COPY = "lib/vecpact"  # in the version directory of a Python model
_REVISION_LENGTH = 12


def write_repository(
    bundle: Bundle,
    output: str | Path,
    *,
    backend: str = TritonBackend.PYTHON,
    name: str = "embed",
    device: str | None = None,
    runtime: str = AUTO,
    dtype: str = AUTO,
    max_batch_size: int = 128,
    force: bool = False,
) -> TritonSettings:
    """Write a repository with a front model and an encoder model, a Dockerfile, a compose file and a Kubernetes file.

    Args:
        bundle: The bundle to serve.
        output: The directory of the repository.
        backend: The encoder's backend: "python", "onnxruntime" or "tensorrt".
        name: The name of the front model, which clients call.
        device: "cpu" or "cuda". The default is "cpu" for the Python backend, and "cuda" for the others.
        runtime: The runtime that the Python backend uses. A runtime other than "auto" also determines the device.
        dtype: The dtype to compute in, or "auto" for the bundle's default.
        max_batch_size: The maximum number of texts in a batch, or 0 to turn Triton's batching off.
        force: Replace a repository that this function wrote.

    Returns:
        The settings, with their defaults filled in.

    Raises:
        InputError: If an argument is invalid, or `output` has content that must not be replaced.
        ParityError: If `dtype` failed the bundle's precision check.
        VecpactError: If the triton extra is not installed.
    """
    require_extra("triton", "writing a Triton repository", "tritonclient", "onnx")
    from vecpact.exporter.triton_config import build_triton_configs

    output_directory = Path(output).resolve()
    _check_repository_output(output_directory, force)
    settings = resolve_triton_settings(bundle, name=name, backend=backend, device=device, runtime=runtime, dtype=dtype)
    configs = build_triton_configs(bundle, settings, max_batch_size)

    manifest = bundle.manifest
    front_files = [MANIFEST_FILE, TOKENIZER_FILE, PROBES_FILE]
    encoder_files = [MANIFEST_FILE, *manifest.file_hashes, *(engine.file for engine in manifest.engines.values())]
    revision = hash_json([manifest.file_hashes, configs.front, configs.encoder])[:_REVISION_LENGTH]

    with replace_directory_atomically(output_directory) as repository:
        _write_model(repository / settings.name, TritonBackend.PYTHON, configs.front, bundle, front_files)
        _write_model(repository / settings.encoder_name, settings.backend, configs.encoder, bundle, encoder_files)
        _write_deployment_files(repository, settings, revision)
        (repository / _MARKER_FILE).touch()
    return settings


def _check_repository_output(directory: Path, force: bool) -> None:
    recover_directory(directory)
    if is_absent_or_empty(directory):
        return

    if not (force and (directory / _MARKER_FILE).exists()):
        raise InputError(
            f"{directory} exists. Choose a new directory, or pass {format_parameter('force', True)} to replace a "
            "repository that vecpact wrote."
        )
    check_no_other_files(directory, _list_repository_files(directory))


def _list_repository_files(repository: Path) -> set[Path]:
    """Return the files that `write_repository` wrote in `repository`."""
    generated_files = {repository / template.stem for template in _TEMPLATE_DIRECTORY.iterdir()}
    generated_files.add(repository / _MARKER_FILE)
    for encoder_directory in repository.glob(f"*{ENCODER_SUFFIX}"):
        front_directory = encoder_directory.with_name(encoder_directory.name.removesuffix(ENCODER_SUFFIX))
        generated_files |= _list_model_files(encoder_directory) | _list_model_files(front_directory)
    return generated_files


def _list_model_files(model_directory: Path) -> set[Path]:
    """Return the files that `_write_model` wrote in `model_directory`, or none if that is another model."""
    version_directory = model_directory / _MODEL_VERSION
    bundle_files = list_bundle_files(version_directory)
    if not bundle_files:
        return set()

    package_files = version_directory.glob(f"{_PACKAGE_COPY}/**/*")
    return {model_directory / _CONFIG_FILE, version_directory / _ENTRY_POINT.name, *bundle_files, *package_files}


def _write_model(
    model_directory: Path, backend: TritonBackend, config: str, bundle: Bundle, file_names: Sequence[str]
) -> None:
    """Write a self-contained model, because Triton downloads each model separately from cloud storage."""
    version_directory = model_directory / _MODEL_VERSION
    version_directory.mkdir(parents=True)
    (model_directory / _CONFIG_FILE).write_text(config)
    for file_name in file_names:
        shutil.copyfile(bundle.path / file_name, version_directory / file_name)

    if backend is TritonBackend.PYTHON:
        shutil.copyfile(_ENTRY_POINT, version_directory / _ENTRY_POINT.name)
        ignored_names = shutil.ignore_patterns("__pycache__", _TEMPLATE_DIRECTORY.name)
        shutil.copytree(_PACKAGE_DIRECTORY, version_directory / _PACKAGE_COPY, ignore=ignored_names)


def _write_deployment_files(repository: Path, settings: TritonSettings, revision: str) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATE_DIRECTORY),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    for template_name in environment.list_templates():
        if template_name == _TENSORRT_TEMPLATE and settings.backend is not TritonBackend.TENSORRT:
            continue
        content = environment.get_template(template_name).render(settings.to_json(), revision=revision)
        (repository / template_name.removesuffix(".jinja")).write_text(content)
