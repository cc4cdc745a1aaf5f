"""Selection of the columns of labeled rows that hold the query, the positive, the negatives and the label."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.data.readers.fields import MAX_FIELD_LIST_LENGTH

QUERY_NAMES = ("query", "anchor", "question")
SPLIT_COLUMN = "split"

_EXPLICIT_POSITIVE_NAMES = ("positive_document", "positive", "positives", "pos", "pos_doc")
_PASSAGE_NAMES = ("passage", "document", "context")
_ANSWER_NAME = "answer"
_NEGATIVE_NAME = re.compile(r"(hard_)?neg(ative)?s?(_doc(ument)?s?)?(_?\d+)?")
_BINARY_VALUES = {"0", "1", "-1", "true", "false", "yes", "no", "0.0", "1.0"}

# Each character of a script that is written without spaces counts as a word.
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\s\u0e00-\u0eff\u3040-\u9fff]+")
_WORD_COUNT_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class LabelFields:
    """Selects the columns of labeled rows. Names are case-insensitive.

    Attributes:
        query: The column with the query. The default is `query`, `anchor` or `question`.
        positive: The column with the passage that answers the query. The default is `positive` or a variant of it;
            otherwise `passage`, `document` or `context`; otherwise `answer`.
        negatives: The columns with hard negatives. The default is `negative`, `hard_negatives` and their variants.
        label: The column with 1 for a match and 0 for a mismatch. The default is `label`, or `score` if the
            positive's column is not named `positive` or a variant of it.
    """

    query: str | None = None
    positive: str | None = None
    negatives: Sequence[str] = ()
    label: str | None = None


@dataclass(frozen=True)
class SelectedColumns:
    """The normalized names of the columns that are read from one file.

    Attributes:
        query: The column with the query.
        positive: The column with the positive passage.
        negatives: The columns with hard negatives.
        label: The column with the label, or None if every row is a match.
    """

    query: str
    positive: str
    negatives: list[str]
    label: str | None


def normalize_column_name(name: str) -> str:
    """Convert a column name to lower case, with underscores for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def list_positive_candidates(names: Collection[str]) -> list[str]:
    """Return the columns of the most specific kind that could hold the positive."""
    for default_names in (_EXPLICIT_POSITIVE_NAMES, _PASSAGE_NAMES, (_ANSWER_NAME,)):
        candidates = [name for name in default_names if name in names]
        if candidates:
            return candidates
    return []


def select_columns(records: Sequence[JsonObject], query_column: str, fields: LabelFields) -> SelectedColumns:
    """Select the columns once for an entire file.

    Args:
        records: All rows of the file, with normalized column names.
        query_column: The normalized name of the query's column.
        fields: The columns that the user named.

    Raises:
        InputError: If a named column does not exist, or if the file could be read in more than one way.
    """
    names = _list_column_names(records)
    for requested_name in (fields.positive, fields.label, *fields.negatives):
        if requested_name and normalize_column_name(requested_name) not in names:
            raise InputError(
                f"there is no {format_value(requested_name)} field among "
                f"{format_value(names, MAX_FIELD_LIST_LENGTH)}. Check its spelling."
            )

    positive = _select_positive_column(names, fields)
    negatives = _select_negative_columns(names, fields)
    label = _select_label_column(names, fields, positive)
    columns = SelectedColumns(query_column, positive, negatives, label)

    is_positive_inferred = not fields.positive and positive not in _EXPLICIT_POSITIVE_NAMES
    if is_positive_inferred:
        used_names = (query_column, positive, label, SPLIT_COLUMN, *negatives)
        _check_unused_columns(records, columns, [name for name in names if name not in used_names])
    return columns


def _list_column_names(records: Sequence[JsonObject]) -> list[str]:
    """Return the names in the order of their first occurrence."""
    merged_record: JsonObject = {}
    for record in records:
        merged_record.update(record)
    return list(merged_record)


def _select_positive_column(names: Sequence[str], fields: LabelFields) -> str:
    if fields.positive:
        return normalize_column_name(fields.positive)

    candidates = list_positive_candidates(names)
    if len(candidates) > 1:
        raise InputError(
            f"any of the fields {format_value(candidates)} could hold the positive. Select one with "
            f"{format_parameter('label_fields.positive')}."
        )
    return candidates[0]


def _select_negative_columns(names: Sequence[str], fields: LabelFields) -> list[str]:
    if fields.negatives:
        return [normalize_column_name(name) for name in fields.negatives]
    return [name for name in names if _NEGATIVE_NAME.fullmatch(name)]


def _select_label_column(names: Sequence[str], fields: LabelFields, positive: str) -> str | None:
    if fields.label:
        return normalize_column_name(fields.label)
    if "label" in names:
        return "label"
    # Next to an explicit positive, a score comes from a teacher model and is not a label.
    if "score" in names and positive not in _EXPLICIT_POSITIVE_NAMES:
        return "score"
    return None


def _check_unused_columns(records: Sequence[JsonObject], columns: SelectedColumns, unused_names: Sequence[str]) -> None:
    """Reject an inferred positive if an unused column has longer texts or looks like a label."""
    positive_word_count = _count_words(records, columns.positive)
    for name in unused_names:
        if name != _ANSWER_NAME and _count_words(records, name) > positive_word_count:
            raise InputError(
                f"{format_value(name)} holds longer texts than {format_value(columns.positive)}, so either could be "
                f"the passage to retrieve. Select one with {format_parameter('label_fields.positive')}."
            )
        if columns.label is None and not name.endswith("id") and _is_binary_column(records, name):
            raise InputError(
                f"{format_value(name)} may indicate which rows are matches. If it does, pass "
                f"{format_parameter('label_fields.label', name)}; if every row is a match, pass "
                f"{format_parameter('label_fields.positive', columns.positive)}."
            )


def _is_binary_column(records: Sequence[JsonObject], name: str) -> bool:
    values = {str(record.get(name, "")).strip().lower() for record in records} - {"", "none"}
    return len(values) > 1 and values <= _BINARY_VALUES


def _count_words(records: Sequence[JsonObject], name: str) -> int:
    return sum(len(_WORD.findall(str(record.get(name) or ""))) for record in records[:_WORD_COUNT_SAMPLE_SIZE])
