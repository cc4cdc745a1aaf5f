"""Documents, the limits on their size and content, and their locations in input files."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.serving.media.types import Media
from vecpact.serving.preprocessing import encode_text

MAX_RECORD_MIB = 8
MAX_RECORD_SIZE = MAX_RECORD_MIB * 2**20  # in bytes; the readers also apply it to characters
MAX_SHARED_PAYLOAD_BYTES = 64 * 2**10  # for the id, title and metadata, which every chunk repeats
MAX_METADATA_DEPTH = 32
RECORD_TOO_LARGE = f"the record is over the limit of {MAX_RECORD_MIB} MiB; split it into several records"

# Estimates of the serialized size of JSON values.
_DELIMITER_BYTES = 2
_SCALAR_BYTES = 4


@dataclass(frozen=True)
class Document:
    """A text, image or recording to store in an index.

    Attributes:
        id: The document's unique id. It must not be blank.
        text: The text to embed, at most 8 MiB.
        title: A title, which is embedded together with each chunk of the text.
        metadata: JSON values to store and filter by. The id, title and metadata are at most 64 KiB together.
        media: An image or a recording. The title and the text are then its caption.

    Raises:
        InputError: If a value exceeds a limit, or if Qdrant would reject or alter it.
    """

    id: str
    text: str
    title: str = ""
    metadata: JsonObject = field(default_factory=dict)
    media: Media | None = None

    def __post_init__(self) -> None:
        check_document(self.id, self.text, self.title, self.metadata)
        if self.media is not None:
            _check_media(self.id, self.media)

    @property
    def is_empty(self) -> bool:
        """Whether the document has no text, no title and no media."""
        return not (self.text.strip() or self.title.strip() or self.media)


class SourceLocation(NamedTuple):
    """The position of a record in the input.

    Attributes:
        source: The file's path as the index stores it. Empty for a document that was passed from Python.
        file: The file's path as the user wrote it.
        line: The line number, or the row number in a Parquet file. None if the location is the entire file.
    """

    source: str = ""
    file: str = ""
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class SourceDocument(NamedTuple):
    """A document together with its origin.

    Attributes:
        document: The document.
        location: Where it was read.
        is_paged: Whether form feeds in the text separate pages.
        content_hash: The hash of the content, if it is known. A copy of an index passes the original's hash,
            because it reassembles the text from chunks.
        may_replace: Whether it may replace a stored document that has the same id and another source.
    """

    document: Document
    location: SourceLocation = SourceLocation()
    is_paged: bool = False
    content_hash: str | None = None
    may_replace: bool = False


@dataclass(frozen=True)
class IngestIssue:
    """A record or a file that was not stored.

    Attributes:
        status: "skipped" if there was nothing to store, or "rejected" if the input is invalid.
        location: The position of the record or file.
        cause: A description for the user.
        id: The document's id. None if it is unknown, and empty if the file is known to contain no document.
    """

    status: Literal["skipped", "rejected"]
    location: SourceLocation
    cause: str
    id: str | None = None

    def __str__(self) -> str:
        return f"{self.location}: {self.cause}" if self.location.file else self.cause

    def to_json(self) -> JsonObject:
        """Return the issue as `vecpact ingest --json` prints it."""
        return {
            "status": self.status,
            "file": self.location.file,
            "line": self.location.line,
            "id": self.id or None,
            "cause": self.cause,
        }


def check_document(document_id: str, text: str, title: str, metadata: JsonObject) -> None:
    """Check that the fields of a document can be stored unchanged.

    Raises:
        InputError: If a field has the wrong type, is not valid Unicode or JSON, or exceeds a limit.
    """
    payload_bytes = len(encode_text(document_id, "the id"))
    if not document_id.strip():
        raise InputError("the id is blank; give each document a unique id")

    try:
        if len(encode_text(text, "the text")) > MAX_RECORD_SIZE:
            raise InputError(RECORD_TOO_LARGE)
        if not isinstance(metadata, dict):
            raise InputError(f"the metadata is {format_value(metadata)}; it must be a dict")

        payload_bytes += len(encode_text(title, "the title"))
        payload_bytes += _measure_metadata(metadata, "metadata", depth=0)
        if payload_bytes > MAX_SHARED_PAYLOAD_BYTES:
            raise InputError(
                f"the id, title and metadata take {payload_bytes} bytes, which is over the limit of "
                f"{MAX_SHARED_PAYLOAD_BYTES}; select fewer metadata fields with {format_parameter('fields.metadata')}"
            )
    except InputError as error:
        raise InputError(f"document {format_value(document_id)}: {error}") from None


def _check_media(document_id: str, media: object) -> None:
    if not isinstance(media, Media) or media.seconds or media.caption:
        raise InputError(
            f"document {format_value(document_id)}: media must be a vecpact.Media without seconds or caption; "
            "pass a caption as the document's text"
        )
    if isinstance(media.source, bytes) and len(media.source) > MAX_RECORD_SIZE:
        raise InputError(
            f"document {format_value(document_id)}: the media bytes are over the limit of {MAX_RECORD_MIB} MiB; "
            "save them to a file and pass its path"
        )


def _measure_metadata(value: object, key: str, depth: int) -> int:
    """Return the approximate size of a metadata value in bytes, or raise InputError if it cannot be stored."""
    if isinstance(value, str):
        if value.isascii():
            return _DELIMITER_BYTES + len(value)
        return _DELIMITER_BYTES + len(encode_text(value, f"metadata {format_value(key)}"))
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise InputError(f"metadata {format_value(key)} does not fit a signed 64-bit integer; store it as a string")
        return _SCALAR_BYTES
    if value is None or (isinstance(value, float) and math.isfinite(value)):
        return _SCALAR_BYTES

    if depth >= MAX_METADATA_DEPTH:
        raise InputError(f"the metadata is nested more than {MAX_METADATA_DEPTH} levels deep; flatten it")
    if isinstance(value, dict):
        size = _DELIMITER_BYTES
        for item_key, item in value.items():
            size += len(encode_text(item_key, "a metadata key")) + _measure_metadata(item, item_key, depth + 1)
        return size
    if isinstance(value, list | tuple):
        return _DELIMITER_BYTES + sum(_measure_metadata(item, key, depth + 1) for item in value)

    raise InputError(
        f"metadata {format_value(key)} is {format_value(value)}, which is not a JSON value; convert it or remove it"
    )
