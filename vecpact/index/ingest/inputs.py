"""The two inputs of an ingest job, documents from Python and records from files, each with its progress bar."""

from collections.abc import Iterable, Sized
from functools import partial

from vecpact.contract.errors import InputError, format_value
from vecpact.data.documents import Document, IngestIssue, SourceDocument
from vecpact.data.sources import Sources
from vecpact.index.ingest.job import IngestJob
from vecpact.index.ingest.report import IngestReport
from vecpact.utils.progress import create_progress_bar


def ingest_documents(job: IngestJob, documents: Iterable[Document], *, progress: bool) -> None:
    """Run `job` on documents from Python, which may replace stored documents from any source. See `Index.add`."""
    document_count = len(documents) if isinstance(documents, Sized) else None
    with create_progress_bar(progress, "Ingesting", document_count, " documents") as progress_bar:

        def update_progress(report: IngestReport) -> None:
            progress_bar.update(report.stored + report.unchanged + report.skipped - progress_bar.n)

        job.run(map(_to_source_document, documents), update_progress)


def ingest_sources(
    job: IngestJob, sources: Sources, *, prune: bool, replace: bool, allow_empty: bool, progress: bool
) -> None:
    """Run `job` on the records of `sources`, and then prune if requested. See `Index.ingest`."""
    base_directory = job.context.states.base_directory
    include_media = job.context.state.active.spec.media_settings is not None
    total_bytes = sources.get_total_size(include_media) if progress else None
    with create_progress_bar(progress, "Ingesting", total_bytes, "B") as progress_bar:

        def update_progress(report: IngestReport) -> None:
            progress_bar.set_postfix_str(f"{report.stored + report.unchanged} documents", refresh=False)
            progress_bar.update(sources.bytes_read - progress_bar.n)

        records = sources.read(base_directory, include_media)
        if replace:
            records = map(_mark_as_replacement, records)
        job.run(records, update_progress, partial(sources.covers_source, base_directory=base_directory))
        if prune:
            job.prune(sources, allow_empty=allow_empty)


def check_no_rejections(report: IngestReport) -> None:
    """Raise InputError, with the cause of the first rejection, if the job rejected any document."""
    if not report.rejected:
        return
    # The list of issues is bounded, so skipped documents may have filled it.
    rejections = [issue for issue in report.problems if issue.status == "rejected"]
    first_cause = rejections[0] if rejections else "an id was repeated"
    raise InputError(f"{first_cause}. Rejected documents: {report.rejected}. The others were stored.")


def _to_source_document(document: Document) -> SourceDocument:
    if not isinstance(document, Document):
        raise InputError(
            f"got {format_value(document)} among the documents. Each one must be a vecpact.Document(id=..., text=...)."
        )
    return SourceDocument(document, may_replace=True)


def _mark_as_replacement(record: SourceDocument | IngestIssue) -> SourceDocument | IngestIssue:
    if isinstance(record, IngestIssue):
        return record
    return record._replace(may_replace=True)
