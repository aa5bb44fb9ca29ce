"""The report's shares count all that a model holds and computes."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, Small, calibrated, images
from torch import nn
from torch.nn.utils import parametrizations, prune

import fxquant

X = torch.randn(5, 8)
TABLE, LAYER = 8 * 64, 8 * 8  # their weights, and their products for each row of X
USES = {
    "einsum": lambda m, x: torch.einsum("bi,io->bo", x, m.table),
    "tensordot": lambda m, x: torch.tensordot(x, m.table, 1),
    "mv": lambda m, x: torch.stack([torch.mv(m.table.T, x[i]) for i in range(5)]),
    "by hand": lambda m, x: (x[:, :, None] * m.table).sum(1),
    "cdist": lambda m, x: torch.cdist(x, m.table.T),
    "bilinear": lambda m, x: F.bilinear(x, x, m.table.view(8, 8, 8)),
    "aten": lambda m, x: torch.ops.aten.mm.default(x, m.table * x[0, 0]),
}


def summary(model, *example, **options):
    return fxquant.inspect(model, *example, **options).summary


@pytest.mark.parametrize("is_python", [False, True])
@pytest.mark.parametrize("use", USES)
def test_weights_and_products_count_in_any_op(use, is_python):
    table = nn.Parameter(torch.randn(8, 64))
    model = Net(lambda m, x: USES[use](m, m.a(x)), a=nn.Linear(8, 8), table=table)
    prepared = fxquant.auto_prepare(model, X, config=fxquant.Config(keep_python=[Net] * is_python))
    assert (facts := summary(prepared, X)) == summary(prepared)
    assert (facts["weights"], facts["macs"]) == (TABLE + LAYER, len(X) * (TABLE + LAYER))
    assert facts["int8_mac_share"] == facts["int8_weight_share"] == LAYER / (TABLE + LAYER)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_layer_counts():
    facts = summary(nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Linear(8, 64))), X)
    assert facts["int8_mac_share"] == facts["int8_weight_share"] == LAYER / (TABLE + LAYER)


@pytest.mark.parametrize("kept", [[], ["1"]])
def test_tied_pruned_and_parametrized_weights_count_once(kept):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    model[3].weight = model[2].weight
    prune.random_unstructured(model[0], "weight", 0.5)
    parametrizations.weight_norm(model[1])
    facts = summary(model, X, config=fxquant.Config(keep_float=kept))
    assert (facts["weights"], facts["int8_weight_share"]) == (3 * LAYER, (3 - len(kept)) / 3)


@pytest.mark.parametrize("is_python", [False, True])
def test_a_layer_that_is_added_later_counts(is_python):
    model = Net(lambda m, x: m.b(m.a(x)), a=nn.Linear(8, 8), b=nn.Identity())
    config = fxquant.Config(keep_python=[Net] * is_python)
    prepared = calibrated(model, X, example=True, config=config)
    assert summary(prepared)["int8_mac_share"] == 1
    prepared.b = nn.Linear(8, 64)
    measured = summary(prepared, X)
    assert measured["macs"] == len(X) * (TABLE + LAYER) and measured["int8_mac_share"] == 1
    assert summary(prepared)["weights"] == TABLE + LAYER
    assert summary(prepared)["macs"] in (None, measured["macs"])
    # Python may never call the new layer, so there conversion only warns.
    with pytest.raises((fxquant.NotCalibratedError, fxquant.FallbackWarning), match="first: b"):
        fxquant.convert(prepared)


def test_inspecting_leaves_the_model_as_it_was():
    prepared = calibrated(Small(), x := images()).train()
    before = {key: value.clone() for key, value in prepared.state_dict().items()}
    assert summary(prepared, 3 * x, check_export=True)["int8_mac_share"] == 1
    assert prepared.training and all(v.equal(before[k]) for k, v in prepared.state_dict().items())


def test_the_runtimes_own_figures_show_what_the_plan_cannot():
    boastful = fxquant.Target.named("onnxruntime").extend("b", ops={"conv_transpose1d": "integer"})
    model, x = nn.Sequential(nn.Conv1d(4, 4, 1), nn.ConvTranspose1d(4, 4, 3)), torch.randn(1, 4, 8)
    assert summary(model, x, boastful)["runtime"] is None
    report = fxquant.inspect(model, x, boastful, check_export=True)
    runtime = report.summary["runtime"]
    assert (report.summary["int8_mac_share"], runtime["int8_mac_share"]) == (1, 1 / 4)
    assert runtime["float_ops"] == ["1"]
    assert {"type": "QLinearConv", "integer": True, "count": 1} in runtime["kernels"]
    assert {"type": "ConvTranspose", "integer": False, "count": 1} in runtime["kernels"]
    assert "25.0%, in onnxruntime" in str(report)


def test_an_op_that_no_kernel_is_known_for_does_not_count_as_executed(monkeypatch):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 64))
    monkeypatch.setattr(fxquant.Backend, "kernels", lambda *_: [("linear", True, ["0"])])
    runtime = summary(model, X, "x86", check_export=True)["runtime"]
    assert runtime["int8_mac_share"] == LAYER / (TABLE + LAYER)
