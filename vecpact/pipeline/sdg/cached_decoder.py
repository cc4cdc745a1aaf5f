"""Incremental decoding of a batch whose rows can be rewound to their prefixes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor
from transformers import DynamicCache


class CachedDecoder:
    """A causal language model with the key-value cache of one batch.

    Args:
        model: A causal language model from transformers.
        device: The device to run it on.

    Attributes:
        model: The model.
        device: Its device.
        token_counts: The numbers of "prompt" and "completion" tokens that the model has processed.
    """

    def __init__(self, model: torch.nn.Module, device: str) -> None:
        self.model = model.to(device).eval()
        self.device = torch.device(device)
        self.token_counts: Counter[str] = Counter()
        self._cache = DynamicCache()
        self._attention_mask = self._create_empty_mask(row_count=0)  # (rows, cached tokens), 0 on padding
        self._prefix_mask = self._attention_mask

    def load_prefixes(self, prefixes: Sequence[list[int]]) -> None:
        """Start a new batch with one row for each list of token ids."""
        self._cache = DynamicCache()
        self._attention_mask = self._create_empty_mask(len(prefixes))
        self.append(dict(enumerate(prefixes)))
        self._prefix_mask = self._attention_mask

    def rewind_to_prefixes(self) -> None:
        """Discard the tokens that were appended after the prefixes, and undo `mask_prefixes`."""
        appended_length = self._attention_mask.shape[1] - self._prefix_mask.shape[1]
        if appended_length > 0:
            self._cache.crop(-appended_length)
        self._attention_mask = self._prefix_mask

    def mask_prefixes(self, visible_token_count: int) -> None:
        """Hide all but the first `visible_token_count` tokens of each row from the tokens that are appended next."""
        is_hidden = self._attention_mask.cumsum(dim=1) > visible_token_count
        self._attention_mask = self._attention_mask.masked_fill(is_hidden, 0)

    def append(
        self,
        rows: Mapping[int, list[int]],
        token_kind: Literal["prompt", "completion"] = "prompt",
        logits_to_keep: int = 1,
    ) -> Tensor:
        """Append tokens to some of the rows. They are padded on the left, and the other rows get only padding.

        Args:
            rows: The token ids to append, by row index.
            token_kind: The entry of `token_counts` to increase.
            logits_to_keep: The number of final positions whose logits are returned.

        Returns:
            The logits of all rows in float32, with the shape (rows, logits_to_keep, vocabulary).
        """
        length = max(len(token_ids) for token_ids in rows.values())
        input_ids = torch.zeros(len(self._attention_mask), length, dtype=torch.int64)
        new_mask = torch.zeros_like(input_ids)
        for index, token_ids in rows.items():
            input_ids[index, -len(token_ids) :] = torch.tensor(token_ids)
            new_mask[index, -len(token_ids) :] = 1
        self.token_counts[token_kind] += int(new_mask.sum())

        self._attention_mask = torch.cat([self._attention_mask, new_mask.to(self.device)], dim=1)
        position_ids = (self._attention_mask.cumsum(dim=1) - 1).clamp(min=0)[:, -length:]
        output = self.model(
            input_ids.to(self.device),
            attention_mask=self._attention_mask,
            position_ids=position_ids,
            cache=self._cache,
            logits_to_keep=logits_to_keep,
        )
        logits: Tensor = output.logits.float()
        return logits

    def _create_empty_mask(self, row_count: int) -> Tensor:
        return torch.zeros(row_count, 0, dtype=torch.int64, device=self.device)
