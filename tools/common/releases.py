"""A release's code, from the git history."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
FIRST = "1810e3d"


def unpack(commit: str, folder: Path) -> dict[str, str]:
    """Returns the environment in which Python imports that release."""
    source = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "fxquant", "patterns"])
    subprocess.run(["tar", "x", "-C", folder], input=source, check=True)
    (folder / "patterns").rename(folder / "fxquant_patterns")
    return os.environ | {"PYTHONPATH": str(folder)}
