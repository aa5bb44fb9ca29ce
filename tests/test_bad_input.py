"""Bad input gets an error with the cause and the next step, and nothing is lost."""

import importlib
import sys

import pytest
import torch
from support import traps
from support.checks import Small, calibrated, images, sqnr
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: fxquant.auto_prepare(m.state_dict()), "got a state_dict.*load_state_dict"),
        (lambda m: fxquant.auto_prepare(Small), "Create an instance"),
        (lambda m: fxquant.auto_prepare(fxquant.auto_prepare(m)), "already prepared"),
        (
            lambda m: fxquant.auto_prepare(nn.Sequential(fxquant.auto_prepare(m))),
            "0 is already prepared",
        ),
        (lambda m: fxquant.auto_prepare(nn.Sequential(nn.LazyLinear(2))), "0 is a lazy layer"),
        (lambda m: fxquant.auto_prepare(m, torch.ones(2, 5)), "rejects example_inputs"),
        (lambda m: fxquant.auto_prepare(m, [images()]), "a tuple of arguments"),
        (lambda m: fxquant.auto_prepare(m, target="onxruntime"), "Did you mean 'onnxruntime'"),
        (lambda m: fxquant.auto_prepare(m, config={"weight_bits": 4}), "Give a fxquant.Config"),
        (lambda m: fxquant.auto_prepare(m, config=fxquant.Config(weight_bits=1)), "takes 2 to 8"),
        (lambda m: fxquant.convert(m), "needs a prepared model"),
        (
            lambda m: fxquant.convert(fxquant.auto_prepare(m)),
            r"5 of 5 quantizers .*first: stem\.input.*calibrate",
        ),
        (lambda m: fxquant.calibrate(fxquant.auto_prepare(m), []), "no batches"),
        (
            lambda m: fxquant.calibrate(fxquant.auto_prepare(m), images()),
            r"list of batches: \[batch\]",
        ),
        (
            lambda m: fxquant.calibrate(fxquant.auto_prepare(m), [torch.ones(3)]),
            "rejects batch 0.*forward=",
        ),
        (lambda m: fxquant.calibrate(fxquant.auto_prepare(m), [images()], method="msee"), "'mse'"),
        (lambda m: fxquant.export(calibrated(m, images()), "m.onnx", images()), "fxquant.convert"),
        (lambda m: fxquant.convert(calibrated(m, images())).train(), "cannot train"),
    ],
)
def test_error_names_the_cause(call, message):
    model = Small()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(fxquant.Error, match=message):
        call(model)
    assert model.training and sqnr(before, model.state_dict()) == float("inf")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_model_is_refused():
    with pytest.raises(fxquant.ModelError, match="TorchScript"):
        fxquant.auto_prepare(torch.jit.script(nn.Linear(2, 2)))


def test_calibrating_on_nan_changes_nothing():
    prepared = calibrated(Small(), images()).train()
    before = {key: value.clone() for key, value in prepared.state_dict().items()}
    with pytest.raises(fxquant.CalibrationError, match=r"stem\.input saw NaN"):
        fxquant.calibrate(prepared, [images() * 5, images() * torch.nan])
    assert prepared.norm.training and sqnr(before, prepared.state_dict()) == float("inf")


def test_an_uncalibrated_model_says_that_it_is_float():
    with pytest.warns(fxquant.FallbackWarning, match="calibrate"):
        fxquant.auto_prepare(Small()).eval()(images())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: DataLoader(x, 2),
        lambda x: DataLoader(TensorDataset(x, torch.arange(4)), 2),
        lambda x: DataLoader([{"x": each, "label": 1} for each in x], 2),
        lambda x: DataLoader([{"image": each, "label": 1, "file": "a.jpg"} for each in x], 2),
        lambda x: iter(x.split(2)),
    ],
)
def test_loaders_are_taken_as_they_are(wrap):
    model, x = Small(), images()
    prepared = fxquant.auto_prepare(model)
    fxquant.calibrate(prepared, wrap(x))
    assert torch.equal(prepared.eval()(x), calibrated(model, *x.split(2))(x))


def test_a_failed_export_names_the_line_and_keeps_the_old_file(tmp_path):
    case = next(case for case in traps.CASES if case.name == "data_branch")
    converted = fxquant.convert(calibrated(case.build(), *map(case.inputs, range(3))))
    (path := tmp_path / "m.onnx").write_text("old")
    with pytest.raises(fxquant.ExportError, match=r"traps\.py:\d+, in forward"):
        fxquant.export(converted, path, case.inputs(0))
    assert [*tmp_path.iterdir()] == [path] and path.read_text() == "old"
    problem = fxquant.inspect(case.build(), case.inputs(0), check_export=True).summary[
        "export_problem"
    ]
    assert "traps.py" in problem


@pytest.mark.parametrize(
    ("name", "example", "message"),
    [
        ("m.onx", images(), "Did you mean '.onnx'"),
        ("no/m.onnx", images(), "folder that exists"),
        ("m.pte", images(), "target='xnnpack'"),
        ("m.onnx", torch.ones(2), "rejects example_inputs"),
    ],
)
def test_export_refuses(name, example, message, tmp_path):
    with pytest.raises(fxquant.Error, match=message):
        fxquant.export(fxquant.convert(calibrated(Small(), images())), tmp_path / name, example)
    assert not [*tmp_path.iterdir()]


def test_a_missing_extra_is_named(monkeypatch, tmp_path):
    # Importing the package again replaces this attribute, so it must be restored too.
    monkeypatch.setattr("fxquant.backends.onnx", importlib.import_module("fxquant.backends.onnx"))
    for name in [name for name in sys.modules if name.startswith("fxquant.backends.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    with pytest.raises(fxquant.MissingExtraError, match=r"onnx_ir.*\[onnx\]"):
        fxquant.export(
            fxquant.convert(calibrated(Small(), images())), tmp_path / "m.onnx", images()
        )
