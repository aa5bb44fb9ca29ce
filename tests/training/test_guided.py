import pickle

import pytest
import torch
from support.checks import Small, images, sqnr
from torch import nn

import fxquant


def test_the_penalties_are_what_they_say():
    model = nn.Linear(4, 1, bias=False)
    model.weight.data = torch.tensor([[-1.0, 0.2, 1.1, 2.0]])  # its 2-bit grid is -1, 0, 1, 2
    losses = fxquant.GuidedTraining(model, fxquant.Config(weight_bits=2)).losses()
    assert (losses.quantization.item(), losses.l2.item()) == pytest.approx(
        (0.1 * 0.3 / 512 * 640 / 4, 1e-5 * 6.25)
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"fold_batch_norm": True}, {"quantize_batch_norm": True, "quantize_biases": False}],
)
def test_the_penalty_draws_the_model_to_its_quantized_form(options):
    model, x = Small().eval(), images()
    config = fxquant.Config(4, None, overrides={"body": {"weight_bits": 1}})
    guided, optimizer = (
        fxquant.GuidedTraining(model, config, **options),
        torch.optim.SGD(model.parameters(), 0.5),
    )
    before = sqnr(model(x), guided.quantized_model()(x))
    for step in range(60):
        optimizer.param_groups[0]["lr"] = 0.5 * 0.93**step
        optimizer.zero_grad()
        sum(guided.losses()).backward()
        optimizer.step()
    assert sqnr(model(x), (quantized := guided.quantized_model())(x)) > before + 15
    assert len(quantized.body.weight[0].unique()) == 2


def test_a_quantized_copy_disturbs_nothing():
    model = Small()
    guided = fxquant.GuidedTraining(model)
    model(x := images(64))
    before, random_state = (
        {k: v.clone() for k, v in model.state_dict().items()},
        torch.get_rng_state(),
    )
    quantized = guided.quantized_model()
    assert model.training and torch.equal(random_state, torch.get_rng_state())
    assert sqnr(before, model.state_dict()) == float("inf")
    assert len(pickle.dumps(model)) < 4 * x.numel()
    assert "quantize_stem_input" in quantized.code and sqnr(model.eval()(x), quantized(x)) > 15
    guided.close()
    assert not model._forward_pre_hooks
