"""Promise 4: if quantization ruins the outputs, the user is told, with the layers to blame."""

import ast
import re
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, Small, images, sqnr
from torch import nn

import fxquant
from fxquant.analysis import trials
from fxquant.analysis.accuracy import warn_if_ruined
from fxquant.analysis.choices import Replay
from fxquant.analysis.fidelity import worst_fidelity
from fxquant.util.values import Arguments

pytestmark = pytest.mark.filterwarnings("error::fxquant.AccuracyWarning")
X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))


def mlp(outputs=4):
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, outputs)
    return nn.Sequential(*layers).eval()


def ruinous():
    """Layer 2 has huge weights that read a dead input, and leave no steps for the others."""
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(5))).eval()
    model[1].weight.data[0] = model[1].bias.data[0] = 0
    model[2].weight.data[:, 0] = 400
    return model


def calibrated(model, data, forward=None, config=None, **options):
    """Without balancing, which would mend the planted faults."""
    prepared = fxquant.auto_prepare(model.eval(), config=config)
    fxquant.calibrate(prepared, data, forward, balance=False, **options)
    return prepared


def told(function, *args, **kwargs):
    with pytest.warns(fxquant.AccuracyWarning) as caught:
        function(*args, **kwargs)
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


def check_example(prepared, x):
    warn_if_ruined(fxquant.convert(prepared), Arguments.of(x))


def suggested(message):
    return fxquant.Config(keep_float=ast.literal_eval(re.search(r"keep_float=(.*])", message)[1]))


class Listener(nn.Module):
    """Its first layer adds little noise, and a steep op that the planner lets be makes it large."""

    def __init__(self):
        super().__init__()
        basis = torch.fft.rfft(torch.eye(64)).T * torch.hann_window(64)
        self.register_buffer("basis", torch.cat((basis.real, basis.imag))[:, None].contiguous())
        self.net = nn.Sequential(nn.Conv1d(33, 16, 3), nn.ReLU(), nn.Conv1d(16, 8, 1))

    def forward(self, wave):
        real, imaginary = F.conv1d(wave[:, None], self.basis, stride=32).chunk(2, 1)
        return self.net(torch.log1p(1e9 * (real.square() + imaginary.square())) - 20.7)


def recordings():
    spectrum = torch.fft.rfft(torch.randn(8, 2048)) / (1 + torch.arange(1025) / 64)
    return torch.fft.irfft(spectrum) * torch.logspace(-2, 0, 8)[:, None]


@pytest.mark.parametrize("case", ["weights", "amplified"])
def test_the_advice_names_the_culprit_and_mends_the_model(case):
    model, data, culprit = {
        "weights": (ruinous(), X.split(16), "2"),
        "amplified": (Listener(), [recordings() for _ in range(4)], "basis"),
    }[case]
    message = told(calibrated, model, data)
    assert re.search(r"SQNR is -?\d+\.\d dB", message) and "refine" not in message
    assert suggested(message).keep_float == (culprit,)
    assert sqnr(model(data[0]), calibrated(model, data, config=suggested(message))(data[0])) > 25


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("rows", [1, 64])
def test_an_outlier_does_not_hide_the_ruin_that_it_causes(place, rows):
    data = [X, X.clone()]
    data[1][:rows] *= 1e6
    message = told(calibrated, mlp(), data[:: 1 - 2 * place])
    assert "a constant" in message and "outliers" in message


def test_a_constant_with_a_large_offset_is_noticed():
    model = ruinous()
    model[4].bias.data += 10
    prepared = calibrated(model, [X], check_accuracy=False)
    assert sqnr(model(X), prepared(X)) > 35
    assert "a constant" in told(calibrated, model, [X])


def test_data_of_zeros_is_noticed():
    assert "all zeros" in told(calibrated, mlp(), [X * 0])


@pytest.mark.parametrize("config", [fxquant.Config(2, None), fxquant.Config(2, 2)])
def test_a_low_bit_model_is_sent_to_refine_and_training(config):
    model = nn.Sequential(
        *(m for _ in range(8) for m in (nn.Linear(16, 16, False), nn.LayerNorm(16)))
    )
    with pytest.warns(fxquant.AccuracyWarning, match="At 2 bits.*refine.*training"):
        fxquant.calibrate(fxquant.auto_prepare(model, None, "reference", config), [X])


def test_weights_that_no_data_has_judged_are_judged_on_the_example():
    config = fxquant.Config(activation_bits=None)
    check_example(fxquant.auto_prepare(mlp(), config=config), X)
    message = told(check_example, fxquant.auto_prepare(ruinous(), config=config), X)
    assert "the weights of '2'" in message
    prepared = fxquant.auto_prepare(mlp(), None, "reference", fxquant.Config(2, None))
    assert "refine" in told(check_example, prepared, X)


def test_an_example_of_another_scale_is_noticed():
    check_example(prepared := calibrated(mlp(), [X]), X)
    check_example(prepared, X * 0)
    assert re.search(r"far outside.*input of '0'.*dB", told(check_example, prepared, X * 255))
    message = told(check_example, calibrated(mlp(), [X * 255]), X)
    assert "On the example" in message and "another scale" in message


FORWARDS = {
    "plain": lambda net, x: net.body(x),
    "classes": lambda net, x: net.body(x).argmax(1),
    "loss": lambda net, x: net.body(x).square().mean(),
    "mask": lambda net, x: (net.body(x) > 0).float(),
    "look-up": lambda net, x: torch.eye(16)[net.body(x).argmax(1)],
    "masked logits": lambda net, x: net.body(x).masked_fill(x > 1, -torch.inf),
    "second output": lambda net, x: {"echo": x * 1000, "y": net.body(x)},
    "complex": lambda net, x: torch.fft.fft(net.body(x)),
    "in place": lambda net, x: net.body(x.mul_(2)),
    "random": lambda net, x: net.body(x) * torch.randn(16),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_every_kind_of_output_is_judged(name):
    calibrated(Net(FORWARDS[name], body=mlp(16)), [X.clone()])
    body = ruinous()
    body[4].bias.data.zero_()
    for layer in body[2:4]:
        layer.bias.data.zero_()
    assert "'body.2'" in told(calibrated, Net(FORWARDS[name], body=body), [X.clone()])


def test_a_healthy_detector_may_order_its_boxes_otherwise(monkeypatch):
    def detect(net, x):
        boxes = net.body(x)
        boxes = boxes[boxes[:, 0] > boxes[:, 0].median()]
        return boxes[boxes[:, 1].topk(100).indices]

    model, x = Net(detect, body=mlp(16)), torch.randn(1024, 16)
    check_example(prepared := calibrated(model, [x]), x)
    monkeypatch.setattr(Replay, "choose", lambda self, site, operand, choice: choice)
    assert "ruins" in told(check_example, prepared, x)


def test_the_users_forward_runs_again_only_if_it_goes_past_the_root():
    seen = []
    told(calibrated, ruinous(), iter([X, X]), lambda model, x: seen.append(model(x)))
    assert len(seen) == 2
    model = Net(None, body=ruinous())
    assert "'body.2'" in told(calibrated, model, [X], lambda net, x: net.body(x).sum().item())


def test_the_check_disturbs_neither_state_nor_generators():
    def streaming(net, x):
        y = torch.tanh(net.body(x) + net.state) + 0.01 * torch.randn(16)
        net.state.copy_(y.mean(0))
        return y

    def after(check_accuracy):
        torch.manual_seed(0)
        model = Net(streaming, body=mlp(16))
        model.register_buffer("state", torch.ones(16))
        prepared = calibrated(model, [X], check_accuracy=check_accuracy)
        return prepared.state_dict(), torch.rand(1)

    torch.testing.assert_close(after(True), after(False), rtol=0, atol=0)


def test_a_model_that_keeps_state_is_judged_from_equal_states():
    def summing(net, x):
        net.total += 1
        return net.body(x) * net.total

    for body, is_ruined in ((mlp(), False), (ruinous(), True)):
        (model := Net(summing, body=body)).register_buffer("total", torch.zeros(()))
        if is_ruined:
            assert "'body.2'" in told(calibrated, model, [X])
        else:
            calibrated(model, [X])


def test_one_logit_near_zero_is_no_ruin():
    model = mlp(1)
    model[4].bias.data -= model(X[:1]).item() + 1e-6
    check_example(calibrated(model, [X]), X[:1])
    assert "another scale" in told(check_example, calibrated(model, [X * 255]), X[:1])


def test_rows_that_cannot_be_cut_out_are_run_whole():
    model = Net(lambda net, x: net.body(x.reshape(4096, 16)), body=mlp())
    calibrated(model, [torch.randn(2048, 32)])
    model.body = ruinous()
    assert "'body.2'" in told(calibrated, model, [torch.randn(2048, 32)])


def test_a_check_that_could_not_compare_says_so():
    class Guarded(nn.Linear):
        def forward(self, x, lock):
            return super().forward(x)

    call = lambda model, x: model(x, threading.Lock())  # noqa: E731
    assert "cannot be copied" in told(calibrated, Guarded(16, 4), [X], call)
    ticks = iter(range(1000))
    drifting = Net(lambda net, x: net.body(x).roll(next(ticks), 1), body=mlp(16))
    config = fxquant.Config(keep_python=[""])
    assert "other outputs each time" in told(calibrated, drifting, [X], config=config)


def test_healthy_models_stay_quiet():
    check_example(calibrated(Small(), [images(8) for _ in range(4)]), images(1))
    calibrated(Small(), [images(1) for _ in range(20)], config=fxquant.Config(per_channel=False))
    calibrated(mlp(1), X.split(1))
    calibrated(mlp(), [X], config=fxquant.Config(weight_bits=4))


def test_a_warning_made_an_error_leaves_the_model_calibrated():
    prepared = fxquant.auto_prepare(ruinous().train())
    with warnings.catch_warnings(action="error"), pytest.raises(fxquant.AccuracyWarning):
        fxquant.calibrate(prepared, [X], balance=False)
    assert prepared.training and fxquant.convert(prepared)(X).isfinite().all()


def test_outputs_that_are_not_finite_are_ruined():
    assert worst_fidelity([[X]], [[X * torch.nan]]).is_ruined()
    assert worst_fidelity([[X]], [[X + 0.1 * X.flip(0)]]).decibels == pytest.approx(20, abs=1)


def test_a_large_output_does_not_hide_that_a_small_one_is_lost():
    model = nn.Sequential(nn.Conv2d(16, 2, 1, bias=False))
    model[0].weight.data[0] *= 1e4
    assert "To blame: the output of '0'" in told(calibrated, model, [X[..., None, None]])


def test_huge_outputs_are_not_taken_for_masks():
    assert worst_fidelity([[X * 1e25]], [[X.flip(0) * 1e25]]).is_ruined()
    masked = X.masked_fill(X > 1, -1e30)
    assert worst_fidelity([[masked]], [[masked.where(X > 1, -X)]]).is_ruined()


WIDE = torch.randn(64, 512, 16, generator=torch.Generator().manual_seed(0))  # each row counts


def test_a_plain_ruin_of_a_slow_model_is_blamed_on_two_rows():
    model, sizes = ruinous(), []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    text = told(calibrated, model, WIDE.split(8))
    assert "To blame: the weights of '2'" in text
    assert set(sizes[8:]) == {2} and sum(sizes[8:]) <= len(WIDE) / 4


def test_rows_that_affect_each_other_are_not_judged_alone():
    """Two rows have other sums than eight, far outside the ranges."""
    model = Net(lambda m, x: m.fc(x.abs() / x.abs().sum(0) ** 2), fc=nn.Linear(16, 16, False))
    data = (WIDE.abs() + 4).split(8)
    prepared = calibrated(model, data)
    assert sqnr(model(data[0][:2]), prepared(data[0][:2])) < 3


def test_faint_rows_do_not_speak_for_their_batch():
    data = WIDE.clone().view(8, 8, 512, 16)
    data[:, [0, 2, 6]] *= 1e-3
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
    prepared = calibrated(model, list(data))
    assert sqnr(model(data[0, [2, 6]]), prepared(data[0, [2, 6]])) < 3


@pytest.mark.parametrize(("repeats", "named"), [(1, 1), (4, 2)])
def test_more_data_pays_for_finding_more_culprits(repeats, named):
    model = ruinous()
    model[3].weight.data[0] = model[3].bias.data[0] = 0
    model[4].weight.data[:, 0] = 400
    model[0].weight.data[0] = model[0].bias.data[0] = 0
    model[1].weight.data[1:, 0] = 400
    text = told(calibrated, model, WIDE.split(8) * repeats)
    assert min(text.count("dB alone"), 2) == named


def test_a_large_output_is_judged_on_a_sample_of_all_its_channels(monkeypatch):
    prepared = calibrated(mlp(64), [x := X.view(4, 16, 16)]).eval()
    whole = trials.Trials(prepared, calls := [lambda model: model(x)])
    monkeypatch.setattr(trials, "_MOST_VALUES", 1024)
    thin = trials.Trials(prepared, calls, thins=True)
    assert thin.reference[0][0].equal(whole.reference[0][0].flatten(1)[:, ::5])
    assert thin.decibels() == pytest.approx(whole.decibels(), abs=1)
