"""The optimisation loop: a budget of steps or seconds, checks on held-out labels, and Ctrl-C."""

import contextlib
import functools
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

from patchsweep import devices
from patchsweep.convolution import own_convolutions
from patchsweep.errors import ArgumentError, Error, whole_number
from patchsweep.kernels.vector import MULTIPLIES_BFLOAT16
from patchsweep.learn.isolation import MayDraw
from patchsweep.learn.metrics import Score
from patchsweep.learn.model import Model
from patchsweep.learn.progress import Status

_LEARNING_RATE, _WARM_UP_STEPS = 4e-3, 20
_CHECKS = 5
_SCORE_NOISE = 0.03  # a later model has had more training, so it is kept unless it scores clearly worse


@dataclass(frozen=True)
class Budget:
    """With both, the seconds may cut the steps short, but not to less than half."""

    steps: int | None
    seconds: float = math.inf

    def spent(self, steps: int, seconds: float) -> float:
        by_time = seconds / self.seconds
        return min(min(max(steps / self.steps, by_time), 2 * steps / self.steps) if self.steps else by_time, 1)


@dataclass(frozen=True)
class Optimiser:
    """AdamW's settings."""

    rate: float = _LEARNING_RATE
    decay: float = 0.05
    momentum_of_squares: float = 0.999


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


def learning_rate(step: int, done: float, peak: float = _LEARNING_RATE) -> float:
    """It warms up, holds for a third of the run, and falls to 0."""
    return peak * min(step / _WARM_UP_STEPS, 1, 1.5 * (1 - done))


@contextlib.contextmanager
def first_interrupt() -> Iterator[threading.Event]:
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


@contextlib.contextmanager
def fast_floats(device: torch.device) -> Iterator[torch.dtype]:
    """Compute in bfloat16 where the device has instructions for it, and otherwise convolve on the kernels."""
    # Inside a caller's autocast, the cache of rounded weights would outlive each step.
    rounding = functools.partial(torch.autocast, device.type, torch.bfloat16, cache_enabled=False)
    with rounding() if _has_bfloat16(device) else own_convolutions(device):
        yield torch.bfloat16 if _has_bfloat16(device) else torch.float32


@functools.cache
def _has_bfloat16(device: torch.device) -> bool:
    return MULTIPLIES_BFLOAT16 if device == devices.CPU else devices.has_bfloat16(device)


def optimise(
    network: nn.Module, batches: Iterable[Any], shares: np.ndarray | None, budget: Budget, settings: Optimiser
) -> Iterator[tuple[int, float, float]]:
    """After each step, yield its number, the share of the budget that is spent, and the recent loss.

    With `shares`, weights give each class that share of the loss, however its labels were drawn.
    """
    parameters = [p for p in network.train().parameters() if p.requires_grad]
    device, betas, weights = parameters[0].device, (0.9, settings.momentum_of_squares), None
    seen, wanted = 0, None if shares is None else torch.from_numpy(shares).float().to(device)
    optimiser = torch.optim.AdamW(parameters, betas=betas, weight_decay=settings.decay, fused=True)
    began, done, recent, forward = 0.0, 0.0, math.nan, MayDraw()
    for step, batch in enumerate(batches, 1):
        with forward.step():
            logits, targets = network(devices.upload(batch, device))
        if wanted is not None:
            seen = seen + targets.bincount(minlength=len(wanted))
            weights = wanted / (seen + 1)
        loss = functional.cross_entropy(logits, targets, weights)
        optimiser.zero_grad()
        loss.backward()
        if not nn.utils.clip_grad_norm_(parameters, 2.0, foreach=True).isfinite():
            raise Error("training diverged: the network's loss or gradients are not finite")
        optimiser.param_groups[0]["lr"] = learning_rate(step, done, settings.rate)
        optimiser.step()
        recent = loss.item() if step == 1 else 0.95 * recent + 0.05 * loss.item()
        began = began or time.perf_counter()  # the first step may compile kernels
        done = budget.spent(step, time.perf_counter() - began)
        yield step, done, recent
        if done == 1:
            return


@torch.enable_grad()
def fit(lesson: Lesson, budget: Budget, report: Callable[[Status], None]) -> Result:
    snapshot, score, checks, best = lesson.snapshot, lesson.score, 0, -math.inf
    kept_model, kept_score = snapshot(), None
    with first_interrupt() as interrupted:
        for step, done, loss in optimise(lesson.network, lesson.batches, lesson.shares, budget, Optimiser()):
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
