"""Faults in the integer format, in x86's kernels, and in how any back end runs a file."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxquant.backends.x86.kernels import Kernel
from fxquant.deployment.protocol import Runner
from fxquant.prepared.parts import parts_of

Document = dict[str, Any]
FormatFault = Callable[[Document, dict[str, Tensor], random.Random], None]
KernelFault = Callable[[nn.Module, random.Random], None]


def _tensor(op: str, field: str, edit: Callable[[Tensor], Tensor]) -> FormatFault:
    def plant(document: Document, tensors: dict[str, Tensor], dice: random.Random) -> None:
        name = dice.choice([n[field] for n in document["nodes"] if n["op"] == op and field in n])
        tensors[name] = edit(tensors[name])

    return plant


def _field(field: str, edit: Callable[[Any], Any]) -> FormatFault:
    def plant(document: Document, tensors: dict[str, Tensor], dice: random.Random) -> None:
        node = dice.choice([node for node in document["nodes"] if field in node])
        node[field] = edit(node[field])

    return plant


IN_FORMAT: dict[str, FormatFault] = {
    "multiplier 12% too small": _tensor("layer", "multiplier", lambda m: m - m // 8),
    "shift off by one": _tensor("layer", "shift", lambda shift: shift + 1),
    "bias shifted": _tensor("layer", "bias_shift", lambda shift: shift + 2),
    "add's multipliers swapped": _tensor("add", "multiplier", lambda m: m.flip(0)),
    "lookup table off by two": _tensor("lookup", "table", lambda table: table.roll(2)),
    "zero points not subtracted": _field("input_zero_points", lambda zeros: [0] * len(zeros)),
    "upper limit halved": _field("output", lambda e: e | {"max": e["max"] // 2}),
    "lower limit dropped": _field("output", lambda e: e | {"min": -e["max"]}),
    "truncates in place of rounding": lambda document, *_: document.update(rounding="floor"),
}


def _kernel(name: str, edit: Callable[[Any], Any]) -> KernelFault:
    def plant(lowered: nn.Module, dice: random.Random) -> None:
        variants = (v for each in parts_of(lowered, "").regions.values() for v in each.variants)
        targets = (node.target for v in variants if v.program for node in v.program.graph.nodes)
        kernel = dice.choice([k for k in targets if isinstance(k, Kernel) and getattr(k, name)])
        setattr(kernel, name, edit(getattr(kernel, name)))

    return plant


IN_KERNELS: dict[str, KernelFault] = {
    "kernel's input scale": _kernel("source", lambda q: q._replace(scale=q.scale * 1.25)),
    "kernel's output zero point": _kernel("result", lambda q: q._replace(zero_point=128)),
    "kernel's summand scale": _kernel("summand", lambda q: q._replace(scale=q.scale / 2)),
}


def _inputs(edit: Callable[[Tensor], Tensor]) -> Callable[[Runner], Runner]:
    return lambda run: lambda inputs: run([edit(x).contiguous() for x in inputs])


def _outputs(edit: Callable[[Tensor], Tensor]) -> Callable[[Runner], Runner]:
    return lambda run: lambda inputs: [edit(y) for y in run(inputs)]


def _remembering(edit: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Runner], Runner]:
    """``edit`` gets an output of the first call at this shape, and of the present one."""

    def wrap(run: Runner) -> Runner:
        first: dict[object, Sequence[Tensor]] = {}

        def faulty(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
            outputs = run(inputs)
            kept = first.setdefault(tuple(x.shape for x in inputs), outputs)
            return outputs if kept is outputs else list(map(edit, kept, outputs))

        return faulty

    return wrap


def _last_value_lost(y: Tensor) -> Tensor:
    y = y.clone()
    y.view(-1)[-1] = torch.nan if y.is_floating_point() else -1
    return y


IN_RUNNER: dict[str, Callable[[Runner], Runner]] = {
    "input ignored": _inputs(torch.zeros_like),
    "input truncated to integers": _inputs(lambda x: x.long().to(x.dtype)),
    "input read as channels-last": _inputs(lambda x: x.movedim(1, -1).reshape(x.shape)),
    "first sample for all": _inputs(lambda x: x[:1].expand_as(x)),
    "batch reversed": _outputs(lambda y: y.flip(0)),
    "output of zeros": _outputs(torch.zeros_like),
    "output 10% too large": _outputs(lambda y: (y * 1.1).to(y.dtype)),
    "last column lost": _outputs(lambda y: torch.cat((y[..., :-1], 0 * y[..., -1:]), -1)),
    "one value is not a number": _outputs(_last_value_lost),
    "output of the first call": _remembering(lambda first, now: first.clone()),
    "output added to the first call's": _remembering(torch.add),
    "output buffer used again": _remembering(lambda first, now: first.copy_(now)),
}


def _frozen(edit: Callable[[Runner, Sequence[Tensor], int], Sequence[Tensor]]) -> Any:
    return lambda run, batch: lambda inputs: edit(run, inputs, batch)


def _at_batch(inputs: Sequence[Tensor], batch: int) -> list[Tensor]:
    return [x[torch.arange(batch) % len(x)] for x in inputs]


# Each is right at the example's batch size, which it is given.
IN_SIZES: dict[str, Callable[[Runner, int], Runner]] = {
    "batch size frozen": _frozen(lambda run, inputs, batch: run(_at_batch(inputs, batch))),
    "count frozen in a mean": _frozen(
        lambda run, inputs, batch: [(y * len(y) / batch).to(y.dtype) for y in run(inputs)]
    ),
    "rows beyond the example's repeated": _frozen(
        lambda run, inputs, batch: _at_batch(run([x[:batch] for x in inputs]), len(inputs[0]))
    ),
}
