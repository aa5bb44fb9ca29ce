"""Command-line options that the benchmarks share."""

import argparse
from collections.abc import Sequence


def parser_of(description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def add_names(parser: argparse.ArgumentParser, flag: str, valid: Sequence[str]) -> None:
    """A flag that takes some of ``valid``, with commas between. By default it is all of them."""

    def names(text: str) -> list[str]:
        given = [] if text == "none" else text.split(",")
        if unknown := [name for name in given if name not in valid]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(valid)}")
        return given

    parser.add_argument(flag, type=names, default=list(valid), help=f"{','.join(valid)}, or none")
