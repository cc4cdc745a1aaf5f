"""The runtime with which the front model calls the encoder model."""

import json
from collections.abc import Mapping
from typing import override

import numpy as np
import triton_python_backend_utils as triton

from vecpact.contract.errors import VecpactError
from vecpact.contract.vectors import Vectors
from vecpact.serving.batching import Batch, split_batch
from vecpact.serving.bundle import Bundle
from vecpact.serving.manifest import OptimizationProfile
from vecpact.serving.runtimes import tensorrt
from vecpact.serving.runtimes.base import OUTPUT_NAME, Runtime, format_runtime_revision
from vecpact.triton_models.identity import EncoderIdentity
from vecpact.triton_models.tensors import NamedArrays, convert_to_arrays, convert_to_tensors
from vecpact.utils.settings import get_triton_version

_UNLIMITED_BATCH_SIZE = 2**31


class EncoderRuntime(Runtime):
    """Sends batches to the encoder model on the same Triton server.

    Args:
        bundle: The front model's copy of the bundle, which needs no graphs.
        parameters: The parameters of the front model's config.
        max_batch_size: The `max_batch_size` of both models, or 0 if Triton's batching is turned off.

    Attributes:
        identity: What an encoder on the Python backend has loaded, or None for the other backends.

    Raises:
        VecpactError: If the encoder fails, or the version of its backend is unknown.
    """

    max_concurrent_batches = 0  # each batch is sent from Triton's own thread
    max_batch_tokens = tensorrt.MAX_BATCH_TOKENS

    def __init__(self, bundle: Bundle, parameters: Mapping[str, str], max_batch_size: int) -> None:
        self._encoder_name = parameters["encoder"]
        self._is_batched = max_batch_size > 0
        self._max_batch_size = max_batch_size or _UNLIMITED_BATCH_SIZE
        self._profiles = [OptimizationProfile.from_json(data) for data in json.loads(parameters.get("profiles", "[]"))]

        self.identity: EncoderIdentity | None = None
        if parameters["backend"] == "python":
            self.identity = self._fetch_identity(bundle)
            self.revision = self.identity.runtime_revision
            self.dtype = self.identity.dtype
        else:
            self.revision = _format_backend_revision(parameters["backend"], parameters["device"])
            self.dtype = parameters["dtype"]

    @override
    def run(self, batch: Batch, *, low_latency: bool) -> Vectors:
        outputs = [self._call_encoder(part) for part in split_batch(batch, self._get_max_batch_size(batch))]
        if self.identity and any(_read_identity(output) != self.identity for output in outputs):
            raise VecpactError(
                f"{self._encoder_name} was replaced by another model. Restore it, or reload the front model too."
            )
        return np.concatenate([output[OUTPUT_NAME] for output in outputs])

    def _fetch_identity(self, bundle: Bundle) -> EncoderIdentity:
        probe = bundle.probes[0]
        batch = bundle.load_preprocessor().build_batch([probe.token_ids], probe.role)
        return _read_identity(self._call_encoder(batch))

    def _get_max_batch_size(self, batch: Batch) -> int:
        """Return how many rows of `batch` the encoder accepts in one request."""
        if not self._profiles:
            return self._max_batch_size
        batch_size, length = batch["input_ids"].shape
        profile = self._profiles[tensorrt.select_profile(self._profiles, batch_size, length)]
        return min(self._max_batch_size, profile.max_batch_size)

    def _call_encoder(self, batch: Batch) -> NamedArrays:
        if self._is_batched:  # Triton expects an input with one value for each row as a column
            batch = {name: array.reshape(len(array), -1) for name, array in batch.items()}
        request = triton.InferenceRequest(
            model_name=self._encoder_name,
            inputs=convert_to_tensors(batch),
            requested_output_names=[],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU, 0),
        )

        response = request.exec()
        if response.has_error():
            raise VecpactError(f"{self._encoder_name} failed: {response.error().message()}")
        # The arrays are copied, because the response owns their memory.
        return {name: array.copy() for name, array in convert_to_arrays(response.output_tensors()).items()}


def _read_identity(outputs: NamedArrays) -> EncoderIdentity:
    return EncoderIdentity.parse(outputs["identity"].flat[0].decode())


def _format_backend_revision(backend: str, device: str) -> str:
    """Identify one of Triton's own backends by the Triton release, which has exactly one version of each backend."""
    version = get_triton_version()
    if not version:
        raise VecpactError(
            "the environment variable TRITON_SERVER_VERSION is not set, but the contract includes Triton's version. "
            "Set it as NVIDIA's images do."
        )
    return format_runtime_revision(f"triton-{backend}", device, version)
