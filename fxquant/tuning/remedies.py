"""What could be done for single layers, the most rewarding first, and the config that does it."""

import dataclasses
import enum
import glob
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fxquant.analysis.blame import noise_by_site
from fxquant.analysis.op_rows import compiler_of
from fxquant.analysis.sites import Census, Site
from fxquant.analysis.trials import Incomparable
from fxquant.ir.rows import Row
from fxquant.layers.quantizer import Quantizer
from fxquant.normalize.names import layer_name
from fxquant.prepared.store import QUANTIZE, WEIGHTS
from fxquant.spec.config import Config
from fxquant.tuning.candidates import Candidate

_LEAST_COST = 0.01  # of the mean layer's; an op without weights still has its boundaries


class Kind(enum.Enum):
    """The cheapest first."""

    BITS = "bits"  # up to 8, which the same kernels run
    WIDE_ACTIVATIONS = "wide_activations"
    FLOAT = "float"


_WIDTHS: dict[Kind, dict[str, tuple[int, ...]]] = {
    Kind.BITS: {"weight_bits": (4, 8), "activation_bits": (8,)},
    Kind.WIDE_ACTIVATIONS: {"activation_bits": (16,)},
}


@dataclass(frozen=True)
class Remedy:
    kind: Kind
    layer: str  # a module's path or an op's name
    setting: tuple[str, int] | None = None  # None for float
    # Estimates: the noise that it takes from the outputs, over their power; and its price.
    gain: float = dataclasses.field(default=0.0, compare=False)
    cost: float = dataclasses.field(default=0.0, compare=False)


def applied(config: Config, remedies: Sequence[Remedy]) -> Config:
    floats = {remedy.layer for remedy in remedies if remedy.setting is None}
    overrides = dict(config.overrides)
    # In a fixed order, with a module before what it holds, and the most bits last.
    for layer, (key, bits) in sorted((r.layer, r.setting) for r in remedies if r.setting):
        if layer not in floats:
            selector = glob.escape(layer)
            overrides[selector] = {**overrides.pop(selector, {}), key: bits}
    keep_float = [*config.keep_float, *map(glob.escape, sorted(floats))]
    return dataclasses.replace(config, overrides=overrides, keep_float=keep_float)


@dataclass
class _Source:
    """A quantizer, as a source of noise."""

    key: str  # the setting that gives its width
    bits: int
    layers: list[str]  # it stays as it is unless they all change
    noise: float = 0.0


def ranked(candidate: Candidate, kind: Kind) -> list[Remedy]:
    """All remedies of a kind, by the noise that each takes from the outputs for its price."""
    layers = _Layers(candidate)
    sources = layers.sources()
    steps = {
        attribute: found
        for attribute, source in sources.items()
        if (found := list(_settings(source, kind, candidate)))
    }
    if not steps:
        return []
    _blame(candidate, {attribute: sources[attribute] for attribute in steps})
    spared = layers.quietest(sources.values()) if kind is Kind.FLOAT else None
    gains, rewards = defaultdict[Remedy, float](float), defaultdict[Remedy, float](float)
    for attribute, settings in steps.items():
        source = sources[attribute]
        names = [name for name in source.layers if name != spared]
        noise, bits = source.noise, source.bits
        for setting in settings:
            gain = noise if setting is None else noise * (1 - 4.0 ** (bits - setting[1]))
            price = sum(map(layers.cost, names)) * (1 if setting is None else setting[1] - bits)
            for remedy in (Remedy(kind, name, setting) for name in names):
                gains[remedy] += gain / len(names)
                rewards[remedy] += gain / price
            noise, bits = noise - gain, bits if setting is None else setting[1]
    order = sorted(rewards, key=lambda remedy: -rewards[remedy])
    return [dataclasses.replace(r, gain=gains[r], cost=layers.cost(r.layer)) for r in order]


def _settings(
    source: _Source, kind: Kind, candidate: Candidate
) -> Iterator[tuple[str, int] | None]:
    if kind is Kind.FLOAT:
        yield None
        return
    most = getattr(candidate.parts.target, source.key)[1]
    widths = {min(width, most) for width in _WIDTHS[kind].get(source.key, ())}
    yield from ((source.key, width) for width in sorted(widths) if width > source.bits)


def _blame(candidate: Candidate, sources: dict[str, _Source]) -> None:
    """By the effect on the outputs. If those cannot be compared, all count alike."""
    try:
        census = Census(candidate.parts.store, has_integer_sites=False)
        candidate.trials.fidelity(watch=census)
        kinds = defaultdict[tuple[str, int], list[Site]](list)
        for attribute, site in census.sites.items():  # neighbours stay together
            if source := sources.get(attribute):
                kinds[source.key, source.bits].append(site)
        # Weights that Python code reads in its own way call no layer, so no census lists them.
        for attribute in sorted(sources.keys() - census.sites.keys()):
            source = sources[attribute]
            kinds[source.key, source.bits].append(Site(attribute, source.bits, ""))
        noises = noise_by_site(candidate.trials, list(kinds.values()))
    except Incomparable:
        noises = dict.fromkeys(sources, 1.0)
    for attribute, noise in noises.items():
        sources[attribute].noise = noise


class _Layers:
    """A candidate's ops, under the names by which a config can select them."""

    def __init__(self, candidate: Candidate) -> None:
        self.store, self.op_names = candidate.parts.store, candidate.op_names
        self.paths = compiler_of(candidate.parts).context.selection.types.keys()
        self.rows = [row for row in candidate.listing.rows if row.status == "quantized"]
        # A fusion takes its settings from its layer, or else from its first op.
        self.mains = {row.group: row for row in self.rows if row.group and row.weight_bits}
        self.shares = defaultdict[str, float](float)  # of the weights, plus that of the work
        for measure in (lambda row: row.weight_count, lambda row: row.macs or 0):
            total = sum(map(measure, self.rows)) or 1
            for row in self.rows:
                self.shares[self._selector(row)] += measure(row) / total

    def _selector(self, row: Row) -> str:
        name = self.mains[row.group].name if row.group in self.mains else row.group or row.name
        if row.weight and (path := name.rpartition(":")[0]) and path in self.paths:
            return path  # a layer that is called again has one weight
        while name not in self.paths and name not in self.op_names:
            name = name.rpartition(".")[0]
        return name

    def cost(self, layer: str) -> float:
        return self.shares[layer] + _LEAST_COST / len(self.shares)

    def sources(self) -> dict[str, _Source]:
        """By the quantizer's attribute in the store."""
        found: dict[str, _Source] = {}

        def add(attribute: str, key: str, bits: int, row: Row) -> None:
            layers = found.setdefault(attribute, _Source(key, bits, [])).layers
            if (layer := self._selector(row)) not in layers:
                layers.append(layer)

        slots = self.store.slots
        for row in self.rows:
            for name in row.quantizers:
                if isinstance(quantizer := self.store.quantizer(name), Quantizer):
                    bits = quantizer.format.codes.dtype.bits
                    add(slots[QUANTIZE, name], "activation_bits", bits, row)
            if row.weight_bits:
                names = layer_name(row.weight) if row.weight else row.name, row.name
                if attribute := next(filter(None, (slots.get((WEIGHTS, n)) for n in names)), None):
                    add(attribute, "weight_bits", row.weight_bits, row)
        return found

    def quietest(self, sources: Iterable[_Source]) -> str | None:
        """The weighted layer that stays in integers, whatever the goal."""
        names = dict.fromkeys(self._selector(row) for row in self.rows if row.weight_bits)
        # One that lies inside another would go to float with that.
        noises = {name: 0.0 for name in names if names.keys().isdisjoint(_around(name))}
        for source in sources:
            for layer in noises.keys() & source.layers:
                noises[layer] += source.noise
        return min(noises, key=noises.__getitem__, default=None)


def _around(path: str) -> list[str]:
    """The paths of the modules that hold it."""
    steps = path.split(".") if path else []
    return [".".join(steps[:length]) for length in range(len(steps))]
