"""Post-training quantization of pretrained models, beside the peers.

    python tools/bench_imagenet.py IMAGES [--cases resnet18,resnet18-w4,resnet50,vit] [--no-peers]

IMAGES is a folder or zip of 224 px files named <class index>_<anything>.jpg. The classes whose
index is divisible by 10 calibrate, and the others score.
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import timm
import torch
from common import data, peers
from common.training import predict, sqnr, top1
from torch import Tensor, nn

import fxquant

BATCH = 10


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).logits


def pretrained(case: str) -> tuple[nn.Module, Tensor, Tensor]:
    if case == "vit":
        from transformers import ViTForImageClassification

        model = Logits(ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"))
        return model.eval(), torch.tensor(0.5), torch.tensor(0.5)
    model = timm.create_model(f"{case.partition('-')[0]}.a1_in1k", pretrained=True)
    return model.eval(), *(
        torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )


def run_case(case: str, photos: data.Labelled, folder: Path, with_peers: bool) -> None:
    model, mean, deviation = pretrained(case)
    images = ((photos.images / 255 - mean) / deviation).contiguous()
    calibrates = photos.labels % 10 == 0
    batches = images[calibrates].split(BATCH)
    images = images[~calibrates]
    labels = photos.labels[~calibrates]
    exact = predict(model, images, BATCH)
    print(f"{case}: float top-1 {top1(exact, labels):.2f}", flush=True)

    def score(name: str, quantized: object) -> None:
        if quantized is not None:
            logits = predict(quantized, images, BATCH)
            same = top1(logits, exact.argmax(1))
            print(
                f"  {name}: top-1 {top1(logits, labels):.2f}, SQNR {sqnr(exact, logits):.1f} dB, "
                f"same class {same:.1f}%",
                flush=True,
            )

    def deployed() -> object:
        fxquant.export(fxquant.convert(prepared), path := folder / "int8.onnx", batches[0])
        print(f"  file {path.stat().st_size / 1e6:.1f} MB")
        return peers.onnx_session(path)

    bits, start = 4 if case.endswith("w4") else 8, time.perf_counter()
    prepared = fxquant.auto_prepare(model, batches[0][:2], config=fxquant.Config(weight_bits=bits))
    fxquant.calibrate(prepared, batches)
    seconds = time.perf_counter() - start
    share = fxquant.inspect(prepared).summary["int8_layer_mac_share"]
    score(
        f"fxquant calibrate ({seconds:.0f} s, {share:.1%} of the layers' MACs in int8)", deployed()
    )
    if case.startswith("resnet18"):
        start = time.perf_counter()
        fxquant.refine(prepared, batches)
        score(f"fxquant refine ({time.perf_counter() - start:.0f} s more)", deployed())
    if with_peers and bits == 8:
        score("torch.ao", peers.attempt("torch.ao", lambda: peers.torch_ao_static(model, batches)))
        float_file = peers.export_float(model, batches[0], folder / "float.onnx")
        score(
            "quantize_static",
            peers.attempt("quantize_static", lambda: peers.onnxruntime_static(float_file, batches)),
        )
    if with_peers:
        score(
            "Brevitas",
            peers.attempt("Brevitas", lambda: peers.brevitas_static(model, batches, bits)),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images", type=Path)
    parser.add_argument("--cases", default="resnet18,resnet18-w4,resnet50,vit")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"{torch.get_num_threads()} threads")
    photos = data.photographs(options.images)
    for case in options.cases.split(","):
        with tempfile.TemporaryDirectory() as folder:
            run_case(case, photos, Path(folder), not options.no_peers)


if __name__ == "__main__":
    main()
