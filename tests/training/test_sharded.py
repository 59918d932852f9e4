import os
import subprocess
import sys

from tests.helpers import ROOT


def test_sharded_model_is_averaged_loaded_and_resumed_on_other_ranks():
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    variables = {"PYTHONPATH": search_path, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.training.sharded_job"]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=600)
