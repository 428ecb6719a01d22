"""Run a kernel that releases the GIL on several threads at once, and share its tasks among them."""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import torch

from patchsweep.kernels.codelet import helper, pointer, take_ticket

_ROW = 16  # int64 words, so that each thread's counter has cache lines of its own

# parallel_for(begin, end, least for a thread, ranged codelet, its arguments) is part of PyTorch's stable C interface.
# Between PyTorch's operators its threads are awake and spinning, so any others would fight them for the cores.
parallel_for = ctypes.CDLL("torch_cpu.dll" if os.name == "nt" else torch._C.__file__).torch_parallel_for
parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]


@functools.cache
def worker(thread: int | str, process: int) -> ThreadPoolExecutor:
    """Each name keeps its thread, and so its cache. A forked child is another process, and gets threads anew."""
    return ThreadPoolExecutor(1, f"patchsweep-{thread}")


def share(work: Callable[[int, int], None], threads: int) -> None:
    """Call `work(thread, team)` on each thread. `team` is for `next_task`."""
    team = np.zeros((threads + 1, _ROW), np.int64)
    team[0, 0], address = threads, team.ctypes.data
    if threads == 1:
        return work(0, address)
    others = [worker(thread, os.getpid()).submit(work, thread, address) for thread in range(1, threads)]
    try:
        work(0, address)
        for other in others:
            other.result()
    except BaseException:
        team[1:, 0] = 1 << 60
        wait(others)  # the kernels hold bare addresses, so their buffers must outlive them
        raise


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
