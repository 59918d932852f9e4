import os

import pytest

from averager import Keeper, average
from averager.engine import job
from tests import oracle
from tests.frameworks import SUFFIXES, load_state_dict, make_layer, make_random_states, save_state_dicts
from tests.helpers import get_mean_value


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_average_works_without_linux_only_system_calls(suffix, monkeypatch):
    states = make_random_states(3)
    files = save_state_dicts(states, suffix)
    with monkeypatch.context() as patch:
        patch.setattr(job, "BUFFER_BYTES", 20_000)
        for name in ("preadv", "pread", "pwrite", "sched_getaffinity", "posix_fadvise", "fdatasync"):
            patch.delattr(os, name, raising=False)
        average(files, output=f"mean{suffix}", threads=3)
        Keeper("store", suffix=suffix).add(make_layer(4), step=1)
        assert get_mean_value(Keeper("store").average()) == 4
    oracle.assert_identical(load_state_dict(f"mean{suffix}"), oracle.compute_mean_state(states))
