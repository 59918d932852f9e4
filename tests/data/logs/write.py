"""Writes the files beside it with the real loggers: visualdl 2.5.3, mlflow 3.19.0 and tensorboardX 2.6.5."""

import contextlib
import math
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}

import mlflow
import numpy as np
import tensorboardX
import visualdl

HERE = Path(__file__).parent.absolute()
LOSSES = {0: 0.75, 100: 0.0, 200: math.nan, 300: -0.25}

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    with visualdl.LogWriter("vdl") as first, tensorboardX.SummaryWriter("tbx") as second:
        for writer in (first, second):
            for step, loss in LOSSES.items():
                writer.add_scalar("val/loss", loss, step)
                writer.add_text("remark", "text", step)
            writer.add_histogram("weights", np.arange(4.0), 300)
    shutil.copy(*Path("vdl").iterdir(), HERE / "vdlrecords.1.log")
    shutil.copy(*Path("tbx").iterdir(), HERE / "events.out.tfevents.1.host")

    for address in ("mlruns", "sqlite:///mlflow.db"):
        client = mlflow.MlflowClient(address)
        experiment = client.create_experiment("toy", artifact_location="s3://unused")
        kept, deleted = (client.create_run(experiment).info.run_id for _ in range(2))
        for step, loss in LOSSES.items():
            client.log_metric(kept, "val/loss", loss, timestamp=1000 + step, step=step)
            client.log_metric(kept, "epoch", step // 100, timestamp=1000 + step, step=step)
            client.log_metric(deleted, "val/loss", 9, step=step)
        client.delete_run(deleted)
    shutil.rmtree("mlruns/0")
    shutil.copytree("mlruns", HERE / "mlruns")
    with contextlib.closing(sqlite3.connect("mlflow.db", isolation_level=None)) as database:
        for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
            if table not in ("runs", "metrics"):  # the others are empty, and take a megabyte
                database.execute(f"DROP TABLE {table}")
        database.executescript("PRAGMA page_size = 512; VACUUM")
    shutil.copy("mlflow.db", HERE)
