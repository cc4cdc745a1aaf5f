"""Measurement of a graph's activations on calibration texts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vecpact.contract.vectors import Vectors
from vecpact.exporter.onnx_nodes import (
    get_inputs,
    get_node_name,
    group_linear_layers,
    is_linear_layer,
    iter_transformer_matmuls,
)
from vecpact.serving.batching import Batch
from vecpact.utils.filesystem import make_temporary_path
from vecpact.utils.progress import create_progress_bar

_MAX_SAMPLED_TOKENS_PER_TEXT = 64
_MIN_NORM = 1e-12  # prevents division by zero
_STATISTICS_PER_MATMUL = 3


@dataclass
class ActivationStats:
    """Statistics of one matrix product, accumulated over the calibration texts.

    Attributes:
        layer_name: The description of the product in error messages.
        max_abs: The largest absolute value in its input and its output.
        input_max_abs: The largest absolute input value. A linear layer has one for each input channel.
        input_mean_square: The mean of the squared input. A linear layer has one for each input channel.
    """

    layer_name: str
    max_abs: float
    input_max_abs: Vectors
    input_mean_square: Vectors


def measure_activations(model: ir.Model, directory: Path, batches: Sequence[Batch]) -> dict[str, ActivationStats]:
    """Measure the inputs and outputs of the transformer's matrix products.

    Args:
        model: A model with lowered attention. Outputs are added to it, so it cannot be used afterwards.
        directory: The directory that holds the model's weights file.
        batches: The calibration texts, one in each batch, so that no padding is measured.

    Returns:
        The statistics of each product, by node name.
    """
    matmuls = list(iter_transformer_matmuls(model))
    _add_statistics_outputs(model, matmuls)
    layer_names = _describe_matmuls(matmuls)

    stats_by_node: dict[str, ActivationStats] = {}
    for outputs in _iter_added_outputs(model, directory, batches):
        statistics = batched(outputs, _STATISTICS_PER_MATMUL)
        for node, layer_name, node_statistics in zip(matmuls, layer_names, statistics, strict=True):
            input_max_abs, input_mean_square, output_max_abs = node_statistics
            initial_stats = ActivationStats(layer_name, 0, np.zeros_like(input_max_abs), np.zeros_like(input_max_abs))
            stats = stats_by_node.setdefault(get_node_name(node), initial_stats)
            stats.max_abs = max(stats.max_abs, float(input_max_abs.max()), float(output_max_abs))
            stats.input_max_abs = np.maximum(stats.input_max_abs, input_max_abs)
            stats.input_mean_square += input_mean_square / len(batches)
    return stats_by_node


def sample_layer_inputs(model: ir.Model, directory: Path, batches: Sequence[Batch]) -> dict[str, NDArray[np.float16]]:
    """Collect normalized samples of the hidden states that enter the linear layers.

    Args:
        model: A model with lowered attention. Outputs are added to it, so it cannot be used afterwards.
        directory: The directory that holds the model's weights file.
        batches: The calibration texts, one in each batch, so that no padding is sampled.

    Returns:
        An array of unit rows for each group of layers that share an input, by the name of the group's first node.
    """
    layers_by_input = group_linear_layers(model)
    tape = ir.tape.Tape(model.graph)
    for layer_input in layers_by_input:
        model.graph.outputs.append(tape.op("Identity", [layer_input]))

    group_names = [get_node_name(layers[0]) for layers in layers_by_input.values()]
    samples_by_group: dict[str, list[NDArray[np.float16]]] = {name: [] for name in group_names}
    for outputs in _iter_added_outputs(model, directory, batches):
        for name, (hidden_states,) in zip(group_names, outputs, strict=True):
            samples_by_group[name].append(_sample_unit_rows(hidden_states))

    # pop() frees each group's parts once they are joined, so the samples are never in memory twice.
    return {name: np.concatenate(samples_by_group.pop(name)) for name in group_names}


def _sample_unit_rows(hidden_states: Vectors) -> NDArray[np.float16]:
    stride = math.ceil(len(hidden_states) / _MAX_SAMPLED_TOKENS_PER_TEXT)
    rows = hidden_states[::stride]
    norms = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _MIN_NORM)
    return np.asarray(rows / norms, np.float16)


def _add_statistics_outputs(model: ir.Model, matmuls: Sequence[ir.Node]) -> None:
    """Add three graph outputs for each product: its input's maximum and mean square, and its output's maximum."""
    tape = ir.tape.Tape(model.graph)
    batch_and_token_axes = tape.op("Constant", [], {"value_ints": [0, 1]})
    for node in matmuls:
        node_input = get_inputs(node)[0]
        abs_input = tape.op("Abs", [node_input])
        squared_input = tape.op("Mul", [node_input, node_input])
        abs_output = tape.op("Abs", [node.outputs[0]])

        input_axes = [batch_and_token_axes] if is_linear_layer(node) else []  # with no axes, all are reduced
        model.graph.outputs.append(tape.op("ReduceMax", [abs_input, *input_axes], {"keepdims": 0}))
        model.graph.outputs.append(tape.op("ReduceMean", [squared_input, *input_axes], {"keepdims": 0}))
        model.graph.outputs.append(tape.op("ReduceMax", [abs_output], {"keepdims": 0}))


def _describe_matmuls(matmuls: Sequence[ir.Node]) -> list[str]:
    """Name each linear layer by its torch module, and each attention product by the linear layer before it."""
    descriptions = []
    module_name = ""
    for node in matmuls:
        if is_linear_layer(node):
            module_name = get_node_name(node).partition(":")[0]
            descriptions.append(module_name)
        else:
            descriptions.append(f"the attention after {module_name}")
    return descriptions


def _iter_added_outputs(model: ir.Model, directory: Path, batches: Sequence[Batch]) -> Iterator[Sequence[Vectors]]:
    """Run `model` in float32 on each batch, and yield all of its outputs except the embeddings."""
    import openvino

    path = make_temporary_path(directory / "calibration").with_suffix(".onnx")
    ir.save(model, path)
    compiled_model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": openvino.Type.f32})
    path.unlink()

    with create_progress_bar(True, "Measuring activations", len(batches), " texts") as progress_bar:
        for batch in batches:
            yield compiled_model(batch).to_tuple()[1:]
            progress_bar.update()
