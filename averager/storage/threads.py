"""The library's only thread pool.

Threads are daemons. `ThreadPoolExecutor` joins its threads at exit, so one stalled request would
make Ctrl-C wait for the timeout.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

_REMOTE_THREAD_COUNT = 32
_GRACE_SECONDS = 0.3


def count_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_thread[R](function: Callable[[], R]) -> Future[R]:
    """Call `function` on a new thread."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="averager", daemon=True).start()
    return future


def run_in_threads(work: Callable[[threading.Event], None], thread_count: int) -> None:
    """Call `work` once on each of `thread_count` threads, including the calling thread.

    `work` receives an event that is set once any call has raised, and should then return. The first
    exception is re-raised when all calls have ended. After Ctrl-C, stalled calls are left behind.
    """
    cancelled = threading.Event()
    errors: list[BaseException] = []
    interrupts: list[BaseException] = []

    def run() -> None:
        try:
            work(cancelled)
        except BaseException as error:
            (errors if isinstance(error, Exception) else interrupts).append(error)
            cancelled.set()

    workers = [threading.Thread(target=run, name="averager", daemon=True) for _ in range(thread_count - 1)]
    try:
        for worker in workers:
            worker.start()
        run()
        for worker in workers:
            while worker.is_alive() and not interrupts:
                worker.join(_GRACE_SECONDS)
    except BaseException as error:
        interrupts.append(error)
        cancelled.set()
    for worker in filter(threading.Thread.is_alive, workers):
        worker.join(_GRACE_SECONDS / len(workers))
    if interrupts or errors:
        raise (interrupts or errors)[0]


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], *, thread_count: int = 1, remote: bool = False
) -> list[R]:
    """Return `function(item)` for each item, in order, or raise the error of the first item that fails.

    Args:
        function: Must be thread-safe.
        items: The arguments.
        thread_count: The maximum number of concurrent calls.
        remote: Whether the calls wait for a network. If so, up to 32 run concurrently.
    """
    thread_count = min(_REMOTE_THREAD_COUNT if remote else thread_count, len(items))
    if thread_count < 2:
        return [function(item) for item in items]
    indices, lock = iter(range(len(items))), threading.Lock()
    results: dict[int, R] = {}
    errors: dict[int, Exception] = {}

    def work(cancelled: threading.Event) -> None:
        while not errors and not cancelled.is_set():
            with lock:
                index = next(indices, None)
            if index is None:
                return
            try:
                results[index] = function(items[index])
            except Exception as error:
                errors[index] = error

    run_in_threads(work, thread_count)
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]
