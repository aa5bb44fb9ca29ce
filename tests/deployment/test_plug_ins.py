"""A back end in a distribution of its own, installed with pip. It uses public names alone."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.checks import install

PROJECT = """
[project]
name = "acme-backend"
version = "1"
[project.entry-points."fxquant.backends"]
acme = "acme_backend:Acme"
"""
BACKEND = """
import fxquant
import torch

class Acme(fxquant.Backend):
    suffixes = (".pt2",)
    options = {"gain": 1, "note": ""}
    extra = "runtime"

    def write(self, job, path):
        if job.options["note"] == "import":
            import acme_runtime
        if job.options["note"]:
            path.with_suffix(".txt").write_text(f"{job.options['note']} {job.input_names}")
        torch.export.save(job.capture(), path)
        module = torch.export.load(path).module()
        return lambda inputs: [job.options["gain"] * y for y in module(*inputs)]
"""
PROGRAM = """
import pathlib, pytest, torch, fxquant

def converted(target):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    fxquant.calibrate(prepared := fxquant.auto_prepare(model, target=target), [x])
    return fxquant.convert(prepared)

def refuses(message, model, path="m.pt2", error=fxquant.ExportError, **options):
    with pytest.raises(error, match=message):
        fxquant.export(model, path, x, **options)

x, other = torch.randn(2, 16, 4)
ours = converted("onnxruntime")
"""
WORKS = """
model = converted(fxquant.Target.named("reference").extend("chip", runtime="acme"))
fxquant.export(model, "m.pt2", x, note="hello")
assert pathlib.Path("m.txt").read_text() == "hello ['input']"
for deployed in (torch.export.load("m.pt2").module()(other)[0], fxquant.lower(model, x)(other)):
    torch.testing.assert_close(deployed, model(other))
fxquant.export(model, "m.json", x)  # a portable format of another back end

refuses("differs from the converted model", model, gain=2)
refuses("would replace m.txt", model, note="again")
refuses("do not take the option dynamic_batch.*export to .onnx", model, dynamic_batch=True)
refuses("option gian. Did you mean 'gain'", model, gian=2)
refuses("a target that has runtime='acme'", ours)
advice = r"acme_runtime.*'acme-backend\\[runtime\\]'"
refuses(advice, model, error=fxquant.MissingExtraError, note="import")
with pytest.raises(fxquant.ConfigError, match="acme cannot round 'floor'"):
    fxquant.Target("chip", runtime="acme", rounding="floor")
"""
IS_BROKEN = """
fxquant.export(ours, "m.pt", x)
refuses("back end 'acme' of the package acme-backend is broken", ours)
"""


@pytest.fixture
def run(tmp_path):
    site = install(tmp_path, {"pyproject.toml": PROJECT, "acme_backend.py": BACKEND})
    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-B", "-c"]
    return site, lambda steps: subprocess.run(
        [*command, PROGRAM + steps], env=environment, cwd=tmp_path, check=True
    )


def test_it_exports_lowers_and_is_checked_like_ours(run):
    run[1](WORKS)


@pytest.mark.parametrize("source", ["import nowhere_to_be_found", "class Acme: pass"])
def test_a_broken_one_is_named_and_spares_the_others(source, run):
    (run[0] / "acme_backend.py").write_text(source)
    run[1](IS_BROKEN)


@pytest.mark.parametrize(("given", "wanted"), [(None, "1 1"), ("0", "0 0")])
def test_runtimes_are_told_not_to_report_unless_the_user_asks(given, wanted):
    names = ["ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"]
    environment = {name: value for name, value in os.environ.items() if name not in names}
    environment |= dict.fromkeys(names, given) if given else {}
    program = (
        "import os, sys, fxquant.backends.onnx, fxquant.backends.openvino;"
        "assert not {'onnxruntime', 'openvino'} & set(sys.modules);"
        f"print(*map(os.environ.get, {names}))"
    )
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, env=environment, text=True).strip() == wanted


def test_the_manuals_back_end_works(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "backends.md").read_text()
    source, entry, usage = re.findall(r"^```(?:py|ini)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    project = f'[project]\nname = "acme"\nversion = "1"\n{entry}'
    files = {"pyproject.toml": project, "acme_fxquant.py": f"import fxquant, torch\n{source}"}
    environment = os.environ | {"PYTHONPATH": str(install(tmp_path, files))}
    program = f"{PROGRAM}\nmodel, loader, example = torch.nn.Linear(4, 2), [x], x\n{usage}"
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=tmp_path, check=True)
    assert (tmp_path / "model.pt2").exists()
