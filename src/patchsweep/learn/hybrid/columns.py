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


def widths_of(trunk: Graph) -> list[int]:
    """The features in a row: the small network's, each of the trunk's maps, and any context."""
    return [FEATURES, *(trunk.nodes[number].channels for number in taps_of(trunk)), *[trunk.features] * is_deep(trunk)]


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
    return (_bilinear(each[0], places) for each in maps)
