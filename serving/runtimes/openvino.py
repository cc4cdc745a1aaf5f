"""The OpenVINO runtime for the CPU, which computes in bfloat16 where the processor supports it."""

import threading
from functools import cache
from itertools import count
from typing import NamedTuple, override

import numpy as np
import openvino

from vecpact.contract.dtypes import Dtype, get_base_dtype
from vecpact.contract.errors import VecpactError
from vecpact.contract.parameters import format_parameter
from vecpact.contract.vectors import Vectors
from vecpact.serving.batching import Batch
from vecpact.serving.bundle import WEIGHTS_FILE, Bundle
from vecpact.serving.devices import get_cpu_count
from vecpact.serving.manifest import GraphKind
from vecpact.serving.runtimes.base import (
    CPU_MAX_BATCH_TOKENS,
    CPU_MAX_CONCURRENT_BATCHES,
    BundleRuntime,
    Device,
    format_runtime_revision,
)
from vecpact.utils.forking import ForkGuard, keep_alive_after_fork

# A change of the input shape costs as much as a short query, so a single text is padded to a multiple of this.
_LENGTH_MULTIPLE = 16
# A length that occurs often gets a model with a static shape. A single search never reaches the number of uses.
_STATIC_LENGTHS = (16, 32, 48, 64)
_USES_BEFORE_STATIC_COMPILATION = 32
_MAX_STATIC_WEIGHT_BYTES = 200_000_000  # each compiled model has its own copy of the weights
_FORK_GUARD = ForkGuard("OpenVINO")

_get_core = cache(openvino.Core)

# OpenVINO binds to numpy on first use, and deadlocks if two threads do that at once.
_ = openvino.Tensor(openvino.Type.i64, [1]).data


class _CompiledModelKey(NamedTuple):
    stream_count: int
    static_length: int | None = None  # of its single text, or None for batches of any shape


class OpenVinoRuntime(BundleRuntime):
    """OpenVINO on the CPU.

    It compiles the graph twice, each on first use: with one stream on all cores for low latency, and with one stream
    per core for throughput.
    """

    max_batch_tokens = CPU_MAX_BATCH_TOKENS

    def __init__(self, bundle: Bundle, dtype: str) -> None:
        _FORK_GUARD.check()
        keep_alive_after_fork(self)
        keep_alive_after_fork(_get_core())
        self.revision = self.get_installed_revision()
        self.dtype = dtype
        self.max_concurrent_batches = min(get_cpu_count(), CPU_MAX_CONCURRENT_BATCHES)
        self._max_tokens = bundle.records.processor.max_tokens

        # For bfloat16, OpenVINO takes the float32 graph and chooses which nodes to run in 16 bits.
        self._precision = openvino.Type.bf16 if dtype == Dtype.BFLOAT16 else openvino.Type.f32
        graph_dtype = Dtype.FLOAT32 if get_base_dtype(dtype).is_float else dtype
        graph_path = bundle.get_graph_path(graph_dtype, GraphKind.FAST)
        self._files = bundle.pin_graph(graph_path)
        with self._files.verify_load():
            self._graph = _get_core().read_model(graph_path)

        self._compile_lock = threading.Lock()
        self._compiled_models: dict[_CompiledModelKey, openvino.CompiledModel] = {}
        self._idle_requests: dict[_CompiledModelKey, list[openvino.InferRequest]] = {}  # each serves one thread
        self._use_counters = {}  # by length; `next` on a counter is atomic
        if (bundle.path / WEIGHTS_FILE).stat().st_size <= _MAX_STATIC_WEIGHT_BYTES:
            self._use_counters = {length: count() for length in _STATIC_LENGTHS}

    @classmethod
    @override
    def list_dtypes(cls, bundle: Bundle) -> list[str]:
        dtypes = [Dtype.FLOAT32.value]
        if "BF16" in _get_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
            dtypes.insert(0, Dtype.BFLOAT16.value)
        return dtypes + [dtype for dtype in bundle.dtypes if get_base_dtype(dtype) is Dtype.INT8]

    @classmethod
    @override
    def get_installed_revision(cls) -> str:
        return format_runtime_revision("openvino", Device.CPU, openvino.__version__)

    @override
    def run(self, batch: Batch, *, low_latency: bool) -> Vectors:
        _FORK_GUARD.check()
        if not low_latency:
            key = _CompiledModelKey(self.max_concurrent_batches)
        elif len(batch["input_ids"]) == 1:
            batch = self._pad_single_text(batch)
            key = self._select_single_text_model(batch["input_ids"].shape[1])
        else:
            key = _CompiledModelKey(stream_count=1)

        idle_requests = self._idle_requests.setdefault(key, [])
        try:
            request = idle_requests.pop()
        except IndexError:
            request = self._create_request(key)
        with self._files.verify_content():
            vectors: Vectors = request.infer(batch)[0]
        idle_requests.append(request)
        return vectors

    def _pad_single_text(self, batch: Batch) -> Batch:
        length = batch["input_ids"].shape[1]
        padding_length = max(0, min(-length % _LENGTH_MULTIPLE, self._max_tokens - length))
        padding = np.zeros((1, padding_length), np.int64)
        return batch | {name: np.hstack([batch[name], padding]) for name in ("input_ids", "attention_mask")}

    def _select_single_text_model(self, length: int) -> _CompiledModelKey:
        """Return the static model for `length` if it is ready. It compiles in the background, so no query waits."""
        static_key = _CompiledModelKey(stream_count=1, static_length=length)
        if length in self._use_counters and next(self._use_counters[length]) == _USES_BEFORE_STATIC_COMPILATION:
            threading.Thread(target=self._compile_model, args=(static_key,), daemon=False).start()
        return static_key if static_key in self._compiled_models else _CompiledModelKey(stream_count=1)

    def _create_request(self, key: _CompiledModelKey) -> openvino.InferRequest:
        with self._compile_lock:
            if key not in self._compiled_models:
                self._compile_model(key)
            return self._compiled_models[key].create_infer_request()

    def _compile_model(self, key: _CompiledModelKey) -> None:
        graph = self._graph
        if key.static_length is not None:
            graph = graph.clone()
            shape = [1, key.static_length]
            graph.reshape({port: shape[: len(port.partial_shape)] for port in graph.inputs})
        config = {
            "INFERENCE_PRECISION_HINT": self._precision,
            "NUM_STREAMS": key.stream_count,
            "INFERENCE_NUM_THREADS": get_cpu_count(),
            "ENABLE_CPU_PINNING": False,  # the pinned threads of two processes would share cores
        }
        with self._files.verify_content():
            compiled_model = _get_core().compile_model(graph, "CPU", config)

        actual_precision = compiled_model.get_property("INFERENCE_PRECISION_HINT")
        if actual_precision != self._precision:
            raise VecpactError(
                f"OpenVINO chose the precision {actual_precision}, but {self.dtype} was requested. Use "
                f"{format_parameter('dtype', 'float32')}."
            )
        self._compiled_models[key] = compiled_model
