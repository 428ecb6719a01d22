"""Sum each channel of whole maps, for global pooling and for instance and group norm."""

import functools
import math
from typing import Any

import numpy as np

from patchsweep.geometry import ceil_div, round_up, times
from patchsweep.kernels.codelet import call, codelet, kernel
from patchsweep.kernels.copies import outer_sum
from patchsweep.kernels.threads import next_task, share
from patchsweep.kernels.vector import LANES, VECTOR_BYTES, Emitter, Int, Variable

_RUN = 256  # pixels that are summed in float32
_PIXELS_A_TASK = 1 << 14


@codelet
def _run_sums(emit: Emitter, source: Int, count: Int, step: Int, pitch: Int, results: Int) -> None:
    """Store three rows: a run's mean, and the sums of its pixels' distances from that and of their squares."""
    with emit.loop(pitch, VECTOR_BYTES) as channel:
        total, ones, distances, squares = (Variable(emit.vector(0.0)) for _ in range(4))
        with emit.loop(count * step, step) as pixel:
            total.value += (source + pixel + channel).load()
            ones.value += 1
        mean = total.value / ones.value
        with emit.loop(count * step, step) as pixel:
            distance = (source + pixel + channel).load() - mean
            distances.value += distance
            squares.value = distance.fma(distance, squares.value)
        for row, values in enumerate((mean, distances.value, squares.value)):
            (results + pitch * row + channel).store(values)


@kernel
def _sum_lines(routine: int, lines: Any, width: int, step: int, sums: Any, thread: int, team: int) -> None:
    items, parts, _, channels = sums.shape
    run = np.empty((3, channels), np.float32)
    while True:
        item, part = divmod(next_task(team, thread, items * parts), parts)
        if item < 0:
            return
        for line in range(lines.shape[1] * part // parts, lines.shape[1] * (part + 1) // parts):
            for first in range(0, width, _RUN):
                count = min(_RUN, width - first)
                call(routine, (lines[item, line] + first * step, count, step, 4 * channels, run.ctypes.data))
                for channel in range(channels):
                    mean = np.float64(run[0, channel])
                    distance = run[1, channel] if abs(mean) < np.inf else 0.0
                    sums[item, part, 0, channel] += count * mean + distance
                    sums[item, part, 1, channel] += mean * (count * mean + 2 * distance) + run[2, channel]


def channel_moments(source: np.ndarray, threads: int) -> np.ndarray:
    """(2, B, C) in float64: the means of the values and of their squares, in (B, *size, C) maps with room after C."""
    items, *size, channels = source.shape
    pixels = math.prod(size)
    if pixels <= _PIXELS_A_TASK and source.strides[1:-2] == times(source.strides[2:-1], size[1:]):
        size = [1] * (len(size) - 1) + [pixels]  # the lines lie end to end
    lines = outer_sum(
        [np.arange(count) * step for count, step in zip((items, *size[:-1]), source.strides, strict=False)]
    )
    sums = np.zeros((items, ceil_div(pixels, _PIXELS_A_TASK), 2, round_up(channels, LANES)))
    starts = lines.reshape(items, -1) + source.ctypes.data
    work = functools.partial(_sum_lines, _run_sums(), starts, size[-1], source.strides[-2], sums)
    share(work, min(threads, items * sums.shape[1]))
    return sums.sum(1).swapaxes(0, 1)[..., :channels] / pixels
