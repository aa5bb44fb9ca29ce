import copy
import io
import pickle

import pytest
import torch
from support import zoo
from support.checks import Small, calibrated, images, rows, sqnr, step
from torch import nn

import fxquant
from fxquant import stored as storing
from fxquant.ir.reasons import Reason, ReasonCode
from fxquant.plan import planner


def stored(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def run(prepared, optimizer, steps):
    schedule = fxquant.Schedule(start=1, freeze_batch_norm=3, freeze_ranges=5)
    for now in steps:
        schedule.apply(prepared.train(), now)
        step(
            prepared, (torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(now)),), now
        )
        optimizer.step()


@pytest.mark.parametrize("stop", [2, 4])
@pytest.mark.parametrize("learn_ranges", [False, True])
def test_a_resumed_run_continues_bit_for_bit(stop, learn_ranges):
    def start():
        prepared = fxquant.auto_prepare(Small(), config=fxquant.Config(learn_ranges=learn_ranges))
        return prepared, torch.optim.Adam(prepared.parameters())

    first, second = start(), start()
    run(*first, range(stop))
    for source, destination in zip(first, second, strict=True):
        destination.load_state_dict(stored(source.state_dict(), weights_only=True))
    for each in (first, second):
        run(*each, range(stop, 7))
    assert sqnr(first[0].state_dict(), second[0].state_dict()) == float("inf")


def test_float_and_qat_checkpoints_cross_over():
    model, prepared = Small(), calibrated(Small(), images())
    prepared.load_state_dict(model.state_dict())
    assert torch.equal(prepared.head.weight, model.head.weight)
    result = (other := Small()).load_state_dict(prepared.state_dict(), strict=False)
    assert not result.missing_keys and torch.equal(other.head.weight, model.head.weight)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: stored(model, weights_only=False)]
)
@pytest.mark.parametrize("name", ["lenet", "tiny_yolo", "vit", "swin"])
def test_a_whole_module_is_copied_with_both_modes(name, duplicate):
    model, x = zoo.build(name)
    twin = duplicate(prepared := calibrated(model, x))
    assert not {*map(id, twin.parameters())} & {*map(id, prepared.parameters())}
    assert sqnr(prepared(x), twin(x)) == float("inf")
    assert sqnr(step(prepared.train(), (x,)), step(twin.train(), (x,))) == float("inf")
    converted = fxquant.convert(twin)
    assert sqnr(converted(x), duplicate(converted)(x)) == float("inf")


def wider():
    model = Small()
    model.head = nn.Linear(8, 9)
    return model


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (Small, {"target": "x86"}, "target is x86, and the model's is onnxruntime"),
        (Small, {"config": fxquant.Config(weight_bits=4)}, "another config"),
        (wider, {}, r"head\.weight has the shape \(9, 8\)"),
        (lambda: nn.Sequential(Small()), {}, r"lacks body\.bias"),
    ],
)
def test_a_mismatch_loads_nothing(build, options, message):
    prepared = calibrated(Small(), images())
    before = copy.deepcopy(prepared.state_dict())
    with pytest.raises(fxquant.CheckpointError, match=message):
        prepared.load_state_dict(calibrated(build(), images(), **options).state_dict())
    assert sqnr(before, prepared.state_dict()) == float("inf")


def test_a_later_version_is_refused(monkeypatch):
    state = (prepared := fxquant.auto_prepare(Small())).state_dict()
    state["fxquant.header"][0] = 3
    with pytest.raises(fxquant.CheckpointError, match=r"version 3.*Upgrade"):
        prepared.load_state_dict(state)
    with monkeypatch.context() as patch:
        patch.setattr(storing, "FORMAT_VERSION", 3)
        later = pickle.dumps(prepared)
    with pytest.raises(fxquant.CheckpointError, match=r"version 3.*Upgrade"):
        pickle.loads(later)


@pytest.mark.parametrize(
    "damage",
    [
        lambda header: header[:-3],
        lambda header: header.index_fill(0, torch.tensor([40]), 7),
        lambda header: header * torch.nan,
        lambda header: header[:0],
        lambda header: "text",
    ],
)
def test_a_damaged_header_loads_nothing(damage):
    prepared, state = fxquant.auto_prepare(Small()), calibrated(Small(), images()).state_dict()
    before = copy.deepcopy(prepared.state_dict())
    with pytest.raises(fxquant.CheckpointError, match="damaged"):
        prepared.load_state_dict(state | {"fxquant.header": damage(state["fxquant.header"])})
    assert sqnr(before, prepared.state_dict()) == float("inf")


def test_offsets_are_stored_only_once_refined_and_an_unrefined_checkpoint_clears_them():
    prepared = calibrated(Small(), x := images(), config=fxquant.Config(weight_bits=4))
    plain, output = copy.deepcopy(prepared.state_dict()), prepared(x)
    fxquant.refine(prepared, [x])
    added = prepared.state_dict().keys() - plain.keys()
    assert added and all(key.endswith(".offsets") for key in added)
    prepared.load_state_dict(plain)
    assert torch.equal(output, prepared(x)) and not prepared.fxquant.weights_body.offsets.any()


@pytest.mark.parametrize("learn_ranges", [False, True])
def test_stored_files_keep_their_decisions_when_the_planner_changes(
    learn_ranges, monkeypatch, tmp_path
):
    config, x = fxquant.Config(learn_ranges=learn_ranges), images()
    prepared = calibrated(Small(), x, config=config)
    fxquant.export(converted := fxquant.convert(prepared), tmp_path / "m.pt", x)
    pickled = pickle.dumps(prepared)

    def adds_are(model):
        return rows(model)["add"]["status"]

    keep_float = Reason.of(ReasonCode.BETWEEN_FLOAT_OPS)
    monkeypatch.setattr(planner._Planner, "_float_reason", lambda *_: keep_float)
    resumed = fxquant.auto_prepare(Small(), config=config).eval()
    assert adds_are(resumed) == "float"
    earlier = resumed.fxquant.quantize_stem_input
    resumed.load_state_dict(prepared.state_dict())
    assert adds_are(resumed) == "quantized" and resumed.fxquant.quantize_stem_input is earlier
    assert list(resumed.state_dict()) == list(prepared.state_dict())
    for model in (resumed, pickle.loads(pickled)):
        assert torch.equal(prepared(x), model(x))
        assert torch.equal(*(step(copy.deepcopy(m).train(), (x,)) for m in (prepared, model)))
    assert torch.equal(converted(x), fxquant.load(tmp_path / "m.pt", Small())(x))


def test_a_checkpoint_made_with_an_example_loads_without_one():
    def build():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))

    prepared = calibrated(build(), x := torch.randn(8, 4), example=True)
    resumed = fxquant.auto_prepare(build()).eval()
    assert rows(resumed)["1"]["status"] == "float"
    resumed.load_state_dict(prepared.state_dict())
    assert rows(resumed)["1"]["status"] == "quantized" and torch.equal(prepared(x), resumed(x))


class Optional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x, extra=None):
        y = self.a(x)
        if extra is not None:
            y = y + self.a(extra)
        return self.b(y + y * y)


def test_namesakes_keep_their_numbers_however_the_model_is_prepared(tmp_path):
    call = torch.randn(8, 4), 9 * torch.randn(8, 4)
    prepared, resumed = calibrated(Optional(), call, example=True), fxquant.auto_prepare(Optional())
    fxquant.calibrate(prepared, [call, call[:1]], lambda model, each: model(*each))
    resumed.eval().load_state_dict(prepared.state_dict())
    fxquant.export(converted := fxquant.convert(prepared), tmp_path / "m.pt", call)
    for args in (call, call[:1]):
        assert torch.equal(prepared(*args), resumed(*args))
        assert torch.equal(converted(*args), fxquant.load(tmp_path / "m.pt", Optional())(*args))
