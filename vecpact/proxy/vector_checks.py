"""Checks of a request's vectors that need no contract: their names, their kinds and their numbers."""

import struct
from collections.abc import Sequence

import numpy as np

from vecpact.contract.errors import InputError, InvalidVector, format_value
from vecpact.contract.vectors import Vectors
from vecpact.index.client_vector import SUPPORTED_DISTANCES
from vecpact.index.vector_rows import normalize_rows
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.operations import DenseVector, Document, MultiVector, Opaque, VectorValue

_DESCRIPTION_BY_OPAQUE_VALUE = {
    Opaque.SPARSE: "a sparse vector",
    Opaque.POINT_ID: "a point id",
    Opaque.INFERENCE: "an image or an inference object",
}


def stack_rows(rows: Sequence[DenseVector]) -> Vectors | Sequence[DenseVector]:
    """Convert rows of equal length to a float32 matrix, which validation checks much faster than lists.

    Returns:
        The matrix, or `rows` itself if they do not form a matrix of numbers. Validation then reports the cause.
    """
    dimension = len(rows[0])
    if any(len(row) != dimension for row in rows):
        return rows
    if all(isinstance(row, np.ndarray) for row in rows):
        return np.array(rows, np.float32)

    row_format = struct.Struct(f"{dimension}f")  # unlike numpy, it refuses strings and None
    try:
        packed_rows = b"".join([row_format.pack(*row) for row in rows])
    except struct.error, OverflowError:
        return rows
    matrix = np.frombuffer(packed_rows, np.float32).reshape(len(rows), dimension)

    may_have_booleans = ((matrix == 0) | (matrix == 1)).any(axis=1)
    for row_index in np.flatnonzero(may_have_booleans).tolist():
        if bool in map(type, rows[row_index]):
            return rows
    return matrix


def check_vector_name(view: CollectionView, name: str) -> None:
    """Raise InputError unless the collection has a vector with this name, which is not guarded.

    Qdrant logs a write before it checks the names. Some versions replay a refused write at their next start, without
    the unknown vector, and that erases the stored point's vector.
    """
    if name in view.dense_vectors or name in view.sparse_names:
        return

    client_names = [view.names.to_client(upstream_name) for upstream_name in [*view.dense_vectors, *view.sparse_names]]
    known_names = ", ".join(repr(client_name) for client_name in client_names if client_name is not None)
    raise InputError(
        f"the collection {format_value(view.name)} has no vector named {format_value(name)}. Its vectors are: "
        f"{known_names or 'none'}."
    )


def check_unguarded_values(
    view: CollectionView, name: str, values: Sequence[VectorValue], ids: Sequence[str] | None = None
) -> None:
    """Check the values for a vector that no contract covers. They are forwarded as they are.

    Args:
        view: The collection.
        name: The name of the vector.
        values: Its value in each point of a write, or the inputs of a query.
        ids: The id of each point, for error messages.

    Raises:
        InputError: If the collection has no such vector, or a value is of the wrong kind for it.
        InvalidVector: If a dense value has the wrong length, is not finite or is all zeros.
        Refused: If the vector is dense, and the collection has no contract.
    """
    check_vector_name(view, name)
    if name in view.sparse_names:
        for value in values:
            if not isinstance(value, Opaque | Document):
                raise build_kind_error(name, value, "a sparse vector")
        return

    if any(value is not Opaque.POINT_ID for value in values):
        view.require_state()
    for index, value in enumerate(values):
        try:
            _check_dense_value(view, name, value)
        except InvalidVector as error:
            cause = f"has a vector {format_value(name)} that {error.cause}"
            raise InvalidVector(cause, index, ids[index] if ids else None) from None


def build_kind_error(name: str, value: VectorValue, expected: str) -> InputError:
    """Build the error for a value of the wrong kind, such as a sparse value for a dense vector."""
    if isinstance(value, Opaque):
        actual = _DESCRIPTION_BY_OPAQUE_VALUE[value]
    elif isinstance(value, MultiVector):
        actual = "a multivector"
    else:
        actual = "a dense vector"
    return InputError(f"the value for the vector {format_value(name)} is {actual}, but it must be {expected}")


def _check_dense_value(view: CollectionView, name: str, value: VectorValue) -> None:
    params = view.dense_vectors[name]
    if value is Opaque.SPARSE or (isinstance(value, MultiVector) and not params.get("multivector_config")):
        raise build_kind_error(name, value, "a dense vector")
    if isinstance(value, Opaque | Document):
        return

    rows = value.rows if isinstance(value, MultiVector) else [value]
    if params["distance"] not in SUPPORTED_DISTANCES:  # for a Euclidean or Manhattan distance, the origin is valid
        rows = [row for row in rows if len(row) != params["size"] or any(row)]
    if rows:
        normalize_rows(stack_rows(rows), params["size"])
