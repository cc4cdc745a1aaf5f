"""The reader for queries and relevance judgments in BEIR's directory layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from io import BufferedReader
from itertools import chain, islice
from pathlib import Path

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.data.documents import IngestIssue
from vecpact.data.readers.delimited import split_rows
from vecpact.data.readers.tables import MAX_HEADER_SEARCH_LINES
from vecpact.data.readers.text import NumberedLine, iter_lines
from vecpact.data.sources import Sources

type Qrels = dict[str, dict[str, int]]  # query id -> document id -> relevance grade

# The prefixes of the header cells for the query id, the document id and the grade.
_COLUMN_PREFIXES = (("query", "qid"), ("corpus", "doc", "pid"), ("score", "rel"))
_BEIR_COLUMN_COUNT = 3
_TREC_COLUMN_COUNT = 4
_GRADE_LIMIT = 1000


@dataclass(frozen=True)
class Labels:
    """Queries with their relevance judgments.

    Attributes:
        queries: The text of each query, by id.
        qrels: The relevance grade of each judged document, by query id and document id.
    """

    queries: dict[str, str]
    qrels: Qrels


@dataclass(frozen=True)
class _Judgment:
    query_id: str
    document_id: str
    grade: int


def read_labels(directory: Path, split: str) -> Labels:
    """Read one split of a BEIR data set.

    Args:
        directory: The directory with queries.jsonl and qrels/.
        split: The name of a file in qrels/, without its extension.

    Returns:
        The split's judgments, and the queries that they refer to.

    Raises:
        InputError: If a file is missing or invalid, or if a judged query has no text.
    """
    qrels_path = directory / "qrels" / f"{split}.tsv"
    if not qrels_path.is_file():
        raise _build_missing_split_error(qrels_path)

    qrels = _read_qrels(qrels_path)
    queries = _read_judged_queries(directory, qrels)
    missing_ids = [query_id for query_id in qrels if not queries.get(query_id, "").strip()]
    if missing_ids:
        raise InputError(
            f"{qrels_path} has judgments for queries that have no text in queries.jsonl: {format_value(missing_ids)}. "
            "Add these queries."
        )
    return Labels(queries, qrels)


def _build_missing_split_error(qrels_path: Path) -> InputError:
    splits = sorted(file.stem for file in qrels_path.parent.glob("*.tsv"))
    if splits:
        advice = f"Choose {format_parameter('split')} from: {', '.join(splits)}."
    else:
        advice = "A BEIR directory contains corpus.jsonl, queries.jsonl and qrels/test.tsv."
    return InputError(f"{qrels_path} does not exist. {advice}")


def _read_judged_queries(directory: Path, qrels: Qrels) -> dict[str, str]:
    queries: dict[str, str] = {}
    for record in Sources(directory / "queries.jsonl").read(directory):
        if isinstance(record, IngestIssue):
            raise InputError(str(record))
        query = record.document
        if query.id not in qrels:
            continue
        if queries.get(query.id, query.text) != query.text:
            raise InputError(
                f"{record.location}: the id {format_value(query.id)} is used for two queries; give each a unique id"
            )
        queries[query.id] = query.text
    return queries


def _read_qrels(path: Path) -> Qrels:
    """Read rows of query id, document id and grade. The header is optional."""
    qrels: Qrels = {}
    column_indices = None
    with path.open("rb") as file:
        for line_number, row in _split_qrels_rows(file, path):
            if isinstance(row, InputError):
                raise InputError(f"{path}:{line_number}: {row}")

            cells = [cell.strip() for cell in row]
            filled_cells = [cell for cell in cells if cell]
            if not filled_cells:
                continue
            if not qrels:  # titles and a header can precede the first judgment
                if header_indices := _find_column_indices(cells):
                    column_indices = header_indices
                    continue
                if len(filled_cells) == 1:
                    continue

            judgment = _parse_judgment(cells, column_indices)
            if judgment is None:
                raise InputError(
                    f"{path}:{line_number}: expected query-id, corpus-id and an integer score; got {format_value(row)}"
                )
            qrels.setdefault(judgment.query_id, {})[judgment.document_id] = judgment.grade

    if not qrels:
        raise InputError(f"{path} has no rows of query-id, corpus-id and score. Add at least one.")
    return qrels


def _split_qrels_rows(file: BufferedReader, path: Path) -> Iterator[tuple[int, list[str] | InputError]]:
    lines = iter_lines(file)
    try:
        first_lines = list(islice(lines, MAX_HEADER_SEARCH_LINES))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return split_rows(chain(first_lines, lines), _detect_delimiter(first_lines))


def _detect_delimiter(lines: Sequence[NumberedLine]) -> str:
    for delimiter in "\t;,":
        if any(str(line).count(delimiter) >= _BEIR_COLUMN_COUNT - 1 for _, line in lines):
            return delimiter
    return " "


def _find_column_indices(cells: Sequence[str]) -> list[int] | None:
    """Return the columns of the query id, the document id and the grade, or None if `cells` is not a header."""
    column_indices = []
    for prefixes in _COLUMN_PREFIXES:
        matches = [index for index, cell in enumerate(cells) if cell.lower().startswith(prefixes)]
        if not matches:
            return None
        column_indices.append(matches[0])
    return column_indices


def _parse_judgment(cells: Sequence[str], column_indices: Sequence[int] | None) -> _Judgment | None:
    """Return None if the row is invalid."""
    if column_indices is None:
        filled_cells = [cell for cell in cells if cell]
        if len(filled_cells) not in (_BEIR_COLUMN_COUNT, _TREC_COLUMN_COUNT):
            return None
        query_id, *_, document_id, score = filled_cells  # TREC's second column is unused
    elif max(column_indices) < len(cells):
        query_id, document_id, score = [cells[index] for index in column_indices]
    else:
        return None

    try:
        grade = float(score)
    except ValueError:
        return None
    if not query_id or not document_id or not grade.is_integer() or abs(grade) >= _GRADE_LIMIT:
        return None
    return _Judgment(query_id, document_id, int(grade))
