"""Share many small images among forked processes. On those, Python's work on the files outweighs the network's."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from patchsweep import devices
from patchsweep.formats.images import Image
from patchsweep.kernels import threads
from patchsweep.memory import DEFAULT_MEMORY
from patchsweep.sweep.sweeper import Sweeper

_FEWEST_IMAGES, _MOST_VALUES, _AT_A_TIME, _OWN_BYTES = 32, 1 << 20, 4, 10**8
_inherited: list[Callable[[Path], Any]] = []  # the work, in a forked process


class _TooLarge(Exception):
    """For a process that shares the memory budget with others."""


def leave_to_parent_if_large(images: Sequence[Image]) -> None:
    if _inherited and sum(image.pixels.size for image in images) > _MOST_VALUES:
        raise _TooLarge


def count_for(sweeper: Sweeper, memory: int | None) -> int:
    """How many may run a sweeper that has done an image. A budget that the user set is left to one process."""
    is_safe = sys.platform == "linux" and sweeper.device == devices.CPU and not multiprocessing.current_process().daemon
    return (
        min(threads.planned(), DEFAULT_MEMORY // (2 * sweeper.held_bytes + _OWN_BYTES)) if is_safe and not memory else 1
    )


def _start(work: Callable[[Path], Any]) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    _inherited.append(work)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threads.keep_to_one()
    threading.Thread(target=end_with_parent, daemon=True).start()


def _attempt(source: Path) -> list[tuple[Path, Any]]:
    try:
        return [(source, _inherited[0](source))]
    except _TooLarge:
        return []


def results(work: Callable[[Path], Any], sources: Sequence[Path], processes: int) -> Iterator[tuple[Path, Any]]:
    """Of those that were done. Large images are left out, and so is the rest if a process is killed."""
    if processes < 2 or len(sources) < _FEWEST_IMAGES:
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work,))
    try:
        with contextlib.suppress(BrokenProcessPool):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the other threads are idle
                found = pool.map(_attempt, sources, chunksize=_AT_A_TIME)
            for each in found:
                yield from each
    finally:
        pool.shutdown(cancel_futures=True)
