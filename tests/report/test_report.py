import json

import pytest
import torch
from support import zoo
from support.checks import Small, calibrated, images, rows

import fxquant
from fxquant.layers.quantizer import Quantizer
from fxquant.layers.weighted import Layer


@pytest.mark.parametrize("name", zoo.BUILDERS)
def test_the_report_and_the_prepared_model_agree(name):
    model, x = zoo.build(name)
    ops, prepared, ran = rows(model, x).values(), calibrated(model, x, example=True), []
    for module in prepared.fxquant.children():
        module.register_forward_hook(lambda module, *_: ran.append(module))
    with torch.no_grad(), torch.profiler.profile() as profile:
        prepared(x)
    norms = [event for event in profile.events() if event.name == "aten::batch_norm"]

    def reported(kinds, status="quantized"):
        return [row for row in ops if row["op"] in kinds and row["status"] == status]

    assert {m.name for m in ran if isinstance(m, Layer)} == {
        row["name"] for row in ops if row["weight_bits"]
    }
    rounded = {m.name for m in ran if isinstance(m, Quantizer)}
    # A fusion's quantizer follows its last op.
    last = {row["group"] or row["name"]: row["name"] for row in ops}
    for row in reported(("add", "mul", "cat")) + reported(("add", "mul", "cat"), "float"):
        has_quantizer = f"{last[row['group'] or row['name']]}.output" in rounded
        assert has_quantizer == (row["status"] == "quantized")
    assert len(norms) == len(reported(("batch_norm",), "float")) == 0
    assert rounded == {q for row in ops for q in row["quantizers"]}
    assert all(row["reason"] and ".py:" in row["source"] for row in ops if row["status"] == "float")


def test_the_figures_and_the_schema():
    data = fxquant.inspect(Small(), images(1), config=fxquant.Config(keep_float=["body"])).to_dict()
    assert json.loads(json.dumps(data)) == data and data["schema"] == 1
    assert set(data["ops"][0]) >= {"name", "op", "status", "pattern", "reason", "source"}
    stem, body, head = 64 * 8 * 27, 64 * 8 * 72, 32
    assert data["summary"]["macs"] == stem + body + head
    assert data["summary"]["int8_mac_share"] == (stem + head) / (stem + body + head)
    assert data["summary"]["int8_weight_share"] == (216 + 32) / (216 + 576 + 32)
    assert data["summary"]["float_bytes"] - data["summary"]["quantized_bytes"] == 3 * (216 + 32)
    assert "Most of the float work is in body" in data["summary"]["next_steps"][0]
