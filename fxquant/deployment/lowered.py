"""A module whose forward runs in another runtime."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from fxquant.deployment import registry
from fxquant.deployment.agreement import check_agreement
from fxquant.deployment.capture import check_example
from fxquant.deployment.protocol import BackendJob, Runner
from fxquant.prepared.parts import parts_of
from fxquant.stored import Stored
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments, map_tensors, structure_of, tensors_in

_KEPT_SHAPES = 8


def compile_checked(model: nn.Module, example: Arguments) -> Runner | nn.Module:
    target = parts_of(model, "lower").target
    installed = registry.by_name(target.runtime)
    job = BackendJob(model, example, dict(installed.backend.options))
    with installed.importing(f"Running on {target.name}"):
        compiled = installed.backend.compile(job)
    is_module = isinstance(compiled, nn.Module)
    outputs = tensors_in(example.feed(compiled)) if is_module else compiled(job.inputs)
    check_agreement(model, example, outputs, target.name)
    return compiled


class Lowered(Stored, nn.Module):
    """Runtimes are fastest on fixed shapes, so it compiles once for each shape that it meets."""

    def __init__(self, model: nn.Module, example: Arguments, run: Runner) -> None:
        super().__init__()
        self.model, self.training = model, False
        self.compiled: dict[Hashable, tuple[Runner, object]] = {}  # with an output to fill in
        self._add(example, run)

    def _to_data(self) -> dict[str, Any]:
        return super()._to_data() | {"compiled": {}}

    def _add(self, call: Arguments, run: Runner) -> tuple[Runner, object]:
        with torch.no_grad():
            entry = run, call.feed(structural_copy(self.model, clone=True))
        entries = [*self.compiled.items(), (structure_of((call.args, call.kwargs)), entry)]
        self.compiled = dict(entries[-_KEPT_SHAPES:])
        return entry

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (entry := self.compiled.get(structure_of((args, kwargs)))) is None:
            check_example(self.model, call := Arguments(args, kwargs))
            entry = self._add(call, compile_checked(self.model, call))
        run, output = entry
        tensors = iter(run(tensors_in((args, kwargs))))
        return map_tensors(output, lambda _: next(tensors))
