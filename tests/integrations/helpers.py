"""Assertions and process control that the tests of all callbacks share."""

import os
import socket
import subprocess
import sys
import traceback

import numpy as np
import torch

from tests.helpers import ROOT
from tests.training.reference import compute_expected

DEFAULT_DECAY = "power:0.05"


def copy_weights(model):
    """Return the whole state dict of a torch model. With shards, this is a collective call."""
    return {
        name: (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()
        for name, tensor in model.state_dict().items()
    }


def assert_identical(actual, expected):
    """Compares tensors, or containers of them, bit by bit."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_average(actual, history, decay=DEFAULT_DECAY):
    """Compares `actual` with the float64 recurrence over `history`, from whose last entry it must differ."""
    expected = compute_expected(history, decay)
    for name, tensor in expected.items():
        np.testing.assert_allclose(
            np.asarray(actual[name]), tensor.numpy(), rtol=1e-6, atol=1e-6, err_msg=name
        )
    assert any((tensor - history[-1][name]).abs().max() > 1e-5 for name, tensor in expected.items())


def run_module(name):
    """Run a test module as a script. It forks, which is unsafe in the multi-threaded pytest process."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    variables = {"PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", name], env=os.environ | variables, check=True, timeout=900)


def run_ranks(job, rank_count=1):
    """Run `job` in forked processes, with the environment of torchrun, and return their exit codes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    process_ids = []
    for rank in range(rank_count):
        if process_id := os.fork():
            process_ids.append(process_id)
            continue
        # Recreates the thread pool after the fork. Otherwise the threads of gloo race to, and one aborts.
        torch.set_num_threads(1)
        try:
            if rank_count > 1:
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GROUP_RANK="0")
                os.environ.update(dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)))
                os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(rank_count)))
            job()
            if rank_count > 1:
                torch.distributed.barrier()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return [os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) for process_id in process_ids]
