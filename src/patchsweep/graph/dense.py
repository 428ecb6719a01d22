"""The dense rewrite: a patch network becomes one that answers for every patch of an image at once.

After strides that multiply to `step`, pixel `i` of the patch at `c` is pixel `c + i * step` of the dense map. So each
layer keeps its weights, loses its stride and has its dilation multiplied by `step`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from patchsweep.errors import ArgumentError, LayerError
from patchsweep.geometry import Shape, per_axis, show_shape, times
from patchsweep.graph.capture import capture, capture_if_obvious
from patchsweep.graph.operators import evaluate
from patchsweep.graph.rules import PADS
from patchsweep.graph.sources import bind, follow_mode
from patchsweep.graph.table import Graph, Node, Window


def _needed_sizes(graph: Graph) -> list[Shape]:
    """How much of each node's map the output depends on. A stride often leaves the last pixels unread."""
    sizes = [(1,) * len(graph.patch) for _ in graph.nodes]
    for number, node in reversed(list(enumerate(graph.nodes))):
        for source in node.inputs:
            sizes[source] = tuple(map(max, sizes[source], node.window.reads(sizes[number]).stop))
    return sizes


def _common_step(node: Node, size: Shape, steps: list[Shape]) -> Shape:
    if any(count > 1 and len(set(axis)) > 1 for count, *axis in zip(size, *steps, strict=True)):
        strides = " and ".join(map(show_shape, steps))
        raise LayerError(f"{node.name} can't be shared: it joins maps that have different strides, {strides}")
    return steps[0]


def rewrite(graph: Graph, axes: Sequence[bool] | None = None) -> Graph:
    """Make a graph dense along `axes`, by default all. Along the others it keeps its strides and takes one patch."""
    ones = (1,) * len(graph.patch)
    dense = np.ones(len(ones), bool) if axes is None else np.array(axes)
    sizes = _needed_sizes(graph)
    nodes, steps = [graph.nodes[0]], [ones]
    for node, size in zip(graph.nodes[1:], sizes[1:], strict=True):
        window = node.window
        if any(window.padding):
            raise LayerError(f"{node.name} can't be shared: it {PADS}")
        before = _common_step(node, size, [steps[source] for source in node.inputs])
        step = tuple(np.where(dense, times(before, window.stride), 1).tolist())
        window = Window.of(
            window.kernel,
            stride=np.where(dense, 1, window.stride).tolist(),
            dilation=[
                spread if taps > 1 else 1
                for spread, taps in zip(times(window.dilation, before), window.kernel, strict=True)
            ],
            offset=times(window.offset, before),
        )
        size = tuple((count - 1) * spread + 1 for count, spread in zip(size, step, strict=True))
        nodes.append(replace(node, window=window, size=size))
        steps.append(step)
    return Graph(tuple(nodes), graph.patch)


class DenseNetwork(nn.Module):
    """What `densify` returns. It holds the patch network as `net`, and no parameter of its own."""

    def __init__(self, net: nn.Module, patch: Any) -> None:
        super().__init__()
        graph = capture_if_obvious(net, patch)
        self.net, self.patch, self.training = net, patch, net.training
        self._graphs = {}
        if graph:
            rewrite(graph)  # refuses now, and not at the first call
            self._graphs[graph.channels, graph.patch] = graph

    def forward(self, images: Tensor) -> Tensor:
        shape = tuple(map(int, images.shape))
        if not 3 <= len(shape) <= 5:
            raise ArgumentError(f"images have shape {shape}, but (N, C, *S) with 1 to 3 spatial axes is needed")
        key = shape[1], per_axis("patch", self.patch, len(shape) - 2)
        if key not in self._graphs:
            self._graphs[key] = capture(self.net, *key)
        graph = self._graphs[key]
        if any(size < patch for size, patch in zip(shape[2:], graph.patch, strict=True)):
            given, patch = show_shape(shape[2:]), show_shape(graph.patch)
            raise ArgumentError(f"images of {given} are smaller than the {patch} patch; pad them, or use Sweeper")
        graph = rewrite(graph, [size > patch for size, patch in zip(shape[2:], graph.patch, strict=True)])
        return evaluate(follow_mode(bind(graph, self.net), self.net), images)


def densify(net: nn.Module, patch: int | Sequence[int]) -> DenseNetwork:
    """Return a module that gives `net`'s output for every patch of its input: (N, C, *S) -> (N, F, *(S - patch + 1)).

    F is the size of `net`'s flattened output. The module shares `net`'s parameters and is differentiable. In eval mode
    its values and gradients equal the patches'; in train mode, batch statistics and dropout apply to the dense maps.
    A layer whose work patches can't share raises an error that names it.

    >>> import torch
    >>> net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    >>> image = torch.rand(1, 1, 9, 8)
    >>> dense = densify(net, patch=6)(image)
    >>> dense.shape, torch.allclose(dense[..., 3, 1], net(image[..., 3:9, 1:7]), atol=1e-6)
    (torch.Size([1, 2, 4, 3]), True)
    """
    return DenseNetwork(net, patch)
