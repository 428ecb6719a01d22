"""From a model's scores to classes, block by block, so that the scores of a whole image never exist."""

import copy
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.labelled import missing
from patchsweep.formats.lazy import Array
from patchsweep.geometry import Region, Shape, per_axis, plus
from patchsweep.kernels.decisions import best_classes
from patchsweep.memory import remembered
from patchsweep.sweep.arrays import site_for
from patchsweep.sweep.blocks import Advance, Cut, Progress, Work, counter

if TYPE_CHECKING:
    from patchsweep.learn.model import Model

_LEAST_BOX, _HALOS_A_BOX = 128, 4
Labelled = dict[str, np.ndarray]  # "labels", as indices with -1 for none, and any of "probabilities" and "uncertainty"
Extras = tuple[str, ...]


def _boxes(mask: np.ndarray, region: Region, halo: Shape) -> list[Region]:
    """Boxes that hold the true pixels of a region of a mask. One is halved wherever that saves work."""
    if not (box := Region.holding(mask[region.index], region.start)):
        return []
    axis = int(np.argmax(np.divide(box.shape, np.add(halo, 1))))
    if box.shape[axis] < max(_LEAST_BOX, _HALOS_A_BOX * halo[axis]) or mask[box.index].all():
        return [box]
    half = (*box.shape[:axis], (box.shape[axis] + 1) // 2, *box.shape[axis + 1 :])
    parts = [each for part in box.tiles(half) for each in _boxes(mask, part, halo)]
    apart, together = (sum(math.prod(plus(each.shape, halo)) for each in own) for own in (parts, [box]))
    return parts if apart < 0.9 * together else [box]


def _uncertainty(probabilities: np.ndarray) -> np.ndarray:
    first = second = np.zeros_like(probabilities[0])
    for plane in probabilities:
        first, second = np.maximum(first, plane), np.maximum(second, np.minimum(first, plane))
    return 1 - first + second


class Labeller:
    """For images of the model's rank."""

    def __init__(self, model: "Model", stride: Any = 1, memory: int | None = None) -> None:
        self.classes, self.stride = len(model.known_classes()), per_axis("stride", stride, len(model.patch))
        self.index_type = np.min_scalar_type(-self.classes)
        # With one scale, the head runs on each tile of the kernels before it leaves the cache.
        head, is_joined = model.head, len(model.scales) == 1
        graphs = [model.graphs[0].followed_by(head)] if head and is_joined else model.graphs
        self._head_bytes = memory // 8 if memory and head and not is_joined else 0
        self._head = (
            model.sweeper(head, head.patch, memory=self._head_bytes or None) if head and not is_joined else None
        )
        options: dict[str, Any] = {"scales": model.scales, "stride": self.stride, "preprocess": model.preprocess}
        self.sweeper = model.sweeper(graphs, model.patch, memory=memory, **options)
        self._cuts: dict[Any, Cut] = {}  # a folder's small images tend to be of one size

    def for_workers(self, threads: int) -> Self:
        other = copy.copy(self)
        other.sweeper, other._head = self.sweeper.for_workers(threads), self._head and self._head.for_workers(threads)
        return other

    def at(self, pixels: np.ndarray, where: np.ndarray) -> np.ndarray:
        """The class indices of a mask's pixels."""
        scores = self.sweeper.at(pixels, where)
        if self._head:
            scores = self._head(scores.T.reshape(-1, *[1] * (where.ndim - 1), len(scores)))
            scores = scores.reshape(len(scores), -1).T
        return scores.argmax(1)

    def arrays(self, size: Shape, extras: Extras) -> dict[str, tuple[Shape, np.dtype, float]]:
        """The shape and type of each result, and its value for a pixel that has none."""
        floats = {"probabilities": self.classes, "uncertainty": 1}
        return {"labels": (size, self.index_type, -1)} | {
            n: ((floats[n], *size), np.dtype("f4"), np.nan) for n in extras
        }

    def blank(self, size: Shape, extras: Extras) -> Labelled:
        return {name: np.full(shape, fill, dtype) for name, (shape, dtype, fill) in self.arrays(size, extras).items()}

    def cut(self, pixels: Array, extras: Extras, other_bytes: int = 0) -> Cut:
        output_bytes = 1 + sum(
            math.prod(shape) * dtype.itemsize for shape, dtype, _ in self.arrays((), extras).values()
        )
        cut = functools.partial(self.sweeper.cut, pixels, output_bytes, other_bytes=other_bytes + self._head_bytes)
        key = pixels.shape, output_bytes, other_bytes
        return remembered(self._cuts, 1, key, cut) if isinstance(pixels, np.ndarray) else cut()

    def _label(
        self, pixels: Array, mask: np.ndarray | None, block: Region, cut: Cut, extras: Extras,
        advance: Advance,
    ) -> Labelled:  # fmt: skip
        results, boxes = self.blank(block.shape, extras), [block]
        if mask is not None:
            found = _boxes(mask, Region.of(block.shape), self.sweeper.halo(pixels.shape))
            boxes = [Region.of(box.shape, plus(box.start, block.start)) for box in found]
        advance(block.size - sum(box.size for box in boxes))
        for tile, values in self.sweeper.tiles(pixels, boxes, cut):
            scores, own = self._head(values) if self._head else values, tile.relative_to(block.start).index
            best = np.empty(tile.shape, np.int16)
            best_classes(scores.reshape(len(scores), -1, tile.shape[-1]), best.reshape(-1, tile.shape[-1]))
            if pixels.dtype.kind == "f":
                best[missing(lazy.thinned(pixels, tile, self.stride)[...])] = -1
            results["labels"][own] = best = best if mask is None else np.where(mask[own], best, -1)
            if extras:
                scores -= scores.max(0)
                np.exp(scores, scores)
                scores /= np.where(best < 0, np.nan, scores.sum(0))
            for name in extras:
                results[name][own] = scores if name == "probabilities" else _uncertainty(scores)
            advance(tile.size)
        return results

    def work(
        self, pixels: Array, where: Array | None, cut: Cut, extras: Extras,
        write: Callable[[Region, Labelled], None], is_local: bool = False,
    ) -> Work:  # fmt: skip
        """`where` is a mask of the output's size. A block outside it is not read, and has no results."""

        def read(labeller: Labeller, block: Region) -> Any:
            mask = None if where is None else where[block.index]
            return (labeller.sweeper.read(pixels, block), mask) if mask is None or mask.any() else None

        def compute(labeller: Labeller, block: Region, held: Any, advance: Advance) -> Labelled:
            if held:
                return labeller._label(held[0], held[1], block, cut, extras, advance)
            advance(block.size)
            return {}

        return Work(read, compute, write, not is_local, not is_local)

    def whole(self, pixels: Array, extras: Extras, progress: Progress | None, client: Any = None) -> Labelled:
        """In memory."""
        size = self.sweeper.output_shape(pixels.shape)[1:]
        advance = counter(progress, math.prod(size))
        if isinstance(pixels, np.ndarray) and client is None:
            return self._label(pixels, None, Region.of(size), Cut(size, size), extras, advance)
        source, results = lazy.as_lazy(pixels), self.blank(size, extras)

        def write(block: Region, result: Labelled) -> None:
            for name, values in result.items():
                results[name][block.index] = values

        cut = self.cut(source, extras)
        with site_for(client) as site:
            site.run(self.work(source, None, cut, extras, write, is_local=True), self, [*cut], advance)
        return results
