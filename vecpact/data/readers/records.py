"""Conversion of the records of an input file to documents."""

import datetime
import decimal
import logging
import math
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import hash_json
from vecpact.contract.json_types import JsonObject
from vecpact.data.documents import Document, IngestIssue, SourceDocument, SourceLocation
from vecpact.data.readers.fields import Fields, fold_field_name

logger = logging.getLogger("vecpact")

# A line number, and the value on that line or the InputError that reading it caused.
type NumberedRow = tuple[int, object]

_GENERATED_ID_LENGTH = 24
_MAX_EXACT_FLOAT_INTEGER = 2**53


def parse_documents(
    rows: Iterable[NumberedRow], fields: Fields, file_location: SourceLocation
) -> Iterator[SourceDocument | IngestIssue]:
    """Convert the rows of one file to documents.

    Args:
        rows: The rows that the reader for the file's format yields.
        fields: The fields that hold the id, text, title and metadata.
        file_location: The location of the file.

    Yields:
        A document for each valid row, and an issue for each invalid row.
    """
    requires_id = True if fields.id else None  # None until the first record decides
    unseen_names = {fold_field_name(name) for name in (fields.title, *(fields.metadata or ())) if name}

    for line_number, row in rows:
        location = SourceLocation(file_location.source, file_location.file, line_number)
        document_id = None
        try:
            record = _to_record(row, fields)
            id_key = fields.find_field("id", record)
            if requires_id is None:
                requires_id = id_key is not None
                if not requires_id and isinstance(row, dict):
                    logger.info("%s has no id field, so ids are derived from the content", file_location)
            document_id = _read_id(record, id_key, fields, is_required=requires_id)

            document = _build_document(record, fields, id_key, document_id)
            if unseen_names:
                unseen_names -= {fold_field_name(name) for name in (*record, *document.metadata)}
            yield SourceDocument(document, location)
        except InputError as error:
            yield IngestIssue("rejected", location, str(error), document_id)
        except RecursionError:
            yield IngestIssue("rejected", location, "the record is nested too deeply; flatten it", document_id)

    for name in sorted(unseen_names):
        logger.warning("%s: no record has the field %s; check its spelling", file_location, format_value(name))


def _to_record(row: object, fields: Fields) -> JsonObject:
    if isinstance(row, InputError):
        raise row
    if isinstance(row, str):
        return {fields.text or "text": row}
    if not isinstance(row, dict):
        raise InputError(f"the record is {format_value(row)}; it must be an object with a text field")
    return row


def _read_id(record: JsonObject, id_key: str | None, fields: Fields, *, is_required: bool) -> str | None:
    if id_key is None:
        if is_required:
            raise fields.build_missing_field_error("id", record)
        return None

    value = record[id_key]
    # pandas stores an integer column as floats if it has a missing value.
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT_INTEGER:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, str | int | uuid.UUID) or not str(value).strip():
        raise InputError(f"the id is {format_value(value)}; it must be an integer or a string that is not blank")
    return str(value).strip()


def _build_document(record: JsonObject, fields: Fields, id_key: str | None, document_id: str | None) -> Document:
    text_key = fields.find_field("text", record)
    title_key = fields.find_field("title", record)
    if text_key is None:
        raise fields.build_missing_field_error("text", record)

    metadata = _extract_metadata(record, fields, excluded_keys=(id_key, text_key, title_key))
    text = _coerce_text(record[text_key])
    title = _coerce_text(record[title_key]) if title_key else ""
    if document_id is None:
        content_hash = hash_json([repr(text), repr(title), repr(sorted(metadata.items()))])
        document_id = content_hash[:_GENERATED_ID_LENGTH]
    return Document(document_id, text, title, metadata)


def _extract_metadata(record: JsonObject, fields: Fields, excluded_keys: tuple[str | None, ...]) -> JsonObject:
    metadata = {key: _to_json_value(value) for key, value in record.items() if key not in excluded_keys}

    # BEIR and LangChain nest the metadata. It stays nested if flattening would overwrite a field of the same name.
    if "metadata" in metadata:
        nested = metadata["metadata"]
        if nested is None or (isinstance(nested, dict) and nested.keys().isdisjoint(metadata)):
            del metadata["metadata"]
            metadata.update(nested or {})

    if fields.metadata is None:
        return metadata
    selected_names = {fold_field_name(name) for name in fields.metadata}
    return {key: value for key, value in metadata.items() if fold_field_name(key) in selected_names}


def _coerce_text(value: object) -> Any:
    """Convert null and numbers to strings. Other types are returned as they are, for `Document` to reject."""
    value = _to_json_value(value)
    if value is None:
        return ""
    return str(value) if type(value) in (int, float) else value


def _to_json_value(value: object) -> object:
    """Convert Parquet's types to JSON types, and NaN, which pandas writes for a missing value, to null."""
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | datetime.timedelta | uuid.UUID):
        return str(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    return value
