"""What a file takes and gives: names, free axes, state and caches."""

import copy
import inspect
import json
import re
from typing import NamedTuple

import onnx
import onnxruntime
import openvino
import pytest
import torch
import torch.nn.functional as F
import transformers
from support.checks import Net, sqnr
from torch import nn

import fxquant

pytestmark = pytest.mark.filterwarnings("ignore::fxquant.AccuracyWarning")
FRAMES = torch.randn(2, 7, 12, generator=torch.Generator().manual_seed(0))
IDS = torch.randint(1, 99, (2, 9), generator=torch.Generator().manual_seed(0))
TIME = {0: "batch", 1: "time"}


def converted(model, example=FRAMES, **options):
    prepared = fxquant.auto_prepare(model.eval(), example, **options)
    fxquant.calibrate(prepared, [example], (lambda m, x: m(*x)) if type(example) is tuple else None)
    return fxquant.convert(prepared)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.onnx"


def ends(file):
    session = onnxruntime.InferenceSession(file)
    return [{v.name: v.shape for v in e} for e in (session.get_inputs(), session.get_outputs())]


def run(file, feed):
    session = onnxruntime.InferenceSession(file)
    outputs = session.run(None, {name: tensor.numpy() for name, tensor in feed.items()})
    return {
        v.name: torch.from_numpy(y) for v, y in zip(session.get_outputs(), outputs, strict=True)
    }


def linear(forward):
    return converted(Net(forward, layer=nn.Linear(12, 4)))


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer = nn.Linear(12, 8), layer

    def forward(self, frames, hidden):
        is_lstm = isinstance(self.layer, nn.LSTM)
        y, state = self.layer(self.first(frames), (hidden, -hidden) if is_lstm else hidden)
        return y, state[0] + 2 * state[1] if is_lstm else state


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(8, 6, 2, batch_first=True, bidirectional=True),
        nn.GRU(8, 6, 2, batch_first=True),
        nn.RNN(8, 6, bias=False, batch_first=True, bidirectional=True, nonlinearity="relu"),
    ],
    ids=lambda layer: layer.mode,
)
def test_time_and_the_batch_of_a_hidden_state_are_free(layer, file):
    rows = layer.num_layers * (1 + layer.bidirectional)
    model = converted(Recurrent(layer), example := (FRAMES, torch.randn(rows, 2, 6)))
    fxquant.export(model, file, example, dynamic_axes={"frames": TIME, "hidden": {1: "batch"}})
    assert ends(file)[0] == {"frames": ["batch", "time", 12], "hidden": [rows, "batch", 6]}
    feed = {"frames": torch.randn(3, 11, 12), "hidden": torch.randn(rows, 3, 6)}
    for wanted, got in zip(model(**feed), run(file, feed).values(), strict=True):
        assert sqnr(wanted, got) > 35


def test_axes_go_by_the_new_names_and_may_be_spelled_as_for_torch(file):
    axes = {"audio": [0, -2], "scores": {0: "batch"}}
    names = {"input_names": ["audio"], "output_names": ["scores"]}
    fxquant.export(linear(lambda m, x: m.layer(x)), file, FRAMES, dynamic_axes=axes, **names)
    free = ["audio_0", "audio_1"]
    assert ends(file) == [{"audio": [*free, 12]}, {"scores": [*free, 4]}]


def test_an_axis_that_the_code_fixes_is_refused_with_its_line(file):
    def forward(m, x):
        return torch.stack([m.layer(frame) for frame in x.unbind(1)])

    line = inspect.getsourcelines(forward)[1] + 1
    with pytest.raises(fxquant.ExportError, match=f"'time' cannot be free.*interface.py:{line} "):
        fxquant.export(linear(forward), file, FRAMES, dynamic_axes={"x": TIME})
    assert not file.exists()


def test_first_axes_of_different_sizes_are_free_apart(file):
    model = Net(lambda m, x: m.layer(x[0]) @ m.layer(x[1]).T, layer=nn.Linear(12, 4))
    model = converted(model, example := ([FRAMES[0], FRAMES[1, :3]],))
    fxquant.export(model, file, example, dynamic_batch=True)
    feed = {"x_0": FRAMES[1, :2], "x_1": FRAMES[0, :5]}
    assert sqnr(model(list(feed.values())), run(file, feed)["output"]) > 30


def test_dynamic_size_that_frees_nothing_says_so(file):
    model = converted(nn.Linear(12, 4), FRAMES[0])
    with pytest.warns(UserWarning, match="dynamic_size frees no axis"):
        fxquant.export(model, file, FRAMES[0], dynamic_size=True)


class Pair(NamedTuple):
    mean: torch.Tensor
    spread: torch.Tensor


@pytest.mark.parametrize(
    ("wrap", "names"),
    [
        (lambda y: y, ["output"]),
        (lambda y: {"boxes": y, "none": None, "same": y}, ["boxes", "same"]),
        (lambda y: (y, Pair(-y, y.exp())), ["output_0", "output_1.mean", "output_1.spread"]),
        (lambda y: {"levels": [y, -y]}, ["levels.0", "levels.1"]),
    ],
)
def test_outputs_are_named_as_the_model_names_them(wrap, names, file):
    fxquant.export(linear(lambda m, x: wrap(m.layer(x))), file, FRAMES, output_names="auto")
    assert list(ends(file)[1]) == names


def test_by_default_a_returned_input_and_a_repeated_output_keep_their_released_names(file):
    fxquant.export(linear(lambda m, x: ((y := m.layer(x)), x, y)), file, FRAMES)
    assert [each.name for each in onnx.load(file).graph.output] == ["output_2", "x", "output_2"]


def test_names_reach_the_other_formats(tmp_path):
    model = converted(nn.Linear(12, 4), FRAMES[0], target="openvino")
    names = {"input_names": ["in"], "output_names": ["out"]}
    fxquant.export(model, tmp_path / "m.xml", FRAMES[0], dynamic_axes={"in": [0]}, **names)
    read = openvino.Core().read_model(tmp_path / "m.xml")
    assert read.input("in").partial_shape[0].is_dynamic and read.output("out")
    model = converted(nn.Linear(12, 4), FRAMES[0], target="reference")
    fxquant.export(model, tmp_path / "m.json", FRAMES[0], metadata={"rate": "8"}, **names)
    read = json.loads((tmp_path / "m.json").read_text())
    assert read["inputs"][0]["name"] == "input/in" and read["output_names"] == ["out"]
    assert read["metadata"] == {"rate": "8"}


def test_metadata_are_methods_of_a_pte_file(tmp_path):
    runtime = pytest.importorskip("executorch.runtime")
    model = converted(nn.Linear(12, 4), FRAMES[0], target="xnnpack")
    fxquant.export(model, tmp_path / "m.pte", FRAMES[0], metadata={"names": "cat, dog"})
    program = runtime.Runtime.get().load_program(tmp_path / "m.pte")
    assert program.load_method("names").execute([]) == ["cat, dog"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_axes": {"xx": TIME}}, "no input is named 'xx'. Did you mean 'x'"),
        ({"dynamic_axes": {"x": {3: "t"}}}, r"no axis 3. Its shape is \(2, 7, 12\)"),
        ({"dynamic_axes": {"x": {0: None}}}, "is named None"),
        ({"dynamic_axes": {0: "batch"}}, "a dict by input name"),
        ({"dynamic_axes": {"x": {0: "n", 1: "n"}}}, "'n' is 2 in 'x' and 7"),
        ({"dynamic_axes": {"x": {2: "features"}}}, "'features' cannot be free"),
        ({"input_names": "x"}, "Give a list of names"),
        ({"output_names": ["a", "b"]}, "has 2 names, and the file only 1"),
        ({"output_names": ["x"]}, "would be named 'x'"),
        ({"opset": 11}, "from 17 to 23"),
    ],
)
def test_bad_options_are_named(options, message, file):
    with pytest.raises(fxquant.ExportError, match=message):
        fxquant.export(linear(lambda m, x: m.layer(x)), file, FRAMES, **options)


@pytest.mark.parametrize("opset", [17, 18, 20, 23])
def test_each_opset_gives_a_valid_file_on_integer_kernels(opset, file):
    def forward(m, x):
        first, second = m.norm(F.gelu(m.layer(x))).chunk(2, -1)
        return F.gelu(first, approximate="tanh").mean(1) + F.pad(second, (0, 0, 1, 1)).amax(1)

    config = fxquant.Config(weight_bits=4)
    model = converted(Net(forward, layer=nn.Linear(12, 8), norm=nn.LayerNorm(8)), config=config)
    fxquant.export(model, file, FRAMES, opset=opset, dynamic_axes={"x": TIME})
    onnx.checker.check_model(file, full_check=True)
    assert [each.version for each in onnx.load(file).opset_import] == [opset]
    assert sqnr(model(x := torch.randn(3, 4, 12)), run(file, {"x": x})["output"]) > 30


def test_an_op_that_an_opset_lacks_is_named(file):
    with pytest.raises(fxquant.ExportError, match=r"Opset 17 has no Mish.*opset=18"):
        fxquant.export(linear(lambda m, x: F.mish(m.layer(x))), file, FRAMES, opset=17)


def test_state_in_a_buffer_goes_in_and_comes_out(file):
    def forward(m, x):
        m.total.mul_(0.5).add_(m.layer(x).detach().mean((0, 1)))
        return m.layer(x) + m.total

    model = Net(forward, layer=nn.Linear(12, 4))
    model.register_buffer("total", torch.zeros(4))
    state = (model := converted(model)).total.clone()
    fxquant.export(model, file, FRAMES, dynamic_batch=True)
    assert model.total.equal(state)
    for x in torch.randn(4, 3, 7, 12) + 0.5:
        got = run(file, {"x": x, "state.total": state})
        assert sqnr(model(x), got["output"]) > 35
        assert sqnr(model.total, state := got["next_state.total"]) > 35


def test_the_batch_of_state_is_free_with_that_of_the_inputs(file):
    def forward(m, x):
        m.hidden.copy_((m.layer(x).mean(1) + m.hidden).detach().tanh())
        m.total.add_(m.hidden.mean((0, 1)))  # it has the batch's size by chance
        return m.hidden + m.total

    model = Net(forward, layer=nn.Linear(12, 2))
    model.register_buffer("hidden", torch.zeros(2, 2, 2))
    model.register_buffer("total", torch.zeros(2))
    fxquant.export(model := converted(model), file, FRAMES, dynamic_axes={"x": TIME})
    assert ends(file)[0]["state.hidden"] == [2, "batch", 2] and ends(file)[0]["state.total"] == [2]
    model.hidden, x = torch.rand(2, 5, 2), torch.randn(5, 3, 12)
    got = run(file, {"x": x, "state.hidden": model.hidden, "state.total": model.total})
    assert sqnr(model(x), got["output"]) > 30


def test_dynamic_size_frees_the_length_of_embeddings_and_of_an_encoders_output(file):
    class Decoder(nn.Linear):
        def forward(self, decoder_inputs_embeds, encoder_outputs):
            return super().forward(decoder_inputs_embeds) @ super().forward(encoder_outputs[0]).mT

    example = {"decoder_inputs_embeds": FRAMES[:, :3], "encoder_outputs": (FRAMES,)}
    fxquant.export(model := converted(Decoder(12, 4), example), file, example, dynamic_size=True)
    x, heard = FRAMES[:, 1:], FRAMES[:, :2]
    got = run(file, {"decoder_inputs_embeds": x, "encoder_outputs_0": heard})
    assert sqnr(model(x, (heard,)), got["output"]) > 30


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.2}
    heads = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes, **heads))


def cache_argument(model):
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


@pytest.mark.parametrize("past", [6, 8])
def test_one_file_reads_a_prompt_and_decodes_with_its_cache(past, file, recwarn):
    model = converted(llama(), {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)})
    model(IDS[:, :past], **{cache_argument(model): (cache := transformers.DynamicCache())})
    before = copy.deepcopy(cache)
    example = {"input_ids": IDS[:, past:], "attention_mask": torch.ones_like(IDS)}
    options = {"dynamic_batch": True, "dynamic_size": True, "output_names": "auto"}
    fxquant.export(model, file, example | {cache_argument(model): cache}, **options)
    assert cache.layers[1].values.equal(before.layers[1].values)
    assert not [each for each in recwarn if each.category.__name__ == "ExportWarning"]
    names = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    assert ends(file)[0]["past_key_values.1.key"] == ["batch", 2, "past_sequence_length", 8]
    got, logits = {f"present.{name}": torch.zeros(1, 2, 0, 8) for name in names}, []
    for start, end in ((0, 5), (5, 6), (6, 7), (7, 9)):
        feed = {"input_ids": IDS[:1, start:end], "attention_mask": torch.ones(1, end).long()}
        got = run(file, feed | {f"past_key_values.{n}": got[f"present.{n}"] for n in names})
        logits.append(got["logits"])
    assert sqnr(model(IDS[:1]).logits, torch.cat(logits, 1)) > 25


def test_a_cache_that_counts_in_python_is_refused(file):
    model = converted(llama(), {"input_ids": IDS})
    cache = transformers.StaticCache(model.config, max_cache_len=16)
    model(IDS, **{cache_argument(model): cache})
    with pytest.raises(fxquant.ExportError, match=r"is a StaticLayer.*DynamicCache"):
        fxquant.export(model, file, {"input_ids": IDS[:, :1], cache_argument(model): cache})


def test_a_bfloat16_model_becomes_a_float32_file(file):
    layers = nn.Linear(12, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4)
    model = converted(nn.Sequential(*layers).bfloat16(), x := FRAMES.bfloat16())
    fxquant.export(model, file, x)
    assert sqnr(model(-x).float(), run(file, {"input": -x.float()})["output"]) > 25
    assert model(x).dtype is torch.bfloat16


@pytest.mark.filterwarnings("error::fxquant.FallbackWarning")  # of kernels in float
@pytest.mark.parametrize("target", ["onnxruntime", "xnnpack", "reference"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_runs_on_integer_kernels(dtype, target):
    def forward(m, x):
        return m.last(m.norm(m.first(x.float().tanh().to(dtype)).relu()))

    pytest.importorskip("executorch" if target == "xnnpack" else "torch")
    model = Net(forward, first=nn.Linear(12, 16), norm=nn.LayerNorm(16), last=nn.Linear(16, 4))
    model = converted(model.to(dtype), x := FRAMES[0].to(dtype), target=target)
    y = fxquant.lower(model, x)(x.flip(0))
    assert y.dtype is dtype and sqnr(model(x.flip(0)).float(), y.float()) > 25


@pytest.mark.parametrize(
    ("dtype", "kept"), [(torch.half, torch.half), (torch.bfloat16, torch.float)]
)
def test_a_forward_may_cast_to_its_half_dtype(dtype, kept, file):
    model = Net(
        lambda m, x: m.head(m.layer(x.to(dtype))), layer=nn.Linear(12, 4), head=nn.Linear(4, 9)
    )
    config = fxquant.Config(keep_float=["head"])
    fxquant.export(
        model := converted(model.to(dtype), x := FRAMES.to(dtype), config=config), file, x
    )
    y = run(file, {"x": x.to(kept)})["output"]
    assert y.dtype is kept and sqnr(model(x).float(), y.float()) > 25
    (head,) = (each for each in onnx.load(file).graph.initializer if sorted(each.dims) == [4, 9])
    assert kept is torch.float or head.data_type == onnx.TensorProto.FLOAT16


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lambda y: torch.linalg.qr(y)[0], "no form for the op aten.linalg_qr.default"),
        (lambda y: y.double().erf(), "cannot load the op"),
        (lambda y: y if y.sum() > 0 else -y, "cannot be exported"),
    ],
)
def test_a_refusal_names_the_line_and_no_symbol(op, message, file):
    line = op.__code__.co_firstlineno
    with pytest.raises(
        fxquant.ExportError, match=rf"{message} at \S*interface.py:{line}"
    ) as caught:
        fxquant.export(linear(lambda m, x: op(m.layer(x))), file, FRAMES)
    assert not re.search(r"\b[su]\d+\b", str(caught.value))


def test_adaptive_pools_follow_free_sizes(file):
    def forward(m, x):
        y = m.layer(x)
        pools = F.adaptive_avg_pool2d(y, (3, None)), F.adaptive_max_pool2d(y, (5, 3))
        return *pools, F.interpolate(y.mT, 4, mode="area")

    fxquant.export(model := linear(forward), file, FRAMES[:, :6], dynamic_axes={"x": TIME})
    for x in (torch.randn(3, 2, 12), torch.randn(1, 17, 12)):
        assert sqnr(model(x), tuple(run(file, {"x": x}).values())) > 35


def test_a_batch_norm_that_always_trains_uses_the_batchs_statistics(file):
    def forward(m, x):
        norm = m.norm
        return F.batch_norm(
            m.layer(x), norm.running_mean, norm.running_var, norm.weight, None, True
        )

    model = converted(Net(forward, layer=nn.Linear(12, 4), norm=nn.BatchNorm1d(7)))
    fxquant.export(model, file, FRAMES)
    assert sqnr(model(x := FRAMES / 3), run(file, {"x": x})["output"]) > 30


def test_quantizers_that_the_capture_goes_past_are_named(file):
    def forward(m, x):
        if torch.compiler.is_exporting():
            return F.linear(x, m.layer.weight + 0, m.layer.bias)
        return m.layer(x)

    config = fxquant.Config(keep_python=[Net])
    model = converted(Net(forward, layer=nn.Linear(12, 4)), config=config)
    with pytest.warns(UserWarning, match=r"lacks 1 of the model's quantizers \(first: layer"):
        fxquant.export(model, file, FRAMES, dynamic_batch=True)


def test_nothing_that_is_passed_in_changes(file):
    class Meddling(nn.Linear):
        def forward(self, x, seen):
            seen.append(x.mul_(2))
            return super().forward(x)

    model = converted(Meddling(12, 4), (FRAMES.clone(), []))
    example, state = (FRAMES.clone(), []), copy.deepcopy(model.state_dict())
    options = {"dynamic_axes": {"x": dict(TIME)}, "input_names": ["x"], "metadata": {"a": "b"}}
    before, generator = copy.deepcopy(options), torch.get_rng_state()
    with pytest.warns(UserWarning, match="writes to its argument"):
        fxquant.export(model, file, example, **options)
    assert example[0].equal(FRAMES) and not example[1] and options == before
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert generator.equal(torch.get_rng_state())


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.first, self.layer = nn.Linear(12, 8), layer

    def forward(self, frames, lengths):
        rnn = nn.utils.rnn
        packed = rnn.pack_padded_sequence(self.first(frames), lengths, True, enforce_sorted=False)
        states, last = self.layer(packed._replace(data=packed.data.tanh()))
        padded = rnn.pad_packed_sequence(states, True, padding_value=-1)[0]
        return padded, states.data, last[0]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"bias": False}, {"num_layers": 2, "bidirectional": True}])
def test_an_lstm_keeps_its_projection(options, file):
    layer, example = nn.LSTM(8, 6, proj_size=4, **options), (FRAMES, torch.tensor([4, 7]))
    fxquant.export(model := converted(Tagger(layer), example), file, example)
    feed = {"frames": -FRAMES, "lengths": torch.tensor([6, 2])}
    for wanted, got in zip(model(**feed), run(file, feed).values(), strict=True):
        assert wanted.shape == got.shape and sqnr(wanted, got) > 35


def test_the_min_of_a_size_that_the_data_decides_stays_free(file):
    def forward(m, x):
        kept = m.layer(x).flatten()[x[..., :4].flatten() > 1]
        return kept.topk(min(5, kept.size(0)))[0]

    fxquant.export(model := linear(forward), file, FRAMES)
    x = FRAMES.clamp(max=1).index_put((torch.tensor(0),) * 3, torch.tensor(2.0))
    assert sqnr(model(x), run(file, {"x": x})["output"]) > 25


@pytest.mark.filterwarnings("error:.*lacks . of the model's quantizers")
@pytest.mark.parametrize("layer", [nn.LSTM(8, 4, 2, bidirectional=True), nn.GRU(8, 4)], ids=str)
def test_packed_sequences_take_any_batch_and_lengths(layer, file):
    model = converted(Tagger(layer), example := (FRAMES, torch.tensor([4, 7])))
    fxquant.export(model, file, example, dynamic_axes={"frames": TIME, "lengths": {0: "batch"}})
    feed = {"frames": torch.randn(3, 11, 12), "lengths": torch.tensor([2, 9, 5])}
    for wanted, got in zip(model(**feed), run(file, feed).values(), strict=True):
        assert wanted.shape == got.shape and sqnr(wanted, got) > 35
