"""Conversion between Triton's tensors and numpy arrays."""

from collections.abc import Iterable, Mapping

import numpy as np
import triton_python_backend_utils as triton

NamedArrays = dict[str, np.ndarray]


def make_string_column(value: str, row_count: int) -> np.ndarray:
    """Return a string tensor of shape (row_count, 1) that has `value` in each row."""
    return np.full((row_count, 1), value.encode(), object)


def convert_to_arrays(tensors: Iterable[triton.Tensor]) -> NamedArrays:
    """Return the tensors by name, as arrays that share Triton's memory."""
    return {tensor.name(): tensor.as_numpy() for tensor in tensors}


def convert_to_tensors(arrays: Mapping[str, np.ndarray]) -> list[triton.Tensor]:
    """Return one named tensor for each array."""
    return [triton.Tensor(name, np.ascontiguousarray(array)) for name, array in arrays.items()]


def build_response(outputs: Mapping[str, np.ndarray]) -> triton.InferenceResponse:
    """Build a successful response."""
    return triton.InferenceResponse(convert_to_tensors(outputs))


def build_error_response(error: Exception) -> triton.InferenceResponse:
    """Build a response whose message starts with the error's class name, and has only ASCII characters."""
    quoted_message = ascii(f"{type(error).__name__}: {error}")
    return triton.InferenceResponse(error=triton.TritonError(quoted_message[1:-1]))
