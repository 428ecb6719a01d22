"""Patches around labelled pixels, for any PyTorch training loop."""

from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np
import torch

from patchsweep.errors import ArgumentError
from patchsweep.feeds.core import Feed
from patchsweep.feeds.order import choices, keys, permute
from patchsweep.feeds.windows import LabelledPixels, Pyramid, symmetries
from patchsweep.formats.crops import in_memory
from patchsweep.formats.guard import paths_in
from patchsweep.formats.labelled import LabelledImages
from patchsweep.formats.readers.choice import Choice, Reading
from patchsweep.geometry import patch_shape
from patchsweep.preprocess import Convert, scale_factors

_WHOLE_BYTES = 8 * 10**9


def class_shares(counts: np.ndarray, balance: float) -> np.ndarray:
    """Each class's share of the samples: as counted at `balance` 0, and equal at 1."""
    if not 0 <= balance <= 1:
        raise ArgumentError(f"balance={balance!r} must be from 0 to 1")
    weights = np.where(counts > 0, counts ** (1.0 - balance), 0)
    return weights / weights.sum()


class PatchFeed(Feed[tuple[torch.Tensor, torch.Tensor]]):
    """Yields (patches, labels): float32 (B, C, *patch) of the stored values, and each centre pixel's int64 class.

    An epoch has as many patches as there are labelled pixels. Classes count from 0 in the order of their values,
    which are `feed.classes.values`. Patches lie and reflect as in `Sweeper`, and the centre stays at `patch // 2`.

    Args:
        images: a file, a folder, a (C, *S) array, or a list of files or arrays. They may be volumes.
        patch: one size, or one for each axis. Two sizes cut 2D patches from a volume's slices.
        scribbles: their labels, where 0 is unlabelled. Or `masks`, where every value but `ignore` is a class.
        train: False gives each labelled pixel once, in order, with no balancing and no augmentation.
        balance: 1 draws the classes equally often, and 0 draws each pixel once an epoch.
        augment: "all" flips and transposes, "mirror" flips left and right only, and "none" does neither.
        preprocess: a `Preprocess`, or a function of each pixel alone from (C, ...) to (C, ...).
        scales: gives (B, len(scales), C, *patch), with a patch of each box-averaged scale.
        stack, reading: as in `train`. Of images that would take over 8 GB, only the labels' surroundings are held.
        threads: how many assemble batches ahead of the caller. It does not change the stream.
        device: where the batches go. By default a CUDA card if there is one, which `feed.device` tells.

    >>> scribbles = np.zeros((20, 20), int)
    >>> scribbles[3, 2:5], scribbles[15, 9] = 7, 9
    >>> feed = PatchFeed(np.ones((3, 20, 20)), scribbles=scribbles, patch=8, batch_size=4)
    >>> [(tuple(patches.shape), sorted(labels.tolist())) for patches, labels in feed], feed.classes.values
    ([((4, 3, 8, 8), [0, 0, 1, 1])], (7, 9))
    """

    def __init__(
        self,
        images: Any,
        scribbles: Any = None,
        *,
        masks: Any = None,
        ignore: Any = None,
        patch: int | Sequence[int],
        batch_size: int,
        seed: int = 0,
        train: bool = True,
        balance: float = 1.0,
        augment: str | bool = "all",
        preprocess: Convert | None = None,
        scales: Any = None,
        stack: bool = False,
        rank: int = 0,
        world_size: int = 1,
        threads: int = 1,
        device: Any = None,
        **reading: Unpack[Reading],
    ) -> None:
        data = LabelledImages.load(
            images, scribbles, masks, ignore, stack=stack, choice=Choice(**reading), memory=_WHOLE_BYTES
        )
        self.paths = [path.absolute() for path in paths_in([images, scribbles, masks])]  # that it was made from
        self.patch = patch_shape(patch, data.rank)
        factors = scale_factors(1 if scales is None else scales, len(self.patch))
        data = in_memory(data, self.patch, factors)[0].for_patch(self.patch)
        self.classes, self._has_scales = data.classes, scales is not None
        self._sampler = PixelSampler(data, balance if train else 0)
        self._pyramid = Pyramid(data, factors, preprocess)
        self._axes, self._signs = symmetries(augment if train else "none", len(self.patch))
        super().__init__(len(self._sampler), batch_size, seed, train, rank, world_size, threads, device)

    def _pick(self, items: np.ndarray, epoch: int) -> np.ndarray:
        labels, pixels = self._sampler.draw(items, (self.seed, epoch) if self.train else None)
        return np.column_stack([labels, choices(items, [len(self._axes)], self.seed, epoch, 2), pixels])

    def _assemble(self, picks: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        axes, signs = self._axes[picks[:, 1]], self._signs[picks[:, 1]]
        where = picks[:, 2:], axes, signs, self.patch, np.array(self.patch) // 2
        levels = [self._pyramid.cut(level, *where) for level in range(len(self._pyramid.scales))]
        patches = np.stack(levels, 1) if self._has_scales else np.ascontiguousarray(levels[0])
        return torch.from_numpy(patches), torch.from_numpy(picks[:, 0].copy())


class PixelSampler:
    """Maps an epoch's item numbers to labelled pixels, so that each class has its share of the items.

    A class repeats no pixel until it has used them all.
    """

    def __init__(self, data: LabelledImages, balance: float) -> None:
        self._pixels = LabelledPixels(data.targets, len(data.classes))
        self.shares = class_shares(self._pixels.counts, balance)
        self._stops = np.rint(self.shares.cumsum() * len(self)).astype(np.int64)

    def __len__(self) -> int:
        return int(self._pixels.counts.sum())

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """So many rows of (image, *position), outside any epoch."""
        return self.draw(rng.integers(len(self), size=count), (int(rng.integers(1 << 62)),))[1]

    def draw(self, items: np.ndarray, entropy: tuple[int, ...] | None) -> tuple[np.ndarray, np.ndarray]:
        """Each item's class, and its row of (image, *position). Without `entropy` a class's pixels come in order."""
        labels = np.searchsorted(self._stops, items, "right")
        counts = self._pixels.counts[labels]
        within = (items - np.append(0, self._stops)[labels]) % counts
        if entropy:
            within = permute(within, counts, keys(len(self._stops), *entropy, 1)[labels])
        return labels, self._pixels.locate(self._pixels.starts[labels] + within)
