"""A prepared model stays quantized and right while its owner edits, moves and averages it."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, Small, calibrated, images, rows, sqnr, stay_python
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_conv_bn_weights, prune

import fxquant
from fxquant.prepared.parts import parts_of

X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
LEARNED, NARROW = fxquant.Config(learn_ranges=True), fxquant.Config(weight_bits=4)


def mlp():
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4)
    layers[2].weight.data *= 20  # so that no range suits another layer
    return nn.Sequential(*layers).eval()


def in_float(prepared, x=X):
    with fxquant.disabled(prepared):
        return prepared(x)


def in_python(net, x):
    stay_python()
    return net.head(net.body(x))


class Block(nn.Module):
    act = nn.SiLU()

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)
        self.act = Block.act
        self.bn.weight.data = torch.tensor([-3.0, 0.05, 1.0])

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))

    def merged(self, x):
        return self.act(self.conv(x))


def merge_in_place(block):
    bn = block.bn
    operands = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
    block.conv.weight, block.conv.bias = fuse_conv_bn_weights(block.conv.weight, None, *operands)
    del block.bn
    block.forward = block.merged


def merge_into_a_copy(block):
    block.conv, block.bn = fuse_conv_bn_eval(block.conv, block.bn), nn.Identity().eval()


@pytest.mark.parametrize("merge", [merge_in_place, merge_into_a_copy])
@pytest.mark.parametrize("act", [nn.SiLU(), nn.Identity()], ids=["silu", "bare"])
def test_merging_batch_norms_keeps_ranges_roundings_and_corrections(merge, act, monkeypatch):
    monkeypatch.setattr(Block, "act", act)
    x = images(16) + 1
    prepared = calibrated(nn.Sequential(Block(), Block(), Block()).eval(), x, config=NARROW)
    fxquant.refine(prepared, [x])
    before = prepared(x)
    for block in prepared:
        merge(block)
    assert sqnr(before, fxquant.convert(prepared)(x)) > 45


def test_a_profilers_hooks_leave_no_trace_after_an_edit():
    prepared = calibrated(nn.Sequential(Block(), Block()).eval(), x := images())
    before = prepared(x)
    for block in prepared:
        merge_in_place(block)
    handles = [block.conv.register_forward_hook(lambda *_: None) for block in prepared]
    with pytest.warns(fxquant.FallbackWarning):
        prepared(x)
    for handle in handles:
        handle.remove()
    assert sqnr(before, fxquant.convert(prepared)(x)) > 45


@pytest.mark.parametrize("forward", [lambda net, x: net.head(net.body(x)), in_python])
@pytest.mark.parametrize("width", [4, 40])
def test_a_new_head_gets_quantizers_and_the_rest_keeps_its_own(forward, width):
    prepared = calibrated(Net(forward, body=mlp()[:4], head=nn.Linear(32, 4)).eval(), X)
    kept = prepared.state_dict()["fxquant.quantize_body_1_output.range"].clone()
    prepared.head = nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, width)).eval()
    with pytest.warns(fxquant.FallbackWarning, match="only_missing"):
        prepared(X)
    with pytest.raises(fxquant.NotCalibratedError, match="only_missing"):
        fxquant.convert(prepared)
    fxquant.calibrate(prepared, [X * 1.01], only_missing=True)
    assert prepared.state_dict()["fxquant.quantize_body_1_output.range"].equal(kept)
    assert rows(prepared)["head.2"]["status"] == "quantized"
    assert 25 < sqnr(in_float(prepared), fxquant.convert(prepared)(X)) < 60


def test_a_layer_of_the_same_shape_does_not_take_the_range_of_another():
    prepared = calibrated(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)), images())
    prepared[1] = nn.Conv2d(4, 4, 1)
    with pytest.raises(fxquant.NotCalibratedError, match=r"1\.output"):
        fxquant.convert(prepared)


def test_ranges_follow_their_layers_when_a_sequential_is_numbered_anew():
    before = (prepared := calibrated(mlp(), X))(X)
    prepared.insert(0, nn.Identity())
    prepared.insert(3, nn.Dropout().eval())
    assert prepared(X).equal(before) and len(prepared) == 7
    del prepared[3], prepared[0]
    assert fxquant.convert(prepared)(X).allclose(before, atol=1e-4)
    del prepared[-1]
    assert sqnr(in_float(prepared), fxquant.convert(prepared)(X)) > 25


def test_an_optimizer_keeps_the_learned_ranges_and_a_checkpoint_fits_the_edited_model():
    prepared = calibrated(mlp(), X, config=LEARNED)
    earlier = set(fxquant.range_parameters(prepared))
    prepared.insert(0, nn.Identity())
    assert set(fxquant.range_parameters(prepared)) == earlier
    fresh = fxquant.auto_prepare(mlp().insert(0, nn.Identity()), config=LEARNED)
    fresh.load_state_dict(prepared.state_dict())
    assert fresh(X).equal(prepared(X))


def test_pruning_keeps_the_ranges_and_no_rounding_undoes_it():
    fxquant.refine(prepared := calibrated(mlp(), X, config=NARROW), [X])
    prune.l1_unstructured(prepared[2], "weight", 0.5)
    assert not fxquant.convert(prepared)[2].weight[prepared[2].weight_mask == 0].any()


def test_a_layer_that_another_model_has_too_stays_float_there():
    prepared = calibrated(model := mlp(), X)
    model[4] = prepared[4] = nn.Linear(32, 5)
    before = model(X)
    fxquant.calibrate(prepared, [X])
    assert model(X).equal(before) and prepared[4].weight is model[4].weight
    assert rows(prepared)["4"]["status"] == "quantized"


@pytest.mark.parametrize("inplace", [False, True])
def test_an_edited_model_or_a_part_can_be_prepared_again_with_its_ranges(inplace):
    prepared = calibrated(Net(lambda net, x: net.body(x), body=mlp()).eval(), X)
    with pytest.raises(fxquant.ModelError, match="already prepared"):
        fxquant.auto_prepare(prepared)
    before = prepared(X)
    with pytest.raises(fxquant.ModelError, match="a part of a prepared model"):
        fxquant.convert(prepared.body)
    assert fxquant.auto_prepare(prepared.body, X)(X).equal(before)
    prepared.body.insert(0, nn.Identity())
    assert fxquant.auto_prepare(prepared, X, inplace=inplace)(X).equal(before)


def test_an_edit_is_followed_in_a_copy_and_after_a_pickle():
    prepared = calibrated(mlp(), X)
    before, file = prepared(X), io.BytesIO()
    prepared.insert(0, nn.Identity())
    torch.save(prepared, file)
    for twin in (
        copy.deepcopy(prepared),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        assert twin(X).equal(before)


def test_a_forward_that_makes_its_own_layers_is_not_planned_again():
    def forward(net, x):
        net.fresh = nn.Linear(4, 4)
        return net.fresh(net.body(x))

    prepared = fxquant.auto_prepare(Net(forward, body=mlp()))
    keys = set(prepared.fxquant.state_dict())
    for _ in range(2):
        prepared.train()(X)
    assert {k.removeprefix("fxquant.") for k in prepared.state_dict()} >= keys
    assert set(prepared.fxquant.state_dict()) == keys


@pytest.mark.parametrize("moved", [0, 1])
def test_moving_one_of_the_two_models_moves_the_other(moved):
    both = (model := Small().eval()), calibrated(model, x := images())
    both[moved].double()
    outputs = [each(x.double()) for each in reversed(both)]
    assert sqnr(*outputs) > 20 and both[0].norm.running_mean is both[1].norm.running_mean


def test_moving_the_prepared_model_to_meta_leaves_the_source():
    calibrated(model := Small().eval(), x := images()).to("meta")
    assert model(x).isfinite().all()


class Facade(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.runs = mlp(), []

    def forward(self, x):
        return self.model(x)

    def eval(self):
        self.model.eval()
        return self

    def train(self, data=None, epochs=1):
        self.runs.append(data)
        self.model.train()(data)
        return "metrics"


def test_a_train_that_starts_a_run_is_called_by_the_user_alone():
    prepared = fxquant.auto_prepare(Facade(), X)
    assert prepared.train(X, epochs=2) == "metrics"
    before = prepared.eval()(X)
    prepared(X * 100)
    assert prepared(X).equal(before)
    fxquant.calibrate(prepared, [X])
    fxquant.inspect(prepared, X)
    assert sqnr(prepared(X), fxquant.convert(prepared)(X)) > 60 and len(prepared.runs) == 1


def test_a_facade_that_drops_its_prepared_model_is_heard_of():
    facade = Facade()
    facade.model = fxquant.auto_prepare(facade.model)
    with pytest.warns(fxquant.FallbackWarning, match="replaced its prepared model"):
        facade.model = mlp()


def test_flags_that_go_through_kwargs_use_the_same_quantizers():
    class Passing(Small):
        def forward(self, x, **options):
            return self.scaled(x, **options)

        def scaled(self, x, negates=False):
            return -Small.forward(self, x) if negates else Small.forward(self, x)

    prepared = calibrated(Passing().eval(), x := images())
    plain = prepared(x)
    assert prepared(x, negates=False).equal(plain) and prepared(x, negates=True).equal(-plain)
    assert prepared(x).equal(plain)


def test_a_learned_range_follows_a_branch_that_starts_at_zero():
    def forward(net, x):
        return net.head(F.relu(net.base(x) + net.up(net.down(x))))

    layers = {"base": nn.Conv2d(3, 8, 1), "down": nn.Conv2d(3, 2, 1), "head": nn.Conv2d(8, 4, 1)}
    model, x = Net(forward, up=nn.Conv2d(2, 8, 1, bias=False), **layers), images(16)
    final = model.up.weight.detach().clone() * 5
    model.up.weight.data.zero_()
    prepared = calibrated(model, x, config=LEARNED).train()
    for step in range(100):
        model.up.weight.data = final * step / 99
        prepared(x)
    assert sqnr(model(x), fxquant.convert(prepared)(x)) > 20


def test_learned_ranges_compile_to_one_graph():
    prepared = calibrated(mlp(), X, config=LEARNED).train()
    torch.compile(prepared, fullgraph=True, backend="eager")(X).square().sum().backward()
    assert prepared.fxquant.quantize_0_input.log_gain.grad.any()


@pytest.mark.parametrize("was_called", [False, True])
def test_a_layer_of_the_same_shape_gets_its_own_ranges_at_the_next_call(was_called):
    prepared = calibrated(mlp(), X)
    for _ in range(2 * was_called):
        prepared.train()(X)
    prepared[2] = nn.Linear(32, 32)
    prepared[2].weight.data *= 500
    prepared.train()(X)
    trained = prepared.eval()(X)
    assert sqnr(trained, fxquant.convert(prepared)(X)) > 60


def test_an_average_that_is_made_right_after_an_edit_has_the_models_tensors():
    (prepared := calibrated(mlp(), X)).insert(2, nn.Linear(32, 32))
    average = torch.optim.swa_utils.AveragedModel(prepared)
    prepared.train()(X)
    average.update_parameters(prepared)
    assert average.eval()(X).equal(prepared.eval()(X))


def test_a_convolution_that_has_absorbed_its_adapter_converts():
    import peft

    layers = nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU(), nn.Conv2d(4, 2, 1)
    prepared = calibrated(nn.Sequential(*layers), x := images(16))
    adapted = peft.get_peft_model(prepared, peft.LoraConfig(r=2, target_modules=["2"]))
    adapted.train()(x)
    fxquant.calibrate(merged := adapted.merge_and_unload().eval(), [x], only_missing=True)
    assert sqnr(merged(x), fxquant.convert(merged)(x)) > 60


@pytest.mark.parametrize(
    ("kept", "floats"), [(["0", "1.2"], ["2"]), (["*.4"], ["4"]), (["1"], ["0", "2", "4"])]
)
def test_a_part_that_is_prepared_again_keeps_its_target_and_config(kept, floats):
    config = fxquant.Config(weight_bits=4, keep_float=kept)
    whole = fxquant.auto_prepare(nn.Sequential(nn.Linear(16, 16), mlp()), None, "reference", config)
    parts = parts_of(part := fxquant.auto_prepare(whole[1]), "test")
    assert (parts.target.name, parts.config.weight_bits) == ("reference", 4)
    rows = [row for row in fxquant.inspect(part).ops if row.op == "linear"]
    assert [row.name for row in rows if row.status == "float"] == floats
    parts = parts_of(fxquant.auto_prepare(whole[1], None, "onnxruntime", fxquant.Config()), "test")
    assert (parts.target.name, parts.config) == ("onnxruntime", fxquant.Config())


def test_a_hooks_handle_in_a_converted_model_removes_that_models_hook():
    model = nn.Sequential(nn.Linear(16, 4), nn.Identity())
    model[1].handles = [model[1].register_forward_hook(lambda _, x, y: 0 * y)]
    converted = fxquant.convert(prepared := calibrated(model, X))
    converted[1].handles[0].remove()
    assert converted[1](X).any() and not prepared[1](X).any()


def test_a_direct_use_of_a_weight_that_no_run_has_shown_is_not_float_in_silence():
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 4)

        def forward(self, x):
            stay_python()
            return self.layer(x) if x.sum() > 0 else F.linear(x, self.layer.weight)

    converted = fxquant.convert(calibrated(Either(), X.abs()))
    with pytest.warns(fxquant.FallbackWarning, match="layer runs with float activations"):
        converted(-X.abs())


@torch.inference_mode()
def test_a_model_that_was_unpickled_in_inference_mode_can_be_edited():
    with torch.inference_mode(False):
        torch.save(
            calibrated(nn.Sequential(Block(), Block()).eval(), x := images()), file := io.BytesIO()
        )
    prepared = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    before = prepared(x)
    merge_in_place(prepared[0])
    assert sqnr(before, prepared(x)) > 45
