"""A fused layer made ready for the tile loop: its packed weights, its tables and its scratch memory."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchsweep.geometry import Region, Shape, ceil_div, round_up
from patchsweep.kernels import moves, tiled
from patchsweep.kernels.algorithms import Algorithm
from patchsweep.kernels.product import ROWS, depthwise, panels, product
from patchsweep.kernels.softmax import softmax
from patchsweep.kernels.threads import share
from patchsweep.kernels.transform import scratch_bytes, transform
from patchsweep.kernels.vector import LANES, VECTOR_BYTES
from patchsweep.kernels.weights import channel_gains, pack_direct, pack_transformed

LINE = 64  # bytes in a cache line
_STREAM_FROM = 24 << 20  # a larger map won't be in the cache when it is read, so it is written past it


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
    """An optional pooling, an optional convolution and per-pixel work, done in one pass over a map."""

    channels: int
    dilation: Shape
    finishes: list[Finish]  # the first has no matrix
    weight: np.ndarray | None = None  # (outputs, channels, *kernel), or (channels, 1, *kernel) if depthwise
    pool: str = "max"
    window: list[Shape] = field(default_factory=list)  # the offsets that are pooled, if any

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


def vectors(channels: int) -> int:
    return ceil_div(channels, LANES)


def tile_counts(size: Shape, outputs: Shape, dilation: Shape) -> Shape:
    """How many tiles cover each axis of a map."""
    axes = zip(size, outputs, dilation, strict=True)
    return tuple(n // (m * d) * d + min(d, n % (m * d)) for n, m, d in axes)


def even_block(tiles: int, method: Method, threads: int) -> int:
    """The block size, at most the method's, that gives every thread the same number of blocks."""
    workers = 1 if method.shared else threads
    block = ceil_div(tiles, round_up(ceil_div(tiles, method.block), workers))
    return min(round_up(block, ROWS), method.block)


def _lift(values: Sequence[int], fill: int = 1) -> Shape:
    return (fill,) * (3 - len(values)) + tuple(values)


def memory_layout(layer: FusedLayer, method: Method) -> tuple[dict[str, int], int, int]:
    """The job's offsets and pitches, the bytes that each thread needs, and the bytes that a block needs."""
    algorithm, points = method.algorithm, math.prod(method.algorithm.tile)
    inputs, outputs = vectors(layer.channels), vectors(layer.finishes[0].channels)
    widest = max(vectors(finish.channels) for finish in layer.finishes) * VECTOR_BYTES
    output_bytes = round_up(math.prod(algorithm.outputs), ROWS) * widest
    sizes = {
        "points": points * 8,
        "gathered": points * inputs * VECTOR_BYTES if layer.weight is not None else output_bytes,
        "energies": points * VECTOR_BYTES,
        "scratch": scratch_bytes(algorithm),
        "outputs": output_bytes,
        "spare": output_bytes,
    }
    *offsets, own = itertools.accumulate((round_up(size, LINE) for size in sizes.values()), initial=0)
    layout = dict(zip(sizes, offsets, strict=True))

    def pitch(count: int) -> int:  # an odd number of lines spreads the frequencies over the cache's sets
        return (ceil_div(round_up(method.block, ROWS) * count * VECTOR_BYTES, LINE) | 1) * LINE

    start = round_up(method.block, LINE)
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


def _offsets(shape: Sequence[int], within: Sequence[int]) -> np.ndarray:
    """The flat positions of a box at the origin of a larger one."""
    return np.arange(math.prod(within)).reshape(within)[Region.of(shape).index].ravel()


def _probes(algorithm: Algorithm, channels: int) -> np.ndarray:
    """Small boxes in a tile, such that each output's window holds a whole one. Few channels need more pixels."""
    box = [1 if channels >= 16 else ceil_div(taps, 2) for taps in algorithm.kernel]
    axes = zip(algorithm.tile, algorithm.kernel, box, strict=True)
    corners = itertools.product(*(range(taps - side, size - side + 1, taps - side + 1) for size, taps, side in axes))
    starts = np.ravel_multi_index(tuple(np.array(list(corners)).T), algorithm.tile)
    return starts[:, None] + _offsets(box, algorithm.tile)


class PreparedLayer:
    """A layer with its weights transformed and its codelets compiled, for one algorithm."""

    def __init__(self, layer: FusedLayer, algorithm: Algorithm) -> None:
        self.layer, self.algorithm = layer, algorithm
        self._arrays: list[np.ndarray] = []
        self._job = job = np.zeros(1, tiled.JOB)
        job["channels"], job["vectors"] = layer.channels, vectors(layer.channels)
        job["out_vectors"], job["products"] = vectors(layer.finishes[0].channels), algorithm.products
        job["dilation"], job["tile"] = _lift(layer.dilation), _lift(algorithm.tile)
        job["tile_outputs"], job["product"] = _lift(algorithm.outputs), product()
        job["gather"] = moves.gather(
            vectors=vectors(layer.channels),
            pool=layer.pool,
            cells=len(layer.window) or 1,
            guarded=algorithm.products > 0,
        )
        deepest = max(layer.channels, *(finish.channels for finish in layer.finishes))
        job["counting"] = self._keep(np.arange(deepest) * 4)
        self._finishes = np.array([self._finish(finish) for finish in layer.finishes], tiled.FINISH)
        if layer.weight is not None:
            self._prepare_direct(layer.weight)
            if algorithm.products:
                self._prepare_transforms(layer.weight)

    def _keep(self, array: np.ndarray) -> int:
        self._arrays.append(np.ascontiguousarray(array))
        return self._arrays[-1].ctypes.data

    def _finish(self, finish: Finish) -> tuple[int, ...]:
        count = vectors(finish.channels)
        table = np.zeros((moves.PARAMETERS, count * LANES), np.float32)
        for row, values in zip(table, (finish.scale, finish.shift, *finish.parameters), strict=True):
            row[: finish.channels] = values
        parameters = self._keep(table.reshape(-1, count, LANES).swapaxes(0, 1))
        rows = self._keep(np.arange(round_up(math.prod(self.algorithm.outputs), ROWS)) * count * VECTOR_BYTES)
        weights, depth = (
            (0, 0) if finish.matrix is None else (self._keep(pack_direct(finish.matrix)), len(finish.matrix.T))
        )
        scatter = (softmax if "softmax" in finish.activation else moves.scatter)(
            vectors=count, activation=finish.activation
        )
        return weights, depth, count, scatter, parameters, rows

    def _prepare_direct(self, weight: np.ndarray) -> None:
        job, algorithm, pitch = self._job, self.algorithm, vectors(self.layer.channels) * VECTOR_BYTES
        rows = _offsets(algorithm.outputs, algorithm.tile) * pitch
        terms = _offsets(algorithm.kernel, algorithm.tile)[:, None] * pitch + np.arange(weight.shape[1]) * 4
        job["direct_rows"] = self._keep(np.resize(rows, round_up(len(rows), ROWS)))
        job["direct_terms"], job["direct_depth"] = self._keep(terms), terms.size
        job["direct_weights"] = self._keep(pack_direct(weight, by_vector=self.layer.is_depthwise))
        job["direct"] = depthwise() if self.layer.is_depthwise else product()

    def _prepare_transforms(self, weight: np.ndarray) -> None:
        job, algorithm = self._job, self.algorithm
        job["forward"] = transform(algorithm=algorithm, role="forward")
        job["inverse"] = transform(algorithm=algorithm, role="inverse")
        job["weights"] = self._keep(pack_transformed(weight, algorithm))
        job["gains"] = self._keep(channel_gains(weight))
        probes = _probes(algorithm, self.layer.channels)
        job["probes"], (job["probe_count"], job["probe_size"]) = self._keep(probes), probes.shape

    def bind(
        self, method: Method, source: np.ndarray, target: np.ndarray, scratch: np.ndarray, threads: int
    ) -> Callable[[], None]:
        """Return a function that fills `target` from `source`. Both are channels-last views of lasting buffers.

        Whole vectors are read and written, so each pixel needs room after its last channel. `target` is aligned.
        """
        jobs, algorithm, size = self._job.copy(), self.algorithm, target.shape[:-1]
        layout, own, block_bytes = memory_layout(self.layer, method)
        counts = tile_counts(size, algorithm.outputs, self.layer.dilation)
        tiles = math.prod(counts)
        block = even_block(tiles, method, threads)
        window = np.array(self.layer.window or [(0,) * len(size)])
        fetches, fetch_step = self._fetches(block, window, source.strides[:-1])
        tables = {
            "window": window @ source.strides[:-1],
            "block_rows": np.arange(round_up(block, ROWS)) * vectors(self.layer.channels) * VECTOR_BYTES,
            "fetches": fetches,
        }
        fields = layout | {
            "source": source.ctypes.data,
            "source_strides": _lift(source.strides[:-1], 0),
            "target": target.ctypes.data,
            "target_strides": _lift(target.strides[:-1], 0),
            "stream": target.strides[0] * len(target) > _STREAM_FROM,
            "size": _lift(size),
            "counts": _lift(counts),
            "block": block,
            "fetch_step": 0 if method.shared else fetch_step,
            "threads": threads,
            "memory": scratch.ctypes.data,
            "own_bytes": own,
            "block_bytes": 0 if method.shared else block_bytes,
            "limit": method.contrast**2 * math.prod(algorithm.tile) / max(jobs["probe_size"][0], 1),
        }
        for name, value in (fields | {name: table.ctypes.data for name, table in tables.items()}).items():
            jobs[name] = value
        phases = [(tiled.WHOLE, 0, tiles)]
        if method.shared:
            steps = (tiled.FORWARD, tiled.MULTIPLY, tiled.INVERSE)
            phases = [(phase, first, min(first + block, tiles)) for first in range(0, tiles, block) for phase in steps]
        return functools.partial(self._run, jobs, phases, threads, tables)

    def _run(self, jobs: np.ndarray, phases: Sequence[Shape], threads: int, _kept_alive: Any) -> None:
        for phase in phases:
            share(functools.partial(tiled.run, jobs, self._finishes, *phase), threads)

    def _fetches(self, block: int, window: np.ndarray, strides: Shape) -> tuple[np.ndarray, int]:
        """Share the rows under a block among the frequencies, whose products fetch the next block's from memory.

        Returns each frequency's offset from the block's corner, and the bytes to advance for each term of its sum.
        """
        algorithm, dilation = self.algorithm, self.layer.dilation
        rows = np.array(list(np.ndindex(*algorithm.tile[:-1], 1))) * dilation
        starts = np.unique((rows[:, None] + window)[..., :-1] @ np.array(strides[:-1], int))
        parts = max(algorithm.products // len(starts), 1)
        length = (block * algorithm.outputs[-1] + (algorithm.kernel[-1] - 1) * dilation[-1]) * strides[-1] // parts
        terms = ceil_div(block, ROWS) * self.layer.channels * len(list(panels(self._job["out_vectors"][0])))
        offsets = starts[:, None] + np.arange(parts) * length
        return np.resize(offsets, algorithm.products), min(ceil_div(length, terms), LINE)


def export(source: np.ndarray, target: np.ndarray, threads: int) -> None:
    """Copy a channels-last map into a channel-first array."""
    channels, *size = target.shape
    if channels == 1 or size[-1] < LANES or target.dtype != np.float32 or target.strides[-1] != 4:
        target[...] = np.moveaxis(source, -1, 0)
        return
    pixels = (source.ctypes.data, *_lift(source.strides[:-1], 0))
    planes = (target.ctypes.data, target.strides[0], *_lift(target.strides[1:], 0)[:2])
    transpose = moves.transpose()
    share(functools.partial(tiled.export, transpose, pixels, planes, channels, *_lift(size)), threads)
