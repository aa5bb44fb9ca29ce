import pytest
import torch
from support.checks import Net, Small, images, sqnr, step
from torch import nn

import fxquant
from fxquant.calibration.histogram import Histogram
from fxquant.calibration.ranges import Ranges
from fxquant.spec.number_format import IntegerType, NumberFormat


@torch.no_grad()
def quality(model, x, config=None, target="reference", refine=False, **options):
    """On other data than it was calibrated on."""
    prepared = fxquant.auto_prepare(model.eval(), config=config, target=target)
    fitting, held_out = x.chunk(2)
    fxquant.calibrate(prepared, fitting.split(16), **options)
    if refine:
        fxquant.refine(prepared, fitting.split(16))
    assert sqnr(prepared(held_out), fxquant.convert(prepared)(held_out)) > 45
    return sqnr(model(held_out), prepared(held_out))


def unsigned(bits):
    return NumberFormat(IntegerType(bits), IntegerType(bits).limits)


def test_a_streamed_histogram_gives_the_ranges_of_the_whole():
    x, histogram = torch.randn(200_000), Histogram()
    for part in x[x.abs().argsort()].split(5000):  # so that it must keep growing
        histogram.add(part)
    fine, coarse = (Ranges(histogram, unsigned(bits)) for bits in (8, 4))
    assert fine.best("minmax")[:2] == (x.min().item(), x.max().item())
    assert fine.best("percentile")[:2] == pytest.approx(
        x.quantile(torch.tensor([1e-4, 1 - 1e-4])).tolist(), abs=0.02
    )
    # The best uniform 4-bit quantizer of a Gaussian has steps of 0.335.
    assert coarse.best("mse")[:2] == pytest.approx((-2.51, 2.51), abs=0.1)


def test_mse_ranges_beat_min_max_on_heavy_tails():
    model, x, config = (
        nn.Linear(64, 8),
        torch.distributions.Laplace(0.0, 1.0).sample((1024, 64)),
        fxquant.Config(8, 4),
    )
    assert quality(model, x, config) > quality(model, x, config, method="minmax") + 3


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(16, 8, 3, groups=2), nn.ConvTranspose2d(16, 8, 1), nn.Linear(6, 8)]
)
def test_bias_correction_removes_the_mean_error(layer):
    x, config = torch.randn(64, 16, 6, 6) + 4, fxquant.Config(6, None)
    assert quality(layer, x, config) > quality(layer, x, config, tune_weights=False) + 6


def test_equalization_rescues_per_tensor_weights():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=2)
    )
    uneven = torch.logspace(-1.2, 1.2, 8)
    model[1].weight.data *= uneven
    model[3].weight.data /= uneven.view(2, 1, 4, 1, 1).expand(2, 4, 4, 1, 1).reshape(8, 4, 1, 1)
    x, config = images(64), fxquant.Config(per_channel=False)
    assert quality(model, x, config) > quality(model, x, config, balance=False) + 10
    prepared = fxquant.auto_prepare(model.train(), config=config, copy=True)
    fxquant.calibrate(prepared, [x])
    assert sqnr(model(x), prepared(x)) > 20  # with the BatchNorm unfolded, too


def test_smoothing_rescues_outlier_channels():
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    model[0].weight.data[3] = 100
    model[1].weight.data[:, 3] /= 100
    x = torch.randn(64, 8, 32)
    assert quality(model, x) > quality(model, x, balance=False) + 10


@pytest.mark.parametrize("options", [{}, {"symmetric_weights": False}, {"per_channel": False}])
def test_refining_helps_and_leaves_the_parameters_alone(options):
    model, config = Small(), fxquant.Config(weight_bits=3, **options)
    model.norm.weight.data[:3] = torch.tensor([-1.0, 0.0, 2.0])
    before = {key: value.clone() for key, value in model.state_dict().items()}
    x = nn.functional.interpolate(images(256, 2), 8, mode="bilinear")
    assert quality(model, x, config, refine=True) > quality(model, x, config) + 1.5
    assert sqnr(before, model.state_dict()) == float("inf")


def test_refinement_is_saved_and_refuses_what_it_cannot_use():
    model, x, config = Small().eval(), images(), fxquant.Config(weight_bits=4)
    prepared, fresh = (fxquant.auto_prepare(model, config=config) for _ in range(2))
    with pytest.raises(fxquant.NotCalibratedError):
        fxquant.refine(prepared, [x])
    fxquant.calibrate(prepared, [x])
    with pytest.raises(fxquant.CalibrationError, match="iterator"):
        fxquant.refine(prepared, iter([x]))
    fxquant.refine(prepared, [x])
    fresh.load_state_dict(prepared.state_dict())
    assert torch.equal(prepared(x), fresh(x))


@pytest.mark.parametrize("knows_them", [False, True])
def test_learned_ranges_move_or_their_absence_is_noticed(knows_them, recwarn):
    model = Small()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    prepared = fxquant.auto_prepare(model, config=fxquant.Config(3, 3, learn_ranges=True))
    if knows_them:
        optimizer.add_param_group({"params": fxquant.range_parameters(prepared)})
    for _ in range(5):
        step(prepared, (images(),))
        optimizer.step()
    assert any("in no optimizer" in str(warning.message) for warning in recwarn) != knows_them
    assert prepared.fxquant.quantize_relu_output.log_gain.any() == knows_them
    assert prepared.fxquant.weights_body.log_clip.any() == knows_them
    assert sqnr(prepared.eval()(x := images()), fxquant.convert(prepared)(x)) > 60


def test_python_that_only_computes_with_its_weight_converts_once_it_has_run():
    def forward(net, x):
        return x @ (net.layer.weight * 2).sum(0) if x.sum() > 0 else x

    prepared = fxquant.auto_prepare(Net(forward, layer=nn.Linear(4, 4)))
    with pytest.raises(fxquant.NotCalibratedError):
        fxquant.convert(prepared)
    fxquant.calibrate(prepared, [x := torch.rand(8, 4)])
    assert fxquant.convert(prepared)(x).allclose(prepared.eval()(x))


def test_a_layer_that_ran_alone_with_frozen_ranges_does_not_stop_conversion():
    class Projections(nn.Sequential):
        def forward(self, x):  # one quantizer serves both
            return self[0](x), self[1](x)

    prepared = fxquant.auto_prepare(Projections(nn.Linear(4, 4), nn.Linear(4, 4)))
    fxquant.calibrate(prepared, [x := torch.randn(8, 4)])
    fxquant.freeze(prepared)
    prepared.train()[1](x)
    assert sqnr(prepared.eval()(x), (converted := fxquant.convert(prepared))(x)) > 60
    with pytest.warns(fxquant.FallbackWarning, match="not calibrated for this kind of call"):
        converted[1](x)
