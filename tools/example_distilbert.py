"""A pretrained DistilBERT, fine-tuned by QAT in the Hugging Face Trainer, for ONNX Runtime.

It learns the topic of a quotation from Debian's `fortunes` package. Quantizing starts halfway, and
the run is later stopped and resumed. Its float twin gets the same steps on the same batches. With
--short, a small random model learns the standard library's docstrings.
"""

import functools
import importlib
import inspect
import re
import zlib
from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
import transformers
from common.data import fortunes
from common.outcome import Outcome, options_of, show, size_of

import fxquant
from fxquant.integrations.transformers import QATCallback

NAME, LENGTH = "distilbert/distilbert-base-uncased", 32
TOPICS = (
    ("computers", "linux", "perl"),
    ("politics", "law"),
    ("songs-poems",),
    ("definitions",),
    ("zippy",),
    ("startrek",),
    ("men-women", "love"),
)
Rows = list[dict[str, Any]]


def quotations() -> Rows:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    encode = functools.partial(tokenizer, padding="max_length", truncation=True, max_length=LENGTH)
    return [
        {key: encode(text)[key] for key in ("input_ids", "attention_mask")} | {"labels": label}
        for label, names in enumerate(TOPICS)
        for name in names
        for text in fortunes(name)
    ]


def docstrings() -> Rows:
    rows = []
    for label, name in enumerate(("os", "decimal")):
        members = [each for _, each in inspect.getmembers(importlib.import_module(name))]
        members += [each for cls in filter(inspect.isclass, members) for each in vars(cls).values()]
        for text in sorted(
            {inspect.getdoc(each) or "" for each in members if callable(each)} - {""}
        ):
            ids = [1, *(2 + zlib.crc32(word.encode()) % 998 for word in re.findall(r"\w+", text))]
            ids = (ids + [0] * LENGTH)[:LENGTH]
            rows.append(
                {"input_ids": ids, "attention_mask": [int(i > 0) for i in ids], "labels": label}
            )
    return rows


class StopAt(transformers.TrainerCallback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def accuracy(run: Callable[..., Any], rows: Rows) -> float:
    return 100 * sum(int(run(row).argmax()) == row["labels"] for row in rows) / len(rows)


def main() -> None:
    options = options_of(__doc__)
    rows = docstrings() if options.short else quotations()
    rows = [rows[index] for index in torch.randperm(len(rows))]
    test, training = rows[: len(rows) * 2 // 5], rows[len(rows) * 2 // 5 :]
    steps, rate = (80, 3e-3) if options.short else (200, 8e-5)
    cls, classes = (
        transformers.DistilBertForSequenceClassification,
        1 + max(r["labels"] for r in rows),
    )

    def trainer(name: str, *callbacks: Any) -> transformers.Trainer:
        torch.manual_seed(0)
        if options.short:
            sizes = {"vocab_size": 1000, "dim": 32, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
            model = cls(transformers.DistilBertConfig(**sizes, num_labels=classes))
        else:
            model = cls.from_pretrained(NAME, num_labels=classes)
        arguments = transformers.TrainingArguments(
            options.out / name,
            max_steps=steps,
            learning_rate=rate,
            warmup_steps=steps // 10,
            per_device_train_batch_size=16,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        return transformers.Trainer(
            model, arguments, train_dataset=training, callbacks=[*callbacks]
        )

    (baseline := trainer("float")).train()
    schedule = fxquant.Schedule(start=steps // 2, freeze_ranges=steps * 9 // 10)
    trainer("qat", QATCallback(schedule), StopAt(stop := steps * 3 // 4)).train()
    resumed = trainer("qat", QATCallback(schedule))
    resumed.train(resume_from_checkpoint=str(options.out / "qat" / f"checkpoint-{stop}"))

    example = {key: torch.tensor([test[0][key]]) for key in ("input_ids", "attention_mask")}
    files = {name: options.out / f"distilbert_{name}.onnx" for name in ("float", "int8")}
    torch.onnx.export(
        baseline.model.eval(),
        (),
        files["float"],
        kwargs=example,
        external_data=False,
        verbose=False,
    )
    fxquant.export(fxquant.convert(resumed.model), files["int8"], example)
    outcomes = {}
    for name, file in files.items():
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, settings)

        def run(row: dict[str, Any], session: Any = session) -> Any:
            return session.run(None, {key: [row[key]] for key in example})[0]

        outcomes[name] = Outcome(
            accuracy(run, test), size_of(file), functools.partial(run, test[0])
        )
    print(f"{len(training)} texts to train on, and {len(test)} to test on")
    show("top-1", outcomes)


if __name__ == "__main__":
    main()
