"""Embedding of a corpus, and mining of hard negatives in it."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from vecpact.contract.probes import Role
from vecpact.contract.vectors import Vectors
from vecpact.evaluation.exact_search import find_nearest_rows
from vecpact.pipeline.dataset import Passage
from vecpact.serving.embedder import Embedder
from vecpact.utils.progress import create_progress_bar

_EMBEDDING_BATCH_SIZE = 1024
_SCORE_TOLERANCE = 1e-6  # rounding must not let a positive pass as its own negative


def embed_passages(embedder: Embedder, passages: Sequence[Passage], role: Role, progress: bool) -> Vectors:
    """Return one vector for each passage. Titles are embedded only in the role "document"."""
    vectors = np.empty((len(passages), embedder.contract.dimension), np.float32)
    with create_progress_bar(progress, f"Embedding each {role}", len(passages), "") as progress_bar:
        for start in range(0, len(passages), _EMBEDDING_BATCH_SIZE):
            batch = passages[start : start + _EMBEDDING_BATCH_SIZE]
            texts = [passage.text for passage in batch]
            titles = [passage.title for passage in batch] if role == "document" else None
            vectors[start : start + len(batch)] = embedder.embed(texts, role, titles).vectors
            progress_bar.update(len(batch))
    return vectors


def embed_queries(embedder: Embedder, queries: Iterable[str], progress: bool) -> Vectors:
    """Return one vector for each query text."""
    return embed_passages(embedder, [Passage(query) for query in queries], "query", progress)


def mine_hard_negatives(
    query_vectors: Vectors,
    corpus_vectors: Vectors,
    positive_indices: Sequence[Collection[int]],
    candidate_indices: Sequence[int],
    num_negatives: int,
    relative_margin: float,
) -> list[list[int]]:
    """Find the passages that score highest for each query while scoring clearly below all its positives.

    Args:
        query_vectors: One row for each query.
        corpus_vectors: One row for each passage.
        positive_indices: For each query, the rows of its positives in `corpus_vectors`.
        candidate_indices: The rows of `corpus_vectors` that may be negatives.
        num_negatives: The maximum number of negatives for each query.
        relative_margin: A negative must score below the query's lowest positive by this fraction of that score.

    Returns:
        For each query, rows of `corpus_vectors`, highest score first. If too few qualify, the list is shorter.
    """
    min_positive_scores = np.array(
        [
            (corpus_vectors[list(indices)] @ query_vector).min()
            for query_vector, indices in zip(query_vectors, positive_indices, strict=True)
        ]
    )
    # Multiplying by (1 - relative_margin) would increase a negative score.
    score_limits = min_positive_scores - relative_margin * np.abs(min_positive_scores) - _SCORE_TOLERANCE

    candidate_vectors = corpus_vectors[list(candidate_indices)]
    nearest_rows = find_nearest_rows(query_vectors, candidate_vectors, num_negatives, score_limits)
    return [[candidate_indices[row] for row in rows] for rows in nearest_rows]
