"""The parity checks that a bundle must pass before it is published."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.dtypes import Dtype, get_base_dtype
from vecpact.contract.vectors import Vectors, compute_row_cosines
from vecpact.exporter.memory import release_memory
from vecpact.exporter.reference import ReferenceOutput
from vecpact.serving.batching import Batch
from vecpact.serving.bundle import Bundle
from vecpact.serving.loading import create_local_embedder
from vecpact.serving.parity import TOP_10_CASE, ParityResult, add_media_cases, format_variant, measure_text_parity
from vecpact.serving.runtimes.base import Runtime
from vecpact.serving.runtimes.registry import (
    CPU_GRAPH_RUNTIMES,
    RUNTIMES,
    Variant,
    get_float32_variant,
    list_default_variants,
)

logger = logging.getLogger("vecpact")

_ODD_SHAPES_CASE = "odd shapes"
_HELD_OUT_CASE = "held-out texts"
_NEIGHBOR_COUNT = 10


def check_bundle_parity(
    bundle: Bundle, odd_shapes: Sequence[ReferenceOutput], held_out_batches: Sequence[Batch]
) -> Bundle:
    """Measure the parity of each CPU variant that a load can select by default, and of the media encoders.

    GPU variants are verified on each host, when it first uses them.

    Args:
        bundle: The bundle that is being exported, with all of its graphs.
        odd_shapes: Reference outputs for unusual input shapes, on which float32 is checked.
        held_out_batches: Calibration texts on which each other dtype is compared with float32.

    Returns:
        The bundle with the results in its manifest.

    Raises:
        ParityError: If float32, the default dtype or the media encoders fail.
    """
    held_out = _compute_float32_outputs(bundle, held_out_batches)

    cases_by_variant = {}
    for variant in _list_cpu_variants(bundle):
        release_memory()
        is_float32 = get_base_dtype(variant.dtype) is Dtype.FLOAT32
        result = check_variant_parity(bundle, variant, odd_shapes if is_float32 else held_out)
        cases_by_variant[result.variant] = result.cases

    if bundle.manifest.media:
        release_memory()
        _check_media_parity(bundle)
    return replace(bundle, manifest=replace(bundle.manifest, parity=cases_by_variant))


def check_variant_parity(bundle: Bundle, variant: Variant, references: Sequence[ReferenceOutput]) -> ParityResult:
    """Measure one variant on the bundle's probes and on `references`.

    Args:
        bundle: The bundle that is being exported.
        variant: The runtime and dtype to measure.
        references: The odd shapes for float32, or the held-out texts for another dtype. It may be empty.

    Returns:
        The result. A variant that fails without raising an error is never loaded.

    Raises:
        ParityError: If the variant fails and its dtype is float32 or the bundle's default.
    """
    logger.info("Checking parity on %s in %s", variant.runtime, variant.dtype)
    base_dtype = get_base_dtype(variant.dtype)
    runtime = variant.create_runtime(bundle)

    result = measure_text_parity(create_local_embedder(bundle, runtime))
    if references:
        result = replace(result, cases=result.cases | _measure_reference_cases(runtime, base_dtype, references))

    if not result.passed and base_dtype in (Dtype.FLOAT32, bundle.manifest.default_dtype):
        raise result.build_error()
    return result


def compute_top_10_agreement(expected: Vectors, actual: Vectors) -> float:
    """Return the mean fraction of each row's ten nearest neighbors in `expected` that it also has in `actual`."""
    expected_neighbors = _find_nearest_neighbors(expected)
    actual_neighbors = _find_nearest_neighbors(actual)
    is_retained = (expected_neighbors[:, :, None] == actual_neighbors[:, None, :]).any(axis=2)
    return float(is_retained.mean())


def _find_nearest_neighbors(vectors: Vectors) -> NDArray[np.intp]:
    self_distances = np.diag(np.full(len(vectors), np.inf))  # a row is not its own neighbor
    distances = self_distances - vectors @ vectors.T
    return np.argsort(distances, axis=1)[:, :_NEIGHBOR_COUNT]


def _list_cpu_variants(bundle: Bundle) -> list[Variant]:
    variants = []
    for runtime_name in CPU_GRAPH_RUNTIMES:
        if RUNTIMES[runtime_name].is_installed:
            variants += list_default_variants(bundle, runtime_name)
    return variants


def _compute_float32_outputs(bundle: Bundle, batches: Sequence[Batch]) -> list[ReferenceOutput]:
    if not batches:
        return []
    runtime = get_float32_variant().create_runtime(bundle)
    return [ReferenceOutput(batch, runtime.run(batch, low_latency=True)) for batch in batches]


def _measure_reference_cases(
    runtime: Runtime, base_dtype: Dtype, references: Sequence[ReferenceOutput]
) -> dict[str, float]:
    expected = np.concatenate([reference.vectors for reference in references])
    actual = np.concatenate([runtime.run(reference.batch, low_latency=True) for reference in references])

    case_name = _ODD_SHAPES_CASE if base_dtype is Dtype.FLOAT32 else _HELD_OUT_CASE
    cases = {case_name: float(compute_row_cosines(expected, actual).min())}
    if base_dtype is Dtype.INT8:
        cases[TOP_10_CASE] = compute_top_10_agreement(expected, actual)
    return cases


def _check_media_parity(bundle: Bundle) -> None:
    """Check the media probes once: every variant embeds media with the bundle's copy of the checkpoint."""
    embedder = create_local_embedder(bundle, get_float32_variant().create_runtime(bundle))
    result = add_media_cases(ParityResult(format_variant(embedder.contract), {}), embedder)
    if not result.passed:
        raise result.build_error()
