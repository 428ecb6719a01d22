"""Keep a graph true to a network that its owner may change between calls."""

import contextlib
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules

from patchsweep.pooling.layers import MaxPool3d
from patchsweep.pooling.operators import wants_standard_operators

Result = TypeVar("Result")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SIMPLE = (bool, int, float, str, tuple, list, type(None))
_OWN_TRAIN_MODE = (nn.RReLU, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)  # which `follow_mode` lacks


def fingerprint(net: nn.Module) -> Hashable | None:
    """All that the graph of PyTorch's own layers depends on, besides their modes and their tensors' values.

    None if the network has hooks or other code of its own, which may read anything and must run at each call.
    """
    if any(getattr(modules, f"_global{name}") for name in _HOOKS):
        return None
    parts: list[Any] = []
    for path, module in net.named_modules(remove_duplicate=False):
        kind, attributes = type(module), vars(module)
        settings = {name: value for name, value in attributes.items() if name[0] != "_" and name != "training"}
        is_stock = kind is MaxPool3d or (
            kind.__module__.startswith("torch.nn.modules.") and kind not in _OWN_TRAIN_MODE
        )
        is_simple = all(isinstance(value, _SIMPLE) for value in settings.values())
        if not is_stock or not is_simple or any(attributes[name] for name in _HOOKS):
            return None
        members = (module._parameters | module._buffers).values()
        parts.append((path, kind, repr(settings), *(None if m is None else m.shape for m in members)))
    return (*parts, *(path for path, _ in net.named_parameters()))  # which lists tied weights once


def is_transformed() -> bool:
    """Whether `torch.func`, tracing, export or the like would record a capture's example, or fail on it."""
    return wants_standard_operators() or bool(torch._C._len_torch_dispatch_stack())


def outside_transforms(net: nn.Module, work: Callable[[], Result]) -> Result:
    """Run `work` on a thread that no transform watches, with plain stand-ins for the tensors that one has wrapped."""

    def run() -> Result:
        stand_ins: dict[int, Tensor] = {}
        tables: list[Any] = [table for module in net.modules() for table in (module._parameters, module._buffers)]
        with contextlib.ExitStack() as undo:
            for table in tables:
                for name, tensor in table.items():
                    if tensor is not None and _is_wrapped(tensor):
                        undo.callback(table.__setitem__, name, tensor)
                        ones = torch.ones(tensor.shape, dtype=tensor.dtype, device=tensor.device)
                        table[name] = stand_ins.setdefault(id(tensor), ones.requires_grad_(ones.is_floating_point()))
            return work()

    with ThreadPoolExecutor(1, "patchsweep-capture") as thread:
        return thread.submit(run).result()


def _is_wrapped(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
