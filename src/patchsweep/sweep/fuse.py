"""Group a dense graph's nodes into steps: fused layers for the kernels, views, and PyTorch's operators for the rest."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from patchsweep.geometry import Shape, times
from patchsweep.graph.table import Graph, Node
from patchsweep.kernels.layer import Finish, FusedLayer

_MOST_CELLS = 64  # a larger pooling window is left to PyTorch
_MOST_CELLS_BEFORE_CONV = 9  # overlapping tiles pool some pixels twice, which pays only for a small window
_MOST_GROUPS = 4
_LARGEST_HEAD = 1 << 16  # weights of a 1x1 convolution that stay in the cache from tile to tile
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

# PyTorch's activations as the kernels': a name, two parameters, and a scale and shift that come first.
_ACTIVATIONS: dict[str, Callable[..., tuple[Any, ...] | None]] = {
    **{name: lambda name=name: (name,) for name in ("tanh", "sigmoid", "silu", "mish", "softsign", "hardswish")},
    "relu": lambda: ("clamp", (0, math.inf)),
    "relu6": lambda: ("clamp", (0, 6)),
    "hardtanh": lambda min_val, max_val: ("clamp", (min_val, max_val)),
    "hardsigmoid": lambda: ("clamp", (0, 1), 1 / 6, 0.5),
    "clamp": lambda min, max: ("clamp", (-math.inf if min is None else min, math.inf if max is None else max)),
    "leaky_relu": lambda negative_slope: ("leaky", (negative_slope, 0)),
    "rrelu": lambda lower, upper: ("leaky", ((lower + upper) / 2, 0)),
    "abs": lambda: ("leaky", (-1, 0)),
    "elu": lambda alpha: ("elu", (alpha, 1)),
    "selu": lambda: ("elu", (_SELU_SCALE * _SELU_ALPHA, _SELU_SCALE)),
    "celu": lambda alpha: ("elu", (alpha, alpha), 1 / alpha) if alpha > 0 else None,
    "gelu": lambda approximate: ("gelu" if approximate == "none" else "tanh_gelu",),
    "softplus": lambda beta, threshold: ("softplus", (1 / beta, threshold), beta),
    "logsigmoid": lambda: ("softplus", (-1, math.inf), -1),
    "softmax": lambda: ("softmax", (1, 0)),
    "log_softmax": lambda: ("log_softmax", (1, 0)),
}


@dataclass(frozen=True)
class Step:
    """Computes node `output`'s map from the maps of `inputs`, by `layer` if there is one and else by `node` alone."""

    node: Node
    output: int
    inputs: tuple[int, ...]
    layer: FusedLayer | None = None

    @property
    def is_view(self) -> bool:
        return self.node.op == "crop"

    @property
    def is_torch(self) -> bool:
        return self.layer is None and self.node.op not in ("crop", "concat")


def _affine(node: Node) -> tuple[Any, Any] | None:
    """(scale, shift) if that is all that the node does in eval mode."""
    tensors = {key: tensor.double().numpy() for key, tensor in node.tensors.items()} if node.op != "conv" else {}
    if node.op == "dropout":
        return 1.0, 0.0
    if node.op == "batch_norm":
        scale = tensors.get("weight", 1.0) / np.sqrt(tensors["variance"] + node.options["eps"])
        return scale, tensors.get("bias", 0.0) - scale * tensors["mean"]
    if node.op != "arithmetic" or "constant" not in tensors:
        return None
    constant = tensors["constant"]
    match node.options["function"], node.options["reversed"]:
        case "add", _:
            return 1.0, constant
        case "mul", _:
            return constant, 0.0
        case "sub", reverse:
            return (-1.0, constant) if reverse else (1.0, -constant)
        case "div", False if constant.all():
            return 1 / constant, 0.0
    return None


def _as_finish(node: Node) -> Finish | None:
    """The node as per-pixel work that a kernel can do on a tile."""
    if affine := _affine(node):
        return Finish(node.channels, scale=affine[0], shift=affine[1])
    if node.op == "prelu":
        return Finish(node.channels, activation="leaky", parameters=(node.tensors["weight"].numpy(), 0))
    if node.op in ("elementwise", "channelwise") and node.options["function"] in _ACTIVATIONS:
        found = _ACTIVATIONS[node.options["function"]](**node.options["arguments"])
        return Finish(node.channels, *found) if found else None
    is_head = node.op == "conv" and node.options["groups"] == 1 and math.prod(node.window.kernel) == 1
    if is_head and node.tensors["weight"].numel() <= _LARGEST_HEAD:
        return Finish(node.channels, matrix=node.tensors["weight"].flatten(1).numpy(), shift=_bias(node))
    return None


def _never_decreases(finish: Finish) -> bool:
    rising = finish.activation in ("identity", "clamp", "tanh", "sigmoid") or (
        finish.activation in ("leaky", "elu") and np.all(np.greater(finish.parameters[0], 0))
    )
    return bool(rising and finish.matrix is None and np.all(np.greater(finish.scale, 0)))


def _extend(finishes: list[Finish], finish: Finish) -> None:
    last = finishes[-1]
    if finish.matrix is None and last.activation == "identity":
        scale, shift = last.scale * finish.scale, last.shift * finish.scale + finish.shift
        finishes[-1] = replace(finish, matrix=last.matrix, scale=scale, shift=shift)
    elif (
        finish.matrix is not None
        or finish.activation != "identity"
        or np.any(finish.scale != 1)
        or np.any(finish.shift)
    ):
        finishes.append(finish)


def _is_depthwise(node: Node) -> bool:
    return node.options["groups"] == node.channels > 1 and node.tensors["weight"].shape[1] == 1


def _weight(node: Node) -> np.ndarray:
    """A few groups run as one convolution with zeros between them: transforms save more than the zeros cost."""
    weight, groups = node.tensors["weight"], node.options["groups"]
    if groups == 1 or _is_depthwise(node):
        return weight.numpy()
    return torch.block_diag(*weight.flatten(1).chunk(groups)).view(node.channels, -1, *weight.shape[2:]).numpy()


def _bias(node: Node) -> np.ndarray:
    return node.tensors.get("bias", torch.zeros(1)).numpy()


def _cells(node: Node) -> list[Shape]:
    """The offsets in a pooling node's window; none for any other node."""
    if node.op not in ("max_pool", "sum_pool"):
        return []
    return [times(cell, node.window.dilation) for cell in itertools.product(*map(range, node.window.kernel))]


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.nodes, self.consumers = graph.nodes, graph.consumers()
        # For each node: whether a NaN in it is in all of a pixel's channels.
        self.is_mixed = [False]
        for node in graph.nodes[1:]:
            keeps_mix = node.op in ("max_pool", "sum_pool") or _as_finish(node) is not None
            self.is_mixed.append(
                node.options.get("groups") == 1 or (self.is_mixed[node.inputs[0]] and (keeps_mix or node.op == "conv"))
            )
        self.taken: set[int] = set()  # done by an earlier step
        self.hoisted: set[int] = set()  # done before the max pooling that they follow

    def is_kernel_conv(self, number: int) -> bool:
        node = self.nodes[number]
        if node.op != "conv":
            return False
        # The zeros between groups would carry a NaN from one group to the others, unless they all have it.
        few_groups = node.options["groups"] <= _MOST_GROUPS and self.is_mixed[node.inputs[0]]
        return node.options["groups"] == 1 or few_groups or _is_depthwise(node)

    def following(self, number: int) -> int | None:
        """The only node that reads this one, if it reads nothing else."""
        readers = self.consumers[number]
        return readers[0] if len(readers) == 1 and len(self.nodes[readers[0]].inputs) == 1 else None

    def per_pixel(self, number: int) -> Iterator[tuple[int, Finish]]:
        """The unbranched run of per-pixel nodes after this one."""
        while (after := self.following(number)) is not None and (finish := _as_finish(self.nodes[after])):
            yield (number := after), finish

    def past_hoisted(self, number: int) -> int:
        while (after := self.following(number)) in self.hoisted:
            number = after
        return number

    def start_layer(self, number: int) -> tuple[FusedLayer, Node, int] | None:
        """A layer that starts at this node, the node that names it, and the last node that it holds so far."""
        node = self.nodes[number]
        channels, ones, cells = self.nodes[node.inputs[0]].channels, (1,) * len(node.size), _cells(node)
        layer = FusedLayer(channels, ones, [Finish(channels, scale=node.options.get("scale", 1.0))], window=cells)
        if 0 < len(cells) <= _MOST_CELLS:
            layer.pool = node.op.removesuffix("_pool")
            number = self.past_hoisted(number)
            after = self.following(number)
            if after is None or len(cells) > _MOST_CELLS_BEFORE_CONV or not self.is_kernel_conv(after):
                return layer, node, number
            self.taken.add(after)
            number, node = after, self.nodes[after]
        if self.is_kernel_conv(number):
            layer.weight, layer.dilation = _weight(node), node.window.dilation
            layer.finishes = [Finish(node.channels, scale=layer.finishes[0].scale, shift=_bias(node))]
        elif finish := _as_finish(node):
            layer.finishes = [finish]
        else:
            return None
        return layer, node, number

    def grow(self, layer: FusedLayer, number: int) -> int:
        """Add the per-pixel work that follows, and return the last node that the layer then holds."""
        for later, finish in self.per_pixel(number):
            _extend(layer.finishes, finish)
            self.taken.add(later)
            number = later
        after = self.following(number)
        # A rising function commutes with a maximum. Doing it first lets the pooling join the next convolution.
        if after is not None and self.nodes[after].op == "max_pool" and len(_cells(self.nodes[after])) <= _MOST_CELLS:
            for later, finish in itertools.takewhile(lambda pair: _never_decreases(pair[1]), self.per_pixel(after)):
                _extend(layer.finishes, finish)
                self.hoisted.add(later)
        return number


def fuse(graph: Graph, kernels: bool = True) -> list[Step]:
    """The steps that run a dense graph of float32 tensors. Without `kernels`, all are PyTorch's."""
    fuser, steps = _Fuser(graph), []
    for number, node in enumerate(graph.nodes[1:], 1):
        if number in fuser.taken or number in fuser.hoisted:
            continue
        if kernels and (started := fuser.start_layer(number)):
            layer, named, last = started
            steps.append(Step(named, fuser.grow(layer, last), node.inputs, layer))
        else:
            steps.append(Step(node, number, node.inputs))
    return steps
