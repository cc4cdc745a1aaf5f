"""One attention function for all architectures, which is registered with transformers in place of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers.sentence_transformer.modules import Transformer
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from vecpact.serving.modeling.log_suppression import suppress_library_logs

MASKED_SCORE = -1e9  # not -inf, because a padding token that attends to nothing must stay finite
UNLIMITED = -1  # as a side of an attention window; flash attention uses the same value

_IMPLEMENTATION = "vecpact"
_DISCOVERY_IMPLEMENTATION = "vecpact_discovery"
_WINDOW_ATTRIBUTE = "vecpact_attention_window"
_MAX_PROBED_DISTANCE = 2**18  # a window that extends this far counts as unlimited
_FLASH_HEAD_SIZES = range(8, 257, 8)
_MIN_FLASH_CAPABILITY = (8, 0)


class AttentionWindow(NamedTuple):
    """How many tokens on each side a token attends to, or `UNLIMITED`. In causal attention, `right` is 0."""

    left: int
    right: int


class PackedBatch(NamedTuple):
    """The layout of a batch whose tokens are concatenated into one row without padding.

    Attributes:
        token_indices: Of shape (token count,): the index of each token in the flattened padded batch.
        cu_seqlens: Of shape (batch + 1,), in int32: the offset of each sequence, and then the token count.
        max_seqlen: An upper bound on the length of a sequence.
    """

    token_indices: Tensor
    cu_seqlens: Tensor
    max_seqlen: int


@dataclass(frozen=True)
class AttentionMetadata:
    """What the attention function needs to know about a batch.

    Attributes:
        padding_bias: Of shape (batch, 1, 1, length): `MASKED_SCORE` for padding, and 0 for the other tokens.
        packed_batch: The layout of the packed hidden states, or None if they are padded.
    """

    padding_bias: Tensor
    packed_batch: PackedBatch | None = None

    def pack(self, padded: Tensor) -> Tensor:
        """Convert the shape (batch, length, ...) to (1, token count, ...), if the batch is packed."""
        if self.packed_batch is None:
            return padded
        return padded.flatten(0, 1)[self.packed_batch.token_indices][None]

    def unpack(self, packed: Tensor) -> Tensor:
        """Reverse `pack`, with zeros as padding."""
        if self.packed_batch is None:
            return packed
        batch_size, _, _, length = self.padding_bias.shape
        flat = packed.new_zeros(batch_size * length, *packed.shape[2:])
        flat = flat.index_copy(0, self.packed_batch.token_indices, packed[0])
        return flat.view(batch_size, length, *packed.shape[2:])


def compute_cu_seqlens(lengths: NDArray[np.int64]) -> NDArray[np.int32]:
    """Return the cumulative sequence lengths, starting with 0."""
    return np.cumulative_sum(lengths, include_initial=True).astype(np.int32)


def build_packed_batch(attention_mask: NDArray[np.int64], device: torch.device | str) -> PackedBatch | None:
    """Return the packed layout of a padded batch, or None if the batch has no tokens."""
    if not attention_mask.any():
        return None
    token_indices = torch.from_numpy(np.flatnonzero(attention_mask)).to(device, non_blocking=True)
    cu_seqlens = torch.from_numpy(compute_cu_seqlens(attention_mask.sum(axis=1))).to(device, non_blocking=True)
    return PackedBatch(token_indices, cu_seqlens, attention_mask.shape[1])


def install_attention(transformer: Transformer) -> bool:
    """Make a model use vecpact's attention function, if its architecture allows that.

    The model runs once, so that the window of each layer can be read from the model's own masks.

    Returns:
        Whether the function was installed. If not, the model uses eager attention.
    """
    model = transformer.model
    features = {"input_ids": torch.zeros(1, 2, dtype=torch.int64), "attention_metadata": None, "use_cache": False}
    try:
        with suppress_library_logs(), torch.no_grad():
            model.set_attn_implementation(_DISCOVERY_IMPLEMENTATION)
            transformer(features)
        is_supported = any(hasattr(module, _WINDOW_ATTRIBUTE) for module in model.modules())
    except Exception:  # an architecture that uses its mask elsewhere can fail in any way on an AttentionWindow
        is_supported = False
    model.set_attn_implementation(_IMPLEMENTATION if is_supported else "eager")
    return is_supported


def _infer_window(mask_function: Callable[..., Tensor], **_: object) -> AttentionWindow:
    """Return a window in place of a mask, by evaluating transformers' mask function at two adjacent positions."""
    zero = torch.tensor(0)
    distances = torch.arange(-_MAX_PROBED_DISTANCE, _MAX_PROBED_DISTANCE + 1)

    def find_visible_distances(position: int) -> Tensor:
        return distances.masked_select(mask_function(zero, zero, torch.tensor(position), position + distances))

    visible = find_visible_distances(_MAX_PROBED_DISTANCE)
    is_contiguous = len(visible) == visible[-1] - visible[0] + 1
    if not is_contiguous or not torch.equal(visible, find_visible_distances(_MAX_PROBED_DISTANCE + 1)):
        raise NotImplementedError("the attention mask is not a sliding window")

    left = -int(visible[0])
    right = int(visible[-1])
    return AttentionWindow(
        left=UNLIMITED if left == _MAX_PROBED_DISTANCE else left,
        right=UNLIMITED if right == _MAX_PROBED_DISTANCE else right,
    )


def _record_window(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: AttentionWindow,
    attention_metadata: None,  # required, so that a model which does not pass it on to its layers fails here
    **options: object,
) -> tuple[Tensor, None]:
    """Store the window of an attention layer on its module, and return a placeholder of the right shape."""
    modifies_scores = any(options.get(name) is not None for name in ("softcap", "position_bias", "s_aux"))
    if modifies_scores or key.shape != value.shape:
        raise NotImplementedError("the layer is not plain scaled dot-product attention")
    setattr(module, _WINDOW_ATTRIBUTE, AttentionWindow(*window))
    return query.transpose(1, 2).contiguous(), None


def _compute_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    attention_metadata: AttentionMetadata,
    scaling: float,
    **_options: object,
) -> tuple[Tensor, None]:
    """Map (batch, heads, length, head size) to (batch, length, heads, head size), as transformers requires."""
    window: AttentionWindow = getattr(module, _WINDOW_ATTRIBUTE)
    if torch.onnx.is_in_onnx_export():
        return _emit_attention_node(query, key, value, attention_metadata.padding_bias, window, scaling), None

    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else query.dtype
    query = query.transpose(1, 2).to(dtype)
    key = key.transpose(1, 2).to(dtype)
    value = value.transpose(1, 2).to(dtype)
    if attention_metadata.packed_batch and _supports_flash_attention(query):
        return _run_flash_attention(query, key, value, attention_metadata.packed_batch, window, scaling), None
    return _run_padded_attention(query, key, value, attention_metadata, window, scaling), None


def _emit_attention_node(
    query: Tensor, key: Tensor, value: Tensor, padding_bias: Tensor, window: AttentionWindow, scale: float
) -> Tensor:
    """Add one custom node to an ONNX export. The exporter later replaces it with standard operators."""
    group_size = query.shape[1] // key.shape[1]
    inputs = [query, _repeat_heads(key, group_size), _repeat_heads(value, group_size), padding_bias]
    shape = [query.shape[axis] for axis in (0, 2, 1, 3)]
    return torch.onnx.ops.symbolic(
        "vecpact::Attention",
        inputs,
        {"before": window.left, "after": window.right, "scale": float(scale)},
        dtype=torch.float32,
        shape=shape,
        version=1,
    )


def _run_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, packed_batch: PackedBatch, window: AttentionWindow, scale: float
) -> Tensor:
    """Attend over tensors of shape (1, token count, heads, head size)."""
    # torch's varlen_attn would pass some batches to cuDNN, which builds a new plan for each new shape.
    outputs = torch.ops.aten._flash_attention_forward(
        query[0],
        key[0],
        value[0],
        cum_seq_q=packed_batch.cu_seqlens,
        cum_seq_k=packed_batch.cu_seqlens,
        max_q=packed_batch.max_seqlen,
        max_k=packed_batch.max_seqlen,
        dropout_p=0.0,
        is_causal=False,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window.left,
        window_size_right=window.right,
    )
    output: Tensor = outputs[0]
    return output[None]


def _run_padded_attention(
    query: Tensor, key: Tensor, value: Tensor, metadata: AttentionMetadata, window: AttentionWindow, scale: float
) -> Tensor:
    """Attend over tensors of shape (batch, length, heads, head size), which are padded first if they are packed."""
    query = metadata.unpack(query).transpose(1, 2)
    key = metadata.unpack(key).transpose(1, 2)
    value = metadata.unpack(value).transpose(1, 2)
    bias = _apply_window(metadata.padding_bias, window)
    bias = bias.clamp(min=torch.finfo(query.dtype).min).to(query.dtype)

    if query.is_cuda:  # no fused CUDA kernel takes both a bias and grouped heads
        group_size = query.shape[1] // key.shape[1]
        key = _repeat_heads(key, group_size)
        value = _repeat_heads(value, group_size)
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, bias, scale=scale, enable_gqa=key.shape[1] != query.shape[1]
    )
    return metadata.pack(output.transpose(1, 2)).contiguous()


def _apply_window(padding_bias: Tensor, window: AttentionWindow) -> Tensor:
    """Return the bias with the positions outside the window masked too."""
    length = padding_bias.shape[3]
    left = length if window.left == UNLIMITED else window.left
    right = length if window.right == UNLIMITED else window.right
    if left >= length and right >= length:
        return padding_bias
    is_visible = torch.ones(length, length, dtype=torch.bool, device=padding_bias.device).triu_(-left).tril_(right)
    return torch.where(is_visible, padding_bias, MASKED_SCORE)


def _repeat_heads(grouped: Tensor, group_size: int) -> Tensor:
    return grouped.repeat_interleave(group_size, dim=1) if group_size > 1 else grouped


def _supports_flash_attention(query: Tensor) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or query.shape[-1] not in _FLASH_HEAD_SIZES:
        return False
    return torch.cuda.get_device_capability() >= _MIN_FLASH_CAPABILITY


AttentionMaskInterface.register(_DISCOVERY_IMPLEMENTATION, _infer_window)
AttentionInterface.register(_DISCOVERY_IMPLEMENTATION, _record_window)
AttentionInterface.register(_IMPLEMENTATION, _compute_attention)  # without a mask function, no mask is built
