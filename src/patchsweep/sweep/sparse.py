"""Find the chosen pixels of a region, and group them into the boxes that are cheaper to sweep than to gather."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from patchsweep.errors import ArgumentError
from patchsweep.geometry import Region, Shape, shrunk, times
from patchsweep.kernels.copies import claim_pixels, outer_sum

BoxCycles = Callable[[np.ndarray], np.ndarray]
_CELL_SIDES = 2 ** np.arange(2, 9)


@dataclass(frozen=True)
class Claim:
    """Chosen pixels by their numbers, their (N, rank) coordinates in the scaled image, and a tile that holds them."""

    tile: Region
    numbers: np.ndarray
    points: np.ndarray


class Chosen:
    """Pixels of an image of `size`, numbered in row-major order. `places` has their flat positions."""

    def __init__(self, places: np.ndarray, size: Shape) -> None:
        self.places, self.size = places, size

    def __len__(self) -> int:
        return len(self.places)

    def _line_starts(self, region: Region) -> np.ndarray:
        lines = zip(region.start[:-1], region.stop, strict=False)
        return outer_sum([np.arange(*span) * math.prod(self.size[axis + 1 :]) for axis, span in enumerate(lines)])

    def claim(self, tile: Region, scale: Shape, left: np.ndarray) -> Claim | None:
        """Take from the pixels that are `left` those that lie in a tile of the scaled image, if there are any."""
        region = tile.scaled(scale).intersect(Region.of(self.size))
        starts = self._line_starts(region)
        spans = np.column_stack(
            [starts, *(self.places.searchsorted(starts + x) for x in (region.start[-1], region.stop[-1]))]
        )
        lines = np.ascontiguousarray((np.column_stack(np.unravel_index(starts, self.size)) // scale)[:, :-1])
        most, box = (spans[:, 2] - spans[:, 1]).sum(), np.array([tile.stop, tile.start])
        numbers, points = np.empty(most, np.int64), np.empty((most, len(scale)), np.int32)
        if not (count := claim_pixels(self.places, left, lines, spans, scale[-1], numbers, points, box)):
            return None
        tight = Region(*map(tuple, box.tolist()))
        # A shape that recurs needs no new set-up.
        return Claim(tight if tight.size < 0.8 * tile.size else tile, numbers[:count], points[:count])

    def cell_counts(self, cell: Shape) -> np.ndarray:
        """How many lie in each cell of a grid. The time follows the lines that have any, and not the pixels."""
        starts, width = self._line_starts(Region.of(self.size)), self.size[-1]
        starts = starts[np.diff(self.places.searchsorted(starts), append=len(self)) > 0]
        edges = np.append(np.arange(0, width, cell[-1]), width)
        counts = np.zeros((1, *shrunk(self.size, cell)), np.int64)
        for part in np.array_split(starts, len(starts) * len(edges) // (1 << 20) + 1):
            lines = (index // side for index, side in zip(np.unravel_index(part, self.size)[:-1], cell, strict=False))
            np.add.at(counts, (np.zeros_like(part), *lines), np.diff(self.places.searchsorted(part[:, None] + edges)))
        return counts[0]


def chosen_by(where: Any, size: Shape, stride: Shape) -> Chosen:
    mask = where.numpy(force=True) if isinstance(where, torch.Tensor) else np.asarray(where)
    if mask.dtype != bool or mask.shape not in (size, shrunk(size, stride)):
        given = f"{mask.dtype} of shape {mask.shape}"
        raise ArgumentError(f"where must be a boolean mask of shape {size}, such as labels > 0, but is {given}")
    if mask.shape == size:
        return Chosen(np.flatnonzero(mask), size)
    return Chosen(np.ravel_multi_index(times(mask.nonzero(), stride), size), size)  # type: ignore[arg-type]


def boxes_to_sweep(chosen: Chosen, scale: Shape, box_cycles: BoxCycles, patch_cycles: float) -> list[Region]:
    """Boxes of the scaled image, largest first. The pixels that they leave out are cheaper as separate patches.

    Each cell of a fine grid starts as a box or as patches. Neighbours then merge wherever one box around them is
    cheaper, on ever coarser grids. Each grid is tried at three shifts, so that no blob stays cut by a grid line. The
    last holds everything, so the result costs no more than a full sweep or than gathering all.
    """
    size = np.array(shrunk(chosen.size, scale))
    cycles = box_cycles(np.minimum(_CELL_SIDES[:, None], size))
    least, side = cycles[0], int(_CELL_SIDES[cycles <= 1.25 * cycles[0]][-1])  # finer cells would save little
    counts = chosen.cell_counts(tuple(side * step for step in scale))
    starts = np.argwhere(counts) * side
    stops = np.minimum(starts + side, size)
    as_patches, as_box = counts[counts > 0].clip(max=side ** len(size)) * patch_cycles, box_cycles(stops - starts)
    costs, is_box = np.minimum(as_patches, as_box), as_box < as_patches
    while side < 2 * size.max() and len(costs) > 1:
        side *= 2
        for shift in (0, side // 3, 2 * side // 3):
            cells = np.ravel_multi_index((((starts + stops) // 2 + shift) // side).T, size // side + 2)
            order = cells.argsort(kind="stable")
            firsts = np.flatnonzero(np.diff(cells[order], prepend=-1))
            apart, members = np.add.reduceat(costs[order], firsts), np.diff(firsts, append=len(order))
            if not (merges := (members > 1) & (apart > least)).any():
                continue
            low, high = np.minimum.reduceat(starts[order], firsts), np.maximum.reduceat(stops[order], firsts)
            together = box_cycles(high - low)
            merges &= together <= apart
            kept = order[~merges.repeat(members)]
            starts, stops = np.vstack([starts[kept], low[merges]]), np.vstack([stops[kept], high[merges]])
            costs, is_box = np.append(costs[kept], together[merges]), np.append(is_box[kept], merges[merges])
    order = np.flatnonzero(is_box)[np.argsort(-costs[is_box], kind="stable")]
    return [
        Region(tuple(start), tuple(stop))
        for start, stop in zip(starts[order].tolist(), stops[order].tolist(), strict=True)
    ]
