"""Build a graph from traced tensors, turning any reshaping and slicing between layers into crops and selections."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchsweep.geometry import Shape, times
from patchsweep.graph.table import Node, Window

BATCH = 2  # two example patches show whether an operation mixes them
_REARRANGED = "reads a map whose pixels were flipped, transposed or reshaped"


class Unshareable(Exception):
    """Why the graph can't hold an operation, as the end of a sentence that starts with the layer's name."""


@dataclass(frozen=True)
class Traced:
    """A tensor of the example run, whose elements are those of a node's (BATCH, C, *S) result.

    Views are not interpreted. Each is applied to `order`, the flat position of every element; None means in order.
    The positions in a whole image would not fit in memory, so they have strides only, on the meta `device`.
    """

    node: int
    shape: Shape
    device: str
    order: Tensor | None = None

    def positions(self) -> Tensor:
        if self.order is not None:
            return self.order
        count = math.prod(self.shape) + 1  # a spare element marks the storage, so that a view can be told from a copy
        flat = torch.empty(count, dtype=torch.int64, device="meta") if self.device == "meta" else torch.arange(count)
        return flat[:-1].view(self.shape)

    def rearranged(self, order: Tensor) -> "Traced":
        return replace(self, shape=tuple(order.shape), order=order)

    def moved(self, source: int, destination: int) -> "Traced":
        same = source % len(self.shape) == destination % len(self.shape)
        return self if same else self.rearranged(self.positions().movedim(source, destination))

    def flattened(self) -> "Traced":
        if self.shape[:1] != (BATCH,):
            raise Unshareable("does not keep one row for each patch")
        return self.rearranged(self.positions().reshape(BATCH, -1))


class Builder:
    """The nodes so far. `layer` and `module` name the running module, and `is_training` is its mode."""

    def __init__(self, channels: int, patch: Shape, device: str) -> None:
        self.rank, self.device = len(patch), device
        self.layer, self.module, self.is_training = "the input", "", False
        self.nodes = [Node("input", self.layer, (), channels, patch, self.point())]

    def point(self, **window: Any) -> Window:
        return Window.of((1,) * self.rank, **window)

    def traced(self, node: int, shape: Shape) -> Traced:
        return Traced(node, shape, self.device)

    def add(self, op: str, *inputs: int, **fields: Any) -> int:
        """Append a node. Fields that are left out are those of a per-pixel operation on the first input."""
        first = self.nodes[inputs[0]]
        defaults: dict[str, Any] = {"channels": first.channels, "size": first.size, "window": self.point()}
        fields = defaults | fields
        fields["tensors"] = {key: value for key, value in fields.get("tensors", {}).items() if value is not None}
        self.nodes.append(Node(op, self.layer, inputs, **fields))
        return len(self.nodes) - 1

    def as_map(self, value: Traced) -> int:
        """A node whose result is `value`, taken as (BATCH, C, *S) or, with no spatial extent, as (BATCH, C)."""
        node = self.nodes[value.node]
        whole = (node.channels, *node.size)
        if value.order is None and value.shape[1:] == whole:
            return value.node
        if (strided := self._as_strided(value)) is not None:
            return strided
        if self.device == "meta":
            raise Unshareable(_REARRANGED)
        first, second = value.flattened().positions().numpy()
        if first.max() >= math.prod(whole) or not np.array_equal(first + math.prod(whole), second):
            raise Unshareable("mixes the patches of a batch")
        channel, *places = np.unravel_index(first.reshape(value.shape[1:] or 1), whole)
        if math.prod(value.shape[2:]) == 1:
            return self._as_vector(value.node, channel.ravel(), np.reshape(places, (self.rank, -1)))
        size = value.shape[2:]
        if len(size) == self.rank:
            offset = [place.flat[0] for place in places]
            stride = [max(np.ptp(place) // max(count - 1, 1), 1) for place, count in zip(places, size, strict=True)]
            grid = np.indices(size, sparse=True)
            regular = all((p == o + s * g).all() for p, o, s, g in zip(places, offset, stride, grid, strict=True))
            channel = channel.reshape(len(channel), -1)
            if regular and (channel == channel[:, :1]).all():
                return self.select(self.crop(value.node, size, offset=offset, stride=stride), channel[:, 0])
        raise Unshareable(_REARRANGED)

    def is_view(self, value: Traced) -> bool:
        node = self.nodes[value.node]
        return value.positions().untyped_storage().nbytes() == 8 * (BATCH * node.channels * math.prod(node.size) + 1)

    def is_whole(self, value: Traced) -> bool:
        """Whether `value` is its node's whole result, in order."""
        if value.order is None:
            return True
        in_order = self.is_view(value) and value.order.is_contiguous()
        return in_order and 8 * (value.order.numel() + 1) == value.order.untyped_storage().nbytes()

    def _as_strided(self, value: Traced) -> int | None:
        """The node for a view that steps evenly along each axis of its map, or stands still on it."""
        node, order = self.nodes[value.node], value.positions()
        whole = (BATCH, node.channels, *node.size)
        if len(value.shape) not in (2, len(whole)) or value.shape[0] != BATCH or not self.is_view(value):
            return None
        order = order[(..., *[None] * (len(whole) - order.ndim))]
        counts, starts = np.array(order.shape), np.unravel_index(int(order.storage_offset()), whole)
        steps, rests = np.divmod(order.stride(), [math.prod(whole[axis + 1 :]) for axis in range(len(whole))])
        if rests[counts > 1].any() or steps[0] != 1 or (starts + (counts - 1) * steps >= whole).any():
            return None
        moves = (steps > 0) & (counts > 1)
        size = tuple(np.where(moves, counts, 1)[2:].tolist())
        found = self.crop(value.node, size, offset=starts[2:], stride=np.where(moves, steps, 1)[2:])
        found = self.select(found, starts[1] + steps[1] * np.arange(counts[1]))
        if size == order.shape[2:]:
            return found
        return self.add("resize", found, size=tuple(order.shape[2:]), options={"mode": "nearest"})

    def merged(self, value: Traced, shape: Shape) -> int | None:
        """The node for a view with split channels, reshaped so that some of them join each axis as its fine steps."""
        node, order = self.nodes[value.node], value.positions()
        pixels, axes = math.prod(node.size), [*zip(order.shape[1:], order.stride()[1:], strict=True)]
        axes = [(count, stride) for count, stride in axes if count > 1]
        whole = [(count, math.prod(node.size[axis + 1 :])) for axis, count in enumerate(node.size)]
        if order.storage_offset() or min(node.size) == 1 or [axis for axis in axes if axis[1] < pixels] != whole:
            return None
        cuts = [0, *map(axes.index, whole), len(axes)]
        channels, *blocks = (axes[start + bool(n) : stop] for n, (start, stop) in enumerate(itertools.pairwise(cuts)))
        stride = tuple(math.prod(count for count, _ in block) for block in blocks)
        if shape[2:] != times(node.size, stride) or any(step % pixels for _, step in axes if step >= pixels):
            return None
        picks = [np.arange(count) * (step // pixels) for count, step in itertools.chain(*blocks, channels)]
        return self.shuffle(self.select(value.node, sum(np.ix_(*picks), np.zeros(1, int)).ravel()), stride)

    def shuffle(self, node: int, stride: Shape) -> int:
        source = self.nodes[node]
        channels, size = source.channels // math.prod(stride), times(source.size, stride)
        return (
            node
            if size == source.size
            else self.add("shuffle", node, channels=channels, size=size, window=self.point(stride=stride))
        )

    def _as_vector(self, node: int, channel: np.ndarray, places: np.ndarray) -> int:
        offset, size = places.min(1), tuple(map(int, np.ptp(places, axis=1) + 1))
        node = self.crop(node, size, offset=offset)
        channels = self.nodes[node].channels
        if math.prod(size) > 1:
            point = (1,) * self.rank
            node = self.add("unfold", node, channels=channels * math.prod(size), size=point, window=Window.of(size))
        return self.select(node, np.ravel_multi_index((channel, *(places - offset[:, None])), (channels, *size)))

    def crop(self, node: int, size: Shape, **window: Any) -> int:
        return node if size == self.nodes[node].size else self.add("crop", node, size=size, window=self.point(**window))

    def select(self, node: int, channels: np.ndarray) -> int:
        if np.array_equal(channels, np.arange(self.nodes[node].channels)):
            return node
        return self.add("select", node, channels=len(channels), options={"channels": channels.tolist()})

    def whole_map_order(self, value: Traced) -> Tensor | None:
        """If each row of a (BATCH, F) value holds all of its patch's map, the column of each element of the map."""
        node = self.nodes[value.node]
        count = node.channels * math.prod(node.size)
        if value.shape != (BATCH, count) or self.device == "meta":
            return None
        columns = value.positions()[0].argsort()
        return columns if value.positions()[:, columns].flatten().equal(torch.arange(BATCH * count)) else None
