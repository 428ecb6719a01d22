"""Rules for the functions that change a map's resolution without a window."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchsweep.geometry import Shape, plus, shrunk
from patchsweep.graph.builder import Builder, Traced, Unshareable
from patchsweep.graph.operators import RESIZE_TAPS
from patchsweep.graph.rules.registry import Constant, ranks, rule, source_of
from patchsweep.graph.rules.windows import sizes_of, slide, spatial_map
from patchsweep.graph.sources import Derived


def _by_phase(weight: Tensor, stride: Shape) -> Tensor:
    """(inputs, outputs, *kernel) as a convolution with a set of outputs for each place in a block of `stride`."""
    rank = len(stride)
    taps = [size // step for size, step in zip(weight.shape[2:], stride, strict=True)]
    split = weight.reshape(*weight.shape[:2], *(size for pair in zip(taps, stride, strict=True) for size in pair))
    phases = split.permute(*range(3, 2 * rank + 2, 2), 1, 0, *range(2, 2 * rank + 2, 2)).flatten(0, rank)
    return phases.flip([*range(2, rank + 2)])


def _turned(weight: Tensor, groups: int) -> Tensor:
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip([*range(2, weight.ndim)])


@rule(*ranks("conv_transpose{}d"))
def _conv_transpose(
    builder: Builder, shape: Shape, input: Traced, weight: Constant, bias: Any = None,
    stride: Any = 1, padding: Any = 0, output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Traced:  # fmt: skip
    node, weights, biases = spatial_map(builder, input, shape), source_of(weight), source_of(bias)
    stride, padding, dilation = (sizes_of(builder, sizes) for sizes in (stride, padding, dilation))
    kernel, options = np.array(weight.shape[2:]), {"groups": groups}
    # Unless every phase has the same taps, zero weights would fill the gaps, and carry a NaN too far.
    if groups > 1 or max(dilation) > 1 or (kernel % stride).any():
        size = tuple((count - 1) * step + 1 for count, step in zip(input.shape[2:], stride, strict=True))
        if size != input.shape[2:]:
            node = builder.add("spread", node, size=size, window=builder.point(stride=stride))
        tensors = {"weight": Derived(_turned, (weights, groups)), "bias": biases}
        window, before = {"kernel": kernel, "dilation": dilation}, (kernel - 1) * dilation - padding
        node = slide(
            builder, "conv", node, shape[2:], window, before, channels=shape[1], options=options, tensors=tensors
        )
        return builder.traced(node, shape)
    phases, blocks = math.prod(stride), shrunk(plus(shape[2:], padding), stride)
    tensors = {"weight": Derived(_by_phase, (weights, stride))}
    tensors["bias"] = None if bias is None else Derived(torch.tile, (biases, (phases,)))
    taps, fields = kernel // stride, {"channels": shape[1] * phases, "options": options, "tensors": tensors}
    node = builder.shuffle(slide(builder, "conv", node, blocks, {"kernel": taps}, taps - 1, **fields), stride)
    return builder.traced(builder.crop(node, shape[2:], offset=padding), shape)


@rule("pixel_shuffle")
def _pixel_shuffle(builder: Builder, shape: Shape, input: Traced, upscale_factor: int) -> Traced:
    by_phase = np.arange(input.shape[1]).reshape(shape[1], -1).T.ravel()
    node = builder.select(spatial_map(builder, input, shape), by_phase)
    return builder.traced(builder.shuffle(node, (upscale_factor,) * 2), shape)


@rule("pixel_unshuffle")
def _pixel_unshuffle(builder: Builder, shape: Shape, input: Traced, downscale_factor: int) -> Traced:
    window = {"kernel": downscale_factor, "stride": downscale_factor}
    node = slide(builder, "unfold", spatial_map(builder, input, shape), shape[2:], window, channels=shape[1])
    return builder.traced(node, shape)


@rule("interpolate")
def _interpolate(
    builder: Builder, shape: Shape, input: Traced, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: bool | None = None, recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Traced:  # fmt: skip
    if mode not in RESIZE_TAPS or antialias:
        raise Unshareable(f"resizes with {'antialiasing' if antialias else repr(mode)}, which the graph can't hold")
    by_size = scale_factor is None or recompute_scale_factor
    if by_size and shape == input.shape:
        return input
    factors = None if by_size else [*map(float, sizes_of(builder, scale_factor))]
    options = {"mode": mode, "align_corners": align_corners, "factors": factors}
    node = builder.add("resize", spatial_map(builder, input, shape), size=shape[2:], options=options)
    return builder.traced(node, shape)
