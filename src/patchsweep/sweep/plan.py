"""A plan for a sweep, which is data and reads no pixels."""

import math
from dataclasses import dataclass, field

import numpy as np

from patchsweep.geometry import Shape, show_shape, shrunk
from patchsweep.kernels.cost import Option
from patchsweep.kernels.fused import tile_counts
from patchsweep.memory import show_bytes
from patchsweep.sweep import cost
from patchsweep.sweep.card.cost import CardWork
from patchsweep.sweep.layout import Layout


@dataclass(frozen=True, eq=False)
class Plan:
    """How an output of `size` will be computed: tile by tile or, for `patches` separate ones, `batch` at a time."""

    size: Shape
    tile: Shape
    threads: int
    memory: int
    budget: int
    cycles: float
    layers: tuple[tuple[str, str], ...]  # a name and a method in words, for each step
    patches: int = 1
    batch: int = 1
    workers: int = 1  # tiles at a time: 1, or one for each thread
    work_saved: float = 1.0  # multiply-adds without tiles or sharing, over those of this plan with its halos
    unshared: str = ""  # the layer that keeps patches from sharing their work, and why
    notes: tuple[str, ...] = ()
    layout: Layout | None = field(default=None, repr=False)
    options: tuple[Option | None, ...] = field(default=(), repr=False)  # for each step that a kernel runs
    arena_bytes: int = 0
    scratch_bytes: int = 0
    pixel_cycles: float = 0.0  # outside the kernels, for each pixel of a tile's input
    cycles_unbounded: float = 0.0  # with the same tile and any amount of memory for the weights
    card: CardWork | None = field(default=None, repr=False)  # if it runs on one

    @property
    def team(self) -> int:
        """The threads that work on one tile."""
        return self.threads // self.workers

    @property
    def fits(self) -> bool:
        return self.memory <= self.budget and (not self.card or self.card.spare_bytes >= 0)

    @property
    def tiles(self) -> int:
        return math.prod(shrunk((self.patches, *self.size), (self.batch, *self.tile)))

    def outline(self) -> str:
        if self.patches > 1 or self.unshared:
            return f"patches in batches of {self.batch}, {self.workers} at a time"
        return f"output {show_shape(self.size)}: {self.tiles} x tile {show_shape(self.tile)}, {self.workers} at a time"

    def __str__(self) -> str:
        width = max((len(name) for name, _ in self.layers), default=0)
        layers = [f"  {name:{width}}  {how}" for name, how in self.layers]
        lines = [
            self.unshared,
            self.outline(),
            "on a GPU" if self.card else f"threads: {self.threads}",
            *layers,
            f"memory: {show_bytes(self.memory)}",
        ]
        return "\n".join(filter(None, (*lines, *self.notes)))

    def box_cycles(self, sizes: np.ndarray) -> np.ndarray:
        """Estimates for boxes of the output with these (N, rank) sizes, each swept on its own under this plan."""
        assert self.layout
        layout, pieces = self.layout, -(-sizes // self.tile)
        whole, sides = layout.graph.nodes[-1].size, sizes / pieces
        smallest = layout.smallest_regions

        def sides_of(node: int) -> np.ndarray:
            growth = np.divide(layout.graph.nodes[node].size, whole) if layout.graph.is_placed else 1
            return np.ceil((sides - 1) * growth + smallest[node].shape).T

        cycles = cost.set_up_cycles(len(layout.steps), self.threads) + self.pixel_cycles * sides_of(0).prod(0)
        for step, option in zip(layout.steps, self.options, strict=True):
            if step.layer and option:
                counts = tile_counts(step.layer, option.method.algorithm, (1, *sides_of(step.output)), np.minimum)
                cycles += np.maximum(math.prod(counts) * option.tile_cycles, option.weight_bytes * cost.STREAMING)
        return cycles * pieces.prod(1)
