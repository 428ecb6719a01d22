"""Run a plan on tiles, on this machine's processor."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from patchsweep.geometry import Region, Shape, ceil_div
from patchsweep.graph.operators import apply
from patchsweep.graph.table import Graph, Node
from patchsweep.kernels.layer import PreparedLayer, export
from patchsweep.kernels.memory import aligned_zeros
from patchsweep.kernels.threads import share
from patchsweep.kernels.vector import LANES
from patchsweep.sweep.arena import allocate, arena_length, map_size
from patchsweep.sweep.fuse import Step
from patchsweep.sweep.plan import Plan

_MOST_PROGRAMS = 16
_BAND_BYTES = 1 << 19
Program = Callable[[np.ndarray, np.ndarray], None]


def _channel_first(pixels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(pixels)[None].movedim(-1, 1)


def _run_in_torch(node: Node, sources: list[np.ndarray], target: np.ndarray) -> None:
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        _channel_first(target).copy_(apply(node, [*map(_channel_first, sources)], target.shape[:-1]))


def _concatenate(sources: list[np.ndarray], target: np.ndarray, threads: int) -> None:
    """Straight into the target: PyTorch would take these strided maps through a channel-first copy."""
    size = target.shape[:-1]
    rows = ceil_div(_BAND_BYTES, target.strides[0])
    bands = [(*band.index, slice(None)) for band in Region.of(size).tiles((rows, *size[1:]))]

    def copy_bands(thread: int, _: int) -> None:
        for band in bands[len(bands) * thread // threads : len(bands) * (thread + 1) // threads]:
            np.concatenate([source[band] for source in sources], -1, target[band])

    share(copy_bands, threads)


class Engine:
    """Holds the prepared weights and the buffers of the latest plan, and keeps what the next plan can use."""

    def __init__(self, graph: Graph, steps: list[Step]) -> None:
        self._graph, self._steps = graph, steps
        self._plan: Plan | None = None
        self._layers: dict[int, PreparedLayer] = {}
        self._programs: dict[tuple[int, Shape], Program] = {}
        self._buffer = aligned_zeros(0)

    def __reduce__(self) -> tuple[type, tuple[Graph, list[Step]]]:
        return Engine, (self._graph, self._steps)  # what is prepared holds this process's addresses

    def run(self, plan: Plan, pixels: Sequence[np.ndarray], outs: Sequence[np.ndarray]) -> None:
        """Fill up to `plan.workers` tiles, (F, *size), each from the (C, *(size + patch - 1)) pixels under it."""
        if plan is not self._plan:
            self._prepare(plan)
        keys = [(worker, out.shape[1:]) for worker, out in enumerate(outs)]
        if len(self._programs) > _MOST_PROGRAMS * plan.workers:
            self._programs.clear()
        self._programs |= {key: self._program(plan, *key) for key in keys if key not in self._programs}
        share(lambda worker, _: self._programs[keys[worker]](pixels[worker], outs[worker]), len(outs))

    def _prepare(self, plan: Plan) -> None:
        self._plan, self._programs = None, {}
        wanted = {number: method.algorithm for number, method in enumerate(plan.methods) if method}
        self._layers = {number: layer for number, layer in self._layers.items() if layer.algorithm == wanted[number]}
        self._slots = allocate(self._graph, self._steps, plan.tile)
        length = plan.workers * (arena_length(self._slots) + plan.scratch_bytes // 4)
        if length != len(self._buffer):
            del self._buffer  # the old buffer and the new must not both count against the budget
            self._buffer = aligned_zeros(length)
        for number, step in enumerate(self._steps):
            if step.layer and number not in self._layers:
                self._layers[number] = PreparedLayer(step.layer, wanted[number])
        self._plan = plan

    def _program(self, plan: Plan, worker: int, size: Shape) -> Program:
        buffer = self._buffer.reshape(plan.workers, -1)[worker]
        scratch = buffer[arena_length(self._slots) :]
        maps: dict[int, np.ndarray] = {}
        actions: list[Callable[[], object]] = []

        def view(node: int) -> np.ndarray:
            slot, shape = self._slots[node], map_size(self._graph, node, size)
            stop = slot.start + math.prod(shape) * slot.pitch
            # The last pixel's vector reaches past the map, and an old NaN there would change how its tile is computed.
            actions.append(functools.partial(buffer[stop : stop + LANES].fill, 0))
            return buffer[slot.start : stop].reshape(*shape, -1)[..., : self._graph.nodes[node].channels]

        maps[0] = view(0)
        for number, (step, method) in enumerate(zip(self._steps, plan.methods, strict=True)):
            sources = [maps[node] for node in step.inputs]
            if step.is_view:
                needed = step.node.window.reads(map_size(self._graph, step.output, size))
                maps[step.output] = sources[0][(*needed.index, slice(None))]
                continue
            maps[step.output] = target = view(step.output)
            if method:
                actions.append(self._layers[number].bind(method, sources[0], target, scratch, plan.team))
            elif step.is_torch:
                actions.append(functools.partial(_run_in_torch, step.node, sources, target))
            else:
                actions.append(functools.partial(_concatenate, sources, target, plan.team))
        first, last = maps[0], maps[len(self._graph.nodes) - 1]

        def program(pixels: np.ndarray, out: np.ndarray) -> None:
            first[...] = np.moveaxis(pixels, 0, -1)
            for action in actions:
                action()
            export(last, out, plan.team)

        return program
