"""Choose a tile and a method for each layer, within a memory budget."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from patchsweep import devices
from patchsweep.errors import ArgumentError, LayerError
from patchsweep.geometry import Shape, ceil_div, round_up, show_shape, shrunk
from patchsweep.graph.operators import multiply_adds
from patchsweep.graph.table import Graph
from patchsweep.kernels.cost import Option, options_for
from patchsweep.kernels.weights import WORKING_BYTES
from patchsweep.memory import DEFAULT_MEMORY, remembered, show_bytes
from patchsweep.sweep import cost
from patchsweep.sweep.card.cost import IN_FLIGHT, card_work
from patchsweep.sweep.fuse import Step
from patchsweep.sweep.layout import Layout, arena_length
from patchsweep.sweep.plan import Plan

METHODS = ("auto", "direct", "winograd", "fft", "torch")
_MOST_PLANS = 256
_LITTLE_MEMORY = 64 * 10**6  # not worth any time to save
_MOST_TILE_PIXELS = 1 << 23
_PINNED = 2  # PyTorch rounds pinned memory up to a power of two
_LEAST_HALO = 0.01  # an axis with none is cut first
_CYCLES_PER_BYTE = 0.15  # to clear fresh memory or transform weights, spread over a few images
_PRICES = (0, *(2.0**power for power in range(-8, 8)), 1e9)  # share of the time given up to save the whole budget


@dataclass(frozen=True)
class Request:
    """What to plan for. Sizes have the batch as their first axis."""

    size: Shape
    threads: int
    memory: int | None = None  # by default DEFAULT_MEMORY, or more if need be
    tile: Shape | None = None
    repeats: int = 1  # how many outputs of this size share the work of preparing
    result_copies: int = 2  # of a tile's result, outside the arena
    pixel_copies: int = 6  # of its input: as read, padded and preprocessed
    reserved: int = 0  # bytes of the budget that the caller needs
    precision: str = "float32"
    device: torch.device = devices.CPU
    card_bytes: int = 0  # the budget on the device, if that is a card

    @property
    def budget(self) -> int:
        return self.memory or DEFAULT_MEMORY


class Planner:
    """Plans sweeps of one graph of float32 tensors. A graph that pads or upsamples has one size of output."""

    def __init__(self, graph: Graph, method: str) -> None:
        self.graph, self.layout, self._method = graph, Layout(graph, kernels=method != "torch"), method
        steps = self.layout.steps
        self._depth = sum(math.prod(step.layer.kernel) > 1 for step in steps if step.layer)
        sizes = [4 * tensor.numel() for node in graph.nodes for tensor in node.tensors.values()]
        grouped = [step.layer.weight for step in steps if step.layer and step.node.options.get("groups", 1) > 1]
        sizes += [weight.nbytes for weight in grouped if weight is not None]  # these are copies, with zeros added
        self._fixed_bytes = sum(sizes) + 4 * WORKING_BYTES
        self._plans: dict[Request, Plan] = {}
        self.whole_image_layer = next((node.name for node in graph.nodes if node.options.get("whole")), "")

    def plan(self, request: Request) -> Plan:
        return remembered(self._plans, _MOST_PLANS, request, lambda: self._choose(request))

    def _choose(self, request: Request) -> Plan:
        # PyTorch's operators start threads of their own, so they can't run on several tiles at once.
        worker_counts = {1} if any(step.kind == "torch" for step in self.layout.steps) else {1, request.threads}
        searches = [self._search(request, n) for n in ([IN_FLIGHT] if request.card_bytes else sorted(worker_counts))]
        if fitting := [plan for plans in searches for plan in plans if plan.fits]:
            fastest = min(plan.cycles for plan in fitting)
            nearly_as_fast = (plan for plan in fitting if plan.cycles <= 1.03 * fastest)
            return min(nearly_as_fast, key=lambda plan: (max(plan.memory, _LITTLE_MEMORY), plan.cycles))
        smallest = searches[0][-1]
        if smallest.card and smallest.card.spare_bytes < 0:
            room = f"the {show_bytes(request.card_bytes)} that it may use of {request.device}"
            raise ArgumentError(f"tiles of {show_shape(smallest.tile)} of this network don't fit in {room}")
        if request.memory is None:  # the default is a preference, not a promise
            return self._choose(replace(request, memory=2 * smallest.memory))
        needs = f"tiles of {show_shape(smallest.tile)} need {show_bytes(smallest.memory)}"
        raise ArgumentError(f"memory={show_bytes(request.budget)} is too little for this network: {needs}")

    def plan_whole(self, request: Request) -> Plan:
        """One tile, for an image-to-image graph with a `whole_image_layer`."""
        request = replace(request, tile=request.size, memory=request.budget)
        try:
            return self.plan(request)
        except ArgumentError:
            needs = self._search(replace(request, card_bytes=0), 1)[0].memory
            raise LayerError(
                f"{self.whole_image_layer} can't be tiled: it looks at the whole image, and one pass over"
                f" {show_shape(self.graph.patch)} pixels needs {show_bytes(needs)},"
                f" past memory={show_bytes(request.budget)}"
            ) from None

    def _search(self, request: Request, workers: int) -> list[Plan]:
        """Plans for smaller and smaller tiles, until halos make them clearly slower."""
        plans, fastest = [], math.inf
        for tile in _tiles(request, workers, self.layout.smallest_regions[0].shape):
            sizes = self.layout.sizes(tile)
            arena = 4 * arena_length(self.layout.allocate(sizes))
            if workers * arena <= (request.card_bytes or request.budget) or request.tile or math.prod(tile) == 1:
                plan_tile = self._plan_on_card if request.card_bytes else self._plan_tile
                plans.append(plan := plan_tile(request, tile, sizes, workers, arena))
                fastest = min(fastest, plan.cycles if plan.fits else math.inf)
                if plan.cycles_unbounded > 1.2 * fastest:
                    break
        return plans

    def _plan(self, request: Request, tile: Shape, **fields: Any) -> Plan:
        sizes = {"size": request.size[1:], "tile": tile[1:], "patches": request.size[0], "batch": tile[0]}
        return Plan(**sizes, threads=request.threads, budget=request.budget, layout=self.layout, **fields)  # type: ignore[arg-type]

    def _plan_on_card(self, request: Request, tile: Shape, sizes: list[Shape], workers: int, _arena: int) -> Plan:
        """This machine reads and stores tiles while the card computes others, so the slower of the two counts."""
        nodes, count = self.graph.nodes, math.prod(shrunk(request.size, tile)) * request.repeats
        work = card_work(self.layout, sizes, request.card_bytes, self._method, request.precision)
        pixels, results = (math.prod(sizes[end]) * nodes[end].channels for end in (0, -1))
        moving = cost.moving_cycles(pixels, results, 0, 0, 1, 1)
        cycles = count * max(work.cycles, moving) + min(work.cycles, moving)
        copies = request.pixel_copies * pixels + request.result_copies * results + _PINNED * (pixels + results)
        return self._plan(
            request,
            tile,
            workers=workers,
            layers=tuple((nodes[number].name, str(way)) for number, way in work.ways.items()),
            memory=self._fixed_bytes + request.reserved + 4 * min(count, workers + 1) * copies,
            cycles=cycles,
            cycles_unbounded=cycles,
            pixel_cycles=cycles / count / math.prod(sizes[0]),
            options=(None,) * len(self.layout.steps),
            card=work,
        )

    def _options(self, step: Step, size: Shape, threads: int, precision: str) -> list[Option]:
        assert step.layer
        found = options_for(step.layer, size, threads, self._depth, precision)
        if self._method == "auto":
            return found
        return [option for option in found if option.method.algorithm.family == self._method] or found[:1]

    def _plan_tile(self, request: Request, tile: Shape, sizes: list[Shape], workers: int, arena: int) -> Plan:
        """The fastest methods that fit beside the maps, or else the smallest."""
        steps, budget, team = self.layout.steps, request.budget, request.threads // workers
        tiles = math.prod(shrunk(request.size, tile))
        count = round_up(tiles * request.repeats, workers)  # an idle worker costs as much as a busy one
        floats = [math.prod(size) * node.channels for size, node in zip(sizes, self.graph.nodes, strict=True)]
        in_torch = [sum(floats[node] for node in (s.output, *s.node.inputs)) for s in steps if s.kind == "torch"]
        copies = 4 * workers * (request.pixel_copies * floats[0] + request.result_copies * floats[-1])
        fixed = self._fixed_bytes + request.reserved + workers * arena + copies + 16 * max(in_torch, default=0)
        written = 4 * sum(floats[step.output] for step in steps)
        other_cycles = cost.moving_cycles(floats[0], floats[-1], written, workers * arena, request.threads, team)
        other_cycles += sum(cost.torch_cycles(s.node) * math.prod(sizes[s.output]) for s in steps if not s.layer)
        if self.layout.graph.is_placed and request.size[0] == 1:
            other_cycles += cost.set_up_cycles(len(steps), request.threads)
        choices = [self._options(step, sizes[step.output], team, request.precision) for step in steps if step.layer]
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
        cycles = count * (sum(option.cycles for option in chosen) + other_cycles)
        remaining = iter(chosen)
        options = tuple(next(remaining) if step.layer else None for step in steps)
        ways = [
            str(option.method.algorithm) if option else step.kind for step, option in zip(steps, options, strict=True)
        ]
        return self._plan(
            request,
            tile,
            workers=workers,
            layers=tuple(zip((step.node.name for step in steps), ways, strict=True)),
            memory=fixed + held,
            cycles=cycles + _CYCLES_PER_BYTE * (workers * arena + held),
            cycles_unbounded=fastest + count * other_cycles,
            pixel_cycles=other_cycles / math.prod(sizes[0]),
            options=options,
            arena_bytes=arena,
            scratch_bytes=scratch,
        )


def multiply_adds_of(plan: Plan) -> int:
    """The convolutions' direct work under a plan, halos included."""
    assert plan.layout
    return plan.tiles * multiply_adds(plan.layout.graph, plan.layout.sizes((plan.batch, *plan.tile)))


def _tiles(request: Request, workers: int, view: Shape) -> Iterator[Shape]:
    """From large to small, tiles that divide the output evenly among the workers.

    Their sides go with the halo around one output's `view`, as far as the output allows, so thin patches get thin ones.
    """
    size = request.size
    if request.tile:
        yield tuple(map(min, request.tile, size))
        return
    halos = [max(length - 1, _LEAST_HALO) for length in (max(view), *view)]
    spans = [length / halo * (length > 1) for length, halo in zip(size, halos, strict=True)]
    side, previous, longest = 1.001 * max(spans), None, spans.index(max(spans))
    while previous != (1,) * len(size):
        counts = [ceil_div(length, max(int(side * halo), 1)) for length, halo in zip(size, halos, strict=True)]
        if math.prod(counts) * request.repeats < 8 * workers:
            counts[longest] = round_up(
                counts[longest], workers // math.gcd(workers, math.prod(counts) // counts[longest])
            )
        tile = shrunk(size, counts)
        if tile != previous and math.prod(tile) <= _MOST_TILE_PIXELS:
            yield tile
        side, previous = side / 1.15, tile
