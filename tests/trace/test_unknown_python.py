"""On a Python whose bytecode we do not know, nothing is traced, and the model is still right."""

import platform
import subprocess
import sys
import warnings

import pytest
import torch
from support.checks import Small, assert_exact_when_disabled, calibrated, images, quietly, sqnr

import fxquant
from fxquant.ir.reasons import RefusalCode
from fxquant.prepared.parts import parts_of
from fxquant.trace import instructions, tracer


@pytest.fixture
def unknown(monkeypatch):
    monkeypatch.setattr(platform, "python_implementation", lambda: "PyPy")
    monkeypatch.setattr(instructions, "dis", None)  # whoever reads bytecode fails
    tracer.warn_of_unknown_python.cache_clear()


@pytest.mark.parametrize(
    ("name", "version", "said"),
    [
        ("CPython", (3, 10), "3.10"),
        ("CPython", (3, 11), None),
        ("CPython", (3, 14), None),
        ("CPython", (3, 15), "3.15"),
        ("PyPy", (3, 11), "3.11 (PyPy)"),
    ],
)
def test_which_are_known(name, version, said):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "python_implementation", lambda: name)
        patch.setattr(sys, "version_info", (*version, 0))
        found = instructions.unknown_python()
    assert found == said


@pytest.mark.parametrize("example", [False, True])
@torch.no_grad()
def test_warns_once_and_quantizes_layer_by_layer(unknown, example):
    model, x = Small().eval(), images(16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        prepared = calibrated(model, x, images(16), example=example)
        converted = fxquant.convert(prepared)
    (warning,) = [w for w in caught if w.category is fxquant.FallbackWarning]
    assert "(PyPy)" in str(warning.message)
    regions = parts_of(prepared, "test").regions
    assert {path: region.refusal.code for path, region in regions.items()} == dict.fromkeys(
        ("", "stem", "body", "head"), RefusalCode.UNKNOWN_BYTECODE
    )
    x = images()
    assert 25 < sqnr(model(x), prepared(x)) < 70
    assert sqnr(prepared(x), converted(x)) > 80
    weights = [t for t in converted.state_dict().values() if t.dim() > 1 and t.numel() > 8]
    assert [t.dtype for t in weights] == [torch.int8] * 3


def test_is_the_float_model_when_disabled(unknown):
    model = Small()
    prepared = quietly(fxquant.auto_prepare, model, copy=True)
    assert_exact_when_disabled(model, prepared, [(images(),), (images(2, 5),)])


def test_patterns_are_imported_without_reading_bytecode():
    script = """
import warnings, torch
import fxquant
from fxquant.trace import instructions

instructions.NEWEST_PYTHON, instructions.dis = (3, 10), None
warnings.simplefilter("error", fxquant.FallbackWarning)
import fxquant_patterns

@fxquant.fusion
def gate(x: torch.Tensor):
    a, b = x.chunk(2, 1)
    return a * b.sigmoid()

with warnings.catch_warnings(record=True, action="always") as caught:
    fxquant.auto_prepare(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()))
print([w.category for w in caught].count(fxquant.FallbackWarning))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "1", done.stderr
