import pickle

import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, calibrated, images, rows, sqnr
from torch import Tensor, nn

import fxquant


@fxquant.fusion
def conv_mish(x: Tensor, conv: nn.Conv2d, bn: nn.BatchNorm2d | None) -> Tensor:
    y = bn(conv(x))
    return y * torch.tanh(F.softplus(y))


@fxquant.fusion(where=lambda conv, gain: conv.groups == 1 and gain > 1)
def conv_gain(x: Tensor, conv: nn.Conv2d, gain: float) -> Tensor:
    return conv(x) * gain


def net(body, **layers):
    return Net(
        body,
        **{"conv": nn.Conv2d(3, 3, 1), "bn": nn.BatchNorm2d(3), "last": nn.Conv2d(3, 3, 1)}
        | layers,
    )


MISH_SPELLINGS = [
    lambda m, y: y * torch.tanh(F.softplus(y)),
    lambda m, y: F.softplus(y).tanh().mul(y),
    lambda m, y: torch.multiply(m.tanh(m.softplus(y)), y),
    lambda m, y: y.mul_(F.softplus(y).tanh_()),
]


@pytest.mark.parametrize("mish", MISH_SPELLINGS)
@pytest.mark.parametrize("has_norm", [False, True])
def test_one_fusion_matches_each_spelling_and_has_no_quantizer_inside(mish, has_norm):
    model = net(
        lambda m, x: mish(m, m.bn(m.conv(x)) if has_norm else m.conv(x)),
        tanh=nn.Tanh(),
        softplus=nn.Softplus(),
    )
    found = rows(model, patterns=[conv_mish]).values()
    assert [row["pattern"] for row in found] == ["conv_mish"] * (4 + has_norm)
    assert [len(row["quantizers"]) for row in found] == [1, *[0] * (2 + has_norm), 1]
    assert all("no single kernel" in row["reason"] and not row["integer_kernel"] for row in found)


def test_check_pattern_passes_and_fails():
    model = net(lambda m, x: MISH_SPELLINGS[0](m, m.bn(m.conv(x))))
    fxquant.check_pattern(conv_mish, model, images(), matches=1)
    with pytest.raises(fxquant.PatternError, match="matches 1 times, not 2"):
        fxquant.check_pattern(conv_mish, model, images(), matches=2)
    with pytest.raises(fxquant.PatternError, match="conv2d output has two users"):
        fxquant.check_pattern(conv_gain, net(lambda m, x: (y := m.conv(x)) * 2 + y), images())


def test_constants_are_captured_and_the_predicate_decides():
    model = net(lambda m, x: m.last(3.0 * m.conv(x)) * 0.5)
    found = rows(model, patterns=[conv_gain])
    assert (found["conv"]["pattern"], found["last"]["pattern"]) == ("conv_gain", None)
    assert "condition of conv_gain does not hold" in found["last"]["reason"]


def test_a_near_miss_says_why():
    found = rows(net(lambda m, x: m.bn(y := m.conv(x)) + y))
    assert found["bn"]["reason"] == "not fused as conv_bn: conv2d output has two users"


def test_overlaps_go_to_the_nearer_source_then_the_larger_match():
    @fxquant.fusion
    def tail(x: Tensor, act: nn.ReLU) -> Tensor:
        return act(x).tanh()

    model = net(lambda m, x: m.bn(m.conv(x)).relu().tanh())
    assert [row["pattern"] for row in rows(model).values()] == [*["conv_bn_act"] * 3, None]
    fxquant.register(tail)
    try:
        assert [row["pattern"] for row in rows(model).values()] == [
            "conv_bn",
            "conv_bn",
            "tail",
            "tail",
        ]
    finally:
        fxquant.unregister(tail)
    assert rows(model)["relu"]["pattern"] == "conv_bn_act"
    with pytest.raises(fxquant.PatternError, match="not registered"):
        fxquant.unregister(tail)


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(
        fxquant.PatternWarning, match=r"conv_mish \(.*test_language\.py:\d+\) matched nothing"
    ):
        fxquant.auto_prepare(nn.Linear(2, 2), patterns=[conv_mish])


def unannotated(x, conv: nn.Conv2d):
    return conv(x)


def branching(x: Tensor):
    return x.relu() if x.sum() > 0 else x


def two_results(x: Tensor):
    return x.relu(), x.tanh()


def idle_layer(x: Tensor, conv: nn.Conv2d):
    return x.relu()


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (unannotated, "'x' needs an annotation"),
        (branching, "branches"),
        (two_results, "one tensor"),
        (idle_layer, "'conv'"),
    ],
)
def test_a_malformed_pattern_fails_at_its_definition(function, problem):
    with pytest.raises(fxquant.PatternError, match=rf"test_language\.py:\d+\): .*{problem}"):
        fxquant.fusion(function)


def test_a_wrong_rewrite_is_caught():
    with pytest.raises(fxquant.PatternError, match="differs from it"):

        @fxquant.rewrite(F.gelu)
        def nearly_gelu(x: Tensor) -> Tensor:
            return x * torch.sigmoid(1.702 * x)


def test_a_rewrite_is_checked_on_what_it_captures():
    @fxquant.rewrite(lambda x, conv, slope: F.leaky_relu(conv(x), slope))
    def leaky(x: Tensor, conv: nn.Conv2d, slope: float) -> Tensor:
        y = conv(x)
        return torch.maximum(y, y * slope)

    def model(slope):
        return net(lambda m, x: m.last(torch.maximum(slope * (y := m.conv(x)), y)))

    assert rows(model(0.1), images(), patterns=[leaky])["leaky_relu"]["status"] == "quantized"
    with pytest.raises(fxquant.PatternError, match="differs from it"):
        fxquant.auto_prepare(model(2.0), patterns=[leaky])


def test_rewrites_that_loop_are_caught():
    @fxquant.rewrite(lambda x: x * torch.sigmoid(x))
    def unfold_silu(x: Tensor) -> Tensor:
        return F.silu(x)

    with pytest.raises(fxquant.PatternError, match=r"loop: silu .* and unfold_silu"):
        fxquant.auto_prepare(net(lambda m, x: F.silu(m.conv(x))), patterns=[unfold_silu])


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(3, 3))

    def forward(self, x):
        return torch.einsum("oc,nchw->nohw", self.matrix, x)


def roll(x):
    return x.roll(1, -1)


def squash(x):
    return x / (1 + x.abs())


def test_a_rule_quantizes_a_module_and_its_weights():
    model, x = net(lambda m, x: m.last(m.mixer(m.conv(x))), mixer=Mixer()), images()
    rule = fxquant.rule(Mixer, "quantized", weights=["matrix"])
    fxquant.check_pattern(rule, model, x)
    converted = fxquant.convert(calibrated(model, x, patterns=[rule]))
    assert "mixer.matrix" not in converted.state_dict()
    assert 25 < sqnr(model.mixer.matrix, converted.mixer.matrix) < 60
    assert rows(model, patterns=[rule])["mixer"]["quantizers"] == ["conv.output", "mixer.output"]
    with pytest.raises(fxquant.PatternError, match="Did you mean 'matrix'"):
        fxquant.auto_prepare(model, patterns=[fxquant.rule(Mixer, "quantized", weights=["matrx"])])


def test_rules_for_functions():
    model = net(lambda m, x: m.last(squash(roll(m.conv(x)))))
    rules = [fxquant.rule(roll, "passthrough"), fxquant.rule(squash, "fixed", range=(-1, 1))]
    prepared = calibrated(model, images(), patterns=rules)
    assert [row["status"] for row in rows(prepared).values()] == [
        "quantized",
        "passthrough",
        "quantized",
        "quantized",
    ]
    assert prepared.state_dict()["fxquant.quantize_squash_output.range"].tolist() == [-1, 1, 1]
    assert (
        "by the rule" in rows(model, patterns=[fxquant.rule(squash, "float")])["squash"]["reason"]
    )
    with pytest.raises(fxquant.PatternError, match="give range="):
        fxquant.rule(squash, "fixed")


def test_a_model_with_patterns_can_be_pickled():
    model, x = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Mish()), images()
    with pytest.warns(fxquant.PatternWarning):
        prepared = calibrated(model, x, patterns=[conv_mish, conv_gain])
    assert torch.equal(pickle.loads(pickle.dumps(prepared))(x), prepared(x))
