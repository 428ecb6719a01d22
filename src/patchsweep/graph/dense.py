"""The dense rewrite: a patch network becomes one that answers for every patch of an image at once.

After strides that multiply to `step`, pixel `i` of the patch at `c` is pixel `c + i * step` of the dense map. So each
layer keeps its weights, loses its stride and has its dilation multiplied by `step`.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patchsweep.convolution import own_convolutions
from patchsweep.errors import ArgumentError, LayerError
from patchsweep.geometry import Region, Shape, per_axis, show_shape
from patchsweep.graph.capture import capture, if_obvious
from patchsweep.graph.operators import evaluate
from patchsweep.graph.reach import Reach
from patchsweep.graph.rules.registry import OWN_STATISTICS
from patchsweep.graph.sources import bind, follow_mode
from patchsweep.graph.table import Graph, Node, Window

_REASONS = {
    "pad": "pads inside the patch (by padding or ceil_mode), so its border depends on where the patch lies",
    **dict.fromkeys(("spread", "shuffle", "resize"), "upsamples inside the patch"),
    "statistics": OWN_STATISTICS,
}
_WINDOWED = ("conv", "max_pool", "sum_pool", "crop", "unfold")


def _needed_sizes(graph: Graph) -> list[Shape]:
    """How much of each node's map the output depends on. A stride often leaves the last pixels unread."""
    return [region.stop for region in Reach(graph).regions(Region.of((1,) * len(graph.patch)))]


def _refuse_placed(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op in _REASONS:
            is_summary = node.op == "resize" and math.prod(graph.nodes[node.inputs[0]].size) == 1
            reason = (
                "combines a summary of the whole patch with each of its pixels" if is_summary else _REASONS[node.op]
            )
            raise LayerError(f"{node.name} can't be shared: it {reason}")


def _common_step(node: Node, size: Shape, steps: list[Shape]) -> Shape:
    if any(count > 1 and len(set(axis)) > 1 for count, *axis in zip(size, *steps, strict=True)):
        strides = " and ".join(map(show_shape, steps))
        raise LayerError(f"{node.name} can't be shared: it joins maps that have different strides, {strides}")
    return steps[0]


def _on_grids(window: Window, step: np.ndarray, before: np.ndarray, after: np.ndarray) -> Window:
    """A window on a patch's map of this `step`, from a dense map with pixels `before` apart to one with `after`."""
    dilation = np.where(np.greater(window.kernel, 1), window.dilation * step // before, 1)
    stride = np.maximum(after // before, 1)
    return Window.of(window.kernel, stride=stride, dilation=dilation, offset=window.offset * step // before)


def rewrite(graph: Graph, stride: Sequence[int] | None = None) -> Graph:
    """Make a graph answer for patches that lie `stride` apart, by default 1. Stride 0 is one patch along that axis.

    A map keeps only the pixels that some patch reads: those `gcd(step, stride)` apart.
    """
    _refuse_placed(graph)
    ones = np.ones(len(graph.patch), int)
    apart, point = ones if stride is None else np.array(stride), Window.of(ones)
    nodes, numbers, steps, grids = [graph.nodes[0]], [0], [ones], [ones]
    for node, size in zip(graph.nodes[1:], _needed_sizes(graph)[1:], strict=True):
        step = np.multiply(_common_step(node, size, [tuple(steps[old]) for old in node.inputs]), node.window.stride)
        grid = np.where(np.equal(size, 1) & (apart > 0), apart, np.gcd(step, apart))
        size = tuple((np.subtract(size, 1) * step // grid + 1).tolist())
        inputs, window = [], point
        for old in node.inputs:
            inputs.append(numbers[old])
            thinned = _on_grids(node.window, steps[old], grids[old], grid)
            if node.op in _WINDOWED:
                window = thinned
            elif thinned != point:
                nodes.append(Node("crop", node.name, (numbers[old],), graph.nodes[old].channels, size, thinned))
                inputs[-1] = len(nodes) - 1
        nodes.append(replace(node, inputs=tuple(inputs), window=window, size=size))
        numbers.append(len(nodes) - 1)
        steps.append(step)
        grids.append(grid)
    return Graph(tuple(nodes), graph.patch)


def why_unshareable(graph: Graph) -> str:
    """The layer that keeps patches from sharing their work, and the reason; empty if there is none."""
    try:
        rewrite(graph)
    except LayerError as refusal:
        return str(refusal)
    return ""


def for_size(graph: Graph, size: Shape) -> Graph:
    """The graph for inputs of this size: dense only along the axes where they are larger than the patch."""
    return graph if size == graph.patch else rewrite(graph, np.greater(size, graph.patch).astype(int).tolist())


class DenseNetwork(nn.Module):
    """What `densify` returns. It holds the patch network as `net`, and no parameter of its own."""

    def __init__(self, net: nn.Module, patch: Any) -> None:
        super().__init__()
        graph = if_obvious(net, patch, functools.partial(capture, net))
        self.net, self.patch, self.training = net, patch, net.training
        self._graphs, self._sized = {}, dict[Any, Graph]()
        if graph:
            rewrite(graph)  # refuses now, and not at the first call
            self._graphs[graph.channels, graph.patch] = graph

    def forward(self, images: Tensor) -> Tensor:
        # The compiler would take the planning's NumPy for tensor work.
        plan = torch.compiler.disable(self._bound_graph) if torch.compiler.is_dynamo_compiling() else self._bound_graph
        graph = plan(tuple(map(int, images.shape)))
        with own_convolutions(images.device):
            maps = evaluate(graph, images)
        return maps.contiguous() if images.is_contiguous() else maps

    def _bound_graph(self, shape: Shape) -> Graph:
        if not 3 <= len(shape) <= 5:
            raise ArgumentError(f"images have shape {shape}, but (N, C, *S) with 1 to 3 spatial axes is needed")
        key = shape[1], per_axis("patch", self.patch, len(shape) - 2)
        if key not in self._graphs:
            self._graphs[key] = capture(self.net, *key)
        graph = self._graphs[key]
        if any(size < patch for size, patch in zip(shape[2:], graph.patch, strict=True)):
            given, patch = show_shape(shape[2:]), show_shape(graph.patch)
            raise ArgumentError(f"images of {given} are smaller than the {patch} patch; pad them, or use Sweeper")
        if (sized := (*key, *map(operator.gt, shape[2:], graph.patch))) not in self._sized:
            self._sized[sized] = for_size(graph, shape[2:])
        return _ready(self._sized[sized], self.net)


def _ready(graph: Graph, net: nn.Module) -> Graph:
    return follow_mode(bind(graph, net), net)


def run_dense(graph: Graph, net: nn.Module, images: Tensor) -> Tensor:
    """A captured network's output for every patch of (N, C, *S) images, with its parameters and its mode."""
    graph = _ready(for_size(graph, tuple(images.shape[2:])), net)
    with own_convolutions(images.device):
        return evaluate(graph, images)


def densify(net: nn.Module, patch: int | Sequence[int]) -> DenseNetwork:
    """Return a module that gives `net`'s output for every patch of its input: (N, C, *S) -> (N, F, *(S - patch + 1)).

    F is the size of `net`'s flattened output. The module shares `net`'s parameters and is differentiable. In eval mode
    its values and gradients equal the patches'; in train mode, batch statistics and dropout apply to the dense maps.
    A layer whose work patches can't share raises an error that names it.

    >>> net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    >>> image = torch.rand(1, 1, 9, 8)
    >>> dense = densify(net, patch=6)(image)
    >>> dense.shape, torch.allclose(dense[..., 3, 1], net(image[..., 3:9, 1:7]), atol=1e-6)
    (torch.Size([1, 2, 4, 3]), True)
    """
    return DenseNetwork(net, patch)
