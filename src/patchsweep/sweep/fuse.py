"""Group a graph's nodes into steps: fused layers for the kernels, and PyTorch's operators for the rest.

Crops, padding, nearest upsampling, small poolings and concatenation usually get no step and no map of their own. The
next layer reads through them as it gathers its tiles.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch

from patchsweep.graph.operators import RESIZE_TAPS
from patchsweep.graph.sensitivity import Sensitivity
from patchsweep.graph.table import Graph, Node, Window
from patchsweep.kernels.fused import Finish, FusedLayer
from patchsweep.kernels.moves import Part
from patchsweep.kernels.vector import LANES
from patchsweep.sweep.finishes import as_finish, bias_of, extend, never_decreases

_MOST_CELLS = 64  # a larger pooling window is left to PyTorch
_MOST_CELLS_BEFORE_CONV = 9  # overlapping tiles pool some pixels twice, which pays only for a small window
_MOST_GROUPS = 4
POOLS = ("max_pool", "sum_pool")


@dataclass(frozen=True)
class Read:
    """The stored map of `node`, seen through later nodes that are not stored."""

    node: int
    part: Part
    through: tuple[int, ...] = ()
    is_plain: bool = True  # a strided slice of the map
    first_channel: int = 0

    def then(self, number: int, is_plain: bool = False, **changes: object) -> "Read":
        part = replace(self.part, **changes)  # type: ignore[arg-type]
        return replace(self, part=part, through=(*self.through, number), is_plain=self.is_plain and is_plain)


@dataclass(frozen=True)
class Step:
    """Computes the map of node `output` by sliding `window` over `reads`. `node` names it."""

    kind: Literal["kernel", "resize", "sums", "copy", "torch"]
    node: Node
    output: int
    reads: tuple[Read, ...]
    window: Window
    layer: FusedLayer | None = None


def spacing(window: Window) -> list[int]:
    """How far apart the pixels lie that a window ever reads."""
    axes = zip(window.kernel, window.stride, window.dilation, strict=True)
    return [math.gcd(stride, dilation * (taps > 1)) for taps, stride, dilation in axes]


def _is_depthwise(node: Node) -> bool:
    return node.options["groups"] == node.channels > 1 and node.tensors["weight"].shape[1] == 1


def _weight(node: Node) -> np.ndarray:
    """A few groups run as one convolution with zeros between them: transforms save more than the zeros cost."""
    weight, groups = node.tensors["weight"], node.options["groups"]
    if groups > 1 and not _is_depthwise(node):
        weight = torch.block_diag(*weight.flatten(1).chunk(groups)).view(node.channels, -1, *weight.shape[2:])
    return weight.numpy()[:, :, None]


def _is_small_pool(node: Node) -> bool:
    return node.op in POOLS and math.prod(node.window.kernel) <= _MOST_CELLS


class _Fuser:
    def __init__(self, graph: Graph, kernels: bool, sensitivities: Mapping[int, Sensitivity]) -> None:
        self.nodes, self.consumers, self.kernels = graph.nodes, graph.consumers(), kernels
        self.is_placed, self.sensitivities = graph.is_placed, sensitivities
        self.point = Window.of((1,) * len(graph.patch))
        # For each node: whether a NaN in it is in all of a pixel's channels.
        self.is_mixed = [False]
        for node in graph.nodes[1:]:
            is_dense = node.op == "conv" and node.options["groups"] == 1
            keeps_mix = len(node.inputs) == 1 and node.op != "unfold"
            self.is_mixed.append(is_dense or (keeps_mix and self.is_mixed[node.inputs[0]]))
        self.steps: list[Step] = []
        self.reads = {0: [Read(0, Part(graph.channels))]}  # how to read each node so far, part by part
        self.taken: set[int] = set()  # done by an earlier step
        self.hoisted: set[int] = set()  # done before the max pooling that they follow

    def emit(self, step: Step) -> None:
        self.steps.append(step)
        self.reads[step.output] = [Read(step.output, Part(self.nodes[step.output].channels))]

    def emit_layer(self, number: int, output: int, reads: list[Read], finishes: list[Finish]) -> None:
        node, later = self.nodes[number], self.sensitivities.get(number, Sensitivity())
        is_conv = node.op == "conv"
        window = node.window if is_conv else self.point
        stride, dilation = (
            np.floor_divide(sizes, spacing(window)).clip(1) for sizes in (window.stride, window.dilation)
        )
        parts, weight = [read.part for read in reads], _weight(node) if is_conv else None
        sliding = (1, *stride.tolist()), (1, *dilation.tolist())
        layer = FusedLayer(parts, *sliding, finishes, weight, later.bounded, later.normalised)
        self.emit(Step("kernel", node, output, tuple(reads), window, layer))

    def stored(self, number: int) -> list[Read]:
        self.emit_layer(number, number, self.reads[number], [Finish(self.nodes[number].channels)])
        return self.reads[number]

    def plain(self, number: int) -> Read:
        reads = self.reads[number]
        return reads[0] if len(reads) == 1 and reads[0].is_plain else self.stored(number)[0]

    def single(self, number: int) -> Read:
        return (self.reads[number] if len(self.reads[number]) == 1 else self.stored(number))[0]

    def combined(self, node: Node) -> list[Read]:
        """The parts that give arithmetic on two maps."""
        reads, last = self.reads[node.inputs[0]], node.inputs[1]
        first = reads if reads[-1].part.combine else [self.single(node.inputs[0])]
        return [*first, replace(read := self.single(last), part=replace(read.part, combine=node.options["function"]))]

    def feeds_arithmetic(self, number: int) -> bool:
        """Whether this is arithmetic on two maps that only the first operand of the next such node reads."""
        readers = self.consumers[number]
        pair = (self.nodes[each] for each in (number, *readers))
        are_sums = all(node.op == "arithmetic" and len(node.inputs) == 2 for node in pair)
        return are_sums and len(readers) == 1 and self.nodes[readers[0]].inputs[0] == number

    def read_through(self, number: int) -> list[Read] | None:
        """How to read this node without storing it, if there is a way."""
        node = self.nodes[number]
        source, reads = node.inputs[0], self.reads[node.inputs[0]]
        if node.op == "crop" or number in self.hoisted:
            return [read.then(number, is_plain=True) for read in reads]
        if node.op == "select" and (steps := set(np.diff(node.options["channels"]).tolist())) in ({0}, {1}, set()):
            read = self.single(source)
            first = node.options["channels"][0] * (not read.part.is_repeated)
            is_repeated = read.part.is_repeated or 0 in steps
            picked = read.then(number, not is_repeated, channels=node.channels, is_repeated=is_repeated)
            return [replace(picked, first_channel=read.first_channel + first)]
        if self.kernels and self.feeds_arithmetic(number):
            return self.combined(node)
        if node.op == "shuffle":
            return [self.plain(source).then(number, channels=node.channels)]
        if node.op == "spread" or (node.op == "pad" and node.options["mode"] == "constant"):
            fill = node.options.get("value", 0.0)
            reads = reads if all(read.part.fill in (None, fill) for read in reads) else self.stored(source)
            return [read.then(number, fill=fill) for read in reads]
        if node.op == "pad" or (node.op == "resize" and RESIZE_TAPS[node.options["mode"]] == 1):
            return [read.then(number) for read in reads]
        if self.kernels and _is_small_pool(node):
            pooling = {"cells": math.prod(node.window.kernel), "scale": node.options.get("scale", 1.0)}
            return [self.plain(source).then(number, pool=node.op.removesuffix("_pool"), **pooling)]
        if self.kernels and node.op == "concat":
            joined = [read for source in node.inputs for read in self.reads[source]]
            return None if any(read.part.channels % LANES for read in joined[:-1]) else joined
        return None

    def is_kernel_conv(self, node: Node) -> bool:
        if node.op != "conv":
            return False
        # The zeros between groups would carry a NaN from one group to the others, unless they all have it.
        few_groups = node.options["groups"] <= _MOST_GROUPS and self.is_mixed[node.inputs[0]]
        return node.options["groups"] == 1 or few_groups or _is_depthwise(node)

    def start_layer(self, node: Node) -> tuple[list[Read], Finish] | None:
        """What a fused layer that starts at this node reads, and its first per-pixel work."""
        reads = self.reads[node.inputs[0]]
        if self.is_kernel_conv(node):
            pools_twice = (
                math.prod(node.window.kernel) > 1 and max(r.part.cells for r in reads) > _MOST_CELLS_BEFORE_CONV
            )
            return self.stored(node.inputs[0]) if pools_twice else reads, Finish(node.channels, shift=bias_of(node))
        if node.op == "arithmetic" and len(node.inputs) == 2:
            return self.combined(node), Finish(node.channels)
        return (reads, finish) if (finish := as_finish(node)) else None

    def sums_a_whole_map(self, node: Node) -> bool:
        """In a dense graph a node of size 1 still has an output for each pixel. A graph with borders is not dense."""
        is_one_sum = node.op in ("statistics", "sum_pool") and max(*node.size, *node.window.dilation) == 1
        return is_one_sum and self.is_placed

    def following(self, number: int) -> int | None:
        """The only node that reads this one, if it reads nothing else."""
        readers = self.consumers[number]
        return readers[0] if len(readers) == 1 and len(self.nodes[readers[0]].inputs) == 1 else None

    def per_pixel(self, number: int) -> Iterator[tuple[int, Finish]]:
        """The unbranched run of per-pixel nodes after this one."""
        while (after := self.following(number)) is not None and (finish := as_finish(self.nodes[after])):
            yield (number := after), finish

    def grow(self, finishes: list[Finish], number: int) -> int:
        """Add the per-pixel work that follows, and return the last node that the layer then holds."""
        for later, finish in self.per_pixel(number):
            extend(finishes, finish)
            self.taken.add(later)
            number = later
        after = self.following(number)
        # A rising function commutes with a maximum. Doing it first lets the pooling join the next convolution.
        if after is not None and self.nodes[after].op == "max_pool" and _is_small_pool(self.nodes[after]):
            for later, finish in itertools.takewhile(lambda pair: never_decreases(pair[1]), self.per_pixel(after)):
                extend(finishes, finish)
                self.hoisted.add(later)
        return number

    def add(self, number: int) -> None:
        node = self.nodes[number]
        if reads := self.read_through(number):
            self.reads[number] = reads
            if len(self.consumers[number]) > 1 and any(read.part.cells > _MOST_CELLS_BEFORE_CONV for read in reads):
                self.stored(number)
        elif self.kernels and (started := self.start_layer(node)):
            finishes = [started[1]]
            self.emit_layer(number, self.grow(finishes, number), started[0], finishes)
        elif node.op == "resize":
            self.emit(Step("resize", node, number, (self.plain(node.inputs[0]),), self.point))
        elif self.kernels and self.sums_a_whole_map(node):
            self.emit(Step("sums", node, number, (self.plain(node.inputs[0]),), node.window))
        else:
            kind: Literal["copy", "torch"] = "copy" if node.op == "concat" else "torch"
            self.emit(Step(kind, node, number, tuple(map(self.plain, node.inputs)), node.window))


def fuse(graph: Graph, kernels: bool, sensitivities: Mapping[int, Sensitivity]) -> tuple[list[Step], Read]:
    """The steps that run a graph of float32 tensors, and its result. Without `kernels`, PyTorch does the arithmetic."""
    fuser = _Fuser(graph, kernels, sensitivities)
    for number in range(1, len(graph.nodes)):
        if number not in fuser.taken:
            fuser.add(number)
    result = fuser.plain(len(graph.nodes) - 1)
    return fuser.steps, result
