"""How an image becomes a model's input: by its weights or config, and then by the flags."""

import argparse
import dataclasses
from dataclasses import dataclass
from typing import Any

from torch import nn

from fxquant.cli.loading import keywords_of, package
from fxquant.errors import ConfigError

_PILLOW_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


@dataclass(frozen=True)
class Preprocessing:
    source: str = "the defaults, as the model names none"
    size: tuple[int, int] | None = None  # height and width
    crop: float | None = None  # the share of the shorter side that is kept. None stretches.
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    is_bgr: bool = False

    def __str__(self) -> str:
        size = "x".join(map(str, self.size or ()))
        fit = "stretched" if self.crop is None else f"the central {self.crop:.1%} resized"
        mean, std = (", ".join(f"{x:.4g}" for x in each) for each in (self.mean, self.std))
        return (
            f"Preprocessing, from {self.source}: {fit} to {size} ({self.interpolation}), "
            f"{'BGR, ' * self.is_bgr}scaled from 0 to 1, less the mean {mean}, over the std {std}."
        )


def preprocessing_for(options: argparse.Namespace, model: nn.Module) -> Preprocessing:
    source, _, name = options.model.rpartition(":")
    if source.lower() == "torchvision":
        own = _of_torchvision(name, keywords_of(options.arg).get("weights"))
    elif source.lower() == "hf":
        own = _of_transformers(name)
    else:
        own = _of_timm(model) if getattr(model, "pretrained_cfg", None) else None
    changes: dict[str, Any] = {"is_bgr": True} if options.bgr else {}
    for key in ("mean", "std"):
        if given := getattr(options, key):
            changes[key] = tuple(value for part in given for value in part)
    if 0 in changes.get("std", ()):
        raise ConfigError("--std has a 0, and images are divided by it. Give the real one, or 1.")
    if any(abs(value) > 1 for value in changes.get("mean", ())):
        raise ConfigError(
            "--mean is above 1, and pixels go from 0 to 1 here. Divide --mean and --std by 255."
        )
    if options.resize:
        changes["crop"] = None if options.resize == "stretch" else (own and own.crop) or 1.0
    if changes:
        changes["source"] = f"{own.source} and the flags" if own else "the flags"
    return dataclasses.replace(own or Preprocessing(), **changes)


def _of_torchvision(name: str, chosen: object) -> Preprocessing | None:
    known = package("torchvision").models.get_model_weights(name)
    weights = known.verify(chosen or "DEFAULT")
    preset = vars(weights.transforms())
    if "mean" not in preset:  # a detector, which resizes and normalizes by itself
        return Preprocessing(str(weights))
    crop, resize = preset.get("crop_size"), preset["resize_size"]
    side = (crop or resize)[0]
    return Preprocessing(
        str(weights),
        (side, side),
        side / resize[0],
        preset["interpolation"].value,
        tuple(preset["mean"]),
        tuple(preset["std"]),
    )


def _of_timm(model: nn.Module) -> Preprocessing:
    config = package("timm").data.resolve_model_data_config(model)
    return Preprocessing(
        "timm's config",
        config["input_size"][1:],
        None if config["crop_mode"] == "squash" else config["crop_pct"],
        config["interpolation"],
        tuple(config["mean"]),
        tuple(config["std"]),
    )


def _of_transformers(name: str) -> Preprocessing | None:
    try:
        processor = package("transformers").AutoImageProcessor.from_pretrained(name)
    except OSError:  # it has none, which the description then says
        return None
    config = processor.to_dict()
    resize = config.get("size") or {}
    final = (config.get("do_center_crop") and config.get("crop_size")) or resize
    edge = resize.get("shortest_edge")
    size = (final["height"], final["width"]) if final.get("height") else edge and (edge, edge)
    crop = min(size) / (edge or resize.get("height") or min(size)) if size else 1.0
    is_cropped = edge or final is not resize
    unit = config.get("rescale_factor", 1 / 255) * 255 if config.get("do_rescale", True) else 255
    mean, std = (0.0,), (1.0,)
    if config.get("do_normalize"):
        mean, std = config["image_mean"], config["image_std"]
    return Preprocessing(
        f"the image processor of {name}",
        size or None,
        (config.get("crop_pct") or crop) if is_cropped else None,
        _PILLOW_FILTERS.get(int(config.get("resample", 2)), "bilinear"),
        tuple(value / unit for value in mean),
        tuple(value / unit for value in std),
        bool(config.get("do_flip_channel_order")),
    )
