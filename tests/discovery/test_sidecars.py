"""Metadata comes from sidecar files, and never from data such as token IDs."""

import random
from pathlib import Path
from urllib.request import urlopen

import pytest

from averager import average, plan
from tests.helpers import get_mean_value, get_used_paths, make_arrays, save_arrays
from tests.selection.helpers import (
    save_checkpoint,
    save_epochs,
    save_trainer_checkpoint,
    select_names,
    write_file,
    write_log,
)


@pytest.fixture(scope="module")
def tokenizer_files():
    """GPT-2's tokenizer, in which "it" is token 270 and "val" is token 2100."""
    files = {}
    for name in ("tokenizer.json", "vocab.json"):
        with urlopen(
            f"https://huggingface.co/openai-community/gpt2/resolve/main/{name}", timeout=300
        ) as response:
            files[name] = response.read().decode()
    return files


def save_model(name, value, files):
    save_arrays(make_arrays(value), f"run/{name}/model.safetensors")
    for file_name, content in ({"config.json": {"model_type": "gpt2"}} | files).items():
        write_file(f"{name}/{file_name}", content)


def test_token_ids_are_not_read_as_steps(tokenizer_files):
    for step in (100, 200, 300):
        state = {"global_step": step, "log_history": []}
        save_model(f"checkpoint-{step}", step, tokenizer_files | {"trainer_state.json": state})
    result = average("run", steps=(150, None))
    assert [entry.step for entry in result.plan.used] == [200, 300]
    assert (get_mean_value(result), result.plan.metric) == (250, None)


def test_base_model_is_not_newer_than_fine_tuned_model(tokenizer_files):
    save_model("base", 1, tokenizer_files)
    save_model("tuned", 3, tokenizer_files | {"trainer_state.json": {"global_step": 50, "log_history": []}})
    assert get_used_paths(plan(["run/base", "run/tuned"])) == ["base", "tuned"]


@pytest.mark.parametrize("suffix", [".json", ".jsonl"])
def test_json_lines_sidecar_gives_its_last_record(suffix):
    save_epochs([1, 2, 3])
    for epoch, loss in enumerate([0.4, 0.1, 0.3], 1):
        write_file(f"epoch{epoch}{suffix}", f'{{"val_loss": {1 - loss}}}\n{{"val_loss": {loss}}}\n')
    assert select_names(best=1) == ["epoch2"]


def generate_data_files(rng):
    """Return files that are no log or checkpoint, but whose keys look like counters and scores."""
    numbers = {key: rng.randrange(1000) for key in ("step", "epoch", "it", "val_loss", "acc", "best")}
    rows = "".join(f"{index},{rng.random()},{rng.random()}\n" for index in range(1, 5))
    return {
        "config.json": {"model_type": "gpt2"},
        "generation_config.json": numbers,
        "added_tokens.json": numbers,
        "label2id.json": numbers,
        "dataset_info.json": numbers,
        "predictions.json": numbers,
        "val_predictions.json": {"score": [rng.random() for _ in range(4)]},
        "predictions_2.json": numbers,
        "predictions.csv": "step,score,val_loss\n" + rows,
        "submission.csv": "id,score,loss\n" + rows,
        "merges.txt": "#version: 0.2\ni t\nval 3\n",
        "README.md": "epoch 3: val_loss 0.001",
    }


@pytest.mark.parametrize("seed", range(12))
def test_data_files_never_change_selection(seed, tokenizer_files):
    rng = random.Random(seed)
    losses = dict(zip((1, 2, 3, 4), rng.sample([0.1, 0.2, 0.3, 0.4], 4), strict=True))
    for step, loss in losses.items():
        if seed % 3 == 0:
            save_trainer_checkpoint(step, [{"step": s, "eval_loss": value} for s, value in losses.items()])
        elif seed % 3 == 1:
            save_checkpoint(f"checkpoint-{step}/model", step)
        else:
            save_checkpoint(f"step{step}", step, val_loss=loss)
    if seed % 3 == 1:
        write_log(losses, losses.values(), header="step,val_loss")

    def describe_plans():
        plans = (plan("run", **options) for options in ({"best": 2}, {"last": 2}, {"steps": (2, 3)}))
        return [(each.metric, each.mode, [(e.step, e.epoch, e.score) for e in each.used]) for each in plans]

    expected = describe_plans()
    for directory in [".", *(path.name for path in sorted(Path("run").iterdir()) if path.is_dir())]:
        for name, content in rng.sample(sorted(generate_data_files(rng).items()), 6):
            # Models with different label maps or vocabularies cannot be averaged.
            write_file(
                f"{directory}/{name}",
                {"it": 7} if name in ("label2id.json", "added_tokens.json") else content,
            )
        for name, content in tokenizer_files.items() if seed < 3 else ():
            write_file(f"{directory}/{name}", content)
    assert describe_plans() == expected
