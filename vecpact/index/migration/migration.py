"""The steps of a migration: backfill a second named vector, cut over to it, and drop the first one."""

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from vecpact.contract.errors import InputError, Refused, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.data.beir import read_labels
from vecpact.evaluation.comparison import Comparison
from vecpact.index.execution.cluster import Cluster
from vecpact.index.index import Index
from vecpact.index.migration.backfill import Backfiller, BackfillResult
from vecpact.index.migration.blockers import find_blockers, find_unreadable_media
from vecpact.index.migration.dimension_scores import DimensionScore, score_dimensions
from vecpact.index.migration.gate import DEFAULT_MAX_DROP, run_gate
from vecpact.index.migration.pending import count_pending_by_vector, count_pending_points
from vecpact.index.migration.plan import MigrationPlan, build_plan
from vecpact.index.migration.start import record_client_vector, start_migration
from vecpact.index.migration.status import MigrationStatus, measure_status
from vecpact.index.migration.target import choose_target
from vecpact.index.named_vector import NamedVector
from vecpact.index.previous_models import extend_previous_models
from vecpact.index.state import INCOMPLETE_WRITE_KEY, IndexState, Phase
from vecpact.serving.embedder import Embedder

_INCOMPLETE_WRITE_ADVICE = (
    "Give every writer both models, or stop it, and then run `vecpact migrate run`. Nothing was changed."
)


class Migration:
    """Moves a live index to another model, dimension, dtype or storage.

    Call `run`, `cutover` and `finish` in that order. Each step can be killed and run again. The index's lock is held
    only while its state changes.

    Args:
        index: An open index.
        progress: Show progress bars.

    Raises:
        InputError: If `index` is not an `Index`.
    """

    def __init__(self, index: Index, *, progress: bool = False) -> None:
        if not isinstance(index, Index):
            raise InputError(
                f"index is {format_value(index)}; pass an open index, as in Migration(vecpact.Index.open(path))"
            )
        self._index = index
        self._context = index.context
        self._store = index.store
        self._states = index.states
        self._progress = progress
        self._backfiller = Backfiller(index.context, progress)

    def plan(
        self, embedder: Embedder | None = None, *, dim: int | None = None, storage: str | None = None
    ) -> MigrationPlan:
        """Estimate what `run` would do with the same arguments, without changing the index.

        Args:
            embedder: The new model. Defaults to the index's model.
            dim: The new dimension.
            storage: The new storage dtype, "float32" or "float16".

        Returns:
            The contract differences, the estimated duration and size, and the blockers.

        Raises:
            InputError: If the arguments change nothing and no migration is in progress.
            Refused: If a different migration is in progress.
        """
        state = self._states.refresh()
        target = choose_target(self._context.resolver, state, embedder, dim, storage)
        old_vectors = [vector for vector in state.named_vectors if vector.name != target.named_vector.name]
        if not old_vectors:
            raise InputError(
                "the index already has this contract and storage, so there is nothing to migrate. Specify a different "
                f"{format_parameter('embedder')}, {format_parameter('dim')}, {format_parameter('dtype')} or "
                f"{format_parameter('storage')}."
            )
        return build_plan(self._context, old_vectors[0], target, self._progress)

    def widths(
        self, embedder: Embedder | None = None, queries: str | Path | None = None, split: str = "test"
    ) -> list[DimensionScore]:
        """Measure retrieval quality on a sample of the index at a model's dimension and at smaller ones.

        Args:
            embedder: The model to measure. Defaults to the index's model.
            queries: A BEIR directory of labeled queries. By default, queries are built from the stored texts.
            split: The split of `queries` to use.

        Returns:
            The nDCG@10 and the index size for each dimension, largest dimension first.
        """
        labels = None if queries is None else read_labels(Path(queries), split)
        return score_dimensions(self._context, embedder or self._index.embedder, labels)

    def run(
        self,
        embedder: Embedder | None = None,
        *,
        dim: int | None = None,
        storage: str | None = None,
        max_rate: float | None = None,
        follow: bool = False,
        cluster: Cluster | None = None,
    ) -> BackfillResult:
        """Start or resume the backfill of the new vector. Searches keep using the active vector.

        Without `embedder`, `dim` and `storage`, this resumes the migration that is in progress.

        Args:
            embedder: The new model. Defaults to the index's model.
            dim: The new dimension.
            storage: The new storage dtype, "float32" or "float16".
            max_rate: The maximum number of points per second.
            follow: Keep backfilling new writes until `finish` has been called, in any process.
            cluster: A Ray cluster to embed on.

        Returns:
            The number of vectors that were derived, that were embedded, and that are still missing.

        Raises:
            Refused: If the migration has a blocker, or if a different migration is in progress.
            ParityError: If the new vector would be derived from stored vectors that do not match their texts.
        """
        state = self._states.refresh()
        self._index.check_writable()
        target = choose_target(self._context.resolver, state, embedder, dim, storage)
        if target.embedder is not None:
            target.embedder.check_precision()
            # The embedder at its full dimension may be the one that serves the old vector.
            embedders = [target.embedder] if embedder is None else [target.embedder, embedder]
            self._context.resolver.add_embedders(embedders)
        if target.named_vector.name not in state.vector_names:
            start_migration(self._context, state, target, self._progress)

        backfiller = Backfiller(self._context, self._progress, max_rate)
        counts = backfiller.backfill_all_vectors(cluster)
        if follow:
            counts += backfiller.backfill_until_finished()
        self._store.optimize()

        pending_count = sum(count_pending_by_vector(self._store, self._states.refresh()))
        return BackfillResult(derived=counts.derived, embedded=counts.embedded, left=pending_count)

    def status(self) -> MigrationStatus:
        """Count the points that lack a vector, and detect whether clients still write such points.

        During a migration on a server, this observes the collection for one refresh interval.

        Returns:
            The phase, the fingerprints and the counts.
        """
        return measure_status(self._context.handle)

    def cutover(
        self,
        *,
        queries: str | Path | None = None,
        split: str = "test",
        max_drop: float = DEFAULT_MAX_DROP,
        force: bool = False,
    ) -> Comparison | None:
        """Switch searches to the new vector, if every point has it and it passes the quality gate.

        Args:
            queries: A BEIR directory of labeled queries. By default, queries are built from the stored texts.
            split: The split of `queries` to use.
            max_drop: The maximum allowed absolute decrease in nDCG@10.
            force: Skip the quality gate. All other checks still run.

        Returns:
            The gate's comparison, or None if `force` is set or the cutover had already happened.

        Raises:
            GateFailed: If nDCG@10 decreases by more than `max_drop`. This is a subclass of `Refused`.
            Refused: If no migration is in progress, if points lack the new vector or clients still write such points,
                or if the gate needs `queries` to compare the two models.
        """
        state = self._require_active_migration()
        comparison = None
        if state.phase is not Phase.CUT_OVER:
            labels = None if queries is None else read_labels(Path(queries), split)
            self._require_backfilled(state.named_vectors[1])
            self._store.optimize(wait=True)
            if not force:
                comparison = run_gate(self._index, state, labels, max_drop, self._progress)
            if self.status().arriving:
                raise _build_incomplete_writes_error()
            self._swap_vectors(state, Phase.CUT_OVER)

        self._wait_for_clients()
        return comparison

    def rollback(self) -> None:
        """Backfill the old vector where it is missing, and switch searches back to it.

        Raises:
            Refused: If there has been no cutover, or if some points cannot be given the old vector.
        """
        state = self._require_active_migration()
        if state.phase is Phase.BACKFILLING:
            raise Refused("there has been no cutover to roll back. `vecpact migrate finish` abandons the migration.")
        if state.phase is Phase.CUT_OVER:
            self._backfiller.backfill_all_vectors()
            self._swap_vectors(state, Phase.ROLLED_BACK)
        self._wait_for_clients()

    def finish(self) -> NamedVector | None:
        """Drop the inactive vector permanently. Before a cutover or after a rollback, this abandons the migration.

        Returns:
            The vector that was dropped, or None if no migration was in progress.

        Raises:
            Refused: If points lack the active vector, or if clients still write such points.
        """
        state = self._states.refresh()
        dropped_vector = state.inactive
        if dropped_vector is None:
            return None

        if state.phase is not Phase.FINISHING:
            self._backfiller.backfill_active_vector()
            self._require_backfilled(state.active)
            if state.phase is not Phase.BACKFILLING and self.status().without_active:
                raise _build_incomplete_writes_error()
            state = self._update_state(state, self._build_finishing_state)

        self._wait_for_clients()
        self._drop_vector(state, dropped_vector)
        self._backfiller.backfill_active_vector()
        self._update_state(state, lambda current: replace(current, inactive=None, phase=Phase.IDLE))
        self._store.optimize()
        return dropped_vector

    def _require_active_migration(self) -> IndexState:
        state = self._states.refresh()
        if len(state.named_vectors) < 2:
            raise Refused("no migration is in progress, or it is already finishing. See `vecpact migrate status`.")
        return state

    def _require_backfilled(self, named_vector: NamedVector) -> None:
        state = self._states.refresh()
        pending_count = count_pending_points(self._store, state, named_vector)
        if not pending_count:
            return

        embedder = self._context.resolver.find_embedder(state, named_vector)
        lines = [
            f"{pending_count} points lack the vector of contract {named_vector.contract.short_fingerprint}. "
            f"{_INCOMPLETE_WRITE_ADVICE}",
            *find_blockers(self._context, state, named_vector, embedder),
            *find_unreadable_media(self._context, state, named_vector, embedder),
        ]
        raise Refused("\n".join(lines))

    def _swap_vectors(self, state: IndexState, phase: Phase) -> None:
        """Make the inactive vector the active one, in a single metadata write."""
        self._require_backfilled(state.named_vectors[1])

        def swap_vectors(current: IndexState) -> IndexState:
            return replace(current, active=current.named_vectors[1], inactive=current.active, phase=phase)

        self._update_state(state, swap_vectors)

    def _build_finishing_state(self, state: IndexState) -> IndexState:
        """Record what clients need to know about the inactive vector, while the phase still shows which one is new."""
        previous_models = state.previous_models
        if state.phase is Phase.CUT_OVER:
            previous_models = extend_previous_models(previous_models, state.named_vectors[1], state.active)
        state = record_client_vector(self._context, state)
        return replace(state, phase=Phase.FINISHING, previous_models=previous_models)

    def _wait_for_clients(self) -> None:
        """Wait until every client has read the new state, and backfill what they wrote under the previous one."""
        time.sleep(self._states.state.refresh_seconds)
        self._backfiller.backfill_active_vector()

    def _drop_vector(self, state: IndexState, named_vector: NamedVector) -> None:
        """Drop the vector and its metadata under the lock, and leave the state as it is."""
        self._store.flush()  # after a crash, Qdrant 1.18 loses an unflushed write that names a dropped vector

        def drop_vector(current: IndexState) -> IndexState:
            self._store.drop_vector(named_vector.name)
            certified_fingerprints = (current.inactive or named_vector).certificates
            obsolete_keys = [INCOMPLETE_WRITE_KEY, *map(named_vector.get_certificate_key, certified_fingerprints)]
            self._store.write_metadata(dict.fromkeys(obsolete_keys, None))
            return current

        self._update_state(state, drop_vector)

    def _update_state(self, expected_state: IndexState, edit: Callable[[IndexState], IndexState]) -> IndexState:
        """Apply `edit` under the lock, unless another process has advanced the migration past `expected_state`."""

        def check_and_edit(current_state: IndexState) -> IndexState:
            if _get_migration_stage(current_state) != _get_migration_stage(expected_state):
                raise Refused(
                    "another process changed the migration's phase or vectors during this step. The phase was "
                    f"'{expected_state.phase}' and is now '{current_state.phase}'. See `vecpact migrate status`."
                )
            return edit(current_state)

        return self._states.update_state(check_and_edit)


def _get_migration_stage(state: IndexState) -> tuple[Phase, str, str | None]:
    """Return the parts of the state that a migration changes: the phase and the names of the two vectors."""
    inactive_name = state.inactive.name if state.inactive else None
    return state.phase, state.active.name, inactive_name


def _build_incomplete_writes_error() -> Refused:
    return Refused(f"writes that lack one of the migration's two vectors still arrive. {_INCOMPLETE_WRITE_ADVICE}")
