"""Fit a small classifier to the features that a fixed network gives at the labelled pixels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from patchsweep.errors import Error
from patchsweep.feeds.patches import class_shares
from patchsweep.formats.labelled import count_classes
from patchsweep.learn.fit import Lesson
from patchsweep.learn.holdout import Holdout
from patchsweep.learn.isolation import own_randomness
from patchsweep.learn.metrics import Score, confusion
from patchsweep.learn.model import Model
from patchsweep.learn.networks import Head

DEFAULT_STEPS = 2000
_MOST_ROWS, _MOST_VALUES = 500_000, 1 << 28
_BATCH, _HIDDEN, _DROPOUT = 512, 128, 0.1


class _Standardise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        std, mean = torch.std_mean(rows, 0, correction=0)
        self.register_buffer("mean", mean)
        # A feature that hardly ever fires on the labels must not swamp the others where it does.
        self.register_buffer("std", std.clamp(min=float(std.mean()) / 20 or 1))

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) / self.std


class _Classifier(nn.Module):
    def __init__(self, rows: Tensor, classes: int, rank: int) -> None:
        super().__init__()
        hidden = nn.Linear(rows.shape[1], _HIDDEN), nn.ReLU(), nn.Dropout(_DROPOUT)
        self.head = Head(rows.shape[1], rank, _Standardise(rows), *hidden, nn.Linear(_HIDDEN, classes))

    def forward(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return self.head(batch[0]), batch[1]


def _keeping_chances(counts: np.ndarray, most: float) -> np.ndarray:
    """For each class, the share of its pixels to keep so that about `most` are left. The largest classes give way."""
    quota = most / len(counts)
    for _ in counts:
        quota += (most - counts.clip(max=quota).sum()) / max((counts > quota).sum(), 1)
    return (quota / counts.clip(min=1)).clip(max=1)


def _feature_rows(
    trunk: Model, held: Holdout, rng: np.random.Generator, report: Callable[[float], None], memory: int | None
) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Features, classes, and whether each row is held out."""
    data, features = held.data, trunk.graphs[0].features * len(trunk.scales)
    chances = _keeping_chances(
        data.class_counts(), min(_MOST_ROWS, min(_MOST_VALUES, (memory or math.inf) / 8) // features)
    )
    masks = [target >= 0 for target in data.targets]
    for where, target in zip(masks, data.targets, strict=True):
        where[where] = rng.random(np.count_nonzero(where)) < chances[target[where]]
    targets = [target[where] for target, where in zip(data.targets, masks, strict=True)]
    is_held = [target[where] < 0 for target, where in zip(held.training_data().targets, masks, strict=True)]
    stops, sweeper = np.cumsum([*map(len, targets)]), trunk.feature_sweeper(memory=memory and memory // 2)
    rows = np.empty((stops[-1], features), np.float32)
    for image, where, stop, own in zip(data.images, masks, stops, targets, strict=True):
        start = stop - len(own)
        rows[start:stop] = sweeper.at(image, where, lambda done, _, start=start: report((start + done) / len(rows)))  # type: ignore[misc]
    if not np.isfinite(rows.sum(0, dtype=float)).all():
        raise Error("the network's features are not finite at the labelled pixels")
    return torch.from_numpy(rows), np.concatenate(targets).astype(np.int64), np.concatenate(is_held)


def frozen_lesson(
    trunk: Model, held: Holdout, seed: int, report: Callable[[float], None], memory: int | None
) -> Lesson:
    """Every class weighs the same in the loss. `report` is told the share of the features that is done."""
    rng, classes = np.random.default_rng(seed), held.data.classes
    rows, targets, is_held = _feature_rows(trunk, held, rng, report, memory)
    own = np.flatnonzero(~is_held)
    own = own[targets[own].argsort(kind="stable")]
    counts = count_classes(targets[own], len(classes))
    with own_randomness():
        network = _Classifier(rows[own[:: len(own) // 50_000 + 1]], len(classes), len(trunk.patch)).to(trunk.device)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            drawn = rng.choice(len(classes), _BATCH, p=class_shares(counts, 0.5))
            yield rows[own[(counts.cumsum() - counts)[drawn] + rng.integers(counts[drawn])]], torch.from_numpy(drawn)

    @torch.no_grad()
    def score(_: Model) -> Score:
        winners = torch.cat(
            [network.head.eval()(part.to(trunk.device)).argmax(1).cpu() for part in rows[is_held].split(8192)]
        )
        network.train()
        return Score(classes, confusion(targets[is_held], winners.numpy(), len(classes)))

    def snapshot() -> Model:
        return replace(trunk, head=network.head.snapshot(), classes=classes)

    return Lesson(network, batches(), class_shares(counts, 1), snapshot, score if is_held.any() else None)
