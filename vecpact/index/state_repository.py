"""Cached reads and locked updates of an index's state."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import override

from vecpact.contract.errors import UnavailableError, VecpactError
from vecpact.contract.json_types import JsonObject
from vecpact.index.named_vector import VECTOR_NAME_PREFIX
from vecpact.index.state import STATE_KEY, IndexState
from vecpact.index.stores.base import Store


class StateRepository(ABC):
    """The source of an index's state. Threads can share it.

    Attributes:
        location: The index's location, as a command would name it.
        is_directory: Whether the state is stored in an index directory.
    """

    location: str
    is_directory: bool

    @property
    @abstractmethod
    def state(self) -> IndexState:
        """The state as it was at most its `refresh_seconds` ago."""

    @abstractmethod
    def refresh(self) -> IndexState:
        """Return the current state, bypassing the cache."""

    @abstractmethod
    def update_state(self, edit: Callable[[IndexState], IndexState]) -> IndexState:
        """Replace the state while holding the index's lock.

        Args:
            edit: Maps the current state to the new one. If it returns its argument, nothing is written.

        Returns:
            The state after the update.
        """

    @property
    def base_directory(self) -> Path:
        """The directory to which the ids of files are relative."""
        return Path(self.state.base_directory or Path(self.location).resolve().parent)

    def retry_on_state_change[T](self, action: Callable[[IndexState], T], *, is_write: bool = False) -> T:
        """Call `action` with the state, and call it again if a migration changed the named vectors meanwhile.

        Args:
            action: The operation. It must be safe to repeat.
            is_write: Also repeat an action that succeeded, because it may have left out a new vector. Otherwise, the
                action is repeated only if it raised VecpactError.

        Returns:
            The result of the last call.
        """
        while True:
            state = self.state
            try:
                result = action(state)
                if not is_write or not self._has_other_vectors_than(state):
                    return result
            except UnavailableError:
                raise
            except VecpactError:
                if not self._has_other_vectors_than(state):
                    raise

    def _has_other_vectors_than(self, state: IndexState) -> bool:
        return self.refresh().vector_names != state.vector_names


@dataclass(frozen=True, slots=True)
class _CachedState:
    read_started_at: float  # a value of time.monotonic()
    metadata: JsonObject
    state: IndexState


class StoredStateRepository(StateRepository):
    """The state in a store's metadata. It is parsed again only when the metadata has changed."""

    def __init__(self, store: Store) -> None:
        self.location = store.location
        self.is_directory = store.is_directory
        self._store = store
        self._cached: _CachedState | None = None

    @property
    @override
    def state(self) -> IndexState:
        cached = self._cached
        if cached is not None and self._is_fresh(cached):
            return cached.state
        return self.refresh()

    @override
    def refresh(self) -> IndexState:
        started_at = time.monotonic()
        previous = self._cached
        metadata = self._store.read_metadata()
        if previous is not None and previous.metadata == metadata:
            state = previous.state
        else:
            state = IndexState.from_metadata(metadata, self.location)

        latest = self._cached  # another thread may have cached a newer state meanwhile
        if latest is None or latest.read_started_at <= started_at:
            self._cached = _CachedState(started_at, metadata, state)
        return state

    @override
    def update_state(self, edit: Callable[[IndexState], IndexState]) -> IndexState:
        with self._store.lock():
            current_state = self.refresh()
            new_state = edit(current_state)
            if new_state is not current_state:
                self._store.write_metadata({STATE_KEY: new_state.to_json()})
        return self.refresh()

    def _is_fresh(self, cached: _CachedState) -> bool:
        if self.is_directory:  # the store keeps its metadata in memory, and replaces the object when it writes
            return cached.metadata is self._store.read_metadata()

        # If an alias moves, Qdrant refuses a vector name that contains the old fingerprint. An adopted vector has no
        # such name, so its state is read for every call.
        if self._store.follows_alias and not cached.state.active.name.startswith(VECTOR_NAME_PREFIX):
            return False
        return time.monotonic() - cached.read_started_at < cached.state.refresh_seconds


class FixedStateRepository(StateRepository):
    """A constant state that needs no store.

    Adoption checks a collection against a state that is not stored yet. A worker that only embeds receives the state
    with its job.

    Args:
        state: The state to return.
        location: The index's location, for messages.
        base_directory: Overrides the base directory, for a worker whose host does not have the index directory.
    """

    def __init__(self, state: IndexState, location: str, base_directory: Path | None = None) -> None:
        self.location = location
        self.is_directory = False
        self._state = state
        self._base_directory = base_directory

    @property
    @override
    def state(self) -> IndexState:
        return self._state

    @property
    @override
    def base_directory(self) -> Path:
        return self._base_directory or super().base_directory

    @override
    def refresh(self) -> IndexState:
        return self._state

    @override
    def update_state(self, edit: Callable[[IndexState], IndexState]) -> IndexState:
        raise VecpactError(f"the state of {self.location} cannot be updated, because it was not read from the index")
