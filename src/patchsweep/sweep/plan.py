"""Choose a tile and a method for each layer, within a memory budget. A plan is data, and reads no pixels."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from patchsweep.errors import ArgumentError, whole_number
from patchsweep.geometry import Shape, ceil_div, round_up, show_shape
from patchsweep.graph.dense import rewrite
from patchsweep.graph.operators import multiply_adds
from patchsweep.graph.table import Graph
from patchsweep.kernels.layer import Method
from patchsweep.kernels.weights import WORKING_BYTES
from patchsweep.sweep import cost
from patchsweep.sweep.arena import allocate, arena_length, map_size
from patchsweep.sweep.fuse import Step, fuse

METHODS = ("auto", "direct", "winograd", "fft", "torch")
DEFAULT_MEMORY = 4 * 10**9
_LITTLE_MEMORY = 64 * 10**6  # not worth any time to save
_MOST_TILE_PIXELS = 1 << 23
_CYCLES_PER_BYTE = 0.15  # to clear fresh memory or transform weights, spread over a few images
_PRICES = (0, *(2.0**power for power in range(-8, 8)), 1e9)  # share of the time given up to save the whole budget
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_memory(memory: Any) -> int:
    """Bytes, from a number or from text such as "2GB" or "512 MiB"."""
    if not isinstance(memory, str):
        return whole_number("memory", int(memory) if isinstance(memory, float) and memory.is_integer() else memory)
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?\s*", memory.lower())
    if not match:
        raise ArgumentError(f"memory={memory!r} must be bytes or a size such as '500MB' or '2GiB'")
    return whole_number("memory", int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""]))


def show_bytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


@dataclass(frozen=True)
class Plan:
    """How an image of `shape` will be swept. `methods` has an entry for each step: None where no kernel runs."""

    shape: Shape
    tile: Shape
    threads: int
    workers: int  # tiles at a time: 1, or one for each thread
    layers: tuple[tuple[str, str], ...]  # a name and a method in words, for each step that computes
    methods: tuple[Method | None, ...]
    memory: int
    scratch_bytes: int
    cycles: float
    cycles_unbounded: float  # with the same tile and any amount of memory for the weights
    work_saved: float  # multiply-adds patch by patch, over those of the dense network with its halos

    @property
    def team(self) -> int:
        """The threads that work on one tile."""
        return self.threads // self.workers

    @property
    def tiles(self) -> int:
        return math.prod(map(ceil_div, self.shape[1:], self.tile))

    def __str__(self) -> str:
        width = max((len(name) for name, _ in self.layers), default=0)
        layers = [f"  {name:{width}}  {how}" for name, how in self.layers]
        lines = [
            f"image {show_shape(self.shape)}: {self.tiles} x tile {show_shape(self.tile)}, {self.workers} at a time",
            f"threads: {self.threads}",
            *layers,
            f"memory: {show_bytes(self.memory)}",
            f"work saved by sharing: {self.work_saved:.0f} times fewer multiply-adds than patch by patch",
        ]
        return "\n".join(lines)


class Planner:
    """Plans sweeps of one graph of float32 tensors."""

    def __init__(self, graph: Graph, method: str, memory: int | None, tile: Shape | None) -> None:
        self.graph = rewrite(graph)
        self.steps = fuse(self.graph, kernels=method != "torch")
        self._method, self._memory, self._tile = method, memory, tile
        self._depth = sum(math.prod(step.layer.kernel) > 1 for step in self.steps if step.layer)
        self._patch_work = multiply_adds(graph, (0,) * len(graph.patch))
        sizes = [4 * tensor.numel() for node in graph.nodes for tensor in node.tensors.values()]
        grouped = [step.layer.weight for step in self.steps if step.layer and step.node.options.get("groups", 1) > 1]
        sizes += [weight.nbytes for weight in grouped if weight is not None]  # these are copies, with zeros added
        self._fixed_bytes = sum(sizes) + 4 * WORKING_BYTES

    def plan(self, shape: Shape, threads: int, default_memory: int = DEFAULT_MEMORY) -> Plan:
        budget = self._memory or default_memory
        # PyTorch's operators start threads of their own, so they can't run on several tiles at once.
        worker_counts = {1} if any(step.is_torch for step in self.steps) else {1, threads}
        searches = [self._search(shape, threads, workers, budget) for workers in sorted(worker_counts)]
        if fitting := [plan for plans in searches for plan in plans if plan.memory <= budget]:
            fastest = min(plan.cycles for plan in fitting)
            nearly_as_fast = (plan for plan in fitting if plan.cycles <= 1.03 * fastest)
            return min(nearly_as_fast, key=lambda plan: (max(plan.memory, _LITTLE_MEMORY), plan.cycles))
        smallest = searches[0][-1]
        if self._memory is None:  # the default is a preference, not a promise
            return self.plan(shape, threads, 2 * smallest.memory)
        needs = f"tiles of {show_shape(smallest.tile)} need {show_bytes(smallest.memory)}"
        raise ArgumentError(f"memory={show_bytes(budget)} is too little for this network: {needs}")

    def _search(self, shape: Shape, threads: int, workers: int, budget: int) -> list[Plan]:
        """Plans for smaller and smaller tiles, until halos make them clearly slower."""
        plans, fastest = [], math.inf
        for tile in self._tiles(shape[1:], workers):
            arena = 4 * workers * arena_length(allocate(self.graph, self.steps, tile))
            if arena <= budget or self._tile or math.prod(tile) == 1:
                plans.append(plan := self._plan_tile(shape, tile, threads, workers, arena, budget))
                fastest = min(fastest, plan.cycles if plan.memory <= budget else math.inf)
                if plan.cycles_unbounded > 1.2 * fastest:
                    break
        return plans

    def _tiles(self, size: Shape, workers: int) -> Iterator[Shape]:
        """From large to small, tiles that are as square as the image allows and divide it evenly among the workers."""
        if self._tile:
            yield tuple(map(min, self._tile, size))
            return
        side, previous, longest = float(max(size)), None, size.index(max(size))
        while previous != (1,) * len(size):
            counts = [ceil_div(length, max(int(side), 1)) for length in size]
            if math.prod(counts) < 8 * workers:
                counts[longest] = round_up(
                    counts[longest], workers // math.gcd(workers, math.prod(counts) // counts[longest])
                )
            tile = tuple(map(ceil_div, size, counts))
            if tile != previous and math.prod(tile) <= _MOST_TILE_PIXELS:
                yield tile
            side, previous = side / 1.15, tile

    def _options(self, step: Step, tile: Shape, threads: int) -> list[cost.Option]:
        assert step.layer
        found = cost.options(step.layer, map_size(self.graph, step.output, tile), threads, self._depth)
        if self._method == "auto":
            return found
        return [option for option in found if option.method.algorithm.family == self._method] or found[:1]

    def _plan_tile(self, shape: Shape, tile: Shape, threads: int, workers: int, arena: int, budget: int) -> Plan:
        """The fastest methods that fit beside the maps, or else the smallest."""
        graph, tiles, team = self.graph, math.prod(map(ceil_div, shape[1:], tile)), threads // workers
        count = round_up(tiles, workers)  # an idle worker costs as much as a busy one

        def floats(node: int) -> int:
            return math.prod(map_size(graph, node, tile)) * graph.nodes[node].channels

        in_torch = [sum(map(floats, (step.output, *step.inputs))) for step in self.steps if step.is_torch]
        # Outside the arena: the tile as read, padded and preprocessed; its result; PyTorch's copies.
        copies = workers * (24 * floats(0) + 8 * floats(-1)) + 16 * max(in_torch, default=0)
        fixed = self._fixed_bytes + arena + copies
        written = 4 * sum(floats(step.output) for step in self.steps if not step.is_view)
        other_cycles = count * cost.moving_cycles(floats(0), floats(-1), sum(in_torch), written, arena, team)
        choices = [self._options(step, tile, team) for step in self.steps if step.layer]
        fastest = count * sum(min(option.cycles for option in options) for options in choices)
        for price in _PRICES:
            per_byte = _CYCLES_PER_BYTE + price * fastest / budget
            chosen = [
                min(options, key=lambda o: count * o.cycles + per_byte * (o.weight_bytes + workers * o.scratch_bytes))
                for options in choices
            ]
            scratch = max((option.scratch_bytes for option in chosen), default=0)
            held = workers * scratch + sum(option.weight_bytes for option in chosen)
            if fixed + held <= budget:
                break
        cycles = count * sum(option.cycles for option in chosen) + other_cycles + _CYCLES_PER_BYTE * (arena + held)
        remaining = iter(chosen)
        methods = tuple(next(remaining).method if step.layer else None for step in self.steps)
        ways = [
            str(m.algorithm) if m else "torch" if s.is_torch else "copy"
            for s, m in zip(self.steps, methods, strict=True)
        ]
        dense_work = tiles * multiply_adds(graph, tuple(size - 1 for size in tile))
        return Plan(
            shape=shape,
            tile=tile,
            threads=threads,
            workers=workers,
            layers=tuple((s.node.name, way) for s, way in zip(self.steps, ways, strict=True) if not s.is_view),
            methods=methods,
            memory=fixed + held,
            scratch_bytes=scratch,
            cycles=cycles,
            cycles_unbounded=fastest + other_cycles,
            work_saved=self._patch_work * math.prod(shape[1:]) / dense_work if dense_work else 1.0,
        )
