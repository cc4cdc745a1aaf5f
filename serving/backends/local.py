"""A backend that runs a bundle in this process."""

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, override

from vecpact.contract.probes import Role
from vecpact.contract.vectors import Vectors
from vecpact.serving.backends.base import EmbeddingBackend
from vecpact.serving.batching import BatchLimits
from vecpact.serving.bundle import Bundle
from vecpact.serving.media.types import Media, MediaEmbedding
from vecpact.serving.preprocessing import TextPreprocessor, TokenizedText
from vecpact.serving.runtimes.base import Device, Runtime
from vecpact.utils.dependencies import describe_missing_extra

if TYPE_CHECKING:
    from vecpact.serving.media.multimodal_model import MultimodalModel

_TOKENS_PER_PADDING_TOKEN = 32  # where padding is expensive, it may take this fraction of a batch's token limit


class LocalBackend(EmbeddingBackend):
    """Embeds text on a runtime, and media on the bundle's checkpoint, which is loaded on first use.

    Args:
        bundle: The model.
        runtime: Executes the bundle's text graph.
        preprocessor: The bundle's preprocessor, which pads the batches.
        media_device: The device on which media are embedded.
    """

    def __init__(self, bundle: Bundle, runtime: Runtime, preprocessor: TextPreprocessor, media_device: Device) -> None:
        self.runtime = runtime
        self.batch_limits = _get_batch_limits(runtime)
        self.max_concurrent_batches = runtime.max_concurrent_batches
        self.media_unavailable_reason = describe_missing_extra(
            "media", "embedding media", "av", "pillow_heif", "sentence_transformers"
        )
        self._bundle = bundle
        self._preprocessor = preprocessor
        self._media_device = media_device
        self._multimodal_model: MultimodalModel | None = None
        self._load_lock = threading.Lock()

    @override
    def embed_batch(self, texts: Sequence[TokenizedText], role: Role, *, low_latency: bool = False) -> Vectors:
        batch = self._preprocessor.build_batch([text.token_ids for text in texts], role)
        return self.runtime.run(batch, low_latency=low_latency)

    @override
    def embed_media(self, span: Media) -> MediaEmbedding:
        from vecpact.serving.media.multimodal_model import MultimodalModel

        with self._load_lock:
            if self._multimodal_model is None:
                self._multimodal_model = MultimodalModel.load(self._bundle, self._media_device)
            model = self._multimodal_model
        return model.embed(span)

    @override
    def close(self) -> None:
        self._multimodal_model = None


def _get_batch_limits(runtime: Runtime) -> BatchLimits:
    # A runtime without concurrent batches only forwards each batch to another model, which splits it again.
    is_padding_free = runtime.has_free_padding or not runtime.max_concurrent_batches
    max_padding_tokens = math.inf if is_padding_free else runtime.max_batch_tokens // _TOKENS_PER_PADDING_TOKEN
    return BatchLimits(runtime.max_batch_tokens, max_padding_tokens=max_padding_tokens)
