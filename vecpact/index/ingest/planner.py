"""Comparison of a batch of records with the stored documents, to find what must be written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import hash_json
from vecpact.data.chunking import Chunk
from vecpact.data.documents import Document, IngestIssue, SourceDocument
from vecpact.index.context import IndexContext
from vecpact.index.filters import all_of, has_vector, none_of, one_of
from vecpact.index.ingest.batch import BatchChanges, SourceConflict
from vecpact.index.ingest.vector_reuse import reuse_stored_vectors
from vecpact.index.media_payload import MediaReference, add_media_payloads
from vecpact.index.payload_keys import CHUNK_COUNT, CONTENT_HASH, DOCUMENT_ID, SOURCE
from vecpact.index.points import Payload, build_chunk_points, compute_content_hash
from vecpact.index.state import IndexState
from vecpact.index.stores.base import Store
from vecpact.index.versions import VERSION_FIELDS
from vecpact.serving.embedder import Embedder
from vecpact.serving.media.types import Media
from vecpact.serving.preprocessing import join_title_and_text
from vecpact.serving.vocabulary import has_letters

# The values of the payload's source field that do not name a file, with their descriptions for messages.
NON_FILE_SOURCES = {"": "Python or HTTP", "-": "stdin"}


@dataclass
class _StoredDocument:
    """The version fields of a document's stored chunks.

    Attributes:
        chunks: One payload for each chunk, of which there is at least one.
        is_searchable: Whether every chunk has the active vector.
    """

    chunks: list[Payload]
    is_searchable: bool = True

    @property
    def source(self) -> str:
        source: str = self.chunks[0][SOURCE]
        return source

    def matches_record(self, record: SourceDocument) -> bool:
        """Return whether the index has a complete, searchable copy of the content of `record`."""
        return self.is_searchable and all(
            chunk[CONTENT_HASH] == record.content_hash and chunk[CHUNK_COUNT] == len(self.chunks)
            for chunk in self.chunks
        )


class BatchPlanner:
    """Computes the changes for one batch of records. It reads the store, and writes nothing."""

    def __init__(self, context: IndexContext, records: list[SourceDocument]) -> None:
        self._context = context
        self._records = records
        self._stored_documents = _read_stored_documents(context, [record.document.id for record in records])
        self._changes = BatchChanges()

    def plan_changes(self) -> BatchChanges:
        """Return the changes. Their points have a vector only where a stored one can be reused."""
        changed_text_records = []
        for record in self._records:
            document = record.document
            if not document.media:
                record = record._replace(content_hash=record.content_hash or compute_content_hash(document))

            if conflict := self._find_conflict(record):
                self._changes.conflicts.append(conflict)
            elif document.is_empty:
                self._plan_empty_document(record)
            elif document.media:
                try:
                    self._plan_media_document(record, document.media)
                except (InputError, OSError) as error:
                    self._reject_record(record, str(error))
            elif self._needs_write(record):
                changed_text_records.append(record)
            else:
                self._count_record(record)
        self._plan_text_documents(changed_text_records)

        written_ids = {point.payload[DOCUMENT_ID] for point in self._changes.points}
        replaced_ids = list(written_ids & self._stored_documents.keys())
        reuse_stored_vectors(self._context.handle, self._changes.points, replaced_ids)
        return self._changes

    def _find_conflict(self, record: SourceDocument) -> SourceConflict | None:
        stored = self._stored_documents.get(record.document.id)
        if stored is None or stored.source == record.location.source or record.may_replace:
            return None
        is_identical = record.content_hash is not None and record.content_hash == stored.chunks[0][CONTENT_HASH]
        return SourceConflict(record, stored.source, is_identical)

    def _plan_empty_document(self, record: SourceDocument) -> None:
        document_id = record.document.id
        if record.is_paged:
            cause = "the document is scanned (no page has text; run OCR on it)"
        else:
            cause = f"document {format_value(document_id)} is empty"

        if document_id in self._stored_documents:
            cause += ", so it was removed"
            self._changes.removed_ids.append(document_id)
            self._changes.counts.removed += 1
        self._changes.issues.append(IngestIssue("skipped", record.location, cause, document_id))

    def _plan_media_document(self, record: SourceDocument, media: Media) -> None:
        document = record.document
        embedders = self._list_write_embedders()
        media = replace(media, caption=join_title_and_text(document.title, document.text))
        for embedder in embedders:
            embedder.check_media(media)

        reference = MediaReference.from_media(media, self._context.states.base_directory)
        if not record.content_hash:
            content_hash = hash_json([compute_content_hash(document), reference.to_json(), media.modality])
            record = record._replace(content_hash=content_hash)

        if self._needs_write(record):
            # During a migration, each span must fit both models.
            spans = min(embedders, key=_get_span_seconds).split_media(media)
            points = build_chunk_points(record, [Chunk(0, len(document.text))] * len(spans))
            add_media_payloads(points, spans, reference)
            self._changes.points += points
        self._count_record(record)

    def _plan_text_documents(self, records: list[SourceDocument]) -> None:
        embedders = self._list_write_embedders()
        chunker, *other_chunkers = [self._context.resolver.get_chunker(embedder) for embedder in embedders]
        for record, chunks in zip(records, chunker.split_documents(records, other_chunkers), strict=True):
            document = record.document
            if reason := _describe_unknown_text(embedders, document, chunks):
                self._reject_record(record, f"document {format_value(document.id)}: {reason}")
                continue

            self._count_record(record)
            if chunker.truncate_title(document.title) != document.title:
                self._changes.counts.truncated += len(chunks)
            self._changes.points += build_chunk_points(record, chunks)

    def _list_write_embedders(self) -> list[Embedder]:
        return [binding.embedder for binding in self._context.resolver.get_write_embedders(self._context.state)]

    def _needs_write(self, record: SourceDocument) -> bool:
        """Return whether the document is new or changed, or has moved: pruning must know its current source."""
        stored = self._stored_documents.get(record.document.id)
        return stored is None or not stored.matches_record(record) or stored.source != record.location.source

    def _count_record(self, record: SourceDocument) -> None:
        counts = self._changes.counts
        stored = self._stored_documents.get(record.document.id)
        if stored is None:
            counts.stored += 1
        elif stored.matches_record(record):
            counts.unchanged += 1
        else:
            counts.stored += 1
            counts.replaced += 1
            if stored.source != record.location.source and stored.source not in NON_FILE_SOURCES:
                self._changes.replaced_counts_by_source[stored.source] += 1

    def _reject_record(self, record: SourceDocument, cause: str) -> None:
        self._changes.issues.append(IngestIssue("rejected", record.location, cause, record.document.id))


def _read_stored_documents(context: IndexContext, document_ids: list[str]) -> dict[str, _StoredDocument]:
    documents: dict[str, _StoredDocument] = {}
    for point in context.store.iter_points(all_of(one_of(DOCUMENT_ID, document_ids)), VERSION_FIELDS):
        document_id = point.payload[DOCUMENT_ID]
        if document_id in documents:
            documents[document_id].chunks.append(point.payload)
        else:
            documents[document_id] = _StoredDocument([point.payload])

    find_unsearchable_ids = partial(_find_unsearchable_ids, context.store, list(documents))
    for document_id in context.states.retry_on_state_change(find_unsearchable_ids):
        documents[document_id].is_searchable = False
    return documents


def _find_unsearchable_ids(store: Store, document_ids: list[str], state: IndexState) -> set[str]:
    """Return the ids of the documents that have a chunk without the active vector."""
    if not document_ids:
        return set()
    chunk_filter = all_of(one_of(DOCUMENT_ID, document_ids), none_of(has_vector(state.active.name)))
    return {point.payload[DOCUMENT_ID] for point in store.iter_points(chunk_filter, [DOCUMENT_ID])}


def _get_span_seconds(embedder: Embedder) -> float:
    media_settings = embedder.spec.media_settings
    assert media_settings is not None, "check_media refuses a text-only embedder"
    return media_settings.span_seconds


def _describe_unknown_text(embedders: Sequence[Embedder], document: Document, chunks: Sequence[Chunk]) -> str | None:
    """Return why a chunk is outside the vocabulary of one of `embedders`, or None if no chunk is."""
    texts = [document.text[chunk.start : chunk.end] for chunk in chunks]
    if not document.text.strip():
        texts = [document.title]

    # A chunk that has only symbols, such as a final emoji, must not reject a document that has words.
    texts = [text for text in texts if has_letters(text)] or texts
    for embedder in embedders:
        if reason_by_index := embedder.preprocessor.find_unknown_texts(texts):
            return reason_by_index[min(reason_by_index)]
    return None
