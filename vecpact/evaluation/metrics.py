"""Retrieval metrics on labeled queries, computed by trec_eval."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.json_types import JsonObject

Qrels = dict[str, dict[str, int]]  # query id -> document id -> relevance grade
Rankings = dict[str, list[str]]  # query id -> document ids, best first

DEPTHS = (1, 3, 5, 10, 20, 100)
_TREC_MEASURES = {"ndcg": "ndcg_cut", "recall": "recall", "mrr": "recip_rank", "map": "map_cut"}


@dataclass(frozen=True)
class EvaluationResult:
    """The retrieval quality of an index on labeled queries.

    Attributes:
        metrics: The mean over all judged queries, by metric name, such as "ndcg@10".
        queries: The number of queries.
        missing_documents: The number of relevant documents that are not in the index. They count as not retrieved.
        rankings: The ids of the retrieved documents for each query, best first.
    """

    metrics: dict[str, float]
    queries: int
    missing_documents: int
    rankings: Rankings = field(repr=False)

    def to_json(self) -> JsonObject:
        """Return the result as JSON, without the rankings."""
        return {"metrics": self.metrics, "queries": self.queries, "missing_documents": self.missing_documents}


def list_relevant_documents(qrels: Qrels) -> list[str]:
    """Return the sorted ids of the documents that have a positive grade for at least one query."""
    document_ids: set[str] = set()
    for grades in qrels.values():
        document_ids.update(document_id for document_id, grade in grades.items() if grade > 0)
    return sorted(document_ids)


def compute_metrics(qrels: Qrels, rankings: Rankings, depths: Sequence[int] = DEPTHS) -> dict[str, float]:
    """Return the mean nDCG, recall, MRR and MAP at each of `depths`, under names such as "ndcg@10"."""
    metrics = {}
    for measure in _TREC_MEASURES:
        for depth in depths:
            metric = f"{measure}@{depth}"
            metrics[metric] = float(compute_query_scores(qrels, rankings, metric).mean())
    return metrics


def compute_query_scores(qrels: Qrels, rankings: Rankings, metric: str) -> NDArray[np.float64]:
    """Compute one metric for each query.

    Args:
        qrels: The relevance judgments.
        rankings: The retrieved documents. A query with an empty or missing ranking scores 0.
        metric: A measure and a depth, such as "ndcg@10".

    Returns:
        One score for each query, in the order of `qrels`.
    """
    import pytrec_eval

    measure, depth = metric.split("@")
    trec_measure = _TREC_MEASURES[measure]
    if measure != "mrr":  # recip_rank has no depth parameter, so it relies on the truncated run
        trec_measure = f"{trec_measure}.{depth}"

    run = _build_trec_run(rankings, int(depth))
    scores = pytrec_eval.RelevanceEvaluator(qrels, {trec_measure}).evaluate(run)
    return np.array([sum(scores.get(query_id, {}).values()) for query_id in qrels], np.float64)


def _build_trec_run(rankings: Rankings, depth: int) -> dict[str, dict[str, float]]:
    """Score the first `depth` documents by their negated rank, so that trec_eval cannot reorder ties."""
    run = {}
    for query_id, document_ids in rankings.items():
        if document_ids:
            run[query_id] = {document_id: -float(rank) for rank, document_id in enumerate(document_ids[:depth])}
    return run
