"""What the provenance tags of stored vectors show, and the sample that checks whether they can be relied on."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from vecpact.contract.provenance import MEDIA_TEXT_ID, compute_source_id, compute_text_ids, read_tags
from vecpact.index import payload_keys
from vecpact.index.context import IndexContext
from vecpact.index.embedding_inputs import select_embeddable_points
from vecpact.index.filters import all_of, has_vector
from vecpact.index.named_vector import NamedVector
from vecpact.index.payload import PayloadSchema
from vecpact.index.points import Point, PointId
from vecpact.index.state import IndexState
from vecpact.index.stored_similarity import compute_stored_cosines
from vecpact.index.validation import list_writable_roles

logger = logging.getLogger("vecpact")

TAG_SAMPLE_SIZE = 32
_CANDIDATE_COUNT = 16 * TAG_SAMPLE_SIZE  # the random points among which the tagged ones are looked for


class TagStatus(Enum):
    """What a stored vector's tag shows.

    Attributes:
        INCONCLUSIVE: The vector has no tag, or it belongs to a stored image or recording, which no tag identifies.
        FOREIGN: The tag has a contract or a role that the named vector does not accept.
        SAME_TEXT: The tag is accepted, and matches the point's text.
        OTHER_TEXT: The tag is accepted, but does not match the point's text.
        NO_CONTENT: The tag is accepted, and the point does not store what was embedded.
    """

    INCONCLUSIVE = auto()
    FOREIGN = auto()
    SAME_TEXT = auto()
    OTHER_TEXT = auto()
    NO_CONTENT = auto()


@dataclass(frozen=True)
class TagSample:
    """The result of embedding the texts of some tagged vectors again. By default, no sample was taken.

    Attributes:
        passed_ids: The sampled points if all of their vectors were reproduced, and otherwise none.
        has_failed: Whether a vector is not the embedding of the text that its tag names.
    """

    passed_ids: frozenset[PointId] = frozenset()
    has_failed: bool = False


def read_tag_statuses(
    schema: PayloadSchema, named_vector: NamedVector, points: Sequence[Point]
) -> dict[PointId, TagStatus]:
    """Check the tag of each point's vector against the accepted contracts and the point's text, without a model."""
    if not points:
        return {}

    accepted_source_ids = set()
    for role in list_writable_roles(named_vector):
        accepted_source_ids |= {compute_source_id(contract, role) for contract in named_vector.accepted_contracts}

    tags = read_tags(np.stack([point.vectors[named_vector.name] for point in points]))
    texts = [schema.get_text(point) for point in points]
    expected_text_ids = compute_text_ids(texts, [schema.get_title(point) for point in points])

    statuses = {}
    for row, point in enumerate(points):
        if not tags.is_present[row]:
            statuses[point.id] = TagStatus.INCONCLUSIVE
        elif int(tags.source_ids[row]) not in accepted_source_ids:
            statuses[point.id] = TagStatus.FOREIGN
        else:
            statuses[point.id] = _compare_text_ids(schema, point, int(tags.text_ids[row]), int(expected_text_ids[row]))
    return statuses


def check_tag_sample(context: IndexContext, state: IndexState, named_vector: NamedVector) -> TagSample:
    """Embed the texts of TAG_SAMPLE_SIZE random points whose tags match, and compare the results with their vectors.

    A tag shows what was asked of a model, but not that the model computed it correctly.

    Returns:
        The result. No sample is taken if so few vectors are tagged that embedding all of them costs little.
    """
    schema = state.schema
    name = named_vector.name
    fields = [*schema.text_fields, payload_keys.CONTENT_HASH]
    candidates = context.store.sample_points(all_of(has_vector(name)), _CANDIDATE_COUNT, fields, [name])
    candidates = [point for point in candidates if name in point.vectors]  # a client may have written it meanwhile
    statuses = read_tag_statuses(schema, named_vector, candidates)
    tagged_points = [point for point in candidates if statuses[point.id] is TagStatus.SAME_TEXT]
    if len(tagged_points) < TAG_SAMPLE_SIZE:
        return TagSample()

    embedder = context.resolver.get_embedder(state, named_vector)
    embeddable = select_embeddable_points(context.handle, embedder, random.sample(tagged_points, TAG_SAMPLE_SIZE))
    cosines = compute_stored_cosines(context.resolver, embedder, name, embeddable)
    if failed_count := int((cosines < state.get_min_cosine(named_vector)).sum()):
        logger.warning(
            "%d of %d sampled vectors have a valid tag but are not the embedding of their text, so every text is "
            "embedded again",
            failed_count,
            len(cosines),
        )
        return TagSample(has_failed=True)
    return TagSample(frozenset(point.id for point in embeddable.points))


def _compare_text_ids(schema: PayloadSchema, point: Point, text_id: int, expected_text_id: int) -> TagStatus:
    """Return the status of a tag whose contract and role are accepted."""
    if schema.get_media(point):
        return TagStatus.INCONCLUSIVE

    # An ingest stores everything that it embeds. Other writers may store no text, or only a caption of their media.
    is_ingested = schema.is_managed and bool(point.payload.get(payload_keys.CONTENT_HASH))
    if not is_ingested and (text_id == MEDIA_TEXT_ID or not schema.has_content(point)):
        return TagStatus.NO_CONTENT
    return TagStatus.SAME_TEXT if text_id == expected_text_id else TagStatus.OTHER_TEXT
