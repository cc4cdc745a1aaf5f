"""The routes that write points, vectors and payloads."""

from collections.abc import Callable
from functools import partial

from vecpact.contract.errors import InputError
from vecpact.contract.json_types import JsonObject
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.operations import (
    ChangePayload,
    DeleteVectors,
    PayloadAction,
    PointWrite,
    UpdateVectors,
    UpsertPoints,
    WriteOperation,
)
from vecpact.proxy.rest.json_values import (
    get_object,
    get_string,
    require_list,
    require_object,
    require_objects,
    require_point_id,
    require_strings,
    select_key,
)
from vecpact.proxy.rest.name_mapping import map_filters
from vecpact.proxy.rest.request import Forwarding, RestRequest
from vecpact.proxy.rest.vector_values import is_inference_input, parse_vector
from vecpact.proxy.vector_names import UNNAMED_VECTOR

_VECTOR_KEYS = ("vector", "vectors")  # Qdrant accepts either


async def guard_operation(operation_name: str, request: RestRequest) -> Forwarding:
    """Guard a request whose body is one operation, with the name that the operation has in a batch."""
    view = await request.gateway.read_view(request.caller, request.collection, fresh=True)
    if view.is_exempt:
        return Forwarding()

    body = request.parse_body()
    await _guard_operations(request, view, [(operation_name, body)])
    return Forwarding(body)


async def guard_batch_update(request: RestRequest) -> Forwarding:
    """Guard a batch of operations."""
    view = await request.gateway.read_view(request.caller, request.collection, fresh=True)
    if view.is_exempt:
        return Forwarding()

    body = request.parse_body()
    operations = []
    for item in require_objects(body.get("operations"), "operations"):
        name = select_key(item, list(_PARSERS), "an operation")
        if len(item) > 1:
            raise InputError(f"an operation must have no key beside {name}")
        operations.append((name, require_object(item[name], name)))
    await _guard_operations(request, view, operations)
    return Forwarding(body)


async def _guard_operations(request: RestRequest, view: CollectionView, bodies: list[tuple[str, JsonObject]]) -> None:
    """Check the named operations, and edit their bodies in place."""
    parsed_bodies = [(body, _PARSERS[name](body)) for name, body in bodies]
    operations = [operation for _, operation in parsed_bodies if operation is not None]
    final_view = await request.gateway.guard_write(request.caller, view, operations)

    for body, operation in parsed_bodies:
        map_filters(body, final_view.names)
        if isinstance(operation, UpsertPoints | UpdateVectors):
            for point_json, point in zip(body["points"], operation.points, strict=True):
                _replace_guarded_vectors(view, point_json, point)


def _replace_guarded_vectors(view: CollectionView, point_json: JsonObject, point: PointWrite) -> None:
    if point.guarded_vectors:
        vectors = {name: value for name, value in point_json["vector"].items() if not view.names.is_guarded(name)}
        point_json["vector"] = vectors | point.guarded_vectors


def _parse_upsert(body: JsonObject) -> UpsertPoints:
    if select_key(body, ("points", "batch"), "an upsert") == "batch":
        body["points"] = _convert_batch_to_points(require_object(body.pop("batch"), "batch"))

    points = [_parse_point(point, get_object(point, "payload")) for point in require_objects(body["points"], "points")]
    is_conditional = body.get("update_filter") is not None or body.get("update_mode") not in (None, "upsert")
    return UpsertPoints(points, body.get("shard_key"), is_conditional)


def _convert_batch_to_points(batch: JsonObject) -> list[JsonObject]:
    """Convert the columns of an upsert in batch form to the equivalent list of points."""
    ids = require_list(batch.get("ids"), "ids")
    vectors = batch.get("vectors")
    columns = vectors if isinstance(vectors, dict) else {UNNAMED_VECTOR: vectors}

    points: list[JsonObject] = [{"id": point_id, "vector": {}} for point_id in ids]
    for name, column in columns.items():
        for point, vector in zip(points, _require_column(column, "vectors", len(ids)), strict=True):
            point["vector"][name] = vector
    if batch.get("payloads") is not None:
        for point, payload in zip(points, _require_column(batch["payloads"], "payloads", len(ids)), strict=True):
            point["payload"] = payload
    return points


def _require_column(value: object, name: str, id_count: int) -> list[object]:
    column = require_list(value, name)
    if len(column) != id_count:
        raise InputError(f"the batch has {id_count} ids and {len(column)} {name}, but the numbers must be equal")
    return column


def _parse_point(point: JsonObject, payload: JsonObject) -> PointWrite:
    """Parse a point, and put its vectors into the named form under the key "vector"."""
    vectors = point.pop(select_key(point, _VECTOR_KEYS, "a point"))
    if not isinstance(vectors, dict) or is_inference_input(vectors):
        vectors = {UNNAMED_VECTOR: vectors}
    point["vector"] = vectors

    values = {name: parse_vector(value) for name, value in vectors.items()}
    return PointWrite(require_point_id(point.get("id")), values, payload)


def _parse_vector_update(body: JsonObject) -> UpdateVectors:
    points = [_parse_point(point, {}) for point in require_objects(body.get("points"), "points")]
    return UpdateVectors(points, body.get("shard_key"))


def _parse_vector_deletion(body: JsonObject) -> DeleteVectors:
    key = select_key(body, _VECTOR_KEYS, "a deletion of vectors")
    return DeleteVectors(require_strings(body[key], key))


def _parse_payload_change(action: PayloadAction, body: JsonObject) -> ChangePayload:
    point_ids = None
    if body.get("filter") is None:
        point_ids = [require_point_id(point_id) for point_id in require_list(body.get("points"), "points")]

    writes_values = action in (PayloadAction.SET, PayloadAction.OVERWRITE)
    return ChangePayload(
        action,
        point_ids,
        payload=require_object(body.get("payload"), "payload") if writes_values else {},
        key=get_string(body, "key") if action is PayloadAction.SET else None,  # an overwrite ignores it
        deleted_keys=require_strings(body.get("keys"), "keys") if action is PayloadAction.DELETE else (),
        shard_key=body.get("shard_key"),
    )


def _parse_point_deletion(body: JsonObject) -> None:
    """Return no operation, because deleting points cannot violate a contract."""


_PARSERS: dict[str, Callable[[JsonObject], WriteOperation | None]] = {
    "upsert": _parse_upsert,
    "delete": _parse_point_deletion,
    "update_vectors": _parse_vector_update,
    "delete_vectors": _parse_vector_deletion,
    **{action.value: partial(_parse_payload_change, action) for action in PayloadAction},
}
