"""One network's pass over one scale of an image: over whole regions, or at chosen pixels."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError
from patchsweep.geometry import Region, Shape, ceil_div, round_up, show_shape, times
from patchsweep.graph.operators import multiply_adds
from patchsweep.kernels.copies import to_planes, to_rows
from patchsweep.sweep import cost
from patchsweep.sweep.engine import Engine, Sink, Task
from patchsweep.sweep.networks import ImageNetwork, PatchNetwork
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.planner import Planner, Request, multiply_adds_of
from patchsweep.sweep.reader import Reader
from patchsweep.sweep.sparse import Chosen, boxes_to_sweep
from patchsweep.sweep.torch_batches import TorchBatches

_MOST_PLANNED_PATCHES = 4096
_BATCHES_A_BLOCK = 8
_FEW_CYCLES = 3e7  # not worth a search for boxes
_MANY_CYCLES = 2e9  # worth a plan for the boxes' own size


def _next_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def _waves(items: Iterable[Any], workers: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while wave := list(itertools.islice(remaining, workers)):
        yield wave


def even_block(size: Shape, pixels: float) -> Shape:
    """A block of at most so many pixels, as square as `size` allows, that divides it evenly."""
    block = list(size)
    for rank, axis in zip(range(len(size), 0, -1), np.argsort(size), strict=True):
        block[axis] = ceil_div(size[axis], ceil_div(size[axis], max(int(pixels ** (1 / rank)), 1)))
        pixels /= block[axis]
    return tuple(block)


@dataclass
class Pass:
    """Output `j` is pixel `j * stride // scale` of the scaled image, whose features lie on a grid of their own."""

    network: PatchNetwork | ImageNetwork
    shape: Shape  # of the stored image
    channels: int  # after preprocessing
    scale: Shape
    stride: Shape
    request: Request  # with the tile in output pixels
    engine: Engine

    def __post_init__(self) -> None:
        self._scaled = tuple(map(ceil_div, self.shape[1:], self.scale))
        self._step = tuple(k // s if k % s == 0 else 1 for k, s in zip(self.stride, self.scale, strict=True))
        self._spacing = times(self._step, self.scale)  # of the grid, in pixels of the stored image
        self.size: Shape = tuple(map(ceil_div, self.shape[1:], self.stride))  # of the output
        if isinstance(self.network, PatchNetwork):
            self.features: int = self.network.features
            return
        last = self._planner.graph.nodes[-1]
        self.features = last.channels
        if max(self.scale) == 1:
            self.size = last.size
        elif last.size != tuple(map(ceil_div, self._scaled, self._step)):
            sizes = f"{show_shape(self._scaled)} gives {show_shape(last.size)}"
            raise ArgumentError(f"scales need a network that keeps the image's size, but {sizes}")

    @property
    def _planner(self) -> Planner:
        if isinstance(self.network, PatchNetwork):
            return self.network.dense(self._step)
        return self.network.dense(self.channels, self._scaled, self._step)

    def _on_grid(self, axis: int, outputs: Any) -> Any:
        return outputs * self.stride[axis] // self._spacing[axis]

    def _grid_under(self, region: Region) -> Region:
        spans = [
            (self._on_grid(axis, a), self._on_grid(axis, b - 1) + 1)
            for axis, (a, b) in enumerate(zip(region.start, region.stop, strict=True))
        ]
        return Region(*zip(*spans, strict=True))

    def _outputs_of(self, tile: Region) -> Region:
        pixels = tile.scaled(self._spacing)
        return Region(*(tuple(map(ceil_div, corner, self.stride)) for corner in (pixels.start, pixels.stop)))

    def _request(self, size: Shape, **changes: Any) -> Request:
        spread = ceil_div(math.prod(self._spacing), math.prod(self.stride))
        stored = ceil_div(2 * self.shape[0] * math.prod(self.scale), self.channels)
        return replace(self.request, size=size, result_copies=2 * spread, pixel_copies=4 + stored, **changes)

    def dense_plan(self, grid: Shape, repeats: int = 1) -> Plan:
        tile = self.request.tile and (1, *map(ceil_div, times(self.request.tile, self.stride), self._spacing))
        planner = self._planner
        if isinstance(self.network, PatchNetwork):
            return planner.plan(self._request((1, *grid), tile=tile, repeats=_next_power_of_two(repeats)))
        request = self._request((1, *planner.graph.nodes[-1].size), tile=tile)
        return planner.plan_whole(request) if planner.whole_image_layer else planner.plan(request)

    def batch_plan(self, patches: int) -> Plan:
        """Plans are for powers of two, so that few are made."""
        assert isinstance(self.network, PatchNetwork)
        patches = _next_power_of_two(max(patches, 2))
        planned, repeats = min(patches, _MOST_PLANNED_PATCHES), ceil_div(patches, _MOST_PLANNED_PATCHES)
        return self.network.batches.plan(self._request((planned, *[1] * len(self.size)), tile=None, repeats=repeats))

    def _patch_cycles(self, patches: int) -> float:
        if isinstance(self.network, ImageNetwork):
            return math.inf
        return (
            cost.BATCHING * self.batch_plan(patches).cycles / _next_power_of_two(max(patches, 2)) + cost.PATCH_CUTTING
        )

    def plan(self, size: Shape | None = None, repeats: int = 1) -> Plan:
        """For regions of the output of this size. A long stride may leave patches too little to share."""
        size = size or self.size
        grid = tuple(
            ceil_div((n - 1) * k, step) + 1 for n, k, step in zip(size, self.stride, self._spacing, strict=True)
        )
        grid = tuple(map(min, grid, map(ceil_div, self._scaled, self._step)))
        patches = min(math.prod(size), math.prod(grid))
        if self.network.unshared:
            return self.batch_plan(patches * repeats)
        plan = self.dense_plan(grid, repeats)
        is_sparse = max(self.stride) > 1 and patches * repeats * self._patch_cycles(patches * repeats) < plan.cycles
        return self.batch_plan(patches * repeats) if is_sparse else plan

    def described(self) -> Plan:
        """The plan for the whole output, with what a person wants to know of it."""
        plan, network = self.plan(), self.network
        if plan.patches > 1:
            return replace(plan, unshared=network.unshared, notes=("no work is shared",))
        work = max(multiply_adds_of(plan), 1)
        if isinstance(network, PatchNetwork):
            saved = multiply_adds(network.graph) * math.prod(plan.size) / work or 1.0
            note = f"work saved by sharing: {saved:.0f} times fewer multiply-adds than patch by patch"
        else:
            planner = self._planner
            saved, view = multiply_adds(planner.graph) / work or 1.0, planner.layout.smallest_regions[0].shape
            note = f"each output reads {show_shape(view)} pixels; halos add {max(1 / saved - 1, 0):.0%} to the work"
            note = f"one tile, since {layer} looks at the whole image" if (layer := planner.whole_image_layer) else note
        return replace(plan, work_saved=saved, notes=(note,))

    def _task(self, reader: Reader, plan: Plan, tile: Region, sink: Sink) -> Task:
        assert plan.layout
        under = plan.layout.reach.regions(tile)[0]
        if isinstance(self.network, PatchNetwork):
            under = under.relative_to([size // 2 for size in self.network.patch])
        pixels = reader.region(under)[:, None]  # the caller's objects stay on the caller's thread
        return Task(tile, pixels, lambda result, threads: sink(result[0], threads))

    def _cut(self, plan: Plan, box: Region) -> Iterator[Region]:
        """A graph with borders was planned for tiles at particular places. Otherwise a box is cut evenly."""
        if isinstance(self.network, ImageNetwork) or self.request.tile:
            return box.tiles(plan.tile, aligned=isinstance(self.network, ImageNetwork))
        return box.tiles(tuple(ceil_div(n, ceil_div(n, side)) for n, side in zip(box.shape, plan.tile, strict=True)))

    def regions(
        self, reader: Reader, plan: Plan, region: Region, out: np.ndarray | None
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield the parts of a region of the output with their (F, *size) values. `out` covers just that region."""

        def target(part: Region) -> np.ndarray:
            if out is None:
                return np.empty((self.features, *part.shape), np.float32)
            return out[part.relative_to(region.start).index]

        def picks(part: Region) -> list[np.ndarray]:
            return [
                self._on_grid(axis, np.arange(*span))
                for axis, span in enumerate(zip(part.start, part.stop, strict=True))
            ]

        if plan.patches > 1:
            spread = max(math.prod(self.scale) // math.prod(self.stride), 1)
            for part in region.tiles(even_block(region.shape, _BATCHES_A_BLOCK * plan.batch * spread)):
                pixels = np.stack(np.meshgrid(*picks(part), indexing="ij"), -1).reshape(part.size, -1) * self._step
                rows, values = np.empty((part.size, self.features), np.float32), target(part)
                for _ in self._gather(reader, plan, pixels, np.arange(part.size), rows):
                    pass
                values[...] = rows.T.reshape(values.shape)
                yield part, values
            return
        grid = self._grid_under(region)
        parts = ((tile, self._outputs_of(tile).intersect(region)) for tile in self._cut(plan, grid))
        for wave in _waves((pair for pair in parts if pair[1].size), plan.workers):
            results, tasks = [(part, target(part)) for _, part in wave], []
            for (tile, part), (_, values) in zip(wave, results, strict=True):
                relative = [pick - start for pick, start in zip(picks(part), tile.start, strict=True)]
                tasks.append(self._task(reader, plan, tile, functools.partial(to_planes, relative, values)))
            self.engine.run(plan, tasks)
            yield from results

    def rows(self, reader: Reader, chosen: Chosen, out: Any) -> Iterator[int]:
        """Fill `out[number]` for each chosen pixel, and yield how many were filled at each step. The stride is 1."""
        left = np.ones(len(chosen), bool)
        plan, boxes = self._boxes(chosen)
        if plan:
            claims = (chosen.claim(tile, self.scale, left) for box in boxes for tile in self._cut(plan, box))
            for wave in _waves(filter(None, claims), plan.workers):
                sinks = [_RowSink(out, each.numbers, each.points, each.tile.start, self.features) for each in wave]
                self.engine.run(
                    plan, [self._task(reader, plan, each.tile, sink) for each, sink in zip(wave, sinks, strict=True)]
                )
                yield sum(sink.finish() for sink in sinks)
        if len(numbers := np.flatnonzero(left)):
            pixels = np.column_stack(np.unravel_index(chosen.places[numbers], chosen.size)) // self.scale
            yield from self._gather(reader, None, pixels, numbers, out)

    def _boxes(self, chosen: Chosen) -> tuple[Plan | None, list[Region]]:
        if self.network.unshared or not len(chosen):
            return None, []
        each = self._patch_cycles(len(chosen))
        if each * len(chosen) < _FEW_CYCLES:
            return None, []
        plan = self.dense_plan(self._scaled)
        boxes = boxes_to_sweep(chosen, self.scale, plan.box_cycles, each)
        sizes = np.array([box.shape for box in boxes])
        if boxes and (cycles := plan.box_cycles(sizes).sum()) > _MANY_CYCLES:
            fitted = self.dense_plan(tuple(round_up(side, 16) for side in sizes.max(0).tolist()), len(boxes))
            plan = fitted if fitted.box_cycles(sizes).sum() < 0.9 * cycles else plan
        return plan, boxes

    def _gather(
        self, reader: Reader, plan: Plan | None, pixels: np.ndarray, numbers: np.ndarray, out: Any
    ) -> Iterator[int]:
        """Fill `out[numbers]` from the patches of these (N, rank) pixels of the scaled image, each computed once."""
        network, places = self.network, np.ravel_multi_index(tuple(pixels.T), self._scaled)
        assert isinstance(network, PatchNetwork)
        order = places.argsort(kind="stable")
        is_first = np.diff(places[order], prepend=-1) > 0
        numbers, patch_of, corners = numbers[order], is_first.cumsum(dtype=np.int32) - 1, pixels[order[is_first]]
        plan = plan or self.batch_plan(len(corners))
        point = Region.of(plan.tile)
        under = plan.layout.smallest_regions[0] if plan.layout else Region.of(network.patch)
        corners = corners + under.relative_to([size // 2 for size in network.patch]).start
        batches = round_up(ceil_div(len(corners), plan.batch), plan.workers)
        size = ceil_div(len(corners), batches)
        for wave in _waves(range(0, len(corners), size), plan.workers):
            tasks, sinks = [], []
            for first in wave:
                served = slice(*patch_of.searchsorted([first, first + size]))
                sinks.append(_RowSink(out, numbers[served], patch_of[served, None], (first,), self.features))
                tasks.append(Task(point, reader.patches(corners[first : first + size], under.shape), sinks[-1]))
            if isinstance(network.batches, TorchBatches):
                sinks[0](np.ascontiguousarray(network.batches(tasks[0].pixels)), 1)
            else:
                self.engine.run(plan, tasks)
            yield sum(sink.finish() for sink in sinks)


class _RowSink:
    """Copies points of a result to rows of `out`. Only a NumPy table is written from the engine's threads."""

    def __init__(self, out: Any, numbers: np.ndarray, points: np.ndarray, origin: Shape, features: int) -> None:
        self._out, self._numbers, self._points, self._origin = out, numbers, points, origin
        self._spare = None if isinstance(out, np.ndarray) else np.empty((len(numbers), features), np.float32)

    def __call__(self, result: np.ndarray, threads: int) -> None:
        table, rows = (self._out, self._numbers) if self._spare is None else (self._spare, np.arange(len(self._spare)))
        to_rows(result, self._origin, np.ascontiguousarray(self._points), table, rows, threads)

    def finish(self) -> int:
        if self._spare is not None:
            self._out[self._numbers] = self._spare
        return len(self._numbers)
