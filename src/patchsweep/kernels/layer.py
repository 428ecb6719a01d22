"""A fused layer made ready for the tile loop: its packed weights, its tables and its scratch memory."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchsweep.geometry import Region, Shape, ceil_div, every, round_up
from patchsweep.kernels import moves, tiled
from patchsweep.kernels.algorithms import Algorithm
from patchsweep.kernels.fused import Finish, FusedLayer, Method, energy_ceiling, even_block, memory_layout, tile_counts
from patchsweep.kernels.memory import STREAM_FROM
from patchsweep.kernels.product import ROWS, depthwise, panels, product
from patchsweep.kernels.softmax import softmax
from patchsweep.kernels.threads import Team
from patchsweep.kernels.transform import transform
from patchsweep.kernels.vector import CACHE_LINE, LANES, VECTOR_BYTES, vectors
from patchsweep.kernels.weights import Form, PackedWeights, pack_direct

ORIGIN = np.zeros(1, np.int64)


@dataclass(frozen=True)
class Source:
    """Where a Part's pixels lie, in bytes from `address`: the sum of an entry for each axis and a cell of `window`."""

    address: int
    offsets: Sequence[np.ndarray]  # with HOLE added where the pixel is padding
    window: np.ndarray
    rows: np.ndarray  # the cells, without their offsets along the last axis


def lift(values: Sequence[int], fill: int = 1) -> Shape:
    return (fill,) * (tiled.AXES - len(values)) + tuple(values)


def _offsets(shape: Sequence[int], within: Sequence[int], stride: Shape = ()) -> np.ndarray:
    """The flat positions of a box at the origin of a larger one."""
    return np.arange(math.prod(within)).reshape(within)[every(stride)][Region.of(shape).index].ravel()


@functools.lru_cache(256)
def _probes(algorithm: Algorithm, channels: int) -> np.ndarray:
    """Small boxes in a tile, such that each output's window holds a whole one. Few channels need more pixels."""
    box = [1 if channels >= 16 else ceil_div(taps, 2) for taps in algorithm.kernel]
    axes = zip(algorithm.tile, algorithm.kernel, box, strict=True)
    corners = itertools.product(*(range(taps - side, size - side + 1, taps - side + 1) for size, taps, side in axes))
    starts = np.ravel_multi_index(tuple(np.array(list(corners)).T), algorithm.tile)
    return starts[:, None] + _offsets(box, algorithm.tile)


class PreparedLayer:
    """A layer with its weights transformed and its codelets compiled, for one algorithm.

    Without `weights`, the caller packs them, and gives their addresses to `BoundLayer.move`.
    """

    def __init__(self, layer: FusedLayer, algorithm: Algorithm, weights: PackedWeights | None) -> None:
        self.layer, self.algorithm = layer, algorithm
        self._tables: list[np.ndarray] = []  # of each finish's parameters
        self._arrays: list[np.ndarray] = []
        self._gains = np.ones(layer.channels, np.float32)  # by which each channel counts in a tile's energy
        self._job = job = np.zeros(1, tiled.JOB)
        job["depth"], job["vectors"] = layer.channels // algorithm.packing, vectors(layer.channels)
        job["out_vectors"], job["products"] = vectors(layer.finishes[0].channels), algorithm.products
        job["kernel"], job["stride"], job["dilation"] = lift(layer.kernel), lift(layer.stride), lift(layer.dilation)
        job["tile"], job["computed"] = lift(algorithm.tile), lift(algorithm.outputs)
        job["kept"], job["product"] = lift(algorithm.outputs_at(layer.stride)), product(packing=1)
        job["skip"] = lift(np.floor_divide(layer.stride, algorithm.stride).tolist())
        self._parts, channel = np.zeros(len(layer.parts), tiled.PART), 0
        for row, part in zip(self._parts, layer.parts, strict=True):
            guard = "" if not algorithm.products else "add" if channel else "start"
            # Routines are compiled for each number of vectors, and not for each number of channels.
            channels = round_up(part.channels, LANES) - bool(guard and part.channels % LANES)
            row["gather"] = moves.gather(part=replace(part, channels=channels), guard=guard)
            row["channel"], channel = (0, 0) if part.combine else (4 * channel, channel + part.channels)
        deepest = max(layer.channels, *(finish.channels for finish in layer.finishes))
        job["counting"] = self._keep(np.arange(deepest) * 4)
        self._finishes = np.array([self._finish(finish) for finish in layer.finishes], tiled.FINISH)
        if layer.weight is not None:
            forms: dict[str, Form] = {"direct_weights": "depthwise" if layer.is_depthwise else "direct"}
            self._prepare_direct(layer.weight)
            if algorithm.products:
                forms |= {"weights": algorithm, "gains": "gains"}
                self._prepare_transforms()
            for name, form in forms.items():
                job[name] = 0 if weights is None else self._keep(weights.get(layer.weight, form))
            if weights is not None and algorithm.products:
                self._gains = weights.get(layer.weight, "gains")

    def ceiling(self, method: Method, gain: float, channel_gains: np.ndarray | None = None) -> float:
        """The most energy in a tile that may be transformed ahead of later layers with this `gain`."""
        gains = self._gains if channel_gains is None else channel_gains
        return math.prod(self.algorithm.tile) * energy_ceiling(method.headroom, gain, gains)

    def _keep(self, array: np.ndarray) -> int:
        self._arrays.append(np.ascontiguousarray(array))
        return self._arrays[-1].ctypes.data

    def _finish(self, finish: Finish) -> tuple[int, ...]:
        count = vectors(finish.channels)
        table = np.zeros((moves.PARAMETERS, count * LANES), np.float32)
        for row, values in zip(table, (finish.scale, finish.shift, *finish.parameters), strict=True):
            row[: finish.channels] = values
        self._tables.append(table.reshape(-1, count, LANES).swapaxes(0, 1).copy())
        rows = self._keep(np.arange(round_up(math.prod(self.algorithm.outputs), ROWS)) * count * VECTOR_BYTES)
        weights, depth = (
            (0, 0) if finish.matrix is None else (self._keep(pack_direct(finish.matrix)), len(finish.matrix.T))
        )
        scatter = (softmax if "softmax" in finish.activation else moves.scatter)(
            vectors=count, activation=finish.activation
        )
        return weights, depth, count, scatter, self._tables[-1].ctypes.data, rows

    def set_shift(self, shift: Any) -> None:
        """The first finish's."""
        self._tables[0][:, 1].flat[: self.layer.finishes[0].channels] = shift

    def _prepare_direct(self, weight: np.ndarray) -> None:
        job, algorithm, pitch = self._job, self.algorithm, vectors(self.layer.channels) * VECTOR_BYTES
        self.direct_rows = rows = _offsets(algorithm.outputs, algorithm.tile, algorithm.stride) * pitch
        terms = _offsets(algorithm.kernel, algorithm.tile)[:, None] * pitch + np.arange(weight.shape[1]) * 4
        job["direct_rows"] = self._keep(np.resize(rows, round_up(len(rows), ROWS)))
        self.direct_terms = terms.ravel()
        job["direct_terms"], job["direct_depth"] = self.direct_terms.ctypes.data, terms.size
        job["direct"] = depthwise() if self.layer.is_depthwise else product(packing=1)

    def _prepare_transforms(self) -> None:
        job, algorithm = self._job, self.algorithm
        job["forward"] = transform(algorithm=algorithm, role="forward")
        job["inverse"] = transform(algorithm=algorithm, role="inverse")
        job["multiply"], job["weakest"] = product(packing=algorithm.packing), moves.weakest()
        job["weights_pitch"] = job["depth"] * job["out_vectors"] * VECTOR_BYTES
        probes = _probes(algorithm, self.layer.channels)
        job["probes"], (job["probe_count"], job["probe_size"]) = self._keep(probes), probes.shape

    def bind(
        self, method: Method, sources: Sequence[Source], target: np.ndarray, scratch: np.ndarray, threads: int
    ) -> "BoundLayer":
        """Return a function that fills `target`, an aligned channels-last view of a lasting buffer, from `sources`.

        Whole vectors are read and written, so each pixel needs room after its last channel.
        """
        jobs, parts, size = self._job.copy(), self._parts.copy(), target.shape[:-1]
        layout, own, block_bytes = memory_layout(self.layer, method)
        counts = tile_counts(self.layer, self.algorithm, size)
        tiles = math.prod(counts)
        block = even_block(tiles, method, threads)
        fetches = np.zeros(self.algorithm.products, np.int64)
        for number, (part, source) in enumerate(zip(parts, sources, strict=True)):
            part["source"], part["window"] = source.address, source.window.ctypes.data
            part["offsets"] = lift([table.ctypes.data for table in source.offsets], ORIGIN.ctypes.data)
            if not method.shared and tiles > threads * block and len(turns := fetches[number :: len(parts)]):
                turns[:], part["fetch_step"] = self._fetches(block, source, len(turns))
        rows = np.arange(round_up(block, ROWS)) * vectors(self.layer.channels) * VECTOR_BYTES
        loudest = np.zeros(threads)
        fields = layout | {
            "ceiling": self.ceiling(method, self.layer.bounded_gain),
            "loudest": loudest.ctypes.data,
            "block_rows": rows.ctypes.data,
            "fetches": fetches.ctypes.data,
            "target": target.ctypes.data,
            "target_strides": lift(target.strides[:-1], 0),
            "stream": target.strides[0] * len(target) > STREAM_FROM,
            "size": lift(size),
            "counts": lift(counts),
            "block": block,
            "threads": threads,
            "memory": scratch.ctypes.data,
            "own_bytes": own,
            "block_bytes": 0 if method.shared else block_bytes,
            "limit": method.contrast**2 * math.prod(self.algorithm.tile) / max(jobs["probe_size"][0], 1),
        }
        for name, value in fields.items():
            jobs[name] = value
        phases = [(tiled.WHOLE, 0, tiles)]
        if method.shared and self.algorithm.products:
            steps = (tiled.FORWARD, tiled.MULTIPLY, tiled.INVERSE)
            phases = [(phase, first, min(first + block, tiles)) for first in range(0, tiles, block) for phase in steps]
        elif method.shared:
            phases = [(tiled.PANELS, tile, tile + 1) for tile in range(tiles)]
        team = Team(threads if method.shared else min(threads, tiles))
        tables = jobs.ctypes.data, parts.ctypes.data, len(parts), self._finishes.ctypes.data, len(self._finishes)
        calls = np.array([(*tables, team.address, *phase) for phase in phases], tiled.CALL)
        addresses = range(calls.ctypes.data, calls.ctypes.data + calls.nbytes, calls.itemsize)
        return BoundLayer(self, method, jobs, parts, team, addresses, loudest, (calls, rows, fetches, sources))

    def _fetches(self, block: int, source: Source, turns: int) -> tuple[np.ndarray, int]:
        """Share the rows under a block among `turns` products, which fetch the next block's from memory.

        Returns each one's offset from the block's corner, and the bytes to advance for each term of its sum.
        """
        algorithm, dilation = self.algorithm, self.layer.dilation
        starts, middles = source.rows, [table[len(table) // 2 :] & (moves.HOLE - 1) for table in source.offsets]
        for table, size, step in zip(middles[:-1], algorithm.tile, dilation, strict=False):
            starts = np.add.outer(table[: size * step : step] - table[0], starts).ravel()
        span = block * algorithm.outputs[-1] + (algorithm.kernel[-1] - 1) * dilation[-1]
        starts, width = np.unique(starts), span * abs(middles[-1][-1] - middles[-1][0]) // len(middles[-1])
        pieces = max(turns // len(starts), 1)
        terms = ceil_div(block, ROWS) * self._job["depth"][0] * len(list(panels(self._job["out_vectors"][0])))
        offsets = starts[:, None] + np.arange(pieces) * (width // pieces)
        return np.resize(offsets, turns), min(ceil_div(width // pieces, terms), CACHE_LINE)


@dataclass(frozen=True)
class BoundLayer:
    prepared: PreparedLayer
    method: Method
    job: np.ndarray
    parts: np.ndarray
    team: Team
    calls: range  # their addresses
    loudest: np.ndarray  # for each thread, the most energy in a tile that it has transformed
    kept: Any  # what the addresses lead to

    def __call__(self) -> None:
        for call in self.calls:
            self.team.run(tiled.run(), call)

    def allow_for(self, faintest: float) -> bool:
        """Limit the transforms to what suits a later normalisation of pixels with this least amplitude.

        Returns True if a tile since the last such call was past the new limit.
        """
        layer, loudest = self.prepared.layer, self.loudest.max()
        gain = max(layer.bounded_gain, layer.normalised_gain / faintest**2 if faintest else math.inf)
        self.job["ceiling"] = ceiling = self.prepared.ceiling(self.method, gain)
        self.loudest.fill(0)
        return bool(loudest > ceiling)

    def move(self, source: int, **fields: float) -> None:
        """To another source of the same shape, and other values for these fields of the job."""
        self.parts["source"] = source
        for name, value in fields.items():
            self.job[name] = value
