"""One network's pass over one scale of an image: its geometry, and the plans for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError
from patchsweep.geometry import Region, Shape, ceil_div, minus, plus, power_of_two, round_up, show_shape, shrunk, times
from patchsweep.graph.operators import multiply_adds
from patchsweep.memory import remembered
from patchsweep.sweep import cost
from patchsweep.sweep.networks import ImageNetwork, PatchNetwork
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.planner import Planner, Request, multiply_adds_of
from patchsweep.sweep.sparse import Chosen, boxes_to_sweep

_MOST_PLANS, _MOST_PLANNED_PATCHES = 256, 4096
_FEW_CYCLES = 3e7  # not worth a search for boxes
_MANY_CYCLES = 2e9  # worth a plan for the boxes' own size


def _rounded(count: int, least: int = 1) -> int:
    """Plans are for powers of two, so that few are made."""
    return power_of_two(max(count, least))


@dataclass
class Pass:
    """Output `j` is pixel `j * stride // scale` of the scaled image.

    The network runs on a grid of every `step`th such pixel. With stride 4 and scale 2 the step is 2, and the grid is
    the output. With stride 1 and scale 2 the step is 1, and each place on the grid serves two outputs.
    """

    network: PatchNetwork | ImageNetwork
    shape: Shape  # of the stored image
    channels: int  # after preprocessing
    scale: Shape
    stride: Shape
    request: Request  # with the tile in output pixels

    def __post_init__(self) -> None:
        self.scaled_size = shrunk(self.shape[1:], self.scale)
        self.step = tuple(k // s if k % s == 0 else 1 for k, s in zip(self.stride, self.scale, strict=True))
        self._spacing = times(self.step, self.scale)  # of the grid, in pixels of the stored image
        self._plans: dict[tuple[Shape, int], Plan] = {}
        self.size: Shape = shrunk(self.shape[1:], self.stride)  # of the output
        if isinstance(self.network, PatchNetwork):
            self.features: int = self.network.features
            return
        last = self._planner.graph.nodes[-1]
        self.features = last.channels
        if max(self.scale) == 1:
            self.size = last.size
        elif last.size != shrunk(self.scaled_size, self.step):
            sizes = f"{show_shape(self.scaled_size)} gives {show_shape(last.size)}"
            raise ArgumentError(f"scales need a network that keeps the image's size, but {sizes}")

    @property
    def _planner(self) -> Planner:
        if isinstance(self.network, PatchNetwork):
            return self.network.dense(self.step)
        return self.network.dense(self.channels, self.scaled_size, self.step)

    def on_grid(self, region: Region) -> list[np.ndarray]:
        """For each axis, the place on the grid of each of these outputs."""
        axes = zip(region.start, region.stop, self.stride, self._spacing, strict=True)
        return [np.arange(start, stop) * stride // spacing for start, stop, stride, spacing in axes]

    def outputs_of(self, tile: Region) -> Region:
        return tile.scaled(self._spacing).thinned(self.stride)

    def under(self, region: Region) -> Region:
        """The stored pixels that these outputs may read, those that are mirrored past the border included."""
        grid, network = Region.around(self.on_grid(region)), self.network
        if isinstance(network, ImageNetwork):
            read = self._planner.layout.reach.regions(grid)[0]
        else:
            last = plus(times(minus(grid.stop, (1,) * len(self.step)), self.step), (1,) * len(self.step))
            read = Region(times(grid.start, self.step), last).under_patches(network.patch)
        axes = [*zip(read.start, read.stop, self.scaled_size, strict=True)]
        first = tuple(min(start, 2 * size - 1 - stop) if stop > size else start for start, stop, size in axes)
        read = Region(first, tuple(max(stop, 1 - start) for start, stop, _ in axes))
        return read.scaled(self.scale).intersect(Region.of(self.shape[1:]))

    @property
    def is_one_tile(self) -> bool:
        return isinstance(self.network, ImageNetwork) and bool(self._planner.whole_image_layer)

    def _request(self, size: Shape, **changes: Any) -> Request:
        spread = ceil_div(math.prod(self._spacing), math.prod(self.stride))
        stored = ceil_div(2 * self.shape[0] * math.prod(self.scale), self.channels)
        return replace(self.request, size=size, result_copies=2 * spread, pixel_copies=4 + stored, **changes)

    def _dense_plan(self, grid: Shape, repeats: int = 1) -> Plan:
        tile = self.request.tile and (1, *shrunk(times(self.request.tile, self.stride), self._spacing))
        planner = self._planner
        if isinstance(self.network, PatchNetwork):
            return planner.plan(self._request((1, *grid), tile=tile, repeats=_rounded(repeats)))
        request = self._request((1, *planner.graph.nodes[-1].size), tile=tile)
        return planner.plan_whole(request) if planner.whole_image_layer else planner.plan(request)

    def batch_plan(self, patches: int) -> Plan:
        assert isinstance(self.network, PatchNetwork)
        planned = min(_rounded(patches, 2), _MOST_PLANNED_PATCHES)
        size, repeats = (planned, *[1] * len(self.size)), _rounded(patches, 2) // planned
        return self.network.batches(self.request).plan(self._request(size, tile=None, repeats=repeats))

    def _patch_cycles(self, patches: int) -> float:
        if isinstance(self.network, ImageNetwork):
            return math.inf
        return cost.BATCHING * self.batch_plan(patches).cycles / _rounded(patches, 2) + cost.PATCH_CUTTING

    def plan(self, size: Shape | None = None, repeats: int = 1) -> Plan:
        """For regions of the output of this size."""
        key = size or self.size, repeats
        return remembered(self._plans, _MOST_PLANS, key, lambda: self._new_plan(*key))

    def _new_plan(self, size: Shape, repeats: int) -> Plan:
        """A long stride may leave patches too little to share."""
        axes = zip(size, self.stride, self._spacing, self.shape[1:], strict=True)
        grid = tuple(min(ceil_div((n - 1) * k, apart) + 1, ceil_div(whole, apart)) for n, k, apart, whole in axes)
        patches = min(math.prod(size), math.prod(grid)) * repeats
        if self.network.unshared:
            return self.batch_plan(patches)
        plan = self._dense_plan(grid, repeats)
        is_sparse = max(self.stride) > 1 and patches * self._patch_cycles(patches) < plan.cycles
        return self.batch_plan(patches) if is_sparse else plan

    def boxes(self, chosen: Chosen) -> tuple[Plan | None, list[Region]]:
        """The boxes of the grid to sweep for some pixels, if any, and their plan. The stride is 1."""
        if self.network.unshared or not len(chosen):
            return None, []
        each = self._patch_cycles(len(chosen))
        if each * len(chosen) < _FEW_CYCLES:
            return None, []
        plan = self._dense_plan(self.scaled_size)
        boxes = boxes_to_sweep(chosen, self.scale, plan.box_cycles, each)
        sizes = np.array([box.shape for box in boxes])
        if boxes and (cycles := plan.box_cycles(sizes).sum()) > _MANY_CYCLES:
            fitted = self._dense_plan(tuple(round_up(side, 16) for side in sizes.max(0).tolist()), len(boxes))
            plan = fitted if fitted.box_cycles(sizes).sum() < 0.9 * cycles else plan
        return plan, boxes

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


def work_shares(passes: Sequence[Pass]) -> list[int]:
    """Each scale's share of the work, roughly."""
    return [max(1024 // math.prod(each.scale), 1) for each in passes]


def joined_shape(passes: Sequence[Pass]) -> Shape:
    if len({each.size for each in passes}) > 1:
        raise ArgumentError("scales need a network that keeps the image's size")
    return (sum(each.features for each in passes), *passes[0].size)
