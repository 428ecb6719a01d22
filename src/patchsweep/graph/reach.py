"""Which pixels of each map a region of the output depends on. Every axis is on its own."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from patchsweep.geometry import Region, Shape
from patchsweep.graph.operators import RESIZE_TAPS, apply
from patchsweep.graph.table import PLACED, Graph, Node
from patchsweep.memory import remembered

_MOST_KNOWN = 16  # a folder's images repeat a few regions
_NUMPY_PADDING = {"constant": "edge", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}


@dataclass(frozen=True)
class Lookup:
    """Where each pixel of a padded, spread, shuffled or resized map comes from, along one axis."""

    index: np.ndarray  # (size, taps)
    holes: np.ndarray | None = None  # (size,): these take the fill value, and their index is the nearest real pixel's
    weights: np.ndarray | None = None  # (size, taps), if there are several


def _resized(node: Node, axis: int, values: np.ndarray, mode: str) -> np.ndarray:
    """Rows of values through PyTorch's own operator, whose rounding thus carries over. The other axes are 1."""
    size = tuple(count if other == axis else 1 for other, count in enumerate(node.size))
    factors = node.options.get("factors")
    factors = factors and [factor if other == axis else 1.0 for other, factor in enumerate(factors)]
    along = replace(node, size=size, options=node.options | {"mode": mode, "factors": factors})
    rows = torch.from_numpy(values.astype(float)).view(
        1, len(values), *(-1 if a == axis else 1 for a in range(len(size)))
    )
    return apply(along, [rows], size)[0].flatten(1).numpy()


def _resize_lookup(node: Node, axis: int, count: int) -> Lookup:
    mode, places = node.options["mode"], np.arange(count)
    taps = RESIZE_TAPS[mode]
    below = _resized(node, axis, places[None], mode.replace("cubic", "linear"))[0].astype(np.int64)
    if taps == 1:
        return Lookup(below[:, None])
    if taps == 2 and count == node.size[axis]:  # PyTorch leaves such an axis alone, and a NaN stays in its place
        return Lookup(places[:, None], weights=np.ones((count, 1)))
    # Neighbouring taps differ modulo their number, so a comb for each remainder measures all the weights.
    index = below[:, None] + np.arange(taps) - (taps // 2 - 1)
    responses = _resized(node, axis, places % taps == np.arange(taps)[:, None], mode)
    return Lookup(index.clip(0, count - 1), weights=np.take_along_axis(responses.T, index % taps, 1))


def _lookup(node: Node, axis: int, count: int) -> Lookup:
    places, step = np.arange(node.size[axis]), node.window.stride[axis]
    if node.op == "resize":
        return _resize_lookup(node, axis, count)
    if node.op == "pad":
        before, mode = node.window.padding[axis], node.options["mode"]
        index = np.pad(np.arange(count), (before, len(places) - count - before), _NUMPY_PADDING[mode])  # type: ignore[call-overload]
        return Lookup(index[:, None], index != places - before if mode == "constant" else None)
    return Lookup(places[:, None] // step, places % step > 0 if node.op == "spread" else None)


def _extremes(index: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The range of `index[start:stop]` for each pair."""
    first = starts.min()
    rows, bounds = index[first : stops.max()], np.column_stack([starts, stops]).ravel() - first
    lows, highs = np.append(rows.min(1), 0), np.append(rows.max(1), 0)
    return np.minimum.reduceat(lows, bounds)[::2], np.maximum.reduceat(highs, bounds)[::2] + 1


class Reach:
    """Follows regions back through a graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self._known = graph, dict[Region, list[Region]]()
        self.lookups = {
            number: [_lookup(node, axis, count) for axis, count in enumerate(graph.nodes[node.inputs[0]].size)]
            for number, node in enumerate(graph.nodes)
            if node.op in PLACED
        }

    def _spans(self, axis: int, start: Any, stop: Any) -> list[tuple[Any, Any]]:
        """For each node, the start and stop that it needs. They are numbers, or arrays with an entry for each tile."""
        nodes = self.graph.nodes
        spans: dict[int, tuple[Any, Any]] = {len(nodes) - 1: (start, stop)}
        for number in range(len(nodes) - 1, 0, -1):
            node, window, (start, stop) = nodes[number], nodes[number].window, spans[number]
            if number in self.lookups:
                start, stop = _extremes(self.lookups[number][axis].index, *np.atleast_1d(start, stop))
            else:
                step, offset = window.stride[axis], window.offset[axis]
                span = (window.kernel[axis] - 1) * window.dilation[axis] + 1
                start, stop = offset + start * step, offset + (stop - 1) * step + span
            for source in node.inputs:
                known = spans.get(source)
                spans[source] = (np.minimum(known[0], start), np.maximum(known[1], stop)) if known else (start, stop)
        return [spans[number] for number in range(len(nodes))]

    def regions(self, output: Region) -> list[Region]:
        """For each node, the part of its map that this part of the output needs."""
        return remembered(self._known, _MOST_KNOWN, output, lambda: self._follow(output))

    def _follow(self, output: Region) -> list[Region]:
        axes = [self._spans(axis, *span) for axis, span in enumerate(zip(output.start, output.stop, strict=True))]
        bounds = ([[np.asarray(bound).item() for bound in span] for span in spans] for spans in zip(*axes, strict=True))
        return [Region(*zip(*spans, strict=True)) for spans in bounds]

    def under(self, number: int, outputs: Region) -> Region:
        """The part of its inputs that this part of one node's map reads."""
        if number not in self.lookups:
            return self.graph.nodes[number].window.under(outputs)
        spans = zip(self.lookups[number], outputs.start, outputs.stop, strict=True)
        return Region.around([lookup.index[start:stop].ravel() for lookup, start, stop in spans])

    def largest(self, tile: Shape) -> list[Shape]:
        """For each node, the most that a tile of the output needs, wherever it lies."""
        if not self.graph.is_placed:
            return [region.shape for region in self.regions(Region.of(tile))]
        axes = []
        for axis, (side, size) in enumerate(zip(tile, self.graph.nodes[-1].size, strict=True)):
            starts = np.arange(0, size, side)
            spans = self._spans(axis, starts, (starts + side).clip(max=size))
            axes.append([int(np.max(stop - start)) for start, stop in spans])
        return list(zip(*axes, strict=True))
