"""The parts of a prepared or converted model, and how to find them from the model."""

from dataclasses import dataclass, field

from torch import nn

from fxquant.errors import ModelError
from fxquant.prepared.interception import Interception
from fxquant.prepared.norm_modes import NormModes
from fxquant.prepared.region import Builder, Region, is_model_running
from fxquant.prepared.store import STORE, Store
from fxquant.prepared.training_step import TrainingStep
from fxquant.prepared.weights import WeightIndex
from fxquant.spec.config import Config
from fxquant.spec.targets import Target
from fxquant.stored import Stored
from fxquant.util.copying import Attachment

PARTS = "_fxquant_parts"  # the root's attribute


@dataclass(eq=False)
class Parts(Attachment, Stored):
    """A public function finds this, and hands each helper only the parts that it needs."""

    root: nn.Module
    target: Target
    config: Config
    store: Store  # our modules and tensors
    interception: Interception  # for Python forwards
    step: TrainingStep
    regions: dict[str, Region] = field(default_factory=dict)  # by module path
    recipe: dict[str, object] = field(default_factory=dict)  # if converted: how to do so again

    @property
    def weights(self) -> WeightIndex:
        return self.interception.weights

    @property
    def norm_modes(self) -> NormModes:
        return self.step.norm_modes

    @property
    def builder(self) -> Builder | None:
        """None for a converted model, which builds no more graphs."""
        return self.regions[""].builder

    def follow_changes(self) -> None:
        """Bring the plan up to date with any edit or move of the model."""
        if (keeper := self.step.keeper) is not None and not is_model_running():
            keeper.follow_changes()


def own_parts(module: nn.Module) -> Parts | None:
    """If the module is itself the root of a prepared or converted model."""
    return vars(module).get(PARTS)


def parts_of(model: object, caller: str) -> Parts:
    """Also from inside a wrapper such as DDP or ``torch.compile``."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if (parts := next(filter(None, map(own_parts, modules)), None)) is None:
        if isinstance(model, nn.Module) and any(STORE in vars(m) for m in model.modules()):
            raise ModelError(
                f"{caller}() got a part of a prepared model. Pass it the whole, or prepare the "
                "part again with fxquant.auto_prepare, which keeps its ranges."
            )
        raise ModelError(
            f"{caller}() needs a prepared model, but got a {type(model).__name__} that is not one. "
            "Pass it what fxquant.auto_prepare(model) returns."
        )
    return parts


def trainable_parts(prepared: object, caller: str) -> Parts:
    parts = parts_of(prepared, caller)
    if parts.store.is_converted:
        raise ModelError(f"{caller}() got a converted model. Pass it the prepared one.")
    parts.follow_changes()
    return parts
