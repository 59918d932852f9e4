"""Any bytes in a score log give columns or an `AveragerError`. To fuzz, with atheris installed:

python -m tests.fuzz_logs TARGET -max_total_time=120
"""

import contextlib
import io
import json
import struct
import sys
from pathlib import Path

import google_crc32c
import numpy as np

from tests import fuzz

SAMPLES = fuzz.DATA / "logs"
# The name of each target's input file.
TARGETS = {
    "csv": "log.csv",
    "json": "log.json",
    "text": "console.log",
    "events": "events.out.tfevents.1.host",
    "event": "events.out.tfevents.2.host",
    "visualdl": "vdlrecords.1.log",
    "mlflow": "mlflow.db",
    "npz": "evaluations.npz",
}
REGEX = r"epoch (?P<epoch>\S+) (?P<split>\w+) loss (?P<loss>\S+)"


def load_seeds(target):
    if target == "csv":
        return [
            b'title\nepoch,step,ckpt,val_loss\n1,"1,000",a.pt,0.5\nepoch,val_loss\n2/9,tensor(1.)\n',
            b"seed;step;split;metric;value\r\n1;1.000;val;loss;0,5\r\n2;2.000;train;acc;1.200,5%\r\n",
        ]
    if target == "json":
        record = {"epoch": 1, "seed": 2, "mode": "val", "val": {"loss": 0.5}, "coco": [1, None]}
        documents = [[record] * 2, {"log": [record]}, {"epoch": [1], "val": {"loss": [2]}}, {"a.pt": 1}]
        return [text.encode() for text in (*map(json.dumps, documents), f"{json.dumps(record)}\n" * 3)]
    if target == "text":
        return [b"epoch 1 val loss 0.5\nepoch 2 train loss \x1b[1m1,200.5\n"]
    if target == "event":
        return [b"\x10\x01*\x0b\n\t\n\x02ab\x15\0\0\0?", b"*\x10\n\x0e\n\x02abB\x08\x08\x01*\x04\0\0\0?"]
    if target == "npz":
        archive = io.BytesIO()
        np.savez(archive, timesteps=[1, 2], results=[[1.0], [2.0]])
        return [archive.getvalue()]
    return [(SAMPLES / TARGETS[target]).read_bytes()]


def try_input(target, data):
    """Write `data` to the working directory, and return whether it has columns."""
    from averager import AveragerError
    from averager.metrics import logs
    from averager.storage.places import Place

    if target == "event":  # in a valid record, or the checksum would reject every mutation
        data = frame_event(data)
    Path(TARGETS[target]).write_bytes(data)
    with contextlib.suppress(AveragerError):
        columns = logs.read_columns(Place(TARGETS[target]), regex=REGEX if target == "text" else None)
        for column in columns:
            assert len(column.values) == len(column.steps) == len(column.epochs) > 0
        return bool(columns)
    return False


def frame_event(event):
    """Frame an event as TensorBoard does. Its own writer takes minutes for a million events."""
    return _append_checksum(struct.pack("<Q", len(event))) + _append_checksum(event)


def _append_checksum(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


if __name__ == "__main__":
    fuzz.run_fuzzer(["averager.metrics.logs"], load_seeds, try_input, *sys.argv[1:])
