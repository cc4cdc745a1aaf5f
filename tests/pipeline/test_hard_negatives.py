import numpy as np

from vecpact.pipeline.hard_negatives import mine_hard_negatives


def make_vectors_with_cosines(*cosines):
    """Return unit vectors that have these cosines with the vector (1, 0)."""
    return np.float32([[cosine, np.sqrt(1 - cosine**2)] for cosine in cosines])


def make_random_vectors(count):
    return np.random.default_rng(count).normal(size=(count, 8)).astype(np.float32)


def test_margin_also_lowers_the_limit_for_a_negative_score():
    queries = make_vectors_with_cosines(1)
    corpus = make_vectors_with_cosines(-0.40, -0.39, -0.70, -0.41)

    negatives = mine_hard_negatives(queries, corpus, [[0]], range(4), num_negatives=5, relative_margin=0.05)

    assert negatives == [[2]]


def test_blockwise_mining_equals_a_brute_force_search(monkeypatch):
    monkeypatch.setattr("vecpact.evaluation.exact_search._MAX_SCORES_IN_MEMORY", 1000)
    queries = make_random_vectors(50)
    corpus = make_random_vectors(300)
    positives = [[index, index + 1] for index in range(50)]
    candidates = range(0, 300, 2)

    negatives = mine_hard_negatives(queries, corpus, positives, candidates, num_negatives=5, relative_margin=0.05)

    for query, positive_indices, negative_indices in zip(queries, positives, negatives, strict=True):
        scores = corpus @ query
        min_positive_score = scores[positive_indices].min()
        score_limit = min_positive_score - 0.05 * abs(min_positive_score)
        expected = [index for index in np.argsort(-scores) if index in candidates and scores[index] < score_limit]
        assert negative_indices == expected[:5]
