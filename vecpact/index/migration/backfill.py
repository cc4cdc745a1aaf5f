"""The backfill loop, which repeats passes over the pending points while other clients keep writing."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial

from vecpact.contract.json_types import JsonObject
from vecpact.index.context import IndexContext
from vecpact.index.execution.cluster import Cluster
from vecpact.index.execution.factory import create_executor
from vecpact.index.migration.backfill_pass import derive_pending_vectors, embed_pending_vectors
from vecpact.index.migration.pending import count_pending_points
from vecpact.index.state import INCOMPLETE_WRITE_KEY, IndexState
from vecpact.utils.progress import create_progress_bar

_MAX_PASSES = 3  # each pass handles the points that were written during the previous one
_MIN_POLL_SECONDS = 0.05
_POLLS_PER_REFRESH_INTERVAL = 5


class BackfillMethod(StrEnum):
    """How a migration computes the new vector: from the stored vector, or with a model."""

    DERIVE = "derive"
    EMBED = "embed"


@dataclass(frozen=True)
class BackfillResult:
    """The number of vectors that `Migration.run` wrote, and the number that are still missing.

    Attributes:
        derived: The number of vectors that were computed from the point's other vector.
        embedded: The number of vectors that were computed by a model.
        left: The number of vectors that are still missing.
    """

    derived: int = 0
    embedded: int = 0
    left: int = 0

    def to_json(self) -> JsonObject:
        """Return the counts as JSON."""
        return {"derived": self.derived, "embedded": self.embedded, "left": self.left}


@dataclass(frozen=True)
class WriteCounts:
    """The number of vectors that were written by each method."""

    derived: int = 0
    embedded: int = 0

    @property
    def total(self) -> int:
        """The number of vectors that were written by either method."""
        return self.derived + self.embedded

    def __add__(self, other: WriteCounts) -> WriteCounts:
        return WriteCounts(self.derived + other.derived, self.embedded + other.embedded)


class Backfiller:
    """Writes the missing vectors of an index's pending points.

    Args:
        context: The index.
        progress: Show a progress bar for each pass.
        max_rate: The maximum number of points per second, or None for no limit.
    """

    def __init__(self, context: IndexContext, progress: bool, max_rate: float | None = None) -> None:
        self._context = context
        self._progress = progress
        self._max_rate = max_rate

    def backfill_all_vectors(self, cluster: Cluster | None = None) -> WriteCounts:
        """Backfill the active and the inactive vector, with the first pass on `cluster` if there is one."""
        return self._run_passes(cluster=cluster)

    def backfill_active_vector(self) -> WriteCounts:
        """Backfill only the vector that searches use."""
        return self._run_passes(active_only=True)

    def backfill_until_finished(self) -> WriteCounts:
        """Backfill the points that other clients write, until the migration is finished."""
        counts = WriteCounts()
        while True:
            state = self._context.states.refresh()
            if state.inactive is None:
                return counts

            start_time = time.monotonic()
            new_counts = self._run_passes(is_follow_up=True)
            counts += new_counts
            if not new_counts.total:
                # Finding the pending points scans the collection. Sleeping for at least as long as the scan took
                # keeps the server of a large collection from being busy all the time.
                scan_seconds = time.monotonic() - start_time
                time.sleep(max(_MIN_POLL_SECONDS, state.refresh_seconds / _POLLS_PER_REFRESH_INTERVAL, scan_seconds))

    def _run_passes(
        self, *, active_only: bool = False, is_follow_up: bool = False, cluster: Cluster | None = None
    ) -> WriteCounts:
        """Run passes until one writes nothing. `is_follow_up` means that an earlier backfill has already run."""
        states = self._context.states
        counts = WriteCounts()
        for pass_index in range(_MAX_PASSES):
            is_first_pass = pass_index == 0
            # The few points that arrive during the first pass do not justify starting the workers again.
            pass_cluster = cluster if is_first_pass else None

            states.refresh()
            pass_counts = states.retry_on_state_change(partial(self._run_pass, active_only, pass_cluster))
            if not pass_counts.total:
                break

            counts += pass_counts
            if is_follow_up or not is_first_pass:
                self._record_incomplete_write()
        return counts

    def _run_pass(self, active_only: bool, cluster: Cluster | None, state: IndexState) -> WriteCounts:
        context = self._context
        named_vectors = [state.active] if active_only else state.named_vectors
        pending_counts = [count_pending_points(context.store, state, named_vector) for named_vector in named_vectors]

        derived_count = 0
        embedded_count = 0
        for named_vector, pending_count in zip(named_vectors, pending_counts, strict=True):
            if not pending_count:
                continue
            executor = create_executor(cluster)
            with create_progress_bar(self._progress, "Migrating", pending_count, " points") as progress_bar:
                for count in derive_pending_vectors(context, state, named_vector, self._max_rate):
                    derived_count += count
                    progress_bar.update(count)
                for count in embed_pending_vectors(context, state, named_vector, executor, self._max_rate):
                    embedded_count += count
                    progress_bar.update(count)
        return WriteCounts(derived_count, embedded_count)

    def _record_incomplete_write(self) -> None:
        """Record that a client wrote a point with only one vector, so that the status shows it after the backfill."""
        if len(self._context.states.refresh().named_vectors) == 2:
            timestamp = datetime.now(UTC).isoformat(timespec="milliseconds")
            self._context.store.write_metadata({INCOMPLETE_WRITE_KEY: timestamp})
