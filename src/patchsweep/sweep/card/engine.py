"""Run plans on a GPU. Each tile in flight has a thread and a stream, so one's transfers overlap another's work."""

import functools
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchsweep import devices, forks
from patchsweep.geometry import Region, Shape
from patchsweep.kernels.vector import LANES
from patchsweep.sweep.card.check import compare, failures_of_the_gpu
from patchsweep.sweep.card.program import Program
from patchsweep.sweep.layout import Layout
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.tasks import Task

_CHECKED_SIDE = 8  # outputs along each axis of a layer's check
_MOST_PROGRAMS = 8  # an image-to-image network has one for each size of image


@functools.cache
def _thread(stream: int, process: int) -> ThreadPoolExecutor:
    """It lasts, since cuDNN keeps its plans by thread."""
    return ThreadPoolExecutor(1, f"patchsweep-card-{stream}")


class CardEngine:
    """Holds the weights of the latest plans on the GPU. It raises GpuFailed if that fails or gives wrong values."""

    held_bytes = 0  # of the machine's own memory

    def __init__(self, card: torch.device, precision: str) -> None:
        self._card, self._precision, self._lock = card, precision, forks.Lock()
        self._programs: dict[Any, tuple[Program, int]] = {}

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return CardEngine, (self._card, self._precision)

    def _program(self, plan: Plan) -> Program:
        assert plan.layout and plan.card
        if (key := (plan.layout, *plan.card.ways.items())) not in self._programs:
            is_full = sum(size for _, size in self._programs.values()) > plan.card.spare_bytes
            if is_full or len(self._programs) >= _MOST_PROGRAMS:
                self._programs.clear()
            with failures_of_the_gpu(), devices.own_stream(self._card, 0), devices.working_on(self._card):
                program = Program(plan.layout.reach, plan.card.ways, self._card)
            self._check(program, plan.layout, plan.layout.sizes((1, *plan.tile)))
            self._programs[key] = program, plan.card.weight_bytes
        return self._programs[key][0]

    @torch.no_grad()
    def _check(self, program: Program, layout: Layout, sizes: list[Shape]) -> None:
        """Run a small tile of noise through each layer, here and directly on the CPU, and raise if they differ.

        Layer by layer this stays cheap whatever the halo, and an error that later layers magnify raises no false alarm.
        """
        on_cpu, generator = Program(layout.reach, {}, devices.CPU), np.random.default_rng(0)
        for number, node in enumerate(layout.graph.nodes[1:], 1):
            wanted = Region.of([min(side, _CHECKED_SIDE) for side in sizes[number][1:]])
            held = [layout.reach.under(number, wanted)] * len(node.inputs)
            shapes = ((1, layout.graph.nodes[source].channels, *held[0].shape) for source in node.inputs)
            inputs = [generator.standard_normal(shape, np.float32) for shape in shapes]
            with torch.autocast("cpu", enabled=False):
                expected = on_cpu.layer(number, [*map(torch.from_numpy, inputs)], held, wanted)
            actual = self._on_gpu(functools.partial(program.layer, number, held=held, wanted=wanted), inputs, 0)
            compare(node.name, actual.movedim(-1, 1), expected, self._precision)

    def _on_gpu(self, work: Callable[[list[Tensor]], Tensor], inputs: list[np.ndarray], stream: int) -> Tensor:
        """Upload (N, C, *S) arrays, work on them, and fetch the result with its channels last."""
        with failures_of_the_gpu():
            pinned = [devices.pinned(each.shape) for each in inputs]
            for target, each in zip(pinned, inputs, strict=True):
                with np.errstate(over="ignore"):
                    target.numpy()[...] = each
            with devices.own_stream(self._card, stream), devices.working_on(self._card, self._precision):
                with torch.autocast(self._card.type, torch.bfloat16, self._precision == "bfloat16"):
                    result = work([each.to(self._card, non_blocking=True) for each in pinned]).movedim(1, -1)
                spare = devices.pinned(math.prod(result.shape) + LANES)  # sinks read whole vectors
                values = spare[:-LANES].view(result.shape)
                values.copy_(result.float(), non_blocking=True)
        return values

    def _compute(self, program: Program, task: Task, stream: int) -> Task:
        values = self._on_gpu(lambda inputs: program(inputs[0], task.tile), [task.pixels.swapaxes(0, 1)], stream)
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
