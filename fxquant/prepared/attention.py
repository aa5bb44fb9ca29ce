"""Multi-head attention whose projections can be quantized.

Torch's own function slices its packed weight and multiplies out of sight. The parameters here
are those of ``F.multi_head_attention_forward``.
"""

import inspect
import math
import traceback
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def multi_head_attention(
    project: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    if is_causal and attn_mask is None and not _float_layer_is_fused(query, key, value):
        F.multi_head_attention_forward(  # raises torch's own error
            *(query, key, value, embed_dim_to_check, num_heads, in_proj_weight, in_proj_bias),
            *(bias_k, bias_v, add_zero_attn, dropout_p, out_proj_weight, out_proj_bias),
            is_causal=True,
        )
    # Where it can, torch takes the hint at its word and leaves the mask unread.
    is_causal = (
        is_causal and attn_mask is not None and key_padding_mask is None and not need_weights
    )
    attn_mask = None if is_causal else attn_mask
    width, sources = query.shape[-1], (query, key, value)
    if use_separate_proj_weight:
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        weights = (q_proj_weight, k_proj_weight, v_proj_weight)
        parts = list(map(project, sources, weights, biases))
    elif query is key and key is value:
        parts = list(project(query, in_proj_weight, in_proj_bias).chunk(3, dim=-1))
    else:
        parts = [
            project(x, in_proj_weight, in_proj_bias, i, slice(i * width, (i + 1) * width))
            for i, x in enumerate(sources)
        ]
    is_batched = query.dim() == 3
    q, k, v = (_split_heads(part if is_batched else part.unsqueeze(1), num_heads) for part in parts)
    batch, keys = q.shape[0], k.shape[2]
    if static_k is not None:
        k = static_k.unflatten(0, (batch, num_heads))
    if static_v is not None:
        v = static_v.unflatten(0, (batch, num_heads))
    if bias_k is not None and bias_v is not None:
        k = torch.cat([k, _split_heads(bias_k, num_heads).expand(batch, -1, -1, -1)], dim=2)
        v = torch.cat([v, _split_heads(bias_v, num_heads).expand(batch, -1, -1, -1)], dim=2)
    if add_zero_attn:
        k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
    mask = _joined_mask(attn_mask, key_padding_mask, q)
    if mask is not None and (bias_k is not None or add_zero_attn):
        mask = F.pad(mask, (0, k.shape[2] - keys))
    dropout_p, attention = dropout_p if training else 0.0, None
    if need_weights:
        scores = q / math.sqrt(q.shape[-1]) @ k.transpose(-2, -1)
        attention = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout_p)
        mixed = attention @ v
        attention = attention.mean(1) if average_attn_weights else attention
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal)
    output = project(mixed.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    if is_batched:
        return output, attention
    return output.squeeze(1), None if attention is None else attention.squeeze(0)


def _float_layer_is_fused(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the calling layer, in float, would use torch's fused kernel, which ignores hints."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next((f for f in frames if f.f_code is nn.MultiheadAttention.forward.__code__), None)
    if caller is None or not (query is key is value and query.dim() == 3):
        return False
    layer = caller.f_locals["self"]
    needs_gradients = any(tensor.requires_grad for tensor in (query, *layer.parameters()))
    return (
        torch.backends.mha.get_fastpath_enabled()
        and layer.batch_first
        and layer.num_heads % 2 == 0
        and layer.in_proj_bias is not None
        and layer.bias_k is None
        and not (layer.training or layer.add_zero_attn or torch.is_autocast_enabled())
        and not (needs_gradients and torch.is_grad_enabled())
    )


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """From (length, batch, width) to (batch, heads, length, width / heads)."""
    return x.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)


def _joined_mask(attn_mask: Tensor | None, padding: Tensor | None, q: Tensor) -> Tensor | None:
    def additive(mask: Tensor) -> Tensor:
        if mask.is_floating_point():
            return mask.to(q.dtype)
        return torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, -math.inf)

    masks = []
    if attn_mask is not None:
        masks.append(
            additive(attn_mask if attn_mask.dim() == 2 else attn_mask.unflatten(0, q.shape[:2]))
        )
    if padding is not None:
        masks.append(additive(padding).view(q.shape[0], 1, 1, -1))
    return sum(masks[1:], masks[0]) if masks else None
