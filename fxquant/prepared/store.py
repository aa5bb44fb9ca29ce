"""The one submodule that fxquant adds to a model. It holds every module and tensor of ours."""

import re
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fxquant.layers.integer import FixedQuantizer, IntegerLayer
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.state import State
from fxquant.layers.switches import Switches
from fxquant.layers.weight_quantizer import HEAD, REFINED, WeightQuantizer
from fxquant.layers.weighted import Layer
from fxquant.prepared.usage import Usage
from fxquant.spec.formats import ActivationFormat, WeightFormat
from fxquant.spec.layout import Layout
from fxquant.util.copying import Attachment
from fxquant.util.torch_private import child_table

STORE = "fxquant"
# The roles of the modules that are looked up. A state_dict's keys start with them.
QUANTIZE, WEIGHTS, INTEGER, DIRECT = "quantize", "weights", "integer", "direct"
Slot = tuple[Hashable, ...]  # a role, a call site's name, and whatever else tells modules apart
M = TypeVar("M", bound=nn.Module)
_building = threading.RLock()  # or two threads would each add a module for one slot


class Store(State, Attachment):
    """Graphs call its children, which it builds on first use."""

    header: Tensor  # says what a state_dict of this model is; it is not state, and never changes
    switches: Switches  # a converted model has neither this nor `usage`
    usage: Usage
    is_under_ddp = False  # which then says when the ranks merge their ranges

    def __init__(self) -> None:
        super().__init__()
        self.slots: dict[Slot, str] = {}  # each child's attribute
        self.is_open = True  # it may still gain state_dict keys
        self.is_converted = False
        self.header_bytes = b""
        self.retired: dict[Slot, nn.Module] = {}
        self.register_buffer("header", torch.zeros(0))
        self.switches = Switches()

    def _to_data(self) -> dict[str, Any]:
        return {name: v for name, v in super()._to_data().items() if name != "is_under_ddp"}

    def forward(self, x: Any) -> Any:
        """For a model that calls all its children in turn."""
        return x

    @property
    def is_active(self) -> bool:
        """False if the model is known to do nothing but compute in float."""
        return self.is_converted or self.switches.is_active

    def provide(self, role: str, name: str, build: Callable[[], nn.Module], *key: Hashable) -> str:
        """The attribute of the module that has this role at a call site."""
        slot = (role, name, *key)
        if slot not in self.slots:
            with _building:
                if slot not in self.slots:
                    self._add(slot, f"{role}_{name}" if name else role, build())
        return self.slots[slot]

    def _add(self, slot: Slot, name: str, module: nn.Module) -> None:
        attribute, children = re.sub(r"\W", "_", name), child_table(self)
        while attribute in children:
            attribute += "_"
        children[attribute] = module.train(self.training)
        self.slots[slot] = attribute

    def provide_quantizer(self, name: str, number_format: ActivationFormat) -> str:
        def build() -> Quantizer:
            earlier = self.retired.get((QUANTIZE, name))
            if isinstance(earlier, Quantizer) and earlier.format == number_format:
                earlier.drop_smoothing()
                return earlier
            return Quantizer(name, number_format, self.switches)

        return self.provide(QUANTIZE, name, build)

    def provide_weight_quantizer(
        self, name: str, number_format: WeightFormat, shape: Sequence[int], groups: int
    ) -> WeightQuantizer:
        def build() -> WeightQuantizer:
            new = WeightQuantizer(name, number_format, shape, groups)
            earlier = self.retired.get((WEIGHTS, name))
            is_same = isinstance(earlier, WeightQuantizer) and (
                (earlier.format, earlier.shape, earlier.rows) == (new.format, new.shape, new.rows)
            )
            if is_same:
                earlier.register_buffer("smoothing", None)  # type: ignore[union-attr]
                return earlier  # type: ignore[return-value]
            return new if self.is_open else new.without_keys().to(self.header.device)

        return child_table(self)[self.provide(WEIGHTS, name, build)]

    def provide_layer(self, layout: Layout, quantizer: WeightQuantizer) -> str:
        return self.provide(
            layout.kind, quantizer.name, lambda: Layer(layout, quantizer, self.switches), layout
        )

    def quantizer(self, name: str) -> Quantizer | FixedQuantizer | None:
        return self._find(QUANTIZE, name)

    def weight_quantizer(self, name: str) -> WeightQuantizer:
        return child_table(self)[self.slots[WEIGHTS, name]]

    def find_weight_quantizer(self, name: str) -> WeightQuantizer | None:
        return self._find(WEIGHTS, name)

    def direct_layer(self, name: str) -> IntegerLayer | None:
        """The converted form of a weight that Python code uses."""
        return self._find(DIRECT, name)

    def _find(self, role: str, name: str) -> Any:
        return child_table(self).get(self.slots.get((role, name), ""))

    def all_of(self, cls: type[M]) -> Iterator[M]:
        return (module for module in list(child_table(self).values()) if isinstance(module, cls))

    def reopen(self) -> None:
        """Empty it for a new plan. The quantizers which that has too come back as they are."""
        self.retired = {slot: child_table(self).pop(name) for slot, name in self.slots.items()}
        self.slots, self.is_open = {}, True

    def close(self, header: bytes) -> None:
        self.retired, self.is_open, self.header_bytes = {}, False, header
        self.header = self._header_tensor()

    def _header_tensor(self) -> Tensor:
        """One byte in each float, which a mean or a cast to half precision keeps."""
        return torch.tensor(list(self.header_bytes), dtype=torch.float32, device=self.header.device)

    def after_save(self, state: dict[str, Any], prefix: str) -> None:
        # A long moving average of equal numbers drifts, so the buffer is not to be trusted.
        state[f"{prefix}header"] = self._header_tensor()

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """It has the offsets of refined weights alone, and last, for code that zips two."""
        state = super().state_dict(*args, **kwargs)
        prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
        names = [name for slot, name in self.slots.items() if slot[0] == WEIGHTS]
        quantizers = {n: child_table(self)[n] for n in names if n in child_table(self)}
        if quantizers:
            marks = torch.stack([q.fitted[REFINED:HEAD] for q in quantizers.values()]).any(1)
            are_refined = [False] * len(marks) if marks.is_meta else marks.tolist()  # one wait
            for name, is_refined in zip(quantizers, are_refined, strict=True):
                offsets = state.pop(key := f"{prefix}{name}.offsets", None)
                if is_refined and offsets is not None:
                    state[key] = offsets
        return state
