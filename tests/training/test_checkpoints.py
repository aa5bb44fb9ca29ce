import copy
import io
from pathlib import Path

import pytest
import torch
from support import zoo
from support.checks import Small, calibrated, images, sqnr, step
from torch import nn

import fxquant
from fxquant.prepared import header

FIXTURES = Path(__file__).parents[1] / "fixtures"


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


@pytest.mark.parametrize("name", ["lenet", "tiny_yolo", "vit", "swin"])
def test_a_converted_model_reloads_without_data(name, tmp_path):
    model, x = zoo.build(name)
    converted = fxquant.convert(calibrated(model, x, example=True, target="x86"))
    fxquant.export(converted, tmp_path / "m.pt", x)
    assert sqnr(converted(x), fxquant.load(tmp_path / "m.pt", zoo.BUILDERS[name][0]())(x)) == float(
        "inf"
    )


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
        (lambda: nn.Sequential(Small()), {}, "lacks fxquant"),
    ],
)
def test_a_mismatch_loads_nothing(build, options, message):
    prepared = calibrated(Small(), images())
    before = copy.deepcopy(prepared.state_dict())
    with pytest.raises(fxquant.CheckpointError, match=message):
        prepared.load_state_dict(calibrated(build(), images(), **options).state_dict())
    assert sqnr(before, prepared.state_dict()) == float("inf")


def test_a_later_version_is_refused():
    state = (prepared := fxquant.auto_prepare(Small())).state_dict()
    fields, flags = header.unpack(state["fxquant._extra_state"])
    with pytest.raises(fxquant.CheckpointError, match="version 2"):
        prepared.load_state_dict(
            state | {"fxquant._extra_state": header.pack(fields | {"format": 2}, flags)}
        )
    prepared.fxquant.format_version = 2
    with pytest.raises(fxquant.CheckpointError, match="version 2"):
        stored(prepared, weights_only=False)


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    whole = (FIXTURES / "converted_v1.pt").read_bytes()
    for length in (0, 100, len(whole) // 2):
        (tmp_path / "cut.pt").write_bytes(whole[:length])
        with pytest.raises(fxquant.CheckpointError, match=r"cut\.pt cannot be read"):
            fxquant.load(tmp_path / "cut.pt", Small())
    with pytest.raises(fxquant.CheckpointError, match="another model"):
        fxquant.load(FIXTURES / "converted_v1.pt", wider())
    with pytest.raises(fxquant.CheckpointError, match="load_state_dict"):
        fxquant.load(FIXTURES / "prepared_v1.pt", Small())


def test_version_1_files_still_open():
    saved = torch.load(FIXTURES / "prepared_v1.pt", weights_only=True)
    prepared = fxquant.auto_prepare(
        Small(), target=FIXTURES / "target_v1.toml", config=FIXTURES / "config_v1.toml"
    )
    prepared.load_state_dict(saved["state_dict"])
    whole, converted = torch.load(FIXTURES / "modules_v1.pt", weights_only=False)
    loaded = fxquant.load(FIXTURES / "converted_v1.pt", Small())
    for model in (prepared.eval(), loaded, whole, converted, fxquant.convert(whole)):
        assert sqnr(saved["output"], model(saved["input"])) > 50
    assert sqnr(*(step(model.train(), (saved["input"],)) for model in (prepared, whole))) > 50
