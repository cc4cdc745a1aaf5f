"""A collection's contract and vectors, as one caller read them."""

from vecpact.contract.errors import Refused, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.index.collection_metadata import get_dense_vectors
from vecpact.index.state import IndexState
from vecpact.proxy.vector_names import VectorNames


class CollectionView:
    """What the guard knows about a collection.

    Args:
        name: The name or alias that the caller used.
        description: Qdrant's collection info.
        state: The state in that info, or None if the collection has no contract.
        allows_unguarded: Whether the operator allows a collection with this name to have no contract.

    Attributes:
        is_exempt: Whether requests are forwarded without any check.
        dense_vectors: The parameters of each dense vector, by upstream name.
        sparse_names: The names of the sparse vectors.
        names: Translates vector names.
        text_keys: The top-level payload keys on which the embedded text depends.
    """

    def __init__(self, name: str, description: JsonObject, state: IndexState | None, *, allows_unguarded: bool) -> None:
        self.name = name
        self.state = state
        self.is_exempt = state is None and allows_unguarded
        self.dense_vectors = get_dense_vectors(description)
        self.sparse_names = frozenset(description["config"]["params"].get("sparse_vectors") or ())
        self.names = VectorNames(state, self.sparse_names.union(self.dense_vectors))
        self.text_keys: frozenset[str] = frozenset() if state is None else state.schema.text_keys

    @property
    def client_dimension(self) -> int:
        """The length of the vectors that clients send. A migration to a smaller dimension does not change it."""
        state = self.require_state()
        size = state.get_client_vector().size
        return size if size in state.active.source_dimensions else state.active.contract.dimension

    @property
    def client_distance(self) -> str | None:
        """The distance to show in collection info, or None if that info is forwarded as it is."""
        if self.state is None or self.names.is_identity:
            return None
        return self.state.get_client_vector().distance

    def require_state(self) -> IndexState:
        """Return the state, or raise Refused if the collection has no contract."""
        if self.state is None:
            raise Refused(
                f"the collection {format_value(self.name)} has no contract. Add one with `vecpact adopt`, or exempt it "
                f"with the proxy's {format_parameter('allow_unguarded')}."
            )
        return self.state

    def has_same_vectors(self, other: CollectionView) -> bool:
        """Return whether a request that was guarded for this view would be guarded in the same way for `other`."""
        if self.dense_vectors.keys() != other.dense_vectors.keys() or self.sparse_names != other.sparse_names:
            return False
        if self.state is None or other.state is None:
            return self.state is other.state
        return (
            self.state.id == other.state.id
            and self.state.phase == other.state.phase
            and self.state.vector_names == other.state.vector_names
            and self.state.accepted_contracts == other.state.accepted_contracts
        )
