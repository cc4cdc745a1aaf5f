"""Filters on unindexed payload keys, for a server whose strict mode refuses them (Qdrant Cloud's default).

A payload index on the text would hold all of it in memory, and vecpact does not add indexes to an application's
collection. So the server evaluates the conditions on ids and vectors, and this module evaluates the payload conditions
on the points that remain.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Protocol

from vecpact.index.filters import CLAUSES, Filter, all_of, any_of, has_id, none_of
from vecpact.index.points import Payload, Point, PointId
from vecpact.index.stores.base import PAGE_SIZE, PayloadFields, PointPage

_CANDIDATES_PER_RESULT = (4, 64)  # of the two attempts that are made before all payloads are read
_MAX_EXTRA_CANDIDATES = 4 * PAGE_SIZE
_IDS_PER_QUERY = 16 * PAGE_SIZE
_PATH_PART_PATTERN = re.compile(r'"([^"]*)"|([^."]+)')  # a key with or without quotes


class PageReader(Protocol):
    """Scrolls a collection on the server."""

    def __call__(self, filter: Filter, fields: PayloadFields, limit: int, offset: PointId | None) -> PointPage:
        """Read up to `limit` points that match `filter`, starting with the id `offset`."""


class ClientSideFilter:
    """Finds the points that match `filter`, using only requests without payload conditions.

    Attributes:
        certain_matches: A filter for the points that match whatever their payload is.
    """

    def __init__(self, filter: Filter, read_page: PageReader) -> None:
        self._filter = filter
        self._read_page = read_page
        self._paths = sorted(set(_iter_payload_paths(filter)))
        self._possible_matches = _build_bound(filter, is_upper=True)
        self.certain_matches = _build_bound(filter, is_upper=False)

    def query_ids(self, run_query: Callable[[Filter, int], list[PointId]], limit: int) -> list[PointId]:
        """Return the first `limit` results of a query that match.

        Args:
            run_query: Takes a filter and a limit, and returns the ids of the query's results in order.
            limit: The maximum number of ids.
        """
        for candidates_per_result in _CANDIDATES_PER_RESULT:
            candidate_count = min(candidates_per_result * limit, limit + _MAX_EXTRA_CANDIDATES)
            candidate_ids = run_query(self._possible_matches, candidate_count)
            page = self._read_page(all_of(has_id(candidate_ids)), self._paths, candidate_count, None)
            matching_ids = set(self._select_matching_ids(page.points))
            if len(matching_ids) >= limit or len(candidate_ids) < candidate_count:
                return [point_id for point_id in candidate_ids if point_id in matching_ids][:limit]

        # Few points match. Find all of them, and keep the best results across batches.
        best_ids: list[PointId] = []
        for batch in batched(self.iter_ids(), _IDS_PER_QUERY, strict=False):
            best_ids = run_query(all_of(has_id([*best_ids, *batch])), limit)
        return best_ids

    def iter_ids(self, condition: Filter | None = None, offset: PointId | None = None) -> Iterator[PointId]:
        """Yield the ids of the points that match and also satisfy `condition`, in order, starting with `offset`."""
        while True:
            page = self._read_page(all_of(self._possible_matches, condition), self._paths, PAGE_SIZE, offset)
            yield from self._select_matching_ids(page.points)
            if page.next_offset is None:
                return
            offset = page.next_offset

    def count_uncertain_matches(self) -> int:
        """Return the number of matching points that `certain_matches` does not include."""
        return sum(1 for _ in self.iter_ids(none_of(self.certain_matches)))

    def _select_matching_ids(self, points: Sequence[Point]) -> list[PointId]:
        """Replace each payload condition with the ids that satisfy it, and let the server evaluate the result."""
        if not points:
            return []

        def substitute_ids(condition: Filter, _is_negated: bool) -> Filter:
            return has_id(point.id for point in points if _evaluate_condition(condition, point.payload))

        resolved_filter = all_of(has_id(point.id for point in points), _rewrite_filter(self._filter, substitute_ids))
        page = self._read_page(resolved_filter, False, len(points), None)
        return [point.id for point in page.points]


def _get_payload_path(condition: Filter) -> str | None:
    """Return the payload path that a condition reads, or None for a clause or a condition on ids or vectors."""
    field_condition: dict[str, str] = condition.get("is_empty") or condition.get("is_null") or condition
    return field_condition.get("key")


def _iter_payload_paths(filter: Filter) -> Iterator[str]:
    if path := _get_payload_path(filter):
        yield path
    for clause in CLAUSES:
        for condition in filter.get(clause, ()):
            yield from _iter_payload_paths(condition)


def _rewrite_filter(filter: Filter, substitute: Callable[[Filter, bool], Filter], is_negated: bool = False) -> Filter:
    """Return `filter` with each payload condition replaced by `substitute(condition, is_negated)`."""
    if _get_payload_path(filter):
        return substitute(filter, is_negated)
    if filter.keys().isdisjoint(CLAUSES):
        return filter

    rewritten_filter = {}
    for clause, conditions in filter.items():
        is_clause_negated = not is_negated if clause == "must_not" else is_negated
        rewritten_filter[clause] = [
            _rewrite_filter(condition, substitute, is_clause_negated) for condition in conditions
        ]
    return rewritten_filter


def _build_bound(filter: Filter, *, is_upper: bool) -> Filter:
    """Build a filter without payload conditions that matches a superset of `filter` if `is_upper`, else a subset."""
    always_false = any_of()
    always_true = none_of(always_false)

    def substitute_constant(_condition: Filter, is_negated: bool) -> Filter:
        return always_true if is_upper != is_negated else always_false

    return _rewrite_filter(filter, substitute_constant)


def _evaluate_condition(condition: Filter, payload: Payload) -> bool:
    """Evaluate a payload condition from `filters` as Qdrant does: a list matches if any of its items does."""
    value: object = payload
    for quoted_key, plain_key in _PATH_PART_PATTERN.findall(_get_payload_path(condition) or ""):
        key = quoted_key or plain_key
        if not isinstance(value, dict) or key not in value:
            return "is_empty" in condition
        value = value[key]

    items = value if isinstance(value, list) else [value]
    if "is_empty" in condition:
        return value is None or value == []
    if "is_null" in condition:
        return None in items
    if "range" in condition:
        bounds = condition["range"]
        numbers = (item for item in items if type(item) in (int, float))
        return any(bounds.get("gte", number) <= number <= bounds.get("lte", number) for number in numbers)

    match_condition = condition["match"]
    expected_values = match_condition["any"] if "any" in match_condition else [match_condition["value"]]
    return any(_contains_with_same_type(expected_values, item) for item in items)


def _contains_with_same_type(values: Sequence[object], item: object) -> bool:
    """Unlike `in`, this distinguishes 1 from 1.0 and from True."""
    return any(item == value and type(item) is type(value) for value in values)
