"""Adoption of an existing Qdrant collection: its vectors are verified, and then a contract is written to it."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from vecpact.contract.errors import ContractMismatch, InputError, format_value
from vecpact.contract.json_types import JsonObject
from vecpact.contract.parameters import format_parameter
from vecpact.index.client_vector import DOT, ClientVector
from vecpact.index.filters import all_of, has_vector
from vecpact.index.handle import IndexHandle
from vecpact.index.index import Index
from vecpact.index.llama_index_nodes import LLAMA_INDEX_FIELD
from vecpact.index.location import Location
from vecpact.index.maintenance.audit import audit
from vecpact.index.maintenance.audit_result import AuditResult, FaultKind
from vecpact.index.matching import to_embedder_list
from vecpact.index.named_vector import NamedVector, StorageDtype
from vecpact.index.state import STATE_KEY, IndexState
from vecpact.index.state_repository import FixedStateRepository
from vecpact.index.stored_similarity import SampleSimilarities, compare_sample, find_unnormalized_rows, is_valid_vector
from vecpact.index.stores.factory import connect_server_store
from vecpact.index.stores.server import ServerStore
from vecpact.index.text_sources import COMMON_TEXT_FIELDS, TEMPLATE_EXAMPLE
from vecpact.serving.embedder import Embedder

_INITIAL_SAMPLE_SIZE = 256  # compared before the full audit, so that a wrong model is refused quickly
_TEXT_FIELD_SAMPLE_SIZE = 64
_MAX_EXAMPLE_IDS = 5


@dataclass(frozen=True)
class AdoptionResult:
    """The outcome of an adoption or of its dry run.

    Attributes:
        fingerprint: The fingerprint of the collection's contract.
        vector: The name of the adopted vector. It is empty for an unnamed vector.
        text_field: The payload key or template of the embedded text.
        points: The number of points in the collection.
        sampled: The number of points that were compared with a new embedding of their text.
        worst: The lowest cosine similarity in the initial sample, or None if no point was compared.
        faulty: The number of faulty vectors that were found and, except in a dry run, repaired.
        tagged: The number of points that were verified by their provenance tags. It may include sampled points.
    """

    fingerprint: str
    vector: str
    text_field: str
    points: int
    sampled: int
    worst: float | None
    faulty: int
    tagged: int

    def to_json(self) -> JsonObject:
        """Return the result as JSON."""
        return {
            "fingerprint": self.fingerprint,
            "vector": self.vector,
            "text_field": self.text_field,
            "points": self.points,
            "sampled": self.sampled,
            "tagged": self.tagged,
            "worst": self.worst,
            "faulty": self.faulty,
        }


def adopt(
    location: Location,
    embedder: Embedder,
    *,
    vector: str | None = None,
    text_field: str | None = None,
    repair: bool = False,
    sample: int | None = None,
    dry_run: bool = False,
    progress: bool = False,
) -> AdoptionResult:
    r"""Write the embedder's contract to an existing collection, if the embedder reproduces the collection's vectors.

    A random sample is embedded again first, and then all points are verified as by `audit`. The vector must have
    Cosine distance, or Dot distance and unit length.

    Args:
        location: The collection's URL, or a `Collection`.
        embedder: The model that produced the collection's vectors.
        vector: The name of the dense vector. Required if the collection has several.
        text_field: The payload key of the embedded text. Required unless it is a common key such as "text". For a text
            that consists of several fields, a template such as `{meta.title}\n{content}`.
        repair: Embed faulty points again instead of refusing the collection.
        sample: Embed only about this many texts, and accept points that have no text. By default, all are verified.
        dry_run: Run the checks without writing anything.
        progress: Show a progress bar.

    Returns:
        The adopted vector and text field, and the number of points that were verified.

    Raises:
        ContractMismatch: If the embedder did not produce the vectors, or if faulty or unverifiable vectors remain.
        InputError: If the collection already has a contract, or if its vector or text field cannot be determined.
    """
    embedder = to_embedder_list(embedder)[0]
    with closing(connect_server_store(location, "adopt")) as store:
        store.admin.require_metadata_support()
        _require_no_contract(store)
        store.admin.check_automatic_sharding()

        named_vector = _build_named_vector(store, embedder, vector)
        client_vector = _read_client_vector(store, named_vector)
        if client_vector.distance == DOT:
            _require_normalized_sample(store, named_vector.name)

        text_field = text_field or _detect_text_field(store)
        # The state is held in memory during the checks, and is written only after all of them have passed.
        state = IndexState(named_vector, text_field=text_field, client_vector=client_vector).with_server_defaults()
        handle = IndexHandle(store, FixedStateRepository(state, store.location))
        similarities = _verify_initial_sample(handle, embedder, repair)

        index = Index(handle)
        index.resolver.add_embedders(embedder)
        audit_result = audit(index, repair=repair and not dry_run, sample=sample, progress=progress)

        # A missing vector is never compared in a search, so it does not prevent an adoption without repair.
        faulty_count = audit_result.fault_count - audit_result.counts[FaultKind.MISSING]
        if not repair:
            _require_no_faults(audit_result, faulty_count)
        elif not dry_run:
            _require_no_faults(audit_result, audit_result.fault_count - audit_result.repaired)
        if sample is None:
            _require_all_checked(audit_result, text_field)

        if not dry_run:
            with store.lock():
                _require_no_contract(store)
                store.write_metadata({STATE_KEY: state.to_json()})

    return AdoptionResult(
        fingerprint=named_vector.contract.fingerprint,
        vector=named_vector.name,
        text_field=text_field,
        points=audit_result.points,
        sampled=max(audit_result.embedded, len(similarities.document_ids)),
        worst=similarities.worst_cosine,
        faulty=faulty_count,
        tagged=audit_result.tagged,
    )


def _require_no_contract(store: ServerStore) -> None:
    if store.admin.has_contract():
        raise InputError(
            f"{store.location} already has a contract. Show it with `vecpact info`, or change it with "
            "`vecpact migrate`."
        )


def _build_named_vector(store: ServerStore, embedder: Embedder, requested_name: str | None) -> NamedVector:
    """Describe the collection's dense vector under the embedder's contract, and check its parameters against that."""
    parameters_by_name = store.admin.read_dense_vectors()
    names = list(parameters_by_name)
    name = requested_name
    if name is None and len(names) == 1:
        name = names[0]
    if name is None or name not in names:
        raise InputError(
            f"{store.location} has the dense vectors {format_value(names, 300)}. "
            f"Select one of them with {format_parameter('vector')}."
        )

    is_float16 = parameters_by_name[name].get("datatype") == "float16"
    storage = StorageDtype.FLOAT16 if is_float16 else StorageDtype.FLOAT32
    named_vector = replace(NamedVector.create(embedder, storage), name=name)
    store.admin.check_vector(named_vector)
    return named_vector


def _read_client_vector(store: ServerStore, named_vector: NamedVector) -> ClientVector:
    parameters = store.admin.read_dense_vectors()[named_vector.name]
    return ClientVector(named_vector.name, parameters["size"], parameters["distance"])


def _require_normalized_sample(store: ServerStore, vector_name: str) -> None:
    """Raise ContractMismatch if most vectors are not normalized. The audit reports a few such vectors as faults."""
    points = store.sample_points(all_of(has_vector(vector_name)), _INITIAL_SAMPLE_SIZE, False, [vector_name])
    vectors = [point.vectors[vector_name] for point in points if is_valid_vector(point.vectors[vector_name])]
    if not vectors:
        return

    unnormalized_rows = find_unnormalized_rows(np.stack(vectors))
    if len(unnormalized_rows) > len(vectors) / 2:
        example_norm = np.linalg.norm(vectors[unnormalized_rows[0]].astype(np.float64))
        raise ContractMismatch(
            f"the vector {format_value(vector_name)} of {store.location} has Dot distance, and "
            f"{len(unnormalized_rows)} of {len(vectors)} sampled vectors do not have unit length (one has length "
            f"{example_norm:.3g}). Their lengths affect the ranking, and a contract's vectors are normalized. "
            "Normalize the stored vectors and those that the application sends, or write the points to a collection "
            "with Cosine distance. Nothing was changed."
        )


def _detect_text_field(store: ServerStore) -> str:
    """Return LlamaIndex's key if the collection's first points have it, or else the only common key that they have."""
    string_keys: set[str] = set()
    for point in store.scroll_page(None, True, (), _TEXT_FIELD_SAMPLE_SIZE).points:
        string_keys.update(key for key, value in point.payload.items() if isinstance(value, str))

    candidates = [key for key in COMMON_TEXT_FIELDS if key in string_keys]
    if LLAMA_INDEX_FIELD in candidates:
        return LLAMA_INDEX_FIELD
    if len(candidates) == 1:
        return candidates[0]
    raise InputError(
        "the payload key of the embedded text could not be detected. Specify it with "
        f"{format_parameter('text_field')}. Keys that hold strings include {format_value(sorted(string_keys), 300)}."
    )


def _verify_initial_sample(handle: IndexHandle, embedder: Embedder, repair: bool) -> SampleSimilarities:
    """Raise ContractMismatch if a sampled vector is foreign or, with `repair`, if most of them are.

    In the second case the collection belongs to another model, and a repair would overwrite it.
    """
    state = handle.state
    similarities = compare_sample(handle, embedder, state.active.name, _INITIAL_SAMPLE_SIZE)
    compared_count = len(similarities.document_ids)
    if compared_count == 0 and similarities.invalid_count == 0 and handle.store.count_points():
        raise InputError(
            f"no point has both a vector and text in {format_value(state.text_field)}. "
            f"Specify the payload key of the embedded text with {format_parameter('text_field')}."
        )

    threshold = state.get_min_cosine(state.active)
    foreign_ids = similarities.list_ids_below(threshold)
    if len(foreign_ids) > compared_count / 2:
        advice = f"Check the model, its prompts, its token limit and {format_parameter('text_field')}."
    elif foreign_ids and not repair:
        advice = _format_repair_advice()
    else:
        return similarities

    raise ContractMismatch(
        f"{len(foreign_ids)} of {compared_count} sampled points were not embedded by {embedder.name} from their "
        f"{format_value(state.text_field)}, such as {format_value(foreign_ids[:_MAX_EXAMPLE_IDS], 220)}. The lowest "
        f"cosine similarity to a new embedding is {similarities.worst_cosine:.4f}, and the threshold is {threshold}. "
        "If the application embeds several payload fields together, as Haystack does with meta_fields_to_embed, set "
        f"{format_parameter('text_field')} to a template such as {TEMPLATE_EXAMPLE}. {advice} Nothing was changed."
    )


def _require_no_faults(audit_result: AuditResult, remaining_count: int) -> None:
    if not remaining_count:
        return

    counts = ", ".join(f"{count} {kind}" for kind, count in audit_result.counts.items() if count)
    example_ids = [fault.document for fault in audit_result.faults[:_MAX_EXAMPLE_IDS]]
    advice = f"{_format_repair_advice()} Delete those that have no text."
    if audit_result.counts[FaultKind.FOREIGN]:
        advice = (
            "A vector is also foreign if it is not normalized, or if its tag has another contract, such as another "
            f"runtime or dtype of this model. {advice}"
        )
    raise ContractMismatch(
        f"{remaining_count} of {audit_result.points} points are faulty ({counts}), such as "
        f"{format_value(example_ids, 220)}. {advice} No contract was written."
    )


def _require_all_checked(audit_result: AuditResult, text_field: str) -> None:
    if audit_result.unchecked:
        raise ContractMismatch(
            f"{audit_result.unchecked} vectors have no text in {format_value(text_field)}, so they cannot be verified. "
            f"Store their text, delete them, or set {format_parameter('sample')} to verify only a sample. "
            "No contract was written."
        )


def _format_repair_advice() -> str:
    return f"Pass {format_parameter('repair', True)} to embed the faulty points again."
