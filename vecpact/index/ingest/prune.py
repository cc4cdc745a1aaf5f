"""Removal of the documents that their sources no longer contain."""

from collections import Counter
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from vecpact.contract.errors import Refused
from vecpact.contract.parameters import format_parameter
from vecpact.data.sources import Sources
from vecpact.index.filters import all_of, one_of
from vecpact.index.handle import IndexHandle
from vecpact.index.ingest.seen_ids import SeenIds, list_enclosing_paths
from vecpact.index.payload_keys import DOCUMENT_ID, SOURCE

_DELETE_BATCH_SIZE = 1024


def prune_documents(handle: IndexHandle, seen_ids: SeenIds, sources: Sources, *, allow_empty: bool) -> int:
    """Remove the documents that came from `sources`, and that the ingest did not read again.

    Args:
        handle: The index.
        seen_ids: The record of an ingest that has read all of `sources`.
        sources: The files and directories of that ingest.
        allow_empty: Prune even if a file or directory yielded no document.

    Returns:
        The number of removed documents.

    Raises:
        Refused: If a file or directory yielded no document and seems to be unavailable. Nothing is removed.
    """
    base_directory = handle.states.base_directory
    seen_ids.record_unseen_documents(_iter_covered_documents(handle, sources, base_directory))
    if not allow_empty:
        _check_no_empty_sources(seen_ids, sources, base_directory)

    removed_count = 0
    for document_ids in batched(seen_ids.iter_unseen_ids(), _DELETE_BATCH_SIZE, strict=False):
        handle.store.delete_points(all_of(one_of(DOCUMENT_ID, document_ids)))
        removed_count += len(document_ids)
    return removed_count


def _iter_covered_documents(handle: IndexHandle, sources: Sources, base_directory: Path) -> Iterator[tuple[str, str]]:
    """Yield the id and the source of each stored document that came from `sources`."""
    for first_chunk in handle.store.iter_points(handle.state.schema.first_chunk_filter, [DOCUMENT_ID, SOURCE]):
        source = first_chunk.payload[SOURCE]
        if sources.covers_source(source, base_directory):
            yield first_chunk.payload[DOCUMENT_ID], source


def _check_no_empty_sources(seen_ids: SeenIds, sources: Sources, base_directory: Path) -> None:
    """Refuse to prune a file or directory that exists but yielded no document.

    An unmounted volume is an empty directory, and a failed export is an empty file. A source that was deleted on
    purpose does not exist.
    """
    unseen_counts: Counter[Path] = Counter()
    for source, document_count in seen_ids.count_unseen_by_source():
        for enclosing_path in list_enclosing_paths(source):
            is_covered = sources.covers_source(enclosing_path, base_directory)
            path = base_directory / enclosing_path
            if is_covered and not seen_ids.is_nonempty(enclosing_path) and path.exists():
                unseen_counts[path] += document_count

    for path, document_count in unseen_counts.items():
        if document_count > 1 or sources.is_explicit_path(path):
            raise Refused(
                f"{path} yields no document, and pruning would remove the {document_count} that came from it. Nothing "
                "was pruned. Check that it is mounted and complete. If it is meant to be empty, pass "
                f"{format_parameter('allow_empty', True)}."
            )
