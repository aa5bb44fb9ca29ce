"""The report's unit: one op, and what becomes of it."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.stored import Stored

Status = Literal["quantized", "passthrough", "float"]


@dataclass
class Row(Stored):
    """One op, as the user sees it."""

    name: str
    op: str
    status: Status
    pattern: str | None = None
    reason: str | None = None
    source: str | None = None
    inputs: list[str] = field(default_factory=list)  # the rows that feed it
    group: str | None = None  # the first row of its fusion
    island: str | None = None  # the first row of its float island
    quantizers: list[str] = field(default_factory=list)  # on its inputs and its output
    integer_kernel: bool = False
    weight: str | None = None  # the parameter's path
    passed_weights: list[str] = field(default_factory=list)  # to a function that runs as Python
    weight_count: int = 0
    weight_bits: int | None = None
    macs: int | None = None
    shape: tuple[int, ...] | None = None
    boundary_elements: int = 0  # that are quantized or dequantized for its island's sake
    advice: str | None = None  # what its reason costs, and what to do
    group_size: int | None = None  # the weights of a row that share a scale
    activation_bits: int | None = None  # of what it computes on
    dynamic_activations: bool = False  # it ranges its input at run time
    ran: bool | None = None  # on the example; a float op in an arm may not have
    code: ReasonCode | None = field(default=None, repr=False, compare=False)  # of its reason

    def explain(self, reason: Reason | None) -> None:
        self.code, self.reason = (reason.code, reason.text) if reason else (None, None)

    def to_json(self) -> dict[str, object]:
        fields = asdict(self) | {"shape": self.shape and list(self.shape)}
        return {name: value for name, value in fields.items() if name != "code"}
