"""The supported input formats, and the reader for each."""

from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path

from vecpact.data.documents import SourceLocation
from vecpact.data.readers.fields import Fields
from vecpact.data.readers.json import read_json_rows, read_jsonl_rows
from vecpact.data.readers.pdf import read_pdf_text
from vecpact.data.readers.records import NumberedRow
from vecpact.data.readers.tables import read_csv_rows, read_parquet_rows, read_tsv_rows
from vecpact.data.readers.text import read_line_rows, read_plain_text

type RowReader = Callable[[BufferedReader, Fields], Iterator[NumberedRow]]

# Formats in which each row is a document.
ROW_READERS: dict[str, RowReader] = {
    "jsonl": read_jsonl_rows,
    "json": read_json_rows,
    "csv": read_csv_rows,
    "tsv": read_tsv_rows,
    "parquet": read_parquet_rows,
    "lines": read_line_rows,
}
_SINGLE_DOCUMENT_FORMATS = ("md", "txt", "pdf")
FORMATS = (*ROW_READERS, *_SINGLE_DOCUMENT_FORMATS)

_FORMAT_ALIASES = {"ndjson": "jsonl", "markdown": "md"}


def get_extension(path: Path) -> str:
    """Return a file's extension in lower case, without the dot."""
    return path.suffix.removeprefix(".").lower()


def infer_format(path: Path) -> str:
    """Return the format that a file's extension indicates. It may be an unsupported one."""
    extension = get_extension(path)
    return _FORMAT_ALIASES.get(extension, extension)


def read_document_text(file: BufferedReader, file_format: str, location: SourceLocation) -> str:
    """Return the text of a file that is a single document."""
    if file_format == "pdf":
        return read_pdf_text(file, location)
    return read_plain_text(file)
