"""One pass over the pending points of a named vector, which derives or embeds the vector for each of them."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from vecpact.contract.provenance import derive_vectors
from vecpact.contract.vectors import Vectors
from vecpact.index.context import IndexContext
from vecpact.index.embedding import embed_inputs
from vecpact.index.embedding_inputs import EmbeddablePoints, select_embeddable_points
from vecpact.index.execution.stages import Executor, Stages
from vecpact.index.filters import all_of, has_vector, none_of
from vecpact.index.migration.blockers import find_out_of_vocabulary_points, find_over_limit_points
from vecpact.index.migration.pending import build_pending_filter, find_source_vector
from vecpact.index.named_vector import NamedVector
from vecpact.index.points import Point
from vecpact.index.resolver import EmbedderResolver
from vecpact.index.state import IndexState
from vecpact.index.stored_similarity import find_valid_rows
from vecpact.index.stores.base import PAGE_SIZE, Store

_TEXT_PAGE_SIZE = 256
_MEDIA_PAGE_SIZE = 8
_MIN_PAGES_PER_SECOND = 2  # under a rate limit, so that the writes are evenly spaced
_MAX_BURST_SECONDS = 1  # how much unused rate may accumulate while the backfill is slower than its limit


def derive_pending_vectors(
    context: IndexContext, state: IndexState, named_vector: NamedVector, max_rate: float | None
) -> Iterator[int]:
    """Write `named_vector` for pending points by truncating their other vector, if the contracts allow that.

    Yields:
        The number of points in each write.
    """
    source_vector = find_source_vector(state, named_vector)
    if source_vector is None:
        return

    # A write is conditional on the point's write token or, in an application's collection, on its text.
    schema = state.schema
    text_filter = None if schema.is_managed else schema.text_filter
    derivable_filter = all_of(build_pending_filter(state, named_vector), has_vector(source_vector.name), text_filter)

    page_size = _limit_page_size(PAGE_SIZE, max_rate)
    pages = context.store.iter_pages(derivable_filter, schema.version_fields, [source_vector.name], page_size)
    for page in _limit_rate(pages, max_rate):
        yield _write_vectors(context, _derive_vectors(source_vector, named_vector, page))


def embed_pending_vectors(
    context: IndexContext, state: IndexState, named_vector: NamedVector, executor: Executor, max_rate: float | None
) -> Iterator[int]:
    """Write `named_vector` for pending points by embedding their text or media.

    Yields:
        The number of points in each write.
    """
    stages = Stages(
        plan=partial(_select_points, state, named_vector),
        embed=partial(_embed_points, state, named_vector),
        write=_write_vectors,
        named_vectors=[named_vector],
    )
    pages = _iter_pending_pages(context.store, state, named_vector, max_rate)
    yield from executor.run(stages, context, _limit_rate(pages, max_rate))


def _iter_pending_pages(
    store: Store, state: IndexState, named_vector: NamedVector, max_rate: float | None
) -> Iterator[list[Point]]:
    """Yield the pending text points, and then the pending media points if the vector's model embeds media."""
    schema = state.schema
    pending_filter = build_pending_filter(state, named_vector)

    text_filter = all_of(pending_filter, all_of(schema.text_filter, none_of(schema.media_filter)))
    yield from store.iter_pages(text_filter, schema.text_fields, (), _limit_page_size(_TEXT_PAGE_SIZE, max_rate))

    if named_vector.spec.media_settings is not None:
        media_filter = all_of(pending_filter, schema.media_filter)
        yield from store.iter_pages(media_filter, schema.text_fields, (), _limit_page_size(_MEDIA_PAGE_SIZE, max_rate))


def _limit_page_size(page_size: int, max_rate: float | None) -> int:
    if max_rate is None:
        return page_size
    return min(page_size, max(1, int(max_rate / _MIN_PAGES_PER_SECOND)))


def _limit_rate(pages: Iterator[list[Point]], max_rate: float | None) -> Iterator[list[Point]]:
    """Delay the pages so that at most `max_rate` points are yielded per second."""
    release_time = time.monotonic()
    for page in pages:
        if max_rate is not None:
            release_time = max(release_time, time.monotonic() - _MAX_BURST_SECONDS) + len(page) / max_rate
            time.sleep(max(0, release_time - time.monotonic()))
        yield page


def _derive_vectors(source_vector: NamedVector, named_vector: NamedVector, points: list[Point]) -> list[Point]:
    """Truncate the source vectors, and keep their tags. A point with an invalid result is left to be embedded."""
    dimension = named_vector.contract.dimension
    source_vectors = np.stack([point.vectors[source_vector.name] for point in points])
    valid_rows = find_valid_rows(source_vectors[:, :dimension])

    # A contract may be certified for only the source vector. Its vectors stay untagged, so that an audit embeds them.
    contracts = [
        contract
        for contract in source_vector.accepted_contracts
        if replace(contract, dimension=dimension) in named_vector.accepted_contracts
    ]
    vectors = derive_vectors(source_vectors[valid_rows], contracts, dimension)
    return _replace_vectors([points[row] for row in valid_rows], named_vector, vectors)


def _select_points(
    state: IndexState, named_vector: NamedVector, context: IndexContext, points: list[Point]
) -> EmbeddablePoints:
    """Select the points that can be embedded. The others remain pending, and so block the cutover."""
    embedder = context.resolver.get_write_embedder(state, named_vector)
    blocked_points = find_over_limit_points(context, embedder, points)
    blocked_points += find_out_of_vocabulary_points(state.schema, embedder, points)

    blocked_ids = {point.id for point in blocked_points}
    unblocked_points = [point for point in points if point.id not in blocked_ids]
    return select_embeddable_points(context.handle, embedder, unblocked_points)


def _embed_points(
    state: IndexState, named_vector: NamedVector, resolver: EmbedderResolver, embeddable: EmbeddablePoints
) -> list[Point]:
    embedder = resolver.get_embedder(state, named_vector)
    vectors = embed_inputs(resolver, embedder, embeddable.inputs).vectors
    return _replace_vectors(embeddable.points, named_vector, vectors)


def _replace_vectors(points: list[Point], named_vector: NamedVector, vectors: Vectors) -> list[Point]:
    return [point._replace(vectors={named_vector.name: vector}) for point, vector in zip(points, vectors, strict=True)]


def _write_vectors(context: IndexContext, points: list[Point]) -> int:
    """Update only the points that have not changed since they were read. Other vectors belong to an outdated text."""
    context.store.update_vectors(points, context.state.schema.build_version_filter(points))
    return len(points)
