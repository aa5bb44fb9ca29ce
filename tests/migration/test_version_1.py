"""How the files of version 1 are migrated."""

import io
import pickle
import types

import pytest
import torch
from support import stored_models
from support.checks import Small, sqnr, step
from support.releases import FIXTURES, SAME_DB, data_of, unpacked
from support.stored_models import CASES

import fxquant


@pytest.fixture
def folder(tmp_path_factory):
    return unpacked(1, tmp_path_factory)


def test_each_name_that_a_pickle_can_hold_is_found():
    for line in (FIXTURES / "pickled_names_v1.txt").read_text().splitlines():
        module, name = line.split()
        assert callable(pickle.loads(f"c{module}\n{name}\n.".encode())), line


def test_the_rules_of_version_1_plan_its_files(folder):
    state = data_of(folder, "patterns")[2][0]
    prepared = CASES["patterns"].prepare()
    assert "conv_pool" in fxquant.inspect(prepared).summary["fusions"]
    prepared.load_state_dict(state)
    assert "conv_pool" not in fxquant.inspect(prepared).summary["fusions"]


def test_a_forward_that_was_python_stays_so_if_a_better_tracer_has_a_graph_for_it(folder):
    x, (simulated, _), (state, _, _) = data_of(folder, "python")
    model = stored_models.PartlyPython()

    def traceable(x, inner=model.inner):
        return inner.conv(torch.conv2d(x, inner.weight, None, 1, 1, 1, 2) + 0 * x)

    model.inner.forward = types.MethodType(lambda inner, x: traceable(x, inner), model.inner)
    prepared = fxquant.auto_prepare(model).eval()
    assert "inner" not in {f["name"] for f in fxquant.inspect(prepared).summary["python_forwards"]}
    prepared.load_state_dict(state)
    assert sqnr(simulated, prepared(x)) > SAME_DB


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_is_hardly_larger_than_it_was(name, folder):
    def size(state):
        torch.save(state, file := io.BytesIO())
        return file.tell()

    x, _, (state, _, _) = data_of(folder, name)
    fxquant.calibrate(prepared := CASES[name].prepare(x), [x])
    if CASES[name].refines:
        fxquant.refine(prepared, [x])
    # More quantizers have smoothing factors now, and each key costs some hundred bytes.
    own = {k: v for k, v in prepared.state_dict().items() if not k.endswith(".smoothing")}
    assert size(own) <= 1.05 * size(state)


def test_files_for_a_target_and_a_config_in_toml_open():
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
