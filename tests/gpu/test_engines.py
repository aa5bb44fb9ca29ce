"""The files for `tensorrt`, in TensorRT. Its edition for RTX builds an engine without a GPU."""

import pytest
import torch
from common import engines
from support import zoo
from support.checks import calibrated, joined, sqnr
from support.op_claims import claims, model_of
from support.tensorrt import FLOAT_READERS, REFUSED, RESPELLED, float_reader

import fxquant
from fxquant.backends.onnx.tensorrt import LACKED

pytestmark = pytest.mark.skipif(not engines.PACKAGE, reason="TensorRT is not installed")


@pytest.fixture
def engine_of(tmp_path):
    def load(converted, example, **options):
        fxquant.export(converted, tmp_path / "m.onnx", example, **options)
        plan = engines.build(tmp_path / "m.onnx", example)
        if not torch.cuda.is_available():
            pytest.skip("the engine was built, and there is no GPU to run it")
        return engines.Engine(plan)

    with torch.no_grad():
        yield load


@pytest.mark.parametrize(("kind", "after"), [c[1:] for c in claims() if c[0] == "tensorrt"])
def test_each_op_is_within_one_step(kind, after, engine_of):
    model, shape = model_of(kind, after)
    x = 3 * torch.randn(shape)
    converted = fxquant.convert(calibrated(model, x, method="minmax", target="tensorrt"))
    deployed, simulated = joined(engine_of(converted, x)(x)), joined(converted(x))
    assert (deployed - simulated).abs().max() <= 1.05 * simulated.abs().max() / 127


@pytest.mark.parametrize("dynamic_batch", [False, True])
@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_an_engine_is_as_close_to_float_as_the_simulation(name, dynamic_batch, engine_of):
    model, x = zoo.build(name)
    converted = fxquant.convert(calibrated(model, x, target="tensorrt"))
    engine = engine_of(converted, x, dynamic_batch=dynamic_batch)
    other = torch.randn_like(x[:1] if dynamic_batch else x)
    exact, simulated, deployed = (joined(each(other)) for each in (model, converted, engine))
    assert sqnr(exact, deployed) > sqnr(exact, simulated) - 3
    assert sqnr(simulated, deployed) > sqnr(exact, simulated) - 3


@pytest.mark.parametrize("name", FLOAT_READERS)
def test_integer_weights_reach_float_ops(name, engine_of):
    converted, x = float_reader(name)
    assert sqnr(converted(x), engine_of(converted, x)(x)[0].cpu()) > 40


@pytest.mark.parametrize("name", RESPELLED)
def test_respelled_ops_build(name, engine_of):
    build, options = RESPELLED[name]
    converted, x = build()
    assert sqnr(converted(x), engine_of(converted, x, **options)(x)[0].cpu()) > 30


@pytest.mark.parametrize("op", REFUSED)
def test_the_parser_refuses_what_export_warns_of(op, engine_of):
    with pytest.warns(UserWarning, match=op), pytest.raises(RuntimeError, match="cannot parse"):
        engine_of(*REFUSED[op]())


def test_the_parser_lacks_the_listed_ops():
    logger = engines.trt.Logger()
    parser = engines.trt.OnnxParser(engines.trt.Builder(logger).create_network(0), logger)
    assert not any(map(parser.supports_operator, LACKED))
