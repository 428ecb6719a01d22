"""Both networks' features at some points of a view of an image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.geometry import round_up
from patchsweep.graph.growth import maps_at
from patchsweep.graph.table import Graph
from patchsweep.kernels.patches import reflect_index
from patchsweep.learn.fit import fast_floats
from patchsweep.learn.hybrid.detail import FEATURES
from patchsweep.learn.hybrid.trunk import UNIT, is_deep, taps_of

CONTEXT = 9  # a deep trunk's last map also counts averaged over so many of its pixels a side
_STAGES_WITH_NEIGHBOURS = 3
_DETAIL_GAIN, _NEIGHBOUR_GAIN, _LAST_STAGE_GAIN = 2.0, 0.7, 0.4  # the last stage is the quickest to learn by heart


def neighbours_of(trunk: Graph) -> dict[int, int]:
    """The maps that also count so many of their pixels above and below a point. Things in a scene lie in an order."""
    ends = [*{trunk.nodes[number].size: number for number in taps_of(trunk)}.values()] * is_deep(trunk)
    return {number: 1 if number == ends[-1] else 2 for number in ends[-_STAGES_WITH_NEIGHBOURS:]}


def _maps_of(trunk: Graph) -> list[tuple[int, float]]:
    """After the small network's features, a row has each of the trunk's maps, any context, and any neighbours."""
    taps, is_scene = taps_of(trunk), is_deep(trunk)
    maps = [(number, 1.0) for number in taps + taps[-1:] * is_scene]
    maps += [(number, _NEIGHBOUR_GAIN) for number in neighbours_of(trunk) for _ in range(2)]
    return [(n, _LAST_STAGE_GAIN if is_scene and trunk.nodes[n].size == trunk.nodes[-1].size else g) for n, g in maps]


def widths_of(trunk: Graph) -> list[int]:
    return [FEATURES, *(trunk.nodes[number].channels for number, _ in _maps_of(trunk))]


def gains_of(trunk: Graph) -> list[float]:
    """How much each part of a row weighs."""
    return [_DETAIL_GAIN, *(gain for _, gain in _maps_of(trunk))]


@dataclass(frozen=True)
class View:
    is_mirrored: bool = False
    zoom: float = 1.0
    gain: float = 1.0
    shift: float = 0.0

    def of(self, pixels: np.ndarray, points: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """The (1, C, y, x) input, mirrored up to whole units as in a sweep, and the points in it, from 0 to 1."""
        image, places = torch.from_numpy(pixels)[None].to(device), (points + 0.5) / pixels.shape[1:]
        if self.is_mirrored:
            image, places[:, 1] = image.flip(3), 1 - places[:, 1]
        size = [math.ceil(side * self.zoom) for side in pixels.shape[1:]]
        image = functional.interpolate(image, size, mode="bilinear") * self.gain + self.shift
        for axis, side in enumerate(size, 2):
            mirrored = reflect_index.py_func(np.arange(round_up(side, UNIT)), side)
            image = image.index_select(axis, torch.from_numpy(mirrored).to(device))
        inside = torch.from_numpy(places * size / image.shape[2:]).to(device)
        return image.contiguous(memory_format=torch.channels_last), inside


def _bilinear(features: Tensor, places: Tensor) -> Tensor:
    """(K, C) from a channels-last (C, y, x) map. `grid_sample` is slow on many channels."""
    size = torch.tensor(features.shape[1:]).to(places.device)
    places = torch.minimum((places * size - 0.5).clamp(min=0), size - 1)
    low, share = places.long(), places.frac()
    y, x = torch.stack([low, torch.minimum(low + 1, size - 1)], 2).unbind(1)
    down, across = torch.stack([1 - share, share], 2).unbind(1)
    cells, weights = (y[:, :, None] * size[1] + x[:, None]).flatten(1), (down[:, :, None] * across[:, None]).flatten(1)
    table = features.movedim(0, -1).flatten(0, 1)
    return functional.embedding_bag(cells, table, mode="sum", per_sample_weights=weights.to(table.dtype))


@torch.no_grad()
def features_at(image: Tensor, places: Tensor, trunk: Graph, detail: nn.Module) -> Iterator[Tensor]:
    """The parts of the points' rows."""
    with fast_floats(image.device):
        maps = [detail(image), *maps_at(trunk, image, taps_of(trunk))]
    if is_deep(trunk):
        context = functional.pad(maps[-1], [CONTEXT // 2] * 4)
        maps.append(functional.avg_pool2d(functional.avg_pool2d(context, (CONTEXT, 1), 1), (1, CONTEXT), 1))
    for number, apart in neighbours_of(trunk).items():
        own = maps[1 + taps_of(trunk).index(number)]
        padded = functional.pad(own, [0, 0, apart, apart])
        maps += [padded[:, :, : own.shape[2]], padded[:, :, 2 * apart :]]
    return (_bilinear(each[0], places) for each in maps)
