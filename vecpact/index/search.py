"""Search for the nearest documents, each represented by its best chunk."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.contract.vectors import Vectors
from vecpact.index import payload_keys
from vecpact.index.filters import Where, all_of, has_id, none_of
from vecpact.index.handle import IndexHandle
from vecpact.index.payload import PayloadSchema
from vecpact.index.points import Point

MAX_K = 10_000
_INITIAL_CHUNKS_PER_HIT = 2
_MAX_CHUNKS_PER_HIT = 4
_LIMIT_GROWTH_FACTOR = 4
_TIE_LIMIT = 128  # The number of chunks with equal scores that are fetched to order them by id.


@dataclass(frozen=True)
class Hit:
    """A document that a search returned, with its best chunk.

    Attributes:
        id: The document id.
        score: The cosine similarity between the query and the chunk.
        text: The text of the chunk.
        metadata: The document's metadata. A PDF adds `page`, media adds `modality`, and a recording also adds
            `start_seconds` and `end_seconds`. In an application's own collection, it is the point's payload.
        title: The document's title.
        source: The file that the document was read from, or an empty string.
        span: The start and end offsets of the chunk in the document's text, in characters.
    """

    id: str
    score: float
    text: str
    metadata: JsonObject
    title: str
    source: str
    span: tuple[int, int]

    def to_json(self) -> JsonObject:
        """Return the hit as `vecpact search --json` and the HTTP API show it."""
        return {
            "id": self.id,
            "score": self.score,
            "text": self.text,
            "metadata": self.metadata,
            "title": self.title,
            "source": self.source,
            "span": list(self.span),
        }


def search_documents(
    handle: IndexHandle,
    vector_name: str,
    vector: Vectors,
    k: int,
    where: Where | None = None,
    *,
    ids_only: bool = False,
) -> list[Hit]:
    """Find the `k` documents whose best chunks are nearest to `vector`.

    Args:
        handle: The index to search.
        vector_name: The named vector to search.
        vector: The validated query vector.
        k: The maximum number of documents.
        where: A metadata filter.
        ids_only: Fetch only what `Hit.id` and `Hit.score` need.

    Returns:
        The hits by descending score. Equal scores are ordered by id.

    Raises:
        InputError: If `k` is out of range, or `where` is invalid.
    """
    if type(k) is not int or not 1 <= k <= MAX_K:
        raise InputError(f"{format_parameter('k')} is {format_value(k)}, but it must be an integer from 1 to {MAX_K}")

    schema = handle.state.schema
    query_filter = schema.build_where_filter(where)
    fields = [payload_keys.DOCUMENT_ID] if ids_only else []
    limit = _INITIAL_CHUNKS_PER_HIT * k
    max_limit = max(_TIE_LIMIT, _MAX_CHUNKS_PER_HIT * k)
    earlier_hits: list[Hit] = []

    while True:
        scored_points = handle.query_points(vector_name, vector, limit, query_filter, fields)
        # If another client has stored a vector with NaN, Qdrant ranks it first.
        new_hits = [_build_hit(schema, score, point) for score, point in scored_points if math.isfinite(score)]
        chunk_hits = earlier_hits + new_hits
        top_hits = select_top_hits(chunk_hits, k)

        if len(scored_points) < limit:
            return top_hits

        if len(top_hits) == k:
            is_tie_complete = min(hit.score for hit in chunk_hits) < top_hits[-1].score
            if is_tie_complete or limit == max_limit:
                return top_hits
            limit = max_limit  # More chunks may tie with the last hit.
        elif limit < max_limit:
            limit = min(_LIMIT_GROWTH_FACTOR * limit, max_limit)  # The chunks of a few documents filled the result.
        else:
            # The limit cannot grow further, so keep these hits and exclude them from the next query.
            earlier_hits = top_hits
            seen_documents = schema.build_document_filter([hit.id for hit in top_hits])
            seen_points = has_id(point.id for _, point in scored_points)
            query_filter = all_of(query_filter, none_of(seen_documents, seen_points))


def select_top_hits(hits: Iterable[Hit], k: int) -> list[Hit]:
    """Keep the best hit of each document, and return the best `k` of those."""
    best_hit_by_id: dict[str, Hit] = {}
    for hit in sorted(hits, key=lambda hit: (-hit.score, hit.id, hit.span)):
        best_hit_by_id.setdefault(hit.id, hit)
    return list(best_hit_by_id.values())[:k]


def _build_hit(schema: PayloadSchema, score: float, point: Point) -> Hit:
    payload = point.payload
    text = schema.get_text(point)
    if schema.is_managed and payload_keys.WRITE_TOKEN in payload:
        return Hit(
            id=payload[payload_keys.DOCUMENT_ID],
            score=score,
            text=text,
            metadata=payload[payload_keys.METADATA],
            title=payload[payload_keys.TITLE],
            source=payload[payload_keys.SOURCE],
            span=tuple(payload[payload_keys.SPAN]),
        )
    return Hit(schema.get_document_id(point), score, text, payload, title="", source="", span=(0, len(text)))
