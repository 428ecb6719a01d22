"""Regions and tiles. Regions are half-open and count from 0."""

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, whole_number

Shape = tuple[int, ...]
_LONGEST = 1 << 40


def per_axis(name: str, value: Any, rank: int) -> Shape:
    """Turn argument `name`, one size or a size for each axis, into a tuple."""
    if type(value) is int and 0 < value <= _LONGEST:
        return (value,) * rank
    sizes = tuple(value) if np.ndim(value) else (value,) * rank
    if len(sizes) != rank:
        raise ArgumentError(f"{name}={value!r} has {len(sizes)} sizes, but the image has {rank} spatial axes")
    if max(sizes := tuple(whole_number(name, size) for size in sizes)) > _LONGEST:
        raise ArgumentError(f"{name}={value!r} is past the limit of {_LONGEST:,}")
    return sizes


def patch_shape(patch: Any, rank: int) -> Shape:
    """A patch has as many axes as it has sizes. One size alone is for `rank` of them."""
    return per_axis("patch", patch, np.size(patch) if np.ndim(patch) else rank)


def dense_strides(shape: Sequence[int], last: int | None = None) -> Shape:
    """In elements and row-major, except that the axis `last` varies fastest."""
    inward = [*range(len(shape))]
    if last is not None:
        inward.append(inward.pop(last))
    return tuple(math.prod([shape[a] for a in inward[inward.index(axis) + 1 :]]) for axis in range(len(shape)))


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def plus(first: Sequence[int], second: Sequence[int]) -> Shape:
    return tuple(itertools.starmap(operator.add, zip(first, second, strict=True)))


def minus(first: Sequence[int], second: Sequence[int]) -> Shape:
    return tuple(itertools.starmap(operator.sub, zip(first, second, strict=True)))


def times(first: Sequence[int], second: Sequence[int]) -> Shape:
    return tuple(itertools.starmap(operator.mul, zip(first, second, strict=True)))


def square_block(size: Shape, pixels: float) -> Shape:
    """A block of at most so many pixels, as square as `size` allows, that divides it evenly."""
    block = list(size)
    for rank, axis in zip(range(len(size), 0, -1), np.argsort(size), strict=True):
        block[axis] = ceil_div(size[axis], ceil_div(size[axis], max(int(pixels ** (1 / rank)), 1)))
        pixels /= block[axis]
    return tuple(block)


def every(stride: Sequence[int]) -> tuple[Any, ...]:
    """Selects the pixels 0, stride, 2 * stride and so on from the trailing axes of an array."""
    return (..., *(slice(None, None, step) for step in stride))


def shrunk(size: Sequence[int], step: Sequence[int]) -> Shape:
    """How many steps cover each axis."""
    return tuple(ceil_div(a, b) for a, b in zip(size, step, strict=True))


def show_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Region:
    """The box of pixels from `start` up to, but not including, `stop`. Mixing ranks raises ValueError."""

    start: Shape
    stop: Shape

    @classmethod
    def of(cls, shape: Sequence[int], at: Sequence[int] | None = None) -> Self:
        return cls((0,) * len(shape), tuple(shape)) if at is None else cls(tuple(at), plus(at, shape))

    @classmethod
    def around(cls, indices: Sequence[np.ndarray]) -> Self:
        """The smallest region that holds these indices of each axis."""
        return cls(tuple(int(each.min()) for each in indices), tuple(int(each.max()) + 1 for each in indices))

    @classmethod
    def holding(cls, mask: np.ndarray, at: Sequence[int]) -> Self | None:
        """The smallest region that holds the true pixels of a mask whose first pixel is `at`, if there are any."""
        axes = set(range(mask.ndim))
        if not mask.any():
            return None
        return cls.around([np.flatnonzero(mask.any(tuple(axes - {axis}))) + first for axis, first in enumerate(at)])

    @property
    def shape(self) -> Shape:
        return minus(self.stop, self.start)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def index(self) -> tuple[Any, ...]:
        """Selects the region from the trailing axes of an array."""
        return (..., *map(slice, self.start, self.stop))

    def relative_to(self, origin: Sequence[int]) -> "Region":
        return Region(minus(self.start, origin), minus(self.stop, origin))

    def intersect(self, other: "Region") -> "Region":
        start = tuple(map(max, zip(self.start, other.start, strict=True)))
        return Region(start, tuple(map(max, start, map(min, self.stop, other.stop))))

    def grow(self, before: Sequence[int], after: Sequence[int]) -> "Region":
        return Region(minus(self.start, before), plus(self.stop, after))

    def scaled(self, scale: Shape) -> "Region":
        """The pixels that this region of a box-averaged image was made from."""
        return Region(times(self.start, scale), times(self.stop, scale))

    def covered_by(self, cell: Shape) -> "Region":
        """The numbers of the cells of this size that the region touches."""
        return Region(tuple(a // b for a, b in zip(self.start, cell, strict=True)), shrunk(self.stop, cell))

    def thinned(self, stride: Shape) -> "Region":
        """The numbers of those of the pixels 0, stride, 2 * stride and so on that lie in this region."""
        return Region(shrunk(self.start, stride), shrunk(self.stop, stride))

    def under_patches(self, patch: Shape) -> "Region":
        """Every pixel that the patches of this region's pixels hold. With patch 4, pixel 10 holds [8, 12)."""
        return self.grow([size // 2 for size in patch], [(size - 1) // 2 for size in patch])

    def tiles(self, tile: Shape, aligned: bool = False) -> Iterator["Region"]:
        """Cover the region once, row by row. The last tile on an axis may be short, as may the first if `aligned`."""
        firsts = [start - start % side * aligned for start, side in zip(self.start, tile, strict=True)]
        starts = (range(*axis) for axis in zip(firsts, self.stop, tile, strict=True))
        for start in itertools.product(*starts):
            yield Region.of(tile, start).intersect(self)

    def after(self, tile: "Region") -> list["Region"]:
        """Boxes that cover the `tiles` which come after this one."""
        starts = ((*tile.start[:axis], stop, *self.start[axis + 1 :]) for axis, stop in enumerate(tile.stop))
        boxes = (Region(start, (*tile.stop[:axis], *self.stop[axis:])) for axis, start in enumerate(starts))
        return [box for box in boxes if box.size][::-1]
