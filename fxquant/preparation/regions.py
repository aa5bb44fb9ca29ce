"""Gives each module that holds weights a region, and lists those weights."""

import torch
from torch import nn

from fxquant.errors import PatternError, suggest
from fxquant.ir.reasons import Refusal, RefusalCode
from fxquant.normalize.names import layer_name
from fxquant.plan.context import Context
from fxquant.preparation.structure import chosen_forward, modules_of
from fxquant.prepared.detaching import detach
from fxquant.prepared.fitted_weights import watch_loads
from fxquant.prepared.parts import Parts
from fxquant.prepared.region import Builder, Region
from fxquant.prepared.store import STORE
from fxquant.prepared.usage import Usage
from fxquant.prepared.weights import Weight
from fxquant.spec.formats import WeightFormat
from fxquant.trace import leaves
from fxquant.trace.attributes import join
from fxquant.util.torch_private import child_table, parameter_table

_HOOKED = ("_orig", "_g", "_v")  # what pruning and the norm hooks compute a weight from


def install(parts: Parts, context: Context, builder: Builder) -> None:
    """A module that has a region keeps it, without its graphs: a wrapper may be calling it."""
    store, weights = parts.store, parts.weights
    earlier = {id(region.module): region for region in parts.regions.values()}
    parts.regions.clear()
    weights.clear()
    for path, module in modules_of(parts.root).items():
        if isinstance(module, torch.jit.ScriptModule):  # it is shared with the user's model
            continue
        for weight in _weights_of(module, path, context):
            weights.add(weight)
        if path and not _needs_region(module, path):
            continue
        region = earlier.pop(id(module), None)
        if region is None or chosen_forward(region):
            region = Region(module, path, 0, parts.interception, parts.step, builder)
            vars(module)["forward"] = region
        region.restart(path, len(parts.regions))
        if rule := path and context.library.rule_for_layer(module):
            region.refusal = Refusal.of(RefusalCode.COVERED_BY_RULE, rule.source, name=rule.name)
        parts.regions[path] = region
        if path:
            vars(module)[STORE] = store
    for region in earlier.values():
        region.builder = None
        detach(region.module)
    store.usage = Usage(len(parts.regions), len(weights.by_path))
    watch_loads(weights, store)
    child_table(parts.root)[STORE] = child_table(parts.root).pop(STORE, store)  # it loads last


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
            kind = "linear" if parameter.dim() == 2 else f"conv{min(parameter.dim() - 2, 3)}d"
            number_format = WeightFormat.of(precision, context.target, kind)
            weights.append(Weight(full_path, module, number_format, is_declared))
    return weights
