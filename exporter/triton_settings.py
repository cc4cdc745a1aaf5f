"""The settings of a Triton model repository."""

import re
from dataclasses import dataclass
from enum import StrEnum

from vecpact.contract.dtypes import AUTO, Dtype
from vecpact.contract.errors import InputError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.serving.bundle import Bundle
from vecpact.serving.runtimes.base import Device
from vecpact.serving.runtimes.registry import RUNTIMES, RuntimeName

ENCODER_SUFFIX = "_encoder"

_NAME_PATTERN = re.compile(r"[a-z]([a-z0-9-]{0,40}[a-z0-9])?")
_PYTHON_BACKEND_RUNTIMES = (AUTO, RuntimeName.ONNXRUNTIME_CUDA, RuntimeName.OPENVINO, RuntimeName.ONNXRUNTIME)


class TritonBackend(StrEnum):
    """The Triton backend that runs the encoder model. The front model always runs on the Python backend."""

    PYTHON = "python"
    ONNXRUNTIME = "onnxruntime"
    TENSORRT = "tensorrt"


@dataclass(frozen=True)
class TritonSettings:
    """How a Triton repository serves a bundle.

    Attributes:
        name: The name of the front model, which clients call.
        backend: The backend of the encoder model.
        device: The device that the encoder computes on.
        runtime: For the Python backend, a runtime's name or "auto". It is "auto" for the other backends.
        dtype: The dtype of one of the bundle's graphs. For the Python backend, it can also be "auto".
    """

    name: str
    backend: TritonBackend
    device: Device
    runtime: str
    dtype: str

    @property
    def encoder_name(self) -> str:
        """The name of the encoder model."""
        return self.name + ENCODER_SUFFIX

    def to_json(self) -> dict[str, str]:
        """Return the settings as `vecpact triton` prints them and as the deployment templates read them."""
        return {
            "name": self.name,
            "backend": self.backend.value,
            "device": self.device.value,
            "runtime": self.runtime,
            "dtype": self.dtype,
        }


def resolve_triton_settings(
    bundle: Bundle, *, name: str, backend: str, device: str | None, runtime: str, dtype: str
) -> TritonSettings:
    """Validate the arguments of `write_repository`, which documents them, and fill in their defaults.

    Raises:
        InputError: If an argument is invalid, or does not fit the backend or the bundle.
        ParityError: If `dtype` failed the bundle's precision check.
    """
    if not _NAME_PATTERN.fullmatch(name):
        raise InputError(
            f"the name {format_value(name)} is not valid in Kubernetes. Use at most 42 lower-case letters, digits and "
            "hyphens, start with a letter, and do not end with a hyphen."
        )
    if backend not in tuple(TritonBackend):
        raise InputError(f"unknown backend {format_value(backend)}; choose one of {', '.join(TritonBackend)}")

    resolved_backend = TritonBackend(backend)
    resolved_device = _resolve_device(resolved_backend, device, runtime)
    resolved_runtime = _resolve_runtime(resolved_backend, resolved_device, runtime)

    # Only the Python backend can select a dtype when it loads the model.
    if resolved_backend is not TritonBackend.PYTHON or dtype != AUTO:
        dtype = bundle.resolve_dtype(dtype, Dtype.BFLOAT16 if resolved_device is Device.CUDA else Dtype.FLOAT32)
    bundle.check_precision(dtype)
    return TritonSettings(name, resolved_backend, resolved_device, resolved_runtime, dtype)


def _resolve_device(backend: TritonBackend, device: str | None, runtime: str) -> Device:
    if backend is TritonBackend.PYTHON and runtime in RUNTIMES:
        return RUNTIMES[runtime].device
    if not device:
        return Device.CPU if backend is TritonBackend.PYTHON else Device.CUDA

    supported_devices = [Device.CUDA] if backend is TritonBackend.TENSORRT else list(Device)
    if device not in supported_devices:
        raise InputError(
            f"the {backend} backend runs on {' or '.join(supported_devices)}, not on {format_value(device)}. Omit "
            f"{format_parameter('device')} to use the default."
        )
    return Device(device)


def _resolve_runtime(backend: TritonBackend, device: Device, runtime: str) -> str:
    supported_runtimes = _PYTHON_BACKEND_RUNTIMES if backend is TritonBackend.PYTHON else (AUTO,)
    if runtime not in supported_runtimes:
        raise InputError(
            f"with the {backend} backend, {format_parameter('runtime')} can be {', '.join(supported_runtimes)}, but it "
            f"is {format_value(runtime)}"
        )
    if backend is TritonBackend.PYTHON and device is Device.CUDA and runtime == AUTO:
        return RuntimeName.ONNXRUNTIME_CUDA.value  # "auto" could fall back to the CPU, but the user requested a GPU
    return runtime
