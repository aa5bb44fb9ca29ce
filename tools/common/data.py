"""Real data: photographs, quotations, Fashion-MNIST, and scenes made from scikit-learn's files."""

import gzip
import io
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

_DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_FORTUNES = Path("/usr/share/games/fortunes")


class Labelled(NamedTuple):
    images: Tensor
    labels: Tensor


def photographs(path: Path) -> Labelled:
    """uint8 images of one size, from files named ``<class index>_<anything>.jpg``."""
    root = zipfile.Path(path) if path.is_file() else path
    folders, files = [root], []
    while folders:
        for entry in folders.pop().iterdir():
            (folders if entry.is_dir() else files).append(entry)
    found = sorted(
        (int(f.name.split("_")[0]), f.read_bytes()) for f in files if f.name.endswith(".jpg")
    )
    images = [numpy.array(Image.open(io.BytesIO(data)).convert("RGB")) for _, data in found]
    return Labelled(
        torch.from_numpy(numpy.stack(images)).permute(0, 3, 1, 2),
        torch.tensor([n for n, _ in found]),
    )


def fortunes(topic: str) -> list[str]:
    if not _FORTUNES.is_dir():
        raise SystemExit(f"{_FORTUNES} is missing. Install Debian's package 'fortunes'.")
    return (_FORTUNES / topic).read_text(errors="replace").split("\n%\n")


def fashion_mnist(split: str, folder: Path | None = None) -> Labelled:
    """``split`` is "train" or "t10k". Without a folder or Debian's package, it is downloaded."""
    folder = folder or _DEBIAN_FASHION
    if not folder.is_dir():
        from torchvision.datasets import FashionMNIST

        folder = Path(FashionMNIST("out", download=True).raw_folder)

    def read(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    images = read("images-idx3", 16).view(-1, 1, 28, 28)
    return Labelled((images / 255 - 0.286) / 0.353, read("labels-idx1", 8).long())


def digits(is_test: bool) -> Labelled:
    """Scikit-learn's handwritten digits. Each fifth one is kept for testing."""
    from sklearn.datasets import load_digits

    bundle = load_digits()
    chosen = (torch.arange(len(bundle.target)) % 5 == 0) == is_test
    images = torch.tensor(bundle.images, dtype=torch.float32)[:, None] / 16
    return Labelled(images[chosen], torch.tensor(bundle.target)[chosen])


def grey_images(is_bundled: bool) -> tuple[Labelled, Labelled]:
    """Training and test images of 28 px: Fashion-MNIST, or the digits, which need no download."""
    if not is_bundled:
        return fashion_mnist("train"), fashion_mnist("t10k")
    training, test = (
        Labelled(F.interpolate(images, 28, mode="bilinear") * 2 - 1, labels)
        for images, labels in map(digits, (False, True))
    )
    return training, test


def backgrounds(is_test: bool) -> Tensor:
    """Scikit-learn's two photographs, from 0 to 1. Their right third is kept for testing."""
    from sklearn.datasets import load_sample_images

    photos = torch.tensor(numpy.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    return photos[..., 420:] if is_test else photos[..., :420]


class Scenes(NamedTuple):
    images: Tensor
    masks: Tensor
    boxes: Tensor  # centre x, centre y and side, in pixels


def scenes(count: int, size: int, is_test: bool) -> Scenes:
    """A handwritten digit over a crop of a photograph. Tests use other digits and other crops."""
    generator, glyphs = torch.Generator().manual_seed(int(is_test)), digits(is_test).images
    photos = backgrounds(is_test)

    def below(limit: int) -> int:
        return int(torch.randint(limit, (), generator=generator))

    images, masks, boxes = [], torch.zeros(count, 1, size, size), []
    for mask in masks:
        top, left = below(photos.shape[2] - size), below(photos.shape[3] - size)
        side, pick = size * 5 // 8 + below(size // 4), below(len(glyphs))
        y, x = below(size - side), below(size - side)
        mask[:, y : y + side, x : x + side] = (
            F.interpolate(glyphs[pick][None], side, mode="bicubic")[0] > 0.4
        )
        ink = torch.rand(3, 1, 1, generator=generator) * 0.5 + torch.tensor([0.25, 0.0, 0.5]).view(
            3, 1, 1
        )
        crop = photos[below(len(photos)), :, top : top + size, left : left + size]
        images.append(crop.lerp(ink, 0.85 * mask) * 4 - 2)
        boxes.append((x + side / 2, y + side / 2, side))
    return Scenes(torch.stack(images), masks, torch.tensor(boxes))
