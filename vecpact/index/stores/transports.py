"""Bulk reads and writes of points on a server, for each protocol of qdrant-client."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import override
from urllib.parse import quote

import numpy as np
from grpc import Channel
from qdrant_client import QdrantClient, grpc, models
from qdrant_client.conversions.conversion import RestToGrpc, grpc_to_payload

from vecpact.contract.vectors import Vectors
from vecpact.index import payload_keys
from vecpact.index.filters import Filter
from vecpact.index.points import Payload, Point, PointId
from vecpact.index.stores.base import PayloadFields, PointPage
from vecpact.index.stores.protobuf_encoding import encode_points
from vecpact.utils.settings import get_request_timeout

_MAX_REQUEST_CHARACTERS = 2**20  # far below Qdrant's 32 MiB; a larger request only costs page faults
_POINT_OVERHEAD_CHARACTERS = 400
_FLOAT32_BYTES = 4
_UNNAMED_VECTOR = ""

# Each replica evaluates the condition of a write for itself, so all of them must see the writes in the same order.
_WRITE_ORDERING = models.WriteOrdering.STRONG
_GRPC_WRITE_ORDERING = grpc.WriteOrdering(type=grpc.Strong)


class Transport(ABC):
    """Sends points to one collection and reads them back. By default, it writes with the client's ordinary methods.

    Each call is one request without retries. A write returns whether the server reports that it was applied.

    Attributes:
        can_drop_unnamed_vector: Whether the protocol can delete the vector whose name is "".
    """

    can_drop_unnamed_vector = True

    def __init__(self, client: QdrantClient, collection_name: str) -> None:
        self._client = client
        self._collection_name = collection_name

    def split_into_batches(self, points: Sequence[Point]) -> Iterator[Sequence[Point]]:
        """Yield consecutive slices of `points` that each fit in one request. An oversized point is sent by itself."""
        batch_start = 0
        batch_size = 0
        for index, point in enumerate(points):
            point_size = _estimate_request_characters(point)
            if batch_size + point_size > _MAX_REQUEST_CHARACTERS and index > batch_start:
                yield points[batch_start:index]
                batch_start = index
                batch_size = 0
            batch_size += point_size
        if points:
            yield points[batch_start:]

    def upsert(self, points: Sequence[Point]) -> bool:
        """Insert or replace points."""
        rows = [
            models.PointStruct.model_construct(id=point.id, payload=point.payload, vector=point.to_vector_lists())
            for point in points
        ]
        return _is_completed(self._client.upsert(self._collection_name, rows, wait=True, ordering=_WRITE_ORDERING))

    def update_vectors(self, points: Sequence[Point], condition: Filter) -> bool:
        """Set the vectors of the points that satisfy `condition`."""
        rows = [models.PointVectors.model_construct(id=point.id, vector=point.to_vector_lists()) for point in points]
        result = self._client.update_vectors(
            self._collection_name, rows, wait=True, ordering=_WRITE_ORDERING, update_filter=to_filter_model(condition)
        )
        return _is_completed(result)

    def delete(self, filter: Filter) -> bool:
        """Delete the points that match `filter`."""
        selector = to_filter_model(filter)
        return _is_completed(self._client.delete(self._collection_name, selector, wait=True, ordering=_WRITE_ORDERING))

    @abstractmethod
    def scroll_page(
        self,
        filter: Filter | None,
        fields: PayloadFields,
        vector_names: Sequence[str],
        limit: int,
        offset: PointId | None,
    ) -> PointPage:
        """Read up to `limit` points that match `filter`, starting with the id `offset`."""


class LocalTransport(Transport):
    """The transport for the client's local mode."""

    @override
    def scroll_page(
        self,
        filter: Filter | None,
        fields: PayloadFields,
        vector_names: Sequence[str],
        limit: int,
        offset: PointId | None,
    ) -> PointPage:
        records, next_offset = self._client.scroll(
            self._collection_name,
            None if filter is None else to_filter_model(filter),
            limit,
            offset=offset,
            with_payload=fields if isinstance(fields, bool) else list(fields),
            with_vectors=list(vector_names) or False,
        )
        points = [_build_point(_from_model_id(record.id), record.payload, record.vector) for record in records]
        return PointPage(points, None if next_offset is None else _from_model_id(next_offset))


class RestTransport(Transport):
    """The transport for REST."""

    can_drop_unnamed_vector = False  # the vector's name is part of the URL

    @override
    def scroll_page(
        self,
        filter: Filter | None,
        fields: PayloadFields,
        vector_names: Sequence[str],
        limit: int,
        offset: PointId | None,
    ) -> PointPage:
        # This bypasses the client's response models, which reject the null that stands for NaN in a vector.
        response = self._client.http.client.request(
            type_=dict,
            method="POST",
            url=f"/collections/{quote(self._collection_name)}/points/scroll",
            json={
                "filter": filter,
                "limit": limit,
                "offset": offset,
                "with_payload": fields,
                "with_vector": vector_names or False,
            },
        )
        result = response["result"]
        points = [_build_point(point["id"], point.get("payload"), point.get("vector")) for point in result["points"]]
        return PointPage(points, result["next_page_offset"])


class GrpcTransport(Transport):
    """The transport for gRPC. A vector is sent and received as bytes, and never converted to Python floats.

    Args:
        client: A client that prefers gRPC.
        collection_name: The collection.
        channel: A channel on which an encoded upsert is sent as it is. The client's stub needs it parsed first.
    """

    def __init__(self, client: QdrantClient, collection_name: str, channel: Channel | None = None) -> None:
        super().__init__(client, collection_name)
        self._channel = channel

    @override
    def upsert(self, points: Sequence[Point]) -> bool:
        header = grpc.UpsertPoints(collection_name=self._collection_name, wait=True, ordering=_GRPC_WRITE_ORDERING)
        request_bytes = header.SerializeToString() + encode_points(points, include_payloads=True)
        if self._channel:
            send_bytes = self._channel.unary_unary(
                "/qdrant.Points/Upsert", response_deserializer=grpc.PointsOperationResponse.FromString
            )
            response = send_bytes(request_bytes, timeout=get_request_timeout())
        else:
            request = grpc.UpsertPoints.FromString(request_bytes)
            response = self._client.grpc_points.Upsert(request, timeout=get_request_timeout())
        return bool(response.result.status == grpc.Completed)

    @override
    def update_vectors(self, points: Sequence[Point], condition: Filter) -> bool:
        request = grpc.UpdatePointVectors(
            collection_name=self._collection_name,
            wait=True,
            ordering=_GRPC_WRITE_ORDERING,
            update_filter=_to_filter_message(condition),
        )
        request.MergeFromString(encode_points(points, include_payloads=False))
        response = self._client.grpc_points.UpdateVectors(request, timeout=get_request_timeout())
        return bool(response.result.status == grpc.Completed)

    @override
    def scroll_page(
        self,
        filter: Filter | None,
        fields: PayloadFields,
        vector_names: Sequence[str],
        limit: int,
        offset: PointId | None,
    ) -> PointPage:
        with_payload = fields if isinstance(fields, bool) else list(fields)
        request = grpc.ScrollPoints(
            collection_name=self._collection_name,
            filter=None if filter is None else _to_filter_message(filter),
            limit=limit,
            offset=None if offset is None else RestToGrpc.convert_extended_point_id(offset),
            with_payload=RestToGrpc.convert_with_payload_interface(with_payload),
            with_vectors=RestToGrpc.convert_with_vectors(list(vector_names) or False),
        )
        response = self._client.grpc_points.Scroll(request, timeout=get_request_timeout())

        points = [
            Point(_from_id_message(point.id), grpc_to_payload(point.payload), _from_vectors_message(point.vectors))
            for point in response.result
        ]
        has_next_page = response.HasField("next_page_offset")
        return PointPage(points, _from_id_message(response.next_page_offset) if has_next_page else None)


def to_filter_model(filter: Filter) -> models.Filter:
    """Convert a filter to the client's model."""
    return models.Filter.model_validate(filter)


def _to_filter_message(filter: Filter) -> grpc.Filter:
    return RestToGrpc.convert_filter(to_filter_model(filter))


def _estimate_request_characters(point: Point) -> int:
    _, payload, vectors = point
    size = _POINT_OVERHEAD_CHARACTERS + _FLOAT32_BYTES * sum(map(len, vectors.values()))
    if payload:
        size += (
            len(payload[payload_keys.TEXT])
            + len(payload[payload_keys.DOCUMENT_ID])
            + len(payload[payload_keys.TITLE])
            + len(str(payload[payload_keys.METADATA]))
            + len(payload.get(payload_keys.MEDIA_DATA, ""))
        )
    return size


def _is_completed(result: models.UpdateResult) -> bool:
    return result.status == models.UpdateStatus.COMPLETED


def _from_model_id(point_id: object) -> PointId:
    return point_id if isinstance(point_id, int) else str(point_id)


def _build_point(point_id: PointId, payload: Payload | None, vector_field: object) -> Point:
    """Build a point from REST values. `vector_field` is a dict by name, the list of an unnamed vector, or None."""
    vectors = {}
    if isinstance(vector_field, dict):
        vectors = {name: np.array(values, np.float32) for name, values in vector_field.items()}
    elif isinstance(vector_field, list):
        vectors = {_UNNAMED_VECTOR: np.array(vector_field, np.float32)}
    return Point(point_id, payload or {}, vectors)


def _from_id_message(message: grpc.PointId) -> PointId:
    return message.uuid or message.num


def _from_vectors_message(message: grpc.VectorsOutput) -> dict[str, Vectors]:
    if message.HasField("vector"):
        return {_UNNAMED_VECTOR: _from_vector_message(message.vector)}
    return {name: _from_vector_message(vector) for name, vector in message.vectors.vectors.items()}


def _from_vector_message(message: grpc.VectorOutput) -> Vectors:
    if not message.HasField("dense"):  # Qdrant 1.16 uses the older field
        return np.array(message.data, np.float32)

    # A serialized dense vector ends with its packed values, so slicing it avoids a Python float for each of them.
    value_bytes = _FLOAT32_BYTES * len(message.dense.data)
    return np.frombuffer(message.dense.SerializeToString()[-value_bytes:], "<f4")
