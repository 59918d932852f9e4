"""Faults of shared file systems, where workers on other hosts read and write the same paths."""

import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from averager import ChangedError, OutputError, average
from averager.storage.files import LocalFile
from tests.errors import raises
from tests.helpers import make_arrays, save_arrays


class WriteLosingExecutor(ThreadPoolExecutor):
    """Simulates a mount that acknowledges a write and then loses it."""

    def __init__(self, offset):
        super().__init__(1)
        self.offset = offset

    def submit(self, task):
        future = super().submit(task)
        future.result()
        with open(task.units[0][0].group.tasks[0].destination, "r+b") as output:
            output.seek(self.offset, os.SEEK_SET if self.offset >= 0 else os.SEEK_END)
            output.write(bytes(4))
        return future


@pytest.mark.parametrize("offset", [10, -4], ids=["header", "tensor"])
def test_lost_write_raises_and_leaves_no_output(offset):
    files = [save_arrays(make_arrays(value), f"{value}.safetensors") for value in (1, 3)]
    with WriteLosingExecutor(offset) as executor, raises(OutputError, "write_lost"):
        average(files, output="mean.safetensors", executor=executor)
    assert sorted(Path().iterdir()) == files


def test_inode_is_compared_only_on_local_host():
    path = save_arrays(make_arrays(1), "a.safetensors")
    local_file = LocalFile(str(path))
    worker_file = pickle.loads(pickle.dumps(local_file))
    os.replace(shutil.copy2(path, "copy"), path)
    assert worker_file.read(0, 8) == path.read_bytes()[:8]
    with pytest.raises(ChangedError):
        local_file.verify_unchanged()
    os.utime(path, (1, 1))
    with pytest.raises(ChangedError):
        worker_file.verify_unchanged()
