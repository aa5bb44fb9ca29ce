"""What the releases stored. tools/store_fixtures.py made the archives."""

import tarfile
from pathlib import Path

import torch

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = (1, 2)
SAME_DB = 60  # another CPU may tip a rounding; another plan or range gives 40 or less


def unpacked(version, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / f"version_{version}"
    if not folder.exists():
        with tarfile.open(FIXTURES / f"release_v{version}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder


def unpickled(path):
    return torch.load(path, weights_only=False)


def data_of(folder, name):
    data = torch.load(folder / f"{name}.data", weights_only=True)
    return data["input"], data["outputs"], data["states"]
