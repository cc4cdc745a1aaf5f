"""The onnxruntime runtimes, for the CPU and for CUDA."""

import warnings
from functools import partial
from pathlib import Path
from typing import override

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from vecpact.contract.dtypes import Dtype, get_base_dtype
from vecpact.contract.errors import VecpactError
from vecpact.contract.vectors import Vectors
from vecpact.serving import devices
from vecpact.serving.batching import Batch
from vecpact.serving.bundle import Bundle
from vecpact.serving.integrity import PinnedFiles
from vecpact.serving.manifest import GraphKind
from vecpact.serving.runtimes.base import (
    CPU_MAX_BATCH_TOKENS,
    CPU_MAX_CONCURRENT_BATCHES,
    OUTPUT_NAME,
    BundleRuntime,
    Device,
    format_runtime_revision,
)
from vecpact.utils.forking import ProcessLocal

_CUDA_PROVIDER = "CUDAExecutionProvider"
# In so short a text, quantization errors do not average out, so w8a8 runs it in float32.
_MAX_FLOAT32_FALLBACK_TOKENS = 6
# On a CPU, this fused kernel takes five times as long as the two that it replaces.
_DISABLED_OPTIMIZERS = ["SkipLayerNormFusion"]


class OnnxCpuRuntime(BundleRuntime):
    """onnxruntime on the CPU.

    It has two sessions, each created on first use: one runs a batch on all cores for low latency, and the other runs
    one batch per core for throughput. onnxruntime has no 16-bit CPU kernels, so the portable graphs of those dtypes
    compute float32 products of values that are rounded to 16 bits.
    """

    max_batch_tokens = CPU_MAX_BATCH_TOKENS

    def __init__(self, bundle: Bundle, dtype: str) -> None:
        cpu_count = devices.get_cpu_count()
        self.revision = self.get_installed_revision()
        self.dtype = dtype
        self.max_concurrent_batches = min(cpu_count, CPU_MAX_CONCURRENT_BATCHES)
        self._dimension = bundle.dimension

        create_session = partial(_create_cpu_session, bundle, bundle.get_graph_path(dtype, GraphKind.PORTABLE))
        self._latency_session = ProcessLocal(partial(create_session, cpu_count))
        self._throughput_session = self._latency_session
        if cpu_count > 1:
            # Each calling thread computes too, so the pool gets only the cores that no caller uses.
            thread_count = 1 + cpu_count - self.max_concurrent_batches
            self._throughput_session = ProcessLocal(partial(create_session, thread_count))

        self._float32_runtime = None
        if get_base_dtype(dtype) is Dtype.W8A8:
            self._float32_runtime = OnnxCpuRuntime(bundle, Dtype.FLOAT32)

    @classmethod
    @override
    def list_dtypes(cls, bundle: Bundle) -> list[str]:
        return bundle.dtypes

    @classmethod
    @override
    def get_installed_revision(cls) -> str:
        return format_runtime_revision("onnxruntime", Device.CPU, onnxruntime.__version__)

    @override
    def run(self, batch: Batch, *, low_latency: bool) -> Vectors:
        if self._float32_runtime is None:
            return self._run_session(batch, low_latency)
        is_short = batch["attention_mask"].sum(axis=1) <= _MAX_FLOAT32_FALLBACK_TOKENS
        if not is_short.any():
            return self._run_session(batch, low_latency)

        vectors = np.empty((len(is_short), self._dimension), np.float32)
        vectors[is_short] = self._float32_runtime.run(_select_rows(batch, is_short), low_latency=low_latency)
        if not is_short.all():
            vectors[~is_short] = self._run_session(_select_rows(batch, ~is_short), low_latency)
        return vectors

    def _run_session(self, batch: Batch, low_latency: bool) -> Vectors:
        session, files = (self._latency_session if low_latency else self._throughput_session).get()
        with files.verify_content():
            vectors: Vectors = session.run(None, batch)[0]
        return vectors


class OnnxCudaRuntime(BundleRuntime):
    """onnxruntime on an NVIDIA GPU."""

    max_concurrent_batches = 2
    max_batch_tokens = 16384

    def __init__(self, bundle: Bundle, dtype: str) -> None:
        self.check_device()
        self.revision = self.get_installed_revision()
        self.dtype = dtype

        providers = [(_CUDA_PROVIDER, {"use_tf32": 0})]  # TF32 would make float32 less precise than its contract
        graph_path = bundle.get_graph_path(dtype, GraphKind.FAST)
        self._files = bundle.pin_graph(graph_path)
        with warnings.catch_warnings(action="ignore"), self._files.verify_load():
            self._session = onnxruntime.InferenceSession(graph_path, None, providers)
        if _CUDA_PROVIDER not in self._session.get_providers():  # onnxruntime raises no error for this
            raise VecpactError("onnxruntime could not start CUDA and fell back to the CPU. Check CUDA and cuDNN.")
        self._session.disable_fallback()

    @classmethod
    @override
    def list_dtypes(cls, bundle: Bundle) -> list[str]:
        return devices.select_gpu_dtypes(bundle.float_dtypes)

    @classmethod
    @override
    def get_installed_revision(cls) -> str:
        return format_runtime_revision("onnxruntime", Device.CUDA, onnxruntime.__version__)

    @classmethod
    @override
    def check_device(cls) -> None:
        devices.require_gpu("the onnxruntime-cuda runtime")
        if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
            raise VecpactError(
                "the imported onnxruntime is the CPU build, which hides onnxruntime-gpu. Uninstall both, then install "
                "the extra vecpact[gpu]."
            )
        onnxruntime.preload_dlls()

    @override
    def run(self, batch: Batch, *, low_latency: bool) -> Vectors:
        binding = self._session.io_binding()
        for name, array in batch.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(OUTPUT_NAME, "cuda")
        with self._files.verify_content():
            self._session.run_with_iobinding(binding)
        vectors: Vectors = binding.copy_outputs_to_cpu()[0]
        return vectors


def _create_cpu_session(
    bundle: Bundle, graph_path: Path, thread_count: int
) -> tuple[onnxruntime.InferenceSession, PinnedFiles]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.enable_mem_pattern = False  # it would allocate a new block of memory for each new shape
    options.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores between calls
    files = bundle.pin_graph(graph_path)
    with files.verify_load():
        session = onnxruntime.InferenceSession(
            graph_path, options, ["CPUExecutionProvider"], disabled_optimizers=_DISABLED_OPTIMIZERS
        )
    return session, files


def _select_rows(batch: Batch, is_selected: NDArray[np.bool_]) -> Batch:
    """Return some rows of a batch, without the padding that only the other rows need."""
    length = batch["attention_mask"][is_selected].sum(axis=1).max()
    return {
        name: array[is_selected, :length] if array.ndim == 2 else array[is_selected] for name, array in batch.items()
    }
