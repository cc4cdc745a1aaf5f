"""The progress of a migration, and detection of clients that write only one of its vectors."""

import time
from dataclasses import dataclass
from itertools import permutations

from vecpact.contract.json_types import JsonObject
from vecpact.index.filters import has_vector, none_of
from vecpact.index.handle import IndexHandle
from vecpact.index.migration.pending import count_pending_by_vector
from vecpact.index.points import PointId
from vecpact.index.state import IndexState, Phase
from vecpact.index.stores.base import Store

# Rewriting a point that is already pending does not change the pending count, so versions are compared as well.
_MAX_WATCHED_POINTS = 10_000


@dataclass(frozen=True)
class MigrationStatus:
    """The progress of a migration.

    Attributes:
        phase: The migration's phase, which is "steady" if no migration is in progress.
        active: The fingerprint of the vector that searches use.
        inactive: The fingerprint of the other vector, if there is one.
        points: The number of points in the index.
        without_active: The number of points that lack the active vector. Searches do not find them.
        without_inactive: The number of points that lack the inactive vector.
        arriving: Whether a write that lacked one of the vectors arrived while the status was being measured.
        late_write: The ISO 8601 time at which a backfill last found such a write, if it has found one.
    """

    phase: Phase
    active: str
    inactive: str | None
    points: int
    without_active: int
    without_inactive: int
    arriving: bool
    late_write: str | None

    def to_json(self) -> JsonObject:
        """Return the status as JSON."""
        return {
            "phase": self.phase.value,
            "active": self.active,
            "inactive": self.inactive,
            "points": self.points,
            "without_active": self.without_active,
            "without_inactive": self.without_inactive,
            "arriving": self.arriving,
            "late_write": self.late_write,
        }


def measure_status(handle: IndexHandle) -> MigrationStatus:
    """Read the pending points twice, one refresh interval apart during a migration, and compare the two readings."""
    store = handle.store
    initial_state = handle.states.refresh()
    initial_counts = count_pending_by_vector(store, initial_state)
    initial_versions = _read_pending_versions(store, initial_state, initial_counts)

    if initial_state.inactive is not None:
        time.sleep(initial_state.refresh_seconds)

    state = handle.states.refresh()
    counts = count_pending_by_vector(store, state)
    has_incomplete_writes = state.last_incomplete_write_at != initial_state.last_incomplete_write_at
    if state.vector_names == initial_state.vector_names:
        versions = _read_pending_versions(store, state, counts)
        if sum(counts) > sum(initial_counts) or _has_new_version(initial_versions, versions):
            has_incomplete_writes = True

    return MigrationStatus(
        phase=state.phase,
        active=state.active.contract.fingerprint,
        inactive=state.inactive.contract.fingerprint if state.inactive else None,
        points=store.count_points(),
        without_active=counts[0],
        without_inactive=sum(counts[1:]),
        arriving=has_incomplete_writes,
        late_write=state.last_incomplete_write_at,
    )


def _read_pending_versions(store: Store, state: IndexState, pending_counts: list[int]) -> dict[PointId, object]:
    """Return the versions of the points that have one of a migration's vectors and lack the other."""
    pending_count_by_name = dict(zip(state.vector_names, pending_counts, strict=True))
    versions: dict[PointId, object] = {}
    for missing_vector, present_vector in permutations(state.named_vectors, 2):
        if pending_count_by_name[missing_vector.name]:
            lacks_vector = none_of(has_vector(missing_vector.name))
            versions |= store.read_versions(
                present_vector, lacks_vector, _MAX_WATCHED_POINTS, state.schema.version_fields
            )
    return versions


def _has_new_version(initial_versions: dict[PointId, object], versions: dict[PointId, object]) -> bool:
    # If the first reading reached the limit, a point that is only in the second one may have been pending already.
    is_initial_complete = len(initial_versions) < _MAX_WATCHED_POINTS
    for point_id, version in versions.items():
        if point_id in initial_versions:
            if initial_versions[point_id] != version:
                return True
        elif is_initial_complete:
            return True
    return False
