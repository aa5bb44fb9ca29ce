"""Compares the kernels that a runtime has chosen with the plan."""

import sys
import traceback
import warnings
from collections.abc import Iterator

from torch import fx, nn

from fxquant.deployment import labels
from fxquant.deployment.protocol import Backend, BackendJob, Kernel, Runner
from fxquant.errors import FallbackWarning
from fxquant.ir.facts import call_facts
from fxquant.layers.integer import IntegerLayer
from fxquant.normalize.constants import fetch
from fxquant.prepared.parts import own_parts, parts_of
from fxquant.util.authors import Author, author
from fxquant.util.lists import some

_NAMED = 8  # ops in one warning


def warn_of_float_layers(
    job: BackendJob, backend: Backend, runner: Runner | nn.Module | None
) -> None:
    """``runner`` is what the back end's ``write`` or ``compile`` has returned for the job."""
    if names := float_ops(kernels_of(job, backend, runner) or []):
        warnings.warn(
            f"The runtime computes {len(names)} of the ops in float that the report shows in "
            f"integers for {job.target.name}: {some(names, _NAMED)}. It has no integer "
            "kernel for them as they stand, so they gain no speed. fxquant.inspect(prepared, "
            "example, check_export=True) lists its kernels; Config(keep_float=[...]) spares such "
            "ops the rounding.",
            FallbackWarning,
            stacklevel=_level_of_user(),
        )


def _level_of_user() -> int:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1))]
    return next((i for i, file in enumerate(files, 1) if author(file) is Author.USER), 1)


def kernels_of(
    job: BackendJob, backend: Backend, runner: Runner | nn.Module | None
) -> list[Kernel] | None:
    """None if the back end cannot tell."""
    if runner is None:
        return None
    if (kernels := backend.kernels(job, runner)) is not None:
        return [Kernel(*kernel) for kernel in kernels]
    if isinstance(runner, nn.Module) and own_parts(runner) is not None:
        return list(_of_lowered_graphs(job.model, runner))
    return None


def float_ops(kernels: list[Kernel]) -> list[str]:
    """The ops that the plan runs in integers, and the runtime does not."""
    return list(dict.fromkeys(op for each in kernels if not each.is_integer for op in each.ops))


def _calls_kernel(node: fx.Node, module: nn.Module) -> bool:
    """A back end may give a layer a class of its own in place of replacing the node."""
    callee = fetch(module, str(node.target)) if node.op == "call_module" else None
    return isinstance(callee, IntegerLayer) and type(callee) is not IntegerLayer


def _of_lowered_graphs(converted: nn.Module, lowered: nn.Module) -> Iterator[Kernel]:
    """In a copy of the model, an op that the back end has not replaced still computes in float."""
    before, after = parts_of(converted, "lower"), parts_of(lowered, "lower")
    for path, region in before.regions.items():
        for planned, actual in zip(region.variants, after.regions[path].variants, strict=False):
            nodes, module = labels.integer_nodes(actual), after.regions[path].module
            left = {call_facts(node).name for node in nodes if not _calls_kernel(node, module)}
            for row in planned.rows:
                is_own_kernel = row.weight or row.group is None or row.name in left
                if row.integer_kernel and is_own_kernel:
                    yield Kernel(row.op, row.name not in left, (row.name,))
    for layer in labels.integer_direct_layers(after):
        yield Kernel(layer.layout.kind, type(layer) is not IntegerLayer, (layer.name,))
