"""Whether a target has a kernel for the formats that a config asks for."""

from fxquant.errors import ConfigError
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.spec.config import Precision
from fxquant.spec.targets import Target


def float_input_reason(precision: Precision, target: Target, kind: str) -> Reason | None:
    """Why a layer with integer weights leaves its input in float. None if it rounds it."""
    if kind == "embedding" or precision.activation_bits is None:
        return Reason.of(ReasonCode.WEIGHTS_ONLY)
    if precision.dynamic_activations:
        if kind != "linear":
            return Reason.of(ReasonCode.DYNAMIC_CONVOLUTION)
        least, most = target.dynamic_bits or (0, 0)
        if not least <= precision.activation_bits <= most:
            details = {"target": target.name, "bits": precision.activation_bits}
            return Reason.of(ReasonCode.NO_DYNAMIC_KERNEL, **details)
    mode = "dynamic" if precision.dynamic_activations else "static"
    if precision.group_size and kind == "linear" and mode not in target.group_activations:
        is_other_known = "dynamic" in target.group_activations
        code = ReasonCode.GROUPS_NEED_DYNAMIC if is_other_known else ReasonCode.NO_GROUP_KERNEL
        return Reason.of(code, target=target.name)
    return None


def too_wide_reason(activation_bits: int | None, target: Target) -> Reason | None:
    """Why no integer kernel takes activations of so many bits, if none does."""
    if activation_bits is None or activation_bits <= target.kernel_activation_bits:
        return None
    return Reason.of(ReasonCode.NO_WIDE_KERNEL, target=target.name, bits=activation_bits)


def check(precision: Precision, target: Target, where: str) -> None:
    """Raise ``ConfigError`` for settings that the target cannot hold at all."""
    if precision.symmetric_weights is False and not target.asymmetric_weights:
        raise ConfigError(
            f"{where}: {target.name} has symmetric weights only. Use the target 'reference'."
        )
    if precision.bias_bits is not None and not 4 <= precision.bias_bits <= 32:
        raise ConfigError(f"{where}: bias_bits must lie between 4 and 32.")
    for key in ("weight_bits", "activation_bits"):
        bits, (least, most) = getattr(precision, key), getattr(target, key)
        if bits is not None and not least <= bits <= most:
            raise ConfigError(
                f"{where}: {key} is {bits}, but the target "
                f"{target.name} takes {least} to {most}. The target 'reference' takes the most."
            )
    if precision.group_size is not None:
        _check_groups(precision, target, where)


def _check_groups(precision: Precision, target: Target, where: str) -> None:
    sizes = target.group_sizes if target.per_channel else ()
    if sizes is not None and precision.group_size not in sizes:
        takes = f"takes {', '.join(map(str, sizes))}" if sizes else "has no weights in groups"
        raise ConfigError(
            f"{where}: group_size is {precision.group_size}, but the target {target.name} {takes}. "
            "The target 'reference' takes any size."
        )
    if precision.weight_bits > target.group_weight_bits:
        raise ConfigError(
            f"{where}: weight_bits is {precision.weight_bits}, but the target {target.name} has "
            f"groups of at most {target.group_weight_bits} bits. Set weight_bits="
            f"{target.group_weight_bits}, or group_size=None."
        )
