"""Keeps a prepared model's plan true while its owner edits or moves it."""

from typing import Any

import torch
from torch import nn

from fxquant.ir.reasons import RefusalCode
from fxquant.preparation import regions
from fxquant.preparation.compiler import Compiler
from fxquant.preparation.inheritance import Inheritance
from fxquant.preparation.sharing import SharedBuffers
from fxquant.preparation.structure import Structure, chosen_forward, modules_of, own_new_layers
from fxquant.prepared.detaching import float_copy
from fxquant.prepared.region import building
from fxquant.spec.selection import Selection
from fxquant.stored import Stored
from fxquant.util.ownership import Owned
from fxquant.util.torch_private import hidden_from_compiler

# Tracing again would not find these refusals.
_LASTING = (RefusalCode.KEEP_PYTHON, RefusalCode.WRONG_AS_GRAPH, RefusalCode.STORED_DECISION)


class Upkeep(Owned, Stored):
    """A prepared model's ``Keeper``."""

    def __init__(self, compiler: Compiler, structure: Structure | None) -> None:
        self._from_data({"compiler": compiler, "structure": structure, "was_edited": False})

    def _to_data(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("compiler", "structure", "was_edited")}

    def _from_data(self, data: dict[str, Any]) -> None:
        self.compiler: Compiler = data["compiler"]
        self.structure: Structure | None = data["structure"]  # a version 1 pickle has none
        self.was_edited: bool = data["was_edited"]
        self.shared: SharedBuffers | None = None
        self.unfinished: Inheritance | None = None
        self.placement: object = None  # the first weight's dtype and device

    def follow_move(self) -> None:
        """The float source shares the parameters, so moving it has moved those."""
        parts = self.compiler.parts
        first = next(iter(parts.weights.by_path.values()), None)
        tensor = None if first is None else first.tensor()
        if tensor is not None and self.placement != (placement := (tensor.dtype, tensor.device)):
            self.placement = placement
            if self._follow_buffers() and not tensor.is_meta:
                parts.store.to(tensor.device)

    def _follow_buffers(self) -> bool:
        if self.shared is None or self.shared.prepared is not self.compiler.parts.root:
            return False
        self.shared.follow()
        return True

    @hidden_from_compiler
    def follow_changes(self) -> None:
        self.follow_move()
        self._follow_buffers()
        with building:
            if self.unfinished or self._structure().is_edited(self.compiler.parts.regions.values()):
                with torch.inference_mode(False), self._structure().without_later_hooks():
                    self._plan_again()

    def accept_changes(self) -> None:
        """What a forward does to its own model is no edit: it would do so on each call."""
        if (earlier := self._structure()).is_edited(()):
            self.structure = Structure(earlier.root, ())
            self.structure.norms, self.structure.hooked = earlier.norms, earlier.hooked

    def _structure(self) -> Structure:
        self.structure = self.structure or Structure(self.compiler.parts.root, ())
        return self.structure

    def inheritance_for(self, model: nn.Module) -> Inheritance:
        parts, sites = self.compiler.parts, self.compiler.context.sites
        return Inheritance(parts, self._structure(), sites, modules_of(model))

    def inherit(self, inheritance: Inheritance) -> None:
        inheritance.hand_to(self.compiler.parts, self._structure(), self.compiler.context.sites)

    def _plan_again(self) -> None:
        """If this is cut short, the next call starts it again."""
        compiler, parts, context = self.compiler, self.compiler.parts, self.compiler.context
        if self.unfinished is None:
            own_new_layers(parts.root, set(map(id, self._structure().modules.values())))
            self.unfinished, self.was_edited = self.inheritance_for(parts.root), True
            self._rename(self.unfinished)
        context.selection = Selection(parts.config, float_copy(parts.root))
        context.sites, context.unfoldable = {}, frozenset()
        compiler.forget_plans()
        parts.store.retired = {}  # a name may now mean another layer
        regions.install(parts, context, compiler)
        compiler.complete(compiler.called)
        self.structure = Structure(parts.root, parts.regions.values())
        self.inherit(self.unfinished)
        self.unfinished = None
        if parts.norm_modes.applied:
            parts.norm_modes.apply(True)

    def _rename(self, earlier: Inheritance) -> None:
        compiler, context = self.compiler, self.compiler.context
        python = {path: r for path, r in compiler.exclusions.python.items() if r.code in _LASTING}
        compiler.exclusions.python = earlier.renamed_keys(python)
        compiler.called = list(earlier.renamed_keys(dict.fromkeys(compiler.called)))
        # An op without namesakes gets the same name anyway, though other code may now call it.
        others = tuple(
            f"{p}.".lstrip(".") for p, r in compiler.parts.regions.items() if chosen_forward(r)
        )
        places = compiler.names.places.items()
        kept = {
            stem: each for stem, each in places if len(each) > 1 and not stem.startswith(others)
        }
        compiler.names.places = earlier.renamed_keys(kept)
        context.example_outputs = earlier.renamed_keys(context.example_outputs)
        compiler.example_run = None


def keep_up(compiler: Compiler) -> Upkeep:
    """From now on. All its graphs must be built."""
    parts = compiler.parts
    parts.step.keeper = upkeep = Upkeep(compiler, Structure(parts.root, parts.regions.values()))
    return upkeep


def upkeep_of(module: nn.Module) -> Upkeep | None:
    """Of the prepared model that has this module, or any inside it."""
    steps = (getattr(vars(inner).get("forward"), "step", None) for inner in module.modules())
    keepers = (getattr(step, "keeper", None) for step in steps)
    return next((keeper for keeper in keepers if isinstance(keeper, Upkeep)), None)
