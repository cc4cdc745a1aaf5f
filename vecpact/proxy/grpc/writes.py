"""The methods that change points."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from functools import partial

from google.protobuf.message import DecodeError, Message
from qdrant_client.conversions.conversion import value_to_json
from qdrant_client.grpc import UpdateMode, Value

from vecpact.contract.errors import InputError, format_value
from vecpact.index.points import PointId
from vecpact.proxy.collection_view import CollectionView
from vecpact.proxy.errors import build_route_error
from vecpact.proxy.grpc.call import UnaryCall
from vecpact.proxy.grpc.name_mapping import map_conditions
from vecpact.proxy.grpc.vectors import merge_named_vector, read_point_vectors
from vecpact.proxy.operations import (
    ChangePayload,
    DeleteVectors,
    PayloadAction,
    PointWrite,
    UpdateVectors,
    UpsertPoints,
    WriteOperation,
)
from vecpact.proxy.vector_names import VectorNames


@dataclass(frozen=True)
class _EncodedOperation:
    """One operation of a request.

    Attributes:
        kind: The operation's field name in `PointsUpdateOperation`.
        message: The operation. A request and the same operation in a batch have the same field names.
    """

    kind: str
    message: Message


async def handle_write(call: UnaryCall, *, kind: str | None = None) -> bytes:
    """Check all operations of a request, and forward it only if all are accepted.

    Args:
        call: The call.
        kind: The field name that the request would have as an operation of a batch, or None if it is a batch.
    """
    # The parsed request is several times as large as its bytes, so it is released before the wait for Qdrant.
    request_data = await _guard_request(call, kind)
    return await call.upstream.send_request(call.options, request_data)


async def _guard_request(call: UnaryCall, kind: str | None) -> bytes:
    """Return the serialized request to send to Qdrant."""
    request = call.parse_request()
    view = await call.read_view(request.collection_name, fresh=True)
    if view.is_exempt:
        return call.request_data

    encoded_operations = _list_batch_operations(request) if kind is None else [_EncodedOperation(kind, request)]
    checked_operations = [encoded for encoded in encoded_operations if encoded.kind not in _POINT_DELETIONS]
    operations = [_read_operation(encoded, view) for encoded in checked_operations]
    final_view = await call.gateway.guard_write(call.caller, view, operations) if operations else view

    for encoded, operation in zip(checked_operations, operations, strict=True):
        if isinstance(operation, UpsertPoints | UpdateVectors):
            _replace_guarded_vectors(encoded.message.points, operation.points, view.names)
    map_conditions(request, final_view.names)
    request_data: bytes = request.SerializeToString()
    return request_data


def _list_batch_operations(request: Message) -> list[_EncodedOperation]:
    encoded_operations = []
    for index, operation in enumerate(request.operations):
        kind = operation.WhichOneof("operation")
        if kind is None:
            raise InputError(f"operation {index} of the batch is empty")
        encoded_operations.append(_EncodedOperation(kind, getattr(operation, kind)))
    return encoded_operations


def _read_operation(encoded: _EncodedOperation, view: CollectionView) -> WriteOperation:
    if encoded.kind not in _OPERATION_READERS:
        raise build_route_error(f"the batch operation {encoded.kind}")
    return _OPERATION_READERS[encoded.kind](encoded.message, view.text_keys)


def _replace_guarded_vectors(point_messages: Iterable[Message], points: list[PointWrite], names: VectorNames) -> None:
    for point_message, point in zip(point_messages, points, strict=True):
        vectors = point_message.vectors
        if point.vectors and all(map(names.is_guarded, point.vectors)):
            vectors.Clear()
        elif vectors.HasField("vectors"):
            for name in filter(names.is_guarded, point.vectors):
                del vectors.vectors.vectors[name]

        for name, values in point.guarded_vectors.items():
            merge_named_vector(vectors, name, values)


def _read_upsert(message: Message, text_keys: Set[str]) -> UpsertPoints:
    points = [
        PointWrite(_read_point_id(point.id), read_point_vectors(point.vectors), _read_texts(point.payload, text_keys))
        for point in message.points
    ]
    is_conditional = message.HasField("update_filter") or message.update_mode != UpdateMode.Upsert
    return UpsertPoints(points, shard_key=_read_shard_key(message), is_conditional=is_conditional)


def _read_update_vectors(message: Message, text_keys: Set[str]) -> UpdateVectors:
    points = [PointWrite(_read_point_id(point.id), read_point_vectors(point.vectors), {}) for point in message.points]
    return UpdateVectors(points, shard_key=_read_shard_key(message))


def _read_delete_vectors(message: Message, text_keys: Set[str]) -> DeleteVectors:
    return DeleteVectors(list(message.vectors.names))


def _read_new_payload(action: PayloadAction, message: Message, text_keys: Set[str]) -> ChangePayload:
    # Qdrant ignores the key of an overwrite, and replaces the complete payload.
    has_key = action is PayloadAction.SET and message.HasField("key")
    return ChangePayload(
        action,
        _read_selected_ids(message.points_selector),
        payload={key: _decode_value(key, value.SerializeToString()) for key, value in message.payload.items()},
        key=message.key if has_key else None,
        shard_key=_read_shard_key(message),
    )


def _read_delete_payload(message: Message, text_keys: Set[str]) -> ChangePayload:
    return ChangePayload(
        PayloadAction.DELETE,
        _read_selected_ids(message.points_selector),
        deleted_keys=list(message.keys),
        shard_key=_read_shard_key(message),
    )


def _read_clear_payload(message: Message, text_keys: Set[str]) -> ChangePayload:
    return ChangePayload(PayloadAction.CLEAR, _read_selected_ids(message.points), shard_key=_read_shard_key(message))


def _read_deprecated_clear_payload(selector: Message, text_keys: Set[str]) -> ChangePayload:
    return ChangePayload(PayloadAction.CLEAR, _read_selected_ids(selector))


def _read_texts(payload: Mapping[str, bytes], text_keys: Set[str]) -> dict[str, object]:
    """Decode the values of `text_keys` in the payload of a point, and no others."""
    return {key: _decode_value(key, payload[key]) for key in text_keys if key in payload}


def _decode_value(key: str, data: bytes) -> object:
    try:
        return value_to_json(Value.FromString(data))
    except (DecodeError, ValueError) as error:
        raise InputError(f"the payload field {format_value(key)} is not a valid qdrant.Value message") from error


def _read_point_id(message: Message) -> PointId:
    point_id: PointId = message.uuid or message.num
    return point_id


def _read_selected_ids(selector: Message) -> list[PointId] | None:
    """Return the ids in a `PointsSelector`, or None if it selects by a filter."""
    if not selector.HasField("points"):
        return None
    return [_read_point_id(point_id) for point_id in selector.points.ids]


def _read_shard_key(message: Message) -> object:
    """Return the shard key selector of an operation in its REST form."""
    selector = message.shard_key_selector
    shard_keys = [_read_single_shard_key(shard_key) for shard_key in selector.shard_keys]
    if len(shard_keys) == 1 and selector.HasField("fallback"):
        return {"target": shard_keys[0], "fallback": _read_single_shard_key(selector.fallback)}
    return shard_keys or None


def _read_single_shard_key(shard_key: Message) -> object:
    return shard_key.keyword if shard_key.HasField("keyword") else shard_key.number


_POINT_DELETIONS = frozenset({"delete_points", "delete_deprecated"})  # only their filters need a translation
_OPERATION_READERS: dict[str, Callable[[Message, Set[str]], WriteOperation]] = {
    "upsert": _read_upsert,
    "update_vectors": _read_update_vectors,
    "delete_vectors": _read_delete_vectors,
    "set_payload": partial(_read_new_payload, PayloadAction.SET),
    "overwrite_payload": partial(_read_new_payload, PayloadAction.OVERWRITE),
    "delete_payload": _read_delete_payload,
    "clear_payload": _read_clear_payload,
    "clear_payload_deprecated": _read_deprecated_clear_payload,
}
