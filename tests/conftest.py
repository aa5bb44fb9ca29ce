import os
import tempfile

import pytest
import torch
from torch import nn

os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")
# Offline, Ultralytics sends no analytics and fetches nothing. Its settings stay out of the home.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=tempfile.mkdtemp())
torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # it counts only before Triton is imported


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def planted():
    """Layer 2 has huge weights that cancel each other, and leave no steps for the others."""
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(5))).eval()
    for tensor in model[1].parameters():
        tensor.data[1] = tensor.data[0]
    model[2].weight.data[:, :2] = torch.tensor([400.0, -400.0])
    return model, torch.randn(256, 32).split(64)
