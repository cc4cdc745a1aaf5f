"""Builders for point filters in the JSON format of Qdrant's REST API, which each store translates."""

import math
from collections.abc import Iterable, Mapping

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.serving.preprocessing import encode_text

type Filter = JsonObject
type Where = Mapping[str, object]  # every key must equal its value, or one value of a list

CLAUSES = ("must", "should", "must_not")  # the keys under which a filter nests other conditions

_FLOAT_INTEGER_LIMIT = 2**53  # a float64 represents every integer of a smaller magnitude exactly
_INT64_LIMIT = 2**63


def all_of(*conditions: Filter | None) -> Filter:
    """Match the points that satisfy every condition. None is ignored."""
    return {"must": [condition for condition in conditions if condition is not None]}


def any_of(*conditions: Filter) -> Filter:
    """Match the points that satisfy at least one condition, and no point if there is no condition."""
    if not conditions:
        return {"should": [has_id([])]}  # Qdrant would treat an empty list as always true
    return {"should": list(conditions)}


def none_of(*conditions: Filter) -> Filter:
    """Match the points that satisfy none of the conditions."""
    return {"must_not": list(conditions)}


def has_id(point_ids: Iterable[str | int]) -> Filter:
    """Match the points with these ids."""
    return {"has_id": list(point_ids)}


def has_vector(vector_name: str) -> Filter:
    """Match the points that have this named vector."""
    return {"has_vector": vector_name}


def is_empty(key: str) -> Filter:
    """Match the points whose payload value is missing, null or an empty list."""
    return {"is_empty": {"key": key}}


def one_of(key: str, values: Iterable[str]) -> Filter:
    """Match the points whose payload value is one of `values`."""
    return {"key": key, "match": {"any": list(values)}}


def is_at_least(key: str, minimum: int) -> Filter:
    """Match the points whose payload value is greater than or equal to `minimum`."""
    return {"key": key, "range": {"gte": minimum}}


def matches(key: str, value: str | int) -> Filter:
    """Match the points whose payload value equals `value`."""
    return {"key": key, "match": {"value": value}}


def collect_compared_keys(filter: Filter) -> set[str]:
    """Return the payload paths, without quotes, whose values `filter` compares."""
    if "key" in filter:
        return {filter["key"].replace('"', "")}

    keys: set[str] = set()
    for clause in CLAUSES:
        for condition in filter.get(clause, ()):
            keys |= collect_compared_keys(condition)
    return keys


def build_where_filter(where: Where | None, path_prefix: str = "") -> Filter | None:
    """Translate a user's `where` argument to a filter.

    Args:
        where: Maps each key to its required value, or to a list of allowed values.
        path_prefix: The payload path under which the keys are stored, with a trailing dot.

    Returns:
        The filter, or None if `where` is None.

    Raises:
        InputError: If `where` is not a mapping, or Qdrant cannot filter on one of its keys or values.
    """
    if where is None:
        return None
    if not isinstance(where, Mapping):
        raise InputError(f"where is {format_value(where)}; it must be a dict such as {{'lang': 'en'}}")

    conditions = []
    for key, expected in where.items():
        allowed_values = expected if isinstance(expected, list | tuple | set) else [expected]
        alternatives: list[Filter] = []
        for path in build_payload_paths(key):
            alternatives += [_build_equality_condition(path_prefix + path, value) for value in allowed_values]
        conditions.append(any_of(*alternatives))
    return all_of(*conditions)


def build_payload_paths(key: str) -> list[str]:
    """Return the Qdrant payload paths that `key` can refer to.

    A key with dots is either a path of nested keys or one literal key, so both are returned, in that order. Each part
    is quoted, so that Qdrant does not interpret its characters.

    Raises:
        InputError: If `key` is empty, or contains a double quote or a backslash.
    """
    if not encode_text(key, "a filter's key") or '"' in key or "\\" in key:
        raise InputError(
            f"Qdrant cannot filter on the key {format_value(key)}; use a non-empty key without quotes or backslashes"
        )

    literal_path = f'"{key}"'
    parts = key.split(".")
    if len(parts) == 1 or not all(parts):
        return [literal_path]
    nested_path = ".".join(f'"{part}"' for part in parts)
    return [nested_path, literal_path]


def build_unchanged_value_condition(path: str, value: object) -> Filter:
    """Build a condition that a point satisfies for as long as its payload has `value` at `path`.

    Qdrant cannot compare a list or an object as one value. The condition on a list is that it still has each of its
    scalar items, and the condition on an object is that it still exists.
    """
    if value is None or value == []:
        return is_empty(path)
    if _is_comparable(value):
        return _build_equality_condition(path, value)

    items = value if isinstance(value, list) else []
    item_conditions = [_build_equality_condition(path, item) for item in items if _is_comparable(item)]
    return all_of(none_of(is_empty(path)), *item_conditions)


def _is_comparable(value: object) -> bool:
    if isinstance(value, int):
        return abs(value) < _INT64_LIMIT
    return isinstance(value, str) or (isinstance(value, float) and math.isfinite(value))


def _build_equality_condition(path: str, value: object) -> Filter:
    if value is None:
        return {"is_null": {"key": path}}
    if isinstance(value, str):
        encode_text(value, "a filter's value")  # rejects text that is not valid Unicode
        return matches(path, value)
    if isinstance(value, bool):
        return matches(path, value)

    # A range lets 2020 equal 2020.0. It compares as floats, so a large integer needs an exact match instead.
    if isinstance(value, int) and _FLOAT_INTEGER_LIMIT <= abs(value) < _INT64_LIMIT:
        return matches(path, value)
    is_small_integer = isinstance(value, int) and abs(value) < _FLOAT_INTEGER_LIMIT
    is_finite_float = isinstance(value, float) and math.isfinite(value)
    if is_small_integer or is_finite_float:
        return {"key": path, "range": {"gte": value, "lte": value}}

    raise InputError(
        f"cannot filter on {format_value(value)}; use a string, number, boolean or None, or a list of them"
    )
