"""Extraction of the stages of a query from its JSON, and application of the guard's routes to that JSON."""

from collections.abc import Callable
from dataclasses import dataclass

from vecpact.contract.errors import InputError
from vecpact.contract.json_types import JsonObject
from vecpact.proxy.operations import LookupSource, Opaque, QueryStage, StageRoute
from vecpact.proxy.rest.json_values import (
    get_object,
    get_objects,
    get_string,
    require_list,
    require_object,
    require_string,
    select_key,
)
from vecpact.proxy.rest.name_mapping import map_conditions, map_filters
from vecpact.proxy.rest.vector_values import is_vector_object, parse_query_input
from vecpact.proxy.vector_names import UNNAMED_VECTOR, VectorNames

_TEXT_QUERY = "text"  # a full-text search, whose `using` names a payload field
_VECTOR_QUERIES = ("nearest", "recommend", "discover", "context", "relevance_feedback")
_QUERY_KINDS = (*_VECTOR_QUERIES, "order_by", "fusion", "rrf", "dbsf", "formula", "sample", _TEXT_QUERY)
_QUERY_OPTIONS = frozenset({"mmr", "defaults"})


@dataclass(frozen=True, slots=True)
class _InputLocation:
    """The position of a vector input: the value of `parent[key]`, or with `index` an item of that array."""

    parent: JsonObject
    key: str
    index: int | None = None

    def read_value(self) -> object:
        value = self.parent.get(self.key)
        return value if self.index is None else self.parent[self.key][self.index]

    def write_value(self, value: object) -> None:
        if self.index is None:
            self.parent[self.key] = value
        else:
            self.parent[self.key][self.index] = value


@dataclass(frozen=True, slots=True)
class JsonStage:
    """A query stage together with the parts of the request that it was parsed from.

    Attributes:
        stage: The input for the guard.
        request: The object of the search or the prefetch.
        locations: The position of each of the stage's inputs.
        name_location: The position of the vector's name.
    """

    stage: QueryStage
    request: JsonObject
    locations: list[_InputLocation]
    name_location: _InputLocation

    def apply_route(self, route: StageRoute, names: VectorNames) -> None:
        """Edit the request in place."""
        if route.using != self.stage.using:
            self.name_location.write_value(route.using)
        if route.lookup_vector is not None:
            self.request["lookup_from"]["vector"] = route.lookup_vector
        for location, vector in zip(self.locations, route.vectors, strict=False):  # a matrix has no location
            if vector is not None:
                location.write_value(vector)

        map_filters(self.request, names)
        query = self.request.get("query")
        if isinstance(query, dict):
            map_conditions(query.get("formula"), names)


type StageParser = Callable[[JsonObject], list[JsonStage]]


def parse_query(request: JsonObject) -> list[JsonStage]:
    """Return the stages of a universal query: its own, and those of its prefetches at any depth."""
    query = request.get("query")
    locations = []
    is_text_query = False
    if isinstance(query, dict) and not is_vector_object(query):
        kind = _get_query_kind(query)
        locations = _locate_query_inputs(query, kind)
        is_text_query = kind == _TEXT_QUERY
    elif query is not None:
        locations = [_InputLocation(request, "query")]

    using = UNNAMED_VECTOR if is_text_query else _get_using(request)
    stages = [_build_stage(request, using, locations, _parse_lookup(request, None))]
    for prefetch in get_objects(request, "prefetch"):
        stages += parse_query(prefetch)
    return stages


def parse_search(request: JsonObject) -> list[JsonStage]:
    """Return the stage of a legacy search, and put its vector into the named form."""
    vector = request.get("vector")
    if not isinstance(vector, dict):
        vector = {"name": UNNAMED_VECTOR, "vector": vector}
        request["vector"] = vector

    location = _InputLocation(vector, "vector")
    name = require_string(vector.get("name"), "the name of the vector")
    stage = QueryStage(name, [parse_query_input(location.read_value())])
    return [JsonStage(stage, request, [location], _InputLocation(vector, "name"))]


def parse_recommend(request: JsonObject) -> list[JsonStage]:
    """Return the stage of a legacy recommendation."""
    lookup = _parse_lookup(request, UNNAMED_VECTOR)
    return [_build_stage(request, _get_using(request), _locate_examples(request), lookup)]


def parse_discover(request: JsonObject) -> list[JsonStage]:
    """Return the stage of a legacy discovery."""
    lookup = _parse_lookup(request, UNNAMED_VECTOR)
    return [_build_stage(request, _get_using(request), _locate_target_and_context(request), lookup)]


def parse_matrix(request: JsonObject) -> list[JsonStage]:
    """Return the stage of a distance matrix, which compares stored vectors."""
    stage = QueryStage(_get_using(request), [Opaque.POINT_ID])
    return [JsonStage(stage, request, [], _InputLocation(request, "using"))]


def _build_stage(
    request: JsonObject, using: str, locations: list[_InputLocation], lookup: LookupSource | None
) -> JsonStage:
    inputs = [parse_query_input(location.read_value()) for location in locations]
    return JsonStage(QueryStage(using, inputs, lookup), request, locations, _InputLocation(request, "using"))


def _get_using(request: JsonObject) -> str:
    return get_string(request, "using") or UNNAMED_VECTOR


def _parse_lookup(request: JsonObject, default_name: str | None) -> LookupSource | None:
    if request.get("lookup_from") is None:
        return None
    lookup = get_object(request, "lookup_from")
    collection = require_string(lookup.get("collection"), "the collection of lookup_from")
    name = get_string(lookup, "vector")
    return LookupSource(collection, default_name if name is None else name)


def _get_query_kind(query: JsonObject) -> str:
    kind = select_key(query, _QUERY_KINDS, "a query")
    if not query.keys() - {kind} <= _QUERY_OPTIONS:
        raise InputError(f"a {kind} query has a key that the proxy does not know, so it cannot be checked")
    return kind


def _locate_query_inputs(query: JsonObject, kind: str) -> list[_InputLocation]:
    match kind:
        case "nearest":
            return [_InputLocation(query, kind)]
        case "recommend":
            return _locate_examples(require_object(query[kind], kind))
        case "discover":
            return _locate_target_and_context(require_object(query[kind], kind))
        case "context":
            return _locate_context(query)
        case "relevance_feedback":
            feedback = require_object(query[kind], kind)
            examples = [_InputLocation(item, "example") for item in get_objects(feedback, "feedback")]
            return [_InputLocation(feedback, "target"), *examples]
        case _:
            return []


def _locate_examples(parent: JsonObject) -> list[_InputLocation]:
    locations = []
    for key in ("positive", "negative"):
        if parent.get(key) is not None:
            example_count = len(require_list(parent[key], key))
            locations += [_InputLocation(parent, key, index) for index in range(example_count)]
    return locations


def _locate_target_and_context(parent: JsonObject) -> list[_InputLocation]:
    if parent.get("target") is None:
        return _locate_context(parent)
    return [_InputLocation(parent, "target"), *_locate_context(parent)]


def _locate_context(parent: JsonObject) -> list[_InputLocation]:
    locations = []
    for pair in get_objects(parent, "context"):
        locations += [_InputLocation(pair, "positive"), _InputLocation(pair, "negative")]
    return locations
