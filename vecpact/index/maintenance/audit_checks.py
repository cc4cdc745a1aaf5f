"""The checks that an audit runs on each page of points. Nothing here writes to the index."""

import logging
import random
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from vecpact.contract.fingerprint import hash_json
from vecpact.index import payload_keys
from vecpact.index.context import IndexContext
from vecpact.index.embedding_inputs import EmbeddablePoints, select_embeddable_points
from vecpact.index.maintenance.audit_result import FaultKind
from vecpact.index.maintenance.stored_tags import TAG_SAMPLE_SIZE, TagSample, TagStatus, read_tag_statuses
from vecpact.index.named_vector import NamedVector
from vecpact.index.payload import PayloadSchema
from vecpact.index.points import Point, PointId
from vecpact.index.state import IndexState
from vecpact.index.stored_similarity import compute_stored_cosines, find_unnormalized_rows

logger = logging.getLogger("vecpact")

FaultsByPoint = dict[PointId, FaultKind]


@dataclass
class PageFindings:
    """The findings for one page of points.

    Attributes:
        points: The points of the page.
        faults_by_vector: The faults of each named vector, by the vector's name.
        compared_ids: The points that were compared with a new embedding.
        tagged_ids: The points whose vectors were all verified by their tags, without a new embedding.
        unchecked_ids: The points that should have been compared and could not be.
        has_wrong_tag: Whether a vector is not the embedding of the text that its tag names.
    """

    points: list[Point]
    faults_by_vector: dict[str, FaultsByPoint] = field(default_factory=dict)
    compared_ids: set[PointId] = field(default_factory=set)
    tagged_ids: set[PointId] = field(default_factory=set)
    unchecked_ids: set[PointId] = field(default_factory=set)
    has_wrong_tag: bool = False


@dataclass(frozen=True)
class AuditScope:
    """Which points an audit embeds again.

    Attributes:
        has_model: Whether the index knows its model. If it does not, a point that needs it is reported as unchecked.
        reembed: Whether every text is embedded, whatever its vector's tag.
        sample_size: The approximate number of random points to embed, whatever their tags. With 0, no text is read.
            With None, every point is embedded unless its tag verifies it.
        sample_fraction: The probability that a point is in that sample.
        tag_samples: By vector name, the sample that must have passed for a tag to replace a new embedding.
    """

    has_model: bool
    reembed: bool = False
    sample_size: int | None = None
    sample_fraction: float = 1.0
    tag_samples: Mapping[str, TagSample] = field(default_factory=dict)

    @property
    def reads_texts(self) -> bool:
        """Whether vectors are checked against their texts."""
        return self.sample_size != 0


class PageInspector:
    """Finds the faulty vectors in pages of points. Only one thread may use it at a time.

    Args:
        context: The index.
        state: The index's state at the start of the audit.
        scope: Which points to embed again.
    """

    def __init__(self, context: IndexContext, state: IndexState, scope: AuditScope) -> None:
        self._context = context
        self._state = state
        self._scope = scope
        # A sampled audit also embeds the first few points whose tags name another text, as they are probably stale.
        self._remaining_mismatch_count = min(scope.sample_size or 0, TAG_SAMPLE_SIZE)

    def inspect_page(self, points: list[Point]) -> PageFindings:
        """Check each named vector of each point."""
        findings = PageFindings(points)
        if self._scope.reads_texts:
            findings.tagged_ids = {point.id for point in points}

        for named_vector in self._state.named_vectors:
            points_with_vector = [point for point in points if named_vector.name in point.vectors]
            statuses = read_tag_statuses(self._state.schema, named_vector, points_with_vector)
            faults = _find_faults_without_model(named_vector, points_with_vector, statuses)
            # A point that lacks the inactive vector is not faulty: it is waiting for the backfill.
            if named_vector is self._state.active:
                faults |= {point.id: FaultKind.MISSING for point in points if named_vector.name not in point.vectors}
            findings.faults_by_vector[named_vector.name] = faults

            if self._scope.reads_texts:
                valid_points = [point for point in points_with_vector if point.id not in faults]
                self._check_texts(named_vector, valid_points, statuses, findings)
            findings.tagged_ids -= faults.keys()

        findings.tagged_ids -= findings.compared_ids
        return findings

    def _check_texts(
        self,
        named_vector: NamedVector,
        points: list[Point],
        statuses: Mapping[PointId, TagStatus],
        findings: PageFindings,
    ) -> None:
        """Verify each point by its tag or by a new embedding, and add the outcome to `findings`."""
        schema = self._state.schema
        tag_sample = self._scope.tag_samples.get(named_vector.name, TagSample())
        selected_points = [point for point in points if self._should_embed(point, statuses[point.id], tag_sample)]
        compared_ids = self._compare_with_new_embeddings(named_vector, selected_points, statuses, findings)
        findings.compared_ids |= compared_ids | tag_sample.passed_ids.intersection(statuses)

        uncompared_ids = {point.id for point in selected_points} - compared_ids
        for point in points:
            status = statuses[point.id]
            is_uncompared = point.id in uncompared_ids
            if status in (TagStatus.SAME_TEXT, TagStatus.NO_CONTENT) and not (is_uncompared or tag_sample.has_failed):
                continue

            findings.tagged_ids.discard(point.id)
            if status is TagStatus.OTHER_TEXT and (is_uncompared or not schema.has_content(point)):
                findings.faults_by_vector[named_vector.name][point.id] = FaultKind.STALE
            elif is_uncompared or _is_missing_required_text(schema, point, status):
                findings.unchecked_ids.add(point.id)

    def _should_embed(self, point: Point, status: TagStatus, tag_sample: TagSample) -> bool:
        if status is TagStatus.NO_CONTENT or not self._state.schema.has_content(point):
            return False
        if self._scope.reembed:
            return True
        if status is TagStatus.SAME_TEXT and not self._scope.has_model:
            return False
        if self._scope.sample_size is None:
            return status is not TagStatus.SAME_TEXT or not tag_sample.passed_ids

        if status is TagStatus.OTHER_TEXT and self._remaining_mismatch_count:
            self._remaining_mismatch_count -= 1
            return True
        return random.random() < self._scope.sample_fraction

    def _compare_with_new_embeddings(
        self,
        named_vector: NamedVector,
        points: list[Point],
        statuses: Mapping[PointId, TagStatus],
        findings: PageFindings,
    ) -> set[PointId]:
        """Add a fault for each vector that a new embedding does not reproduce, and return the compared points."""
        embeddable = select_points_to_embed(self._context, named_vector, points) if self._scope.has_model else None
        if embeddable is None:
            return set()

        resolver = self._context.resolver
        embedder = resolver.get_embedder(self._state, named_vector)
        cosines = compute_stored_cosines(resolver, embedder, named_vector.name, embeddable)
        foreign_threshold = self._state.get_min_cosine(named_vector)
        stale_threshold = self._state.get_min_cosine(named_vector, is_tagged=True)

        faults = findings.faults_by_vector[named_vector.name]
        for point, cosine in zip(embeddable.points, cosines, strict=True):
            status = statuses[point.id]
            if status is TagStatus.OTHER_TEXT and cosine < stale_threshold:
                faults[point.id] = FaultKind.STALE
            elif cosine < foreign_threshold:
                faults[point.id] = FaultKind.FOREIGN
                findings.has_wrong_tag |= status is TagStatus.SAME_TEXT
        return {point.id for point in embeddable.points}


def select_points_to_embed(
    context: IndexContext, named_vector: NamedVector, points: list[Point]
) -> EmbeddablePoints | None:
    """Select the points that the vector's embedder can embed again, and log why it cannot embed the others.

    Returns:
        The selection, or None if no point has content. The embedder, which may be unknown, is then not looked up.
    """
    state = context.state
    if not any(state.schema.has_content(point) for point in points):
        return None

    embedder = context.resolver.get_embedder(state, named_vector)
    embeddable = select_embeddable_points(context.handle, embedder, points)
    for reason in embeddable.failure_reasons:
        logger.warning("a point could not be embedded again: %s", reason)
    return embeddable


def is_text_edited(point: Point) -> bool:
    """Return whether a payload in vecpact's own layout shows that its text was changed after it was embedded."""
    payload = point.payload
    if payload_keys.SPAN not in payload or payload_keys.MEDIA in payload:
        return False

    text = payload[payload_keys.TEXT]
    span = payload[payload_keys.SPAN]
    if len(text) != span[1] - span[0]:
        return True

    # The content hash covers the complete document, so it can be recomputed only from a single chunk without a page.
    if payload[payload_keys.CHUNK_COUNT] != 1:
        return False
    content_hash: str | None = payload[payload_keys.CONTENT_HASH]
    if not content_hash or payload_keys.PAGE in payload[payload_keys.METADATA]:
        return False
    return content_hash != hash_json([text, payload[payload_keys.TITLE], payload[payload_keys.METADATA]])


def _find_faults_without_model(
    named_vector: NamedVector, points: list[Point], statuses: Mapping[PointId, TagStatus]
) -> FaultsByPoint:
    """Return the points whose vector is not finite, is all zeros, is not normalized or has a foreign tag."""
    dimension = named_vector.contract.dimension
    vectors = np.array([point.vectors[named_vector.name] for point in points]).reshape(-1, dimension)

    faults = {point_id: FaultKind.FOREIGN for point_id, status in statuses.items() if status is TagStatus.FOREIGN}
    for row in find_unnormalized_rows(vectors):
        faults[points[row].id] = FaultKind.FOREIGN
    for row in np.flatnonzero(~vectors.any(axis=1)):
        faults[points[row].id] = FaultKind.ZERO
    for row in np.flatnonzero(~np.isfinite(vectors).all(axis=1)):
        faults[points[row].id] = FaultKind.NAN
    return faults


def _is_missing_required_text(schema: PayloadSchema, point: Point, status: TagStatus) -> bool:
    """Return whether the point does not store what was embedded, although it must to be verified without a tag.

    `Index.add_vectors` checks a vector's contract when it stores it, so a point that it wrote needs no text.
    """
    payload = point.payload
    is_from_add_vectors = (
        schema.is_managed and payload_keys.WRITE_TOKEN in payload and not payload.get(payload_keys.CONTENT_HASH)
    )
    has_content = schema.has_content(point) and status is not TagStatus.NO_CONTENT
    return not (has_content or is_from_add_vectors)
