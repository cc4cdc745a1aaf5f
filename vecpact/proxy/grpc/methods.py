"""The table of Qdrant's gRPC methods. Each is guarded, passed through or refused; one that is not listed is refused."""

from collections.abc import Awaitable, Callable
from functools import partial

from vecpact.proxy.grpc import collection_methods, stages
from vecpact.proxy.grpc.call import UnaryCall
from vecpact.proxy.grpc.reads import handle_read
from vecpact.proxy.grpc.writes import handle_write

type MethodHandler = Callable[[UnaryCall], Awaitable[bytes]]

_handle_query = partial(handle_read, read_stages=stages.read_query_stages)
_handle_search = partial(handle_read, read_stages=stages.read_search_stages)
_handle_recommend = partial(handle_read, read_stages=stages.read_recommend_stages)
_handle_discover = partial(handle_read, read_stages=stages.read_discover_stages)
_handle_matrix = partial(handle_read, read_stages=stages.read_matrix_stages)

# Their vectors are checked, or their vector names are translated.
GUARDED_METHODS: dict[str, MethodHandler] = {
    "/qdrant.Points/Upsert": partial(handle_write, kind="upsert"),
    "/qdrant.Points/Delete": partial(handle_write, kind="delete_points"),
    "/qdrant.Points/UpdateVectors": partial(handle_write, kind="update_vectors"),
    "/qdrant.Points/DeleteVectors": partial(handle_write, kind="delete_vectors"),
    "/qdrant.Points/SetPayload": partial(handle_write, kind="set_payload"),
    "/qdrant.Points/OverwritePayload": partial(handle_write, kind="overwrite_payload"),
    "/qdrant.Points/DeletePayload": partial(handle_write, kind="delete_payload"),
    "/qdrant.Points/ClearPayload": partial(handle_write, kind="clear_payload"),
    "/qdrant.Points/UpdateBatch": handle_write,
    "/qdrant.Points/Query": _handle_query,
    "/qdrant.Points/QueryBatch": partial(_handle_query, batch_field="query_points"),
    "/qdrant.Points/QueryGroups": _handle_query,
    "/qdrant.Points/Search": _handle_search,
    "/qdrant.Points/SearchBatch": partial(_handle_search, batch_field="search_points"),
    "/qdrant.Points/SearchGroups": _handle_search,
    "/qdrant.Points/Recommend": _handle_recommend,
    "/qdrant.Points/RecommendBatch": partial(_handle_recommend, batch_field="recommend_points"),
    "/qdrant.Points/RecommendGroups": _handle_recommend,
    "/qdrant.Points/Discover": _handle_discover,
    "/qdrant.Points/DiscoverBatch": partial(_handle_discover, batch_field="discover_points"),
    "/qdrant.Points/SearchMatrixPairs": _handle_matrix,
    "/qdrant.Points/SearchMatrixOffsets": _handle_matrix,
    "/qdrant.Points/Get": handle_read,
    "/qdrant.Points/Scroll": handle_read,
    "/qdrant.Points/Count": handle_read,
    "/qdrant.Points/Facet": handle_read,
    "/qdrant.Points/CreateVectorName": collection_methods.handle_vector_name_change,
    "/qdrant.Points/DeleteVectorName": collection_methods.handle_vector_name_change,
    "/qdrant.Collections/Create": collection_methods.handle_create,
    "/qdrant.Collections/Update": collection_methods.handle_update,
    "/qdrant.Collections/Get": collection_methods.handle_get,
}

HEALTH_METHODS = frozenset({"/qdrant.Qdrant/HealthCheck", "/grpc.health.v1.Health/Check"})

# Their requests and responses are not parsed.
PASSED_METHODS: dict[str, MethodHandler] = {
    "/qdrant.Collections/Delete": collection_methods.handle_name_change,
    "/qdrant.Collections/UpdateAliases": collection_methods.handle_name_change,
} | dict.fromkeys(
    (
        *HEALTH_METHODS,
        "/qdrant.Points/CreateFieldIndex",
        "/qdrant.Points/DeleteFieldIndex",
        "/qdrant.Collections/List",
        "/qdrant.Collections/CollectionExists",
        "/qdrant.Collections/ListAliases",
        "/qdrant.Collections/ListCollectionAliases",
        "/qdrant.Collections/CollectionClusterInfo",
        "/qdrant.Collections/UpdateCollectionClusterSetup",
        "/qdrant.Collections/CreateShardKey",
        "/qdrant.Collections/DeleteShardKey",
        "/qdrant.Collections/ListShardKeys",
        "/qdrant.Snapshots/Create",
        "/qdrant.Snapshots/List",
        "/qdrant.Snapshots/Delete",
        "/qdrant.Snapshots/CreateFull",
        "/qdrant.Snapshots/ListFull",
        "/qdrant.Snapshots/DeleteFull",
        "/qdrant.StorageRead/ListFiles",
        "/qdrant.StorageRead/FileExists",
        "/qdrant.StorageRead/FileLength",
        "/qdrant.StorageRead/ReadBytes",
        "/qdrant.StorageRead/ReadWhole",
        "/qdrant.StorageRead/ReadBatch",
    ),
    UnaryCall.forward_unchanged,
)

PASSED_STREAMING_METHODS = frozenset(
    {
        "/qdrant.StorageRead/ReadBytesStream",
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    }
)

# All their methods are refused. They are for the peers of a cluster, and write to shards directly.
INTERNAL_SERVICES = frozenset(
    {
        "qdrant.CollectionsInternal",
        "qdrant.IndexingService",
        "qdrant.IndexingTask",
        "qdrant.PointsInternal",
        "qdrant.QdrantInternal",
        "qdrant.Raft",
        "qdrant.ShardSnapshots",
    }
)
