"""A graph pass that puts 16-bit types into the graph, where a strongly typed runtime such as TensorRT needs them."""

from collections.abc import Iterable

import onnx_ir as ir

from vecpact.contract.dtypes import Dtype
from vecpact.contract.errors import ParityError
from vecpact.contract.parameters import format_parameter
from vecpact.exporter.onnx_nodes import get_inputs, iter_transformer_matmuls
from vecpact.exporter.quantization.calibration import ActivationStats

_ONNX_TYPES = {Dtype.BFLOAT16: ir.DataType.BFLOAT16, Dtype.FLOAT16: ir.DataType.FLOAT16}
_DROPPED_MANTISSA_BITS = {Dtype.BFLOAT16: 16, Dtype.FLOAT16: 13}  # compared with float32
_PROPAGATING_OPS = ("Reshape", "Transpose", "Gelu")  # these run in 16 bits if their input does
_FLOAT16_MAX = 65504
_FLOAT16_SAFETY_FACTOR = 4  # other texts will produce larger activations than the measured ones
_FLOAT16_UNSAFE_ARCHITECTURES = ("gemma3_text", "embedding_gemma2")


def check_float16_architecture(architecture: str) -> None:
    """Raise ParityError if `architecture` is documented to overflow in float16."""
    if architecture.startswith(_FLOAT16_UNSAFE_ARCHITECTURES):
        raise ParityError(
            f"float16 is refused: the authors of {architecture} models state that their activations overflow in "
            f"float16. Use {format_parameter('dtype', 'bfloat16')}."
        )


def check_float16_activations(activation_stats: Iterable[ActivationStats]) -> None:
    """Raise ParityError if a measured activation is close to the largest float16 value."""
    for stats in activation_stats:
        is_in_range = stats.max_abs * _FLOAT16_SAFETY_FACTOR < _FLOAT16_MAX  # false for NaN too
        if not is_in_range:
            raise ParityError(
                f"float16 is refused: {stats.layer_name} reaches {stats.max_abs:.0f}, which is too close to the "
                f"float16 maximum of {_FLOAT16_MAX}. Use {format_parameter('dtype', 'bfloat16')}."
            )


def convert_to_mixed_precision(model: ir.Model, dtype: Dtype, *, emulate: bool) -> None:
    """Compute the matrix products in `dtype`, together with the bias additions and reshapes that follow them.

    Norms, softmax, residual additions, pooling and dense heads stay in float32, because squares and sums overflow.
    The weights are cast inside the graph, so all variants share one weights file.

    Args:
        model: The model to modify in place. Its attention must already be lowered.
        dtype: bfloat16 or float16.
        emulate: Compute the same nodes in float32, and round their inputs and outputs to `dtype`. This is for
            runtimes that have no 16-bit kernels.
    """
    converter = _NodeConverter(model, dtype, emulate=emulate)
    matmuls = set(iter_transformer_matmuls(model))
    for node in list(model.graph):
        if node in matmuls or converter.can_propagate_to(node):
            converter.convert(node)


class _NodeConverter:
    """Converts nodes to 16 bits in graph order, with no cast between two converted nodes."""

    def __init__(self, model: ir.Model, dtype: Dtype, *, emulate: bool) -> None:
        self._tape = ir.tape.Tape(model.graph)
        self._dtype = dtype
        self._is_emulated = emulate
        # For the float32 result of each converted node: the value that another converted node reads instead.
        self._low_precision_values: dict[ir.Value, ir.Value] = {}

    def can_propagate_to(self, node: ir.Node) -> bool:
        """Return whether `node` is a bias addition or a propagating operator that follows a converted node."""
        inputs = get_inputs(node)
        is_bias_addition = node.op_type == "Add" and inputs[1].is_initializer()
        return (is_bias_addition or node.op_type in _PROPAGATING_OPS) and inputs[0] in self._low_precision_values

    def convert(self, node: ir.Node) -> None:
        """Give `node` 16-bit inputs, and give its consumers a float32 result."""
        inputs = get_inputs(node)
        if node.op_type == "Reshape":  # its second input is an integer shape
            inputs = inputs[:1]
        for index, value in enumerate(inputs):
            node.replace_input_with(index, self._low_precision_values.get(value) or self._reduce_precision(value))

        output = node.outputs[0]
        uses = output.uses()
        if self._is_emulated:
            float32_output = self._reduce_precision(output)
            self._low_precision_values[float32_output] = float32_output
        else:
            output.type = ir.TensorType(_ONNX_TYPES[self._dtype])
            float32_output = self._cast(output, ir.DataType.FLOAT)
            self._low_precision_values[float32_output] = output
        for consumer, index in uses:
            consumer.replace_input_with(index, float32_output)

    def _reduce_precision(self, value: ir.Value) -> ir.Value:
        if not self._is_emulated:
            return self._cast(value, _ONNX_TYPES[self._dtype])

        # Round with Veltkamp's splitting, because OpenVINO removes a cast to 16 bits and back.
        factor = self._tape.op("Constant", [], {"value_float": 2.0 ** _DROPPED_MANTISSA_BITS[self._dtype] + 1})
        scaled = self._tape.op("Mul", [value, factor])
        rounded = self._tape.op("Sub", [scaled, self._tape.op("Sub", [scaled, value])])
        if self._dtype == Dtype.FLOAT16:  # it also has a smaller exponent range than float32
            return self._cast(self._cast(rounded, ir.DataType.FLOAT16), ir.DataType.FLOAT)
        return rounded

    def _cast(self, value: ir.Value, onnx_type: ir.DataType) -> ir.Value:
        return self._tape.op("Cast", [value], {"to": onnx_type.value})
