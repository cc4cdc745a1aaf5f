import numpy as np
import pytest
from scipy import stats

from vecpact.evaluation.comparison import compare_rankings

QUERY_COUNT = 300


def make_rankings(relevant_ranks):
    """Return rankings in which the document "hit" has the specified zero-based rank for each query."""
    rankings = {}
    for number, rank in enumerate(relevant_ranks):
        rankings[str(number)] = [*map(str, range(rank)), "hit", *"abcdefghij"]
    return rankings


def test_comparison_is_paired_and_its_interval_matches_scipy():
    ranks = np.random.default_rng(0).integers(0, 12, (2, QUERY_COUNT))
    ranks[1, :200] = ranks[0, :200]
    queries = {str(number): f"query {number}" for number in range(QUERY_COUNT)}
    qrels = {query_id: {"hit": 1} for query_id in queries}
    baseline_rankings = make_rankings(ranks[0])
    new_rankings = make_rankings(ranks[1])
    baseline_ndcg, new_ndcg = np.where(ranks < 10, 1 / np.log2(ranks + 2), 0)
    deltas = new_ndcg - baseline_ndcg
    expected_interval = stats.bootstrap([deltas], np.mean, method="percentile", rng=1).confidence_interval

    comparison = compare_rankings(queries, qrels, baseline_rankings, new_rankings)

    assert comparison.ndcg.baseline == pytest.approx(baseline_ndcg.mean())
    assert comparison.ndcg.value == pytest.approx(new_ndcg.mean())
    assert (comparison.ndcg.low, comparison.ndcg.high) == pytest.approx(expected_interval, abs=0.003)
    assert {query.id for query in comparison.worse} == {str(number) for number in np.flatnonzero(deltas < 0)}
    assert comparison.worse[0].value - comparison.worse[0].baseline == pytest.approx(deltas.min())
    assert 2 / 3 < comparison.agreement < 1
    assert compare_rankings(queries, qrels, baseline_rankings, baseline_rankings).agreement == 1
