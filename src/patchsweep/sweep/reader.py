"""Read regions and patches of one scale of an image, with the part that lies outside it filled in."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError
from patchsweep.geometry import Region, Shape, ceil_div
from patchsweep.kernels.patches import reflect_index
from patchsweep.preprocess import Convert, Preprocess, box_average


def _symmetric(index: np.ndarray, size: int) -> np.ndarray:
    return np.minimum(index % (2 * size), 2 * size - 1 - index % (2 * size))


# Named as in np.pad. Each maps any index to one inside the image; "constant" then zeroes what was outside.
BORDERS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "reflect": reflect_index.py_func,
    "symmetric": _symmetric,
    "edge": lambda index, size: index.clip(0, size - 1),
    "constant": lambda index, size: index.clip(0, size - 1),
}


class Reader:
    """A lazy (C, *S) image, box-averaged by `scale` and then converted. Its coordinates are the small image's."""

    def __init__(self, image: Any, scale: Shape, border: str, convert: Convert | None) -> None:
        self._image, self._scale, self._border, self._convert = image, scale, border, convert
        self._size = tuple(map(ceil_div, image.shape[1:], scale))

    def _converted(self, stored: np.ndarray) -> np.ndarray:
        pixels = box_average(stored, self._scale)
        if isinstance(self._convert, Preprocess):
            return self._convert(pixels)
        converted = np.asarray(self._convert(pixels.copy())) if self._convert else pixels
        if converted.shape != pixels.shape:
            raise ArgumentError(f"preprocess must keep the shape {pixels.shape}, but returned {converted.shape}")
        return converted

    def region(self, region: Region) -> np.ndarray:
        """(C, *size). A halo comes from the real neighbours."""
        spans = zip(region.start, region.stop, self._size, strict=True)
        indices = [BORDERS[self._border](np.arange(start, stop), size) for start, stop, size in spans]
        box = Region(tuple(int(index.min()) for index in indices), tuple(int(index.max()) + 1 for index in indices))
        pixels = self._converted(np.asarray(self._image[box.scaled(self._scale).index]))
        for axis, index in enumerate(indices):
            if (box.start[axis], box.stop[axis]) != (region.start[axis], region.stop[axis]):
                pixels = pixels.take(index - box.start[axis], axis + 1)
                if self._border == "constant":
                    np.moveaxis(pixels, axis + 1, 0)[index != np.arange(region.start[axis], region.stop[axis])] = 0
        return pixels

    def patches(self, corners: np.ndarray, size: Shape) -> np.ndarray:
        """(C, N, *size) from an (N, rank) array of first pixels."""
        around = Region(tuple(corners.min(0).tolist()), tuple((corners.max(0) + size).tolist()))
        if around.size <= len(corners) * math.prod(size):
            windows = np.lib.stride_tricks.sliding_window_view(
                self.region(around), size, tuple(range(1, len(size) + 1))
            )
            return windows[(slice(None), *(corners - around.start).T)]
        starts, stops = corners * self._scale, (corners + size) * self._scale
        inside = ((starts >= 0) & (stops <= self._image.shape[1:])).all(1)
        parts = [self.region(Region.of(size, corner))[:, None] for corner in corners[~inside].tolist()]
        if inside.any():  # these are converted together, end to end
            boxes = zip(starts[inside].tolist(), stops[inside].tolist(), strict=True)
            stored = np.concatenate([np.asarray(self._image[(..., *map(slice, *box))]) for box in boxes], 1)
            parts.append(self._converted(stored).reshape(-1, int(inside.sum()), *size))
        if inside.all():
            return parts[0]
        return np.concatenate(parts, 1)[:, np.argsort(np.argsort(inside, kind="stable"))]
