"""The read-only check, before a deployment, that an index accepts a model and the model reproduces its probes."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vecpact.api.load import load_embedder, resolve_bundle
from vecpact.contract.dtypes import AUTO, matches_dtype
from vecpact.contract.errors import ContractMismatch
from vecpact.contract.fingerprint import Contract
from vecpact.contract.parameters import format_parameter
from vecpact.contract.probes import check_token_ids
from vecpact.index.handle import read_state
from vecpact.index.location import Location
from vecpact.index.state import IndexState
from vecpact.index.validation import build_index_mismatch_error
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.endpoints import is_endpoint
from vecpact.serving.load_options import LoadOptions
from vecpact.serving.loading import load_matching_contract, matches_options
from vecpact.serving.parity import ParityResult, format_variant, measure_parity
from vecpact.serving.runtimes.registry import RUNTIMES, is_supported


def verify_against_index(model: str | Path, location: Location, options: LoadOptions) -> ParityResult:
    """Verify `model` against the active vector of an index.

    If `options` name a runtime that the index accepts and this host cannot run, only the hashes and the token ids are
    checked, and the result has a note instead of cases.

    Raises:
        ContractMismatch: If the index does not accept the model's contract.
        ParityError: If the probes' token ids differ, or if the dtype failed the export's precision check.
    """
    state = read_state(location)
    if is_endpoint(model) or options.describes_endpoint:
        return _verify_embedder(load_embedder(model, options), state, str(location))
    return _verify_bundle(resolve_bundle(model), state, str(location), options)


def _verify_bundle(bundle: Bundle, state: IndexState, location: str, options: LoadOptions) -> ParityResult:
    accepted_contracts = state.active.accepted_contracts
    requested_contracts = [contract for contract in accepted_contracts if matches_options(contract, options)]

    notes = []
    if not requested_contracts:
        if options.runtime in RUNTIMES and not _can_run(bundle, options):
            raise _build_uncertified_error(bundle, state, location, options)
    elif not any(is_supported(bundle, contract) for contract in requested_contracts):
        if options.runtime != AUTO or not any(runtime.is_usable for runtime in RUNTIMES.values()):
            return _verify_without_running(bundle, requested_contracts[0], state, location, options.dim)
        notes.append(
            f"This host cannot run {format_variant(requested_contracts[0])}. To verify a deployment to a host that "
            f"can, pass that runtime as {format_parameter('runtime')}."
        )

    return _verify_embedder(load_matching_contract(bundle, accepted_contracts, options), state, location, notes)


def _verify_embedder(
    embedder: Embedder, state: IndexState, location: str, host_notes: Sequence[str] = ()
) -> ParityResult:
    """Measure `embedder` on the index's probes. `host_notes` are appended to the result or to a mismatch error."""
    named_vector = state.active
    embedder.check_precision()
    if not named_vector.accepts_source_contract(embedder.contract):
        error = build_index_mismatch_error(state, embedder, location)
        raise ContractMismatch("\n".join([str(error), *host_notes]), error.differences)
    if embedder.contract.dimension != named_vector.contract.dimension:  # a migration has reduced the dimension
        embedder = embedder.truncate(named_vector.contract.dimension)

    result = measure_parity(embedder, named_vector.spec)
    notes = [*result.notes, *host_notes]
    if not named_vector.spec.probes:
        notes.append("not run: the index's probes, because it has none yet. The model's own probes were used.")
    elif not embedder.preprocessor.is_exact:
        notes.append("not run: the comparison of the probes' token ids, because the endpoint's tokenizer is unknown")

    acceptance = "accepted" if embedder.contract == named_vector.contract else "certified"
    notes.append(f"contract {embedder.contract.short_fingerprint} is {acceptance}")
    return replace(result, notes=notes, reference_dtype=named_vector.get_probe_dtype(embedder.contract))


def _verify_without_running(
    bundle: Bundle, contract: Contract, state: IndexState, location: str, dim: int | None
) -> ParityResult:
    """Check everything but the vectors, for a deployment to a host with a device or a runtime that this one lacks."""
    spec = bundle.build_spec(contract.runtime_revision, contract.dtype).truncate(dim or bundle.dimension)
    if spec.contract.dimension in state.active.source_dimensions:
        spec = spec.truncate(contract.dimension)
    if spec.contract != contract:
        raise build_index_mismatch_error(state, spec, location)
    bundle.check_precision(contract.dtype)

    probes = state.active.spec.probes
    preprocessor = bundle.load_preprocessor()
    check_token_ids(probes, [preprocessor.tokenize([probe.text], probe.role)[0].token_ids for probe in probes])

    variant_name = format_variant(contract)
    note = (
        f"not run: the vectors of all {len(probes)} probes, because this host cannot run {variant_name}. The model's "
        "hashes and the probes' token ids match. The runtime's version is checked when the deployed model opens the "
        "index."
    )
    return ParityResult(variant_name, {}, notes=[note])


def _can_run(bundle: Bundle, options: LoadOptions) -> bool:
    """Return whether this host has the runtime and its device, and the bundle has a graph or engine for the dtype."""
    runtime = RUNTIMES[options.runtime]
    if not runtime.is_usable:
        return False
    return any(matches_dtype(options.dtype, dtype) for dtype in runtime.load_class().list_dtypes(bundle))


def _build_uncertified_error(
    bundle: Bundle, state: IndexState, location: str, options: LoadOptions
) -> ContractMismatch:
    """Build the error for a runtime and dtype that the index accepts in no version, without running the model."""
    runtime_revision = RUNTIMES[options.runtime].format_revision("any")
    dtype = state.active.contract.dtype if options.dtype == AUTO else options.dtype
    spec = bundle.build_spec(runtime_revision, dtype).truncate(options.dim or bundle.dimension)

    command = shlex.join(["vecpact", "certify", location, "--runtime", options.runtime, "--dtype", options.dtype])
    advice = f"If only the runtime or the dtype differs, certify it on a host that can run it: {command}"
    return state.active.spec.build_mismatch_error(spec, "the index", advice)
