"""QAT of a ViT for a chip with signed int8 activations and int8 biases.

It writes integer tensors, with and without test vectors. The int8 latency is that of the
integer interpreter, which stands in for the chip: it is exact, not fast.
"""

import copy
import warnings

from common import data
from common.outcome import Outcome, options_of, show, size_of
from common.training import predict, top1, train
from safetensors.torch import save_file
from timm.models import VisionTransformer

import fxquant

CHIP = fxquant.Target.named("reference").extend("chip", signed_activations=True, bias_bits=8)


def main() -> None:
    options = options_of(__doc__)
    steps, width, depth = (120, 48, 1) if options.short else (1000, 192, 4)
    training, test = data.grey_images(options.short)
    test = data.Labelled(*(part[:1000] for part in test))
    batches, example = training.images[:512].split(64), test.images[:1]

    model = VisionTransformer(28, 7, 1, 10, embed_dim=width, depth=depth, num_heads=3)
    baseline = copy.deepcopy(train(model, training, steps, 0.1 / width, batch_size=64))

    prepared = fxquant.auto_prepare(model, example, target=CHIP)
    fxquant.calibrate(prepared, batches)
    train(prepared, training, steps // 10, 2e-5, batch_size=64)
    converted, graph = fxquant.convert(prepared), options.out / "vit_int8.json"
    fxquant.export(converted, graph, example)  # it warns if biases need a shift to fit 8 bits
    warnings.simplefilter("ignore", fxquant.OverflowWarning)
    fxquant.export(converted, options.out / "vit_vectors.json", example, test_vectors=True)
    chip = fxquant.lower(converted, example)

    save_file(baseline.state_dict(), float_file := options.out / "vit_float.safetensors")
    contenders = {
        "float": (baseline, float_file),
        "int8": (chip, graph.with_suffix(".safetensors")),
    }
    outcomes = {
        name: Outcome(
            top1(predict(run, test.images, 20), test.labels),
            size_of(file),
            lambda run=run: run(example),
        )
        for name, (run, file) in contenders.items()
    }
    show("top-1 (%)", outcomes)


if __name__ == "__main__":
    main()
