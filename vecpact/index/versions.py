"""Writes that leave one complete version of each document, however the requests of several clients interleave.

Qdrant has no transaction over the chunks of a document. After each change to a document, a writer therefore reads it
back, and writes it again unless it is complete. The last change is then always followed by a passing check.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vecpact.contract.errors import UnavailableError, format_value
from vecpact.index.filters import Filter, all_of, any_of, has_id, is_at_least, one_of
from vecpact.index.payload_keys import CHUNK_COUNT, CHUNK_INDEX, CONTENT_HASH, DOCUMENT_ID, SOURCE
from vecpact.index.points import Point, compute_point_id, group_by_document
from vecpact.index.stores.base import Store

VERSION_FIELDS = [DOCUMENT_ID, SOURCE, CHUNK_INDEX, CHUNK_COUNT, CONTENT_HASH]

_MAX_ATTEMPTS = 12
_INITIAL_BACKOFF_SECONDS = 0.01
_MAX_BACKOFF_DOUBLINGS = 7
_MAX_ID_LIST_LENGTH = 200  # in characters, for an error message


class _ChunkVersion(NamedTuple):
    point_id: str
    content_hash: str | None
    chunk_count: int | None


def write_documents(store: Store, points: Sequence[Point], upsert: Callable[[Sequence[Point]], None]) -> None:
    """Replace the stored versions of some documents.

    A crash during this call can leave a document with chunks of two versions. The next ingest treats such a document
    as changed, and writes it again.

    Args:
        store: The store to read back from and delete from.
        points: All chunks of the new versions.
        upsert: Writes points to `store`.

    Raises:
        UnavailableError: If concurrent writes leave a document incomplete after every attempt.
    """
    for attempt in range(_MAX_ATTEMPTS):
        upsert(points)
        incomplete_ids = _remove_obsolete_chunks(store, points)
        if not incomplete_ids:
            return

        points = [point for point in points if point.payload[DOCUMENT_ID] in incomplete_ids]
        max_delay = _INITIAL_BACKOFF_SECONDS * 2 ** min(attempt, _MAX_BACKOFF_DOUBLINGS)
        time.sleep(random.uniform(0, max_delay))

    id_list = format_value(sorted(incomplete_ids), _MAX_ID_LIST_LENGTH)
    raise UnavailableError(f"another client keeps writing the documents {id_list} at the same time. Write them again.")


def find_incomplete_documents(store: Store, points: Sequence[Point]) -> set[str]:
    """Return the ids of the documents in which a neighbor of one of `points` is missing or has another version."""
    document_id_by_neighbor = {}
    for point in points:
        payload = point.payload
        if CHUNK_COUNT not in payload:
            continue
        for chunk_index in (payload[CHUNK_INDEX] - 1, payload[CHUNK_INDEX] + 1):
            if 0 <= chunk_index < payload[CHUNK_COUNT]:
                point_id = compute_point_id(payload[DOCUMENT_ID], chunk_index)
                expected_version = _ChunkVersion(point_id, payload[CONTENT_HASH], payload[CHUNK_COUNT])
                document_id_by_neighbor[expected_version] = payload[DOCUMENT_ID]
    if not document_id_by_neighbor:
        return set()

    neighbor_ids = {version.point_id for version in document_id_by_neighbor}
    for neighbor in store.iter_points(all_of(has_id(neighbor_ids)), VERSION_FIELDS):
        payload = neighbor.payload
        stored_version = _ChunkVersion(str(neighbor.id), payload.get(CONTENT_HASH), payload.get(CHUNK_COUNT))
        document_id_by_neighbor.pop(stored_version, None)
    return set(document_id_by_neighbor.values())


def build_trailing_chunks_filter(first_chunk_by_id: Mapping[str, int]) -> Filter:
    """Build a filter that matches, for each document id, the chunk with the given index and all later chunks."""
    ids_by_first_chunk = defaultdict(list)
    for document_id, first_chunk in first_chunk_by_id.items():
        ids_by_first_chunk[first_chunk].append(document_id)

    conditions = [
        all_of(one_of(DOCUMENT_ID, document_ids), is_at_least(CHUNK_INDEX, first_chunk))
        for first_chunk, document_ids in ids_by_first_chunk.items()
    ]
    return any_of(*conditions)


def _remove_obsolete_chunks(store: Store, points: Sequence[Point]) -> set[str]:
    """Delete the trailing chunks of longer versions, and return the ids of the documents that are still incomplete."""
    chunk_counts = {point.payload[DOCUMENT_ID]: point.payload[CHUNK_COUNT] for point in points}

    # A document that was written atomically can be incomplete only if it has a chunk beyond its last one. A document
    # that was split between requests or shards must be read back in full.
    first_chunk_to_read = dict(chunk_counts)
    for document_id in store.find_split_documents(points):
        first_chunk_to_read[document_id] = 0

    incomplete_ids = _read_incomplete_ids(store, build_trailing_chunks_filter(first_chunk_to_read))
    if not incomplete_ids:
        return set()

    first_obsolete_chunks = {document_id: chunk_counts[document_id] for document_id in incomplete_ids}
    store.delete_points(build_trailing_chunks_filter(first_obsolete_chunks))
    return _read_incomplete_ids(store, all_of(one_of(DOCUMENT_ID, incomplete_ids)))


def _read_incomplete_ids(store: Store, chunk_filter: Filter) -> set[str]:
    chunks_by_id = group_by_document(store.iter_points(chunk_filter, VERSION_FIELDS))
    return {document_id for document_id, chunks in chunks_by_id.items() if not _is_complete_version(chunks)}


def _is_complete_version(chunks: Sequence[Point]) -> bool:
    """Return whether `chunks` are exactly the chunks of one version of a document."""
    versions = {(chunk.payload[CONTENT_HASH], chunk.payload[CHUNK_COUNT]) for chunk in chunks}
    chunk_indices = [chunk.payload[CHUNK_INDEX] for chunk in chunks]
    return len(versions) == 1 and sorted(chunk_indices) == list(range(chunks[0].payload[CHUNK_COUNT]))
