"""What the scripts that run as ranks share."""

import os
import time
from pathlib import Path

import torch.distributed as dist


def exit_rank():
    """End this rank without the interpreter's shutdown, once no other needs its sockets.

    A device mesh keeps gloo's threads alive past `destroy_process_group`, and now and then one of them
    aborts a process that is shutting down.
    """
    marker_files = [Path(f"rank-{rank}-finished") for rank in range(dist.get_world_size())]
    marker_files[dist.get_rank()].touch()
    deadline = time.monotonic() + 60
    while not all(marker.exists() for marker in marker_files) and time.monotonic() < deadline:
        time.sleep(0.01)
    os._exit(0)
