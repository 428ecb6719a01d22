"""Forked processes: locks that survive a fork, and sharing work on many small files among forks.

On small files, Python's own work outweighs the libraries'.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
_MOST_PROCESSES, _FEWEST_TASKS, _TASKS_AHEAD = 8, 4, 4
_inherited: list[tuple[Callable[[Any], Any], Sequence[Any]]] = []  # in a forked process


class Lock:
    """A lock that is free in a forked process, where the thread that held it is gone. So is a copy of it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Lock, ()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # this thread forked while it held the lock
            self._lock.release()


_locks = weakref.WeakSet[Lock]()


def _free_locks() -> None:
    for lock in _locks:
        lock._lock = threading.RLock()


def at_fork(**handlers: Callable[[], object]) -> None:
    """As `os.register_at_fork`, on the systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


at_fork(after_in_child=_free_locks)


def wait_for(lock: Any) -> None:
    """Make every fork wait for a re-entrant lock, which guards work that a child could not take up half done."""
    at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class cached_property(Generic[Result]):
    """As in `functools`, without the lock that it takes in Python 3.11, which a fork may leave held for good."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Result:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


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
