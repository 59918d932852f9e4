"""CSV, JSON and free text, as people and their programs write them."""

import csv
import io
import json
import random
import tracemalloc
from pathlib import Path

import pytest

from averager.errors import FormatError, OptionError
from averager.metrics import json_logs, logs, table, text_logs
from averager.storage.places import Place
from averager.storage.text import MAX_TEXT_BYTES, open_text
from tests.errors import raises
from tests.metrics.helpers import read_log, to_pairs

LOSSES = [(1, 0.5), (2, 0.25)]
RECORDS = [{"epoch": epoch, "val_loss": loss} for epoch, loss in LOSSES]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
LOG_VARIANTS = {
    "plain": "epoch,val_loss\n1,0.5\n2,.25\n",
    "spreadsheet": "\ufeffEpoch;val_loss\r\n1;0,5\r\n;\r\n\r\n2;0,25",
    "old line ends": "epoch,val_loss\r1,0.5\r2,0.25\r",
    "title and footer": "Loss by epoch\nseed, 3\n\nepoch\tval_loss\n1\t0.5\n2\t25e-2\nmean\t0.375\n",
    "padded": "   epoch,   val_loss\n       1,        0.5\n       2,       0.25\n",
    "aligned": "# epoch  val_loss\n  1      0.5\n  2      0.25\n",
    "markdown": "| epoch | val_loss |\n|---|---|\n| 1 | 0.5 |\n| 2 | 0.25 |\n",
    "new header": "epoch,val_loss\n1,0.5\n\ufeffval_loss,epoch\n0.25,2\n",
    "missing": "epoch,val_loss\n0,N/A\n1,0.5\n2,0.25\n3,None\n4\n",
    "printed tensors": "epoch,val_loss\n1/2,\"tensor(0.5000, device='cuda:0')\"\n2/2,np.float64(0.25)\n",
    "comments": 'epoch,val_loss,note\n1,0.5,"two\nlines"\n2,0.25,best so far\n',
    "truncated number": "epoch,val_loss\n1,0.5\n2,0.25\n3,0.",
    "truncated row": "epoch,val_loss,note\n1,0.5,\n2,0.25,\n3,0.",
    "zeros after a crash": "epoch,val_loss\n1,0.5\n2,0.25\n\0\0\0",
    "zeros within a row": "epoch,val_loss\n1,0.5\n2,0.25\n3,0.\0\0\0",
    "long": "time,epoch,metric,value\n7,1,val_loss,0.5\n8,2,val_loss,0.25\n",
    "settings": "epoch,monitor,status,val_loss\n1,val_acc,running,0.5\n2,val_acc,done,0.25\n",
    "one seed": "seed,epoch,val_loss\n7,1,0.5\n7,2,0.25\n",
    "lines": LINES,
    "truncated line": LINES + '{"epoch": 3, "val_loss": 0.',
    "lines among text": f"starting\n{LINES}done\n",
    "list": json.dumps(RECORDS),
    "indented list": json.dumps(RECORDS, indent=2),
    "indented objects": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "under a key": json.dumps({"epoch": 2, "log_history": RECORDS}),
    "grouped": json.dumps([{"epoch": e, "metrics": {"val_loss": str(v)}, "ok": True} for e, v in LOSSES]),
    "columns": json.dumps({"epoch": [1, 2, 3], "val_loss": [0.5, 0.25, None]}),
    "with settings": json.dumps(
        {
            "name": "a",
            "epochs": 2,
            "layers": [{"name": "fc"}],
            "epoch": [1, 2],
            "val_loss": [0.5, 0.25],
        }
    ),
    "units": "Epoch no.,val_loss\n,nats\n1,0.5\n2,0.25\n",
    "data frame": json.dumps({"epoch": {"0": 1, "1": 2}, "val_loss": {"0": 0.5, "1": 0.25}}),
}


@pytest.mark.parametrize("variant", LOG_VARIANTS)
def test_every_variant_gives_the_same_column(variant):
    assert to_pairs(read_log(LOG_VARIANTS[variant])) == {"val_loss": LOSSES}


@pytest.mark.parametrize(
    "content",
    [
        "epoch,split,loss\n1,train,9\n1,val,0.5\n2,train,8\n2,val,0.25\n",
        "epoch,set,loss\n1,train,9\n1,Val.,0.5\n2,TRAIN ,8\n2,val,0.25\n",
        "epoch,name,loss\n1,train,9\n1,val,0.5\n2,train,8\n2,val,0.25\n",
        "epoch,tag,phase,value\n1,loss,train,9\n1,loss,val,0.5\n2,loss,train,8\n2,loss,val,0.25\n",
        json.dumps([{"epoch": e, "train": {"loss": 10 - e}, "val": {"loss": v}} for e, v in LOSSES]),
        json.dumps({"epoch": [1, 2], "train": {"loss": [9, 8]}, "val": {"loss": [0.5, 0.25]}}),
        json.dumps(
            {
                "train": [{"epoch": e, "loss": 10 - e} for e, _ in LOSSES],
                "val": [{"epoch": e, "loss": v} for e, v in LOSSES],
            }
        ),
    ],
)
def test_splits_are_separate_columns(content):
    assert to_pairs(read_log(content)) == {"train/loss": [(1, 9), (2, 8)], "val/loss": LOSSES}
    assert to_pairs(read_log(content, name_filter=lambda name: name == "val/loss")) == {"val/loss": LOSSES}


def test_row_labels_prefix_column_names():
    seeds = read_log("seed,epoch,loss\n1,1,0.5\n1,2,0.25\n2,1,7\n")
    assert to_pairs(seeds) == {"seed=1/loss": LOSSES, "seed=2/loss": [(1, 7)]}
    assert to_pairs(read_log("epoch,on,loss\n1,train,9\n2,holdout,1\n")) == {
        "train/loss": [(1, 9)],
        "holdout/loss": [(2, 1)],
    }
    models = read_log("model,epoch,loss\na,1,0.5\na,2,0.25\nb,1,7\nb,2,8\n")
    assert to_pairs(models) == {"a/loss": LOSSES, "b/loss": [(1, 7), (2, 8)]}
    languages = read_log("epoch,pair,bleu\n1,de,30\n1,fr,40\n2,de,31\n2,fr,39\n")
    assert to_pairs(languages) == {"de/bleu": [(1, 30), (2, 31)], "fr/bleu": [(1, 40), (2, 39)]}


def test_repeated_epochs_are_kept_and_dates_are_not_labels():
    resumed = read_log("epoch,day,saved,loss\n1,Mon,,3\n2,Tue,yes,nan\n2,Wed,yes,1\n3,Thu,no,2\n4,Fri,no,2\n")
    assert to_pairs(resumed) == {"loss": [(1, 3), (2, None), (2, 1), (3, 2), (4, 2)]}


def test_rows_have_step_epoch_and_checkpoint():
    train, val = read_log("epoch,trainer/global_step,ckpt,loss,val_loss\n0,3,,9,\n,4,a/b.pt,,1\n")
    assert (to_pairs([train], "steps"), to_pairs([train]), train.checkpoints) == (
        {"loss": [(3, 9)]},
        {"loss": [(0, 9)]},
        None,
    )
    assert (to_pairs([val]), val.checkpoints, val.source) == (
        {"val_loss": [(None, 1)]},
        ("a/b.pt",),
        "log.txt",
    )


@pytest.mark.parametrize(
    "content, name, names",
    [
        ('{"a.pt": 3, "val_loss=1.0.pt": 1}', "score", ["a.pt", "val_loss=1.0.pt"]),
        ('{"10": {"wer": 3}, "20": {"wer": 1}}', "wer", ["10", "20"]),
        ('{"wer": {"10": 3, "20": 1}}', "wer", ["10", "20"]),
        ("checkpoint,wobble\n10,3\nlast,1\n", "wobble", ["10", "last"]),
        ("rank,model,wer\n2,a.pt,3\n1,b.pt,1\n", "wer", ["a.pt", "b.pt"]),
        ("name,score\na.pt,3\nb.pt,1\n", "score", ["a.pt", "b.pt"]),
    ],
)
def test_scores_by_checkpoint(content, name, names):
    assert to_pairs(read_log(content), "checkpoints") == {name: list(zip(names, [3, 1], strict=True))}


def test_grouped_score_named_epoch_is_not_the_counter():
    columns = read_log("time/epoch,trainer/epoch,loss/epoch\n60,1,0.5\n61,2,0.25\n")
    assert to_pairs(columns) == {"time/epoch": [(1, 60), (2, 61)], "loss/epoch": LOSSES}


def test_list_of_numbers_gives_one_column_each():
    columns = read_log('{"epoch": 1, "coco": [0.5, 7]}\n{"epoch": 2, "coco": [0.25, 8]}')
    assert to_pairs(columns) == {"coco/0": LOSSES, "coco/1": [(1, 7), (2, 8)]}


@pytest.mark.parametrize(
    "content",
    [
        '{"val_loss": [3, null, 1], "lr": [1, 1, 1]}',
        '{"epoch": [1, 2], "val_loss": [3, NaN, 1]}',
        '[{"val_loss": 3}, {"val_loss": NaN}, {"val_loss": 1}]',
        ",val_loss,lr\n0,3,1\n1,nan,1\n2,1,1\n",
    ],
)
def test_history_without_index_is_positional(content):
    (column,) = read_log(content)
    assert column.is_positional and to_pairs([column]) == {"val_loss": [(None, 3), (None, None), (None, 1)]}
    assert not read_log(LOG_VARIANTS["plain"])[0].is_positional


@pytest.mark.parametrize(
    "cells, expected",
    [
        (["800.5", "1,200.5", "1,300"], [800.5, 1200.5, 1300]),
        (["800,5", "1.200,5", "1.300"], [800.5, 1200.5, 1300]),
        (["0,912", "1,200"], [0.912, 1.2]),
        (["0.912", "1.200"], [0.912, 1.2]),
        (["1 200,5", "1'300", "1,234,567", "12,34,567"], [1200.5, 1300, 1234567, 1234567]),
        (["\u22120.5", "45 %", "+1e-3"], [-0.5, 45, 0.001]),
    ],
)
def test_number_formats_are_parsed(cells, expected):
    (column,) = read_log("epoch;reward\n" + "".join(f"{n};{cell}\n" for n, cell in enumerate(cells)))
    assert column.values.tolist() == expected


@pytest.mark.parametrize("first, second", [("500", "1,000"), ("500", "1.000"), ("500.000", "1000.000")])
def test_step_separators_are_not_decimal_marks(first, second):
    columns = read_log(f"step;loss\n{first};0.5\n{second};0.25\n")
    assert to_pairs(columns, "steps") == {"loss": [(500, 0.5), (1000, 0.25)]}


@pytest.mark.parametrize(
    "content, code, details",
    [
        ("epoch,val_loss\n1,0,4\n", "extra_cells", {}),
        ("epoch;reward\n1;950\n2;1,200\n", "ambiguous_number", {"column": "reward", "value": "1,200"}),
        ("epoch;reward\n1;950\n2;1.200\n", "ambiguous_number", {"column": "reward", "value": "1.200"}),
        (LINES + '{"epoch": 3, "val_loss": "1,200.5"}', "invalid_number", {"value": "1,200.5"}),
        ("epoch,val_loss\n1,0.5\n2,0.25*\n", "invalid_number", {"column": "val_loss", "value": "0.25*"}),
        ("step,val_loss\n500,0.5\n1k,0.25\n", "invalid_number", {"column": "step", "value": "1k"}),
        ("epoch,loss,loss\n1,2,3\n", "duplicate_column", {"column": "loss"}),
        (LINES + '{"epoch": 3, "val_loss": 4,}\n' + LINES, "corrupt_file", {"line": 3}),
        ('[{"epoch": 1, "loss": 4}, {"epoch": 2 "loss": 4}]', "corrupt_file", {"line": 1}),
        ('{"epoch": [1, 2], "loss": [4', "corrupt_file", {"line": 1}),
        ('{"a": ' * 100_000, "corrupt_file", {}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_log_raises(content, code, details):
    with raises(FormatError, code, path="log.txt", **details):
        read_log(content)


def test_utf16_log_raises():
    with pytest.raises(FormatError):
        read_log(LOG_VARIANTS["plain"].encode("utf-16"))


@pytest.mark.parametrize(
    "content",
    [
        "",
        "Starting epoch one\nEpoch 1: loss 0.5\nEpoch 2: loss 0.4\n",
        '#version: 0.2\nt h\n{ "\n" }\ne r\n',
        "path,width,label\na.jpg,3,1\n",
        '{"lr": [0.1], "layers": [2, 3]}',
        '{"text": "a", "label": 1}\n' * 50_000 + "{invalid JSON that is never reached}\n",
    ],
    ids=lambda value: value[:30],
)
def test_other_files_have_no_columns(content):
    assert read_log(content) == []


def test_ambiguous_number_in_filtered_column_is_ignored():
    content = "epoch;samples;val_loss;0\n1;1,000;5;1\n2;2,000;3;1\n"
    assert to_pairs(read_log(content, name_filter=lambda name: name == "val_loss")) == {
        "val_loss": [(1, 5), (2, 3)]
    }


def test_oversized_file_raises_only_if_it_is_a_log():
    for name, header in (("data.csv", "image,label\na,1\n"), ("log.csv", "step,loss\n1,1\n")):
        with open(name, "w") as file:
            file.write(header + "1,1\n" * 20_000)
            file.truncate(MAX_TEXT_BYTES + 1)
    assert logs.read_columns(Place("data.csv")) == []
    with pytest.raises(FormatError):
        logs.read_columns(Place("log.csv"))


def test_exceeded_limits_raise(monkeypatch):
    with raises(FormatError, "limit_exceeded", limit=20_000):
        read_log("".join(f'{{"step": 1, "loss{n}": 1}}\n' for n in range(table.MAX_COLUMNS + 1)))
    monkeypatch.setattr(json_logs, "MAX_OBJECT_CHARACTERS", 1 << 20)
    with raises(FormatError, "limit_exceeded", limit=1 << 20):
        read_log(json.dumps({"loss": [1] * 400_000}))
    monkeypatch.setattr(table, "MAX_CELLS", 100)
    with raises(FormatError, "limit_exceeded", limit=100):
        read_log(LINES * 100)


def test_memory_does_not_grow_with_free_text():
    record = json.dumps({"step": 1, "loss": 0.5, "message": "x" * 2000})
    Path("log.json").write_text(f"[{','.join([record] * 10_000)}]")
    tracemalloc.start()
    (column,) = logs.read_columns(Place("log.json"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(column.values) == 10_000 and peak < Path("log.json").stat().st_size / 2


def test_lines_appended_during_a_read_are_ignored():
    Path("log.csv").write_text("first\n")
    with open_text(Place("log.csv").file) as lines, open("log.csv", "a") as trainer:
        print("second", file=trainer, flush=True)
        assert list(lines) == ["first\n"]


@pytest.mark.parametrize("seed", range(30))
def test_random_logs_round_trip(seed, monkeypatch):
    """The standard library writes them, and they are read in pieces of any size."""
    rng = random.Random(seed)
    monkeypatch.setattr(json_logs, "_CHUNK_CHARACTERS", rng.randint(1, 200))
    monkeypatch.setattr(text_logs, "_BATCH_ROWS", rng.randint(1, 50))
    records, expected = [], {}
    for step in range(0, 40_000, 1000):
        records.append({"step": step, "split": rng.choice(["train", "dev"])})
        for name in rng.sample(["loss", "acc", "wer"], rng.randint(1, 3)):
            records[-1][name] = value = rng.gauss(0, 1) * 10 ** rng.randint(-8, 8)
            expected.setdefault(f"{records[-1]['split']}/{name}", []).append((step, value))
    text = io.StringIO()
    headers = rng.sample(["step", "split", "loss", "acc", "wer"], 5)
    writer = csv.DictWriter(text, headers, delimiter=rng.choice(",;\t|"), quoting=rng.randrange(3))
    writer.writeheader()
    writer.writerows(records)
    lines = "\n".join(map(json.dumps, records))
    for content in (text.getvalue(), lines, json.dumps(records, indent=rng.choice([None, 1]))):
        assert to_pairs(read_log(content), "steps") == expected


def test_free_text_requires_a_regex():
    text = "Epoch 1\r\n█ loss \x1b[32m0.5\x1b[0m.\r\nEpoch\u00a02\r\n█ loss 0.25, saved\r\n"
    assert read_log(text) == []
    columns = read_log(text, regex=r"^Epoch (?P<epoch>\d+)\n.*loss (?P<val_loss>\S+)")
    assert to_pairs(columns) == {"val_loss": LOSSES}
    columns = read_log("a.pt 3 4\nb.pt 1\n", regex=r"(?P<checkpoint>\S+) (?P<wer>\d)( (?P<cer>\d))?")
    assert to_pairs(columns, "checkpoints") == {"wer": [("a.pt", 3), ("b.pt", 1)], "cer": [("a.pt", 4)]}


@pytest.mark.parametrize("number", ["-0.5", "1.5e-3", "1,200.5"])
def test_regex_must_match_the_whole_number(number):
    with raises(FormatError, "regex_partial_match", column="loss"):
        read_log(f"step 1 loss {number}\n", regex=r"step (?P<step>\d+)\D+(?P<loss>[\d.]+)")


@pytest.mark.parametrize(
    "regex, error_type, code",
    [
        ("(", OptionError, "invalid_option"),
        (r"(?P<loss>\d)", OptionError, "invalid_option"),
        (r"(?P<step>\d)", OptionError, "invalid_option"),
        (r"(?P<step>\d)x(?P<loss>\d)", FormatError, "regex_no_match"),
    ],
)
def test_invalid_regex_raises(regex, error_type, code):
    with raises(error_type, code):
        read_log("step 1 loss 2", regex=regex)


def test_find_logs_uses_only_names():
    log_names = ["a.csv", "log", "train.log", "scalars.json", "val_acc.json", "run.metrics", "x.JSONL"]
    log_names += ["events.out.tfevents.1.host", "vdlrecords.1.log", "mlflow.db", "evaluations.npz"]
    other_names = ["config.json", "results.pt", "log.png", "._a.csv", "data.npz", "LICENSE"]
    log_names += ["prediction_metrics.csv", "log_100_labels.csv", "tokenizer_val_loss.json"]
    other_names += ["val_predictions.json", "predictions.csv", "prediction_scores.jsonl", "eval_config.json"]
    other_names += ["vocab.txt", "merges.txt", "labels.csv", "val_classes.json"]
    directories = {"mlruns": True, "metrics": True, "logs": True}
    paths = logs.find_logs(Place("nowhere", dict.fromkeys(log_names + other_names, False) | directories))
    assert [path.name for path in paths] == [*log_names, "mlruns"]
