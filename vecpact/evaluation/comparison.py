"""Paired comparison of two rankings of the same queries."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from vecpact.contract.json_types import JsonObject
from vecpact.evaluation.metrics import Qrels, Rankings, compute_query_scores

PRIMARY_METRIC = "ndcg@10"
_METRICS = (PRIMARY_METRIC, "recall@10", "mrr@10")
_AGREEMENT_DEPTH = 10
_BOOTSTRAP_RESAMPLES = 2000
_INTERVAL_PERCENTILES = (2.5, 97.5)
_SCORE_TOLERANCE = 1e-9  # a smaller change in a query's score is rounding error


class Verdict(StrEnum):
    """Whether the 95% interval of the change in nDCG@10 lies above zero, lies below zero, or contains it."""

    BETTER = "better"
    WORSE = "worse"
    NO_CLEAR_CHANGE = "no clear change"


@dataclass(frozen=True)
class MetricDelta:
    """The change in the mean of one metric.

    Attributes:
        baseline: The mean for the baseline rankings.
        value: The mean for the new rankings.
        low: The lower bound of the 95% interval of `value - baseline`.
        high: The upper bound of that interval.
    """

    baseline: float
    value: float
    low: float
    high: float

    @property
    def delta(self) -> float:
        """The new mean minus the baseline mean."""
        return self.value - self.baseline

    def to_json(self) -> JsonObject:
        """Return the means and the interval as JSON."""
        return {"baseline": self.baseline, "value": self.value, "low": self.low, "high": self.high}


@dataclass(frozen=True)
class QueryRegression:
    """A query whose nDCG@10 decreased.

    Attributes:
        id: The query's id.
        text: The query's text.
        baseline: Its nDCG@10 in the baseline rankings.
        value: Its nDCG@10 in the new rankings.
    """

    id: str
    text: str
    baseline: float
    value: float

    def to_json(self) -> JsonObject:
        """Return the query and its scores as JSON."""
        return {"id": self.id, "text": self.text, "baseline": self.baseline, "value": self.value}


@dataclass(frozen=True)
class Comparison:
    """The difference between two rankings of the same queries.

    Attributes:
        changes: The change in nDCG@10, recall@10 and MRR@10, by metric name.
        queries: The number of queries.
        agreement: The mean fraction of the baseline's top 10 documents that are also in the new top 10.
        better: The number of queries whose nDCG@10 increased.
        worse: The queries whose nDCG@10 decreased, largest decrease first.
        deltas: The change in nDCG@10 for each query.
    """

    changes: dict[str, MetricDelta]
    queries: int
    agreement: float
    better: int
    worse: list[QueryRegression]
    deltas: list[float] = field(repr=False)

    @property
    def ndcg(self) -> MetricDelta:
        """The change in nDCG@10."""
        return self.changes[PRIMARY_METRIC]

    @property
    def verdict(self) -> Verdict:
        """Whether nDCG@10 changed by more than sampling noise."""
        if self.ndcg.low > 0:
            return Verdict.BETTER
        if self.ndcg.high < 0:
            return Verdict.WORSE
        return Verdict.NO_CLEAR_CHANGE

    def to_table_rows(self) -> list[list[str]]:
        """Return a header row and one formatted row for each metric."""
        rows = [[f"{self.queries} queries", "baseline", "new", "change", "95% interval"]]
        for metric, change in self.changes.items():
            interval = f"{change.low:+.4f} to {change.high:+.4f}"
            rows.append([metric, f"{change.baseline:.4f}", f"{change.value:.4f}", f"{change.delta:+.4f}", interval])
        return rows

    def to_json(self) -> JsonObject:
        """Return the comparison as JSON, with its verdict and without the change for each query."""
        return {
            "changes": {metric: change.to_json() for metric, change in self.changes.items()},
            "queries": self.queries,
            "agreement": self.agreement,
            "better": self.better,
            "worse": [regression.to_json() for regression in self.worse],
            "verdict": self.verdict.value,
        }


def compare_rankings(
    queries: Mapping[str, str], qrels: Qrels, baseline_rankings: Rankings, new_rankings: Rankings
) -> Comparison:
    """Compare two rankings of the same queries, query by query.

    Args:
        queries: The text of each query, by id.
        qrels: The relevance judgments.
        baseline_rankings: The rankings to compare against.
        new_rankings: The rankings to assess.

    Returns:
        The change in each metric, with a confidence interval, and the queries that regressed.
    """
    baseline_scores = _compute_score_matrix(qrels, baseline_rankings)
    new_scores = _compute_score_matrix(qrels, new_rankings)

    primary_row = _METRICS.index(PRIMARY_METRIC)
    baseline_ndcg = baseline_scores[primary_row]
    new_ndcg = new_scores[primary_row]
    ndcg_deltas = new_ndcg - baseline_ndcg

    agreements = [_compute_agreement(baseline_rankings[query_id], new_rankings[query_id]) for query_id in qrels]
    return Comparison(
        changes=_compute_metric_deltas(baseline_scores, new_scores),
        queries=len(qrels),
        agreement=float(np.mean(agreements)),
        better=int((ndcg_deltas > _SCORE_TOLERANCE).sum()),
        worse=_list_regressions(queries, list(qrels), baseline_ndcg, new_ndcg),
        deltas=ndcg_deltas.tolist(),
    )


def _compute_score_matrix(qrels: Qrels, rankings: Rankings) -> NDArray[np.float64]:
    """Return the scores with one row for each metric and one column for each query."""
    return np.stack([compute_query_scores(qrels, rankings, metric) for metric in _METRICS])


def _compute_metric_deltas(
    baseline_scores: NDArray[np.float64], new_scores: NDArray[np.float64]
) -> dict[str, MetricDelta]:
    """Estimate the intervals by a seeded percentile bootstrap over queries, which keeps each query's scores paired."""
    deltas = new_scores - baseline_scores
    query_count = deltas.shape[1]

    rng = np.random.default_rng(0)
    resampled_means = []
    for _ in range(_BOOTSTRAP_RESAMPLES):
        columns = rng.integers(query_count, size=query_count)
        resampled_means.append(deltas[:, columns].mean(axis=1))
    lower_bounds, upper_bounds = np.percentile(resampled_means, _INTERVAL_PERCENTILES, axis=0)

    changes = {}
    for row, metric in enumerate(_METRICS):
        changes[metric] = MetricDelta(
            baseline=float(baseline_scores[row].mean()),
            value=float(new_scores[row].mean()),
            low=float(lower_bounds[row]),
            high=float(upper_bounds[row]),
        )
    return changes


def _list_regressions(
    queries: Mapping[str, str], query_ids: list[str], baseline_ndcg: NDArray[np.float64], new_ndcg: NDArray[np.float64]
) -> list[QueryRegression]:
    """Return the queries whose nDCG@10 decreased, largest decrease first."""
    deltas = new_ndcg - baseline_ndcg
    regressions = []
    for position in np.argsort(deltas, kind="stable"):
        if deltas[position] < -_SCORE_TOLERANCE:
            query_id = query_ids[position]
            regressions.append(
                QueryRegression(query_id, queries[query_id], float(baseline_ndcg[position]), float(new_ndcg[position]))
            )
    return regressions


def _compute_agreement(baseline_ids: list[str], new_ids: list[str]) -> float:
    """Return the fraction of the baseline's top documents that are also among the new top documents."""
    baseline_top = baseline_ids[:_AGREEMENT_DEPTH]
    shared_ids = set(baseline_top) & set(new_ids[:_AGREEMENT_DEPTH])
    return len(shared_ids) / max(1, len(baseline_top))
