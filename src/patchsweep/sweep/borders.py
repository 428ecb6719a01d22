"""Read a region of an image, with the part that lies outside it filled in."""

from collections.abc import Callable
from typing import Any

import numpy as np

from patchsweep.geometry import Region, minus
from patchsweep.kernels.patches import reflect_index


def _symmetric(index: np.ndarray, size: int) -> np.ndarray:
    return np.minimum(index % (2 * size), 2 * size - 1 - index % (2 * size))


# Named as in np.pad. Each maps any index to one inside the image; "constant" then zeroes what was outside.
BORDERS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "reflect": reflect_index.py_func,
    "symmetric": _symmetric,
    "edge": lambda index, size: index.clip(0, size - 1),
    "constant": lambda index, size: index.clip(0, size - 1),
}


def read_region(image: Any, region: Region, border: str, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Read one box of a lazy (C, *S) image, `convert` it and extend it. A halo comes from the real neighbours."""
    whole = Region.of(image.shape[1:])
    indices = [
        BORDERS[border](np.arange(*axis), size)
        for *axis, size in zip(region.start, region.stop, whole.stop, strict=True)
    ]
    box = Region(tuple(int(index.min()) for index in indices), tuple(int(index.max()) + 1 for index in indices))
    pixels = convert(np.asarray(image[box.index]))
    if border == "constant":
        return np.pad(pixels, [(0, 0), *zip(minus(box.start, region.start), minus(region.stop, box.stop), strict=True)])
    for axis, index in enumerate(indices):
        if (box.start[axis], box.stop[axis]) != (region.start[axis], region.stop[axis]):
            pixels = pixels.take(index - box.start[axis], axis + 1)
    return pixels
