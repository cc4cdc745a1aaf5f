"""Validation, normalization and comparison of vectors. Every stored or compared vector is validated here."""

from collections.abc import Sequence
from typing import Protocol, TypeGuard

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.errors import InvalidVector, format_value

Vectors = NDArray[np.float32]  # of shape (count, dimension), or (dimension,) for one vector
_RealArray = NDArray[np.floating] | NDArray[np.integer]

# Outside this range of squared norms, normalizing in float32 could overflow or lose precision.
_MIN_SQUARED_NORM = 1e-20
_MAX_SQUARED_NORM = 1e20
_UNIT_TOLERANCE = 1e-6  # of a squared norm; Qdrant has the same tolerance
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class _SupportsArray(Protocol):
    def __array__(self) -> np.ndarray: ...


def validate_and_normalize(
    vectors: object, dimension: int, ids: Sequence[str] | None = None, *, must_fit_float32: bool = False
) -> Vectors:
    """Validate vectors and scale each one to unit length. No vector is padded, truncated or replaced.

    A row that has unit length already is kept bit for bit, and so keeps its provenance tag.

    Args:
        vectors: A two-dimensional array, or a list or tuple of rows.
        dimension: The required length of each row.
        ids: The document id of each row, for error messages.
        must_fit_float32: Refuse a value that is infinite in float32, instead of normalizing its row in float64.

    Returns:
        A new float32 array of shape (len(vectors), dimension).

    Raises:
        InvalidVector: If a row has the wrong length, a value that is not a finite real number, or a norm of zero.
    """
    rows = convert_to_sequence(vectors)
    if ids is not None and len(ids) != len(rows):
        raise InvalidVector(f"has {len(rows)} vectors for {len(ids)} ids")
    try:
        return _normalize_rows(_convert_to_matrix(rows, dimension), must_fit_float32)
    except InvalidVector as error:
        if ids is None or error.row is None:
            raise
        raise InvalidVector(error.cause, error.row, ids[error.row]) from None


def truncate_vectors(vectors: Vectors, dimension: int) -> Vectors:
    """Truncate normalized vectors to `dimension` and normalize them again. If they have it already, return them.

    The result has no provenance tags. Vectors that are stored or returned to a user come from `derive_vectors`.
    """
    if vectors.shape[1] == dimension:
        return vectors
    return validate_and_normalize(vectors[:, :dimension], dimension)


def compute_squared_norms(vectors: Vectors) -> NDArray[np.float64]:
    """Return the squared norm of each row. It is summed in float64, so that it shows whether a row is normalized."""
    squared_norms: NDArray[np.float64] = np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64)
    return squared_norms


def compute_row_cosines(references: Vectors, vectors: Vectors) -> NDArray[np.float64]:
    """Return the cosine similarity of each row of `vectors` to the same row of `references`.

    A row that is zero, is not finite or has another dimension gets -1, which is below every threshold.
    """
    if references.shape != vectors.shape:
        return np.full(len(references), -1.0)
    expected = references.astype(np.float64)
    actual = vectors.astype(np.float64)
    with np.errstate(all="ignore"):
        norm_products = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
        cosines = (expected * actual).sum(axis=1) / norm_products
    return np.where(np.isfinite(cosines), np.minimum(cosines, 1.0), -1.0)


def convert_to_sequence(value: object, row_index: int | None = None) -> Sequence[object] | np.ndarray:
    """Return the rows of the input, or with `row_index` the values of that row, as a list, tuple or numpy array."""
    if isinstance(value, list | tuple):
        return value
    if _supports_array(value):
        array = np.asanyarray(value)
        if array.ndim > 0:
            return array
    items = "rows" if row_index is None else "numbers"
    raise InvalidVector(f"is {format_value(value)}, not a list or array of {items}", row_index)


def _supports_array(value: object) -> TypeGuard[_SupportsArray]:
    return hasattr(value, "__array__")


def _convert_to_matrix(rows: Sequence[object] | np.ndarray, dimension: int) -> _RealArray:
    if isinstance(rows, np.ndarray) and rows.shape == (len(rows), dimension) and _is_real_array(rows):
        return np.asarray(rows)

    # Convert row by row, because numpy would silently turn True or "1" into a number.
    matrix = np.empty((len(rows), dimension), np.float64)
    for row_index, row in enumerate(rows):
        values = convert_to_sequence(row, row_index)
        if len(values) != dimension:
            raise InvalidVector(f"has {len(values)} values, but the contract's dimension is {dimension}", row_index)
        _check_real_numbers(values, row_index)
        try:
            matrix[row_index] = values  # type: ignore[assignment]  # they are numbers, as checked above
        except OverflowError:
            raise InvalidVector("contains an integer that is too large for a float", row_index) from None
    return matrix


def _check_real_numbers(values: Sequence[object] | np.ndarray, row_index: int) -> None:
    if isinstance(values, np.ndarray) and values.ndim == 1 and _is_real_array(values):
        return
    for value_type in set(map(type, values)):
        if value_type is bool or not issubclass(value_type, int | float | np.integer | np.floating):
            position = list(map(type, values)).index(value_type)
            cause = f"contains {format_value(values[position])} at position {position}, which is not a real number"
            if values[position] is None:
                cause += " (many JSON encoders write NaN and infinity as null)"
            raise InvalidVector(cause, row_index)


def _is_real_array(array: np.ndarray) -> bool:
    return array.dtype.kind in "fiu" and not np.ma.is_masked(array)


def _normalize_rows(matrix: _RealArray, must_fit_float32: bool) -> Vectors:
    with np.errstate(all="ignore"):
        rows = matrix.astype(np.float32, copy=False)
        squared_norms = compute_squared_norms(rows)
        norms = np.sqrt(squared_norms).astype(np.float32)
        norms[np.abs(squared_norms - 1) <= _UNIT_TOLERANCE] = 1
        normalized: Vectors = np.divide(rows, norms[:, None], order="C")

    is_in_range = (squared_norms > _MIN_SQUARED_NORM) & (squared_norms < _MAX_SQUARED_NORM)  # false for NaN
    for row_index in np.flatnonzero(~is_in_range).tolist():
        normalized[row_index] = _normalize_precisely(matrix[row_index], row_index, must_fit_float32)
    return normalized


def _normalize_precisely(row: _RealArray, row_index: int, must_fit_float32: bool) -> NDArray[np.floating]:
    """Normalize a row of extreme magnitude in at least float64, or raise InvalidVector."""
    values: NDArray[np.floating] = row.astype(np.promote_types(row.dtype, np.float64))
    is_finite = np.isfinite(values)
    if not is_finite.all():
        position = int(is_finite.argmin())
        name = "NaN" if np.isnan(values[position]) else "infinity"
        raise InvalidVector(f"contains {name} at position {position}", row_index)
    if not values.any():
        raise InvalidVector("is all zeros, so it cannot be normalized", row_index)
    position = int(np.abs(values).argmax())
    magnitude = abs(values[position])
    if must_fit_float32 and magnitude > _MAX_FLOAT32:
        raise InvalidVector(
            f"contains {values[position]} at position {position}, which is infinity in float32", row_index
        )
    values /= magnitude
    values /= np.linalg.norm(values)
    return values
