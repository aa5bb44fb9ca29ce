"""The prepared model is still the user's model, and nothing is baked into it."""

import argparse
import copy
import inspect
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support.checks import (
    Net,
    Small,
    assert_exact_when_disabled,
    calibrated,
    images,
    quietly,
    rows,
    sqnr,
    stay_python,
    step,
)
from torch import nn

import fxquant
from fxquant.trace.intrinsics import INTRINSICS

SEEN = []


def test_each_add_mul_and_cat_gets_a_module_and_size_arithmetic_does_not():
    def body(m, x):
        a, b = m.a(x), m.b(x)
        y = torch.cat([a + b, a.add(b), torch.mul(a, b)], 1)
        return m.c(y).view(x.size(0) * 1, 2 + 2, -1)

    model = Net(body, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(3, 4, 1), c=nn.Conv2d(12, 4, 1))
    prepared = fxquant.auto_prepare(model)
    called = [
        prepared.get_submodule(n.target) for n in prepared.graph.nodes if n.op == "call_module"
    ]
    made = [m for m in called if type(m).__name__ in ("Add", "Mul", "Cat")]
    assert [type(m).__name__ for m in made] == ["Add", "Add", "Mul", "Cat"]
    assert len(set(made)) == 4
    assert " * 1" in prepared.code


def test_neighbouring_float_ops_are_one_island_with_visible_boundaries():
    body = lambda m, x: m.b(F.interpolate(m.a(x), scale_factor=2, mode="bilinear").tanh())  # noqa: E731
    model = Net(body, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 4, 1))
    names = [n.name for n in fxquant.auto_prepare(model).graph.nodes if n.op.startswith("call")]
    assert names[2:7] == [
        "quantize_a_output",
        "dequantize",
        "interpolate",
        "tanh",
        "quantize_b_input",
    ]
    (island,) = fxquant.inspect(model, images(1, 4)).summary["islands"]
    assert island == {
        "first": "interpolate",
        "ops": ["interpolate", "tanh"],
        "boundary_elements": 64 + 256,
    }


def test_mixed_modes_and_later_attribute_changes_are_followed():
    def body(m, x):
        return m.inner(x) * (m.gain if m.training else 1.0)

    model = Net(body, inner=Small(), gain=2.0)
    prepared, x = fxquant.auto_prepare(model, copy=True), images()
    keys = set(prepared.state_dict())
    with fxquant.disabled(prepared):
        for gain in (2.0, 3.0):
            for each in (model, prepared):
                each.train().inner.eval()
                each.gain = gain
            assert sqnr(step(model, (x,)), step(prepared, (x,))) > 100
    assert set(prepared.state_dict()) == keys


GAIN, OPTIONS = 1.0, argparse.Namespace(shift=0.0)


class Head(Small):
    export = False

    def forward(self, x):
        y = super().forward(x) * GAIN + OPTIONS.shift
        return y.sigmoid() if self.export else y


@pytest.mark.parametrize("changed", ["instance", "class", "global", "namespace"])
def test_later_changes_to_class_attributes_and_global_settings_are_followed(changed, monkeypatch):
    model, x = Head().eval(), images()
    prepared = pickle.loads(pickle.dumps(copy.deepcopy(calibrated(model, x))))
    before = model(x)
    if changed == "instance":
        model.export = prepared.export = True
    elif changed == "class":
        monkeypatch.setattr(Head, "export", True)
    elif changed == "global":
        monkeypatch.setitem(globals(), "GAIN", 3.0)
    else:
        monkeypatch.setattr(OPTIONS, "shift", 1.0)
    with fxquant.disabled(prepared):
        assert sqnr(model(x), prepared(x)) > 100 and sqnr(before, prepared(x)) < 20
    assert not fxquant.inspect(prepared).summary["python_forwards"]


def test_a_hook_or_a_layer_added_later_takes_effect():
    prepared, x, seen = fxquant.auto_prepare(Small()), images(), []
    prepared.stem.register_forward_hook(lambda module, args, y: seen.append(y.shape))
    prepared.head = nn.Linear(8, 2)
    assert prepared(x).shape == (4, 2)
    assert seen == [(4, 8, 8, 8)]


def test_calling_past_the_root_trains_the_same_quantizers():
    prepared, x = fxquant.auto_prepare(Net(lambda m, x: m.net(x), net=Small())), images()
    prepared.net(x)
    converted = fxquant.convert(prepared)
    assert sqnr(prepared.eval().net(x), converted(x)) > 60


def test_a_sequential_is_still_a_sequential():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 1))
    prepared = fxquant.auto_prepare(model)
    assert len(prepared) == len(list(prepared)) == len(list(prepared.children())) == 3
    assert prepared[-1].out_channels == 2
    assert prepared[:2](images()).shape[1] == 4


def test_attributes_methods_and_signature_survive():
    model = Small()
    model.lock, model.graph, model.code = threading.Lock(), "mine", 7
    prepared = fxquant.auto_prepare(model, images())
    assert (prepared.lock, prepared.graph, prepared.code) == (model.lock, "mine", 7)
    assert inspect.signature(prepared.forward) == inspect.signature(model.forward)
    assert "forward" not in vars(model) and "forward" not in vars(model.stem)


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_wrapped_model_keeps_its_keys_and_is_one_graph(wrap):
    model, x = Small(), images()
    prepared = calibrated(wrapped := wrap(model), x, example=True, copy=True)
    assert set(wrapped.state_dict()) < set(prepared.state_dict())
    assert not fxquant.inspect(prepared).summary["python_forwards"]
    assert sqnr(prepared(x), fxquant.convert(prepared)(x)) > 60
    with fxquant.disabled(prepared):
        assert sqnr(step(model.train(), (x,)), step(prepared.train(), (x,))) > 100


def test_compiled_children_are_quantized_and_scripted_ones_are_reported():
    model = nn.Sequential(torch.compile(nn.Conv2d(3, 3, 1)), nn.Conv2d(3, 3, 1))
    if hasattr(torch.jit, "script"):
        model[1] = torch.jit.script(model[1])
        assert "scripted" in rows(model)["1"]["reason"]
    assert rows(model)["0._orig_mod"]["status"] == "quantized"
    assert fxquant.convert(calibrated(model, images()))(images()).shape == (4, 3, 8, 8)


def test_a_traced_graph_module_can_be_prepared():
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)))
    assert rows(model, images())["1"]["pattern"] == "conv_bn"


def test_tracing_leaves_nothing_in_globals():
    def body(m, x):
        SEEN.append(x)
        return m.conv(x)

    prepared = fxquant.auto_prepare(Net(body, conv=nn.Conv2d(3, 4, 1)))
    assert not SEEN and "isinstance" not in globals()
    prepared(images())
    assert isinstance(SEEN.pop(), torch.Tensor)


def test_checks_that_raise_stay_in_the_graph():
    def body(m, x):
        torch._assert(x.dim() == 4, f"a batch, not {x.shape}")
        if x.shape[1] != 3:
            raise ValueError("three channels")
        return m.conv(x[:, :3])

    prepared = fxquant.auto_prepare(Net(body, conv=nn.Conv2d(3, 4, 1)))
    assert not fxquant.inspect(prepared).summary["python_forwards"]
    with pytest.raises(fxquant.Error, match="three channels"):
        prepared(torch.ones(1, 4, 2, 2))


class _Unfaithful(nn.Module):
    def forward(self, x):
        return x * abs(-2.0)


def test_the_example_finds_the_module_whose_graph_is_wrong(monkeypatch):
    monkeypatch.setitem(INTRINSICS, abs, lambda machine, number: number)  # a fault in the tracer
    model = nn.Sequential(
        nn.Conv2d(3, 4, 1), nn.Sequential(nn.ReLU(), _Unfaithful()), nn.Conv2d(4, 4, 1)
    )
    prepared = fxquant.auto_prepare(model, images(), copy=True)
    (forward,) = fxquant.inspect(prepared).summary["python_forwards"]
    assert forward["name"] == "1.1" and "other outputs in eval mode" in forward["reason"]
    assert_exact_when_disabled(model, prepared, [(images(2, 5),)])


def test_keep_python_is_obeyed():
    model = Net(lambda m, x: m.net(x), net=Small())
    report = fxquant.inspect(model, images(), config=fxquant.Config(keep_python=["net"]))
    assert [f["name"] for f in report.summary["python_forwards"]] == ["net"]
    assert report.summary["int8_mac_share"] == 1


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm2d, nn.SyncBatchNorm, torchvision.ops.FrozenBatchNorm2d]
)
def test_conversion_removes_the_folded_norm(norm):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), norm(4)).eval(), images()
    model[1].running_mean.normal_()
    converted = fxquant.convert(calibrated(model, x))
    assert type(converted[1]) is nn.Identity
    assert sqnr(model(x), converted(x)) > 30
    with pytest.warns(fxquant.FallbackWarning, match="float activations"):
        assert sqnr(model(x), converted[0](x)) > 30


def test_linear_and_norm_fold_only_on_the_feature_axis():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    assert rows(model, torch.ones(2, 4))["1"]["pattern"] == "linear_bn"
    assert "another axis" in rows(model, torch.ones(2, 4, 4))["1"]["reason"]
    assert "example_inputs" in rows(model)["1"]["reason"]
    prepared = calibrated(model, torch.randn(8, 4), example=True, copy=True)
    assert_exact_when_disabled(model, prepared, [(torch.randn(2, 4, 4),)])
    with pytest.raises(fxquant.ModelError, match="0 has a BatchNorm folded in"):
        fxquant.convert(prepared)(torch.ones(2, 4, 4))


@pytest.mark.parametrize(
    "options",
    [{}, {"add_bias_kv": True, "add_zero_attn": True}, {"kdim": 6, "vdim": 6}, {"bias": False}],
)
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("batch", [(3,), ()])
def test_our_attention_computes_what_torchs_does(options, need_weights, batch):
    model = nn.MultiheadAttention(8, 2, **options).eval()
    query, memory = torch.randn(4, *batch, 8), torch.randn(5, *batch, options.get("kdim", 8))
    padding = (torch.arange(5) == 4).expand(*batch, 5)
    args = query, memory, memory, padding, need_weights, torch.eye(4, 5, dtype=torch.bool)
    prepared = fxquant.auto_prepare(model)
    prepared.apply(fxquant.disable_fake_quant)
    assert sqnr(model(*args), prepared(*args)) > 100
    assert 25 < sqnr(model(*args), fxquant.convert(calibrated(model, args))(*args)) < 90


def test_a_detector_keeps_its_transform_and_decoding_in_float():
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=2
    )
    found = rows(model)
    others = [row for name, row in found.items() if not name.startswith(("backbone.", "head."))]
    assert len(others) > 20 and all(row["status"] != "quantized" for row in others)
    norms = [row for row in found.values() if row["op"] == "batch_norm"]
    assert len(norms) > 60 and all(row["status"] == "quantized" for row in norms)


def test_an_unreached_branch_is_named_when_converting():
    model = Net(
        lambda m, x: m.a(x) if x.mean() < 9 else m.b(x), a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(3, 4, 1)
    )
    with pytest.warns(fxquant.FallbackWarning, match="first: b"):
        converted = fxquant.convert(calibrated(model, images()))
    x = images() + 20
    assert sqnr(model(x), quietly(converted, x)) > 30  # only its weights are rounded


def test_a_layer_that_saw_only_empty_batches_counts_as_unreached():
    def body(m, x):
        y = m.a(x)
        return m.b(y[: int((y > 99).sum())])

    with pytest.warns(fxquant.FallbackWarning, match="first: b"):
        fxquant.convert(calibrated(Net(body, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 4, 1)), images()))


def test_python_that_uses_only_a_layer_without_a_kernel_converts():
    def body(m, x):
        stay_python()
        return torch.conv_transpose3d(x, m.layer.weight)

    model, x = Net(body, layer=nn.ConvTranspose3d(2, 2, 2)), torch.randn(2, 2, 3, 3, 3)
    assert 25 < sqnr(model(x), fxquant.convert(calibrated(model, (x,)))(x)) < 90


def test_a_deep_model_needs_no_recursion():
    model = nn.Sequential(*(layer for _ in range(600) for layer in (nn.Linear(2, 2), nn.ReLU())))
    prepared = fxquant.auto_prepare(model)
    assert len(prepared.graph.nodes) > 3000
    assert prepared(torch.ones(1, 2)).shape == (1, 2)


def test_a_batch_norm_that_stops_following_eval_mode_is_not_folded():
    prepared = calibrated(Small(), (images(),))
    prepared.norm.train = lambda mode: None
    prepared.norm.training = True
    with pytest.raises(fxquant.ModelError, match="batch's statistics"):
        fxquant.convert(prepared)


def test_a_float_model_compiles_beside_its_compiled_prepared_one():
    class Own(nn.Linear):
        def forward(self, x):
            return super().forward(x).sin()

    torch.compiler.reset()
    prepared, x = fxquant.auto_prepare(model := Own(4, 4)), torch.randn(2, 4)
    torch.compile(prepared, backend="eager")(x)
    assert torch.compile(model, backend="eager")(x).equal(model(x))
