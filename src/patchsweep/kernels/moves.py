"""Codelets that move pixels between channels-last maps and tiles, and do the cheap work on the way."""

import functools
import math
import operator
from collections.abc import Callable

from patchsweep.kernels.activations import ACTIVATIONS
from patchsweep.kernels.codelet import codelet
from patchsweep.kernels.vector import LANES, VECTOR_BYTES, Emitter, Int, Variable, Vector

PARAMETERS = 4  # vectors for each vector of channels: scale, shift and the activation's two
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
    # The processor's maximum drops NaN, so one comparison for each two values looks for it.
    pairs = zip(values[::2], [*values[1::2], values[0]], strict=False)
    has_nan = functools.reduce(operator.or_, [first.either_is_nan(second) for first, second in pairs])
    return has_nan.choose(math.nan, functools.reduce(Vector.at_least, values))


@codelet
def gather(
    emit: Emitter,
    source: Int,
    points: Int,
    count: Int,
    tile: Int,
    window: Int,
    gains: Int,
    energies: Int,
    probes: Int,
    probe_count: Int,
    probe_size: Int,
    *,
    vectors: int,
    pool: str,
    cells: int,
    guarded: bool,
) -> Vector | None:
    """Copy the pixels at the offsets in `points` to `tile`, each the "max" or "sum" over the offsets in `window`.

    If `guarded`, return the tile's energy over that of its weakest probe; a NaN or an infinity in it gives no finite
    result. A pixel's energy is the sum over its channels of (value * gain)^2. A probe is a list of pixels.
    """
    sources = [source + window.entry(cell) for cell in range(cells)]
    total = Variable(emit.vector(0.0))
    with emit.loop(count) as point:
        offset, to = points.entry(point), tile + point * (vectors * VECTOR_BYTES)
        energy = Variable(emit.vector(0.0))

        def copy(channel: Int | int) -> None:
            value = _pool(pool, [(cell + offset + channel).load() for cell in sources])
            (to + channel).store(value)
            if guarded:
                weighted = value * (gains + channel).load()
                energy.value = weighted.fma(weighted, energy.value)

        _for_each_vector(emit, vectors, copy)
        if guarded:
            (energies + point * VECTOR_BYTES).store(energy.value)
            total.value += energy.value
    if not guarded:
        return None
    weakest = Variable(emit.vector(math.inf))
    with emit.loop(probe_count) as probe:
        energy = Variable(emit.vector(0.0))
        with emit.loop(probe_size) as member:
            energy.value += (energies + probes.entry(probe * probe_size + member) * VECTOR_BYTES).load()
        weakest.value = weakest.value.at_most(energy.value.total())
    return total.value.total() / (weakest.value + 1e-37)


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


@codelet
def transpose(emit: Emitter, source: Int, pitch: Int, width: Int, channels: Int, target: Int, plane: Int) -> None:
    """Copy a row of at least LANES channels-last pixels to channel-first planes that lie `plane` bytes apart."""
    half = LANES // 2
    zips = [[lane // 2 + start + lane % 2 * LANES for lane in range(LANES)] for start in (0, half)]
    with emit.loop(channels, LANES) as channel, emit.loop(width, LANES) as step:
        x = (step < width - LANES).choose(step, width - LANES)  # the last block overlaps the one before
        block = [(source + (x + row) * pitch + channel * 4).load() for row in range(LANES)]
        for _ in range(half.bit_length()):
            block = [block[row].shuffle(lanes, block[row + half]) for row in range(half) for lanes in zips]
        for row, values in enumerate(block):
            with emit.when(channel + row < channels):
                (target + (channel + row) * plane + x * 4).store(values)
