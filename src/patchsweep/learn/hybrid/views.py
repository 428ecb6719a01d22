"""Run both networks once over several views of the labelled parts, and keep their features at chosen pixels."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from patchsweep.formats.labelled import count_classes, missing
from patchsweep.geometry import Region, ceil_div, shrunk
from patchsweep.graph.capture import input_like
from patchsweep.graph.table import Graph
from patchsweep.kernels.patches import reflect_index
from patchsweep.learn.holdout import Holdout
from patchsweep.learn.hybrid.columns import View, features_at, widths_of
from patchsweep.learn.hybrid.trunk import UNIT, is_deep
from patchsweep.preprocess import Preprocess

MOST_VIEWS = 24  # of one part
_PACING_VIEWS = 8  # after which their pace is known
_CELL, _MARGIN, _BYTES_A_PIXEL = 512, 128, 4000  # the last for each pixel of a cell, in its largest view
_SCENE_ZOOM, _TEXTURE_ZOOM, _JITTER = 0.4, 0.15, 0.2
_MOST_ROWS, _MOST_SCORED, _HELD_FIRST, _UNLABELLED_SHARE = 180_000, 12_000, 4, 0.35


@dataclass(frozen=True)
class _Part:
    """A region of an image or of one slice, whose labels lie in `core`."""

    image: int
    z: tuple[int, ...]
    core: Region
    region: Region
    counts: np.ndarray  # of its labels that are not held out
    held: int


@dataclass(frozen=True)
class Rows:
    """One for each chosen pixel in each view."""

    values: Tensor  # bfloat16
    targets: np.ndarray  # -1 for an unlabelled pixel
    pixels: np.ndarray  # the same number for one unlabelled pixel in all its views, and -1 for a labelled one
    is_held: np.ndarray
    is_scored: np.ndarray  # held out, drawn evenly, and seen as it is


class Views:
    def __init__(self, held: Holdout, preprocess: Preprocess, depth: int, augment: str, memory: int, seed: int) -> None:
        self._data, self._training, self._counts = held.data, held.training_data().targets, held.data.class_counts()
        self._preprocess, self._depth, self._augment = preprocess.with_peak(held.data.peak), depth, augment
        self._rng, self._memory = np.random.default_rng(seed), memory
        parts = [*self._find_parts(int(np.clip(math.sqrt(memory * 0.6 / _BYTES_A_PIXEL), UNIT, _CELL)))]
        # The few that must not be missed if time runs out go first: one for each class, and some to score on.
        most_held = np.argsort([-part.held for part in parts], kind="stable")[:_HELD_FIRST].tolist()
        firsts = [*np.argmax([part.counts for part in parts], 0).tolist(), *(n for n in most_held if parts[n].held)]
        self._parts = [parts[n] for n in dict.fromkeys([*firsts, *self._rng.permutation(len(parts)).tolist()])]
        self._fewest, self.held = len({*firsts}), sum(part.held for part in parts)
        self.pixels = sum(part.region.size for part in parts)  # in one view of all

    def _find_parts(self, side: int) -> Iterator[_Part]:
        margin = (min(_MARGIN, side // 4),) * 2
        for number, target in enumerate(self._data.targets):
            plane = Region.of(target.shape[-2:])
            tiles = [*plane.tiles(shrunk(plane.shape, [ceil_div(size, side) for size in plane.shape]))]
            for z, tile in ((z, tile) for z in np.ndindex(target.shape[:-2]) for tile in tiles):
                is_label = target[z][tile.index] >= 0
                if core := Region.holding(is_label, tile.start):
                    counts = count_classes(self._training[number][z][core.index], len(self._counts))
                    region = core.grow(margin, margin).intersect(plane)
                    yield _Part(number, z, core, region, counts, int(is_label.sum() - counts.sum()))

    def _view(self, turn: int, is_scene: bool) -> View:
        """A scene keeps its up, and its things come at many sizes.

        A texture stays as it lies, so that the head learns what depends on direction, such as labels that lie too high.
        """
        if not turn or self._augment == "none":
            return View()
        zoom, (gain, shift) = self._rng.uniform(-1, 1), self._rng.normal(0, _JITTER * is_scene, 2).tolist()
        return View(
            is_scene and turn % 2 == 1,
            math.exp(zoom * (_SCENE_ZOOM if is_scene else _TEXTURE_ZOOM)),
            math.exp(gain),
            shift,
        )

    def _pixels(self, part: _Part) -> tuple[np.ndarray, np.ndarray]:
        """(C * depth, y, x) as the networks take them, and where they are missing."""
        stored = self._data.images[part.image][part.region.index]
        if part.z:
            around = np.arange(self._depth) - self._depth // 2 + part.z[0]
            stored = stored[:, reflect_index.py_func(around, stored.shape[1])]
        holes = missing(stored[:, self._depth // 2] if part.z else stored)
        return self._preprocess(stored).reshape(-1, *part.region.shape), holes

    def _points(self, part: _Part, count: int, scored: int, free: np.ndarray) -> tuple[np.ndarray, ...]:
        """Labelled points, of rare classes first, then those to score on, then the `free` ones, with their facts."""
        target, kept = (each[part.image][part.z][part.core.index] for each in (self._data.targets, self._training))
        points = np.argwhere(target >= 0)
        classes, is_held = target[*points.T], kept[*points.T] < 0
        keys = self._rng.exponential(size=len(points)) * np.sqrt(self._counts)[classes]
        drawn = keys.argpartition(min(count, len(keys) - 1))[:count]
        chosen = np.append(drawn, self._rng.permutation(np.flatnonzero(is_held))[:scored])
        points, after = points[chosen] + np.subtract(part.core.start, part.region.start), (0, len(free))
        facts = np.pad(classes[chosen], after, constant_values=-1), np.pad(is_held[chosen], after)
        return np.vstack([points, free]), *facts, np.pad(np.arange(len(chosen)) >= len(drawn), after)

    def rows(self, trunk: Graph, detail: nn.Module, pixels: float, most: float, spent: Callable[[int], float]) -> Rows:
        """From views of about so many pixels in all, and `most` for each.

        `spent` gets the pixels so far, and gives the share of the budget that they took. A slower machine gets through
        fewer views, and so takes more rows from each.
        """
        widths, parts, is_scene = widths_of(trunk), self._parts, is_deep(trunk)
        most_views = len(parts) * (1 if self._augment == "none" else MOST_VIEWS)
        views, room = len(parts) * pixels / self.pixels, min(_MOST_ROWS, self._memory // 5 // sum(widths))
        scored, has_spare = min(_MOST_SCORED, room // 8), is_scene and min(views, most_views) >= 2 * len(parts)
        room = max(int(min(room * 7 / 8, most * most_views)), self._fewest * len(self._counts))
        device = input_like(detail).device
        values = torch.empty(room + scored + len(parts), sum(widths), dtype=torch.bfloat16, device=device)
        facts, filled, seen, seeds = [], 0, 0, self._rng.integers(1 << 62, size=len(parts))
        trunk = trunk.map_tensors(lambda each: each.to(device))
        trunk = trunk.map_tensors(lambda each: each.to(memory_format=torch.channels_last) if each.ndim == 4 else each)
        for number in range(most_views):
            left = max(min(max(views, self._fewest), most_views) - number, 1)
            quota = max(int(min(room / left, most)), len(self._counts))
            spare = int(quota * _UNLABELLED_SHARE) * has_spare
            turn, which = divmod(number, len(parts))
            image, holes = self._pixels(part := parts[which])
            free = np.random.default_rng(seeds[which]).integers(holes.shape, size=(min(spare, holes.size // 64), 2))
            free, own_scored = free[~holes[*free.T]], 0 if turn else ceil_div(part.held * scored, max(self.held, 1))
            points, targets, *flags = self._points(part, quota - spare, own_scored, free)
            own = values[filled : (filled := filled + len(points))].split(widths, 1)
            view = self._view(turn, is_scene).of(image, points, device)
            for to, features in zip(own, features_at(*view, trunk, detail), strict=True):
                to.copy_(features)
            facts.append(
                (targets, np.where(targets < 0, ((targets < 0).cumsum() - 1) * len(parts) + which, -1), *flags)
            )
            room, seen = room - len(points) + flags[1].sum(), seen + holes.size
            if ((share := spent(seen)) >= 1 or room < len(self._counts)) and number + 1 >= self._fewest:
                break
            if number + 1 >= _PACING_VIEWS:
                views = (number + 1) / share
        return Rows(values[:filled], *map(np.concatenate, zip(*facts, strict=True)))
