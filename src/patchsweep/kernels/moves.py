"""Codelets that move pixels between channels-last maps and tiles, and do the cheap work on the way."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from patchsweep.geometry import ceil_div
from patchsweep.kernels.activations import ACTIVATIONS
from patchsweep.kernels.codelet import codelet
from patchsweep.kernels.max_pool import fold_maximum
from patchsweep.kernels.vector import LANES, VECTOR_BYTES, Emitter, Int, Variable, Vector

PARAMETERS = 4  # vectors for each vector of channels: scale, shift and the activation's two
HOLE = 1 << 56  # added to the offset of a pixel that is padding
_UNROLLED = 4


def _for_each_vector(emit: Emitter, vectors: int, body: Callable[[Int | int], None]) -> None:
    """Emit `body(byte offset)` for each vector of a pixel."""
    if vectors <= _UNROLLED:
        for number in range(vectors):
            body(number * VECTOR_BYTES)
    else:
        with emit.loop(vectors * VECTOR_BYTES, VECTOR_BYTES) as channel:
            body(channel)


def load_parameters(table: Int, channel: Int | int) -> list[Vector]:
    return [(table + channel * PARAMETERS + row * VECTOR_BYTES).load() for row in range(PARAMETERS)]


def _pool(kind: str, values: list[Vector]) -> Vector:
    if kind == "sum" or len(values) == 1:
        return functools.reduce(operator.add, values)
    best, _, has_nan = fold_maximum(values[0], values)
    return has_nan.choose(math.nan, best)


COMBINATIONS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "maximum": lambda first, second: _pool("max", [first, second]),
    "minimum": lambda first, second: -_pool("max", [-first, -second]),
}


@dataclass(frozen=True)
class Part:
    """Some of a layer's input: each pixel is `scale` times the "max" or "sum" of `cells` pixels of one map."""

    channels: int
    pool: str = "max"
    cells: int = 1
    scale: float = 1.0
    fill: float | None = None  # the value of the holes, if it has any
    is_repeated: bool = False  # one channel of the map stands for all
    combine: str | None = None  # with the part before; otherwise its channels follow that part's


@codelet
def gather(
    emit: Emitter,
    source: Int,
    points: Int,
    count: Int,
    tile: Int,
    pitch: Int,
    window: Int,
    gains: Int,
    energies: Int,
    *,
    part: Part,
    guard: str,
) -> Vector | None:
    """Copy the pixels at the offsets in `points` to `tile`, each pooled over the offsets in `window`.

    `guard` may "start" each pixel's energy or "add" to it: the sum over its channels of (value * gain)^2. Their total
    is returned, and is not finite if a value is not. A hole has the energy of the real pixel that its offset names.
    """
    sources = [source + window.entry(cell) for cell in range(part.cells)]
    total = Variable(emit.vector(0.0))
    with emit.loop(count) as point:
        entry, to, kept = points.entry(point), tile + point * pitch, energies + point * VECTOR_BYTES
        offset, energy = entry & (HOLE - 1), Variable(emit.vector(0.0))

        def copy(channel: Int | int) -> None:
            cells = [
                (at + offset).broadcast() if part.is_repeated else (at + offset + channel).load() for at in sources
            ]
            value = _pool(part.pool, cells) * part.scale
            if guard:
                gain = (gains + channel).load()
                weighted = (gain < 0).choose(0.0, value * gain) if part.channels % LANES else value * gain
                energy.value = weighted.fma(weighted, energy.value)
            if part.fill is not None:
                value = entry.indexes(HOLE).choose(value, part.fill)
            (to + channel).store(COMBINATIONS[part.combine]((to + channel).load(), value) if part.combine else value)

        _for_each_vector(emit, ceil_div(part.channels, LANES), copy)
        if guard:
            kept.store(kept.load() + energy.value if guard == "add" else energy.value)
            total.value += energy.value
    return total.value.total() if guard else None


@codelet
def weakest(emit: Emitter, energies: Int, probes: Int, probe_count: Int, probe_size: Int) -> Vector:
    """The least energy among the probes, each of which is a list of pixels."""
    least = Variable(emit.vector(math.inf))
    with emit.loop(probe_count) as probe:
        energy = Variable(emit.vector(0.0))
        with emit.loop(probe_size) as member:
            energy.value += (energies + probes.entry(probe * probe_size + member) * VECTOR_BYTES).load()
        least.value = least.value.at_most(energy.value.total())
    return least.value


@codelet
def scatter(
    emit: Emitter,
    tile: Int,
    count: Int,
    parameters: Int,
    target: Int,
    points: Int,
    stream: Int,
    *,
    vectors: int,
    activation: str,
) -> None:
    """Write activation(scale * pixel + shift) to the offsets in `points`, skipping the negative ones."""

    held = {
        at: load_parameters(parameters, at) for at in range(0, min(vectors, _UNROLLED) * VECTOR_BYTES, VECTOR_BYTES)
    }

    def write(store: Callable[[Int, Vector], None], pixel: Int, to: Int, channel: Int | int) -> None:
        scale, shift, *others = held[channel] if isinstance(channel, int) else load_parameters(parameters, channel)
        store(to + channel, ACTIVATIONS[activation]((pixel + channel).load().fma(scale, shift), *others))

    for streams, store in enumerate((Int.store, Int.stream)):
        with emit.when(stream.equals(streams)), emit.loop(count) as point:
            offset, pixel = points.entry(point), tile + point * (vectors * VECTOR_BYTES)
            with emit.when(offset > -1):
                _for_each_vector(emit, vectors, functools.partial(write, store, pixel, target + offset))
