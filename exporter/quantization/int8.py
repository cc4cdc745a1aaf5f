"""Static int8 quantization. Calibration fixes all scales, so a vector never depends on its batch."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from vecpact.contract.dtypes import Dtype
from vecpact.contract.errors import ParityError
from vecpact.contract.parameters import format_parameter
from vecpact.contract.vectors import Vectors
from vecpact.exporter.onnx_nodes import get_node_name, get_weights, group_linear_layers
from vecpact.exporter.quantization.calibration import ActivationStats
from vecpact.exporter.quantization.initializers import QuantizationInitializers

logger = logging.getLogger("vecpact")

_MAX_QUANTIZED_INPUT = 127
_MAX_QUANTIZED_WEIGHT = 63  # 7 bits: with 8, x86 processors without VNNI saturate when they add two products
_INPUT_RANGE_MARGIN = 1.1  # relative to the largest calibrated input
_MAX_RELATIVE_ERROR = 0.04  # a layer with a larger estimated output error stays in float32

# Lower bounds that prevent division by zero.
_MIN_CHANNEL_MAGNITUDE = 1e-4
_MIN_SCALE = 1e-12
_MIN_OUTPUT_POWER = 1e-30


def quantize_to_int8(model: ir.Model, stats_by_node: Mapping[str, ActivationStats], directory: Path) -> str:
    """Quantize each linear layer whose estimated error is small enough.

    Args:
        model: The model to modify in place.
        stats_by_node: The activation statistics, by node name.
        directory: The directory to write the quantized weights to.

    Returns:
        The dtype name, which includes the calibration hash.

    Raises:
        ParityError: No layer can be quantized.
    """
    tape = ir.tape.Tape(model.graph)
    initializers = QuantizationInitializers(tape, Dtype.INT8)

    layer_count = 0
    quantized_count = 0
    for layer_input, layers in group_linear_layers(model).items():
        layer_count += len(layers)
        stats = stats_by_node[get_node_name(layers[0])]
        if _try_quantize_group(tape, initializers, layer_input, layers, stats):
            quantized_count += len(layers)

    if not quantized_count:
        raise ParityError(
            f"int8 quantization failed: the estimated relative error exceeds {_MAX_RELATIVE_ERROR} in all "
            f"{layer_count} linear layers. Use {format_parameter('dtype', 'bfloat16')}."
        )
    logger.info("Quantized %d of %d linear layers to int8", quantized_count, layer_count)
    initializers.write_weights(directory)
    return initializers.dtype


def _try_quantize_group(
    tape: ir.tape.Tape,
    initializers: QuantizationInitializers,
    layer_input: ir.Value,
    layers: Sequence[ir.Node],
    stats: ActivationStats,
) -> bool:
    """Quantize the `layers` that share `layer_input`, unless the error of one is too large. Return whether it did."""
    weight_matrices = [get_weights(layer) for layer in layers]
    smoothing_scales = _compute_smoothing_scales(weight_matrices, stats)
    smoothed_matrices = [matrix * smoothing_scales[:, None] for matrix in weight_matrices]

    smoothed_max_abs = (stats.input_max_abs / smoothing_scales).max()
    input_scale = np.float32(max(smoothed_max_abs * _INPUT_RANGE_MARGIN / _MAX_QUANTIZED_INPUT, _MIN_SCALE))

    smoothed_mean_square = stats.input_mean_square / smoothing_scales**2
    errors = [_estimate_relative_error(matrix, smoothed_mean_square, input_scale) for matrix in smoothed_matrices]
    if max(errors) > _MAX_RELATIVE_ERROR:
        return False

    scale = initializers.add(np.array(input_scale))
    zero_point = initializers.add(np.zeros((), np.int8))
    smoothed_input = tape.op("Mul", [layer_input, initializers.add(1 / smoothing_scales)])
    quantized_input = tape.op("QuantizeLinear", [smoothed_input, scale, zero_point])
    for layer, matrix in zip(layers, smoothed_matrices, strict=True):
        layer.replace_input_with(0, tape.op("DequantizeLinear", [quantized_input, scale, zero_point]))
        layer.replace_input_with(1, _add_quantized_weights(tape, initializers, matrix))
    return True


def _add_quantized_weights(tape: ir.tape.Tape, initializers: QuantizationInitializers, weights: Vectors) -> ir.Value:
    """Store `weights` as int8 with one scale for each output channel, and return the dequantized value."""
    scales = _compute_weight_scales(weights)
    inputs = [
        initializers.add(np.rint(weights / scales).astype(np.int8)),
        initializers.add(scales),
        initializers.add(np.zeros(len(scales), np.int8)),
    ]
    return tape.op("DequantizeLinear", inputs, {"axis": 1})


def _compute_smoothing_scales(weight_matrices: Sequence[Vectors], stats: ActivationStats) -> Vectors:
    """Return a factor for each input channel, by which the input is divided and the weights are multiplied.

    A few input channels are far larger than the others. The factors move half of that imbalance into the weights.
    """
    weight_max_abs = np.max([np.abs(matrix).max(axis=1) for matrix in weight_matrices], axis=0)
    input_magnitudes = np.maximum(stats.input_max_abs, _MIN_CHANNEL_MAGNITUDE)
    weight_magnitudes = np.maximum(weight_max_abs, _MIN_CHANNEL_MAGNITUDE)
    return np.asarray(np.sqrt(input_magnitudes / weight_magnitudes), np.float32)


def _compute_weight_scales(weights: Vectors) -> Vectors:
    scales: Vectors = np.maximum(np.abs(weights).max(axis=0), _MIN_SCALE) / _MAX_QUANTIZED_WEIGHT
    return scales


def _estimate_relative_error(weights: Vectors, input_mean_square: Vectors, input_scale: np.float32) -> float:
    """Estimate the RMS error of a quantized layer's output, relative to the RMS of that output."""
    channel_gains = (weights**2).sum(axis=1)
    input_noise = input_scale**2 * channel_gains.sum()
    weight_noise = input_mean_square.sum() * (_compute_weight_scales(weights) ** 2).sum()
    # Rounding to multiples of a scale adds scale**2 / 12 to the variance of each value.
    error_variance = (input_noise + weight_noise) / 12
    output_power = np.maximum(input_mean_square @ channel_gains, _MIN_OUTPUT_POWER)
    return float(np.sqrt(error_variance / output_power))
