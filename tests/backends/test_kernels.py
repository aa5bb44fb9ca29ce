"""What the runtimes really execute, against the plan."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.checks import Net, Small, calibrated, images, rows, run_onnx, skip_unless_installed
from torch import nn

import fxquant
from fxquant.deployment import execution, registry
from fxquant.deployment.protocol import BackendJob
from fxquant.util.values import Arguments

RUNTIMES = ["onnxruntime", "openvino", "xnnpack"]


def compiled(converted, x):
    job = BackendJob(converted, Arguments.of(x), {})
    backend = registry.by_name(job.target.runtime).backend
    job = BackendJob(converted, Arguments.of(x), dict(backend.options))
    return job, backend, backend.compile(job)


def kernels(converted, x):
    return execution.kernels_of(*compiled(converted, x))


def in_integers(found):
    assert execution.float_ops(found) == []
    return {op for kernel in found for op in kernel.ops}


@pytest.mark.parametrize("target", [*RUNTIMES, "x86", "reference"])
def test_each_integer_layer_is_found_among_the_kernels(target):
    skip_unless_installed(target)
    converted = fxquant.convert(calibrated(Small(), x := images(), target=target))
    assert in_integers(kernels(converted, x)) >= {"stem", "body", "head"}


@pytest.mark.parametrize("is_python", [False, True])
@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "x86"])
def test_a_layer_that_the_runtime_leaves_in_float_is_named(target, is_python):
    """No runtime has a kernel for this layer, whatever the target says."""
    skip_unless_installed(target)
    boastful = fxquant.Target.named(target).extend("boastful", ops={"conv_transpose3d": "integer"})

    def forward(m, x):
        y = m.down(x)[:, :, None]
        return F.conv_transpose3d(y, m.up.weight, groups=2) if is_python else m.up(y)

    model = Net(forward, down=nn.Conv2d(3, 4, 1), up=nn.ConvTranspose3d(4, 4, 2, groups=2))
    config = fxquant.Config(keep_python=[Net] * is_python)
    prepared = calibrated(model, x := images(), example=True, target=boastful, config=config)
    assert rows(prepared)["up"]["integer_kernel"]
    with pytest.warns(fxquant.FallbackWarning, match=r"1 of the ops .* boastful: up\.") as caught:
        execution.warn_of_float_layers(*compiled(fxquant.convert(prepared), x))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("target", ["onnxruntime", "xnnpack", "x86", "reference"])
def test_an_op_without_weights_is_named_too(target):
    skip_unless_installed(target)
    kind, op = ("gelu", nn.GELU()) if target == "onnxruntime" else ("avg_pool", nn.AvgPool2d(2))
    if target == "reference":
        kind, op = "elu", nn.ELU()
    boastful = fxquant.Target.named(target).extend("boastful", ops={kind: "integer"})
    model = nn.Sequential(nn.Conv2d(3, 4, 1), op, nn.Conv2d(4, 4, 1))
    converted = fxquant.convert(calibrated(model, x := images(), target=boastful))
    assert execution.float_ops(kernels(converted, x)) == ["1"]


def test_a_back_end_may_say_what_it_runs_and_need_not():
    class Silent(fxquant.Backend):
        def write(self, job, path):
            return None

    class Candid(Silent):
        def kernels(self, job, runner):
            for node in job.capture().graph.nodes:
                if node.target in (torch.ops.aten.conv2d.default, torch.ops.aten.linear.default):
                    name = node.meta["custom"]["fxquant_op"]
                    yield str(node.target), name != "body", [name]

    job = BackendJob(fxquant.convert(calibrated(Small(), x := images())), Arguments.of(x), {})
    with warnings.catch_warnings(action="error"):
        for runner in (None, list, nn.Identity()):
            execution.warn_of_float_layers(job, Silent(), runner)
    with pytest.warns(fxquant.FallbackWarning, match=r": body\."):
        execution.warn_of_float_layers(job, Candid(), list)


@pytest.mark.parametrize("target", RUNTIMES)
def test_each_call_and_each_thread_gets_its_own_answer(target):
    skip_unless_installed(target)
    model = nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 4))
    inputs = torch.randn(4, 64, 16)
    lowered = fxquant.lower(fxquant.convert(calibrated(model, inputs[0], target=target)), inputs[0])
    wanted = [lowered(x).clone() for x in inputs]
    assert all(map(torch.equal, [lowered(x) for x in inputs], wanted))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda i: lowered(inputs[i % 4]).equal(wanted[i % 4]), range(800)))


@pytest.mark.parametrize("width", [8, 300_000])  # the exporter folds only small constants
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_a_linear_layer_of_python_code_is_integer_with_any_bias(width, has_bias, is_calibrated):
    model = Net(lambda m, x: F.linear(x, m.a.weight, m.a.bias), a=nn.Linear(4, width, has_bias))
    prepared = fxquant.auto_prepare(model, config=fxquant.Config(keep_python=[Net]))
    prepared.train()(x := torch.randn(2, 3, 4))
    if is_calibrated:
        fxquant.calibrate(prepared, [x])
    assert in_integers(kernels(fxquant.convert(prepared), x)) == {"a"}


def test_a_global_pool_of_a_channels_last_tensor_is_integer():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1))
    x = images().contiguous(memory_format=torch.channels_last)
    assert in_integers(kernels(fxquant.convert(calibrated(model, x)), x)) == {"0", "1", "2"}


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), act

    def forward(self, x):
        return self.act(self.norm(self.conv(x)))


@pytest.mark.parametrize("act", [nn.SiLU(), nn.ReLU()])
def test_blocks_that_share_a_module_are_integer_when_python_calls_them(act, tmp_path):
    def forward(m, x):
        for block in m.blocks:
            x = block(x)
        return x

    model = Net(forward, blocks=nn.Sequential(*(Block(act) for _ in range(3)), nn.Conv2d(4, 4, 1)))
    x = torch.randn(2, 4, 8, 8)
    prepared = calibrated(model.eval(), x, config=fxquant.Config(keep_python=[Net]))
    listed = rows(prepared)
    assert all(listed[f"blocks.{i}.act"]["integer_kernel"] for i in range(3))
    assert len({listed[f"blocks.{i}.act"]["quantizers"][-1] for i in range(3)}) == 3
    fxquant.export(fxquant.convert(prepared), tmp_path / "m.onnx", x)
    ops = run_onnx(tmp_path / "m.onnx", x)[1]
    assert ops.count("QLinearConv") == 4
    assert ops.count("QLinearSigmoid") == 3 * isinstance(act, nn.SiLU)
