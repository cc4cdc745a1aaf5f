"""Detection and repair of stored vectors that are invalid or do not match their texts."""

import logging
from collections.abc import Iterator

from vecpact.contract.errors import InputError
from vecpact.contract.parameters import format_parameter
from vecpact.index.context import IndexContext
from vecpact.index.embedding import embed_inputs
from vecpact.index.execution.local import map_with_prefetch
from vecpact.index.filters import all_of, has_id
from vecpact.index.index import Index, open_if_location
from vecpact.index.location import Location
from vecpact.index.maintenance.audit_checks import (
    AuditScope,
    FaultsByPoint,
    PageInspector,
    is_text_edited,
    select_points_to_embed,
)
from vecpact.index.maintenance.audit_result import AuditResult, Fault, FaultKind
from vecpact.index.maintenance.stored_tags import check_tag_sample
from vecpact.index.maintenance.text_field import change_text_field
from vecpact.index.named_vector import NamedVector
from vecpact.index.points import Point
from vecpact.index.state import IndexState
from vecpact.index.stores.base import Store
from vecpact.index.versions import VERSION_FIELDS, find_incomplete_documents
from vecpact.utils.progress import create_progress_bar

logger = logging.getLogger("vecpact")

_FULL_AUDIT_PAGE_SIZE = 256  # every point of a page may be embedded
_SAMPLED_AUDIT_PAGE_SIZE = 1024


def audit(
    index: Index | Location,
    *,
    repair: bool = False,
    reembed: bool = False,
    sample: int | None = None,
    text_field: str | None = None,
    progress: bool = False,
) -> AuditResult:
    """Read every vector of an index, and verify it by its provenance tag or by a new embedding of its text.

    A text is embedded again unless its vector's tag matches it. A small random sample of the tagged points is embedded
    too, and so are all the others if one vector in the sample is wrong.

    Args:
        index: An open index, or the location of one.
        repair: Embed the faulty points again. Their payloads are not changed.
        reembed: Embed every text again, even if its vector's tag matches it.
        sample: Embed only about this many texts. With 0, only the stored values and their tags' contracts are checked.
        text_field: For an application's collection, a corrected payload key or template of the embedded text, which is
            recorded.
        progress: Show a progress bar.

    Returns:
        The findings. The audit has passed if `left` is 0.

    Raises:
        InputError: If the index's model cannot be loaded, if `text_field` cannot be used, if both `reembed` and
            `sample` are set, or if `repair` is set and the index is not writable.
        Refused: If fewer vectors match the text in `text_field` than the text in the current text field.
    """
    if reembed and sample is not None:
        raise InputError(
            f"{format_parameter('reembed', True)} embeds every text, and {format_parameter('sample')} only some. "
            "Omit one of them."
        )

    with open_if_location(index) as open_index:
        if repair:
            open_index.check_writable()
        if text_field is not None:
            change_text_field(open_index.context, text_field)
        return _audit_points(open_index.context, repair, reembed, sample, progress)


def _audit_points(
    context: IndexContext, repair: bool, reembed: bool, sample_size: int | None, progress: bool
) -> AuditResult:
    state = context.state
    point_count = context.store.count_points()
    scope = _choose_scope(context, state, reembed, sample_size, point_count)
    inspector = PageInspector(context, state, scope)
    pages = _iter_audited_pages(context.store, state, scope)

    result = AuditResult()
    incomplete_ids: set[str] = set()
    has_wrong_tag = False
    with create_progress_bar(progress, "Auditing", point_count, " points") as progress_bar:
        for findings in map_with_prefetch(inspector.inspect_page, pages):
            result.points += len(findings.points)
            result.embedded += len(findings.compared_ids)
            result.tagged += len(findings.tagged_ids)
            result.unchecked += len(findings.unchecked_ids)
            has_wrong_tag |= findings.has_wrong_tag

            for named_vector in state.named_vectors:
                if faults := findings.faults_by_vector[named_vector.name]:
                    faulty_points = _record_faults(context, named_vector, faults, result)
                    if repair:
                        result.repaired += _repair_points(context, named_vector, faulty_points)

            if state.schema.is_managed:
                incomplete_ids |= find_incomplete_documents(context.store, findings.points)
            progress_bar.update(len(findings.points))

    if has_wrong_tag and result.tagged:
        logger.warning(
            "a vector has a valid tag but is not the embedding of its text, so %d other tagged points are unchecked",
            result.tagged,
        )
        result.unchecked += result.tagged
        result.tagged = 0

    result.incomplete = sorted(incomplete_ids)
    if result.repaired:
        context.store.optimize()
    return result


def _choose_scope(
    context: IndexContext, state: IndexState, reembed: bool, sample_size: int | None, point_count: int
) -> AuditScope:
    # Recorded probes show that the index has a model. Failing to load that model is then an error, not a warning.
    has_model = True
    if sample_size != 0 and not state.active.spec.probes:
        has_model = context.resolver.find_embedder(state, state.active) is not None
    if not has_model:
        logger.warning("the index has never been opened with a model, so only vectors with a tag can be verified")

    if sample_size is not None:
        return AuditScope(has_model, sample_size=sample_size, sample_fraction=sample_size / max(point_count, 1))
    if reembed or not has_model:
        return AuditScope(has_model, reembed=reembed)
    tag_samples = {vector.name: check_tag_sample(context, state, vector) for vector in state.named_vectors}
    return AuditScope(has_model, tag_samples=tag_samples)


def _iter_audited_pages(store: Store, state: IndexState, scope: AuditScope) -> Iterator[list[Point]]:
    """Read all points with their vectors, and with only the payload fields that the checks need."""
    fields: list[str] = []
    if scope.reads_texts:
        fields += state.schema.text_fields
    if state.schema.is_managed:
        fields += [name for name in VERSION_FIELDS if name not in fields]

    page_size = _FULL_AUDIT_PAGE_SIZE if scope.sample_fraction >= 1 else _SAMPLED_AUDIT_PAGE_SIZE
    return store.iter_pages(None, fields or False, state.vector_names, page_size)


def _record_faults(
    context: IndexContext, named_vector: NamedVector, faults: FaultsByPoint, result: AuditResult
) -> list[Point]:
    """Read the complete payloads of the faulty points, add the faults to `result`, and return those points."""
    schema = context.state.schema
    faulty_points = []
    for point in context.store.iter_points(all_of(has_id(faults)), True):
        kind = faults[point.id]
        if kind is FaultKind.MISSING and not schema.is_managed and not schema.get_text(point):
            continue  # an application may store points that have no text and need no vector
        if kind is FaultKind.FOREIGN and schema.is_managed and is_text_edited(point):
            kind = FaultKind.STALE

        result.add_fault(Fault(kind, schema.get_document_id(point), point.id, named_vector.name))
        faulty_points.append(point)
    return faulty_points


def _repair_points(context: IndexContext, named_vector: NamedVector, points: list[Point]) -> int:
    """Replace the vector of each point that can be embedded again, and return the number of those points."""
    embeddable = select_points_to_embed(context, named_vector, points)
    if embeddable is None:
        return 0

    state = context.state
    embedder = context.resolver.get_write_embedder(state, named_vector)
    vectors = embed_inputs(context.resolver, embedder, embeddable.inputs).vectors
    updates = [
        Point(point.id, {}, {named_vector.name: vector})
        for point, vector in zip(embeddable.points, vectors, strict=True)
    ]
    context.store.update_vectors(updates, state.schema.build_version_filter(embeddable.points))
    return len(updates)
