"""Post-training quantization of U²-Net for a phone, run here by ExecuTorch and by LiteRT.

It finds digits in a 448x448 mosaic of photographs. ExecuTorch takes minutes to lower each file.
"""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from common import data, networks
from common.outcome import Outcome, options_of, show, size_of
from common.training import iou, train
from executorch.runtime import Runtime
from torch import Tensor

import fxquant

TILE = 32


def mosaics(tiles: Tensor, side: int) -> Tensor:
    """Square pictures of ``side`` pixels, each filled with tiles."""
    grid = tiles.unflatten(0, (-1, side // TILE, side // TILE))
    return grid.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)


def saliency_loss(maps: tuple[Tensor, ...], masks: Tensor) -> Tensor:
    return torch.stack([F.binary_cross_entropy(each, masks) for each in maps]).mean()


def executorch_session(file: Path) -> Callable[[Tensor], Tensor]:
    program = Runtime.get().load_program(file)
    method = program.load_method("forward")
    return lambda x, _alive=program: method.execute([x])[0]


def litert_session(file: Path) -> Callable[[Tensor], Tensor]:
    interpreter = Interpreter(str(file), num_threads=torch.get_num_threads())
    run = interpreter.get_signature_runner()
    return lambda x: torch.from_numpy(run(x=x.numpy())["output_0"])


RUNTIMES = {"xnnpack": (".pte", executorch_session), "litert": (".tflite", litert_session)}


def main() -> None:
    options = options_of(__doc__)
    steps, rate, side = (80, 3e-2, 128) if options.short else (300, 5e-3, 448)
    model = networks.NestedU(8, 16, depths=(2, 2)) if options.short else networks.NestedU()
    training = [mosaics(part, 2 * TILE) for part in data.scenes(2000, TILE, False)[:2]]
    tiles = data.scenes(4 * (side // TILE) ** 2, TILE, True)
    images, masks = (mosaics(part, side) for part in tiles[:2])
    # The deepest blocks see the whole picture, so their ranges depend on its size.
    calibration = mosaics(data.scenes(4 * (side // TILE) ** 2, TILE, False)[0], side).split(1)
    train(model, training, steps, rate, batch_size=4, loss=saliency_loss)

    for target, (suffix, session) in RUNTIMES.items():
        print(f"On {target}:")
        outcomes = {}
        for name, config in {"float": fxquant.Config(keep_float=["*"]), "int8": None}.items():
            prepared = fxquant.auto_prepare(model, target=target, config=config)
            fxquant.calibrate(prepared, calibration)
            file = options.out / f"u2net_{name}{suffix}"
            fxquant.export(fxquant.convert(prepared), file, images[:1])
            run = session(file)
            found = torch.cat([run(image) > 0.5 for image in images.split(1)])
            outcomes[name] = Outcome(
                iou(found, masks), size_of(file), lambda run=run: run(images[:1])
            )
        show("IoU", outcomes)


if __name__ == "__main__":
    main()
