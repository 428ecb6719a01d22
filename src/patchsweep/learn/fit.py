"""The optimisation loop: a budget of steps or seconds, checks on held-out labels, and Ctrl-C."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from patchsweep.errors import ArgumentError, Error, whole_number
from patchsweep.learn.metrics import Score
from patchsweep.learn.model import Model
from patchsweep.learn.progress import Status

_LEARNING_RATE, _WEIGHT_DECAY, _WARM_UP_STEPS = 4e-3, 0.05, 20
_CHECKS = 5
_SCORE_NOISE = 0.03  # a later model has had more training, so it is kept unless it scores clearly worse


@dataclass(frozen=True)
class Lesson:
    network: nn.Module  # from a batch to its logits and its targets
    batches: Iterable[Any]  # endless
    shares: np.ndarray  # each class's weight in the loss
    snapshot: Callable[[], Model]  # a model of the weights as they are
    score: Callable[[Model], Score] | None


@dataclass(frozen=True)
class Result:
    model: Model
    score: Score | None
    steps: int
    interrupted: bool


def check_budget(steps: Any, seconds: Any, seed: Any) -> None:
    if steps is not None and seconds is not None:
        raise ArgumentError("give steps or seconds, not both")
    if steps is not None:
        whole_number("steps", steps)
    if seconds is not None and not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds={seconds!r} must be above 0 and finite")
    if whole_number("seed", seed, 0) >= 1 << 63:
        raise ArgumentError(f"seed={seed} must be below 2^63")


def learning_rate(step: int, done: float) -> float:
    """It warms up, holds for a third of the run, and falls to 0."""
    return _LEARNING_RATE * min(step / _WARM_UP_STEPS, 1, 1.5 * (1 - done))


@contextlib.contextmanager
def _first_interrupt() -> Iterator[threading.Event]:
    """Turn one Ctrl-C into a flag, so that a step or a compilation is never cut in half. A second one raises."""
    flag = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield flag
        return

    def handle(*_: object) -> None:
        flag.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield flag
    finally:
        signal.signal(signal.SIGINT, previous)


class _Trainer:
    def __init__(self, network: nn.Module, shares: torch.Tensor) -> None:
        self._network, self._shares, self._seen = network.train(), shares, torch.zeros_like(shares)
        self._parameters = [p for p in network.parameters() if p.requires_grad]
        self._optimiser = torch.optim.AdamW(self._parameters, weight_decay=_WEIGHT_DECAY, fused=True)

    def step(self, batch: Any, rate: float) -> float:
        logits, targets = self._network(batch)
        # However the labels were drawn, weights restore each class's intended share.
        self._seen += targets.bincount(minlength=len(self._seen))
        loss = functional.cross_entropy(logits, targets, self._shares / (self._seen + 1))
        self._optimiser.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(self._parameters, 2.0).isfinite():
            raise Error("training diverged: the network's loss or gradients are not finite")
        self._optimiser.param_groups[0]["lr"] = rate
        self._optimiser.step()
        return loss.item()


@torch.enable_grad()
def fit(lesson: Lesson, steps: int | None, seconds: float, report: Callable[[Status], None]) -> Result:
    """Train for `steps` or, without them, for `seconds`."""
    trainer = _Trainer(lesson.network, torch.from_numpy(lesson.shares).float())
    snapshot = lesson.snapshot
    score = lesson.score
    began, done, checks, best, loss = time.perf_counter(), 0.0, 0, -math.inf, math.nan
    kept_model, kept_score = snapshot(), None
    with _first_interrupt() as interrupted:
        for step, batch in enumerate(lesson.batches, 1):
            latest = trainer.step(batch, learning_rate(step, done))
            loss = latest if step == 1 else 0.95 * loss + 0.05 * latest
            done = min(step / steps if steps else (time.perf_counter() - began) / seconds, 1)
            stopping = done == 1 or interrupted.is_set()
            if stopping or (score and int(done * _CHECKS) > checks):
                checks, model = int(done * _CHECKS), snapshot()
                scored = score(model) if score else None
                if not scored or scored.mean_iou >= best - _SCORE_NOISE:
                    kept_model, kept_score, best = model, scored, max(best, scored.mean_iou if scored else 0)
            report(Status(done, step, loss, kept_score))
            if stopping:
                break
    return Result(kept_model, kept_score, step, done < 1)
