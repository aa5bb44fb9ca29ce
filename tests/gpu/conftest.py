"""These tests need a GPU: tools/gpu runs them. Without one, test_stand_in.py runs a few."""

import os

import pytest
import torch
from support import stand_in

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic mode

DEVICE = os.environ.get("FXQUANT_TEST_DEVICE", "cuda")
if DEVICE == stand_in.NAME:
    stand_in.install()


@pytest.fixture
def device(monkeypatch):
    if DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # to compare with the CPU
    return torch.device(DEVICE, 0)
