"""The routes that search and read points."""

from collections.abc import Sequence
from functools import partial

from vecpact.contract.json_types import JsonObject
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.rest.json_values import require_object, require_objects, require_string
from vecpact.proxy.rest.name_mapping import map_filters, map_point_vectors, map_result_vectors, map_vector_selector
from vecpact.proxy.rest.query_stages import StageParser
from vecpact.proxy.rest.request import Forwarding, RestRequest
from vecpact.proxy.vector_names import VectorNames


async def guard_search(parse_stages: StageParser, request: RestRequest) -> Forwarding:
    """Guard one search, whose stages `parse_stages` finds."""
    body = request.parse_body()
    view = await _guard_searches(parse_stages, request, [body])
    return _build_forwarding(body, view, has_vectors=map_vector_selector(body, view.names))


async def guard_search_batch(parse_stages: StageParser, request: RestRequest) -> Forwarding:
    """Guard a batch of searches."""
    body = request.parse_body()
    searches = require_objects(body.get("searches"), "searches")
    view = await _guard_searches(parse_stages, request, searches)
    selections = [map_vector_selector(search, view.names) for search in searches]
    return _build_forwarding(body, view, has_vectors=any(selections))


async def guard_group_search(parse_stages: StageParser, request: RestRequest) -> Forwarding:
    """Guard a search for groups, which can also read one point of another collection for each group."""
    body = request.parse_body()
    view = await _guard_searches(parse_stages, request, [body])
    has_vectors = map_vector_selector(body, view.names)

    lookup = body.get("with_lookup")
    if lookup is not None and not isinstance(lookup, str):  # a bare collection name selects no vectors
        lookup = require_object(lookup, "with_lookup")
        collection = require_string(lookup.get("collection"), "the collection of with_lookup")
        lookup_view = await request.gateway.read_view(request.caller, collection)
        if map_vector_selector(lookup, lookup_view.names):
            return Forwarding(body, partial(_map_group_vectors, view.names, lookup_view.names), view)
    return _build_forwarding(body, view, has_vectors=has_vectors)


async def map_read(request: RestRequest) -> Forwarding:
    """Translate the vector names of a scroll, a retrieval, a count or a facet request."""
    view = await request.gateway.read_view(request.caller, request.collection)
    if view.state is None:
        return Forwarding(read_view=view)

    body = request.parse_body()
    map_filters(body, view.names)
    return _build_forwarding(body, view, has_vectors=map_vector_selector(body, view.names))


async def map_point_read(request: RestRequest) -> Forwarding:
    """Translate the vector names in the response for one point."""
    view = await request.gateway.read_view(request.caller, request.collection)
    return _build_forwarding(None, view, has_vectors=not view.names.is_identity)


async def _guard_searches(
    parse_stages: StageParser, request: RestRequest, searches: Sequence[JsonObject]
) -> CollectionView:
    """Check the stages of all searches, edit them in place, and return the view that they were checked against."""
    json_stages = []
    for search in searches:
        json_stages += parse_stages(search)

    stages = [json_stage.stage for json_stage in json_stages]
    view, routes = await request.gateway.guard_query(request.caller, request.collection, stages)
    for json_stage, route in zip(json_stages, routes, strict=True):
        json_stage.apply_route(route, view.names)
    return view


def _build_forwarding(body: JsonObject | None, view: CollectionView, *, has_vectors: bool) -> Forwarding:
    return Forwarding(body, partial(map_result_vectors, view.names) if has_vectors else None, view)


def _map_group_vectors(names: VectorNames, lookup_names: VectorNames, result: JsonObject) -> None:
    map_result_vectors(names, result)
    for group in result["groups"]:
        if group.get("lookup"):
            map_point_vectors(group["lookup"], lookup_names)
