import pytest
import torch

from fxquant.layers.quantizer import Quantizer
from fxquant.layers.switches import Switch, Switches
from fxquant.spec.formats import ActivationFormat
from fxquant.spec.number_format import IntegerType, NumberFormat

BYTES = ActivationFormat(NumberFormat(IntegerType(8), (0, 255)))


def quantizer(low, high):
    result = Quantizer("q", BYTES, Switches())
    result.switches.set(Switch.OBSERVING, False)
    result.set_range(low, high)
    return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("escapes", [False, True])
def test_gradient_stops_at_clipping_but_not_at_the_end_codes(dtype, escapes):
    x = torch.tensor([-9, -0.1, 0.1, 7.3, 254.8, 255.2, 256], dtype=dtype, requires_grad=True)
    y = quantizer(0, 255)(x, clamp=(0.0, None), escapes=escapes)
    y.sum().backward()
    assert y.tolist() == pytest.approx([0, 0, 0, 7, 255, 255, 255], abs=1e-3)
    assert x.grad.tolist() == [0, 0, 1, 1, 1, 1, 0]


def test_it_rounds_as_torch_does_on_both_paths():
    x, each = torch.randn(10000) * 2, quantizer(-3, 5).eval()
    wanted = torch.fake_quantize_per_tensor_affine(x, 8 / 255, 96, 0, 255)
    assert torch.allclose(each(x), wanted) and torch.allclose(each(x.double()).float(), wanted)


def test_it_keeps_only_its_output_and_the_layout():
    x = torch.randn(2, 4, 5, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
    y = quantizer(-3, 3)(x)
    assert [t.data_ptr() for t in y.grad_fn.saved_tensors] == [y.data_ptr()]
    assert y.stride() == x.stride()


def test_ranges_move_in_training_only_and_skip_an_overflow():
    each = Quantizer("q", BYTES, Switches())
    each(torch.tensor([-1.0, 3.0]))
    for batch in ([0.0, torch.inf], [torch.nan, 1.0], []):
        each(torch.tensor(batch))
    each.eval()(torch.tensor([-50.0, 50.0]))
    assert each.range.tolist() == [-1, 3, 1]
    each.train()(torch.tensor([-1.0, 23.0]))
    assert each.range.tolist() == pytest.approx([-1, 4, 1])
