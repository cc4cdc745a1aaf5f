"""The torch runtime for the CPU. It runs the checkpoint that the bundle was exported from, after checking its hash."""

from typing import override

import torch

from vecpact.contract.dtypes import Dtype
from vecpact.contract.vectors import Vectors
from vecpact.serving import devices
from vecpact.serving.batching import Batch
from vecpact.serving.bundle import Bundle
from vecpact.serving.modeling.checkpoint import load_source_model, supports_bfloat16
from vecpact.serving.modeling.encoder import TextEncoder
from vecpact.serving.runtimes.base import CPU_MAX_BATCH_TOKENS, BundleRuntime, Device, format_runtime_revision
from vecpact.utils.forking import TORCH_FORK_GUARD


class TorchRuntime(BundleRuntime):
    """torch on the CPU. A batch is packed into one row, so that the layers process no padding."""

    max_concurrent_batches = 1
    max_batch_tokens = min(CPU_MAX_BATCH_TOKENS * devices.get_cpu_count(), 8192)
    _device = Device.CPU

    def __init__(self, bundle: Bundle, dtype: str) -> None:
        self.revision = self.get_installed_revision()
        self.dtype = dtype
        self._encoder = TextEncoder(load_source_model(bundle), bundle.records.processor.pooling, bundle.dimension)
        self._encoder.compute_dtype = getattr(torch, dtype)
        for module in self._encoder.transformer.modules():
            if isinstance(module, torch.nn.Linear):
                module.to(self._encoder.compute_dtype)
        self._encoder.to(self._device.value)

    @classmethod
    @override
    def list_dtypes(cls, bundle: Bundle) -> list[str]:
        fastest_dtype = Dtype.BFLOAT16 if supports_bfloat16(Device.CPU) else Dtype.FLOAT32
        return sorted(bundle.float_dtypes, key=lambda dtype: dtype != fastest_dtype)

    @classmethod
    @override
    def get_installed_revision(cls) -> str:
        return format_runtime_revision("torch", cls._device, torch.__version__)

    @override
    def run(self, batch: Batch, *, low_latency: bool) -> Vectors:
        TORCH_FORK_GUARD.check()
        with torch.inference_mode():
            vectors: Vectors = self._encoder.encode_batch(batch, self._device.value).cpu().numpy()
        return vectors
