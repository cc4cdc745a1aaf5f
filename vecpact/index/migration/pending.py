"""Pending points: those that lack one of the named vectors of a migration.

An upsert that contains only one vector erases the other, and `update_vectors` never creates a point. The pending points
are therefore a durable work queue. A backfill that was killed needs no journal, and resumes with the points that are
still pending.
"""

from vecpact.index.filters import Filter, all_of, any_of, has_vector, none_of
from vecpact.index.named_vector import NamedVector
from vecpact.index.state import IndexState
from vecpact.index.stores.base import Store


def build_pending_filter(state: IndexState, named_vector: NamedVector) -> Filter:
    """Return a filter for the points that lack `named_vector`.

    A point that has neither content nor the index's other vector is excluded, because it loses nothing in a migration.
    """
    has_other_vectors = [has_vector(other.name) for other in _list_other_vectors(state, named_vector)]
    return all_of(none_of(has_vector(named_vector.name)), any_of(*has_other_vectors, state.schema.content_filter))


def count_pending_points(store: Store, state: IndexState, named_vector: NamedVector) -> int:
    """Count the points that lack `named_vector`."""
    return store.count_points(build_pending_filter(state, named_vector))


def count_pending_by_vector(store: Store, state: IndexState) -> list[int]:
    """Count the pending points of each of `state.named_vectors`, the active vector first."""
    return [count_pending_points(store, state, named_vector) for named_vector in state.named_vectors]


def find_source_vector(state: IndexState, named_vector: NamedVector) -> NamedVector | None:
    """Return the stored vector from which `named_vector` can be derived without a model, if there is one."""
    for other in _list_other_vectors(state, named_vector):
        if named_vector.is_derivable_from(other):
            return other
    return None


def _list_other_vectors(state: IndexState, named_vector: NamedVector) -> list[NamedVector]:
    return [other for other in state.named_vectors if other.name != named_vector.name]
