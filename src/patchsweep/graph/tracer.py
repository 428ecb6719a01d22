"""Watch the PyTorch functions that a network calls, and turn each into graph nodes."""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from patchsweep.errors import LayerError
from patchsweep.graph.builder import BATCH, Builder, Traced, Unshareable
from patchsweep.graph.rules import REASONS, RULES, Constant
from patchsweep.graph.sources import Derived, Member, map_leaves, tensors_in

_VIEWS = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat"),
    *("permute", "transpose", "movedim", "getitem", "narrow", "select", "chunk", "split", "unbind", "flip"),
    "expand_as",
}
_COPIES = {"contiguous", "clone", "to", "float", "double", "type", "type_as", "cpu", "as_tensor"}
_READS_VALUES = {
    "__bool__",
    "__int__",
    "__index__",
    "__float__",
    "__array__",
    "item",
    "tolist",
    "numpy",
    "equal",
    "allclose",
}


class ReadsValues(LayerError):
    """The network takes its input's values into Python, so what it does may differ from one input to the next."""


def _plain_name(function: Callable[..., Any]) -> str:
    """`relu_`, `__iadd__` and `_threshold` become `relu`, `add` and `threshold`."""
    name = getattr(function, "__name__", repr(function))
    return name.strip("_").removeprefix("i") if name[3:-2] in RULES and name[:3] == "__i" else name.strip("_")


def _item(sequence: Any, index: int) -> Any:
    return sequence[index]


class Tracer(TorchFunctionMode):
    """A tensor that depends on the input maps to a Traced, or to the error to raise if the output needs it."""

    def __init__(self, net: nn.Module, example: Tensor, verb: str) -> None:
        super().__init__()
        self.verb = verb
        self.builder = Builder(example.shape[1], tuple(example.shape[2:]), "meta" if example.is_meta else "cpu")
        self.traced = WeakIdKeyDictionary({example: self.builder.traced(0, tuple(example.shape))})
        members = itertools.chain(net.named_parameters(), net.named_buffers())
        self.sources = WeakIdKeyDictionary({tensor: Member(path) for path, tensor in members})
        self.running: list[tuple[str, nn.Module]] = [("", net)]

    def place(self, function: str = "") -> str:
        path, module = self.running[-1]
        layer = f"layer '{path}' ({module._get_name()})" if path else module._get_name()
        return f"{function} in {layer}" if function and next(module.children(), None) is not None else layer

    def refusal(self, function: str, reason: object) -> str:
        return f"{self.place(function)} can't be {self.verb}: it {reason}"

    def enter(self, path: str, module: nn.Module, _: Any) -> None:
        """A module that sets `is_one_layer` answers for the modules inside it."""
        self.running.append(self.running[-1] if getattr(self.running[-1][1], "is_one_layer", False) else (path, module))

    def leave(self, _: nn.Module, __: Any, output: Any) -> None:
        """Note which node a module returned, if it returned all of it and in order."""
        path, nodes = self.running.pop()[0], self.builder.nodes
        value = self.traced.get(output) if isinstance(output, Tensor) else None
        if path != self.running[-1][0] and isinstance(value, Traced) and self.builder.is_whole(value):
            nodes[value.node] = replace(nodes[value.node], output_of=(*nodes[value.node].output_of, path))

    def value_of(self, tensor: Tensor) -> Traced | LayerError | None:
        return self.traced.get(tensor)

    def remember(self, tensor: Tensor, value: Traced | LayerError) -> None:
        self.traced[tensor] = value

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _plain_name(func)
        if name in ("to", "type_as") and args[0] not in self.traced and (model := tensors_in(args[1:2])):
            func, args, kwargs = Tensor.to, (args[0], model[0].dtype), {}  # a constant takes only the type
        inputs = tensors_in((args, kwargs))
        values = [value for tensor in inputs if (value := self.value_of(tensor))]
        if not values:
            result = func(*args, **kwargs)
            self._follow_constants(func, args, kwargs, result)
            return result
        if getattr(func, "__name__", "") in _READS_VALUES:
            raise ReadsValues(self.refusal(name, "reads its input's values in Python"))
        result = self.run(func, args, kwargs)
        outputs = inputs[:1] if name == "setitem" else tensors_in(result)
        refusal = next((value for value in values if isinstance(value, LayerError)), None)
        recorded: list[Any] = []
        if outputs and not refusal:
            self.builder.layer, self.builder.module = self.place(name), self.running[-1][0]
            try:
                recorded = self._record(name, func, args, kwargs, outputs)
            except Unshareable as reason:
                refusal = LayerError(self.refusal(name, reason))
        refusal = refusal or LayerError(self.refusal(name, "gives indices that are used"))
        for output, value in zip(outputs, itertools.chain(recorded, itertools.repeat(refusal)), strict=False):
            self.remember(output, value)
        return result

    def _follow_constants(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not any(tensor in self.sources for tensor in tensors_in((args, kwargs))):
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

    def viewed(self, value: Traced, view: Callable[[Tensor], Any]) -> list[Traced]:
        return [value.rearranged(order) for order in tensors_in(view(value.positions()))]

    def _record(self, name: str, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> list[Traced]:
        first = self.traced.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if first and name in _COPIES and outputs[0].is_floating_point():
            return [first]
        if first and name in _VIEWS:
            if name == "getitem" and any(index in self.traced for index in tensors_in(args[1])):
                raise Unshareable("picks values by its input's content")
            view: Any = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}.get(name, func)
            return self.viewed(first, lambda positions: view(positions, *args[1:], **kwargs))
        if name not in RULES:
            raise Unshareable(REASONS.get(name, f"calls {name}, which the layer graph can't hold"))
        args, kwargs = map_leaves(self._describe, (args, kwargs))
        try:
            call = inspect.signature(RULES[name]).bind(self.builder, tuple(outputs[0].shape), *args, **kwargs)
        except TypeError as error:
            raise Unshareable(f"calls {name} with options that the layer graph can't hold ({error})") from None
        return [RULES[name](*call.args, **call.kwargs)]


class ImageTracer(Tracer):
    """Traces an image of any size at no cost, as meta tensors: they have shapes and no values."""

    def __init__(self, net: nn.Module, example: Tensor, verb: str) -> None:
        super().__init__(net, example, verb)
        self._versions = WeakIdKeyDictionary({example: example._version})

    def remember(self, tensor: Tensor, value: Traced | LayerError) -> None:
        self.traced[tensor], self._versions[tensor] = value, tensor._version

    def value_of(self, tensor: Tensor) -> Traced | LayerError | None:
        if tensor in self._versions and self._versions[tensor] != tensor._version:
            return LayerError(self.refusal("", "reads a tensor that was changed in place through a view"))
        return self.traced.get(tensor)

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func == Tensor.device.__get__:  # constants that the network makes on its input's device need values
            return torch.device("cpu")
        if func is Tensor.cpu:
            return args[0]

        def without_values(leaf: Any) -> Any:
            if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf == "cpu"):
                return "meta"
            return leaf.to("meta") if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

        return func(*map_leaves(without_values, args), **map_leaves(without_values, kwargs))

    def viewed(self, value: Traced, view: Callable[[Tensor], Any]) -> list[Traced]:
        """Only a view can be read off its strides, so a copy must be one of two kinds.

        It may merge the axes of a view, as shuffles do. Or it may pick channels, which shows on a tiny map.
        """
        results, builder = super().viewed(value, view), self.builder
        shape, cells = results[0].shape, 2**builder.rank
        if builder.is_view(results[0]) or not builder.is_view(value) or len(shape) != builder.rank + 2:
            return results
        if len(value.shape) > len(shape):
            merged = builder.merged(value, shape)
            return results if merged is None else [builder.traced(merged, shape)]
        if shape[2:] != value.shape[2:]:
            return results
        tiny = torch.arange(BATCH * value.shape[1] * cells).view(BATCH, -1, *[2] * builder.rank)
        picked = view(tiny)
        channels = picked[0].flatten(1)[:, 0] // cells % value.shape[1]
        if not picked.equal(tiny[:, channels]):
            return results
        return [builder.traced(builder.select(builder.as_map(value), channels.numpy()), shape)]
