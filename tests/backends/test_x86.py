import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from support import more_traps, traps  # noqa: F401 - it adds to the cases
from support.checks import Net, calibrated, images, sqnr
from torch import nn

import fxquant
from fxquant.backends.x86 import pooling


def test_our_max_pool_is_torchs():
    codes = torch.randint(256, (2, 3, 9, 10), dtype=torch.uint8)
    for options in itertools.product([2, (3, 2)], [None, 1, 3], [0, 1], [1, 2], [False, True]):
        wanted = F.max_pool2d(codes.float(), *options).clamp_min(0)
        assert torch.equal(pooling.max_pool(codes, *options).float(), wanted)


@torch.no_grad()
def test_every_trap_lowers_with_its_python_forwards():
    for case in traps.CASES:
        calls = [case.inputs(variant) for variant in range(3)]
        converted = fxquant.convert(calibrated(case.build(), *calls, target="fbgemm"))
        lowered = copy.deepcopy(fxquant.lower(converted, calls[0]))
        assert min(sqnr(converted(*args), lowered(*args)) for args in calls) > 30, case.name


@pytest.mark.parametrize("is_small", [False, True])
def test_a_sum_that_broadcasts_lowers(is_small):
    def body(m, x):
        parts = [x, x.mean((2, 3), keepdim=True)][:: -1 if is_small else 1]
        skip = m.b(parts[1]).relu()
        return m.c(m.a(parts[0]) + skip)

    model = Net(body, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(3, 4, 1), c=nn.Conv2d(4, 4, 1))
    converted = fxquant.convert(calibrated(model, x := images(), target="x86"))
    assert sqnr(converted(x), fxquant.lower(converted, x)(x)) > 30


def test_a_sum_that_begins_as_a_number_and_outputs_that_vary_in_count_lower():
    def body(m, x):
        total = 0.0
        for row in x:
            total = total * 0.5 + m.a(row[None])
        return [m.b(total), *(m.b(total * i) for i in range(int(x[0, 0, 0, 0] > 0)))]

    model = Net(body, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 4, 1))
    converted = fxquant.convert(calibrated(model, (x := images(),), (-x,), target="x86"))
    assert sqnr(converted(x)[0], fxquant.lower(converted, x)(x)[0]) > 30
