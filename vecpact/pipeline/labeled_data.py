"""Readers for labeled data: BEIR directories, rows of pairs or triplets, and NVIDIA's train.json."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import hash_json
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.data.readers.fields import MAX_FIELD_LIST_LENGTH, Fields
from vecpact.data.readers.records import NumberedRow
from vecpact.data.readers.registry import ROW_READERS, get_extension
from vecpact.data.readers.tables import DELIMITERS_BY_FORMAT, read_table
from vecpact.data.sources import Sources
from vecpact.pipeline.columns import (
    QUERY_NAMES,
    SPLIT_COLUMN,
    LabelFields,
    SelectedColumns,
    list_positive_candidates,
    normalize_column_name,
    select_columns,
)
from vecpact.pipeline.dataset import (
    SPLIT_BY_ALIAS,
    Passage,
    RetrievalDataset,
    normalize_text,
    read_beir,
    read_documents,
)
from vecpact.serving.preprocessing import encode_text
from vecpact.utils.json_files import read_json

_ID_HASH_LENGTH = 16
_MATCH_LABELS = ("1", "true", "yes")
_MISMATCH_LABELS = ("0", "-1", "false", "no")
_LIST_LITERAL = re.compile(r"\[['\"].*['\"]\]|\[\]", re.DOTALL)
_STRINGS_WITHOUT_COMMA = re.compile(r"['\"]\s+['\"]")

_NVIDIA_SIGNATURE = re.compile(rb'"pos_doc"\s*:\s*\[\s*\{')
_NVIDIA_SIGNATURE_SEARCH_BYTES = 2**16
_NVIDIA_FORMAT_ADVICE = 'It must have the keys "corpus": {"path": ...} and "data".'


class NotLabeledError(InputError):
    """The first input is not labeled data. It may be plain documents."""


def read_labeled_data(paths: Sequence[Path], fields: LabelFields | None = None) -> RetrievalDataset:
    """Read labeled data in any supported format.

    Args:
        paths: A BEIR directory, a directory of files such as train.jsonl and test.jsonl, or files of rows. A row's
            split is in its `split` field. Without that field, it is in the file's name if there are several files.
        fields: The columns to read.

    Raises:
        NotLabeledError: If `fields` names no column, and the first file has no query and positive.
        InputError: If a file or a row is invalid or ambiguous.
    """
    if len(paths) == 1 and (paths[0] / "qrels").is_dir():
        return read_beir(paths[0])
    if len(paths) == 1 and paths[0].is_dir():
        split_files = [file for file in sorted(paths[0].iterdir()) if file.stem.lower() in SPLIT_BY_ALIAS]
        paths = split_files or paths

    fields = fields or LabelFields()
    dataset = RetrievalDataset()
    for path in paths:
        try:
            query_column = _find_query_column(path, fields)
        except NotLabeledError as error:
            if dataset.queries or fields != LabelFields():  # the inputs cannot be plain documents
                raise InputError(str(error)) from None
            raise
        default_split = _infer_split(path) if len(paths) > 1 else "train"
        _add_file(dataset, path, query_column, fields, default_split)
    return dataset


def _infer_split(path: Path) -> str:
    for word in re.findall("[a-z]+", path.stem.lower()):
        if word in SPLIT_BY_ALIAS:
            return SPLIT_BY_ALIAS[word]
    return "train"


def _find_query_column(path: Path, fields: LabelFields) -> str:
    cause = f"{path} is not a BEIR directory or a file of rows"
    if not path.is_file() or get_extension(path) not in ROW_READERS:
        raise _build_not_labeled_error(cause)

    candidates = (fields.query,) if fields.query else QUERY_NAMES
    for name in candidates:
        try:
            first_record = _read_first_record(path, name)
        except InputError as error:  # the header of a table is detected only if it has this column
            if name == candidates[0]:
                cause = str(error).replace(format_parameter("fields.text"), format_parameter("label_fields.query"))
            continue

        has_positive = fields.positive or list_positive_candidates(first_record)
        if normalize_column_name(name) in first_record and has_positive:
            return name
        cause = f"the first row of {path} has the fields {format_value(list(first_record), MAX_FIELD_LIST_LENGTH)}"
    raise _build_not_labeled_error(cause)


def _build_not_labeled_error(cause: str) -> NotLabeledError:
    return NotLabeledError(
        f"{cause}. Labeled rows have a query and a positive, whose fields {format_parameter('label_fields.query')} and "
        f"{format_parameter('label_fields.positive')} can name. For plain documents, run `vecpact sdg` first."
    )


def _read_first_record(path: Path, query_column: str) -> JsonObject:
    for _, record in _read_records(path, query_column):
        return record
    return {}


def _read_records(path: Path, query_column: str) -> Iterator[tuple[int, JsonObject]]:
    """Yield the line number and the fields of each row that is not blank. The column names are normalized."""
    with path.open("rb") as file:
        for line_number, row in _read_rows(file, path, query_column):
            if isinstance(row, InputError):
                raise InputError(f"{path}:{line_number}: {row}")
            if not isinstance(row, dict):
                raise InputError(f"{path}:{line_number}: a row must be an object")
            if any(value != "" for value in row.values()):
                yield line_number, {normalize_column_name(name): value for name, value in row.items()}


def _read_rows(file: BufferedReader, path: Path, query_column: str) -> Iterable[NumberedRow]:
    if _is_nvidia_file(path):  # it is a single JSON value, which may exceed the size limit of a record
        with read_json(path, None, _NVIDIA_FORMAT_ADVICE) as content:
            return enumerate(content["data"], 1)

    file_format = get_extension(path)
    fields = Fields(text=query_column)
    if file_format in DELIMITERS_BY_FORMAT:
        return read_table(file, fields, file_format)  # keeps blank cells, so that a blank label is detected
    return ROW_READERS[file_format](file, fields)


def _add_file(
    dataset: RetrievalDataset, path: Path, query_column: str, fields: LabelFields, default_split: str
) -> None:
    corpus_ids = _add_nvidia_corpus(dataset, path) if _is_nvidia_file(path) else {}
    numbered_records = list(_read_records(path, query_column))
    try:
        records = [record for _, record in numbered_records]
        columns = select_columns(records, normalize_column_name(query_column), fields)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None

    for line_number, record in numbered_records:
        try:
            _add_record(dataset, record, columns, default_split, corpus_ids)
        except InputError as error:
            raise InputError(f"{path}:{line_number}: {error}") from None


def _add_record(
    dataset: RetrievalDataset,
    record: JsonObject,
    columns: SelectedColumns,
    default_split: str,
    corpus_ids: dict[str, str],
) -> None:
    query = record.get(columns.query)
    passage_ids = _add_passages(dataset, record.get(columns.positive), corpus_ids)
    if not isinstance(query, str) or not encode_text(query, "the query").strip() or not passage_ids:
        raise InputError("a row needs a query and a positive, and both must be text. Fill them in, or remove the row.")
    split = _parse_split(record.get(SPLIT_COLUMN) or default_split)

    query_id = f"q{hash_json(normalize_text(query))[:_ID_HASH_LENGTH]}"
    dataset.queries.setdefault(query_id, query)

    is_match = columns.label is None or _parse_label(record.get(columns.label), columns.label)
    if is_match:
        grades = dataset.splits.setdefault(split, {}).setdefault(query_id, {})
        for passage_id in passage_ids:
            grades[passage_id] = 1
    else:
        dataset.negatives.setdefault(query_id, []).extend(passage_ids)

    for column in columns.negatives:
        if negative_ids := _add_passages(dataset, record.get(column), corpus_ids):
            dataset.negatives.setdefault(query_id, []).extend(negative_ids)


def _parse_split(value: object) -> str:
    split = SPLIT_BY_ALIAS.get(str(value).strip().lower())
    if split is None:
        raise InputError(f"the split is {format_value(value)}; use train, dev or test")
    return split


def _parse_label(value: object, column: str) -> bool:
    """Return whether the row is a match."""
    label = "" if value is None else str(value).strip().lower().removesuffix(".0")
    if label in _MATCH_LABELS:
        return True
    if label in _MISMATCH_LABELS:
        return False

    description = format_value(value) if label else "blank"
    raise InputError(f"the {column} is {description}. Use 1 for a match and 0 for a mismatch, or rename the field.")


def _add_passages(dataset: RetrievalDataset, value: object, corpus_ids: dict[str, str]) -> list[str]:
    """Add the passages in one field of a row, and return their ids.

    The value is a text, a reference such as `{"id": ...}` to a key of `corpus_ids`, or a list of those.
    """
    if isinstance(value, str) and _LIST_LITERAL.fullmatch(value):
        value = _parse_list_literal(value)
    items = value if isinstance(value, list) else [value]

    passage_ids = []
    for item in items:
        if isinstance(item, dict) and "id" in item and corpus_ids:
            if str(item["id"]) not in corpus_ids:
                raise InputError(
                    f"the passage {format_value(item['id'])} is not in the corpus. Add it, or remove the row."
                )
            passage_ids.append(corpus_ids[str(item["id"])])
        elif item is not None and encode_text(item, "a passage").strip():  # raises unless it is a string
            passage_ids.append(_add_passage(dataset, Passage(str(item))))
    return passage_ids


def _parse_list_literal(cell: str) -> object:
    """Parse a list in a table's cell, as JSON or as pandas writes it. Anything else is returned as text."""
    with suppress(ValueError):
        return json.loads(cell)

    # numpy prints an array without commas, and Python would concatenate the adjacent strings.
    if _STRINGS_WITHOUT_COMMA.search(cell):
        raise InputError(f"{format_value(cell)} may be a list with no commas. Save the rows as JSONL or Parquet.")
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(cell)
    return cell


def _add_passage(dataset: RetrievalDataset, passage: Passage) -> str:
    passage_id = f"p{hash_json(passage.to_json())[:_ID_HASH_LENGTH]}"
    dataset.passages.setdefault(passage_id, passage)
    return passage_id


def _is_nvidia_file(path: Path) -> bool:
    if get_extension(path) != "json":
        return False
    with path.open("rb") as file:
        return _NVIDIA_SIGNATURE.search(file.read(_NVIDIA_SIGNATURE_SEARCH_BYTES)) is not None


def _add_nvidia_corpus(dataset: RetrievalDataset, path: Path) -> dict[str, str]:
    """Add the Parquet corpus that the rows of `path` refer to, and map its ids to the data set's passage ids."""
    with read_json(path, None, _NVIDIA_FORMAT_ADVICE) as content:
        declared_path = path.parent / content["corpus"]["path"]

    # The declared path often exists only on the machine that wrote the file.
    corpus_path = declared_path if declared_path.exists() else path.parent / "corpus"
    files = [corpus_path] if corpus_path.is_file() else sorted(corpus_path.glob("*.parquet"))
    if not files:
        raise InputError(
            f"{path} refers to the corpus {declared_path}, which contains no Parquet file. Put the corpus in "
            f"{corpus_path}."
        )

    corpus_ids = {}
    for source in read_documents(Sources(*files), corpus_path):
        document = source.document
        corpus_ids[document.id] = _add_passage(dataset, Passage(document.text, document.title))
    return corpus_ids
