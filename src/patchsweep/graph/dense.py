"""The dense rewrite: a patch network becomes one that answers for every patch of an image at once.

After strides that multiply to `step`, pixel `i` of the patch at `c` is pixel `c + i * step` of the dense map. So each
layer keeps its weights, loses its stride and has its dilation multiplied by `step`.
"""

import contextlib
import functools
import math
import operator
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patchsweep.convolution import own_convolutions
from patchsweep.errors import ArgumentError, LayerError, notify
from patchsweep.geometry import Region, Shape, minus, per_axis, show_shape
from patchsweep.graph.capture import capture, capture_call, if_obvious
from patchsweep.graph.following import fingerprint, is_transformed, outside_transforms
from patchsweep.graph.operators import evaluate
from patchsweep.graph.reach import Reach
from patchsweep.graph.rules.registry import OWN_STATISTICS
from patchsweep.graph.sensitivity import Sensitivity, sensitivities
from patchsweep.graph.sources import bind, follow_mode, tensors_in
from patchsweep.graph.table import Graph, Node, Window
from patchsweep.memory import DEFAULT_MEMORY, remembered, show_bytes

_REASONS = {
    "pad": "pads inside the patch (by padding or ceil_mode), so its border depends on where the patch lies",
    **dict.fromkeys(("spread", "shuffle", "resize"), "upsamples inside the patch"),
    "statistics": OWN_STATISTICS,
}
_WINDOWED = ("conv", "max_pool", "sum_pool", "crop", "unfold")
_MOST_GRAPHS = 8  # a network that keeps changing must not pile them up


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


def _run(graph: Graph, images: Tensor) -> Tensor:
    """Evaluate a bound graph with its large convolutions on the kernels."""
    found: list[dict[int, Sensitivity]] = []  # at the first such convolution, if there is one

    def later_gain(weight: Tensor) -> float:
        found[:] = found or [sensitivities(graph)]
        own = (each.worst for number, each in found[0].items() if graph.nodes[number].tensors["weight"] is weight)
        return max(own, default=0.0)

    with own_convolutions(images.device, later_gain):
        return evaluate(graph, images)


def run_dense(graph: Graph, net: nn.Module, images: Tensor) -> Tensor:
    """A captured network's output for every patch of (N, C, *S) images, with its parameters and its mode."""
    return _run(follow_mode(bind(for_size(graph, tuple(images.shape[2:])), net), net), images)


def _patch_by_patch(net: nn.Module, images: Tensor, patch: Shape) -> Tensor:
    """The network's own forward on one batch of all the patches."""
    for axis, size in enumerate(patch, 2):
        images = images.unfold(axis, size, 1)
    patches = images.movedim(1, len(patch) + 1).clone(memory_format=torch.contiguous_format)
    rows = tensors_in(net(patches.flatten(0, len(patch))))[0]
    return rows.reshape(*patches.shape[: len(patch) + 1], -1).movedim(-1, 1)


def _allow_patches(graph: Graph, shape: Shape, reason: str) -> None:
    """Say why the patches of (N, C, *S) images run one by one, or refuse if their maps would not fit."""
    patches = shape[0] * math.prod(extra + 1 for extra in minus(shape[2:], graph.patch))
    needed = 4 * patches * sum(node.channels * math.prod(node.size) for node in graph.nodes)
    if needed > DEFAULT_MEMORY:
        raise LayerError(f"{reason}; and {patches:,} separate patches would need about {show_bytes(needed)}")
    notify(f"{reason}; so densify runs each patch on its own, which is far slower")


class DenseNetwork(nn.Module):
    """What `densify` returns. It holds the patch network as `net`, and no parameter of its own."""

    def __init__(self, net: nn.Module, patch: Any) -> None:
        super().__init__()
        graph = if_obvious(net, patch, functools.partial(capture, net))
        self.net, self.patch, self.training = net, patch, net.training
        self._graphs: dict[Hashable, Graph] = {}  # of a network that has a fingerprint
        if graph:
            rewrite(graph)  # refuses now, and not at the first call

    def forward(self, images: Tensor) -> Tensor:
        # The compiler would take the planning's NumPy for tensor work.
        plan = torch.compiler.disable(self._bound_graph) if torch.compiler.is_dynamo_compiling() else self._bound_graph
        graph, patch = plan(images.shape)
        maps = _run(graph, images) if graph else _patch_by_patch(self.net, images, patch)
        return maps.contiguous() if images.is_contiguous() else maps

    def _bound_graph(self, sizes: Sequence[int]) -> tuple[Graph | None, Shape]:
        """The dense graph for images of this shape, or None if only the network's forward will do; and the patch."""
        is_aside = is_transformed()
        with warnings.catch_warnings(action="ignore") if is_aside else contextlib.nullcontext():
            shape = tuple(map(int, sizes))  # which a trace warns of
        if not 3 <= len(shape) <= 5:
            raise ArgumentError(f"images have shape {shape}, but (N, C, *S) with 1 to 3 spatial axes is needed")
        patch = per_axis("patch", self.patch, len(shape) - 2)
        if min(minus(shape[2:], patch)) < 0:
            given, wanted = show_shape(shape[2:]), show_shape(patch)
            raise ArgumentError(f"images of {given} are smaller than the {wanted} patch; pad them, or use Sweeper")
        find = functools.partial(self._present_graph, shape, patch, is_aside, torch.is_grad_enabled())
        graph, is_in_eval_mode = outside_transforms(self.net, find) if is_aside else find()
        graph = graph and bind(graph, self.net)
        return follow_mode(graph, self.net) if graph and is_in_eval_mode else graph, patch

    def _present_graph(self, shape: Shape, patch: Shape, is_aside: bool, gradients: bool) -> tuple[Graph | None, bool]:
        """The dense graph of the network as it is now, and whether it is for eval mode and not for the present one."""
        net, channels, size = self.net, shape[1], shape[2:]
        if known := fingerprint(net):
            key = known, channels, patch, *map(operator.gt, size, patch)
            graph = remembered(self._graphs, _MOST_GRAPHS, key, lambda: for_size(capture(net, channels, patch), size))
            return graph, True
        graph, reason = capture_call(net, channels, patch, follows_members=is_aside, gradients=gradients)
        if reason:
            _allow_patches(graph, shape, reason)
        return None if reason else for_size(graph, size), False


def densify(net: nn.Module, patch: int | Sequence[int]) -> DenseNetwork:
    """Return a module that gives `net`'s output for every patch of its input: (N, C, *S) -> (N, F, *(S - patch + 1)).

    F is the size of `net`'s flattened output. The module shares `net`'s parameters, follows later changes to `net`, and
    is differentiable. In eval mode its values and gradients equal the patches'; in train mode, batch statistics and
    dropout apply to the dense maps. A layer whose work patches can't share raises an error that names it.

    >>> net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    >>> image = torch.rand(1, 1, 9, 8)
    >>> dense = densify(net, patch=6)(image)
    >>> dense.shape, torch.allclose(dense[..., 3, 1], net(image[..., 3:9, 1:7]), atol=1e-6)
    (torch.Size([1, 2, 4, 3]), True)
    """
    return DenseNetwork(net, patch)
