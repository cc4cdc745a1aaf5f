"""Translation of vector names in the filters and selectors of a request, and in the points of a response."""

from collections.abc import Iterator

from vecpact.contract.json_types import JsonObject
from vecpact.proxy.rest.json_values import require_strings
from vecpact.proxy.vector_names import UNNAMED_VECTOR, VectorNames

_FILTER_KEYS = ("filter", "update_filter", "params")  # search parameters can have a filter for IDF statistics
_SELECTOR_KEYS = ("with_vector", "with_vectors")  # each is an alias of the other in some requests
_LITERAL_KEYS = frozenset({"has_id", "match"})  # their values can be long, and contain no condition


def map_filters(request: JsonObject, names: VectorNames) -> None:
    """Translate the `has_vector` conditions in the filters of a request or a prefetch, in place."""
    for key in _FILTER_KEYS:
        map_conditions(request.get(key), names)


def map_conditions(value: object, names: VectorNames) -> None:
    """Translate the `has_vector` conditions at any depth of a filter or a formula, in place."""
    if isinstance(value, list):
        for item in value:
            map_conditions(item, names)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key == "has_vector" and isinstance(item, str):
                value[key] = names.to_upstream(item)
            elif key not in _LITERAL_KEYS:
                map_conditions(item, names)


def map_vector_selector(request: JsonObject, names: VectorNames) -> bool:
    """Translate the names in `with_vector`, in place, and return whether the response's vectors need translation."""
    has_vectors = False
    for key in _SELECTOR_KEYS:
        selector = request.get(key)
        if isinstance(selector, list):
            request[key] = sorted({names.to_upstream(name) for name in require_strings(selector, key)})
        if selector:
            has_vectors = True
    return has_vectors and not names.is_identity


def map_result_vectors(names: VectorNames, result: object) -> None:
    """Give the vectors of all points in the result of a read the client's names, in place."""
    for point in _iter_points(result):
        map_point_vectors(point, names)


def map_point_vectors(point: JsonObject, names: VectorNames) -> None:
    """Give the vectors of one point the client's names, and remove those that clients must not see."""
    vectors = point.get("vector")
    if vectors is None:
        return
    if isinstance(vectors, list):
        vectors = {UNNAMED_VECTOR: vectors}
    point["vector"] = to_client_form(vectors, names)


def to_client_form(values_by_upstream_name: JsonObject, names: VectorNames) -> object:
    """Return values by the client's vector names or, as Qdrant does, the bare value if only the unnamed one is left."""
    values = {}
    for upstream_name, value in values_by_upstream_name.items():
        client_name = names.to_client(upstream_name)
        if client_name is not None:
            values[client_name] = value
    return values[UNNAMED_VECTOR] if values.keys() == {UNNAMED_VECTOR} else values


def _iter_points(result: object) -> Iterator[JsonObject]:
    """Iterate over a point, or the points of a list, a page, a batch or groups."""
    if isinstance(result, list):
        for item in result:
            yield from _iter_points(item)
    elif isinstance(result, dict):
        for key in ("points", "groups", "hits"):
            if key in result:
                yield from _iter_points(result[key])
                return
        yield result
