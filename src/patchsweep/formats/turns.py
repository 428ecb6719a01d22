"""Flips and transposes of the spatial axes, as an EXIF orientation or a NIfTI affine asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.lazy import Array

Value = TypeVar("Value")
TRANSPOSING = (5, 6, 7, 8)  # of the EXIF orientations
_DIRECTIONS = ("LR", "PA", "IS")  # towards which NIfTI's x, y and z fall and rise


def axis_codes(affine: np.ndarray) -> str:
    """The anatomical direction in which each of a NIfTI file's x, y and z runs, as nibabel's `aff2axcodes` names it.

    >>> axis_codes(np.diag([-1, 1, 2, 1]))
    'LAS'
    """
    cosines = np.nan_to_num(affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0).clip(min=1e-30))
    free, codes = abs(cosines), [""] * 3
    for _ in range(3):
        world, axis = np.unravel_index(free.argmax(), free.shape)
        codes[axis] = _DIRECTIONS[world][int(cosines[world, axis] >= 0)]
        free[world], free[:, axis] = -1, -1
    return "".join(codes)


@dataclass(frozen=True)
class Turn:
    """After a turn, spatial axis `i` is the former axis `order[i]`, reversed if `flips[i]`."""

    order: tuple[int, ...]
    flips: tuple[bool, ...]

    @classmethod
    def none(cls, rank: int) -> Self:
        return cls(tuple(range(rank)), (False,) * rank)

    @classmethod
    def upright(cls, orientation: int, rank: int) -> Self:
        """The turn from stored pixels to the picture that an EXIF or TIFF orientation asks for."""
        plane = (rank - 1, rank - 2) if orientation in TRANSPOSING else (rank - 2, rank - 1)
        flips = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
        return cls((*range(rank - 2), *plane), (False,) * (rank - 2) + flips)

    @classmethod
    def between(cls, codes: str | None, wanted: str | None, rank: int) -> Self:
        """The turn from some `axis_codes` to others. None is made if either is unknown, or out of a 2D plane."""
        if not codes or not wanted:
            return cls.none(rank)
        own, other = codes[:rank][::-1], wanted[:rank][::-1]
        lines = [next(line for line in _DIRECTIONS if code in line) for code in other]
        order = tuple(axis for line in lines for axis, code in enumerate(own) if code in line)
        if len(order) < rank:
            return cls.none(rank)
        return cls(order, tuple(own[axis] != code for axis, code in zip(order, other, strict=True)))

    def __bool__(self) -> bool:
        return self != self.none(len(self.order))

    @property
    def back(self) -> "Turn":
        order = tuple(map(self.order.index, range(len(self.order))))
        return Turn(order, tuple(self.flips[axis] for axis in order))

    def sizes(self, sizes: Sequence[Value]) -> tuple[Value, ...]:
        """Values for the last axes, in their order after the turn."""
        leading = len(sizes) - len(self.order)
        return (*sizes[:leading], *(sizes[leading + axis] for axis in self.order))

    def of(self, pixels: Array) -> Any:
        """A view of an array whose last axes are turned."""
        if not self:
            return pixels
        pixels = lazy.arranged(pixels, self.sizes(range(pixels.ndim)))
        flipped = [axis for axis, flip in enumerate(self.flips, -len(self.flips)) if flip]
        return lazy.picked(pixels, {axis: range(pixels.shape[axis])[::-1] for axis in flipped})

    def points(self, points: np.ndarray, ends: Sequence[float]) -> np.ndarray:
        """Where (N, rank) coordinates go. A flip takes `p` to `end - p`, with `ends` given before the turn."""
        moved = points[:, self.order]
        return np.where(self.flips, np.subtract(self.sizes(ends), moved), moved)

    def first_back(self, size: Sequence[int], first: Sequence[int], stride: Sequence[int], count: Sequence[int]) -> Any:
        """Of a grid of pixels on the turned image of `size`, the pixel that comes first before the turn."""
        last = np.add(first, np.multiply(np.subtract(count, 1), stride))
        corner = np.where(self.flips, last, first)
        return tuple(self.back.points(corner[None], np.subtract(size, 1).tolist())[0].tolist())
