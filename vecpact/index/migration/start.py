"""The start of a migration: its preconditions, and the creation of the new named vector."""

import logging
from dataclasses import replace

from vecpact.contract.errors import ParityError, Refused, format_value
from vecpact.index.context import IndexContext
from vecpact.index.filters import all_of, has_vector
from vecpact.index.migration.blockers import find_blockers
from vecpact.index.migration.target import MigrationTarget
from vecpact.index.state import IndexState, Phase
from vecpact.index.stored_similarity import compare_sample

logger = logging.getLogger("vecpact")

_VERIFICATION_SAMPLE_SIZE = 32


def start_migration(context: IndexContext, state: IndexState, target: MigrationTarget, progress: bool) -> None:
    """Add the target vector to the index as its inactive vector.

    Raises:
        Refused: If the migration has a blocker, or if another process started a different one.
        ParityError: If the new vector would be derived from stored vectors that do not match their texts.
    """
    new_vector = target.named_vector
    started_state = replace(state, inactive=new_vector, phase=Phase.BACKFILLING)
    if blockers := find_blockers(context, started_state, new_vector, target.embedder, progress):
        raise Refused("\n".join(["the migration cannot start:", *blockers]))
    if new_vector.is_derivable_from(state.active):
        _verify_source_vectors(context, state, target)

    def add_vector(current_state: IndexState) -> IndexState:
        if current_state.vector_names == started_state.vector_names:  # another process started the same migration
            return current_state
        if current_state.vector_names != state.vector_names or current_state.inactive is not None:
            raise Refused("another migration started at the same time. See `vecpact migrate status`.")

        context.store.add_vector(new_vector, current_state.active)
        context.store.write_metadata(new_vector.get_certificate_metadata())
        return replace(record_client_vector(context, current_state), inactive=new_vector, phase=Phase.BACKFILLING)

    context.states.update_state(add_vector)


def record_client_vector(context: IndexContext, state: IndexState) -> IndexState:
    """Return `state` with its client vector recorded, so that it outlives the named vector that it describes."""
    if context.store.is_directory:  # no Qdrant client can open it
        return state
    return replace(state, client_vector=state.get_client_vector())


def _verify_source_vectors(context: IndexContext, state: IndexState, target: MigrationTarget) -> None:
    """Check on a sample that truncating the active vector gives the same result as embedding the text again."""
    source_vector = state.active
    embedded_filter = all_of(state.schema.embedded_filter, has_vector(source_vector.name))
    if not context.store.scroll_page(embedded_filter, False, (), 1).points:
        logger.info("No stored vector was embedded from a stored text, so the derived vectors cannot be verified")
        return

    embedder = target.embedder
    if embedder is None:
        source_embedder = context.resolver.get_embedder(state, source_vector)
        embedder = source_embedder.truncate(target.named_vector.contract.dimension)

    similarities = compare_sample(context.handle, embedder, source_vector.name, _VERIFICATION_SAMPLE_SIZE)
    if mismatched_ids := similarities.list_ids_below(state.get_min_cosine(source_vector)):
        raise ParityError(
            f"the stored vectors of {format_value(mismatched_ids[:3], 200)} do not match new embeddings of their texts "
            f"(lowest cosine similarity {similarities.worst_cosine:.4f}), so new vectors cannot be derived from them. "
            "Run `vecpact audit INDEX --repair` first."
        )
