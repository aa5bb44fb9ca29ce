"""Whatever a forward reads is followed when it changes, and most of it costs no graph."""

import contextlib
import copy
import textwrap
import threading
import warnings

import pytest
import torch
from torch import nn

import fxquant

MODULE = """
import argparse, collections, dataclasses, enum, functools, itertools, math, operator, os, random
import threading, types, weakref, numpy, torch
import torch.nn.functional as F
from torch import nn

{setup}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)
        self.v = globals().pop("OWN", None)

    def forward(self, x):
        y = self.a(x)
{body}
        return self.b(y)
"""
BOX = "class Box:\n    t = 1.0\n"

# The code before the model, the forward's middle, and a change. `OWN` becomes `self.v`.
# A change that names `m` is made to each model.
FOLLOWED = {
    "global": ("T = 1.0", "y = y * T", "T = 2.0"),
    "int_to_float": ("T = 1", "y = y * (2 if type(T) is int else 3)", "T = 1.0"),
    "shadowed_builtin": ("", "y = y * abs(-2)", "abs = lambda n: n"),
    "class_attribute": (BOX, "y = y * Box.t", "Box.t = 2.0"),
    "base_class": (BOX + "class Sub(Box): pass\nB = Sub()", "y = y * B.t", "Box.t = 2.0"),
    "subclass_overrides": (BOX + "class Sub(Box): pass", "y = y * Sub.t", "Sub.t = 2.0"),
    "instance_overrides": (BOX + "B = Box()", "y = y * B.t", "B.t = 2.0"),
    "class_swapped": (
        BOX + "class Other:\n    t = 3.0\nB = Box()",
        "y = y * B.t",
        "B.__class__ = Other",
    ),
    "attribute_appears": (BOX, "y = y * getattr(Box, 'u', 1)", "Box.u = 2"),
    "attribute_goes": (BOX, "y = y * (1 + hasattr(Box, 't'))", "del Box.t"),
    "vars": (BOX + "B = Box()", "y = y * vars(B).get('t', 1)", "B.t = 2"),
    "list_item": ("L = [1.0]", "y = y * L[-1]", "L.append(2.0)"),
    "list_sum": ("L = [1.0, 2.0]", "y = y * sum(L) * max(L)", "L[0] = 5.0"),
    "list_in_op": ("L = [1, 0]", "y = y[:, L + [2, 3]]", "L.reverse()"),
    "list_as_argument": ("L = [0]", "y = y.flip(L)", "L[0] = 1"),
    "list_equality": ("L = [[1]]", "y = y * (1 + (L == [[1]]))", "L[0][0] = 2"),
    "list_in_tuple": ("L = (1, [1.0])", "y = y * L[1][0]", "L[1][0] = 2.0"),
    "list_as_text": ("L = [1]", "y = y * len(f'{L}')", "L[0] = 100"),
    "deque": ("D = collections.deque([1.0], 2)", "y = y * D[-1]", "D.append(2.0)"),
    "set": ("S = {1}", "y = y * (1 + (2 in S))", "S.add(2)"),
    "nested_dict": ("D = {'a': {'t': 1.0}}", "y = y * D['a']['t']", "D['a']['t'] = 2.0"),
    "dict_default": ("D = {}", "y = y * D.get('t', 1)", "D['t'] = 2"),
    "dict_values": ("D = {'a': 1}", "y = y * sum(D.values())", "D['b'] = 2"),
    "dict_as_keywords": ("D = {'dim': 0}", "y = y.softmax(**D)", "D['dim'] = 1"),
    "dict_order": (
        "D = collections.OrderedDict(a=1, b=2)",
        "y = y * next(iter(D.values()))",
        "D.move_to_end('a')",
    ),
    "attribute_dict": (
        "class Cfg(dict):\n    __getattr__ = dict.__getitem__\nC = Cfg(t=1.0)",
        "y = y * C.t",
        "C['t'] = 2.0",
    ),
    "dict_given_to_the_model": ("D = OWN = {'t': 1.0}", "y = y * self.v['t']", "D['t'] = 2.0"),
    "own_list": ("OWN = [1.0]", "y = y * self.v[0]", "m.v[0] = 2.0"),
    "namespace": (
        "N = argparse.Namespace(head=types.SimpleNamespace(t=1.0))",
        "y = y * N.head.t",
        "N.head.t = 2.0",
    ),
    "slots": (
        "class Box:\n    __slots__ = ('t',)\nB = Box()\nB.t = 1.0",
        "y = y * B.t",
        "B.t = 2.0",
    ),
    "named_tuple": ("P = collections.namedtuple('P', 't')\np = P(1)", "y = y * p.t", "p = P(2)"),
    "enum": (
        "class Mode(enum.Enum):\n    A = 1\n    B = 2\nM = Mode.A",
        "y = y * {Mode.A: 1, Mode.B: 5}[M] * M.value",
        "M = Mode.B",
    ),
    "property": (
        "class Box:\n    n = 1\n    t = property(lambda self: 1 / self.n)\nB = Box()",
        "y = y * B.t",
        "B.n = 2",
    ),
    "getattr_method": (
        "D = {'t': 1}\nclass Box:\n    def __getattr__(self, name): return D[name]\nB = Box()",
        "y = y * B.t",
        "D['t'] = 2",
    ),
    "other_module": ("M = types.ModuleType('m')\nM.t = 1.0", "y = y * M.t", "M.t = 2.0"),
    "environment": (
        "os.environ['FXQUANT_TEST_T'] = '1'",
        "y = y * float(os.environ.get('FXQUANT_TEST_T', 2))",
        "del os.environ['FXQUANT_TEST_T']",
    ),
    "closure": (
        "def make():\n    t = 1\n    def put(n):\n        nonlocal t\n        t = n\n"
        "    return lambda: t, put\nget, put = make()",
        "y = y * get()",
        "put(2)",
    ),
    "default_argument": ("def f(t=1): return t", "y = y * f()", "f.__defaults__ = (2,)"),
    "mutable_default": ("def f(t=[1]): return t[0]", "y = y * f()", "f.__defaults__[0][0] = 2"),
    "function_attribute": ("def f(): pass\nf.t = 1", "y = y * f.t", "f.t = 2"),
    "function_replaced": ("f = lambda t: t + 1", "y = f(y)", "f = lambda t: t + 2"),
    "code_reloaded": ("f = lambda t: t + 1", "y = f(y)", "f.__code__ = (lambda t: -t).__code__"),
    "op_replaced": ("OWN = torch.tanh", "y = self.v(y)", "m.v = torch.sin"),
    "partial_keywords": (
        "f = functools.partial(F.leaky_relu, negative_slope=0.1)",
        "y = f(y)",
        "f.keywords['negative_slope'] = 0.5",
    ),
    "bound_method": ("D = {}\nget = D.get", "y = y * get('t', 1)", "D['t'] = 2"),
    "cached_function": (
        "T = 1\nf = functools.cache(lambda: T)",
        "y = y * f()",
        "T = 2; f.cache_clear()",
    ),
    "class_forward": (
        "class Act(nn.Module):\n    def forward(self, x): return x.relu()\nOWN = Act()",
        "y = self.v(y)",
        "Act.forward = lambda self, x: x.sin()",
    ),
    "root_forward": ("", "pass", "Model.forward = lambda self, z, k=2: self.b(z) * k"),
    "norm_forward": ("OWN = nn.BatchNorm1d(4).eval()", "y = self.v(y)", "m.v.forward = torch.sin"),
    "wrapped_forward": ("", "pass", "m.a.forward = lambda x, old=m.a.forward: old(x) * 2"),
    "layer_swapped": ("OWN = nn.ReLU()", "y = self.v(y)", "m.v = nn.Tanh()"),
    "layer_appended": ("OWN = nn.Sequential(nn.ReLU())", "y = self.v(y)", "m.v.append(nn.Tanh())"),
    "layer_setting": ("OWN = nn.LeakyReLU()", "y = self.v(y)", "m.v.negative_slope = 0.5"),
    "outer_layer": ("ACT = nn.LeakyReLU()", "y = ACT(y)", "ACT.negative_slope = 0.5"),
    "bias_removed": ("", "pass", "m.a.bias = None"),
    "hook": ("", "pass", "m.a.register_forward_hook(lambda _, __, y: -y)"),
    "global_tensor_rebound": ("W = torch.ones(4)", "y = y * W", "W = W * 2"),
    "global_tensor_written": ("W = torch.ones(4)", "y = y * W", "W.mul_(2)"),
    "tensor_in_dict": ("OWN = {'w': [torch.ones(4)]}", "y = y * self.v['w'][0]", "m.v['w'][0] = 2"),
    "tensor_in_object": (BOX + "Box.t = torch.ones(4)", "y = y * Box.t", "Box.t = -Box.t"),
    "numpy_array": ("A = numpy.ones(3)", "y = y * float(A.sum()) * A[0]", "A[0] = 2"),
    "weak_reference": (BOX + "B = Box()\nR = weakref.ref(B)", "y = y * R().t", "B.t = 2"),
    "identity": ("A = B = []", "y = y * (1 + (A is B))", "B = []"),
    "weights_tied": ("", "y = y * len(list(self.parameters()))", "m.b.weight = m.a.weight"),
}

# Each call differs from the one before, so none of these can be baked in.
STATEFUL = {
    "numpy_generator": ("R = numpy.random.default_rng(0)", "y = y * R.random()"),
    "numpy_state": ("OWN = numpy.random.RandomState(0)", "y = y * self.v.rand()"),
    "python_generator": ("R = random.Random(0)", "y = y * R.uniform(0, 1)"),
    "bound_generator": ("draw = random.Random(0).random", "y = y * draw()"),
    "torch_generator": (
        "G = torch.Generator().manual_seed(0)",
        "y = y * torch.rand(4, generator=G)",
    ),
    "thread_local": ("L = threading.local()", "y = y * (n := getattr(L, 'n', 1))\nL.n = n + 1"),
    "counter": ("C = itertools.count(1)", "y = y * next(C)"),
    "generator": ("C = (n for n in range(1, 99))", "y = y * next(C)"),
    "loop_over_iterator": ("C = iter(range(1, 99))", "for n in C:\n    y = y * n\n    break"),
    "aliased_list": ("L = []", "items = L\nitems += [1]\ny = y * len(L)"),
    "list_in_helper": ("L = []\ndef push(to): to.append(1)", "push(L)\ny = y * len(L)"),
    "default_dict": ("D = collections.defaultdict(int)", "D[len(D)]\ny = y * len(D)"),
    "setattr": (BOX, "setattr(Box, 't', Box.t + 1)\ny = y * Box.t"),
    "instance_dict": (BOX + "B = Box()", "vars(B)['t'] = B.t + 1\ny = y * B.t"),
    "array": ("A = numpy.ones(1)", "A[0] += 1\ny = y * A[0]"),
    "array_by_function": ("A = numpy.ones(1)", "numpy.add(A, 1, out=A)\ny = y * A[0]"),
    "any_stops_early": (
        "W = torch.ones(())",
        "any(W.add_(1) > 0 for _ in range(len(y)))\ny = y * W",
    ),
    "global_tensor": ("W = torch.ones(4)", "y = y * W.add_(1)"),
    "python_child_writes_global": (
        "T = 1\nclass Step(nn.Module):\n    def forward(self):\n        global T\n        T += 1\n"
        "OWN = Step()",
        "self.v()\ny = y * T",
    ),
    "python_child_fills_list": (
        "L = [1]\ndef push(): L.append(1)\n"
        "class Step(nn.Module):\n    def forward(self): push()\nOWN = Step()",
        "self.v()\ny = y * len(L)",
    ),
    "python_child_gets_list": (
        "L = [1]\nclass Step(nn.Module):\n    def forward(self, to):\n        to.append(1)\n"
        "        return len(to)\nOWN = Step()",
        "y = y * self.v(L)",
    ),
}
X = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))


def build(setup, body):
    scope = {"__name__": __name__}
    source = MODULE.format(setup=setup, body=textwrap.indent(body, " " * 8))
    exec(compile(source, "outer.py", "exec"), scope)
    torch.manual_seed(0)
    return scope["Model"]().eval(), scope


def python_forwards(prepared):
    return [each["name"] for each in fxquant.inspect(prepared).summary["python_forwards"]]


@pytest.mark.parametrize("name", FOLLOWED)
@torch.no_grad()
def test_a_change_is_followed_and_the_forward_is_a_graph(name):
    setup, body, change = FOLLOWED[name]
    model, scope = build(setup, body)
    prepared = fxquant.auto_prepare(model)
    assert python_forwards(prepared) == []
    with fxquant.disabled(prepared):
        before = model(X)
        assert all(torch.equal(prepared(X), before) for _ in range(2))
        for each in (model, prepared) if "m." in change else (None,):
            scope["m"] = each
            exec(change, scope)
        assert not torch.equal(model(X), before)
        assert torch.equal(prepared(X), model(X))


@pytest.mark.parametrize("name", STATEFUL)
@torch.no_grad()
def test_state_moves_as_in_the_float_model(name):
    (model, _), (twin, _) = build(*STATEFUL[name]), build(*STATEFUL[name])
    prepared = fxquant.auto_prepare(twin)
    with fxquant.disabled(prepared):
        wanted, got = [model(X) for _ in range(3)], [prepared(X) for _ in range(3)]
    assert not torch.equal(wanted[0], wanted[2]) and all(map(torch.equal, wanted, got))


@pytest.mark.parametrize("name", ["global", "closure", "nested_dict", "global_tensor_rebound"])
@torch.no_grad()
def test_a_copy_and_a_converted_model_follow_too(name):
    setup, body, change = FOLLOWED[name]
    model, scope = build(setup, body)
    prepared = fxquant.auto_prepare(model)
    fxquant.calibrate(prepared, [X, 4 * X])
    converted, twin = fxquant.convert(prepared), copy.deepcopy(prepared)
    before = converted(X)
    exec(change, scope)
    with fxquant.disabled(twin):
        assert torch.equal(twin(X), model(X))
    warning = pytest.warns(fxquant.FallbackWarning)
    with contextlib.nullcontext() if "tensor" in name else warning:
        error = (converted(X) - model(X)).norm()
    assert error < (before - model(X)).norm() / 4


@pytest.mark.parametrize("holder", ["threading.local()", "weakref.proxy(KEPT := Box())"])
def test_an_object_that_finds_its_own_attributes_stays_python(holder):
    model, scope = build(f"{BOX}H = {holder}", "y = y * getattr(H, 'u', 1)")
    scope["H"].u = 2
    prepared = fxquant.auto_prepare(model)
    with fxquant.disabled(prepared):
        assert torch.equal(prepared(X), model(X)) and python_forwards(prepared) == [""]


def test_a_global_hook_runs():
    model, _ = build("", "pass")
    prepared = fxquant.auto_prepare(model)
    negate = lambda layer, _, y: -y if type(layer) is nn.Linear else y  # noqa: E731
    with fxquant.disabled(prepared), nn.modules.module.register_module_forward_hook(negate):
        assert torch.equal(prepared(X), model(X))


def test_a_patched_function_of_torch_is_followed(monkeypatch):
    model, _ = build("OWN = nn.ReLU()", "y = self.v(y)")
    prepared = fxquant.auto_prepare(model)
    monkeypatch.setattr(nn.functional, "relu", lambda x, inplace: x.sin())
    with fxquant.disabled(prepared):
        assert torch.equal(prepared(X), model(X))


def test_a_write_that_no_code_shows_is_noticed_and_then_followed():
    setup = BOX + "class Step(nn.Module):\n    def forward(self): setattr(Box, 't', Box.t + 1)"
    model, scope = build(setup + "\nOWN = Step()", "self.v()\ny = y * Box.t")
    prepared = fxquant.auto_prepare(model, config=fxquant.Config(keep_python=["v"]))
    with fxquant.disabled(prepared):
        with pytest.warns(fxquant.FallbackWarning, match="reads 't', which Python code"):
            prepared(X)
        got, scope["Box"].t = prepared(X), 2.0
        assert torch.equal(got, model(X))


@pytest.mark.parametrize(
    "check",
    [
        "if y.shape[0] != 3:\n    raise KeyError(f'{y.shape[0]} rows')",
        "assert y.shape[0] == 3, y.shape",
        "torch._assert(y.shape[0] == 3, f'got {y.shape}')",
        "a, b, c = y.tolist()",
    ],
)
def test_an_exception_keeps_its_class_and_message(check):
    model, _ = build("OWN = nn.BatchNorm1d(4)", f"y = self.v(y)\n{check}")
    prepared = fxquant.auto_prepare(copy.deepcopy(model.train()))
    with pytest.raises(Exception) as wanted:
        model(X[:2])
    with pytest.raises(wanted.type) as got:
        prepared(X[:2])
    assert str(got.value) == str(wanted.value) and isinstance(got.value, fxquant.ModelError)
    assert prepared.v.num_batches_tracked == 1 and python_forwards(prepared) == []


def test_warnings_and_log_lines_come_on_each_call(caplog):
    setup = "import logging, warnings\nLOG = logging.getLogger('outer')"
    model, _ = build(setup, "LOG.warning('%d rows', y.shape[0])\nwarnings.warn('careful')")
    with warnings.catch_warnings(action="error"):
        prepared = fxquant.auto_prepare(model)
    assert python_forwards(prepared) == [] and not caplog.messages
    for rows in (3, 2):
        with pytest.warns(UserWarning, match="careful"), fxquant.disabled(prepared):
            prepared(X[:rows])
    assert caplog.messages == ["3 rows", "2 rows"]


def test_tracing_changes_nothing_that_another_thread_can_see():
    model, scope = build("", "y = y * len(LONG)\nfor n in LONG:\n    n = abs(n)")
    scope["LONG"], seen, done = range(20_000), [], threading.Event()

    def snapshot():
        return dict(vars(nn.Module)), dict(scope)

    def watch():
        while not done.wait(0.001):
            seen.append(snapshot() == before)

    before = snapshot()
    (thread := threading.Thread(target=watch)).start()
    try:
        fxquant.auto_prepare(model)
    finally:
        done.set()
        thread.join()
    assert len(seen) > 3 and all(seen)


class Defaults(nn.Linear):
    def forward(self, x, gain=1.0):
        return super().forward(x) * gain


def test_the_forwards_own_defaults_and_global_hooks_and_patches_are_followed(monkeypatch):
    model, x = nn.Sequential(inner := Defaults(4, 4)), torch.randn(2, 4)
    pairs = [(each, fxquant.auto_prepare(each)) for each in (model, inner)]

    def check():
        for exact, prepared in pairs:
            with fxquant.disabled(prepared):
                torch.testing.assert_close(prepared(x), exact(x))

    check()
    monkeypatch.setattr(Defaults.forward, "__defaults__", (2.0,))
    check()
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1):
        check()
    linear = nn.functional.linear
    monkeypatch.setattr(nn.functional, "linear", lambda *args: linear(*args) * 2)
    check()


# Whether or not these keep their graph, they must not freeze a value or give another.
ODD = {
    "array_subclass": ("A = numpy.ma.ones(2)", "y = y * float(numpy.sum(A))", "A[0] = 5"),
    "buffer": ("OWN = nn.Buffer(torch.ones(4))", "y = y * (1 + isinstance(self.v, nn.Buffer))", ""),
    "deque_copy": (
        "D = collections.deque([1, 2], 2)",
        "d = D.copy()\nd.append(3)\ny = y * len(d)",
        "",
    ),
    "exception": (
        "",
        "try:\n    raise KeyError([2])\nexcept KeyError as e:\n    n = len(e.args)\ny = y * n",
        "",
    ),
    "number_subclass": (
        "K = 1\nclass F(float):\n    def __float__(self): return 1.0 * K\nT = F(1)",
        "y = y * float(T)",
        "K = 2",
    ),
    "default_dtype": ("", "y = y * torch.finfo().bits", "torch.set_default_dtype(torch.float64)"),
}


@pytest.mark.parametrize("name", ODD)
@torch.no_grad()
def test_an_odd_read_gives_what_the_float_model_gives(name, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    model, scope = build(*ODD[name][:2])
    prepared = fxquant.auto_prepare(model)
    with fxquant.disabled(prepared):
        assert torch.equal(prepared(X), model(X))
        exec(ODD[name][2], scope)
        assert torch.equal(prepared(X), model(X))
