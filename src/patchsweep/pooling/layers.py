"""Drop-ins for PyTorch's 3D max pool, which hand to PyTorch's operator whatever the kernels don't take."""

from typing import Any, no_type_check

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary

from patchsweep.errors import PoolError
from patchsweep.pooling import operators
from patchsweep.pooling.operators import is_plain, pool_directly, wants_standard_operators
from patchsweep.pooling.plan import DTYPES, Plan, plan_for
from patchsweep.pooling.windows import Pooling, checked_pooling


def max_pool(
    x: Tensor, rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, indices: bool
) -> Any:
    """Pool the last `rank` axes, of which there may be 1 to 3."""
    if not is_compiling() and is_plain(x) and not wants_standard_operators():
        try:
            plan = plan_for(x.shape, x.stride(), x.dtype, rank, kernel_size, stride, padding, dilation, ceil_mode)
        except TypeError:  # a list can't be a key
            lists = (tuple(a) if type(a) is list else a for a in (kernel_size, stride, padding, dilation))
            plan = _plan_by_value(x, rank, *lists, ceil_mode)
        if plan.is_possible:
            return pool_directly(x, plan, indices)
        return _standard(x, plan.pooling, indices)
    pooling = checked_pooling(rank, kernel_size, stride, padding, dilation, ceil_mode)
    pooling.output_shape(x.shape)
    is_suited = x.is_cpu and x.layout == torch.strided and x.dtype in DTYPES and x.numel() > 0
    if not is_suited or torch.compiler.is_exporting() or wants_standard_operators():
        return _standard(x, pooling, indices)
    values, codes = operators.forward(x, *pooling, indices or (x.requires_grad and torch.is_grad_enabled()))
    return (values, operators.indices(codes, *operators.described(x, pooling))) if indices else values


def _plan_by_value(x: Tensor, rank: int, *arguments: Any) -> Plan:
    try:
        return plan_for(x.shape, x.stride(), x.dtype, rank, *arguments)
    except TypeError:  # nor can an array
        return plan_for(x.shape, x.stride(), x.dtype, rank, *checked_pooling(rank, *arguments))


def _standard(x: Tensor, pooling: Pooling, indices: bool) -> Any:
    return getattr(functional, f"max_pool{len(pooling.kernel)}d")(x, *pooling, indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`torch.nn.functional.max_pool3d`, with the same values, indices, gradients and layout, and faster on a CPU.

    `input` is (N, C, D, H, W) or (C, D, H, W). The first maximum of a window wins, or else its last NaN. For the
    gradient it keeps one byte for each output (two for windows past 256 cells), and not the input.

    >>> values, indices = max_pool3d(torch.tensor([[[[1.0, 5.0, 5.0, 2.0]]]]), (1, 1, 2), 1, return_indices=True)
    >>> values.flatten().tolist(), indices.flatten().tolist()
    ([5.0, 5.0, 5.0], [1, 1, 2])
    """
    if has_torch_function_unary(input):
        arguments = input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
        return handle_torch_function(max_pool3d, (input,), *arguments)
    if not isinstance(input, Tensor):
        raise PoolError(f"the input must be a tensor, not a {type(input).__name__}")
    if _is_any_autocast_enabled() and torch.is_autocast_enabled("cpu") and input.is_cpu and not return_indices:
        input = input.float() if input.dtype in (torch.bfloat16, torch.float16) else input  # as PyTorch's does
    return max_pool(input, 3, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


class MaxPool3d(nn.MaxPool3d):
    """`torch.nn.MaxPool3d` on `max_pool3d`.

    >>> MaxPool3d(3, stride=2, padding=1)(torch.rand(2, 8, 5, 6, 7)).shape
    torch.Size([2, 8, 3, 3, 4])
    """

    @no_type_check  # TorchScript must infer the result, which is one tensor or two
    def forward(self, input: Tensor):
        if torch.jit.is_scripting():
            return functional.max_pool3d(
                input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
            )
        else:
            return max_pool3d(
                input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode, self.return_indices
            )
