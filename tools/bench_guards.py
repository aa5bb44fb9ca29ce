"""The time that guards take, as a share of a batch-1 forward. Run it on a quiet machine."""

import statistics
import time
from collections.abc import Callable

import torch
import torchvision
import transformers
from torch import nn

import fxquant
from fxquant.ir.guards import Guards
from fxquant.preparation.upkeep import Upkeep

CHECKS = {
    Guards: ("fit_model", "fit_arguments", "changed_during_call"),
    Upkeep: ("follow_move", "follow_changes", "accept_changes"),
}


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def time_in_guards(call: Callable[[], object]) -> float:
    """Timed inside a real call, where the forward has pushed the guards out of the caches."""
    spent, originals = [], {(c, n): getattr(c, n) for c, names in CHECKS.items() for n in names}

    def timed(check: Callable[..., object]) -> Callable[..., object]:
        def run(*args: object) -> object:
            start = time.perf_counter()
            result = check(*args)
            spent.append(time.perf_counter() - start)
            return result

        return run

    for place, check in originals.items():
        setattr(*place, timed(check))
    try:
        call()
    finally:
        for place, check in originals.items():
            setattr(*place, check)
    return sum(spent)


@torch.no_grad()
def measure(name: str, model: nn.Module, x: torch.Tensor, rounds: int) -> None:
    prepared = fxquant.auto_prepare(model.eval(), x)
    fxquant.calibrate(prepared, [x])
    prepared(x)
    times = [
        (
            seconds(lambda: model(x)),
            seconds(lambda: prepared(x)),
            time_in_guards(lambda: prepared(x)),
        )
        for _ in range(rounds)
    ]
    in_float, quantized, guards = (
        1000 * statistics.median(each) for each in zip(*times, strict=True)
    )
    print(
        f"{name}: guards {guards:.3f} ms, which is {guards / in_float:.1%} of the float forward "
        f"({in_float:.1f} ms) and {guards / quantized:.1%} of the prepared one ({quantized:.1f} ms)"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    image, ids = torch.randn(1, 3, 224, 224), torch.randint(1000, (1, 128))
    measure("MobileNetV3-Small", torchvision.models.mobilenet_v3_small(), image, 100)
    measure("BERT-base", transformers.BertModel(transformers.BertConfig()), ids, 10)
