"""Reads photographs as they come: grey, transparent, rotated, or with 16 bits."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import nn

from fxquant.cli.quantize.preprocessing import preprocessing_for
from fxquant.cli.quantize.reader import Reader, Row, UnreadableError, inputs_of
from fxquant.errors import ConfigError, MissingExtraError, first_line
from fxquant.util import warning_filters
from fxquant.util.values import Arguments

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga"),
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Images(Reader):
    noun = "images"

    def __init__(
        self, options: argparse.Namespace, model: nn.Module, example: Arguments | None
    ) -> None:
        steps = preprocessing_for(options, model)
        if example is None and steps.size is None:
            raise ConfigError("The model names no size for its images. Add --input 1x3x224x224.")
        example = example or Arguments((torch.zeros(1, 3, *steps.size or ()),), {})
        super().__init__(options, model, example)
        self.like, *others = inputs_of(example)
        shape = self.like.shape
        if others or len(shape) != 4 or not {shape[1], shape[3]} & _MODES.keys():
            raise ConfigError(
                "--data holds images, so --input is one shape with 1, 3 or 4 channels, such as "
                "1x3x224x224. Give other inputs as tensors, in an .npz file."
            )
        self.is_nhwc = shape[1] not in _MODES
        self.channels, height, width = (shape[3], *shape[1:3]) if self.is_nhwc else shape[1:]
        self.steps = dataclasses.replace(steps, size=(height, width))
        if not self.like.is_floating_point():  # the model scales its pixels by itself
            self.steps = dataclasses.replace(self.steps, mean=(0.0,), std=(1 / 255,))
        for key in ("mean", "std"):
            if (count := len(getattr(self.steps, key))) not in (1, self.channels):
                raise ConfigError(
                    f"The {key} from {steps.source} has {count} values, and the input has "
                    f"{self.channels} channels. Give --{key} with one, or one for each."
                )

    @staticmethod
    def takes(file: Path) -> bool:
        return file.suffix.lower() in _SUFFIXES

    def description(self) -> str:
        return str(self.steps)

    def rows(self, file: Path, most: int) -> list[Row]:
        steps, pixels = self.steps, torch.from_numpy(numpy.array(self._fitted(file)))
        x = pixels.view(*pixels.shape[:2], -1) / 255
        if steps.is_bgr and self.channels > 1:
            x = x[..., [2, 1, 0, 3][: self.channels]]
        x = (x - torch.tensor(steps.mean)) / torch.tensor(steps.std)
        x = x if self.like.is_floating_point() else x.round()
        return [((x if self.is_nhwc else x.permute(2, 0, 1)).to(self.like.dtype).contiguous(),)]

    def _fitted(self, file: Path) -> Any:
        try:
            from PIL import Image, ImageOps
        except ImportError as error:
            raise MissingExtraError.of("images", "Reading images", error) from error
        try:
            with warning_filters.ignored(), Image.open(file) as stored:
                image = ImageOps.exif_transpose(stored)
                if image.mode in ("I", "F"):
                    raise UnreadableError("32-bit pixels have no fixed range; give them as tensors")
                if image.mode.startswith("I;16"):  # converting would saturate them
                    image = Image.fromarray((numpy.array(image) >> 8).astype("uint8"))
                if image.has_transparency_data and self.channels < 4:
                    white = Image.new("RGBA", image.size, "white")
                    image = Image.alpha_composite(white, image.convert("RGBA"))
                image = image.convert(_MODES[self.channels])
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise UnreadableError(first_line(error)) from error
        (height, width), crop = self.steps.size or (0, 0), self.steps.crop
        method = Image.Resampling[self.steps.interpolation.upper()]
        if crop is None:
            return image.resize((width, height), method)
        zoom = min(crop, 1) * min(image.width / width, image.height / height)
        left, top = (image.width - zoom * width) / 2, (image.height - zoom * height) / 2
        box = max(left, 0), max(top, 0), image.width - max(left, 0), image.height - max(top, 0)
        return image.resize((width, height), method, box)
