"""Where a tile's maps lie in one reused buffer, and where each step finds its pixels in them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchsweep import forks
from patchsweep.geometry import Region, Shape, round_up, times
from patchsweep.graph.reach import Reach
from patchsweep.graph.sensitivity import sensitivities
from patchsweep.graph.table import Graph
from patchsweep.kernels.copies import outer_sum
from patchsweep.kernels.layer import Source
from patchsweep.kernels.moves import HOLE
from patchsweep.kernels.vector import CACHE_LINE, LANES
from patchsweep.sweep.fuse import POOLS, Read, Step, fuse, spacing


@dataclass(frozen=True)
class Slot:
    """A channels-last map, counted in floats. A vector read from its last pixel stays within `length`."""

    start: int
    length: int
    pitch: int


def arena_length(slots: dict[int, Slot]) -> int:
    return max(slot.start + slot.length for slot in slots.values())


class Layout:
    """A graph of float32 tensors with its steps."""

    def __init__(self, graph: Graph, kernels: bool) -> None:
        self.graph, self.reach, self.sensitivities = graph, Reach(graph), sensitivities(graph)
        self.steps, self.result = fuse(graph, kernels, self.sensitivities)
        self._last_read = {0: 0}
        for time, step in enumerate(self.steps):
            self._last_read |= dict.fromkeys((*(read.node for read in step.reads), step.output), time)
        self._last_read[self.result.node] = len(self.steps)

    def sizes(self, tile: Shape) -> list[Shape]:
        """The largest map of each node for a tile of the output. All have the batch as their first axis."""
        return [(tile[0], *size) for size in self.reach.largest(tile[1:])]

    @forks.cached_property
    def smallest_regions(self) -> list[Region]:
        """What one pixel in the middle of the output needs of each node."""
        size = self.graph.nodes[-1].size
        return self.reach.regions(Region.of((1,) * len(size), [count // 2 for count in size]))

    def allocate(self, sizes: Sequence[Shape]) -> dict[int, Slot]:
        """A slot for the input and for each step's output. A map's place is free again after its last reader."""
        slots: dict[int, Slot] = {}
        live: list[int] = []
        outputs = [(time, step.output, step.kind in ("kernel", "resize")) for time, step in enumerate(self.steps)]
        for time, node, padded in [(0, 0, False), *outputs]:
            pitch = round_up(self.graph.nodes[node].channels, LANES if padded else 1)
            length, start = round_up(math.prod(sizes[node]) * pitch + LANES, CACHE_LINE // 4), 0
            live = [other for other in live if self._last_read[other] >= time]
            for other in sorted((slots[other] for other in live), key=lambda slot: slot.start):
                if start + length <= other.start:
                    break
                start = other.start + other.length
            slots[node] = Slot(start, length, pitch)
            live.append(node)
        return slots


class Maps:
    """The (batch, *size, channels) maps of one tile, as views of a buffer."""

    def __init__(self, layout: Layout, slots: dict[int, Slot], buffer: np.ndarray, count: int, tile: Region) -> None:
        self._nodes, self._lookups = layout.graph.nodes, layout.reach.lookups
        self.regions, self.stored = layout.reach.regions(tile), {}
        for node, slot in slots.items():
            shape = (count, *self.regions[node].shape, slot.pitch)
            pixels = buffer[slot.start : slot.start + math.prod(shape)].reshape(shape)
            self.stored[node] = pixels[..., : self._nodes[node].channels]

    def under(self, step: Step) -> Region:
        """What the step's window covers of the node that it reads."""
        return step.window.under(self.regions[step.output])

    def _trace(self, read: Read, axis: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray | int]:
        """Follow places back to the stored map. Also returns bytes to add: HOLE, and a shuffled pixel's channels."""
        extra: np.ndarray | int = 0
        for number in reversed(read.through):
            node = self._nodes[number]
            if number not in self._lookups:
                places = node.window.offset[axis] + places * node.window.stride[axis]
                continue
            lookup, block = self._lookups[number][axis], node.window.stride[axis:]
            if lookup.holes is not None:
                extra = extra | lookup.holes[places] * HOLE
            if node.op == "shuffle":
                extra = extra + places % block[0] * math.prod(block[1:]) * node.channels * 4
            places = lookup.index[places, 0]
        return places - self.regions[read.node].start[axis], extra

    def view(self, read: Read, region: Region) -> np.ndarray:
        """A region of a plain read."""
        slices = []
        for axis, (start, count) in enumerate(zip(region.start, region.shape, strict=True)):
            first, second = self._trace(read, axis, np.array([start, start + 1]))[0].tolist()
            slices.append(slice(first, first + (count - 1) * (second - first) + 1, second - first))
        return self.stored[read.node][:, *slices, read.first_channel : read.first_channel + read.part.channels]

    def source(self, step: Step, read: Read) -> Source:
        """The tables by which a kernel gathers one part of its input."""
        stored, region = self.stored[read.node], self.under(step)
        offsets = [np.arange(len(stored)) * stored.strides[0]]
        for axis, span in enumerate(zip(region.start, region.stop, spacing(step.window), strict=True)):
            places, extra = self._trace(read, axis, np.arange(*span))
            offsets.append(places * stored.strides[axis + 1] + extra)
        strides, cells = stored.strides[1:-1], []
        for node in (self._nodes[number] for number in read.through):
            if node.op in POOLS:
                steps = times(node.window.dilation, strides)
                cells = [np.arange(taps) * step for taps, step in zip(node.window.kernel, steps, strict=True)]
            strides = times(strides, node.window.stride)
        return Source(stored.ctypes.data + 4 * read.first_channel, offsets, outer_sum(cells), outer_sum(cells[:-1]))

    def taps(self, step: Step) -> tuple[np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        """The input of a resizing step, and the indices in it and weights for each axis of the output."""
        output, whole = self.regions[step.output], self.regions[step.node.inputs[0]]
        source = self.view(step.reads[0], whole)
        taps = [(np.arange(len(source))[:, None], np.ones((len(source), 1)))]
        for lookup, start, stop, first in zip(
            self._lookups[step.output], output.start, output.stop, whole.start, strict=True
        ):
            assert lookup.weights is not None
            taps.append((lookup.index[start:stop] - first, lookup.weights[start:stop]))
        return source, taps
