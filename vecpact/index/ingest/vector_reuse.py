"""Reuse of stored vectors for the unchanged chunks of a changed document."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from vecpact.index.handle import IndexHandle
from vecpact.index.media_payload import get_media_identity
from vecpact.index.payload_keys import CONTENT_HASH, MEDIA, TEXT, TITLE
from vecpact.index.points import Point
from vecpact.index.state import IndexState
from vecpact.index.validation import VectorsByName


class _ChunkContent(NamedTuple):
    """Everything in a chunk that its vector depends on."""

    title: str
    text: str
    media_identity: tuple[str | float, ...] | None


def reuse_stored_vectors(handle: IndexHandle, points: Sequence[Point], replaced_ids: Sequence[str]) -> None:
    """Give each of `points`, in place, the vectors of a stored chunk that has the same content.

    Args:
        handle: The index.
        points: The chunks that are about to be written.
        replaced_ids: The stored documents whose chunks are searched for the same content.
    """
    if not replaced_ids:
        return
    vectors_by_content = handle.states.retry_on_state_change(partial(_read_reusable_vectors, handle, replaced_ids))
    if not vectors_by_content:
        return

    for point in points:
        if vectors := vectors_by_content.get(_get_chunk_content(point)):
            point.vectors.update(vectors)


def _read_reusable_vectors(
    handle: IndexHandle, document_ids: Sequence[str], state: IndexState
) -> dict[_ChunkContent, VectorsByName]:
    chunks = handle.iter_document_chunks(document_ids, [TITLE, TEXT, CONTENT_HASH, MEDIA], state.vector_names)
    # A chunk without a content hash came from `Index.add_vectors`, so its vector may not belong to its text.
    return {_get_chunk_content(chunk): chunk.vectors for chunk in chunks if chunk.payload[CONTENT_HASH]}


def _get_chunk_content(point: Point) -> _ChunkContent:
    return _ChunkContent(point.payload[TITLE], point.payload[TEXT], get_media_identity(point))
