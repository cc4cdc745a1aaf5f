"""A graph pass for CLS and last-token pooling: after the last attention, compute only the pooled token."""

import onnx_ir as ir

from vecpact.contract.records import PoolingMode
from vecpact.exporter.onnx_nodes import HIDDEN_STATE_RANK, get_inputs, is_linear_layer

SINGLE_TOKEN_POOLING_MODES = (PoolingMode.CLS, PoolingMode.LAST_TOKEN)

_ELEMENTWISE_OPS = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "Gelu", "Relu", "Sigmoid", "Tanh", "Erf")
_CHANNEL_OPS = ("LayerNormalization", "ReduceMean", "Split")  # token-wise if they keep the batch and token axes
_TOKEN_AXIS = 1


def apply_early_pooling(model: ir.Model) -> None:
    """Select the pooled token at the inputs of the token-wise nodes that precede pooling.

    Single-token pooling is a weighted sum in which one token has weight 1. That sum stays in the graph, and a copy of
    it is inserted where the final token-wise nodes begin.
    """
    weighting_node = _find_weighting_node(model)
    _, pooling_weights = get_inputs(weighting_node)
    tail_nodes = _find_tail_nodes(model, weighting_node)

    tape = ir.tape.Tape(model.graph)
    token_axis = tape.op("Constant", [], {"value_ints": [_TOKEN_AXIS]})
    for node in tail_nodes:
        for index, value in enumerate(get_inputs(node)):
            if value.producer() not in tail_nodes and _has_token_axis(value, pooling_weights):
                pooled = tape.op("ReduceSum", [tape.op("Mul", [value, pooling_weights]), token_axis])
                pooled.shape = _get_single_token_shape(value)
                pooled.type = value.type
                node.replace_input_with(index, pooled)
        for output in node.outputs:
            output.shape = _get_single_token_shape(output)


def _find_weighting_node(model: ir.Model) -> ir.Node:
    """Return the node that multiplies the hidden states by the pooling weights, just before the pooling sum."""
    for node in reversed(model.graph):
        if node.op_type == "ReduceSum" and len(_get_shape(get_inputs(node)[0])) == HIDDEN_STATE_RANK:
            weighting_node = get_inputs(node)[0].producer()
            assert weighting_node is not None
            return weighting_node
    raise AssertionError("the traced graph has no pooling sum")


def _find_tail_nodes(model: ir.Model, weighting_node: ir.Node) -> list[ir.Node]:
    """Return the token-wise nodes whose outputs are used only by pooling or by each other, last node first."""
    hidden_states, pooling_weights = get_inputs(weighting_node)
    tail_nodes: list[ir.Node] = []

    def is_used_only_by_tail(output: ir.Value) -> bool:
        return all(
            consumer in tail_nodes or (consumer is weighting_node and output is hidden_states)
            for consumer in output.consumers()
        )

    for node in reversed(model.graph):
        if _is_token_wise(node, pooling_weights) and all(map(is_used_only_by_tail, node.outputs)):
            tail_nodes.append(node)
    return tail_nodes


def _is_token_wise(node: ir.Node, pooling_weights: ir.Value) -> bool:
    """Return whether `node` computes each token's output from that token and from constants only."""
    if node.op_type not in _ELEMENTWISE_OPS + _CHANNEL_OPS and not is_linear_layer(node):
        return False
    variable_inputs = [value for value in get_inputs(node) if value.const_value is None]
    return all(_has_token_axis(value, pooling_weights) for value in (*node.outputs, *variable_inputs))


def _has_token_axis(value: ir.Value, pooling_weights: ir.Value) -> bool:
    """Return whether `value` has the shape (batch, tokens, channels), like `pooling_weights`."""
    shape = _get_shape(value)
    return len(shape) == HIDDEN_STATE_RANK and shape[:2] == _get_shape(pooling_weights)[:2]


def _get_single_token_shape(value: ir.Value) -> ir.Shape:
    batch_size, _, channel_count = _get_shape(value)
    return ir.Shape([batch_size, 1, channel_count])


def _get_shape(value: ir.Value) -> list[int | ir.SymbolicDim]:
    return list(value.shape or ())
