"""A false rewrite or rule is caught, also where the fresh weights or the mode would hide it."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import calibrated, sqnr
from torch import Tensor, nn

import fxquant
from fxquant.analysis.accuracy import warn_if_ruined
from fxquant.util.values import Arguments

X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(20.0))

    def forward(self, x):
        return x * self.gain


@fxquant.rewrite(lambda x, bn: bn(F.max_pool2d(x, 2, 2)))
def pool_before_norm(x: Tensor, bn: nn.BatchNorm2d) -> Tensor:
    return F.max_pool2d(bn(x), 2, 2)


@fxquant.rewrite(lambda x, act: act(F.max_pool2d(x, 2, 2)))
def pool_before_activation(x: Tensor, act: Gain | nn.ReLU) -> Tensor:
    return F.max_pool2d(act(x), 2, 2)


@fxquant.rewrite(lambda x, bn: bn(F.avg_pool2d(x, 2, 2)))
def average_before_norm(x: Tensor, bn: nn.BatchNorm2d) -> Tensor:
    return F.avg_pool2d(bn(x), 2, 2)


@fxquant.rewrite(lambda x: F.relu(x))
def without_dropout(x: Tensor, drop: nn.Dropout) -> Tensor:
    return F.relu(drop(x))


@fxquant.rewrite(lambda x, drop: drop(F.relu(x)))
def dropout_last(x: Tensor, drop: nn.Dropout) -> Tensor:
    return F.relu(drop(x))


@pytest.mark.parametrize("example", [None, X])
@pytest.mark.parametrize(
    ("pattern", "layers", "problem"),
    [
        (pool_before_norm, (nn.BatchNorm2d(8), nn.MaxPool2d(2)), "weights|train mode"),
        (
            pool_before_activation,
            (Gain(), nn.MaxPool2d(2)),
            "with negative weights",
        ),
        (average_before_norm, (nn.BatchNorm2d(8), nn.AvgPool2d(2)), "in train mode"),
        (without_dropout, (nn.Dropout(), nn.ReLU()), "in train mode"),
    ],
)
def test_a_rewrite_that_holds_only_for_now_is_refused(pattern, layers, problem, example):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *layers).eval()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(fxquant.PatternError, match=f"differs from it .*({problem})"):
        fxquant.auto_prepare(model, example, patterns=[pattern])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [
        (pool_before_activation, (nn.ReLU(), nn.MaxPool2d(2))),
        (dropout_last, (nn.Dropout(), nn.ReLU())),
    ],
)
def test_a_true_rewrite_passes(pattern, layers):
    with torch.no_grad():
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), *layers)
        assert fxquant.inspect(model, patterns=[pattern]).summary["fusions"][pattern.name]


def test_a_rewrite_must_keep_the_gradient():
    def straight_through(x: Tensor) -> Tensor:
        return x + (x.round() - x).detach()

    with pytest.raises(fxquant.PatternError, match="gradient of x"):
        fxquant.rewrite(torch.round)(straight_through)


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), Between(function), nn.Flatten(), nn.Linear(288, 4)
    return nn.Sequential(*layers).eval()


PASSES = [fxquant.rule(Between, "passthrough")]


@pytest.mark.parametrize("function", [lambda x: x * 3, lambda x: x - 0.5, torch.exp])
def test_a_false_passthrough_rule_is_refused(function):
    prepared = fxquant.auto_prepare(around(function), patterns=PASSES)
    with pytest.raises(fxquant.PatternError, match="2 has a 'passthrough' rule"):
        fxquant.calibrate(prepared, [X])
    with pytest.raises(fxquant.NotCalibratedError):
        fxquant.convert(prepared)
    with pytest.raises(fxquant.PatternError, match="passthrough"):
        fxquant.check_pattern(PASSES[0], around(function), X)
    prepared.train()(X)  # training alone must not get it past an export
    with pytest.raises(fxquant.PatternError, match="passthrough"):
        warn_if_ruined(fxquant.convert(prepared), Arguments.of(X))


@pytest.mark.parametrize("function", [lambda x: x.flip(1), lambda x: F.avg_pool2d(x, 3, 1, 1)])
def test_a_true_passthrough_rule_is_simulated_as_it_is_deployed(function):
    prepared = calibrated(model := around(function), X, patterns=PASSES)
    assert sqnr(model(X), prepared(X)) > 30
    assert sqnr(prepared(X), fxquant.convert(prepared)(X)) > 90
