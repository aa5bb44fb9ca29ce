"""Each promise, on each model that trips a naive rewriter."""

import copy
import io

import pytest
import torch
from support import more_traps, traps  # noqa: F401 - the first adds to the second's cases
from support.checks import assert_exact_when_disabled, calibrated, run_onnx, sqnr, step
from torch import fx

import fxquant
from fxquant.ir.reasons import RefusalCode
from fxquant.prepared.parts import parts_of
from fxquant.util.values import map_tensors

CASES = {case.name: case for case in traps.CASES}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
NOT_EXPORTABLE = {"always_batch_statistics", "data_branch", "child_mutates_list"}
# The same on every version of Python. Each other trap is one graph.
BREAKS = {
    "data_branch": {"": RefusalCode.BRANCHES_ON_VALUE},
    "child_mutates_list": {"appender": RefusalCode.BRANCHES_ON_VALUE},
    "checkpointed_block": {"": RefusalCode.CHECKPOINTS_OR_UNCOMPILED},
    "checkpointed_function": {"": RefusalCode.CHECKPOINTS_OR_UNCOMPILED},
    "stock_transformer": {"layer": RefusalCode.BRANCHES_ON_SHAPE},
}


def refusals_in(prepared):
    """By the forward that breaks, or stays Python."""
    found = {}
    for path, region in parts_of(prepared, "test").regions.items():
        found |= {b.forward: b.refusal.code for v in region.variants for b in v.breaks}
        found |= {path: region.refusal.code} if region.refusal else {}
    return found


def calls(case):
    return [case.inputs(variant) for variant in range(3)]


@each_case
def test_is_the_float_model_when_disabled_without_an_example(case):
    assert_exact_when_disabled(case.build(), fxquant.auto_prepare(case.build()), calls(case))


@each_case
def test_keeps_the_users_model_and_needs_no_repair(case):
    model = case.build()
    before, random_state = (
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
    )
    prepared = fxquant.auto_prepare(model, case.inputs(0))
    assert isinstance(prepared, fx.GraphModule) and isinstance(prepared, type(model))
    assert [*map(id, prepared.parameters())] == [*map(id, model.parameters())]
    assert set(before) == set(model.state_dict()) <= set(prepared.state_dict())
    assert sqnr(before, model.state_dict()) == float("inf")
    assert torch.equal(random_state, torch.get_rng_state())
    forwards = fxquant.inspect(prepared).summary["python_forwards"]
    assert {f["name"]: refusals_in(prepared)[f["name"]] for f in forwards} == BREAKS.get(
        case.name, {}
    )


@each_case
@torch.no_grad()
def test_converts_to_what_it_simulates(case):
    prepared = calibrated(case.build(), *calls(case))
    converted, model = fxquant.convert(prepared), case.build().eval()
    for args in calls(case):
        assert 15 < sqnr(model(*args), prepared(*args)) < 90
        assert sqnr(prepared(*args), converted(*args)) > 50
    if case.name != "custom_method":  # which has a layer that it never uses
        left = {name for name, p in converted.named_parameters() if p.dim() > 1}
        assert left <= {"encode.weight"} or case.name == "standardized_weight"


@each_case
def test_training_alone_is_enough_to_convert(case):
    prepared = fxquant.auto_prepare(case.build())
    for args in calls(case):
        step(prepared, args)
    assert all(p.grad is None or p.grad.isfinite().all() for p in prepared.parameters())
    with torch.no_grad():
        args = case.inputs(0)
        assert sqnr(prepared.eval()(*args), fxquant.convert(prepared)(*args)) > 50


@each_case
@torch.no_grad()
def test_resumes_from_a_state_dict(case):
    prepared, file = calibrated(case.build(), *calls(case)), io.BytesIO()
    torch.save(prepared.state_dict(), file)
    fresh = fxquant.auto_prepare(case.build()).eval()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    converted = copy.deepcopy(fxquant.convert(fresh))
    for args in calls(case):
        assert sqnr(fxquant.convert(prepared)(*args), converted(*args)) == float("inf")


@pytest.mark.parametrize("name", sorted(set(CASES) - NOT_EXPORTABLE))
def test_onnx_runtime_runs_it_in_integers(name, tmp_path):
    case = CASES[name]
    example, prepared = case.inputs(0), calibrated(case.build(), *calls(case))
    fxquant.export(fxquant.convert(prepared), tmp_path / "m.onnx", example)
    args = map_tensors(example, lambda tensor: tensor.roll(1, 0).roll(1, -1))
    outputs, ops = run_onnx(tmp_path / "m.onnx", *args)
    assert sqnr(prepared(*args), outputs) > 30
    assert {"QLinearConv", "QGemm"} & set(ops)
    assert not {"Conv", "FusedConv", "ConvTranspose"} & set(ops)
