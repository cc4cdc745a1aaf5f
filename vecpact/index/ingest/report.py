"""The counts that an ingest reports."""

from dataclasses import dataclass, field

from vecpact.contract.json_types import JsonObject
from vecpact.data.documents import IngestIssue

_MAX_LISTED_ISSUES = 1000


@dataclass
class BatchCounts:
    """The contribution of one batch to the `IngestReport` attributes of the same names."""

    stored: int = 0
    unchanged: int = 0
    replaced: int = 0
    removed: int = 0
    embedded: int = 0
    truncated: int = 0


@dataclass
class IngestReport:
    """The result of an ingest. Each record is counted as exactly one of stored, unchanged, skipped and rejected.

    Attributes:
        stored: The number of new or changed documents that were written.
        unchanged: The number of documents that the index already had.
        skipped: The number of records or files with nothing to store, such as an empty document.
        rejected: The number of invalid records or files.
        replaced: The number of stored documents that replaced an earlier version.
        removed: The number of documents that were removed because they became empty or were pruned.
        embedded: The number of chunks that the model embedded.
        truncated: The number of chunks whose text or title was truncated for embedding.
        problems: The first 1,000 skipped and rejected records. All of them are logged.
    """

    stored: int = 0
    unchanged: int = 0
    skipped: int = 0
    rejected: int = 0
    replaced: int = 0
    removed: int = 0
    embedded: int = 0
    truncated: int = 0
    problems: list[IngestIssue] = field(default_factory=list)

    def add_counts(self, counts: BatchCounts) -> None:
        """Add the counts of one batch."""
        self.stored += counts.stored
        self.unchanged += counts.unchanged
        self.replaced += counts.replaced
        self.removed += counts.removed
        self.embedded += counts.embedded
        self.truncated += counts.truncated

    def add_issue(self, issue: IngestIssue) -> None:
        """Count a skipped or rejected record, and list it unless `problems` is full."""
        if issue.status == "rejected":
            self.rejected += 1
        else:
            self.skipped += 1
        if len(self.problems) < _MAX_LISTED_ISSUES:
            self.problems.append(issue)

    def to_json(self) -> JsonObject:
        """Return the report as `vecpact ingest --json` shows it."""
        return {
            "stored": self.stored,
            "unchanged": self.unchanged,
            "skipped": self.skipped,
            "rejected": self.rejected,
            "replaced": self.replaced,
            "removed": self.removed,
            "embedded": self.embedded,
            "truncated": self.truncated,
            "problems": [issue.to_json() for issue in self.problems],
        }
