"""Correction of the payload key under which an application's collection stores its embedded text."""

import logging
from dataclasses import replace

from vecpact.contract.errors import InputError, Refused, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.index.context import IndexContext
from vecpact.index.embedding_inputs import EmbeddablePoints, EmbeddingInputs
from vecpact.index.filters import all_of, has_vector
from vecpact.index.payload import PayloadSchema
from vecpact.index.points import Point
from vecpact.index.stored_similarity import compute_stored_cosines

logger = logging.getLogger("vecpact")

_SAMPLE_SIZE = 128


def change_text_field(context: IndexContext, text_field: str) -> None:
    """Record `text_field` as the payload key or template of the embedded text, after checking it on a sample.

    Raises:
        InputError: If the index has vecpact's own payload layout, or if no sampled point has text under the key.
        Refused: If fewer vectors match the new key's text than the current key's. A repair would overwrite them all.
    """
    state = context.state
    if state.schema.is_managed:
        raise InputError(
            f"{context.store.location} has vecpact's own payload layout, in which the text field is fixed. "
            f"Omit {format_parameter('text_field')}."
        )
    if text_field == state.text_field:
        return

    new_schema = PayloadSchema(text_field)
    fields = [*state.schema.text_fields, *new_schema.text_fields]
    vector_name = state.active.name
    points = context.store.sample_points(all_of(has_vector(vector_name)), _SAMPLE_SIZE, fields, [vector_name])
    if points and not any(new_schema.get_text(point) for point in points):
        raise InputError(
            f"none of {len(points)} sampled points has text in {format_value(text_field)}. Check the payload key."
        )

    current_match_count = _count_matching_vectors(context, state.schema, points)
    new_match_count = _count_matching_vectors(context, new_schema, points)
    if new_match_count < current_match_count:
        raise Refused(
            f"of {len(points)} sampled vectors, {current_match_count} match the text in "
            f"{format_value(state.text_field)} and only {new_match_count} match the text in "
            f"{format_value(text_field)}. The text field was not changed."
        )

    context.states.update_state(lambda current: replace(current, text_field=text_field))
    logger.info("The text field is now %s", format_value(text_field))


def _count_matching_vectors(context: IndexContext, schema: PayloadSchema, points: list[Point]) -> int:
    """Count the points whose active vector matches a new embedding of the text that `schema` reads."""
    state = context.state
    text_points = [point for point in points if schema.get_text(point)]
    inputs = EmbeddingInputs([schema.get_text(point) for point in text_points])
    embeddable = EmbeddablePoints(text_points, inputs, failure_reasons=[])

    embedder = context.resolver.get_embedder(state, state.active)
    cosines = compute_stored_cosines(context.resolver, embedder, state.active.name, embeddable)
    return int((cosines >= state.get_min_cosine(state.active)).sum())
