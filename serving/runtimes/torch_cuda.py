"""The torch runtime for NVIDIA GPUs."""

import threading
from typing import NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from vecpact.contract.errors import VecpactError
from vecpact.contract.vectors import Vectors
from vecpact.serving import devices
from vecpact.serving.batching import Batch
from vecpact.serving.bundle import Bundle
from vecpact.serving.modeling.attention import PackedBatch, compute_cu_seqlens
from vecpact.serving.runtimes.base import Device
from vecpact.serving.runtimes.torch import TorchRuntime
from vecpact.utils.forking import TORCH_FORK_GUARD

_MAX_GRAPH_TOKENS = 2048  # after padding; the kernels of a larger batch take longer to run than to launch
_MIN_GRAPH_LENGTH = 16
_CU_SEQLENS = "cu_seqlens"
_gpu_lock = threading.Lock()  # CUDA graphs share their buffers, and nothing else may run during a capture


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    output: Tensor


class TorchCudaRuntime(TorchRuntime):
    """torch on CUDA. A small batch is padded to powers of two and replays a CUDA graph.

    It uses no pinned memory, because torch can crash if one thread frees that while another captures a graph.
    """

    max_concurrent_batches = 2  # one batch is padded while another runs
    max_batch_tokens = 32768
    _device = Device.CUDA

    def __init__(self, bundle: Bundle, dtype: str) -> None:
        self.check_device()
        super().__init__(bundle, dtype)
        self.has_free_padding = self._encoder.supports_packing
        self._max_tokens = bundle.records.processor.max_tokens
        self._graphs_by_shape: dict[tuple[int, int], _CapturedGraph] = {}
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]  # the default stream cannot be captured
        torch.cuda.synchronize()

    @classmethod
    @override
    def list_dtypes(cls, bundle: Bundle) -> list[str]:
        return devices.select_gpu_dtypes(bundle.float_dtypes)

    @classmethod
    @override
    def check_device(cls) -> None:
        devices.require_gpu("the torch-cuda runtime")
        if not torch.cuda.is_available():
            raise VecpactError(f"torch {torch.__version__} cannot use the GPU. Install a build for this driver's CUDA.")

    @override
    def run(self, batch: Batch, *, low_latency: bool) -> Vectors:
        TORCH_FORK_GUARD.check()
        batch_size, length = batch["input_ids"].shape
        padded_batch_size = _round_up_to_power_of_two(batch_size)
        padded_length = min(_round_up_to_power_of_two(max(length, _MIN_GRAPH_LENGTH)), self._max_tokens)
        with torch.inference_mode(), _gpu_lock, torch.cuda.stream(self._stream):
            if self._encoder.supports_packing and padded_batch_size * padded_length <= _MAX_GRAPH_TOKENS:
                return self._replay_graph(batch, (padded_batch_size, padded_length))[:batch_size].cpu().numpy()
            return super().run(batch, low_latency=low_latency)

    def _replay_graph(self, batch: Batch, shape: tuple[int, int]) -> Tensor:
        arrays = _build_graph_inputs(batch, shape)
        if shape not in self._graphs_by_shape:
            tensors = {name: torch.from_numpy(array).to("cuda", non_blocking=True) for name, array in arrays.items()}
            self._graphs_by_shape[shape] = self._capture_graph(tensors)

        captured = self._graphs_by_shape[shape]
        for name, array in arrays.items():
            captured.inputs[name].copy_(torch.from_numpy(array), non_blocking=True)
        captured.graph.replay()
        return captured.output

    def _capture_graph(self, inputs: dict[str, Tensor]) -> _CapturedGraph:
        batch_size, length = inputs["input_ids"].shape
        encoder_inputs = {name: tensor for name, tensor in inputs.items() if name != _CU_SEQLENS}

        def run_encoder() -> Tensor:
            packed_batch = PackedBatch(torch.arange(batch_size * length, device="cuda"), inputs[_CU_SEQLENS], length)
            vectors: Tensor = self._encoder(**encoder_inputs, packed_batch=packed_batch)
            return vectors

        run_encoder()  # libraries initialize on first use, which is not allowed during a capture
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
        try:
            return _CapturedGraph(graph, inputs, run_encoder())
        finally:
            graph.capture_end()


def _build_graph_inputs(batch: Batch, shape: tuple[int, int]) -> dict[str, np.ndarray]:
    """Pad a batch to `shape`, and add its sequence boundaries.

    The padding of each text is packed as a sequence of its own, so batches of one shape differ only in their values.
    """
    arrays: dict[str, np.ndarray] = {}
    for name, array in batch.items():
        arrays[name] = np.zeros(shape[: array.ndim], np.int64)
        arrays[name][tuple(slice(size) for size in array.shape)] = array
    text_lengths = arrays["attention_mask"].sum(axis=1)
    padding_lengths = shape[1] - text_lengths
    arrays[_CU_SEQLENS] = compute_cu_seqlens(np.column_stack([text_lengths, padding_lengths]).ravel())
    return arrays


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()
