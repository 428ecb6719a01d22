"""The Torch7 layers that PyTorch has no module for. As in Torch7, a list stands for a table of tensors."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Axis:
    """Torch7 counts from 1. If it knows how many axes one sample has, it does not count a batch axis."""

    number: int
    sample_axes: int | None = None
    is_batched: bool = False  # the layer was written for single samples, and gets batches

    def of(self, x: Tensor) -> int:
        has_batch = x.ndim > self.sample_axes if self.sample_axes else self.is_batched
        return x.ndim + self.number if self.number < 0 else self.number - 1 + has_batch


class Layer(nn.Module):
    """`function(input, **members)` under a Torch7 class's name. Members may be parameters, modules or plain values."""

    is_one_layer = True

    def __init__(self, name: str, function: Callable[..., Any], **members: Any) -> None:
        super().__init__()
        self.name, self.function, self.member_names = name, function, tuple(members)
        for key, member in members.items():
            setattr(self, key, member)

    def _get_name(self) -> str:
        return self.name

    def forward(self, input: Any) -> Any:
        return self.function(input, **{key: getattr(self, key) for key in self.member_names})


class Branches(nn.Sequential):
    """Runs its modules side by side, as the Torch7 container of this name does."""

    def __init__(self, modules: Any, name: str = "ParallelTable", split: Axis | None = None, join: Axis | None = None):
        super().__init__(modules)
        self.name, self.split, self.join = name, split, join

    def _get_name(self) -> str:
        return self.name

    def forward(self, input: Any) -> Any:
        if self.name == "MapTable":
            return [self[0](each) for each in input]
        inputs = input.unbind(self.split.of(input)) if self.split else [input] * len(self)
        outputs = [
            module(each) for module, each in zip(self, input if self.name == "ParallelTable" else inputs, strict=False)
        ]
        if not self.join:
            return outputs
        axis = self.join.of(outputs[0])
        if self.name == "DepthConcat":  # it centres the smaller maps among zeros
            sizes = [max(sizes) for sizes in zip(*(output.shape[axis + 1 :] for output in outputs), strict=True)]
            gaps = (
                [size - own for size, own in zip(sizes, output.shape[axis + 1 :], strict=True)] for output in outputs
            )
            pads = ([side for gap in reversed(each) for side in (gap // 2, gap - gap // 2)] for each in gaps)
            outputs = [*map(functional.pad, outputs, pads)]
        return torch.cat(outputs, axis)


def combine(table: Sequence[Tensor], operation: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return functools.reduce(operation, table)


def join(table: Sequence[Tensor], axis: Axis) -> Tensor:
    return torch.cat([*table], axis.of(table[0]))


def split(x: Tensor, axis: Axis) -> list[Tensor]:
    return [*x.unbind(axis.of(x))]


def pick(table: Sequence[Any], index: int | slice) -> Any:
    return table[index]


def flatten_table(table: Any) -> list[Tensor]:
    return [table] if isinstance(table, Tensor) else [leaf for item in table for leaf in flatten_table(item)]


def reshape(x: Tensor, size: list[int], has_batch: bool | None) -> Tensor:
    if has_batch is None:
        has_batch = x.numel() != math.prod(size) or len(x) == 1
    return x.reshape([len(x)] * has_batch + size)


def view(x: Tensor, size: list[int], sample_axes: int | None) -> Tensor:
    """What is left over becomes a batch axis, unless `size` has a -1 to take it."""
    leading = max(x.ndim - (sample_axes or x.ndim), 0)
    batch = math.prod(x.shape[:leading]) if -1 in size else x.numel() // math.prod(size)
    return x.reshape([batch] * (batch > 1 or leading > 0) + size)


def transpose(x: Tensor, pairs: list[tuple[Axis, Axis]]) -> Tensor:
    for first, second in pairs:
        x = x.transpose(first.of(x), second.of(x))
    return x


def narrow(x: Tensor, axis: Axis, first: int, length: int) -> Tensor:
    """Negative numbers count from the end."""
    size = x.shape[axis.of(x)]
    start = first - 1 if first > 0 else size + first
    return x.narrow(axis.of(x), start, length if length >= 0 else size - start + length + 1)


def select(x: Tensor, axis: Axis, index: int) -> Tensor:
    return x.select(axis.of(x), index - (index > 0))


def squeeze(x: Tensor, axis: Axis, is_all: bool) -> Tensor:
    return x.squeeze(tuple(range(axis.of(x), x.ndim)) if is_all else axis.of(x))


def replicate(x: Tensor, axis: Axis, count: int) -> Tensor:
    return x.unsqueeze(at := axis.of(x)).expand(*x.shape[:at], count, *x.shape[at:])


def reduce(x: Tensor, axis: Axis, operation: Callable[..., Tensor], keeps_axis: bool) -> Tensor:
    return operation(x, axis.of(x), keeps_axis or x.ndim == 1)


def pad_axis(x: Tensor, axis: Axis, amount: int, value: float) -> Tensor:
    later = x.ndim - 1 - axis.of(x)
    return functional.pad(x, [0, 0] * later + [max(-amount, 0), max(amount, 0)], value=value)


def _channel_axis(x: Tensor) -> int:
    return 0 if x.ndim in (1, 3) else 1


def softmax(x: Tensor, operation: Callable[..., Tensor], over_map: bool) -> Tensor:
    if over_map and x.ndim > 2:
        return operation(x.flatten(-3), -1).view_as(x)
    return operation(x, _channel_axis(x))


def on_batch(x: Tensor, module: nn.Module, sample_axes: Sequence[int]) -> Tensor:
    """For the layers that take a single sample in Torch7, but not in PyTorch."""
    return module(x[None])[0] if x.ndim in sample_axes else module(x)


def scaled(x: Tensor, weight: Any = 1.0, bias: Any = 0.0) -> Tensor:
    """Torch7 matches a tensor with as many values as one sample to that sample, whatever their shapes."""

    def fitted(factor: Any) -> Any:
        is_sample = isinstance(factor, Tensor) and factor.numel() == math.prod(x.shape[1:])
        return factor.reshape(x.shape[1:]) if is_sample else factor

    return x * fitted(weight) + fitted(bias)


def kept_share(x: Tensor, dropout: nn.Dropout) -> Tensor:
    return dropout(x) * (1 - dropout.p)


def subsample(x: Tensor, weight: Tensor, bias: Tensor, kernel: list[int], stride: list[int]) -> Tensor:
    return functional.avg_pool2d(x, kernel, stride, divisor_override=1) * weight[:, None, None] + bias[:, None, None]


def normalize(x: Tensor, p: float, eps: float) -> Tensor:
    if p == math.inf:
        return x / (x.abs().amax(-1, keepdim=True) + eps)
    return x / (x.abs().pow(p).sum(-1, keepdim=True) + eps).pow(1 / p)


def upsample_bilinear(x: Tensor, factor: int, size: list[int] | None) -> Tensor:
    return functional.interpolate(
        x, size or [side * factor for side in x.shape[2:]], mode="bilinear", align_corners=True
    )


def classify_pixels(x: Tensor, classifier: nn.Module) -> Tensor:
    pixels = x.movedim(-3, -1)
    return classifier(pixels.reshape(-1, x.shape[-3])).reshape(*pixels.shape[:-1], -1).movedim(-1, -3)


# In these three, the mean of ones makes up for the zeros past the border.
def subtract_local_mean(x: Tensor, mean: nn.Module) -> Tensor:
    return x - mean(x) / mean(torch.ones_like(x))


def divide_by_local_deviation(x: Tensor, mean: nn.Module, deviation: nn.Module, threshold: nn.Module) -> Tensor:
    return x / threshold(deviation(x) / mean(torch.ones_like(x)))


def normalise_contrast(x: Tensor, mean: nn.Module, variance: nn.Module, least: float | None) -> Tensor:
    """With no fixed `least`, the divisor is at least its own mean over the sample."""
    coverage = mean(torch.ones_like(x))
    centred = x - mean(x) / coverage
    deviation = variance(centred.square()).sqrt() / coverage
    if least is not None:
        return centred / deviation.clamp(min=least)
    return centred / torch.maximum(deviation, deviation.mean((1, 2, 3), keepdim=True).clamp(min=1e-3))
