"""Some of this folder's tests on the stand-in device. FXQUANT_TEST_DEVICE=standin runs any."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import stand_in
from torch.utils import backend_registration

CHOSEN = (
    "test_prepare_calibrate_convert and (default and source or no and example-Python)",
    "test_calibration_finds and deterministic and mse",
    "test_refine_helps and usual",
    "test_checkpoints_cross_devices and learned",
    "test_guided_training and options0",
    "test_steps_agree_with_the_cpu and True-learned",
    "test_a_step_never_waits and (network-False-moving or network-True-learned)",
    "test_learned_ranges_seldom_wait",
    "test_training_alone and cached_grid",
)


@pytest.mark.skipif("FXQUANT_TEST_DEVICE" in os.environ, reason="it is running already")
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no devices in Python",
)
def test_the_main_job_on_a_stand_in_device():
    choice = " or ".join(f"({each})" for each in CHOSEN)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).parent, "-k", choice],
        env=os.environ | {"FXQUANT_TEST_DEVICE": stand_in.NAME},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]
    assert re.search(r"\b11 passed", result.stdout)
