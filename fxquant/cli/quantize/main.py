"""Parses the command line. Torch is imported only afterwards, so that --help is instant."""

import argparse
import math
import re
import sys
import traceback
from collections.abc import Sequence

from fxquant.cli.arguments import Parser
from fxquant.errors import Error

_EXAMPLES = """\
examples:
  fxquant-quantize torchvision:resnet18 --weights best.pt --data photos/ --out model.onnx
  fxquant-quantize net.py:Net --weights best.pt --data clips.npy --out model.tflite --min-sqnr 25
  fxquant-quantize hf:distilbert/distilgpt2 --data text.txt --out model.onnx --dynamic-size

exit status: 0 success, 1 below --min-sqnr, 2 could not run
"""


def _number(text: str) -> float:
    try:
        if math.isfinite(value := float(text.lower().removesuffix("db"))):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"'{text}' is not a number")


def _numbers(text: str) -> list[float]:
    return [_number(part) for part in re.split(r"[,\s]+", text.strip("[](), "))]


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 8 and int(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from 1 to 9,999,999")
    return int(text)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"'{text}' is not KEY=VALUE")
    return key, value


def _axes(text: str) -> tuple[str, dict[int, str]]:
    if not re.fullmatch(r"[^=]+=-?\d:\w+(,\s*-?\d:\w+)*", text):
        raise argparse.ArgumentTypeError(f"'{text}' is not like frames=0:batch,1:time")
    name, axes = _pair(text)
    return name, {int(axis): word for axis, word in re.findall(r"(-?\d):(\w+)", axes)}


def _parser() -> Parser:
    description = "Quantize a model on a folder of data, and write a file that has been checked."
    parser = Parser("fxquant-quantize", description, _EXAMPLES)
    add = parser.add_argument
    add("--out", metavar="FILE", help="the file to write; its suffix picks the format")
    add("--target", help="a built-in name or a TOML file; by default the one for that suffix")
    add("--min-sqnr", type=_number, metavar="DB", help="repair the model until it keeps this much")

    add = parser.add_argument_group("data").add_argument
    add(
        "--data", metavar="PATH", help="images, .npy, .npz or .pt tensors, or text; or their folder"
    )
    add("--samples", type=_count, default=256, metavar="N", help="use at most so many (256)")
    add("--batch-size", type=_count, default=8, metavar="N", help="while calibrating (8)")
    add("--mean", type=_numbers, nargs="+", metavar="X", help="of each channel, from 0 to 1")
    add("--std", type=_numbers, nargs="+", metavar="X", help="of each channel")
    add("--resize", choices=("crop", "stretch"), help="how an image gets the input's size")
    add("--bgr", action="store_true", help="the model takes blue first")
    add("--tokenizer", metavar="NAME", help="a Hugging Face name or folder, if not the model's")

    add = parser.add_argument_group("export").add_argument
    add("--dynamic-batch", action="store_true", help="free each input's first axis")
    add("--dynamic-size", action="store_true", help="free an image's size, or a text's length")
    add("--dynamic-axes", type=_axes, action="append", metavar="INPUT=AXIS:NAME,...")
    add("--input-names", type=_names, metavar="A,B")
    add("--output-names", type=_names, metavar="A,B", help='or "auto"')
    add("--metadata", type=_pair, action="append", metavar="KEY=VALUE", help="a text to store")
    add("--opset", type=_count, metavar="N", help="ONNX's operator set")
    add("--integer-io", action="store_true", help="the file takes and gives codes")
    add("--channels-last", action="store_true", help="the file takes and gives NHWC")
    add("--test-vectors", action="store_true", help="add each op's result to the integer format")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse(argv)
    needed = {"MODEL": options.model, "--data": options.data, "--out": options.out}
    if missing := [name for name, value in needed.items() if not value]:
        parser.error(f"give {' and '.join(missing)}. See --help.")
    from fxquant.cli.quantize.command import run
    from fxquant.util.terminal import plain

    try:
        return run(options)
    except Error as error:
        print(f"{parser.prog}: {plain(error)}", file=sys.stderr)
    except Exception:  # noqa: BLE001 - it is shown whole. Python's own status would be that of a miss.
        traceback.print_exc()
    return 2


if __name__ == "__main__":
    sys.exit(main())
