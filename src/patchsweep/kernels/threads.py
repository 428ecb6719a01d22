"""Run work on PyTorch's threads, and share its tasks among them."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from patchsweep import forks, origin
from patchsweep.kernels.codelet import helper, pointer, take_ticket

_ROW = 16  # int64 words, so that each thread's counter has cache lines of its own
_parents_threads = 0
_shares: dict[int, Callable[[int], None]] = {}

# parallel_for(begin, end, least for a thread, ranged routine, its arguments) is part of PyTorch's stable C interface.
# Between PyTorch's operators its threads are awake and spinning, so any others would fight them for the cores.
parallel_for = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__).torch_parallel_for
parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]


def planned() -> int:
    """The threads to plan for. A plan decides the order of sums, so a child that runs alone keeps its parent's."""
    return _parents_threads or torch.get_num_threads()


def _keep_to_one() -> None:
    """Run PyTorch on one thread. In a forked process, OpenMP would wait for ever for the threads that are gone."""
    global _parents_threads
    _parents_threads = planned()
    torch.set_num_threads(1)


forks.at_fork(after_in_child=_keep_to_one)
if os.getpid() != origin.PROCESS:  # the fork came between importing the package and its first use
    _keep_to_one()


class Team:
    """Threads with a count of the tasks that each has taken. `address` is for `next_task`."""

    def __init__(self, threads: int) -> None:
        table = np.zeros((threads + 1, _ROW), np.int64)
        table[0, 0], self._taken, self.threads, self.address = threads, table[1:], threads, table.ctypes.data

    def run(self, routine: Any, arguments: int) -> None:
        """Over the threads' numbers. A forked child takes them in turn: OpenMP would wait for threads that are gone."""
        self._taken.fill(0)
        parallel_for(0, self.threads, 1 if os.getpid() == origin.PROCESS else self.threads, routine, arguments)


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
def _run_shares(begin: int, end: int, key: int) -> None:
    for thread in range(begin, end):
        _shares[key](thread)


def share(work: Callable[[int, int], None], threads: int) -> None:
    """Call `work(thread, address of the team)` for each thread. The calls must not wait for each other."""
    team = Team(threads)
    if threads == 1:
        return work(0, team.address)
    # No exception passes through PyTorch's frames. Only Ctrl-C can strike outside the `try`.
    errors: list[BaseException | None] = [KeyboardInterrupt()] * threads

    def attempt(thread: int) -> None:
        try:
            work(thread, team.address)
            errors[thread] = None
        except BaseException as error:
            errors[thread] = error

    _shares[team.address] = attempt
    try:
        team.run(_run_shares, team.address)
    finally:
        del _shares[team.address]
    if any(errors):
        raise next(filter(None, errors))


@helper
def count_done(team: int) -> int:
    """Count one more task as done, and return how many are."""
    return take_ticket(team + (_ROW + 1) * 8) + 1


@helper
def next_task(team: int, thread: int, tasks: int) -> int:
    """A task that no thread has had, or -1. Each thread takes its own stretch in order, then helps the others.

    So a thread keeps to the same part of an image from layer to layer, and finds it in its own cache.
    """
    threads = pointer(team, np.int64)[0]
    for turn in range(threads):
        owner = (thread + turn) % threads
        task = tasks * owner // threads + take_ticket(team + (owner + 1) * _ROW * 8)
        if task < tasks * (owner + 1) // threads:
            return task
    return -1
