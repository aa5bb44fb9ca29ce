"""Attaches a store, regions and a compiler to a copy of the user's model."""

from collections.abc import Iterable

import torch
from torch import nn

from fxquant.errors import PatternError, suggest
from fxquant.normalize.names import NameBook, layer_name
from fxquant.plan.context import Context
from fxquant.preparation.compiler import Compiler
from fxquant.prepared.region import Region
from fxquant.prepared.root import make_root
from fxquant.prepared.store import STORE, Store
from fxquant.prepared.training_step import OptimizerWatch
from fxquant.prepared.weights import Weight
from fxquant.spec.formats import ActivationFormat, WeightFormat
from fxquant.trace import leaves
from fxquant.trace.attributes import join
from fxquant.trace.recorder import Refusal
from fxquant.trace.tracer import TraceExclusions

_HOOKED = ("_orig", "_g", "_v")  # what pruning and the norm hooks compute a weight from


def attach(
    model: nn.Module,
    compiler_type: type[Compiler],
    context: Context,
    exclusions: TraceExclusions,
    names: NameBook,
) -> Compiler:
    """Changes ``model``, which must be a copy. No graph is built yet."""
    store = Store(context.target, context.selection.config)
    store.train(model.training)
    compiler = compiler_type(store, context, exclusions, names)
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule):  # it is shared with the user's model
            continue
        store.weights.update((weight.path, weight) for weight in _weights_of(module, path, context))
        if path and not _needs_region(module, path):
            continue
        region = store.regions[path] = Region(module, path, store, compiler)
        if rule := path and context.library.rule_for_layer(module):
            region.refusal = Refusal(f"is covered by the rule for {rule.name}", rule.source)
        vars(module)["forward"] = region
        if path:
            vars(module)[STORE] = store
    make_root(model, store)
    return compiler


def complete(compiler: Compiler, also_called: Iterable[str]) -> None:
    """Build every graph, and fix the set of state_dict keys."""
    store, context = compiler.store, compiler.context
    compiler.build_all(also_called)
    # Python code may call any layer, or use any weight, by itself: keep quantizers for that.
    for weight in store.weights.values():
        _reserve(weight, store, context)
    store.is_open = False
    if next(store.parameters(), None) is not None:
        store.optimizer_watch = OptimizerWatch()
    context.available = {key[1] for key in store.attributes if key[0] == "quantize"}
    tensors = (*store.regions[""].module.parameters(), *store.regions[""].module.buffers())
    store.to(tensors[0].device if tensors else "cpu")


def _reserve(weight: Weight, store: Store, context: Context) -> None:
    tensor, groups = weight.tensor(), getattr(weight.owner, "groups", 1)
    precision = context.selection.precision(weight.path.rpartition(".")[0], weight.name)
    assert tensor is not None and precision is not None
    groups = groups if isinstance(groups, int) else 1
    store.provide_weight_quantizer(weight.name, weight.format, tensor.shape, groups)
    if precision.activation_bits is not None:
        ends = ["input", "output"] + ["input1", "input2"] * (weight.attribute == "in_proj_weight")
        for end in ends:
            store.provide_quantizer(
                f"{weight.name}.{end}", ActivationFormat.of(precision, context.target)
            )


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
    parameters = {name: p for name, p in module._parameters.items() if p is not None}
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
