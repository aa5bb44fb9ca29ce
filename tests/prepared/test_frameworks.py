"""Real trainers, with the model prepared from a callback once the optimizer exists."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.checks import Small, images, sqnr
from torch.utils.data import DataLoader, TensorDataset

import fxquant

SCHEDULE = fxquant.Schedule(start=1, freeze_batch_norm=3, freeze_ranges=4)


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Small()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, index):
            return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class Quantize(lightning.Callback):
        def on_train_start(self, trainer, task):
            fxquant.auto_prepare(task, inplace=True)

        def on_train_batch_start(self, trainer, task, batch, index):
            SCHEDULE.apply(task, trainer.global_step)

    task, x = Task(), images(24)
    start = task.net.head.weight.clone()
    trainer = lightning.Trainer(
        max_epochs=1,
        callbacks=[Quantize()],
        logger=False,
        default_root_dir=tmp_path,
        enable_progress_bar=False,
    )
    trainer.fit(task, DataLoader(TensorDataset(x, torch.arange(24) % 4), 4))
    assert task.net.norm.num_batches_tracked == 3 and not torch.equal(start, task.net.head.weight)
    resumed = fxquant.auto_prepare(Task())
    resumed.load_state_dict(torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"])
    assert sqnr(task.eval()(x), fxquant.convert(resumed)(x)) > 60


def test_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Quantize(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            fxquant.auto_prepare(model, inplace=True)

        def on_step_begin(self, args, state, control, model, **_):
            SCHEDULE.apply(model, state.global_step)

    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    model = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=20, **sizes)
    )
    ids, start = torch.randint(20, (24, 6)), model.classifier.weight.clone()
    data = [{"input_ids": row, "labels": index % 2} for index, row in enumerate(ids)]
    options = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        save_steps=6,
        report_to=[],
        use_cpu=True,
    )
    transformers.Trainer(model, options, train_dataset=data, callbacks=[Quantize()]).train()
    assert not torch.equal(start, model.classifier.weight)
    resumed = fxquant.auto_prepare(transformers.BertForSequenceClassification(model.config))
    import safetensors.torch

    resumed.load_state_dict(
        safetensors.torch.load_file(tmp_path / "checkpoint-6" / "model.safetensors")
    )
    assert sqnr(model.eval()(ids).logits, fxquant.convert(resumed)(ids).logits) > 50


def test_two_ranks():
    script = Path(__file__).with_name("two_ranks.py")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        script,
    ]
    result = subprocess.run(launch, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    assert result.stdout.count("agree") == 2 * 10
