"""The InfoNCE loss over a batch in which each passage occurs once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from vecpact.pipeline.training_config import TrainingConfig


@dataclass(frozen=True, slots=True)
class TrainingRow:
    """A query with one of its positives.

    Attributes:
        query_id: The query.
        positive_id: The passage that the query should retrieve.
        negative_ids: The query's hard negatives.
        known_positive_ids: All passages that answer the query, which must not be used as its negatives.
    """

    query_id: str
    positive_id: str
    negative_ids: Sequence[str]
    known_positive_ids: set[str]


class ContrastiveBatch:
    """The queries and the distinct passages of one step, and which of their pairs are negatives.

    Args:
        rows: The rows of the step.
        use_in_batch_negatives: Whether the passages of the other rows are negatives too.

    Attributes:
        query_ids: The query of each row.
        passage_ids: The distinct positives and negatives of all rows.
        targets: The index in `passage_ids` of each row's positive.
        used_row_count: The number of rows that have a negative passage. The model learns nothing from the others.
    """

    def __init__(self, rows: Sequence[TrainingRow], use_in_batch_negatives: bool) -> None:
        columns: dict[str, int] = {}
        for row in rows:
            for passage_id in (row.positive_id, *row.negative_ids):
                columns.setdefault(passage_id, len(columns))

        self.query_ids = [row.query_id for row in rows]
        self.passage_ids = list(columns)
        self.targets = torch.tensor([columns[row.positive_id] for row in rows])

        is_positive = torch.zeros(len(rows), len(columns), dtype=torch.bool)
        is_hard_negative = torch.zeros_like(is_positive)
        for index, row in enumerate(rows):
            positive_columns = [columns[passage_id] for passage_id in row.known_positive_ids if passage_id in columns]
            is_positive[index, positive_columns] = True
            is_hard_negative[index, [columns[passage_id] for passage_id in row.negative_ids]] = True

        # Shapes: (rows, passages) and (rows, rows).
        self._negative_passage_mask = ~is_positive if use_in_batch_negatives else is_hard_negative & ~is_positive
        self._negative_query_mask = ~is_positive[:, self.targets].T
        self.used_row_count = int(self._negative_passage_mask.any(dim=1).sum())

    def compute_loss(self, query_vectors: Tensor, passage_vectors: Tensor, config: TrainingConfig) -> Tensor:
        """Return the mean loss over all Matryoshka dimensions and directions.

        Args:
            query_vectors: The vectors of `query_ids`.
            passage_vectors: The vectors of `passage_ids`.
            config: The temperature, the Matryoshka dimensions, and whether the loss is symmetric.
        """
        device = query_vectors.device
        passage_targets = self.targets.to(device)
        query_targets = torch.arange(len(query_vectors), device=device)

        losses = []
        for dimension in (query_vectors.shape[1], *config.matryoshka):
            cosines = normalize(query_vectors[:, :dimension]) @ normalize(passage_vectors[:, :dimension]).T
            logits = cosines / config.temperature
            losses.append(_compute_info_nce(logits, passage_targets, self._negative_passage_mask.to(device)))
            if config.two_way:
                reverse_logits = logits[:, passage_targets].T
                losses.append(_compute_info_nce(reverse_logits, query_targets, self._negative_query_mask.to(device)))
        return torch.stack(losses).mean()


def _compute_info_nce(logits: Tensor, targets: Tensor, negative_mask: Tensor) -> Tensor:
    """Return the cross entropy of each row's target among only that target and the row's negatives."""
    is_candidate = negative_mask.scatter(1, targets[:, None], True)
    return cross_entropy(logits.masked_fill(~is_candidate, -torch.inf), targets)
