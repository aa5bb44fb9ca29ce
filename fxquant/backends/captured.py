"""What several back ends need for a captured graph."""

import torch
from torch import Tensor, fx

from fxquant.deployment.labels import CUSTOM, LABEL


def label_of(node: fx.Node) -> str | None:
    """The name of the op that a node is part of, if the plan runs that op in integers."""
    return node.meta.get(CUSTOM, {}).get(LABEL)


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = scores.new_ones(scores.shape[-2:]).tril().bool()
    if attn_mask is None:
        return scores.softmax(-1) @ v
    is_open = attn_mask if attn_mask.dtype is torch.bool else attn_mask != -torch.inf
    scores = scores if attn_mask.dtype is torch.bool else scores + attn_mask
    y = scores.masked_fill(~is_open, torch.finfo(scores.dtype).min).softmax(-1) @ v
    # Torch gives zeros for a query whose keys are all masked, as in a left-padded batch.
    return y if is_causal else y.masked_fill(~is_open.any(-1, keepdim=True), 0)
