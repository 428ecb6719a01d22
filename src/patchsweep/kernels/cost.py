"""The cost model: which ways there are to run a layer, and what each costs in cycles of one core and in bytes.

Nothing is timed, so a plan is the same from run to run. The constants were fitted on Zen 5; only their ratios matter.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from patchsweep.geometry import Shape, ceil_div, round_up, shrunk
from patchsweep.kernels.algorithms import FFT_NOISE, Algorithm
from patchsweep.kernels.fused import FusedLayer, Method, even_block, scratch_size, tile_counts
from patchsweep.kernels.product import ROWS, WIDEST
from patchsweep.kernels.vector import CACHE_LINE, MULTIPLIES_BFLOAT16, VECTOR_BYTES, vectors

_TILES = {"winograd": (4, 5, 6, 7, 8), "fft": (8, 10, 12, 14, 16, 20, 24, 32)}
_MOST_TILE_POINTS, _FEW_TILES, _FEW_PIXELS = 4096, 24, 64
L2, L3 = 900 << 10, 32 << 20
_LAUNCH = 30_000  # waking the threads and waiting for them

# Rounding error as a share of the largest value is about _ERROR * noise * sqrt(channels). A tile that is `contrast`
# times stronger than its weakest window gives that window `contrast` times the error, which must stay in _BUDGET.
_ERROR, _BUDGET, _LEAST_CONTRAST = 2.7e-8, 6e-5, 4.0
MOST_CONTRAST = 64.0
_PEAK = 5.0  # a map's largest value over the amplitude of its strongest tile
_MOST_HEADROOM = 40.0  # even a quiet transform's errors would add up over a few layers
_USUAL_AMPLITUDE = 2.0  # of a strong tile in a network whose input is normalised
_USUAL_RANGE = 5.0  # the amplitude of the strongest tile over that of the faintest pixel that is normalised
_MOST_ROUNDED_NOISE, _MOST_ROUNDED_CONTRAST = 3.0, 16.0  # in bfloat16
_DEPTH_BUDGET = 1.1e-4  # errors also grow from layer to layer, so a layer may add this over the number of layers


@dataclass(frozen=True)
class Option:
    method: Method
    cycles: float  # summed over the threads, idle time included
    tile_cycles: float  # the share of each of the kernel's tiles
    weight_bytes: int
    scratch_bytes: int


_algorithm = functools.cache(Algorithm)


def _rounding_error(noise: float, channels: int) -> float:
    return _ERROR * noise * math.sqrt(max(channels, 16))


def headroom(noise: float, channels: int) -> float:
    """The amplitude of a transform's outputs at which their errors use up the budget of results of size 1."""
    return min(_BUDGET / _rounding_error(noise, channels) / _PEAK, _MOST_HEADROOM)


def _suits_later_layers(layer: FusedLayer, algorithm: Algorithm) -> bool:
    """False for a noisy transform if the guard would send most tiles of an ordinary image to the direct sums."""
    needed = max(_USUAL_AMPLITUDE * math.sqrt(layer.bounded_gain), _USUAL_RANGE * bool(layer.normalised_gain))
    return needed < math.inf and (algorithm.noise <= FFT_NOISE or needed <= headroom(algorithm.noise, layer.channels))


def _launch_cycles(threads: int) -> float:
    return threads * _LAUNCH if threads > 1 else _LAUNCH / 4


def _direct(layer: FusedLayer, outputs: Sequence[int]) -> Algorithm:
    tile = tuple((m - 1) * step + k for m, step, k in zip(outputs, layer.stride, layer.kernel, strict=True))
    return _algorithm("direct", tile, layer.kernel, layer.stride)


def _direct_algorithm(layer: FusedLayer, size: Shape, threads: int) -> Algorithm:
    """Tiles of about 128 outputs in long rows, fewer for wide layers, that divide the maps evenly."""
    wide = max(layer.channels, *(finish.channels for finish in layer.finishes)) > 256
    most = {1: (128,), 2: (4, 32), 3: (2, 4, 16)}[len(size) - 1]
    lattice = map(ceil_div, size[1:], layer.dilation[1:])
    outputs = [ceil_div(n, ceil_div(n, min(m, 16) if wide else m)) for n, m in zip(lattice, most, strict=True)]
    # Small maps fill a tile with several of the batch, unless their windows outgrow the cache.
    room = min(
        (64 if wide else 128) // math.prod(outputs), max(L2 // (8 * layer.channels * math.prod(layer.kernel)), ROWS)
    )
    outputs.insert(0, ceil_div(size[0], round_up(ceil_div(size[0], max(room, 1)), threads)))
    return _direct(layer, outputs)


@functools.cache
def _transforms(kernel: Shape, may_round: bool) -> list[Algorithm]:
    found = []
    for family, sizes in _TILES.items():
        for side in sizes:
            tile = tuple(side if taps > 1 else 1 for taps in kernel)
            fits = all(size > taps or size == 1 for size, taps in zip(tile, kernel, strict=True))
            if fits and 1 < math.prod(tile) <= _MOST_TILE_POINTS:
                found.append(_algorithm(family, tile, kernel))
    return found + [replace(each, packing=2) for each in found if may_round and each.noise <= _MOST_ROUNDED_NOISE]


def _product_cycles(depth: int, outputs: int) -> float:
    """For one row. Two multiply-adds issue each cycle, unless a single vector of outputs leaves them short of loads."""
    count = vectors(outputs)
    return (depth + 2) * count * (0.65 if count == 1 else 0.5)


def _tile_cycles(layer: FusedLayer, algorithm: Algorithm) -> float:
    """The work on one tile whose data are all in the cache."""
    outputs, pixels = layer.finishes[0].channels, math.prod(algorithm.outputs)
    gathering = sum(2 + vectors(part.channels) * (4 + 2.5 * part.cells * (part.cells > 1)) for part in layer.parts)
    cycles = 300 + math.prod(algorithm.tile) * gathering
    if algorithm.products:
        transforms = (vectors(layer.channels) + vectors(outputs)) * (3 + len(algorithm.tile))
        cycles += algorithm.products * (transforms + _product_cycles(layer.channels // algorithm.packing, outputs))
    elif layer.is_depthwise:
        cycles += pixels * math.prod(layer.kernel) * vectors(outputs)
    elif layer.weight is not None:
        cycles += round_up(pixels, ROWS // 2) * _product_cycles(layer.weight[0].size, outputs)
    for finish in layer.finishes:
        head = 0 if finish.matrix is None else _product_cycles(finish.matrix.shape[1], finish.channels)
        cycles += pixels * (head + 6 * vectors(finish.channels))
    return cycles


def _methods(base: Method, weight_bytes: int, tiles: int) -> Iterator[Method]:
    """Small blocks stay in the cache. Large weights need large blocks, to be read from memory less often."""
    large = weight_bytes > L3 // 2
    yield from (replace(base, block=block) for block in ((24, 64, 128) if large else (8, 24)))
    if large:
        yield from (replace(base, block=block, shared=True) for block in (64, 256))
    elif tiles <= _FEW_TILES:
        yield replace(base, block=_FEW_TILES, shared=True)


def _transform_cycles(layer: FusedLayer, method: Method, weight_bytes: int, tiles: int, threads: int) -> float:
    """The cycles that a transform method spends on top of its tiles' own: memory traffic, padding and idle threads."""
    algorithm, outputs = method.algorithm, layer.finishes[0].channels
    block = even_block(tiles, method, threads)
    blocks = ceil_div(tiles, block)
    spectrum = algorithm.products * (vectors(layer.channels) / algorithm.packing + vectors(outputs)) * VECTOR_BYTES
    working = block * spectrum * 0.6
    in_memory = min((weight_bytes + 2 * working) / L3, 1) ** 2  # the share of the traffic that misses every cache
    cycles = blocks * weight_bytes * (weight_bytes + working > L2) * (0.03 + 0.04 * in_memory)
    spilled = tiles * spectrum * (1.4 if method.shared else 1) * min(max(working / L2 - 0.5, 0), 1)
    # A transform takes one vector of channels at a time. A large one loses each line before it needs the next vector.
    visits = CACHE_LINE // VECTOR_BYTES if algorithm.products * CACHE_LINE > L2 // 8 else 1
    cycles += visits * spilled * (0.05 + 0.35 * in_memory)
    cycles += (
        (round_up(tiles, ROWS // 2) - tiles)
        * algorithm.products
        * _product_cycles(layer.channels // algorithm.packing, outputs)
    )
    if method.shared:
        return cycles + (3 * blocks - 1) * _launch_cycles(threads)
    busiest = min(ceil_div(blocks, threads) * block, tiles)
    return cycles + max(busiest * threads - tiles, 0) * (cycles / tiles + _tile_cycles(layer, algorithm))


def _direct_options(layer: FusedLayer, size: Shape, threads: int, weight_bytes: int) -> Iterator[Option]:
    """Threads take tiles of their own. On a small map with many outputs, they may share one tile's weights instead."""
    methods = [Method(_direct_algorithm(layer, size, threads), 4)]
    is_wide = layer.weight is not None and not layer.is_depthwise and vectors(len(layer.weight)) >= 2 * WIDEST
    if is_wide and threads > 1 and math.prod(size) <= _FEW_PIXELS:
        methods.append(Method(_direct(layer, shrunk(size, layer.dilation)), 1, shared=True))
    for method in methods:
        tiles = math.prod(tile_counts(layer, method.algorithm, size))
        each = _tile_cycles(layer, method.algorithm) + weight_bytes * 0.04 * (weight_bytes > L2 or tiles <= threads)
        if method.shared:
            cycles = tiles * (1.1 * each + _launch_cycles(threads))
        else:
            cycles = round_up(tiles, threads) * each + _launch_cycles(threads)
        yield Option(method, cycles, each, weight_bytes, scratch_size(layer, method, threads))


def options_for(
    layer: FusedLayer, size: Shape, threads: int, depth: int, precision: str, sides: Mapping[str, Shape] = _TILES
) -> list[Option]:
    """Every accurate way to compute `size` outputs of one of `depth` spatial convolutions. The first is direct."""
    matrices = [layer.weight, *(finish.matrix for finish in layer.finishes)]
    # The direct weights are always there, for the tiles that can't be transformed. Their offset table is int64.
    direct_bytes = sum(m[0].size * (vectors(len(m)) * VECTOR_BYTES + 8) for m in matrices if m is not None)
    found, fastest = [*_direct_options(layer, size, threads, direct_bytes)], dict[tuple[str, int], float]()
    may_round = precision == "bfloat16" and MULTIPLIES_BFLOAT16 and layer.channels % 2 == 0
    for algorithm in [] if layer.is_depthwise else _transforms(layer.kernel, may_round):
        error = _rounding_error(algorithm.noise, layer.channels)
        contrast = min(_BUDGET / error, MOST_CONTRAST if algorithm.packing == 1 else _MOST_ROUNDED_CONTRAST)
        is_offered = max(algorithm.tile) in sides.get(algorithm.family, ()) and _suits_later_layers(layer, algorithm)
        if not is_offered or contrast < _LEAST_CONTRAST or error * depth > _DEPTH_BUDGET:
            continue
        weight_bytes = algorithm.products * layer.channels * vectors(layer.finishes[0].channels) * VECTOR_BYTES
        weight_bytes //= algorithm.packing
        held = direct_bytes * algorithm.packing + weight_bytes  # rounded weights are transformed from a copy
        tiles = math.prod(tile_counts(layer, algorithm, size))
        cycles = tiles * _tile_cycles(layer, algorithm)
        if cycles > fastest.get(kind := (algorithm.family, algorithm.packing), math.inf):
            continue  # a smaller tile is both faster and lighter
        base = Method(algorithm, 1, False, contrast, headroom(algorithm.noise, layer.channels))
        for method in _methods(base, weight_bytes, tiles):
            total = cycles + _transform_cycles(layer, method, weight_bytes, tiles, threads)
            scratch, fastest[kind] = scratch_size(layer, method, threads), min(total, fastest.get(kind, math.inf))
            found.append(Option(method, total + _launch_cycles(threads), total / tiles, held, scratch))
    return found
