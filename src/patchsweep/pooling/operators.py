"""The kernels as PyTorch operators, with their shapes for the compiler and their derivatives.

The dispatcher takes as long as pooling 100,000 values does, so plain tensors in eager mode go around it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _dispatch_keys, _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from patchsweep.errors import PoolError
from patchsweep.geometry import Shape
from patchsweep.pooling.plan import Plan, plan_for
from patchsweep.pooling.windows import Pooling, checked_pooling

_POOLING = "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
_INPUT = "SymInt[] input_shape, bool channels_last"
_library = torch.library.Library("patchsweep", "DEF")
_INFERENCE_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU).add(torch._C.DispatchKey.AutocastCPU)
_AUTOGRAD_KEYS = _INFERENCE_KEYS.add(torch._C.DispatchKey.AutogradCPU).add(torch._C.DispatchKey.ADInplaceOrView)
_PLAIN_KEYS = _INFERENCE_KEYS.raw_repr(), _AUTOGRAD_KEYS.raw_repr()


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in this machine's memory as they are, and no mode watches the operators."""
    return _dispatch_keys(tensor).raw_repr() in _PLAIN_KEYS and not _len_torch_dispatch_stack()


def wants_standard_operators() -> bool:
    """Forward-mode derivatives and torch.func need PyTorch's rules, and a traced program should load anywhere."""
    return forward_ad._current_level >= 0 or _are_functorch_transforms_active() or _get_tracing_state() is not None


def _pooling(kernel_size: Shape, *others: Any) -> Pooling:
    return checked_pooling(len(kernel_size), kernel_size, *others)


def _new_outputs(like: Tensor, shape: Shape, channels_last: bool, pooling: Pooling, dtype: torch.dtype) -> Tensor:
    return like.new_empty_strided(shape, pooling.dense_strides(shape, channels_last), dtype=dtype)


def _possible(plan: Plan) -> Plan:
    if not plan.is_possible:
        raise PoolError(f"the operator can't take {plan.dtype} of shape {plan.input.shape}; call max_pool3d uncompiled")
    return plan


def _forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    pooling, keeps_codes = _pooling(*arguments[:5]), arguments[5:] != (False,)
    plan = _possible(plan_for(x.shape, x.stride(), x.dtype, len(pooling.kernel), *pooling))
    codes = plan.output.new(plan.code_type) if keeps_codes else x.new_empty(0, dtype=plan.code_type)
    return plan.values(x, codes if keeps_codes else None), codes


def _forward_shapes(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    pooling, keeps_codes = _pooling(*arguments[:5]), arguments[5:] != (False,)
    layout = pooling.output_shape(x.shape), pooling.channels_come_last(x.shape, x.stride()), pooling
    codes = _new_outputs(x, *layout, pooling.code_type) if keeps_codes else x.new_empty(0, dtype=pooling.code_type)
    return _new_outputs(x, *layout, x.dtype), codes


@functools.lru_cache(maxsize=512)
def _dense_plan(pooling: Pooling, shape: Shape, dtype: torch.dtype, channels_last: bool) -> Plan:
    return _possible(Plan(pooling, shape, pooling.dense_strides(shape, channels_last), dtype, channels_last))


def _plan_behind(values: Tensor | None, codes: Tensor, shape: Shape, channels_last: bool, *arguments: Any) -> Plan:
    plan = _dense_plan(
        _pooling(*arguments), tuple(shape), torch.float32 if values is None else values.dtype, channels_last
    )
    if codes.dtype != plan.code_type or any(
        each.shape != plan.output.shape for each in (values, codes) if each is not None
    ):
        raise PoolError(
            f"this pooling's gradient and its {plan.code_type} codes must have the shape {plan.output.shape}"
        )
    return plan


def _backward(gradient: Tensor, codes: Tensor, *described: Any) -> Tensor:
    return _plan_behind(gradient, codes, *described).gradient(gradient, codes)


def _backward_shape(gradient: Tensor, codes: Tensor, shape: Shape, channels_last: bool, *arguments: Any) -> Tensor:
    return _new_outputs(gradient, shape, channels_last, _pooling(*arguments), gradient.dtype)


def _indices(codes: Tensor, *described: Any) -> Tensor:
    return _plan_behind(None, codes, *described).indices(codes)


def _indices_shape(codes: Tensor, shape: Shape, channels_last: bool, *arguments: Any) -> Tensor:
    return _new_outputs(codes, codes.shape, channels_last, _pooling(*arguments), torch.int64)


def _define(name: str, schema: str, kernel: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """`torch.library.custom_op` would import the compiler at the first call, which takes over a second."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"patchsweep::{name}", shapes, lib=_library)
    return getattr(torch.ops.patchsweep, name).default


forward = _define(
    "max_pool3d", f"(Tensor input, {_POOLING}, bool keeps_codes=True) -> (Tensor, Tensor)", _forward, _forward_shapes
)
backward = _define(
    "max_pool3d_backward", f"(Tensor grad, Tensor codes, {_INPUT}, {_POOLING}) -> Tensor", _backward, _backward_shape
)
indices = _define("max_pool3d_indices", f"(Tensor codes, {_INPUT}, {_POOLING}) -> Tensor", _indices, _indices_shape)


def described(x: Tensor, pooling: Pooling) -> tuple[Any, ...]:
    """The arguments of `backward` and `indices` after their tensors."""
    return x.shape, pooling.channels_come_last(x.shape, x.stride()), *pooling


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.described = described(inputs[0], _pooling(*inputs[1:6]))
    ctx.save_for_backward(output[1])


def _differentiate_forward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    return backward(gradient, *ctx.saved_tensors, *ctx.described), *[None] * 6


def _keep_for_double_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.described = inputs[2:]
    ctx.save_for_backward(inputs[1])


def _differentiate_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Each output takes its winner's value. Dilation can leave a window nothing but padding, and so no winner."""
    (codes,), (shape, _, *pooling) = ctx.saved_tensors, ctx.described
    size = shape[-len(pooling[0]) :]
    is_empty = forward(torch.zeros(1, *size, device="cpu"), *pooling, False)[0].isinf()
    winners = indices(codes, *ctx.described).masked_fill(is_empty, 0).reshape(*shape[: -len(size)], -1)
    picked = gradient.reshape(*winners.shape[:-1], math.prod(size)).gather(-1, winners)
    return picked.view(codes.shape).masked_fill(is_empty, 0), *[None] * 8


torch.library.register_autograd(forward, _differentiate_forward, setup_context=_keep_for_backward, lib=_library)
torch.library.register_autograd(
    backward, _differentiate_backward, setup_context=_keep_for_double_backward, lib=_library
)


class _Direct(torch.autograd.Function):
    """`forward` and its derivative, without the dispatcher. The codes come in a tuple, which autograd does not open."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, job: tuple[Plan, Tensor]) -> Tensor:
        ctx.plan, codes = job
        ctx.save_for_backward(codes)
        return job[0].values(x, codes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        plan, (codes,) = ctx.plan, ctx.saved_tensors
        if not is_compiling() and is_plain(gradient) and not gradient.requires_grad:
            return plan.gradient(gradient, codes), None
        return backward(gradient, codes, plan.input.shape, plan.channels_last, *plan.pooling), None


_record = super(torch.autograd.Function, _Direct).apply  # what `apply` adds to this is for torch.func alone


def pool_directly(x: Tensor, plan: Plan, return_indices: bool) -> Any:
    needs_gradient = x.requires_grad and torch.is_grad_enabled()
    if not needs_gradient and not return_indices:
        return plan.values(x)
    codes = plan.output.new(plan.code_type)
    values = _record(x, (plan, codes)) if needs_gradient else plan.values(x, codes)
    return (values, plan.indices(codes)) if return_indices else values
