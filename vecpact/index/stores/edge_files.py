"""The files of an index directory: the state file, the engine's directory, and their creation and copies."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import qdrant_edge

from vecpact.contract.errors import AlreadyExistsError, InputError, NotFoundError, VecpactError
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.data.index_marker import STATE_FILE, is_index_directory
from vecpact.index import payload_keys
from vecpact.index.named_vector import NamedVector, StorageDtype
from vecpact.index.state import FORMAT_VERSION, RESTORE_ADVICE, STATE_KEY, IndexState
from vecpact.index.stores.edge_lock import LOCK_FILE
from vecpact.index.stores.options import SCALAR_QUANTILE, CollectionOptions
from vecpact.utils.filesystem import recover_directory, sync_path, sync_tree
from vecpact.utils.json_files import read_json, write_versioned_json

POINTS_DIRECTORY = "points"  # the engine's directory, inside the index directory
SEGMENTS_DIRECTORY = "segments"  # inside the engine's directory
HNSW_MIN_POINTS = 20_000  # below this, an exact search takes a few milliseconds
SEGMENT_POINTS = 50_000  # a long ingest seals a segment this often, which bounds the engine's memory
ENGINE_DATATYPES = {
    StorageDtype.FLOAT32: qdrant_edge.VectorStorageDatatype.Float32,
    StorageDtype.FLOAT16: qdrant_edge.VectorStorageDatatype.Float16,
}

_MAX_SEGMENT_POINTS = 1.5 * SEGMENT_POINTS
_NEW_POINTS_DIRECTORY = "points.partial"
_ENGINE_INDEX_TYPES = {
    "keyword": qdrant_edge.PayloadSchemaType.Keyword,
    "integer": qdrant_edge.PayloadSchemaType.Integer,
    "float": qdrant_edge.PayloadSchemaType.Float,
    "bool": qdrant_edge.PayloadSchemaType.Bool,
}
_STAT_BLOCK_BYTES = 512  # the unit of `st_blocks`
_MEBIBYTE = 2**20
_COPY_BLOCK_BYTES = _MEBIBYTE


def read_state_file(directory: Path) -> JsonObject:
    """Return the metadata of an index directory, in the form that a collection has. This needs no lock.

    In the file, the fields of the state are at the top level, beside the other metadata keys.

    Raises:
        NotFoundError: If `directory` is not an index.
    """
    if not is_index_directory(directory):
        raise NotFoundError(f"there is no index at {directory}. Check the path, or create one with `vecpact ingest`.")
    with read_json(directory / STATE_FILE, FORMAT_VERSION, RESTORE_ADVICE) as content:
        state_fields = {key: value for key, value in content.items() if not key.startswith(STATE_KEY)}
        other_metadata = {key: value for key, value in content.items() if key.startswith(STATE_KEY)}
        return {STATE_KEY: state_fields, **other_metadata}


def write_state_file(directory: Path, metadata: JsonObject) -> None:
    """Atomically replace the state file with `metadata`, which has the form that `read_state_file` returns."""
    other_metadata = {key: value for key, value in metadata.items() if key != STATE_KEY}
    write_versioned_json(directory / STATE_FILE, FORMAT_VERSION, metadata[STATE_KEY] | other_metadata)


def read_engine_config(points_directory: Path) -> JsonObject:
    """Return the configuration that the engine has stored."""
    config: JsonObject = json.loads((points_directory / "edge_config.json").read_bytes())
    return config


def check_can_create(directory: Path, options: CollectionOptions) -> None:
    """Check that a new index with `options` can be created in `directory`.

    Raises:
        AlreadyExistsError: If `directory` is already an index.
        InputError: If it holds anything else, or `options` need a server.
    """
    if options.shards or options.replicas:
        raise InputError(
            f"an index directory has no shards or replicas; leave out {format_parameter('shards')} and "
            f"{format_parameter('replicas')}, or name a collection on a server"
        )
    if is_index_directory(directory):
        raise AlreadyExistsError(f"{directory} is already an index. Open it, or choose a new directory.")
    if directory.exists() and not _is_unused_directory(directory):
        raise InputError(
            f"{directory} exists and is not an index. The index is the first argument, and must be a new or empty "
            "directory."
        )


def create_index_files(directory: Path, state: IndexState, options: CollectionOptions) -> None:
    """Write the files of an empty index. `recover_points` completes the creation.

    The state file is written last, so an index without an engine directory is known to be damaged, and not new.
    """
    points_directory = directory / _NEW_POINTS_DIRECTORY
    shutil.rmtree(points_directory, ignore_errors=True)
    points_directory.mkdir()

    shard = qdrant_edge.EdgeShard.create(str(points_directory), _build_engine_config(state.active, options))
    id_index = qdrant_edge.KeywordIndexParams(enable_hnsw=False, memory=qdrant_edge.Memory.Cold)
    shard.update(qdrant_edge.UpdateOperation.create_field_index(payload_keys.DOCUMENT_ID, id_index))
    for path, index_type in options.get_indexed_paths().items():
        shard.update(qdrant_edge.UpdateOperation.create_field_index(path, _ENGINE_INDEX_TYPES[index_type]))
    shard.flush()
    shard.close()
    sync_tree(points_directory)

    write_state_file(directory, {STATE_KEY: state.to_json()})
    for parent in directory.parents:  # any of them may be new
        with suppress(OSError):
            sync_path(parent)


def recover_points(directory: Path) -> None:
    """Move the engine's directory into position after a creation, or after an interrupted optimization."""
    points_directory = directory / POINTS_DIRECTORY
    new_points_directory = directory / _NEW_POINTS_DIRECTORY
    recover_directory(points_directory)
    if not points_directory.exists() and new_points_directory.exists():
        new_points_directory.rename(points_directory)
        sync_path(directory)


def build_vector_params(named_vector: NamedVector) -> qdrant_edge.EdgeVectorParams:
    """Build the engine's parameters for a named vector that stays on disk."""
    return qdrant_edge.EdgeVectorParams(
        named_vector.contract.dimension,
        qdrant_edge.Distance.Cosine,
        datatype=ENGINE_DATATYPES[named_vector.storage],
        memory=qdrant_edge.Memory.Cold,
    )


def compute_vector_kilobytes(dimension: int) -> float:
    """Return the size of one float32 vector in KiB, the unit of the engine's optimizer thresholds."""
    return dimension * StorageDtype.FLOAT32.bytes_per_value / 1024


def measure_segment_bytes(points_directory: Path) -> int:
    """Return the allocated size of all segments, which is less than their length because the files are sparse."""
    files = (points_directory / SEGMENTS_DIRECTORY).rglob("*")
    return sum(_STAT_BLOCK_BYTES * file.stat().st_blocks for file in files)


def require_free_space(directory: Path, required_bytes: int) -> None:
    """Raise VecpactError if the disk of `directory` has fewer than `required_bytes` free."""
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise VecpactError(
            f"the disk of {directory} has {free_bytes // _MEBIBYTE} MiB of space left, and this operation needs "
            f"{required_bytes // _MEBIBYTE} MiB. Earlier writes are kept. Free some space, and run it again."
        )


def is_writable(directory: Path) -> bool:
    """Return whether this process may write to an index directory and to the engine's directory in it."""
    return all(os.access(path, os.W_OK) for path in (directory, directory / POINTS_DIRECTORY) if path.exists())


def copy_points(directory: Path, output_directory: Path) -> None:
    """Copy the contents of the engine's directory of an index to `output_directory`."""
    points_directory = directory / POINTS_DIRECTORY
    for parent, _, file_names in points_directory.walk(on_error=_raise_error):
        output_parent = output_directory / parent.relative_to(points_directory)
        output_parent.mkdir(exist_ok=True)
        for file_name in file_names:
            copy_sparse_file(parent / file_name, output_parent / file_name)


def copy_sparse_file(source: str | Path, target: str | Path) -> None:
    """Copy a file without writing its blocks of zeros."""
    with Path(source).open("rb") as reader, Path(target).open("wb") as writer:
        while block := reader.read(_COPY_BLOCK_BYTES):
            if block == bytes(len(block)):
                writer.seek(len(block), os.SEEK_CUR)
            else:
                writer.write(block)
        writer.truncate()


def _is_unused_directory(path: Path) -> bool:
    """Return whether `path` is a directory that holds at most the files of an interrupted creation."""
    leftover_prefixes = (LOCK_FILE, f".{STATE_FILE}.", _NEW_POINTS_DIRECTORY)
    return path.is_dir() and all(entry.name.startswith(leftover_prefixes) for entry in path.iterdir())


def _build_engine_config(named_vector: NamedVector, options: CollectionOptions) -> qdrant_edge.EdgeConfig:
    quantization_config: qdrant_edge.QuantizationConfigType | None = None
    if options.quantization == "scalar":
        quantization_config = qdrant_edge.ScalarQuantizationConfig(qdrant_edge.ScalarType.Int8, SCALAR_QUANTILE)
    elif options.quantization == "binary":
        quantization_config = qdrant_edge.BinaryQuantizationConfig()

    vector_kilobytes = compute_vector_kilobytes(named_vector.contract.dimension)
    return qdrant_edge.EdgeConfig(
        vectors={named_vector.name: build_vector_params(named_vector)},
        quantization_config=quantization_config,
        optimizers=qdrant_edge.EdgeOptimizersConfig(
            indexing_threshold=max(1, int(HNSW_MIN_POINTS * vector_kilobytes)),
            max_segment_size=max(1, int(_MAX_SEGMENT_POINTS * vector_kilobytes)),
        ),
    )


def _raise_error(error: OSError) -> None:
    raise error
