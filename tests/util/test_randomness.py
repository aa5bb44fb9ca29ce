import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, Small, images
from torch import nn

import fxquant
from fxquant.util import randomness

X = torch.full((2, 4, 8), 0.5)
DRAWS = {
    "factories": lambda: torch.rand(4) + torch.randn(4) + torch.randint(9, [4]) + torch.randperm(4),
    "like": lambda: torch.rand_like(X) + torch.randn_like(X) + torch.randint_like(X, 2, 99),
    "in place": lambda: X.clone().uniform_(1, 2) + X.clone().normal_() + X.clone().random_(9),
    "out": lambda: torch.rand(4, out=torch.empty(4)),
    "samples": lambda: torch.bernoulli(X) + torch.poisson(X) + torch.normal(X, X),
    "multinomial": lambda: torch.multinomial(X[0], 4),
    "dropout": lambda: F.dropout(X) + F.dropout1d(X) + F.alpha_dropout(X, training=True),
    "fused dropout": lambda: torch.native_dropout(X, 0.25, True)[0],
    "attention": lambda: F.scaled_dot_product_attention(X, X, X, dropout_p=0.5),
    "recurrent": lambda: nn.LSTM(8, 8, 2, dropout=0.5)(X)[0],
    "rrelu": lambda: F.rrelu(-X, training=True),
    "distribution": lambda: torch.distributions.Beta(X, X).rsample(),
}


@pytest.fixture
def other_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        yield lambda function: pool.submit(function).result()


@pytest.fixture
def alone(monkeypatch):
    """Earlier tests may have left idle threads behind."""
    monkeypatch.setattr(threading, "active_count", lambda: 1)


def seed_all():
    random.seed(1), numpy.random.seed(1), torch.manual_seed(1)


def draw_all():
    return random.random(), numpy.random.rand(), torch.rand(1).item()


def test_alone_the_generators_are_left_as_found(alone):
    wanted = seed_all() or draw_all()
    seed_all()
    with randomness.kept():
        draw_all()
    assert draw_all() == wanted


def test_another_threads_numbers_never_repeat(other_thread):
    wanted = seed_all() or [draw_all(), draw_all()]
    seed_all()
    with randomness.kept():
        torch.rand(3)
        first = other_thread(draw_all)
    assert [first, other_thread(draw_all)] == wanted


@pytest.mark.parametrize("draw", DRAWS.values(), ids=list(DRAWS))
def test_beside_a_thread_torch_draws_as_if_seeded(draw, other_thread):
    torch.manual_seed(0)
    wanted, state = draw(), torch.manual_seed(1).get_state()
    with randomness.kept():
        got = draw()
    torch.testing.assert_close(got, wanted)
    assert torch.get_rng_state().equal(state)


def test_a_generator_that_is_given_is_used(other_thread):
    def draw():
        return torch.rand(4, generator=torch.Generator().manual_seed(5))

    with randomness.kept():
        got = draw()
    assert got.equal(draw())


def test_dropout_is_verified_while_another_thread_draws(other_thread):
    def draw(*_):
        drawn.append(other_thread(draw_all))

    drawn, x = [], images()
    (model := Small()).register_forward_pre_hook(draw)
    seed_all()
    assert fxquant.inspect(model, x).summary["notes"] == []
    seed_all()
    assert len(drawn) > 3 and drawn == [draw_all() for _ in drawn]


@pytest.mark.parametrize("seed", range(4))
def test_a_coin_that_threads_share_raises_no_false_alarm(seed, other_thread):
    model = Net(lambda net, x: net.a(x) * (1 + (random.random() < 0.5)), a=nn.Linear(8, 8))
    random.seed(seed)
    notes = fxquant.inspect(model, X).summary["notes"]
    assert all("does not repeat itself" in note for note in notes)


def test_the_compiler_and_the_exporter_work_beside_a_thread(other_thread):
    layer = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5))
    with randomness.kept():
        compiled = torch.compile(layer, backend="eager")(X)
        program = torch.export.export(layer, (X,)).run_decompositions()
    torch.manual_seed(0)
    assert compiled.equal(layer(X)) and not program.module()(X).equal(program.module()(X))
