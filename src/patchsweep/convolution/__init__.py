"""Differentiable convolution on the kernels, in place of PyTorch's wherever that pays."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patchsweep.convolution.prepared import Sliding, convolved, weight_gradient
from patchsweep.kernels.vector import LANES
from patchsweep.pooling.operators import is_plain, wants_standard_operators

_CONVOLUTIONS = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}
_LEAST_WORK, _LEAST_PIXELS = LANES << 20, 16 * LANES  # less would not pay for packing the weights
_MOST_SUMS = 1 << 26  # each thread has a gradient of its own
LaterGain = Callable[[Tensor], float]  # for a convolution's weights, how much later layers magnify its errors


def _suits(*tensors: Tensor | None) -> bool:
    return all(each is None or (each.dtype == torch.float32 and is_plain(each)) for each in tensors)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sliding: Sliding, gain: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.sliding = sliding
        return convolved(x, weight.detach().numpy(), bias, sliding, is_backward=False, later_gain=gain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), sliding, wanted = ctx.saved_tensors, ctx.sliding, [*ctx.needs_input_grad[:3]]
        found: list[Tensor | None] = [None] * 3
        if not torch.is_grad_enabled() and _suits(gradient) and not wants_standard_operators():
            if wanted[0] and (back := sliding.reversed(weight.shape[2:])):
                turned = weight.detach().numpy().swapaxes(0, 1)[:, :, *[slice(None, None, -1)] * (x.ndim - 2)]
                found[0] = convolved(gradient, turned, None, back, is_backward=True)
            if wanted[1]:
                found[1] = weight_gradient(x, gradient, weight, sliding)
            if wanted[2]:
                found[2] = gradient.sum([0, *range(2, x.ndim)])
        if any(left := [wants and own is None for wants, own in zip(wanted, found, strict=True)]):
            others = torch.ops.aten.convolution_backward(
                gradient, x, weight, weight.shape[:1], *sliding, False, [0] * (x.ndim - 2), 1, left
            )
            found = [other if is_left else own for is_left, own, other in zip(left, found, others, strict=True)]
        return *found, None, None


def _on_kernels(
    rank: int, later_gain: LaterGain, input: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Any = 1,
    padding: Any = 0, dilation: Any = 1, groups: int = 1,
) -> Tensor | None:  # fmt: skip
    """None for what is left to PyTorch, which also reports what is wrong."""
    if not _suits(input, weight, bias) or not input.ndim == weight.ndim == rank + 2 or groups != 1:
        return None
    is_whole = input.shape[1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])
    if not is_whole or not (sliding := Sliding.of(rank, stride, padding, dilation)):
        return None
    size = sliding.output_size(input.shape[2:], weight.shape[2:])
    pixels = len(input) * math.prod(size) * (min(size) > 0)
    pays = pixels >= _LEAST_PIXELS and pixels * weight.numel() >= _LEAST_WORK
    if not pays or weight.numel() * torch.get_num_threads() > _MOST_SUMS:
        return None
    return _Convolution.apply(input, weight, bias, sliding, later_gain(weight))


class _OwnConvolutions(TorchFunctionMode):
    def __init__(self, later_gain: LaterGain) -> None:
        super().__init__()
        self._later_gain = later_gain

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_own = func in _CONVOLUTIONS and {*types} <= {Tensor} and not torch.is_autocast_enabled("cpu")
        result = _on_kernels(_CONVOLUTIONS[func], self._later_gain, *args, **kwargs or {}) if is_own else None
        return func(*args, **kwargs or {}) if result is None else result


def own_convolutions(
    device: torch.device, later_gain: LaterGain = lambda _: 0.0
) -> contextlib.AbstractContextManager[Any]:
    """Within it, large float32 convolutions on the processor run on the kernels, and give channels-last results."""
    is_watched = torch.compiler.is_compiling() or wants_standard_operators() or torch._C._len_torch_function_stack()
    return contextlib.nullcontext() if is_watched or device.type != "cpu" else _OwnConvolutions(later_gain)
