"""Rules for the functions that work on each pixel or each value alone."""

import math
from typing import Any

import numpy as np
import torch

from patchsweep.geometry import Shape
from patchsweep.graph.builder import Builder, Traced, Unshareable
from patchsweep.graph.operators import ARITHMETIC, ELEMENTWISE
from patchsweep.graph.rules.registry import (
    OWN_STATISTICS,
    RULES,
    Constant,
    per_element,
    per_pixel,
    ranks,
    rule,
    source_of,
)
from patchsweep.graph.sources import Derived
from patchsweep.graph.table import Window

DROPOUTS = ("dropout", "alpha_dropout", "feature_alpha_dropout", *ranks("dropout{}d"))


def _mode(builder: Builder, training: bool, refusal: str) -> dict[str, bool]:
    """The options for a function's `training` argument, which only a module in train mode may set."""
    if training and not builder.is_training:
        raise Unshareable(refusal)
    return {"training": True} if training else {}


@rule("batch_norm")
def _batch_norm(
    builder: Builder, shape: Shape, input: Traced, running_mean: Any, running_var: Any, weight: Any = None,
    bias: Any = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Traced:  # fmt: skip
    mode = _mode(
        builder, training, "normalises by the batch's statistics even in eval mode; use track_running_stats=True"
    )
    given = {"mean": running_mean, "variance": running_var, "weight": weight, "bias": bias}
    options = {"momentum": momentum, "eps": eps, "module": builder.module} | mode
    return per_pixel(builder, "batch_norm", input, options=options, tensors={k: source_of(v) for k, v in given.items()})


@rule(*DROPOUTS, with_name=True)
def _dropout(
    name: str,
    builder: Builder,
    shape: Shape,
    input: Traced,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Traced:
    mode = _mode(builder, training and p > 0, "drops values at random even in eval mode; pass training=self.training")
    function = "feature_dropout" if name.endswith("d") else name
    options = {"function": function, "p": p, "module": builder.module} | mode
    return per_element(builder, "dropout", input, options=options)


@rule(*ELEMENTWISE, with_name=True)
def _elementwise(name: str, builder: Builder, shape: Shape, input: Traced, *given: Any, **named: Any) -> Traced:
    defaults = ELEMENTWISE[name]
    arguments = defaults | dict(zip(defaults, given, strict=False)) | {k: v for k, v in named.items() if k in defaults}
    if not isinstance(input, Traced) or any(isinstance(value, Traced | Constant) for value in arguments.values()):
        raise Unshareable(f"gives {name} a tensor where the layer graph holds a number")
    if name == "rrelu":
        training = bool(named.get("training") or any(given[2:3]))
        arguments |= _mode(builder, training, "draws random slopes even in eval mode; pass training=self.training")
    return per_element(builder, "elementwise", input, options={"function": name, "arguments": arguments})


RULES |= {"clip": RULES["clamp"], "clamp_min": RULES["clamp"], "log_sigmoid": RULES["logsigmoid"]}


@rule("glu")
def _glu(builder: Builder, shape: Shape, input: Traced, dim: int = -1) -> Traced:
    values, gates = map(input.rearranged, input.positions().chunk(2, dim))
    return RULES["mul"](builder, shape, values, RULES["sigmoid"](builder, shape, gates))


@rule("prelu")
def _prelu(builder: Builder, shape: Shape, input: Traced, weight: Constant) -> Traced:
    per = per_element if math.prod(weight.shape) == 1 else per_pixel
    return per(builder, "prelu", input, tensors={"weight": source_of(weight)})


def _channelwise(builder: Builder, name: str, x: Traced, axis: int, **arguments: Any) -> Traced:
    return per_pixel(builder, "channelwise", x, axis, options={"function": name, "arguments": arguments})


@rule("softmax", "log_softmax", "softmin", with_name=True)
def _softmax(name: str, builder: Builder, shape: Shape, input: Traced, dim: Any = None, *_: Any, **__: Any) -> Traced:
    implicit = 0 if len(shape) in (1, 3) else 1
    return _channelwise(builder, name, input, implicit if dim is None else dim)


@rule("normalize")
def _normalize(
    builder: Builder, shape: Shape, input: Traced, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: None = None
) -> Traced:
    return _channelwise(builder, "normalize", input, dim, p=p, eps=eps)


@rule("local_response_norm")
def _local_response(builder: Builder, shape: Shape, input: Traced, size: int, **constants: float) -> Traced:
    return _channelwise(builder, "local_response_norm", input, 1, size=size, **constants)


@rule("layer_norm")
def _layer_norm(
    builder: Builder, shape: Shape, input: Traced, normalized_shape: Any, weight: Any = None, bias: Any = None,
    eps: float = 1e-5,
) -> Traced:  # fmt: skip
    if np.size(normalized_shape) != 1:
        raise Unshareable(OWN_STATISTICS)
    return _scaled(builder, _channelwise(builder, "layer_norm", input, -1, eps=eps), weight, bias)


def _scaled(builder: Builder, x: Traced, weight: Any, bias: Any, later_axes: int = 0) -> Traced:
    for name, constant in (("mul", weight), ("add", bias)):
        if constant is not None:
            x = RULES[name](builder, x.shape, x, Constant(source_of(constant), (*constant.shape, *[1] * later_axes)))
    return x


@rule("group_norm")
def _group_norm(
    builder: Builder, shape: Shape, input: Traced, num_groups: int, weight: Any = None, bias: Any = None,
    eps: float = 1e-5,
) -> Traced:  # fmt: skip
    node = builder.as_map(input)
    count, size, options = shape[1], builder.nodes[node].size, {"groups": num_groups, "eps": eps, "whole": True}
    both = builder.add(
        "statistics", node, channels=2 * count, size=(1,) * len(size), window=Window.of(size), options=options
    )
    halves = (builder.select(both, np.arange(first, first + count)) for first in (0, count))
    mean, gain = (builder.add("resize", half, size=size, options={"mode": "nearest"}) for half in halves)
    for name, other in (("sub", mean), ("mul", gain)):
        node = builder.add("arithmetic", node, other, options={"function": name, "reversed": False})
    return _scaled(builder, builder.traced(node, shape), weight, bias, len(shape) - 2)


@rule("instance_norm")
def _instance_norm(
    builder: Builder, shape: Shape, input: Traced, running_mean: Any = None, running_var: Any = None,
    weight: Any = None, bias: Any = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Traced:  # fmt: skip
    if use_input_stats:
        return _group_norm(builder, shape, input, shape[1], weight, bias, eps)
    result = _batch_norm(builder, shape, input, running_mean, running_var, weight, bias, False, momentum, eps)
    del builder.nodes[result.node].options["module"]  # in training mode it would not be a batch norm
    return result


@rule(*ARITHMETIC, with_name=True)
def _arithmetic(name: str, builder: Builder, shape: Shape, input: Any, other: Any) -> Traced:
    options = {"function": name, "reversed": not isinstance(input, Traced)}
    x, other = (other, input) if options["reversed"] else (input, other)
    if isinstance(other, Traced):
        if len(x.shape) != len(other.shape):
            raise Unshareable("mixes the patches of a batch")
        x, other = (
            each if each.shape == shape else each.rearranged(each.positions().expand(shape)) for each in (x, other)
        )
        return builder.traced(
            builder.add("arithmetic", builder.as_map(x), builder.as_map(other), options=options), shape
        )
    if not isinstance(other, Constant):
        other = Constant(torch.tensor(other, dtype=torch.float64), ())
    fields = {"options": options, "tensors": {"constant": Derived(torch.flatten, (other.source,))}}
    varying = [axis for axis in range(-len(other.shape), 0) if other.shape[axis] > 1]
    if len(varying) > 1:
        raise Unshareable("applies a different constant at each place in the patch")
    x = x if x.shape == shape else x.rearranged(x.positions().expand(shape))
    if varying:
        return per_pixel(builder, "arithmetic", x, varying[0], **fields)
    return per_element(builder, "arithmetic", x, **fields)


@rule("radd", "rsub", "rmul", "rdiv", "rtruediv", with_name=True)
def _reflected(name: str, builder: Builder, shape: Shape, input: Any, other: Any) -> Traced:
    return RULES[name[1:]](builder, shape, other, input)


RULES |= {"truediv": RULES["div"], "true_divide": RULES["div"], "multiply": RULES["mul"], "subtract": RULES["sub"]}


@rule("cat", "concat", "concatenate")
def _concat(builder: Builder, shape: Shape, tensors: list[Any], dim: int = 0, axis: int = 0) -> Traced:
    if (dim or axis) % len(shape) != 1 or not all(isinstance(part, Traced) for part in tensors):
        raise Unshareable("joins something other than the channels of maps")
    return builder.traced(builder.add("concat", *map(builder.as_map, tensors), channels=shape[1]), shape)
