"""Retrieval quality and index size at each dimension that a model could be truncated to."""

from dataclasses import dataclass

import numpy as np

from vecpact.contract.json_types import JsonObject
from vecpact.contract.vectors import Vectors
from vecpact.data.beir import Labels
from vecpact.evaluation.comparison import PRIMARY_METRIC
from vecpact.evaluation.exact_search import rank_documents
from vecpact.evaluation.metrics import compute_query_scores, list_relevant_documents
from vecpact.index.context import IndexContext
from vecpact.index.embedding import embed_inputs
from vecpact.index.embedding_inputs import select_embeddable_points
from vecpact.index.filters import all_of, has_vector
from vecpact.index.points import Point
from vecpact.index.scoring import build_labels_from_texts
from vecpact.index.state import IndexState
from vecpact.serving.embedder import Embedder

_CANDIDATE_DIMENSIONS = (4096, 2048, 1536, 1024, 768, 512, 384, 256, 192, 128, 64, 32, 16, 8)
_MAX_REDUCTION_FACTOR = 16
_SAMPLE_SIZE = 2000
_MAX_GENERATED_QUERIES = 500
_RETRIEVED_POINT_COUNT = 200  # well over 10, because several points may belong to one document


@dataclass(frozen=True)
class DimensionScore:
    """The retrieval quality and the index size at one dimension.

    Attributes:
        dimension: The dimension that the vectors are truncated to.
        bytes: The size of the vectors of the complete index.
        ndcg: The nDCG@10 on a sample of the index.
    """

    dimension: int
    bytes: int
    ndcg: float

    def to_json(self) -> JsonObject:
        """Return the score as JSON."""
        return {"dimension": self.dimension, "bytes": self.bytes, "ndcg": self.ndcg}


def score_dimensions(context: IndexContext, embedder: Embedder, labels: Labels | None) -> list[DimensionScore]:
    """Score the embedder at its own dimension and at smaller ones.

    The search is exact, and covers a sample of the index plus the relevant documents. That is an easier task than
    searching the complete index, but it is the same task at every dimension.

    Args:
        context: The index.
        embedder: The index's embedder, or another one.
        labels: The labeled queries. If None, queries are built from the sampled texts.

    Returns:
        One score for each dimension, largest dimension first.
    """
    state = context.state
    points = context.store.sample_points(
        all_of(has_vector(state.active.name)), _SAMPLE_SIZE, state.schema.text_fields, [state.active.name]
    )
    if labels is None:
        labels = build_labels_from_texts(state.schema, points[:_MAX_GENERATED_QUERIES])
    else:
        points = _add_relevant_points(context, state, points, labels)

    document_ids, corpus = _build_corpus(context, state, embedder, points)
    query_vectors = embedder.embed(labels.queries.values(), "query").vectors
    bytes_per_dimension = context.store.count_points() * state.active.storage.bytes_per_value

    scores = []
    for dimension in _list_dimensions(embedder.contract.dimension):
        truncated_corpus = corpus[:, :dimension] / np.linalg.norm(corpus[:, :dimension], axis=1, keepdims=True)
        rankings = rank_documents(
            labels.queries, query_vectors[:, :dimension], document_ids, truncated_corpus, _RETRIEVED_POINT_COUNT
        )
        ndcg = float(compute_query_scores(labels.qrels, rankings, PRIMARY_METRIC).mean())
        scores.append(DimensionScore(dimension, dimension * bytes_per_dimension, ndcg))
    return scores


def _add_relevant_points(context: IndexContext, state: IndexState, points: list[Point], labels: Labels) -> list[Point]:
    """Return `points` and the chunks of the relevant documents, without duplicates."""
    relevant_ids = list_relevant_documents(labels.qrels)
    points_by_id = {point.id: point for point in points}
    for point in context.handle.iter_document_chunks(relevant_ids, state.schema.text_fields, [state.active.name]):
        points_by_id[point.id] = point
    return list(points_by_id.values())


def _build_corpus(
    context: IndexContext, state: IndexState, embedder: Embedder, points: list[Point]
) -> tuple[list[str], Vectors]:
    """Return the document id and the vector of each point. Stored vectors are used if they are the embedder's."""
    if embedder.contract in state.active.accepted_contracts:
        vectors = np.stack([point.vectors[state.active.name] for point in points])
    else:
        embeddable = select_embeddable_points(context.handle, embedder, points)
        points = embeddable.points
        vectors = embed_inputs(context.resolver, embedder, embeddable.inputs).vectors
    return [state.schema.get_document_id(point) for point in points], vectors


def _list_dimensions(full_dimension: int) -> list[int]:
    min_dimension = full_dimension / _MAX_REDUCTION_FACTOR
    smaller = [dimension for dimension in _CANDIDATE_DIMENSIONS if min_dimension <= dimension < full_dimension]
    return [full_dimension, *smaller]
