"""Run batches of patches through PyTorch, for a network that the graph can't hold or that the kernels don't suit."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from patchsweep import devices, forks
from patchsweep.errors import ArgumentError
from patchsweep.geometry import Shape, show_shape
from patchsweep.graph.capture import DoesNotRun, nearly_equal
from patchsweep.graph.contents import memory_of, version
from patchsweep.graph.operators import CHANNELS_LAST
from patchsweep.graph.sources import copied, tensors_in
from patchsweep.memory import show_bytes
from patchsweep.sweep.card.check import failures_of_the_gpu
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.planner import Request
from patchsweep.sweep.tasks import Task

_CACHED_BYTES = 48 << 20  # of all of a batch's maps together
_BATCH = (16, 1024)
_HIDDEN = 4  # allowance for what functions such as attention allocate inside
_VIEWS_OR_COPIES = ("reshape", "reshape_as", "flatten", "ravel", "contiguous")  # by the input's layout


class _Meter(TorchFunctionMode):
    """Adds up the bytes that PyTorch's functions return, and notes a change in place that depends on the layout."""

    def __init__(self) -> None:
        super().__init__()
        self.total, self.needs_usual_layout = 0, False
        self._reshaped = WeakIdKeyDictionary()  # the memory that another layout might have copied

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        versions = [(tensor, version(tensor)) for tensor in tensors_in((args, kwargs))]
        result = func(*args, **(kwargs or {}))
        self.total += sum(tensor.nbytes for tensor in tensors_in(result))
        if getattr(func, "__name__", "") in _VIEWS_OR_COPIES:
            self._reshaped[memory_of(result)] = True
        written = (tensor for tensor, before in versions if version(tensor) != before)
        self.needs_usual_layout |= any(memory_of(tensor) in self._reshaped for tensor in written)
        return result


class TorchBatches:
    """Finds the fastest way to call `net` that gives each patch's own result."""

    def __init__(
        self,
        net: Callable[[Tensor], Any],
        name: str,
        weights: Iterable[Any],
        channels: int,
        patch: Shape,
        repeats: Shape = (),
        may_batch: bool = True,
        device: torch.device = devices.CPU,
    ) -> None:
        net = copied(net).to(device) if device != devices.CPU and isinstance(net, nn.Module) else net
        self._device, self._lock = device, forks.Lock()  # a forward may keep state on its modules
        self._net, self._name, self._repeats, self._layout = net, name, list(repeats), torch.contiguous_format
        self._weight_bytes = sum(tensor.nbytes for tensor in tensors_in([*weights]))
        generator, strengths = torch.Generator().manual_seed(0), torch.tensor([1, -3, 1e6]).view(-1, *[1] * len(patch))
        examples = (torch.rand(channels, 3, *patch, generator=generator) * strengths).numpy()
        try:
            with torch.inference_mode(False), _Meter() as meter:
                alone = np.concatenate([self(examples[:, [number]]) for number in range(3)])
        except Exception as error:  # the user's own code may raise anything
            given = f"{len(repeats) or channels}-channel patches of {show_shape(patch)}"
            raise DoesNotRun(f"{name} does not run on {given}: {error}", past_input=False) from None
        self.features, self._patch_bytes = alone.shape[1], max(meter.total // 3, 32 * examples[:, 0].nbytes)
        self.example_results = torch.from_numpy(alone[:-1])  # of the two ordinary examples
        layouts = [CHANNELS_LAST.get(len(patch), torch.contiguous_format), torch.contiguous_format]
        layouts = layouts[meter.needs_usual_layout :]
        self._is_batched = any(self._agrees(layout, examples, alone) for layout in layouts * may_batch)

    def _agrees(self, layout: torch.memory_format, examples: np.ndarray, alone: np.ndarray) -> bool:
        """`forward` may mix the patches of a batch, or take a view that needs PyTorch's usual layout.

        The last example is far stronger than the others, and is there only to disturb them.
        """
        self._layout = layout
        try:
            return nearly_equal(torch.from_numpy(self(examples.copy())[:-1]), torch.from_numpy(alone[:-1]))
        except Exception:  # the user's own code may raise anything
            return False

    @torch.no_grad()
    def __call__(self, patches: np.ndarray) -> np.ndarray:
        """(C, N, *patch) -> (N, F)."""
        with np.errstate(over="ignore"):
            channels = patches.astype(np.float32, copy=False)[self._repeats or slice(None)]
        batch = torch.from_numpy(channels).transpose(0, 1).contiguous(memory_format=self._layout)
        with self._lock, torch.autocast(self._device.type, enabled=False), devices.working_on(self._device):
            outputs = tensors_in(self._net(devices.upload(batch, self._device)))
        if len(outputs) != 1:
            raise ValueError(f"it returns {len(outputs)} tensors, but one is needed")
        return outputs[0].reshape(len(batch), -1).float().numpy(force=True)

    def run(self, plan: Plan, tasks: Iterable[Task]) -> Iterator[Any]:
        for task in tasks:
            with contextlib.nullcontext() if self._device == devices.CPU else failures_of_the_gpu():
                rows = self(task.pixels)
            task.sink(np.ascontiguousarray(rows), 1)
            yield task.finish()

    def plan(self, request: Request) -> Plan:
        fixed = request.reserved + self._weight_bytes
        each, patches = _HIDDEN * self._patch_bytes, request.size[0]
        if request.memory and fixed + each > request.memory:
            needs = f"one patch needs {show_bytes(fixed + each)}"
            raise ArgumentError(f"memory={show_bytes(request.memory)} is too little for this network: {needs}")
        wanted = (
            int(np.clip((request.card_bytes // _HIDDEN or _CACHED_BYTES) // self._patch_bytes, *_BATCH))
            if self._is_batched
            else 1
        )
        batch, point = max(min(wanted, patches, (request.budget - fixed) // each), 1), request.size[1:]
        layers = ((self._name, "torch"),)
        return Plan(point, point, request.threads, fixed + batch * each, request.budget, 0, layers, patches, batch)
