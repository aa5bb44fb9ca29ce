"""The tracer runs Python as Python does: each body is one graph, and gives the same result."""

import textwrap

import pytest
import torch

import fxquant

MODULE = """
import collections, copy, dataclasses, enum, functools, inspect, itertools, math, operator, re
import types, typing, numpy, torch
import torch.nn.functional as F
from torch import nn

Pair = collections.namedtuple("Pair", "first second")

@dataclasses.dataclass(frozen=True)
class Record:
    value: object
    scale: float = 2.0

class Vector:
    def __init__(self, t): self.t = t
    def __add__(self, other): return Vector(self.t + other.t)
    def __rmul__(self, k): return Vector(k * self.t)
    def __len__(self): return 2
    def __getitem__(self, i): return (self.t, -self.t)[i]
    @classmethod
    def of(cls, t): return cls(t)
    @staticmethod
    def two(): return 2

class Doubled(Vector):
    def __init__(self, t): super().__init__(t * 2)

class Table(collections.OrderedDict):
    def __setitem__(self, key, value): super().__setitem__(key, value * 3)

def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs): return function(*args, **kwargs) * 2
    return wrapper

@twice
def shifted(t, /, by=1, *more, scale=1, **rest): return (t + by + sum(more) + len(rest)) * scale

def halves(t):
    yield t / 2
    yield from (t / 4, t / 8)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
        self.heads = nn.ModuleDict(dict(p=nn.Tanh(), q=nn.Linear(4, 4)))
        self.gains = nn.ParameterList([torch.rand(4), torch.rand(4)])

    def forward(self, x):
        y = self.a(x)
{body}
        return y
"""
BODIES = {
    "arguments": "y = shifted(y, 2, 3, scale=2, other=0) + shifted(*[y], **{'by': 3})",
    "generator": "y = sum(halves(y))",
    "closure": "n = 1\ndef bump():\n    nonlocal n\n    n += 1\nbump()\ny = y * n",
    "recursion": "def f(n): return y if n == 0 else f(n - 1) * 2\ny = f(20)",
    "star_targets": "a, *b, c = [y, 1, 2, 3]\ny = a * sum(b) + c",
    "classes": "y = (2 * (Vector.of(y) + Doubled(y))).t * Vector.two() + sum(Vector(y))",
    "named_tuple": "p = Pair(y, second=2)._replace(second=3)\ny = p, p.first * p[1]",
    "dataclass": "r = dataclasses.replace(Record(y), scale=3)\ny = r.value * r.scale",
    "dict_subclass": "y = Table(a=y)['a']",
    "dicts": "d = dict(zip('ab', (y, -y))) | {'c': 1}\nd.update(e=2)\n"
    "d.setdefault('f', []).append(3)\ny = d.pop('a') * len(d) + d['f'][0]",
    "default_dict": "d = collections.defaultdict(list)\nd[1].append(y)\ny = d[1][0] * 2",
    "lists": "a = [3, 1, 2]\na.sort(key=lambda n: -n)\na.remove(2)\na.insert(0, 5)\n"
    "a[1:] = (4, 4)\ny = y * a.index(4) + a.count(4) + (a * 2)[3] + sorted(a)[0]",
    "sets": "s = {1, 2} | set(range(4))\ns.discard(0)\ny = y * len(s - {1}) + s.issuperset([1])",
    "keys": "y = y * len({'a': 1, 'b': 2}.keys() & {'a'}) + ('a' in {'a': y}.keys())",
    "itertools": "y = y * sum(itertools.chain.from_iterable([[1], [2]]))\n"
    "y = y + list(itertools.accumulate([y, y]))[1] + len(list(itertools.product('ab', repeat=2)))",
    "higher_order": "y = functools.reduce(operator.mul, map(torch.tanh, [y, y]))\n"
    "y = functools.partial(torch.add, alpha=2)(y, max(filter(None, [0, -3]), key=abs))",
    "reversed": "for i, t in reversed(list(enumerate([y, -y], 1))):\n    y = y + i * t",
    "text": "y = getattr(self, 'BLOCKS'.lower())(y) * len('{}-{:.1f}'.format('a', 1) + '%d' % 10)\n"
    "y = y * len(re.sub('a', 'bb', '_'.join(str(n) for n in 'aa'))) + len(type(self).__name__)",
    "numbers": "y = y * math.sqrt(4) + round(2.5) + numpy.sqrt(4) + numpy.prod([1, 2]) + int('3')",
    "numpy_on_the_left": "y = numpy.float32(2) * y",
    "sizes": "y = y.reshape(y.shape[:1] + (2, 2)).view((-1,) + y.shape[1:])\n"
    "y = y.view([y.size(0)] + [-1]) / math.sqrt(y.shape[1]) * min(y.shape[0], 2) * len(y)",
    "size_object": "y = y.view(torch.Size([y.size(0)]) + torch.Size([4]))",
    "static_try": "try:\n    k = {}['k']\nexcept KeyError:\n    k = 2\nfinally:\n    j = 1\n"
    "y = y * k + j",
    "import": "import math as m\nfrom torch.nn import functional\ny = functional.relu(y) * m.pi",
    "isinstance": "y = y * (isinstance([], typing.Sequence) + isinstance(1, int | None) + "
    "torch.is_tensor(y) + isinstance(self.a.weight, nn.Parameter) + callable(self.a))",
    "annotations": "y = torch.jit.annotate(typing.List[torch.Tensor], [typing.cast(list[int], y)])",
    "copy": "y = y * copy.deepcopy([[2]])[0][0] * copy.copy([3])[0]",
    "signature": "y = y * len(inspect.signature(shifted).parameters)",
    "slice_of_layers": "y = self.blocks[-1](self.blocks[:2](y))",
    "layer_tables": "for name, head in self.heads.items():\n    y = head(y) * len(name)\n"
    "for gain in self.gains:\n    y = y * gain",
    "children": "for child in self.blocks.children():\n    y = child(y)",
    "parameters": "y = y.to(next(self.parameters()).dtype)\n"
    "y = y + sum(p.sum() for p in self.parameters())",
    "new_layer": "y = nn.Softmax(dim=1)(nn.Sequential(nn.ReLU(), self.a)(y))",
    "forward_by_name": "y = self.a.forward(y) + nn.Linear.forward(self.a, y)",
    "factories": "y = y + torch.arange(4) + torch.tensor([1.0]) + torch.FloatTensor([2]) + "
    "torch.finfo(torch.float32).eps + torch.ones(1, dtype=torch.get_default_dtype())",
    "unbound_method": "y = torch.Tensor.add(y, 1) + torch.ops.aten.relu.default(y)",
    "variable": "y = y + torch.autograd.Variable(torch.ones(4))",
    "devices": "y = y * (1 + torch.cuda.is_available() + torch.backends.cudnn.enabled)",
    "eager_queries": "y = y * (1 + torch.jit.is_tracing() + torch.jit.is_scripting() + "
    "torch.onnx.is_in_onnx_export() + torch.compiler.is_compiling())",
}


@pytest.mark.parametrize("name", BODIES)
def test_is_one_graph_and_exact(name):
    scope = {"__name__": __name__}
    source = MODULE.format(body=textwrap.indent(BODIES[name], " " * 8))
    exec(compile(source, "language.py", "exec", dont_inherit=True), scope)
    model = scope["Model"]()
    prepared = fxquant.auto_prepare(model)
    assert fxquant.inspect(prepared).summary["python_forwards"] == []
    with fxquant.disabled(prepared):
        for rows in (1, 3):
            x = torch.randn(rows, 4)
            torch.testing.assert_close(prepared(x), model(x), rtol=0, atol=0)
