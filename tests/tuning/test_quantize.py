"""One call makes a converted model, repairs it to a goal, and says how."""

import copy
import json
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.checks import sqnr
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxquant
from fxquant import Config, Outcome, quantize
from fxquant.analysis.trials import Trials
from fxquant.tuning import candidates, data
from fxquant.tuning.repair import least_count

pytestmark = pytest.mark.filterwarnings("error::fxquant.AccuracyWarning")
X, FRESH = torch.randn(2, 256, 32, generator=torch.Generator().manual_seed(1))


def mlp():
    return nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32), nn.Linear(32, 8)).eval()


class Chain(nn.Module):
    """Layers that keep the norm. A sine after one of them makes its small noise large."""

    def __init__(self, depth=4, fragile=0, end=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(depth))
        self.side, self.fragile, self.end = nn.Linear(32, 32), fragile, end
        for layer in self.layers:
            nn.init.orthogonal_(layer.weight)

    def forward(self, x):
        y = x
        for index, layer in enumerate(self.layers):
            y = layer(y + torch.sin(100 * self.side(x)) if index == self.fragile else y)
        return y if self.end is None else self.end(y)


def remedies(converted):
    return [step["remedy"] for step in Outcome.of(converted).steps if step["kept"]]


def are_same(first, second):
    states = first.state_dict(), second.state_dict()
    return states[0].keys() == states[1].keys() and first(FRESH).equal(second(FRESH))


def test_it_converts_and_leaves_the_model_alone():
    model = nn.Sequential(nn.Linear(32, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    model[3].eval()
    model.config = model.outcome = "the user's"
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    converted = quantize(model, [X], min_sqnr=20)
    assert [module.training for module in model.modules()] == [True] * 4 + [False]
    assert all(tensor.equal(before[key]) for key, tensor in model.state_dict().items())
    assert torch.get_rng_state().equal(generator)
    assert converted.config == converted.outcome == "the user's"
    outcome = Outcome.of(converted)
    assert outcome.sqnr == pytest.approx(sqnr(model.eval()(FRESH), converted(FRESH)), abs=2)
    assert (outcome.candidates, outcome.integer_mac_share, outcome.config) == (1, 1, Config())


def test_other_ranges_come_first():
    """Percentiles cut off the tail, on which these outputs depend."""
    x = torch.randn(4096, 32)
    x[::601, 0] = 30
    converted = quantize(mlp(), [x], config=Config(range_method="percentile"), min_sqnr=22)
    assert remedies(converted) in (["start", "mse"], ["start", "minmax"])
    assert Outcome.of(converted).config.range_method == remedies(converted)[1]


def test_refining_comes_before_more_bits():
    x = torch.randn(1024, 4) @ torch.randn(4, 32)
    converted = quantize(mlp(), [x], config=Config(4), min_sqnr=27)
    config = Outcome.of(converted).config
    assert config.refine and not config.overrides and not config.keep_float


def test_only_the_layer_that_needs_more_bits_gets_them():
    model = Chain()
    model.side.weight.data /= 7
    converted = quantize(model, [X], config=Config(4, None), min_sqnr=12)
    config = Outcome.of(converted).config
    assert config.overrides == {"side": {"weight_bits": 8}} and not config.keep_float
    assert sqnr(model(FRESH), converted(FRESH)) > 11


def test_wide_activations_come_before_float_where_the_target_has_them():
    model = Chain()
    model.side.weight.data = torch.eye(32) / 4  # its weights round exactly
    wide, narrow = (quantize(model, [X], target=t, min_sqnr=25) for t in ("reference", "x86"))
    assert Outcome.of(wide).config.overrides == {"side": {"activation_bits": 16}}
    assert not Outcome.of(wide).config.keep_float
    assert Outcome.of(narrow).config.keep_float == ("side",)


def test_needless_remedies_are_given_back():
    converted = quantize(model := Chain(), [X], target="reference", config=Config(6), min_sqnr=19)
    outcome = Outcome.of(converted)
    assert remedies(converted)[-4:] == ["bits", "wide_activations", "float", "give_back"]
    assert outcome.config == Config(6, keep_float=["side"])
    assert outcome.integer_mac_share == outcome.integer_weight_share == 0.8
    assert sqnr(model(FRESH), converted(FRESH)) > 18


def test_the_runs_grow_slowly_with_depth(monkeypatch):
    runs, decibels, counts = [], Trials.decibels, []
    monkeypatch.setattr(Trials, "decibels", lambda *args: runs.append(1) or decibels(*args))
    for depth in (8, 64):
        runs.clear()
        converted = quantize(Chain(depth, 5), [X[:64]], config=Config(8, None), min_sqnr=20)
        assert Outcome.of(converted).config.keep_float == ("side",)
        counts.append((len(runs), Outcome.of(converted).candidates))
    assert counts[1][0] < 64 and counts[1][1] <= counts[0][1] + 2


def test_a_metric_is_a_goal():
    model = Chain().eval()
    labels = model(FRESH).argmax(1)

    def agreement(candidate):
        return (candidate(FRESH).argmax(1) == labels).float().mean()

    outcome = Outcome.of(converted := quantize(model, [X], metric=agreement, max_drop=0.1))
    assert outcome.steps[0]["metric"] < 0.9 <= outcome.metric and outcome.float_metric == 1
    assert outcome.metric == pytest.approx(agreement(converted).item(), abs=0.01)
    assert outcome.config.keep_float == ("side",) and "float: 1" in str(outcome)


def test_a_goal_out_of_reach_says_how_near_it_got():
    with pytest.warns(fxquant.AccuracyWarning, match=r"could not meet.*goal: 150") as caught:
        outcome = Outcome.of(quantize(mlp(), [X], min_sqnr=150))
    assert f"{outcome.sqnr:.1f} dB" in str(caught[0].message) and caught[0].filename == __file__
    assert outcome.goal_met is False and outcome.integer_weight_share > 0
    assert outcome.sqnr > outcome.steps[0]["sqnr"]


def test_without_a_goal_a_collapse_warns_and_points_to_one():
    with pytest.warns(fxquant.AccuracyWarning, match=r"'side'.*quantize\(model, loader, min_sqnr"):
        converted = quantize(Chain(), [X], config=Config(6))
    assert Outcome.of(converted).goal_met is None and remedies(converted) == ["start"]


def shuffling():
    return DataLoader(TensorDataset(X, torch.arange(len(X))), 16, shuffle=True)


@pytest.mark.parametrize("loader", [lambda: [X], lambda: iter(X.split(100)), shuffling])
def test_the_config_reproduces_the_result(loader, tmp_path):
    model, start = Chain(), Config(4, overrides={nn.Linear: {"symmetric_activations": True}})
    converted = quantize(model, loader(), config=start, min_sqnr=25)
    config = Outcome.of(converted).config
    assert config.keep_float and len(config.overrides) > 1
    config.to_toml(tmp_path / "found.toml")
    torch.rand(1)
    for given in (config, tmp_path / "found.toml"):
        assert are_same(converted, quantize(model, loader(), config=given))


def test_the_record_is_plain_and_travels_with_the_model(tmp_path):
    converted = quantize(mlp(), [X], config=Config(2), min_sqnr=25)
    outcome = Outcome.of(converted)
    assert json.loads(json.dumps(outcome.to_dict(), allow_nan=False)) == outcome.to_dict()
    assert Outcome.of(copy.deepcopy(converted)) == outcome
    assert Outcome.of(pickle.loads(pickle.dumps(converted))) == outcome
    assert str(outcome).startswith("Goal met. SQNR") and "more bits" in str(outcome)
    fxquant.export(converted, tmp_path / "m.pt", X)
    assert are_same(converted, fxquant.load(tmp_path / "m.pt", mlp()))
    with pytest.raises(fxquant.ModelError, match="no record"):
        Outcome.of(mlp())


@pytest.mark.parametrize("size", [256, 50, 16, 1])
def test_it_judges_on_data_that_it_did_not_fit_to(size, monkeypatch):
    fitted, judged, calibrate = set(), set(), candidates.calibrate

    def noting(prepared, loader, **options):
        if not options.get("only_missing"):
            fitted.update(value for batch in loader for value in batch[:, 0].tolist())
        calibrate(prepared, loader, **options)

    def trials(prepared, calls, **options):
        watched = copy.deepcopy(prepared)
        watched.register_forward_pre_hook(lambda _, args: judged.update(args[0][:, 0].tolist()))
        return Trials(watched, calls, **options)

    monkeypatch.setattr(candidates, "calibrate", noting)
    monkeypatch.setattr(candidates, "Trials", trials)
    outcome = Outcome.of(quantize(mlp(), X.split(size), min_sqnr=20))
    assert len(fitted) >= 2.9 * len(judged) > 0 and not fitted & judged
    assert (outcome.fitted_samples, outcome.held_out_samples) == (len(fitted), len(judged))


def test_an_endless_loader_that_reuses_its_memory_is_read_in_part(monkeypatch):
    def endless():
        buffer = torch.empty(4, 32)
        while True:
            yield buffer.normal_()

    kept = data.read(mlp(), endless(), None, 100)
    assert (len(kept.fitted), len(kept.held_out)) == (92, 8)
    assert len({batch[0, 0].item() for batch in kept.fitted}) == 92
    monkeypatch.setattr(data, "_MOST_BYTES", 10 * 4 * 32 * 4)
    outcome = Outcome.of(quantize(mlp(), endless()))
    assert outcome.fitted_samples + outcome.held_out_samples == 40


def test_a_batch_without_rows_is_not_cut():
    model, image = nn.Conv2d(3, 4, 1), torch.randn(3, 8, 8)
    with pytest.warns(fxquant.AccuracyWarning, match="hold none of the data out"):
        quantize(model, [image], min_sqnr=20)
    assert Outcome.of(quantize(model, [image, image / 2], min_sqnr=20)).held_out_samples


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.short, self.long = nn.Linear(32, 8), nn.Linear(32, 8)

    def forward(self, x):
        x.mul_(2)
        return self.short(x) if x.shape[0] < 20 else self.long(x)


def test_a_branch_that_only_held_out_data_reaches_is_calibrated():
    model, x = Branching(), X.clone()
    converted = quantize(model, x.split([16, 32, *[16] * 13]))
    assert x.equal(X) and 25 < sqnr(model(X.clone()), converted(X.clone())) < 60


class Masked(Chain):
    def forward(self, features, mask=None):
        return {"logits": super().forward(features).masked_fill(mask, -math.inf)}


@pytest.mark.parametrize(
    "forward",
    [
        None,
        lambda model, batch: model(batch["features"], mask=batch["mask"])["logits"],
        lambda model, batch: F.cross_entropy(
            model(batch["features"], batch["mask"])["logits"], batch["labels"]
        ),
    ],
)
def test_dict_batches_and_masked_logits(forward):
    mask = (torch.arange(32) > 20).expand(64, 32)
    loader = [{"features": x, "mask": mask, "labels": torch.zeros(64).long()} for x in X.split(64)]
    outcome = Outcome.of(quantize(Masked(), loader, forward, min_sqnr=25))
    assert outcome.config.keep_float == ("side",) and 25 < outcome.sqnr < 45
    assert outcome.integer_mac_share == 0.8


def detections(y):
    scores, order = y[:, 0].sort(descending=True)
    return {"scores": scores[scores > 0], "boxes": y[order[scores > 0], 1:5]}


@pytest.mark.parametrize("end", [detections, lambda y: y.argmax(1)])
def test_discrete_outputs_are_judged_by_what_they_come_from(end):
    outcome = Outcome.of(quantize(Chain(end=end), [X], min_sqnr=24))
    assert outcome.config.keep_float == ("side",) and 24 < outcome.sqnr < 45


def test_classes_are_judged_by_their_scores_even_after_a_float_layer():
    model = Chain(1, None, lambda y: torch.sin(100 * y).argmax(1))
    with pytest.warns(fxquant.AccuracyWarning, match="could not meet"):
        quantize(model, [X], min_sqnr=25)


@pytest.mark.parametrize("config", [Config(8, None), Config(dynamic_activations=True)])
def test_other_formats_are_repaired(config):
    converted = quantize(model := Chain(), [X], config=config, min_sqnr=25)
    assert Outcome.of(converted).config.keep_float == ("side",)
    assert sqnr(model(FRESH), converted(FRESH)) > 24
    assert are_same(converted, quantize(model, [X], config=Outcome.of(converted).config))


def test_weights_that_python_code_uses_are_repaired():
    model, x = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).eval(), X.view(32, 8, 32)
    model.self_attn.in_proj_weight.data *= 4
    converted = quantize(model, [x], config=Config(2), min_sqnr=22)
    assert Outcome.of(converted).config.overrides["self_attn"] == {"weight_bits": 8}
    assert sqnr(model(x), converted(x)) > 21


def test_data_of_zeros_is_noticed():
    with pytest.warns(fxquant.AccuracyWarning, match="all zeros"):
        quantize(mlp(), [(X * 0, torch.ones(256).long())], min_sqnr=20)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"model": "resnet18"}, fxquant.ModelError, r"quantize\(\) got a str"),
        ({"loader": X}, fxquant.CalibrationError, "list of batches"),
        ({"loader": []}, fxquant.CalibrationError, "no batches"),
        ({"loader": [X[:, :5]]}, fxquant.CalibrationError, "rejects batch 0"),
        ({"forward": "x86"}, fxquant.ConfigError, "by keyword"),
        ({"target": "tpu"}, fxquant.ConfigError, "Unknown target"),
        ({"config": {}}, fxquant.ConfigError, "config is a dict"),
        ({"min_sqnr": "30"}, fxquant.ConfigError, "finite number"),
        ({"min_sqnr": math.nan}, fxquant.ConfigError, "finite number"),
        ({"max_drop": 1}, fxquant.ConfigError, "together"),
        ({"metric": 0.9, "max_drop": 1}, fxquant.ConfigError, "Give a function"),
        ({"metric": len, "max_drop": -1}, fxquant.ConfigError, "0 or more"),
        ({"metric": lambda m: m(X), "max_drop": 1}, fxquant.ConfigError, "one number"),
        ({"metric": lambda m: math.nan, "max_drop": 1}, fxquant.ConfigError, "float model"),
        ({"max_batches": 0}, fxquant.ConfigError, "1 or more"),
        ({"forward": lambda m, x: None, "min_sqnr": 9}, fxquant.Error, "no SQNR|seen no data"),
    ],
)
def test_bad_arguments(arguments, error, text):
    with pytest.raises(error, match=text):
        quantize(**{"model": mlp(), "loader": [X]} | arguments)


def test_the_least_count_is_found_from_any_guess():
    for least in range(42):
        for guess in range(41):
            tried = []
            found = least_count(lambda n, t=tried, m=least: t.append(n) or n >= m, guess, 40)
            assert found == min(least, 40) and len(tried) <= (2 if guess == least else 10)


def test_a_goal_out_of_reach_gives_the_nearest_model_that_was_seen():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
    batches = list(torch.randn(8, 16, 16))
    batches[2][0, 0] = 1e8
    with pytest.warns(fxquant.AccuracyWarning, match="could not meet"):
        outcome = fxquant.Outcome.of(fxquant.quantize(model.eval(), batches, min_sqnr=25))
    assert outcome.sqnr >= max(step["sqnr"] for step in outcome.steps) - 0.2


@pytest.mark.parametrize("is_terminal", [False, True])
def test_each_candidate_is_logged_and_shown_in_a_terminal(is_terminal, caplog, capsys, monkeypatch):
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    with caplog.at_level("INFO", "fxquant"):
        outcome = Outcome.of(quantize(mlp(), [X], config=Config(4), min_sqnr=30))
    assert len(caplog.messages) == outcome.candidates > 1
    assert caplog.messages[0] == f"Candidate 1: SQNR {outcome.steps[0]['sqnr']:.1f} dB"
    assert (caplog.messages[-1] in capsys.readouterr().err) == is_terminal
