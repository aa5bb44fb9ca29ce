"""A target is data: what a runtime computes in integers, and in which number formats."""

import dataclasses
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from fxquant.errors import ConfigError, suggest
from fxquant.ir.op_names import known_kinds
from fxquant.spec import runtimes, settings
from fxquant.spec.toml_files import read_toml
from fxquant.stored import Stored

_FOLDER = Path(__file__).parent
_ALIASES = {"qnnpack": "xnnpack", "fbgemm": "x86"}
FORMAT_VERSION = 1
_BOUNDS = {
    "weight_bits": (1, 8),
    "activation_bits": (2, 16),
    "weight_limit": (1, 127),
    "depthwise_weight_limit": (1, 127),
    "bias_bits": (4, 32),
    "accumulator_bits": (8, 64),
    "kernel_activation_bits": (2, 16),
    "group_sizes": (2, 1 << 16),
    "group_weight_bits": (1, 8),
    "dynamic_bits": (2, 16),
}


@dataclass(frozen=True)
class OpSupport(Stored):
    support: Literal["integer", "passthrough", "float"] = "integer"
    reason: str | None = None  # why it is float, or float when `requires` is not met
    requires: Mapping[str, Any] = field(default_factory=dict)  # the allowed values, by option
    float_output: bool = False  # the kernel can skip requantizing its result
    fixed_range: tuple[float, float] | None = None
    gated: bool = False  # it runs as x * gate(x), with the gate rounded to 8 bits
    before: Sequence[str] = ()  # the chains of ops that fuse into the kernel
    after: Sequence[str] = ()


@dataclass(frozen=True)
class Target(Stored):
    """What a runtime computes in integers, and in which number formats. Training simulates that.

    Args:
        name: For reports and checkpoints.
        weight_bits: The narrowest and the widest weights that a config may ask for.
        activation_bits: The same for activations.
        weight_limit: The largest weight code that the kernels multiply exactly.
        depthwise_weight_limit: The same for depthwise convolutions.
        per_channel: Whether each output channel may have its own weight scale.
        signed_activations: Codes from -128 to 127, in place of 0 to 255.
        symmetric_activations: Whether each zero point is the middle code.
        asymmetric_weights: Whether a config may ask for them.
        power_of_two_scales: For weights and activations.
        rounding: Of activations.
        bias_bits: None for float biases.
        accumulator_bits: Overflow is reported on export.
        runtime: The name of the back end that runs it.
        ops: How each kind of op runs, as docs/targets.md describes. Any other is float.
        kernels: The fusion patterns and rules that have a kernel of their own.
        kernel_activation_bits: The widest activations that its integer kernels take. An op on
            wider ones runs in float between quantizers.
        group_sizes: Those that a config may ask for. None allows any.
        group_weight_bits: The widest weights in groups.
        group_activations: With which activations, "static" or "dynamic", weights in groups have
            an integer kernel. With the others, a layer's input stays float.
        bfloat16_group_scales: Whether the runtime holds the scales of groups in bfloat16.
        dynamic_bits: The narrowest and the widest dynamic activations that have a kernel, if any.
        symmetric_dynamic: Whether their ranges are symmetric.
        dynamic_per_group: Whether, before weights in groups, each group of a token's values has
            a range of its own.
        float_patch_output: Whether a convolution whose patches do not overlap, such as a vision
            transformer's first, can skip requantizing its result.

    Raises:
        ConfigError: A value is out of bounds, or an op or the runtime is unknown.

    Example:
        >>> import fxquant
        >>> chip = fxquant.Target.named("reference").extend("chip", ops={"mul": "float"})
        >>> chip.support("mul", {}).reason
        'chip has no int8 mul'
    """

    name: str
    weight_bits: tuple[int, int] = (2, 8)
    activation_bits: tuple[int, int] = (2, 8)
    weight_limit: int = 127
    depthwise_weight_limit: int = 127
    per_channel: bool = True
    signed_activations: bool = False
    symmetric_activations: bool = False
    asymmetric_weights: bool = True
    power_of_two_scales: bool = False
    rounding: Literal["half_even", "half_up", "half_away", "floor"] = "half_even"
    bias_bits: int | None = 32
    accumulator_bits: int = 32
    runtime: str = "reference"
    ops: Mapping[str, Any] = field(default_factory=dict)
    kernels: Sequence[str] = ()
    kernel_activation_bits: int = 16
    group_sizes: Sequence[int] | None = None
    group_weight_bits: int = 8
    group_activations: Sequence[Literal["static", "dynamic"]] = ("static", "dynamic")
    bfloat16_group_scales: bool = False
    dynamic_bits: tuple[int, int] | None = (2, 16)
    symmetric_dynamic: bool = True
    dynamic_per_group: bool = False
    float_patch_output: bool = False

    def __post_init__(self) -> None:
        settings.check_fields(self, "target")
        ops = settings.known_keys(self.ops, known_kinds(), "target ops")
        object.__setattr__(self, "ops", {kind: _support(kind, data) for kind, data in ops.items()})
        for key, (least, most) in _BOUNDS.items():
            value = getattr(self, key)
            if any(
                not least <= v <= most
                for v in (value if isinstance(value, tuple) else [value])
                if v is not None
            ):
                raise ConfigError(f"target: '{key}' must lie between {least} and {most}.")
        object.__setattr__(self, "runtime", runtimes.checked(self.runtime, self.rounding))

    @classmethod
    def named(cls, name: str) -> "Target":
        """Return a built-in target.

        Args:
            name: Such as "onnxruntime", in any letter case.

        Raises:
            ConfigError: There is none of that name.
        """
        spelling = _ALIASES.get(settings.spelled(name), settings.spelled(name))
        if spelling not in builtin_names():
            valid = [*builtin_names(), *(a for a, n in _ALIASES.items() if n in builtin_names())]
            raise ConfigError(f"Unknown target '{name}'. {suggest(name, valid)}")
        return _builtin(spelling)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> "Target":
        """Read a target.

        Args:
            path: A TOML file with the arguments of ``Target``, ``extends`` and ``version``.

        Raises:
            ConfigError: The file is missing, malformed or past the limits in docs/files.md.
        """
        keys = [*settings.field_names(cls), "extends", "version"]
        data = read_toml(path)
        with settings.in_file(path):
            data = settings.known_keys(data, keys, "target")
            if (version := data.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise ConfigError(
                    f"target: 'version' is {version!r}; this release reads version 1."
                )
            name, base = data.pop("name", Path(path).stem), data.pop("extends", None)
            return cls(name, **data) if base is None else cls.named(str(base)).extend(name, **data)

    def extend(self, name: str, **changes: Any) -> "Target":
        """Return a target like this one.

        Args:
            name: The new target's.
            changes: Arguments of ``Target``. Entries of ``ops`` are merged into this one's.

        Raises:
            ConfigError: A key is unknown, or a value is out of bounds.
        """
        changes = settings.known_keys(changes, settings.field_names(self), "target")
        ops = dict(self.ops)
        for kind, data in settings.known_keys(changes.get("ops", {}), known_kinds(), "ops").items():
            ops[kind] = _support(kind, data, self.ops.get(kind))
        return dataclasses.replace(self, **{**changes, "name": name, "ops": ops})

    def support(self, kind: str, options: Mapping[str, Any]) -> OpSupport:
        """Say how this target runs one op. A float answer has its reason.

        Args:
            kind: The op's name in the support table.
            options: Its arguments by name, as far as they are known.
        """
        entry = self.ops.get(kind, OpSupport("float"))
        if entry.support == "float":
            return OpSupport("float", entry.reason or f"{self.name} has no int8 {kind}")
        for option, allowed in entry.requires.items():
            value = options.get(option)
            each = value if isinstance(value, list | tuple) else [value]
            if value is not None and any(item not in allowed for item in each):
                reason = f"{self.name} has no int8 {kind} with {option}={value!r}"
                return OpSupport("float", entry.reason or reason)
        return entry


def _support(kind: str, data: object, base: OpSupport | None = None) -> OpSupport:
    if isinstance(data, OpSupport):
        return data
    where = f"ops.{kind}"
    data = {"support": data} if isinstance(data, str) else data
    changes = settings.known_keys(data, settings.field_names(OpSupport), where)
    entry = dataclasses.replace(
        base if base and "support" not in changes else OpSupport(), **changes
    )
    settings.check_fields(entry, where)
    for option, allowed in entry.requires.items():
        if not isinstance(allowed, list | tuple):
            raise ConfigError(f"{where}: 'requires.{option}' must be a list of the allowed values.")
    return entry


def builtin_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


@functools.cache
def _builtin(name: str) -> Target:
    return Target.from_toml(_FOLDER / f"{name}.toml")


def resolve(target: "str | os.PathLike[str] | Target") -> Target:
    if isinstance(target, Target):
        return target
    if isinstance(target, os.PathLike) or str(target).lower().endswith(".toml"):
        return Target.from_toml(target)
    return Target.named(str(target))
