"""The job that synchronizes an index with a stream of records, and embeds only what has changed."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from vecpact.contract.errors import format_value
from vecpact.contract.parameters import format_parameter
from vecpact.data.documents import IngestIssue, SourceDocument, SourceLocation
from vecpact.data.sources import Sources
from vecpact.index.context import IndexContext
from vecpact.index.execution.stages import Executor
from vecpact.index.filters import all_of, has_id
from vecpact.index.ingest.batch import BatchChanges, split_into_batches
from vecpact.index.ingest.planner import NON_FILE_SOURCES
from vecpact.index.ingest.prune import prune_documents
from vecpact.index.ingest.report import IngestReport
from vecpact.index.ingest.seen_ids import SeenIds
from vecpact.index.ingest.stages import build_ingest_stages
from vecpact.index.payload_keys import SOURCE
from vecpact.index.points import compute_point_id

logger = logging.getLogger("vecpact")

_MAX_BATCH_DOCUMENTS = 1024

ProgressCallback = Callable[[IngestReport], object]
SourcePredicate = Callable[[str], bool]


class IngestJob:
    """One run of an ingest. It decides which record owns each id, and passes batches of those to an executor.

    Use `Index.open_ingest_job` to get one.

    Attributes:
        context: The index that the job writes to.
        report: The counts so far.
    """

    def __init__(self, context: IndexContext, seen_ids: SeenIds, executor: Executor) -> None:
        self.context = context
        self.report = IngestReport()
        self._seen_ids = seen_ids
        self._executor = executor
        self._replaced_counts_by_source: Counter[str] = Counter()

    def run(
        self,
        records: Iterable[SourceDocument | IngestIssue],
        on_progress: ProgressCallback,
        is_source_covered: SourcePredicate = lambda source: False,
    ) -> None:
        """Write `records` to the index, and update `report`.

        A record whose id is stored for another source may be a document that has moved. It is deferred to a second
        pass, when the other source has been read.

        Args:
            records: The documents to store, and the issues of records that could not be read.
            on_progress: Called with `report` after each batch.
            is_source_covered: Returns whether `records` include everything that a stored source still contains.
        """
        self._write_records(self._deduplicate_records(records), on_progress, is_source_covered)
        self._write_records(self._resolve_deferred_records(), on_progress, is_source_covered)

    def prune(self, sources: Sources, *, allow_empty: bool) -> None:
        """Remove the documents of `sources` that `run` did not read. See `prune_documents`."""
        self.report.removed += prune_documents(self.context.handle, self._seen_ids, sources, allow_empty=allow_empty)

    def log_warnings(self) -> None:
        """Log the replacements across sources and the truncations of the completed job."""
        for source, document_count in self._replaced_counts_by_source.items():
            logger.warning("%d documents of %s were replaced by others with the same id", document_count, source)

        if not self.report.truncated:
            return
        state = self.context.state
        if state.chunk_tokens is None:
            max_tokens = self.context.resolver.get_query_embedder(state).embedder.preprocessor.max_tokens
            description = f"documents are over {max_tokens} tokens"
        else:
            description = "chunks have very long titles"
        logger.warning(
            "%d %s, and were truncated for embedding. Their full text is stored.", self.report.truncated, description
        )

    def _write_records(
        self, records: Iterable[SourceDocument], on_progress: ProgressCallback, is_source_covered: SourcePredicate
    ) -> None:
        stages = build_ingest_stages(self.context)
        for changes in self._executor.run(stages, self.context, split_into_batches(records, _MAX_BATCH_DOCUMENTS)):
            self._record_changes(changes, is_source_covered)
            on_progress(self.report)
        on_progress(self.report)

    def _record_changes(self, changes: BatchChanges, is_source_covered: SourcePredicate) -> None:
        self.report.add_counts(changes.counts)
        self._replaced_counts_by_source += changes.replaced_counts_by_source
        for issue in changes.issues:
            self._record_issue(issue)
        for conflict in changes.conflicts:
            # An identical document has only moved, so its old source does not have to be part of this run.
            if conflict.is_identical or is_source_covered(conflict.stored_source):
                self._seen_ids.defer_record(conflict.record, conflict.stored_source)
            else:
                self._reject_conflict(conflict.record, conflict.stored_source)

    def _deduplicate_records(self, records: Iterable[SourceDocument | IngestIssue]) -> Iterator[SourceDocument]:
        """Yield the first record of each id, and a later one only if the index stores the id for its source."""
        for record in records:
            if isinstance(record, IngestIssue):
                self._record_issue(record)
                continue
            if not record.document.is_empty:
                self._seen_ids.mark_nonempty(record.location.source)

            first_location = self._seen_ids.add_id(record.document.id, record.location)
            if first_location is None:
                yield record
            elif self._has_precedence(record, first_location):
                self._seen_ids.replace_location(record.document.id, record.location)
                yield record
            else:
                self._reject_repeated_id(record, first_location)

    def _has_precedence(self, record: SourceDocument, first_location: SourceLocation) -> bool:
        """Return whether `record` overrides an earlier record of its id, because its source owns the stored one."""
        if record.may_replace or record.location.source == first_location.source:
            return False
        first_chunk_filter = all_of(has_id([compute_point_id(record.document.id, 0)]))
        first_chunks = self.context.store.iter_points(first_chunk_filter, [SOURCE])
        return any(chunk.payload[SOURCE] == record.location.source for chunk in first_chunks)

    def _resolve_deferred_records(self) -> Iterator[SourceDocument]:
        """Yield the deferred records whose ids have left the source that they are stored for."""
        for record, stored_source in self._seen_ids.iter_deferred_records():
            owner_location = self._seen_ids.find_location(record.document.id)
            if owner_location is not None and owner_location.source != record.location.source:
                self._reject_repeated_id(record, owner_location)
            elif self._seen_ids.is_excluded_from_prune(record.document.id, stored_source):
                self._reject_conflict(record, stored_source)
            else:
                yield record._replace(may_replace=True)

    def _reject_repeated_id(self, record: SourceDocument, other_location: SourceLocation) -> None:
        cause = f"the id {format_value(record.document.id)} was already used"
        if other_location.file:
            cause += f" at {other_location}"
        cause += "; give each document a unique id"
        self._record_issue(IngestIssue("rejected", record.location, cause, record.document.id))

    def _reject_conflict(self, record: SourceDocument, stored_source: str) -> None:
        origin = NON_FILE_SOURCES.get(stored_source, stored_source)
        cause = (
            f"the id {format_value(record.document.id)} belongs to a stored document from {origin}; use another id, "
            f"or pass {format_parameter('replace', True)}"
        )
        self._record_issue(IngestIssue("rejected", record.location, cause, record.document.id))

    def _record_issue(self, issue: IngestIssue) -> None:
        self.report.add_issue(issue)
        self._seen_ids.exclude_from_prune(issue)
        level = logging.WARNING if issue.status == "rejected" else logging.INFO
        logger.log(level, "%s %s", issue.status, issue)
