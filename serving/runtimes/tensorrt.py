"""The TensorRT and TensorRT for RTX runtimes, which run an engine from a bundle."""

import logging
import threading
import weakref
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import SupportsInt, override

import numpy as np

from vecpact.contract.dtypes import get_base_dtype
from vecpact.contract.errors import VecpactError
from vecpact.contract.vectors import Vectors
from vecpact.serving import devices
from vecpact.serving.batching import Batch, split_batch
from vecpact.serving.bundle import Bundle
from vecpact.serving.integrity import PinnedFiles, check_hash
from vecpact.serving.manifest import OptimizationProfile, format_engine_key
from vecpact.serving.runtimes.base import OUTPUT_NAME, BundleRuntime, Device, format_runtime_revision
from vecpact.utils.dependencies import require_extra

logger = logging.getLogger("vecpact")

LIBRARIES = ("tensorrt", "tensorrt-rtx")
MAX_BATCH_TOKENS = 16384
_MAX_BATCH_SIZE = 256
_TYPICAL_QUERY_TOKENS = 32
_PROFILE_LENGTHS = (128, 512, 2048)
_REBUILD_ADVICE = "Rebuild the engine on this host with `vecpact engine`."


@cache
def load_library(library: str) -> tuple[ModuleType, object]:
    """Import one of `LIBRARIES`. Returns its module and its logger, which must outlive every object that uses it."""
    module_name = library.replace("-", "_")
    require_extra(library, "a TensorRT engine", module_name)
    trt = import_module(module_name)

    class ErrorLogger(trt.ILogger):  # type: ignore[name-defined, misc]
        """Replaces the library's logger, which would write to stdout among a command's results."""

        def log(self, severity: SupportsInt, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                logger.error("%s: %s", library, message)

    return trt, ErrorLogger()


def read_plan(bundle: Bundle, library: str, dtype: str) -> bytes:
    """Return the serialized engine of a bundle, after checking that it fits this host.

    Raises:
        VecpactError: If the plan was built with another version or for another GPU, which can crash the library.
        InputError: If the plan file is missing or damaged.
    """
    engine = bundle.manifest.engines[format_engine_key(library, dtype)]
    trt, _ = load_library(library)
    if engine.version != trt.__version__:
        raise VecpactError(
            f"the engine was built with {library} {engine.version}, but this host has {trt.__version__}. "
            f"{_REBUILD_ADVICE}"
        )
    gpu = devices.require_gpu(f"the {library} runtime")
    if gpu.capability not in engine.capabilities or engine.gpu not in (None, gpu.name):
        capabilities = ", ".join(map(str, engine.capabilities))
        raise VecpactError(
            f"the engine was built for {engine.gpu or 'GPUs'} (compute capability {capabilities}), but this host has "
            f"{gpu.name} ({gpu.capability}). {_REBUILD_ADVICE}"
        )

    plan_path = bundle.path / engine.file
    check_hash(plan_path, engine.sha256, _REBUILD_ADVICE)
    with PinnedFiles({plan_path: engine.sha256}).verify_load():
        return plan_path.read_bytes()


def format_plan_name(library: str, dtype: str) -> str:
    """Return the name of a plan file in a bundle."""
    return f"model.{get_base_dtype(dtype)}.{library}.plan"


def build_profiles(max_tokens: int) -> list[OptimizationProfile]:
    """Return the optimization profiles for a model with this token limit.

    The first is for a single query. The others have fewer rows the longer their texts are, because an engine reserves
    memory for its largest shape.
    """
    profiles = [OptimizationProfile(1, max_tokens, opt_shape=(1, min(_TYPICAL_QUERY_TOKENS, max_tokens)))]
    shorter_lengths = [length for length in _PROFILE_LENGTHS if length < max_tokens]
    for length in [*shorter_lengths, max_tokens]:
        batch_size = max(1, min(_MAX_BATCH_SIZE, MAX_BATCH_TOKENS // length))
        profiles.append(OptimizationProfile(batch_size, length, opt_shape=(batch_size, max(1, length // 2))))
    return profiles


def select_profile(profiles: Sequence[OptimizationProfile], batch_size: int, length: int) -> int:
    """Return the index of the first profile that takes the entire batch, or else of the one that takes most rows."""
    candidates = [index for index, profile in enumerate(profiles) if profile.max_length >= length]
    return max(candidates, key=lambda index: min(batch_size, profiles[index].max_batch_size))


class TensorRtRuntime(BundleRuntime):
    """TensorRT on an NVIDIA GPU, with one execution context and one set of device buffers."""

    max_concurrent_batches = 1
    max_batch_tokens = MAX_BATCH_TOKENS
    _library = "tensorrt"

    def __init__(self, bundle: Bundle, dtype: str) -> None:
        plan = read_plan(bundle, self._library, dtype)
        trt, trt_logger = load_library(self._library)
        self.revision = format_runtime_revision(self._library, Device.CUDA, trt.__version__)
        self.dtype = dtype
        self._profiles = bundle.manifest.engines[format_engine_key(self._library, dtype)].profiles
        self._dimension = bundle.dimension

        self._runtime = trt.Runtime(trt_logger)
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        _check_success(self._engine is not None, "load the engine")
        self._context = self._engine.create_execution_context()
        _check_success(self._context is not None, "load the engine")

        self._lock = threading.Lock()
        self._stream = _call_cuda("cudaStreamCreate")
        weakref.finalize(self, _call_cuda, "cudaStreamDestroy", self._stream).atexit = False
        self._buffer_addresses = self._allocate_buffers()

    @classmethod
    @override
    def list_dtypes(cls, bundle: Bundle) -> list[str]:
        dtypes = [dtype for dtype in bundle.dtypes if bundle.manifest.find_engine(cls._library, dtype)]
        return devices.select_gpu_dtypes(dtypes)

    @classmethod
    @override
    def get_installed_revision(cls) -> None:
        return None

    @classmethod
    @override
    def check_device(cls) -> None:
        load_library(cls._library)
        _call_cuda("cudaGetDeviceCount")

    @override
    def run(self, batch: Batch, *, low_latency: bool) -> Vectors:
        batch_size, length = batch["input_ids"].shape
        profile_index = select_profile(self._profiles, batch_size, length)
        parts = split_batch(batch, self._profiles[profile_index].max_batch_size)
        with self._lock:
            if self._context.active_optimization_profile != profile_index:
                is_switched = self._context.set_optimization_profile_async(profile_index, self._stream)
                _check_success(is_switched, "switch profiles")
            return np.concatenate([self._execute(part) for part in parts])

    def _allocate_buffers(self) -> dict[str, int]:
        """Allocate a device buffer for each input and output, large enough for any of them in any profile."""
        output_row_bytes = np.dtype(np.float32).itemsize * self._dimension
        buffer_bytes = 0
        for profile in self._profiles:
            input_row_bytes = np.dtype(np.int64).itemsize * profile.max_length
            buffer_bytes = max(buffer_bytes, profile.max_batch_size * max(input_row_bytes, output_row_bytes))

        addresses = {}
        for tensor_index in range(self._engine.num_io_tensors):
            address = _call_cuda("cudaMalloc", buffer_bytes)
            weakref.finalize(self, _call_cuda, "cudaFree", address).atexit = False
            addresses[self._engine.get_tensor_name(tensor_index)] = address
        return addresses

    def _execute(self, batch: Batch) -> Vectors:
        copy_kind = import_module("cuda.bindings.runtime").cudaMemcpyKind.cudaMemcpyDefault  # infers the direction
        for name, array in batch.items():
            _check_success(self._context.set_input_shape(name, array.shape), f"accept the shape {array.shape}")
            _call_cuda("cudaMemcpy", self._buffer_addresses[name], np.ascontiguousarray(array), array.nbytes, copy_kind)
        for name, address in self._buffer_addresses.items():
            self._context.set_tensor_address(name, address)

        _check_success(self._context.execute_async_v3(self._stream), "run the engine")
        _call_cuda("cudaStreamSynchronize", self._stream)

        vectors = np.empty((len(batch["input_ids"]), self._dimension), np.float32)
        _call_cuda("cudaMemcpy", vectors, self._buffer_addresses[OUTPUT_NAME], vectors.nbytes, copy_kind)
        return vectors


class TensorRtRtxRuntime(TensorRtRuntime):
    """TensorRT for RTX, whose Python API is that of TensorRT."""

    _library = "tensorrt-rtx"


def _call_cuda(function_name: str, *arguments: object) -> int:
    """Call a function of the CUDA runtime API. Returns the handle or address that it created, or 0."""
    function = getattr(import_module("cuda.bindings.runtime"), function_name)
    status, *outputs = function(*arguments)
    if int(status):
        raise VecpactError(f"{function_name} failed with {status.name}. Check the GPU's memory and driver.")
    return int(outputs[0]) if outputs else 0


def _check_success(succeeded: bool, action: str) -> None:
    if not succeeded:
        raise VecpactError(f"TensorRT could not {action}; see its message in the log. {_REBUILD_ADVICE}")
