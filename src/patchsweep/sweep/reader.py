"""Read regions and patches of one scale of an image, with the part that lies outside it filled in."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError
from patchsweep.geometry import Region, Shape, shrunk, times
from patchsweep.kernels.patches import reflect_index
from patchsweep.preprocess import Convert, Preprocess, box_average

# Patches that start within one square of this many pixels are read together. Each read of a lazy image is costly.
_GROUP_PIXELS = {True: 1 << 14, False: 1 << 18}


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
    """A lazy (C, *S) image, box-averaged by `scale` and then converted. Its coordinates are the small image's.

    `convert` must leave its argument as it is.
    """

    def __init__(self, image: Any, scale: Shape, border: str, convert: Convert | None) -> None:
        self._image, self._scale, self._border, self._convert = image, scale, border, convert
        self._size, self._is_in_memory = shrunk(image.shape[1:], scale), isinstance(image, np.ndarray)

    def _converted(self, stored: np.ndarray) -> np.ndarray:
        pixels = box_average(stored, self._scale)
        if isinstance(self._convert, Preprocess):
            return self._convert(pixels)
        converted = np.asarray(self._convert(pixels)) if self._convert else pixels
        if converted.shape != pixels.shape:
            raise ArgumentError(f"preprocess must keep the shape {pixels.shape}, but returned {converted.shape}")
        return converted

    def region(self, region: Region) -> np.ndarray:
        """(C, *size). A halo comes from the real neighbours."""
        spans = zip(region.start, region.stop, self._size, strict=True)
        indices = [BORDERS[self._border](np.arange(start, stop), size) for start, stop, size in spans]
        box = Region.around(indices)
        pixels = self._converted(np.asarray(self._image[box.scaled(self._scale).index]))
        for axis, index in enumerate(indices):
            if (box.start[axis], box.stop[axis]) != (region.start[axis], region.stop[axis]):
                pixels = pixels.take(index - box.start[axis], axis + 1)
                if self._border == "constant":
                    np.moveaxis(pixels, axis + 1, 0)[index != np.arange(region.start[axis], region.stop[axis])] = 0
        return pixels

    def patches(self, corners: np.ndarray, size: Shape) -> np.ndarray:
        """(C, N, *size) from an (N, rank) array of first pixels."""
        if np.prod(np.ptp(corners, axis=0) + size) <= len(corners) * math.prod(size):
            return self._from_one_region(corners, size)
        starts, stored = corners * self._scale, times(size, self._scale)
        inside = ((starts >= 0) & (starts + stored <= self._image.shape[1:])).all(1) & self._is_in_memory
        groups, parts = [np.flatnonzero(inside)], []
        if inside.any():  # these are converted together, end to end
            pixels = _windows(self._image, starts[inside], stored)
            parts.append(
                self._converted(pixels.reshape(len(pixels), -1, *stored[1:])).reshape(-1, len(groups[0]), *size)
            )
        if inside.all():
            return parts[0]
        others, side = np.flatnonzero(~inside), round(_GROUP_PIXELS[self._is_in_memory] ** (1 / len(size)))
        cells = np.ravel_multi_index((corners[others].clip(0) // side).T, np.array(self._size) // side + 1, "clip")
        order = cells.argsort(kind="stable")
        neighbours = np.split(others[order], np.flatnonzero(np.diff(cells[order])) + 1)
        parts += [self._from_one_region(corners[group], size) for group in neighbours]
        return np.concatenate(parts, 1)[:, np.concatenate([*groups, *neighbours]).argsort()]

    def _from_one_region(self, corners: np.ndarray, size: Shape) -> np.ndarray:
        around = Region(tuple(corners.min(0).tolist()), tuple((corners.max(0) + size).tolist()))
        return _windows(self.region(around), corners - around.start, size)


def _windows(pixels: np.ndarray, corners: np.ndarray, size: Shape) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(pixels, size, tuple(range(1, len(size) + 1)))[:, *corners.T]
