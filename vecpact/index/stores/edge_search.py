"""Nearest-neighbor search in the embedded engine."""

import qdrant_edge

from vecpact.contract.vectors import Vectors
from vecpact.index.filters import Filter, all_of, collect_compared_keys, has_id
from vecpact.index.stores.base import MIN_HNSW_EF, QUANTIZATION_OVERSAMPLING
from vecpact.index.stores.edge_conversion import from_engine_id, to_optional_engine_filter

_INITIAL_CANDIDATES_PER_RESULT = 16
_MIN_SCANNED_POINTS_PER_CANDIDATE = 8  # with more candidates, trying them costs as much as it could save


def search_shard(
    shard: qdrant_edge.EdgeShard,
    vector_name: str,
    vector: Vectors,
    limit: int,
    filter: Filter | None,
    with_payload: qdrant_edge.WithPayloadType,
) -> list[qdrant_edge.ScoredPoint]:
    """Return the `limit` points that are nearest to `vector` and match `filter`.

    Without a payload index, a filter makes the engine read the payload of every point. To avoid that, the filter is
    first tried on the nearest points only.
    """
    query = qdrant_edge.Query.Nearest(vector.tolist(), using=vector_name)

    scanned_count = _count_scanned_points(shard, filter) if filter else 0
    candidate_count = _INITIAL_CANDIDATES_PER_RESULT * limit
    while _MIN_SCANNED_POINTS_PER_CANDIDATE * candidate_count < scanned_count:
        candidates = _run_query(shard, query, candidate_count, None, with_payload=False)
        is_candidate = has_id(from_engine_id(candidate.id) for candidate in candidates)
        results = _run_query(shard, query, limit, all_of(is_candidate, filter), with_payload)
        if len(results) == limit:
            return results
        if not results:
            break
        candidate_count *= 2 * limit // len(results)  # twice what the observed match rate would need

    return _run_query(shard, query, limit, filter, with_payload)


def _run_query(
    shard: qdrant_edge.EdgeShard,
    query: qdrant_edge.Query,
    limit: int,
    filter: Filter | None,
    with_payload: qdrant_edge.WithPayloadType,
) -> list[qdrant_edge.ScoredPoint]:
    quantization = qdrant_edge.QuantizationSearchParams(rescore=True, oversampling=QUANTIZATION_OVERSAMPLING)
    request = qdrant_edge.QueryRequest(
        limit,
        query=query,
        filter=to_optional_engine_filter(filter),
        with_payload=with_payload,
        params=qdrant_edge.SearchParams(hnsw_ef=max(MIN_HNSW_EF, limit), quantization=quantization),
    )
    return shard.query(request)


def _count_scanned_points(shard: qdrant_edge.EdgeShard, filter: Filter) -> int:
    """Return how many payloads the engine would read for `filter`: all, unless one of its keys has an index."""
    info = shard.info()
    indexed_keys = (key.replace('"', "") for key in info.payload_schema)
    return info.points_count if collect_compared_keys(filter).isdisjoint(indexed_keys) else 0
