import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, calibrated, stay_python
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxquant
from fxquant.prepared.parts import parts_of
from fxquant.util.torch_private import checkpoint_entries

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def pool():
    """Its threads take turns as often as Python lets them."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        yield pool
    sys.setswitchinterval(interval)


def entries():
    return [vars(owner).get(name) for owner, name in checkpoint_entries()]


def checkpointing(is_reentrant, pause=lambda: None):
    def forward(net, x):
        if x.sum() > -1e9:
            pause()
        return checkpoint(lambda t: F.linear(t, net.a.weight).tanh(), x, use_reentrant=is_reentrant)

    torch.manual_seed(0)
    return fxquant.auto_prepare(Net(forward, a=nn.Linear(16, 16)), config=fxquant.Config(2, None))


def gradient(model):
    model(x := X.clone().requires_grad_()).sum().backward()
    return x.grad


@pytest.mark.parametrize("is_reentrant", [True, False])
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_checkpointed_gradients_do_not_depend_on_other_threads(is_reentrant, order, pool):
    def pause():
        inside.release()
        assert go[here.index].wait(10)

    def run(index):
        here.index = index
        return gradient(models[index])

    inside, go, here = threading.Semaphore(0), [threading.Event() for _ in "ab"], threading.local()
    before, alone = entries(), gradient(checkpointing(is_reentrant))
    with fxquant.disabled(unrounded := checkpointing(is_reentrant)):
        in_float = gradient(unrounded)
    assert not alone.allclose(in_float, atol=0.01)
    models, results = [checkpointing(is_reentrant, pause) for _ in "ab"], []
    for index in range(2):
        results.append(pool.submit(run, index))
        assert inside.acquire(timeout=10)
    weight = unrounded.a.weight
    bystander = Net(lambda _, x: checkpoint(F.linear, x, weight, use_reentrant=is_reentrant).tanh())
    torch.testing.assert_close(gradient(bystander), in_float)
    for index in order:
        go[index].set()
        torch.testing.assert_close(results[index].result(), alone)
    assert entries() == before


def branching(net, x):
    stay_python()
    y = net.a(x).relu()
    return F.linear(net.attention(y, y, y)[0], net.b.weight)


def straight(net, x):
    return net.b(net.a(x).relu() * net.scale)


def network(forward):
    layers = {"a": nn.Linear(16, 16), "b": nn.Linear(16, 4), "scale": 1.0}
    if forward is branching:
        layers["attention"] = nn.MultiheadAttention(16, 2)
    return Net(forward, **layers)


@pytest.mark.parametrize("forward", [straight, branching])
@pytest.mark.parametrize("finish", [lambda model: model, fxquant.convert])
def test_each_thread_gets_its_own_answer(forward, finish, pool):
    model, inputs = finish(calibrated(network(forward), X)), list(torch.randn(40, 8, 16))
    got = list(pool.map(model, inputs))
    assert all(y.equal(model(x)) for x, y in zip(inputs, got, strict=True))


def test_threads_that_need_a_new_graph_build_it_once(pool):
    prepared = calibrated(network(straight), X)
    variants = parts_of(prepared, "test").regions[""].variants
    count, prepared.scale = len(variants), 0.5
    got = list(pool.map(prepared, [X] * 8))
    assert len(variants) == count + 1 and all(y.equal(prepared(X)) for y in got)


def test_threads_that_need_the_same_module_add_it_once(pool):
    def build():
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.2)
        return nn.Identity()

    store, both = parts_of(fxquant.auto_prepare(nn.Linear(2, 2)), "").store, threading.Barrier(2)
    assert set(pool.map(lambda _: store.provide("linear", "late", build), "ab")) == {"linear_late"}


def test_blocks_without_quantization_may_end_in_any_order_and_spare_copies():
    prepared = calibrated(nn.Linear(16, 4), X)
    wanted, blocks = prepared(X), [fxquant.disabled(prepared) for _ in range(2)]
    (other := ThreadPoolExecutor(1)).submit(blocks[0].__enter__).result()
    blocks[1].__enter__()
    twin, resumed = copy.deepcopy(prepared), copy.deepcopy(prepared)
    resumed.load_state_dict(prepared.state_dict())
    other.submit(blocks[0].__exit__, None, None, None).result()
    other.shutdown()
    assert not prepared(X).equal(wanted)
    blocks[1].__exit__(None, None, None)
    assert all(model(X).equal(wanted) for model in (prepared, twin, resumed))
