"""Follow each output's code to the input that won its window: to give its index, or to add a gradient there.

Adding costs the same for each output, however large the window. So it beats gathering where outputs are few.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from patchsweep.kernels.codelet import ranged_codelet
from patchsweep.kernels.copies import outer_sum
from patchsweep.kernels.elements import BYTES, Elements, rounded_to
from patchsweep.kernels.pool_tables import Axis
from patchsweep.kernels.vector import Emitter, Int, Variable

_CLEARED_AHEAD = 1 << 13  # bytes


class _Header(NamedTuple):
    """The start of a table, before the offset of each cell. A slice is all the outputs of one z."""

    depth: Any
    height: Any
    runs: Any  # in a line
    length: Any  # of a run
    plane_step: Any  # of a window in the input
    z_step: Any
    y_step: Any
    run_step: Any
    step: Any
    cells: Any
    input_depth: Any
    slice_pitch: Any  # of the input
    reach: Any  # from a window's origin to the end of its last slice


def winner_table(axes: tuple[Axis, ...], channels: int, for_indices: bool) -> np.ndarray:
    """Offsets count the pixels of a plane for indices, and otherwise the elements of the whole dense input."""
    z, y, x = axes
    pitches = np.array([y.size * x.size, x.size, 1]) * (1 if for_indices else channels)
    offsets = outer_sum(
        [(np.arange(a.kernel) * a.dilation - a.padding) * p for a, p in zip(axes, pitches, strict=True)]
    )
    steps = pitches * [axis.stride for axis in axes]
    runs, length = (1, x.pooled) if channels == 1 else (x.pooled, channels)
    plane_step, step = 0 if for_indices else z.size * pitches[0], steps[2] if channels == 1 else not for_indices
    reach = ((z.kernel - 1) * z.dilation - z.padding + 1) * pitches[0]
    header = _Header(
        z.pooled, y.pooled, runs, length, plane_step, steps[0], steps[1], steps[2], step,
        len(offsets), z.size, pitches[0], reach,
    )  # fmt: skip
    return np.concatenate([header, offsets, np.zeros(max(256 - len(offsets), 0), int)], dtype=np.int64)


def cycles_to_add(axes: tuple[Axis, ...], channels: int) -> float:
    """Roughly, for one plane. It is endless if a window may be all padding, which `add_gradients` can't take."""
    z, y, x = axes
    if any(axis.padding and axis.dilation > 1 for axis in axes):
        return math.inf
    return z.pooled * (15 + y.pooled * (5 + x.pooled * (2 + 3 * channels))) + z.size * y.size * x.size * channels / 8


@contextmanager
def _winners(emit: Emitter, table: Int, header: _Header, codes: Elements, number: Int, origin: Int) -> Iterator[Any]:
    """A loop over the outputs of a slice, with each one's index and its winner's offset."""
    index = Variable(number * header.height * header.runs * header.length)
    with emit.loop(header.height) as y, emit.loop(header.runs) as run, emit.loop(header.length) as along:
        code = codes.load(index.value, [0]).first()
        if codes.dtype != "uint8":  # the table has an entry for any byte
            code = code.indexes(header.cells).choose(code, 0)
        cell = table.entry(code + len(header))
        yield index.value, origin + y * header.y_step + run * header.run_step + along * header.step + cell
        index.value += 1


@ranged_codelet
def indices(emit: Emitter, begin: Int, end: Int, arguments: Int, *, code_type: str) -> None:
    """Over slices of the output. Takes the table, the codes, and the place for the int64 indices."""
    table, codes, target = map(arguments.entry, range(3))
    header = table.record(_Header)
    with emit.places(begin, end, [header.depth]) as (number, (_, z)):
        with _winners(emit, table, header, Elements(codes, code_type), number, z * header.z_step) as (index, winner):
            (target + index * 8).set(winner)


@ranged_codelet
def add_gradients(emit: Emitter, begin: Int, end: Int, arguments: Int, *, dtype: str, code_type: str) -> None:
    """Over slices of the input. Takes the table, the output's gradient, the input's, and the codes.

    A thread visits every window that touches its slices, and writes only to those. No window may be all padding.
    """
    table, outputs, inputs, codes = map(arguments.entry, range(4))
    header, width = table.record(_Header), BYTES[dtype]
    low, high, gradient = begin * header.slice_pitch, end * header.slice_pitch, Elements(inputs, dtype)
    cleared = Variable(low)

    def clear_to(stop: Int) -> None:
        with emit.when((cleared.value < stop) & (cleared.value < high)):
            ahead = stop + _CLEARED_AHEAD // width
            stop = (ahead < high).choose(ahead, high)
            (inputs + cleared.value * width).clear((stop - cleared.value) * width)
            cleared.value = stop

    first_plane, last_plane = begin // header.input_depth, (end - 1) // header.input_depth
    with emit.places(first_plane * header.depth, (last_plane + 1) * header.depth, [header.depth]) as (
        number,
        (plane, z),
    ):
        origin = plane * header.plane_step + z * header.z_step
        first = origin + table.entry(len(header))  # the first cell of the slice's first window
        with emit.when((first < high) & (origin + header.reach > low)):
            clear_to(origin + header.reach)
            with _winners(emit, table, header, Elements(codes, code_type), number, origin) as (index, winner):
                with emit.when((winner - low).indexes(high - low)):
                    total = gradient.load(winner, [0]) + Elements(outputs, dtype).load(index, [0])
                    gradient.store(winner, rounded_to(total, dtype))
    clear_to(high)
