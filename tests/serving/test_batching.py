"""Grouping of texts into batches."""

from vecpact.serving.batching import BatchLimits, batch_by_tokens


def test_batches_stay_within_the_token_limit():
    lengths = [5, 90, 7, 30, 30, 1, 2, 31]
    batches = list(batch_by_tokens(lengths, BatchLimits(max_batch_tokens=64, max_batch_size=100)))
    assert [[lengths[index] for index in batch] for batch in batches] == [[90], [31, 30], [30, 7], [5, 2, 1]]


def test_batch_ends_before_its_padding_exceeds_the_limit():
    limits = BatchLimits(max_batch_tokens=512, max_batch_size=100, max_padding_tokens=4)
    assert list(batch_by_tokens([3, 20, 19, 2, 17], limits)) == [[1, 2, 4], [0, 3]]
