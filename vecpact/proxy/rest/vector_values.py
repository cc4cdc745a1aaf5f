"""Conversion of the JSON forms of vectors to the guard's types."""

from vecpact.contract.errors import InputError
from vecpact.contract.json_types import JsonObject
from vecpact.proxy.operations import Document, MultiVector, Opaque, VectorValue
from vecpact.proxy.rest.json_values import build_type_error, require_string

_SPARSE_KEYS = frozenset({"indices", "values"})
_DOCUMENT_KEYS = frozenset({"text", "model", "options"})
_INFERENCE_KEYS = frozenset({"image", "object", "model", "options"})


def is_inference_input(value: JsonObject) -> bool:
    """Return whether an object is a Document, an image or an inference object, and not a map of named vectors."""
    return isinstance(value.get("model"), str)


def is_vector_object(value: JsonObject) -> bool:
    """Return whether an object is a vector input, and not a query with one."""
    return value.keys() == _SPARSE_KEYS or is_inference_input(value)


def parse_vector(value: object) -> VectorValue:
    """Classify the value of one vector. The numbers of a dense one are not checked.

    Raises:
        InputError: If it is not a dense or sparse vector, a multivector, a Document, an image or an inference object.
    """
    if isinstance(value, list):
        if not value or not isinstance(value[0], list):
            return value
        for row in value:
            if not isinstance(row, list):
                raise build_type_error(row, "a row of a multivector", "an array")
        return MultiVector(value)

    if not isinstance(value, dict):
        raise build_type_error(value, "a vector", "an array or an object")
    if value.keys() == _SPARSE_KEYS:
        return Opaque.SPARSE
    if is_inference_input(value):
        if value.keys() <= _DOCUMENT_KEYS:
            return Document(require_string(value.get("text"), "the text of a Document"), value["model"])
        if value.keys() <= _INFERENCE_KEYS:
            return Opaque.INFERENCE
    raise InputError(
        "a vector that is an object must have only the keys indices and values, or only model, options and one of "
        "text, image and object"
    )


def parse_query_input(value: object) -> VectorValue:
    """Classify a vector input of a query, which can also be a point id."""
    if isinstance(value, int | str):
        return Opaque.POINT_ID
    return parse_vector(value)
