"""A backend that keeps only the leading components of another backend's vectors."""

from collections.abc import Sequence
from typing import override

from vecpact.contract.probes import Role
from vecpact.contract.vectors import Vectors
from vecpact.serving.backends.base import EmbeddingBackend, ListContracts
from vecpact.serving.media.types import Media, MediaEmbedding
from vecpact.serving.preprocessing import TokenizedText


class TruncatedBackend(EmbeddingBackend):
    """Truncates the vectors of `inner` to `dimension`. The embedder normalizes them afterwards."""

    def __init__(self, inner: EmbeddingBackend, dimension: int) -> None:
        self._inner = inner
        self._dimension = dimension
        self.batch_limits = inner.batch_limits
        self.max_concurrent_batches = inner.max_concurrent_batches
        self.is_self_batching = inner.is_self_batching
        self.max_media_bytes = inner.max_media_bytes
        self.media_unavailable_reason = inner.media_unavailable_reason

    @override
    def embed_batch(self, texts: Sequence[TokenizedText], role: Role, *, low_latency: bool = False) -> Vectors:
        return self._inner.embed_batch(texts, role, low_latency=low_latency)[:, : self._dimension]

    @override
    def embed_media(self, span: Media) -> MediaEmbedding:
        embedding = self._inner.embed_media(span)
        return MediaEmbedding(embedding.vector[: self._dimension], embedding.token_count)

    @override
    def check_available(self) -> None:
        self._inner.check_available()

    @override
    def get_notes(self) -> list[str]:
        return self._inner.get_notes()

    @override
    def with_accepted_contracts(self, list_contracts: ListContracts) -> EmbeddingBackend:
        inner = self._inner.with_accepted_contracts(list_contracts)
        return self if inner is self._inner else TruncatedBackend(inner, self._dimension)

    @override
    def close(self) -> None:
        self._inner.close()
