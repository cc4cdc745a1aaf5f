"""Wraps qdrant-client with retries, vecpact's errors, and methods that take plain values instead of its models."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any, override

import grpc
import httpx
from qdrant_client import QdrantClient, models
from qdrant_client.common.client_exceptions import ResourceExhaustedResponse
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from vecpact.contract.errors import UnavailableError, VecpactError
from vecpact.contract.json_types import JsonObject
from vecpact.index.filters import Filter
from vecpact.index.stores.options import SCALAR_QUANTILE, CollectionOptions
from vecpact.index.stores.server_errors import build_response_error, build_unreachable_error
from vecpact.index.stores.server_reader import ServerReader
from vecpact.index.stores.transports import GrpcTransport, LocalTransport, RestTransport, Transport, to_filter_model
from vecpact.utils.forking import GRPC_FORK_GUARD
from vecpact.utils.http import call_with_retries, parse_retry_after

# Every other gRPC status is treated as a temporary failure.
_HTTP_STATUS_BY_GRPC_STATUS = {
    "INVALID_ARGUMENT": HTTPStatus.BAD_REQUEST,
    "FAILED_PRECONDITION": HTTPStatus.BAD_REQUEST,
    "OUT_OF_RANGE": HTTPStatus.BAD_REQUEST,
    "UNIMPLEMENTED": HTTPStatus.BAD_REQUEST,
    "UNAUTHENTICATED": HTTPStatus.UNAUTHORIZED,
    "PERMISSION_DENIED": HTTPStatus.FORBIDDEN,
    "NOT_FOUND": HTTPStatus.NOT_FOUND,
    "ALREADY_EXISTS": HTTPStatus.CONFLICT,
}


class QdrantClientAdapter(ServerReader):
    """A QdrantClient, either an application's or one that vecpact created for a URL.

    Args:
        qdrant: The client.
        location: The collection, for error messages.
        channel: A gRPC channel to the same server, for `GrpcTransport`.

    Attributes:
        qdrant: The wrapped client.
        is_local_mode: Whether the client emulates a server in this process.
    """

    def __init__(self, qdrant: QdrantClient, location: str, channel: grpc.Channel | None = None) -> None:
        init_options = qdrant.init_options
        self.qdrant = qdrant
        self.is_local_mode = bool(init_options.get("path") or init_options.get("location") == ":memory:")
        self._uses_grpc = bool(init_options.get("prefer_grpc"))
        self._location = location
        self._channel = channel

    def call[T](self, request: Callable[[], T]) -> T:
        """Run a request of the client as `call_once` does, and retry temporary failures."""
        return call_with_retries(lambda: self.call_once(request))

    def call_once[T](self, request: Callable[[], T]) -> T:
        """Run a request of the client, and translate its errors. After any error, a write may have been applied.

        Raises:
            UnavailableError: If a retry may succeed.
            VecpactError: If the server refused the request.
        """
        location = self._location
        if self._uses_grpc:
            GRPC_FORK_GUARD.check()
        try:
            return request()
        except ResourceExhaustedResponse as error:
            message = f"{location} is over its rate limit. Try again later."
            raise UnavailableError(message, error.retry_after_s) from error
        except ResponseHandlingException as error:
            if isinstance(error.source, httpx.TransportError):
                raise build_unreachable_error(location, error.source) from error
            raise VecpactError(
                f"{location} sent a response that is not Qdrant's, or that contains NaN. Check the URL, then run "
                "`vecpact audit`."
            ) from error
        except UnexpectedResponse as error:  # not chained, because its text may repeat the API key
            status = error.status_code or HTTPStatus.INTERNAL_SERVER_ERROR
            body = error.content.decode(errors="replace")
            raise build_response_error(location, status, body, parse_retry_after(error.headers)) from None
        except grpc.RpcError as error:
            status = _HTTP_STATUS_BY_GRPC_STATUS.get(error.code().name, HTTPStatus.SERVICE_UNAVAILABLE)
            raise build_response_error(location, status, error.details()) from None
        except VecpactError:
            raise
        except (ValueError, KeyError) as error:  # the client's local mode raises these
            is_missing = isinstance(error, KeyError) or "not found" in str(error)
            status = HTTPStatus.NOT_FOUND if is_missing else HTTPStatus.BAD_REQUEST
            raise build_response_error(location, status, str(error)) from error

    def create_transport(self, collection_name: str) -> Transport:
        """Create the transport for bulk reads and writes that suits the client's protocol."""
        if self.is_local_mode:
            return LocalTransport(self.qdrant, collection_name)
        if self._uses_grpc:
            return GrpcTransport(self.qdrant, collection_name, self._channel)
        return RestTransport(self.qdrant, collection_name)

    def close(self) -> None:
        """Close the client and the channel."""
        self.qdrant.close()
        if self._channel:
            self._channel.close()

    @override
    def check_available(self, collection_name: str) -> None:
        self.call_once(lambda: self.qdrant.get_collection(collection_name))

    @override
    def read_aliases(self) -> dict[str, str]:
        response = self.call(self.qdrant.get_aliases)
        return {alias.alias_name: alias.collection_name for alias in response.aliases}

    @override
    def describe_collection(self, collection_name: str) -> JsonObject:
        return self.call(lambda: self.qdrant.get_collection(collection_name)).model_dump(mode="json")

    @override
    def query_points(self, collection_name: str, request: JsonObject) -> list[JsonObject]:
        if self.is_local_mode:
            request = request | {"params": None}  # its search is always exact, and it warns about search parameters
        query = models.QueryRequest.model_validate(request)
        (response,) = self.call(lambda: self.qdrant.query_batch_points(collection_name, [query]))
        return [
            {"id": point.id, "version": point.version, "score": point.score, "payload": point.payload}
            for point in response.points
        ]

    @override
    def count_points(self, collection_name: str, filter: Filter | None) -> int:
        filter_model = None if filter is None else to_filter_model(filter)
        return self.call(lambda: self.qdrant.count(collection_name, filter_model, exact=True)).count

    def read_server_version(self) -> str:
        """Return the server's version number."""
        return self.call(self.qdrant.info).version

    def has_collection(self, collection_name: str) -> bool:
        """Return whether the collection exists."""
        return self.call(lambda: self.qdrant.collection_exists(collection_name))

    def create_collection(
        self,
        collection_name: str,
        vector_params: Mapping[str, JsonObject],
        metadata: Mapping[str, str],
        options: CollectionOptions,
        client_arguments: Mapping[str, object],
    ) -> None:
        """Create a collection.

        Args:
            collection_name: The name of the collection.
            vector_params: The parameters of each named vector.
            metadata: The collection's metadata.
            options: How Qdrant stores the collection.
            client_arguments: Further arguments for `QdrantClient.create_collection`. They take precedence over
                `options`. Their `vectors_config` and `metadata` are extended by `vector_params` and `metadata`.

        Raises:
            AlreadyExistsError: If the name is in use.
        """
        arguments: dict[str, Any] = {
            "shard_number": options.shards,
            "replication_factor": options.replicas,
            "write_consistency_factor": options.replicas and (options.replicas + 1) // 2,
            "quantization_config": _build_quantization_config(options.quantization),
            **client_arguments,
        }
        vectors_config = {name: models.VectorParams.model_validate(params) for name, params in vector_params.items()}
        arguments["vectors_config"] = {**arguments.get("vectors_config", {}), **vectors_config}
        arguments["metadata"] = {**arguments.get("metadata", {}), **metadata}
        self.call(lambda: self.qdrant.create_collection(collection_name, **arguments))

    def create_vectorless_collection(self, collection_name: str, metadata: JsonObject) -> None:
        """Create a collection with one shard and no vectors, or raise AlreadyExistsError."""
        self.call(lambda: self.qdrant.create_collection(collection_name, {}, shard_number=1, metadata=metadata))

    def delete_collection(self, collection_name: str) -> bool:
        """Delete a collection, and return whether it existed."""
        return bool(self.call(lambda: self.qdrant.delete_collection(collection_name)))

    def update_metadata(self, collection_name: str, changes: JsonObject) -> None:
        """Set top-level keys of the collection's metadata. None removes a key."""
        self.call(lambda: self.qdrant.update_collection(collection_name, metadata=changes))

    def create_payload_index(self, collection_name: str, path: str, schema: str | JsonObject) -> None:
        """Index a payload path, and wait for the index. `schema` is the name of a type, or its parameters."""
        field_schema = models.CreateFieldIndex.model_validate({"field_name": path, "field_schema": schema}).field_schema
        self.call(lambda: self.qdrant.create_payload_index(collection_name, path, field_schema, wait=True))

    def create_vector(self, collection_name: str, vector_name: str, params: JsonObject) -> None:
        """Add a dense named vector to a collection."""
        config = models.DenseVectorNameConfig.model_validate({"dense": params})
        self.call(lambda: self.qdrant.create_vector_name(collection_name, vector_name, config))

    def update_vector_settings(self, collection_name: str, vector_name: str, settings: JsonObject) -> None:
        """Change the memory, HNSW or quantization settings of a named vector."""
        changes = {vector_name: models.VectorParamsDiff.model_validate(settings)}
        self.call(lambda: self.qdrant.update_collection(collection_name, vectors_config=changes))

    def delete_vector(self, collection_name: str, vector_name: str) -> None:
        """Remove a named vector from a collection."""
        self.call(lambda: self.qdrant.delete_vector_name(collection_name, vector_name))

    def start_optimizers(self, collection_name: str) -> None:
        """Start the collection's pending optimizations, by sending an empty update."""
        self.call(lambda: self.qdrant.update_collection(collection_name, models.OptimizersConfigDiff()))

    def set_alias(self, collection_name: str, alias: str) -> None:
        """Create `alias` for a collection, or move it there atomically."""
        create_alias = models.CreateAlias(collection_name=collection_name, alias_name=alias)
        operation = models.CreateAliasOperation(create_alias=create_alias)
        self.call(lambda: self.qdrant.update_collection_aliases([operation]))


def _build_quantization_config(quantization: str | None) -> models.QuantizationConfig | None:
    if quantization == "scalar":
        scalar_config = models.ScalarQuantizationConfig(type=models.ScalarType.INT8, quantile=SCALAR_QUANTILE)
        return models.ScalarQuantization(scalar=scalar_config)
    if quantization == "binary":
        return models.BinaryQuantization(binary=models.BinaryQuantizationConfig())
    return None
