"""The contracts whose vectors an index can use, and the errors for a contract that it refuses.

These functions need only an index state, so any front end to a collection can share them.
"""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vecpact.contract.dtypes import Dtype, get_base_dtype
from vecpact.contract.errors import ContractMismatch, InputError, format_value
from vecpact.contract.fingerprint import Contract
from vecpact.contract.probes import ROLES, Role
from vecpact.contract.spec import EmbeddingSpec
from vecpact.contract.vectors import Vectors
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState
from vecpact.serving.bundle import Bundle
from vecpact.serving.embedder import Embedder
from vecpact.serving.runtimes.registry import parse_runtime_name

# For each vector name, a matrix with one row for each point; or, for a single point, its vector.
VectorsByName = dict[str, Vectors]


def find_named_vector(state: IndexState, contract: Contract, location: str) -> NamedVector:
    """Find the named vector that vectors computed under `contract` can be compared with.

    A vector that accepts `contract` itself is preferred to one that was truncated from it. A vector that is still
    being backfilled is not considered, because it is incomplete.

    Args:
        state: The index state.
        contract: The contract that the caller declares.
        location: The location of the index, for error messages.

    Raises:
        InputError: If `contract` is not a Contract.
        ContractMismatch: If no complete named vector accepts `contract`.
    """
    _check_contract_type(contract)
    for named_vector in state.complete_vectors:
        if contract in named_vector.accepted_contracts:
            return named_vector
    for named_vector in state.complete_vectors:
        if named_vector.accepts_source_contract(contract):
            return named_vector
    raise build_index_mismatch_error(state, EmbeddingSpec(contract), location)


def list_source_contracts(state: IndexState) -> list[Contract]:
    """Return the contracts that a named vector of `state` accepts, and those that a migration truncated to them."""
    contracts = []
    for named_vector in state.named_vectors:
        for contract in named_vector.accepted_contracts:
            contracts.append(contract)
            contracts += [replace(contract, dimension=dimension) for dimension in named_vector.source_dimensions]
    return contracts


def find_contract(state: IndexState, fingerprint: str) -> Contract | None:
    """Return the contract in `list_source_contracts` that has this fingerprint, if there is one."""
    for contract in list_source_contracts(state):
        if contract.fingerprint == fingerprint:
            return contract
    return None


def check_source_contract(state: IndexState, contract: Contract, location: str) -> None:
    """Raise ContractMismatch unless `contract` is in `list_source_contracts`, or InputError if it is no Contract."""
    _check_contract_type(contract)
    if contract not in list_source_contracts(state):
        raise build_index_mismatch_error(state, EmbeddingSpec(contract), location)


def can_derive_from_contract(named_vector: NamedVector, contract: Contract) -> bool:
    """Return whether `named_vector` accepts the vectors of `contract` as they are, or after truncation."""
    accepted_contracts = named_vector.accepted_contracts
    return contract in accepted_contracts or any(map(contract.can_truncate_to, accepted_contracts))


def list_writable_roles(named_vector: NamedVector) -> tuple[Role, ...]:
    """Return the roles that a stored vector may have. A query's vector is a document's if the prompts are equal."""
    records = named_vector.spec.records
    if records is not None and records.prompts.get_prompt("query") == records.prompts.get_prompt("document"):
        return ROLES
    return ("document",)


def check_contract_precision(state: IndexState, contract: Contract, embedders: Sequence[Embedder]) -> None:
    """Refuse a write under `contract` if its dtype is known to have failed the precision check.

    Args:
        state: The index state. The recorded bundles of its named vectors are one source of check results.
        contract: A contract that the index accepts.
        embedders: The client's embedders, which are the other source of check results.

    Raises:
        ParityError: If the dtype of `contract` failed the precision check for this model.
    """
    for embedder in embedders:
        if embedder.contract.can_truncate_to(contract):
            embedder.check_precision()
    if get_base_dtype(contract.dtype) == Dtype.FLOAT32:
        return

    for named_vector in state.named_vectors:
        if named_vector.bundle and named_vector.accepts_source_contract(contract):
            with suppress(InputError, OSError):  # The recorded path is only a hint, and may not exist on this host.
                bundle = Bundle.open(Path(named_vector.bundle), text_only=True)
                if bundle.records.model.revision == contract.model_revision:
                    bundle.check_precision(contract.dtype)


def build_index_mismatch_error(
    state: IndexState, source: Embedder | EmbeddingSpec, location: str, named_vector: NamedVector | None = None
) -> ContractMismatch:
    """Build the error for a contract that the index refuses, with the next step that fits the difference.

    Args:
        state: The index state.
        source: The refused embedder, or the spec of the refused vectors.
        location: The location of the index, for the suggested command.
        named_vector: The vector to compare with. Defaults to the active vector.
    """
    named_vector = named_vector or state.active
    spec = source if isinstance(source, EmbeddingSpec) else source.spec

    truncated_contract = spec.contract
    if spec.contract.dimension in named_vector.source_dimensions:
        truncated_contract = replace(spec.contract, dimension=named_vector.contract.dimension)

    if named_vector.contract.is_same_model(truncated_contract):
        command = _format_certify_command(source, location)
        advice = f"Only the runtime or the dtype differs. To measure the difference and accept it, run: {command}"
    elif state.inactive and spec.contract in state.inactive.accepted_contracts:
        advice = (
            f"This is the contract of the inactive vector of a migration in phase '{state.phase}'. "
            "Give this client both models."
        )
    else:
        advice = "Use the model and settings that the index was created with, or change them with `vecpact migrate`."
    return named_vector.spec.build_mismatch_error(spec, "the index", advice)


def _check_contract_type(contract: object) -> None:
    if not isinstance(contract, Contract):
        raise InputError(
            f"contract is {format_value(contract)}. Pass the Contract of the embedder that computed the vectors."
        )


def _format_certify_command(source: Embedder | EmbeddingSpec, location: str) -> str:
    model = "MODEL"
    if isinstance(source, Embedder):
        if source.url:
            model = source.url
        elif source.bundle is not None:
            model = str(source.bundle.path)

    arguments = ["vecpact", "certify", location, "--model", model]
    if "://" not in model:  # An endpoint has its own runtime and dtype.
        runtime = parse_runtime_name(source.contract.runtime_revision) or "RUNTIME"
        arguments += ["--runtime", runtime, "--dtype", get_base_dtype(source.contract.dtype)]
    return shlex.join(arguments)
