"""Files, directories and stdin as a stream of documents. An invalid record or file does not stop the stream."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import cast

from vecpact.contract.errors import InputError, format_value
from vecpact.data.documents import Document, IngestIssue, SourceDocument, SourceLocation
from vecpact.data.index_marker import is_index_directory
from vecpact.data.readers.fields import Fields
from vecpact.data.readers.records import parse_documents
from vecpact.data.readers.registry import FORMATS, ROW_READERS, infer_format, read_document_text
from vecpact.serving.bundle import PROBES_FILE
from vecpact.serving.media.types import MODALITY_BY_EXTENSION, Media

STDIN = Path("-")
_DEFAULT_STDIN_FORMAT = "jsonl"


@dataclass(frozen=True)
class _InputPath:
    """A file to read, or a path that is not read.

    Attributes:
        path: The absolute path, or STDIN.
        display_path: The path as the user wrote it, for messages.
        skip_reason: Why the path is skipped, if it is.
        error: The error that listing a directory raised, if any.
    """

    path: Path
    display_path: Path
    skip_reason: str | None = None
    error: OSError | None = None


class Sources:
    """The input files of one run.

    Args:
        *paths: Files, directories to read recursively, or "-" for stdin.
        format: The format of stdin and of the files in `paths`, instead of the one that their extension indicates.
            It does not apply to the files inside a directory.
        fields: The fields that hold each record's id, text, title and metadata.

    Attributes:
        has_stdin: Whether stdin is one of the inputs.
        bytes_read: The progress of the current call of `read`.

    Raises:
        InputError: If a path does not exist or the format is unknown.
    """

    def __init__(self, *paths: str | Path, format: str | None = None, fields: Fields | None = None) -> None:
        if format is not None and format not in FORMATS:
            raise InputError(f"unknown format {format_value(format)}; choose one of {', '.join(FORMATS)}")
        self._format = format
        self._fields = fields or Fields()

        self._explicit_paths: dict[Path, Path] = {}  # absolute path -> path as the user wrote it
        for path in map(Path, paths):
            if path != STDIN and not path.exists():
                raise InputError(f"{path} does not exist. Check the path.")
            self._explicit_paths.setdefault(_to_absolute_path(path), path)

        self.has_stdin = STDIN in self._explicit_paths
        self.bytes_read = 0

    def get_total_size(self, include_media: bool = False) -> int | None:
        """Return the size in bytes of the files that `read` opens, or None if stdin is an input."""
        if self.has_stdin:
            return None
        return sum(
            entry.path.stat().st_size
            for entry in self._walk_paths(include_media)
            if entry.skip_reason is None and entry.error is None
        )

    def covers_source(self, source: str, base_directory: Path) -> bool:
        """Return whether a stored document's source is one of the inputs or inside one.

        Args:
            source: The source that the index stores for the document.
            base_directory: The directory that a relative `source` is relative to.
        """
        if source in ("", str(STDIN)):
            return False
        path = base_directory / source
        return any(candidate in self._explicit_paths for candidate in (path, *path.parents))

    def is_explicit_path(self, path: Path) -> bool:
        """Return whether the absolute path `path` is itself one of the inputs."""
        return path in self._explicit_paths

    def read(self, base_directory: Path, include_media: bool = False) -> Iterator[SourceDocument | IngestIssue]:
        """Read all inputs.

        Args:
            base_directory: The source of a file inside this directory is its relative path. The source of any other
                file is its absolute path.
            include_media: Whether to read images, audio and video. If false, they are skipped.

        Yields:
            Each document, and an issue for each record or file that is skipped or invalid.
        """
        self.bytes_read = 0
        for entry in self._walk_paths(include_media):
            location = _build_location(entry, base_directory)
            if entry.error is not None:
                yield IngestIssue("rejected", location, str(entry.error))
            elif entry.skip_reason is not None:
                yield IngestIssue("skipped", location, entry.skip_reason)
            else:
                try:
                    yield from self._read_file(entry.path, location)
                except (InputError, OSError) as error:
                    yield IngestIssue("rejected", location, str(error))

    def _read_file(self, path: Path, location: SourceLocation) -> Iterator[SourceDocument | IngestIssue]:
        previous_bytes_read = self.bytes_read
        has_records = False
        with _open_binary(path) as file:
            for record in self._parse_file(file, path, location):
                has_records = True
                if file.seekable():
                    self.bytes_read = previous_bytes_read + file.tell()
                yield record
        if not has_records:
            yield IngestIssue("skipped", location, "it has no records", id="")

    def _parse_file(
        self, file: BufferedReader, path: Path, location: SourceLocation
    ) -> Iterable[SourceDocument | IngestIssue]:
        file_format = self._get_format(path)
        if file_format in ROW_READERS:
            rows = ROW_READERS[file_format](file, self._fields)
            return parse_documents(rows, self._fields, location)

        if file_format in MODALITY_BY_EXTENSION:
            file.seek(0, os.SEEK_END)  # counts the file in bytes_read
            return [SourceDocument(Document(location.source, "", media=Media(path)), location)]

        text = read_document_text(file, file_format, location)
        if path == STDIN:  # there is no file name to use as the id, so the id is derived from the content
            return parse_documents([(1, text)], self._fields, location)
        return [SourceDocument(Document(location.source, text), location, is_paged=file_format == "pdf")]

    def _get_format(self, path: Path) -> str:
        if self._format and self.is_explicit_path(path):
            return self._format
        return _DEFAULT_STDIN_FORMAT if path == STDIN else infer_format(path)

    def _walk_paths(self, include_media: bool) -> Iterator[_InputPath]:
        """Yield each file, and each directory that is not entered, depth first and sorted by name."""
        stack = list(reversed(self._explicit_paths.items()))
        while stack:
            path, display_path = stack.pop()
            if path.name.startswith(".") and not self.is_explicit_path(path):
                yield _InputPath(path, display_path, "it is hidden; pass its path to read it")
            elif path == STDIN or not path.is_dir():
                yield _InputPath(path, display_path, self._get_file_skip_reason(path, include_media))
            elif skip_reason := _get_directory_skip_reason(path):
                yield _InputPath(path, display_path, skip_reason)
            else:
                try:
                    children = sorted(path.iterdir(), reverse=True)
                except OSError as error:
                    yield _InputPath(path, display_path, error=error)
                    continue
                stack += [(child, display_path / child.name) for child in children if not self.is_explicit_path(child)]

    def _get_file_skip_reason(self, path: Path, include_media: bool) -> str | None:
        file_format = self._get_format(path)
        modality = MODALITY_BY_EXTENSION.get(file_format)
        if modality is not None and not include_media:
            return f"{modality} is an unsupported file type when only text is embedded"
        if modality is None and file_format not in FORMATS:
            return "unsupported file type"
        if not self.is_explicit_path(path) and not path.is_file():
            return "it is not a regular file"
        return None


def _get_directory_skip_reason(path: Path) -> str | None:
    if path.is_symlink():
        return "it is a symbolic link to a directory; pass its path to read it"
    if is_index_directory(path) or (path / PROBES_FILE).exists():
        return "it is an index or a bundle"
    return None


def _open_binary(path: Path) -> AbstractContextManager[BufferedReader]:
    if path == STDIN:
        return nullcontext(cast(BufferedReader, sys.stdin.buffer))
    return path.open("rb")


def _to_absolute_path(path: Path) -> Path:
    """Resolve a path. A symbolic link to a file keeps its own name, as it does inside a directory."""
    if path == STDIN:
        return path
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _build_location(entry: _InputPath, base_directory: Path) -> SourceLocation:
    source = entry.path
    if source.is_relative_to(base_directory):
        source = source.relative_to(base_directory)
    display_name = "stdin" if entry.path == STDIN else _escape_invalid_bytes(str(entry.display_path))
    return SourceLocation(_escape_invalid_bytes(source.as_posix()), display_name)


def _escape_invalid_bytes(file_name: str) -> str:
    return os.fsencode(file_name).decode(errors="backslashreplace")
