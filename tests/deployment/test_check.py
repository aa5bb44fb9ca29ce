"""What export refuses, what it leaves out, and what it says that it could not compare."""

import dataclasses
import gc
import math
import pickle
import random
import types
import warnings

import onnx
import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, calibrated, run_onnx, sqnr
from torch import nn

import fxquant
from fxquant.backends.reference import Reference
from fxquant.deployment.call import Call
from fxquant.deployment.inputs import Inputs
from fxquant.deployment.notes import ExportWarning
from fxquant.deployment.simulation import Simulation

pytestmark = pytest.mark.filterwarnings("error::fxquant.deployment.notes.ExportWarning")
X = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))


def converted(function, x=X, buffers=(), target="reference", **attributes):
    model = Net(function, fc=nn.Linear(8, 8), **attributes)
    for name in buffers:
        model.register_buffer(name, torch.zeros(8))
    return fxquant.convert(calibrated(model.eval(), x, target=target))


def plant(monkeypatch, edit):
    """Passes the outputs of each file in the integer format through ``edit``."""
    write = Reference.write

    def faulty(backend, job, path):
        run = write(backend, job, path)
        return lambda inputs: [edit(y.clone()) for y in run(inputs)]

    monkeypatch.setattr(Reference, "write", faulty)


def remember_in_buffer(m, x):
    m.h.copy_((y := m.fc(x + m.h)).detach().mean(0))
    return y


def remember_in_attribute(m, x):
    m.last, earlier = (y := m.fc(x)).detach().mean(), m.last
    return y + earlier


def count_in_python(m, x):
    m.last += 1
    return m.fc(x) * (2 if m.last > 1000 else 1)


def count_in_buffer(m, x):
    m.h += 1
    return m.fc(x) * torch.where(m.h > 1000, 2, 1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (remember_in_attribute, "state that changes"),
        (count_in_python, "state that changes.*in last"),
        (lambda m, x: m.fc(x) * random.random(), "Python's generator"),
        (lambda m, x: ((y := m.fc(x)), y.max().item()), "Python number"),
        (lambda m, x: (m.fc(x), random.random()), "Python float"),
        (lambda m, x: types.SimpleNamespace(y=m.fc(x)), "SimpleNamespace with no tensor"),
    ],
)
def test_what_no_file_holds_is_refused(function, message, tmp_path):
    model = converted(function, buffers=["h"], last=0)
    before = model.h.clone(), model.last
    with pytest.raises(fxquant.ExportError, match=message):
        fxquant.export(model, tmp_path / "m.json", X)
    assert not [*tmp_path.iterdir()] and model.h.equal(before[0]) and model.last == before[1]
    fxquant.export(model, tmp_path / "m.pt", X)  # which holds the model itself


def delay(m, x):
    late = m.h[0].clone()
    m.h.copy_(torch.cat((m.h[1:], x.mean()[None])))
    return m.fc(x) + late


def running_peak(m, x):
    m.h.clamp_(min=x.abs().max().detach().clamp(min=100))
    return m.fc(x) / m.h


def test_a_buffer_that_is_overwritten_or_only_counts_is_no_state(tmp_path):
    def forward(m, x):
        m.count += 1
        m.scratch.copy_(x.mean(0))
        return m.fc(x + m.scratch + torch.zeros_like(m.count))

    model = converted(forward, buffers=["count", "scratch"], target="onnxruntime")
    fxquant.export(model, file := tmp_path / "m.onnx", X)
    assert [each.name for each in onnx.load(file).graph.input] == ["x"]


def test_a_squeezed_batch_of_one_is_noted(tmp_path):
    model = converted(lambda m, x: m.fc(x).squeeze(0), target="onnxruntime")
    with pytest.warns(ExportWarning, match="batch 1 the model squeezes an axis"):
        fxquant.export(model, tmp_path / "m.onnx", X[:4], dynamic_batch=True)


@pytest.mark.parametrize("function", [remember_in_buffer, count_in_buffer, delay, running_peak])
def test_a_buffer_that_reaches_an_output_is_an_input_of_the_file(function, tmp_path):
    model = converted(function, buffers=["h"], target="onnxruntime")
    model.h.fill_(100 if function is running_peak else 0)
    fxquant.export(model, file := tmp_path / "m.onnx", X)
    assert [each.name for each in onnx.load(file).graph.input] == ["x", "state.h"]


def test_a_failed_capture_leaves_torchs_tracing_as_it_was(tmp_path):
    """Or the next export fails, once the garbage collector has ended what was left open."""
    model = converted(lambda m, x: m.fc(x if x.sum() > 0 else -x))
    with pytest.raises(fxquant.ExportError, match="branches on tensor values"):
        fxquant.export(model, tmp_path / "m.json", X)
    gc.collect()
    assert not torch.fx.traceback.has_preserved_node_meta()


def test_what_changes_and_is_never_read_is_no_state(tmp_path):
    def note(m, x):
        m.calls, m.last = m.calls + 1, (y := m.fc(x)).detach()
        return y

    fxquant.export(converted(note, calls=0, target="onnxruntime"), tmp_path / "m.onnx", X)
    assert run_onnx(tmp_path / "m.onnx", X)[0][0].shape == X.shape


def test_a_returned_cache_is_left_out_with_a_note(tmp_path):
    model = converted(lambda m, x: ((y := m.fc(x)), types.SimpleNamespace(keys=-y), 7, None))
    with pytest.warns(ExportWarning, match="leaves out the SimpleNamespace and the int") as told:
        fxquant.export(model, tmp_path / "m.json", X)
    assert told[0].filename == __file__


def test_tensors_inside_an_argument_are_not_frozen(tmp_path):
    def read(m, box):
        box.x = m.fc(box.x)
        return box.x

    model = converted(read, types.SimpleNamespace(x=X))
    with pytest.raises(fxquant.ExportError, match="argument is a SimpleNamespace"):
        fxquant.export(model, tmp_path / "m.json", (box := types.SimpleNamespace(x=X),))
    assert box.x is X


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda y: y * 2 if y.shape[0] > 1000 else y, r"batch 1001.*test_check\.py:\d+"),
        (lambda y: y * 2 if y.shape[0] == 77 else y, "batch 77"),
        (lambda y: y / math.sqrt(y.shape[0]), r"batch \d|cannot be free"),
    ],
)
def test_a_branch_on_a_free_size_is_refused(finish, message, tmp_path):
    model = converted(lambda m, x: finish(m.fc(x)), target="onnxruntime")
    with pytest.raises(fxquant.ExportError, match=message):
        fxquant.export(model, tmp_path / "m.onnx", X[:4], dynamic_batch=True)


def test_a_test_of_a_size_that_changes_nothing_is_no_branch(tmp_path):
    def guarded(m, x):
        assert x.shape[0] % 2 == 0
        return m.fc(x[:100] if x.shape[0] < 0 else x).squeeze()

    model = converted(guarded, target="onnxruntime")
    fxquant.export(model, tmp_path / "m.onnx", X[:4], dynamic_batch=True)
    assert sqnr(model(X), run_onnx(tmp_path / "m.onnx", X)[0]) > 30


def test_a_branch_too_far_away_to_run_is_named(tmp_path):
    model = converted(lambda m, x: m.fc(-x if x.shape[0] > 50_000 else x), target="onnxruntime")
    with pytest.warns(ExportWarning, match="batch 50001 on, which is too large to compare"):
        fxquant.export(model, tmp_path / "m.onnx", X, dynamic_batch=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: ((y := m.fc(x)), y[:0]), "output 1 was empty"),
        (lambda m, x: ((y := m.fc(x)), (-1 - y.abs()).log()), "output 1 was .*not a number"),
        (lambda m, x: m.fc(x) + 0.1 * torch.randn_like(x), "draws random numbers"),
    ],
)
def test_it_says_what_it_could_not_compare(function, message, tmp_path):
    with pytest.warns(ExportWarning, match=message):
        fxquant.export(converted(function), tmp_path / "m.json", X)


def test_it_says_so_if_the_back_end_cannot_run_its_file(tmp_path, monkeypatch):
    write = Reference.write
    monkeypatch.setattr(Reference, "write", lambda *args: write(*args) and None)
    with pytest.warns(ExportWarning, match="nothing was compared"):
        fxquant.export(converted(lambda m, x: m.fc(x)), tmp_path / "m.json", X)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: torch.cat((y[:, :4] * 640, y[:, 4:].sigmoid()), 1),
        lambda y: torch.cat((y[:, :4] * 0 - 1e9, y[:, 4:]), 1),
        lambda y: torch.cat((y[:, :4] * 0 - torch.inf, y[:, 4:]), 1),
    ],
)
def test_large_values_do_not_hide_a_fault_in_small_ones(finish, tmp_path, monkeypatch):
    fxquant.export(model := converted(lambda m, x: finish(m.fc(x))), tmp_path / "m.json", X)
    plant(monkeypatch, lambda y: torch.cat((y[:, :4], 1 - y[:, 4:]), 1))
    with pytest.raises(fxquant.ExportError, match="differs from the converted model"):
        fxquant.export(model, tmp_path / "m.json", X)


def test_a_choice_at_a_tie_is_no_fault(tmp_path, monkeypatch):
    """The two classes are equal on the example alone, and the runtime picks the other one."""
    model = converted(lambda m, x: (m.fc(x), x[:, :2].argmax(1)))
    example, write = X.index_fill(1, torch.tensor([0, 1]), 1.0)[:1], Reference.write

    def other_way(backend, job, path):
        run = write(backend, job, path)
        return lambda inputs: [run(inputs)[0], 1 - inputs[0][:, :2].flip(1).argmax(1)]

    monkeypatch.setattr(Reference, "write", other_way)
    fxquant.export(model, tmp_path / "m.json", example)
    assert (tmp_path / "m.json").exists()


def test_inputs_are_drawn_from_the_ranges_behind_any_scaling():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.embed, self.out = nn.Linear(8, 8), nn.Embedding(50, 8), nn.Linear(8, 2)

        def forward(self, pixels, ids):
            return self.out(self.fc(pixels / 255 - 0.5) + self.embed(ids))

    data = 255 * torch.rand(64, 8), torch.randint(50, (64,))
    model = fxquant.convert(calibrated(Two().eval(), data))
    example = Call(tuple(map(torch.zeros_like, data)), {})
    pixels, ids = Inputs(Simulation(model), example).drawn(example, is_flat=True).args
    assert -10 < pixels.min() < 10 and 245 < pixels.max() < 265 and 40 < ids.max() < 50


@dataclasses.dataclass
class TooWideError(ValueError):
    width: int

    def __str__(self):
        return f"{self.width} is too wide"


@pytest.mark.parametrize("error", [TooWideError(9), KeyError("a"), FileNotFoundError(2, "No", "f")])
def test_the_models_own_exception_keeps_its_class_and_message(error, tmp_path):
    def picky(m, x):
        if int(x.shape[1]) > 8:
            raise error
        return F.relu(m.fc(x))

    config = fxquant.Config(keep_python=[Net])
    model = fxquant.convert(calibrated(Net(picky, fc=nn.Linear(8, 8)), X, config=config))
    with warnings.catch_warnings(action="error"), pytest.raises(type(error)) as raised:
        fxquant.export(model, tmp_path / "m.pt", torch.ones(1, 9))
    assert isinstance(raised.value, fxquant.ModelError) and str(raised.value) == str(error)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(error)


@pytest.mark.parametrize(
    "test",
    [lambda h, w: h > 20 and w > 20, lambda h, w: h > 20 and w > 60, lambda h, w: h == 2 * w],
)
def test_a_branch_on_two_free_sizes_is_refused(test, tmp_path):
    model = Net(lambda m, x: m.conv(x) * (3 if test(*x.shape[2:]) else 1), conv=nn.Conv2d(3, 4, 1))
    model = fxquant.convert(calibrated(model, x := torch.randn(2, 3, 12, 12)))
    with pytest.raises(fxquant.ExportError, match="may branch on a size"):
        fxquant.export(model, tmp_path / "m.onnx", x, dynamic_size=True)


def test_a_write_to_an_argument_is_not_lost_in_silence(tmp_path):
    model = converted(lambda m, x: m.fc(x.mul_(2)), X.clone(), target="onnxruntime")
    with pytest.warns(ExportWarning, match="writes to its argument x"):
        fxquant.export(model, tmp_path / "m.onnx", X)
    with pytest.warns(ExportWarning, match="writes to its argument x"):
        fxquant.lower(model, X)
