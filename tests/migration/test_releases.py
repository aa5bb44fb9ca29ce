"""What each release stored opens whole."""

import copy
import json

import pytest
import safetensors.torch
import torch
from support import stored_models
from support.checks import sqnr, step
from support.releases import SAME_DB, VERSIONS, data_of, unpacked, unpickled
from support.stored_models import cases_of

import fxquant
from fxquant.backends.reference.interpreter import Interpreter
from fxquant.prepared.parts import parts_of

CASES = cases_of(max(VERSIONS))


def cases(is_wanted=lambda case: True):
    pairs = [(v, name) for v in VERSIONS for name, case in cases_of(v).items() if is_wanted(case)]
    return pytest.mark.parametrize(("folder", "name"), pairs, indirect=["folder"])


each_case = cases()
each_release = pytest.mark.parametrize("folder", VERSIONS, indirect=True)


@pytest.fixture
def folder(request, tmp_path_factory):
    return unpacked(request.param, tmp_path_factory)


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
    # Weights alone have no integer kernel, and neither has version 2's match of `conv_pool`.
    least = {"version_2": {"groups": -1, "patterns": 0.01}}.get(folder.name, {}).get(name, 0.1)
    assert fxquant.inspect(prepared).summary["int8_mac_share"] > least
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


@each_release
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


@pytest.mark.parametrize(
    ("folder", "name"), [(1, "learned"), (1, "patterns"), (2, "learned")], indirect=["folder"]
)
def test_a_part_that_was_pickled_alone_runs(name, folder):
    x, _, _ = data_of(folder, name)
    whole = next(unpickled(folder / f"{name}.pickle")[0].children())
    assert torch.equal(unpickled(folder / f"{name}.part")(x), whole(x))


@cases(lambda case: "target" in case.options)
def test_a_lowered_pickle_runs(name, folder, tmp_path):
    x, (_, integer), _ = data_of(folder, name)
    torch.save(lowered := unpickled(folder / f"{name}.lowered"), tmp_path / "again")
    converted = unpickled(folder / f"{name}.pickle")[1]
    assert sqnr(integer, lowered(x)) > 35 and sqnr(converted(-x), lowered(-x)) > 35
    assert torch.equal(lowered(x), unpickled(tmp_path / "again")(x))


@each_release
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


@each_release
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


@pytest.mark.parametrize("folder", VERSIONS[1:], indirect=True)
@pytest.mark.parametrize("name", ["prepared", "converted"])
def test_a_pretrained_folder_opens(name, folder):
    ids, output = torch.load(folder / f"{name}.data", weights_only=True)
    assert sqnr(output, fxquant.from_pretrained(folder / name)(ids).last_hidden_state) > SAME_DB
