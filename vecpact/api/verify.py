"""Verification that a model reproduces its own probe vectors, or those of a bundle or an index."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from vecpact.api.deploy_gate import verify_against_index
from vecpact.api.indexes import is_index_location
from vecpact.api.load import check_local_options, load_embedder, resolve_bundle
from vecpact.contract.dtypes import AUTO
from vecpact.index.location import Location, is_directory_location
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.endpoints import is_endpoint
from vecpact.serving.load_options import LoadOptions
from vecpact.serving.loading import create_local_embedder
from vecpact.serving.parity import ParityResult, format_variant, measure_parity, measure_text_parity
from vecpact.serving.runtimes.registry import Variant, list_default_variants, list_variants

logger = logging.getLogger("vecpact")


def verify(
    model: str | Path,
    against: Location | None = None,
    *,
    runtime: str = AUTO,
    dtype: str = AUTO,
    dim: int | None = None,
    like: str | Path | None = None,
    contract: str | Path | None = None,
) -> list[ParityResult]:
    """Embed probe texts with a model on this host, and compare the results with the reference vectors.

    Args:
        model: A model, as `vecpact.load` accepts it.
        against: The bundle, checkpoint or index that has the expected contract and the probes. A bundle accepts any
            runtime and dtype. An index is only read. If None, the model's own probes are used, on each runtime and
            dtype that "auto" could select on this host.
        runtime: The library that runs the model, or "auto".
        dtype: The precision of the model's computation, or "auto".
        dim: Truncate the model's vectors to this dimension.
        like: For a third-party endpoint, the model that it serves. It defaults to `against` if that is not an index.
        contract: For a third-party endpoint, a JSON file with its contract.

    Returns:
        One result for each combination of runtime and dtype. Check `passed` on each: a cosine similarity below the
        threshold is reported there. A result has no cases if this host cannot run its runtime.

    Raises:
        ContractMismatch: If `against` does not accept the model's contract.
        ParityError: If the probes' token ids differ, or if the dtype failed the export's precision check.
    """
    options = LoadOptions(runtime, dtype, dim, like, contract)
    if against is None:
        if is_endpoint(model):
            return [_measure_own_probes(load_embedder(model, options), include_media=True)]
        check_local_options(model, options)
        return _verify_variants(resolve_bundle(model), options)
    if is_directory_location(against) and not is_index_location(against):
        return [_verify_against_model(model, str(against), options)]
    return [verify_against_index(model, against, options)]


def _verify_variants(bundle: Bundle, options: LoadOptions) -> list[ParityResult]:
    if options.dtype == AUTO:
        variants: Iterable[Variant] = list_default_variants(bundle, options.runtime)
    else:
        variants = list_variants(bundle, options.runtime, options.dtype)

    results: list[ParityResult] = []
    for variant in variants:
        embedder = create_local_embedder(bundle, variant.create_runtime(bundle), options.dim)
        # "auto" never selects a variant that failed parity during the export, so it is verified only on request.
        if options.dtype != AUTO or not _has_failed_at_export(bundle, format_variant(embedder.contract)):
            logger.info("Checking parity on %s in %s", variant.runtime, variant.dtype)
            # Media do not run on the text runtime, so measuring them with the first variant is enough.
            results.append(_measure_own_probes(embedder, include_media=not results))
        del embedder  # frees its weights before the next variant is loaded
    return results


def _has_failed_at_export(bundle: Bundle, variant_name: str) -> bool:
    recorded_cases = bundle.manifest.parity.get(variant_name)
    if not recorded_cases:
        return False
    return not ParityResult(variant_name, recorded_cases).passed


def _measure_own_probes(embedder: Embedder, *, include_media: bool) -> ParityResult:
    embedder.check_precision()
    return measure_parity(embedder) if include_media else measure_text_parity(embedder)


def _verify_against_model(model: str | Path, reference_model: str, options: LoadOptions) -> ParityResult:
    """Compare `model` with the bundle of `reference_model`, on the runtime and dtype that `model` has."""
    if is_endpoint(model) and not options.describes_endpoint:
        options = replace(options, like=reference_model)
    embedder = load_embedder(model, options)

    reference_bundle = resolve_bundle(reference_model)
    reference_bundle.check_precision(embedder.contract.dtype)
    reference_spec = reference_bundle.build_spec(embedder.contract.runtime_revision, embedder.contract.dtype)
    if options.dim:
        reference_spec = reference_spec.truncate(options.dim)

    reference_spec.check_compatible(embedder.spec, reference_model)
    return measure_parity(embedder, reference_spec)
