"""The layer graph: a table of nodes in running order, from the input to the output."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from patchsweep import forks
from patchsweep.geometry import Region, Shape, times

MOST_VALUES = 1 << 28  # in one patch, and in all of its maps together if a model file is to hold them

# What these operations give at a pixel depends on where the pixel lies in its map. They read their input whole.
PLACED = ("pad", "spread", "shuffle", "resize")


@dataclass(frozen=True)
class Window:
    """Output `i` reads the inputs at `offset + i * stride + j * dilation`, for `j` below `kernel`.

    A "pad" node has the pixels that it puts in front as its `padding`. "spread" and "shuffle" enlarge by `stride`.
    """

    kernel: Shape
    stride: Shape
    dilation: Shape
    offset: Shape
    padding: Shape

    @classmethod
    def of(cls, kernel: Any, **others: Any) -> Self:
        ones, zeros = (1,) * len(kernel), (0,) * len(kernel)
        given = {"kernel": kernel, "stride": ones, "dilation": ones, "offset": zeros, "padding": zeros} | others
        return cls(**{name: tuple(map(int, sizes)) for name, sizes in given.items()})

    def reads(self, size: Shape) -> Region:
        """The inputs that the first `size` outputs depend on."""
        axes = zip(size, self.stride, self.kernel, self.dilation, strict=True)
        span = [(count - 1) * stride + (kernel - 1) * dilation + 1 for count, stride, kernel, dilation in axes]
        return Region.of(span, self.offset)

    def under(self, outputs: Region) -> Region:
        """The inputs that these outputs depend on."""
        return self.reads(outputs.shape).relative_to([-start for start in times(outputs.start, self.stride)])


@dataclass(frozen=True)
class Node:
    """One operation. `channels` and `size` are those of its result for one input of the graph's `patch`."""

    op: str
    name: str  # the layer of the user's network that it came from
    inputs: tuple[int, ...]
    channels: int
    size: Shape
    window: Window
    options: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)  # Sources after capture, tensors once bound
    output_of: tuple[str, ...] = ()  # the paths of the modules that return this result


@dataclass(frozen=True)
class Graph:
    """Node 0 is the input and the last node is the output, which in a patch network has size 1 on every axis.

    The graph of an image-to-image network is for one size of image, which is its `patch`. If it has a `unit`, it can
    be grown to any size that differs from that by whole units.
    """

    nodes: tuple[Node, ...]
    patch: Shape
    unit: Shape = ()

    @property
    def channels(self) -> int:
        return self.nodes[0].channels

    @property
    def features(self) -> int:
        return self.nodes[-1].channels

    @forks.cached_property
    def is_placed(self) -> bool:
        """Whether it has borders of its own, so that what a region needs depends on where the region lies."""
        return any(node.op in PLACED for node in self.nodes)

    def consumers(self) -> list[list[int]]:
        """For each node, the nodes that read it, in order."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for number, node in enumerate(self.nodes):
            for source in node.inputs:
                readers[source].append(number)
        return readers

    def ending_at(self, output: int) -> "Graph":
        """Keep only what node `output` depends on."""
        kept = {0, output}
        for number in range(output, 0, -1):
            if number in kept:
                kept.update(self.nodes[number].inputs)
        renumbered = {old: new for new, old in enumerate(sorted(kept))}
        nodes = [self.nodes[old] for old in renumbered]
        return replace(self, nodes=tuple(replace(n, inputs=tuple(renumbered[old] for old in n.inputs)) for n in nodes))

    def followed_by(self, other: "Graph", source: int | None = None) -> "Graph":
        """Feed a node, by default the last, to another graph."""
        source = len(self.nodes) - 1 if source is None else source
        shift = len(self.nodes) - 1
        later = (replace(n, inputs=tuple(old + shift if old else source for old in n.inputs)) for n in other.nodes[1:])
        return replace(self, nodes=(*self.nodes, *later))

    def map_tensors(self, change: Callable[[Any], Any]) -> "Graph":
        nodes = (replace(n, tensors={key: change(value) for key, value in n.tensors.items()}) for n in self.nodes)
        return replace(self, nodes=tuple(nodes))

    def with_node(self, op: str, *inputs: int, **fields: Any) -> "Graph":
        """Append a node, by default on the last. Fields that are left out are those of a per-pixel operation."""
        inputs = inputs or (len(self.nodes) - 1,)
        first = self.nodes[inputs[0]]
        node = Node(op, first.name, inputs, first.channels, first.size, Window.of((1,) * len(first.size)))
        return replace(self, nodes=(*self.nodes, replace(node, **fields)))
