"""How each PyTorch function becomes graph nodes.

A rule takes the builder, the shape of the function's result and the function's own arguments, in which tensors that
depend on the patch are Traced and all others are Constant. Its signature mirrors the function's.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from patchsweep.geometry import Shape
from patchsweep.graph.builder import BATCH, Builder, Traced, Unshareable
from patchsweep.graph.operators import ARITHMETIC, ELEMENTWISE
from patchsweep.graph.sources import Derived
from patchsweep.graph.table import Window


@dataclass(frozen=True)
class Constant:
    source: Any
    shape: Shape


Rule = Callable[..., Traced]
RULES: dict[str, Rule] = {}
PADS = "pads inside the patch, so its border depends on where the patch lies; use padding=0"
REASONS = {
    "pad": PADS,
    **dict.fromkeys(("instance_norm", "group_norm"), "normalises each patch by that patch's own statistics"),
    **dict.fromkeys(("interpolate", "pixel_shuffle"), "upsamples inside the patch"),
    **{f"conv_transpose{rank}d": "upsamples inside the patch" for rank in (1, 2, 3)},
    **dict.fromkeys(("multi_head_attention_forward", "scaled_dot_product_attention"), "attends across the patch"),
}


def _rule(*names: str, with_name: bool = False) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update({name: functools.partial(rule, name) if with_name else rule for name in names})
        return rule

    return register


def _ranks(*patterns: str) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


def _source(constant: Any) -> Any:
    if isinstance(constant, Traced):
        raise Unshareable("computes its weights from the patch")
    return None if constant is None else constant.source


def _sizes(builder: Builder, value: Any) -> Shape:
    return tuple(np.broadcast_to(value, builder.rank).tolist())


def _windowed(builder: Builder, op: str, shape: Shape, x: Traced, window: dict[str, Any], **fields: Any) -> Traced:
    if not isinstance(x, Traced) or not len(shape) == len(x.shape) == builder.rank + 2:
        raise Unshareable(f"does not slide over the patch's {builder.rank} axes")
    geometry = Window.of(**{name: _sizes(builder, sizes) for name, sizes in window.items()})
    overhangs = np.greater(geometry.reads(shape[2:]).stop, x.shape[2:]).any()
    if overhangs and not any(geometry.padding):
        raise Unshareable("lets its last window hang over the patch's edge (ceil_mode)")
    node = builder.add(op, builder.as_map(x), channels=shape[1], size=shape[2:], window=geometry, **fields)
    return Traced(node, shape)


def _per_pixel(builder: Builder, op: str, x: Traced, axis: int = 1, **fields: Any) -> Traced:
    """An operation on each pixel's channels, which lie along `axis` of `x`."""
    if len(x.shape) < 2:
        raise Unshareable("mixes the patches of a batch")
    moved = x.moved(axis, 1)
    try:
        node = builder.add(op, builder.as_map(moved), **fields)
    except Unshareable:
        if moved is x:
            raise
        raise Unshareable("works along an axis other than the channels") from None
    return Traced(node, (BATCH, builder.nodes[node].channels, *moved.shape[2:])).moved(1, axis)


def _per_element(builder: Builder, op: str, x: Traced, **fields: Any) -> Traced:
    """An operation on each value alone, which therefore commutes with any view."""
    return Traced(builder.add(op, x.node, **fields), x.shape, x.order)


@_rule(*_ranks("conv{}d"))
def _conv(
    builder: Builder, shape: Shape, input: Traced, weight: Constant, bias: Any = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Traced:  # fmt: skip
    kernel = weight.shape[2:]
    if isinstance(padding, str):
        padding = 0 if padding == "valid" else (np.multiply(np.subtract(kernel, 1), dilation) + 1) // 2
    window = {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding}
    tensors = {"weight": _source(weight), "bias": _source(bias)}
    return _windowed(builder, "conv", shape, input, window, options={"groups": groups}, tensors=tensors)


@_rule("linear")
def _linear(builder: Builder, shape: Shape, input: Traced, weight: Constant, bias: Any = None) -> Traced:
    matrix, outputs, point = _source(weight), shape[-1], (1,) * builder.rank
    fields: dict[str, Any] = {"channels": outputs, "options": {"groups": 1}}
    columns = builder.whole_map_order(input)
    if columns is None:
        kernel = Derived(torch.reshape, (matrix, (outputs, -1, *point)))
        return _per_pixel(builder, "conv", input, -1, tensors={"weight": kernel, "bias": _source(bias)}, **fields)
    # A dense layer on a flattened map is a convolution whose kernel is the size of the map.
    size = builder.nodes[input.node].size
    if not columns.equal(torch.arange(len(columns))):
        matrix = Derived(torch.Tensor.__getitem__, (matrix, (slice(None), columns)))
    tensors = {"weight": Derived(torch.reshape, (matrix, (outputs, -1, *size))), "bias": _source(bias)}
    return Traced(builder.add("conv", input.node, size=point, window=Window.of(size), tensors=tensors, **fields), shape)


@_rule("matmul", "mm")
def _matmul(builder: Builder, shape: Shape, input: Traced, other: Any) -> Traced:
    if not isinstance(other, Constant) or len(other.shape) != 2:
        raise Unshareable("multiplies by something other than one fixed matrix, as attention does")
    return _linear(builder, shape, input, Constant(Derived(torch.t, (other.source,)), other.shape[::-1]))


@_rule(*_ranks("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    builder: Builder, shape: Shape, input: Traced, kernel_size: Any, stride: Any = None,
    padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Traced:  # fmt: skip
    window = {"kernel": kernel_size, "stride": stride or kernel_size, "dilation": dilation, "padding": padding}
    return _windowed(builder, "max_pool", shape, input, window)


@_rule(*_ranks("avg_pool{}d"))
def _average_pool(
    builder: Builder, shape: Shape, input: Traced, kernel_size: Any, stride: Any = None,
    padding: Any = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Traced:  # fmt: skip
    window = {"kernel": kernel_size, "stride": stride or kernel_size, "padding": padding}
    scale = 1 / (divisor_override or math.prod(_sizes(builder, kernel_size)))
    return _windowed(builder, "sum_pool", shape, input, window, options={"scale": scale})


@_rule(*_ranks("adaptive_avg_pool{}d", "adaptive_max_pool{}d", "adaptive_max_pool{}d_with_indices"), with_name=True)
def _adaptive_pool(name: str, builder: Builder, shape: Shape, input: Traced, *_: Any, **__: Any) -> Traced:
    kernel, stride = [], []
    for size, count in zip(input.shape[2:], shape[2:], strict=True):
        starts, stops = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
        kernel.append(int(stops[0]))
        stride.append(int(starts[1]) if count > 1 else 1)
        if (stops - starts != kernel[-1]).any() or (np.diff(starts) != stride[-1]).any() or count > size:
            raise Unshareable(f"pools {size} pixels into {count} with windows that differ")
    return (_max_pool if "max" in name else _average_pool)(builder, shape, input, kernel, stride)


@_rule("mean", "sum", "amax", "max", with_name=True)
def _reduce(name: str, builder: Builder, shape: Shape, input: Traced, dim: Any = (), keepdim: bool = False) -> Traced:
    if isinstance(dim, Traced | Constant):
        return RULES["maximum"](builder, shape, input, dim)
    axes = {axis % len(input.shape) for axis in np.ravel(dim or 0).tolist()}
    if 0 in axes:
        raise Unshareable("mixes the patches of a batch")
    node = builder.nodes[input.node]
    if axes == {2} and input.shape == (BATCH, node.channels, math.prod(node.size)):  # flattened first
        input = input.rearranged(input.positions().reshape(BATCH, node.channels, *node.size))
        axes = set(range(2, builder.rank + 2))
    count = math.prod(input.shape[axis] for axis in axes)
    scale = 1 / count if name == "mean" else 1.0
    if axes == {1} and "max" not in name:
        tensors = {"weight": torch.full((1, count) + (1,) * builder.rank, scale, dtype=torch.float64)}
        result = _per_pixel(builder, "conv", input, channels=1, options={"groups": 1}, tensors=tensors)
        return Traced(result.node, shape)
    if 1 in axes:
        raise Unshareable("reduces the channels in a way that the layer graph can't hold")
    if len(input.shape) == builder.rank + 1 and input.order is None and 1 in node.size:  # one axis is reduced already
        lost = node.size.index(1) + 2
        input = Traced(input.node, (BATCH, node.channels, *node.size))
        axes = {axis + (axis >= lost) for axis in axes}
    kernel = [size if axis in axes else 1 for axis, size in enumerate(input.shape)]
    pooled = tuple(size // taps for size, taps in zip(input.shape, kernel, strict=True))
    op, options = ("max_pool", {}) if "max" in name else ("sum_pool", {"scale": scale})
    return Traced(_windowed(builder, op, pooled, input, {"kernel": kernel[2:]}, options=options).node, shape)


@_rule("batch_norm")
def _batch_norm(
    builder: Builder, shape: Shape, input: Traced, running_mean: Any, running_var: Any, weight: Any = None,
    bias: Any = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Traced:  # fmt: skip
    if training:
        raise Unshareable("normalises by the batch's statistics even in eval mode; use track_running_stats=True")
    given = {"mean": running_mean, "variance": running_var, "weight": weight, "bias": bias}
    options = {"momentum": momentum, "eps": eps, "module": builder.module}
    return _per_pixel(builder, "batch_norm", input, options=options, tensors={k: _source(v) for k, v in given.items()})


@_rule("dropout", "alpha_dropout", "feature_alpha_dropout", *_ranks("dropout{}d"), with_name=True)
def _dropout(
    name: str,
    builder: Builder,
    shape: Shape,
    input: Traced,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Traced:
    if training and p:
        raise Unshareable("drops values at random even in eval mode; pass training=self.training")
    function = "feature_dropout" if name.endswith("d") else name
    return _per_element(builder, "dropout", input, options={"function": function, "p": p, "module": builder.module})


@_rule(*ELEMENTWISE, with_name=True)
def _elementwise(name: str, builder: Builder, shape: Shape, input: Traced, *given: Any, **named: Any) -> Traced:
    defaults = ELEMENTWISE[name]
    arguments = defaults | dict(zip(defaults, given, strict=False)) | {k: v for k, v in named.items() if k in defaults}
    if not isinstance(input, Traced) or any(isinstance(value, Traced | Constant) for value in arguments.values()):
        raise Unshareable(f"gives {name} a tensor where the layer graph holds a number")
    return _per_element(builder, "elementwise", input, options={"function": name, "arguments": arguments})


RULES |= {"clip": RULES["clamp"], "clamp_min": RULES["clamp"], "log_sigmoid": RULES["logsigmoid"]}


@_rule("glu")
def _glu(builder: Builder, shape: Shape, input: Traced, dim: int = -1) -> Traced:
    values, gates = map(input.rearranged, input.positions().chunk(2, dim))
    return RULES["mul"](builder, shape, values, RULES["sigmoid"](builder, shape, gates))


@_rule("prelu")
def _prelu(builder: Builder, shape: Shape, input: Traced, weight: Constant) -> Traced:
    per = _per_element if math.prod(weight.shape) == 1 else _per_pixel
    return per(builder, "prelu", input, tensors={"weight": _source(weight)})


def _channelwise(builder: Builder, name: str, x: Traced, axis: int, **arguments: Any) -> Traced:
    return _per_pixel(builder, "channelwise", x, axis, options={"function": name, "arguments": arguments})


@_rule("softmax", "log_softmax", "softmin", with_name=True)
def _softmax(name: str, builder: Builder, shape: Shape, input: Traced, dim: Any = None, *_: Any, **__: Any) -> Traced:
    implicit = 0 if len(shape) in (1, 3) else 1
    return _channelwise(builder, name, input, implicit if dim is None else dim)


@_rule("normalize")
def _normalize(
    builder: Builder, shape: Shape, input: Traced, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Traced:
    return _channelwise(builder, "normalize", input, dim, p=p, eps=eps)


@_rule("local_response_norm")
def _local_response(builder: Builder, shape: Shape, input: Traced, size: int, **constants: float) -> Traced:
    return _channelwise(builder, "local_response_norm", input, 1, size=size, **constants)


@_rule("layer_norm")
def _layer_norm(
    builder: Builder, shape: Shape, input: Traced, normalized_shape: Any, weight: Any = None, bias: Any = None,
    eps: float = 1e-5,
) -> Traced:  # fmt: skip
    if np.size(normalized_shape) != 1:
        raise Unshareable(REASONS["group_norm"])
    result = _channelwise(builder, "layer_norm", input, -1, eps=eps)
    for name, constant in (("mul", weight), ("add", bias)):
        result = result if constant is None else RULES[name](builder, shape, result, constant)
    return result


@_rule(*ARITHMETIC, with_name=True)
def _arithmetic(name: str, builder: Builder, shape: Shape, input: Any, other: Any) -> Traced:
    options = {"function": name, "reversed": not isinstance(input, Traced)}
    x, other = (other, input) if options["reversed"] else (input, other)
    if isinstance(other, Traced):
        if x.shape[2:] != other.shape[2:] or len(x.shape) != len(other.shape):
            raise Unshareable("combines a summary of the whole patch with each of its pixels")
        x, other = (
            each if each.shape == shape else each.rearranged(each.positions().expand(shape)) for each in (x, other)
        )
        return Traced(builder.add("arithmetic", builder.as_map(x), builder.as_map(other), options=options), shape)
    if not isinstance(other, Constant):
        other = Constant(torch.tensor(other, dtype=torch.float64), ())
    fields = {"options": options, "tensors": {"constant": Derived(torch.flatten, (other.source,))}}
    varying = [axis for axis in range(-len(other.shape), 0) if other.shape[axis] > 1]
    if len(varying) > 1:
        raise Unshareable("applies a different constant at each place in the patch")
    x = x if x.shape == shape else x.rearranged(x.positions().expand(shape))
    if varying:
        return _per_pixel(builder, "arithmetic", x, varying[0], **fields)
    return _per_element(builder, "arithmetic", x, **fields)


@_rule("radd", "rsub", "rmul", "rdiv", "rtruediv", with_name=True)
def _reflected(name: str, builder: Builder, shape: Shape, input: Any, other: Any) -> Traced:
    return RULES[name[1:]](builder, shape, other, input)


RULES |= {"truediv": RULES["div"], "true_divide": RULES["div"], "multiply": RULES["mul"], "subtract": RULES["sub"]}


@_rule("cat", "concat", "concatenate")
def _concat(builder: Builder, shape: Shape, tensors: list[Any], dim: int = 0, axis: int = 0) -> Traced:
    if (dim or axis) % len(shape) != 1 or not all(isinstance(part, Traced) for part in tensors):
        raise Unshareable("joins something other than the channels of maps")
    return Traced(builder.add("concat", *map(builder.as_map, tensors), channels=shape[1]), shape)
