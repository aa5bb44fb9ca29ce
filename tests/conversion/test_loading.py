"""The .pt file of a converted model."""

import contextlib
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import zoo
from support.checks import Net, Small, calibrated, images, sqnr, stay_python
from torch import nn

import fxquant
from fxquant.conversion import pt_file
from fxquant.util.values import tensors_in

FIXTURES = Path(__file__).parents[1] / "fixtures"


def exported(model, x, path):
    fxquant.export(converted := fxquant.convert(calibrated(model, x)), path, x)
    return converted


@pytest.mark.parametrize("name", ["lenet", "tiny_yolo", "vit", "swin"])
def test_a_converted_model_reloads_without_data(name, tmp_path):
    model, x = zoo.build(name)
    converted = fxquant.convert(calibrated(model, x, example=True, target="x86"))
    fxquant.export(converted, tmp_path / "m.pt", x)
    assert sqnr(converted(x), fxquant.load(tmp_path / "m.pt", zoo.BUILDERS[name][0]())(x)) == float(
        "inf"
    )


def network(function=lambda m, x: F.max_pool2d(m.act(m.conv(x)), 2) * 2, **changes):
    return Net(function, **{"conv": nn.Conv2d(3, 4, 3), "act": nn.LeakyReLU(0.1)} | changes)


def minus(m, x):
    return (y := m.conv(x)) - m.act(y)


def swapped(m, x):
    return m.act(y := m.conv(x)) - y


def summed(dim):
    return lambda m, x: m.conv(x).sum(dim=dim)


def in_python(m, x):
    stay_python()
    return m.act(m.conv(x))


@pytest.mark.parametrize(
    ("stored", "given", "message"),
    [
        ({}, {"conv": nn.Conv2d(3, 5, 3)}, "has the shape"),
        ({}, {"conv": nn.Conv2d(3, 4, 3, 2)}, "conv has stride 1 in the file, and 2 in the model"),
        ({}, {"act": nn.LeakyReLU(0.2)}, "act has negative_slope 0.1"),
        ({}, {"function": lambda m, x: F.max_pool2d(m.act(m.conv(x)), 3) * 2}, "kernel_size 2"),
        ({}, {"function": lambda m, x: F.max_pool2d(m.act(m.conv(x)), 2) * 3}, "an operand 2"),
        ({}, {"function": lambda m, x: F.max_pool2d(m.act(m.conv(x)), 2)}, "Only the file has"),
        ({"function": minus}, {"function": lambda m, x: -minus(m, x)}, "Only the model has"),
        ({"function": minus}, {"function": swapped}, "has operands"),
        ({"function": summed(None)}, {"function": summed(1)}, "dim None"),
        ({"function": in_python}, {"function": in_python, "act": nn.ELU()}, "ELU in the model"),
    ],
)
def test_another_architecture_is_refused(stored, given, message, tmp_path):
    exported(network(**stored), images(), tmp_path / "m.pt")
    with pytest.raises(fxquant.CheckpointError, match=f"another model.*{message}"):
        fxquant.load(tmp_path / "m.pt", network(**given))


def test_what_eval_mode_does_not_compute_may_differ(tmp_path):
    def build(rate, is_in_place):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=rate), nn.ReLU(is_in_place)
        return nn.Sequential(*layers, nn.Dropout(rate), nn.Conv2d(4, 2, 1))

    converted = exported(build(0.1, False), x := images(), tmp_path / "m.pt")
    assert torch.equal(converted(x), fxquant.load(tmp_path / "m.pt", build(0.5, True))(x))


def test_no_damage_goes_unnoticed(tmp_path):
    wanted = exported(Small(), x := images(), path := tmp_path / "m.pt")(x)
    whole, refused = path.read_bytes(), 0
    for place in range(0, len(whole), len(whole) // 150):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert torch.equal(wanted, fxquant.load(path, Small())(x))  # it hit padding
        except fxquant.CheckpointError:
            refused += 1
    assert refused > 75


@pytest.mark.parametrize("key", ["recipe", "state_dict"])
@pytest.mark.parametrize("value", [None, 3, {}])
def test_a_file_that_lacks_a_part_is_refused(key, value, tmp_path):
    exported(Small(), images(), path := tmp_path / "m.pt")
    torch.save(torch.load(path) | {key: value}, path)
    with pytest.raises(fxquant.CheckpointError, match=r"m\.pt"):
        fxquant.load(path, Small())


def test_a_cut_or_foreign_file_is_refused(tmp_path):
    whole = (FIXTURES / "converted_v1.pt").read_bytes()
    for length in (0, 100, len(whole) // 2):
        (tmp_path / "cut.pt").write_bytes(whole[:length])
        with pytest.raises(fxquant.CheckpointError, match=r"cut\.pt cannot be read"):
            fxquant.load(tmp_path / "cut.pt", Small())
    with pytest.raises(fxquant.CheckpointError, match="load_state_dict"):
        fxquant.load(FIXTURES / "prepared_v1.pt", Small())
    with pytest.raises(fxquant.CheckpointError, match=r"Open a pickled model with torch\.load\.$"):
        fxquant.load(FIXTURES / "modules_v1.pt", Small())


def test_an_open_file_will_do_and_a_damaged_description_is_named(tmp_path):
    converted = exported(Small(), x := images(), path := tmp_path / "m.pt")
    with path.open("rb") as file:
        assert torch.equal(converted(x), fxquant.load(file, Small())(x))
    torch.save(torch.load(path) | {"architecture": {"layers": [3]}}, path)
    with pytest.raises(fxquant.CheckpointError, match="is damaged"):
        fxquant.load(path, Small())


def test_a_checkpoint_with_one_more_layer_changes_nothing():
    prepared, other = (calibrated(Small(), images()) for _ in range(2))
    wanted = prepared(x := images())
    with pytest.raises(fxquant.CheckpointError, match=r"unknown extra\.weight"):
        prepared.load_state_dict(other.state_dict() | {"extra.weight": torch.ones(1)})
    assert torch.equal(prepared(x), wanted)


def test_no_damage_to_the_archives_index_changes_a_tensor(tmp_path):
    exported(nn.Linear(2, 2), torch.randn(4, 2), path := tmp_path / "m.pt")
    whole, wanted = path.read_bytes(), tensors_in(pt_file.read(path))
    for place in range(whole.index(b"PK\x01\x02"), len(whole)):
        damaged = whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]
        with contextlib.suppress(fxquant.CheckpointError):
            got = tensors_in(pt_file.read(io.BytesIO(damaged)))
            assert len(got) == len(wanted) and all(map(torch.equal, got, wanted))


def test_a_graph_that_was_built_for_a_call_is_there_after_loading(tmp_path):
    class Flagged(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, **kwargs):
            return self.second(self.first(x).relu() + x)

    call = {"x": torch.randn(32, 8), "verbose": False}
    fxquant.calibrate(prepared := fxquant.auto_prepare(Flagged()), [call], lambda m, b: m(**b))
    fxquant.export(converted := fxquant.convert(prepared), tmp_path / "model.pt", call)
    assert fxquant.load(tmp_path / "model.pt", Flagged())(**call).equal(converted(**call))
