"""The methods that search and read points."""

import grpc
from google.protobuf.message import Message

from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.grpc.call import UnaryCall
from vecpact.proxy.grpc.messages import find_messages, has_field
from vecpact.proxy.grpc.name_mapping import map_conditions, map_returned_vectors, map_vector_selector
from vecpact.proxy.grpc.stages import StageReader
from vecpact.proxy.vector_names import VectorNames

# Qdrant's statuses for a vector name that a cached view has and the collection does not.
_OUTDATED_VIEW_CODES = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)


async def handle_read(
    call: UnaryCall, *, read_stages: StageReader | None = None, batch_field: str | None = None, can_retry: bool = True
) -> bytes:
    """Check and forward a request that changes nothing, and translate the vector names in it and in its response.

    Args:
        call: The call.
        read_stages: Finds the vectors of one query. None for a method that compares no vectors.
        batch_field: The field with the queries, if the request is a batch.
        can_retry: Whether to repeat the call once if it failed because the collection's cached state was outdated.
    """
    request = call.parse_request()
    queries = [request] if batch_field is None else list(getattr(request, batch_field))
    view = await _route_queries(call, request.collection_name, queries, read_stages)

    map_conditions(request, view.names)
    selections = [map_vector_selector(query, view.names) for query in queries]
    point_names = view.names if any(selections) and not view.names.is_identity else None
    lookup_names = await _map_group_lookup(call, request)

    try:
        response_data = await call.forward_message(request)
    except grpc.aio.AioRpcError as error:
        if can_retry and error.code() in _OUTDATED_VIEW_CODES and await call.gateway.is_outdated(call.caller, view):
            return await handle_read(call, read_stages=read_stages, batch_field=batch_field, can_retry=False)
        raise

    if point_names is None and lookup_names is None:
        return response_data
    return _map_response(call.parse_response(response_data), point_names, lookup_names)


async def _route_queries(
    call: UnaryCall, collection_name: str, queries: list[Message], read_stages: StageReader | None
) -> CollectionView:
    """Check the vectors of `queries`, and point each stage to its named vector. Return the view that was used."""
    if read_stages is None:
        return await call.read_view(collection_name)

    encoded_stages = []
    for query in queries:
        encoded_stages.extend(read_stages(query))
    stages = [encoded.stage for encoded in encoded_stages]
    view, routes = await call.gateway.guard_query(call.caller, collection_name, stages)
    for encoded, route in zip(encoded_stages, routes, strict=True):
        encoded.apply_route(route)
    return view


async def _map_group_lookup(call: UnaryCall, request: Message) -> VectorNames | None:
    """Translate the selector in `with_lookup`, and return the names of its collection if it selects vectors."""
    if not has_field(request, "with_lookup") or not request.with_lookup.HasField("with_vectors"):
        return None
    lookup_view = await call.read_view(request.with_lookup.collection)
    return lookup_view.names if map_vector_selector(request.with_lookup, lookup_view.names) else None


def _map_response(response: Message, point_names: VectorNames | None, lookup_names: VectorNames | None) -> bytes:
    """Translate the vector names of the returned points. None stands for points that need no translation."""
    groups = list(find_messages(response, "PointGroup"))
    if lookup_names is not None:
        for group in groups:
            map_returned_vectors(group.lookup, lookup_names)

    if point_names is not None:
        points = list(find_messages(response, "ScoredPoint"))
        if not groups:  # in a group, a retrieved point belongs to the lookup collection
            points.extend(find_messages(response, "RetrievedPoint"))
        for point in points:
            map_returned_vectors(point, point_names)

    response_data: bytes = response.SerializeToString()
    return response_data
