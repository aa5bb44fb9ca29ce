"""Each idiom has one verdict on every version of Python, and is exact."""

import sys
import textwrap

import pytest
import torch
from support.checks import quietly
from torch import nn

import fxquant
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.trace.exclusions import TraceExclusions
from fxquant.trace.signature import Signature
from fxquant.trace.tracer import trace

# An idiom is the body of a forward. Unless it returns, the forward returns ``y``.
MODULE = """
import contextlib, types, torch
from torch import nn

LOG, TABLE, COUNT = [0, 0], dict(n=0, m=0), 0
BOX = types.SimpleNamespace(n=0)

def width(t):
    return t.shape[-1]

def size(t):
    return t.shape[0], t.shape[1]

class Maybe(nn.Module):
    def forward(self, x):
        return x if x.shape[0] == 2 else None

def build():
    seen, calls = [0], 0

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.maybe = nn.Linear(4, 4), Maybe()
            self.width, self.on, self.steps, self.absent = 4, True, 0, None

        def forward(self, x, other=None):
            y = self.layer(x)
{body}
            return y

    model = Model()
    return model, lambda m: (LOG, TABLE, COUNT, BOX, seen, calls, m.steps)
"""
# Enough code to put an EXTENDED_ARG before a jump over it, and before a later name.
LONG = "; ".join(f"v{i} = self.width" for i in range(260))

GRAPH = None
IDIOMS = {
    GRAPH: {
        "assert": "assert x.dim() == 2",
        "assert_with_message": "assert x.shape[1] == self.width, f'got {x.shape}'",
        "assert_not": "assert not x.shape[0] > 4",
        "assert_and": "assert x.dim() == 2 and x.shape[0] < 5",
        "assert_chain": "assert 1 < x.shape[0] <= 4",
        "assert_chain_of_equals": "assert x.shape[1] == y.shape[1] == 4",
        "assert_truth": "assert x.shape[0] - 5",
        "assert_shape_is_tuple": "assert x.shape[1:] == (4,)",
        "assert_helper": "assert width(x) == self.width",
        "assert_items": "sizes = [x.shape, y.shape]\nassert sizes[0] == sizes[1]",
        "assert_in_loop": "for t in (x, y):\n    assert t.shape[0] != 5",
        "raise_if_unequal": "if x.dim() != 2:\n    raise ValueError('rank')",
        "raise_if_equal": "if x.shape[0] == 5:\n    raise ValueError",
        "raise_if_equals_attribute": "if x.shape[0] == self.width:\n    raise ValueError",
        "raise_if_helper_equals": "if width(x.T) == self.width:\n    raise ValueError",
        "raise_if_helper_equals_global": "if width(x[:, 1:]) == COUNT:\n    raise ValueError",
        "assert_device": "assert (lambda: x.device.type)() == 'cpu'",
        "raise_if_local_equals": "n, _ = x.shape\nif n == self.width:\n    raise ValueError",
        "raise_if_shape_is_tuple": "if x.shape == (5, 4):\n    raise ValueError",
        "raise_if_or": "if x.dim() != 2 or x.shape[0] > 4:\n    raise ValueError",
        "raise_in_else": "if x.shape[0] < 5:\n    y = -y\nelse:\n    raise ValueError",
        "raise_after_long_jump": f"if x.shape[0] < 5:\n    {LONG}\nelse:\n    raise ValueError",
        "raise_with_comprehension": "if x.shape[0] > 4:\n"
        "    raise ValueError([n for n in x.shape])",
        "raise_with_generator": "if x.shape[0] > 4:\n"
        "    raise ValueError(tuple(n for n in x.shape))",
        "is_none": "if other is None:\n    y = -y",
        "is_not_none": "y = y + other if other is not None else y",
        "none_is": "if None is other:\n    y = -y",
        "none_as_value": "missing = other is None\ny = y * (2 if missing else 3)",
        "none_beside_a_local": "pair = (y, other is None)\ny = pair[0] * (2 + pair[1])",
        "none_after_store": "t = other; y = -y if t is None else y + t",
        "none_after_two_stores": "s, t = y, other; y = -s if t is None else s + t",
        "none_after_many_locals": f"{LONG}\nt = other; y = -y if t is None else y + t",
        "none_maybe_unbound": "if self.on:\n    t = other\nif t is None:\n    y = -y",
        "none_of_either": "if (other if self.on else y) is None:\n    y = -y",
        "none_in_while": "while other is None:\n    other = -y\ny = y + 2 * other",
        "none_in_loop": "for t in (x, other):\n    if t is not None:\n        y = y + t",
        "none_in_one_line_loop": "for t in (other, x): y = -y if t is None else y + t",
        "none_in_list": "y = sum([t for t in (y, other) if t is not None])",
        "none_first_in_list": "y = sum([t for t in (other, y) if t is not None])",
        "none_in_element": "y = sum([1 if t is None else t for t in (other, y)])",
        "none_in_long_list": "y = sum([\n    t\n    for t in (other, y)\n    if t is not None\n])",
        "none_in_nested_list": "y = sum([sum([t for t in (other, s) if t is not None]) "
        "for s in (x, y)])",
        "none_in_dict": "d = {k: t for k, t in enumerate((other, y)) if t is not None}\n"
        "y = sum(d.values())",
        "none_in_generator": "y = sum(t for t in (other, y) if t is not None)",
        "none_in_any": "if any(t is None for t in (x, other)):\n    y = -y",
        "none_in_all": "if all(t is not None for t in (other, x)):\n    y = -y",
        "none_in_lambda": "y = (lambda: -y if other is None else y + other)()",
        "none_of_cell": "f = lambda: other\ny = -y if other is None else y + f()",
        "none_of_attribute": "if self.absent is None:\n    y = -y",
        "none_of_hidden_name": "t = self.maybe(y)\n"
        "y = sum([t for t in (other, y) if t is not None])",
        "none_of_closure_result": "if next((1 for _ in () if y), None) is None:\n    y = -y",
        "none_by_match": "match other:\n    case None:\n        y = -y",
        "type_of_attribute": "if type(self.width) is int:\n    y = -y",
        "unpack": "n, c = x.shape\ny = y * n + c",
        "swap": "x, y = y, x\ny = y - 2 * x",
        "slice_write": "y[:, 1:3] = 0\ny[:1] = 1\ny[1:] += 1",
        "own_list": "parts = [x]\nparts.append(y)\nparts[:1] = [-x]\ny = sum(parts)",
        "own_list_in_comprehension": "parts = []\n[parts.append(t) for t in (x, y)]\n"
        "y = sum(parts)",
        "reads_global": "y = y + LOG[0] + len(LOG[:1])",
        "item_is_none": "pair = (other, x)\nif pair[0] is None:\n    y = -y",
        "none_on_next_line": "if (other\n        is\n        None):\n    y = -y",
        "none_in_second_case": "match other:\n    case None:\n        y = -y\n"
        "    case True:\n        y = 2 * y",
        "walrus_in_comprehension": "[y := y + t for t in (x, x)]",
        "tensor_attribute": "self.last = y",
        "with_not_reached": "if not self.on:\n    with torch.no_grad():\n        y = -y",
    },
    RefusalCode.BRANCHES_ON_SHAPE: {
        "branch": "if x.shape[0] == 2:\n    y = -y",
        "conditional": "y = -y if x.shape[0] > 2 else y",
        "or_as_value": "y = y * (x.shape[0] - 2 or 7)",
        "not_as_value": "y = y * (1 + (not x.shape[0] == 2))",
        "assert_or": "assert x.shape[0] == 2 or x.shape[0] == 3",
        "assert_in": "assert x.shape[0] in (2, 3)",
        "assert_all": "assert all(t.shape[0] < 5 for t in (x, y))",
        "raise_if_any": "if any(t.shape[0] > 4 for t in (x, y)):\n    raise ValueError",
        "raise_if_both": "if x.shape[0] == 2 and x.shape[1] == 5:\n    raise ValueError",
        "assert_tuples": "n, c = x.shape\nassert (n, c) == (2, 4)",
        "assert_tuples_differ": "n, c = x.shape\nassert (n, c) != (2, 5)",
        "assert_tuples_in_order": "n, c = x.shape\nassert (n, c) < (3, 5)",
        "raise_if_tuples_equal": "n, c = x.shape\nif (n, c) == (2, 5):\n    raise ValueError",
        "raise_if_local_tuple": "s = size(x)\nif s == (2, 5):\n    raise ValueError",
        "raise_if_returned_tuple": "if size(x) == size(x[:, 1:]):\n    raise ValueError",
        "raise_if_chosen_tuple": "s, n = size(x), 0\n"
        "if (s if self.on else n) == (2, 5):\n    raise ValueError",
        "filter_by_shape": "y = sum([t for t in (x, y) if t.shape[0] == 2], y)",
        "match_number": "match x.shape[0]:\n    case 2:\n        y = -y",
    },
    RefusalCode.BRANCHES_ON_VALUE: {"value": "if y.sum() > 0:\n    y = -y"},
    RefusalCode.NEEDS_LENGTH: {
        "star": "n, *_ = x.shape\ny = y * n",
        "rows": "y = sum([row for row in y])",
    },
    RefusalCode.ASKS_OF_VALUE: {
        "attribute_in_list": "y = y * len([t for t in (x,) if t.grad is None])",
        "call_is_none": "if self.maybe(y) is None:\n    y = -y",
        "walrus_is_none": "if (t := self.maybe(y)) is None:\n    y = -y",
        "unnamed_result": "if self.maybe(torch.ones(3)) is None:\n    y = -y",
        "result_is_none": "t = self.maybe(y)\nif t is None:\n    y = -y",
        "result_on_same_line": "t = self.maybe(y); y = -y if t is None else t",
        "result_in_list": "y = sum([t for t in (self.maybe(y), y) if t is not None])",
        "result_in_generator": "y = sum(t for t in (self.maybe(y), y) if t is not None)",
    },
    RefusalCode.TESTS_TYPE: {
        "same_object": "if other is x:\n    y = -y",
        "same_object_after_store": "t = other; y = -y if t is x else y",
        "type": "if type(other) is torch.Tensor:\n    y = -y",
        "type_in_list": "y = sum([t for t in (other, y) if type(t) is torch.Tensor])",
        "is_true": "if other is True:\n    y = -y",
    },
    RefusalCode.MATCHES: {
        "match_class": "match other:\n    case torch.Tensor():\n        y = -y",
        "match_sequence": "match x.shape:\n    case (2, _):\n        y = -y",
    },
    RefusalCode.WITH_BLOCK: {
        "with": "with torch.no_grad():\n    y = -y",
        "with_on_many_lines": "with (\n    contextlib.nullcontext(),\n    torch.no_grad(),\n):\n"
        "    y = -y",
    },
    RefusalCode.CATCHES: {
        "except": "try:\n    y = y.view(8)\nexcept RuntimeError:\n    y = -y",
        "except_star": "try:\n    y = y.view(8)\nexcept* RuntimeError:\n    y = -y",
        "finally": "try:\n    y = -y\nfinally:\n    y = 2 * y",
    },
    RefusalCode.ASSIGNS_OUTER: {
        "global": "global COUNT\nCOUNT += 1",
        "nonlocal": "nonlocal calls\ncalls += 1",
    },
    RefusalCode.CHANGES_OUTER: {
        "append": "LOG.append(1)",
        "item": "TABLE['n'] = TABLE['n'] + 1",
        "small_index": "LOG[0] = LOG[0] + 1",
        "local_key": "k, v = 'n', TABLE['n'] + 1; TABLE[k] = v",
        "chosen_key": "TABLE['n' if self.on else 'm'] = TABLE['n'] + 1",
        "augmented_item": "TABLE['n'] += 1",
        "slice": "LOG[:0] = [1]",
        "slice_by_locals": "a, b = 0, 0\nLOG[a:b] = [1]",
        "augmented_slice": "a = 1\nLOG[a:] += [1]",
        "deleted_slice": "del LOG[:1]",
        "append_in_comprehension": "[LOG.append(n) for n in (1, 2)]",
        "captured": "seen.append(1)",
        "captured_slice": "seen[len(seen):] = [1]",
        "captured_in_comprehension": "[seen.append(n) for n in (1, 2)]",
    },
    RefusalCode.ASSIGNS_ATTRIBUTE: {
        "global_attribute": "BOX.n += 1",
        "attribute_after_store": "box = BOX; box.n += 1",
        "attribute_beside_self": "box, n = BOX, BOX.n + 1\nbox.n = n",
    },
    RefusalCode.KEEPS_STATE: {
        "counter": "self.steps += 1",
        "counter_from_local": "n = self.steps + 1\nself.steps = n",
    },
    RefusalCode.AMBIENT_STATE: {
        "grad_mode": "y = y * (1 + torch.is_grad_enabled())",
        "grad_mode_as_local": "from torch import is_grad_enabled\n"
        "y, f = y, is_grad_enabled; y = y * (1 + f())",
    },
}
CASES = {name: (body, code) for code, group in IDIOMS.items() for name, body in group.items()}


def build(body, module=MODULE):
    """A model with globals of its own, and a function that reads all the state it can change."""
    scope = {"__name__": __name__}
    source = module.format(body=textwrap.indent(body, " " * 12))
    exec(compile(source, "idiom.py", "exec"), scope)
    torch.manual_seed(0)
    return scope["build"]()


def verdict(model):
    result = trace(model, "", TraceExclusions(), Signature(model.forward).usual_answer)
    return result.code if isinstance(result, Refusal) else GRAPH


def outcome(model, *args):
    try:
        return model(*args).tolist()
    except (AssertionError, ValueError, fxquant.Error):
        return "refused"


@pytest.mark.parametrize("name", CASES)
def test_verdict(name):
    body, wanted = CASES[name]
    model, _ = build(body)
    # Python rewrites code that has run a few times, and instruments it anew for each trace.
    assert [verdict(model) for _ in range(3)] == [wanted] * 3


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_is_exact_and_leaves_the_same_state(name):
    (model, state), (twin, twin_state) = build(CASES[name][0]), build(CASES[name][0])
    prepared = fxquant.auto_prepare(twin)
    with fxquant.disabled(prepared):
        for rows in (2, 3, 4, 5):
            x = torch.randn(rows, 4)
            for args in ((x,), (x, torch.randn(rows, 4)), (x, x), (x, None)):
                assert quietly(outcome, prepared, *args) == outcome(model, *args)
                assert twin_state(prepared) == state(model)


def test_an_op_after_a_branch_on_the_mode_has_one_name():
    body = "if self.training:\n    z = self.layer(y)\nelse:\n    z = self.layer(x)\nreturn y + z"
    prepared = fxquant.auto_prepare(build(body)[0])
    train, evaluate = (
        [row["name"] for row in fxquant.inspect(prepared.train(mode)).to_dict()["ops"]]
        for mode in (True, False)
    )
    assert train[-1] == evaluate[-1] == "add"


def test_an_annotation_may_name_what_only_a_type_checker_imports():
    module = MODULE.replace("x, other=None)", "x: Unknown, other: bool = 0) -> missing.Name")
    if sys.version_info < (3, 14):
        module = "from __future__ import annotations" + module
    model, _ = build("if other:\n    y = -y", module)
    assert verdict(model) is GRAPH
    x = torch.randn(2, 4)
    prepared = fxquant.auto_prepare(nn.Sequential(model), x)
    with fxquant.disabled(prepared):
        assert torch.equal(prepared[0](x, True), model(x, True))
