"""Splitting of delimited text into rows of cells, and detection of the header row."""

import csv
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vecpact.contract.errors import InputError, format_value
from vecpact.data.documents import MAX_RECORD_SIZE, RECORD_TOO_LARGE
from vecpact.data.readers.fields import Fields
from vecpact.data.readers.text import NumberedLine

_COMMENT_PREFIXES = ("#", "sep=")
_BLANK_ROW_CHARACTERS = ', ;"\t\n'
_MIN_HEADER_CELLS = 2


@dataclass(frozen=True)
class DelimitedRow:
    """A row, split with one of the possible delimiters.

    Attributes:
        line_number: The line on which the row starts.
        delimiter: The delimiter that it was split with.
        cells: The values of its cells.
    """

    line_number: int
    delimiter: str
    cells: list[str]

    @property
    def filled_cell_count(self) -> int:
        """The number of cells that are not blank."""
        return sum(1 for cell in self.cells if cell.strip())


class _RewindableLines:
    """Supplies lines to `csv.reader`, and can supply the lines of an invalid row a second time.

    Attributes:
        row_lines: The lines that were consumed for the current row.
    """

    def __init__(self, lines: Iterator[NumberedLine]) -> None:
        self.row_lines: list[NumberedLine] = []
        self._lines = lines
        self._rewound_lines: deque[NumberedLine] = deque()

    def iter_row_lines(self) -> Iterator[str]:
        """Start a new row, and yield lines until the input ends, a line is invalid or the row is too large."""
        self.row_lines.clear()
        row_size = 0
        while row_size <= MAX_RECORD_SIZE:
            numbered_line = self._rewound_lines.popleft() if self._rewound_lines else next(self._lines, None)
            if numbered_line is None:
                return
            self.row_lines.append(numbered_line)
            _, line = numbered_line
            if isinstance(line, InputError):
                return
            row_size += len(line)
            yield line

    def rewind_to_second_line(self) -> None:
        """Make the next row start at the second line of the current row."""
        self._rewound_lines.extendleft(reversed(self.row_lines[1:]))


def split_rows(
    lines: Iterator[NumberedLine], delimiter: str, column_count: int = 0
) -> Iterator[tuple[int, list[str] | InputError]]:
    """Split lines into rows of cells.

    An unbalanced quote would merge the following rows into its cell, so after an invalid row, parsing resumes at
    that row's second line.

    Args:
        lines: The lines, with their line endings.
        delimiter: The character between cells.
        column_count: The number of columns in the header, or 0 if it is unknown.

    Yields:
        The line number of each row, and its cells or the reason why it is invalid.
    """
    is_tsv = delimiter == "\t"
    source = _RewindableLines(lines)
    while True:
        reader = csv.reader(source.iter_row_lines(), delimiter=delimiter, skipinitialspace=not is_tsv, strict=True)
        try:
            cells = next(reader, None)
        except csv.Error:
            cells = None
        if not source.row_lines:
            return

        line_number, first_line = source.row_lines[0]
        if cells is None:
            source.rewind_to_second_line()
            yield line_number, _parse_invalid_row(first_line, is_tsv)
        elif is_tsv and _is_ambiguous_tsv_row(source.row_lines, column_count):
            yield line_number, _build_ambiguous_row_error(source.row_lines)
        else:
            yield line_number, cells


def _parse_invalid_row(first_line: str | InputError, is_tsv: bool) -> list[str] | InputError:
    if isinstance(first_line, InputError):
        return first_line
    if is_tsv:  # most TSV files do not use quoting, so a quote is ordinary text
        return first_line.removesuffix("\n").split("\t")
    return InputError(f'a quote is misplaced or never closed (write a literal quote as ""), or {RECORD_TOO_LARGE}')


def _is_ambiguous_tsv_row(lines: Sequence[NumberedLine], column_count: int) -> bool:
    """Return whether each line of a quoted multi-line row would be a complete row if the quotes were text."""
    if column_count <= 1 or len(lines) <= 1:
        return False
    return all(str(line).count("\t") == column_count - 1 for _, line in lines)


def _build_ambiguous_row_error(lines: Sequence[NumberedLine]) -> InputError:
    first_line_number, _ = lines[0]
    last_line_number, _ = lines[-1]
    return InputError(
        f"lines {first_line_number} to {last_line_number} could be one quoted record, or {len(lines)} records with "
        "unbalanced quotes; save the file as CSV or JSONL"
    )


def find_header(first_lines: Sequence[NumberedLine], fields: Fields, delimiters: str) -> DelimitedRow:
    """Return the first row that names the text column and has only titles or notes above it.

    A data row can contain the cell "text" too, and must not become the header.

    Args:
        first_lines: The lines to search.
        fields: The names of the text and id columns.
        delimiters: The possible delimiters, most likely first.

    Raises:
        InputError: If no row qualifies.
    """
    rows = _split_with_each_delimiter(first_lines, delimiters)
    candidates = [row for row in rows if fields.find_field("text", row.cells)]
    headers = [row for row in candidates if not _has_table_above(row, rows, first_lines, fields)]
    if not headers:
        raise _build_missing_header_error(rows, candidates, fields)

    # A title can be the single word "text", so a row that also names the id column is preferred.
    headers_with_id = [row for row in headers if fields.find_field("id", row.cells)]
    return headers_with_id[0] if headers_with_id else headers[0]


def _split_with_each_delimiter(lines: Sequence[NumberedLine], delimiters: str) -> list[DelimitedRow]:
    rows = []
    for delimiter in delimiters:
        for line_number, cells in split_rows(iter(lines), delimiter):
            if not isinstance(cells, InputError):
                rows.append(DelimitedRow(line_number, delimiter, cells))
    return sorted(rows, key=lambda row: row.line_number)


def _has_table_above(
    candidate: DelimitedRow, rows: Sequence[DelimitedRow], lines: Sequence[NumberedLine], fields: Fields
) -> bool:
    """Return whether an earlier line could be the header of a table in which `candidate` is a data row."""
    lines_above = [str(line) for line_number, line in lines if line_number < candidate.line_number]
    if "".join(lines_above).count('"') % 2 == 1:  # the candidate may be inside a quoted cell
        return True

    # In a single column, only a blank line distinguishes a title from a header.
    has_only_comments_above = all(line.startswith(_COMMENT_PREFIXES) for line in lines_above)
    if len(candidate.cells) == 1 and not has_only_comments_above and lines_above[-1].strip(_BLANK_ROW_CHARACTERS):
        return True

    cell_count_by_delimiter = {
        row.delimiter: len(row.cells) for row in rows if row.line_number == candidate.line_number
    }
    min_filled_cell_count = _MIN_HEADER_CELLS
    if fields.find_field("id", candidate.cells) is not None:
        min_filled_cell_count = max(_MIN_HEADER_CELLS, candidate.filled_cell_count)
    return any(
        row.filled_cell_count >= min_filled_cell_count
        and len(row.cells) >= cell_count_by_delimiter.get(row.delimiter, 0) > 1
        for row in rows
        if row.line_number < candidate.line_number
    )


def _build_missing_header_error(
    rows: Sequence[DelimitedRow], candidates: Sequence[DelimitedRow], fields: Fields
) -> InputError:
    """List the cells of the first row that is not blank, split with the delimiter that gives the most cells."""
    first_line_number = min((row.line_number for row in rows if row.filled_cell_count), default=0)
    first_rows = [row.cells for row in rows if row.line_number == first_line_number]
    names: list[str] = max(first_rows, key=len, default=[])
    error = fields.build_missing_field_error("text", names)
    if not candidates:
        return error

    candidate = candidates[0]
    return InputError(
        f"{error}. If line {candidate.line_number} ({format_value(candidate.cells)}) is the header, delete the lines "
        "above it"
    )
