"""Cut an output into blocks, the units that are read, stored and sent to a cluster, and run them on this machine."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from patchsweep.errors import ArgumentError
from patchsweep.geometry import Region, Shape, shrunk

_ENOUGH_PIXELS, _MOST_PIXELS = 1 << 21, 1 << 24
_LITTLE_WASTE, _FEW_BLOCKS = 0.06, 4
_DECODING = 0.03  # a pixel's time to decode, against its time to compute
Advance = Callable[[int], None]  # takes the pixels that were just done
Progress = Callable[[int, int], None]  # pixels done, pixels in all


def _takes_two_numbers(function: Progress) -> bool:
    try:
        inspect.signature(function).bind(0, 0)
    except TypeError:  # also for what can't be called
        return False
    except ValueError:  # a built-in function may have no signature
        pass
    return True


def counter(progress: Progress | None, total: int, done: int = 0) -> Advance:
    """Adds up the pixels that are done, for `progress`."""
    if progress and not _takes_two_numbers(progress):
        given = getattr(progress, "__qualname__", repr(progress))
        raise ArgumentError(
            f"progress={given} must be a function of (pixels done, pixels in all); for a tqdm bar, pass"
            " lambda done, total: bar.update(done - bar.n)"
        )

    def advance(pixels: int) -> None:
        nonlocal done
        if progress:
            progress(min(done := done + pixels, total), total)

    return advance


@dataclass(frozen=True)
class Cut:
    """An output of `size` in blocks. Those on their way in and out take `reserved` bytes of the budget."""

    size: Shape
    block: Shape
    reserved: int = 0

    def __len__(self) -> int:
        return math.prod(shrunk(self.size, self.block))

    @property
    def repeats(self) -> int:
        """To plan for. Past a few blocks the plan, and so the peak of memory, is the same at any size."""
        return min(len(self), _FEW_BLOCKS)

    def __iter__(self) -> Iterator[Region]:
        return Region.of(self.size).tiles(self.block)


def choose_block(size: Shape, halo: Shape, chunk: Shape, unit: Shape, most: float, is_sparse: bool) -> Shape:
    """Whole `unit`s of at most so many pixels. It grows along the axis that saves the most halo and decoding."""
    most, enough = min(most, _MOST_PIXELS), _MOST_PIXELS if is_sparse else _ENOUGH_PIXELS

    def waste(block: Shape) -> float:
        axes = [*zip(block, halo, chunk, size, strict=True)]
        computed = math.prod(1 + extra / side for side, extra, _, _ in axes)
        decoded = math.prod(min(side + extra + stored - 1, whole) / side for side, extra, stored, whole in axes)
        return computed - 1 + _DECODING * (decoded - 1)

    if math.prod(size) <= min(most, 2 * enough):
        return size
    block = tuple(map(min, unit, size))
    while math.prod(block) < enough or waste(block) > _LITTLE_WASTE:
        grown = ((*block[:n], min(2 * block[n], size[n]), *block[n + 1 :]) for n in reversed(range(len(size))))
        if not (fitting := [each for each in grown if math.prod(block) < math.prod(each) <= most]):
            break
        block = min(fitting, key=lambda each: (waste(each), max(each)))
    return block


@dataclass(frozen=True)
class Work:
    """What to do for each block. The first two also get the sweeper, or what holds it, which serves every image."""

    read: Callable[[Any, Region], Any]
    compute: Callable[[Any, Region, Any, Advance], Any]
    write: Callable[[Region, Any], None]
    reads_anywhere: bool = True  # and not only in this process
    writes_anywhere: bool = True


class Site:
    """This machine. While a block is computed, the next is read and the last is written."""

    workers = 0

    def run(self, work: Work, shared: Any, blocks: Sequence[Region], advance: Advance) -> None:
        if len(blocks) < 2:
            for block in blocks:
                work.write(block, work.compute(shared, block, work.read(shared, block), advance))
            return
        with ThreadPoolExecutor(1, "patchsweep-read") as reader, ThreadPoolExecutor(1, "patchsweep-write") as writer:
            ahead, behind = reader.submit(work.read, shared, blocks[0]), None
            for number, block in enumerate(blocks, 1):
                pixels = ahead.result()
                ahead = reader.submit(work.read, shared, blocks[number]) if number < len(blocks) else Future()
                result = work.compute(shared, block, pixels, advance)
                if behind:
                    behind.result()
                behind = writer.submit(work.write, block, result)
                del pixels, result
            if behind:
                behind.result()
