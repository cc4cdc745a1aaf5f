"""The ids and sources that one ingest has read, kept on disk so that memory use does not grow with the input."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from vecpact.data.documents import IngestIssue, SourceDocument, SourceLocation

_SCHEMA = """
CREATE TABLE seen_ids (id BLOB PRIMARY KEY, source BLOB, location TEXT) WITHOUT ROWID;
CREATE TABLE prune_exclusions (name BLOB UNIQUE);
CREATE TABLE nonempty_paths (path BLOB UNIQUE);
CREATE TABLE deferred_records (record BLOB, stored_source BLOB);
CREATE TABLE unseen_documents (id BLOB, source BLOB);
"""


class SeenIds:
    """A temporary SQLite database that detects repeated ids and decides which stored documents may be pruned."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # An empty path selects a temporary file that `close` deletes.
        self._database.executescript(_SCHEMA)
        self._last_nonempty_source: str | None = None

    def add_id(self, document_id: str, location: SourceLocation) -> SourceLocation | None:
        """Record where an id was read, unless it was read before.

        Returns:
            The earlier location, which stays recorded, or None if the id is new.
        """
        row = (document_id.encode(), location.source.encode(), str(location))
        if self._database.execute("INSERT OR IGNORE INTO seen_ids VALUES (?, ?, ?)", row).rowcount:
            return None
        return self.find_location(document_id)

    def replace_location(self, document_id: str, location: SourceLocation) -> None:
        """Record where an id was read, replacing its earlier location."""
        row = (document_id.encode(), location.source.encode(), str(location))
        self._database.execute("INSERT OR REPLACE INTO seen_ids VALUES (?, ?, ?)", row)

    def find_location(self, document_id: str) -> SourceLocation | None:
        """Return the recorded location of an id, with the line number as part of `file`, or None if it is unseen."""
        query = "SELECT source, location FROM seen_ids WHERE id = ?"
        row = self._database.execute(query, (document_id.encode(),)).fetchone()
        if row is None:
            return None
        source, formatted_location = row
        return SourceLocation(source.decode(), formatted_location)

    def exclude_from_prune(self, issue: IngestIssue) -> None:
        """Protect the document of a skipped or rejected record, or its entire source if the id is unknown."""
        name = f"source:{issue.location.source}" if issue.id is None else f"id:{issue.id}"
        encoded_name = name.encode(errors="backslashreplace")
        self._database.execute("INSERT OR IGNORE INTO prune_exclusions VALUES (?)", (encoded_name,))

    def is_excluded_from_prune(self, document_id: str, source: str) -> bool:
        """Return whether `source` may still contain the document in a record that could not be read."""
        names = [f"source:{path}" for path in list_enclosing_paths(source)]
        names.append(f"id:{document_id}")
        placeholders = ",".join("?" * len(names))
        query = f"SELECT 1 FROM prune_exclusions WHERE name IN ({placeholders})"
        return self._database.execute(query, [name.encode() for name in names]).fetchone() is not None

    def mark_nonempty(self, source: str) -> None:
        """Record that the file `source`, and therefore each directory above it, has yielded a document."""
        if source == self._last_nonempty_source:
            return
        self._last_nonempty_source = source
        rows = [(path.encode(),) for path in list_enclosing_paths(source)]
        self._database.executemany("INSERT OR IGNORE INTO nonempty_paths VALUES (?)", rows)

    def is_nonempty(self, path: str) -> bool:
        """Return whether a file or directory has yielded a document."""
        query = "SELECT 1 FROM nonempty_paths WHERE path = ?"
        return self._database.execute(query, (path.encode(),)).fetchone() is not None

    def defer_record(self, record: SourceDocument, stored_source: str) -> None:
        """Keep a record until `stored_source`, for which the index stores the same id, has been read."""
        row = (pickle.dumps(record), stored_source.encode())
        self._database.execute("INSERT INTO deferred_records VALUES (?, ?)", row)

    def iter_deferred_records(self) -> Iterator[tuple[SourceDocument, str]]:
        """Yield the arguments of each `defer_record` call, in order."""
        query = "SELECT record, stored_source FROM deferred_records ORDER BY rowid"
        for pickled_record, stored_source in self._database.execute(query):
            yield pickle.loads(pickled_record), stored_source.decode()

    def record_unseen_documents(self, documents: Iterable[tuple[str, str]]) -> None:
        """Record those (id, source) pairs of stored documents that were neither read nor excluded from pruning."""
        for document_id, source in documents:
            if self.find_location(document_id) is None and not self.is_excluded_from_prune(document_id, source):
                row = (document_id.encode(), source.encode())
                self._database.execute("INSERT INTO unseen_documents VALUES (?, ?)", row)

    def iter_unseen_ids(self) -> Iterator[str]:
        """Yield the ids that `record_unseen_documents` recorded."""
        for (document_id,) in self._database.execute("SELECT id FROM unseen_documents"):
            yield document_id.decode()

    def count_unseen_by_source(self) -> Iterator[tuple[str, int]]:
        """Yield each source of unseen documents with their number."""
        query = "SELECT source, count(*) FROM unseen_documents GROUP BY source"
        for source, document_count in self._database.execute(query):
            yield source.decode(), document_count

    def close(self) -> None:
        """Delete the database."""
        self._database.close()


def list_enclosing_paths(source: str) -> list[str]:
    """Return the path `source`, and then each directory above it."""
    return [source, *(parent.as_posix() for parent in PurePath(source).parents)]
