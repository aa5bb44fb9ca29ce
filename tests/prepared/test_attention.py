"""The ``is_causal`` hint of ``nn.MultiheadAttention`` means what it means in the float layer."""

import itertools

import pytest
import torch
from support.checks import calibrated, sqnr
from torch import nn

import fxquant

MASKS = [None, torch.ones(5, 5, dtype=torch.bool).triu(1), torch.eye(5, dtype=torch.bool)]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("has_gradients", [False, True])
def test_the_causal_hint_does_what_it_does_in_float(batch_first, has_gradients):
    layer, x = nn.MultiheadAttention(8, 2, batch_first=batch_first).eval(), torch.randn(5, 5, 8)
    own_token = ~torch.eye(5, dtype=torch.bool)  # gives the widest values
    prepared = calibrated(layer, (x, x, x), (x, x, x, None, True, own_token), method="minmax")
    x.requires_grad_(has_gradients)
    is_fused = batch_first and not has_gradients
    masks = MASKS[:2] if is_fused else MASKS  # torch's two kernels disagree on a false hint
    paddings = None, (torch.arange(5) == 4).expand(5, 5)
    for mask, padding, need_weights in itertools.product(masks, paddings, (False, True)):
        arguments = x, x, x, padding, need_weights, mask
        for model in (prepared, fxquant.convert(prepared)):
            with torch.set_grad_enabled(has_gradients):
                if mask is None and not is_fused:
                    for each in (layer, model):
                        with pytest.raises(RuntimeError, match="is_causal"):
                            each(*arguments, is_causal=True)
                else:
                    wanted = layer(*arguments, is_causal=True)
                    assert sqnr(wanted, model(*arguments, is_causal=True)) > 25
