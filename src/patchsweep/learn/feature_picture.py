"""A picture of features, whose three principal components become red, green and blue."""

import numpy as np
import torch

from patchsweep.geometry import ceil_div
from patchsweep.learn.previews import LONGEST_SIDE, displayed

SAMPLE_ROWS = 4096
_DIMMED = 0.35


class FeaturePicture:
    """Starts as the dimmed image, of which it shows every `step`th pixel, and is painted row by row."""

    def __init__(self, pixels: np.ndarray, sample: np.ndarray) -> None:
        self.step = ceil_div(max(pixels.shape[1:]), LONGEST_SIDE)
        self.colours = (
            (displayed(pixels[:, :: self.step, :: self.step]).mean(0) * _DIMMED).astype(np.uint8)[None].repeat(3, 0)
        )
        rows = torch.from_numpy(sample[np.isfinite(sample).all(1)]).double()
        rows = rows if len(rows) else rows.new_zeros(1, rows.shape[1])
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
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
        self.colours[(slice(None), *places)] = colours.reshape(3, *features.shape[1:])
