"""Readers for JSON Lines, and for JSON files that are parsed one record at a time."""

import json
import re
from collections.abc import Iterator
from io import BufferedReader, TextIOWrapper

from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.data.documents import MAX_RECORD_SIZE, RECORD_TOO_LARGE
from vecpact.data.readers.fields import Fields
from vecpact.data.readers.records import NumberedRow
from vecpact.data.readers.text import BYTE_ORDER_MARK, open_text_stream, read_line_rows

_DECODER = json.JSONDecoder(strict=False)  # accepts an unescaped tab inside a string
_SEPARATORS = re.compile(r"[\s,]*")
_READ_SIZE = 2**20  # characters


def read_jsonl_rows(file: BufferedReader, fields: Fields) -> Iterator[NumberedRow]:
    """Yield the JSON value on each line that is not blank."""
    for line_number, line in read_line_rows(file, fields):
        if isinstance(line, InputError):
            yield line_number, line
            continue

        try:
            # Files that were concatenated have a byte order mark at the start of each part.
            row = _DECODER.decode(line.removeprefix(BYTE_ORDER_MARK))
        except (ValueError, RecursionError) as error:
            row = InputError(
                f"{_describe_parse_error(error)}; each line must be one JSON object. If the file is not JSONL, "
                f"set {format_parameter('format')}"
            )
        yield line_number, row


def read_json_rows(file: BufferedReader, fields: Fields) -> Iterator[NumberedRow]:
    """Yield the records of a JSON array, of consecutive JSON values, or of an object that wraps one array."""
    with open_text_stream(file) as stream:
        parser = _StreamingJsonParser(stream)
        try:
            while next_character := parser.skip_separators():
                if next_character == "[":
                    yield from parser.read_array_items()
                    continue

                line_number = parser.line_number
                for record in _unwrap_records(parser.read_value(), fields):
                    yield line_number, record
        except InputError as error:
            yield parser.line_number, InputError(f"{error}. The rest of the file cannot be read")


class _StreamingJsonParser:
    """Parses JSON values from a stream.

    The buffer extends more than MAX_RECORD_SIZE characters past the position, so a record that is not completely
    in the buffer is too large.
    """

    def __init__(self, stream: TextIOWrapper) -> None:
        self.line_number = 1
        self._stream = stream
        self._buffer = ""
        self._position = 0

    def skip_separators(self) -> str:
        """Skip whitespace and commas. Return the next character without consuming it, or "" at the end."""
        while True:
            self._fill_buffer()
            separators = _SEPARATORS.match(self._buffer, self._position)
            if separators is None or separators.end() == self._position:
                return self._buffer[self._position : self._position + 1]
            self._advance_to(separators.end())

    def read_array_items(self) -> Iterator[NumberedRow]:
        """Yield the items of the array that starts at the current position."""
        self._advance_to(self._position + len("["))
        while next_character := self.skip_separators():
            if next_character == "]":
                self._advance_to(self._position + len("]"))
                return
            line_number = self.line_number
            yield line_number, self.read_value()
        raise InputError("the JSON array is not closed, so the file may be truncated")

    def read_value(self) -> object:
        """Return the value that starts at the current position."""
        try:
            value, end = _DECODER.raw_decode(self._buffer, self._position)
        except (ValueError, RecursionError) as error:
            error_position = error.pos if isinstance(error, json.JSONDecodeError) else self._position
            is_incomplete = error_position > self._position + MAX_RECORD_SIZE or "Unterminated" in str(error)
            if is_incomplete and self._count_buffered_characters() > MAX_RECORD_SIZE:
                raise InputError(f"{RECORD_TOO_LARGE}, or save the records as a top-level array or as JSONL") from None
            self._advance_to(error_position)
            raise InputError(_describe_parse_error(error)) from None

        self._advance_to(end)
        return value

    def _count_buffered_characters(self) -> int:
        return len(self._buffer) - self._position

    def _fill_buffer(self) -> None:
        while self._count_buffered_characters() <= MAX_RECORD_SIZE:
            text = self._stream.read(_READ_SIZE)
            if not text:
                return
            self._buffer = self._buffer[self._position :] + text
            self._position = 0

    def _advance_to(self, position: int) -> None:
        self.line_number += self._buffer.count("\n", self._position, position)
        self._position = position


def _unwrap_records(value: object, fields: Fields) -> list[object]:
    """Return the records in an object such as `{"documents": [...]}`. Every other value is one record."""
    if not isinstance(value, dict) or fields.find_field("text", value):
        return [value]

    arrays = [item for item in value.values() if isinstance(item, list) and item]
    record_arrays = [array for array in arrays if isinstance(array[0], dict) and fields.find_field("text", array[0])]
    return record_arrays[0] if len(record_arrays) == 1 else [value]


def _describe_parse_error(error: ValueError | RecursionError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    return "the JSON contains a number with too many digits"
