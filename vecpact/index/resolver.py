"""Selection of the embedder that serves each named vector of an index."""

import logging
import threading
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from vecpact.contract.errors import ContractMismatch, InputError, VecpactError
from vecpact.contract.fingerprint import Contract
from vecpact.data.chunking import Chunker
from vecpact.index.matching import (
    OneOrMoreEmbedders,
    VectorBinding,
    can_derive_vector,
    find_recorded_bundle,
    load_recorded_bundle,
    match_embedders,
    reload_for_index,
    to_embedder_list,
)
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState, Phase
from vecpact.index.state_repository import StateRepository
from vecpact.index.validation import build_index_mismatch_error, find_named_vector
from vecpact.serving.embedder import Embedder

logger = logging.getLogger("vecpact")


@dataclass(frozen=True)
class _FallbackKey:
    """Everything that the result of loading a fallback embedder depends on."""

    bundle_path: str | None
    bundle_file_versions: list[tuple[str, int]]
    accepted_contracts: list[Contract]
    loaded_embedders: list[Embedder]


@dataclass(frozen=True)
class _CachedFallback:
    """The result of loading a fallback embedder. A failure is cached too, and is retried when `key` changes."""

    key: _FallbackKey
    result: Embedder | VecpactError


class EmbedderResolver:
    """Selects the embedder for each named vector, and verifies it against the vector's probes before its first use.

    An embedder that the caller provided is preferred. The fallback is a truncation of an embedder that is already
    loaded, and then the bundle at the path that the index records.

    Attributes:
        states: The state repository of the index.
        provided_embedders: The embedders that the caller provided, the most recent first.
    """

    def __init__(self, states: StateRepository) -> None:
        self.states = states
        self.provided_embedders: list[Embedder] = []
        self._index_id = states.state.id
        self._fallbacks: dict[str, _CachedFallback] = {}  # by vector name
        self._fallback_lock = threading.Lock()
        # Maps a vector name and a verified embedder to that embedder as it is bound to the vector.
        self._verified_embedders: dict[tuple[str, Embedder], Embedder] = {}
        self._chunkers: dict[Embedder, Chunker] = {}

    def add_embedders(self, embedders: OneOrMoreEmbedders) -> None:
        """Register embedders without checking them, for a named vector that a migration may add later."""
        self.provided_embedders = [*to_embedder_list(embedders), *self.provided_embedders]

    def attach_embedders(self, embedders: OneOrMoreEmbedders | Contract, *, low_latency: bool = False) -> None:
        """Register embedders, of which the index must accept at least one.

        Args:
            embedders: The embedders, or the bare contract of a client that computes its own vectors.
            low_latency: Verify the probes on the runtime's low-latency path, which single queries use.

        Raises:
            ContractMismatch: If the index accepts none of the contracts.
            ParityError: If an accepted embedder does not reproduce the index's probes.
        """
        state = self.states.state
        if isinstance(embedders, Contract):
            find_named_vector(state, embedders, self.states.location)
            return

        candidates = to_embedder_list(embedders)
        if not match_embedders(state, candidates):
            candidates = [reload_for_index(embedder, state) for embedder in candidates]
        bindings = match_embedders(state, candidates)
        if not bindings:
            raise build_index_mismatch_error(state, candidates[0], self.states.location)

        for named_vector, embedder in bindings:
            self._verify_embedder(named_vector, embedder, low_latency)
        truncated_embedders = [embedder for _, embedder in bindings if embedder not in candidates]
        self.add_embedders([*candidates, *truncated_embedders])

        if bindings[0].named_vector is state.active:
            self._record_active_embedder(state, bindings[0].embedder)

    def get_embedder(self, state: IndexState, named_vector: NamedVector, *, low_latency: bool = False) -> Embedder:
        """Return a verified embedder for `named_vector`, loading one if necessary.

        Args:
            state: The state that `named_vector` belongs to.
            named_vector: The vector to compute.
            low_latency: Verify the probes on the runtime's low-latency path, which single queries use.

        Raises:
            ContractMismatch: If this client has embedders, but `named_vector` accepts none of them.
            InputError: If this client has no embedder, and the recorded bundle is missing.
            ParityError: If the embedder does not reproduce the probes of `named_vector`.
        """
        for embedder in self.provided_embedders:
            if embedder.contract in named_vector.accepted_contracts:
                return self._verify_embedder(named_vector, embedder, low_latency)

        # A revoked certificate or a replaced index must be reported, not hidden by a switch to the recorded bundle.
        is_revoked = any(
            (named_vector.name, embedder) in self._verified_embedders for embedder in self.provided_embedders
        )
        if self.provided_embedders and (is_revoked or state.id != self._index_id):
            raise build_index_mismatch_error(state, self.provided_embedders[0], self.states.location)

        return self._verify_embedder(named_vector, self._get_fallback(state, named_vector), low_latency)

    def find_embedder(self, state: IndexState, named_vector: NamedVector) -> Embedder | None:
        """Return a verified embedder for `named_vector`, or None if this client has none and cannot load one."""
        try:
            return self.get_embedder(state, named_vector)
        except ContractMismatch, InputError:
            return None

    def get_query_embedder(self, state: IndexState) -> VectorBinding:
        """Return the named vector to search and the embedder for its queries.

        This is normally the active vector. A client that cannot compute it after a cutover or a rollback keeps
        searching the inactive vector until the migration drops that.
        """
        try:
            return VectorBinding(state.active, self.get_embedder(state, state.active, low_latency=True))
        except VecpactError:
            if state.phase != Phase.BACKFILLING:
                for inactive_vector in state.named_vectors[1:]:
                    if embedder := self.find_embedder(state, inactive_vector):
                        return VectorBinding(inactive_vector, embedder)
            raise

    def get_write_embedder(self, state: IndexState, named_vector: NamedVector) -> Embedder:
        """Return the result of `get_embedder`, or raise ParityError if its dtype failed the precision check."""
        embedder = self.get_embedder(state, named_vector)
        embedder.check_precision()
        return embedder

    def get_write_embedders(self, state: IndexState) -> list[VectorBinding]:
        """Return the bindings for a write: the active vector, then the inactive one if this client can compute it."""
        inactive_bindings = []
        for inactive_vector in state.named_vectors[1:]:
            embedder = self.find_embedder(state, inactive_vector)
            if embedder is not None and not embedder.precision_failure:
                inactive_bindings.append(VectorBinding(inactive_vector, embedder))
        return [VectorBinding(state.active, self.get_write_embedder(state, state.active)), *inactive_bindings]

    def get_chunker(self, embedder: Embedder) -> Chunker:
        """Return the cached chunker for the tokenizer of `embedder` and the chunk size of the index."""
        if embedder not in self._chunkers:
            self._chunkers[embedder] = Chunker(embedder.preprocessor, self.states.state.chunk_tokens)
        return self._chunkers[embedder]

    def _record_active_embedder(self, state: IndexState, embedder: Embedder) -> None:
        """Store the probes and the bundle path of `embedder` in an index that lacks probes or has lost its bundle."""
        is_bundle_lost = self.states.is_directory and find_recorded_bundle(state.active) is None
        can_restore_bundle = is_bundle_lost and embedder.bundle is not None
        if state.active.spec.probes and not can_restore_bundle:
            return

        def record_embedder(current_state: IndexState) -> IndexState:
            if current_state.vector_names != state.vector_names:
                return current_state
            return replace(current_state, active=current_state.active.record_embedder(embedder))

        try:
            self.states.update_state(record_embedder)
        except VecpactError as error:  # The API key may be read-only.
            logger.warning("the probes of this model could not be recorded in the index: %s", error)

    def _verify_embedder(self, named_vector: NamedVector, embedder: Embedder, low_latency: bool) -> Embedder:
        """Verify the probes of `named_vector` once, and return `embedder` bound to the vector's accepted contracts."""
        key = (named_vector.name, embedder)
        if key not in self._verified_embedders:
            bound_embedder = embedder.with_accepted_contracts(partial(self._list_accepted_contracts, named_vector.name))
            probes = named_vector.spec.short_probes or embedder.spec.short_probes
            reference_dtype = named_vector.get_probe_dtype(embedder.contract)
            bound_embedder.verify_probes(probes, reference_dtype, low_latency=low_latency)
            self._verified_embedders[key] = bound_embedder
        return self._verified_embedders[key]

    def _list_accepted_contracts(self, vector_name: str, should_refresh: bool) -> list[Contract]:
        state = self.states.refresh() if should_refresh else self.states.state
        for named_vector in state.named_vectors:
            if named_vector.name == vector_name:
                return list(named_vector.accepted_contracts)
        return []

    def _get_fallback(self, state: IndexState, named_vector: NamedVector) -> Embedder:
        """Return an embedder for a vector that accepts none of the provided ones, or raise the reason for none."""
        with self._fallback_lock:
            result = self._load_fallback_cached(named_vector)

        if isinstance(result, Embedder):
            if result.contract in named_vector.accepted_contracts:
                return result
            raise build_index_mismatch_error(state, result, self.states.location, named_vector)
        if self.provided_embedders:
            raise build_index_mismatch_error(state, self.provided_embedders[0], self.states.location, named_vector)
        raise result.with_traceback(None)  # The error is cached, so its traceback would grow with each call.

    def _load_fallback_cached(self, named_vector: NamedVector) -> Embedder | VecpactError:
        cached = self._fallbacks.get(named_vector.name)
        if cached and isinstance(cached.result, Embedder) and cached.result.contract in named_vector.accepted_contracts:
            return cached.result

        key = _FallbackKey(
            bundle_path=named_vector.bundle,
            bundle_file_versions=_list_file_versions(named_vector.bundle),
            accepted_contracts=named_vector.accepted_contracts,
            loaded_embedders=self._list_loaded_embedders(named_vector),
        )
        if cached is None or cached.key != key:
            cached = _CachedFallback(key, self._load_fallback(named_vector))
            self._fallbacks[named_vector.name] = cached
        return cached.result

    def _load_fallback(self, named_vector: NamedVector) -> Embedder | VecpactError:
        for embedder in self._list_loaded_embedders(named_vector):
            if can_derive_vector(embedder, named_vector):
                return embedder.truncate(named_vector.contract.dimension)
        try:
            return load_recorded_bundle(named_vector)
        except VecpactError as error:
            return error

    def _list_loaded_embedders(self, excluded_vector: NamedVector) -> list[Embedder]:
        """Return the provided embedders, and the fallbacks of every vector except `excluded_vector`."""
        embedders = list(self.provided_embedders)
        for vector_name, cached in self._fallbacks.items():
            if vector_name != excluded_vector.name and isinstance(cached.result, Embedder):
                embedders.append(cached.result)
        return embedders


def _list_file_versions(directory: str | None) -> list[tuple[str, int]]:
    """Return the name and change time of each file, or an empty list if the directory cannot be read."""
    if directory is None:
        return []
    try:
        return sorted((path.name, path.stat().st_ctime_ns) for path in Path(directory).iterdir())
    except OSError:
        return []
