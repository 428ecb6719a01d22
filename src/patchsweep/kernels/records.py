"""Assemble a batch of records in one pass: gather, pad and crop, flip, turn grey, normalise and cut out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from patchsweep.kernels.codelet import ranged_codelet
from patchsweep.kernels.elements import Elements, filled, interleaved, load_floats
from patchsweep.kernels.vector import CACHE_LINE, Emitter, Int, Variable, Vector


class Header(NamedTuple):
    """Steps count bytes of a source, and elements of the batch."""

    groups: Any  # of channels, which are handled together: all of them, or one
    depth: Any
    height: Any
    width: Any
    channel_step: Any
    z_step: Any
    y_step: Any
    x_step: Any
    line_bytes: Any  # of all of a group's channels
    out_record: Any
    out_channel: Any
    out_x: Any
    hole_depth: Any  # of the cut-out
    hole_side: Any
    factors: Any  # the address of float32 mean and 1 / std, for each channel of the batch


class Pick(NamedTuple):
    """One record's row."""

    address: Any
    z_shift: Any  # from a place in the batch to the place in the record
    y_shift: Any
    x_shift: Any
    flip: Any
    hole_z: Any
    hole_y: Any
    hole_x: Any


_PICK_BYTES = 8 * len(Pick._fields)


@dataclass(frozen=True)
class Form:
    """What the kernel is compiled for. With one lane it takes any layout."""

    dtype: str
    peak: float
    channels: int  # in a group
    lanes: int
    reads_interleaved: bool
    writes_interleaved: bool
    grey: tuple[float, ...]  # each channel's weight, if they become one
    reflects: bool  # or else pads with zeros


def _reflected(index: Int, size: Int) -> tuple[Int, Int]:
    """The place that stands for an index less than `size` outside, and whether it is the index itself."""
    inward = (index < 0).choose(index * -1, index)
    return (inward < size).choose(inward, size * 2 - inward - 2), index.indexes(size)


class _Group:
    """Some channels of one record."""

    def __init__(self, emit: Emitter, header: Header, form: Form, number: Int) -> None:
        self._emit, self._header, self._form = emit, header, form
        self.outputs = 1 if form.grey else form.channels
        places = range(2 * self.outputs)
        self._factors = [(header.factors + (number * len(places) + at) * 4).broadcast() for at in places]

    def load(self, address: Int, lanes: int) -> list[Vector]:
        form = self._form
        if form.reads_interleaved and lanes > 1:
            mixed = load_floats(address, form.dtype, lanes * form.channels)
            return [mixed.shuffle([*range(c, lanes * form.channels, form.channels)]) for c in range(form.channels)]
        return [load_floats(address + self._header.channel_step * c, form.dtype, lanes) for c in range(form.channels)]

    def normalised(self, values: list[Vector]) -> list[Vector]:
        form, lanes = self._form, [0] * values[0].ir.type.count
        if form.peak != 1:  # one correction gives the quotient, for far less than a division
            rough = [value * (1 / form.peak) for value in values]
            values = [q.fma(-form.peak, v).fma(1 / form.peak, q) for q, v in zip(rough, values, strict=True)]
        if form.grey:
            weighted = [value * weight for value, weight in zip(values, form.grey, strict=True)]
            values = [sum(weighted[1:], weighted[0])]
        means, gains = ([factor.shuffle(lanes) for factor in self._factors[kind::2]] for kind in (0, 1))
        return [(value - mean) * gain for value, mean, gain in zip(values, means, gains, strict=True)]

    def store(self, batch: Elements, index: Int, values: Sequence[Vector]) -> None:
        if self._form.writes_interleaved and values[0].ir.type.count > 1:
            return batch.store(index, interleaved(values))
        for channel, value in enumerate(values):
            batch.store(index + self._header.out_channel * channel, value)


@ranged_codelet
def assemble(emit: Emitter, begin: Int, end: Int, arguments: Int, *, form: Form) -> None:
    """Over records. Takes the header, the picks and the batch. Each line keeps at least `lanes` of its own pixels."""
    header, batch = arguments.entry(0).record(Header), Elements(arguments.entry(2), "float32")
    width, lanes, zero = header.width, form.lanes, filled(emit, "float32", 1, 0.0)

    def copy_line(group: _Group, pick: Pick, source: Int, to: Int, is_real: Int, flips: bool) -> None:
        """`flips` mirrors the line after it is shifted."""

        def put(x: Int, at: Int, count: int, is_inside: Int) -> None:
            values = group.load(source + at * header.x_step, count)
            values = values if form.reflects else [is_inside.choose(value, 0.0) for value in values]
            values = [value.shuffle([*reversed(range(count))]) if flips else value for value in values]
            group.store(batch, to + (width - x - count if flips else x) * header.out_x, group.normalised(values))

        shift = pick.x_shift
        first, outside = (shift < 0).choose(shift * -1, 0), (shift < 0).choose(shift * -1, shift)
        last = width - outside - lanes
        with emit.loop(width - outside, lanes) as step:
            x = first + (step < last).choose(step, last)  # the last vector overlaps the one before
            put(x, x + shift, lanes, is_real)
        with emit.loop(outside) as step:
            x = (shift < 0).choose(step, width - outside + step)
            at, is_inside = _reflected(x + shift, width)
            put(x, at, 1, is_inside)

    with emit.places(begin * header.groups, end * header.groups, [header.groups]) as (_, (record, number)):
        pick = (arguments.entry(1) + record * _PICK_BYTES).record(Pick)
        group, start = _Group(emit, header, form, number), record * header.out_record + number * header.out_channel
        following = (arguments.entry(1) + (record + 1 < end).choose(record + 1, record) * _PICK_BYTES).entry(0)
        with emit.either(pick.flip > 0) as branches:
            for branch, flips in zip(branches, (True, False), strict=True):
                with branch:
                    to = Variable(start)
                    with emit.loop(header.depth) as z, emit.loop(header.height) as y:
                        with emit.loop(
                            header.line_bytes, CACHE_LINE
                        ) as ahead:  # the processor can't guess the next record
                            (following + (z * header.height + y) * header.line_bytes + ahead).prefetch()
                        at_z, has_z = _reflected(z + pick.z_shift, header.depth)
                        at_y, has_y = _reflected(y + pick.y_shift, header.height)
                        source = (
                            pick.address + number * header.channel_step + at_z * header.z_step + at_y * header.y_step
                        )
                        copy_line(group, pick, source, to.value, has_z & has_y, flips)
                        to.value += width * header.out_x
        with emit.loop(header.hole_depth) as z, emit.loop(header.hole_side) as y, emit.loop(header.hole_side) as x:
            place = ((z + pick.hole_z) * header.height + y + pick.hole_y) * width + x + pick.hole_x
            group.store(batch, start + place * header.out_x, [zero] * group.outputs)
