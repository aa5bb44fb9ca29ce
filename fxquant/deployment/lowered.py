"""A module whose forward runs in another runtime."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxquant.deployment.agreement import check_agreement
from fxquant.deployment.capture import Runner, check_example
from fxquant.prepared.root import store_of
from fxquant.util.copying import structural_copy
from fxquant.util.values import Arguments, map_tensors, tensors_in

_KEPT_SHAPES = 8


class Lowered(nn.Module):
    """Runtimes are fastest on fixed shapes, so it compiles once for each shape that it meets."""

    def __init__(
        self,
        model: nn.Module,
        compile_model: Callable[[nn.Module, Arguments], Runner],
        example: Arguments,
    ) -> None:
        super().__init__()
        self.model, self.compile_model, self.training = model, compile_model, False
        self.compiled: dict[str, tuple[Runner, Any]] = {}
        self._for(example)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "compiled": {}}

    def _for(self, call: Arguments) -> tuple[Runner, Any]:
        key = repr(call.map(lambda tensor: (tensor.shape, tensor.dtype)))
        if key not in self.compiled:
            check_example(self.model, call)
            run = self.compile_model(self.model, call)
            name = store_of(self.model, "lower").target.name
            check_agreement(self.model, call, run(tensors_in((call.args, call.kwargs))), name)
            with torch.no_grad():
                structure = call.feed(structural_copy(self.model, clone=True))
            self.compiled = dict([*self.compiled.items(), (key, (run, structure))][-_KEPT_SHAPES:])
        return self.compiled[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        run, structure = self._for(Arguments(args, kwargs))
        outputs = iter(run(tensors_in((args, kwargs))))
        return map_tensors(structure, lambda _: next(outputs))
