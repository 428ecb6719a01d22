"""Fit the head to rows of features, from the labels and from what it makes of unlabelled pixels."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from patchsweep.feeds.patches import class_shares
from patchsweep.formats.classes import Classes
from patchsweep.graph.table import Graph
from patchsweep.learn.fit import Budget, Optimiser, fast_floats, optimise
from patchsweep.learn.hybrid.columns import gains_of, widths_of
from patchsweep.learn.hybrid.trunk import is_deep
from patchsweep.learn.hybrid.views import Rows
from patchsweep.learn.isolation import own_randomness
from patchsweep.learn.metrics import Score, confusion

_BATCH, _MASKS, _ROWS_AT_ONCE = 512, 4096, 4096
_ROWS_IN_FLOATS = 256  # at a time, since rows are wide and are kept in bfloat16
_OPTIMISER = Optimiser(rate=3e-3, decay=0.6)
_BALANCE, _SHARPENING = 0.5, 1.5


@dataclass(frozen=True)
class _Recipe:
    units: int
    detail_dropout: float
    trunk_dropout: float


# Dropout is highest on the network that is likelier to know the labels by heart.
_SCENE, _TEXTURE = _Recipe(128, 0.4, 0.5), _Recipe(64, 0.1, 0.75)


@dataclass(frozen=True)
class Examples:
    """Row `numbers[i]` has the class probabilities `chances[kinds[i]]`."""

    numbers: np.ndarray
    kinds: Tensor
    chances: Tensor

    def draw(self, shares: np.ndarray, shape: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
        """Places among them, with each class in about its share."""
        totals = self.kinds.bincount(minlength=len(self.chances)).float() @ self.chances
        weights = (self.chances.double().numpy() @ (shares / totals.numpy().clip(min=1)))[self.kinds.numpy()]
        return rng.choice(len(weights), shape, p=weights / weights.sum())


def standardise(rows: Tensor, trunk: Graph) -> tuple[Tensor, Tensor]:
    """In place, and return the mean and gain. A map's width does not count, and a rare feature stays small."""
    columns = rows[:: len(rows) // _ROWS_AT_ONCE + 1].split(_ROWS_IN_FLOATS, 1)
    std, mean = map(torch.cat, zip(*(torch.std_mean(part.float(), 0, correction=0) for part in columns), strict=True))
    parts = zip(std.split(widths_of(trunk)), gains_of(trunk), strict=True)
    gain = torch.cat([8 * own / len(part) ** 0.5 / part.clamp(min=float(part.mean()) / 4 or 1) for part, own in parts])
    mean, gain = mean.to(rows.dtype), gain.to(rows.dtype)
    rows.sub_(mean).mul_(gain)
    return mean.float(), gain.float()


class Head(nn.Module):
    """It reads as many of a row's features as its trunk gives."""

    def __init__(self, trunk: Graph, classes: int) -> None:
        super().__init__()
        self._recipe, widths = _SCENE if is_deep(trunk) else _TEXTURE, widths_of(trunk)
        units = self._recipe.units
        with own_randomness():
            self.widths, self.hidden, self.scores = widths, nn.Linear(sum(widths), units), nn.Linear(units, classes)

    def _logits(self, rows: Tensor) -> Tensor:
        with fast_floats(rows.device) as dtype:
            return self.scores(self.hidden(rows[:, : self.hidden.in_features].to(dtype)).relu()).float()

    def forward(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return self._logits(batch[0]), batch[1]

    @torch.no_grad()
    def _answers(self, rows: Rows, numbers: np.ndarray) -> Tensor:
        parts = torch.from_numpy(numbers).split(_ROWS_AT_ONCE)
        return torch.cat([self._logits(rows.values[part]) for part in parts]).cpu()

    def score(self, rows: Rows, classes: Classes) -> Score | None:
        if not len(numbers := np.flatnonzero(rows.is_scored)):
            return None
        winners = self._answers(rows, numbers).argmax(1).numpy()
        return Score(classes, confusion(rows.targets[numbers], winners, len(classes)))

    def guessed(self, rows: Rows) -> list[Examples]:
        """The unlabelled rows, if there are any, with what all views of their pixel say together."""
        if not len(numbers := np.flatnonzero(rows.pixels >= 0)):
            return []
        pixels = torch.from_numpy(np.unique(rows.pixels[numbers], return_inverse=True)[1])
        logits = self._answers(rows, numbers)
        sums = logits.new_zeros(int(pixels.max()) + 1, logits.shape[1]).index_add_(0, pixels, logits)
        return [Examples(numbers, pixels, (_SHARPENING * sums / pixels.bincount().clamp(min=1)[:, None]).softmax(1))]

    def fit(
        self, rows: Rows, sources: list[Examples], counts: np.ndarray, budget: Budget, rng: np.random.Generator
    ) -> Iterator[tuple[int, float, float]]:
        """Step by step. Each source fills an equal part of a batch, with rare classes more often than they occur."""
        shares, width, steps = class_shares(counts, _BALANCE), self.hidden.in_features, budget.steps or 1
        drawn = [each.draw(shares, (steps, _BATCH // len(sources)), rng) for each in sources]
        keep = torch.full((width,), 1 - self._recipe.trunk_dropout, dtype=torch.float32)
        keep[: self.widths[0]] = 1 - self._recipe.detail_dropout
        masks = rows.values.new_empty(_MASKS, width)  # new ones would take most of a step
        with own_randomness():
            for part in masks.split(_ROWS_IN_FLOATS):
                part.copy_((torch.rand(part.shape) < keep) / keep)

        def batch(step: int) -> tuple[Tensor, Tensor]:
            own, start = [*zip(sources, (each[step] for each in drawn), strict=True)], rng.integers(_MASKS - _BATCH)
            numbers = torch.from_numpy(np.concatenate([each.numbers[picks] for each, picks in own]))
            chances = torch.cat([each.chances[each.kinds[picks]] for each, picks in own])
            values = rows.values[:, :width].index_select(0, numbers.to(masks.device))
            return values.mul_(masks[start : start + _BATCH]), chances

        return optimise(self, map(batch, range(steps)), None, budget, _OPTIMISER)


def labelled(rows: Rows, classes: int, with_held: bool) -> Examples:
    numbers = np.flatnonzero((rows.targets >= 0) & ~rows.is_scored & (with_held | ~rows.is_held))
    return Examples(numbers, torch.from_numpy(rows.targets[numbers]).long(), torch.eye(classes).float())
