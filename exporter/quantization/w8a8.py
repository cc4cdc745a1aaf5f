"""w8a8: linear layers with 8-bit weights and activations, accurate enough for the threshold of the 16-bit dtypes.

Three techniques keep the error small:

- Each token has its own scale, so no value is clipped and no vector depends on its batch.
- The input channels are smoothed and then rotated by a Hadamard matrix, which spreads outliers across channels.
- The rounding error of each weight is compensated by the weights after it, as in GPTQ (Frantar et al., 2023).
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from vecpact.contract.dtypes import Dtype
from vecpact.contract.vectors import Vectors
from vecpact.exporter.onnx_nodes import get_node_name, get_weights, group_linear_layers
from vecpact.exporter.quantization.initializers import QuantizationInitializers
from vecpact.utils.progress import create_progress_bar

logger = logging.getLogger("vecpact")

_OPSET = 21  # the first in which QuantizeLinear accepts a scale for each token
_ONNXRUNTIME_DOMAIN = "com.microsoft"
_CHANNEL_AXIS = 2

# The number of channels that are rotated together. A larger block is more accurate, but each channel costs that many
# multiplications.
_HADAMARD_BLOCK_SIZE = 32

# In a model with more groups of linear layers than this, the first groups always stay in float32: one for every
# `_EXTRA_GROUPS_PER_SKIPPED_GROUP` groups above the limit.
_MAX_FULLY_QUANTIZED_GROUPS = 48
_EXTRA_GROUPS_PER_SKIPPED_GROUP = 8
_SUBSET_DIVISORS = (1, 2, 3, 4)  # all groups, then the last half, third and quarter

_INT8_MAX = 127
_UINT8_ZERO_POINT = 128
_MAX_PAIR_SUM = 128  # of two adjacent quantized weights; see `quantize_weights`
_MAX_SCALED_WEIGHT = 123  # for the largest weight or pair sum; the rest of the range is left for error compensation
_GPTQ_DAMPING = 0.1  # there are few samples, so their correlations are regularized strongly
_GPTQ_BLOCK_SIZE = 64

# Offsets that prevent division by zero.
_RMS_EPSILON = 1e-6
_EPSILON = 1e-12


@dataclass(frozen=True, eq=False)
class QuantizedLinear:
    """The quantized form of the linear layers that share one input, concatenated along the output axis.

    Attributes:
        smoothing_scales: The factor for each input channel.
        hadamard: The matrix that rotates each block of input channels.
        weight_int8: The weights, with shape (input channels, output channels).
        weight_scales: The scale of each output channel.
    """

    smoothing_scales: Vectors
    hadamard: Vectors
    weight_int8: NDArray[np.int8]
    weight_scales: Vectors


def quantize_linear_layers(
    model: ir.Model, input_samples: Mapping[str, NDArray[np.float16]]
) -> dict[str, QuantizedLinear]:
    """Compute quantized weights for the linear layers of `model`, without modifying it.

    Args:
        model: The float32 model.
        input_samples: Normalized inputs of each group of layers that share an input, by the name of its first node.

    Returns:
        The quantized groups in graph order, by the name of their first node.
    """
    groups = list(group_linear_layers(model).values())
    skipped_count = max(0, len(groups) - _MAX_FULLY_QUANTIZED_GROUPS) // _EXTRA_GROUPS_PER_SKIPPED_GROUP
    groups = groups[skipped_count:]

    quantized_groups = {}
    with create_progress_bar(True, "Quantizing", len(groups), " layers") as progress_bar:
        for layers in groups:
            name = get_node_name(layers[0])
            weights = np.concatenate([get_weights(layer) for layer in layers], axis=1)
            quantized_groups[name] = _quantize_group(weights, input_samples[name].astype(np.float32))
            progress_bar.update()
    return quantized_groups


def iter_layer_subsets(quantized_groups: Mapping[str, QuantizedLinear]) -> Iterator[dict[str, QuantizedLinear]]:
    """Yield ever smaller subsets that omit the first groups, whose errors the rest of the model amplifies."""
    items = list(quantized_groups.items())
    for divisor in _SUBSET_DIVISORS:
        start = len(items) - len(items) // divisor
        yield dict(items[start:])


def apply_w8a8(model: ir.Model, quantized_groups: Mapping[str, QuantizedLinear], directory: Path) -> str:
    """Replace linear layers by their quantized form.

    Args:
        model: The model to modify in place.
        quantized_groups: The groups of layers to replace, by the name of their first node.
        directory: The directory to write the quantized weights to.

    Returns:
        The dtype name, which includes the calibration hash.
    """
    layers_by_input = group_linear_layers(model)
    logger.info("Quantized %d of %d groups of linear layers to 8 bits", len(quantized_groups), len(layers_by_input))
    model.opset_imports.update({"": _OPSET, _ONNXRUNTIME_DOMAIN: 1})

    rewriter = _LayerRewriter(model)
    for layer_input, layers in layers_by_input.items():
        quantized_group = quantized_groups.get(get_node_name(layers[0]))
        if quantized_group is not None:
            rewriter.replace_layers(layer_input, layers, quantized_group)

    rewriter.initializers.write_weights(directory)
    return rewriter.initializers.dtype


def quantize_weights(weights: Vectors, input_samples: Vectors) -> tuple[NDArray[np.int8], Vectors]:
    """Round `weights` to int8 with GPTQ's error compensation.

    Without VNNI, x86 processors add the products of two adjacent weights in 16 bits. To prevent saturation, the sum of
    each such pair is kept within 128. That loses less precision than the usual reduction to 7 bits.

    Args:
        weights: A matrix with shape (input channels, output channels).
        input_samples: Sample inputs of the layer, one in each row.

    Returns:
        The int8 weights, and the scale of each output channel.
    """
    channel_count = len(weights)
    max_pair_sums = np.abs(weights[0 : channel_count - 1 : 2] + weights[1::2]).max(axis=0, initial=_EPSILON)
    scales = np.maximum(np.abs(weights).max(axis=0), max_pair_sums) / _MAX_SCALED_WEIGHT
    scaled_weights = np.ascontiguousarray(weights / scales)
    feedback = _compute_error_feedback(input_samples)

    quantized = np.zeros_like(scaled_weights)
    errors = np.zeros_like(scaled_weights)
    for start in range(0, channel_count, _GPTQ_BLOCK_SIZE):
        stop = start + _GPTQ_BLOCK_SIZE
        compensated_rows = scaled_weights[start:stop] + feedback[:start, start:stop].T @ errors[:start]
        for channel, row in enumerate(compensated_rows, start):
            rounded = np.rint(row + feedback[start:channel, channel] @ errors[start:channel])
            paired_row = quantized[channel - 1] if channel % 2 else 0
            lower_bound = np.maximum(-_INT8_MAX, -_MAX_PAIR_SUM - paired_row)
            upper_bound = np.minimum(_INT8_MAX, _MAX_PAIR_SUM - paired_row)
            quantized[channel] = rounded.clip(lower_bound, upper_bound)
            errors[channel] = scaled_weights[channel] - quantized[channel]
    return quantized.astype(np.int8), scales


def _compute_error_feedback(input_samples: Vectors) -> Vectors:
    """Return a matrix whose entry (i, j) is the fraction of channel i's rounding error that is added to channel j."""
    gram = (input_samples.T @ input_samples).astype(np.float64)
    gram += (_GPTQ_DAMPING * gram.diagonal().mean() + _EPSILON) * np.eye(len(gram))
    factor = np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]  # upper triangular, and gram == factor @ factor.T
    return np.asarray(factor / factor.diagonal(), np.float32)


def _quantize_group(weights: Vectors, input_samples: Vectors) -> QuantizedLinear:
    input_rms = _compute_column_rms(input_samples)
    # The mean is added because a channel that is small in the samples can be large in other texts.
    input_magnitudes = input_rms + input_rms.mean() + _RMS_EPSILON
    smoothing_scales = np.sqrt((_compute_column_rms(weights.T) + _RMS_EPSILON) / input_magnitudes)

    hadamard = _build_hadamard_matrix(math.gcd(len(weights), _HADAMARD_BLOCK_SIZE))
    rotated_weights = _rotate_blocks(weights.T / smoothing_scales, hadamard).T
    rotated_samples = _rotate_blocks(input_samples * smoothing_scales, hadamard)

    weight_int8, weight_scales = quantize_weights(rotated_weights, rotated_samples)
    return QuantizedLinear(smoothing_scales, hadamard, weight_int8, weight_scales)


def _compute_column_rms(matrix: Vectors) -> Vectors:
    column_rms: Vectors = np.sqrt(np.square(matrix).mean(axis=0))
    return column_rms


def _build_hadamard_matrix(size: int) -> Vectors:
    """Return the orthonormal Hadamard matrix of `size`, which must be a power of two."""
    indices = np.arange(size)
    signs = (-1.0) ** np.bitwise_count(indices[:, None] & indices)
    return np.asarray(signs / math.sqrt(size), np.float32)


def _rotate_blocks(rows: np.ndarray, hadamard: Vectors) -> Vectors:
    return np.asarray(rows.reshape(-1, len(hadamard)) @ hadamard).reshape(rows.shape)


class _LayerRewriter:
    """Adds the nodes that quantize a layer's input at run time and multiply it by int8 weights."""

    def __init__(self, model: ir.Model) -> None:
        self._tape = ir.tape.Tape(model.graph)
        self.initializers = QuantizationInitializers(self._tape, Dtype.W8A8)
        self._unit_scale = self.initializers.add(np.array(1 / _INT8_MAX, np.float32))
        self._zero_point = self.initializers.add(np.array(_UINT8_ZERO_POINT, np.uint8))

        input_ids = model.graph.inputs[0]
        token_column = self._tape.op("Unsqueeze", [input_ids, self._add_integers(_CHANNEL_AXIS)])  # (batch, tokens, 1)
        self._token_zero_points = self._tape.op("Expand", [self._zero_point, self._tape.op("Shape", [token_column])])

    def replace_layers(self, layer_input: ir.Value, layers: Sequence[ir.Node], group: QuantizedLinear) -> None:
        """Replace the `layers` that share `layer_input` by one quantized matrix product."""
        product = self._add_quantized_matmul(self._add_rotation(layer_input, group), group)

        outputs: Sequence[ir.Value] = [product]
        if len(layers) > 1:
            output_sizes = self._add_integers(*(get_weights(layer).shape[1] for layer in layers))
            outputs = self._tape.op_multi_out(
                "Split", [product, output_sizes], {"axis": _CHANNEL_AXIS}, num_outputs=len(layers)
            )

        for layer, output in zip(layers, outputs, strict=True):
            float32_output = layer.outputs[0]
            output.shape = float32_output.shape
            output.type = float32_output.type
            float32_output.replace_all_uses_with(output)

    def _add_rotation(self, layer_input: ir.Value, group: QuantizedLinear) -> ir.Value:
        smoothed = self._tape.op("Mul", [layer_input, self.initializers.add(group.smoothing_scales)])
        blocks = self._tape.op("Reshape", [smoothed, self._add_integers(0, 0, -1, len(group.hadamard))])
        rotated_blocks = self._tape.op("MatMul", [blocks, self.initializers.add(group.hadamard)])
        return self._tape.op("Reshape", [rotated_blocks, self._add_integers(0, 0, -1)])

    def _add_quantized_matmul(self, rotated_input: ir.Value, group: QuantizedLinear) -> ir.Value:
        abs_input = self._tape.op("Abs", [rotated_input])
        token_max_abs = self._tape.op("ReduceMax", [abs_input, self._add_integers(_CHANNEL_AXIS)])
        token_scales = self._tape.op("Mul", [token_max_abs, self._unit_scale])
        quantized_input = self._tape.op(
            "QuantizeLinear",
            [rotated_input, token_scales, self._token_zero_points],
            {"axis": _CHANNEL_AXIS, "block_size": len(group.smoothing_scales)},
        )

        weight_int8 = self.initializers.add(group.weight_int8)
        weight_scales = self.initializers.add(group.weight_scales)
        product = self._tape.op(
            "MatMulIntegerToFloat",
            [quantized_input, weight_int8, self._unit_scale, weight_scales, self._zero_point],
            domain=_ONNXRUNTIME_DOMAIN,
        )
        return self._tape.op("Mul", [product, token_max_abs])

    def _add_integers(self, *values: int) -> ir.Value:
        return self._tape.op("Constant", [], {"value_ints": values})
