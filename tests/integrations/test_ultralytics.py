"""Ultralytics' own trainer, on a very narrow YOLO. tests/test_examples.py trains YOLO11n."""

import example_yolo
import pytest
import torch
from support.checks import sqnr
from ultralytics import YOLO
from ultralytics.utils import DEFAULT_CFG, USER_CONFIG_DIR

import fxquant
from fxquant.integrations.ultralytics import export, qat_trainer

CONFIG = """
nc: 2
backbone: [[-1, 1, Conv, [8, 3, 2]], [-1, 1, Conv, [16, 3, 4]], [-1, 1, C2f, [16, True]]]
head: [[-1, 1, Conv, [16, 3, 2]], [[2, 3], 1, Detect, [nc]]]
"""
X = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))


class Stop(Exception):
    pass


@pytest.fixture
def job(tmp_path):
    (USER_CONFIG_DIR / "Arial.ttf").touch()  # or it is downloaded
    (config := tmp_path / "narrow.yaml").write_text(CONFIG)
    data = example_yolo.write_dataset(tmp_path / "data", 32, 64, 2)
    options = {"data": data, "imgsz": 64, "batch": 8, "nbs": 8, "project": tmp_path, "amp": False}
    return YOLO(config, task="detect"), options | {"plots": False, "verbose": False}


def ranges(model):
    return {key: t for key, t in model.state_dict().items() if key.endswith(".range")}


def test_a_run_is_qat_through_validation_resuming_and_export(job, tmp_path):
    yolo, options = job
    config, seen = fxquant.Config(weight_bits=5), []

    def stop(trainer):
        average = trainer.ema.ema
        with fxquant.disabled(average):
            exact = average(X)[1]["boxes"]
        seen.append(sqnr(exact, average(X)[1]["boxes"]))
        raise Stop

    yolo.add_callback("on_model_save", stop)
    with pytest.raises(Stop):
        yolo.train(trainer=qat_trainer(yolo, config=config), epochs=2, **options)
    assert seen[0] < 100

    yolo = YOLO(yolo.trainer.last)
    saved = ranges(yolo.model)
    yolo.add_callback("on_train_start", lambda t: seen.append(sqnr(saved, ranges(t.model))))
    yolo.train(trainer=qat_trainer(yolo), resume=True)
    assert seen[1] == float("inf") and yolo.trainer.start_epoch == 1

    yolo = YOLO(yolo.trainer.best)
    before = yolo.model(X)[1]["boxes"]
    yolo.fuse()  # as before each validation and prediction
    assert yolo.model.is_fused() and sqnr(before, yolo.model(X)[1]["boxes"]) > 35
    export(yolo, file := tmp_path / "model.onnx")
    assert YOLO(file)(X, verbose=False)[0].names == {0: "zero", 1: "one"}


def test_a_prepared_model_that_the_usual_trainer_drops_is_heard_of(job):
    yolo, options = job
    yolo.model = fxquant.auto_prepare(yolo.model)
    with pytest.warns(fxquant.FallbackWarning, match="qat_trainer"):
        yolo.train(epochs=1, **options)


def test_yolo11n_is_one_graph_in_training_mode():
    prepared = fxquant.auto_prepare(YOLO("yolo11n.yaml").model.train())
    report, variant = fxquant.inspect(prepared), prepared.forward.usual_variant()
    assert not report.summary["python_forwards"] and not (variant.calls_python or variant.breaks)
    assert sum(op.op == "cat" and op.status == "quantized" for op in report.ops) >= 17


def test_ranges_outlast_its_own_fuse():
    model, x = YOLO("yolo11n.yaml").model, torch.rand(2, 3, 64, 64)
    del model.args
    (prepared := fxquant.auto_prepare(model.train()))(x)
    prepared.args = DEFAULT_CFG  # so that its loss is a break, which may call any layer
    with pytest.warns(fxquant.FallbackWarning, match="1 of .* saw no data.*dfl"):  # for eval alone
        converted = fxquant.convert(prepared.eval().fuse(verbose=False))
    rows = converted.forward.usual_variant().rows
    assert all(row.integer_kernel for row in rows if row.name == "model.12.cat")
    assert "model.12.cat" in {row.name for row in rows}
