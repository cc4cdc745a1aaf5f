"""Token ids to normalized vectors as one torch module, which is exported, trained, and run by the torch runtimes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling
from torch import Tensor

from vecpact.contract.records import PoolingMode
from vecpact.serving.batching import Batch
from vecpact.serving.modeling.attention import (
    MASKED_SCORE,
    AttentionMetadata,
    PackedBatch,
    build_packed_batch,
    install_attention,
)
from vecpact.serving.modeling.checkpoint import get_transformer
from vecpact.serving.modeling.pooling import pool_tokens


class TextEncoder(torch.nn.Module):
    """The modules of a sentence-transformers model, with vecpact's attention and pooling.

    Args:
        model: The model. Its attention is replaced, so it cannot be called on its own afterwards.
        pooling: The pooling modes, whose results are concatenated.
        dimension: The dimension that the vectors are truncated to.

    Attributes:
        supports_packing: Whether the architecture can run a batch without padding.
        compute_dtype: The dtype of the transformer's matrix products. Everything else is computed in float32.
    """

    def __init__(self, model: SentenceTransformer, pooling: Sequence[PoolingMode], dimension: int) -> None:
        super().__init__()
        self.transformer = get_transformer(model)
        # The name of this attribute is stored in training checkpoints and in the graph's weight names.
        self.rest = torch.nn.ModuleList(list(model)[1:])
        self.pooling = pooling
        self.dimension = dimension
        self.supports_packing = install_attention(self.transformer)
        self.compute_dtype = torch.float32
        self.eval()

    def encode_batch(self, batch: Batch, device: torch.device | str) -> Tensor:
        """Move a padded batch to `device`, which must be the encoder's, and encode it, packed if that is supported."""
        packed_batch = build_packed_batch(batch["attention_mask"], device) if self.supports_packing else None
        inputs = {name: torch.from_numpy(array).to(device, non_blocking=True) for name, array in batch.items()}
        vectors: Tensor = self(**inputs, packed_batch=packed_batch)
        return vectors

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        prompt_length: Tensor | None = None,
        packed_batch: PackedBatch | None = None,
    ) -> Tensor:
        """Compute normalized vectors of shape (batch, dimension).

        Args:
            input_ids: Of shape (batch, length), padded on the right.
            attention_mask: Of the same shape: 1 for a token, and 0 for padding.
            prompt_length: Of shape (batch,): the number of leading tokens that pooling excludes.
            packed_batch: If given, the layers process the tokens in this layout, without padding.
        """
        padding_bias = (1 - attention_mask[:, None, None, :].float()) * MASKED_SCORE
        metadata = AttentionMetadata(padding_bias, packed_batch)
        positions = torch.arange(1, input_ids.shape[1] + 1, device=input_ids.device)[None, :]

        inputs: dict[str, object] = {"input_ids": metadata.pack(input_ids), "use_cache": False}
        if self.supports_packing:
            inputs["attention_metadata"] = metadata
        else:
            inputs["attention_mask"] = attention_mask
        if packed_batch is not None:
            inputs["position_ids"] = metadata.pack(self._compute_position_ids(input_ids, positions))
        with self._create_autocast(input_ids.device):
            features = self.transformer(inputs)

        pooling_mask = attention_mask
        if prompt_length is not None:
            pooling_mask = attention_mask * (positions > prompt_length[:, None])
        for module in self.rest:
            if isinstance(module, Pooling):
                tokens = metadata.unpack(features["token_embeddings"]).float()
                pooled = [pool_tokens(mode, tokens, pooling_mask.float(), positions.float()) for mode in self.pooling]
                features["sentence_embedding"] = torch.cat(pooled, dim=1)
            else:
                features = module(features)
        return torch.nn.functional.normalize(features["sentence_embedding"][:, : self.dimension], dim=1)

    def _create_autocast(self, device: torch.device) -> AbstractContextManager[object]:
        if self.compute_dtype == torch.float32:
            return nullcontext()
        return torch.autocast(device.type, self.compute_dtype, cache_enabled=False)

    def _compute_position_ids(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        embeddings = getattr(self.transformer.model, "embeddings", None)
        if embeddings is not None and hasattr(embeddings, "create_position_ids_from_input_ids"):
            # RoBERTa's positions start after its padding index.
            position_ids: Tensor = embeddings.create_position_ids_from_input_ids(input_ids, embeddings.padding_idx)
            return position_ids
        return (positions - 1).expand_as(input_ids)
