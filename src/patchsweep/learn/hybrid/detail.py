"""The small network that learns fine structure from the labels, and its batches: turned windows around them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchsweep import devices
from patchsweep.feeds.patches import PixelSampler
from patchsweep.feeds.windows import Pyramid, Windows
from patchsweep.formats.classes import Classes
from patchsweep.formats.labelled import LabelledImages
from patchsweep.learn.fit import fast_floats
from patchsweep.learn.metrics import Score, confusion
from patchsweep.preprocess import Preprocess

FEATURES = 32
_WIDTHS, _REPEATS = (32, 48, 64), (0, 1, 2)
_WINDOWS, _SIDE, _CUT = 16, 64, 104
_ZOOM, _STRETCH, _SHIFT, _JITTER, _INNER = 0.2, 0.08, 0.2, 0.15, 0.9
_MOST_LABELS, _BALANCE = 8192, 0.5


def _block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)
    )


class Detail(nn.Module):
    """A U-Net at a half, a quarter and an eighth of the resolution. It gives features at half."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        stages = zip((channels, *_WIDTHS), _WIDTHS, (4, 3, 3), _REPEATS, strict=False)
        self.down = nn.ModuleList(
            nn.Sequential(_block(before, width, kernel, 2), *(_block(width, width) for _ in range(repeats)))
            for before, width, kernel, repeats in stages
        )
        self.narrow = nn.ModuleList(nn.Conv2d(_WIDTHS[n], _WIDTHS[n - 1], 1) for n in (2, 1))
        self.up = nn.ModuleList([_block(_WIDTHS[1], _WIDTHS[1]), _block(_WIDTHS[0], FEATURES)])

    def forward(self, maps: Tensor) -> Tensor:
        skips = [maps := stage(maps) for stage in self.down]
        for narrow, up, skip in zip(self.narrow, self.up, skips[-2::-1], strict=True):
            maps = up(skip + functional.interpolate(narrow(maps), skip.shape[2:]))
        return maps


class Batch(NamedTuple):
    pixels: Tensor  # (B, C, y, x)
    points: Tensor  # (B, 1, K, 2): the labels' x and y, from -1 to 1 across the window
    targets: Tensor  # (B, K), and -1 past a window's own


class DetailClassifier(nn.Module):
    def __init__(self, detail: Detail, classes: int) -> None:
        super().__init__()
        self.detail, self.scores = detail, nn.Conv2d(FEATURES, classes, 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with fast_floats(batch.pixels.device):
            maps = self.scores(self.detail(batch.pixels))
        is_label = batch.targets >= 0
        scores = functional.grid_sample(maps.float(), batch.points, align_corners=False)
        return scores[:, :, 0].mT[is_label], batch.targets[is_label]

    @torch.no_grad()
    def score(self, batch: Batch, classes: Classes) -> Score:
        logits, targets = self.eval()(devices.upload(batch, self.scores.weight.device))
        self.train()
        return Score(classes, confusion(targets.numpy(force=True), logits.argmax(1).numpy(force=True), len(classes)))


class TurnedWindows:
    """An endless stream. The pixels are resampled, and the labels move with them as points.

    A volume's window has `depth` slices around its labels' own as further channels.
    """

    def __init__(
        self, data: LabelledImages, preprocess: Preprocess, depth: int, augment: str, rng: np.random.Generator
    ) -> None:
        self._rng, self._augment, self._sampler = rng, augment, PixelSampler(data, _BALANCE)
        self._images = Pyramid(data, [(1,) * data.rank], preprocess)
        self._targets = Windows([target[None] for target in data.targets], np.int16, reflect=False)
        self._size, self.shares = (depth, _CUT, _CUT)[-data.rank :], self._sampler.shares
        self._turns = augment == "all"

    def _matrices(self, count: int) -> np.ndarray:
        """From a window's x and y to the image's."""
        rng, is_varied = self._rng, self._augment != "none"
        angle = rng.uniform(-math.pi, math.pi, count) * self._turns
        turns = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).transpose(2, 0, 1)
        turns[:, :, 0] *= rng.choice([1, -1] if is_varied else [1], (count, 1))
        return turns * np.exp(
            rng.uniform(-_ZOOM, _ZOOM, (count, 1, 1)) * is_varied + rng.normal(0, _STRETCH * is_varied, (count, 1, 2))
        )

    def batch(self, count: int = _WINDOWS) -> Batch:
        rng, rank = self._rng, len(self._size)
        anchors = self._sampler.random(count, rng)
        axes, signs = np.tile(np.arange(rank), (count, 1)), np.ones((count, rank), int)
        signs[:, :-2] = rng.choice([1, -1] if self._turns else [1], (count, rank - 2))
        at = np.tile(np.array(self._size) // 2, (count, 1))
        at[:, -2:] += (rng.uniform(-_SHIFT, _SHIFT, (count, 2)) * _SIDE).astype(int)
        cuts = torch.from_numpy(self._images.cut(0, anchors, axes, signs, self._size, at)).flatten(1, -3)
        at[:, :-2] = 0
        labels = self._targets.cut(anchors, axes, signs, (1, _CUT, _CUT)[-rank:], at).reshape(count, _CUT, _CUT)
        matrices = self._matrices(count)
        window, y, x = np.unravel_index(np.flatnonzero(labels >= 0), labels.shape)
        places = np.einsum("kij,kj->ki", np.linalg.inv(matrices)[window], np.column_stack([x, y]) + 0.5 - _CUT / 2)
        kept = np.flatnonzero(abs(places).max(1) < _INNER * _SIDE / 2)  # the others see too little around them
        kept = np.sort(rng.choice(kept, _MOST_LABELS, replace=False)) if len(kept) > _MOST_LABELS else kept
        window, slots = window[kept], np.arange(len(kept)) - window[kept].searchsorted(window[kept])
        points, targets = np.zeros((count, 1, slots.max() + 1, 2), np.float32), np.full((count, slots.max() + 1), -1)
        points[window, 0, slots], targets[window, slots] = places[kept] / (_SIDE / 2), labels[window, y[kept], x[kept]]
        affine = functional.pad(torch.tensor(matrices * _SIDE / _CUT, dtype=torch.float32), (0, 1))
        grid = functional.affine_grid(affine, [count, 1, _SIDE, _SIDE], align_corners=False)
        pixels = functional.grid_sample(cuts, grid, "bicubic", "reflection", align_corners=False)
        gain, shift = torch.from_numpy(rng.normal(0, _JITTER, (2, count, 1, 1, 1)).astype(np.float32))
        pixels = torch.addcmul(shift, pixels, gain.exp()).contiguous(memory_format=torch.channels_last)
        return Batch(pixels, torch.from_numpy(points), torch.from_numpy(targets))

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batch, None)
