"""Queries on the nodes of an ONNX graph, shared by the graph passes and by quantization."""

from collections.abc import Iterator

import onnx_ir as ir

from vecpact.contract.vectors import Vectors

HIDDEN_STATE_RANK = 3  # (batch, tokens, channels)
_ATTENTION_RANK = 4  # (batch, heads, tokens, tokens or head dimension)


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, without the optional ones that are omitted."""
    return [value for value in node.inputs if value is not None]


def get_node_name(node: ir.Node) -> str:
    """Return the name of `node`, or an empty string if it has none."""
    return node.name or ""


def get_weights(layer: ir.Node) -> Vectors:
    """Return the weight matrix of a linear layer, with shape (input channels, output channels)."""
    tensor = get_inputs(layer)[1].const_value
    assert tensor is not None
    return tensor.numpy()


def is_linear_layer(node: ir.Node) -> bool:
    """Return whether `node` multiplies each token by a weight matrix. The dense heads after pooling do not."""
    if node.op_type != "MatMul":
        return False
    hidden_states, weights = get_inputs(node)
    shape = hidden_states.shape
    return weights.is_initializer() and shape is not None and len(shape) == HIDDEN_STATE_RANK


def iter_transformer_matmuls(model: ir.Model) -> Iterator[ir.Node]:
    """Yield the linear layers and the two matrix products of each attention, which are nearly all of the compute.

    The product that computes the rotary angles is not included.
    """
    for node in model.graph:
        if is_linear_layer(node) or _is_attention_matmul(node):
            yield node


def group_linear_layers(model: ir.Model) -> dict[ir.Value, list[ir.Node]]:
    """Group the linear layers by their input, which the query, key and value projections share."""
    layers_by_input: dict[ir.Value, list[ir.Node]] = {}
    for node in model.graph:
        if is_linear_layer(node):
            layers_by_input.setdefault(get_inputs(node)[0], []).append(node)
    return layers_by_input


def _is_attention_matmul(node: ir.Node) -> bool:
    shape = node.outputs[0].shape
    return node.op_type == "MatMul" and (shape is None or len(shape) == _ATTENTION_RANK)
