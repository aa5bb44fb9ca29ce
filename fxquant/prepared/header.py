"""What a state_dict says about itself: its format version, target and settings."""

import hashlib
import json
from typing import Any

import torch
from torch import Tensor

from fxquant.errors import CheckpointError
from fxquant.spec.config import Config
from fxquant.spec.targets import Target

FORMAT_VERSION = 1
# Version 1 knows these settings. One that is added later must not change what it stored.
_CONFIG_KEYS = (
    *("weight_bits", "activation_bits", "bias_bits", "per_channel", "symmetric_weights"),
    *("symmetric_activations", "learn_ranges", "overrides", "keep_float"),
)
_NUMBER_FORMAT_KEYS = (
    *("weight_limit", "depthwise_weight_limit", "per_channel", "signed_activations"),
    *("symmetric_activations", "power_of_two_scales", "rounding", "bias_bits"),
)


def describe(target: Target, config: Config, is_converted: bool) -> dict[str, Any]:
    settings = config.to_dict()
    return {
        "format": FORMAT_VERSION,
        "kind": "converted" if is_converted else "prepared",
        "target": target.name,
        "number format": _digest([getattr(target, key) for key in _NUMBER_FORMAT_KEYS]),
        "config": _digest([settings[key] for key in _CONFIG_KEYS]),
    }


def check_version(version: Any, subject: str) -> None:
    if version != FORMAT_VERSION:
        raise CheckpointError(
            f"{subject} has format version {version}, and this release reads version "
            f"{FORMAT_VERSION}. Upgrade fxquant."
        )


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:12]


def pack(header: dict[str, Any], flags: list[int]) -> Tensor:
    text = json.dumps(header).encode()
    return torch.tensor([len(text), *text, *flags], dtype=torch.int32)


def unpack(state: Any) -> tuple[dict[str, Any], list[int]]:
    try:
        length, *values = state.tolist()
        return dict(json.loads(bytes(values[:length]))), values[length:]
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(
            "The checkpoint's fxquant header is damaged. Use another checkpoint."
        ) from error
