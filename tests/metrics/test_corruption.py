import pytest

from tests import fuzz, fuzz_logs


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("target", fuzz_logs.TARGETS)
def test_corrupt_log_gives_columns_or_an_averager_error(target):
    seeds = fuzz_logs.load_seeds(target)
    assert all(fuzz_logs.try_input(target, seed) for seed in seeds)
    outcomes = {fuzz_logs.try_input(target, data) for data in fuzz.mutate_seeds(seeds, 200, target)}
    assert False in outcomes
