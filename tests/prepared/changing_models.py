"""The state machine's models, and what users change in and around them."""

import functools
import math
import random
import types

import torch
import torch.nn.functional as F
from support.checks import stay_python
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

WIDTH = 8
GAIN = 1.0
SCHEDULE = [1.0]
NESTED = {"model": {"t": 1.0}}
SETTINGS = types.ModuleType("settings")
LOG = []  # forwards and hooks write here
BENDS = {1.0: torch.tanh, 0.5: torch.sin, 2.0: F.softsign}
VALUES = tuple(BENDS)  # the first is each setting's default
bend = torch.tanh


def _closure():
    level = 1.0

    def read(tuner, y):
        return y * level

    def write(value):
        nonlocal level
        level = value

    return read, write


_read_closure, _write_closure = _closure()


class Constants:
    t = 1.0


def _log(tuner, y):
    LOG.append("forward")
    return y


def _count(tuner, y):
    tuner.calls += 1
    return y * (1 + tuner.calls % 2)


def _with_default(y, factor=1.0):
    return y * factor


READS = {
    "global": lambda m, y: y * GAIN,
    "global function": lambda m, y: bend(y),
    "class": lambda m, y: y / Constants.t,
    "own class": lambda m, y: y * m.inherited,
    "class method": lambda m, y: m.squash(y),
    "list": lambda m, y: y * SCHEDULE[-1] / len(SCHEDULE),
    "nested dict": lambda m, y: y * math.sqrt(NESTED["model"]["t"]),
    "module": lambda m, y: y + SETTINGS.t,
    "closure": _read_closure,
    "default": lambda m, y: _with_default(y),
    "attribute": lambda m, y: y * m.scale,
    "flag": lambda m, y: y + m.inner(y) if m.repeats else y,
    "optional": lambda m, y: y * getattr(m, "extra", 1.0),
    "nested config": lambda m, y: y / m.config.head.t,
    "own list": lambda m, y: y * sum(m.factors),
    "callable": lambda m, y: m.function(y),
    "method": lambda m, y: m.soften(y),
    "child forward": lambda m, y: m.child(y),
    "plain tensor": lambda m, y: y * m.table,
    "log": _log,
    "counter": _count,
    "dice": lambda m, y: y * 2 if m.dice.random() < 0.5 else y,
}
# How to set what is read: outside the model, and in a Tuner.
OUTER = {
    "global": lambda v: globals().update(GAIN=v),
    "global function": lambda v: globals().update(bend=BENDS[v]),
    "class": lambda v: setattr(Constants, "t", v),
    "own class": lambda v: setattr(Tuner, "inherited", v),
    "class method": lambda v: setattr(Tuner, "squash", lambda m, y: BENDS[v](y)),
    "list": lambda v: SCHEDULE.__setitem__(slice(None), [v] * (1 + (v > 1))),
    "nested dict": lambda v: NESTED["model"].update(t=v),
    "module": lambda v: setattr(SETTINGS, "t", v),
    "closure": _write_closure,
    "default": lambda v: setattr(_with_default, "__defaults__", (v,)),
}
INNER = {
    "own class": lambda m, v: setattr(m, "inherited", v),
    "attribute": lambda m, v: setattr(m, "scale", v),
    "flag": lambda m, v: setattr(m, "repeats", v != 1),
    "optional": lambda m, v: vars(m).pop("extra", None) if v == 1 else setattr(m, "extra", v),
    "nested config": lambda m, v: setattr(m.config.head, "t", v),
    "own list": lambda m, v: m.factors.append(v / 4),
    "callable": lambda m, v: setattr(m, "function", functools.partial(F.elu, alpha=v)),
    "method": lambda m, v: setattr(m, "soften", BENDS[v]),
    "child forward": lambda m, v: setattr(m.child, "forward", BENDS[v]),
    "plain tensor": lambda m, v: m.table.fill_(v) if v < 1 else setattr(m, "table", m.table + v),
}


def reset_outer_state():
    LOG.clear()
    for write in OUTER.values():
        write(VALUES[0])


class Tuner(nn.Module):
    """A layer whose forward reads the given things."""

    def __init__(self, reads):
        super().__init__()
        self.reads, self.inner, self.child = reads, nn.Linear(WIDTH, WIDTH), nn.Identity()
        self.scale, self.repeats, self.factors, self.function = 1.0, False, [1.0], F.silu
        self.config = types.SimpleNamespace(head=types.SimpleNamespace(t=1.0))
        self.table, self.calls = torch.ones(WIDTH), 0
        self.dice = random.Random(0) if "dice" in reads else None

    def soften(self, y):
        return y / 2

    def forward(self, x):
        y = self.inner(x)
        for name in self.reads:
            y = READS[name](self, y)
        return y.erf()  # which no target has in integers


class Residual(nn.Module):
    def __init__(self, tuner):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, WIDTH, 3), nn.BatchNorm2d(WIDTH), nn.ReLU())
        self.body, self.drop = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.Dropout(0.1)
        self.tuner, self.head = tuner, nn.Linear(WIDTH, 4)

    def forward(self, x):
        y = self.stem(x)
        y = y + self.drop(self.body(y))
        return self.head(self.tuner(y.mean((2, 3))))


def chain(tuner):
    first = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(inplace=True)
    return nn.Sequential(*first, tuner, nn.Dropout(0.1), nn.Linear(WIDTH, 4))


class Attending(nn.Module):
    """It has tied weights, an optional argument and a dict for a result."""

    def __init__(self, tuner):
        super().__init__()
        self.words, self.tuner = nn.Embedding(16, WIDTH), tuner
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.1, batch_first=True)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16, bias=False)
        self.head.weight = self.words.weight

    def forward(self, ids, keep=None):
        y = self.words(ids)
        if keep is not None:
            y = y * keep
        y = self.norm(y + self.attention(y, y, y)[0])
        return {"logits": self.head(self.tuner(y)), "hidden": y}


class Branching(nn.Module):
    """Its forward stays Python, uses a weight directly, and is checkpointed."""

    def __init__(self, tuner):
        super().__init__()
        self.first, self.act, self.tuner = nn.Linear(WIDTH, WIDTH), nn.ReLU(), tuner
        self.weight = nn.Parameter(torch.randn(4, WIDTH) / 3)

    def forward(self, x):
        stay_python()
        y = self.tuner(self.act(self.first(x)))
        return checkpoint(lambda t: F.linear(t, self.weight).sin(), y, use_reentrant=False)


class Streaming(nn.Module):
    """It keeps state in a buffer."""

    def __init__(self, tuner):
        super().__init__()
        self.cell, self.tuner, self.head = nn.GRU(WIDTH, WIDTH), tuner, nn.Linear(WIDTH, 4)
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, x):
        self.average.lerp_(x.detach().mean(0), 0.5)
        y = self.cell(x - self.average)[0]
        return self.head(self.tuner(y)), y


def _vectors(rows):
    return (torch.randn(rows, WIDTH),)


def _tokens(rows):
    return torch.randint(16, (rows, 5)), *([torch.rand(rows, 5, 1)] if rows % 2 else [])


# How to build each around a Tuner, and its arguments for a batch size.
MODELS = {
    "chain": (chain, _vectors),
    "residual": (Residual, lambda rows: (torch.randn(rows, 3, 6, 6),)),
    "attending": (Attending, _tokens),
    "branching": (Branching, _vectors),
    "streaming": (Streaming, _vectors),
}


def _scale_output(module, args, y):
    return y * 0.5 if isinstance(y, torch.Tensor) else None


def _scale_input(module, args):
    return tuple(x * 0.5 if x.is_floating_point() else x for x in args)


def _watch(module, args, y):
    LOG.append(type(module).__name__)


HOOKS = {
    "output": lambda m: m.register_forward_hook(_scale_output),
    "input": lambda m: m.register_forward_pre_hook(_scale_input),
    "watch": lambda m: m.register_forward_hook(_watch),
}


class Adapted(nn.Module):
    """Wraps a layer, as LoRA does."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.gain = layer, nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return self.layer(x) * self.gain


def _halved(layer, x):
    return F.linear(x, layer.weight, layer.bias) / 2


def _set(name, value):
    return lambda layer: setattr(layer, name, value)


def _renew_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach().flip(0))


# For each class of layer: edits in place, which return nothing, and replacements.
EDITS = {
    nn.Linear: {
        "no bias": _set("bias", None),
        "frozen": lambda m: m.requires_grad_(False) and None,
        "new weight": _renew_weight,
        "pruned": lambda m: prune.l1_unstructured(m, "weight", 0.25) and None,
        "own forward": lambda m: setattr(m, "forward", functools.partial(_halved, m)),
        "fresh": lambda m: nn.Linear(m.in_features, m.out_features),
        "adapted": Adapted,
    },
    nn.Conv2d: {
        "reflecting": _set("padding_mode", "reflect"),
        "new weight": _renew_weight,
        "fresh": lambda m: nn.Conv2d(m.in_channels, m.out_channels, 3, padding=m.padding),
    },
    nn.BatchNorm1d: {"momentum": _set("momentum", 0.5), "removed": lambda m: nn.Identity()},
    nn.BatchNorm2d: {
        "cumulative": _set("momentum", None),
        "eps": _set("eps", 0.1),
        "group norm": lambda m: nn.GroupNorm(2, WIDTH),
    },
    nn.ReLU: {"gelu": lambda m: nn.GELU(), "relu6": lambda m: nn.ReLU6()},
    nn.Dropout: {"rate": _set("p", 0.5)},
    nn.LayerNorm: {"eps": _set("eps", 0.1)},
}

reset_outer_state()
