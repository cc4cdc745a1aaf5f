"""The three stages of an ingest: plan the changes of a batch, embed its points, and write them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from vecpact.data.documents import SourceDocument
from vecpact.index.context import IndexContext
from vecpact.index.embedding import embed_missing_vectors
from vecpact.index.execution.stages import Stages
from vecpact.index.filters import all_of, one_of
from vecpact.index.ingest.batch import BatchChanges
from vecpact.index.ingest.planner import BatchPlanner
from vecpact.index.payload_keys import DOCUMENT_ID
from vecpact.index.points import Point
from vecpact.index.resolver import EmbedderResolver
from vecpact.index.state import IndexState
from vecpact.index.versions import write_documents


def build_ingest_stages(
    context: IndexContext,
) -> Stages[list[SourceDocument], BatchChanges, BatchChanges, BatchChanges]:
    """Return the stages for the named vectors that this client writes."""
    bindings = context.resolver.get_write_embedders(context.state)
    return Stages(_plan_batch, _embed_batch, _write_batch, [binding.named_vector for binding in bindings])


def _plan_batch(context: IndexContext, records: list[SourceDocument]) -> BatchChanges:
    return BatchPlanner(context, records).plan_changes()


def _embed_batch(resolver: EmbedderResolver, changes: BatchChanges) -> BatchChanges:
    counts = embed_missing_vectors(resolver, resolver.states.state, changes.points)
    changes.counts.embedded += counts.embedded_count
    changes.counts.truncated += counts.truncated_count
    return changes


def _write_batch(context: IndexContext, changes: BatchChanges) -> BatchChanges:
    """Apply `changes`, and return them without their points, which a Ray worker would otherwise send back."""

    def upsert_for_state(points: Sequence[Point], state: IndexState) -> None:
        # This embeds nothing unless a migration has changed the named vectors since the embed stage.
        embed_missing_vectors(context.resolver, state, points)
        context.handle.upsert_points(points)

    def upsert_points(points: Sequence[Point]) -> None:
        context.states.retry_on_state_change(partial(upsert_for_state, points), is_write=True)

    if changes.points:
        write_documents(context.store, changes.points, upsert_points)
    if changes.removed_ids:
        context.store.delete_points(all_of(one_of(DOCUMENT_ID, changes.removed_ids)))
    return replace(changes, points=[])
