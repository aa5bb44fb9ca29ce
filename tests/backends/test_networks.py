"""Whole networks agree with their simulation, on every runtime."""

import pytest
import torch
from support import zoo
from support.checks import calibrated, joined, skip_unless_installed, sqnr

import fxquant


@pytest.mark.parametrize("name", ["lite_segmenter", "tiny_yolo", "nested_u", "lenet", "vit"])
@pytest.mark.parametrize(
    "target",
    ["onnxruntime", "openvino", "xnnpack", "x86", "reference", "litert", "qnn", "tensorrt"],
)
@torch.no_grad()
def test_the_runtime_is_as_close_to_float_as_the_simulation(target, name):
    skip_unless_installed(target)
    model, x = zoo.build(name)
    converted = fxquant.convert(calibrated(model, x, target=target))
    lowered, other = fxquant.lower(converted, x), torch.randn_like(x)
    assert type(output := lowered(other)) is type(model(other))
    exact, simulated, deployed = joined(model(other)), joined(converted(other)), joined(output)
    assert sqnr(exact, deployed) > sqnr(exact, simulated) - 3
    assert sqnr(simulated, deployed) > sqnr(exact, simulated) - 3
    # Where outputs hardly depend on the input, replaying the example's would pass the above.
    assert sqnr(simulated, deployed) > sqnr(simulated, joined(lowered(x))) + 3
