import copy
import pickle

import pytest
import torch
from support.checks import Small, calibrated, images
from torch import fx, nn

import fxquant


def add_exp(graph):
    with graph.inserting_before(output := graph.output_node()):
        output.args = (graph.call_function(torch.exp, output.args),)
    return graph


def retarget(graph):
    next(node for node in graph.nodes if node.op == "call_module").target = "head"


def drop_result(graph):
    graph.output_node().args = (None,)


@pytest.mark.parametrize("edit", [add_exp, retarget, drop_result])
@pytest.mark.parametrize("finish", [lambda model: model, fxquant.convert])
def test_an_edit_is_refused_and_leaves_no_trace(edit, finish):
    model = finish(calibrated(Small(), x := images()))
    wanted, code = model(x), model.code
    edit(model.graph)
    with pytest.raises(fxquant.ModelError, match="Edit the float model"):
        model.recompile()
    assert model(x).equal(wanted) and model.graph.python_code("self").src == code
    model.recompile()


def test_an_edit_is_refused_after_a_switch_of_mode():
    add_exp((prepared := fxquant.auto_prepare(Small().eval())).graph)
    with pytest.raises(fxquant.ModelError):
        prepared.train().recompile()


def test_an_edit_of_a_forward_that_stays_python_is_refused():
    prepared = fxquant.auto_prepare(nn.LSTM(4, 4))
    add_exp(prepared.graph)
    with pytest.raises(fxquant.ModelError):
        prepared.recompile()


@pytest.mark.parametrize("passed_on", [lambda graph: graph, copy.deepcopy])
def test_an_assigned_graph_is_refused(passed_on):
    prepared = fxquant.auto_prepare(Small())
    with pytest.raises(fxquant.ModelError):
        prepared.graph = add_exp(passed_on(prepared.graph))


def test_an_edit_without_recompile_reaches_nothing():
    prepared = calibrated(Small(), x := images())
    wanted = prepared(x)
    add_exp(prepared.graph)
    others = copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared))
    for model in (prepared, *others, fxquant.convert(prepared)):
        torch.testing.assert_close(model(x), wanted)


def test_a_pass_that_changes_nothing_is_accepted():
    prepared = calibrated(Small(), x := images())
    wanted, graph = prepared(x), prepared.graph
    for node in graph.nodes:
        node.args, node.meta["mine"] = tuple(node.args), 1
    prepared.graph = graph
    prepared.recompile()
    assert prepared.graph is graph and prepared(x).equal(wanted)


def test_an_edit_of_the_float_models_graph_holds_in_both_modes():
    traced = fx.symbolic_trace(nn.Sequential(nn.Linear(8, 4), nn.Dropout(0.5)))
    add_exp(traced.graph)
    traced.recompile()
    prepared = calibrated(traced, x := torch.randn(16, 8))
    assert all((m(x) > 0).all() for m in (fxquant.convert(prepared), prepared))
    assert (prepared.train()(x) > 0).all()
