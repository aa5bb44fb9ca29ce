"""Files that the first release stored open whole. tools/store_fixtures.py made them."""

import copy
import io
import json
import pickle
import tarfile
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
from support import stored_models
from support.checks import Small, sqnr, step
from support.stored_models import CASES

import fxquant
from fxquant.backends.reference.interpreter import Interpreter
from fxquant.prepared.parts import parts_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
SAME_DB = 60  # another CPU may tip a rounding; another plan or range gives 40 or less
each_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("version_1")
    with tarfile.open(FIXTURES / "release_v1.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def unpickled(path):
    return torch.load(path, weights_only=False)


def data_of(folder, name):
    data = torch.load(folder / f"{name}.data", weights_only=True)
    return data["input"], data["outputs"], data["states"]


@each_case
@pytest.mark.parametrize("with_example", [False, True])
def test_a_checkpoint_resumes(name, with_example, folder):
    x, (simulated, integer), (state, converted_state, _) = data_of(folder, name)
    prepared = CASES[name].prepare(x if with_example else None).eval()
    prepared.load_state_dict(state)
    converted = fxquant.convert(prepared)
    assert sqnr(simulated, prepared(x)) > SAME_DB and sqnr(integer, converted(x)) > SAME_DB
    for tensor in converted.state_dict().values():
        if tensor.dtype == torch.int8:
            tensor.zero_()
    converted.load_state_dict(converted_state)
    assert sqnr(integer, converted(x)) > SAME_DB


@each_case
def test_a_pickle_runs_trains_converts_and_is_stored_again(name, folder, tmp_path):
    x, (simulated, integer), _ = data_of(folder, name)
    prepared, converted, optimizer = unpickled(folder / f"{name}.pickle")
    torch.save((prepared, converted), tmp_path / "again.pickle")
    fxquant.export(converted, tmp_path / "again.pt", x)
    prepared_again, converted_again = unpickled(tmp_path / "again.pickle")
    loaded = fxquant.load(
        tmp_path / "again.pt", CASES[name].build(), CASES[name].options.get("patterns", ())
    )
    (resumed := CASES[name].prepare().eval()).load_state_dict(prepared.state_dict())
    for model in (prepared, prepared_again, copy.deepcopy(prepared), resumed):
        assert sqnr(simulated, model(x)) > SAME_DB
    for model in (converted, converted_again, loaded, fxquant.convert(prepared)):
        assert sqnr(integer, model(x)) > SAME_DB
    assert fxquant.inspect(prepared).summary["int8_mac_share"] > 0.1
    assert [*map(id, optimizer.param_groups[0]["params"])] == [*map(id, prepared.parameters())]
    assert sqnr(step(resumed.train(), (x,)), step(prepared.train(), (x,))) > SAME_DB


@each_case
def test_a_pickles_graphs_find_their_ranges_when_they_are_built_again(name, folder):
    x, (simulated, _), _ = data_of(folder, name)
    prepared = unpickled(folder / f"{name}.pickle")[0]
    for region in parts_of(prepared, "test").regions.values():
        region.variants = []
    assert sqnr(simulated, prepared(x)) > SAME_DB


@each_case
def test_an_exported_model_loads(name, folder):
    x, (_, integer), _ = data_of(folder, name)
    case = CASES[name]
    loaded = fxquant.load(folder / f"{name}.pt", case.build(), case.options.get("patterns", ()))
    assert sqnr(integer, loaded(x)) > SAME_DB


def test_frozen_learned_ranges_go_on_training_with_their_optimizer(folder):
    x, _, (state, _, optimizer_state) = data_of(folder, "learned")
    prepared = CASES["learned"].prepare()
    optimizer = torch.optim.Adam(prepared.parameters())
    prepared.load_state_dict(state)
    optimizer.load_state_dict(optimizer_state)
    whole, _, its_optimizer = unpickled(folder / "learned.pickle")
    for model, each in ((prepared, optimizer), (whole, its_optimizer)):
        step(model.train(), (x,))
        each.step()
        assert model.stem[1].num_batches_tracked == 1
    assert sqnr([*whole.parameters()], [*prepared.parameters()]) > 100


@pytest.mark.parametrize("name", ["learned", "patterns"])
def test_a_part_that_was_pickled_alone_runs(name, folder):
    x, _, _ = data_of(folder, name)
    whole = next(unpickled(folder / f"{name}.pickle")[0].children())
    assert torch.equal(unpickled(folder / f"{name}.part")(x), whole(x))


@pytest.mark.parametrize("name", ["sequence", "refined", "asymmetric"])
def test_a_lowered_pickle_runs(name, folder, tmp_path):
    x, (_, integer), _ = data_of(folder, name)
    torch.save(lowered := unpickled(folder / f"{name}.lowered"), tmp_path / "again")
    converted = unpickled(folder / f"{name}.pickle")[1]
    assert sqnr(integer, lowered(x)) > 35 and sqnr(converted(-x), lowered(-x)) > 35
    assert torch.equal(lowered(x), unpickled(tmp_path / "again")(x))


def test_the_integer_format_runs_and_is_written_as_it_was(folder, tmp_path):
    x, _, _ = data_of(folder, "asymmetric")
    document = json.loads((folder / "asymmetric.json").read_text())
    tensors = safetensors.torch.load_file(folder / "asymmetric.safetensors")
    wanted = tensors[f"vectors/{document['outputs'][0]}"]
    assert torch.equal(Interpreter(document, tensors).run([x])[0], wanted)
    converted = unpickled(folder / "asymmetric.pickle")[1]
    fxquant.export(converted, tmp_path / "asymmetric.json", x, test_vectors=True)
    written = json.loads((tmp_path / "asymmetric.json").read_text())
    assert written | {"nodes": 0} == document | {"nodes": 0, "output_names": ["output"]}
    assert [(n["op"], n.get("output")) for n in written["nodes"]] == [
        (n["op"], n.get("output")) for n in document["nodes"]
    ]
    assert torch.equal(Interpreter(written, tensors).run([x])[0], wanted)


def test_other_pickled_objects_open(folder):
    others = unpickled(folder / "others.pickle")
    x = others["input"]
    assert sqnr(others["output"], others["wrapped"](x)) > SAME_DB
    assert sqnr(others["wrapped"](-x), others["lowered"](-x)) > 35
    assert others["config"] == fxquant.Config(4, keep_float=[torch.nn.Linear])
    assert others["target"].ops["mul"].support == "float" and others["target"].name == "chip"
    assert others["schedule"] == fxquant.Schedule(1, 2, 3)
    fresh = fxquant.inspect(stored_models.Residual(), x).to_dict()
    assert others["report"].to_dict()["ops"][0].keys() == fresh["ops"][0].keys()
    assert "stem.0" in str(others["report"]) and "stem.0" in str(others["comparison"])
    assert others["guided"].losses().quantization > 0
    assert others["guided"].quantized_model([x])(x).isfinite().all()
    assert isinstance(others["error"], fxquant.ModelError)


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


@each_case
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
