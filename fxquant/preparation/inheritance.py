"""Hands what a model has learnt on to the plan that is made after an edit."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from fxquant.layers.affine import per_row
from fxquant.layers.norm import factor_of
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weight_quantizer import WeightQuantizer
from fxquant.preparation.structure import Structure
from fxquant.prepared.parts import Parts
from fxquant.prepared.usage import Run
from fxquant.prepared.weights import Weight
from fxquant.trace.attributes import join
from fxquant.util.torch_private import parameter_table

T = TypeVar("T")
_NO_EFFECT = ("batch_norm", "identity", "dropout")  # on where a quantizer stands
_SAME_WEIGHTS = 1e-2  # they may have been merged in half precision


class Inheritance:
    """It is made before the new plan. ``modules`` are those of the edited model, by path."""

    def __init__(
        self,
        parts: Parts,
        structure: Structure,
        sites: Mapping[str, str],
        modules: Mapping[str, nn.Module],
    ) -> None:
        store = parts.store
        self.structure, self.present, self.sites = structure, set(modules.values()), dict(sites)
        self.paths = structure.new_paths(modules)
        self.quantizers = list(store.all_of(Quantizer))
        self.fits = {quantizer.name: quantizer for quantizer in store.all_of(WeightQuantizer)}
        self.weights, self.usage, self.switches = parts.weights.all(), store.usage, store.switches
        self.regions = {path: region.index for path, region in parts.regions.items()}

    def renamed(self, name: str) -> str | None:
        """A name that starts with a module's path, as it is now. None if that module is gone."""
        path = name
        while (stem := path.partition(":")[0]) not in self.paths:
            path = path.rpartition(".")[0]
        if (new := self.paths[stem]) is None:
            return None
        return (join(new, name) if not stem and name else new + name[len(stem) :]).lstrip(".")

    def renamed_keys(self, table: Mapping[str, T]) -> dict[str, T]:
        return {
            new: value for key, value in table.items() if (new := self.renamed(key)) is not None
        }

    @torch.inference_mode()  # in which a model may have been unpickled
    def hand_to(self, parts: Parts, structure: Structure, sites: Mapping[str, str]) -> None:
        store, changed = parts.store, set[str]()
        store.switches.values.copy_(self.switches.values)
        # The Python code that called a module by itself may have gone with its parent.
        stayed = {p: i for p, i in self.regions.items() if self._has_its_parent(p)}
        for path, index in self.renamed_keys(stayed).items():
            for how in Run if path in parts.regions else ():
                if self.usage.has_run(index, how):
                    store.usage.note_run(parts.regions[path].index, how)
        for old in self.weights:
            new = parts.weights.by_path.get(self.renamed(old.path) or "")
            if new is None or new.tensor() is None:
                continue
            store.usage.take_use(new.index, self.usage, old.index)
            if not self._hand_fit(old, new, parts, structure):
                changed.add(new.name)
        self._hand_ranges(parts, sites, changed)

    def _has_its_parent(self, path: str) -> bool:
        return not self.paths.get(path) or self.paths[path.rpartition(".")[0]] is not None

    def _hand_fit(self, old: Weight, new: Weight, parts: Parts, structure: Structure) -> bool:
        """Returns whether the layer still computes what it did."""
        owner, norm = old.path.rpartition(".")[0], self.structure.norms.get(old.name)
        is_merged = (
            norm is not None and norm not in self.present and new.name not in structure.norms
        )
        factor = factor_of(norm) if is_merged else None  # type: ignore[arg-type]
        if tuple(new.shape) != self.structure.shapes[owner].get(old.attribute):
            return False
        if old.owner not in self.present and not _is_scaled(old, new, factor):
            return False
        if self._has_absorbed_an_adapter(owner):
            return False
        source, heir = self.fits.get(old.name), parts.store.find_weight_quantizer(new.name)
        if source and heir and (source.format, source.rows) == (heir.format, heir.rows):
            self._copy(source, heir, parts)
            if factor is not None:
                heir.scale_rows(factor)
        return True

    def _has_absorbed_an_adapter(self, path: str) -> bool:
        """Whether it has taken the place of its parent, whose other layers are gone."""
        parent = path.rpartition(".")[0]
        wrapper, layer = (self.structure.modules[each] for each in (parent, path))
        others = set(wrapper.modules()) - set(layer.modules())
        has_layers = any(p.dim() > 1 for m in others - self.present for p in m.parameters(False))
        return has_layers and wrapper not in self.present and bool(self.paths[path])

    def _hand_ranges(self, parts: Parts, sites: Mapping[str, str], changed: set[str]) -> None:
        """To the quantizer in the same place; or else in the same but for a merged BatchNorm."""
        sources, heirs = list(self.quantizers), list(parts.store.all_of(Quantizer))
        pairs = []
        for ignored in ((), _NO_EFFECT):
            by_place: dict[tuple[str | None, ...], Quantizer] = {}
            for quantizer in sources:
                *steps, layer = _place(quantizer.name, self.sites, ignored)
                by_place[*steps, self.renamed(layer)] = quantizer
            for heir in heirs:
                place = _place(heir.name, sites, ignored)
                is_outdated = place[-1] in changed and not place[0].startswith("input")
                source = by_place.pop(place, None)
                if source and not is_outdated and source.format == heir.format:
                    self._copy(source, heir, parts)
                    pairs += [(source, heir)] * source.is_calibrated
                    sources.remove(source)
            heirs = [heir for heir in heirs if not heir.is_calibrated]
            sources = [source for source in sources if source.is_calibrated]
        for source, heir in pairs:  # now that all factors are in place
            heir.range[:2] *= _widening(source.smoothing_factors(), heir.smoothing_factors())

    def _copy(self, source: nn.Module, heir: nn.Module, parts: Parts) -> None:
        for name, buffer in heir.named_buffers():
            if (value := getattr(source, name)) is not None and value.shape == buffer.shape:
                buffer.copy_(value)
        for name, parameter in heir.named_parameters():
            if parts.store.switches is self.switches:  # the same model, whose optimizer holds it
                parameter_table(heir)[name] = source.get_parameter(name)
            else:
                parameter.copy_(source.get_parameter(name))


def _place(name: str, sites: Mapping[str, str], ignored: tuple[str, ...]) -> tuple[str, ...]:
    """The end that a quantizer rounds, the ops back to a layer, and that layer's name."""
    op, _, end = name.rpartition(".")
    *steps, layer = sites[name].split(" ") if name in sites else (op,)
    return end, *(step for step in steps if step not in ignored), layer


def _widening(old: Tensor | None, new: Tensor | None) -> float:
    """By how much a range of smoothed values must grow to hold them under other factors."""
    if new is None:
        return 1.0 if old is None else old.max().item()
    ratios = 1 / new if old is None else (old if len(old) == len(new) else old.max()).to(new) / new
    return ratios.max().item()


def _is_scaled(old: Weight, new: Weight, factor: Tensor | None) -> bool:
    before, after = old.tensor(), new.tensor()
    if before is None or after is None:
        return False
    before, after = (new.default_layout().to_rows(each).float() for each in (before, after))
    before = before if factor is None else before * per_row(factor, before)
    return bool((before.to(after.device) - after).norm() <= _SAME_WEIGHTS * after.norm())
