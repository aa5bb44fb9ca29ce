"""Post-training quantization of pretrained vision models, beside the peers.

IMAGES is a folder or zip of 224 px files named <class index>_<anything>.jpg. The classes whose
index is divisible by 10 calibrate, and the others score. fxquant's files run in ONNX Runtime.
"""

import functools
import tempfile
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from common import data, peers, pretrained
from common.options import add_names, parser_of
from common.training import predict, sqnr, top1
from torch import Tensor, nn

import fxquant

BATCH = 10
CASES = (*pretrained.VISION, "resnet18-w4")
PEERS = ("onnxruntime", "nncf", "torchao", "torch.ao", "brevitas")
Row = tuple[str, Callable[[Tensor], Tensor]]


def own_rows(
    model: nn.Module, batches: Sequence[Tensor], bits: int, refines: bool, folder: Path
) -> Iterator[Row]:
    def deployed(step: str, seconds: float) -> Row:
        fxquant.export(fxquant.convert(prepared), path := folder / "int8.onnx", batches[0])
        share = fxquant.inspect(prepared).summary["int8_layer_mac_share"]
        facts = f"{path.stat().st_size / 1e6:.1f} MB, {share:.1%} of the layers' MACs in integers"
        return f"fxquant {step} ({seconds:.0f} s, {facts})", peers.onnx_session(path)

    start = time.process_time()
    prepared = fxquant.auto_prepare(model, batches[0][:2], config=fxquant.Config(weight_bits=bits))
    fxquant.calibrate(prepared, batches)
    yield deployed("calibrate", time.process_time() - start)
    if refines:
        start = time.process_time()
        fxquant.refine(prepared, batches)
        yield deployed("refine", time.process_time() - start)


def peer_rows(
    case: str, model: nn.Module, batches: Sequence[Tensor], bits: int, folder: Path
) -> Iterator[tuple[str, str, Callable[[], Callable[[Tensor], Tensor]]]]:
    """Each peer that applies, the name of its row, and how to build its model."""
    file = functools.cache(lambda: peers.export_float(model, batches[0], folder / "float.onnx"))
    is_transformer = case in pretrained.TRANSFORMERS
    if bits == 8:
        yield "onnxruntime", "quantize_static", lambda: peers.onnxruntime_static(file(), batches)
        yield "nncf", "NNCF", lambda: peers.nncf_static(file(), batches, is_transformer)
    if bits == 8 and is_transformer:
        yield "onnxruntime", "quantize_dynamic", lambda: peers.onnxruntime_dynamic(file())
        yield "torchao", "torchao, dynamic", lambda: peers.torchao_dynamic(model)
    elif bits == 8:
        yield "torchao", "torchao, PT2E", lambda: peers.torchao_static(model, batches)
    if bits == 8:
        yield "torch.ao", "torch.ao", lambda: peers.torch_ao_static(model, batches)
    yield "brevitas", "Brevitas", lambda: peers.brevitas_static(model, batches, bits)


def spread(indices: Tensor, count: int) -> Tensor:
    """At most ``count``, from all over, in whole batches: the files have a fixed shape."""
    count = min(max(count, BATCH), len(indices)) // BATCH * BATCH
    return indices[torch.arange(count) * len(indices) // count]


def run_case(case: str, photos: data.Labelled, folder: Path, options: Namespace) -> None:
    model, calibrates = pretrained.vision_model(case), photos.labels % 10 == 0
    fitted = spread(calibrates.nonzero().flatten(), options.calibration)
    scored = spread((~calibrates).nonzero().flatten(), options.scored)
    batches = pretrained.normalized(case, photos.images[fitted]).split(BATCH)
    images, labels = pretrained.normalized(case, photos.images[scored]), photos.labels[scored]
    exact = predict(model, images, BATCH)
    has_classes = exact.dim() == 2
    heading = f"{case}: {len(fitted)} to calibrate, {len(scored)} to score"
    print(heading + (f", float top-1 {top1(exact, labels):.2f}" if has_classes else ""), flush=True)

    def score(name: str, quantized: Callable[[Tensor], Tensor]) -> None:
        outputs = predict(quantized, images, BATCH)
        text = f"  {name}: SQNR {sqnr(exact, outputs):.1f} dB"
        if has_classes:
            same = top1(outputs, exact.argmax(1))
            text += f", top-1 {top1(outputs, labels):.2f}, same class {same:.1f}%"
        print(text, flush=True)

    bits = 4 if case.endswith("w4") else 8
    if not options.only_peers:
        refines = case in ("resnet18", "resnet18-w4") and not options.no_refine
        for row in own_rows(model, batches, bits, refines, folder):
            score(*row)
    for peer, name, build in peer_rows(case, model, batches, bits, folder):
        if peer in options.peers:
            peers.attempt(name, lambda name=name, build=build: score(name, build()))


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("images", type=Path, metavar="IMAGES")
    add_names(parser, "--cases", CASES)
    add_names(parser, "--peers", PEERS)
    parser.add_argument("--only-peers", action="store_true", help="leave fxquant's rows out")
    parser.add_argument("--no-refine", action="store_true")
    parser.add_argument("--calibration", type=int, default=100, help="the most images for that")
    parser.add_argument("--scored", type=int, default=900, help="the most images for that")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{torch.get_num_threads()} threads")
    photos = data.photographs(options.images)
    for case in options.cases:
        with tempfile.TemporaryDirectory() as folder:
            run_case(case, photos, Path(folder), options)


if __name__ == "__main__":
    main()
