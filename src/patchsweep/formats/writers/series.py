"""An image with its time points, in the one form that all writers take, and its pyramid."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.images import Image
from patchsweep.formats.lazy import Array
from patchsweep.formats.pieces import Pieces
from patchsweep.formats.turns import Turn
from patchsweep.geometry import Region, Shape, shrunk, times

_LEVEL_IN_MEMORY = 1 << 23


def as_stored(image: Image) -> Image:
    """An upright result, turned back onto its source's stored pixels, where napari, ImageJ and GDAL expect it."""
    back = Turn.upright(image.orientation, image.rank).back
    turned = image.turned(back)
    if not back or not image.finer or not turned.finer:
        return turned
    # With a stride, a flip makes the last pixel that was kept the first.
    shift = np.subtract(turned.finer.first, back.sizes(image.finer.first)) / turned.finer.step
    return replace(turned, placement=turned.placement.resampled((1,) * image.rank, shift.tolist()))


@dataclass(frozen=True)
class Series:
    pixels: Array  # (T, C, z, y, x)
    image: Image  # the first time point, for its metadata
    scratch: Path | None

    @classmethod
    def of(cls, frames: Sequence[Image], scratch: Path | None) -> Self:
        order = (0, 1, 2, 3) if frames[0].rank == 3 else (0, None, 1, 2)
        if frames[1:]:
            return cls(lazy.stacked([lazy.arranged(each.pixels, order) for each in frames], 0), frames[0], scratch)
        return cls(lazy.arranged(frames[0].pixels, (None, *order)), frames[0], scratch)

    @property
    def is_rgb(self) -> bool:
        return self.pixels.shape[1] == 3 and self.pixels.dtype == np.uint8

    @property
    def axes(self) -> str:
        """Those of TCZYX that it really has."""
        return "T" * (self.pixels.shape[0] > 1) + "C" * (self.pixels.shape[1] > 1) + "ZYX"[-self.image.rank :]

    def shape(self, axes: str) -> Shape:
        return tuple(self.pixels.shape["TCZYX".index(axis.replace("S", "C"))] for axis in axes)

    def rows(self, order: str = "TCZYX") -> Iterator[np.ndarray]:
        """Bands of whole rows that together are the array with its axes in this order, row-major."""
        pixels = lazy.arranged(self.pixels, [*map("TCZYX".index, order)])
        row = (*[1] * order.index("X"), *pixels.shape[order.index("X") :])
        bands = Region.of(pixels.shape).tiles(lazy.reading_block(pixels.shape, row, row))
        return lazy.ahead(lambda band: np.ascontiguousarray(pixels[band.index]), bands)

    def halvings(self, longest: int, in_depth: bool = False) -> list[Shape]:
        """How z, y and x shrink from each level to the next, until no side is past `longest`. Coarse axes wait."""
        size, found = self.pixels.shape[2:], []
        spacing = np.array(self.image.spacing or (1,) * 3) if in_depth else np.array([np.inf, 1, 1])
        while max(size[0 if in_depth else 1 :]) > longest:
            spacing = np.where(np.greater(size, 1) | (not in_depth), spacing, np.inf)
            found.append(tuple((1 + (spacing < 2 * spacing.min())).tolist()))
            size, spacing = shrunk(size, found[-1]), spacing * found[-1]
        return found

    def levels(self, halvings: Sequence[Shape]) -> Iterator[tuple[Self, Shape]]:
        """Itself and each coarser level, with its step. A pixel is one from near the middle of those that it covers."""
        pixels, step = self.pixels, tuple([1] * 3)
        yield self, step
        for halving in halvings:
            picks = {}
            for axis in (axis for axis in range(-3, 0) if halving[axis] == 2):
                size, odd = pixels.shape[axis], step[axis].bit_length() % 2 == 0  # in turns, so that none drifts
                picks[axis] = np.arange(odd, size + odd, 2).clip(max=size - 1)
            pixels, step = self._kept(lazy.picked(lazy.as_lazy(pixels), picks)), times(step, halving)
            yield type(self)(pixels, self.image, self.scratch), step

    def _kept(self, pixels: lazy.Lazy) -> Array:
        if pixels.nbytes <= _LEVEL_IN_MEMORY or not self.scratch:
            return pixels[...]
        self.scratch.mkdir(parents=True, exist_ok=True)
        block = lazy.reading_block(pixels.shape, (1, 1, 1, 256, 1024))
        pieces = Pieces(Path(tempfile.mkdtemp(dir=self.scratch)) / "level", pixels.shape, pixels.dtype, block)
        lazy.copy(pixels, Region.of(pixels.shape).tiles(block), pieces.put)
        return pieces.array()
