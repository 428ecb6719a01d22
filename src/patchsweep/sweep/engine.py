"""Run plans on tiles, on this machine's processor."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from patchsweep import forks
from patchsweep.geometry import Region, ceil_div
from patchsweep.graph.operators import OPERATORS
from patchsweep.graph.sensitivity import faintest_pixel, normalises_pixels
from patchsweep.graph.table import Node
from patchsweep.kernels.copies import bind_resize
from patchsweep.kernels.layer import BoundLayer, PreparedLayer
from patchsweep.kernels.memory import aligned_zeros
from patchsweep.kernels.moments import channel_moments
from patchsweep.kernels.threads import share
from patchsweep.kernels.weights import PackedWeights
from patchsweep.sweep.layout import Layout, Maps, Slot, arena_length
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.tasks import Task

_MOST_PROGRAMS = 24
_MOST_PLANS = 8
_BAND_BYTES = 1 << 19


def _channel_first(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels).movedim(-1, 1)


def _run_in_torch(node: Node, sources: list[np.ndarray], target: np.ndarray, threads: int) -> None:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        _channel_first(target).copy_(OPERATORS[node.op](node, *map(_channel_first, sources)))


def _concatenate(node: Node, sources: list[np.ndarray], target: np.ndarray, threads: int) -> None:
    """Straight into the target: PyTorch would take these strided maps through a channel-first copy."""
    size = target.shape[:-1]
    band = [min(ceil_div(_BAND_BYTES, stride), count) for stride, count in zip(target.strides[:2], size, strict=False)]
    bands = [(*each.index, slice(None)) for each in Region.of(size).tiles((*band, *size[2:]))]

    def copy_bands(thread: int, _: int) -> None:
        for band in bands[len(bands) * thread // threads : len(bands) * (thread + 1) // threads]:
            np.concatenate([source[band] for source in sources], -1, target[band])

    share(copy_bands, threads)


def _summarise(node: Node, sources: list[np.ndarray], target: np.ndarray, threads: int) -> None:
    with np.errstate(invalid="ignore", over="ignore"):
        moments = channel_moments(sources[0], threads)
        if node.op == "sum_pool":
            result = moments[0] * (node.options["scale"] * math.prod(node.window.kernel))
        else:
            mean, square = moments.reshape(2, len(target), node.options["groups"], -1).mean(-1)
            gain = ((square - mean**2).clip(0) + node.options["eps"]) ** -0.5
            result = np.hstack([mean, gain]).repeat(moments.shape[-1] // node.options["groups"], 1)
        target[...] = result.reshape(target.shape)


_ACTIONS = {"torch": _run_in_torch, "copy": _concatenate, "sums": _summarise}


@dataclass
class _Prepared:
    """A plan's layers and buffer, and its steps as aimed at the latest tiles."""

    plan: Plan
    layout: Layout
    slots: dict[int, Slot]
    buffers: np.ndarray  # a row for each worker
    layers: list[PreparedLayer | None]
    programs: dict[tuple[int, int, int, Region], Callable[[Task], None]] = field(default_factory=dict)

    def program_for(self, worker: int, team: int, task: Task) -> Callable[[Task], None]:
        tile = task.tile if self.layout.graph.is_placed else Region.of(task.tile.shape)
        key = worker, team, task.pixels.shape[1], tile
        if key not in self.programs:
            if len(self.programs) > _MOST_PROGRAMS * self.plan.workers:
                self.programs.clear()
            self.programs[key] = self._aim(*key)
        return self.programs[key]

    def _aim(self, worker: int, team: int, count: int, tile: Region) -> Callable[[Task], None]:
        buffer = self.buffers[worker]
        maps, scratch = Maps(self.layout, self.slots, buffer, count, tile), buffer[arena_length(self.slots) :]
        actions: list[Callable[[], object]] = []
        watched: list[BoundLayer] = []  # transforms ahead of a normalisation of each pixel
        measures: dict[int, Callable[[], float]] = {}  # of the faintest pixel that an action normalises, by its place
        for step, layer, option in zip(self.layout.steps, self.layers, self.plan.options, strict=True):
            target = maps.stored[step.output]
            if layer and option:
                sources = [maps.source(step, read) for read in step.reads]
                actions.append(bound := layer.bind(option.method, sources, target, scratch, team))
                watched += [bound] * bool(layer.layer.normalised_gain and layer.algorithm.products)
            elif step.kind == "resize":
                actions.append(bind_resize(*maps.taps(step), target, team))
            else:
                views = [maps.view(read, maps.under(step)) for read in step.reads]
                if watched and normalises_pixels(step.node):
                    measures[len(actions)] = functools.partial(faintest_pixel, step.node, views[0])
                actions.append(functools.partial(_ACTIONS[step.kind], step.node, views, target, team))
        first, last = maps.stored[0], maps.view(self.layout.result, tile)

        def compute(task: Task) -> float:
            """Returns the amplitude of the faintest pixel that was normalised."""
            with np.errstate(over="ignore"):  # a float64 past float32's range becomes infinite, as in PyTorch
                first[...], faintest = np.moveaxis(task.pixels, 0, -1), math.inf
            for place, action in enumerate(actions):
                faintest = min(faintest, measures[place]()) if place in measures else faintest
                action()
            return faintest

        def program(task: Task) -> None:
            for each in watched:
                each.allow_for(math.inf)
            faintest = compute(task)
            if sum(each.allow_for(faintest) for each in watched):  # the errors show in that pixel
                compute(task)
            task.sink(last, team)

        return program


class Engine:
    """Holds one buffer and the packed weights. What earlier plans needed stays while the budget has room for it."""

    def __init__(self) -> None:
        self._lock = forks.Lock()
        self._weights, self._buffer = PackedWeights(), aligned_zeros(0)
        self._prepared: dict[Plan, _Prepared] = {}
        self._latest: Plan | None = None
        self.held_bytes = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Engine, ()  # what is prepared holds this process's addresses

    def run(self, plan: Plan, tasks: Iterable[Task]) -> Iterator[Any]:
        """`plan.workers` tasks at a time. A plan for more threads than there are gives the same values."""
        remaining = iter(tasks)
        while wave := [*itertools.islice(remaining, plan.workers)]:
            self._run_together(plan, wave)
            while wave:  # which frees their pixels before the next are read
                yield wave.pop(0).finish()

    def _run_together(self, plan: Plan, tasks: Sequence[Task]) -> None:
        with self._lock:
            prepared = self._prepared[plan] if plan is self._latest else self._prepare(plan)
            workers, team = (min(count, torch.get_num_threads()) for count in (len(tasks), plan.team))
            programs = [prepared.program_for(number % workers, team, task) for number, task in enumerate(tasks)]

            def run_own(worker: int, _: int) -> None:
                for program, task in zip(programs[worker::workers], tasks[worker::workers], strict=True):
                    program(task)

            share(run_own, workers)

    def _prepare(self, plan: Plan) -> _Prepared:
        assert plan.layout
        self._latest, layout = None, plan.layout
        wanted = [
            (step.layer, option.method.algorithm) if step.layer and option else None
            for step, option in zip(layout.steps, plan.options, strict=True)
        ]
        held, spare = len(self._weights), plan.budget - plan.memory
        spare -= self._weights.trim([(w[0].weight, w[1]) for w in wanted if w and w[0].weight is not None], spare)
        length = plan.workers * (plan.arena_bytes + plan.scratch_bytes) // 4
        is_kept = 0 <= 4 * (len(self._buffer) - length) <= spare
        if len(self._weights) < held or not is_kept or len(self._prepared) >= _MOST_PLANS:
            self._prepared.clear()
        if not is_kept:
            self._buffer = aligned_zeros(0)  # the old buffer and the new must not both count against the budget
            self._buffer = aligned_zeros(length)
        if plan not in self._prepared:
            slots = layout.allocate(layout.sizes((plan.batch, *plan.tile)))
            layers = [each and PreparedLayer(*each, self._weights) for each in wanted]
            buffers = self._buffer[:length].reshape(plan.workers, -1)
            self._prepared[plan] = _Prepared(plan, layout, slots, buffers, layers)
        self._latest, self.held_bytes = plan, plan.budget - spare + 4 * (len(self._buffer) - length)
        return self._prepared[plan]
