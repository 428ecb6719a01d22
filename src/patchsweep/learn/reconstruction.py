"""An autoencoder's loss, whole or a stage at a time, and the error and picture of its reconstructions."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.errors import ArgumentError
from patchsweep.feeds.records import RecordFeed
from patchsweep.geometry import Region, Shape, ceil_div, minus, show_shape
from patchsweep.learn.autoencoders import Autoencoder
from patchsweep.learn.previews import displayed

_SHOWN, _COLUMNS, _GAP = 32, 4, 2


def centred(output: Tensor, target: Tensor, inner: Region) -> Tensor:
    """The part of `output` that stands for this region of `target`. A decoder may leave out the target's edges."""
    lost = (
        minus(target.shape[2:], output.shape[2:])
        if output.shape[:2] == target.shape[:2] and output.ndim == target.ndim
        else (-1,)
    )
    if min(lost) < 0 or any(n % 2 or n // 2 > start for n, start in zip(lost, inner.start, strict=True)):
        shapes = f"{show_shape(output.shape[1:])} for {show_shape(target.shape[1:])}"
        raise ArgumentError(f"net gives {shapes}; it must give the same, or leave out at most the border on each side")
    return output[inner.relative_to([n // 2 for n in lost]).index]


@dataclass(frozen=True)
class Phase:
    """Training one `stage` to give back its frozen input or, with None, `parts` to give back the images."""

    net: Autoencoder
    stage: int | None
    parts: nn.ModuleList
    inner: Region  # of a record, without its border

    def __str__(self) -> str:
        return "" if self.stage is None else f"stage {self.stage + 1}"

    def begin(self) -> None:
        self.net.eval()
        self.parts.train()

    def loss(self, images: Tensor) -> Tensor:
        if self.stage is None:
            return functional.mse_loss(centred(self.net(images), images, self.inner), images[self.inner.index])
        with torch.no_grad():
            before = self.net.encoder[: self.stage](images := self.net.whole_cells(images))
        after = self.net.stage_decoders[self.stage](self.net.encoder[self.stage](before))
        inner = _at_the_scale_of(self.inner, images.shape[2:], before.shape[2:]) if before.ndim > 2 else Region((), ())
        return functional.mse_loss(centred(after, before, inner), before[inner.index])

    @torch.no_grad()
    def interiors(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Of the images, and of what the trained parts and those before them make of them."""
        if self.stage is None:
            output, whole = self.net(images), images
        else:
            stages, whole = slice(self.stage + 1), self.net.whole_cells(images)
            output = self.net.stage_decoders[stages][::-1](self.net.encoder[stages](whole))
        return images[self.inner.index], centred(output, whole, self.inner)


def _at_the_scale_of(region: Region, size: Shape, smaller: Shape) -> Region:
    """The cells of a smaller map that lie inside a region, or else the one at its start."""
    start = tuple(min(ceil_div(a * m, n), m - 1) for a, n, m in zip(region.start, size, smaller, strict=True))
    ends = zip(start, region.stop, size, smaller, strict=True)
    return Region(start, tuple(max(b * m // n, a + 1) for a, b, n, m in ends))


def phases_of(net: Autoencoder, layerwise: bool, inner: Region) -> list[tuple[float, Phase]]:
    """Each with the share of the run at which it ends. What follows the stages gets half."""
    if not layerwise:
        return [(1.0, Phase(net, None, nn.ModuleList([net]), inner))]
    stages, rest = [*zip(net.stage_decoders, net.encoder, strict=True)], net.whole_parts()
    share = (0.5 if rest else 1) / len(stages)
    phases = [((n + 1) * share, Phase(net, n, nn.ModuleList(parts), inner)) for n, parts in enumerate(stages)]
    return (
        [*phases, (1.0, Phase(net, None, nn.ModuleList(rest), inner))] if rest else [*phases[:-1], (1.0, phases[-1][1])]
    )


def measure(phase: Phase, feed: RecordFeed, most_batches: int | None = None) -> tuple[float, np.ndarray]:
    """The RMSE over the interior on the scale 0..1, and a picture of some interiors beside their reconstructions."""
    shape = (-1, *[1] * (len(feed.records.shape) - 1))
    mean, std = (torch.tensor(rows[0]).float().view(shape) for rows in (feed.statistics.mean, feed.statistics.std))
    total, count, shown = 0.0, 0, None
    phase.net.eval()
    for images, _ in itertools.islice(feed, most_batches):
        both = torch.stack(phase.interiors(known(images))).cpu() * std + mean
        total, count = total + float((both[0] - both[1]).square().sum()), count + both[0].numel()
        shown = both[:, :_SHOWN] if shown is None else shown
    phase.begin()
    assert shown is not None
    return math.sqrt(total / count), _side_by_side(shown, feed.records.dtype == np.uint8)


def known(images: Tensor) -> Tensor:
    """Missing values become the mean."""
    return images.nan_to_num_(0, 0, 0)


def _side_by_side(pairs: Tensor, is_8_bit: bool) -> np.ndarray:
    """A volume shows its middle slice."""
    pairs = pairs[:, :, :3, pairs.shape[3] // 2] if pairs.ndim == 6 else pairs[:, :, :3]
    values = pairs.transpose(0, 2).numpy()
    values = displayed((values * 255).round().clip(0, 255).astype(np.uint8) if is_8_bit else values)
    _, count, _, height, width = values.shape
    sheet = np.full((3, ceil_div(count, _COLUMNS) * (height + _GAP), _COLUMNS * 2 * (width + _GAP)), 255, np.uint8)
    for number in range(count):
        top, left = number // _COLUMNS * (height + _GAP), number % _COLUMNS * 2 * (width + _GAP)
        sheet[:, top : top + height, left : left + 2 * width] = np.concatenate(values[:, number].swapaxes(0, 1), -1)
    return sheet
