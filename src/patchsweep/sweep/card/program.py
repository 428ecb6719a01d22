"""Run a graph on one tile of its output, on any device."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchsweep.geometry import Region, Shape, minus, plus
from patchsweep.graph.operators import OPERATORS, shifted
from patchsweep.graph.reach import Lookup, Reach
from patchsweep.graph.table import Node, Window
from patchsweep.sweep.card.convolutions import Spectra, Way, by_fragments

_MOST_TAPS = 4  # of a pooling that is quicker as maxima of views: PyTorch's own always stores its winners


def _max_pool(node: Node, x: Tensor) -> Tensor:
    for axis in np.eye(len(node.size), dtype=bool):
        sizes = {name: np.where(axis, getattr(node.window, name), 1) for name in ("kernel", "stride", "dilation")}
        x = functools.reduce(torch.maximum, shifted(replace(node, window=Window.of(**sizes)), x))
    return x


def _looked_up(node: Node, lookups: list[Lookup], x: Tensor, held: Region, wanted: Region) -> Tensor:
    """A region of a padded, spread, shuffled or resized map, from the `held` part of its input."""
    if node.op == "shuffle":
        held = held.scaled(node.window.stride)
        return OPERATORS["shuffle"](replace(node, size=held.shape), x)[wanted.relative_to(held.start).index]
    placed = Region.of(held.shape, plus(held.start, node.window.padding))
    if node.op == "pad" and node.options["mode"] == "constant" and (inner := placed.intersect(wanted)).size:
        pairs = reversed([*zip(minus(inner.start, wanted.start), minus(wanted.stop, inner.stop), strict=True)])
        sides = [side for pair in pairs for side in pair]
        return functional.pad(x[inner.relative_to(placed.start).index], sides, value=node.options["value"])
    for axis, (lookup, first, *span) in enumerate(zip(lookups, held.start, wanted.start, wanted.stop, strict=True), 2):
        own, shape = slice(*span), (-1, *[1] * (x.ndim - axis - 1))
        taps = [x.index_select(axis, index) for index in torch.from_numpy(lookup.index[own].T - first).to(x.device)]
        if lookup.weights is not None:
            weights = torch.from_numpy(lookup.weights[own].T).to(x)
            taps = [tap * weight.view(shape) for tap, weight in zip(taps, weights, strict=True)]
        x = functools.reduce(torch.add, taps)
        if lookup.holes is not None:
            holes = torch.from_numpy(lookup.holes[own]).to(x.device).view(shape)
            x = x.masked_fill(holes, node.options.get("value", 0.0))
    return x


class Program:
    """A graph's weights on a device, for a way to run each of its convolutions."""

    def __init__(self, reach: Reach, ways: Mapping[int, Way], device: torch.device) -> None:
        self._reach, self._ways = reach, ways
        self._nodes = reach.graph.map_tensors(lambda tensor: tensor.to(device)).nodes
        self._spectra = {n: Spectra(self._nodes[n], way) for n, way in ways.items() if way.family == "fft"}

    def _windowed(self, number: int, inputs: list[Tensor], size: Shape) -> Tensor:
        node = self._nodes[number]
        if number in self._spectra:
            return self._spectra[number](inputs[0].float(), size)
        if self._ways.get(number) == Way("fragments"):
            return by_fragments(node, inputs[0], size)
        if node.op == "max_pool" and max(node.window.kernel) <= _MOST_TAPS:
            return _max_pool(node, *inputs)
        return OPERATORS[node.op](node, *inputs)

    def layer(self, number: int, inputs: list[Tensor], held: list[Region], wanted: Region) -> Tensor:
        """A region of one node's map, from the `held` regions of its inputs."""
        node = self._nodes[number]
        if lookups := self._reach.lookups.get(number):
            return _looked_up(node, lookups, inputs[0], held[0], wanted)
        under = node.window.under(wanted)
        parts = (x[under.relative_to(region.start).index] for x, region in zip(inputs, held, strict=True))
        return self._windowed(number, [*parts], wanted.shape)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, tile: Region) -> Tensor:
        """(N, F, *tile) from the (N, C, *S) pixels under it."""
        regions, readers, values = self._reach.regions(tile), self._reach.graph.consumers(), {0: pixels}
        for number, node in enumerate(self._nodes[1:], 1):
            held = [regions[source] for source in node.inputs]
            values[number] = self.layer(number, [values[source] for source in node.inputs], held, regions[number])
            for source in {source for source in node.inputs if readers[source][-1] == number}:
                del values[source]
        return values[len(self._nodes) - 1]
