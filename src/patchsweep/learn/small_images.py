"""Which images forked processes may sweep, and how many of those may share the memory budget."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from patchsweep import devices, forks
from patchsweep.formats.images import Image
from patchsweep.kernels import threads
from patchsweep.memory import DEFAULT_MEMORY
from patchsweep.sweep.sweeper import Sweeper

AT_A_TIME, _MOST_VALUES, _OWN_BYTES = 8, 1 << 20, 10**8


class TooLarge(Exception):
    """For a process that shares the memory budget with others."""


def leave_to_parent_if_large(images: Sequence[Image]) -> None:
    if forks.is_child() and sum(image.pixels.size for image in images) > _MOST_VALUES:
        raise TooLarge


def processes_for(sweeper: Sweeper, memory: int | None) -> int:
    """How many may run a sweeper that has done an image. A budget that the user set is left to one process."""
    if memory or sweeper.device != devices.CPU:
        return 1
    return min(threads.planned(), DEFAULT_MEMORY // (2 * sweeper.held_bytes + _OWN_BYTES))


def results(
    work: Callable[[Path], Any], sources: Sequence[Path], processes: int, foresee: Callable[[Sequence[Path]], None]
) -> Iterator[tuple[Path, Any]]:
    """Of those that were done. Large images are left out, and so is the rest if a process is killed."""

    def attempt(group: Sequence[Path]) -> list[tuple[Path, Any]]:
        done = []
        foresee(group)
        for source in group:
            with contextlib.suppress(TooLarge):
                done.append((source, work(source)))
        return done

    groups = [sources[first : first + AT_A_TIME] for first in range(0, len(sources), AT_A_TIME)]
    return itertools.chain.from_iterable(forks.results(attempt, groups, 1, processes))
