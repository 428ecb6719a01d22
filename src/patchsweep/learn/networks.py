"""Find the patch network that the user means, and make it ready for training."""

import importlib
import inspect
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from patchsweep.errors import ArgumentError, LayerError, notify
from patchsweep.geometry import Shape, patch_shape, per_axis, show_shape
from patchsweep.graph import storage
from patchsweep.graph.capture import capture, capture_call, first_convolution
from patchsweep.graph.dense import run_dense
from patchsweep.graph.sources import frozen, snapshot, trainable
from patchsweep.graph.table import Graph
from patchsweep.learn.batches import Group
from patchsweep.learn.built_in import BuiltIn

_FEATURES, _HIDDEN = 32, 64  # of each scale, and in the head that joins them


def names_a_file(text: str) -> bool:
    """As against "module:function". The second letter may be a drive's colon."""
    return ":" not in text[2:] or Path(text).exists()


def import_function(spec: str) -> Callable[..., Any]:
    module, _, name = spec.rpartition(":")
    if not module or not name:
        raise ArgumentError(f"net={spec!r} must be module:function or path/to/file.py:function")
    sys.path.append(str(Path(module).parent.absolute()))  # last, so that it shadows nothing that is installed
    try:
        members = runpy.run_path(module) if module.endswith(".py") else vars(importlib.import_module(module))
    except Exception as error:  # the user's own code may raise anything
        raise ArgumentError(f"net={spec!r}: can't import {module} ({type(error).__name__}: {error})") from None
    finally:
        sys.path.pop()
    if not callable(members.get(name)):
        raise ArgumentError(f"net={spec!r}: {module} has no function {name}")
    return members[name]


def source_files(net: Any) -> list[Any]:
    """The files that an argument for a network, or for statistics, may name."""
    if isinstance(net, list | tuple):
        return [file for each in net for file in source_files(each)]
    if not isinstance(net, str):
        return [net]
    module = net.rpartition(":")[0]
    return [net, *net.split(","), *[module, module.replace(".", "/") + ".py"] * bool(module)]


def call_factory(factory: Callable[..., Any], channels: int, classes: int) -> Any:
    """Fill the parameters whose names mention channels or classes; failing that, those that have no default."""
    parameters = inspect.signature(factory).parameters
    named = {name: classes if "class" in name or "out" in name else channels for name in parameters}
    named = {name: value for name, value in named.items() if "class" in name or "chan" in name}
    required = [n for n, p in parameters.items() if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    try:
        return factory(**named) if set(required) <= set(named) else factory(*(channels, classes)[: len(required)])
    except Exception as error:  # the user's own code may raise anything
        raise ArgumentError(
            f"net: {getattr(factory, '__name__', factory)} failed ({type(error).__name__}: {error})"
        ) from None


def resolve_network(net: Any, patch: Any, channels: int, outputs: int) -> tuple[nn.Module, Shape]:
    """A private copy of the network that a module, a function or "module:function" stands for, and its patch."""
    net = import_function(net) if isinstance(net, str) else net
    if callable(net) and not isinstance(net, nn.Module):
        net = call_factory(net, channels, outputs)
    if isinstance(net, tuple) and len(net) in (2, 3):
        net, patch = net[0], net[-1] if patch is None else patch
    if not isinstance(net, nn.Module):
        raise ArgumentError(f"net must give a torch.nn.Module or (module, patch), not a {type(net).__name__}")
    patch = getattr(net, "patch", None) if patch is None else patch
    if patch is None:
        raise ArgumentError("net needs its patch size: give --patch, or return (module, patch)")
    first = first_convolution(net)
    return frozen(net), patch_shape(patch, len(first.kernel_size) if first else 2)


def capture_for_model(net: nn.Module, channels: int, patch: Shape, gradients: bool = False) -> tuple[Graph, Graph]:
    """A network's graph, and the same with copies of its tensors. One that a model file can't hold is refused.

    A graph to train needs the network's `gradients` too.
    """
    graph = capture(net, channels, patch, "trained" if gradients else "stored in a model", gradients=gradients)
    stored = snapshot(graph, net)
    try:
        storage.check(stored)
    except ValueError as error:
        raise LayerError(str(error)) from None
    return graph, stored


def _has_training_code(net: nn.Module, graph: Graph) -> bool:
    """Whether `net` has other layers in train mode than in its graph, which is from eval mode."""
    try:
        in_training, _ = capture_call(frozen(net).train(), graph.channels, graph.patch, True, gradients=True)
    except LayerError:
        return True
    return [node.op for node in in_training.nodes] != [node.op for node in graph.nodes]


class Head(nn.Module):
    """Layers on rows of features, which the model file holds as a graph on one pixel."""

    def __init__(self, features: int, rank: int, *layers: nn.Module) -> None:
        super().__init__()
        self.head = nn.Sequential(nn.Flatten(), *layers)
        self._graph = capture(self, features, (1,) * rank)

    def forward(self, rows: Tensor) -> Tensor:
        return self.head(rows)

    def snapshot(self) -> Graph:
        return snapshot(self._graph, self)


class _Classifier(nn.Module):
    """Makes any patch network give so many logits."""

    def __init__(self, net: nn.Module, graph: Graph, outputs: int) -> None:
        super().__init__()
        self.net = net
        self.head = nn.Identity() if graph.features == outputs else nn.Linear(graph.features, outputs)
        self.gives_probabilities = graph.nodes[-1].options.get("function") == "softmax"

    def forward(self, patches: Tensor) -> Tensor:
        output = self.net(patches).reshape(len(patches), -1)
        return self.head((output + 1e-30).log() if self.gives_probabilities else output)


class PixelNetwork(nn.Module):
    """A patch network to train on windows. With several scales, it runs on each and a head joins them.

    Without a `net` it is the built-in one for pixels of this `spacing`. A graph goes on from its weights, under a new
    head unless `classes` is 0.
    """

    def __init__(
        self, net: Any, patch: Any, channels: int, classes: int, scales: int, spacing: Sequence[float] = (1, 1)
    ) -> None:
        super().__init__()
        if isinstance(net, Graph):
            self._graph, self.net = trainable(net)
            self.initial, hidden = net, (nn.Linear(net.features * scales, _HIDDEN), nn.BatchNorm1d(_HIDDEN), nn.ReLU())
            self.head: Head | None = None
            if classes:
                self.head = Head(net.features * scales, len(net.patch), *hidden, nn.Linear(_HIDDEN, classes))
            return
        wanted = classes if scales == 1 else max(classes, _FEATURES)
        if net is None:
            net = BuiltIn(channels, wanted, spacing)
            if patch is not None and per_axis("patch", patch, len(spacing)) != net.patch:
                raise ArgumentError(
                    f"patch={patch!r} needs a net of your own; the built-in one has {show_shape(net.patch)}"
                )
        self.net, size = resolve_network(net, patch, channels, wanted)
        graph, self.initial = capture_for_model(self.net, channels, size, gradients=True)
        outputs = classes if scales == 1 else graph.features
        if graph.features != outputs or graph.nodes[-1].options.get("function") == "softmax":
            self.net = _Classifier(self.net, graph, outputs)
            graph, self.initial = capture_for_model(self.net, channels, size, gradients=True)
        if not any(p.requires_grad for p in self.net.parameters()) or all(node.op != "conv" for node in graph.nodes):
            raise LayerError("net has no convolution or dense layer to train")
        if not isinstance(net, BuiltIn) and _has_training_code(self.net, graph):
            notify("net has code for train mode alone, which is left out; batch norm and dropout do follow the mode")
        self._graph, joined = graph, outputs * scales
        self.head = (
            Head(joined, len(size), nn.Linear(joined, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, classes))
            if scales > 1
            else None
        )

    def forward(self, groups: list[Group]) -> tuple[Tensor, Tensor]:
        """The scales of a window share a batch, so that batch norm learns the statistics that it will use."""
        maps = (run_dense(self._graph, self.net, group.pixels).movedim(1, -1)[tuple(group.places)] for group in groups)
        rows = torch.cat([*maps]).flatten(1)
        return self.head(rows) if self.head else rows, torch.cat([group.targets for group in groups])

    def snapshot(self) -> tuple[Graph, Graph | None]:
        return snapshot(self._graph, self.net), self.head.snapshot() if self.head else None
