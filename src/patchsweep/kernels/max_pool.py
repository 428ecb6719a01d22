"""Max pooling, forward and backward, over the lines that `pool_tables` describes.

Vectors are loaded and stored whole. Spare lanes read whatever lies there, and what they write is overwritten by the
next vector. Only the lines that would so leave a tensor, or their thread's share of one, run with masks.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from patchsweep.kernels.codelet import ranged_codelet
from patchsweep.kernels.elements import BYTES, Elements, filled, rounded_to
from patchsweep.kernels.pool_tables import NO_CELL, Header, Lanes
from patchsweep.kernels.vector import CACHE_LINE, Emitter, Int, Variable, Vector

_ENTRY = 32  # bytes for each target in the tables of z and y
_AHEAD = 3072  # bytes


def fold_maximum(best: Vector, values: Sequence[Vector]) -> tuple[Vector, list[Vector], Vector]:
    """The first largest of `best` and `values`, NaN aside; where each value took the lead; and where any is NaN."""
    leads = []
    for value in values:
        leads.append(best < value)
        best = leads[-1].choose(value, best)
    pairs = zip(values[::2], [*values[1::2], values[0]], strict=False)
    return best, leads, functools.reduce(operator.or_, [first.either_is_nan(second) for first, second in pairs])


class _Slot(NamedTuple):
    offset: Int  # of its first source in the line
    places: Int  # of each lane's
    is_inside: Int
    codes: Int  # along x


class _Line:
    """One line of targets, and the lines of sources that its windows hold."""

    def __init__(self, header: Header, number: Int, item: Int, plane: Int, z: Int, y: Int) -> None:
        z_taps, y_taps = (table + at * _ENTRY for table, at in ((header.z_table, z), (header.y_table, y)))
        base, self.start = item * header.item_pitch + plane * header.plane_pitch, number * header.target_line
        self.first, self.last = (base + z_taps.entry(column) + y_taps.entry(column) for column in (1, 2))
        self.first_code, self.rows = z_taps.entry(3) + y_taps.entry(3), y_taps.entry(0)
        self.count = z_taps.entry(0) * self.rows
        # From the last tap in y to the first one of the next z.
        self.jump = header.z_pitch - (self.rows - 1) * header.y_pitch
        self.code_jump = header.z_code - (self.rows - 1) * header.y_code


class _Target:
    """One vector of targets. `stop` is the end of this thread's, if the line runs with masks."""

    def __init__(
        self, emit: Emitter, header: Header, lanes: Lanes, line: _Line, index: Int, start: Int, codes: Int,
        stop: Int | None,
    ) -> None:  # fmt: skip
        self._emit, self.header, self._lanes, self.line = emit, header, lanes, line
        self._index, self._start, self._codes, self._stop = index, start, codes, stop
        self._unrolled = [self.slot(number) for number in range(lanes.slots)]

    def load(self, address: Int, dtype: str, line: Int, slot: _Slot) -> Any:
        if any(slot is each for each in self._unrolled[: self._lanes.prefetched]):
            for ahead in range(0, (self._lanes.picks[-1] + 1) * BYTES[dtype], CACHE_LINE):
                (address + (line + slot.offset) * BYTES[dtype] + (_AHEAD + ahead)).prefetch()
        sources = Elements(address, dtype, None if self._stop is None else self.header.extent)
        return sources.load(line + slot.offset, [*self._lanes.picks])

    def store(self, address: Int, dtype: str, value: Vector | Int) -> None:
        Elements(address, dtype, self._stop).store(self._index, value)

    def slot(self, number: Int | int) -> _Slot:
        offset, count = self._start + self.header.slot_table.entry(number), len(self._lanes.picks)
        codes = Elements(self._codes, "int32").load(self._emit.integer(number) * count, [*range(count)])
        places = offset.in_lanes(count) + self._emit.integers(self._lanes.picks)
        return _Slot(offset, places, places.indexes(self.header.source_line.in_lanes(count)), codes)

    @contextmanager
    def slots(self) -> Iterator[list[_Slot]]:
        """All of them at once, or else a loop over them."""
        if self._unrolled:
            yield self._unrolled
        else:
            with self._emit.loop(self.header.slots) as number:
                yield [self.slot(number)]

    @contextmanager
    def source_lines(self) -> Iterator[tuple[Int, Int]]:
        """A loop with each one's offset, and its code in every lane. Two loops would take too long to set up."""
        line, header = self.line, self.header
        offset, code, left = Variable(line.first), Variable(line.first_code), Variable(line.rows)
        with self._emit.loop(line.count):
            yield offset.value, code.value.in_lanes(len(self._lanes.picks))
            turns = left.value.equals(1)
            offset.value += turns.choose(line.jump, header.y_pitch)
            code.value += turns.choose(line.code_jump, header.y_code)
            left.value = turns.choose(line.rows, left.value - 1)


def _each_target(
    emit: Emitter, begin: Int, end: Int, table: Int, lanes: Lanes, body: Callable[[_Target], None]
) -> None:
    header = table.record(Header)
    stop = end * header.target_line

    def sweep(line: _Line, limit: Int | None) -> None:
        entry, index, start = Variable(header.cycle), Variable(line.start), Variable(emit.integer(0))
        with emit.repeat(lambda: index.value < line.start + header.target_line):
            body(_Target(emit, header, lanes, line, index.value, start.value, entry.value.entry(3), limit))
            index.value += entry.value.entry(1)
            start.value += entry.value.entry(2)
            entry.value = entry.value.entry(0)

    with emit.places(begin, end, [header.planes, header.depth, header.height]) as (number, place):
        line = _Line(header, number, *place)
        reads_inside = (line.first + header.lowest > -1) & (line.last + header.highest < header.extent)
        with emit.either(reads_inside & (line.start + header.target_line + len(lanes.picks) < stop)) as branches:
            for branch, limit in zip(branches, (None, stop), strict=True):
                with branch:
                    sweep(line, limit)


@ranged_codelet
def forward(emit: Emitter, begin: Int, end: Int, arguments: Int, *, lanes: Lanes, dtype: str, code_type: str) -> None:
    """Takes the table, the input, the output and, with a `code_type`, the place for the winners' codes.

    As in PyTorch the first maximum wins, or else the last NaN.
    """
    table, inputs, outputs, codes = map(arguments.entry, range(4))
    count = len(lanes.picks)

    def pool(target: _Target) -> None:
        def load(line: Int, slot: _Slot) -> Vector:
            values = target.load(inputs, dtype, line, slot)
            return slot.is_inside.choose(values, -math.inf) if lanes.overhangs else values

        best = Variable(filled(emit, dtype, count, -math.inf))
        has_nan, winner = Variable(best.value < best.value), Variable(target.line.first_code.in_lanes(count))
        if lanes.overhangs:  # among nothing but -inf, the first cell that is not padding wins
            with target.slots() as slots:
                for slot in slots:
                    winner.value = (slot.places < 0).choose(winner.value + 1, winner.value)
        with target.source_lines() as (line, code), target.slots() as slots:
            best.value, leads, found = fold_maximum(best.value, [load(line, slot) for slot in slots])
            has_nan.value |= found
            for slot, lead in zip(slots, leads, strict=True):
                winner.value = lead.choose(code + slot.codes, winner.value)
        target.store(outputs, dtype, has_nan.value.choose(math.nan, best.value))
        if code_type:
            with emit.when(has_nan.value.any()), target.source_lines() as (line, code):
                with emit.loop(target.header.slots) as number:
                    value = load(line, slot := target.slot(number))
                    winner.value = value.either_is_nan(value).choose(code + slot.codes, winner.value)
            target.store(codes, code_type, winner.value)

    _each_target(emit, begin, end, table, lanes, pool)


@ranged_codelet
def backward(emit: Emitter, begin: Int, end: Int, arguments: Int, *, lanes: Lanes, dtype: str, code_type: str) -> None:
    """Takes the table, the output's gradient, the input's, and the codes. Each sum is rounded, as PyTorch's are."""
    table, outputs, inputs, codes = map(arguments.entry, range(4))
    count = len(lanes.picks)

    def collect(target: _Target) -> None:
        total = Variable(filled(emit, dtype, count, 0.0))
        with target.source_lines() as (line, code), target.slots() as slots:
            for slot in slots:
                own = slot.is_inside.choose(slot.codes, NO_CELL) if lanes.overhangs else slot.codes
                won = target.load(codes, code_type, line, slot).equals(code + own)
                gradient = target.load(outputs, dtype, line, slot)
                total.value = won.choose(rounded_to(total.value + gradient, dtype), total.value)
        target.store(inputs, dtype, total.value)

    _each_target(emit, begin, end, table, lanes, collect)
