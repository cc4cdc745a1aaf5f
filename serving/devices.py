"""Detection of this host's CPUs and GPU, without loading a runtime."""

import ctypes
import os
from functools import cache
from typing import NamedTuple

from vecpact.contract.dtypes import Dtype
from vecpact.contract.errors import VecpactError
from vecpact.utils.settings import get_thread_limit

MIN_BFLOAT16_CAPABILITY = 80  # Ampere
_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
_CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76


class GpuInfo(NamedTuple):
    """An NVIDIA GPU.

    Attributes:
        name: The name that the driver reports.
        capability: The compute capability, such as 89 for 8.9.
    """

    name: str
    capability: int


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, which is at most OMP_NUM_THREADS."""
    cpu_count = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cpu_count = len(os.sched_getaffinity(0))
    return min(cpu_count, get_thread_limit() or cpu_count)


@cache
def detect_gpu() -> GpuInfo | None:
    """Return the first NVIDIA GPU that CUDA_VISIBLE_DEVICES allows, or None if there is none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        return None

    name = ctypes.create_string_buffer(256)
    major = ctypes.c_int()
    minor = ctypes.c_int()
    driver.cuDeviceGetName(name, len(name), device)
    driver.cuDeviceGetAttribute(ctypes.byref(major), _CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), _CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return GpuInfo(name.value.decode(), 10 * major.value + minor.value)


def require_gpu(purpose: str) -> GpuInfo:
    """Return the GPU, or raise VecpactError with `purpose` as the subject of its message."""
    gpu = detect_gpu()
    if gpu is None:
        raise VecpactError(f"{purpose} needs an NVIDIA GPU, and none was detected. Run `vecpact doctor` for details.")
    return gpu


def select_gpu_dtypes(dtypes: list[str]) -> list[str]:
    """Return those of `dtypes` that the GPU supports, fastest first. Without a GPU, none is excluded."""
    gpu = detect_gpu()
    if gpu is not None and gpu.capability < MIN_BFLOAT16_CAPABILITY:
        dtypes = [dtype for dtype in dtypes if dtype != Dtype.BFLOAT16]
    return sorted(dtypes, key=lambda dtype: dtype == Dtype.FLOAT32)
