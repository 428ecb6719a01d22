"""Cut flipped and transposed windows out of images, a batch at a time."""

from typing import Any

import numba
import numpy as np

from patchsweep.kernels.codelet import helper, kernel, pointer


@helper
def reflect_index(index: int, size: int) -> int:
    return size - 1 - abs(index % max(2 * size - 2, 1) - (size - 1))


@kernel
def cut_windows(
    images: Any, like: Any, chosen: Any, corners: Any, axes: Any, signs: Any, reflect: bool, out: Any
) -> None:
    """Fill `out`, (B, C, z, y, x). Axis `a` of window `b` runs from its corner along `axes[b, a]` by `signs[b, a]`.

    Each row of `images` is the address and the (z, y, x) size of a contiguous (C, z, y, x) array with the dtype of
    `like`. Outside an image, a window holds its reflection, or else -1.
    """
    _, channels, depth, height, width = out.shape
    offsets = np.empty((3, max(depth, height, width)), np.int64)
    for item in range(len(out)):
        image = images[chosen[item]]
        strides = (image[2] * image[3], image[3], numba.int64(1))
        for axis in range(3):
            along = axes[item, axis]
            for step in range(out.shape[axis + 2]):
                index, size = corners[item, along] + step * signs[item, axis], image[along + 1]
                if 0 <= index < size:
                    offsets[axis, step] = index * strides[along]
                else:
                    offsets[axis, step] = reflect_index(index, size) * strides[along] if reflect else -(1 << 60)
        pixels = pointer(image[0], like)
        for channel in range(channels):
            for z in range(depth):
                for y in range(height):
                    start = channel * image[1] * strides[0] + offsets[0, z] + offsets[1, y]
                    for x in range(width):
                        offset = start + offsets[2, x]
                        out[item, channel, z, y, x] = pixels[offset] if offset >= 0 else -1
