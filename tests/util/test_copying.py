import copy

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
