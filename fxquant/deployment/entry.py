"""Finds what ``export`` and ``lower`` deploy: a converted model, a part of it or a method."""

import dataclasses
from typing import Any

from torch import Tensor, nn

from fxquant.conversion.extraction import extracted
from fxquant.conversion.weights import use_corrected_biases
from fxquant.deployment import tolerance
from fxquant.deployment.call import Call
from fxquant.deployment.expectation import rejection
from fxquant.deployment.inputs import Inputs
from fxquant.deployment.key_values import caches_in
from fxquant.deployment.simulation import Simulation
from fxquant.errors import ExportError, FallbackWarning, ModelError, suggest
from fxquant.layers.integer import FixedQuantizer
from fxquant.prepared.parts import PARTS, Parts, own_parts, parts_of
from fxquant.prepared.region import Region
from fxquant.prepared.store import STORE
from fxquant.stored import Stored
from fxquant.util import warning_filters
from fxquant.util.torch_private import BUFFERS, child_table

_SAME_FUNCTION = 0.1  # the error that rounded biases may explain, as a share of an output


class Entry(Stored, nn.Module):
    """A model whose forward is a method of one module of a converted model, as that runs there."""

    def __init__(self, whole: Parts, path: str, method: str) -> None:
        super().__init__()
        module, self.method, self.training = whole.root.get_submodule(path), method, False
        child_table(self).update(child_table(module) | {STORE: whole.store})
        vars(self)[BUFFERS] = vars(module)[BUFFERS]  # state goes by its path from the part
        vars(self).update({"called": module, PARTS: dataclasses.replace(whole, root=self)})

    @property
    def forward(self) -> Any:  # type: ignore[override]
        return getattr(self.called, self.method)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        function: Any = self.called if self.method == "forward" else self.forward  # for its hooks
        return function(*args, **kwargs)


def locate(module: object, caller: str) -> tuple[Parts, str]:
    """The converted model that a module is, wraps or belongs to; and the module's path in it."""
    inner = list(module.modules()) if isinstance(module, nn.Module) else []
    regions = (vars(each).get("forward") for each in inner)
    region = next((each for each in regions if isinstance(each, Region)), None)
    if region is None or any(map(own_parts, inner)):
        parts, path = parts_of(module, caller), ""
    else:
        parts = parts_of(region.step.norm_modes.root, caller)
        found = (path for path, each in parts.root.named_modules() if each is module)
        if not (path := next(found, "")):
            raise ModelError(
                f"{caller}() got a new module around parts of a prepared model. Pass it one part, "
                "or name a method of the whole that calls them, with method=."
            )
    if not parts.store.is_converted:
        raise ModelError(f"{caller}() got a prepared model. Pass it fxquant.convert(prepared).")
    return parts, path


def as_model(whole: Parts, path: str, method: str, example: Call) -> nn.Module:
    """A converted model whose forward is that method of the module at ``path``."""
    module = whole.root.get_submodule(path)
    if not isinstance(method, str) or not callable(getattr(module, method, None)):
        own = [name for name in dir(type(module)) if not hasattr(nn.Module, name)]
        raise ModelError(
            f"{path or 'The model'} has no method {method!r}. {suggest(str(method), own)}"
        )
    is_whole = not path and method == "forward"
    # Calibration seldom passes a cache, so the whole may lack a graph for such a call too.
    if is_whole and (isinstance(module, Entry) or not caches_in(example.args, example.kwargs)):
        return module
    simulation = Simulation(entry := Entry(whole, path, method))
    try:
        simulation.first(example)
    except FallbackWarning:  # its graphs are inside those of the whole
        model = extracted(whole, path, method, example.feed)
        _refuse_if_cut_apart(model, entry, example, f"{path or 'The model'}.{method}")
        return model
    except Exception as error:  # noqa: BLE001 - it is raised, with one more class
        raise rejection(error) from None
    return module if is_whole else entry


def _refuse_if_cut_apart(model: nn.Module, entry: Entry, example: Call, name: str) -> None:
    """Without rounding, the part must compute what it does when Python calls it in the whole."""
    drawn = Inputs(own := Simulation(model), example).drawn(example, only_floats=True)
    call = drawn if own.attempt(drawn) else example
    own.reset()

    def unrounded(simulation: Simulation) -> list[Tensor]:
        use_corrected_biases(simulation.model)
        for quantizer in parts_of(simulation.model, "export").store.all_of(FixedQuantizer):
            quantizer.is_rounding = False
        with warning_filters.ignored(FallbackWarning):
            return list(map(tolerance.as_real, simulation.run(call).outputs))

    for wanted, got in zip(unrounded(Simulation(entry)), unrounded(own), strict=True):
        is_comparable = wanted.is_floating_point() and wanted.shape == got.shape
        if (
            is_comparable
            and tolerance.judge(wanted, got, wanted, [wanted], True).error > _SAME_FUNCTION
        ):
            raise ExportError(
                f"{name} cannot be taken out of the model: one of its layers has a BatchNorm or a "
                "smoothing factor folded in from outside it. Export a part that holds both, or "
                "calibrate with balance=False."
            )
