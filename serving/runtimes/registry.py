"""The known runtimes, and the selection of a runtime and a dtype for a bundle."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from importlib import import_module
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from vecpact.contract.dtypes import AUTO, Dtype, get_base_dtype, matches_dtype
from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import Contract
from vecpact.contract.parameters import format_parameter
from vecpact.contract.records import ModelRecord, ProcessorRecord, PromptPolicy, Records
from vecpact.serving import devices
from vecpact.serving.bundle import Bundle
from vecpact.serving.manifest import BundleSource, Manifest
from vecpact.serving.runtimes.base import BundleRuntime, Device, Runtime, format_runtime_revision
from vecpact.utils.dependencies import require_extra


class RuntimeName(StrEnum):
    """The name by which a user selects a runtime."""

    TENSORRT = "tensorrt"
    TENSORRT_RTX = "tensorrt-rtx"
    TORCH_CUDA = "torch-cuda"
    ONNXRUNTIME_CUDA = "onnxruntime-cuda"
    OPENVINO = "openvino"
    ONNXRUNTIME = "onnxruntime"
    TORCH = "torch"


@dataclass(frozen=True)
class RuntimeSpec:
    """What is known about a runtime without importing its library.

    Attributes:
        implementation: The name of the library in a runtime revision.
        device: The device that it computes on.
        extra: The extra of vecpact that installs it.
        modules: The modules that it imports.
        class_path: The module and the name of its class, relative to this package.
    """

    implementation: str
    device: Device
    extra: str
    modules: tuple[str, ...]
    class_path: str

    @property
    def is_installed(self) -> bool:
        """Whether its libraries are installed."""
        if self.extra == "gpu":  # onnxruntime-gpu has the same import name as the CPU package
            return any(distributions(name="onnxruntime-gpu"))
        return all(find_spec(module) for module in self.modules)

    @property
    def is_usable(self) -> bool:
        """Whether its libraries are installed and this host has its device."""
        return self.is_installed and (self.device is Device.CPU or devices.detect_gpu() is not None)

    def load_class(self) -> type[BundleRuntime]:
        """Import the runtime's class, or raise VecpactError if its libraries are not installed."""
        require_extra(self.extra, f"the {self.implementation} runtime", *self.modules)
        module_name, _, class_name = self.class_path.partition(".")
        runtime_class: type[BundleRuntime] = getattr(import_module(f".{module_name}", __package__), class_name)
        return runtime_class

    def format_revision(self, version: str) -> str:
        """Return the runtime revision for this version of the library."""
        return format_runtime_revision(self.implementation, self.device, version)


_TORCH_MODULES = ("torch", "sentence_transformers")

# By `RuntimeName`, fastest first.
RUNTIMES: dict[str, RuntimeSpec] = {
    RuntimeName.TENSORRT: RuntimeSpec(
        "tensorrt", Device.CUDA, "tensorrt", ("tensorrt", "cuda"), "tensorrt.TensorRtRuntime"
    ),
    RuntimeName.TENSORRT_RTX: RuntimeSpec(
        "tensorrt-rtx", Device.CUDA, "tensorrt-rtx", ("tensorrt_rtx", "cuda"), "tensorrt.TensorRtRtxRuntime"
    ),
    RuntimeName.TORCH_CUDA: RuntimeSpec("torch", Device.CUDA, "export", _TORCH_MODULES, "torch_cuda.TorchCudaRuntime"),
    RuntimeName.ONNXRUNTIME_CUDA: RuntimeSpec(
        "onnxruntime", Device.CUDA, "gpu", ("onnxruntime",), "onnxruntime.OnnxCudaRuntime"
    ),
    RuntimeName.OPENVINO: RuntimeSpec("openvino", Device.CPU, "cpu", ("openvino",), "openvino.OpenVinoRuntime"),
    RuntimeName.ONNXRUNTIME: RuntimeSpec(
        "onnxruntime", Device.CPU, "cpu", ("onnxruntime",), "onnxruntime.OnnxCpuRuntime"
    ),
    RuntimeName.TORCH: RuntimeSpec("torch", Device.CPU, "export", _TORCH_MODULES, "torch.TorchRuntime"),
}
CPU_GRAPH_RUNTIMES = (RuntimeName.OPENVINO, RuntimeName.ONNXRUNTIME)


class Variant(NamedTuple):
    """A runtime together with a dtype."""

    runtime: RuntimeName
    dtype: str

    def create_runtime(self, bundle: Bundle) -> Runtime:
        """Load `bundle` on this runtime in this dtype."""
        return RUNTIMES[self.runtime].load_class()(bundle, str(self.dtype))


def parse_runtime_name(runtime_revision: str) -> RuntimeName | None:
    """Return the runtime that a contract's `runtime_revision` names, or None if it is not one of vecpact's."""
    for name, spec in RUNTIMES.items():
        if runtime_revision.startswith(spec.format_revision("")):
            return RuntimeName(name)
    return None


def parse_runtime_device(runtime_revision: str) -> Device | None:
    """Return the device that a contract's `runtime_revision` names, or None if it is not a runtime of vecpact's."""
    name = parse_runtime_name(runtime_revision)
    return RUNTIMES[name].device if name else None


def is_supported(bundle: Bundle, contract: Contract) -> bool:
    """Return whether this host has the contract's runtime, in any version, and can run `bundle` in its dtype."""
    name = parse_runtime_name(contract.runtime_revision)
    if name is None or not RUNTIMES[name].is_usable:
        return False
    return contract.dtype in RUNTIMES[name].load_class().list_dtypes(bundle)


def list_variants(bundle: Bundle, runtime: str = AUTO, dtype: str = AUTO) -> Iterator[Variant]:
    """Yield the variants on this host that match a request, fastest first. A runtime is imported when it is reached.

    Args:
        bundle: The bundle to run.
        runtime: A `RuntimeName`, or "auto" for all that may be selected automatically.
        dtype: A dtype, or "auto" for all that passed the export's precision check.

    Raises:
        InputError: If no variant matches.
    """
    if runtime != AUTO and runtime not in RUNTIMES:
        raise InputError(f"unknown runtime {format_value(runtime)}; choose auto, {', '.join(RUNTIMES)}")
    names = _list_automatic_runtimes(bundle) if runtime == AUTO else [RuntimeName(runtime)]

    available = []
    has_match = False
    for name in names:
        for candidate in RUNTIMES[name].load_class().list_dtypes(bundle):
            available.append(f"{name} in {get_base_dtype(candidate)}")
            is_match = bundle.passes_precision_check(candidate) if dtype == AUTO else matches_dtype(dtype, candidate)
            if is_match:
                has_match = True
                yield Variant(name, str(candidate))

    if not available:
        raise InputError(f"{bundle.path} has no {runtime} engine. Build one with `vecpact engine`.")
    if not has_match:
        raise InputError(
            f"dtype {format_value(dtype)} is not available. On this host, the bundle runs on {', '.join(available)}. "
            f"For float16, w8a8 or int8, export the model with that {format_parameter('dtype')}."
        )


def list_default_variants(bundle: Bundle, runtime: str = AUTO) -> list[Variant]:
    """Return the variants that the dtype "auto" can select: each runtime's fastest, float32 and the bundle's own."""
    seen_runtimes = set()
    variants = []
    for variant in list_variants(bundle, runtime):
        is_fastest = variant.runtime not in seen_runtimes
        seen_runtimes.add(variant.runtime)
        if is_fastest or get_base_dtype(variant.dtype) in (Dtype.FLOAT32, bundle.manifest.default_dtype):
            variants.append(variant)
    return variants


def get_float32_variant() -> Variant:
    """Return float32 on an installed CPU runtime, which an export uses as the baseline for other dtypes."""
    return Variant(_list_cpu_runtimes()[0], Dtype.FLOAT32.value)


def make_placeholder_bundle() -> Bundle:
    """Return a bundle without files that has the dtypes of a default export, to ask which variants a host offers."""
    records = Records(ModelRecord("", {}, "", []), ProcessorRecord(max_tokens=1), PromptPolicy.from_prompts("", ""))
    source = BundleSource(name="", checkpoint_directory=".", prompt_origin="")
    manifest = Manifest(source, records, AUTO, graphs={Dtype.FLOAT32.value: {}, Dtype.BFLOAT16.value: {}})
    return Bundle(Path(), manifest, probes=())


def _list_cpu_runtimes() -> list[RuntimeName]:
    """Return the installed CPU graph runtimes. With none installed, return one whose load error names the extra."""
    return [name for name in CPU_GRAPH_RUNTIMES if RUNTIMES[name].is_installed] or [CPU_GRAPH_RUNTIMES[0]]


def _list_automatic_runtimes(bundle: Bundle) -> list[RuntimeName]:
    cpu_runtimes = _list_cpu_runtimes()
    if len(cpu_runtimes) == len(CPU_GRAPH_RUNTIMES) and not _can_use_cpu_bfloat16(bundle):
        cpu_runtimes.reverse()  # in float32, onnxruntime starts faster and has less overhead for each call
    if devices.detect_gpu() is None:
        return cpu_runtimes

    gpu_runtimes = []
    has_checkpoint = Path(bundle.manifest.source.checkpoint_directory).is_dir()
    for name, spec in RUNTIMES.items():
        if spec.device is Device.CUDA and spec.is_installed and (has_checkpoint or name != RuntimeName.TORCH_CUDA):
            gpu_runtimes.append(RuntimeName(name))
    return gpu_runtimes + cpu_runtimes


def _can_use_cpu_bfloat16(bundle: Bundle) -> bool:
    if not bundle.passes_precision_check(Dtype.BFLOAT16):
        return False
    return Dtype.BFLOAT16 in RUNTIMES[RuntimeName.OPENVINO].load_class().list_dtypes(bundle)
