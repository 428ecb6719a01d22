"""Carry a pass out, over whole regions or at chosen pixels: read the tiles or patches, and place their results."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchsweep.geometry import Region, ceil_div, round_up, square_block
from patchsweep.kernels.copies import to_planes, to_rows
from patchsweep.sweep.card.engine import CardEngine
from patchsweep.sweep.engine import Engine
from patchsweep.sweep.networks import ImageNetwork, PatchNetwork
from patchsweep.sweep.passes import Pass
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.reader import Reader
from patchsweep.sweep.sparse import Chosen, Claim
from patchsweep.sweep.tasks import Sink, Task
from patchsweep.sweep.torch_batches import TorchBatches

_BATCHES_A_BLOCK = 8
_PIXELS_AT_ONCE = 1 << 17  # whose coordinates are listed
Parts = Iterator[tuple[Region, np.ndarray]]


@dataclass(frozen=True)
class Runner:
    """The image is read on the caller's thread, and only NumPy arrays are written from the others."""

    planned: Pass
    reader: Reader
    engine: Engine | CardEngine

    def _task(self, plan: Plan, tile: Region, sink: Sink, finish: Callable[[], Any]) -> Task:
        assert plan.layout
        under, network = plan.layout.reach.regions(tile)[0], self.planned.network
        if isinstance(network, PatchNetwork):
            under = network.in_image(under)
        return Task(tile, self.reader.region(under)[:, None], lambda maps, threads: sink(maps[0], threads), finish)

    def _cut(self, plan: Plan, box: Region) -> Iterator[Region]:
        """A graph with borders was planned for tiles at particular places. Otherwise a box is cut evenly."""
        has_borders = isinstance(self.planned.network, ImageNetwork)
        if has_borders or self.planned.request.tile:
            return box.tiles(plan.tile, aligned=has_borders)
        return box.tiles(tuple(ceil_div(n, ceil_div(n, side)) for n, side in zip(box.shape, plan.tile, strict=True)))

    def regions(self, plan: Plan, region: Region, out: np.ndarray | None) -> Parts:
        """Yield the parts of a region of the output with their (F, *size) values. `out` covers just that region."""
        planned = self.planned

        def target(part: Region) -> np.ndarray:
            if out is None:
                return np.empty((planned.features, *part.shape), np.float32)
            return out[part.relative_to(region.start).index]

        if plan.patches > 1:
            spread = max(math.prod(planned.scale) // math.prod(planned.stride), 1)
            for part in region.tiles(square_block(region.shape, _BATCHES_A_BLOCK * plan.batch * spread)):
                yield part, self._patch_by_patch(plan, part, target(part))
            return

        def task(tile: Region, part: Region) -> Task:
            picks, values = [*map(np.subtract, planned.on_grid(part), tile.start)], target(part)
            return self._task(plan, tile, functools.partial(to_planes, picks, values), lambda: (part, values))

        grid = Region.around(planned.on_grid(region))
        parts = ((tile, planned.outputs_of(tile).intersect(region)) for tile in self._cut(plan, grid))
        yield from self.engine.run(plan, (task(tile, part) for tile, part in parts if part.size))

    def _patch_by_patch(self, plan: Plan, part: Region, values: np.ndarray) -> np.ndarray:
        places = np.stack(np.meshgrid(*self.planned.on_grid(part), indexing="ij"), -1).reshape(part.size, -1)
        rows = np.empty((part.size, len(values)), np.float32)
        sum(self._gather(plan, places * self.planned.step, np.arange(part.size), rows))
        values[...] = rows.T.reshape(values.shape)
        return values

    def rows(self, chosen: Chosen, out: Any) -> Iterator[int]:
        """Fill `out[number]` for each chosen pixel, and yield how many were filled at each step. The stride is 1."""
        left, scale = np.ones(len(chosen), bool), self.planned.scale
        plan, boxes = self.planned.boxes(chosen)
        if plan:

            def task(claim: Claim) -> Task:
                sink = _RowSink(out, claim.numbers, claim.points, claim.tile.start)
                return self._task(plan, claim.tile, sink, sink.finish)

            claims = (chosen.claim(tile, scale, left) for box in boxes for tile in self._cut(plan, box))
            yield from self.engine.run(plan, map(task, filter(None, claims)))
        lone = np.flatnonzero(left)
        for numbers in np.array_split(lone, ceil_div(len(lone), _PIXELS_AT_ONCE)) if len(lone) else ():
            pixels = np.column_stack(np.unravel_index(chosen.places[numbers], chosen.size)) // scale
            yield from self._gather(self.planned.batch_plan(len(lone)), pixels, numbers, out)

    def _gather(self, plan: Plan, pixels: np.ndarray, numbers: np.ndarray, out: Any) -> Iterator[int]:
        """Fill `out[numbers]` from the patches of these (N, rank) pixels of the scaled image, each computed once."""
        network, places = self.planned.network, np.ravel_multi_index(tuple(pixels.T), self.planned.scaled_size)
        assert isinstance(network, PatchNetwork)
        order = places.argsort(kind="stable")
        is_first = np.diff(places[order], prepend=-1) > 0
        numbers, patch_of = numbers[order], is_first.cumsum(dtype=np.int32) - 1
        under = plan.layout.smallest_regions[0] if plan.layout else Region.of(network.patch)
        corners = pixels[order[is_first]] + network.in_image(under).start
        size = ceil_div(len(corners), round_up(ceil_div(len(corners), plan.batch), plan.workers))

        def task(first: int) -> Task:
            served = slice(*patch_of.searchsorted([first, first + size]))
            sink = _RowSink(out, numbers[served], patch_of[served, None], (first,))
            return Task(
                Region.of(plan.tile), self.reader.patches(corners[first : first + size], under.shape), sink, sink.finish
            )

        batches = network.batches(self.planned.request)
        engine = batches if isinstance(batches, TorchBatches) else self.engine
        return engine.run(plan, map(task, range(0, len(corners), size)))


class _RowSink:
    """Copies points of a result to rows of `out`: at once into a NumPy table, and into anything else on `finish`."""

    def __init__(self, out: Any, numbers: np.ndarray, points: np.ndarray, origin: tuple[int, ...]) -> None:
        self._out, self._numbers, self._points, self._origin = out, numbers, np.ascontiguousarray(points), origin
        self._spare: np.ndarray | None = None

    def __call__(self, result: np.ndarray, threads: int) -> None:
        table, rows = self._out, self._numbers
        if not isinstance(table, np.ndarray):
            table, rows = np.empty((len(rows), result.shape[-1]), np.float32), np.arange(len(rows))
            self._spare = table
        to_rows(result, self._origin, self._points, table, rows, threads)

    def finish(self) -> int:
        if self._spare is not None:
            self._out[self._numbers] = self._spare
        return len(self._numbers)
