"""Grouping of tokenized texts into batches, and their padding."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Batch = dict[str, NDArray[np.int64]]  # the inputs of a graph: input_ids, attention_mask and optionally prompt_length


@dataclass(frozen=True)
class BatchLimits:
    """The limits of one batch. A batch of one text is always allowed.

    Attributes:
        max_batch_tokens: The maximum number of tokens after padding.
        max_batch_size: The maximum number of texts.
        max_padding_tokens: The maximum number of padding tokens.
    """

    max_batch_tokens: int
    max_batch_size: int = 1024
    max_padding_tokens: float = math.inf

    def count_fitting(self, lengths: Sequence[int]) -> int:
        """Return how many texts from the start of `lengths`, which are token counts, fit into one batch."""
        max_length = 0
        token_count = 0
        for fitting_count, length in enumerate(lengths[: self.max_batch_size]):
            max_length = max(max_length, length)
            token_count += length
            padded_count = max_length * (fitting_count + 1)
            is_over_limit = padded_count > self.max_batch_tokens or padded_count - token_count > self.max_padding_tokens
            if is_over_limit and fitting_count:
                return fitting_count
        return min(len(lengths), self.max_batch_size)


def batch_by_tokens(lengths: Sequence[int], limits: BatchLimits) -> Iterator[list[int]]:
    """Group texts of similar length into batches, starting with the longest.

    Args:
        lengths: The number of tokens of each text.
        limits: The limits of one batch.

    Yields:
        The indices in `lengths` of each batch.
    """
    indices = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    sorted_lengths = [lengths[index] for index in indices]
    start = 0
    while start < len(indices):
        batch_size = limits.count_fitting(sorted_lengths[start : start + limits.max_batch_size])
        yield indices[start : start + batch_size]
        start += batch_size


def pad_batch(token_ids: Sequence[list[int]], prompt_length: int | Sequence[int] | None = None) -> Batch:
    """Pad rows of token ids to one length.

    Padding is always on the right, whatever the tokenizer says, so that no token's position depends on its batch.

    Args:
        token_ids: The token ids of each text.
        prompt_length: For a graph that excludes the prompt from pooling, its number of tokens in all rows or in each.
    """
    shape = len(token_ids), max(1, *map(len, token_ids))
    input_ids = np.zeros(shape, np.int64)
    attention_mask = np.zeros(shape, np.int64)
    for row_index, row in enumerate(token_ids):
        input_ids[row_index, : len(row)] = row
        attention_mask[row_index, : len(row)] = 1

    batch: Batch = {"input_ids": input_ids, "attention_mask": attention_mask}
    if prompt_length is not None:
        batch["prompt_length"] = np.full(len(token_ids), prompt_length, np.int64)
    return batch


def split_batch(batch: Batch, max_batch_size: int) -> Iterator[Batch]:
    """Yield consecutive parts of a padded batch that have at most `max_batch_size` rows."""
    for start in range(0, len(batch["input_ids"]), max_batch_size):
        yield {name: array[start : start + max_batch_size] for name, array in batch.items()}
