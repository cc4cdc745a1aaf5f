"""A stand-in for a Qdrant server: the common REST routes and gRPC methods, on qdrant-client's local mode.

It has no API keys, cluster or snapshots. Like the server, it stores a normalized vector bit for bit.
"""

import json
import re
import threading
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from importlib.metadata import version
from urllib.parse import unquote

import grpc
import numpy as np
from pydantic import TypeAdapter
from pydantic_core import to_json
from qdrant_client import grpc as messages
from qdrant_client import models
from qdrant_client.conversions.conversion import GrpcToRest, RestToGrpc
from qdrant_client.local.qdrant_local import QdrantLocal

from helpers.qdrant_upstream import HttpResponse, QdrantAddress, run_grpc_server, run_http_server

_VERSION = version("qdrant-client")
_COMPLETED = models.UpdateResult(operation_id=0, status=models.UpdateStatus.COMPLETED)
_SQUARED_NORM_TOLERANCE = 1e-6
_DEFAULT_LIMIT = 10
_DEFAULT_GROUP_SIZE = 3
_GRPC_CODES = {
    HTTPStatus.BAD_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    HTTPStatus.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    HTTPStatus.CONFLICT: grpc.StatusCode.ALREADY_EXISTS,
}
_UPDATE_OPERATION = TypeAdapter(models.UpdateOperation)
_VECTOR_NAME_CONFIG = TypeAdapter(models.VectorNameConfig)

# The name that each write of points has as an operation of a batch.
_OPERATION_NAMES = {
    "PUT /points": "upsert",
    "POST /points/delete": "delete",
    "PUT /points/vectors": "update_vectors",
    "POST /points/vectors/delete": "delete_vectors",
    "POST /points/payload": "set_payload",
    "PUT /points/payload": "overwrite_payload",
    "POST /points/payload/delete": "delete_payload",
    "POST /points/payload/clear": "clear_payload",
}


@contextmanager
def run_fake_qdrant():
    """Serve an empty FakeQdrant on free loopback ports. Yields its QdrantAddress."""
    with (
        closing(FakeQdrant()) as fake,
        run_http_server(fake.handle_http) as url,
        run_grpc_server(fake.handle_grpc) as grpc_port,
    ):
        yield QdrantAddress(url, grpc_port)


class FakeQdrant:
    """Handles one request at a time."""

    def __init__(self):
        self._local = QdrantLocal(":memory:")
        self._lock = threading.Lock()

    def close(self):
        self._local.close()

    def handle_http(self, request):
        body = request.json() if request.body else {}
        status = HTTPStatus.OK
        try:
            with self._lock:
                content = to_json(self._route_http(request.method, request.path, body))
        except (ValueError, KeyError) as error:
            status = _get_error_status(error)
            content = json.dumps({"status": {"error": str(error)}, "time": 0}).encode()
        return HttpResponse(status, {"content-type": "application/json"}, content)

    def handle_grpc(self, request, context):
        try:
            with self._lock:
                response = self._route_grpc(request.path.removeprefix("/qdrant."), request.body)
        except (ValueError, KeyError) as error:
            context.abort(_GRPC_CODES[_get_error_status(error)], str(error))
        if response is None:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, f"the stand-in does not implement {request.path}")
        return response.SerializeToString()

    def _route_http(self, method, path, body):
        match f"{method} {path}":
            case "GET /":
                return {"title": "qdrant - vector search engine", "version": _VERSION}
            case "GET /readyz" | "GET /livez" | "GET /healthz":
                return "ok"
            case "GET /collections":
                result = self._local.get_collections()
            case "GET /aliases":
                result = self._local.get_aliases()
            case "POST /collections/aliases":
                result = self._local.update_collection_aliases(models.ChangeAliasesOperation(**body).actions)
            case route:
                match = re.fullmatch("/collections/([^/]+)(.*)", path)
                if match is None:
                    raise KeyError(f"route {route} not found")
                result = self._route_collection(unquote(match[1]), f"{method} {match[2]}".strip(), body)
        return {"result": result, "status": "ok", "time": 0}

    def _route_collection(self, name, route, body):
        if route in _OPERATION_NAMES:
            return self._update_points(name, [_UPDATE_OPERATION.validate_python({_OPERATION_NAMES[route]: body})])[0]
        if route.startswith("PUT /vectors/"):
            return self._local.create_vector_name(name, route.split("/")[-1], _VECTOR_NAME_CONFIG.validate_python(body))
        if route.startswith("DELETE /vectors/"):
            return self._local.delete_vector_name(name, route.split("/")[-1])

        match route:
            case "GET":
                return self._local.get_collection(name)
            case "GET /exists":
                return {"exists": self._local.collection_exists(name)}
            case "GET /aliases":
                return self._local.get_collection_aliases(name)
            case "PUT":
                request = models.CreateCollection(**body)
                return self._create_collection(name, request.vectors, request.sparse_vectors, request.metadata)
            case "PATCH":
                return self._update_collection(name, models.UpdateCollection(**body))
            case "DELETE":
                return self._delete_collection(name)
            case "PUT /index":
                return _COMPLETED
            case "POST /points/batch":
                return self._update_points(name, models.UpdateOperations(**body).operations)
            case "POST /points":
                request = models.PointRequest(**body)
                return self._local.retrieve(name, request.ids, body.get("with_payload", True), request.with_vector)
            case "POST /points/scroll":
                points, offset = self._scroll_points(name, models.ScrollRequest(**body))
                return {"points": points, "next_page_offset": offset}
            case "POST /points/count":
                return self._local.count(name, models.CountRequest(**body).filter)
            case "POST /points/query":
                return self._query_points(name, models.QueryRequest(**body))
            case "POST /points/query/batch":
                return [self._query_points(name, query) for query in models.QueryRequestBatch(**body).searches]
            case "POST /points/query/groups":
                return self._query_groups(name, models.QueryGroupsRequest(**body))
        raise KeyError(f"route {route} not found")

    def _route_grpc(self, method, body):
        match method:
            case "Qdrant/HealthCheck":
                return messages.HealthCheckReply(title="qdrant - vector search engine", version=_VERSION)
            case "Collections/List":
                collections = map(RestToGrpc.convert_collection_description, self._local.get_collections().collections)
                return messages.ListCollectionsResponse(collections=collections)
            case "Collections/CollectionExists":
                name = messages.CollectionExistsRequest.FromString(body).collection_name
                return messages.CollectionExistsResponse(result={"exists": self._local.collection_exists(name)})
            case "Collections/Get":
                info = self._local.get_collection(messages.GetCollectionInfoRequest.FromString(body).collection_name)
                return messages.GetCollectionInfoResponse(result=RestToGrpc.convert_collection_info(info))
            case "Collections/Create":
                request = messages.CreateCollection.FromString(body)
                self._create_collection(
                    request.collection_name,
                    _convert_field(request, "vectors_config", GrpcToRest.convert_vectors_config),
                    _convert_field(request, "sparse_vectors_config", GrpcToRest.convert_sparse_vector_config),
                    GrpcToRest.convert_payload(request.metadata),
                )
                return messages.CollectionOperationResponse(result=True)
            case "Collections/Update":
                request = messages.UpdateCollection.FromString(body)
                self._update_collection(request.collection_name, GrpcToRest.convert_update_collection(request))
                return messages.CollectionOperationResponse(result=True)
            case "Collections/Delete":
                name = messages.DeleteCollection.FromString(body).collection_name
                return messages.CollectionOperationResponse(result=self._delete_collection(name))
            case "Points/CreateFieldIndex":
                return messages.PointsOperationResponse(result=RestToGrpc.convert_update_result(_COMPLETED))
            case "Points/Upsert":
                return self._write_grpc(messages.UpsertPoints.FromString(body), "upsert")
            case "Points/UpdateVectors":
                return self._write_grpc(messages.UpdatePointVectors.FromString(body), "update_vectors")
            case "Points/Delete":
                return self._write_grpc(messages.DeletePoints.FromString(body), "delete_points")
            case "Points/SetPayload":
                return self._write_grpc(messages.SetPayloadPoints.FromString(body), "set_payload")
            case "Points/UpdateBatch":
                request = messages.UpdateBatchPoints.FromString(body)
                operations = list(map(GrpcToRest.convert_points_update_operation, request.operations))
                results = self._update_points(request.collection_name, operations)
                return messages.UpdateBatchResponse(result=map(RestToGrpc.convert_update_result, results))
        return self._route_grpc_read(method, body)

    def _route_grpc_read(self, method, body):
        match method:
            case "Points/Get":
                request = messages.GetPoints.FromString(body)
                point_ids = list(map(GrpcToRest.convert_point_id, request.ids))
                points = self._local.retrieve(request.collection_name, point_ids, *_convert_selectors(request))
                return messages.GetResponse(result=map(RestToGrpc.convert_record, points))
            case "Points/Scroll":
                request = messages.ScrollPoints.FromString(body)
                with_payload, with_vector = _convert_selectors(request)
                scroll_request = models.ScrollRequest(
                    filter=_convert_field(request, "filter", GrpcToRest.convert_filter),
                    offset=_convert_field(request, "offset", GrpcToRest.convert_point_id),
                    limit=request.limit or None,
                    with_payload=with_payload,
                    with_vector=with_vector,
                )
                points, offset = self._scroll_points(request.collection_name, scroll_request)
                return messages.ScrollResponse(
                    result=map(RestToGrpc.convert_record, points),
                    next_page_offset=None if offset is None else RestToGrpc.convert_extended_point_id(offset),
                )
            case "Points/Count":
                request = messages.CountPoints.FromString(body)
                count_filter = _convert_field(request, "filter", GrpcToRest.convert_filter)
                count = self._local.count(request.collection_name, count_filter).count
                return messages.CountResponse(result={"count": count})
            case "Points/Query":
                return messages.QueryResponse(result=self._query_grpc(messages.QueryPoints.FromString(body)))
            case "Points/QueryBatch":
                queries = messages.QueryBatchPoints.FromString(body).query_points
                return messages.QueryBatchResponse(result=[{"result": self._query_grpc(query)} for query in queries])
        return None

    def _create_collection(self, name, vectors, sparse_vectors, metadata):
        self._local.create_collection(name, vectors, sparse_vectors, metadata)
        collection = self._local.collections[name]
        # Local mode divides every vector by its norm, which would erase a provenance tag.
        collection._to_stored_vector = partial(_convert_stored_vector, collection._to_stored_vector)
        return True

    def _update_collection(self, name, request):
        self._local.update_collection(name, request.sparse_vectors, request.metadata, request.vectors)
        return True

    def _delete_collection(self, name):
        return self._local.collection_exists(name) and self._local.delete_collection(name)

    def _update_points(self, name, operations):
        return self._local.batch_update_points(name, operations)

    def _write_grpc(self, request, operation_name):
        """Apply a write as the only operation of a batch, whose messages have the same field names."""
        operation = messages.PointsUpdateOperation()
        operation_fields = getattr(operation, operation_name).DESCRIPTOR.fields_by_name
        values = {field.name: value for field, value in request.ListFields() if field.name in operation_fields}
        operation = GrpcToRest.convert_points_update_operation(
            messages.PointsUpdateOperation(**{operation_name: values})
        )
        (result,) = self._update_points(request.collection_name, [operation])
        return messages.PointsOperationResponse(result=RestToGrpc.convert_update_result(result))

    def _scroll_points(self, name, request):
        with_payload = True if request.with_payload is None else request.with_payload
        limit = request.limit or _DEFAULT_LIMIT
        return self._local.scroll(
            name, request.filter, limit, request.order_by, request.offset, with_payload, request.with_vector
        )

    def _query_points(self, name, request):
        request.params = None  # the search is always exact, and local mode warns about search parameters
        _wrap_query_vectors(request)
        with self._preserve_vectors(name):
            return self._local.query_batch_points(name, [request])[0]

    def _query_grpc(self, request):
        response = self._query_points(request.collection_name, GrpcToRest.convert_query_points(request))
        return list(map(RestToGrpc.convert_scored_point, response.points))

    def _query_groups(self, name, request):
        _wrap_query_vectors(request)
        with self._preserve_vectors(name):
            return self._local.query_points_groups(
                name,
                request.group_by,
                request.query,
                request.using,
                request.prefetch,
                request.filter,
                limit=request.limit or _DEFAULT_LIMIT,
                group_size=request.group_size or _DEFAULT_GROUP_SIZE,
                with_payload=request.with_payload,
                with_vectors=request.with_vector,
                with_lookup=request.with_lookup,
            )

    @contextmanager
    def _preserve_vectors(self, name):
        """Let the block search a copy of the vectors, because local mode normalizes them in place."""
        collection = self._local._get_collection(name)
        stored_vectors = collection.vectors
        collection.vectors = {vector_name: vectors.copy() for vector_name, vectors in stored_vectors.items()}
        try:
            yield
        finally:
            collection.vectors = stored_vectors


def _convert_stored_vector(normalize_vector, vector, vector_name):
    values = np.array(vector, np.float32)
    if values.ndim == 1 and abs(np.square(values, dtype=np.float64).sum() - 1) <= _SQUARED_NORM_TOLERANCE:
        return values
    return normalize_vector(vector, vector_name)


def _wrap_query_vectors(request):
    """Replace each bare vector or point id in a query and its prefetches by the NearestQuery that it stands for."""
    if isinstance(request.query, list | int | str | models.SparseVector):
        request.query = models.NearestQuery(nearest=request.query)
    if isinstance(request.prefetch, models.Prefetch):
        request.prefetch = [request.prefetch]
    for prefetch in request.prefetch or ():
        _wrap_query_vectors(prefetch)


def _convert_field(message, field_name, convert):
    return convert(getattr(message, field_name)) if message.HasField(field_name) else None


def _convert_selectors(message):
    with_payload = _convert_field(message, "with_payload", GrpcToRest.convert_with_payload_selector)
    with_vectors = _convert_field(message, "with_vectors", GrpcToRest.convert_with_vectors_selector)
    return True if with_payload is None else with_payload, with_vectors or False


def _get_error_status(error):
    if isinstance(error, KeyError) or str(error).endswith("not found"):
        return HTTPStatus.NOT_FOUND
    if "already exists" in str(error):
        return HTTPStatus.CONFLICT
    return HTTPStatus.BAD_REQUEST
