"""Random forwards with branches, loops, handlers and state, against Python itself.

``python tests/trace/test_random_programs.py FIRST LAST`` tries more seeds.
"""

import copy
import random
import sys
import textwrap
import warnings

import pytest
import torch
from torch import nn

import fxquant

FORWARD = """
def forward(self, x):
    a, b, n, k = self.first(x), self.second(x), len(x), 1
    items, table, pair = [a], {{"t": b, "c": 0}}, (a, b)
    alias, both = items, [[a], [b]]
    def shifted(t):
        return t + k
{}
    a = a + both[0][-1]
    return self.last(a + b + torch.stack(alias).mean(0) + table["t"] + pair[0]) * (k + table["c"])
"""
VALUES = [
    *("a", "b", "a + b", "a * b.sigmoid()", "self.first(b)", "self.second(a).relu()", "-a"),
    *("items[-1]", "items[0]", "pair[1]", "table['t']", "shifted(a) / 4"),
    "sum(items) / len(items)",
    *("(a if {condition} else b)", "self.third(torch.cat((a, b), 1))", "self.norm(self.first(a))"),
    *("torch.cat(list(a.chunk(3))[::-1])", "self.layers[k % 2](b)", "self.helper(a, n)"),
    "torch.stack([row * 0.5 for row in b])",
    "torch.stack([m(a) for m, _ in zip(self.layers, range(n))]).mean(0)",
]
CONDITIONS = [
    *("n > 2", "n % 2", "k < 2", "not n % 3", "len(items) > 1", "n > 1 and k % 2"),
    "n < 2 or k > 2",
    *("self.training", "self.count % 2", "table['c']", "n in (1, 4)", "x[0, 0] > 0"),
]
SIMPLE = [
    *("a = {value}", "b = {value}", "a, b = b, a", "k += 1", "k = n % 3 + 1", "a += b / 2"),
    *("items.append({value})", "items[0] = {value}", "items += [{value}]", "pair = ({value}, a)"),
    *("table['t'] = {value}", "table['c'] += 1", "self.count += 1", "self.log.append(k)"),
    *("a = a.clone(); a.relu_()", "b = b.clone(); b[0] = 0", "a, b = pair", "k = len(items)"),
    *(
        "both[n % 2].append({value})",
        "a = both[k % 2][-1]",
    ),
    *("self.logs[n % 2].append(k)", "k = len(self.logs[0]) % 2 + 1"),
    *("a = {value}", "b = {value}", "items = list(items)", "b = b + 1; b *= 0.5"),
]
COMPOUND = [
    *("if {condition}:\n{body}", "if {condition}:\n{body}\nelse:\n{body}") * 3,
    *("for i in range(n):\n{loop}", "for i in range(2):\n{loop}", "for row in x:\n{loop}"),
    "for m in self.layers:\n    a = m(a)\n{loop}\nelse:\n{body}",
    "for i, _ in enumerate(x):\n    k = i % 2 + 1\n{loop}",
    "j{depth} = n\nwhile j{depth} > 1:\n    j{depth} -= 2\n{loop}",
    "try:\n    b = b + x.view(2, -1).sum() / 9\nexcept RuntimeError:\n{body}",
    "try:\n{body}\n    x.view(3, -1)\nexcept RuntimeError:\n    k = 2\nelse:\n{body}",
    "try:\n{body}\nfinally:\n    self.count += 1",
    "with torch.no_grad():\n{body}",
    "try:\n    assert {condition}\n{body}\n    x.view(2, -1)\nexcept AssertionError:\n{body}\n"
    "except RuntimeError:\n    k = 2",
    "try:\n{body}\n    x.view(3, -1)\nexcept RuntimeError:\n{body}\nfinally:\n    self.count += 1",
    "try:\n    if {condition}:\n        return self.last(a)\n{body}\n    x.view(2, -1)\n"
    "except RuntimeError:\n    k = 3",
    "if {condition}:\n    return self.last({value})",
]


class Fill(dict):
    def __init__(self, rng, depth, is_in_loop):
        super().__init__(depth=depth)
        self.rng, self.is_in_loop = rng, is_in_loop

    def __missing__(self, key):
        if key in ("value", "condition"):
            return self.rng.choice(VALUES if key == "value" else CONDITIONS).format_map(self)
        return statements(self.rng, self["depth"] + 1, self.is_in_loop or key == "loop")


def statements(rng, depth, is_in_loop):
    exits = ["if {condition}:\n    break", "if {condition}:\n    continue"] * is_in_loop
    lines = []
    for _ in range(rng.randint(1, 2) if depth else 3):
        is_compound = rng.random() < (0.6, 0.35, 0.1, 0)[depth]
        choices = COMPOUND if is_compound else SIMPLE + exits * 2
        lines.append(rng.choice(choices).format_map(Fill(rng, depth, is_in_loop)))
    return textwrap.indent("\n".join(lines), "    ")


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = (nn.Linear(4, 4) for _ in range(3))
        self.third, self.norm = nn.Linear(8, 4), nn.LayerNorm(4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.count, self.log, self.logs = 0, [], [[], []]

    def helper(self, t, n):
        if n == 3:
            return t
        return self.second(t) if n % 2 else t + t


def build(seed):
    source, made = FORWARD.format(statements(random.Random(seed), 0, False)), {}
    exec(compile(source, f"program_{seed}.py", "exec"), globals(), made)
    torch.manual_seed(seed)
    return type("Program", (Base,), made)(), source


def outcome(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    try:
        (gradient,) = torch.autograd.grad(y.sum(), x, allow_unused=True)
    except RuntimeError:  # the program has overwritten what autograd needs
        gradient = "none"
    return y.detach(), gradient, (model.count, list(model.log), str(model.logs))


def check(seed):
    """Returns whether the program is a graph."""
    model, source = build(seed)
    config = fxquant.Config(activation_bits=16, weight_bits=8)
    prepared = fxquant.auto_prepare(copy.deepcopy(model), target="reference", config=config)
    inputs = [torch.randn(rows, 4) for rows in (1, 2, 3, 4, 5, 2, 3)]
    with fxquant.disabled(prepared):
        for is_training in (True, False):
            for x in inputs:
                got, wanted = (outcome(m.train(is_training), x) for m in (prepared, model))
                torch.testing.assert_close(got[0], wanted[0], msg=source, rtol=1e-4, atol=1e-4)
                assert got[2] == wanted[2], source
                if not isinstance(wanted[1], str):
                    torch.testing.assert_close(got[1], wanted[1], msg=source, rtol=1e-4, atol=1e-4)

    def run(net, x):
        if "self.count +=" in source:
            net.count = len(x) // 2
        net.logs = [[], []]
        return net(x)

    # With fine rounding, a stale or misplaced quantized value stands out.
    fxquant.calibrate(prepared, inputs, run, method="minmax", check_accuracy=False)
    with torch.no_grad():
        wanted = torch.cat([run(model, x) for x in inputs])
        for net in (prepared, fxquant.convert(prepared)):
            error = (torch.cat([run(net, x) for x in inputs]) - wanted).norm() / wanted.norm()
            assert error < 0.04, source
    return prepared.forward.refusal is None


@pytest.mark.filterwarnings("ignore:.*(saw no data|runs as Python for this call)")
def test_random_programs_compute_what_python_does():
    assert sum(map(check, range(60))) >= 40


if __name__ == "__main__":
    warnings.simplefilter("error", fxquant.FallbackWarning)
    warnings.filterwarnings("ignore", ".*(saw no data|runs as Python for this call)")
    print(sum(map(check, range(*map(int, sys.argv[1:])))), "graphs")
