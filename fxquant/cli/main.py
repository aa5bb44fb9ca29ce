"""Parses the command line. Torch is imported only afterwards, so that --help is instant."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fxquant.errors import Error, suggest

_EXAMPLES = """\
examples:
  fxquant-inspect torchvision:resnet18 --input 1x3x224x224
  fxquant-inspect model.py:Net --arg classes=10 --weights best.pt --input 1,3,64,64 --html net.html
  fxquant-inspect hf:distilbert/distilgpt2 --input 1x16:int64 --fail-under 95

exit status: 0 success, 1 below --fail-under, 2 bad input
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def _percent(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) <= 100:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a percentage from 0 to 100")


def _parser() -> _Parser:
    parser = _Parser(
        prog="fxquant-inspect",
        description="Show which ops of a model fxquant quantizes, and why the others stay float.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="torchvision:NAME, timm:NAME, hf:NAME, package.module:attr or file.py:attr",
    )
    add("--arg", action="append", default=[], metavar="KEY=VALUE", help="a constructor argument")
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
    add(
        "--target",
        action="append",
        default=[],
        help="a built-in name or a TOML file; repeat to compare",
    )
    add("--config", metavar="FILE", help="a TOML config")
    add("--patterns", action="append", default=[], metavar="FILE", help="a Python file of patterns")
    add("--all", action="store_true", help="show every op, without collapsing repeated blocks")
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", metavar="FILE", help="also write the report as one web page")
    add(
        "--fail-under",
        type=_percent,
        metavar="PERCENT",
        help="exit 1 if less of the work is in int8",
    )
    add(
        "--check-export",
        action="store_true",
        help="export a copy, and show the kernels that the runtime chooses",
    )
    add("--profile", action="store_true", help="show where a QAT step's extra time goes")
    add("--benchmark", action="store_true", help="time float against int8 on the target's runtime")
    add("--list-ops", action="store_true", help="list what each target runs in integers")
    add("--list-patterns", action="store_true", help="list the patterns in use")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = [f"--{name.replace('_', '-')}" for name in vars(options) if name != "model"]
        parser.error(f"unknown argument '{unknown[0]}'. {suggest(unknown[0], flags)}")
    if not (options.model or options.list_ops or options.list_patterns):
        parser.error("name a MODEL, such as torchvision:resnet18 or model.py:Net. See --help.")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    from fxquant.cli.commands import run

    try:
        return run(options)
    except Error as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


if __name__ == "__main__":
    sys.exit(main())
