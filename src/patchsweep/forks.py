"""Share work on many small files among forked processes. On those, Python's own work outweighs the libraries'."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_PROCESSES, _FEWEST_TASKS, _TASKS_AHEAD = 8, 4, 4
_inherited: list[tuple[Callable[[Any], Any], Sequence[Any]]] = []  # in a forked process


def are_safe() -> bool:
    return sys.platform == "linux" and not multiprocessing.current_process().daemon and not _inherited


def is_child() -> bool:
    return bool(_inherited)


def _start(work: Callable[[Any], Any], items: Sequence[Any]) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _inherited.append((work, items))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def _do(first: int, count: int) -> list[Any]:
    work, items = _inherited[0]
    return [*map(work, items[first : first + count])]


def results(work: Callable[[Item], Result], items: Sequence[Item], at_a_time: int, processes: int) -> Iterator[Result]:
    """For the first items, in order: none if forking would not pay, and not the rest once a process is killed."""
    if processes < 2 or len(items) < _FEWEST_TASKS * at_a_time or not are_safe():
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work, items))
    tasks = (pool.submit(_do, first, at_a_time) for first in range(0, len(items), at_a_time))
    try:
        with contextlib.suppress(BrokenProcessPool):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the other threads are idle
                pending: deque[Future[list[Result]]] = deque(itertools.islice(tasks, _TASKS_AHEAD * processes))
            while pending:
                yield from pending.popleft().result()
                pending.extend(itertools.islice(tasks, 1))
    finally:
        pool.shutdown(cancel_futures=True)


def each(work: Callable[[Item], Result], items: Sequence[Item], at_a_time: int = 64) -> Iterator[Result]:
    """As `map`, for work that needs no PyTorch and changes nothing."""
    done, processes = 0, min(len(os.sched_getaffinity(0)), _MOST_PROCESSES) if are_safe() else 1
    for result in results(work, items, at_a_time, processes):
        done += 1
        yield result
    yield from map(work, items[done:])
