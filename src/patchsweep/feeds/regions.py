"""Fast R-CNN batches of images and labelled regions, for any PyTorch training loop."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchsweep.errors import ArgumentError, Error, whole_number
from patchsweep.feeds import pictures
from patchsweep.feeds.core import Feed
from patchsweep.feeds.matching import Sampler, made_up_boxes, regression_targets
from patchsweep.feeds.order import choices, keys, permute
from patchsweep.formats.boxes import BoxDataset
from patchsweep.formats.boxes.annotated import clipped, has_area
from patchsweep.formats.boxes.proposals import read_proposals
from patchsweep.geometry import Shape, dense_strides
from patchsweep.kernels.memory import dense_tensor
from patchsweep.preprocess import Preprocess

_ASPECTS_AN_OCTAVE = 3
_CANDIDATES_A_REGION = 3  # of each kind, where they are made up
_LONGEST_SIDE = 1 << 14
_LARGEST_GROWTH = math.log(1000)


class RegionBatch(NamedTuple):
    """B images and K regions. Boxes are x1, y1, x2, y2 in the pixels of `images`."""

    images: Tensor  # float32 (B, 3, y, x), padded with zeros at the right and the bottom
    rois: Tensor  # float32 (K, 5): each region's image in the batch, and its box
    labels: Tensor  # int64 (K,), 0 for the background
    targets: Tensor  # float32 (K, 4): dx, dy, dw, dh to the region's true box, and zeros for the background
    boxes: Tensor  # float32 (M, 6): each true box's image, corners and label, without crowds and difficult ones
    items: Tensor  # int64 (B,): each image's number in the data set
    sizes: Tensor  # int64 (B, 2): its height and width without the padding
    flipped: Tensor  # bool (B,)

    def to(self, *arguments: Any, **options: Any) -> "RegionBatch":
        """To a device."""
        return RegionBatch(*(tensor.to(*arguments, **options) for tensor in self))


class RegionFeed(Feed[RegionBatch]):
    """Yields a `RegionBatch` of `batch_size` images of like aspect, with `regions` regions shared evenly among them.

    Args:
        proposals: a .npz, .mat or COCO results file, or a mapping from each image's id or name to its (N, 4) boxes.
            Otherwise the candidates are jittered true boxes and random ones. The true boxes always are candidates.
        foreground: the largest share of regions whose IoU with a true box is at least `foreground_iou`.
        background_iou: the half-open range of the others. If they are too few, so are the regions.
        short_side: scale the short side to this, or to one of these at random, unless the long one passes `long_side`.
        mean, std: for red, green and blue, on the scale 0..1. By default ImageNet's.
        target_weights: multiply dx, dy, dw and dh.
        train: False gives each image once, in order and unflipped, with the same regions in every epoch.
        threads: how many assemble batches ahead of the caller. By default PyTorch's number, up to 8.
        device: as in `PatchFeed`.
    """

    def __init__(
        self,
        dataset: BoxDataset,
        batch_size: int = 2,
        seed: int = 0,
        train: bool = True,
        *,
        regions: int = 128,
        proposals: Any = None,
        foreground: float = 0.25,
        foreground_iou: float = 0.5,
        background_iou: tuple[float, float] = (0.0, 0.5),
        short_side: int | Sequence[int] = 600,
        long_side: int = 1000,
        flip: bool = True,
        mean: Any = (0.485, 0.456, 0.406),
        std: Any = (0.229, 0.224, 0.225),
        bgr: bool = False,
        group_by_aspect: bool = True,
        target_weights: Sequence[float] = (1, 1, 1, 1),
        rank: int = 0,
        world_size: int = 1,
        threads: int | None = None,
        device: Any = None,
    ) -> None:
        if not isinstance(dataset, BoxDataset):
            raise ArgumentError(f"dataset must come from BoxDataset.open, not be a {type(dataset).__name__}")
        threads = min(torch.get_num_threads(), 8) if threads is None else threads
        super().__init__(len(dataset), batch_size, seed, train, rank, world_size, threads, device)
        self.dataset, self._regions = dataset, whole_number("regions", regions, self.batch_size)
        self._sampler, self._flips = Sampler(foreground, foreground_iou, background_iou), bool(flip and train)
        self._short_sides = [whole_number("short_side", side) for side in np.ravel(short_side).tolist() or [0]]
        self._long_side, self._weights = whole_number("long_side", long_side), np.array(target_weights, np.float32)
        if self._long_side > _LONGEST_SIDE:
            raise ArgumentError(f"long_side={long_side} is past the limit of {_LONGEST_SIDE:,}")
        if self._weights.shape != (4,) or not (self._weights > 0).all():
            raise ArgumentError(f"target_weights={target_weights!r} must be four positive numbers")
        statistics, self.order = Preprocess(mean, std, colour="rgb"), np.array([2, 1, 0] if bgr else [0, 1, 2])
        self.mean, self.std = (np.broadcast_to(rows[0], 3) for rows in (statistics.mean, statistics.std))
        self._proposals = None if proposals is None else read_proposals(proposals, dataset.items)
        aspects = np.log2([item.size[1] / item.size[0] for item in dataset])
        self._aspects = np.floor(aspects * _ASPECTS_AN_OCTAVE) if group_by_aspect and train else None
        with contextlib.suppress(Error):  # an image's fault is raised when its batch is due
            self.peek()  # loads the kernels here, and not on several threads at once in the first epoch

    def _blocks(self, epoch: int, first: int) -> Iterator[np.ndarray]:
        """The rank's whole share at once, sorted by aspect and cut into batches, which are then shuffled."""
        items = self._items_at(self._share, epoch)
        if self._aspects is not None:
            wide_come_first = np.count_nonzero(self._aspects[items] >= 0) % self.batch_size == 0  # so none is mixed
            items = items[np.argsort(self._aspects[items] * (-1 if wide_come_first else 1), kind="stable")]
            full = items[: len(items) - len(items) % self.batch_size].reshape(-1, self.batch_size)
            full[:] = full[permute(np.arange(len(full)), len(full), keys(1, self.seed, epoch, 5)[0])]
        yield self._pick(items[first * self.batch_size :], epoch)

    def _pick(self, items: np.ndarray, epoch: int) -> np.ndarray:
        bounds = 1 + self._flips, len(self._short_sides), 1 << 62
        return np.column_stack([items, choices(items, bounds, self.seed, epoch * self.train, 4)])

    def _scaled_size(self, size: Shape, short_side: int) -> tuple[int, int]:
        scale = min(short_side / min(size), self._long_side / max(size))
        return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)

    def _sample(self, number: int, size: tuple[int, int], flips: bool, count: int, seed: int) -> tuple[np.ndarray, ...]:
        """One image's regions, their labels and targets, and its true boxes with their labels."""
        item, rng = self.dataset[number], np.random.default_rng(seed)
        scale = np.tile(np.divide(size, item.size)[::-1], 2)

        def placed(boxes: np.ndarray) -> np.ndarray:
            scaled = boxes * scale
            scaled[:, ::2] = size[1] - scaled[:, 2::-2] if flips else scaled[:, ::2]
            return clipped(scaled, size).astype(float)

        every = placed(item.boxes)
        is_true = has_area(every) & ~item.is_crowd & ~item.is_difficult
        boxes, labels = every[is_true], item.labels[is_true]
        if self._proposals and len(self._proposals[number]):
            candidates = placed(self._proposals[number])
        else:
            candidates = clipped(made_up_boxes(boxes, size, _CANDIDATES_A_REGION * count, rng), size).astype(float)
            candidates = candidates[(candidates[:, 2:] - candidates[:, :2] >= 1).all(1)]
        candidates = np.vstack([boxes, candidates[has_area(candidates)]])
        chosen, matches = self._sampler.sample(
            candidates, boxes, every[item.is_difficult], every[item.is_crowd], count, rng
        )
        regions, front, targets = candidates[chosen], matches >= 0, np.zeros((len(chosen), 4))
        targets[front] = regression_targets(regions[front], boxes[matches[front]]) * self._weights
        return regions, np.append(labels, 0)[matches], targets, np.column_stack([boxes, labels])

    def _assemble(self, picks: np.ndarray) -> RegionBatch:
        rows, samples = picks.tolist(), []
        sizes = [self._scaled_size(self.dataset[number].size, self._short_sides[side]) for number, _, side, _ in rows]
        shape = (len(rows), 3, *map(max, zip(*sizes, strict=True)))
        images = dense_tensor(shape, dense_strides(shape), torch.float32)
        for place, ((number, flips, _, seed), size) in enumerate(zip(rows, sizes, strict=True)):
            pictures.place(self.dataset[number], size, flips, self.order, self.mean, self.std, images[place].numpy())
            regions, labels, targets, boxes = self._sample(
                number, size, flips, (self._regions + place) // self.batch_size, seed
            )
            samples.append((np.insert(regions, 0, place, 1), labels, targets, np.insert(boxes, 0, place, 1)))
        joined = (torch.from_numpy(np.concatenate(part)) for part in zip(*samples, strict=True))
        rois, classes, offsets, true = (part.float() if part.is_floating_point() else part for part in joined)
        items, flipped = torch.from_numpy(picks[:, 0].copy()), torch.from_numpy(picks[:, 1] > 0)
        return RegionBatch(images, rois, classes, offsets, true, items, torch.from_numpy(np.array(sizes)), flipped)

    def decode(self, rois: Tensor, targets: Tensor) -> Tensor:
        """The (K, 4) boxes that targets, or a network's guesses at them, stand for. `rois` is (K, 5) or (K, 4)."""
        corners, sizes = rois[:, -4:-2], rois[:, -2:] - rois[:, -4:-2]
        shifts, growths = (targets / targets.new_tensor(self._weights)).split(2, 1)
        middles, halves = corners + sizes * (shifts + 0.5), sizes * growths.clamp(max=_LARGEST_GROWTH).exp() / 2
        return torch.cat([middles - halves, middles + halves], 1)
