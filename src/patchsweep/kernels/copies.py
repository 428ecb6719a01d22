"""Copy a channels-last map to the caller's array, as planes or as rows, and resize one by interpolation."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from patchsweep.geometry import Shape
from patchsweep.kernels.codelet import call, codelet, kernel, pointer, ranged_kernel
from patchsweep.kernels.memory import STREAM_FROM
from patchsweep.kernels.threads import Team, next_task, share
from patchsweep.kernels.vector import LANES, VECTOR_BYTES, Emitter, Int, Variable, vectors

_VALUES_A_TASK, _TASKS = 1 << 16, 64


def outer_sum(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Each sum of one entry from every table, in row-major order."""
    return functools.reduce(lambda sums, table: np.add.outer(sums, table).ravel(), tables, np.zeros(1, np.int64))


@codelet
def _transpose(
    emit: Emitter, source: Int, columns: Int, width: Int, channels: Int, target: Int, plane: Int, *, streams: bool
) -> None:
    """Copy at least LANES channels-last pixels, at the offsets in `columns`, to planes that lie `plane` bytes apart."""
    half = LANES // 2
    zips = [[lane // 2 + start + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    with emit.loop(channels, LANES) as channel, emit.loop(width, LANES) as step:
        x = (step < width - LANES).choose(step, width - LANES)  # the last block overlaps the one before
        block = [(source + columns.entry(x + row) + channel * 4).load() for row in range(LANES)]
        for _ in range(half.bit_length()):
            block = [block[row].shuffle(lanes, block[row + half]) for row in range(half) for lanes in zips]
        for row, values in enumerate(block):
            with emit.when(channel + row < channels):
                (Int.stream if streams else Int.store)(target + (channel + row) * plane + x * 4, values)


@ranged_kernel
def _each_row(begin: int, end: int, address: int) -> None:
    given = pointer(address, np.int64)
    routine, team, rows, firsts, seconds = (
        given[0],
        given[1],
        given[2],
        pointer(given[3], np.int64),
        pointer(given[4], np.int64),
    )
    count = rows // _TASKS + 1  # taking a task waits for all stores
    for thread in range(begin, end):
        task = next_task(team, thread, rows // count + 1)
        while task >= 0:
            for row in range(task * count, min((task + 1) * count, rows)):
                call(routine, (firsts[row], given[5], given[6], given[7], seconds[row], given[8]))
            task = next_task(team, thread, rows // count + 1)


class _Rows:
    """Calls a codelet for each row, with that row's entries of `firsts` and `seconds` as its arguments 0 and 4."""

    def __init__(
        self, routine: int, firsts: np.ndarray, seconds: np.ndarray, others: Shape, threads: int, *kept: Any
    ) -> None:
        self._team, self._kept = Team(threads), (firsts, seconds, kept)
        self._table = np.array(
            [routine, self._team.address, len(firsts), firsts.ctypes.data, seconds.ctypes.data, *others]
        )

    def __call__(self) -> None:
        self._team.run(_each_row(), self._table.ctypes.data)


def to_planes(picks: Sequence[np.ndarray], target: np.ndarray, source: np.ndarray, threads: int) -> None:
    """Fill a channel-first array from a channels-last map. `picks` has the map's index for each place on each axis."""
    channels, *size = target.shape
    if size[-1] < LANES or target.dtype != np.float32 or target.strides[-1] != 4:
        target[...] = np.moveaxis(source[np.ix_(*picks)], -1, 0)
        return
    *rows, columns = (pick * stride for pick, stride in zip(picks, source.strides, strict=False))
    starts = outer_sum(
        [np.arange(count) * stride for count, stride in zip(size[:-1], target.strides[1:], strict=False)]
    )
    others = columns.ctypes.data, size[-1], channels, target.strides[0]
    addresses = outer_sum(rows) + source.ctypes.data, starts + target.ctypes.data
    is_aligned = not math.gcd(target.ctypes.data, 4 * size[-1], *target.strides[:-1]) % VECTOR_BYTES
    routine = _transpose(streams=is_aligned and channels * target.strides[0] > STREAM_FROM)
    _Rows(routine, *addresses, others, min(threads, target.size // _VALUES_A_TASK + 1))()


@kernel
def _copy_rows(
    source: int, strides: Any, points: Any, target: int, pitch: int, rows: Any, width: int, thread: int, team: int
) -> None:
    count = _VALUES_A_TASK // width + 1
    while True:
        task = next_task(team, thread, len(rows) // count + 1)
        if task < 0:
            return
        for row in range(task * count, min((task + 1) * count, len(rows))):
            address = source
            for axis in range(len(strides)):
                address += points[row, axis] * strides[axis]
            values, to = pointer(address, np.float32), pointer(target + rows[row] * pitch, np.float32)
            for column in range(width):
                to[column] = values[column]


def to_rows(
    source: np.ndarray, origin: Shape, points: np.ndarray, target: np.ndarray, rows: np.ndarray, threads: int
) -> None:
    """Fill `rows` of a float32 table with the pixels at int32 `points` of a map whose first pixel is at `origin`."""
    strides, width = np.array(source.strides[: len(origin)]), target.shape[1]
    start = source.ctypes.data - int(strides @ origin)
    work = functools.partial(_copy_rows, start, strides, points, target.ctypes.data, target.strides[0], rows, width)
    share(work, min(threads, len(rows) * (width + LANES) // _VALUES_A_TASK + 1))


@kernel
def claim_pixels(places: Any, left: Any, lines: Any, spans: Any, step: int, numbers: Any, points: Any, box: Any) -> int:
    """List the pixels of some lines that are still `left`, with the `box` around them, and return their number.

    Each line has its coordinates in `lines`, and in `spans` its flat position and the range of its `places`. The
    coordinate along the line is divided by `step`.
    """
    count, last = 0, lines.shape[1]
    for line in range(len(lines)):
        first = count
        for number in range(spans[line, 1], spans[line, 2]):
            if left[number]:
                left[number], numbers[count], along = False, number, places[number] - spans[line, 0]
                points[count, last] = along if step == 1 else along // step
                for axis in range(last):
                    points[count, axis] = lines[line, axis]
                count += 1
        for axis in range(last + 1 if count > first else 0):
            box[0, axis], box[1, axis] = (
                min(box[0, axis], points[first, axis]),
                max(box[1, axis], points[count - 1, axis] + 1),
            )
    return count


@codelet
def _blend(
    emit: Emitter, rows: Int, columns: Int, width: Int, pitch: Int, target: Int, *, row_taps: int, taps: int
) -> None:
    """One row of outputs. `rows` and each pixel's entry in `columns` list an offset and a weight for each tap."""
    lines = [(rows.entry(2 * tap), (rows + (16 * tap + 8)).broadcast()) for tap in range(row_taps)]
    with emit.loop(width) as x:
        entry = columns + x * (16 * taps)
        places = [(entry.entry(2 * tap), (entry + (16 * tap + 8)).broadcast()) for tap in range(taps)]
        with emit.loop(pitch, VECTOR_BYTES) as channel:
            total = Variable(emit.vector(0.0))
            for line, line_weight in lines:
                along = Variable(emit.vector(0.0))
                for place, weight in places:
                    along.value = (line + place + channel).load().fma(weight, along.value)
                total.value = along.value.fma(line_weight, total.value)
            (target + x * pitch + channel).store(total.value)


def bind_resize(
    source: np.ndarray, taps: Sequence[tuple[np.ndarray, np.ndarray]], target: np.ndarray, threads: int
) -> Callable[[], None]:
    """Return a function that fills a padded map. `taps` has (size, taps) indices and weights for each axis."""
    offsets, weights = np.array([[source.ctypes.data]]), np.ones((1, 1))
    for (index, factors), stride in zip(taps[:-1], source.strides, strict=False):
        shape = (len(offsets) * len(index), -1)
        offsets = (offsets[:, None, :, None] + index[:, None] * stride).reshape(shape)
        weights = (weights[:, None, :, None] * factors[:, None]).reshape(shape)
    rows, columns = _tap_table(offsets, weights), _tap_table(taps[-1][0] * source.strides[-2], taps[-1][1])
    routine, numbers = _blend(row_taps=rows.shape[1], taps=columns.shape[1]), np.arange(len(rows))
    addresses = rows.ctypes.data + numbers * rows.strides[0], target.ctypes.data + numbers * target.strides[-3]
    pitch = vectors(target.shape[-1]) * VECTOR_BYTES
    return _Rows(routine, *addresses, (columns.ctypes.data, len(columns), pitch, 0), threads, rows, columns)


def _tap_table(offsets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    table = np.zeros(offsets.shape, np.dtype([("offset", np.int64), ("weight", np.float32)], align=True))
    table["offset"], table["weight"] = offsets, weights
    return table
