"""Codelets that move pixels between channels-last maps and tiles, and do the cheap work on the way."""

import functools
import math
import operator

from patchsweep.kernels.activations import ACTIVATIONS
from patchsweep.kernels.codelet import codelet
from patchsweep.kernels.vector import LANES, VECTOR_BYTES, Emitter, Int, Variable, Vector

PARAMETERS = 4  # vectors for each vector of channels: scale, shift and the activation's two


@codelet
def gather(
    emit: Emitter,
    source: Int,
    points: Int,
    count: Int,
    vectors: Int,
    tile: Int,
    window: Int,
    gains: Int,
    energies: Int,
    probes: Int,
    probe_count: Int,
    probe_size: Int,
    *,
    pool: str,
    cells: int,
    guarded: bool,
) -> Vector | None:
    """Copy the pixels at the offsets in `points` to `tile`, each the "max" or "sum" over the offsets in `window`.

    If `guarded`, return the tile's energy over that of its weakest probe; a NaN or an infinity in it gives no finite
    result. A pixel's energy is the sum over its channels of (value * gain)^2. A probe is a list of pixels.
    """
    combine = Vector.maximum if pool == "max" else operator.add
    offsets = [window.entry(cell) for cell in range(cells)]
    pitch = vectors * VECTOR_BYTES
    total = Variable(emit.vector(0.0))
    with emit.loop(count) as point:
        pixel, to = source + points.entry(point), tile + point * pitch
        energy = Variable(emit.vector(0.0))
        with emit.loop(pitch, VECTOR_BYTES) as channel:
            value = functools.reduce(combine, [(pixel + channel + offset).load() for offset in offsets])
            (to + channel).store(value)
            if guarded:
                weighted = value * (gains + channel).load()
                energy.value = weighted.fma(weighted, energy.value)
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
    vectors: Int,
    parameters: Int,
    target: Int,
    points: Int,
    stream: Int,
    *,
    activation: str,
) -> None:
    """Write activation(scale * pixel + shift) to the offsets in `points`, skipping the negative ones."""
    pitch = vectors * VECTOR_BYTES
    for streams, store in enumerate((Int.store, Int.stream)):
        with emit.when(stream.equals(streams)), emit.loop(count) as point:
            offset = points.entry(point)
            with emit.when(offset > -1), emit.loop(pitch, VECTOR_BYTES) as channel:
                own = parameters + channel * PARAMETERS
                scale, shift, *others = ((own + number * VECTOR_BYTES).load() for number in range(PARAMETERS))
                value = (tile + point * pitch + channel).load().fma(scale, shift)
                store(target + offset + channel, ACTIVATIONS[activation](value, *others))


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
