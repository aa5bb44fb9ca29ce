import itertools
import random

import pytest
import torch
from support.checks import Net
from torch import nn

import fxquant
from fxquant.preparation.verification import Verifier
from fxquant.util.values import Arguments

EXAMPLE = Arguments.of(torch.ones(2, 4))


def scaled_by(*factors):
    """A model that goes through these factors, and then keeps the last."""
    factor = itertools.chain(factors, itertools.repeat(factors[-1])).__next__
    torch.manual_seed(0)
    return Net(lambda net, x: net.a(x) * factor(), a=nn.Linear(4, 4))


@pytest.mark.parametrize(
    "in_float, prepared", [((1, 1, 1, 1, 1, 2), (2,)), ((1,), (2, 2, 2, 1))], ids=["float", "ours"]
)
def test_a_run_of_luck_is_not_taken_for_a_wrong_graph(in_float, prepared):
    verifier = Verifier(scaled_by(*in_float), EXAMPLE)
    del verifier.wanted[True]
    assert verifier.mismatch(scaled_by(*prepared)) is None
    assert verifier.notes == ["Eval mode is unverified: the model does not repeat itself."]


def test_a_difference_that_repeats_is_reported():
    problem = Verifier(scaled_by(1), EXAMPLE).mismatch(scaled_by(2))
    assert problem == "gives other outputs in eval mode"


def test_the_example_does_not_advance_a_models_own_generator():
    def forward(net, x):
        return net.layer(x) * net.dice.random() + torch.rand(1, generator=net.noise)

    def build():
        torch.manual_seed(0)
        generators = {"dice": random.Random(0), "noise": torch.Generator().manual_seed(0)}
        return Net(forward, layer=torch.nn.Linear(2, 2), **generators)

    fxquant.auto_prepare(model := build(), x := torch.ones(1, 2))
    assert model(x).equal(build()(x))
