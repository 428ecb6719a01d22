"""Watch the PyTorch functions that a network calls, and turn each into graph nodes."""

import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from patchsweep.errors import LayerError
from patchsweep.graph.builder import BATCH, Builder, Traced, Unshareable
from patchsweep.graph.contents import Contents, version
from patchsweep.graph.rules import REASONS, RULES, Constant
from patchsweep.graph.rules.per_pixel import DROPOUTS
from patchsweep.graph.sources import Derived, Member, map_leaves, tensors_in

_VIEWS = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "repeat"),
    *("permute", "transpose", "movedim", "getitem", "narrow", "select", "chunk", "split", "unbind", "flip"),
    "expand_as",
}
_COPIES = {"contiguous", "clone", "to", "float", "double", "type", "type_as", "cpu", "as_tensor"}
_READS_VALUES = {
    *("__bool__", "__int__", "__index__", "__float__", "__complex__", "__contains__", "is_nonzero", "item", "tolist"),
    *("equal", "allclose", "__array__", "numpy", "__dlpack__", "data_ptr", "storage", "untyped_storage"),
}
_HOOKS = (Tensor.register_hook, Tensor.grad_fn.__get__)  # type: ignore[union-attr]
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class ReadsValues(LayerError):
    """The network takes its input's values into Python, so what it does may differ from one input to the next."""


def _plain_name(function: Callable[..., Any]) -> str:
    """`relu_`, `__iadd__` and `_threshold` become `relu`, `add` and `threshold`."""
    name = "detach" if function == _DATA else getattr(function, "__name__", repr(function))
    return name.strip("_").removeprefix("i") if name[3:-2] in RULES and name[:3] == "__i" else name.strip("_")


def _item(sequence: Any, index: int) -> Any:
    return sequence[index]


class Tracer(TorchFunctionMode):
    """A tensor that depends on the input maps to a Traced, or to the error to raise if the output needs it.

    If the example requires a gradient, the graph gives the network's gradients too, unless `unlike_forward` says why
    not. The graph's tensors are Sources if it `follows_members`, and otherwise those that this very run used.
    """

    def __init__(self, net: nn.Module, example: Tensor, verb: str, follows_members: bool) -> None:
        super().__init__()
        self.verb, self.unlike_forward, self._has_gradients = verb, "", example.requires_grad
        self.builder = Builder(example.shape[1], tuple(example.shape[2:]), "meta" if example.is_meta else "cpu")
        self.contents = Contents[Traced | LayerError]()
        self.contents.put(example, self.builder.traced(0, tuple(example.shape)))
        members = itertools.chain(net.named_parameters(), net.named_buffers()) if follows_members else ()
        self.sources = WeakIdKeyDictionary({tensor: Member(path) for path, tensor in members})
        self.running: list[tuple[str, nn.Module]] = [("", net)]
        self._derivatives = weakref.WeakSet[object]()  # that recorded operators have in Python, as our pool does
        self._thread = threading.get_ident()  # others may run the same modules meanwhile
        self._constants: list[tuple[Tensor, int]] = []  # with the version that a node read

    def place(self, function: str = "") -> str:
        path, module = self.running[-1]
        layer = f"layer '{path}' ({module._get_name()})" if path else module._get_name()
        return f"{function} in {layer}" if function and next(module.children(), None) is not None else layer

    def refusal(self, function: str, reason: object) -> str:
        return f"{self.place(function)} can't be {self.verb}: it {reason}"

    def enter(self, path: str, module: nn.Module, _: Any) -> None:
        """A module that sets `is_one_layer` answers for the modules inside it."""
        if threading.get_ident() == self._thread:
            outer = self.running[-1]
            self.running.append(outer if getattr(outer[1], "is_one_layer", False) else (path, module))

    def leave(self, _: nn.Module, __: Any, output: Any) -> None:
        """Note which node a module returned, if it returned all of it and in order."""
        if threading.get_ident() != self._thread:
            return
        path, nodes = self.running.pop()[0], self.builder.nodes
        value = self.contents.latest(output) if isinstance(output, Tensor) else None
        if path != self.running[-1][0] and isinstance(value, Traced) and self.builder.is_whole(value):
            nodes[value.node] = replace(nodes[value.node], output_of=(*nodes[value.node].output_of, path))

    def _note_gradient(self, reason: str) -> None:
        if self._has_gradients and not self.unlike_forward:
            self.unlike_forward = self.refusal("", reason)

    def value_of(self, tensor: Tensor) -> Traced | LayerError | None:
        """None for a tensor that does not depend on the input."""
        is_traced = tensor in self.contents
        backward = tensor.grad_fn if is_traced or self.sources else None
        if isinstance(backward, BackwardCFunction) and backward not in self._derivatives:
            self._note_gradient(
                f"reads the result of a backward hook or a custom autograd function ({backward.name()})"
            )
        if not is_traced:
            return None
        if value := self.contents.own(tensor):
            return value
        self._note_gradient("changes a tensor in place through another handle")
        changed = LayerError(self.refusal("", "reads a tensor that was changed in place through a view"))
        return self.contents.of_twin(tensor) or changed

    def result(self, output: Tensor) -> Traced:
        """The value of the network's output. Raises if the graph does not give it."""
        value = self.value_of(output) or LayerError(self.refusal("", "computes its output outside PyTorch"))
        if isinstance(value, LayerError):
            raise value
        if any(version(tensor) != read for tensor, read in self._constants):
            raise LayerError(self.refusal("", "changes a constant in place after it has used it"))
        return value

    def stand_in(self, leaf: Any) -> Any:
        """What a function gets in place of one of its arguments."""
        return leaf

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The example must not move a module's running statistics, or draw its random numbers."""
        name = _plain_name(func)
        if name in (*DROPOUTS, "rrelu") and kwargs.get("training") and not kwargs.get("inplace"):
            return args[0].clone()
        if name in ("batch_norm", "instance_norm"):
            args, kwargs = map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, (args, kwargs))
        return func(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _plain_name(func)
        if name in ("to", "type_as") and args[0] not in self.contents and (model := tensors_in(args[1:2])):
            func, args, kwargs = Tensor.to, (args[0], model[0].dtype), {}  # a constant takes only the type
        inputs = tensors_in((args, kwargs))
        values = [*map(self.value_of, inputs)]
        if func in _HOOKS and (values[0] or isinstance(self.sources.get(args[0]), Derived)):
            self._note_gradient("has a backward hook")
        if not any(values):
            result = func(*args, **kwargs)
            self._follow_constants(func, args, kwargs, result)
            return result
        if getattr(func, "__name__", "") in _READS_VALUES:
            raise ReadsValues(self.refusal(name, "reads its input's values in Python"))
        given = map_leaves(self.stand_in, (args, kwargs))
        versions = [(tensor, version(tensor)) for tensor in tensors_in(given)]
        result = self.run(func, *given)
        written = [own for own, (tensor, before) in zip(inputs, versions, strict=True) if version(tensor) != before]
        outputs = written if result is None else tensors_in(result)
        described = {id(tensor): value for tensor, value in zip(inputs, values, strict=True) if value}
        recorded = self._outcomes(name, func, args, kwargs, described, outputs)
        for tensor in written:
            self.contents.overwrite(tensor)
            if tensor.requires_grad and not torch.is_grad_enabled():
                self._note_gradient("changes a tensor in place under no_grad")
        for output, value in zip(outputs, recorded, strict=False):
            is_cut_off = self._has_gradients and not torch.is_grad_enabled() and id(output) not in described
            if is_cut_off and isinstance(value, Traced):
                value = RULES["detach"](self.builder, value.shape, value)
            self.contents.put(output, value)
            if isinstance(output.grad_fn, BackwardCFunction):
                self._derivatives.add(output.grad_fn)
        return result

    def _outcomes(
        self, name: str, func: Any, args: Any, kwargs: Any, values: Mapping[int, Traced | LayerError],
        outputs: list[Tensor],
    ) -> Iterable[Traced | LayerError]:  # fmt: skip
        """A value for each of a call's outputs, from those of its inputs by their `id`."""
        refusal = next((value for value in values.values() if isinstance(value, LayerError)), None)
        if refusal or not outputs:
            return [refusal] * len(outputs) if refusal else []
        self.builder.layer, (self.builder.module, module) = self.place(name), self.running[-1]
        self.builder.is_training = module.training
        try:
            recorded = self._record(name, func, args, kwargs, values, outputs)
        except Unshareable as reason:
            return itertools.repeat(LayerError(self.refusal(name, reason)))
        return itertools.chain(
            recorded, itertools.repeat(LayerError(self.refusal(name, "gives indices that are used")))
        )

    def _follow_constants(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        if not any(tensor in self.sources for tensor in tensors_in((args, kwargs))):
            return
        source = Derived(func, *map_leaves(self._source, (args, kwargs)))
        parts = enumerate(result) if isinstance(result, tuple | list) else [(None, result)]
        for index, part in parts:
            if isinstance(part, Tensor) and not isinstance(self.sources.get(part), Member):
                own = source if index is None else Derived(_item, (source, index))
                is_cut_off = self._has_gradients and not torch.is_grad_enabled()
                self.sources[part] = Derived(torch.detach, (own,)) if is_cut_off else own

    def _source(self, leaf: Any) -> Any:
        return self.sources.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf

    def _describe(self, values: Mapping[int, Traced | LayerError], leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or id(leaf) in values:
            return values.get(id(leaf), leaf)
        self._constants.append((leaf, version(leaf)))
        return Constant(self._source(leaf), tuple(leaf.shape))

    def viewed(self, value: Traced, view: Callable[[Tensor], Any]) -> list[Traced]:
        own = value.positions()[...]  # a view may be taken in place, as by `squeeze_`
        return [value.rearranged(order) for order in tensors_in(view(own))]

    def _record(
        self, name: str, func: Any, args: Any, kwargs: Any, values: Mapping[int, Any], outputs: list[Tensor]
    ) -> list[Traced]:
        first = values.get(id(args[0])) if args else None
        if first and name in _COPIES and outputs[0].is_floating_point():
            return [first]
        if first and name in _VIEWS:
            if name == "getitem" and any(id(index) in values for index in tensors_in(args[1])):
                raise Unshareable("picks values by its input's content")
            view: Any = {"view": Tensor.reshape, "view_as": Tensor.reshape_as}.get(name, func)
            return self.viewed(first, lambda positions: view(positions, *args[1:], **kwargs))
        if name not in RULES:
            raise Unshareable(REASONS.get(name, f"calls {name}, which the layer graph can't hold"))
        args, kwargs = map_leaves(functools.partial(self._describe, values), (args, kwargs))
        try:
            call = inspect.signature(RULES[name]).bind(self.builder, tuple(outputs[0].shape), *args, **kwargs)
        except TypeError as error:
            raise Unshareable(f"calls {name} with options that the layer graph can't hold ({error})") from None
        return [RULES[name](*call.args, **call.kwargs)]


class ImageTracer(Tracer):
    """Traces an image of any size at no cost, as meta tensors: they have shapes and no values."""

    def stand_in(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.device) or (isinstance(leaf, str) and leaf == "cpu"):
            return "meta"
        return leaf.to("meta") if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func == Tensor.device.__get__:  # constants that the network makes on its input's device need values
            return torch.device("cpu")
        return args[0] if func is Tensor.cpu else func(*args, **kwargs)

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
