import collections
import copy
import functools
import types
import weakref

import numpy
import pytest
import torch
from torch import nn

from fxquant.util.copying import structural_copy


def negate(layer, inputs, output):
    return -output


def test_a_hooks_handle_follows_the_layer_that_was_copied():
    model, stranger, x = nn.Identity(), nn.Identity(), torch.ones(())
    model.handles = [each.register_forward_hook(negate) for each in (model, stranger)]
    twin = structural_copy(model)
    for handle in twin.handles:
        handle.remove()
    assert [each(x).item() for each in (model, twin, stranger)] == [-1, 1, 1]
    del model
    assert copy.deepcopy(twin)(x) == 1


def test_a_container_is_shared_only_if_someone_else_holds_it():
    model, config, layers = nn.Identity(), {"sizes": [1]}, [nn.ReLU()]
    model.config, model.layers, model.own = config, layers, [0]
    twin = structural_copy(model)
    assert twin.config is config
    assert twin.own is not model.own and twin.layers[0] is not layers[0]
    assert structural_copy(model, clone=True).config is not config


class Helper:
    def __init__(self, layer):
        self.layer, self.seen = layer, []

    def watch(self, layer, inputs, output):
        self.seen.append(output)


Pair = collections.namedtuple("Pair", "layer gain")
HOLDERS = {
    "key": (lambda layer: {layer: 1}, lambda held: next(iter(held))),
    "set": (lambda layer: {layer}, lambda held: next(iter(held))),
    "object": (Helper, lambda held: held.layer),
    "nested": (lambda layer: [Helper(Helper(layer))], lambda held: held[0].layer.layer),
    "namespace": (lambda layer: types.SimpleNamespace(layer=layer), lambda held: held.layer),
    "named tuple": (lambda layer: Pair(layer, 1), lambda held: held.layer),
    "method": (lambda layer: [Helper(layer).watch], lambda held: held[0].__self__.layer),
    "weak reference": (weakref.ref, lambda held: held()),
    "weak proxy": (lambda layer: [weakref.proxy(layer)], lambda held: held[0].eval()),
}


@pytest.mark.parametrize("clone", [False, True])
@pytest.mark.parametrize("name", HOLDERS)
def test_whatever_leads_to_a_layer_leads_to_its_copy(name, clone):
    model, (hold, find) = nn.Sequential(nn.Dropout()), HOLDERS[name]
    model.held = hold(model[0])
    twin = structural_copy(model, clone=clone)
    assert find(twin.held) is twin[0] and find(model.held) is model[0]


def test_a_trainer_and_a_recorder_that_the_user_holds_are_not_copied():
    model = nn.Sequential(nn.Identity())
    model.trainer = trainer = Helper(model)
    model[0].register_forward_hook((recorder := Helper(model[0])).watch)
    model[0].register_forward_hook(functools.partial(lambda to, *_: to.append(1), calls := []))
    (twin := structural_copy(model))(torch.ones(()))
    assert twin.trainer is trainer and len(recorder.seen) == len(calls) == 1


def test_a_config_is_shared_however_deep_it_lies_and_with_functions_in_it():
    model, config = nn.Identity(), {"act": torch.tanh}
    model.settings = {"head": [config]}
    assert structural_copy(model).settings["head"][0] is config


def test_a_clone_leaves_the_state_in_the_models_own_objects_alone():
    model = nn.Identity()
    model.helper, model.counts = Helper(None), numpy.zeros(1)
    twin = structural_copy(model, clone=True)
    twin.helper.seen.append(1)
    twin.counts += 1
    assert not model.helper.seen and not model.counts.any()
