"""What each operation of the graph computes, on PyTorch's tensors."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from patchsweep.geometry import Region, Shape, every, minus, plus, times
from patchsweep.graph.table import PLACED, Graph, Node
from patchsweep.kernels.codelet import any_is_loaded
from patchsweep.pooling.layers import max_pool

_WORTH_LOADING = 1 << 22
# Functions of one value, with their arguments after the first and those arguments' defaults.
ELEMENTWISE: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("relu", "relu6", "silu", "mish", "selu", "hardswish", "hardsigmoid", "logsigmoid")},
    **{name: {} for name in ("tanh", "sigmoid", "softsign", "tanhshrink", "detach", "ones_like")},
    **{name: {} for name in ("abs", "neg", "exp", "log", "log1p", "sqrt", "rsqrt", "square", "sin", "cos", "erf")},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "celu": {"alpha": 1.0},
    "gelu": {"approximate": "none"},
    "softplus": {"beta": 1.0, "threshold": 20.0},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
    "hardshrink": {"lambd": 0.5},
    "softshrink": {"lambd": 0.5},
    "threshold": {"threshold": None, "value": None},
    "rrelu": {"lower": 1 / 8, "upper": 1 / 3},
    "clamp": {"min": None, "max": None},
    "pow": {"exponent": None},
}
# Functions of one pixel's channels.
CHANNELWISE: dict[str, Callable[..., Tensor]] = {
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "softmin": lambda x: functional.softmin(x, 1),
    "normalize": lambda x, p, eps: functional.normalize(x, p, 1, eps),
    "local_response_norm": functional.local_response_norm,
    "layer_norm": lambda x, eps: functional.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=eps).movedim(-1, 1),
}
ARITHMETIC: dict[str, Callable[[Any, Any], Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}  # by rank
# The inputs that an output reads along each axis, for each way of resizing.
RESIZE_TAPS = {"nearest": 1, "nearest-exact": 1, "linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like).reshape(-1, *[1] * (like.ndim - 2))


def _output_size(node: Node, x: Tensor) -> Shape:
    span = node.window.reads((1,) * len(node.size)).shape
    return tuple(extra // step + 1 for extra, step in zip(minus(x.shape[2:], span), node.window.stride, strict=True))


def _cut(x: Tensor, *slices: slice) -> Tensor:
    """A slice's gradient is row-major. With the channels moved last, it keeps a channels-last map's layout."""
    if x.requires_grad and x.stride(1) == 1:
        return x.movedim(1, -1)[:, *slices].movedim(-1, 1)
    return x[:, :, *slices]


def shifted(node: Node, x: Tensor) -> list[Tensor]:
    """One view of `x` for each cell of the node's window."""
    window, size = node.window, _output_size(node, x)
    corners = (times(cell, window.dilation) for cell in itertools.product(*map(range, window.kernel)))
    stops = times(size, window.stride)
    return [_cut(x, *map(slice, corner, plus(corner, stops), window.stride)) for corner in corners]


def _conv(node: Node, x: Tensor) -> Tensor:
    convolve, window = getattr(functional, f"conv{x.ndim - 2}d"), node.window
    weight, bias = node.tensors["weight"], node.tensors.get("bias")
    return convolve(x, weight.to(x), bias, window.stride, 0, window.dilation, node.options["groups"])


def _max_pool(node: Node, x: Tensor) -> Tensor:
    window = node.window
    if not torch.compiler.is_compiling() and not any_is_loaded() and x.numel() < _WORTH_LOADING:
        return getattr(functional, f"max_pool{x.ndim - 2}d")(x, window.kernel, window.stride, 0, window.dilation)
    return max_pool(x, x.ndim - 2, window.kernel, window.stride, 0, window.dilation, False, False)


def _sum_pool(node: Node, x: Tensor) -> Tensor:
    """PyTorch's average pooling has no dilation. Summing one axis at a time also takes fewer additions."""
    window = node.window
    if max(window.dilation) == 1:
        average = getattr(functional, f"avg_pool{x.ndim - 2}d")(x, window.kernel, window.stride)
        return average * (node.options["scale"] * math.prod(window.kernel))
    for axis, (kernel, stride, dilation) in enumerate(zip(window.kernel, window.stride, window.dilation, strict=True)):
        x = x.unfold(axis + 2, (kernel - 1) * dilation + 1, stride)[..., ::dilation].sum(-1)
    return x * node.options["scale"]


def _pad(node: Node, x: Tensor) -> Tensor:
    before, mode = node.window.padding, node.options["mode"]
    pairs = zip(before, minus(node.size, plus(before, x.shape[2:])), strict=True)
    return functional.pad(x, [*itertools.chain(*reversed([*pairs]))], mode, node.options["value"] or None)


def _spread(node: Node, x: Tensor) -> Tensor:
    """The pixels move `stride` apart, with zeros between them."""
    spread = x.new_zeros(*x.shape[:2], *node.size)
    spread[every(node.window.stride)] = x
    return spread


def _shuffle(node: Node, x: Tensor) -> Tensor:
    """Each pixel becomes a block of `stride`, whose pixels' channels lay one after another."""
    rank = len(node.size)
    pairs = ((rank + 2 + axis, 1 + axis) for axis in range(rank))
    blocks = x.unflatten(1, (*node.window.stride, -1)).permute(0, rank + 1, *itertools.chain(*pairs))
    return blocks.reshape(len(x), -1, *node.size)


def _resize(node: Node, x: Tensor) -> Tensor:
    factors = node.options.get("factors")
    size = None if factors else node.size
    return functional.interpolate(x, size, factors, node.options["mode"], node.options.get("align_corners"))


def _statistics(node: Node, x: Tensor) -> Tensor:
    """For each channel of a whole map, its group's mean; then for each, 1 / sqrt(variance + eps)."""
    variance, mean = torch.var_mean(x.unflatten(1, (node.options["groups"], -1)), [*range(2, x.ndim + 1)], correction=0)
    both = torch.cat([mean, (variance + node.options["eps"]).rsqrt()], 1)
    return both.repeat_interleave(x.shape[1] // node.options["groups"], 1).view(len(x), -1, *node.size)


def _batch_norm(node: Node, x: Tensor) -> Tensor:
    tensors, options = node.tensors, node.options
    statistics = tensors["mean"], tensors["variance"], tensors.get("weight"), tensors.get("bias")
    return functional.batch_norm(x, *statistics, options.get("training", False), options["momentum"], options["eps"])


def _dropout(node: Node, x: Tensor) -> Tensor:
    drop = getattr(torch, node.options["function"])
    return drop(x, node.options["p"], True) if node.options.get("training") else x


def _elementwise(node: Node, x: Tensor) -> Tensor:
    name = node.options["function"]
    return (getattr(functional, name, None) or getattr(torch, name))(x, **node.options["arguments"])


def _arithmetic(node: Node, *operands: Tensor) -> Tensor:
    if "constant" in node.tensors:
        operands = (operands[0], _per_channel(node.tensors["constant"], operands[0]))
    return ARITHMETIC[node.options["function"]](*(operands[::-1] if node.options["reversed"] else operands))


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "conv": _conv,
    "max_pool": _max_pool,
    "sum_pool": _sum_pool,
    "batch_norm": _batch_norm,
    "dropout": _dropout,
    "elementwise": _elementwise,
    "arithmetic": _arithmetic,
    "prelu": lambda node, x: functional.prelu(x, node.tensors["weight"]),
    "channelwise": lambda node, x: CHANNELWISE[node.options["function"]](x, **node.options["arguments"]),
    "concat": lambda node, *parts: torch.cat(parts, 1),
    "crop": lambda node, x: shifted(node, x)[0],
    "select": lambda node, x: x[:, node.options["channels"]],
    "unfold": lambda node, x: torch.stack(shifted(node, x), 2).flatten(1, 2),
    "pad": _pad,
    "spread": _spread,
    "shuffle": _shuffle,
    "resize": _resize,
    "statistics": _statistics,
}


def apply(node: Node, inputs: list[Tensor], size: Shape) -> Tensor:
    """The first `size` outputs of a node, from (N, C, *S) inputs that may reach further than it needs."""
    if node.op in PLACED:
        return OPERATORS[node.op](node, *inputs)
    needed = node.window.reads(size)
    return OPERATORS[node.op](
        node, *(x if Region.of(x.shape[2:]) == needed else _cut(x, *needed.index[1:]) for x in inputs)
    )


def as_affine(node: Node) -> tuple[Any, Any] | None:
    """Returns (scale, shift), as numbers or one for each channel, if that is all that the node does in eval mode."""
    tensors = {key: each.detach().double().numpy() for key, each in node.tensors.items() if node.op != "conv"}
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


def _may_run_in_place(graph: Graph, node: Node, consumers: list[list[int]]) -> bool:
    """A ReLU that alone reads a convolution, whose gradient does not need its output. That saves a new map."""
    is_relu, source = node.op == "elementwise" and node.options["function"] == "relu", node.inputs[0]
    return is_relu and graph.nodes[source].op == "conv" and len(consumers[source]) == 1


def evaluate(graph: Graph, x: Tensor) -> Tensor:
    """Run a bound graph. Along an axis where `x` is larger than the patch, the graph must be dense."""
    extra = minus(x.shape[2:], graph.patch)
    consumers = graph.consumers()
    values = {0: x}
    for number, node in enumerate(graph.nodes[1:], 1):
        inputs, size = [values[source] for source in node.inputs], plus(node.size, extra)
        is_in_place = _may_run_in_place(graph, node, consumers) and inputs[0].shape[2:] == size
        values[number] = inputs[0].relu_() if is_in_place else apply(node, inputs, size)
        for source in set(node.inputs):
            if consumers[source][-1] == number:
                del values[source]
    return values[len(graph.nodes) - 1]


def multiply_adds(graph: Graph, sizes: Sequence[Shape] | None = None) -> int:
    """The convolutions' direct work on maps of these sizes, by default the nodes' own."""
    maps = zip(graph.nodes, sizes or [node.size for node in graph.nodes], strict=True)
    return sum(node.tensors["weight"].numel() * math.prod(size) for node, size in maps if node.op == "conv")
