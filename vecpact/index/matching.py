"""Matching of embedders to the named vectors of an index, and loading of an embedder that matches."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import Contract
from vecpact.contract.parameters import format_parameter
from vecpact.contract.spec import EmbeddingSpec
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState
from vecpact.index.validation import can_derive_from_contract
from vecpact.serving.bundle import Bundle, is_bundle_directory
from vecpact.serving.embedder import Embedder
from vecpact.serving.load_options import DEFAULT_LOAD_OPTIONS, LoadOptions
from vecpact.serving.loading import load_matching_contract

# A client that follows a migration passes the embedders of both the old and the new contract.
OneOrMoreEmbedders = Embedder | Sequence[Embedder]


class VectorBinding(NamedTuple):
    """A named vector and the embedder that computes its values."""

    named_vector: NamedVector
    embedder: Embedder


def to_embedder_list(embedders: OneOrMoreEmbedders) -> list[Embedder]:
    """Convert a caller's `embedder` argument to a list.

    Raises:
        InputError: If the argument is not an Embedder or a non-empty list or tuple of them.
    """
    if isinstance(embedders, Embedder):
        return [embedders]
    if isinstance(embedders, list | tuple) and embedders and all(isinstance(item, Embedder) for item in embedders):
        return list(embedders)
    raise InputError(
        f"got {format_value(embedders)} for an embedder. Pass the result of vecpact.load, or a list of such results."
    )


def select_contract_source(embedders: OneOrMoreEmbedders | Contract) -> Embedder | EmbeddingSpec:
    """Return the embedder, or the bare contract as a spec, that defines the contract of a new index."""
    if isinstance(embedders, Contract):
        return EmbeddingSpec(embedders)
    return to_embedder_list(embedders)[0]


def match_embedders(state: IndexState, embedders: Sequence[Embedder]) -> list[VectorBinding]:
    """Pair each named vector with the embedders whose contract it accepts.

    If there is no such pair, pair each named vector with the embedders that it was truncated from, truncated to its
    dimension.

    Returns:
        The pairs, those of the active vector first.
    """
    exact_matches = []
    for named_vector in state.named_vectors:
        for embedder in embedders:
            if embedder.contract in named_vector.accepted_contracts:
                exact_matches.append(VectorBinding(named_vector, embedder))
    if exact_matches:
        return exact_matches

    truncated_matches = []
    for named_vector in state.named_vectors:
        for embedder in embedders:
            if named_vector.accepts_source_contract(embedder.contract):
                truncated_matches.append(
                    VectorBinding(named_vector, embedder.truncate(named_vector.contract.dimension))
                )
    return truncated_matches


def can_derive_vector(embedder: Embedder, named_vector: NamedVector) -> bool:
    """Return whether truncating the output of `embedder` gives a contract that `named_vector` accepts."""
    return can_derive_from_contract(named_vector, embedder.contract)


def reload_for_index(embedder: Embedder, state: IndexState) -> Embedder:
    """Reload `embedder` with the index's runtime and dtype if either was loaded as "auto".

    Returns:
        The reloaded embedder, or `embedder` itself if it is remote, fully specified or a different model.
    """
    if embedder.bundle is None or embedder.reload_options is None:
        return embedder

    dimension = embedder.contract.dimension
    for contract in state.accepted_contracts:
        if embedder.contract.is_same_model(replace(contract, dimension=dimension)):
            return load_matching_contract(embedder.bundle, state.accepted_contracts, embedder.reload_options)
    return embedder


def find_recorded_bundle(named_vector: NamedVector) -> Path | None:
    """Return the bundle path that the index records for `named_vector`, if a bundle exists there."""
    if named_vector.bundle and is_bundle_directory(Path(named_vector.bundle)):
        return Path(named_vector.bundle)
    return None


def load_recorded_bundle(named_vector: NamedVector, options: LoadOptions = DEFAULT_LOAD_OPTIONS) -> Embedder:
    """Load the bundle at the path that the index records for `named_vector`.

    Args:
        named_vector: The vector whose accepted contracts decide a runtime or dtype of "auto".
        options: The runtime, dtype and dimension. The dimension defaults to that of `named_vector`.

    Returns:
        The embedder. The caller must still check that `named_vector` accepts its contract.

    Raises:
        InputError: If no path is recorded, or there is no bundle at that path.
    """
    path = find_recorded_bundle(named_vector)
    if path is None:
        if named_vector.bundle:
            reason = f"its bundle of {named_vector.model} is not at {named_vector.bundle}"
        else:
            reason = "it has no recorded bundle"
        raise InputError(f"the index needs a model, but {reason}. Pass {format_parameter('embedder')} to provide one.")

    bundle = Bundle.open(path)
    dimension = options.dim or min(named_vector.contract.dimension, bundle.dimension)
    return load_matching_contract(bundle, named_vector.accepted_contracts, replace(options, dim=dimension))
