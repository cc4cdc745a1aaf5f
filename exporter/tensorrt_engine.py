"""Building of a TensorRT engine from a bundle's graph. With every TensorRT version, the network is strongly typed."""

import logging
from collections.abc import Buffer, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from vecpact.contract.dtypes import AUTO, Dtype
from vecpact.contract.errors import InputError, Refused, VecpactError, format_value
from vecpact.contract.fingerprint import hash_json
from vecpact.contract.parameters import format_parameter
from vecpact.serving import devices
from vecpact.serving.bundle import Bundle, is_bundle_directory
from vecpact.serving.integrity import hash_file
from vecpact.serving.manifest import EngineRecord, GraphKind, OptimizationProfile
from vecpact.serving.runtimes import tensorrt
from vecpact.serving.runtimes.registry import RuntimeName
from vecpact.utils.filesystem import write_atomically
from vecpact.utils.settings import get_cache_directory

logger = logging.getLogger("vecpact")


def build_engine(
    bundle: str | Path, *, dtype: str = AUTO, library: str = AUTO, capabilities: Sequence[int] = ()
) -> EngineRecord:
    """Build a TensorRT engine and add it to a bundle. The engine's parity is checked when a GPU first loads it.

    Args:
        bundle: The bundle's directory.
        dtype: The dtype of the graph to build from. With "auto", it is the bundle's default, or else bfloat16 if the
            GPU and the model support it, or else float32.
        library: "tensorrt", which builds only for this host's GPU, or "tensorrt-rtx", which needs no GPU to build.
            With "auto", it is "tensorrt" if that is installed and this host has a GPU.
        capabilities: For "tensorrt-rtx", the compute capabilities to build for, such as 89 for 8.9. The default is
            that of this host's GPU, or without a GPU, all that support bfloat16.

    Returns:
        The engine's record in the bundle's manifest.

    Raises:
        InputError: If `bundle` is not a bundle, or `dtype`, `library` or `capabilities` is not supported.
        Refused: If the bundle was replaced during the build.
        VecpactError: If the library or the GPU is missing, or the build fails.
    """
    if not is_bundle_directory(Path(bundle)):
        raise InputError(f"{bundle} is not a bundle. Create one with `vecpact export`.")
    source_bundle = Bundle.open(Path(bundle))
    library = select_library(library)
    fastest_dtype = devices.select_gpu_dtypes([Dtype.BFLOAT16, Dtype.FLOAT32])[0]
    dtype = source_bundle.resolve_dtype(dtype, fallback=fastest_dtype)

    builder = _EngineBuilder(library, dtype, capabilities)
    logger.info("Building a %s engine with %s %s", dtype, library, builder.version)
    graph_path = source_bundle.get_graph_path(dtype, GraphKind.FAST)
    graph_files = source_bundle.pin_graph(graph_path)
    with graph_files.verify_load():
        builder.parse_graph(graph_path)
    profiles = tensorrt.build_profiles(source_bundle.records.processor.max_tokens)
    plan = builder.build_plan(profiles)

    plan_path = source_bundle.path / tensorrt.format_plan_name(library, dtype)
    with _lock_manifest(source_bundle) as current_bundle:
        with graph_files.verify_content(), write_atomically(plan_path) as file:
            file.write(plan)
        record = EngineRecord(
            library=library,
            version=builder.version,
            dtype=dtype,
            gpu=builder.gpu_name,
            capabilities=builder.capabilities,
            profiles=profiles,
            file=plan_path.name,
            sha256=hash_file(plan_path),
        )
        manifest = current_bundle.manifest
        current_bundle.write_manifest(replace(manifest, engines={**manifest.engines, record.key: record}))
    return record


def select_library(library: str) -> str:
    """Resolve "auto" to a TensorRT library, and check that the library can be imported.

    Raises:
        InputError: If `library` is unknown.
        VecpactError: If it is not installed.
    """
    if library == AUTO:
        can_use_tensorrt = find_spec("tensorrt") is not None and devices.detect_gpu() is not None
        library = RuntimeName.TENSORRT.value if can_use_tensorrt else RuntimeName.TENSORRT_RTX.value
    if library not in tensorrt.LIBRARIES:
        raise InputError(
            f"unknown library {format_value(library)}; choose one of auto, {', '.join(tensorrt.LIBRARIES)}"
        )
    tensorrt.load_library(library)
    return library


@contextmanager
def _lock_manifest(bundle: Bundle) -> Iterator[Bundle]:
    """Lock a bundle's manifest and read it again, so that concurrent builds keep each other's records."""
    with FileLock(get_cache_directory() / f"{hash_json(str(bundle.path))}.lock"):
        current_bundle = Bundle.open(bundle.path)
        if current_bundle.manifest.file_hashes != bundle.manifest.file_hashes:
            raise Refused(f"{bundle.path} was replaced while its engine was being built. Build the engine again.")
        yield current_bundle


class _EngineBuilder:
    """The TensorRT objects of one build.

    Attributes:
        version: The version of the library.
        gpu_name: The only GPU model that the plan runs on, or None for TensorRT for RTX.
        capabilities: The compute capabilities that the plan runs on.
    """

    def __init__(self, library: str, dtype: str, capabilities: Sequence[int]) -> None:
        self._library = library
        self._trt, trt_logger = tensorrt.load_library(library)
        self.version: str = self._trt.__version__

        target_gpu = None
        if library == RuntimeName.TENSORRT:
            target_gpu = devices.require_gpu("building with tensorrt (unlike tensorrt-rtx)")
        self.gpu_name = target_gpu.name if target_gpu else None

        self._builder = self._trt.Builder(trt_logger)
        self._config = self._builder.create_builder_config()
        self._config.clear_flag(self._trt.BuilderFlag.TF32)  # TF32 would reduce the precision of float32 products
        if target_gpu:
            _check_host_capability(target_gpu, capabilities)
            self.capabilities = [target_gpu.capability]
        else:
            self.capabilities = self._configure_rtx_capabilities(capabilities, dtype)

        self._network = self._builder.create_network(1 << int(self._trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._parser = self._trt.OnnxParser(self._network, trt_logger)  # it owns the network's weights

    def parse_graph(self, path: Path) -> None:
        """Load an ONNX graph into the network."""
        if not self._parser.parse_from_file(str(path)):
            raise VecpactError(
                f"{self._library} cannot parse the graph: {self._parser.get_error(0)}. Use another runtime."
            )

    def build_plan(self, profiles: Sequence[OptimizationProfile]) -> Buffer:
        """Build the engine for the parsed graph, and return it serialized."""
        for profile in profiles:
            self._add_profile(profile)

        times_kernels = self._library == RuntimeName.TENSORRT  # TensorRT for RTX does not
        with self._use_timing_cache() if times_kernels else nullcontext():
            plan: Buffer | None = self._builder.build_serialized_network(self._network, self._config)
            if plan is None:
                raise VecpactError(
                    f"{self._library} could not build the engine; its own message is above. Try another "
                    f"{format_parameter('dtype')}."
                )
        return plan

    def _configure_rtx_capabilities(self, requested: Sequence[int], dtype: str) -> list[int]:
        """Set the GPU generations that TensorRT for RTX builds for, and return their compute capabilities."""
        supported = {}
        for name, member in self._trt.ComputeCapability.__members__.items():
            supports_dtype = int(member) >= devices.MIN_BFLOAT16_CAPABILITY or dtype == Dtype.FLOAT16
            if name.startswith("SM") and supports_dtype:
                supported[int(member)] = member

        gpu = devices.detect_gpu()
        if requested:
            capabilities = sorted(set(requested))
        elif gpu:
            capabilities = [gpu.capability]
        else:
            capabilities = [capability for capability in supported if capability >= devices.MIN_BFLOAT16_CAPABILITY]
        if not supported.keys() >= set(capabilities):
            raise InputError(
                f"{self._library} builds {dtype} for the compute capabilities {list(supported)}, not for "
                f"{capabilities}. Use {format_parameter('library', 'tensorrt')}."
            )

        self._config.num_compute_capabilities = len(capabilities)
        for index, capability in enumerate(capabilities):
            self._config.set_compute_capability(supported[capability], index)
        return capabilities

    def _add_profile(self, profile: OptimizationProfile) -> None:
        min_shape = (1, 1)
        max_shape = (profile.max_batch_size, profile.max_length)
        trt_profile = self._builder.create_optimization_profile()
        for index in range(self._network.num_inputs):
            tensor = self._network.get_input(index)
            rank = len(tensor.shape)  # prompt_length has only the batch axis
            trt_profile.set_shape(tensor.name, min_shape[:rank], profile.opt_shape[:rank], max_shape[:rank])
        self._config.add_optimization_profile(trt_profile)

    @contextmanager
    def _use_timing_cache(self) -> Iterator[None]:
        """Reuse the kernel timings of earlier builds with this GPU and version, which saves most of the build time."""
        path = get_cache_directory() / "timings" / hash_json([self.version, self.gpu_name])
        timing_cache = self._config.create_timing_cache(path.read_bytes() if path.exists() else b"")
        self._config.set_timing_cache(timing_cache, False)
        yield
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as file:
            file.write(timing_cache.serialize())


def _check_host_capability(gpu: devices.GpuInfo, requested: Sequence[int]) -> None:
    if any(capability != gpu.capability for capability in requested):
        raise InputError(
            f"tensorrt builds only for this host's {gpu.name}, which has compute capability {gpu.capability}. Omit "
            f"{format_parameter('capabilities')}."
        )
