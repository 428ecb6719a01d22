"""A device that stands in for a CUDA card: its values lie in main memory, but it refuses what a card would.

Mixing its tensors with the processor's fails, and so does reading one as a NumPy array. It can't show anything about
streams, cuDNN or speed. Installing it changes PyTorch for good, so tests do that in a process of their own.
"""

import collections
import contextlib
import types

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from patchsweep import devices

aten = torch.ops.aten
calls = collections.Counter()
_COPIES = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)
_libraries = []


class OnCard(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device="card:0")
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"OnCard({self.held})"

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnCard(inner["held"])

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert a card's tensor to NumPy")
        return self.cpu().numpy(force=True)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, func, _, args=(), kwargs=None):
        kwargs, given = dict(kwargs or {}), tree_leaves((args, kwargs))
        calls[func.overloadpacket.__name__] += 1
        checked = [args[0], *args[2:]] if func in _INDEXING else [] if func in _COPIES else given
        if strays := [each for each in checked if type(each) in (torch.Tensor, torch.nn.Parameter) and each.ndim]:
            raise RuntimeError(f"{func} got a tensor of shape {strays[0].shape} that is not on the card")
        leaves = kwargs.get("device") == devices.CPU
        kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        if func is aten.convolution_overrideable.default:
            func = aten.convolution.default
        if func is aten.convolution_backward_overrideable.default:
            func, args = aten.convolution_backward.default, (*args[:3], [len(args[2])], *args[3:])
        args, kwargs = tree_map(lambda each: getattr(each, "held", each), (args, kwargs))
        owners = {id(getattr(each, "held", each)): each for each in given if func._schema.is_mutable}

        def wrapped(each):
            if not isinstance(each, torch.Tensor) or leaves:
                return each
            return owners[id(each)] if id(each) in owners else OnCard(each)

        return tree_map(wrapped, func(*args, **kwargs))


def install(free_bytes=1 << 30):
    _setup_privateuseone_for_python_backend("card")
    torch.card.get_amp_supported_dtype = lambda: [torch.bfloat16]
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for name, make in (("empty.memory_format", torch.empty), ("empty_strided", torch.empty_strided)):
        library.impl(name, lambda *a, make=make, **k: OnCard(make(*a, **k | {"device": "cpu"})), "PrivateUse1")
    stream = types.SimpleNamespace(synchronize=lambda: None, wait_stream=lambda _: None)
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    answers |= {"mem_get_info": (free_bytes,) * 2, "Stream": stream, "current_stream": stream, "synchronize": None}
    answers |= {"stream": contextlib.nullcontext(), "get_device_capability": (7, 0), "get_device_name": "a pretence"}
    cuda = types.SimpleNamespace(**{name: lambda *_, value=value: value for name, value in answers.items()})
    cuda.default_generators = [torch.Generator()]
    devices.CARD, devices.cuda = "card", cuda
    devices.pinned = lambda shape: torch.empty(shape)
    torch.Tensor.pin_memory, OnCard.record_stream = torch.Tensor.clone, lambda *_: None
