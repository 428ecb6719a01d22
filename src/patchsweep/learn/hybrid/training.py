"""Spend the budget: train the small network, compute both networks' features once, and fit the head."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchsweep.formats.labelled import LabelledImages
from patchsweep.graph.table import Graph
from patchsweep.learn.fit import Budget, Optimiser, Result, first_interrupt, optimise
from patchsweep.learn.holdout import Holdout
from patchsweep.learn.hybrid import assembly
from patchsweep.learn.hybrid.detail import Detail, DetailClassifier, TurnedWindows
from patchsweep.learn.hybrid.head import Examples, Head, labelled, standardise
from patchsweep.learn.hybrid.trunk import Colours, is_deep, load_trunk, shallow, taps_of
from patchsweep.learn.hybrid.views import MOST_VIEWS, Rows, Views
from patchsweep.learn.isolation import own_randomness
from patchsweep.learn.model import Model
from patchsweep.learn.progress import Status
from patchsweep.preprocess import Preprocess

SURROUNDINGS = (9, 193, 193)  # of a label, that are read of images that don't fit in memory
LEAST_WORKING_BYTES = 40 * 10**6  # for the views and their rows
_COPIES_OF_TRUNK = 3  # its weights as loaded, as laid out for the views, and in bfloat16
_DETAIL_BYTES = 40 * 10**6  # a step of the small network, and the head's dropout masks
_OPTIMISER = Optimiser(rate=6e-3, momentum_of_squares=0.99)
# The shares of the budget that are spent when each stage ends.
_FIRST_ROUND, _ONLY_ROUND, _TRIAL, _SECOND_ROUND, _SCENE_VIEWS, _TEXTURE_VIEWS = 0.15, 0.3, 0.21, 0.9, 0.88, 0.97
_STEPS_A_SECOND, _PIXELS_A_SECOND = 50, {True: 2.7e6, False: 4e6}  # on two fast cores, with a deep trunk or not
_FEW_PIXELS = 3e6  # that are viewed however small the budget
_HEAD_STEPS, _TRIAL_ROWS, _CHECKS, _CHECKED_WINDOWS = (150, 500), 1000, 3, 64
_ENOUGH_EVIDENCE, _CLEARLY_BETTER = 300, 0.02


@dataclass(frozen=True)
class Networks:
    trunk: Graph
    detail: Detail
    depth: int  # the slices of a volume that they see

    @classmethod
    def new(cls, backbone: str, data: LabelledImages, preprocess: Preprocess, spacing: tuple[float, ...]) -> "Networks":
        """The more alike a volume's slices are, the more of them the small network sees. The trunk sees one."""
        depth = 1 if data.rank == 2 else 1 + 2 * int(np.clip(round(4 * min(spacing[1:]) / spacing[0]), 1, 4))
        images = data.images[:: len(data.images) // 16 + 1]
        sample = np.hstack([image.reshape(len(image), -1)[:, :: image[0].size // 4093 + 1] for image in images])
        trunk = load_trunk(backbone, Colours.of(sample, preprocess), depth)
        return cls(trunk, Detail(trunk.channels), depth)

    @classmethod
    def of(cls, model: Model) -> "Networks":
        graph = model.graphs[0]
        return cls(*assembly.taken_apart(graph), graph.patch[0] if len(graph.patch) == 3 else 1)

    @property
    def fixed_bytes(self) -> int:
        """What training takes whatever the budget."""
        weights = sum(tensor.nbytes for node in self.trunk.nodes for tensor in node.tensors.values())
        return _COPIES_OF_TRUNK * weights + _DETAIL_BYTES

    def graph(self, head: Head, mean: Tensor, gain: Tensor, rank: int) -> Graph:
        joined = assembly.joined(self.trunk, self.detail.cpu(), head.cpu(), mean.cpu(), gain.cpu())
        return joined if rank == 2 else assembly.for_volumes(joined, self.depth)


class _Run:
    """Its stages take turns. Each ends when a given share of the budget is spent."""

    def __init__(
        self, held: Holdout, preprocess: Preprocess, budget: Budget, augment: str, seed: int,
        report: Callable[[Status], None], interrupted: threading.Event,
    ) -> None:  # fmt: skip
        self._held, self._preprocess, self._budget, self._augment = held, preprocess, budget, augment
        self._rng, self._report, self._interrupted = np.random.default_rng(seed), report, interrupted
        self._classes, self._began, self.status = held.data.classes, time.perf_counter(), Status(0, 0, math.nan, None)
        self._seconds = budget.steps / _STEPS_A_SECOND if budget.steps else budget.seconds
        self.head_steps = int(np.clip(self._seconds * 12, *_HEAD_STEPS))

    def _tell(self, **changes: Any) -> None:
        self.status = replace(self.status, **changes)
        if self._budget.steps:  # every stage spends the budget's steps, whatever its own work is
            self.status = replace(self.status, step=math.ceil(round(self.status.done * self._budget.steps, 6)))
        self._report(self.status)

    def _seconds_until(self, share: float) -> float:
        spent = self.status.done * self._seconds if self._budget.steps else time.perf_counter() - self._began
        return max(share * self._seconds - spent, 1e-3)

    def train_detail(self, networks: Networks, classifier: DetailClassifier, until: float) -> None:
        held, start, seconds = self._held, self.status, self._seconds_until(until)
        budget = Budget(math.ceil(seconds * _STEPS_A_SECOND)) if self._budget.steps else Budget(None, seconds)
        windows = TurnedWindows(held.training_data(), self._preprocess, networks.depth, self._augment, self._rng)
        unseen = held.parts and TurnedWindows(
            held.held_data(), self._preprocess, networks.depth, "none", np.random.default_rng(0)
        )
        checked, checks = unseen.batch(_CHECKED_WINDOWS) if unseen else None, 0
        for step, done, loss in optimise(classifier, windows, windows.shares, budget, _OPTIMISER):
            if checked and int(done * _CHECKS) > checks:
                checks = int(done * _CHECKS)
                self.status = replace(self.status, score=classifier.score(checked, self._classes))
            self._tell(done=start.done + done * (until - start.done), step=start.step + step, loss=loss)
            if self._interrupted.is_set():
                break

    def rows(
        self, views: Views, networks: Networks, until: float, most: float = math.inf
    ) -> tuple[Rows, Tensor, Tensor]:
        """Standardised, with their mean and gain."""
        start, seconds, began = self.status.done, self._seconds_until(until), time.perf_counter()
        least = min(2 * views.pixels, _FEW_PIXELS)
        pixels = max(seconds * _PIXELS_A_SECOND[is_deep(networks.trunk)] * (not self._interrupted.is_set()), least)

        def spent(seen: int) -> float:
            share = seen / pixels if self._budget.steps else (time.perf_counter() - began) / seconds
            share = max(share, seen / (MOST_VIEWS * views.pixels), self._interrupted.is_set())
            self._tell(done=start + min(share, 1) * (until - start), loss=math.nan)
            return min(share, seen / least)

        rows = views.rows(networks.trunk, networks.detail.eval(), pixels, most, spent)
        return rows, *standardise(rows.values, networks.trunk)

    def head(self, trunk: Graph, rows: Rows, sources: list[Examples], steps: int, until: float) -> Head:
        head, start = Head(trunk, len(self._classes)).to(rows.values.device), self.status.done
        is_timed = until > start and not self._budget.steps
        steps = min(steps, _HEAD_STEPS[0]) if self._interrupted.is_set() else steps
        budget = Budget(steps, self._seconds_until(until) if is_timed else math.inf)
        for step, done, loss in head.fit(rows, sources, self._held.data.class_counts(), budget, self._rng):
            self._tell(done=start + done * (until - start), loss=loss if until > start else math.nan)
            if self._interrupted.is_set() and step >= _HEAD_STEPS[0]:
                break
        return head

    def needs_depth(self, views: Views, networks: Networks) -> bool:
        """Deep maps tell what the things in a scene are. Where texture decides, they only learn the labels by heart."""
        rows = self.rows(views, networks, _TRIAL, _TRIAL_ROWS)[0]
        trunks, own = (networks.trunk, shallow(networks.trunk)), [labelled(rows, len(self._classes), with_held=False)]
        deep, flat = (
            self.head(each, rows, own, self.head_steps // 2, self.status.done).score(rows, self._classes)
            for each in trunks
        )
        return not deep or not flat or deep.mean_iou > flat.mean_iou + _CLEARLY_BETTER

    def final_head(self, trunk: Graph, rows: Rows) -> Head:
        """A first head gives the score, and teaches the second, which learns from the held-out labels too."""
        seen, everything = (labelled(rows, len(self._classes), with_held) for with_held in (False, True))
        first = self.head(trunk, rows, [seen], self.head_steps, (2 * self.status.done + 1) / 3)
        self._tell(score=first.score(rows, self._classes))
        return self.head(trunk, rows, [everything, *first.guessed(rows)], self.head_steps * 2, 1)


@torch.enable_grad()
def train_hybrid(
    networks: Networks, start: Model, held: Holdout, budget: Budget, augment: str, trains_detail: bool, memory: int,
    seed: int, report: Callable[[Status], None],
) -> Result:  # fmt: skip
    """`start` brings the preprocessing and the device.

    Most of a scene's budget goes to views, and a texture's to the detail.
    """
    with first_interrupt() as interrupted:
        run = _Run(held, start.preprocess, budget, augment, seed, report, interrupted)
        views = Views(held, start.preprocess, networks.depth, augment, memory, seed)
        with own_randomness():
            classifier = DetailClassifier(networks.detail, len(held.data.classes)).to(start.device)
        if trains_detail and is_deep(networks.trunk):
            can_choose = views.held >= _ENOUGH_EVIDENCE and bool(taps_of(shallow(networks.trunk)))
            run.train_detail(networks, classifier, _FIRST_ROUND if can_choose else _ONLY_ROUND)
            if can_choose and not interrupted.is_set() and not run.needs_depth(views, networks):
                networks = replace(networks, trunk=shallow(networks.trunk))
        if trains_detail and not is_deep(networks.trunk):
            run.train_detail(networks, classifier, _SECOND_ROUND)
        rows, mean, gain = run.rows(views, networks, _SCENE_VIEWS if is_deep(networks.trunk) else _TEXTURE_VIEWS)
        head = run.final_head(networks.trunk, rows)
    model = replace(start, graphs=(networks.graph(head, mean, gain, held.data.rank),), classes=held.data.classes)
    return Result(model, run.status.score, run.status.step, interrupted.is_set())
