"""The constants that a quantization adds to a graph, and the dtype name that is derived from them."""

import hashlib
from pathlib import Path

import numpy as np
import onnx_ir as ir

from vecpact.contract.dtypes import Dtype

_CALIBRATION_HASH_LENGTH = 12


class QuantizationInitializers:
    """Adds initializers to a graph and hashes their content, in the order in which they are added.

    Args:
        tape: The tape of the graph that is being quantized.
        base_dtype: int8 or w8a8.
    """

    def __init__(self, tape: ir.tape.Tape, base_dtype: Dtype) -> None:
        self._tape = tape
        self._base_dtype = base_dtype
        self._content_hash = hashlib.sha256()
        self._values: list[ir.Value] = []

    @property
    def dtype(self) -> str:
        """The base dtype with a hash of the initializers, because another calibration produces other vectors."""
        return f"{self._base_dtype}-{self._content_hash.hexdigest()[:_CALIBRATION_HASH_LENGTH]}"

    def add(self, array: np.ndarray) -> ir.Value:
        """Add `array` to the graph as an initializer, and return its value."""
        self._content_hash.update(array.tobytes())
        value = self._tape.initializer(ir.tensor(array), f"{self._base_dtype}_{len(self._values)}")
        self._values.append(value)
        return value

    def write_weights(self, directory: Path) -> None:
        """Move the int8 matrices to an external data file in `directory`, replacing any earlier one."""
        file_name = f"model.{self._base_dtype}.onnx.data"
        (directory / file_name).unlink(missing_ok=True)

        matrices = [value for value in self._values if _is_int8_matrix(value)]
        tensors = [matrix.const_value for matrix in matrices if matrix.const_value]
        external_tensors = ir.external_data.convert_tensors_to_external(tensors, directory, file_name)
        for matrix, tensor in zip(matrices, external_tensors, strict=True):
            matrix.const_value = tensor


def _is_int8_matrix(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.INT8 and len(value.shape or ()) == 2
