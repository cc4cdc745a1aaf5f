"""Pooling of token embeddings into one vector for each text."""

from typing import assert_never

from torch import Tensor

from vecpact.contract.records import PoolingMode
from vecpact.serving.modeling.attention import MASKED_SCORE

_MIN_TOTAL_WEIGHT = 1e-9  # for a row that is all padding


def pool_tokens(mode: PoolingMode, token_embeddings: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    """Pool token embeddings as sentence-transformers does.

    Selecting one token is written as a weighted sum, which the exporter's early pooling pass relies on.

    Args:
        mode: The pooling mode.
        token_embeddings: Of shape (batch, length, hidden size).
        mask: Of shape (batch, length): 1.0 for each token that is pooled, and 0.0 for the others.
        positions: Of shape (1, length): the numbers from 1.0 to the length.

    Returns:
        A tensor of shape (batch, hidden size).
    """
    match mode:
        case PoolingMode.MAX:
            return token_embeddings.masked_fill(mask[..., None] == 0, MASKED_SCORE).amax(dim=1)
        case PoolingMode.MEAN | PoolingMode.MEAN_SQRT_LENGTH:
            weights = mask
        case PoolingMode.CLS:
            weights = mask * (mask.cumsum(dim=1) == 1)
        case PoolingMode.LAST_TOKEN:
            weights = mask * (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
        case PoolingMode.WEIGHTED_MEAN:
            weights = mask * positions
        case _:
            assert_never(mode)

    total_weight = weights.sum(dim=1, keepdim=True).clamp(min=_MIN_TOTAL_WEIGHT)
    weighted_sum = (token_embeddings * weights[..., None]).sum(dim=1)
    if mode == PoolingMode.MEAN_SQRT_LENGTH:
        return weighted_sum / total_weight.sqrt()
    return weighted_sum / total_weight
