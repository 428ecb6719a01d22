"""The tables that tell the max-pool kernels which sources each target reads.

Forward, the targets are the outputs. Backward they are the inputs, each of which gathers from the windows that hold
it, so that no two threads ever add to one value. A cell's code is its number in its window, in row-major order.

A line is all of x, with the channels if they come last. It is covered by vectors, whose layout repeats in a short
cycle. Each vector reads one vector of sources for each of a few slots. For kernel 3 and stride 2, on 4 lanes:

    forward     targets 0 1 2 3    slots read 0 2 4 6, then 1 3 5 7, then 2 4 6 8    codes 0, then 1, then 2
    backward    targets 4 5 6 7    slots read 1 1 2 2, then 2 2 3 3                  codes 2 - 2 -, then 0 1 0 1
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from patchsweep.geometry import ceil_div, power_of_two
from patchsweep.kernels.elements import load_span
from patchsweep.kernels.vector import LANES, REGISTERS

NO_CELL = -(1 << 30)
MOST_IN_A_LINE = MOST_CELLS = 1 << 29  # positions and codes are 32-bit lanes
_UNROLLED_SLOTS = 8


class Axis(NamedTuple):
    kernel: int
    stride: int
    padding: int
    dilation: int
    size: int
    pooled: int


class Header(NamedTuple):
    """The start of a table. Sizes and pitches count elements."""

    planes: Any  # in each item of the batch
    depth: Any
    height: Any
    item_pitch: Any  # of the sources
    plane_pitch: Any
    z_table: Any  # for each target: its number of taps, the offsets of the first and the last, and the first's code
    z_pitch: Any  # from tap to tap
    z_code: Any
    y_table: Any
    y_pitch: Any
    y_code: Any
    slots: Any
    slot_table: Any  # each one's offset
    cycle: Any  # for each vector: the next one's address, the steps to its target and source, and its lanes' codes
    target_line: Any
    source_line: Any
    extent: Any  # of all the sources
    lowest: Any  # element that a line's vectors read
    highest: Any


@dataclass(frozen=True)
class Lanes:
    """What a kernel is compiled for."""

    picks: tuple[int, ...]  # each lane's source
    slots: int  # or 0, for a loop over any number
    overhangs: bool  # some real lane's source lies outside its line
    prefetched: int  # how many slots ask ahead for their sources


class Tables(NamedTuple):
    lanes: Lanes
    lines: int
    cycles: float  # roughly
    address: int  # of the header
    arrays: list[np.ndarray]  # that the addresses point into


def _taps(axis: Axis, pitch: int, cell: int, backward: bool) -> tuple[np.ndarray, int, int]:
    """A target's taps are evenly spaced. They are listed by rising source, the order in which PyTorch takes them."""
    kernel, stride, padding, dilation, size, pooled = axis
    if backward:  # input + padding = output * stride + tap * dilation
        common, place = math.gcd(stride, dilation), np.arange(size) + padding
        tap_step, step, sources = -stride // common, dilation // common, pooled
        lowest = place // common % -tap_step * pow(step, -1, -tap_step) % -tap_step
        count = ((kernel - 1 - lowest) // -tap_step + 1) * (place % common == 0)
        tap = lowest - (count - 1) * tap_step
        first = (place - tap * dilation) // stride
    else:
        first, tap, count, tap_step, step, sources = np.arange(pooled) * stride - padding, 0, kernel, 1, dilation, size
    skipped = np.maximum(-(first // step), 0)
    count = np.maximum(np.minimum(count, ceil_div(sources - first, step)) - skipped, 0)
    first = (first + skipped * step) * (count > 0)
    columns = count, first * pitch, (first + np.maximum(count - 1, 0) * step) * pitch, (tap + skipped * tap_step) * cell
    return np.stack(columns, 1), step * pitch, tap_step * cell


def _lane_count(run: int, step: int) -> int:
    """Several registers at a time share the loops' overhead, unless they would leave many lanes empty."""
    lanes = 2 * LANES if run >= 6 * LANES or -run % (2 * LANES) < LANES else LANES
    lanes = 4 * LANES if REGISTERS > 16 and run % (4 * LANES) == 0 else lanes
    return max(min(lanes, power_of_two(run), 4 * LANES // power_of_two(step)), 1)


def _forward_cycle(x: Axis, channels: int) -> tuple[Any, ...]:
    """The lanes' picks; the slots' offsets; each vector's target, source and codes; and a cycle's advance in both."""
    offsets, step = (np.arange(x.kernel) * x.dilation - x.padding) * channels, x.stride if channels == 1 else 1
    if channels == 1 or x.stride == 1:
        lanes = _lane_count(x.pooled * channels, step)
        starts, advance = np.zeros(1, int), (lanes, lanes * step)
    else:
        lanes = _lane_count(channels, 1)
        starts, advance = np.arange(0, channels, lanes), (channels, channels * x.stride)
    codes = np.broadcast_to(np.arange(x.kernel)[:, None], (len(starts), x.kernel, lanes))
    return range(0, lanes * step, step), offsets, starts, starts, codes, advance


def _backward_cycle(x: Axis, channels: int) -> tuple[Any, ...]:
    """As `_forward_cycle`. An input's phase is its place within the stride."""
    shifts = np.unique(-((np.arange(x.kernel) * x.dilation - x.padding) // x.stride))
    if channels == 1 or x.stride == 1:
        lane = np.arange(_lane_count(x.size * channels, 1))
        sources = max(len(lane) // x.stride, 1)
        advance, picks = (sources * x.stride, sources), lane // x.stride
        targets = np.arange(0, min(advance[0], x.size * channels), len(lane))
        phases, starts = (targets[:, None] + lane) % x.stride, np.zeros_like(targets)
    else:
        picks, advance = np.arange(_lane_count(channels, 1)), (channels * x.stride, channels)
        pixels, starts = np.mgrid[: min(x.stride, x.size), : channels : len(picks)].reshape(2, -1)
        targets, phases = pixels * channels + starts, pixels[:, None].repeat(len(picks), 1)
    taps, rest = np.divmod(phases[:, None] + x.padding - shifts[:, None] * x.stride, x.dilation)
    codes = np.where((rest == 0) & (taps >= 0) & (taps < x.kernel), taps, NO_CELL)
    return picks.tolist(), shifts * channels, targets, starts, codes, advance


def make_tables(
    axes: tuple[Axis, ...], items: int, planes: int, channels: int, pitches: tuple[int, ...], backward: bool
) -> Tables:
    """For targets that lie dense as (items, planes, z, y, x, channels). The sources have `pitches` on the first 4."""
    z, y, x = axes
    z_table, z_pitch, z_code = _taps(z, pitches[2], y.kernel * x.kernel, backward)
    y_table, y_pitch, y_code = _taps(y, pitches[3], x.kernel, backward)
    picks, offsets, targets, sources, codes, advance = (_backward_cycle if backward else _forward_cycle)(x, channels)
    codes, cycle = np.ascontiguousarray(codes, np.int32), np.empty((len(targets), 4), np.int64)
    numbers = np.arange(len(cycle))
    cycle[:, 0] = cycle.ctypes.data + (numbers + 1) % len(cycle) * cycle.strides[0]
    cycle[:, 1], cycle[:, 2] = np.diff(targets, append=advance[0]), np.diff(sources, append=advance[1])
    cycle[:, 3] = codes.ctypes.data + numbers * codes[0].nbytes
    lengths = [x.size, x.pooled] if backward else [x.pooled, x.size]
    target_line, source_line = (length * channels for length in lengths)
    counts = items, planes, *(axis.pooled if backward else axis.size for axis in (z, y))
    extent = sum((count - 1) * pitch for count, pitch in zip(counts, pitches, strict=True)) + source_line
    highest = (target_line - 1) // advance[0] * advance[1] + sources.max() + offsets[-1] + load_span(picks) - 1
    header = Header(
        planes, len(z_table), len(y_table), pitches[0], pitches[1],
        z_table.ctypes.data, z_pitch, z_code, y_table.ctypes.data, y_pitch, y_code,
        len(offsets), offsets.ctypes.data, cycle.ctypes.data,
        target_line, source_line, extent, offsets[0], highest,
    )  # fmt: skip
    last = (lengths[0] - 1) // x.stride if backward else (lengths[0] - 1) * x.stride
    overhangs = bool(offsets[0] < 0 or last * channels + offsets[-1] >= source_line)
    prefetched = 2 if x.stride > 1 and not backward else int(backward or channels == 1)
    lanes = Lanes(tuple(picks), len(offsets) * (len(offsets) <= _UNROLLED_SLOTS), overhangs, prefetched)
    arrays = [np.array(header, np.int64), z_table, y_table, offsets, cycle, codes]
    lines, vectors = items * planes * len(z_table) * len(y_table), ceil_div(target_line, advance[0]) * len(cycle)
    taps, registers = z_table[:, 0].mean() * y_table[:, 0].mean() * len(offsets), ceil_div(len(picks), LANES)
    return Tables(lanes, lines, lines * (15 + vectors * (10 + 2 * taps * registers)), arrays[0].ctypes.data, arrays)
