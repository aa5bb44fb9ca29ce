"""The main job, on a device."""

import copy
import io
import threading

import pytest
import torch
from support import zoo
from support.checks import Small, calibrated, images, run_onnx, sqnr
from torch import nn

import fxquant
from fxquant.util.values import map_tensors

CONFIGS = {
    "default": {},
    "learned": {"config": fxquant.Config(learn_ranges=True)},
    "narrow": {"config": fxquant.Config(weight_bits=4)},
    "per tensor": {"config": fxquant.Config(per_channel=False)},
    "Python": {"config": fxquant.Config(keep_python=[""])},
}
each_config = pytest.mark.parametrize("options", CONFIGS.values(), ids=CONFIGS)


def on_cpu(value):
    return map_tensors(value, lambda tensor: tensor.cpu())


def devices_of(model):
    return {tensor.device for tensor in (*model.parameters(), *model.buffers())}


@pytest.fixture(params=[False, True], ids=["usual", "deterministic"])
def either_mode(request):
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@each_config
@pytest.mark.parametrize("way", ["example", "no example", "move", "move the source"])
def test_prepare_calibrate_convert(device, way, options):
    model, x = Small().eval(), images(16)
    wanted = calibrated(copy.deepcopy(model), x, **options)
    if way.startswith("move"):
        prepared = fxquant.auto_prepare(model, x, **options)
        (prepared if way == "move" else model).to(device)
    else:
        example = x.to(device) if way == "example" else None
        prepared = fxquant.auto_prepare(model.to(device), example, **options)
    fxquant.calibrate(prepared, [x])  # which moves the batches
    converted, y = fxquant.convert(prepared), prepared(x.to(device))
    assert devices_of(prepared) == {device} == devices_of(model)
    assert sqnr(wanted(x), y.cpu()) > 30 and sqnr(y.cpu(), converted(x)) > 40
    assert sqnr(y, converted.to(device)(x.to(device))) > 40


def test_preparing_keeps_the_random_state_beside_other_threads(device):
    model, x = zoo.build("vit")
    model.encoder.layers[0].self_attention.dropout = model.encoder.dropout.p = 0.1
    model, x, done = model.to(device).train(), x.to(device), threading.Event()
    torch.manual_seed(1)
    wanted = torch.rand(4, device=device)
    torch.manual_seed(1)
    threading.Thread(target=done.wait).start()
    try:
        prepared = fxquant.auto_prepare(model, x)
    finally:
        done.set()
    assert torch.equal(torch.rand(4, device=device), wanted)
    on_host = fxquant.auto_prepare(copy.deepcopy(model).cpu(), x.cpu())
    forwards = [fxquant.inspect(each).summary["python_forwards"] for each in (prepared, on_host)]
    assert forwards[0] == forwards[1]


@pytest.mark.parametrize("method", ["mse", "percentile", "minmax"])
def test_calibration_finds_the_ranges_that_the_cpu_finds(device, method, either_mode):
    model, batches = Small().eval(), [images(16), 2 * images(16)]
    wanted = calibrated(copy.deepcopy(model), *batches, method=method).state_dict()
    found = calibrated(model.to(device), *(x.to(device) for x in batches), method=method)
    ranges = {key: value for key, value in found.state_dict().items() if key.endswith(".range")}
    assert sum(bool(each[2]) for each in ranges.values()) > 3
    for key, each in ranges.items():
        torch.testing.assert_close(each.cpu(), wanted[key], rtol=0.04, atol=0)


@pytest.mark.parametrize("name", zoo.BUILDERS)
@torch.no_grad()
def test_real_architectures_are_as_accurate_as_on_the_cpu(device, name):
    model, x = zoo.build(name)
    exact = model(x)
    wanted = sqnr(exact, calibrated(copy.deepcopy(model), x, example=True)(x))
    prepared = calibrated(model.to(device), x.to(device), example=True)
    assert sqnr(exact, on_cpu(prepared(x.to(device)))) > wanted - 3
    assert sqnr(exact, fxquant.convert(prepared)(x)) > wanted - 3


def test_refine_helps(device, either_mode):
    model, x = Small().eval().to(device), images(64).to(device)
    prepared = calibrated(model, x, config=fxquant.Config(weight_bits=4))
    fxquant.calibrate(prepared, [x], tune_weights=False)
    before = sqnr(model(x), prepared(x))
    fxquant.refine(prepared, [x])
    assert sqnr(model(x), prepared(x)) > before + 3
    assert sqnr(prepared(x).cpu(), fxquant.convert(prepared)(x.cpu())) > 40


def test_ruin_is_reported_with_its_culprit(device, planted):
    model, batches = planted
    prepared = fxquant.auto_prepare(model.to(device))
    with pytest.warns(fxquant.AccuracyWarning, match=r"keep_float=\['2'\]"):
        fxquant.calibrate(prepared, batches)
    assert fxquant.compare(prepared, batches).layers[0].name == "2"


def test_a_slow_model_is_checked_on_an_excerpt(device):
    model = Small().eval().to(device)
    model.stem.weight.data[0] = model.norm.weight.data[0] = 0
    model.body.weight.data[:, 0] = 400
    with pytest.warns(fxquant.AccuracyWarning, match="body"):
        fxquant.calibrate(fxquant.auto_prepare(model), [images(8, 64)], tune_weights=False)


def test_inspect_compare_and_search(device):
    model, x = Small().eval().to(device), images(16).to(device)
    report = fxquant.inspect(model, x, check_export=True)
    wanted = fxquant.inspect(copy.deepcopy(model).cpu(), x.cpu(), check_export=True)
    assert report.to_dict() == wanted.to_dict()
    assert 25 < fxquant.compare(calibrated(model, x), [x]).output_db < 90
    config = fxquant.search_precision(model, [x], max_bytes=900)
    assert 4 in {op.weight_bits for op in fxquant.inspect(model, config=config).ops}


def test_export_and_lower(device, tmp_path):
    model, x = Small().eval().to(device), images(16).to(device)
    converted = fxquant.convert(prepared := calibrated(model, x))
    fxquant.export(converted, tmp_path / "m.onnx", x)
    outputs, ops = run_onnx(tmp_path / "m.onnx", x.cpu())
    assert sqnr(prepared(x).cpu(), outputs) > 30 and "QLinearConv" in ops
    assert sqnr(prepared(x).cpu(), fxquant.lower(converted, x)(x.cpu())) > 30
    fxquant.export(converted, tmp_path / "m.pt", x)
    assert torch.equal(fxquant.load(tmp_path / "m.pt", model)(x.cpu()), converted(x.cpu()))
    assert devices_of(model) == {device}


@each_config
def test_checkpoints_cross_devices(device, options):
    def stored(value, **options):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    x = images(16)
    prepared = calibrated(Small().to(device), x.to(device), **options)
    wanted = prepared(x.to(device))
    on_host = fxquant.auto_prepare(Small(), **options).eval()
    on_host.load_state_dict(stored(prepared.state_dict()))
    assert sqnr(wanted.cpu(), on_host(x)) > 40
    back = fxquant.auto_prepare(Small().to(device), **options).eval()
    back.load_state_dict(stored(on_host.state_dict()))
    assert sqnr(wanted.cpu(), fxquant.convert(back)(x)) > 40
    for each in (back, copy.deepcopy(prepared), stored(prepared, weights_only=False)):
        assert torch.equal(each(x.to(device)), wanted)
    assert sqnr(on_host(x), stored(prepared, weights_only=False, map_location="cpu")(x)) > 40


def test_an_edit_keeps_the_state_on_the_device(device):
    prepared = calibrated(Small().to(device), x := images(16).to(device))
    prepared.head = nn.Linear(8, 2).to(device)
    fxquant.calibrate(prepared, [x], only_missing=True)
    with fxquant.disabled(prepared):
        exact = prepared(x)
    assert 20 < sqnr(exact, prepared(x)) < 90 and devices_of(prepared) == {device}


@pytest.mark.parametrize("options", [{}, {"fold_batch_norm": True}, {"quantize_batch_norm": True}])
def test_guided_training(device, options):
    model, x = Small().to(device), images(16).to(device)
    wanted = fxquant.GuidedTraining(copy.deepcopy(model).cpu(), **options).losses()
    guided = fxquant.GuidedTraining(model, **options)
    assert sqnr(wanted, on_cpu(guided.losses())) > 40
    (model(x).square().mean() + sum(guided.losses())).backward()
    assert sqnr(model.eval()(x).cpu(), guided.quantized_model()(x.cpu())) > 15
