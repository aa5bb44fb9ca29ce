import onnx
import pytest
from support import zoo
from support.checks import Small, calibrated, images
from support.tensorrt import FLOAT_READERS, REFUSED, RESPELLED, assert_explicit_form, float_reader

import fxquant


def test_a_residual_add_takes_the_unrounded_convolution_and_a_rounded_skip(tmp_path):
    model, x = zoo.build("resnet18")
    converted = fxquant.convert(calibrated(model, x, target="tensorrt"))
    fxquant.export(converted, tmp_path / "m.onnx", x, dynamic_batch=True)
    makers = assert_explicit_form(tmp_path / "m.onnx")
    adds = [node for node in makers.values() if node.op_type == "Add"]
    sources = [sorted(makers[name].op_type for name in add.input) for add in adds]
    assert sources == [["Conv", "DequantizeLinear"]] * 8


@pytest.mark.parametrize("target", ["tensorrt", "onnxruntime"])
def test_narrow_weights_keep_the_form_and_another_target_lacks_it(target, tmp_path):
    prepared = calibrated(Small(), images(), target=target, config=fxquant.Config(weight_bits=6))
    fxquant.export(fxquant.convert(prepared), tmp_path / "m.onnx", images())
    if target == "tensorrt":
        assert assert_explicit_form(tmp_path / "m.onnx")
    else:
        with pytest.raises(AssertionError):
            assert_explicit_form(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", FLOAT_READERS)
def test_only_a_dequantizer_reads_stored_codes(name, tmp_path):
    converted, x = float_reader(name)
    fxquant.export(converted, tmp_path / "m.onnx", x)
    assert assert_explicit_form(tmp_path / "m.onnx", is_weights_only="weights only" in name)


@pytest.mark.parametrize("op", REFUSED)
def test_an_op_that_the_parser_refuses_is_named_with_its_line(op, tmp_path):
    converted, x = REFUSED[op]()
    with pytest.warns(UserWarning, match=rf"parser refuses {op} at \S*tensorrt.py:\d+\. "):
        fxquant.export(converted, tmp_path / "m.onnx", x)


@pytest.mark.filterwarnings("error:TensorRT's parser")
@pytest.mark.parametrize("name", RESPELLED)
def test_forms_that_do_not_build_are_respelled(name, tmp_path):
    build, options = RESPELLED[name]
    converted, x = build()
    fxquant.export(converted, tmp_path / "m.onnx", x, **options)
    assert not {"And", "CastLike"} & {n.op_type for n in onnx.load(tmp_path / "m.onnx").graph.node}
