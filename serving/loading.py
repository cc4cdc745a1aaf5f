"""Creates embedders for local bundles, and selects their runtime and dtype."""

import json
import logging
import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import distributions
from pathlib import Path

from vecpact.contract.dtypes import AUTO, Dtype, get_base_dtype, matches_dtype
from vecpact.contract.errors import ParityError
from vecpact.contract.fingerprint import Contract, hash_json
from vecpact.serving import devices
from vecpact.serving.backends.local import LocalBackend
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.load_options import DEFAULT_LOAD_OPTIONS, LoadOptions
from vecpact.serving.parity import ParityResult, format_variant, measure_text_parity
from vecpact.serving.runtimes.base import Device, Runtime
from vecpact.serving.runtimes.registry import (
    RUNTIMES,
    RuntimeName,
    is_supported,
    list_variants,
    parse_runtime_device,
    parse_runtime_name,
)
from vecpact.utils.json_files import write_json
from vecpact.utils.settings import get_cache_directory

logger = logging.getLogger("vecpact")


def create_local_embedder(bundle: Bundle, runtime: Runtime, dim: int | None = None) -> Embedder:
    """Create the embedder of a bundle on a runtime, without a parity check. `dim` truncates its vectors."""
    device = parse_runtime_device(runtime.revision) or Device.CPU
    preprocessor = bundle.load_preprocessor()
    return Embedder(
        bundle.name,
        bundle.build_spec(runtime.revision + _format_media_revision(bundle, device), runtime.dtype),
        preprocessor,
        LocalBackend(bundle, runtime, preprocessor, device),
        dimension=dim,
        bundle=bundle,
        precision_failure=bundle.describe_precision_failure(runtime.dtype),
    )


def load_bundle(bundle: Bundle, options: LoadOptions = DEFAULT_LOAD_OPTIONS) -> Embedder:
    """Load a bundle on the fastest runtime and dtype that match `options` and pass the parity check.

    Args:
        bundle: The model.
        options: Its `runtime`, `dtype` and `dim` are used.

    Raises:
        InputError: If no runtime and dtype on this host match `options`.
        ParityError: If none of those that match passes the parity check.
    """
    dtype = bundle.manifest.default_dtype if options.dtype == AUTO else options.dtype
    errors: list[Exception] = []
    for variant in list_variants(bundle, options.runtime, dtype):
        try:
            embedder = create_local_embedder(bundle, variant.create_runtime(bundle), options.dim)
            _check_parity(bundle, embedder)
        except Exception as error:  # each GPU library has its own exception types
            is_optional_gpu = options.runtime == AUTO and RUNTIMES[variant.runtime].device == Device.CUDA
            if is_optional_gpu:
                logger.warning("Skipping %s in %s: %s", variant.runtime, variant.dtype, error)
            elif not isinstance(error, ParityError):
                raise
            errors.append(error)
        else:
            if embedder.precision_failure:
                logger.warning("%s. Its vectors cannot be written to an index.", embedder.precision_failure)
            return embedder
    raise errors[-1]


def load_matching_contract(
    bundle: Bundle, preferred_contracts: Sequence[Contract], options: LoadOptions = DEFAULT_LOAD_OPTIONS
) -> Embedder:
    """Load a bundle as `load_bundle` does, but resolve "auto" to the runtime and dtype of a preferred contract.

    Args:
        bundle: The model.
        preferred_contracts: Usually those that an index accepts. The first that this host can run is used, or else
            one whose runtime this host has in another version.
        options: Its `runtime`, `dtype` and `dim` are used.
    """
    embedder = load_bundle(bundle, _resolve_auto_options(bundle, preferred_contracts, options))
    if AUTO in (options.runtime, options.dtype):
        embedder.reload_options = replace(options, dim=embedder.contract.dimension)
    return embedder


def matches_options(contract: Contract, options: LoadOptions) -> bool:
    """Return whether `contract` has a local runtime, and `options` allow that runtime and its dtype."""
    runtime_name = parse_runtime_name(contract.runtime_revision)
    if runtime_name is None:
        return False
    return options.runtime in (AUTO, runtime_name) and matches_dtype(options.dtype, contract.dtype)


def _resolve_auto_options(bundle: Bundle, contracts: Sequence[Contract], options: LoadOptions) -> LoadOptions:
    model_revision = bundle.records.model.revision
    same_model_first = sorted(contracts, key=lambda contract: contract.model_revision != model_revision)

    resolved_options = options
    for contract in same_model_first:
        runtime_name = parse_runtime_name(contract.runtime_revision)
        if runtime_name and matches_options(contract, options) and is_supported(bundle, contract):
            resolved_options = replace(options, runtime=runtime_name, dtype=contract.dtype)
            # TensorRT's version is unknown until it is loaded, and it then refuses an engine of another version.
            installed_revision = RUNTIMES[runtime_name].load_class().get_installed_revision()
            if installed_revision in (None, contract.text_runtime_revision):
                break
    return resolved_options


def _format_media_revision(bundle: Bundle, device: Device) -> str:
    """Return the suffix of `runtime_revision` that names the media runtime, or "" for a text-only bundle.

    A host without torch embeds only text, under the contract of a host that has the export's version of torch.
    """
    if bundle.manifest.media is None:
        return ""
    installed_versions = [distribution.version for distribution in distributions(name="torch")]
    version = installed_versions[0] if installed_versions else bundle.manifest.media.torch_version
    runtime_name = RuntimeName.TORCH_CUDA if device == Device.CUDA else RuntimeName.TORCH
    return f"+media-{RUNTIMES[runtime_name].format_revision(version)}-float32"


def _check_parity(bundle: Bundle, embedder: Embedder) -> None:
    """Raise ParityError unless the variant passes. A variant that the export did not measure is measured here."""
    variant = format_variant(embedder.contract)
    result = ParityResult(variant, bundle.manifest.parity.get(variant) or _measure_on_first_use(bundle, embedder))
    short_probes = embedder.spec.short_probes
    embedder.verify_token_ids(short_probes)

    # Truncated vectors can be further from the reference, and int8 kernels differ between processors.
    is_truncated = embedder.contract.dimension < bundle.dimension
    is_int8 = get_base_dtype(embedder.contract.dtype) == Dtype.INT8
    if result.passed and (is_truncated or is_int8):
        result = measure_text_parity(embedder, short_probes)
    if not result.passed:
        raise result.build_error()


def _measure_on_first_use(bundle: Bundle, embedder: Embedder) -> dict[str, float]:
    """Measure all probes on this device. A passing result is cached, because the long probes can take minutes."""
    cache_path = _get_parity_cache_path(bundle, embedder.contract)
    with suppress(OSError, ValueError):
        return dict(json.loads(cache_path.read_bytes()))

    logger.info("First use of %s with this bundle: checking parity", format_variant(embedder.contract))
    result = measure_text_parity(embedder)
    if result.passed:
        with suppress(OSError):  # with a read-only cache, it is measured at each load
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            write_json(cache_path, result.cases)
    return result.cases


def _get_parity_cache_path(bundle: Bundle, contract: Contract) -> Path:
    engines = {key: engine.to_json() for key, engine in bundle.manifest.engines.items()}
    gpu = devices.detect_gpu()
    gpu_identity = [gpu.name, gpu.capability] if gpu else None
    cache_key = [bundle.manifest.file_hashes, engines, contract.fingerprint, platform.node(), gpu_identity]
    return get_cache_directory() / "parity" / f"{hash_json(cache_key)}.json"
