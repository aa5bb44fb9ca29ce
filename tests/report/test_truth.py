"""What the report says is true, also of the code that stays Python."""

import inspect
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.checks import Net
from torch import nn

import fxquant
from fxquant.ir import advice
from fxquant.ir.reasons import ReasonCode
from fxquant.report import wording

X = torch.randn(2, 8)
IN_PYTHON = fxquant.Config(keep_python=["inner"])


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        x = self.first(x)
        x = self.norm(x)
        x = F.gelu(x)
        return self.last(x)


def line_of(text):
    lines, first = inspect.getsourcelines(Inner.forward)
    return f"{__file__}:{next(first + i for i, line in enumerate(lines) if text in line)}"


def nested():
    return Net(lambda m, x: m.inner(x), inner=Inner())


@pytest.mark.parametrize("config", [None, IN_PYTHON], ids=["graph", "python"])
def test_each_op_has_its_own_line_and_each_island_its_boundary(config):
    report = fxquant.inspect(nested(), X, config=config)
    sources = {row.name: row.source for row in report.ops}
    for name in ("first", "norm", "gelu", "last"):
        assert sources[f"inner.{name}"] == line_of(f"{name}(")
    (island,) = (each for each in report.summary["islands"] if "gelu" in each["ops"])
    assert island["ops"] == ["layer_norm", "gelu"] and island["boundary_elements"] == 2 * 16


def test_a_python_forwards_layers_are_listed_without_an_example():
    sources = {row.name: row.source for row in fxquant.inspect(nested(), config=IN_PYTHON).ops}
    assert sources["inner.norm"] == line_of("norm(") and sources["inner.last"] == line_of("last(")


def test_a_decoder_has_its_norms_its_own_lines_and_its_tied_weight_once():
    config = transformers.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    report = fxquant.inspect(model, torch.randint(100, (1, 8)))
    assert sum(row.op == "layer_norm" for row in report.ops) == 5
    layers = [row for row in report.ops if row.weight or row.op == "layer_norm"]
    assert all("modeling_gpt2" in row.source or "pytorch_utils" in row.source for row in layers)
    assert report.summary["weights"] == sum(p.numel() for p in model.parameters() if p.dim() > 1)
    assert all(row.advice for row in report.ops if row.reason)
    json.dumps(report.to_dict(), allow_nan=False)


def test_each_reason_has_advice():
    assert all(advice.for_op(code).endswith(".") for code in ReasonCode)


def test_float_ops_are_grouped_by_reason_costliest_first():
    model = nn.Sequential(nn.Tanh(), nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8), nn.Tanh())
    first, second = fxquant.inspect(model, X).summary["float_reasons"]
    assert (first["ops"], first["elements"], first["boundary_elements"]) == ({"gelu": 1}, 128, 128)
    assert second["ops"] == {"tanh": 2} and second["advice"] in str(fxquant.inspect(model, X))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"weight_bits": 4}, "int4 weights, int8 activations"),
        ({"activation_bits": 16}, "int8 weights, int16 activations"),
        ({"dynamic_activations": True}, "int8 weights, dynamic int8 activations"),
        (
            {"weight_bits": 4, "group_size": 32, "activation_bits": None},
            "int4 weights in groups of 32, float activations",
        ),
    ],
)
def test_formats_have_their_own_names(settings, name):
    text = str(fxquant.inspect(nn.Sequential(nn.Linear(64, 8)), config=fxquant.Config(**settings)))
    assert f"1 x {name}" in text
    assert ("Weights in int8" in text) == ("dynamic_activations" in settings)


def test_next_follows_the_models_state():
    def last_step():
        return fxquant.inspect(prepared, X).summary["next_steps"][-1]

    prepared = fxquant.auto_prepare(nested())
    assert last_step().startswith("Calibrate")
    fxquant.calibrate(prepared, [X], check_accuracy=False)
    assert last_step().startswith("It has its ranges")
    prepared.inner.last = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 2))
    assert "only_missing=True" in last_step()


def test_no_share_is_rounded_to_all_or_none_and_no_list_is_cut_unsaid():
    shares = [wording.percent(each) for each in (0, 1e-9, 0.9996, 1 - 1e-9, 1)]
    assert shares == ["0.0%", "<0.1%", "99.9%", "99.9%", "100.0%"]
    assert wording.tally(dict.fromkeys("abcdefgh", 1)).endswith("1 f and 2 more")


@pytest.mark.parametrize("place", ["inner.first", "inner", ""])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hooks_work_is_listed_as_float(place, register):
    def hook(module, inputs, *output):
        x = output[0] if output else inputs[0]
        return x + (x[:, :4] @ x.new_ones(4, 1000)).tanh().mean()

    getattr((model := nested()).get_submodule(place), register)(hook)
    report = fxquant.inspect(model, X)
    assert [row.macs for row in report.ops if row.op == "matmul"] == [8000]
    assert report.summary["int8_mac_share"] == 384 / 8384


def test_complex_ops_and_searches_are_listed_and_queries_are_not():
    def body(m, x):
        y = torch.fft.irfft(torch.fft.rfft(m.layer(x)) * 2)
        with torch.inference_mode():
            return y.argmax(1)

    kinds = [row.op for row in fxquant.inspect(Net(body, layer=nn.Linear(8, 8)), X).ops]
    assert kinds == ["linear", "fft_rfft", "mul", "fft_irfft", "argmax"]


def test_a_loop_on_a_value_is_a_break_and_feeds_what_follows():
    def body(m, x):
        for _ in range(int(x.abs().max().item()) + 1):
            x = m.first(x).tanh()
        return m.last(x.exp() if x.shape[0] > 5 else x)

    report = fxquant.inspect(Net(body, first=nn.Linear(8, 8), last=nn.Linear(8, 8)), X)
    rows = {row.name: row for row in report.ops}
    assert "tensor's value" in report.summary["python_forwards"][0]["reason"]
    assert "tanh" in rows["last"].inputs and rows["tanh"].ran and rows["exp"].ran is False


def test_a_dynamic_layers_input_is_a_boundary():
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8))
    report = fxquant.inspect(model, X, config=fxquant.Config(dynamic_activations=True))
    assert [each["boundary_elements"] for each in report.summary["islands"]] == [128]
