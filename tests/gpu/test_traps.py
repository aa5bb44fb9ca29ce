"""The promises on a device, for each model that trips a naive rewriter."""

import pytest
import torch
from support import more_traps, traps  # noqa: F401 - the first adds to the second's cases
from support.checks import assert_exact_when_disabled, calibrated, gradients, sqnr, step

import fxquant
from fxquant.util.values import map_tensors

each_case = pytest.mark.parametrize("case", traps.CASES, ids=lambda case: case.name)


def moved(value, device):
    return map_tensors(value, lambda tensor: tensor.to(device))


def calls(case, device):
    """Skips a model that works on the CPU alone."""
    each = [moved(case.inputs(variant), device) for variant in range(3)]
    try:
        for args in each:
            case.build().to(device)(*args)
    except (RuntimeError, UnboundLocalError) as error:
        pytest.skip(f"the float model fails: {error}")
    return each


@each_case
def test_is_the_float_model_when_disabled(device, case):
    each = calls(case, device)
    prepared = fxquant.auto_prepare(case.build().to(device), each[0])
    assert_exact_when_disabled(case.build().to(device), prepared, each)


@each_case
def test_is_the_float_model_when_switched_off(device, case):
    """The host does not know of this switch, so the device chooses."""
    model, prepared = case.build().to(device), fxquant.auto_prepare(case.build().to(device))
    prepared.apply(fxquant.disable_fake_quant)
    for args in calls(case, device):
        assert sqnr(step(model, args), step(prepared, args)) > 80
        assert sqnr(gradients(model), gradients(prepared)) > 60
        with torch.no_grad():
            assert sqnr(model.eval()(*args), prepared.eval()(*args)) > 80
        model.train(), prepared.train()


@each_case
@torch.no_grad()
def test_converts_to_what_it_simulates(device, case):
    prepared = calibrated(case.build().to(device), *(each := calls(case, device)))
    converted, model = fxquant.convert(prepared), case.build().eval()
    for args in each:
        simulated, args = moved((prepared(*args), args), "cpu")
        assert 15 < sqnr(model(*args), simulated) < 90
        assert sqnr(simulated, converted(*args)) > 40


@each_case
def test_training_alone_is_enough_to_convert(device, case):
    prepared = fxquant.auto_prepare(case.build().to(device))
    for args in calls(case, device):
        step(prepared, args)
    assert gradients(prepared).isfinite().all()
    with torch.no_grad():
        simulated = moved(prepared.eval()(*moved(case.inputs(0), device)), "cpu")
        assert sqnr(simulated, fxquant.convert(prepared)(*case.inputs(0))) > 40
