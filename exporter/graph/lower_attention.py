"""A graph pass that replaces each traced `vecpact::Attention` node by standard ONNX operators.

The node takes a query, key and value with shape (batch, heads, length, head dimension) and an additive padding bias
with shape (batch, 1, 1, length). Its output has the shape (batch, length, heads, head dimension). Each replacement is
written as a function in ONNX text syntax, and then inlined.
"""

from dataclasses import dataclass
from enum import Enum, auto

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from vecpact.exporter.graph.cleanup import run_cleanup_passes
from vecpact.serving.modeling.attention import MASKED_SCORE, UNLIMITED, AttentionWindow

_DOMAIN = "vecpact"
_ATTENTION_OPSET = 23  # the first with the Attention operator
_QUERY_BLOCK_SIZE = 256
_NARROW_WINDOW = 128  # in tokens to the left
_NARROW_WINDOW_BLOCK_SIZE = 64


class AttentionLowering(Enum):
    """The operators that attention is expressed in.

    Attributes:
        MATMUL: Plain matrix products, which OpenVINO and the GPU runtimes fuse.
        BLOCKED: The same products in a loop over blocks of queries, so that memory is linear in the length.
        OPERATOR: One ONNX Attention node.
    """

    MATMUL = auto()
    BLOCKED = auto()
    OPERATOR = auto()


@dataclass(frozen=True)
class _AttentionSpec:
    """The parameters of one attention node. Nodes with equal parameters share one function."""

    window: AttentionWindow
    scale: float
    head_count: int | ir.SymbolicDim | None
    head_dimension: int | ir.SymbolicDim | None

    @property
    def has_left_limit(self) -> bool:
        return self.window.left != UNLIMITED

    @property
    def has_right_limit(self) -> bool:
        return self.window.right != UNLIMITED

    @property
    def function_name(self) -> str:
        parameters = (self.window.left, self.window.right, self.scale, self.head_count, self.head_dimension)
        name = "_".join(["Attention", *map(str, parameters)])
        return name.replace(".", "_").replace("-", "m")  # an identifier cannot contain these characters


def lower_attention(model: ir.Model, lowering: AttentionLowering) -> None:
    """Replace each traced attention node of `model` by the standard operators that `lowering` selects."""
    for node in model.graph:
        if node.domain != _DOMAIN:
            continue
        if lowering is AttentionLowering.OPERATOR:
            model.opset_imports[""] = _ATTENTION_OPSET

        spec = _pop_attention_spec(node)
        node.op_type = spec.function_name
        if node.op_identifier() not in model.functions:
            model.functions[node.op_identifier()] = _build_function(spec, lowering, model.opset_imports[""])

    passes.InlinePass()(model)
    run_cleanup_passes(model)


def _pop_attention_spec(node: ir.Node) -> _AttentionSpec:
    """Read the parameters of `node` and remove its attributes, which the function does not accept."""
    window = AttentionWindow(node.attributes.pop("before").value, node.attributes.pop("after").value)
    scale = node.attributes.pop("scale").value
    _, _, head_count, head_dimension = node.outputs[0].shape or (None, None, None, None)
    return _AttentionSpec(window, scale, head_count, head_dimension)


def _build_function(spec: _AttentionSpec, lowering: AttentionLowering, opset: int) -> ir.Function:
    match lowering:
        case AttentionLowering.MATMUL:
            body = _format_matmul_body(spec)
        case AttentionLowering.BLOCKED:
            body = _format_blocked_body(spec)
        case AttentionLowering.OPERATOR:
            body = _format_operator_body(spec)

    has_narrow_window = spec.has_left_limit and spec.window.left < _NARROW_WINDOW
    max_block_size = _NARROW_WINDOW_BLOCK_SIZE if has_narrow_window else _QUERY_BLOCK_SIZE
    source = f"""
        <domain: "{_DOMAIN}", opset_import: ["": {opset}]>
        {spec.function_name} (query, key, value, bias) => (output) {{
            scale = Constant<value = float {{{spec.scale:.9e}}}>()
            masked_bias = Constant<value = float {{{MASKED_SCORE}}}>()
            zero = Constant<value = int64 {{0}}>()
            one = Constant<value = int64 {{1}}>()
            left_offset = Constant<value = int64 {{{spec.window.left}}}>()
            right_offset = Constant<value = int64 {{{-spec.window.right}}}>()  # both offsets are subtracted
            max_block_size = Constant<value = int64 {{{max_block_size}}}>()
            zero_1d = Constant<value_ints = [0]>()
            one_1d = Constant<value_ints = [1]>()
            two_1d = Constant<value_ints = [2]>()
            three_1d = Constant<value_ints = [3]>()
            length_1d = Shape<start = 3>(bias)
            length = Squeeze(length_1d)
            {body}
        }}"""
    return ir.serde.deserialize_function(onnx.parser.parse_function(source))


def _format_matmul_body(spec: _AttentionSpec) -> str:
    return f"""
        query_positions = Range(zero, length, one)
        {_format_window_bias(spec, bias="bias", key_positions="query_positions")}
        {_format_softmax_attention(query="query", key="key", value="value")}
        output = Transpose<perm = [0, 2, 1, 3]>(context)"""


def _format_operator_body(spec: _AttentionSpec) -> str:
    """Use the Attention operator with merged heads, its fastest layout.

    onnxruntime cancels the transposes against the ones that the model has before the attention node.
    """
    return f"""
        merged_shape = Constant<value_ints = [0, 0, -1]>()
        transposed_query = Transpose<perm = [0, 2, 1, 3]>(query)
        merged_query = Reshape(transposed_query, merged_shape)
        transposed_key = Transpose<perm = [0, 2, 1, 3]>(key)
        merged_key = Reshape(transposed_key, merged_shape)
        transposed_value = Transpose<perm = [0, 2, 1, 3]>(value)
        merged_value = Reshape(transposed_value, merged_shape)

        query_positions = Range(zero, length, one)
        {_format_window_bias(spec, bias="bias", key_positions="query_positions")}
        column_shape = Concat<axis = 0>(length_1d, one_1d)
        mask = Expand(window_bias, column_shape)

        context = Attention<
            q_num_heads = {spec.head_count}, kv_num_heads = {spec.head_count}, scale = {spec.scale:.9e}
        >(merged_query, merged_key, merged_value, mask)
        output_shape = Constant<value_ints = [0, 0, {spec.head_count}, {spec.head_dimension}]>()
        output = Reshape(context, output_shape)"""


def _format_blocked_body(spec: _AttentionSpec) -> str:
    """Loop over equal blocks of queries, each with only the keys in its window.

    The last block is padded by repeating its last query, and the final Slice removes that padding.
    """
    prefix = "block_" if spec.has_left_limit or spec.has_right_limit else ""  # with no window, use the unsliced inputs
    return f"""
        last_position = Sub(length, one)
        last_block_index = Div(last_position, max_block_size)
        block_count = Add(last_block_index, one)
        block_size_minus_one = Div(last_position, block_count)
        block_size = Add(block_size_minus_one, one)
        initial_condition = Constant<value = bool {{1}}>()

        blocks = Loop<
            body = attend (int64 block_index, bool condition) => (bool next_condition, float[?, ?, ?, ?] context) {{
                next_condition = Identity(condition)
                block_start = Mul(block_index, block_size)
                block_stop = Add(block_start, block_size)
                unclamped_positions = Range(block_start, block_stop, one)
                query_positions = Min(unclamped_positions, last_position)
                block_query = Gather<axis = 2>(query, query_positions)
                {_format_window_slices(spec)}
                {_format_window_bias(spec, bias=f"{prefix}bias", key_positions="key_positions")}
                {_format_softmax_attention(query="block_query", key=f"{prefix}key", value=f"{prefix}value")}
            }}
        >(block_count, initial_condition)

        transposed_blocks = Transpose<perm = [1, 0, 3, 2, 4]>(blocks)
        batch_size = Shape<end = 1>(query)
        head_count = Shape<start = 1, end = 2>(query)
        head_dimension = Shape<start = 3>(query)
        inferred_length = Constant<value_ints = [-1]>()
        padded_shape = Concat<axis = 0>(batch_size, inferred_length, head_count, head_dimension)
        padded_output = Reshape(transposed_blocks, padded_shape)
        output = Slice(padded_output, zero_1d, length_1d, one_1d)"""


def _format_window_slices(spec: _AttentionSpec) -> str:
    """Define `key_positions`, `block_key`, `block_value` and `block_bias` for the keys that a block can attend to."""
    if spec.has_left_limit:
        key_start = "window_start = Sub(block_start, left_offset) key_start = Max(window_start, zero)"
    else:
        key_start = "key_start = Identity(zero)"
    if spec.has_right_limit:
        key_stop = "window_stop = Sub(block_stop, right_offset) key_stop = Min(window_stop, length)"
    else:
        key_stop = "key_stop = Identity(length)"

    return f"""
        {key_start}
        {key_stop}
        key_positions = Range(key_start, key_stop, one)
        key_start_1d = Unsqueeze(key_start, zero_1d)
        key_stop_1d = Unsqueeze(key_stop, zero_1d)
        block_key = Slice(key, key_start_1d, key_stop_1d, two_1d)
        block_value = Slice(value, key_start_1d, key_stop_1d, two_1d)
        block_bias = Slice(bias, key_start_1d, key_stop_1d, three_1d)"""


def _format_window_bias(spec: _AttentionSpec, *, bias: str, key_positions: str) -> str:
    """Define `window_bias`: `bias` with the keys outside the window of each of `query_positions` masked."""
    left_check = f"min_position = Sub(query_column, left_offset) is_before = Less({key_positions}, min_position)"
    right_check = f"max_position = Sub(query_column, right_offset) is_after = Greater({key_positions}, max_position)"
    if spec.has_left_limit and spec.has_right_limit:
        window_check = f"{left_check} {right_check} is_outside = Or(is_before, is_after)"
    elif spec.has_left_limit:
        window_check = f"{left_check} is_outside = Identity(is_before)"
    elif spec.has_right_limit:
        window_check = f"{right_check} is_outside = Identity(is_after)"
    else:
        return f"window_bias = Identity({bias})"

    return f"""
        query_column = Unsqueeze(query_positions, one_1d)
        {window_check}
        window_bias = Where(is_outside, masked_bias, {bias})"""


def _format_softmax_attention(*, query: str, key: str, value: str) -> str:
    """Define `context`, the result of scaled dot-product attention with `window_bias`."""
    return f"""
        transposed_key = Transpose<perm = [0, 1, 3, 2]>({key})
        scores = MatMul({query}, transposed_key)
        scaled_scores = Mul(scores, scale)
        biased_scores = Add(scaled_scores, window_bias)
        probabilities = Softmax<axis = -1>(biased_scores)
        context = MatMul(probabilities, {value})"""
