"""The built-in patch network, whose shape follows the voxels' spacing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from patchsweep.geometry import Region, Shape

_WIDTHS, _HIDDEN = (16, 32, 48, 64), 64
_VERY_COARSE = 8  # times the finest spacing


def _block(inputs: int, outputs: int, kernel: Shape) -> list[nn.Module]:
    convolution, norm = (getattr(nn, f"{name}{len(kernel)}d") for name in ("Conv", "BatchNorm"))
    return [convolution(inputs, outputs, kernel, bias=False), norm(outputs), nn.ReLU(inplace=True)]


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


class BuiltIn(nn.Module):
    """Stages that each halve the resolution. The head reads the middle pixel of every stage.

    >>> [BuiltIn(1, 2, spacing).patch for spacing in [(1, 1), (50, 4, 4), (5, 1, 1), (2, 1, 1), (1, 1, 1)]]
    [(54, 54), (3, 54, 54), (5, 26, 26), (12, 26, 26), (26, 26, 26)]
    """

    def __init__(self, channels: int, classes: int, spacing: Sequence[float] = (1, 1)) -> None:
        super().__init__()
        windows, self.patch = _windows(spacing)
        widths, self.stages = (channels, *_WIDTHS[: len(windows)]), nn.ModuleList()
        for number, (pool, kernel) in enumerate(windows, 1):
            layers = [getattr(nn, f"MaxPool{len(pool)}d")(pool)] * (number > 1)
            layers += _block(widths[number - 1], widths[number], kernel)
            layers += _block(widths[-1], widths[-1], kernel) if number == len(windows) else []
            self.stages.append(nn.Sequential(*layers))
        point = (1,) * len(spacing)
        self.head = nn.Sequential(*_block(sum(widths[1:]), _HIDDEN, point), nn.Flatten(), nn.Linear(_HIDDEN, classes))

    def forward(self, maps: Tensor) -> Tensor:
        middles = []
        for stage in self.stages:
            maps = stage(maps)
            middles.append(maps[Region.of((1,) * len(self.patch), [size // 2 for size in maps.shape[2:]]).index])
        return self.head(torch.cat(middles, 1))
