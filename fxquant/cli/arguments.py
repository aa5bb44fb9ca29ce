"""What both commands' parsers share. Nothing here imports torch."""

import argparse
import importlib.metadata
from collections.abc import Sequence
from typing import NoReturn

from fxquant.errors import suggest


class Parser(argparse.ArgumentParser):
    """Takes a model, and reports a mistake in one line."""

    def __init__(self, prog: str, description: str, epilog: str) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, None, description, epilog, (), formatter, allow_abbrev=False)
        add = self.add_argument
        add(
            "model",
            nargs="?",
            metavar="MODEL",
            help="torchvision:NAME, timm:NAME, hf:NAME, package.module:attr or file.py:attr",
        )
        add(
            "--arg", action="append", default=[], metavar="KEY=VALUE", help="a constructor argument"
        )
        add("--weights", metavar="FILE", help="a state_dict, in torch's format or safetensors")
        add(
            "--allow-pickle",
            action="store_true",
            help="let MODEL be a pickled module; this runs its code",
        )
        add(
            "--input",
            action="append",
            default=[],
            metavar="SHAPE",
            help="[NAME=]1x3x224x224[:DTYPE]; repeat for each input",
        )
        add("--config", metavar="FILE", help="a TOML config")
        add(
            "--patterns",
            action="append",
            default=[],
            metavar="FILE",
            help="a Python file of patterns",
        )
        add("--html", metavar="FILE", help="also write the report as one web page")
        add("--version", action="version", version=importlib.metadata.version("fxquant"))

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        options, unknown = self.parse_known_args(argv)
        if unknown:
            flags = [f"--{name.replace('_', '-')}" for name in vars(options) if name != "model"]
            self.error(f"unknown argument '{unknown[0]}'. {suggest(unknown[0], flags)}")
        return options
