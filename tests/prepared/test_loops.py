import copy

import pytest
import torch
from support.checks import Small, calibrated, gradients, images, sqnr, step
from torch.optim import swa_utils

import fxquant


def ranges(prepared):
    return torch.stack(
        [value for key, value in prepared.state_dict().items() if key.endswith(".range")]
    )


def test_an_earlier_optimizer_trains_the_prepared_model():
    model, x, labels = Small(), images(16), torch.arange(16) % 4
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    prepared = fxquant.auto_prepare(model)
    for _ in range(120):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(prepared(x), labels).backward()
        optimizer.step()
    assert torch.equal(fxquant.convert(prepared)(x).argmax(1), labels)


def test_freeze_outlasts_train_and_a_checkpoint():
    prepared, resumed = calibrated(Small(), images()), fxquant.auto_prepare(Small())
    fxquant.freeze(prepared)
    resumed.load_state_dict(before := copy.deepcopy(prepared.state_dict()))
    for each in (prepared.train(), resumed):
        step(each, (9 * images(),))
        assert sqnr(before, each.state_dict()) == float("inf") and each.norm.weight.grad.any()


@pytest.mark.parametrize("origin", ["fxquant", "torch.ao.quantization"])
def test_apply_switches_observers_and_rounding(origin):
    library, x = pytest.importorskip(origin), images()
    prepared = calibrated(model := Small().eval(), x)
    wrapper, before = torch.nn.Sequential(prepared), ranges(prepared)
    assert sqnr(model(x), wrapper.apply(library.disable_fake_quant)(x)) > 100
    assert sqnr(model(x), wrapper.apply(library.enable_fake_quant)(x)) < 80
    wrapper.apply(library.disable_observer).train()(3 * x)
    assert torch.equal(before, ranges(prepared))
    wrapper.apply(library.enable_observer)(3 * x)
    assert not torch.equal(before, ranges(prepared))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_low_precision_keeps_ranges_in_float32(dtype):
    model, x = Small(), images()
    prepared = fxquant.auto_prepare(model, copy=True).to(dtype or torch.float32)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype is None):
        output = step(prepared, (x.to(dtype or torch.float32),))
    assert output.dtype == (dtype or torch.bfloat16) and ranges(prepared).dtype == torch.float32
    assert sqnr(step(model, (x,)), output) > 20 and sqnr(gradients(model), gradients(prepared)) > 12
    assert sqnr(model.eval()(x), fxquant.convert(prepared)(x.to(dtype or torch.float32))) > 18


def test_gradient_accumulation_sums():
    prepared, x = calibrated(Small(), images()), images(8)
    for part in x.split(4):
        prepared(part).sum().backward()
    parts = gradients(prepared)
    prepared.zero_grad()
    prepared(x).sum().backward()
    assert sqnr(gradients(prepared), parts) > 80


def test_an_ema_copy_converts():
    prepared = fxquant.auto_prepare(Small())
    average = swa_utils.AveragedModel(
        prepared, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.5), use_buffers=False
    )
    for _ in range(3):
        step(prepared, (x := images(),))
        average.update_parameters(prepared)
    assert sqnr(fxquant.convert(prepared)(x), fxquant.convert(average)(x)) > 60


def test_no_device_is_baked_in_and_nothing_waits_for_one():
    # On the meta device, reading any tensor's value would raise.
    prepared = calibrated(Small(), images()).to("meta")
    for mode in (True, False):
        assert step(prepared.train(mode), (images().to("meta"),)).is_meta


def test_empty_and_overflowed_batches_leave_the_ranges_sound():
    prepared = calibrated(Small(), images())
    fxquant.freeze(prepared.train(), ranges=False)
    before = ranges(prepared)
    assert prepared(images(0)).shape == (0, 4) and torch.equal(before, ranges(prepared))
    prepared(images() * torch.inf)
    assert ranges(prepared).isfinite().all() and torch.allclose(before, ranges(prepared), atol=0.5)


def test_activation_checkpointing_moves_the_ranges_once():
    plain = calibrated(Small(), images()).train()
    wrapped, x = copy.deepcopy(plain), 2 * images()
    step(plain, (x,))
    torch.manual_seed(0)
    torch.utils.checkpoint.checkpoint(wrapped, x, use_reentrant=False).sin().mean().backward()
    assert torch.equal(ranges(plain), ranges(wrapped)) and torch.equal(
        gradients(plain), gradients(wrapped)
    )


def test_it_compiles_to_one_graph_once():
    prepared, graphs = fxquant.auto_prepare(Small()), []
    eager = copy.deepcopy(prepared)
    compiled = torch.compile(
        prepared, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for x in (images(), images(), images()):
        assert sqnr(step(eager, (x,)), step(compiled, (x,))) > 35
        assert sqnr(gradients(eager), gradients(prepared)) > 20
    assert len(graphs) == 1 and sqnr(ranges(eager), ranges(prepared)) > 60
    assert sqnr(fxquant.convert(eager)(x), fxquant.convert(compiled)(x)) > 35
