"""The cost model of a card: a way to run each convolution, and the time and memory that a tile takes.

Work counts float32 operations. The constants come from data sheets, and are not fitted to any card.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from patchsweep.geometry import Shape, shrunk, times
from patchsweep.graph.sensitivity import Sensitivity
from patchsweep.graph.table import Node
from patchsweep.sweep.card.convolutions import Way, frequencies
from patchsweep.sweep.layout import Layout

IN_FLIGHT = 2
_MOVE = 80  # operations in the time that reading or writing one float takes
_UNDILATED = 0.7  # the share of the time that is left when cuDNN may use any of its algorithms
_FFT_MOVES, _FFT_COPIES, _FFT_TILES = 12, 4, (8, 16, 32)  # of the tiles, going in and coming out
_WORK_A_CYCLE, _LAUNCH_CYCLES = 10_000, 100_000  # cycles are those of a core, as in all plans
_MOST_VALUES = 1 << 30  # in one map, since kernels index with 32 bits
_FAMILIES = {"fft": "fft", "winograd": "fragments", "direct": "direct", "torch": "direct"}


@dataclass(frozen=True)
class CardWork:
    ways: dict[int, Way]  # by node
    cycles: float  # for one tile
    weight_bytes: int
    spare_bytes: float  # negative if the tiles don't fit


@dataclass(frozen=True)
class _Option:
    way: Way
    work: float
    temporary: int  # floats
    weights: int = 0


def _options(node: Node, channels: int, size: Shape, later_gain: float) -> Iterator[_Option]:
    window, pixels, both = node.window, math.prod(size), channels + node.channels
    products = 2 * node.tensors["weight"].numel() * pixels
    yield _Option(Way(), products + _MOVE * both * pixels, both * pixels)
    if max(window.stride) > 1 or max(window.kernel) == 1 or later_gain == math.inf:
        return
    if max(window.dilation) > 1:
        yield _Option(Way("fragments"), _UNDILATED * products + 4 * _MOVE * both * pixels, 3 * both * pixels)
    for side in _FFT_TILES if node.options["groups"] == 1 else ():
        if side > max(window.kernel):
            tile = tuple(side if taps > 1 else 1 for taps in window.kernel)
            kept = [length - taps + 1 for length, taps in zip(tile, window.kernel, strict=True)]
            count = size[0] * math.prod(times(shrunk(size[1:], times(kept, window.dilation)), window.dilation))
            floats, weights = count * both * math.prod(tile), 2 * frequencies(tile) * channels * node.channels
            work = (4 * count + _MOVE) * weights + _FFT_MOVES * _MOVE * floats
            yield _Option(Way("fft", tile, later_gain), work, _FFT_COPIES * floats, weights)


def card_work(layout: Layout, sizes: Sequence[Shape], budget: int, method: str, precision: str) -> CardWork:
    """For maps of these sizes. Lower precision makes products so cheap that no transform pays."""
    graph = layout.graph
    family = _FAMILIES.get(method) if precision == "float32" else "direct"
    floats = [math.prod(size) * node.channels for size, node in zip(sizes, graph.nodes, strict=True)]
    readers, ways, work, live, peak = graph.consumers(), {}, 0.0, floats[0], 3 * floats[0]
    weights, room = sum(each.numel() for node in graph.nodes for each in node.tensors.values()), budget // 8
    for number, node in enumerate(graph.nodes[1:], 1):
        moved = floats[number] + sum(floats[source] for source in node.inputs)
        best = _Option(Way(), _MOVE * moved, 3 * moved)
        if node.op == "conv":
            channels, later = graph.nodes[node.inputs[0]].channels, layout.sensitivities.get(number, Sensitivity())
            found = [o for o in _options(node, channels, sizes[number], later.worst) if o.weights <= room]
            best = min([o for o in found if family in (None, o.way.family)] or found[:1], key=lambda o: o.work)
            ways[number], weights, room = best.way, weights + best.weights, room - best.weights
        work, peak = work + best.work, max(peak, (live := live + floats[number]) + best.temporary)
        live -= sum(floats[source] for source in {*node.inputs} if readers[source][-1] == number)
    spare = budget - 4 * (weights + IN_FLIGHT * max(peak, 3 * floats[-1])) if max(floats) < _MOST_VALUES else -math.inf
    return CardWork(ways, work / _WORK_A_CYCLE + _LAUNCH_CYCLES * len(graph.nodes), 4 * weights, spare)
