"""A pattern package in a distribution of its own, installed with pip."""

import os
import subprocess
import sys

from support.checks import install

PROJECT = """
[project]
name = "acme-patterns"
version = "1"
[project.entry-points."fxquant.patterns"]
acme = "acme_patterns"
"""
PATTERNS = """
import fxquant
from torch import Tensor, nn

@fxquant.fusion
def conv_tanh(x: Tensor, conv: nn.Conv2d) -> Tensor:
    return conv(x).tanh()
"""
PROGRAM = """
import fxquant
from torch import nn
print(fxquant.inspect(nn.Sequential(nn.Conv2d(1, 1, 1), nn.Tanh())).summary["fusions"])
"""


def test_it_is_found_and_a_broken_one_is_named(tmp_path):
    install(tmp_path, {"pyproject.toml": PROJECT, "acme_patterns.py": PATTERNS})

    def run():
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.run(
            [sys.executable, "-c", PROGRAM],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            check=False,
        )

    assert run().stdout.strip() == "{'conv_tanh': 1}"
    (tmp_path / "site" / "acme_patterns.py").write_text("import nowhere_to_be_found")
    assert "plug-in 'acme' of the package acme-patterns is broken" in run().stderr
