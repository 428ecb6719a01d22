"""Capture a network as a graph by running it on example patches and watching the PyTorch functions that it calls.

Any `forward` will do, loops and branches on shapes included, and nothing of PyTorch's compiler is imported.
"""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from patchsweep.errors import ArgumentError, LayerError
from patchsweep.geometry import Shape, minus, per_axis, show_shape
from patchsweep.graph.builder import BATCH, Builder, Traced, Unshareable
from patchsweep.graph.operators import evaluate
from patchsweep.graph.rules import REASONS, RULES, Constant
from patchsweep.graph.sources import Derived, Member, bind, map_leaves
from patchsweep.graph.table import MOST_VALUES, Graph

_VIEWS = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat"),
    *("permute", "transpose", "movedim", "getitem", "narrow", "select", "chunk", "split", "unbind", "flip"),
}
_COPIES = {"contiguous", "clone", "to", "float", "double", "type", "type_as", "cpu"}
_READS_VALUES = {"bool", "item", "int", "index", "float", "tolist", "numpy", "array", "equal", "allclose"}


class DoesNotRun(LayerError):
    """The network itself fails on the example patches. `past_input` tells that a convolution had accepted them."""

    past_input = False


def _tensors(value: Any) -> list[Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _plain_name(function: Callable[..., Any]) -> str:
    """`relu_`, `__iadd__` and `_threshold` become `relu`, `add` and `threshold`."""
    name = getattr(function, "__name__", repr(function))
    return name.strip("_").removeprefix("i") if name[3:-2] in RULES and name[:3] == "__i" else name.strip("_")


class _Tracer(TorchFunctionMode):
    """A tensor that depends on the patch maps to a Traced, or to the error to raise if the output needs it."""

    def __init__(self, net: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.builder = Builder(example.shape[1], tuple(example.shape[2:]))
        self.traced = WeakIdKeyDictionary({example: Traced(0, tuple(example.shape))})
        members = itertools.chain(net.named_parameters(), net.named_buffers())
        self.sources = WeakIdKeyDictionary({tensor: Member(path) for path, tensor in members})
        self.running: list[tuple[str, nn.Module]] = [("", net)]

    def place(self, function: str = "") -> str:
        path, module = self.running[-1]
        layer = f"layer '{path}' ({type(module).__name__})" if path else type(module).__name__
        return f"{function} in {layer}" if function and next(module.children(), None) is not None else layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs, outputs = _tensors((args, kwargs)), _tensors(result)
        values = [self.traced[tensor] for tensor in inputs if tensor in self.traced]
        name = _plain_name(func)
        if not values:
            self._follow_constants(func, args, kwargs, result)
            return result
        if not outputs and name in _READS_VALUES:
            raise LayerError(f"{self.place(name)} can't be shared: it reads the patch's values in Python")
        if name == "setitem":
            outputs = inputs[:1]
        refusal = next((value for value in values if isinstance(value, LayerError)), None)
        recorded: list[Any] = []
        if outputs and not refusal:
            self.builder.layer, self.builder.module = self.place(name), self.running[-1][0]
            try:
                recorded = self._record(name, func, args, kwargs, outputs)
            except Unshareable as reason:
                refusal = LayerError(f"{self.place(name)} can't be shared: it {reason}")
        refusal = refusal or LayerError(f"{self.place(name)} can't be shared: its indices are used")
        self.traced.update(zip(outputs, itertools.chain(recorded, itertools.repeat(refusal)), strict=False))
        return result

    def _follow_constants(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not any(tensor in self.sources for tensor in _tensors((args, kwargs))):
            return
        source = Derived(func, *map_leaves(self._source, (args, kwargs)))
        parts = enumerate(result) if isinstance(result, tuple | list) else [(None, result)]
        for index, part in parts:
            if isinstance(part, Tensor) and not isinstance(self.sources.get(part), Member):
                self.sources[part] = source if index is None else Derived(_item, (source, index))

    def _source(self, leaf: Any) -> Any:
        return self.sources.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf

    def _describe(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return self.traced.get(leaf) or Constant(self._source(leaf), tuple(leaf.shape))

    def _record(self, name: str, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> list[Traced]:
        first = self.traced.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if first and name in _COPIES and outputs[0].is_floating_point():
            return [first]
        only_crops = name == "pad" and max(args[1]) <= 0
        if first and (name in _VIEWS or only_crops):
            if name == "getitem" and any(index in self.traced for index in _tensors(args[1])):
                raise Unshareable("picks values by the patch's content")
            positions = first.positions()
            if only_crops:
                return [first.rearranged(torch.constant_pad_nd(positions, args[1]))]
            view: Any = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}.get(name, func)
            return [first.rearranged(order) for order in _tensors(view(positions, *args[1:], **kwargs))]
        if name not in RULES:
            raise Unshareable(REASONS.get(name, f"calls {name}, which the layer graph can't hold"))
        args, kwargs = map_leaves(self._describe, (args, kwargs))
        try:
            call = inspect.signature(RULES[name]).bind(self.builder, tuple(outputs[0].shape), *args, **kwargs)
        except TypeError as error:
            raise Unshareable(f"calls {name} with options that the layer graph can't hold ({error})") from None
        return [RULES[name](*call.args, **call.kwargs)]


def _item(sequence: Any, index: int) -> Any:
    return sequence[index]


@contextlib.contextmanager
def _watched(net: nn.Module, running: list[tuple[str, nn.Module]]) -> Iterator[None]:
    """Put the network in eval mode and keep a stack of its running modules, then leave it as it was."""

    def enter(path: str, module: nn.Module, _: Any) -> None:
        running.append((path, module))

    def leave(*_: Any) -> None:
        running.pop()

    with contextlib.ExitStack() as undo:
        for path, module in net.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise LayerError(
                    f"{path or 'the network'} is TorchScript, which hides its layers; pass the original module"
                )
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            undo.enter_context(module.register_forward_pre_hook(functools.partial(enter, path)))
            undo.enter_context(module.register_forward_hook(leave))
        yield


@torch.no_grad()
def capture(net: nn.Module, channels: int, patch: Shape) -> Graph:
    """The graph of `net` in eval mode on (N, channels, *patch). Its tensors are Sources in `net`."""
    if channels * math.prod(patch) > MOST_VALUES:
        raise ArgumentError(f"a patch of {show_shape((channels, *patch))} is past the limit of {MOST_VALUES:,} values")
    like = next((p for p in itertools.chain(net.parameters(), net.buffers()) if p.is_floating_point()), torch.empty(0))
    patches = torch.rand(BATCH, channels, *patch, generator=torch.Generator().manual_seed(0)).to(like)
    example = patches.clone()
    tracer = _Tracer(net, example)
    with _watched(net, tracer.running):
        try:
            with tracer:
                expected = net(example)
        except LayerError:
            raise
        except Exception as error:  # the user's own code may raise anything
            given = f"{channels}-channel patches of {show_shape(patch)}"
            failure = DoesNotRun(f"{tracer.place()} does not run on {given}: {error}")
            failure.past_input = any(node.op == "conv" for node in tracer.builder.nodes)
            raise failure from None
        graph = _finish(tracer, expected, patch)
        _check(graph, net, patches, expected)
    return graph


def _finish(tracer: _Tracer, output: Any, patch: Shape) -> Graph:
    builder, place = tracer.builder, tracer.place()
    if not isinstance(output, Tensor):
        raise LayerError(f"{place} returns a {type(output).__name__}, but a patch network returns one tensor")
    value = tracer.traced.get(output) or LayerError(f"the output of {place} does not come from PyTorch functions")
    if isinstance(value, LayerError):
        raise value
    builder.layer = "the output"
    try:
        last = builder.as_map(value.flattened())
    except Unshareable as reason:
        raise LayerError(f"{place} can't be shared: it {reason}") from None
    return Graph(tuple(builder.nodes), patch).ending_at(last)


def _check(graph: Graph, net: nn.Module, patches: Tensor, expected: Tensor) -> None:
    """Refuse a graph that missed something, such as a write through a view."""
    if any(any(node.window.padding) for node in graph.nodes):
        return  # the dense rewrite refuses these by layer
    expected = expected.reshape(BATCH, -1).nan_to_num()
    actual = evaluate(bind(graph, net), patches).reshape(BATCH, -1).nan_to_num()
    if (actual - expected).abs().max() > torch.finfo(expected.dtype).eps ** 0.5 * expected.abs().max():
        name = type(net).__name__
        raise LayerError(f"{name} can't be shared: it is random, or changes a tensor in place through a view")


def capture_if_obvious(net: nn.Module, patch: Any) -> Graph | None:
    """Capture `net` on the channels and rank of its first convolution, or return None if those don't suit it."""
    if not isinstance(net, nn.Module):
        raise ArgumentError(f"net must be a torch.nn.Module, not a {type(net).__name__}")
    first = next((module for module in net.modules() if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)), None)
    if first is None or not first.in_channels:
        return None
    size = per_axis("patch", patch, len(first.kernel_size))
    try:
        return capture(net, first.in_channels, size)
    except DoesNotRun as failure:
        if failure.past_input or min(minus(size, first.kernel_size)) < 0:
            raise
        return None
