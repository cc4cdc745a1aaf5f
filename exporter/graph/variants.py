"""Generation of a bundle's graphs from the traced graph.

Each dtype has two graphs. The fast graph is for runtimes that fuse attention and have 16-bit kernels: OpenVINO and the
GPU runtimes. The portable graph needs neither. w8a8 has only a portable graph, because it uses an operator that is
specific to onnxruntime.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from vecpact.contract.dtypes import Dtype, get_base_dtype, get_min_cosine
from vecpact.contract.errors import ParityError
from vecpact.contract.parameters import format_parameter
from vecpact.exporter.graph.cleanup import run_cleanup_passes
from vecpact.exporter.graph.early_pooling import SINGLE_TOKEN_POOLING_MODES, apply_early_pooling
from vecpact.exporter.graph.lower_attention import AttentionLowering, lower_attention
from vecpact.exporter.graph.mixed_precision import check_float16_activations, convert_to_mixed_precision
from vecpact.exporter.options import CALIBRATED_DTYPES
from vecpact.exporter.precision_check import PrecisionCheck
from vecpact.exporter.quantization.calibration import measure_activations, sample_layer_inputs
from vecpact.exporter.quantization.int8 import quantize_to_int8
from vecpact.exporter.quantization.w8a8 import apply_w8a8, iter_layer_subsets, quantize_linear_layers
from vecpact.serving.batching import Batch
from vecpact.serving.bundle import GRAPH_FILE, Bundle
from vecpact.serving.manifest import GraphKind

logger = logging.getLogger("vecpact")

_MAX_UNBLOCKED_TOKENS = 1024  # with a higher token limit, portable graphs compute attention in blocks
_16_BIT_DTYPES = (Dtype.BFLOAT16, Dtype.FLOAT16)


def write_variants(bundle: Bundle, traced_path: Path, calibration_batches: Sequence[Batch]) -> Bundle:
    """Write the graphs for float32, bfloat16 and the bundle's default dtype, and run the precision check on them.

    Args:
        bundle: The bundle that is being exported.
        traced_path: The traced graph in the bundle's directory. It is deleted.
        calibration_batches: The batches on which the activations are measured for float16, w8a8 or int8.

    Returns:
        The bundle with its graphs and the results of the precision check in its manifest.

    Raises:
        ParityError: If the default dtype overflows, cannot be applied, or fails the precision check.
    """
    bundle = _write_graphs(bundle, Dtype.FLOAT32.value, traced_path)
    bundle = _write_graphs(bundle, Dtype.BFLOAT16.value, traced_path)
    precision_check = PrecisionCheck(bundle)
    bundle = precision_check.record_result(bundle, Dtype.BFLOAT16.value)

    if bundle.manifest.default_dtype in CALIBRATED_DTYPES:
        bundle = _write_calibrated_dtype(bundle, traced_path, calibration_batches, precision_check)
    traced_path.unlink()

    _report_precision_failures(bundle)
    return bundle


def _write_calibrated_dtype(
    bundle: Bundle, traced_path: Path, batches: Sequence[Batch], precision_check: PrecisionCheck
) -> Bundle:
    """Add the first candidate for the default dtype that passes the precision check, or else the last candidate."""
    candidate_path = traced_path.with_stem("candidate")
    for dtype, model in _iter_candidates(traced_path, bundle.manifest.default_dtype, batches):
        run_cleanup_passes(model)
        ir.save(model, candidate_path)
        candidate_bundle = _write_graphs(bundle, dtype, candidate_path)
        candidate_path.unlink()

        if get_base_dtype(dtype) is Dtype.INT8:  # it is calibrated for the user's texts, and evaluated on those
            break
        candidate_bundle = precision_check.record_result(candidate_bundle, dtype)
        if candidate_bundle.passes_precision_check(dtype):
            break
    return candidate_bundle


def _iter_candidates(traced_path: Path, dtype: str, batches: Sequence[Batch]) -> Iterator[tuple[str, ir.Model]]:
    """Yield the dtype name and the model of each candidate, fastest first.

    Each candidate overwrites the quantized weights file of the previous one.
    """
    directory = traced_path.parent
    runnable_model = ir.load(traced_path)
    lower_attention(runnable_model, AttentionLowering.MATMUL)
    model = ir.load(traced_path)

    if dtype == Dtype.FLOAT16:
        check_float16_activations(measure_activations(runnable_model, directory, batches).values())
        yield dtype, model
    elif dtype == Dtype.INT8:
        stats_by_node = measure_activations(runnable_model, directory, batches)
        yield quantize_to_int8(model, stats_by_node, directory), model
    else:
        quantized_groups = quantize_linear_layers(model, sample_layer_inputs(runnable_model, directory, batches))
        for subset in iter_layer_subsets(quantized_groups):
            model = ir.load(traced_path)
            yield apply_w8a8(model, subset, directory), model


def _write_graphs(bundle: Bundle, dtype: str, source_path: Path) -> Bundle:
    """Write the graphs of `dtype` from the graph at `source_path`, and return the bundle that lists them."""
    base_dtype = get_base_dtype(dtype)
    processor_record = bundle.records.processor
    pools_one_token = len(processor_record.pooling) == 1 and processor_record.pooling[0] in SINGLE_TOKEN_POOLING_MODES
    has_high_token_limit = processor_record.max_tokens > _MAX_UNBLOCKED_TOKENS
    kinds = [GraphKind.PORTABLE] if base_dtype is Dtype.W8A8 else [GraphKind.PORTABLE, GraphKind.FAST]

    file_names = {}
    for kind in kinds:
        model = ir.load(source_path)
        if base_dtype.is_float and pools_one_token:
            apply_early_pooling(model)
        lower_attention(model, _select_lowering(base_dtype, kind, has_high_token_limit))
        if base_dtype in _16_BIT_DTYPES:
            convert_to_mixed_precision(model, base_dtype, emulate=kind is GraphKind.PORTABLE)
            run_cleanup_passes(model)

        file_names[kind] = _format_file_name(base_dtype, kind, has_high_token_limit)
        ir.save(model, bundle.path / file_names[kind])

    manifest = replace(bundle.manifest, graphs={**bundle.manifest.graphs, dtype: file_names})
    return replace(bundle, manifest=manifest)


def _select_lowering(base_dtype: Dtype, kind: GraphKind, has_high_token_limit: bool) -> AttentionLowering:
    if kind is GraphKind.FAST:
        return AttentionLowering.MATMUL
    if has_high_token_limit:
        return AttentionLowering.BLOCKED
    if base_dtype in _16_BIT_DTYPES:
        return AttentionLowering.MATMUL
    return AttentionLowering.OPERATOR


def _format_file_name(base_dtype: Dtype, kind: GraphKind, has_high_token_limit: bool) -> str:
    """Return a graph's file name. model.onnx is the float32 graph that every runtime can run at every length."""
    universal_kind = GraphKind.PORTABLE if has_high_token_limit else GraphKind.FAST
    if base_dtype is Dtype.FLOAT32 and kind is universal_kind:
        return GRAPH_FILE
    return f"model.{base_dtype}.{kind}.onnx"


def _report_precision_failures(bundle: Bundle) -> None:
    """Raise ParityError if the default dtype failed the precision check, and warn about any other that did."""
    for dtype, min_cosine in bundle.manifest.min_cosine_by_dtype.items():
        if bundle.passes_precision_check(dtype):
            continue

        cause = (
            f"on varied short texts, its cosine similarity to float32 falls to {min_cosine:.4f}, and the threshold is "
            f"{get_min_cosine(dtype)}"
        )
        if get_base_dtype(dtype) == bundle.manifest.default_dtype:
            raise ParityError(f"{get_base_dtype(dtype)} is refused: {cause}. Omit {format_parameter('dtype')}.")
        logger.warning("%s will not be selected automatically: %s", dtype, cause)
