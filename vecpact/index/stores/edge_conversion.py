"""Conversions between vecpact's points and filters and the types of the embedded engine."""

from collections.abc import Sequence

import numpy as np
import qdrant_edge

from vecpact.index.filters import CLAUSES, Filter
from vecpact.index.points import Point, PointId


def from_engine_id(point_id: qdrant_edge.PointId) -> PointId:
    """Convert a point id, which the engine returns as an integer or a UUID object."""
    return point_id if isinstance(point_id, int) else str(point_id)


def from_engine_point(record: qdrant_edge.Record | qdrant_edge.ScoredPoint) -> Point:
    """Convert a result of a scroll or a search."""
    engine_vectors = record.vector
    vectors = {}
    if isinstance(engine_vectors, dict):
        vectors = {name: np.array(values, np.float32) for name, values in engine_vectors.items()}
    return Point(from_engine_id(record.id), record.payload or {}, vectors)


def to_engine_filter(filter: Filter) -> qdrant_edge.Filter:
    """Convert a filter that consists of clauses, as `all_of`, `any_of` and `none_of` return it."""
    if not filter.keys() <= set(CLAUSES):  # ignoring a bare condition would match every point
        raise TypeError(f"expected a filter with the keys {CLAUSES}, got the keys {list(filter)}")
    return qdrant_edge.Filter(
        must=_to_engine_conditions(filter.get("must")),
        should=_to_engine_conditions(filter.get("should")),
        must_not=_to_engine_conditions(filter.get("must_not")),
    )


def to_optional_engine_filter(filter: Filter | None) -> qdrant_edge.Filter | None:
    """Convert a filter, if there is one."""
    return None if filter is None else to_engine_filter(filter)


def _to_engine_conditions(conditions: Sequence[Filter] | None) -> list[qdrant_edge.ConditionType] | None:
    return None if conditions is None else list(map(_to_engine_condition, conditions))


def _to_engine_condition(condition: Filter) -> qdrant_edge.ConditionType:
    match condition:
        case {"has_id": point_ids}:
            return qdrant_edge.HasIdCondition(set(point_ids))
        case {"has_vector": vector_name}:
            return qdrant_edge.HasVectorCondition(vector_name)
        case {"is_empty": {"key": key}}:
            return qdrant_edge.IsEmptyCondition(key)
        case {"is_null": {"key": key}}:
            return qdrant_edge.IsNullCondition(key)
        case {"key": key, "range": bounds}:
            return qdrant_edge.FieldCondition(key, range=qdrant_edge.RangeFloat(**bounds))
        case {"key": key, "match": {"any": values}}:
            return qdrant_edge.FieldCondition(key, match=qdrant_edge.MatchAny(values))
        case {"key": key, "match": {"value": value}}:
            if isinstance(value, bool):
                value = np.bool_(value)  # the binding reads Python's True as the integer 1
            return qdrant_edge.FieldCondition(key, match=qdrant_edge.MatchValue(value))
    return to_engine_filter(condition)
