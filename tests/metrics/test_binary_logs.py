"""Event files and stores, as their own libraries write them."""

import contextlib
import math
import pickle
import shutil
import sqlite3
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from averager.errors import FormatError
from averager.metrics import logs
from averager.storage.places import Place
from tests.errors import raises
from tests.metrics.helpers import SAMPLES, read_log, to_pairs

LOSSES = {"val/loss": [(0, 0.75), (100, 0), (200, None), (300, -0.25)]}
EVENTS, RECORDS = "events.out.tfevents.1.host", "vdlrecords.1.log"


def make_scalar_event(step, tag="loss", **value):
    return Event(wall_time=1, step=step, summary=Summary(value=[Summary.Value(tag=tag, **value)]))


def read_events(*events):
    with open(EVENTS, "wb") as file:
        for event in (Event(file_version="brain.Event:2"), *events):
            RecordWriter(file).write(event.SerializeToString())
    return logs.read_columns(Place(EVENTS))


@pytest.mark.parametrize("name", [EVENTS, RECORDS, "mlflow.db", "mlruns"])
def test_files_of_real_loggers_are_read(name):
    (path,) = (path for path in logs.find_logs(Place.from_path(str(SAMPLES))) if path.name == name)
    assert to_pairs(logs.read_columns(path), "steps") == LOSSES
    if name.startswith("ml"):
        assert logs.read_columns(path)[0].epochs.tolist() == [0, 1, 2, 3]


def test_every_scalar_encoding_is_read():
    columns = read_events(
        make_scalar_event(0, simple_value=0),
        Event(step=1, summary=scalar_pb("loss", 0.5)),
        make_scalar_event(2, tensor=TensorProto(dtype="DT_FLOAT", tensor_content=struct.pack("<f", 0.25))),
        make_scalar_event(2**40, tensor=TensorProto(dtype="DT_DOUBLE", double_val=[0.1])),
        make_scalar_event(-1, simple_value=3),
        make_scalar_event(3, "vector", tensor=TensorProto(dtype="DT_FLOAT", float_val=[1, 2])),
        make_scalar_event(3, "text", tensor=TensorProto(dtype="DT_STRING", string_val=[b"four"])),
    )
    assert to_pairs(columns, "steps") == {"loss": [(0, 0), (1, 0.5), (2, 0.25), (2**40, 0.1), (-1, 3)]}


def test_epoch_indexes_only_scalars_logged_with_it():
    by_step = [make_scalar_event(step, tag, simple_value=0) for step in (1, 2) for tag in ("loss", "epoch")]
    columns = read_events(*by_step, make_scalar_event(1, "val_loss", simple_value=5))
    assert to_pairs(columns) == {"loss": [(0, 0), (0, 0)], "val_loss": [(None, 5)]}


def test_restart_discards_earlier_rows_from_its_step_on():
    def make_restart_event(step):
        return Event(step=step, session_log=SessionLog(status=SessionLog.START))

    old = [make_scalar_event(step, simple_value=9) for step in (1, 2, 3, 4)]
    columns = read_events(
        make_restart_event(0),
        *old,
        make_restart_event(4),
        make_restart_event(2),
        make_scalar_event(3, simple_value=1),
    )
    assert to_pairs(columns, "steps") == {"loss": [(1, 9), (3, 1)]}


def test_chart_curves_are_named_by_directory(monkeypatch):
    Path("chart_loss_val").mkdir()
    monkeypatch.chdir("chart_loss_val")
    assert [column.name for column in read_events(make_scalar_event(1, "chart/loss", simple_value=1))] == [
        "chart/loss/val"
    ]


def test_large_record_is_skipped(monkeypatch):
    monkeypatch.setattr("averager.metrics.event_logs.MAX_SCALAR_RECORD_BYTES", 1000)
    image = make_scalar_event(1, "image", image=Summary.Image(encoded_image_string=bytes(2000)))
    assert to_pairs(read_events(image, make_scalar_event(2, simple_value=1)), "steps") == {"loss": [(2, 1)]}


@pytest.mark.parametrize("name", [EVENTS, RECORDS])
def test_truncated_file_yields_complete_records(name):
    data, lengths = (SAMPLES / name).read_bytes(), set()
    for size in range(500):
        pairs = to_pairs(read_log(data[:size], name), "steps").get("val/loss", [])
        assert pairs == LOSSES["val/loss"][: len(pairs)]
        lengths.add(len(pairs))
    assert lengths >= {0, 1, 2, 3}
    assert to_pairs(read_log(data + bytes(100), name), "steps") == LOSSES


def test_every_corrupt_byte_of_an_event_is_detected():
    read_events(make_scalar_event(1, "loss" * 70, simple_value=0.5))
    data = Path(EVENTS).read_bytes()
    for offset in range(len(data)):
        with raises(FormatError, "corrupt_file", path=EVENTS):
            read_log(data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :], EVENTS)


@pytest.mark.parametrize(
    "last, steps", [("3 0.2 120", [100, 110, 120]), ("3 0.2 12", [100, 110]), ("3 0.", [100, 110])]
)
def test_mlflow_last_line_without_newline_counts_unless_truncated(last, steps):
    Path("metrics").mkdir()
    Path("metrics/val_loss").write_text(f"1 0.4 100\n2 0.3 110\n{last}")
    (column,) = logs.read_columns(Place.from_path("metrics"))
    assert column.progress_values.tolist() == steps


def test_mlflow_runs_are_separate_columns():
    (metrics,) = (path.parent for path in SAMPLES.glob("mlruns/*/*/metrics/epoch"))
    for run in "ab":
        shutil.copytree(metrics.parent, f"mlruns/1/{run}")
    assert [c.name for c in logs.read_columns(Place.from_path("mlruns"))] == [
        "run=a/val/loss",
        "run=b/val/loss",
    ]
    (run_metrics,) = logs.find_logs(Place.from_path("mlruns/1/a"))
    assert to_pairs(logs.read_columns(run_metrics), "steps") == LOSSES


def write_mlflow_store(store, points):
    """Write (key, value, timestamp, step) tuples as one run of a database or a file store."""
    if store == "metrics":
        Path(store).mkdir()
        for key, value, timestamp, step in points:
            with open(f"{store}/{key}", "a") as file:
                print(timestamp, value, step, file=file)
        return Place.from_path(store)
    with contextlib.closing(sqlite3.connect(store)) as database, database:
        database.execute("CREATE TABLE runs AS SELECT 'a' AS run_uuid, 'active' AS lifecycle_stage")
        database.execute("CREATE TABLE metrics (key, value, timestamp, step, run_uuid, is_nan)")
        database.executemany("INSERT INTO metrics VALUES (?, ?, ?, ?, 'a', 0)", points)
    return Place(store)


def test_mlflow_clamped_infinities_are_restored():
    values = [sys.float_info.max, 2.0, -sys.float_info.max]
    store = write_mlflow_store("mlflow.db", [("val_psnr", value, n, n) for n, value in enumerate(values)])
    assert logs.read_columns(store)[0].values.tolist() == [math.inf, 2, -math.inf]


@pytest.mark.parametrize("store", ["mlflow.db", "metrics"])
def test_mlflow_values_without_steps_are_indexed_by_the_epoch_of_their_timestamp(store):
    points = [("val_acc", 0.1, 5, 0), ("val_acc", 0.2, 15, 0)]  # no epoch has these timestamps
    for epoch, loss in [(1, 0.5), (2, 0.25)]:
        points += [("val_loss", loss, 10 * epoch, 0), ("epoch", epoch, 10 * epoch, 0)]
    columns = logs.read_columns(write_mlflow_store(store, points))
    assert to_pairs(columns) == {"val_loss": [(1, 0.5), (2, 0.25)], "val_acc": [(None, 0.1), (None, 0.2)]}
    assert all(np.isnan(column.steps).all() for column in columns)


def test_evaluations_are_averaged_over_episodes():
    np.savez("evaluations.npz", timesteps=[64, 128], results=[[1, 2], [5, 7.0]], ep_lengths=[[1, 1], [1, 1]])
    assert to_pairs(logs.read_columns(Place("evaluations.npz")), "steps") == {
        "eval/mean_reward": [(64, 1.5), (128, 6)]
    }


def test_evaluations_are_never_unpickled():
    np.savez("evaluations.npz", timesteps=[64], results=np.array([[print]], object))
    assert logs.read_columns(Place("evaluations.npz")) == []


@pytest.mark.parametrize("name", [EVENTS, RECORDS, "mlflow.db", "evaluations.npz"])
def test_invalid_bytes_under_a_log_name_raise(name):
    with raises(FormatError, "corrupt_file", path=name):
        read_log(b"something else altogether" * 9, name)


def test_pickled_history_that_repeats_one_list_exceeds_the_value_limit(monkeypatch):
    monkeypatch.setattr("averager.metrics.json_logs._MAX_HISTORY_VALUES", 1000)
    with raises(FormatError, "limit_exceeded", limit=1000):
        read_log(pickle.dumps({"val_loss": [[0.5] * 100] * 100}), "history.pkl")
