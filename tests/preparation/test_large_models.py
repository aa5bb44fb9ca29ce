"""What keeps the memory down for large weights must not weaken a promise."""

import copy

import pytest
import torch
from support.checks import Net
from torch import nn

import fxquant
from fxquant.preparation import verification
from fxquant.util.values import Arguments

WIDE = 300  # a square of this size counts as large


class Merging(nn.Linear):
    """As a LoRA layer, it writes to its weight when its mode changes."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += 1 if mode else -1
        return super().train(mode)


def test_a_train_that_writes_to_a_large_weight_leaves_the_users_alone():
    model, x = nn.Sequential(Merging(WIDE, WIDE), nn.ReLU()), torch.randn(2, WIDE)
    before = model[0].weight.clone()
    prepared = fxquant.auto_prepare(model, x)
    assert model[0].weight.equal(before)
    assert fxquant.inspect(prepared).summary["int8_weight_share"] == 1


def test_a_converted_model_shares_no_memory_with_the_prepared_one():
    model = nn.Sequential(nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE))
    model.listed = [model[0].weight]  # which outlives the layer's own parameter
    prepared = fxquant.auto_prepare(model, config=fxquant.Config(keep_float=["1"]))
    fxquant.calibrate(prepared, [x := torch.randn(8, WIDE)])
    before = copy.deepcopy(prepared.state_dict())
    wanted = (converted := fxquant.convert(prepared))(x)
    torch.testing.assert_close(prepared.state_dict(), before, rtol=0, atol=0)
    for parameter in prepared.parameters():
        parameter.data.zero_()
    assert converted(x).equal(wanted) and converted.listed[0].any()


@pytest.mark.parametrize("share", [0, 0.9])
def test_a_wrong_gradient_of_a_large_weight_is_noticed(share):
    def scaled(m, x):
        weight = m.layer.weight
        return (x @ (share * weight + (1 - share) * weight.detach()).T).log_softmax(1)

    layer, x = nn.Linear(WIDE, WIDE, bias=False), torch.randn(4, WIDE)
    right = Net(lambda m, x: m.layer(x).log_softmax(1), layer=layer)
    verifier = verification.Verifier(right, Arguments.of(x))
    assert verifier.mismatch(right) is None
    assert verifier.mismatch(Net(scaled, layer=layer)) == "gives other gradients in train mode"
