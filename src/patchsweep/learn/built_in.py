"""The built-in patch network, whose shape follows the voxels' spacing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patchsweep.geometry import Region, Shape

_WIDTHS, _HIDDEN = (16, 32, 48, 64), 64
_VERY_COARSE = 8  # times the finest spacing


def layer_for(kind: str, sizes: Sequence[float]) -> Any:
    """PyTorch's class of this kind, such as "Conv", for so many axes."""
    return getattr(nn, f"{kind}{len(sizes)}d")


def _block(inputs: int, outputs: int, kernel: Shape) -> list[nn.Module]:
    convolution = layer_for("Conv", kernel)(inputs, outputs, kernel, bias=False)
    return [convolution, layer_for("BatchNorm", kernel)(outputs), nn.ReLU(inplace=True)]


def _windows(spacing: Sequence[float]) -> tuple[list[tuple[Shape, Shape]], Shape]:
    """Each stage's pooling and kernel, and the patch that leaves one pixel after the last stage's two convolutions.

    An axis takes part once it is less than twice as coarse as the finest. A very coarse one never does, since its
    slices hardly line up: the first convolution reads three of them, and the rest costs no more than on an image.
    """
    apart, pool, windows = np.array(spacing, float), np.ones(len(spacing), int), []
    is_fine = apart < _VERY_COARSE * apart.min()
    for stage in range(len(_WIDTHS) - (is_fine.sum() == 3)):  # a fourth stage on three axes would need 54^3 voxels
        apart *= pool
        takes_part = is_fine & (apart < 2 * apart.min())
        windows.append((pool, 1 + 2 * (takes_part | (~is_fine & (stage == 0)))))
        pool = 1 + takes_part
    patch = windows[-1][1]
    for pool, kernel in reversed(windows):
        patch = (patch + kernel - 1) * pool
    return [(tuple(pool.tolist()), tuple(kernel.tolist())) for pool, kernel in windows], tuple(patch.tolist())


class Trunk(nn.Module):
    """Stages that each halve the resolution. It gives the middle pixel of every stage.

    >>> [Trunk(1, spacing).patch for spacing in [(1, 1), (50, 4, 4), (5, 1, 1), (2, 1, 1), (1, 1, 1)]]
    [(54, 54), (3, 54, 54), (5, 26, 26), (12, 26, 26), (26, 26, 26)]
    """

    def __init__(self, channels: int, spacing: Sequence[float]) -> None:
        super().__init__()
        self.windows, self.patch = _windows(spacing)
        self.widths = widths = (channels, *_WIDTHS[: len(self.windows)])
        self.stages = nn.ModuleList()
        for number, (pool, kernel) in enumerate(self.windows, 1):
            layers = [layer_for("MaxPool", pool)(pool)] * (number > 1)
            layers += _block(widths[number - 1], widths[number], kernel)
            layers += _block(widths[-1], widths[-1], kernel) if number == len(self.windows) else []
            self.stages.append(nn.Sequential(*layers))

    def forward(self, maps: Tensor) -> Tensor:
        middles = []
        for stage in self.stages:
            maps = stage(maps)
            middles.append(maps[Region.of((1,) * len(self.patch), [size // 2 for size in maps.shape[2:]]).index])
        return torch.cat(middles, 1)


class BuiltIn(Trunk):
    def __init__(self, channels: int, classes: int, spacing: Sequence[float] = (1, 1)) -> None:
        super().__init__(channels, spacing)
        hidden = _block(sum(self.widths[1:]), _HIDDEN, (1,) * len(spacing))
        self.head = nn.Sequential(*hidden, nn.Flatten(), nn.Linear(_HIDDEN, classes))

    def forward(self, maps: Tensor) -> Tensor:
        return self.head(super().forward(maps))
