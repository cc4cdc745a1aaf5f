"""The embedded store: Qdrant's engine in this process, on a directory."""

import shutil
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import override

import numpy as np
import qdrant_edge
from qdrant_edge import UpdateOperation

from vecpact.contract.errors import InputError, VecpactError
from vecpact.contract.json_types import JsonObject
from vecpact.contract.vectors import Vectors
from vecpact.index import payload_keys
from vecpact.index.filters import Filter
from vecpact.index.named_vector import NamedVector
from vecpact.index.points import Point, PointId
from vecpact.index.state import IndexState
from vecpact.index.stores import edge_files
from vecpact.index.stores.base import PayloadFields, PointPage, ScoredPoint, Store
from vecpact.index.stores.edge_conversion import (
    from_engine_id,
    from_engine_point,
    to_engine_filter,
    to_optional_engine_filter,
)
from vecpact.index.stores.edge_files import POINTS_DIRECTORY, SEGMENT_POINTS
from vecpact.index.stores.edge_inventory import Inventory, check_segments, list_segments
from vecpact.index.stores.edge_lock import acquire_directory_lock, hold_shared_lock
from vecpact.index.stores.edge_optimizer import write_optimized_copy
from vecpact.index.stores.edge_search import search_shard
from vecpact.index.stores.edge_shard import ENGINE_FORK_GUARD, ReloadableShard, translate_engine_errors
from vecpact.index.stores.options import CollectionOptions
from vecpact.utils.filesystem import replace_directory_atomically, sync_tree
from vecpact.utils.forking import keep_alive_after_fork

_CHANGES_PER_OPTIMIZATION = 5000  # in an index with HNSW; fewer changed points are not worth a child process
_RESERVED_BYTES = 64 * 2**20  # the engine writes through mapped files, so a full disk would kill the process
_RESERVED_BYTES_TO_OPEN = _RESERVED_BYTES // 4
_POINT_OVERHEAD_BYTES = 2048


class EdgeStore(Store):
    """An index in a directory. It holds the directory's lock until it is closed, and each write is durable.

    Args:
        directory: The absolute path of the index directory.
        initial_state: The state with which to create the index. With None, an existing index is opened.
        options: How the engine stores a new index.
    """

    is_directory = True

    _metadata: JsonObject
    _inventory: Inventory | None  # None after the first write
    _named_vectors: list[NamedVector]  # according to the state
    _vector_names: set[str]  # according to the engine, which differs while a vector is added or dropped
    _unoptimized_changes: int  # the points written or deleted since the last HNSW build
    _unsealed_count: int  # the points written since the last call of `optimize`

    def __init__(
        self, directory: Path, initial_state: IndexState | None = None, options: CollectionOptions | None = None
    ) -> None:
        ENGINE_FORK_GUARD.check()
        self.directory = directory
        self.location = str(directory)
        self._points_directory = directory / POINTS_DIRECTORY
        self._is_read_only = initial_state is None and not edge_files.is_writable(directory)
        self._shard = ReloadableShard(directory)
        self._state_lock = threading.RLock()
        self._write_lock = threading.RLock()
        self._resources = ExitStack()
        keep_alive_after_fork(self)

        try:
            if initial_state is None:
                self._open_files()
            else:
                self._create_files(initial_state, options or CollectionOptions())
            self._load()
        except BaseException:
            self._shard.close()
            self._resources.close()
            raise

    @override
    def read_metadata(self) -> JsonObject:
        return self._metadata

    @override
    def write_metadata(self, changes: Mapping[str, object]) -> None:
        self.check_writable()
        with self._state_lock, self._shard.use():
            metadata = {key: value for key, value in {**self._metadata, **changes}.items() if value is not None}
            edge_files.write_state_file(self.directory, metadata)
            self._metadata = metadata
            self._named_vectors = IndexState.from_metadata(metadata, self.location).named_vectors

    @override
    def lock(self) -> AbstractContextManager[object]:
        return self._state_lock

    @override
    def add_vector(self, named_vector: NamedVector, source: NamedVector) -> None:
        # HNSW and quantization are settings of the entire shard, so the new vector has them already.
        operation = UpdateOperation.create_dense_vector(
            named_vector.name,
            named_vector.contract.dimension,
            qdrant_edge.Distance.Cosine,
            datatype=edge_files.ENGINE_DATATYPES[named_vector.storage],
        )
        with self._write_lock, self._shard.lock:
            self._alter_vectors(operation)
            self._vector_names.add(named_vector.name)

            # Only the configuration that a shard is loaded with can keep the new vector on disk instead of in memory.
            vector_params = {vector.name: edge_files.build_vector_params(vector) for vector in (source, named_vector)}
            if edge_files.read_engine_config(self._points_directory)["vectors"].keys() == vector_params.keys():
                self._shard.close()
                self._shard.load(self._points_directory, qdrant_edge.EdgeConfig(vectors=vector_params))

    @override
    def drop_vector(self, vector_name: str) -> None:
        self._vector_names.discard(vector_name)
        self._alter_vectors(UpdateOperation.delete_vector_name(vector_name))

    @override
    def upsert_points(self, points: Sequence[Point]) -> None:
        # This is one entry in the engine's log, so a crash leaves all of the points or none.
        rows = [qdrant_edge.Point(point.id, point.to_vector_lists(), point.payload) for point in points]
        self._write(UpdateOperation.upsert_points(rows), points)

    @override
    def _write_vectors(self, points: Sequence[Point], condition: Filter) -> None:
        rows = [qdrant_edge.PointVectors(point.id, point.to_vector_lists()) for point in points]
        self._write(UpdateOperation.update_vectors(rows, to_engine_filter(condition)), points)

    @override
    def delete_points(self, filter: Filter) -> None:
        self._write(UpdateOperation.delete_points_by_filter(to_engine_filter(filter)))

    @override
    def scroll_page(
        self,
        filter: Filter | None,
        fields: PayloadFields,
        vector_names: Sequence[str],
        limit: int,
        offset: PointId | None = None,
    ) -> PointPage:
        with_payload = fields if isinstance(fields, bool) else list(fields)
        with_vector = list(vector_names) or False
        with self._shard.use() as shard:
            engine_filter = to_optional_engine_filter(filter)
            request = qdrant_edge.ScrollRequest(offset, limit, engine_filter, with_payload, with_vector)
            records, next_offset = shard.scroll(request)
        points = list(map(from_engine_point, records))
        return PointPage(points, None if next_offset is None else from_engine_id(next_offset))

    @override
    def sample_ids(self, filter: Filter, limit: int) -> list[PointId]:
        with self._shard.use() as shard:
            request = qdrant_edge.QueryRequest(limit, query=qdrant_edge.Sample.Random, filter=to_engine_filter(filter))
            results = shard.query(request)
        return [from_engine_id(result.id) for result in results]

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
        with_payload = list(fields) or qdrant_edge.PayloadSelector.Exclude(list(excluded_fields))
        with self._shard.use() as shard:
            results = search_shard(shard, vector_name, vector, limit, filter, with_payload)
        return [ScoredPoint(result.score, from_engine_point(result)) for result in results]

    @override
    def count_points(self, filter: Filter | None = None) -> int:
        with self._shard.use() as shard:
            return shard.count(qdrant_edge.CountRequest(filter=to_optional_engine_filter(filter)))

    @override
    def count_indexed_vectors(self) -> int:
        return self._shard.read_info().indexed_vectors_count

    @override
    def flush(self) -> None:
        with self._write_lock, self._shard.use() as shard:
            shard.flush()

    @override
    def optimize(self, *, wait: bool = False) -> None:
        """Build HNSW for the segments that are large enough for it, and reclaim the space of deleted points."""
        with self._write_lock:
            info = self._shard.read_info()
            self._unsealed_count = 0
            if not self._unoptimized_changes or self._is_read_only:
                return

            # This allows for a copy of two segments.
            copied_fraction = min(1, 2 * SEGMENT_POINTS / max(1, info.points_count))
            copied_bytes = int(copied_fraction * edge_files.measure_segment_bytes(self._points_directory))
            required_bytes = _RESERVED_BYTES + copied_bytes
            if not info.indexed_vectors_count and not self._is_large_enough_for_hnsw(info.points_count):
                if shutil.disk_usage(self.directory).free >= required_bytes:  # reclaiming space is optional
                    self._optimize_in_process()
            elif wait or self._unoptimized_changes >= _CHANGES_PER_OPTIMIZATION:
                edge_files.require_free_space(self.directory, required_bytes)
                self._optimize_in_child_process()
                self._unoptimized_changes = 0

    @override
    def check_writable(self) -> None:
        if self._is_read_only:
            raise InputError(f"{self.directory} is read-only. Make it writable, or copy it with `vecpact copy`.")

    @override
    def close(self) -> None:
        if ENGINE_FORK_GUARD.is_forked:  # the files and the lock belong to the parent process
            return
        with self._write_lock, self._shard.lock, self._resources:
            if not self._shard.is_loaded:
                return
            point_count = self._shard.read_info().points_count
            self._shard.close()
            if self._inventory is None and not self._is_read_only:
                Inventory(list_segments(self.directory), point_count, self._unoptimized_changes).write(self.directory)

    def _open_files(self) -> None:
        edge_files.read_state_file(self.directory)  # fails before a lock file is left in a directory that is no index
        if not self._is_read_only:
            self._lock_directory()
            edge_files.recover_points(self.directory)

    def _create_files(self, state: IndexState, options: CollectionOptions) -> None:
        edge_files.check_can_create(self.directory, options)
        self.directory.mkdir(parents=True, exist_ok=True)
        self._lock_directory()
        edge_files.check_can_create(self.directory, options)  # another process may have held the lock first
        with translate_engine_errors(self.directory):
            edge_files.create_index_files(self.directory, state, options)
        edge_files.recover_points(self.directory)

    def _lock_directory(self) -> None:
        edge_files.require_free_space(self.directory, _RESERVED_BYTES_TO_OPEN)
        self._resources.callback(acquire_directory_lock(self.directory).release)

    def _load(self) -> None:
        self._metadata = edge_files.read_state_file(self.directory)
        self._inventory = Inventory.read(self.directory)
        check_segments(self.directory, self._inventory)
        if self._is_read_only:  # the engine opens every file for writing, so it gets a temporary copy
            self._points_directory = Path(self._resources.enter_context(TemporaryDirectory(prefix="vecpact-")))
            with hold_shared_lock(self.directory):
                edge_files.copy_points(self.directory, self._points_directory)

        self._named_vectors = IndexState.from_metadata(self._metadata, self.location).named_vectors
        self._vector_names = {named_vector.name for named_vector in self._named_vectors}
        self._shard.load(self._points_directory)

        point_count = self._shard.read_info().points_count
        if self._inventory:
            self._inventory.check_point_count(self.directory, point_count)
        self._unoptimized_changes = self._inventory.unoptimized_changes if self._inventory else point_count
        self._unsealed_count = 0

        # A search fails if the engine lacks a vector of the state. That must happen before any write under its name.
        for named_vector in self._named_vectors:
            query_vector = np.ones(named_vector.contract.dimension, np.float32)
            self.query_points(named_vector.name, query_vector, 1, None, excluded_fields=[payload_keys.MEDIA_DATA])

    def _write(self, operation: UpdateOperation, points: Sequence[Point] = ()) -> None:
        """Apply and flush an operation that writes `points`, or a deletion if there are none."""
        with self._write_lock:
            with self._shard.use() as shard:
                if not all(point.vectors.keys() <= self._vector_names for point in points):
                    raise VecpactError(f"a vector of {self.directory} was dropped during a write. Repeat the write.")
                self._begin_write()
                written_bytes = 2 * sum(map(_estimate_point_bytes, points))  # in the log and in a segment
                edge_files.require_free_space(self.directory, _RESERVED_BYTES + written_bytes)

                previous_count = shard.info().points_count
                shard.update(operation)
                shard.flush()
                if points:
                    self._unoptimized_changes += len(points)
                else:
                    self._unoptimized_changes += previous_count - shard.info().points_count

            self._unsealed_count += len(points)
            if self._unsealed_count >= SEGMENT_POINTS:
                self.optimize()

    def _alter_vectors(self, operation: UpdateOperation) -> None:
        """Add or drop a named vector between two flushes, so that no write is replayed against other vector names."""
        with self._write_lock, self._shard.use() as shard:
            self._begin_write()
            shard.flush()
            shard.update(operation)
            shard.flush()
            sync_tree(self._points_directory)
            self._unoptimized_changes += shard.info().points_count

    def _begin_write(self) -> None:
        """Remove the inventory, which describes the files only until they change."""
        self.check_writable()
        if self._inventory is not None:
            Inventory.remove(self.directory)
            self._inventory = None

    def _is_large_enough_for_hnsw(self, point_count: int) -> bool:
        max_dimension = max(named_vector.contract.dimension for named_vector in self._named_vectors)
        engine_config = edge_files.read_engine_config(self._points_directory)
        threshold_kilobytes: int = engine_config["optimizers"]["indexing_threshold"]
        return point_count * edge_files.compute_vector_kilobytes(max_dimension) >= threshold_kilobytes

    def _optimize_in_process(self) -> None:
        self._begin_write()
        with self._shard.use() as shard:
            shard.optimize()

    def _optimize_in_child_process(self) -> None:
        """Optimize a copy of the files. Searches use the old files until the copy replaces them."""
        self._begin_write()
        with ExitStack() as reload_stack, replace_directory_atomically(self._points_directory) as staged_directory:
            write_optimized_copy(self._points_directory, staged_directory)
            sync_tree(staged_directory)  # before searches are paused

            # The directory is replaced when the inner context exits. Then the shard is loaded and searches resume.
            reload_stack.enter_context(self._shard.lock)
            reload_stack.callback(self._shard.load, self._points_directory)
            self._shard.close()


def _estimate_point_bytes(point: Point) -> int:
    vector_bytes = sum(vector.nbytes for vector in point.vectors.values())
    return _POINT_OVERHEAD_BYTES + vector_bytes + len(repr(point.payload).encode())
