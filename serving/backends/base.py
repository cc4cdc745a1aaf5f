"""The interface between an embedder and whatever runs its model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from vecpact.contract.fingerprint import Contract
from vecpact.contract.probes import Role
from vecpact.contract.vectors import Vectors
from vecpact.serving.batching import BatchLimits
from vecpact.serving.media.types import Media, MediaEmbedding
from vecpact.serving.preprocessing import TokenizedText

# Returns the contracts that an index accepts. If its argument is true, it first reads the index state again.
ListContracts = Callable[[bool], Sequence[Contract]]


class EmbeddingBackend(Protocol):
    """Runs a model. All methods must be thread-safe. A subclass for text needs to implement only `embed_batch`.

    Attributes:
        batch_limits: The limits of one batch.
        max_concurrent_batches: The number of batches that it can run at once. With 0, batches run one at a time on
            the caller's thread.
        is_self_batching: Whether `embed_batch` takes any number of texts and forms the batches itself.
        max_media_bytes: The size limit of a media file.
        media_unavailable_reason: Why it cannot embed media, or None if it can.
    """

    batch_limits: BatchLimits
    max_concurrent_batches: int
    is_self_batching: bool = False
    max_media_bytes: int = 16 * 2**30
    media_unavailable_reason: str | None = "this kind of endpoint accepts only text"

    def embed_batch(self, texts: Sequence[TokenizedText], role: Role, *, low_latency: bool = False) -> Vectors:
        """Embed one batch.

        Args:
            texts: The texts of the batch.
            role: The role that they were tokenized for.
            low_latency: No other batch runs at the same time, so this one may use every core.

        Returns:
            One row for each text. The rows have not been validated or normalized.
        """

    def embed_media(self, span: Media) -> MediaEmbedding:
        """Embed one image or one span of a recording. It is called only if `media_unavailable_reason` is None."""
        raise TypeError(f"{type(self).__name__} does not embed media")

    def check_available(self) -> None:
        """Raise VecpactError if the model's server does not respond."""
        return

    def get_notes(self) -> list[str]:
        """Return irregularities of the vectors so far that validation has corrected, as sentences for the user."""
        return []

    def with_accepted_contracts(self, list_contracts: ListContracts) -> EmbeddingBackend:
        """Return a backend whose server may switch to any contract that `list_contracts` returns.

        A backend whose contract cannot change returns itself.
        """
        return self

    def close(self) -> None:
        """Release threads and connections."""
        return
