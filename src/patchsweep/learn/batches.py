"""Training batches that share work between neighbouring labelled pixels.

One dense pass over a window scores every labelled pixel in it. The window's shape is the one that teaches most for
its work: a single patch for scattered points, and otherwise a block or a strip. A strip is cheap, because the
network keeps its strides across it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from patchsweep.feeds.patches import PixelSampler
from patchsweep.feeds.windows import Pyramid, Windows, symmetries
from patchsweep.formats.labelled import LabelledImages
from patchsweep.geometry import Region, Shape, minus, plus
from patchsweep.graph.dense import for_size, why_unshareable
from patchsweep.graph.operators import CHANNELS_LAST, multiply_adds
from patchsweep.graph.table import Graph
from patchsweep.memory import too_little
from patchsweep.preprocess import Preprocess

_SHAPES: Sequence[Shape] = (
    (1, 1),
    (1, 4),
    (1, 8),
    (1, 16),
    (1, 32),
    (1, 64),
    (4, 4),
    (8, 8),
    (16, 16),
    (32, 32),
    (64, 64),
)
_BLOCKS = ((4, 1, 1), (16, 1, 1), (8, 1, 8), (2, 4, 4), (4, 4, 4), (4, 8, 8), (8, 8, 8), (4, 16, 16), (16, 16, 16))
_WORTH_OF_NEIGHBOURS = 0.55  # n labels side by side teach about as much as n ** this scattered ones
_STEP_WORK = 8e8  # multiply-adds in one forward pass
_WINDOWS = (24, 128)  # the fewest and most in a step
_BYTES_A_VALUE = 18  # of a step's maps: each is kept for the backward pass, has a gradient, and leaves gaps in the heap
_FEWEST_WINDOWS = 4  # in a step under a tight budget, below which batch norm learns little
_BALANCE = 0.5
_JITTER = 0.1  # of each window's contrast and brightness, in standard deviations of the data


def _turned(sizes: Shape) -> Shape:
    """With y and x swapped."""
    return (*sizes[:-2], sizes[-1], sizes[-2])


class Group(NamedTuple):
    """Windows of one shape S, and the K labelled pixels in them."""

    pixels: torch.Tensor  # (scales * B, C, *(S + patch - 1))
    places: torch.Tensor  # (1 + rank, K, scales): each label's window and place in it, at each scale
    targets: torch.Tensor  # (K,)


class WindowBatches:
    """An endless, seeded stream of steps. Each is a list of groups, since strips lie both ways."""

    def __init__(
        self,
        data: LabelledImages,
        graph: Graph,
        preprocess: Preprocess,
        scales: Sequence[Shape],
        augment: str | bool,
        seed: int,
        transposes: bool = True,
        memory: float = math.inf,
    ):
        self._graph, self._straight = graph, tuple(range(data.rank))
        self._rng = np.random.default_rng(seed)
        self._sampler = PixelSampler(data, _BALANCE)
        self._images = Pyramid(data, scales, preprocess)
        self._targets = Windows([target[None] for target in data.targets], np.int16, reflect=False)
        self._axes, self._signs = symmetries(augment, data.rank, transposes)
        self.shares = self._sampler.shares
        anchors = self._sampler.random(256, self._rng)
        shapes = _SHAPES if data.rank == 2 else (*((1, *shape) for shape in _SHAPES), *_BLOCKS)
        shapes = shapes[:1] if why_unshareable(graph) else shapes
        most = {shape: memory / (self._bytes(shape) * len(scales)) for shape in shapes}  # windows that fit in memory
        if most[shapes[0]] < _FEWEST_WINDOWS:
            raise too_little("a training step", _FEWEST_WINDOWS * self._bytes(shapes[0]) * len(scales), memory)
        shapes = [shape for shape in shapes if most[shape] >= _WINDOWS[0]] or shapes[:1]
        self.shape = max(shapes, key=lambda shape: self._worth(anchors, shape) / self._work(shape))
        self.windows = int(
            min(np.clip(_STEP_WORK // self._work(self.shape) // len(scales), *_WINDOWS), most[self.shape])
        )

    def _dense(self, shape: Shape) -> tuple[Graph, list[Shape]]:
        """The graph for one window, and the size of each of its maps."""
        extra = minus(shape, (1,) * len(shape))
        dense = for_size(self._graph, plus(self._graph.patch, extra))
        return dense, [plus(node.size, extra) for node in dense.nodes]

    def _work(self, shape: Shape) -> int:
        return multiply_adds(*self._dense(shape))

    def _bytes(self, shape: Shape) -> int:
        dense, sizes = self._dense(shape)
        return _BYTES_A_VALUE * sum(
            node.channels * math.prod(size) for node, size in zip(dense.nodes, sizes, strict=True)
        )

    def _labels_held(self, anchors: np.ndarray, shape: Shape) -> np.ndarray:
        """(2, B): the labels in a window around each anchor, laid straight and turned."""
        signs, middle = np.ones((len(anchors), len(shape)), int), np.array(shape) // 2
        ways = self._straight, _turned(self._straight)
        windows = (self._targets.cut(anchors, signs * axes, signs, shape, middle) for axes in ways)
        return np.array([(window >= 0).reshape(len(anchors), -1).sum(1) for window in windows])

    def _worth(self, anchors: np.ndarray, shape: Shape) -> float:
        return float(np.mean(self._labels_held(anchors, shape).max(0) ** _WORTH_OF_NEIGHBOURS))

    def _group(self, anchors: np.ndarray, symmetry: np.ndarray, shape: Shape) -> Group:
        axes, signs, count = self._axes[symmetry], self._signs[symmetry], len(anchors)
        at = self._rng.integers(shape, size=(count, len(shape)))
        under = Region.of(shape).under_patches(self._graph.patch)
        targets = self._targets.cut(anchors, axes, signs, shape, at)[:, 0]
        window, *labelled = np.nonzero(targets >= 0)
        # At a coarser scale the window's pixels fall into fewer, which start at its corner.
        anchor = np.take_along_axis(anchors[:, 1:], axes, 1)
        first, pixel = anchor - signs * at, (anchor - signs * at)[window] + signs[window] * np.column_stack(labelled)
        levels, places = [], []
        for level, scale in enumerate(self._images.scales):
            steps = np.array(scale)[axes]
            corner = first // steps
            levels.append(
                self._images.cut(level, anchors, axes, signs, under.shape, abs(anchor // steps - corner) - under.start)
            )
            places.append([window + level * count, *abs(pixel // steps[window] - corner[window]).T])
        gain, shift = self._rng.normal(0, _JITTER, (2, count, 1, *[1] * len(shape))).astype(np.float32)
        jittered = torch.from_numpy(np.stack(levels) * np.exp(gain) + shift).flatten(0, 1)
        laid_out = jittered.contiguous(memory_format=CHANNELS_LAST[len(shape)])
        return Group(laid_out, torch.from_numpy(np.stack(places, -1)), torch.from_numpy(targets[targets >= 0]).long())

    def __iter__(self) -> Iterator[list[Group]]:
        while True:
            anchors = self._sampler.random(self.windows, self._rng)
            symmetry = self._rng.integers(len(self._axes), size=self.windows)
            turned = np.zeros(self.windows, bool)
            if self.shape != _turned(self.shape):
                turned = self._labels_held(anchors, self.shape).argmax(0) != (
                    self._axes[symmetry, -1] != self._straight[-1]
                )
            ways = ((~turned, self.shape), (turned, _turned(self.shape)))
            yield [self._group(anchors[way], symmetry[way], shape) for way, shape in ways if way.any()]
