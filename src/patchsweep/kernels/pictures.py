"""Resize, flip and normalise an interleaved RGB picture into its padded planes of a batch, in one pass."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from patchsweep.kernels.codelet import call, codelet, fence, kernel
from patchsweep.kernels.elements import Elements, filled, load_floats
from patchsweep.kernels.vector import VECTOR_BYTES, Emitter, Int, Variable, Vector

_UNROLLED_TAPS = 4


@codelet
def _resize_row(
    emit: Emitter, row: Int, starts: Int, weights: Int, taps: Int, width: Int, out: Int, pitch: Int, *, unrolled: int
) -> None:
    """From interleaved float32 to three planes, four pixels at a time. Each pixel is one vector with a spare lane."""

    def weighted_sum(pixel: Int) -> Vector:
        first, own = row + starts.entry(pixel) * 12, weights + pixel * taps * 4
        total = Variable(filled(emit, "float32", 4, 0.0))
        with nullcontext() if unrolled else emit.loop(taps) as counter:
            numbers: Any = range(unrolled) or [counter]
            for tap in numbers:
                weight = (own + tap * 4).broadcast().shuffle([0] * 4)
                total.value = load_floats(first + tap * 12, "float32", 4).fma(weight, total.value)
        return total.value

    with emit.loop(width, 4) as x:
        totals = [weighted_sum(x + number) for number in range(4)]
        low, high = (totals[at].shuffle([*range(8)], totals[at + 1]) for at in (0, 2))
        for channel in range(3):
            Elements(out + pitch * channel, "float32").store(x, low.shuffle([*range(channel, 16, 4)], high))


@codelet
def _stream(emit: Emitter, source: Int, target: Int, size: Int) -> None:
    """Copy so many bytes past the caches, which a batch would overflow, so that none is read before it is written."""
    head = (target * -1) & (VECTOR_BYTES - 1)
    head = (head < size).choose(head, size)
    tail = size - ((size - head) & (VECTOR_BYTES - 1))
    with emit.loop(tail - head, VECTOR_BYTES) as step:
        (target + head + step).stream((source + head + step).load())
    for start, stop in ((emit.integer(0), head), (tail, size)):
        with emit.loop((stop - start) >> 2) as index:
            Elements(target + start, "float32").store(index, Elements(source + start, "float32").load(index, [0]))


def routines(x_taps: int) -> tuple[int, int]:
    return _resize_row(unrolled=x_taps * (x_taps <= _UNROLLED_TAPS)), _stream()


@kernel
def place_picture(
    picture: Any, y_starts: Any, y_weights: Any, x_starts: Any, x_weights: Any, height: int, width: int,
    order: Any, gains: Any, shifts: Any, out: Any, resize_row: int, stream: int,
) -> None:  # fmt: skip
    """`picture` is (y, x * 3). Output `i` weighs the pixels from `starts[i]` on. The tables come in fours of rows.

    Plane `c` of `out` gets channel `order[c]`, times its gain plus its shift, and zeros past `height` and `width`.
    """
    taps, done, floats = y_weights.shape[1], 0, np.zeros(picture.shape[1] + 1, np.float32)
    rows, line = np.empty((taps, 3, len(x_starts)), np.float32), np.zeros(out.shape[2], np.float32)
    tables = x_starts.ctypes.data, x_weights.ctypes.data, x_weights.shape[1], width
    for y in range(height):
        for source in range(max(done, y_starts[y]), y_starts[y] + taps):
            for at, value in enumerate(picture[source]):
                floats[at] = value
            call(resize_row, (floats.ctypes.data, *tables, rows[source % taps].ctypes.data, rows.strides[1]))
        done = y_starts[y] + taps
        for plane in range(3):
            shift = shifts[plane]
            for tap in range(taps):
                row, weight = rows[(y_starts[y] + tap) % taps, order[plane]], y_weights[y, tap] * gains[plane]
                for x in range(width):
                    line[x] = (line[x] if tap else shift) + weight * row[x]
            call(stream, (line.ctypes.data, out[plane, y].ctypes.data, 4 * len(line)))
    out[:, height:] = 0
    fence()
