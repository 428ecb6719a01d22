"""A pooling's arguments, checked, and the shapes and layouts that follow from them. Sizes may be symbolic."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from patchsweep.errors import PoolError
from patchsweep.geometry import Shape, dense_strides, show_shape


class Pooling(NamedTuple):
    """A size for each of 1 to 3 spatial axes. Before those, a tensor has channels, or a batch and channels."""

    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool

    @property
    def code_type(self) -> torch.dtype:
        """The smallest type that can number a window's cells. The bits count as unsigned."""
        cells = math.prod(self.kernel)
        return torch.uint8 if cells <= 1 << 8 else torch.int16 if cells <= 1 << 16 else torch.int32

    def output_shape(self, shape: Sequence[int]) -> Shape:
        rank, pooled = len(self.kernel), []
        if len(shape) not in (rank + 1, rank + 2) or any(size == 0 for size in shape[-rank - 1 :]):
            axes = ", ".join("C" + "DHW"[-rank:])
            raise PoolError(
                f"the input has shape {tuple(shape)}, but (N, {axes}) or ({axes}) with no empty axis is needed"
            )
        for size, kernel, stride, padding, dilation in zip(shape[-rank:], *self[:4], strict=True):
            steps = (size + 2 * padding - (kernel - 1) * dilation - 1 + (stride - 1) * self.ceil_mode) // stride
            starts_outside = self.ceil_mode and steps * stride >= size + padding
            pooled.append(steps if starts_outside else steps + 1)
        if any(size < 1 for size in pooled):
            span = show_shape([(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True)])
            padded = f", with padding {self.padding}," * any(self.padding)
            raise PoolError(f"the input's {show_shape(shape[-rank:])}{padded} is smaller than the window of {span}")
        return (*shape[:-rank], *pooled)

    def channels_come_last(self, shape: Sequence[int], strides: Sequence[int]) -> bool:
        channels = len(shape) - len(self.kernel) - 1
        outward = [strides[axis] for axis in reversed(range(len(shape))) if axis != channels and shape[axis] > 1]
        ordered = [strides[channels], *outward]
        return (
            ordered[0] > 0 and all(map(operator.le, ordered, ordered[1:])) and (shape[channels] > 1 or ordered[0] == 1)
        )

    def dense_strides(self, shape: Sequence[int], channels_last: bool) -> Shape:
        return dense_strides(shape, -len(self.kernel) - 1 if channels_last else None)


def _sizes(name: str, value: Any, rank: int, least: int) -> Shape:
    listed = tuple(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else (value,)
    if len(listed) in (1, rank) and all(isinstance(size, int) or hasattr(size, "__index__") for size in listed):
        sizes = tuple(operator.index(size) for size in listed)
        if least <= min(sizes) and max(sizes) < 1 << 31:
            return sizes * (rank // len(sizes))
    raise PoolError(f"{name}={value!r} must be one whole number or {rank}, from {least} to 2^31 - 1")


def checked_pooling(rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Pooling:
    kernel, pads = _sizes("kernel_size", kernel_size, rank, 1), _sizes("padding", padding, rank, 0)
    if any(pad > size // 2 for pad, size in zip(pads, kernel, strict=True)):
        raise PoolError(f"padding={padding!r} must be at most half of kernel_size={kernel_size!r}")
    is_default = stride is None or (isinstance(stride, list | tuple) and not stride)
    strides = kernel if is_default else _sizes("stride", stride, rank, 1)
    return Pooling(kernel, strides, pads, _sizes("dilation", dilation, rank, 1), bool(ceil_mode))
