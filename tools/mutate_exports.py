"""The mutation test of the export check: plants each fault in each model, and gives the score.

Exits with 1 if the check catches under 95% of the faults that move an output by more than
quantization does, and raises if it refuses a model without a fault.
"""

import argparse
import itertools
import random
import sys
from collections import Counter, defaultdict

import common  # noqa: F401 - switches the runtimes' telemetry off
import torch
from mutation.models import CASES
from mutation.planting import FAULTS, Outcome, Subject


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--bits", nargs="+", type=int, default=[8, 4, 2], help="of activations")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the faults' places")
    options = parser.parse_args()
    torch.set_num_threads(1)
    counts: dict[object, Counter[Outcome]] = defaultdict(Counter)
    kinds, dice = set(), random.Random(options.seed)
    for bits, name, target in itertools.product(options.bits, options.models, FAULTS):
        if target == "x86" and bits != 8:
            continue
        subject = Subject(name, target, bits, options.seed)
        for fault in FAULTS[target]:
            is_poor = dice.random() < 0.5
            outcome = subject.plant(fault, is_poor)
            for group in (f"{bits} bits", "example of zeros" if is_poor else "good example", "all"):
                counts[group][outcome] += 1
            if outcome in (Outcome.CAUGHT, Outcome.MISSED):
                kinds.add(fault)
            if outcome is Outcome.MISSED:
                print(f"missed: {fault}; {name}, {bits} bits{', zeros' * is_poor}", flush=True)
        print(f"done: {name} for {target}, {bits} bits", file=sys.stderr, flush=True)
    print(f"{len(kinds)} kinds of fault moved an output by more than quantization does")
    for group, count in sorted(counts.items()):
        large = count[Outcome.CAUGHT] + count[Outcome.MISSED]
        small = count[Outcome.SMALL_CAUGHT] + count[Outcome.SMALL_PASSED]
        print(
            f"{group}: caught {count[Outcome.CAUGHT]} of {large} larger faults, "
            f"and {count[Outcome.SMALL_CAUGHT]} of {small} smaller ones"
        )
    return int(counts["all"][Outcome.CAUGHT] < 19 * counts["all"][Outcome.MISSED])


if __name__ == "__main__":
    sys.exit(main())
