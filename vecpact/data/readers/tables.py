"""Readers for CSV, TSV and Parquet files."""

import csv
from collections.abc import Iterator, Sequence
from io import BufferedReader, BytesIO
from itertools import chain, islice

from vecpact.contract.errors import InputError, format_value
from vecpact.data.documents import MAX_RECORD_SIZE
from vecpact.data.readers.delimited import DelimitedRow, find_header, split_rows
from vecpact.data.readers.fields import MAX_FIELD_LIST_LENGTH, Fields
from vecpact.data.readers.records import NumberedRow
from vecpact.data.readers.text import BYTE_ORDER_MARK, NumberedLine, iter_lines

DELIMITERS_BY_FORMAT = {"csv": ",;\t|", "tsv": "\t,;"}  # most likely first
MAX_HEADER_SEARCH_LINES = 20  # spreadsheets put titles and notes above the header

_PARQUET_BUFFER_BYTES = 2**20
_PARQUET_BATCH_SIZE = 128
_MAX_PARQUET_ERROR_LENGTH = 200


def read_csv_rows(file: BufferedReader, fields: Fields) -> Iterator[NumberedRow]:
    """Yield the records of a CSV file, without their blank title and metadata cells."""
    return _drop_blank_cells(read_table(file, fields, "csv"), fields)


def read_tsv_rows(file: BufferedReader, fields: Fields) -> Iterator[NumberedRow]:
    """Yield the records of a TSV file, without their blank title and metadata cells."""
    return _drop_blank_cells(read_table(file, fields, "tsv"), fields)


def _drop_blank_cells(rows: Iterator[NumberedRow], fields: Fields) -> Iterator[NumberedRow]:
    for line_number, record in rows:
        if isinstance(record, dict) and "" in record.values():
            required_names = (fields.find_field("id", record), fields.find_field("text", record))
            yield line_number, {name: cell for name, cell in record.items() if cell or name in required_names}
        else:
            yield line_number, record


def read_table(file: BufferedReader, fields: Fields, file_format: str) -> Iterator[NumberedRow]:
    """Read a delimited file.

    Args:
        file: The open file.
        fields: The names of the text and id columns, which identify the header.
        file_format: "csv" or "tsv".

    Yields:
        The line number of each row, and all its cells by column name or the reason why it is invalid.

    Raises:
        InputError: If the header is missing or has a duplicate column name.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    lines = iter_lines(file)
    first_lines = list(islice(lines, MAX_HEADER_SEARCH_LINES))
    if _is_blank_file(first_lines):
        return

    header = find_header(first_lines, fields, DELIMITERS_BY_FORMAT[file_format])
    column_names = _get_column_names(header)
    has_id_column = fields.find_field("id", column_names) is not None

    lines_from_header = chain(first_lines[header.line_number - 1 :], lines)
    rows = split_rows(lines_from_header, header.delimiter, len(column_names))
    data_rows = islice(rows, 1, None)
    yield from _build_records(data_rows, header, column_names, has_id_column)


def _is_blank_file(first_lines: Sequence[NumberedLine]) -> bool:
    is_entire_file = len(first_lines) < MAX_HEADER_SEARCH_LINES
    return is_entire_file and all(isinstance(line, str) and not line.strip() for _, line in first_lines)


def _get_column_names(header: DelimitedRow) -> list[str]:
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(header.cells, 1)]
    if len(set(names)) < len(names):
        raise InputError(
            f"the header {format_value(names, MAX_FIELD_LIST_LENGTH)} repeats a name; give each column a unique name"
        )
    return names


def _build_records(
    rows: Iterator[tuple[int, list[str] | InputError]],
    header: DelimitedRow,
    column_names: Sequence[str],
    has_id_column: bool,
) -> Iterator[NumberedRow]:
    column_count = len(column_names)
    # Without an id column, only its position identifies a row, so a blank row is an empty record. It is yielded only
    # when another record follows, because spreadsheets pad the end of a table.
    pending_blank_lines: list[int] = []

    for line_number, cells in rows:
        if isinstance(cells, InputError):
            yield line_number, cells
        elif any(cell.strip() for cell in cells[column_count:]):
            yield line_number, _build_extra_cells_error(len(cells), header)
        elif _is_blank_row(cells, column_count):
            is_table_row = len(cells) > 1 or column_count == 1
            if is_table_row and not has_id_column:
                pending_blank_lines.append(line_number)
        elif not _is_repeated_header(cells, header):
            for blank_line_number in pending_blank_lines:
                yield blank_line_number, dict.fromkeys(column_names, "")
            pending_blank_lines.clear()
            yield line_number, dict(zip(column_names, map(str.strip, cells), strict=False))


def _build_extra_cells_error(cell_count: int, header: DelimitedRow) -> InputError:
    return InputError(
        f"the row has {cell_count} cells, but the header has {len(header.cells)}; put quotes around text that "
        f"contains {header.delimiter!r}"
    )


def _is_blank_row(cells: list[str], column_count: int) -> bool:
    if column_count == 1 and cells == [""]:  # an explicitly empty value, such as ""
        return False
    return not any(cell.strip() for cell in cells)


def _is_repeated_header(cells: list[str], header: DelimitedRow) -> bool:
    """Detect the header of a concatenated file. In a single column, it cannot be distinguished from a value."""
    return len(header.cells) > 1 and [cells[0].removeprefix(BYTE_ORDER_MARK), *cells[1:]] == header.cells


def read_parquet_rows(file: BufferedReader, fields: Fields) -> Iterator[NumberedRow]:
    """Yield the records of a Parquet file, or raise InputError if it is corrupt or has no text column."""
    import pyarrow.parquet

    try:
        source = file if file.seekable() else BytesIO(file.read())
        table = pyarrow.parquet.ParquetFile(source, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        column_names = table.schema_arrow.names
        if not fields.find_field("text", column_names):
            raise fields.build_missing_field_error("text", column_names)

        batches = table.iter_batches(batch_size=_PARQUET_BATCH_SIZE, use_threads=False)
        records = chain.from_iterable(batch.to_pylist() for batch in batches)
        yield from enumerate(records, 1)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        details = format_value(str(error), _MAX_PARQUET_ERROR_LENGTH)
        raise InputError(f"the file is not a readable Parquet file ({details}); write it again") from error
