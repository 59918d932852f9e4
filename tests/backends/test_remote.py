"""The frameworks' own files, behind a server."""

import pytest
import torch

from averager import average
from tests import oracle
from tests.frameworks import SUFFIXES, load_state_dict, make_random_states, save_state_dicts
from tests.servers import serving


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_urls_and_local_files_mix(suffix, tmp_path):
    states = make_random_states(3, torch.bfloat16)
    a, b, c = save_state_dicts(states, suffix)
    with serving(tmp_path) as server:
        average([f"{server.url}/{a}", b, f"{server.url}/{c}"], output=f"mean{suffix}")
    oracle.assert_identical(load_state_dict(f"mean{suffix}"), oracle.compute_mean_state(states))


def test_no_optimizer_bytes_are_fetched(tmp_path):
    states = make_random_states(2, size=10_000)
    moments = [{0: {"exp_avg": torch.randn(10_000, 140)}} for _ in states]
    files = save_state_dicts(
        [{"model": s, "optimizer": {"state": m}} for s, m in zip(states, moments, strict=True)]
    )
    with serving(tmp_path) as server:
        average([f"{server.url}/{file}" for file in files], output="mean.pt")
    assert sum(server.sent) < 1.05 * sum(tensor.nbytes for state in states for tensor in state.values())
