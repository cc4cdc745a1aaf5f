"""Readers for plain text: an entire file, or its lines."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper

from vecpact.contract.errors import InputError
from vecpact.data.documents import MAX_RECORD_SIZE, RECORD_TOO_LARGE
from vecpact.data.readers.fields import Fields

# A line number, and the line or the InputError that reading it caused.
type NumberedLine = tuple[int, str | InputError]

BYTE_ORDER_MARK = "\ufeff"
_UTF16_BYTE_ORDER_MARKS = (b"\xff\xfe", b"\xfe\xff")
_SIGNATURE_BYTES = 4


@contextmanager
def open_text_stream(file: BufferedReader) -> Iterator[TextIOWrapper]:
    """Decode a file as UTF-8, and leave it open on exit.

    An invalid byte is decoded as a surrogate, so that only the record that contains it is rejected.

    Raises:
        InputError: If the file starts like a UTF-16 or binary file.
    """
    signature = file.peek(_SIGNATURE_BYTES)[:_SIGNATURE_BYTES]
    if signature.startswith(_UTF16_BYTE_ORDER_MARKS) or b"\0" in signature:
        raise InputError("the file is UTF-16 or binary, not UTF-8; save it as UTF-8")

    stream = TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
    try:
        yield stream
    finally:
        if not stream.closed:
            stream.detach()


def iter_lines(file: BufferedReader) -> Iterator[NumberedLine]:
    """Yield each line with its line ending. A line over the size limit is skipped in parts, to bound memory."""
    with open_text_stream(file) as stream:
        line_number = 0
        while line := stream.readline(MAX_RECORD_SIZE + 1):
            line_number += 1
            if len(line) <= MAX_RECORD_SIZE:
                yield line_number, line
                continue

            yield line_number, InputError(RECORD_TOO_LARGE)
            while line and not line.endswith("\n"):
                line = stream.readline(MAX_RECORD_SIZE)


def read_line_rows(file: BufferedReader, fields: Fields) -> Iterator[NumberedLine]:
    """Yield each line that is not blank, without its line ending."""
    for line_number, line in iter_lines(file):
        if isinstance(line, InputError):
            yield line_number, line
        elif line.strip():
            yield line_number, line.removesuffix("\n")


def read_plain_text(file: BufferedReader) -> str:
    """Return the content of a text file, or raise InputError if it is over the size limit."""
    with open_text_stream(file) as stream:
        content = stream.read(MAX_RECORD_SIZE + 1)
    if len(content) > MAX_RECORD_SIZE:
        raise InputError(RECORD_TOO_LARGE)
    return content.rstrip()  # the trailing whitespace that an editor adds must not change the embedding
