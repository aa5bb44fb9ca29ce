"""Parses the command line. Torch is imported only afterwards, so that --help is instant."""

import argparse
import os
import sys
from collections.abc import Sequence

from fxquant.cli.arguments import Parser
from fxquant.errors import Error

_EXAMPLES = """\
examples:
  fxquant-inspect torchvision:resnet18 --input 1x3x224x224
  fxquant-inspect model.py:Net --arg classes=10 --weights best.pt --input 1,3,64,64 --html net.html
  fxquant-inspect hf:distilbert/distilgpt2 --input 1x16:int64 --fail-under 95

exit status: 0 success, 1 below --fail-under, 2 bad input
"""


def _percent(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) <= 100:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a percentage from 0 to 100")


def _parser() -> Parser:
    description = "Show which ops of a model fxquant quantizes, and why the others stay float."
    parser = Parser("fxquant-inspect", description, _EXAMPLES)
    add = parser.add_argument
    add(
        "--target",
        action="append",
        default=[],
        help="a built-in name or a TOML file; repeat to compare",
    )
    add("--all", action="store_true", help="show every op, without collapsing repeated blocks")
    add("--json", action="store_true", help="print the report as JSON")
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
    options = parser.parse(argv)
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
