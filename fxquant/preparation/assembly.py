"""Attaches a store, regions and a compiler to a copy of the user's model."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from fxquant.errors import PatternError, suggest
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.normalize.names import NameBook, layer_name
from fxquant.plan.context import Context
from fxquant.preparation.compiler import Compiler
from fxquant.prepared.interception import Interception
from fxquant.prepared.norm_modes import NormModes
from fxquant.prepared.parts import Parts
from fxquant.prepared.region import Region
from fxquant.prepared.root import make_root
from fxquant.prepared.store import STORE, Store
from fxquant.prepared.training_step import TrainingStep
from fxquant.prepared.usage import Usage
from fxquant.prepared.weights import Weight, WeightIndex
from fxquant.spec.formats import WeightFormat
from fxquant.trace import leaves
from fxquant.trace.attributes import join
from fxquant.trace.exclusions import TraceExclusions
from fxquant.util.torch_private import child_table, parameter_table

C = TypeVar("C", bound=Compiler)
_HOOKED = ("_orig", "_g", "_v")  # what pruning and the norm hooks compute a weight from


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
    step = TrainingStep(store, NormModes(model, store))
    parts = Parts(model, context.target, context.selection.config, store, interception, step)
    compiler = compiler_type(parts, context, exclusions, names)
    for path, module in dict(model.named_modules()).items():
        if isinstance(module, torch.jit.ScriptModule):  # it is shared with the user's model
            continue
        for weight in _weights_of(module, path, context):
            weights.add(weight)
        if path and not _needs_region(module, path):
            continue
        region = Region(module, path, len(parts.regions), interception, step, compiler)
        if rule := path and context.library.rule_for_layer(module):
            region.refusal = Refusal.of(RefusalCode.COVERED_BY_RULE, rule.source, name=rule.name)
        vars(module)["forward"] = parts.regions[path] = region
        if path:
            vars(module)[STORE] = store
    store.usage = Usage(len(parts.regions), len(weights.by_path))
    store.train(model.training)
    make_root(parts)
    return compiler


def detacher(model: nn.Module) -> Callable[[], None]:
    """A function that takes back what ``attach`` will do to ``model``, however far it gets."""
    cls, attributes = type(model), [(vars(m), dict(vars(m))) for m in model.modules()]

    def detach() -> None:
        model.__class__ = cls
        child_table(model).pop(STORE, None)
        for live, earlier in attributes:
            live.update(earlier)
            for name in live.keys() - earlier.keys():
                del live[name]

    return detach


def _needs_region(module: nn.Module, path: str) -> bool:
    is_op = "parametrizations" in path.split(".")
    tensors = (*module.parameters(), *module.buffers())
    holds_weights = any(tensor.dim() > 1 for tensor in tensors)
    return (
        leaves.has_forward(module)
        and holds_weights
        and not is_op
        and not leaves.is_tensor_op(module)
    )


def _weights_of(module: nn.Module, path: str, context: Context) -> list[Weight]:
    rule = context.library.rule_for_layer(module) if path else None
    parameters = {name: p for name, p in parameter_table(module).items() if p is not None}
    for name in rule.weights if rule else ():
        if name not in parameters or parameters[name].dim() < 2:
            matrices = [n for n in parameters if parameters[n].dim() > 1]
            raise PatternError(
                f"Rule ({rule and rule.source}): {path} has no parameter '{name}' of two or more "
                f"axes. {suggest(name, matrices)}"
            )
    weights = []
    is_norm = isinstance(module, nn.LayerNorm | nn.RMSNorm) or "parametrizations" in path.split(".")
    for name, parameter in parameters.items():
        full_path = join(path, name)
        precision = context.selection.precision(path, layer_name(full_path))
        is_listed = rule is None or name in rule.weights
        if (
            precision
            and is_listed
            and not is_norm
            and parameter.dim() > 1
            and parameter.is_floating_point()
        ):
            is_matrix = parameter.numel() > max(parameter.shape)
            is_declared = rule is not None or (
                "weight" in name and is_matrix and not name.endswith(_HOOKED)
            )
            weights.append(
                Weight(full_path, module, WeightFormat.of(precision, context.target), is_declared)
            )
    return weights
