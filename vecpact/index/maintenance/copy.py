"""Copying of an index to another location, with its stored vectors or with new embeddings."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import numpy as np

from vecpact.contract.errors import InputError, Refused, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.contract.vectors import validate_and_normalize
from vecpact.index.filters import all_of, has_id
from vecpact.index.handle import IndexHandle, create_handle, find_state, open_handle
from vecpact.index.index import Index, open_if_location
from vecpact.index.ingest.report import IngestReport
from vecpact.index.location import Location, is_directory_location
from vecpact.index.maintenance.copy_verification import verify_copy
from vecpact.index.maintenance.stored_documents import iter_chunks, iter_document_id_batches, iter_stored_documents
from vecpact.index.named_vector import NamedVector
from vecpact.index.payload_keys import CHUNK_COUNT, DOCUMENT_ID, WRITE_TOKEN
from vecpact.index.points import Point
from vecpact.index.state import IndexState
from vecpact.index.stores.factory import connect_server_store
from vecpact.index.stores.options import CollectionOptions
from vecpact.index.versions import build_trailing_chunks_filter
from vecpact.serving.embedder import Embedder
from vecpact.utils.progress import create_progress_bar


class Inherited(Enum):
    """The default of a parameter for which None has another meaning."""

    FROM_SOURCE = "from source"


@dataclass(frozen=True)
class CopyResult:
    """The outcome of a copy.

    Attributes:
        documents: The number of documents, all of which have the same id and content hash in both indexes.
        written: The number of points that this call wrote.
        embedded: The number of those points that were embedded again.
    """

    documents: int
    written: int
    embedded: int

    def to_json(self) -> JsonObject:
        """Return the counts as JSON."""
        return {"documents": self.documents, "written": self.written, "embedded": self.embedded}


@dataclass(frozen=True)
class _CopyPlan:
    """The states of both indexes at the start of a copy, and its embedder, which is None if vectors are reused."""

    source_state: IndexState
    target_state: IndexState
    embedder: Embedder | None


def copy(
    source: Index | Location,
    target: Location,
    *,
    embedder: Embedder | None = None,
    chunk_tokens: int | Inherited | None = Inherited.FROM_SOURCE,
    storage: str | None = None,
    alias: str | None = None,
    progress: bool = False,
    quantization: str | None = None,
    shards: int | None = None,
    replicas: int | None = None,
    payload_indexes: Mapping[str, str] | None = None,
) -> CopyResult:
    """Copy an index, and verify that the copy has the same documents. Pause the writers of `source` first.

    The stored vectors are reused unless the model or the chunk size changes, or the storage dtype becomes more precise.
    A second call resumes an interrupted copy, and only verifies a finished one.

    Args:
        source: An open index, or the location of one.
        target: The location of the copy.
        embedder: The model of the copy. Defaults to the source's model.
        chunk_tokens: The maximum number of tokens in a chunk, or None for no chunking. Defaults to the source's value.
        storage: The storage dtype, "float32" or "float16". Defaults to the source's value.
        alias: A Qdrant alias to point at the copy after it has been verified.
        progress: Show a progress bar.
        quantization: Qdrant's quantization of the copy, "scalar" or "binary".
        shards: The number of shards of the copy, on a server.
        replicas: The number of replicas of each shard, on a server.
        payload_indexes: The metadata keys that Qdrant should index, each with its type.

    Returns:
        The number of documents, and of points that were written and embedded.

    Raises:
        InputError: If `source` is an application's collection, or if `target` is an index with other settings.
        Refused: If `source` is being migrated or is an unfinished copy, or if the copy differs from it afterwards.
    """
    with open_if_location(source) as source_index:
        options = CollectionOptions(quantization, shards, replicas, payload_indexes or {})
        source_state = source_index.states.refresh()
        _require_copyable(source_state, source_index.store.location)
        if alias is not None:
            _set_alias(target, alias, dry_run=True)

        if chunk_tokens is Inherited.FROM_SOURCE:
            chunk_tokens = source_state.chunk_tokens
        plan = _plan_copy(source_index, source_state, target, embedder, chunk_tokens, storage)

        with Index(_open_target(target, plan.target_state, options)) as target_index:
            result = _run_copy(source_index, target_index, plan, progress)
            if alias is not None:
                target_index.store.optimize(wait=True)
                _set_alias(target, alias)
        return result


def _require_copyable(state: IndexState, location: str) -> None:
    if state.copy_source_id:
        raise Refused(f"{location} is itself an unfinished copy. Complete that copy first.")
    if not state.schema.is_managed:
        raise InputError(
            f"{location} is an application's collection, which may contain data that vecpact would not copy. "
            "Copy it with a Qdrant snapshot."
        )
    if state.inactive is not None:
        raise Refused(f"a migration of {location} is in progress. Finish it before copying the index.")


def _set_alias(target: Location, alias: str, dry_run: bool = False) -> None:
    with closing(connect_server_store(target, format_parameter("alias"))) as store:
        store.set_alias(alias, dry_run=dry_run)


def _plan_copy(
    source: Index,
    source_state: IndexState,
    target: Location,
    embedder: Embedder | None,
    chunk_tokens: int | None,
    storage: str | None,
) -> _CopyPlan:
    source_vector = source_state.active
    storage = storage or source_vector.storage
    if embedder is not None and embedder.contract not in source_vector.accepted_contracts:
        target_vector = NamedVector.create(embedder, storage)
        can_reuse_vectors = False
    else:
        target_vector = NamedVector.create(source_vector.spec, storage)
        target_vector = replace(target_vector, model=source_vector.model, bundle=source_vector.bundle)
        target_vector = target_vector.inherit_certificates(source_vector)
        can_reuse_vectors = chunk_tokens == source_state.chunk_tokens and target_vector.is_derivable_from(source_vector)

    target_state = IndexState(
        target_vector,
        chunk_tokens,
        base_directory=_choose_base_directory(source.states.base_directory, target),
        copy_source_id=source_state.id,
    )
    if can_reuse_vectors:
        return _CopyPlan(source_state, target_state, embedder=None)
    return _CopyPlan(source_state, target_state, embedder or source.embedder)


def _choose_base_directory(source_base_directory: Path, target: Location) -> str | None:
    """Keep file ids relative to the source's base directory. Return None if that is already the target's default."""
    if is_directory_location(target) and Path(str(target)).resolve().parent == source_base_directory:
        return None
    return str(source_base_directory)


def _open_target(target: Location, expected_state: IndexState, options: CollectionOptions) -> IndexHandle:
    """Create the copy, or open the one that an earlier call with the same settings created."""
    existing_state = find_state(target)
    if existing_state is None:
        return create_handle(target, expected_state, options)

    is_source = existing_state.id == expected_state.copy_source_id
    has_same_settings = (
        existing_state.vector_names == expected_state.vector_names
        and existing_state.chunk_tokens == expected_state.chunk_tokens
    )
    if is_source or not has_same_settings:
        raise InputError(f"{target} is already an index, and is not a copy with these settings. Choose a new name.")
    return open_handle(target)


def _run_copy(source: Index, target: Index, plan: _CopyPlan, progress: bool) -> CopyResult:
    """Fill the copy, verify it and mark it as finished. A finished copy may be in use, so it is only verified."""
    is_unfinished = target.states.state.copy_source_id == plan.source_state.id
    written_count = 0
    embedded_count = 0
    if is_unfinished:
        target.store.write_metadata(plan.target_state.active.get_certificate_metadata())
        if plan.embedder is None:
            written_count = _copy_points(source.handle, target.handle, plan.source_state.active.name, progress)
        else:
            embedded_count = _embed_documents(source, target, plan.embedder, plan.source_state.id, progress)
            written_count = embedded_count
        _delete_removed_documents(source.handle, target.handle)
        target.store.optimize()

    document_count = verify_copy(source.handle, target.handle, is_unfinished)
    target.states.update_state(lambda current: replace(current, copy_source_id=None))
    return CopyResult(document_count, written_count, embedded_count)


def _copy_points(source: IndexHandle, target: IndexHandle, vector_name: str, progress: bool) -> int:
    """Copy the points with their stored vectors, and return the number that were written."""
    written_count = 0
    with create_progress_bar(progress, "Copying", source.store.count_points(), "") as progress_bar:
        for page in source.store.iter_pages(None, True, [vector_name]):
            written_count += _copy_page(page, vector_name, target)
            progress_bar.update(len(page))
    return written_count


def _copy_page(points: list[Point], vector_name: str, target: IndexHandle) -> int:
    """Write the points that the target lacks or has in another version, and return their number."""
    existing_points = target.store.iter_points(all_of(has_id(point.id for point in points)), [WRITE_TOKEN])
    existing_tokens = {point.id: point.payload[WRITE_TOKEN] for point in existing_points}

    invalid_ids = [point.id for point in points if vector_name not in point.vectors or WRITE_TOKEN not in point.payload]
    if invalid_ids:
        raise Refused(
            f"the points {format_value(invalid_ids)} lack a vector or vecpact's payload fields, so they cannot be "
            "copied. Inspect them with `vecpact audit`."
        )

    changed_points = [point for point in points if existing_tokens.get(point.id) != point.payload[WRITE_TOKEN]]
    if not changed_points:
        return 0

    target_vector = target.state.active
    document_ids = [point.payload[DOCUMENT_ID] for point in changed_points]
    stored_vectors = np.stack([point.vectors[vector_name] for point in changed_points])
    vectors = validate_and_normalize(stored_vectors, target_vector.contract.dimension, document_ids)
    target_points = [
        point._replace(vectors={target_vector.name: vector})
        for point, vector in zip(changed_points, vectors, strict=True)
    ]
    target.upsert_points(target_points)

    # An earlier run may have copied a version of the document that had more chunks.
    chunk_counts = {point.payload[DOCUMENT_ID]: point.payload[CHUNK_COUNT] for point in changed_points}
    target.store.delete_points(build_trailing_chunks_filter(chunk_counts))
    return len(changed_points)


def _embed_documents(source: Index, target: Index, embedder: Embedder, source_id: str, progress: bool) -> int:
    """Ingest the source's documents into the target, and return the number of chunks that were embedded."""
    with create_progress_bar(progress, "Copying", source.count(), "") as progress_bar:

        def update_progress(report: IngestReport) -> None:
            progress_bar.update(report.stored + report.unchanged - progress_bar.n)

        target.attach(embedder)
        with target.open_ingest_job(source_id) as job:
            job.run(iter_stored_documents(source.handle), update_progress)

    if job.report.problems:
        raise Refused(
            f"{job.report.problems[0]}, so the document cannot be embedded again. Store it again in the source index, "
            "or delete it."
        )
    return job.report.embedded


def _delete_removed_documents(source: IndexHandle, target: IndexHandle) -> None:
    """Delete the documents that an earlier run copied and that have since been deleted from the source."""
    for document_ids in iter_document_id_batches(target):
        remaining_ids = {point.payload[DOCUMENT_ID] for point in iter_chunks(source, document_ids, [DOCUMENT_ID])}
        if removed_ids := set(document_ids) - remaining_ids:
            target.store.delete_points(build_trailing_chunks_filter(dict.fromkeys(removed_ids, 0)))
