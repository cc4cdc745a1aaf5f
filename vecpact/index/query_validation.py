"""Validation of the query vectors that a client sends. It needs only an index state, and no model."""

from dataclasses import dataclass

import numpy as np

from vecpact.contract.errors import ContractMismatch, InvalidVector, UndeclaredContractError
from vecpact.contract.fingerprint import Contract
from vecpact.contract.probes import ROLES
from vecpact.contract.provenance import compute_source_id, read_single_source_id
from vecpact.contract.vectors import Vectors, truncate_vectors
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState
from vecpact.index.validation import can_derive_from_contract, check_source_contract, find_named_vector
from vecpact.index.vector_rows import RequestRows, RowGroup


@dataclass(frozen=True)
class QueryEmbedding:
    """The vectors of a query, and where to search them.

    Attributes:
        named_vector: The vector to search.
        vectors: A matrix of unit vectors in the dimension of `named_vector`.
    """

    named_vector: NamedVector
    vectors: Vectors


def validate_query(
    state: IndexState,
    location: str,
    vectors: object,
    *,
    contract: Contract | None = None,
    must_fit_float32: bool = True,
) -> QueryEmbedding:
    """Validate the vectors of one query, and select the named vector that they can be compared with.

    Args:
        state: The index state.
        location: The location of the index, for error messages.
        vectors: A matrix or a list of rows. A provenance tag may have either role.
        contract: The contract that the caller declares for the rows without a provenance tag.
        must_fit_float32: Refuse a value that is infinite in float32, such as 1e39, instead of normalizing its row.

    Returns:
        The named vector, and the rows in order, normalized and truncated to its dimension.

    Raises:
        InvalidVector: If a row has the wrong length, is not finite or is all zeros.
        ContractMismatch: If the index does not accept `contract` or the contract in a tag, or if no one named vector
            accepts all rows.
        UndeclaredContractError: If a row has no tag and `contract` is None.
    """
    if query := _match_single_tagged_row(state, vectors):
        if contract is not None:
            check_source_contract(state, contract, location)
        return query

    rows = RequestRows(state, location, vectors, contract, must_fit_float32=must_fit_float32)
    if rows.placeholder_indices:
        raise InvalidVector("has no vector", rows.placeholder_indices[0])

    row_contracts = [_get_group_contract(rows, group) for group in rows.groups]
    named_vector = _select_named_vector(state, location, row_contracts)

    dimension = named_vector.contract.dimension
    query_vectors = np.empty((rows.count, dimension), np.float32)
    for group in rows.groups:
        try:
            query_vectors[group.indices] = truncate_vectors(group.vectors, dimension)
        except InvalidVector as error:
            raise rows.build_row_error(error.cause, group.indices[error.row or 0]) from None
    return QueryEmbedding(named_vector, query_vectors)


def _match_single_tagged_row(state: IndexState, vectors: object) -> QueryEmbedding | None:
    """Return the result for the usual query: one float32 row with the tag of a contract that needs no truncation."""
    if type(vectors) is not np.ndarray or vectors.dtype != np.float32 or vectors.shape[:-1] != (1,):
        return None

    source_id = read_single_source_id(vectors[0])
    for named_vector in state.complete_vectors:
        for contract in named_vector.accepted_contracts:
            has_tag = any(source_id == compute_source_id(contract, role) for role in ROLES)
            if has_tag and contract.dimension == vectors.shape[1]:
                return QueryEmbedding(named_vector, np.ascontiguousarray(vectors))
    return None


def _get_group_contract(rows: RequestRows, group: RowGroup) -> Contract:
    if group.contract is None:
        if rows.declared_contract is None:
            raise UndeclaredContractError("the query vector has no provenance tag and no declared contract")
        return rows.get_declared_contract(group)
    if group.contract not in rows.source_contracts:
        raise rows.build_previous_contract_error(group, "Embed the query with the current model.")
    return group.contract


def _select_named_vector(state: IndexState, location: str, contracts: list[Contract]) -> NamedVector:
    """Return the named vector of `contracts`. If they have two, the shorter one must accept them all."""
    candidates = [find_named_vector(state, contract, location) for contract in contracts]
    named_vector = min(candidates, key=lambda candidate: candidate.contract.dimension, default=state.active)
    for contract, candidate in zip(contracts, candidates, strict=True):
        if candidate is not named_vector and not can_derive_from_contract(named_vector, contract):
            raise ContractMismatch(
                f"the vectors of one query come from both models of a migration of {location}, so they cannot be "
                "compared. Embed all of them with one model."
            )
    return named_vector
