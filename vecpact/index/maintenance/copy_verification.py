"""Verification that a copy has the same documents as its source."""

from vecpact.contract.errors import Refused, format_value
from vecpact.index import payload_keys
from vecpact.index.handle import IndexHandle
from vecpact.index.maintenance.stored_documents import get_document_version, iter_chunks, iter_document_id_batches
from vecpact.index.points import group_by_document

_COMPARED_FIELDS = [
    payload_keys.DOCUMENT_ID,
    payload_keys.CHUNK_INDEX,
    payload_keys.CHUNK_COUNT,
    payload_keys.CONTENT_HASH,
    payload_keys.WRITE_TOKEN,
]


def verify_copy(source: IndexHandle, target: IndexHandle, is_unfinished: bool) -> int:
    """Check that both indexes have the same document ids, and the same complete version of each document.

    Args:
        source: The index that was copied.
        target: The copy.
        is_unfinished: Whether the copy is still marked as unfinished, so that running it again can update it.

    Returns:
        The number of documents.

    Raises:
        Refused: If the indexes differ.
    """
    document_count = 0
    for document_ids in iter_document_id_batches(source):
        document_count += len(document_ids)
        if differing_ids := _find_differing_documents(source, target, document_ids):
            difference = f"the documents {format_value(differing_ids[:3], 200)} differ"
            raise _build_difference_error(source, target, difference, is_unfinished)

    extra_count = target.store.count_points(target.state.schema.first_chunk_filter) - document_count
    if extra_count:
        raise _build_difference_error(source, target, f"it has {extra_count} more documents", is_unfinished)
    return document_count


def _find_differing_documents(source: IndexHandle, target: IndexHandle, document_ids: list[str]) -> list[str]:
    source_chunks = group_by_document(iter_chunks(source, document_ids, _COMPARED_FIELDS))
    target_chunks = group_by_document(target.iter_document_chunks(document_ids, _COMPARED_FIELDS))

    differing_ids = []
    for document_id in document_ids:
        source_version = get_document_version(source_chunks.get(document_id, []))
        if not source_version or source_version != get_document_version(target_chunks.get(document_id, [])):
            differing_ids.append(document_id)
    return differing_ids


def _build_difference_error(source: IndexHandle, target: IndexHandle, difference: str, is_unfinished: bool) -> Refused:
    if is_unfinished:
        advice = "Pause the writers and run the copy again."
    else:
        advice = "It is a finished copy that may be in use, so it was not modified. Choose a new name."
    return Refused(f"{target.location} is not equal to {source.location}: {difference}. {advice}")
