"""Rules for the functions that slide a window over a map: convolution, dense layers, pooling and padding."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from patchsweep.geometry import Region, Shape, minus, plus
from patchsweep.graph.builder import BATCH, Builder, Traced, Unshareable
from patchsweep.graph.rules.registry import RULES, Constant, per_pixel, ranks, rule, source_of
from patchsweep.graph.sources import Derived
from patchsweep.graph.table import Window

_ONES = {"function": "ones_like", "arguments": {}}


def sizes_of(builder: Builder, value: Any) -> Shape:
    return tuple(np.broadcast_to(value, builder.rank).tolist())


def spatial_map(builder: Builder, x: Traced, shape: Shape) -> int:
    if not isinstance(x, Traced) or not len(shape) == len(x.shape) == builder.rank + 2:
        raise Unshareable(f"does not slide over the input's {builder.rank} axes")
    return builder.as_map(x)


def _padded(builder: Builder, node: int, before: Shape, size: Shape, mode: str = "constant", value: float = 0.0) -> int:
    if size == builder.nodes[node].size:
        return node
    options = {"mode": mode, "value": float(value)}
    return builder.add("pad", node, size=size, window=builder.point(padding=before), options=options)


def slide(
    builder: Builder, op: str, node: int, size: Shape, window: dict[str, Any], padding: Any = 0, **fields: Any
) -> int:
    """Add `size` outputs of a window. Padding, and a last window that hangs over the edge, become a node before it."""
    before = np.array(sizes_of(builder, padding))
    geometry = Window.of(**{name: sizes_of(builder, sizes) for name, sizes in window.items()}, offset=(-before).clip(0))
    padded = np.maximum(geometry.reads(size).stop, before.clip(0) + builder.nodes[node].size)
    value = -math.inf if op == "max_pool" else 0.0
    node = _padded(builder, node, tuple(before.clip(0)), tuple(padded.tolist()), value=value)
    return builder.add(op, node, size=size, window=geometry, **fields)


@rule("pad", "constant_pad_nd", with_name=True)
def _pad(name: str, builder: Builder, shape: Shape, input: Traced, pad: Any, *others: Any, **named: Any) -> Traced:
    given = dict(zip(("mode", "value") if name == "pad" else ("value",), others, strict=False)) | named
    pairs = np.array([*pad, *[0, 0] * len(shape)], int).reshape(-1, 2)[: len(shape)][::-1]
    if pairs[0].any() or pairs[1].min() < 0 or (pairs[1].any() and len(shape) != builder.rank + 2):
        raise Unshareable("pads an axis that is neither the channels nor the pixels")
    node, (before, after) = spatial_map(builder, input, shape), pairs[2:].T
    mode, skipped = given.get("mode", "constant"), (-before).clip(0)
    if mode == "circular":  # PyTorch crops before it wraps, and in the other modes after it pads
        kept = builder.nodes[node].size - skipped + after.clip(max=0)
        if (pairs[2:].max(1) > kept).any():
            raise Unshareable("wraps more pixels around than its crop leaves")
        node, skipped = builder.crop(node, tuple(kept.tolist()), offset=skipped), 0 * skipped
    size = tuple((before.clip(0) + builder.nodes[node].size + after.clip(0)).tolist())
    node = _padded(builder, node, tuple(before.clip(0)), size, mode, given.get("value") or 0)
    node = builder.crop(node, shape[2:], offset=skipped)
    if pairs[1].any():
        ones = builder.add("elementwise", builder.select(node, np.zeros(1, int)), options=_ONES)
        filling = RULES["mul"](
            builder, (BATCH, 1, *shape[2:]), builder.traced(ones, (BATCH, 1, *shape[2:])), given.get("value") or 0
        )
        front, back = ([builder.select(filling.node, np.zeros(count, int))] if count else [] for count in pairs[1])
        node = builder.add("concat", *front, node, *back, channels=shape[1])
    return builder.traced(node, shape)


@rule(*ranks("conv{}d"))
def _conv(
    builder: Builder, shape: Shape, input: Traced, weight: Constant, bias: Any = None,
    stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Traced:  # fmt: skip
    tensors, kernel = {"weight": source_of(weight), "bias": source_of(bias)}, weight.shape[2:]
    if isinstance(padding, str):
        padding = 0 if padding == "valid" else np.multiply(np.subtract(kernel, 1), dilation) // 2
    source, before = spatial_map(builder, input, shape), np.array(sizes_of(builder, padding))
    # On a very small map the outer taps read nothing but zeros, so they are left out.
    first = (-((np.subtract(shape[2:], 1) * stride - before) // dilation)).clip(0)
    stop = np.minimum((before + input.shape[2:] - 1) // dilation + 1, kernel)
    if (stop > first).all() and (stop - first < kernel).any():
        tensors["weight"] = Derived(
            torch.Tensor.__getitem__, (tensors["weight"], Region(tuple(first), tuple(stop)).index)
        )
        kernel, before = stop - first, before - first * dilation
    window = {"kernel": kernel, "stride": stride, "dilation": dilation}
    fields = {"channels": shape[1], "options": {"groups": groups}, "tensors": tensors}
    node = slide(builder, "conv", source, shape[2:], window, before, **fields)
    return builder.traced(node, shape)


@rule("linear")
def _linear(builder: Builder, shape: Shape, input: Traced, weight: Constant, bias: Any = None) -> Traced:
    matrix, outputs, point = source_of(weight), shape[-1], (1,) * builder.rank
    fields: dict[str, Any] = {"channels": outputs, "options": {"groups": 1}}
    columns = builder.whole_map_order(input)
    if columns is None:
        kernel = Derived(torch.reshape, (matrix, (outputs, -1, *point)))
        return per_pixel(builder, "conv", input, -1, tensors={"weight": kernel, "bias": source_of(bias)}, **fields)
    # A dense layer on a flattened map is a convolution whose kernel is the size of the map.
    size = builder.nodes[input.node].size
    if not columns.equal(torch.arange(len(columns))):
        matrix = Derived(torch.Tensor.__getitem__, (matrix, (slice(None), columns)))
    tensors = {"weight": Derived(torch.reshape, (matrix, (outputs, -1, *size))), "bias": source_of(bias)}
    return builder.traced(
        builder.add("conv", input.node, size=point, window=Window.of(size), tensors=tensors, **fields), shape
    )


@rule("matmul", "mm")
def _matmul(builder: Builder, shape: Shape, input: Traced, other: Any) -> Traced:
    if not isinstance(other, Constant) or len(other.shape) != 2:
        raise Unshareable("multiplies by something other than one fixed matrix, as attention does")
    return _linear(builder, shape, input, Constant(Derived(torch.t, (other.source,)), other.shape[::-1]))


@rule(*ranks("max_pool{}d", "max_pool{}d_with_indices"))
def _max_pool(
    builder: Builder, shape: Shape, input: Traced, kernel_size: Any, stride: Any = None,
    padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Traced:  # fmt: skip
    window = {"kernel": kernel_size, "stride": stride or kernel_size, "dilation": dilation}
    node = slide(builder, "max_pool", spatial_map(builder, input, shape), shape[2:], window, padding)
    return builder.traced(node, shape)


@rule(*ranks("avg_pool{}d"))
def _average_pool(
    builder: Builder, shape: Shape, input: Traced, kernel_size: Any, stride: Any = None,
    padding: Any = 0, ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Traced:  # fmt: skip
    window, before = {"kernel": kernel_size, "stride": stride or kernel_size}, sizes_of(builder, padding)
    source = spatial_map(builder, input, shape)
    scale = 1 / (divisor_override or math.prod(sizes_of(builder, kernel_size)))
    node = slide(builder, "sum_pool", source, shape[2:], window, before, options={"scale": scale})
    counted = before if count_include_pad else (0,) * builder.rank
    size, reads = plus(input.shape[2:], plus(counted, counted)), builder.nodes[node].window.reads(shape[2:])
    if divisor_override or (counted == before and min(minus(size, reads.stop)) >= 0):
        return builder.traced(node, shape)
    # The windows at the border count fewer pixels, so the result is divided by the same pooling of ones.
    ones = builder.add("elementwise", source, options=_ONES)
    ones = _padded(builder, ones, counted, size, value=1)
    share = slide(builder, "sum_pool", ones, shape[2:], window, minus(before, counted), options={"scale": scale})
    return builder.traced(builder.add("arithmetic", node, share, options={"function": "div", "reversed": False}), shape)


def _follows_the_size(builder: Builder, result: Traced) -> Traced:
    """Mark a pooling whose window grows with its input, so that an image can't be tiled through it."""
    node = builder.nodes[result.node]
    builder.nodes[result.node] = replace(node, options=node.options | {"whole": True})
    return result


@rule(*ranks("adaptive_avg_pool{}d", "adaptive_max_pool{}d", "adaptive_max_pool{}d_with_indices"), with_name=True)
def _adaptive_pool(name: str, builder: Builder, shape: Shape, input: Traced, *_: Any, **__: Any) -> Traced:
    kernel, stride = [], []
    for size, count in zip(input.shape[2:], shape[2:], strict=True):
        starts, stops = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
        kernel.append(int(stops[0]))
        stride.append(int(starts[1]) if count > 1 else 1)
        if (stops - starts != kernel[-1]).any() or (np.diff(starts) != stride[-1]).any() or count > size:
            raise Unshareable(f"pools {size} pixels into {count} with windows that differ")
    pool = _max_pool if "max" in name else _average_pool
    return _follows_the_size(builder, pool(builder, shape, input, kernel, stride))


@rule("mean", "sum", "amax", "max", with_name=True)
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
    if count == 1:
        return input.rearranged(input.positions().reshape(shape))
    if axes == {1} and "max" not in name:
        tensors = {"weight": torch.full((1, count) + (1,) * builder.rank, scale, dtype=torch.float64)}
        result = per_pixel(builder, "conv", input, channels=1, options={"groups": 1}, tensors=tensors)
        return builder.traced(result.node, shape)
    if 1 in axes and "max" not in name:  # the pixels first
        pooled = tuple(1 if axis in axes - {1} else size for axis, size in enumerate(input.shape))
        return _reduce(name, builder, shape, _reduce(name, builder, pooled, input, [*axes - {1}]), 1)
    if 1 in axes:
        raise Unshareable("reduces the channels in a way that the layer graph can't hold")
    if len(input.shape) == builder.rank + 1 and input.order is None and 1 in node.size:  # one axis is reduced already
        lost = node.size.index(1) + 2
        input = builder.traced(input.node, (BATCH, node.channels, *node.size))
        axes = {axis + (axis >= lost) for axis in axes}
    kernel = [size if axis in axes else 1 for axis, size in enumerate(input.shape)]
    pooled = tuple(size // taps for size, taps in zip(input.shape, kernel, strict=True))
    op, options = ("max_pool", {}) if "max" in name else ("sum_pool", {"scale": scale})
    last = slide(builder, op, spatial_map(builder, input, pooled), pooled[2:], {"kernel": kernel[2:]}, options=options)
    return _follows_the_size(builder, builder.traced(last, shape))
