"""A picture of features, whose three principal components become red, green and blue."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from patchsweep.formats import lazy
from patchsweep.formats.lazy import Array
from patchsweep.geometry import Region, ceil_div, every, shrunk
from patchsweep.learn.isolation import Randomness
from patchsweep.learn.previews import LONGEST_SIDE, displayed, three_cuts

SAMPLE_ROWS = 4096
_DIMMED = 0.35
_MOST_VOXELS = 1 << 22


class FeaturePicture:
    """Starts as the dimmed image, of which it shows every `step`th pixel, and is painted row by row.

    A volume shows as three cuts `through` a voxel, by default its middle.
    """

    def __init__(self, pixels: Array, sample: np.ndarray, through: Sequence[int] | None = None) -> None:
        size = pixels.shape[1:]
        self.step = ceil_div(max(size), LONGEST_SIDE)
        while math.prod(shrunk(size, (self.step,) * len(size))) > _MOST_VOXELS:
            self.step += 1
        self._through = tuple(at // self.step for at in through or [side // 2 for side in size])
        dimmed = (
            displayed(lazy.picked(pixels, {0: range(min(len(pixels), 3))})[every((self.step,) * len(size))]).mean(
                0, dtype=np.float32
            )
            * _DIMMED
        )
        self._colours = dimmed.astype(np.uint8)[None].repeat(3, 0)
        rows = torch.from_numpy(sample[np.isfinite(sample).all(1)]).double()
        rows = rows if len(rows) else rows.new_zeros(1, rows.shape[1])
        with Randomness(0):
            axes = torch.pca_lowrank(rows, min(8, *rows.shape), niter=4)[2][:, :3]
        axes = axes[:, torch.arange(3).clamp(max=axes.shape[1] - 1)]
        axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # so that like images get like colours
        low, high = (rows @ axes).quantile(torch.tensor([0.01, 0.99], dtype=torch.float64), 0)
        gain = 255 / (high - low).clamp(min=1e-6 * float((high - low).max()) or 1)
        self._axes, self._low = (axes * gain).float(), (low * gain).float()

    def paint(self, places: tuple[np.ndarray, ...] | tuple[slice, ...], features: np.ndarray) -> None:
        """Colour these places of the picture by (F, ...) features."""
        flat = torch.from_numpy(np.require(features, requirements="W")).flatten(1)
        colours = (self._axes.T @ flat - self._low[:, None]).nan_to_num().clamp(0, 255).byte().numpy()
        self._colours[(slice(None), *places)] = colours.reshape(3, *features.shape[1:])

    def shows(self, region: Region) -> bool:
        """Whether any of these places will be seen."""
        is_cut = (start <= at < stop for start, at, stop in zip(region.start, self._through, region.stop, strict=True))
        return len(self._through) == 2 or any(is_cut)

    def finished(self, spacing: Sequence[float] | None) -> np.ndarray:
        return self._colours if len(self._through) == 2 else three_cuts(self._colours, self._through, spacing, 0)
