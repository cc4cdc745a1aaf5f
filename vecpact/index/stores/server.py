"""The store for a collection on a Qdrant server or cluster."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import batched, islice
from typing import TYPE_CHECKING, override

from vecpact.contract.errors import UnavailableError
from vecpact.contract.json_types import JsonObject
from vecpact.contract.vectors import Vectors
from vecpact.index import payload_keys
from vecpact.index.filters import Filter, all_of, has_id, has_vector
from vecpact.index.location import check_collection_name
from vecpact.index.named_vector import NamedVector
from vecpact.index.points import Point, PointId
from vecpact.index.stores.base import (
    MIN_HNSW_EF,
    PAGE_SIZE,
    QUANTIZATION_OVERSAMPLING,
    PayloadFields,
    PointPage,
    ScoredPoint,
    Store,
)
from vecpact.index.stores.client_side_filter import ClientSideFilter
from vecpact.index.stores.connection import ServerConnection
from vecpact.index.stores.server_admin import CollectionAdmin
from vecpact.index.stores.server_errors import UnindexedFilterError
from vecpact.index.stores.server_lock import CollectionLock
from vecpact.utils.http import call_with_retries

if TYPE_CHECKING:
    from vecpact.index.stores.client_adapter import QdrantClientAdapter
    from vecpact.index.stores.transports import Transport

_VERIFIED_POINTS_PER_REQUEST = 8


class ServerStore(Store):
    """Point I/O on a collection. A filter that a server in strict mode refuses is evaluated in this process instead.

    Args:
        connection: The server.
        name: The name of the collection, or of an alias.
        follow_alias: Keep addressing an alias, as an application's own requests do. By default, the store stays on the
            collection that the alias points to when the store is created.

    Attributes:
        name: The name that requests are sent to.
        admin: Manages everything about the collection except its points.
        collection_lock: The lock behind `lock` and `unlock`.
    """

    def __init__(self, connection: ServerConnection, name: str, *, follow_alias: bool = False) -> None:
        check_collection_name(name)
        alias_target = connection.reader.read_aliases().get(name)
        self.follows_alias = follow_alias and bool(alias_target)
        self.name = name if follow_alias else alias_target or name

        self.location = connection.location
        self.admin = CollectionAdmin(connection, self.name)
        self.collection_lock = CollectionLock(connection, self.name, is_alias=self.follows_alias)
        self._connection = connection

    @property
    def client(self) -> QdrantClientAdapter:
        """The client for writes and bulk reads."""
        return self._connection.client

    @property
    def transport(self) -> Transport:
        """The client's transport for this collection."""
        return self.client.create_transport(self.name)

    @override
    def read_metadata(self) -> JsonObject:
        return self.admin.read_metadata()

    @override
    def write_metadata(self, changes: Mapping[str, object]) -> None:
        self.admin.write_metadata(changes)

    @override
    def lock(self) -> AbstractContextManager[object]:
        return self.collection_lock.hold()

    def unlock(self) -> bool:
        """Clear the lock that another client left behind, and return whether it was held."""
        return self.collection_lock.release()

    def set_alias(self, alias: str, *, dry_run: bool = False) -> None:
        """Point `alias` at the collection. See `CollectionAdmin.set_alias`."""
        self.admin.set_alias(alias, dry_run=dry_run)

    @override
    def add_vector(self, named_vector: NamedVector, source: NamedVector) -> None:
        self.admin.add_vector(named_vector, source)

    @override
    def drop_vector(self, vector_name: str) -> None:
        self.admin.drop_vector(vector_name)

    @override
    def upsert_points(self, points: Sequence[Point]) -> None:
        transport = self.transport
        batches = list(transport.split_into_batches(points))

        # A proxy or a failing node can lose a write, so some points of each request are read back.
        expected_tokens = {}
        for batch in batches:
            step = math.ceil(len(batch) / _VERIFIED_POINTS_PER_REQUEST)
            for point in batch[::step]:
                expected_tokens[point.id] = point.payload[payload_keys.WRITE_TOKEN]

        def upsert_and_verify() -> bool:
            if not all(transport.upsert(batch) for batch in batches):
                return False
            stored_points = self.iter_points(all_of(has_id(expected_tokens)), [payload_keys.WRITE_TOKEN])
            stored_tokens = {point.id: point.payload.get(payload_keys.WRITE_TOKEN) for point in stored_points}
            return stored_tokens == expected_tokens

        self._write(upsert_and_verify)

    @override
    def find_split_documents(self, points: Sequence[Point]) -> set[str]:
        # Qdrant applies one request to one shard atomically.
        multi_chunk_ids = {
            point.payload[payload_keys.DOCUMENT_ID] for point in points if point.payload[payload_keys.CHUNK_COUNT] > 1
        }
        if self.admin.shard_count > 1 or not multi_chunk_ids:
            return multi_chunk_ids

        # The chunks of a document are adjacent, so it is split if a request starts with one of its later chunks.
        first_payloads = [batch[0].payload for batch in self.transport.split_into_batches(points)]
        return {payload[payload_keys.DOCUMENT_ID] for payload in first_payloads if payload[payload_keys.CHUNK_INDEX]}

    @override
    def _write_vectors(self, points: Sequence[Point], condition: Filter) -> None:
        transport = self.transport
        points_without_payloads = [Point(point.id, {}, point.vectors) for point in points]
        for batch in transport.split_into_batches(points_without_payloads):
            self._write(partial(transport.update_vectors, batch, condition))

    @override
    def delete_points(self, filter: Filter) -> None:
        transport = self.transport
        try:
            self._write(partial(transport.delete, filter))
        except UnindexedFilterError:
            for point_ids in batched(self._create_client_side_filter(filter).iter_ids(), PAGE_SIZE, strict=False):
                self._write(partial(transport.delete, all_of(has_id(point_ids))))

    @override
    def scroll_page(
        self,
        filter: Filter | None,
        fields: PayloadFields,
        vector_names: Sequence[str],
        limit: int,
        offset: PointId | None = None,
    ) -> PointPage:
        try:
            return self._read_page(filter, fields, limit, offset, vector_names)
        except UnindexedFilterError:
            matching_ids = self._create_client_side_filter(filter).iter_ids(offset=offset)
            page_ids = list(islice(matching_ids, limit))
            next_offset = next(matching_ids, None)
            page = self._read_page(all_of(has_id(page_ids)), fields, limit, None, vector_names)
            return PointPage(page.points, next_offset)

    @override
    def sample_ids(self, filter: Filter, limit: int) -> list[PointId]:
        query_random_ids = partial(self._query_ids, {"query": {"sample": "random"}})
        try:
            return query_random_ids(filter, limit)
        except UnindexedFilterError:
            return self._create_client_side_filter(filter).query_ids(query_random_ids, limit)

    @override
    def query_points(
        self,
        vector_name: str,
        vector: Vectors,
        limit: int,
        filter: Filter | None,
        fields: Sequence[str] = (),
        excluded_fields: Sequence[str] = (),
    ) -> list[ScoredPoint]:
        query = {
            "query": vector.tolist(),
            "using": vector_name,
            "params": {
                "hnsw_ef": max(MIN_HNSW_EF, limit),
                "quantization": {"rescore": True, "oversampling": QUANTIZATION_OVERSAMPLING},
            },
        }
        with_payload = _build_payload_selector(fields, excluded_fields)
        try:
            results = self._query(query, filter, limit, with_payload)
        except UnindexedFilterError:
            point_ids = self._create_client_side_filter(filter).query_ids(partial(self._query_ids, query), limit)
            results = self._query(query, all_of(has_id(point_ids)), limit, with_payload)
        return list(map(_parse_scored_point, results))

    @override
    def count_points(self, filter: Filter | None = None) -> int:
        reader = self._connection.reader
        try:
            return reader.count_points(self.name, filter)
        except UnindexedFilterError:
            client_side_filter = self._create_client_side_filter(filter)
            certain_count = reader.count_points(self.name, client_side_filter.certain_matches)
            return certain_count + client_side_filter.count_uncertain_matches()

    @override
    def read_versions(
        self, named_vector: NamedVector, filter: Filter, limit: int, version_fields: Sequence[str]
    ) -> dict[PointId, object]:
        if self._connection.is_local_mode:
            return super().read_versions(named_vector, filter, limit, version_fields)

        # Qdrant reports a point's version only in a search. It also changes when the same payload is written again.
        query = {"query": [1.0] * named_vector.contract.dimension, "using": named_vector.name}
        results = self._query(query, all_of(filter, has_vector(named_vector.name)), limit)
        return {result["id"]: result["version"] for result in results}

    @override
    def count_indexed_vectors(self) -> int:
        return self.admin.describe().get("indexed_vectors_count") or 0

    @override
    def flush(self) -> None:
        self.admin.wait_for_flush()

    @override
    def optimize(self, *, wait: bool = False) -> None:
        if wait:
            self.admin.wait_for_optimizers()

    @override
    def check_migratable(self) -> None:
        self.admin.require_version("1.18", "a migration within one collection", "use `vecpact copy --model`")
        self.admin.check_automatic_sharding()

    @override
    def check_available(self) -> None:
        self._connection.reader.check_available(self.name)

    @override
    def close(self) -> None:
        self._connection.close()

    def _write(self, send: Callable[[], bool]) -> None:
        """Call `send`, which returns whether its write was applied, and retry it until it was."""

        def write_once() -> None:
            if not self.client.call_once(send):
                raise UnavailableError(
                    f"{self.location} acknowledged a write and did not apply it. Check the server's log."
                )

        call_with_retries(write_once)

    def _read_page(
        self,
        filter: Filter | None,
        fields: PayloadFields,
        limit: int,
        offset: PointId | None,
        vector_names: Sequence[str] = (),
    ) -> PointPage:
        return self.client.call(partial(self.transport.scroll_page, filter, fields, vector_names, limit, offset))

    def _query(
        self, query: JsonObject, filter: Filter | None, limit: int, with_payload: bool | list[str] | JsonObject = False
    ) -> list[JsonObject]:
        request = query | {"filter": filter, "limit": limit, "with_payload": with_payload}
        return self._connection.reader.query_points(self.name, request)

    def _query_ids(self, query: JsonObject, filter: Filter, limit: int) -> list[PointId]:
        return [result["id"] for result in self._query(query, filter, limit)]

    def _create_client_side_filter(self, filter: Filter | None) -> ClientSideFilter:
        return ClientSideFilter(all_of(filter), self._read_page)


def _build_payload_selector(fields: Sequence[str], excluded_fields: Sequence[str]) -> bool | list[str] | JsonObject:
    if fields:
        return list(fields)
    if excluded_fields:
        return {"exclude": list(excluded_fields)}
    return True


def _parse_scored_point(result: JsonObject) -> ScoredPoint:
    score = math.nan if result["score"] is None else result["score"]  # JSON has null for NaN
    return ScoredPoint(score, Point(result["id"], result.get("payload") or {}, {}))
