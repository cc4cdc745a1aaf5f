"""The objects that an operation on an open index needs."""

from dataclasses import dataclass
from typing import Self

from vecpact.index.handle import IndexHandle
from vecpact.index.resolver import EmbedderResolver
from vecpact.index.state import IndexState
from vecpact.index.state_repository import StateRepository
from vecpact.index.stores.base import Store


@dataclass(frozen=True)
class IndexContext:
    """The store, the state repository and the embedder resolver of one open index.

    Attributes:
        handle: The store and its state repository.
        resolver: Selects the embedder for each named vector.
    """

    handle: IndexHandle
    resolver: EmbedderResolver

    @classmethod
    def from_handle(cls, handle: IndexHandle) -> Self:
        """Create a context whose resolver has no embedders yet."""
        return cls(handle, EmbedderResolver(handle.states))

    @property
    def store(self) -> Store:
        """The store that reads and writes points."""
        return self.handle.store

    @property
    def states(self) -> StateRepository:
        """The repository that caches and updates the index state."""
        return self.handle.states

    @property
    def state(self) -> IndexState:
        """The cached index state."""
        return self.handle.state
