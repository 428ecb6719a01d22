"""Convolve without dilation: as fragments, or as products of tiled FFTs.

Both cut a map into tiles of every `dilation`th pixel, which become the batch. A fragment spans the whole map.
"""

import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from patchsweep.geometry import Region, Shape, ceil_div, minus, plus, show_shape, shrunk, times
from patchsweep.graph.operators import OPERATORS
from patchsweep.graph.table import Node, Window
from patchsweep.kernels.algorithms import FFT_NOISE
from patchsweep.kernels.cost import MOST_CONTRAST, headroom
from patchsweep.kernels.fused import energy_ceiling
from patchsweep.kernels.weights import channel_gains


@dataclass(frozen=True)
class Way:
    """How a convolution runs."""

    family: str = "direct"  # or "fragments" or "fft"
    tile: Shape = ()  # of the FFT
    later_gain: float = 0.0  # the `Sensitivity.worst` of an FFT

    def __str__(self) -> str:
        return f"{self.family} {show_shape(self.tile)}".strip()


def _cut(x: Tensor, window: Window, outputs: Shape, counts: Shape) -> Tensor:
    """(N, C, *S) -> (N * counts * dilation, C, *tile). Past the map's end, the last pixel repeats."""
    rank, halo = len(outputs), minus(window.kernel, (1,) * len(outputs))
    missing = minus(times(plus(times(counts, outputs), halo), window.dilation), x.shape[2:])
    if any(missing):
        x = functional.pad(x, [side for extra in reversed(missing) for side in (0, extra)], "replicate")
    tile = plus(outputs, halo)
    for axis, (side, kept, step) in enumerate(zip(tile, outputs, window.dilation, strict=True), 2):
        x = x.unfold(axis, side * step, kept * step).unflatten(-1, (side, step))
    places, sides, phases = range(2, 2 + rank), range(2 + rank, x.ndim, 2), range(3 + rank, x.ndim, 2)
    return x.permute(0, *places, *phases, 1, *sides).reshape(-1, x.shape[1], *tile)


def _join(tiles: Tensor, window: Window, counts: Shape, size: Shape) -> Tensor:
    rank, apart = len(size), tiles.unflatten(0, (-1, *counts, *window.dilation))
    order = itertools.chain(*((1 + axis, 2 + 2 * rank + axis, 1 + rank + axis) for axis in range(rank)))
    whole = times(times(counts, tiles.shape[2:]), window.dilation)
    return apart.permute(0, 1 + 2 * rank, *order).reshape(-1, tiles.shape[1], *whole)[Region.of(size).index]


def _undilated(node: Node, tiles: Tensor) -> Tensor:
    return OPERATORS["conv"](replace(node, window=Window.of(node.window.kernel)), tiles)


def by_fragments(node: Node, x: Tensor, size: Shape) -> Tensor:
    """For a stride of 1. cuDNN has its fastest algorithms only without dilation."""
    ones = (1,) * len(size)
    fragments = _cut(x, node.window, shrunk(size, node.window.dilation), ones)
    return _join(_undilated(node, fragments), node.window, ones, size)


def frequencies(tile: Shape) -> int:
    return math.prod(tile[:-1]) * (tile[-1] // 2 + 1)


class Spectra:
    """An ungrouped convolution of stride 1, with a (channels, outputs) matrix for each frequency of a tile."""

    def __init__(self, node: Node, way: Way) -> None:
        weight, tile = node.tensors["weight"], way.tile
        self._node, self._tile = node, tile
        self._outputs = tuple(side - taps + 1 for side, taps in zip(tile, node.window.kernel, strict=True))
        self._weights = weight.new_empty(frequencies(tile), weight.shape[1], len(weight), dtype=torch.complex64)
        step = ceil_div(len(weight), 8)  # the FFT's own copies stay small beside the result
        for part, to in zip(weight.split(step), self._weights.split(step, 2), strict=True):
            to.copy_(torch.fft.rfftn(part, tile).flatten(2).permute(2, 1, 0).conj_physical())
        gains = channel_gains(torch.stack(weight.transpose(0, 1).flatten(1).aminmax(dim=1)).numpy(force=True))
        self._ceiling = energy_ceiling(headroom(FFT_NOISE, weight.shape[1]), way.later_gain, gains)
        self._gains = torch.from_numpy(gains[: weight.shape[1]]).to(weight.device).view(-1, *[1] * len(tile))

    def _smeared(self, tiles: Tensor) -> Tensor:
        """The numbers of the tiles with a NaN, or whose rounding errors would drown a window or a later layer."""
        energy = torch.linalg.vector_norm(tiles * self._gains, dim=1, keepdim=True).square()
        windows = getattr(functional, f"avg_pool{len(self._tile)}d")(energy, self._node.window.kernel, 1)
        mean = energy.flatten(1).mean(1)
        ratio = mean / (windows.flatten(1).amin(1) + 1e-37)
        return (~(ratio <= MOST_CONTRAST**2) | (mean > self._ceiling)).nonzero()[:, 0]

    def __call__(self, x: Tensor, size: Shape) -> Tensor:
        node, counts = self._node, shrunk(size, times(self._outputs, self._node.window.dilation))
        tiles = _cut(x, node.window, self._outputs, counts)
        smeared, spectra = self._smeared(tiles), torch.fft.rfftn(tiles, self._tile)
        shape = (len(tiles), node.channels, *spectra.shape[2:])
        spectra = torch.bmm(spectra.flatten(2).permute(2, 0, 1).contiguous(), self._weights)
        results = torch.fft.irfftn(spectra.permute(1, 2, 0).reshape(shape), self._tile)[Region.of(self._outputs).index]
        del spectra
        if "bias" in node.tensors:
            results += node.tensors["bias"].view(-1, *[1] * len(size))
        if smeared.numel():
            results[smeared] = _undilated(node, tiles[smeared])
        return _join(results, node.window, counts, size)
