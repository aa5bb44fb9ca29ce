import os

import pytest
import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
