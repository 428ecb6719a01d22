"""Resize, flip and normalise an interleaved RGB picture into its padded planes of a batch, in one pass."""

from typing import Any

import numpy as np

from patchsweep.kernels.codelet import helper, kernel

_U = np.uint64  # so that Numba does not look for negative indices


@helper
def _resize_row(row: Any, starts: Any, weights: Any, out: Any) -> None:
    for x in range(_U(len(starts))):
        red = green = blue = np.float32(0)
        for tap in range(_U(weights.shape[1])):
            at, weight = (starts[x] + tap) * _U(3), weights[x, tap]
            red += weight * np.float32(row[at])
            green += weight * np.float32(row[at + _U(1)])
            blue += weight * np.float32(row[at + _U(2)])
        out[0, x], out[1, x], out[2, x] = red, green, blue


@kernel
def place_picture(
    picture: Any, y_starts: Any, y_weights: Any, x_starts: Any, x_weights: Any, order: Any, gains: Any,
    shifts: Any, out: Any,
) -> None:  # fmt: skip
    """`picture` is (y, x * 3). Output `i` weighs the pixels from `starts[i]` on, which rise along y.

    Plane `c` of `out` gets channel `order[c]`, times its gain plus its shift, and zeros past the picture's size.
    """
    taps, height, width = y_weights.shape[1], len(y_starts), len(x_starts)
    rows, done = np.empty((taps, 3, width), np.float32), 0
    for y in range(height):
        first = int(np.int64(y_starts[y]))
        for source in range(max(done, first), first + taps):
            _resize_row(picture[source], x_starts, x_weights, rows[source % taps])
        done = first + taps
        for plane in range(3):
            line, shift = out[plane, y], shifts[plane]
            for tap in range(taps):
                row, weight = rows[(first + tap) % taps, order[plane]], y_weights[y, tap] * gains[plane]
                for x in range(_U(width)):
                    line[x] = (line[x] if tap else shift) + weight * row[x]
            line[width:] = 0
    out[:, height:] = 0
