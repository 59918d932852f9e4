import threading

import pytest

from averager.storage.threads import map_in_threads, run_in_threads


def test_map_runs_concurrently_and_preserves_order():
    barrier = threading.Barrier(4, timeout=10)
    assert map_in_threads(lambda n: (barrier.wait(), n * n)[1], range(8), thread_count=4) == [
        n * n for n in range(8)
    ]


def test_map_raises_error_of_first_item_even_if_it_fails_last():
    second_failed = threading.Event()

    def fail(index):
        if index:
            second_failed.set()
        else:
            second_failed.wait(10)
        raise KeyError(index)

    with pytest.raises(KeyError) as caught:
        map_in_threads(fail, range(2), thread_count=2)
    assert caught.value.args == (0,)


def test_error_cancels_and_awaits_other_threads():
    results, caller = [], threading.current_thread()

    def work(cancelled):
        if threading.current_thread() is caller:
            raise KeyError
        results.append(cancelled.wait(10))

    with pytest.raises(KeyError):
        run_in_threads(work, 3)
    assert results == [True, True]
