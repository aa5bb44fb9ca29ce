"""Attaches a store, regions and a compiler to a copy of the user's model."""

from collections.abc import Callable
from typing import TypeVar

from torch import nn

from fxquant.normalize.names import NameBook
from fxquant.plan.context import Context
from fxquant.preparation import pretrained, regions
from fxquant.preparation.compiler import Compiler
from fxquant.prepared.interception import Interception
from fxquant.prepared.norm_modes import NormModes
from fxquant.prepared.parts import Parts
from fxquant.prepared.root import make_root
from fxquant.prepared.store import STORE, Store
from fxquant.prepared.training_step import TrainingStep
from fxquant.prepared.weights import WeightIndex
from fxquant.trace.exclusions import TraceExclusions
from fxquant.util.modes import is_facade
from fxquant.util.subclassing import extend
from fxquant.util.torch_private import child_table, load_pre_hooks

C = TypeVar("C", bound=Compiler)


def attach(
    model: nn.Module,
    compiler_type: type[C],
    context: Context,
    exclusions: TraceExclusions,
    names: NameBook,
) -> C:
    """Changes ``model``, which must be a copy. No graph is built yet."""
    store, weights = Store(), WeightIndex()
    interception = Interception(store, weights, context.target)
    step = TrainingStep(store, NormModes(model, store), has_facade=is_facade(model))
    parts = Parts(model, context.target, context.selection.config, store, interception, step)
    compiler = compiler_type(parts, context, exclusions, names)
    regions.install(parts, context, compiler)
    store.train(model.training)
    make_root(parts)
    for mixin in pretrained.mixins_for(model):
        extend(model, mixin)
    return compiler


def detacher(model: nn.Module) -> Callable[[], None]:
    """A function that takes back what ``attach`` will do to ``model``, however far it gets."""
    cls, attributes = type(model), [(vars(m), dict(vars(m))) for m in model.modules()]

    def detach() -> None:
        model.__class__ = cls
        child_table(model).pop(STORE, None)
        for module in model.modules():
            load_pre_hooks(module).pop(STORE, None)
        for live, earlier in attributes:
            live.update(earlier)
            for name in live.keys() - earlier.keys():
                del live[name]

    return detach
