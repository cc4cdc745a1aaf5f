"""The mapping between the vector name that a collection's clients know and its named vectors in Qdrant."""

from collections.abc import Container

from vecpact.index.named_vector import VECTOR_NAME_PREFIX
from vecpact.index.state import IndexState

UNNAMED_VECTOR = ""
_RESERVED_PREFIX = f"{VECTOR_NAME_PREFIX}-"


def is_reserved_name(vector_name: str) -> bool:
    """Return whether this name has the form of those that vecpact gives to its vectors."""
    return vector_name.startswith(_RESERVED_PREFIX)


class VectorNames:
    """Translates the vector names of one collection. Without a contract, every name stays as it is.

    Args:
        state: The collection's state, or None if it has no contract.
        existing_names: The names of all vectors that the collection has in Qdrant.

    Attributes:
        client_name: The name under which clients know the guarded vector, or None without a contract.
        is_identity: Whether responses keep Qdrant's names. That is so for a collection that `Guard` or `Index`
            created, because its clients know those names.
    """

    def __init__(self, state: IndexState | None, existing_names: Container[str]) -> None:
        self.client_name: str | None = None
        self.is_identity = True
        self._upstream_names: list[str] = []  # the active one first
        self._guarded_names: set[str] = set()
        if state is None:
            return

        self.client_name = state.get_client_vector().name
        self.is_identity = is_reserved_name(self.client_name)
        self._upstream_names = state.vector_names
        self._guarded_names = {self.client_name, *state.vector_names}
        if state.inactive is not None:  # while it is being dropped, it is not among `vector_names`
            self._guarded_names.add(state.inactive.name)
        if self.is_identity and UNNAMED_VECTOR not in existing_names:
            self._guarded_names.add(UNNAMED_VECTOR)

    def is_guarded(self, name: str) -> bool:
        """Return whether a client that sends this name means the vector that the contract covers."""
        if name in self._guarded_names:
            return True
        return self.client_name is not None and is_reserved_name(name)

    def to_upstream(self, name: str) -> str:
        """Return the name of the vector to read for a client that sends `name`."""
        if not self.is_guarded(name) or (self.is_identity and name in self._upstream_names):
            return name
        return self._upstream_names[0]

    def to_all_upstream(self, name: str) -> list[str]:
        """Return the names of all vectors that `name` stands for, which are two during a migration."""
        return list(self._upstream_names) if self.is_guarded(name) else [name]

    def to_client(self, upstream_name: str) -> str | None:
        """Return the name of a vector in a response, or None if clients must not see that vector."""
        if self.is_identity or not self.is_guarded(upstream_name):
            return upstream_name
        return self.client_name if upstream_name == self._upstream_names[0] else None
