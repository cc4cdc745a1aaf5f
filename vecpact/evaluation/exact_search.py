"""Exact nearest-neighbor search over vectors in memory."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.vectors import Vectors
from vecpact.evaluation.metrics import Rankings

_MAX_SCORES_IN_MEMORY = 2**24


def find_nearest_rows(
    queries: Vectors, corpus: Vectors, k: int, score_limits: NDArray[np.float32] | None = None
) -> list[list[int]]:
    """Find the rows of `corpus` that have the highest dot product with each query.

    Args:
        queries: The query vectors, of shape (query count, dimension).
        corpus: The vectors to search, of shape (row count, dimension).
        k: The maximum number of rows for each query.
        score_limits: For each query, an exclusive upper bound on the score. Rows that reach it are skipped.

    Returns:
        For each query, up to `k` row indices, best first.
    """
    if k == 0 or len(corpus) == 0:
        return [[] for _ in queries]

    block_size = max(1, _MAX_SCORES_IN_MEMORY // len(corpus))
    nearest_rows: list[list[int]] = []
    for start in range(0, len(queries), block_size):
        block = slice(start, start + block_size)
        scores = queries[block] @ corpus.T
        if score_limits is not None:
            np.putmask(scores, scores >= score_limits[block, None], -np.inf)
        nearest_rows += _select_top_rows(scores, min(k, len(corpus)))
    return nearest_rows


def rank_documents(
    query_ids: Collection[str], query_vectors: Vectors, document_ids: Sequence[str], corpus: Vectors, k: int = 10
) -> Rankings:
    """Rank the documents for each query. A document that has several rows is ranked by its best row.

    Args:
        query_ids: The id of each row of `query_vectors`.
        query_vectors: The query vectors.
        document_ids: The document id of each row of `corpus`.
        corpus: The vectors to search.
        k: The number of rows to retrieve for each query, before rows of the same document are merged.

    Returns:
        The document ids for each query, best first.
    """
    rankings = {}
    for query_id, rows in zip(query_ids, find_nearest_rows(query_vectors, corpus, k), strict=True):
        rankings[query_id] = remove_duplicates(document_ids[row] for row in rows)
    return rankings


def remove_duplicates(values: Iterable[str]) -> list[str]:
    """Return the first occurrence of each value, in the original order."""
    return list(dict.fromkeys(values))


def _select_top_rows(scores: NDArray[np.float32], k: int) -> list[list[int]]:
    """Return each query's `k` best corpus rows, sorted by score and then by index, without the masked ones."""
    top_rows = np.argpartition(scores, -k, axis=1)[:, -k:]
    negated_top_scores = -np.take_along_axis(scores, top_rows, axis=1)

    sorted_rows = []
    for negated_scores, rows in zip(negated_top_scores.tolist(), top_rows.tolist(), strict=True):
        candidates = sorted(zip(negated_scores, rows, strict=True))
        sorted_rows.append([row for negated_score, row in candidates if negated_score < np.inf])
    return sorted_rows
