"""The callback, in Lightning's own Trainer."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from support.checks import Small, images, sqnr
from torch.utils.data import DataLoader, TensorDataset

import fxquant
from fxquant.integrations.lightning import QATCallback

SCHEDULE = fxquant.Schedule(start=1, freeze_batch_norm=2, freeze_ranges=3)


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = Small()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        torch.manual_seed(self.global_step)
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("sum", self.net(batch[0]).sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def fit(tmp_path):
    loader = DataLoader(TensorDataset(x := images(16), torch.arange(16) % 4), 4)

    def run(epochs, *given, checkpoint=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=epochs, callbacks=[*given], default_root_dir=tmp_path, **quiet
        )
        trainer.fit(task := Task(), loader, loader, ckpt_path=checkpoint)
        return task.eval(), trainer.checkpoint_callback.best_model_path

    run.x, run.loader = x, loader
    return run


@pytest.mark.parametrize("averages", [False, True])
def test_a_resumed_run_ends_as_one_that_was_not_stopped(fit, averages):
    def given():
        ours = QATCallback(SCHEDULE, config=fxquant.Config(learn_ranges=not averages))
        return [callbacks.EMAWeightAveraging(decay=0.9)] * averages + [ours]

    whole, _ = fit(4, *given())
    resumed, _ = fit(4, *given(), checkpoint=fit(2, *given())[1])
    assert resumed(fit.x).equal(whole(fit.x))
    with fxquant.disabled(resumed):
        exact = resumed(fit.x)
    assert 20 < sqnr(exact, fxquant.convert(resumed)(fit.x)) < 70
    assert averages or resumed.net.norm.num_batches_tracked == 8


def test_it_calibrates_and_goes_with_stochastic_weight_averaging(fit):
    ours = QATCallback(fxquant.Schedule(freeze_batch_norm=1), loader=fit.loader)
    task, _ = fit(4, callbacks.StochasticWeightAveraging(0.01, 2), ours)
    assert task.fxquant.weights_net_body.fitted.any() and task.net.norm.running_mean.any()
    assert sqnr(task(fit.x), fxquant.convert(task)(fit.x)) > 60


def test_a_run_that_ends_before_the_schedule_starts_says_so(fit):
    with pytest.warns(fxquant.FallbackWarning, match="ended before step 9"):
        fit(1, QATCallback(fxquant.Schedule(start=9), unit="step"))


def test_no_float_epoch_stays_the_best(fit, monkeypatch):
    monkeypatch.setattr(Task, "validation_step", lambda s, *_: s.log("loss", 1.0 * s.current_epoch))
    watchers = (
        callbacks.ModelCheckpoint(monitor="loss"),
        callbacks.EarlyStopping("loss", patience=2),
    )
    assert "epoch=2" in fit(9, QATCallback(fxquant.Schedule(start=2)), *watchers)[1]
    assert watchers[1].stopped_epoch == 4
