import math
import pickle
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vecpact import InvalidVector
from vecpact.contract.vectors import compute_row_cosines, validate_and_normalize

INVALID_VALUES = [math.nan, math.inf, -math.inf, None, True, np.True_, "1", 1j, [1.0]]


def generate_nonzero_rows(bit_count):
    row = st.lists(st.floats(allow_nan=False, allow_infinity=False, width=bit_count), min_size=4, max_size=4)
    nonzero_row = row.map(lambda values: values if any(values) else [0.0, 1.0, 0.0, 0.0])
    return st.lists(nonzero_row, min_size=1, max_size=6)


def normalize_exactly(row):
    norm = sum(Decimal(value) ** 2 for value in row).sqrt()
    return [float(Decimal(value) / norm) for value in row]


@pytest.mark.parametrize("bit_count", [16, 32, 64])
@given(data=st.data())
def test_any_finite_row_becomes_its_unit_vector(bit_count, data):
    rows = data.draw(generate_nonzero_rows(bit_count))
    for vectors in (rows, np.array(rows, f"float{bit_count}")):
        normalized = validate_and_normalize(vectors, 4)
        assert normalized.dtype == np.float32
        np.testing.assert_allclose(normalized, list(map(normalize_exactly, rows)), atol=1e-6)


@given(generate_nonzero_rows(32), st.sampled_from(INVALID_VALUES), st.data())
def test_one_invalid_value_refuses_the_call_and_names_its_row(rows, invalid_value, data):
    row_index = data.draw(st.integers(0, len(rows) - 1))
    position = data.draw(st.integers(0, 3))
    rows[row_index][position] = invalid_value
    ids = [f"doc{index}" for index in range(len(rows))]

    message = rf"row {row_index} \(id 'doc{row_index}'\) contains .* at position {position}"
    with pytest.raises(InvalidVector, match=message):
        validate_and_normalize(rows, 4, ids)


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [
        ([[1, 2]], "has 2 values"),
        (np.ones((1, 4)), "has 4 values"),
        ([[0, 0.0, -0.0]], "all zeros"),
        ([[1, None, 0]], "NaN and infinity as null"),
        ([[10**400, 0, 0]], "too large"),
        ([1.0, 2.0, 3.0], "not a list or array"),
        (["abc"], "not a list or array"),
        (np.ones((1, 3), bool), "not a real number"),
        (np.ones((1, 3), complex), "not a real number"),
        (np.ones((1, 3, 1)), "not a real number"),
        (np.ma.array([[1.0, 2, 3]], mask=[[0, 1, 0]]), "not a real number"),
        (None, "not a list or array"),
    ],
)
def test_nothing_is_padded_truncated_or_converted(vectors, cause):
    with pytest.raises(InvalidVector, match=cause):
        validate_and_normalize(vectors, 3)


def test_input_array_is_not_modified():
    vectors = np.array([[3, 4], [3e30, 4e30]], np.float32)
    original = vectors.copy()
    np.testing.assert_allclose(validate_and_normalize(vectors, 2), [[0.6, 0.8]] * 2, atol=1e-6)
    np.testing.assert_array_equal(vectors, original)


def test_invalid_row_has_the_lowest_cosine():
    references = np.array([[1, 0]] * 3, np.float32)
    vectors = np.array([[math.nan, 1], [0, 0], [2, 0]], np.float32)
    assert compute_row_cosines(references, vectors).tolist() == [-1, -1, 1]


def test_invalid_vector_error_can_be_pickled():
    assert pickle.loads(pickle.dumps(InvalidVector("is odd", 2, "x"))).row == 2
