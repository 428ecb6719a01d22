"""How much the later layers of a graph magnify each convolution's rounding errors.

Most layers keep an error in proportion to the largest value. Three kinds don't, and so limit the use of transforms:

- A bounded function, such as tanh, shrinks large values and keeps their errors.
- A normalisation of each pixel enlarges a faint pixel together with its error.
- A function with a pole or a jump, such as sqrt or a division, magnifies an error without limit.

Errors are taken as independent noise, whose variance is followed back from these layers, channel by channel.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch

from patchsweep.graph.operators import as_affine
from patchsweep.graph.table import Graph, Node

_BOUNDED, _NORMALISED = range(2)  # the rows of a node's gains
_ACTIVE_SHARE = 0.5  # of the values, at which an activation passes an error on
_NORMALISED_PEAK = 3.0  # the largest of many normalised channels, over their amplitude
_TINY = 1e-30  # keeps a quotient finite
_POLES = ("sqrt", "rsqrt", "log", "log1p")
# For each bounded function, its steepest slope and the size of its largest results.
_SLOPES_AND_SIZES = {
    **dict.fromkeys(("tanh", "softsign", "erf", "sin", "cos", "exp"), (1.0, 1.0)),
    **dict.fromkeys(("sigmoid", "softmax", "softmin"), (0.25, 1.0)),
    "hardsigmoid": (1 / 6, 1.0),
    "relu6": (1.0, 6.0),
}


@dataclass(frozen=True)
class Sensitivity:
    """The variance that reaches later layers from noise of variance 1 in each of a convolution's input channels.

    `bounded` is at bounded functions, over the square of their largest result. It is infinite ahead of a pole or a
    jump. `normalised` is the same at the next normalisation of each pixel, for a pixel of amplitude 1.
    """

    bounded: float = 0.0
    normalised: float = 0.0

    @property
    def worst(self) -> float:
        """For a caller that does not measure how faint the normalised pixels are."""
        return math.inf if self.normalised else self.bounded


def normalises_pixels(node: Node) -> bool:
    return node.options.get("function") in ("normalize", "layer_norm")


def faintest_pixel(node: Node, pixels: np.ndarray) -> float:
    """The least amplitude that a node which `normalises_pixels` divides by, in a channels-last map. NaN is left out."""
    values, eps = torch.from_numpy(pixels), node.options["arguments"]["eps"]
    if node.options["function"] == "layer_norm":
        amplitudes = (values.var(-1, correction=0) + eps).sqrt()
    else:
        amplitudes = torch.linalg.vector_norm(values, dim=-1).clamp(min=eps) / math.sqrt(node.channels)
    return float(amplitudes.nan_to_num(math.inf).min())


def _slope_and_size(node: Node) -> tuple[float, float] | None:
    """Of a bounded function, or None for any other."""
    name, arguments = node.options.get("function", ""), node.options.get("arguments", {})
    if name == "local_response_norm":  # it levels off where the squares outweigh k
        return 1.0, math.sqrt((abs(arguments.get("k", 1)) + _TINY) / (abs(arguments.get("alpha", 1e-4)) + _TINY))
    if name in ("clamp", "hardtanh"):
        low, high = (arguments.get(side, arguments.get(f"{side}_val")) for side in ("min", "max"))
        size = max(-(low or 0), high or 0)
    elif name in ("maximum", "minimum") and "constant" in node.tensors:
        size = float((node.tensors["constant"].detach() * (1 if name == "minimum" else -1)).max())
    else:
        return _SLOPES_AND_SIZES.get(name)
    return (1.0, size) if size > 0 else None


def _has_pole(node: Node, varying: set[int]) -> bool:
    """Whether its slope has no bound. `varying` are the nodes that depend on the image's values."""
    name, arguments = node.options.get("function"), node.options.get("arguments", {})
    match name:
        case "pow":
            return arguments["exponent"] < 1
        case "threshold":
            return arguments["threshold"] != arguments["value"]
        case "div":
            return node.inputs[1] in varying if len(node.inputs) == 2 else node.options["reversed"]
    return name in (*_POLES, "hardshrink")


def _ahead_of_poles(graph: Graph) -> set[int]:
    varying = {0}
    for number, node in enumerate(graph.nodes):
        if not varying.isdisjoint(node.inputs) and node.options.get("function") != "ones_like":
            varying.add(number)
    ahead: set[int] = set()
    for number, node in reversed([*enumerate(graph.nodes)]):
        if number in ahead or _has_pole(node, varying):
            ahead.update(node.inputs)
    return ahead


def _applies_statistics(graph: Graph, node: Node) -> bool:
    """Whether it scales a whole map to variance 1, so that later bounds say nothing about the map's own size."""
    if node.op == "arithmetic" and len(node.inputs) == 2:
        node = graph.nodes[node.inputs[1]]
        while node.op in ("resize", "select"):
            node = graph.nodes[node.inputs[0]]
    return node.op == "statistics" or (node.op == "batch_norm" and "training" in node.options)


def _through_convolution(node: Node, gains: np.ndarray) -> np.ndarray:
    weight, groups = node.tensors["weight"].detach(), node.options["groups"]
    squares = torch.linalg.vector_norm(weight.flatten(2), dim=2).double().square().numpy()
    by_group = gains.reshape(len(gains), groups, -1), squares.reshape(groups, -1, weight.shape[1])
    return np.einsum("kgo,goc->kgc", *by_group).reshape(len(gains), -1)


def _active_share(graph: Graph, node: Node) -> np.ndarray | float:
    """The share of an activation's values that pass an error on. Behind a batch norm, their spread is known."""
    source = graph.nodes[node.inputs[0]]
    is_affine_norm = source.op == "batch_norm" and {"bias", "weight"} <= source.tensors.keys()
    if node.options.get("function") != "relu" or not is_affine_norm:
        return _ACTIVE_SHARE
    mean, spread = (source.tensors[name].detach().double() for name in ("bias", "weight"))
    return torch.special.ndtr(mean / (spread.abs() + _TINY)).numpy()


def _through_function(graph: Graph, node: Node, gains: np.ndarray) -> np.ndarray:
    if normalises_pixels(node):
        gains = np.zeros_like(gains)
        gains[_NORMALISED] = 1 / node.channels / min(node.channels, _NORMALISED_PEAK**2)
    elif bounded := _slope_and_size(node):
        slope, size = bounded
        gains = gains * (_ACTIVE_SHARE * slope**2)
        gains[_BOUNDED] = gains[_BOUNDED].clip(min=(slope / size) ** 2 / node.channels)
    elif affine := as_affine(node):
        gains = gains * np.square(affine[0])
    elif node.op in ("elementwise", "prelu"):
        gains = gains * _active_share(graph, node)
    return gains


def _at_inputs(graph: Graph, node: Node, gains: np.ndarray) -> list[np.ndarray]:
    """The (2, channels) gains of each of a node's inputs, from those of its result."""
    channels = [graph.nodes[source].channels for source in node.inputs]
    match node.op:
        case "conv":
            return [_through_convolution(node, gains)]
        case "concat":
            return np.split(gains, np.cumsum(channels)[:-1], 1)
        case "select":
            return [np.stack([np.bincount(node.options["channels"], row, channels[0]) for row in gains])]
        case "unfold":
            return [gains.reshape(len(gains), channels[0], -1).sum(2)]
        case "shuffle":
            return [np.tile(gains, channels[0] // node.channels) / math.prod(node.window.stride)]
        case "sum_pool":
            return [gains * (node.options["scale"] ** 2 * math.prod(node.window.kernel))]
    return [_through_function(graph, node, gains)] * len(channels)


def sensitivities(graph: Graph) -> dict[int, Sensitivity]:
    """For the convolutions of a bound graph on the CPU, by node. Those whose errors nothing magnifies are left out."""
    ahead_of_poles, gains, found = _ahead_of_poles(graph), dict[int, np.ndarray](), dict[int, Sensitivity]()
    for number, node in reversed([*enumerate(graph.nodes)]):
        if number in ahead_of_poles:
            found |= {number: Sensitivity(math.inf)} if node.op == "conv" else {}
            continue
        matters = number in gains or normalises_pixels(node) or _slope_and_size(node)
        if not number or not matters or _applies_statistics(graph, node):
            continue
        with np.errstate(all="ignore"):
            earlier = _at_inputs(graph, node, gains.pop(number, np.zeros((2, node.channels))))
        for source, own in zip(node.inputs, earlier, strict=True):
            gains[source] = gains.get(source, 0) + own
        if node.op == "conv":
            found[number] = Sensitivity(*np.nan_to_num(earlier[0].sum(1), nan=math.inf, posinf=math.inf).tolist())
    return found
