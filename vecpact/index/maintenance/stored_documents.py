"""Reconstruction of documents from the chunks that an index stores."""

from collections.abc import Iterator
from dataclasses import replace

from vecpact.data.documents import Document, SourceDocument, SourceLocation
from vecpact.index import payload_keys
from vecpact.index.filters import all_of
from vecpact.index.handle import IndexHandle
from vecpact.index.media_payload import MEDIA_METADATA_KEYS, restore_media
from vecpact.index.points import Point, group_by_document
from vecpact.index.stores.base import PayloadFields

_ID_BATCH_SIZE = 1024
_DOCUMENT_BATCH_SIZE = 64
_PAGE_BREAK = "\f"


def iter_document_id_batches(handle: IndexHandle, batch_size: int = _ID_BATCH_SIZE) -> Iterator[list[str]]:
    """Yield the ids of all documents, in batches."""
    first_chunk_filter = handle.state.schema.first_chunk_filter
    for page in handle.store.iter_pages(first_chunk_filter, [payload_keys.DOCUMENT_ID], page_size=batch_size):
        yield [point.payload[payload_keys.DOCUMENT_ID] for point in page]


def iter_chunks(handle: IndexHandle, document_ids: list[str], fields: PayloadFields) -> Iterator[Point]:
    """Yield all chunks of the documents, including those that lack the active vector."""
    return handle.store.iter_points(all_of(handle.state.schema.build_document_filter(document_ids)), fields)


def iter_stored_documents(handle: IndexHandle) -> Iterator[SourceDocument]:
    """Yield each document of the index in the form in which it can be ingested again."""
    for document_ids in iter_document_id_batches(handle, _DOCUMENT_BATCH_SIZE):
        for document_id, chunks in group_by_document(iter_chunks(handle, document_ids, True)).items():
            yield _restore_document(handle, document_id, chunks)


def get_document_version(chunks: list[Point]) -> str | None:
    """Return the content hash that a document's chunks share, or None unless they form one complete version.

    A document that was stored with an externally computed vector has no hash, so its write token is its version.
    """
    versions: set[str] = {
        chunk.payload[payload_keys.CONTENT_HASH] or chunk.payload[payload_keys.WRITE_TOKEN] for chunk in chunks
    }
    if len(versions) == 1 and chunks[0].payload[payload_keys.CHUNK_COUNT] == len(chunks):
        return versions.pop()
    return None


def _restore_document(handle: IndexHandle, document_id: str, chunks: list[Point]) -> SourceDocument:
    first_payload = chunks[0].payload
    source = first_payload[payload_keys.SOURCE]
    metadata = dict(first_payload[payload_keys.METADATA])

    is_paged = source.lower().endswith(".pdf") and payload_keys.PAGE in metadata
    if is_paged:
        del metadata[payload_keys.PAGE]

    media = restore_media(handle.states, chunks[:1], chunks)[0]
    if media is None:
        text = _join_chunks(chunks, is_paged)
    else:
        # The first chunk describes one span of the file. The document is the complete file.
        media = replace(media, seconds=None, caption="")
        text = first_payload[payload_keys.TEXT]
        metadata = {key: value for key, value in metadata.items() if key not in MEDIA_METADATA_KEYS}

    return SourceDocument(
        document=Document(document_id, text, first_payload[payload_keys.TITLE], metadata, media),
        location=SourceLocation(source),
        is_paged=is_paged,
        content_hash=get_document_version(chunks),
        may_replace=True,
    )


def _join_chunks(chunks: list[Point], is_paged: bool) -> str:
    """Join the chunks at their original offsets.

    Chunking omits only whitespace, so each gap is filled with the page breaks that it contained and with spaces.
    """
    parts: list[str] = []
    previous_end = 0
    previous_page = 1
    for chunk in chunks:
        start, end = chunk.payload[payload_keys.SPAN]
        page = chunk.payload[payload_keys.METADATA][payload_keys.PAGE] if is_paged else previous_page
        page_breaks = _PAGE_BREAK * (page - previous_page)

        parts.append(page_breaks.ljust(start - previous_end))
        parts.append(chunk.payload[payload_keys.TEXT])
        previous_end = end
        previous_page = page
    return "".join(parts)
