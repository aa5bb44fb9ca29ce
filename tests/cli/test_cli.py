import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from fxquant.cli.main import main

SOURCE = """
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(3)))
        self.add_module("[bold]x\\x1b[31m", nn.Conv2d(3, width, 1))

    def forward(self, x):
        y = F.interpolate(self.blocks(x), scale_factor=2, mode="bilinear")
        return list(self.children())[1](y)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SOURCE)

    def run(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_table_has_reasons_and_lines_and_collapses_repeats(run):
    status, out, _ = run("net.py:Net", "--input", "1x3x8x8")
    line = next(line for line in out.splitlines() if line.startswith("interpolate"))
    assert (
        status == 0
        and line.split()[2] == "float"
        and "bilinear resize" in line
        and "net.py:12" in line
    )
    assert "blocks.* x3" in out and "[bold]x\\x1b[31m" in out and "\x1b" not in out
    assert "blocks.2" in run("net.py:Net", "--all")[1]


@pytest.mark.parametrize(
    "shape",
    [
        "1x3x8x8",
        "1,3,8,8",
        "(1, 3, 8, 8)",
        "[1,3,8,8]:float32",
        "1 3 8 8",
        "x=1X3X8X8",
        "f32[1,3,8,8]",
    ],
)
def test_shapes_in_each_spelling(run, shape):
    summary = json.loads(run("net.py:Net", "--arg", "width=2", "--input", shape, "--json")[1])[
        "summary"
    ]
    assert summary["macs"] == 3 * 9 * 64 + 6 * 256


def test_each_source_of_models(run, tmp_path):
    import transformers

    transformers.GPT2Config(
        n_embd=8, n_layer=1, n_head=1, vocab_size=9, architectures=["GPT2LMHeadModel"]
    ).save_pretrained(tmp_path / "gpt")
    for name, *arguments in [
        ("SqueezeNet", "torchvision:squeezenet1_1"),
        ("EfficientNet", "timm:test_efficientnet"),
        ("GPT2LMHeadModel", "hf:gpt", "--input", "1x4:int64"),
        ("Linear", "torch.nn:Linear", "--arg", "in_features=2", "--arg", "out_features=2"),
    ]:
        summary = json.loads(run(*arguments, "--json")[1])["summary"]
        assert (summary["model"], summary["int8_weight_share"]) == (name, 1)


def test_weights_load_and_pickles_need_the_flag(run):
    torch.save(model := nn.Sequential(nn.Linear(2, 3)), "whole.pt")
    torch.save({"state_dict": {f"module.{k}": v for k, v in model[0].state_dict().items()}}, "w.pt")
    linear = "torch.nn:Linear", "--arg", "in_features=2", "--arg"
    assert run(*linear, "out_features=3", "--weights", "w.pt")[0] == 0
    assert "size mismatch" in run(*linear, "out_features=4", "--weights", "w.pt")[2]
    assert "not a plain state_dict" in run(*linear, "out_features=3", "--weights", "whole.pt")[2]
    assert "--allow-pickle" in run("whole.pt")[2]
    assert run("whole.pt", "--allow-pickle")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("torchvision:resnet81", "'resnet18'"),
        ("torchvison:resnet18", "'torchvision'"),
        ("net.py:Nett", "'Net'"),
        ("nett.py:Net", "'net.py'"),
        ("net.py", "net.py:Net"),
        ("net.py:Net --imput 1", "'--input'"),
        ("net.py:Net --input 1x3x", "not a shape"),
        ("net.py:Net --input 1x3:flaot", "'float'"),
        ("net.py:Net --input 1x5x8x8", "rejects"),
        ("net.py:Net --input 1x3x224224x224224", "more than 268,435,456 values"),
        ("net.py:Net --input 1x1" + "x1" * 15, "more than 16 axes"),
        pytest.param("net.py:Net --input " + "9" * 5000, "over 200 characters", id="digits"),
        ("net.py:Net --arg depth=2", "depth"),
        ("net.py:Net --target x68", "'x86'"),
        ("net.py:Net --config none.toml", "none.toml"),
        ("net.py:Net --patterns net.py", "defines no pattern"),
        ("net.py:Net --fail-under lots", "percentage"),
        ("net.py:Net --benchmark", "--input"),
        ("", "name a MODEL"),
    ],
)
def test_a_typo_exits_2_with_a_suggestion(run, arguments, message):
    status, _, error = run(*arguments.split())
    assert status == 2 and message in error and "Traceback" not in error


def test_fail_under_gates(run, tmp_path):
    (tmp_path / "c.toml").write_text('keep_float = ["blocks"]')
    arguments = "net.py:Net", "--input", "1x3x8x8", "--config", "c.toml", "--fail-under"
    assert (run(*arguments, "60")[0], run(*arguments, "95%")[0]) == (0, 1)


def test_targets_side_by_side(run):
    out = run("torchvision:resnet18", "--target", "onnxruntime", "--target", "x86")[1]
    assert any(
        "add_act" in line and "residual" in line and line.startswith("layer")
        for line in out.splitlines()
    )


def test_lists_need_no_model(run, tmp_path):
    (tmp_path / "p.py").write_text(
        "import fxquant, torch\nrule = fxquant.rule(torch.nn.GLU, 'float')"
    )
    ops = {row["op"]: row for row in json.loads(run("--list-ops", "--json")[1])}
    assert (ops["hardswish"]["onnxruntime"], ops["hardswish"]["xnnpack"]) == ("integer", "float")
    out = run("--list-patterns", "--patterns", "p.py")[1]
    assert "conv_bn_act" in out and "Treat GLU as float" in out


def test_profile_and_benchmark(run):
    data = json.loads(
        run(
            "net.py:Net",
            "--input",
            "2x3x8x8",
            "--target",
            "reference",
            "--profile",
            "--benchmark",
            "--json",
        )[1]
    )
    assert {row["layer"] for row in data["profile"]["rows"]} >= {"blocks.0", "blocks.2"}
    timing = data["benchmark"]
    assert ("slower" in timing["verdict"]) == bool(timing["rows"]) == (timing["speed_up"] < 1)


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "fxquant.cli.main", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--fail-under" in result.stdout and " torch" not in result.stderr


def test_check_export_gates_on_what_the_runtime_executes(run, tmp_path):
    (tmp_path / "up.py").write_text("import torch\nup = torch.nn.ConvTranspose1d(4, 4, 3)")
    (tmp_path / "boastful.toml").write_text('extends = "onnxruntime"\nops.conv_transpose1d = {}')
    command = ["up.py:up", "--target", "boastful.toml", "--fail-under", "50"]
    assert run(*command, "--input", "1x4x8")[0] == 0
    status, out, err = run(*command, "--input", "1x4x8", "--check-export")
    assert status == 1 and "1 ConvTranspose" in out and "0.0% of the executed" in err
    assert run(*command, "--check-export")[0] == 2
