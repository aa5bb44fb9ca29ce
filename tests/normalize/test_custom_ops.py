"""An op that merely shares a stock op's name is never taken for it."""

import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, calibrated, rows, sqnr
from torch import Tensor, nn

import fxquant

pytestmark = pytest.mark.filterwarnings("ignore:.*parts saw no data")
X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
LIBRARY = torch.library.Library("namesakes", "DEF")
for schema, function in {
    "add(Tensor a, Tensor b) -> Tensor": torch.logaddexp,
    "mul(Tensor a, Tensor b) -> Tensor": torch.maximum,
    "relu(Tensor a) -> Tensor": torch.tanh,
    "sigmoid(Tensor a) -> Tensor": torch.cos,
    "view(Tensor a) -> Tensor": lambda a: a * 3,
    "linear(Tensor a, Tensor b) -> Tensor": lambda a, b: (a @ b).sin(),
    "matmul(Tensor a, Tensor b) -> Tensor": lambda a, b: (a @ b).sin(),
    "conv2d(Tensor a) -> Tensor": torch.sin,
    "halve(Tensor(a!) a) -> ()": lambda a: [a.mul_(0.5), None][1],
}.items():
    LIBRARY.impl(LIBRARY.define(schema), function, "CompositeImplicitAutograd")
OPS, ATEN = torch.ops.namesakes, torch.ops.aten


def written(write):
    def forward(net, x):
        y = net.a(x)
        write(y)
        return net.b(y.relu())

    return forward


@torch.overrides.wrap_torch_function(lambda x: (x,))
def relu(x):
    return x.tanh()


FORWARDS = {
    "add": lambda n, x: n.b(OPS.add(n.a(x), n.c(x))),
    "overload": lambda n, x: n.b(OPS.mul.default(n.a(x), n.c(x))),
    "relu": lambda n, x: n.b(OPS.relu(n.a(x))),
    "in a rewrite": lambda n, x: n.b((y := n.a(x)) * OPS.sigmoid(y)),
    "view": lambda n, x: n.b(OPS.view(n.a(x).relu())),
    "linear": lambda n, x: n.b(OPS.linear(n.a(x), n.c.weight)),
    "matmul": lambda n, x: n.b(OPS.matmul(n.a(x), n.c.weight)),
    "other arguments": lambda n, x: n.b(OPS.conv2d(n.a(x))),
    "writes": written(OPS.halve),
    "overload that writes": written(lambda y: ATEN.mul_.Scalar(y, 3)),
    "overridable function": lambda n, x: n.b(relu(n.a(x))),
    "torch.embedding": lambda n, x: n.b(torch.embedding(n.c.weight, x.argmax(1))),
    "aten.embedding": lambda n, x: n.b(ATEN.embedding(n.c.weight, x.argmax(1))),
    "aten.batch_norm": lambda n, x: n.b(
        ATEN.batch_norm(n.a(x), n.c.bias, None, n.mean, n.var, False, 0.1, 1e-5, False)
    ),
}


def network(forward, **more):
    model = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 4), c=nn.Linear(16, 16), **more)
    model.register_buffer("mean", torch.randn(16))
    model.register_buffer("var", torch.rand(16) + 0.5)
    return model.eval()


def check(model, **options):
    prepared = calibrated(model, X, **options)
    with fxquant.disabled(prepared):
        assert sqnr(model(X), prepared(X)) > 100
    assert sqnr(model(X), prepared(X)) > 25
    assert sqnr(prepared(X), fxquant.convert(prepared)(X)) > 60
    return prepared


@pytest.mark.parametrize("keep_python", [[], [""]])
@pytest.mark.parametrize("name", FORWARDS)
def test_a_namesake_is_not_taken_for_the_stock_op(name, keep_python):
    check(network(FORWARDS[name]), config=fxquant.Config(keep_python=keep_python))


def add(x, y):
    return torch.logaddexp(x, y)


def linear(x, y):
    return x * y.cos()


@pytest.mark.parametrize("behaviour", ["quantized", "float"])
def test_a_function_that_a_rule_keeps_whole_keeps_its_meaning_and_its_name(behaviour):
    model = network(lambda n, x: n.b(linear(add(n.a(x), n.c(x)), x)))
    prepared = check(model, patterns=[fxquant.rule(f, behaviour) for f in (add, linear)])
    assert rows(prepared)["add"]["op"] == "custom::add"


def test_a_layer_class_in_lower_case_is_no_stock_op():
    cls = type("relu", (nn.Module,), {"forward": lambda self, x: x.tanh()})
    model = network(lambda n, x: n.b(n.act(n.a(x))), act=cls())
    check(model, patterns=[fxquant.rule(cls, "quantized")])


def test_a_pattern_with_a_custom_op_matches_that_op_alone():
    @fxquant.rewrite(torch.tanh)
    def ours(x: Tensor) -> Tensor:
        return OPS.relu(x)

    model = network(lambda n, x: n.b(OPS.relu(n.a(x)) + relu(x) + F.relu(n.c(x))))
    fxquant.check_pattern(ours, model, X, matches=1)


@pytest.mark.parametrize(
    ("pattern", "replacement", "other"),
    [
        (lambda x: x.chunk(2, 1)[0], lambda x: x[:, :8], lambda x: x.split(2, 1)[0]),
        (lambda x: x.double() * 2, lambda x: x + x, lambda x: x.half() * 2),
        (
            lambda x: torch.where(x > 0, x, -x),
            lambda x: x.abs(),
            lambda x: (x > 0).where(x, -x),
        ),
    ],
)
def test_a_rewrite_leaves_other_ops_of_the_same_kind_alone(pattern, replacement, other):
    def written(x: Tensor) -> Tensor:
        return pattern(x)

    rewrite = fxquant.rewrite(replacement)(written)
    assert fxquant.inspect(
        Net(lambda n, x: pattern(n.a(x)), a=nn.Linear(16, 16)), patterns=[rewrite]
    ).summary["fusions"]
    with pytest.warns(fxquant.PatternWarning, match="matched nothing"):
        fxquant.auto_prepare(network(lambda n, x: other(n.a(x))), patterns=[rewrite])
