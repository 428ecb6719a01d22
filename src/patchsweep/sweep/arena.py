"""Where a tile's maps lie in one reused buffer. A map's place is free again after the last step that reads it."""

import math
from dataclasses import dataclass

from patchsweep.geometry import Shape, plus, round_up
from patchsweep.graph.table import Graph
from patchsweep.kernels.layer import LINE
from patchsweep.kernels.vector import LANES
from patchsweep.sweep.fuse import Step


@dataclass(frozen=True)
class Slot:
    """A channels-last map, counted in floats. A vector read from its last pixel stays within `length`."""

    start: int
    length: int
    pitch: int


def map_size(graph: Graph, node: int, tile: Shape) -> Shape:
    return tuple(size - 1 for size in plus(graph.nodes[node].size, tile))


def allocate(graph: Graph, steps: list[Step], tile: Shape) -> dict[int, Slot]:
    """A slot for the input and for each step's output, views aside."""
    owner, last_read = {0: 0}, {0: 0}
    for time, step in enumerate(steps):
        owner[step.output] = owner[step.inputs[0]] if step.is_view else step.output
        last_read |= {owner[node]: time for node in (*step.inputs, step.output)}
    slots: dict[int, Slot] = {}

    def place(node: int, time: int, padded: bool) -> None:
        pitch = round_up(graph.nodes[node].channels, LANES if padded else 1)
        length = round_up(math.prod(map_size(graph, node, tile)) * pitch + LANES, LINE // 4)
        start = 0
        for other in sorted((slot for n, slot in slots.items() if last_read[n] >= time), key=lambda slot: slot.start):
            if start + length <= other.start:
                break
            start = other.start + other.length
        slots[node] = Slot(start, length, pitch)

    place(0, 0, padded=False)
    for time, step in enumerate(steps):
        if not step.is_view:
            place(step.output, time, padded=step.layer is not None)
    return slots


def arena_length(slots: dict[int, Slot]) -> int:
    return max(slot.start + slot.length for slot in slots.values())
