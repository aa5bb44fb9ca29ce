"""A line that the trace cannot decide costs the forward nothing else."""

import contextlib
import copy
import io
import itertools
import linecache
import math
import pickle
import random
import textwrap
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.checks import run_onnx, sqnr
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxquant

FORWARD = """
def forward(self, x):
    x = F.relu(self.norm(self.first(x)))
    skip = x
{}
    y = F.relu(self.bn(self.conv(x)) + skip)
    return self.last(torch.cat((skip, y), 1))
"""
# These are no break at all.
IDIOMS = {
    "size branch": "if x.shape[-1] % 2:\n    x = x.flip(2)",
    "size branch with layers": "x = self.a(x) + x if x.size(2) > 7 else self.b(x) * x",
    "elif": "if len(x) == 1:\n    x = -x\nelif len(x) == 3 and x.size(2) < 8:\n    x = x * 2",
    "early return": "if len(x) == 1:\n    return self.last(torch.cat((x, x), 1))",
    "not and or": "x = x * (not x.size(2) % 2 or 3)",
    "in": "if x.size(2) in (7, 9) or x.dim() not in [4]:\n    x = x.flip(3)",
    "shapes compared": "if list(x.shape[2:]) != [8, 8]:\n    x = x + 1",
    "dtype": "if x.dtype != torch.float64:\n    x = x.double().float()",
    "len and int": "x = x.view(len(x), int(x.shape[1]), *x.shape[2:])",
    "starred sizes": "*lead, w = x.shape\nx = x.reshape(*lead, 1, w).reshape((*lead, -1))",
    "edited sizes": "s = list(x.size())\ns[1] = -1\ns.append(1)\nx = x.view(s)[..., 0]",
    "ones by rank": "s = [1, -1] + [1] * (x.dim() - 2)\nx = x * self.gain.view(*s)",
    "listed chunks": "x = torch.cat(list(x.chunk(2, 1))[::-1], 1)",
    "fewer chunks": "parts = list(x.chunk(3, 0))\nx = torch.cat(parts[::-1]) * len(parts)",
    "extended chunks": "y = list(x.chunk(2, 1))\ny.extend(m(y[-1]) for m in self.halves)\n"
    "x = self.join(torch.cat(y, 1))",
    "summed chunks": "x = sum(x.split(2, 1)).repeat(1, 2, 1, 1)",
    "zipped chunks": "x = torch.cat([m(c) for m, c in zip(self.halves, x.chunk(2, 1))], 1)",
    "counted chunks": "x = torch.cat([self.halves[i](c) for i, c in enumerate(x.chunk(2, 1))], 1)",
    "loop over an axis": "x = torch.stack([x[:, :, i] * i for i in range(x.size(2))], 2)",
    "loop over rows": "rows = []\nfor row in x:\n    rows.append(row - row.mean())\n"
    "x = torch.stack(rows)",
    "recurrence": "h = None\nfor _ in range(len(x)):\n    h = self.a(x if h is None else h + x)\n"
    "x = h",
    "loop with exits": "for i in range(x.size(2)):\n    if i == 1:\n        continue\n"
    "    if i > len(x):\n        break\n    x = x * 1.1\nelse:\n    x = -x",
    "while": "n = x.size(2)\nwhile n > 2:\n    x, n = x.roll(n, 3), n // 2",
    "generator": "x = x * max(s for s in x.shape) / sum(s for s in x.shape)",
    "any": "if any(x.size(d) % 2 for d in (2, 3)) and all(s > 2 for s in x.shape):\n    x = -x",
    "numpy on sizes": "x = x / np.sqrt(x.size(2)) * int(np.ceil(np.prod(x.shape[2:]) / 50))",
    "math on values": "x = x / math.sqrt(1 + float(x.detach().mean()))",
    "custom function": "x = Halved.apply(x)",
    "scripted function": "x = doubled(x)",
    "empty part": "x = torch.cat((x, self.a(x)[:, 4:].sin()), 1)",
    "try": "try:\n    x = x.view(len(x), 4, 8, 8) + 1\nexcept RuntimeError:\n    x = x * 2",
    "try and finally": "try:\n    x = self.a(x)\nfinally:\n    self.calls += 1",
    "except and finally": "try:\n    x = x + torch.ones(8)\nexcept RuntimeError:\n    x = -x\n"
    "finally:\n    self.calls += 1",
    "return in try": "try:\n    if len(x) == 1:\n        return x\n    x = x + torch.ones(8)\n"
    "except RuntimeError:\n    x = -x",
    "return in with": "with torch.autocast('cpu', enabled=False):\n    if len(x) == 1:\n"
    "        return x\n    x = self.a(x)",
    "picked list": "o = {True: [x], False: [x]}\no[x.size(2) > 7].append(-x / 2)\nx = sum(o[True])",
    "picked dict": "o = [{'h': x}, {'h': x}]\nfor t in range(len(x)):\n    o[t % 2]['h'] = x * t\n"
    "x = x + o[1]['h']",
    "picked state": "self.nested[len(x) % 2].append(1)\nx = x * (1 + len(self.nested[0]) % 2)",
    "chosen state": "(self.history if len(x) % 2 else []).append(1)\n"
    "x = x * (1 + len(self.history) % 2)",
    "second name": "self.table['size 8'] = len(x) / 4\nx = x * self.same_table['size 8']",
    "array": "m = np.ones(4, 'f')\nm[: len(x) - 1] = 0.5\nx = x * torch.tensor(m)[:, None, None]",
    "array by function": "m = np.ones((4, 4), 'f')\nnp.fill_diagonal(m, len(x))\n"
    "x = x * torch.tensor(m[0])[:, None, None]",
    "no_grad": "with torch.no_grad():\n    scale = self.a(x).abs().mean()\nx = self.b(x) / scale",
    "no_grad decorator": "x = x - centre(x)",
    "autocast": "with torch.autocast('cpu', enabled=False):\n    x = self.a(x.float())",
    "own context": "with Counting(self):\n    x = x * self.calls",
    "suppress": "with contextlib.suppress(RuntimeError):\n    x = x + torch.ones(8)",
    "counter": "self.calls += 1\nx = x * (1 + self.calls % 2)",
    "cache": "if self.cache is None or self.cache.shape != x.shape:\n"
    "    self.cache = torch.ones_like(x)\nx = x * self.cache",
    "history": "self.history.append(len(x))\nx = x * len(self.history) / sum(self.history)",
    "lazy attribute": "if not hasattr(self, 'size'):\n    self.size = x.size(2)\n"
    "x = x * self.size / 8",
    "flag on a tensor": "ones = torch.ones_like(x)\nones.requires_grad = False\nx = x * ones",
    "text": "x = x * self.table[f'size {x.size(2)}']",
    "type": "if type(x) is not torch.Tensor or hasattr(x, 'nothing'):\n    x = None",
}
BREAKS = {
    "value branch": ("if x.mean() > 0.4:\n    x = self.a(x) + x", "branches on a tensor's value"),
    "value loop": ("while x.max() > 2:\n    x = x / 2", "branches on a tensor's value"),
    "print": ("print(f'{x.shape}', end='')", "prints"),
    "random": ("x = x * (1 + random.random() / 100)", "draws random numbers"),
    "seed": ("torch.manual_seed(0)", "calls torch.manual_seed"),
    "shuffle": ("i = np.arange(4)\nrandom.shuffle(i)\nx = x[:, i]", "draws random numbers"),
    "picked owner": (
        "(self.a, self.b)[len(x) % 2].k = len(x)\nx = x * getattr(self.a, 'k', 1)",
        "needs",
    ),
    "numpy random": ("if np.random.rand() < 2:\n    x = -x", "draws random numbers"),
    "numpy": ("x = x * float(np.tanh(x.detach().numpy()).max())", "needs"),
    "checkpoint": ("x = checkpoint(self.a, x, use_reentrant=False)", "checkpointing"),
    "checkpointed closure": (
        "x = checkpoint(lambda t, k=2: self.a(t) * k + skip, x, use_reentrant=False)",
        "checkpointing",
    ),
    "chosen layer": ("x = (self.a if len(x) % 2 else self.b)(x)", "known only at run time"),
}


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient / 2)


class Counting:
    def __init__(self, model):
        self.model = model

    def __enter__(self):
        self.model.calls += 2

    def __exit__(self, *error):
        self.model.calls -= 2


with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated, and gone in 2.16

    @getattr(torch.jit, "script", lambda function: function)
    def doubled(x):
        return x * 2


@torch.no_grad()
def centre(x):
    return x.mean()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.a, self.b, self.last, self.join = (nn.Conv2d(n, 4, 1) for n in (4, 4, 8, 8))
        self.halves = nn.ModuleList(nn.Conv2d(2, 2, 1) for _ in range(2))
        self.gain = nn.Parameter(torch.rand(4))
        self.calls, self.cache, self.history = 1, None, []
        self.table = self.same_table = {"size 8": 1.0, "size 7": 0.5}
        self.nested = [[], []]


def block_with(name, line):
    """The line stands in the forward itself."""
    source, file = FORWARD.format(textwrap.indent(line, "    ")), f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    made = {}
    scope = globals() | {"math": math, "np": np, "F": F, "checkpoint": checkpoint}
    exec(compile(source, file, "exec"), scope, made)
    cls = type(f"Block with {name}", (Block,), made)
    globals()[cls.__name__] = cls  # for pickle
    torch.manual_seed(0)
    return cls().eval()


def batches():
    generator = torch.Generator().manual_seed(1)
    shapes = (4, 3, 8, 8), (3, 3, 7, 7), (1, 3, 8, 8), (2, 3, 7, 7)
    return [torch.randn(shape, generator=generator) * (1 + i) for i, shape in enumerate(shapes)]


def outcome(model, x):
    random.seed(0)
    model.zero_grad()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        y = model(x)
    y.sin().sum().backward()
    own = {name: value for name, value in model.state_dict().items() if "fxquant" not in name}
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    return (y, gradients, own), (printed.getvalue(), model.calls, model.history)


@pytest.mark.parametrize("name", [*IDIOMS, *BREAKS])
def test_a_hard_line_costs_only_itself(name):
    line, reason = BREAKS.get(name) or (IDIOMS[name], None)
    model = block_with(name, line)
    prepared = fxquant.auto_prepare(copy.deepcopy(model))
    with fxquant.disabled(prepared):
        for is_training in (False, True):
            for x in batches():
                got, wanted = (outcome(m.train(is_training), x) for m in (prepared, model))
                torch.testing.assert_close(got[0], wanted[0])
                assert got[1] == wanted[1]
    (variant,) = (v for v in prepared.forward.variants if v.guards.fit_model())
    assert variant.program and len(prepared.forward.variants) <= 2, "its guards hold"

    fxquant.calibrate(prepared.eval(), batches(), check_accuracy=False)
    report = fxquant.inspect(prepared)
    quantized = [op.op for op in report.ops if op.status == "quantized"]
    assert {"add", "cat"} <= set(quantized) and quantized.count("batch_norm") >= 2
    breaks = [each for f in report.summary["python_forwards"] for each in f["breaks"]]
    place = f"<{name}>:{6 if name == 'shuffle' else 5}"
    assert [each["source"] for each in breaks] == [place] * bool(reason)
    assert all(reason in each["reason"] and each["cost"] for each in breaks)

    converted = pickle.loads(pickle.dumps(fxquant.convert(prepared)))
    converted.calls, converted.history = prepared.calls, list(prepared.history)
    converted.nested = copy.deepcopy(prepared.nested)
    for x in batches():
        results = []
        for each in (prepared, converted):
            random.seed(0)
            results.append(each(x))
        assert sqnr(*results) > 35


@pytest.mark.parametrize(
    "line",
    [
        "x = torch.cat([part * k for part, k in zip(x.split(1), itertools.repeat(2))])",
        "z = x.relu_() if len(x) > 1 else -x\nx = z * (1 + (z is x))",
        "m = np.ones(4, 'f')\nm[1:][: len(x) - 1] = 0\nx = x * torch.tensor(m)[:, None, None]",
    ],
)
@torch.no_grad()
def test_what_no_graph_can_follow_stays_python(line):
    model = block_with("no graph", line)
    prepared = fxquant.auto_prepare(model)
    with fxquant.disabled(prepared):
        assert all(torch.equal(prepared(x), model(x)) for x in batches())
    assert fxquant.inspect(prepared).summary["python_forwards"]


def calibrated_block(name, data):
    prepared = fxquant.auto_prepare(block_with(name, IDIOMS[name]))
    fxquant.calibrate(prepared, data, check_accuracy=False)
    return prepared


@pytest.mark.parametrize(
    "name", ["size branch with layers", "extended chunks", "recurrence", "try"]
)
@torch.no_grad()
def test_arms_and_loops_run_in_integers(name, tmp_path):
    prepared = calibrated_block(name, batches())
    converted, x = fxquant.convert(prepared), batches()[0]
    fxquant.export(converted, tmp_path / "m.onnx", x)
    outputs, ops = run_onnx(tmp_path / "m.onnx", x)
    assert sqnr(prepared(x), outputs) > 30 and "Conv" not in ops
    assert {"QLinearAdd", "QLinearConcat"} <= set(ops)

    prepared = fxquant.auto_prepare(block_with(name, IDIOMS[name]), target="x86")
    fxquant.calibrate(prepared, batches(), check_accuracy=False)
    lowered = fxquant.lower(fxquant.convert(prepared), x)
    assert all(sqnr(prepared(x), lowered(x)) > 25 for x in batches())


@torch.no_grad()
def test_an_arm_without_data_is_named_and_still_computes():
    name, (seen, unseen, *_) = "size branch with layers", batches()
    prepared = calibrated_block(name, [seen, unseen.repeat(1, 1, 2, 2)])
    with pytest.warns(fxquant.FallbackWarning, match=r"saw no data.*\bb\b"):
        converted = fxquant.convert(prepared)
    assert sqnr(prepared(seen), converted(seen)) > 50
    with pytest.warns(fxquant.FallbackWarning, match="calibrat"):
        assert sqnr(block_with(name, IDIOMS[name])(unseen), converted(unseen)) > 15


def test_an_axis_that_picks_an_arm_cannot_be_free(tmp_path):
    converted = fxquant.convert(calibrated_block("size branch", batches()))
    with pytest.raises(fxquant.Error, match="<size branch>:5"):
        fxquant.export(converted, tmp_path / "m.onnx", batches()[0], dynamic_size=True)


def test_len_int_and_max_leave_an_axis_free(tmp_path):
    line = (
        "x = x.reshape(len(x), int(x.size(1)), -1, max(x.size(3), 1))\n"
        "x = x * (min(x.size(2), 8) * -(-x.size(3) // 4) / float(x.size(2)) ** 0.5)"
    )
    prepared = fxquant.auto_prepare(block_with("sizes", line))
    fxquant.calibrate(prepared, batches(), check_accuracy=False)
    (x, other, *_), options = batches(), {"dynamic_batch": True, "dynamic_size": True}
    fxquant.export(fxquant.convert(prepared), tmp_path / "m.onnx", x, **options)
    assert sqnr(prepared(other), run_onnx(tmp_path / "m.onnx", other)[0]) > 30


class Starred(Block):
    def forward(self, *inputs):
        x = self.first(*inputs[:1])
        return self.last(torch.cat((x, self.a(x) + self.b(*(x, *inputs[2:]))), 1)) * len(inputs)


class Decorated(Block):
    @torch.autocast("cpu", enabled=False)
    @torch.no_grad()
    def forward(self, x, gain=2):
        x = self.first(x)
        return self.last(torch.cat((x, self.a(x) + x), 1)) * gain


class Optional(nn.Conv2d):
    def forward(self, x, gain=1):
        return super().forward(x) * gain


class Delegating(Block):
    def __init__(self):
        super().__init__()
        self.inner = Optional(3, 4, 1)

    def forward(self, *args, **kwargs):
        x = self.a(self.inner(*args, **kwargs))
        return self.last(torch.cat((x, self.b(x) + x), 1))


@pytest.mark.parametrize("cls", [Starred, Decorated, Delegating])
def test_starred_and_decorated_forwards_are_graphs(cls):
    model, x = cls().eval(), batches()[0]
    prepared = fxquant.auto_prepare(model)
    report = fxquant.inspect(prepared)
    assert not report.summary["python_forwards"]
    assert {"add", "cat"} <= {op.op for op in report.ops if op.status == "quantized"}
    assert all(op.integer_kernel for op in report.ops if op.op == "conv2d")
    with fxquant.disabled(prepared):
        for args in ((x,), (x, 3)):
            got, wanted = prepared(*args), model(*args)
            assert torch.equal(got, wanted) and got.requires_grad == wanted.requires_grad


class Choosy(Block):
    def forward(self, x, a=None, b=None, c=None, d=None):
        for each in (a, b, c, d):
            x = x if each is None else x.roll(1, 2)
        return self.first(x)


def test_a_converted_model_has_a_graph_for_each_mix_of_four_optional_arguments():
    model, x = Choosy().eval(), batches()[0]
    fxquant.calibrate(prepared := fxquant.auto_prepare(model), [x])
    converted = fxquant.convert(prepared)
    for options in itertools.product((None, x), repeat=4):
        assert sqnr(model(x, *options), converted(x, *options)) > 30


class Demanding(Block):
    def forward(self, images, targets=None):
        if not isinstance(images, list):
            raise AssertionError
        if self.training and targets is None:
            raise ValueError("no targets")
        x = self.first(images[0])
        y = self.last(torch.cat((x, self.a(x) + x), 1))
        return (y - targets).abs().mean() if self.training else y


def test_a_forward_that_rejects_the_plain_call_is_a_graph_for_the_others():
    model, x = Demanding(), batches()[0]
    prepared = fxquant.auto_prepare(model)
    with pytest.raises(ValueError, match="no targets"):
        prepared([x])
    prepared([x], 1.0).backward()
    with pytest.raises(AssertionError):
        prepared.eval()(x)
    assert not fxquant.inspect(fxquant.auto_prepare(model, ([x], 1.0))).summary["python_forwards"]
    assert "cat" in {op.op for op in fxquant.inspect(prepared).ops if op.status == "quantized"}
    converted = pickle.loads(pickle.dumps(fxquant.convert(prepared)))
    assert sqnr(prepared([x]), converted([x])) > 50


class Talkative(Block):
    def forward(self, x, is_verbose=False):
        if is_verbose:
            print(end="")
        return self.first(x)


def test_a_break_of_an_unusual_call_is_listed_once_that_call_is_made():
    def listed(prepared, example=None):
        return len(fxquant.inspect(prepared, example).summary["python_forwards"])

    model, x = Talkative().eval(), batches()[0]
    prepared = fxquant.auto_prepare(model, x)
    assert [listed(prepared), listed(prepared, (x, True))] == [0, 1]
    assert listed(fxquant.auto_prepare(model, (x, True))) == 1
    fxquant.calibrate(prepared, [x], lambda net, batch: net(batch, True))
    assert listed(prepared) == 1
