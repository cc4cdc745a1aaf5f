import math

import pytest

from vecpact.evaluation.metrics import compute_metrics


def test_metrics_match_their_definitions():
    qrels = {"q1": {"a": 2, "b": 1, "z": 1}, "q2": {"a": 1}}
    rankings = {"q1": ["x", "b", "y", "a"], "q2": []}
    ideal_dcg = 2 + 1 / math.log2(3) + 1 / 2
    first_query_scores = {
        "ndcg@10": (1 / math.log2(3) + 2 / math.log2(5)) / ideal_dcg,
        "ndcg@3": 1 / math.log2(3) / ideal_dcg,
        "recall@3": 1 / 3,
        "mrr@1": 0,
        "mrr@10": 1 / 2,
        "map@100": (1 / 2 + 2 / 4) / 3,
    }

    metrics = compute_metrics(qrels, rankings)

    # The second query scores 0, so each mean is half of the first query's score.
    assert {name: 2 * metrics[name] for name in first_query_scores} == pytest.approx(first_query_scores)
