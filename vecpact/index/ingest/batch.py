"""Batches of an ingest: how the input is split, and the changes that pass from one stage to the next."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from vecpact.data.documents import IngestIssue, SourceDocument
from vecpact.index.ingest.report import BatchCounts
from vecpact.index.points import Point

_MAX_BATCH_CHARACTERS = 400_000
_MEDIA_SIZE_IN_CHARACTERS = _MAX_BATCH_CHARACTERS // 4


@dataclass(frozen=True)
class SourceConflict:
    """A record whose id the index already stores for another source.

    Attributes:
        record: The new record.
        stored_source: The source of the stored document.
        is_identical: Whether both have the same content hash.
    """

    record: SourceDocument
    stored_source: str
    is_identical: bool


@dataclass
class BatchChanges:
    """The changes that one batch makes to the index.

    Attributes:
        points: All chunks of the documents to write.
        removed_ids: The documents to remove because they became empty.
        counts: The batch's contribution to the report.
        issues: The skipped and rejected records.
        conflicts: The records that are not written with this batch. The job defers or rejects each.
        replaced_counts_by_source: For each file, how many of its documents a record from elsewhere replaced.
    """

    points: list[Point] = field(default_factory=list)
    removed_ids: list[str] = field(default_factory=list)
    counts: BatchCounts = field(default_factory=BatchCounts)
    issues: list[IngestIssue] = field(default_factory=list)
    conflicts: list[SourceConflict] = field(default_factory=list)
    replaced_counts_by_source: Counter[str] = field(default_factory=Counter)


def split_into_batches(records: Iterable[SourceDocument], max_documents: int) -> Iterator[list[SourceDocument]]:
    """Split `records` by document count and text length.

    The boundaries depend only on the input, so a rerun after a crash forms the same batches and computes the same
    vectors.
    """
    batch = []
    character_count = 0
    for record in records:
        batch.append(record)
        character_count += _MEDIA_SIZE_IN_CHARACTERS if record.document.media else len(record.document.text)
        if len(batch) == max_documents or character_count >= _MAX_BATCH_CHARACTERS:
            yield batch
            batch = []
            character_count = 0
    if batch:
        yield batch
