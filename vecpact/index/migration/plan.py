"""An estimate of a migration's duration and size, and a list of its blockers. Nothing here writes to the index."""

import time
from dataclasses import dataclass, replace

from vecpact.contract.diff import Difference
from vecpact.contract.json_types import JsonObject
from vecpact.index.context import IndexContext
from vecpact.index.embedding import embed_inputs
from vecpact.index.embedding_inputs import select_embeddable_points
from vecpact.index.migration.backfill import BackfillMethod
from vecpact.index.migration.blockers import find_blockers, find_unreadable_media
from vecpact.index.migration.pending import count_pending_points, find_source_vector
from vecpact.index.migration.target import MigrationTarget
from vecpact.index.named_vector import NamedVector
from vecpact.index.payload import PayloadSchema
from vecpact.index.state import Phase
from vecpact.serving.embedder import Embedder

_DERIVED_POINTS_PER_SECOND = 4000  # approximately the rate that docs/performance.md reports
_TIMING_SAMPLE_SIZE = 32
_WARM_UP_POINT_COUNT = 4


@dataclass(frozen=True)
class MigrationPlan:
    """What a migration would change, and what it would cost.

    Attributes:
        fingerprint: The fingerprint of the new contract.
        storage: The dtype in which the new vectors are stored.
        differences: The fields in which the new contract differs from the old one.
        method: "derive" if the new vectors are computed from the stored ones, or "embed" if they need the model.
        points: The number of points that still need the new vector.
        seconds: The estimated duration of the backfill, without the time that Qdrant needs to build its search index.
        bytes_added: The size of the new vectors.
        bytes_freed: The size of the old vectors, which `Migration.finish` drops.
        blockers: A message for each condition that prevents the migration from completing.
    """

    fingerprint: str
    storage: str
    differences: list[Difference]
    method: BackfillMethod
    points: int
    seconds: float
    bytes_added: int
    bytes_freed: int
    blockers: list[str]

    def to_json(self) -> JsonObject:
        """Return the plan as JSON."""
        return {
            "fingerprint": self.fingerprint,
            "storage": self.storage,
            "differences": [difference.to_json() for difference in self.differences],
            "method": self.method.value,
            "points": self.points,
            "seconds": self.seconds,
            "bytes_added": self.bytes_added,
            "bytes_freed": self.bytes_freed,
            "blockers": self.blockers,
        }


def build_plan(
    context: IndexContext, old_vector: NamedVector, target: MigrationTarget, progress: bool
) -> MigrationPlan:
    """Plan the migration from `old_vector` to `target`, which may or may not have started."""
    new_vector = target.named_vector
    total_count = context.store.count_points()
    state = replace(context.state, active=old_vector, inactive=new_vector, phase=Phase.BACKFILLING)
    pending_count = count_pending_points(context.store, state, new_vector)
    method = BackfillMethod.DERIVE if find_source_vector(state, new_vector) else BackfillMethod.EMBED

    seconds = pending_count / _DERIVED_POINTS_PER_SECOND
    if method is BackfillMethod.EMBED and target.embedder is not None:
        seconds_per_point = _measure_seconds_per_point(context, state.schema, target.embedder)
        if seconds_per_point is not None:
            seconds = pending_count * seconds_per_point

    blockers = find_blockers(context, state, new_vector, target.embedder, progress)
    blockers += find_unreadable_media(context, state, new_vector, target.embedder)
    return MigrationPlan(
        fingerprint=new_vector.contract.fingerprint,
        storage=new_vector.storage.value,
        differences=old_vector.spec.diff(new_vector.spec),
        method=method,
        points=pending_count,
        seconds=seconds,
        bytes_added=total_count * _get_bytes_per_point(new_vector),
        bytes_freed=total_count * _get_bytes_per_point(old_vector),
        blockers=blockers,
    )


def _measure_seconds_per_point(context: IndexContext, schema: PayloadSchema, embedder: Embedder) -> float | None:
    """Time the embedder on a sample of the index. Return None if no point has content."""
    points = context.store.sample_points(schema.content_filter, _TIMING_SAMPLE_SIZE, schema.text_fields)
    if not points:
        return None

    warm_up_sample = select_embeddable_points(context.handle, embedder, points[:_WARM_UP_POINT_COUNT])
    timed_sample = select_embeddable_points(context.handle, embedder, points)
    embed_inputs(context.resolver, embedder, warm_up_sample.inputs)  # a runtime initializes on its first call

    start_time = time.perf_counter()
    embed_inputs(context.resolver, embedder, timed_sample.inputs)
    return (time.perf_counter() - start_time) / max(1, len(timed_sample.points))


def _get_bytes_per_point(named_vector: NamedVector) -> int:
    return named_vector.contract.dimension * named_vector.storage.bytes_per_value
