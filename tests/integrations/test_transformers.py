import json
import math
import os
import random
import shutil
import signal
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainerCallback, TrainingArguments

import averager
from averager import OptionError
from averager.backends.torch import load_average
from averager.integrations.transformers import STATE_FILE_NAME, AveragingCallback
from tests.errors import expect_error, raises
from tests.helpers import RUNS, get_used_paths
from tests.integrations.helpers import assert_average, assert_identical, copy_weights, run_module, run_ranks

BASE_MODEL = RUNS / "peft_lora_base"
ARGUMENTS = {
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
    "learning_rate": 0.03,
    "max_steps": 8,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "eval_strategy": "steps",
    "eval_steps": 3,
    "save_steps": 3,
}


class Recorder(TrainerCallback):
    def __init__(self, kill_step=None):
        self.history, self.logs, self.evaluation_count, self.kill_step = [], {}, 0, kill_step

    def on_step_end(self, args, state, control, model, **kwargs):
        self.history.append(copy_weights(model))
        if state.global_step == self.kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs |= logs

    def on_evaluate(self, *args, **kwargs):
        self.evaluation_count += 1


class NoisyRows(torch.utils.data.Dataset):
    """Each row draws from the generators of Python, numpy and torch."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        tokens = torch.tensor([index, random.randrange(11), np.random.randint(11), torch.randint(11, ())])
        return {"input_ids": tokens, "labels": tokens}


def make_rows(count=10):
    tokens = torch.randint(11, (count, 5), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row} for row in tokens]


def make_language_model():
    """It has dropout and tied embeddings."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=11, n_positions=5, n_embd=6, n_layer=1, n_head=1)
    return transformers.GPT2LMHeadModel(config)


def make_trainer(directory, options=None, *, model=None, rows=None, callbacks=(), extras=None, **arguments):
    """With `options` of None, the trainer has no AveragingCallback."""
    data = {"train_dataset": rows or make_rows(), "eval_dataset": rows or make_rows(4)}
    trainer = Trainer(
        model or make_language_model(),
        TrainingArguments(directory, **ARGUMENTS | arguments),
        callbacks=list(callbacks),
        **data | (extras or {}),
    )
    return add_callbacks(trainer, options)


def add_callbacks(trainer, options):
    trainer.recorder = Recorder()
    trainer.add_callback(trainer.recorder)
    if options is not None:
        trainer.callback = AveragingCallback(trainer, **options)
        trainer.add_callback(trainer.callback)
    return trainer


def train_pair(create_trainer, **options):
    """Train without and with the callback, and return the second trainer and the common trajectory."""
    (plain := create_trainer("plain", None)).train()
    (trainer := create_trainer("out", options)).train()
    assert_identical(trainer.recorder.history, plain.recorder.history)
    assert_identical(copy_weights(trainer.model), copy_weights(plain.model))
    assert trainer.recorder.evaluation_count == plain.recorder.evaluation_count
    return trainer, plain.recorder.history


def load_weights(directory):
    return AutoModelForCausalLM.from_pretrained(directory).state_dict()


def list_means(directory="out"):
    return sorted(path.name for path in Path(directory, "interval_means").glob("step-*") if path.is_dir())


def assert_same_outputs(directory, expected_directory):
    assert list_means(directory) == list_means(expected_directory) == ["step-3", "step-6", "step-8"]
    for name in ["average", "checkpoint-8", *(f"interval_means/{name}" for name in list_means(directory))]:
        assert_identical(load_weights(f"{directory}/{name}"), load_weights(f"{expected_directory}/{name}"))


def test_outputs_and_scores_match_the_unchanged_trajectory():
    trainer, history = train_pair(make_trainer, interval_means=True)
    assert_average(load_weights("out/average"), history)
    assert_average(trainer.callback.running_average.average(), history)
    for start, end in [(0, 3), (3, 6), (6, 8)]:
        assert_identical(load_weights(f"out/checkpoint-{end}"), history[end - 1])
        assert_average(load_weights(f"out/interval_means/step-{end}"), history[start:end], "uniform")
    rows = json.loads(Path("out/checkpoint-8/trainer_state.json").read_text())["log_history"]
    assert [row["step"] for row in rows if "eval_average_loss" in row] == [3, 6, 8]
    for name, directory in {"eval_loss": "checkpoint-8", "eval_average_loss": "average"}.items():
        model = AutoModelForCausalLM.from_pretrained(f"out/{directory}")
        score = make_trainer("other", model=model).evaluate()["eval_loss"]
        assert trainer.recorder.logs[name] == trainer.evaluate()[name] == score


def test_checkpoints_and_interval_means_are_separate_runs():
    (trainer := make_trainer("out", {"interval_means": True}, max_steps=11, save_steps=2)).train()
    assert get_used_paths(averager.plan("out")) == [f"checkpoint-{step}" for step in (2, 4, 6, 8, 10, 11)]
    averager.average("out", last=2, output="raw")
    assert STATE_FILE_NAME not in os.listdir("raw")
    result = averager.average("out/interval_means", last=5, output="last")
    assert [entry.step for entry in result.plan.used] == [4, 6, 8, 10, 11]
    history = trainer.recorder.history
    assert_average(load_weights("last"), history[2:] + history[-1:], "uniform")  # five files, equal weights
    averager.average([f"out/interval_means/step-{step}" for step in (10, 11)], weights=[2, 1], output="mean")
    assert_average(load_weights("mean"), history[8:], "uniform")

    def measure_loss(weights):
        load_average(trainer.model, weights)
        return trainer.evaluate()["eval_loss"]

    best = averager.soup("out/interval_means", measure_loss, mode="min", strategy="search", budget=3)
    assert len(best.plan.trials) == 3


def test_random_data_plateau_scheduler_and_early_stopping_are_unaffected():
    def create_trainer(directory, options):
        return make_trainer(
            directory,
            options,
            rows=NoisyRows(),
            callbacks=[transformers.EarlyStoppingCallback(2)],
            learning_rate=0.2,
            max_steps=30,
            eval_steps=1,
            eval_on_start=True,
            save_steps=1,
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="loss",
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs={"patience": 0},
        )

    trainer, history = train_pair(create_trainer, decay=0.5, interval_means=True)
    assert trainer.state.best_global_step < len(history) == len(list_means()) < 30
    assert trainer.optimizer.param_groups[0]["lr"] < 0.2
    assert_average(load_weights("out/average"), history, 0.5)
    assert_identical(copy_weights(trainer.model), history[trainer.state.best_global_step - 1])


def test_seeded_collator_and_several_evaluation_sets_are_unaffected():
    tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL)
    tokenizer.mask_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
    rows = [{"input_ids": row["input_ids"]} for row in make_rows()]

    def create_trainer(directory, options):
        collator = transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm_probability=0.7, random_replace_prob=0, seed=1
        )
        extras = {"data_collator": collator, "eval_dataset": {"a": rows[:4], "b": rows[4:]}}
        return make_trainer(directory, options, rows=rows, extras=extras, save_strategy="no")

    trainer, history = train_pair(create_trainer)
    assert {"eval_a_loss", "eval_average_a_loss", "eval_average_b_loss"} <= trainer.recorder.logs.keys()
    assert_average(load_weights("out/average"), history)


def test_compiled_batch_norm_model_is_averaged_with_its_statistics():
    config = transformers.ResNetConfig(num_channels=1, embedding_size=2, hidden_sizes=[4], depths=[1])
    config.layer_type = "basic"
    rows = [{"pixel_values": torch.randn(1, 8, 8), "labels": index % 2} for index in range(8)]

    def create_trainer(directory, options):
        torch.manual_seed(0)
        model = transformers.ResNetForImageClassification(config)
        return make_trainer(directory, options, model=model, rows=rows, torch_compile_backend="eager")

    _, history = train_pair(create_trainer, decay=0.5)
    average = transformers.ResNetForImageClassification.from_pretrained("out/average").state_dict()
    assert any(name.endswith("running_var") for name in average)
    assert_average(average, history, 0.5)


def test_step_that_the_gradient_scaler_skips_is_not_averaged():
    class Overflow(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            self.factor = math.inf if state.global_step in (0, 4) else 1

    def create_trainer(directory, options):
        trainer = make_trainer(directory, options, callbacks=[overflow := Overflow()], optim="adamw_torch")
        trainer.model.lm_head.weight.register_hook(lambda gradient: gradient * overflow.factor)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4)  # created only on a GPU
        trainer.args.max_grad_norm = 0
        return trainer

    _, history = train_pair(create_trainer, decay=0.5)
    assert_identical(history[4], history[3])
    assert_average(load_weights("out/average"), history[1:4] + history[5:], 0.5)


def test_trl_with_peft_writes_a_loadable_adapter_and_resumes():
    rows = datasets.Dataset.from_dict({"text": ["the cat sees a dog", "a dog likes the cat"] * 3})

    def create_trainer(directory, options):
        torch.manual_seed(0)
        trainer = trl.SFTTrainer(
            AutoModelForCausalLM.from_pretrained(BASE_MODEL),
            trl.SFTConfig(directory, bf16=False, **ARGUMENTS),
            train_dataset=rows,
            eval_dataset=rows,
            processing_class=AutoTokenizer.from_pretrained(BASE_MODEL),
            peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
        )
        return add_callbacks(trainer, options)

    trainer, history = train_pair(create_trainer, interval_means=True)
    assert {"eval_mean_token_accuracy", "eval_average_mean_token_accuracy"} <= trainer.recorder.logs.keys()
    model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(BASE_MODEL), "out/average")
    assert_average(model.state_dict(), history)
    assert AutoTokenizer.from_pretrained("out/average").get_vocab() == trainer.processing_class.get_vocab()
    create_trainer("resumed", {}).train("out/checkpoint-6")
    assert_identical(*(load_file(f"{run}/average/adapter_model.safetensors") for run in ("resumed", "out")))
    trainer.model.merge_and_unload()
    assert "eval_loss" in trainer.evaluate()


def test_resume_from_earlier_checkpoint_supersedes_later_interval_means():
    options = {"interval_means": True}
    make_trainer("out", options).train()
    shutil.copytree("out", "unbroken")
    make_trainer("out", options, max_steps=5).train("out/checkpoint-3")
    assert list_means() == ["step-3", "step-5"]
    assert len(list(Path("out/interval_means/.superseded").glob("*/step-?"))) == 2
    make_trainer("out", options).train(resume_from_checkpoint="out/checkpoint-6")  # the first branch again
    assert_same_outputs("out", "unbroken")


def test_checkpoint_on_sigterm_resumes_the_average():
    class Preemption(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **kwargs):
            manager.is_checkpoint_requested = state.global_step == 3

    make_trainer("unbroken", {}).train()
    trainer = make_trainer("out", {}, callbacks=[Preemption()], enable_jit_checkpoint=True)
    [manager] = [
        each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
    ]
    assert trainer.train().global_step == 4
    make_trainer("out", {}).train(True)
    assert_identical(load_weights("out/average"), load_weights("unbroken/average"))


def test_checkpoint_without_state_restarts_the_average(caplog):
    make_trainer("out").train()
    Path("out/average").mkdir()
    Path("out/average/notes.txt").touch()
    (trainer := make_trainer("out", {"decay": 0.5, "evaluate_average": False})).train("out/checkpoint-3")
    assert [record.levelname for record in caplog.records if record.name == "averager"] == ["WARNING"]
    assert_average(load_weights("out/average"), trainer.recorder.history, 0.5)
    assert "eval_average_loss" not in trainer.recorder.logs
    assert list(Path("out/.superseded").glob("*/average/notes.txt"))
    with raises(OptionError, "state_settings_mismatch", option="decay"):
        make_trainer("out", {}).train("out/checkpoint-6")


def test_second_training_restarts_the_average_and_removed_callback_is_inactive():
    (trainer := make_trainer("out", {})).train()
    trainer.train()
    assert_average(load_weights("out/average"), trainer.recorder.history[8:])
    trainer.remove_callback(AveragingCallback)
    assert "eval_average_loss" not in trainer.evaluate()


def test_exception_in_evaluation_of_average_restores_raw_weights():
    def compute_metrics(prediction):
        return {"accuracy": 1 / (not trainer.callback.running_average.is_swapped)}

    trainer = make_trainer("out", {}, extras={"compute_metrics": compute_metrics})
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert_identical(copy_weights(trainer.model), trainer.recorder.history[-1])
    assert trainer.callback in trainer.callback_handler.callbacks


def test_unsupported_settings_raise():
    def train_with_vllm(**options):
        trainer = make_trainer("out", options, max_steps=1)
        trainer.args.use_vllm = True
        trainer.train()

    expect_error(OptionError, "unsupported_setting", train_with_vllm, details={"setting": "use_vllm"})
    with raises(OptionError, "unsupported_setting", setting="metric_for_best_model"):
        make_trainer("out", {}, metric_for_best_model="average_loss", max_steps=1).train()
    with raises(OptionError, "unsupported_setting", setting="callbacks"):
        add_callbacks(make_trainer("out", {}), {}).train()
    with raises(OptionError, "unsupported_setting", setting="pp_size"):
        trainer = make_trainer("out", {})
        trainer.model.config.distributed_config = transformers.distributed.DistributedConfig(pp_size=2)
        trainer.train()
    with raises(OptionError, "invalid_option", option="trainer"):
        AveragingCallback(make_language_model())
    with raises(OptionError, "invalid_option", option="interval_means"):
        make_trainer("out", {"interval_means": "no"})


def test_kill_ddp_and_fsdp2():
    run_module(__name__)


def check_resume_after_kill():
    make_trainer("unbroken", {"interval_means": True}).train()
    shutil.move("killed/checkpoint-6", "moved")
    make_trainer("resumed", {"interval_means": True}).train("moved")
    assert_same_outputs("resumed", "unbroken")


def check_ranks(directory, create_model):
    is_sharded = directory == "fsdp"  # Trainer cannot resume a model that was sharded at load time

    def create_trainer(name, options):
        arguments = {"ddp_backend": "gloo", "ddp_timeout": 120, "save_only_model": is_sharded}
        return make_trainer(f"{directory}/{name}", options, model=create_model(), **arguments)

    trainer, history = train_pair(create_trainer, interval_means=True)
    assert trainer.args.world_size > 1 and trainer.callback.running_average.is_sharded == is_sharded
    assert_average(load_weights(f"{directory}/out/average"), history)
    assert_average(load_weights(f"{directory}/out/interval_means/step-6"), history[3:6], "uniform")
    if not is_sharded:
        create_trainer("resumed", {"interval_means": True}).train(f"{directory}/out/checkpoint-6")
        assert_same_outputs(f"{directory}/resumed", f"{directory}/out")


def load_sharded_model():
    """Trainer's `fsdp` argument requires a GPU. No dimension of this model is divisible by three."""
    config = transformers.distributed.DistributedConfig(fsdp_size=3)
    return AutoModelForCausalLM.from_pretrained("llama", distributed_config=config)


def save_llama():
    sizes = {"vocab_size": 11, "hidden_size": 4, "intermediate_size": 5, "num_attention_heads": 1}
    config = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("llama")


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    save_llama()
    make_language_model()  # imports the model's modules once, before the forks
    exit_codes = run_ranks(
        lambda: make_trainer("killed", {"interval_means": True}, callbacks=[Recorder(7)]).train()
    )
    assert exit_codes == [-signal.SIGKILL]
    assert run_ranks(check_resume_after_kill) == [0]
    assert run_ranks(lambda: check_ranks("ddp", make_language_model), 2) == [0, 0]
    assert run_ranks(lambda: check_ranks("fsdp", load_sharded_model), 3) == [0, 0, 0]
