"""An open index: its store together with its state, and the functions that open and create one."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from vecpact.contract.errors import NotFoundError, VecpactError
from vecpact.contract.vectors import Vectors
from vecpact.index import payload_keys
from vecpact.index.filters import Filter, all_of, has_vector
from vecpact.index.location import DirectoryLocation, Location, parse_location
from vecpact.index.points import Point
from vecpact.index.state import IndexState
from vecpact.index.state_repository import StateRepository, StoredStateRepository
from vecpact.index.stores.base import PayloadFields, ScoredPoint, Store
from vecpact.index.stores.edge import EdgeStore
from vecpact.index.stores.edge_files import read_state_file
from vecpact.index.stores.factory import close_on_error, create_server_store
from vecpact.index.stores.options import CollectionOptions

if TYPE_CHECKING:
    from vecpact.index.stores.server import ServerStore


class IndexHandle:
    """The store and the state repository of one index, with the point operations that depend on the state.

    Attributes:
        store: Reads and writes points.
        states: Reads and updates the state. By default, it is the state in the store's metadata.
    """

    def __init__(self, store: Store, states: StateRepository | None = None) -> None:
        self.store = store
        self.states = states or StoredStateRepository(store)

    @property
    def location(self) -> str:
        """The index's location, as a command would name it."""
        return self.store.location

    @property
    def state(self) -> IndexState:
        """The state as it was at most its `refresh_seconds` ago."""
        return self.states.state

    def upsert_points(self, points: Sequence[Point]) -> None:
        """Store points, after checking their vector names against the current state.

        Qdrant logs an upsert that it refuses for an unknown vector name, and replays it without that vector after a
        restart. Such a request must therefore never be sent.

        Raises:
            VecpactError: If a point lacks the active vector, or has one that the index does not have.
        """
        state = self.states.refresh()
        active_name = state.active.name
        known_names = set(state.vector_names)
        if not all(active_name in point.vectors and point.vectors.keys() <= known_names for point in points):
            raise VecpactError(f"the named vectors of {self.location} changed during a write. Repeat the write.")
        self.store.upsert_points(points)

    def iter_document_chunks(
        self, document_ids: Sequence[str], fields: PayloadFields, vector_names: Sequence[str] = ()
    ) -> Iterator[Point]:
        """Iterate over those chunks of the documents that have the active vector."""
        state = self.state
        filter = all_of(state.schema.build_document_filter(document_ids), has_vector(state.active.name))
        return self.store.iter_points(filter, fields, vector_names)

    def query_points(
        self, vector_name: str, vector: Vectors, limit: int, filter: Filter | None, fields: Sequence[str] = ()
    ) -> list[ScoredPoint]:
        """Return the points that are nearest to `vector`, best first.

        Args:
            vector_name: The named vector to search.
            vector: The query vector.
            limit: The maximum number of points.
            filter: The condition that the points must satisfy.
            fields: The payload fields to return. By default, all except the bytes of a media file.
        """
        excluded_fields = []
        if not fields and self.state.schema.is_managed:
            excluded_fields.append(payload_keys.MEDIA_DATA)
        return self.store.query_points(vector_name, vector, limit, filter, fields, excluded_fields)

    def close(self) -> None:
        """Close the store."""
        self.store.close()


def open_handle(location: Location) -> IndexHandle:
    """Open an existing index.

    Raises:
        NotFoundError: If there is no index at `location`.
        InputError: If the index is damaged, or the collection has no contract.
        ContractMismatch: If the collection's vector does not have the parameters that its contract needs.
    """
    parsed_location = parse_location(location)
    if isinstance(parsed_location, DirectoryLocation):
        return IndexHandle(EdgeStore(parsed_location.path.absolute()))

    store = create_server_store(parsed_location)
    with close_on_error(store):
        handle = IndexHandle(store)
        store.admin.check_vector(handle.state.active)
    return handle


def create_handle(location: Location, state: IndexState, options: CollectionOptions) -> IndexHandle:
    """Create an index with `state`, and open it. On a server, this follows the rules of `create_collection`.

    Raises:
        AlreadyExistsError: If `location` is already an index directory.
        InputError: If `location` is another directory that is not empty, or `options` do not apply to a directory.
    """
    parsed_location = parse_location(location)
    if isinstance(parsed_location, DirectoryLocation):
        return IndexHandle(EdgeStore(parsed_location.path.absolute(), state, options))

    store = create_server_store(parsed_location)
    with close_on_error(store):
        return create_collection(store, state, options)


def create_collection(
    store: ServerStore,
    state: IndexState,
    options: CollectionOptions,
    client_arguments: Mapping[str, object] | None = None,
) -> IndexHandle:
    """Create the store's collection unless it exists, and open it.

    The state is part of the create request, so exactly one of several concurrent callers sets it. The others get a
    handle with that caller's state, and must compare it with their own.

    Args:
        store: The store of the collection.
        state: The initial state.
        options: How Qdrant stores the collection.
        client_arguments: Further arguments for `QdrantClient.create_collection`.
    """
    store.admin.create_collection(state.with_server_defaults(), options, client_arguments or {})

    handle = IndexHandle(store)
    store.admin.check_vector(handle.state.active)
    if state.schema.is_managed and handle.state.schema.is_managed:
        store.admin.create_payload_indexes(options)
    return handle


def read_state(location: Location) -> IndexState:
    """Read the state of an index, without taking a lock or writing anything.

    Raises:
        NotFoundError: If there is no index at `location`.
    """
    parsed_location = parse_location(location)
    if isinstance(parsed_location, DirectoryLocation):
        return IndexState.from_metadata(read_state_file(parsed_location.path), str(location))

    with closing(open_handle(location)) as handle:
        return handle.state


def find_state(location: Location) -> IndexState | None:
    """Read the state of an index, or return None if there is no index at `location`."""
    try:
        return read_state(location)
    except NotFoundError:
        return None
