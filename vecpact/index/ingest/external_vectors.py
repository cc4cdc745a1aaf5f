"""Validation and writing of vectors that the caller computed."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import batched

from numpy.typing import ArrayLike

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.fingerprint import Contract
from vecpact.contract.json_types import JsonObject
from vecpact.data.documents import check_document
from vecpact.index.context import IndexContext
from vecpact.index.payload_keys import DOCUMENT_ID
from vecpact.index.points import Point, build_point
from vecpact.index.resolver import EmbedderResolver
from vecpact.index.state import IndexState
from vecpact.index.stores.base import PAGE_SIZE
from vecpact.index.validation import VectorsByName, check_contract_precision
from vecpact.index.versions import write_documents
from vecpact.index.write_validation import plan_write

logger = logging.getLogger("vecpact")

_WRITE_BATCH_SIZE = 4 * PAGE_SIZE


def validate_external_vectors(
    resolver: EmbedderResolver,
    state: IndexState,
    *,
    vectors: ArrayLike,
    texts: Sequence[str] | None,
    contract: Contract | None,
    ids: Sequence[str] | None = None,
) -> list[VectorsByName]:
    """Run both steps of `plan_write` with the models of `resolver`, and return the vectors of each point.

    Raises:
        ParityError: If the dtype of a row's contract is known to have failed its precision check.
    """
    location = resolver.states.location
    plan = plan_write(state, location, vectors, texts=texts, contract=contract, ids=ids, must_fit_float32=False)
    for row_contract in plan.contracts:
        check_contract_precision(state, row_contract, resolver.provided_embedders)

    result = plan.complete(partial(resolver.find_embedder, state))
    log_truncated_texts(result.truncated_count)
    return result.point_vectors


def log_truncated_texts(truncated_count: int) -> None:
    """Log a warning if any text of a write was truncated."""
    if truncated_count:
        logger.warning("%d texts exceed the model's token limit, and were truncated for embedding", truncated_count)


class ExternalVectorWriter:
    """The write of one `Index.add_vectors` call, whose arguments it takes.

    The constructor validates every row, so nothing is written unless all rows are valid.
    """

    def __init__(
        self,
        context: IndexContext,
        ids: Sequence[str],
        vectors: ArrayLike,
        contract: Contract | None,
        texts: Sequence[str] | None,
        metadata: Sequence[JsonObject] | None,
    ) -> None:
        self._handle = context.handle
        self._ids = ids
        self._texts = [""] * len(ids) if texts is None else texts
        self._metadata = [{}] * len(ids) if metadata is None else metadata
        _check_documents(ids, self._texts, self._metadata)
        self._row_by_id = {document_id: row for row, document_id in enumerate(ids)}

        self._validate_vectors = partial(
            validate_external_vectors, context.resolver, vectors=vectors, texts=texts, contract=contract, ids=ids
        )
        self._point_vectors: list[VectorsByName] = []
        self._validated_vector_names: list[str] = []
        context.states.retry_on_state_change(self._validate_for_state)

    def write_documents(self) -> None:
        """Write one point for each id, replacing all chunks of a stored document with that id."""
        documents = zip(self._ids, self._texts, self._metadata, strict=True)
        for batch in batched(documents, _WRITE_BATCH_SIZE, strict=False):
            points = [build_point(document_id, text, metadata, {}) for document_id, text, metadata in batch]
            write_documents(self._handle.store, points, self._upsert_points)

    def _validate_for_state(self, state: IndexState) -> None:
        self._point_vectors = self._validate_vectors(state)
        self._validated_vector_names = state.vector_names

    def _upsert_points(self, points: Sequence[Point]) -> None:
        self._handle.states.retry_on_state_change(partial(self._upsert_for_state, points), is_write=True)

    def _upsert_for_state(self, points: Sequence[Point], state: IndexState) -> None:
        if state.vector_names != self._validated_vector_names:  # A migration has changed the named vectors.
            self._validate_for_state(state)

        for point in points:
            row = self._row_by_id[point.payload[DOCUMENT_ID]]
            point.vectors.clear()
            point.vectors.update(self._point_vectors[row])
        self._handle.upsert_points(points)


def _check_documents(ids: Sequence[str], texts: Sequence[str], metadata: Sequence[JsonObject]) -> None:
    if isinstance(texts, str) or not len(ids) == len(texts) == len(metadata):
        raise InputError(f"texts and metadata must be lists with one item for each of the {len(ids)} ids")

    for document_id, count in Counter(ids).items():
        if count > 1:
            raise InputError(
                f"the id {format_value(document_id)} is repeated. Give each vector a unique id. Nothing was stored."
            )

    for document_id, text, document_metadata in zip(ids, texts, metadata, strict=True):
        check_document(document_id, text, "", document_metadata)
