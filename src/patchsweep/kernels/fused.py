"""A fused layer as data: what it computes, the method that it runs by, and the scratch memory that this takes."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchsweep.geometry import Shape, ceil_div, round_up
from patchsweep.kernels.algorithms import Algorithm
from patchsweep.kernels.moves import Part
from patchsweep.kernels.product import ROWS
from patchsweep.kernels.transform import scratch_bytes
from patchsweep.kernels.vector import CACHE_LINE, VECTOR_BYTES, vectors


@dataclass
class Finish:
    """Per pixel: an optional (outputs, inputs) matrix, then activation(scale * value + shift, *parameters)."""

    channels: int
    activation: str = "identity"
    parameters: tuple[Any, Any] = (0.0, 0.0)
    scale: Any = 1.0
    shift: Any = 0.0
    matrix: np.ndarray | None = None


@dataclass
class FusedLayer:
    """Gathering, an optional convolution and per-pixel work, done in one pass. The first axis is the batch."""

    parts: list[Part]  # where channels follow others, those fill whole vectors
    stride: Shape
    dilation: Shape
    finishes: list[Finish]  # the first has no matrix
    weight: np.ndarray | None = None  # (outputs, channels, *kernel), or (channels, 1, *kernel) if depthwise
    # The variance that noise of variance 1 in each input channel has when it reaches two kinds of later layer:
    bounded_gain: float = 0.0  # a function whose results are at most 1; infinite ahead of a pole or a jump
    normalised_gain: float = 0.0  # a normalisation of each pixel

    @property
    def channels(self) -> int:
        return sum(part.channels for part in self.parts if not part.combine)

    @property
    def is_depthwise(self) -> bool:
        return self.weight is not None and self.weight.shape[1] != self.channels

    @property
    def kernel(self) -> Shape:
        return (1,) * len(self.dilation) if self.weight is None else self.weight.shape[2:]


@dataclass(frozen=True)
class Method:
    """How a layer runs. `block` tiles are multiplied at a time: by each thread alone or, if `shared`, by all."""

    algorithm: Algorithm
    block: int
    shared: bool = False
    contrast: float = math.inf  # a tile whose amplitude exceeds its weakest window's by more is computed directly
    headroom: float = math.inf  # the amplitude of outputs whose rounding errors just suit results of size 1


def energy_ceiling(headroom: float, gain: float, channel_gains: np.ndarray) -> float:
    """The most energy, for each pixel of a tile, that may be transformed ahead of later layers with this `gain`."""
    return headroom**2 * float(np.square(channel_gains.clip(0)).sum()) / gain if gain else math.inf


def tile_counts(layer: FusedLayer, algorithm: Algorithm, size: Any, least: Any = min) -> tuple[Any, ...]:
    """How many tiles cover each axis of a map. With `np.minimum` as `least`, the sizes may be arrays."""
    axes = zip(size, algorithm.outputs_at(layer.stride), layer.dilation, strict=True)
    return tuple(n // (m * d) * d + least(d, n % (m * d)) for n, m, d in axes)


def even_block(tiles: int, method: Method, threads: int) -> int:
    """The block size, at most the method's, that gives every thread the same number of blocks."""
    workers = 1 if method.shared else threads
    block = ceil_div(tiles, round_up(ceil_div(tiles, method.block), workers))
    rows = ROWS if tiles > workers * method.block else ROWS // 2
    return min(round_up(block, rows if method.algorithm.products else 1), method.block)


def odd_lines(size: int) -> int:
    """A pitch of at least so many bytes that spreads its rows over the cache's sets."""
    return (ceil_div(size, CACHE_LINE) | 1) * CACHE_LINE


def memory_layout(layer: FusedLayer, method: Method) -> tuple[dict[str, int], int, int]:
    """The job's offsets and pitches, the bytes that each thread needs, and the bytes that a block needs."""
    algorithm, points = method.algorithm, math.prod(method.algorithm.tile)
    inputs, outputs = vectors(layer.channels), vectors(layer.finishes[0].channels)
    widest = max(vectors(finish.channels) for finish in layer.finishes) * VECTOR_BYTES
    output_bytes = round_up(math.prod(algorithm.outputs), ROWS) * widest
    sizes = {
        "points": points * 8,
        "corners": len(layer.parts) * 8,
        "gathered": points * inputs * VECTOR_BYTES if layer.weight is not None else output_bytes,
        "energies": points * VECTOR_BYTES,
        "scratch": scratch_bytes(algorithm),
        "outputs": output_bytes,
        "spare": output_bytes,
    }
    *offsets, own = itertools.accumulate((round_up(size, CACHE_LINE) for size in sizes.values()), initial=0)
    layout = dict(zip(sizes, offsets, strict=True))

    def pitch(count: int) -> int:
        return odd_lines(round_up(method.block, ROWS) * count * VECTOR_BYTES)

    start = round_up(method.block, CACHE_LINE)
    if method.shared:
        results = start + algorithm.products * pitch(inputs)
        layout |= {
            "spectra": start,
            "spectra_pitch": pitch(inputs),
            "results": results,
            "results_pitch": pitch(outputs),
        }
        return layout, own, results + algorithm.products * pitch(outputs)
    # Each frequency's results overwrite the spectra of the one before, which halves the cache that a block needs.
    both = pitch(max(inputs, outputs))
    layout |= {"spectra": start + both, "spectra_pitch": both, "results": start, "results_pitch": both}
    return layout, own, start + (algorithm.products + 1) * both


def scratch_size(layer: FusedLayer, method: Method, threads: int) -> int:
    _, own, block = memory_layout(layer, method)
    return threads * own + block * (1 if method.shared else threads)
