"""The callback in the Hugging Face Trainer, and folders from ``save_pretrained``."""

import peft
import pytest
import torch
import transformers
from support.checks import sqnr

import fxquant
from fxquant.integrations.transformers import QATCallback

IDS = torch.randint(1, 30, (16, 8), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "initializer_range": 0.2}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def bert():
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))


def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def with_lora(model):
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"])
    return peft.get_peft_model(model, config)


def trainer(model, folder, callbacks=None, **options):
    is_decoder = hasattr(model, "lm_head")
    data = [{"input_ids": row, "labels": row if is_decoder else int(row[0]) % 2} for row in IDS]
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2} | options
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=4, label_names=["labels"], **quiet, **options
    )
    if callbacks is None:
        callbacks = [QATCallback(fxquant.Schedule(start=1, freeze_ranges=3))]
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, callbacks=callbacks
    )


def logits(model):
    return model.eval()(input_ids=IDS).logits


def calibrated(model):
    fxquant.calibrate(prepared := fxquant.auto_prepare(model.eval()), [{"input_ids": IDS}])
    return prepared


BUILDS = {
    "bert": bert,
    "tied": llama,
    "lora": lambda: with_lora(bert()),
    "lora added later": lambda: with_lora(fxquant.auto_prepare(bert())),
}


@pytest.mark.filterwarnings("ignore:.*classifier.original_module")  # which PEFT keeps, unused
@pytest.mark.parametrize("name", BUILDS)
def test_a_resumed_run_ends_as_one_that_was_not_stopped(name, tmp_path):
    trainer(whole := BUILDS[name](), tmp_path).train()
    trainer(resumed := BUILDS[name](), tmp_path).train(str(tmp_path / "checkpoint-2"))
    assert logits(resumed).equal(logits(whole))
    with fxquant.disabled(resumed):
        exact = logits(resumed)
    assert 15 < sqnr(exact, logits(fxquant.convert(resumed))) < 70


@pytest.mark.parametrize("name", ["bert", "lora", "lora added later"])
def test_the_best_model_comes_back_with_its_ranges(name, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    run = trainer(BUILDS[name](), tmp_path, metric_for_best_model="earliness", **options)
    run.compute_metrics = lambda _: {"earliness": -run.state.global_step}
    run.train()
    assert run.evaluate()["eval_loss"] == run.state.log_history[0]["eval_loss"]


def test_no_float_checkpoint_stays_the_best(tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    ours = [QATCallback(fxquant.Schedule(start=3))]
    run = trainer(model := bert(), tmp_path, ours, metric_for_best_model="earliness", **options)
    run.compute_metrics = lambda _: {"earliness": -run.state.global_step}
    run.train()
    assert run.state.best_model_checkpoint.endswith("checkpoint-4")
    assert sqnr(logits(model), logits(fxquant.convert(model))) > 60


def test_a_float_run_goes_on_as_qat_even_past_the_freeze(tmp_path):
    trainer(bert(), tmp_path, []).train()
    trainer(model := bert(), tmp_path, max_steps=5).train(str(tmp_path / "checkpoint-4"))
    assert sqnr(logits(model), logits(fxquant.convert(model))) > 60


def test_a_config_that_comes_too_late_is_not_ignored_in_silence(tmp_path):
    with pytest.warns(fxquant.FallbackWarning, match="with another config"):
        trainer(calibrated(bert()), tmp_path, [QATCallback(config=fxquant.Config(weight_bits=4))])


@pytest.mark.parametrize("option", ["bf16", "gradient_checkpointing"])
def test_it_converts_after_a_run_with(option, tmp_path):
    trainer(model := bert(), tmp_path / "with", **{option: True}).train()
    trainer(plain := bert(), tmp_path / "without").train()
    converted = fxquant.convert(model)
    before = logits(converted)
    assert sqnr(logits(plain), before) > (5 if option == "bf16" else 40)
    model.classifier.weight.data.zero_()  # the trainer's wrapper must not lead back here
    assert logits(converted).equal(before)


def test_adapters_merge_after_qat_and_most_ranges_stay(tmp_path):
    trainer(model := with_lora(bert()), tmp_path).train()
    before = logits(model)
    merged = fxquant.auto_prepare(model.merge_and_unload())
    assert merged.fxquant.quantize_bert_pooler_dense_input.is_calibrated
    fxquant.calibrate(merged, [{"input_ids": IDS}], only_missing=True)
    assert sqnr(before, logits(fxquant.convert(merged))) > 20


@pytest.mark.parametrize("build", [bert, llama, lambda: llama().bfloat16()])
@pytest.mark.parametrize("finish", [lambda model: model, fxquant.convert])
def test_a_folder_opens_as_it_was_saved(build, finish, tmp_path):
    fxquant.refine(prepared := calibrated(build()), [{"input_ids": IDS}])
    (model := finish(prepared)).save_pretrained(tmp_path)
    assert sqnr(logits(model).float(), logits(fxquant.from_pretrained(tmp_path)).float()) > 35


def test_transformers_does_not_take_a_converted_folder_for_a_float_one(tmp_path):
    fxquant.convert(calibrated(bert())).save_pretrained(tmp_path)
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_a_float_or_damaged_folder_is_refused(tmp_path):
    bert().save_pretrained(tmp_path)
    with pytest.raises(fxquant.CheckpointError, match=r"has no fxquant\.safetensors"):
        fxquant.from_pretrained(tmp_path)
    (tmp_path / "fxquant.safetensors").write_bytes(b"cut short")
    with pytest.raises(fxquant.CheckpointError, match="is damaged"):
        fxquant.from_pretrained(tmp_path)


def test_a_converted_model_works_in_a_pipeline(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    fxquant.convert(calibrated(bert())).save_pretrained(tmp_path)
    answers = [
        transformers.pipeline("text-classification", model=each, tokenizer=tokenizer)("a b c d")[0]
        for each in (bert().eval(), fxquant.from_pretrained(tmp_path))
    ]
    assert answers[0]["label"] == answers[1]["label"]
    assert 0 < abs(answers[0]["score"] - answers[1]["score"]) < 0.05
