"""Run plans on a card. Each tile in flight has a thread and a stream, so one's transfers overlap another's work."""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch

from patchsweep import devices
from patchsweep.kernels.vector import LANES
from patchsweep.sweep.card.program import Program
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.tasks import Task


@functools.cache
def _thread(stream: int, process: int) -> ThreadPoolExecutor:
    """It lasts, since cuDNN keeps its plans by thread."""
    return ThreadPoolExecutor(1, f"patchsweep-card-{stream}")


class CardEngine:
    """Holds the weights of the latest plans on the card."""

    held_bytes = 0  # of the machine's own memory

    def __init__(self, card: torch.device, precision: str) -> None:
        self._card, self._precision, self._lock = card, precision, threading.Lock()
        self._programs: dict[Any, tuple[Program, int]] = {}

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return CardEngine, (self._card, self._precision)

    def _program(self, plan: Plan) -> Program:
        assert plan.layout and plan.card
        if (key := (plan.layout, *plan.card.ways.items())) not in self._programs:
            if sum(size for _, size in self._programs.values()) > plan.card.spare_bytes:
                self._programs.clear()
            with devices.own_stream(self._card, 0), devices.working_on(self._card):
                self._programs[key] = Program(plan.layout.reach, plan.card.ways, self._card), plan.card.weight_bytes
        return self._programs[key][0]

    def _compute(self, program: Program, task: Task, stream: int) -> Task:
        pixels = devices.pinned((task.pixels.shape[1], len(task.pixels), *task.pixels.shape[2:]))
        pixels.numpy()[...] = task.pixels.swapaxes(0, 1)
        with devices.own_stream(self._card, stream), devices.working_on(self._card, self._precision):
            with torch.autocast(self._card.type, torch.bfloat16, self._precision == "bfloat16"):
                result = program(pixels.to(self._card, non_blocking=True), task.tile).movedim(1, -1)
            values = devices.pinned(math.prod(result.shape) + LANES)[:-LANES].view(result.shape)  # sinks read vectors
            values.copy_(result.float(), non_blocking=True)
        task.sink(values.numpy(), torch.get_num_threads())
        return task

    def run(self, plan: Plan, tasks: Iterable[Task]) -> Iterator[Any]:
        """The caller's thread reads the next tile meanwhile."""
        with self._lock:
            program = self._program(plan)
        pending: deque[Future[Task]] = deque()
        try:
            for number, task in enumerate(tasks):
                stream = number % plan.workers
                pending.append(_thread(stream, os.getpid()).submit(self._compute, program, task, stream))
                if len(pending) > plan.workers:
                    yield pending.popleft().result().finish()
            while pending:
                yield pending.popleft().result().finish()
        finally:
            wait(pending)  # they write to the caller's array
