"""Retrieval quality of an open index, and labeled queries that are built from its stored texts."""

import logging
import math
import random
from collections.abc import Mapping, Sequence
from itertools import batched

from vecpact.contract.errors import InputError, format_value
from vecpact.contract.parameters import format_parameter
from vecpact.data.beir import Labels
from vecpact.evaluation.metrics import (
    DEPTHS,
    EvaluationResult,
    Qrels,
    Rankings,
    compute_metrics,
    list_relevant_documents,
)
from vecpact.index.index import Index
from vecpact.index.matching import VectorBinding
from vecpact.index.named_vector import NamedVector
from vecpact.index.payload import PayloadSchema
from vecpact.index.points import Point
from vecpact.index.search import search_documents
from vecpact.utils.progress import create_progress_bar

logger = logging.getLogger("vecpact")

_QUERY_BATCH_SIZE = 1024
_MAX_QUERY_WORDS = 8
_MAX_QUERY_CHARACTERS = 16  # for scripts that have no spaces between words, such as Chinese and Thai
_MAX_MEAN_WORD_LENGTH = 20  # a text with longer "words" is taken to be in such a script


def score_index(
    index: Index,
    labels: Labels,
    *,
    named_vector: NamedVector | None = None,
    depth: int = DEPTHS[-1],
    progress: bool = False,
) -> EvaluationResult:
    """Search the index for each labeled query, as `Index.search` does, and compute the retrieval metrics.

    Args:
        index: The index to search.
        labels: The queries and their relevance judgments.
        named_vector: The vector to search, as if it were active. Defaults to the one that `Index.search` uses.
        depth: The number of documents to retrieve for each query.
        progress: Show a progress bar.

    Returns:
        The metrics at each standard depth up to `depth`, and the rankings.

    Raises:
        InputError: If the index contains none of the relevant documents.
    """
    missing_count = _count_missing_documents(index, labels.qrels)

    state = index.states.state
    if named_vector is None:
        binding = index.resolver.get_query_embedder(state)
    else:
        binding = VectorBinding(named_vector, index.resolver.get_embedder(state, named_vector))

    rankings = _search_queries(index, binding, labels.queries, depth, progress)
    depths = [standard_depth for standard_depth in DEPTHS if standard_depth <= depth]
    metrics = compute_metrics(labels.qrels, rankings, depths)
    return EvaluationResult(metrics, len(labels.queries), missing_count, rankings)


def build_labels_from_texts(schema: PayloadSchema, points: Sequence[Point]) -> Labels:
    """Build one query from a few consecutive words of each point, with the point's document as the relevant one.

    Raises:
        InputError: If none of the points has text.
    """
    queries: dict[str, str] = {}
    qrels: Qrels = {}
    for point in sorted(points, key=lambda point: str(point.id)):
        query_id = str(point.id)
        query = _choose_span(schema.get_text(point), seed=query_id)
        if query.strip():
            queries[query_id] = query
            qrels[query_id] = {schema.get_document_id(point): 1}

    if not queries:
        raise InputError(
            "the index contains no text to build queries from. "
            f"Pass a BEIR directory of labeled queries as {format_parameter('queries')}."
        )
    return Labels(queries, qrels)


def _count_missing_documents(index: Index, qrels: Qrels) -> int:
    """Count the relevant documents that are not in the index. Warn if some are missing, and raise if all are."""
    relevant_ids = list_relevant_documents(qrels)
    missing_count = len(relevant_ids) - len(index.find_stored_ids(relevant_ids))
    if missing_count == len(relevant_ids):
        raise InputError(
            f"the index contains none of the relevant documents {format_value(relevant_ids)}. "
            "Ingest corpus.jsonl first."
        )
    if missing_count:
        logger.warning("%d of the %d relevant documents are not in the index", missing_count, len(relevant_ids))
    return missing_count


def _search_queries(
    index: Index, binding: VectorBinding, queries: Mapping[str, str], depth: int, progress: bool
) -> Rankings:
    rankings = {}
    with create_progress_bar(progress, "Searching", len(queries), " queries") as progress_bar:
        for query_ids in batched(queries, _QUERY_BATCH_SIZE, strict=False):
            vectors = binding.embedder.embed([queries[query_id] for query_id in query_ids], role="query").vectors
            for query_id, vector in zip(query_ids, vectors, strict=True):
                hits = search_documents(index.handle, binding.named_vector.name, vector, depth, ids_only=True)
                rankings[query_id] = [hit.id for hit in hits]
                progress_bar.update()
    return rankings


def _choose_span(text: str, seed: str) -> str:
    """Return a random span of words from `text`, or of characters if its script has no spaces."""
    words = text.split()
    if len(text) > _MAX_MEAN_WORD_LENGTH * len(words):
        return "".join(_choose_consecutive(list(text), _MAX_QUERY_CHARACTERS, seed))
    return " ".join(_choose_consecutive(words, _MAX_QUERY_WORDS, seed))


def _choose_consecutive(parts: list[str], max_count: int, seed: str) -> list[str]:
    # At most half of the text is used, because any model retrieves a text when the query is that complete text.
    count = min(max_count, math.ceil(len(parts) / 2))
    start = random.Random(seed).randint(0, len(parts) - count)
    return parts[start : start + count]
