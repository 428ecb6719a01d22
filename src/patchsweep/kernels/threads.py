"""Run a kernel that releases the GIL on several threads at once."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np


@functools.cache
def _pool(workers: int, process: int) -> ThreadPoolExecutor:
    """A forked child has another process number, and so gets threads of its own."""
    return ThreadPoolExecutor(workers, "patchsweep")


def share(work: Callable[[int, int], None], threads: int) -> None:
    """Call `work(thread, counter)` on each thread. The threads take tickets for tasks from the counter's address."""
    counter = np.zeros(1, np.int64)
    address = counter.ctypes.data
    others = [_pool(threads - 1, os.getpid()).submit(work, thread, address) for thread in range(1, threads)]
    try:
        work(0, address)
        wait(others)
    except BaseException:
        counter[0] = 1 << 62
        wait(others)  # the kernels hold bare addresses, so their buffers must outlive them
        raise
    for other in others:
        other.result()
