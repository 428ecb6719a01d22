"""Where a captured graph's tensors come from, so that it follows the network's parameters as they change."""

import hashlib
import itertools
import weakref
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from patchsweep.graph.table import Graph, Node


@dataclass(frozen=True)
class Member:
    """A parameter or buffer of the network, by its dotted name."""

    path: str


@dataclass(frozen=True)
class Derived:
    """A tensor that `forward` computes from members alone, such as a normalised weight."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to everything inside nested lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: map_leaves(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map_leaves(change, item) for item in value)
    return change(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    map_leaves(leaves.append, value)
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def resolve(source: Any, net: nn.Module) -> Any:
    if isinstance(source, Member):
        owner, _, name = source.path.rpartition(".")
        return getattr(net.get_submodule(owner), name)
    if isinstance(source, Derived):
        arguments, keywords = map_leaves(lambda leaf: resolve(leaf, net), (source.arguments, source.keywords))
        return source.function(*arguments, **keywords)
    return source


def bind(graph: Graph, net: nn.Module) -> Graph:
    """The graph with the network's own tensors, in eval mode. Gradients reach the parameters."""
    return graph.map_tensors(lambda source: resolve(source, net))


def _addresses(net: nn.Module | Graph) -> set[int]:
    """Where the network's own tensors start."""
    if isinstance(net, Graph):
        return {tensor.data_ptr() for node in net.nodes for tensor in node.tensors.values()}
    return {tensor.data_ptr() for tensor in itertools.chain(net.parameters(), net.buffers())}


def snapshot(graph: Graph, net: nn.Module, copy: bool = True) -> Graph:
    """The graph with the network's tensors as they are now, in float32. A frozen network's own need no `copy`."""
    own = set() if copy else _addresses(net)
    with torch.no_grad():
        return bind(graph, net).map_tensors(
            lambda tensor: tensor.detach().to("cpu", torch.float32, copy=tensor.data_ptr() not in own).contiguous()
        )


class SharedTensors:
    """Lets the graphs of one network share the tensors that each has computed anew, for as long as one holds them."""

    def __init__(self) -> None:
        self._held = weakref.WeakValueDictionary[tuple[object, ...], torch.Tensor]()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return SharedTensors, ()

    def in_place_of_equals(self, graph: Graph, net: nn.Module | Graph) -> Graph:
        """The graph with earlier tensors for its equal ones. Those that `net` itself holds are shared already."""
        addresses = _addresses(net)

        def shared(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.data_ptr() in addresses:
                return tensor
            digest = hashlib.sha256(tensor.contiguous().numpy().data).digest()
            return self._held.setdefault((tensor.shape, digest), tensor)

        return graph.map_tensors(shared)


@torch.inference_mode(False)
@torch.no_grad()
def copied(net: nn.Module) -> nn.Module:
    """A deep copy of the network. It shares the attributes that can't be copied, such as locks and open files."""
    attributes = [value for module in net.modules() for value in vars(module).values()]
    # Weight norm leaves its result on the module, and PyTorch won't copy a tensor that has a history.
    ready: dict[int, Any] = {id(each): each.detach().clone() for each in tensors_in(attributes) if not each.is_leaf}
    try:
        return deepcopy(net, dict(ready))
    except Exception:  # an attribute's own code may raise anything
        leaves: list[Any] = []
        map_leaves(leaves.append, attributes)
        return deepcopy(net, {id(leaf): leaf for leaf in leaves if not _can_be_copied(leaf)} | ready)


def _can_be_copied(value: Any) -> bool:
    try:
        return isinstance(value, nn.Module | torch.Tensor) or deepcopy(value) is not None
    except Exception:  # its own code may raise anything
        return False


@torch.inference_mode(False)
def freeze(net: nn.Module) -> nn.Module:
    """Put the network in eval mode, in float32 and on the CPU, and return it."""
    return net.to("cpu", torch.float32).eval()


def frozen(net: nn.Module) -> nn.Module:
    """A copy of the network in eval mode, in float32 and on the CPU."""
    return freeze(copied(net))


def trainable(graph: Graph) -> tuple[Graph, nn.Module]:
    """A graph of stored tensors as if it had been captured, and the module that holds copies of them to train."""
    holders, nodes = nn.ModuleList(), []
    for number, node in enumerate(graph.nodes):
        holders.append(holder := nn.Module())
        for role, tensor in node.tensors.items():
            if role in ("weight", "bias"):
                holder.register_parameter(role, nn.Parameter(tensor.clone()))
            else:
                holder.register_buffer(role, tensor.clone())
        options = node.options | {"module": str(number)} if "module" in node.options else node.options
        nodes.append(
            replace(node, options=options, tensors={role: Member(f"{number}.{role}") for role in node.tensors})
        )
    return Graph(tuple(nodes), graph.patch), holders


def follow_mode(graph: Graph, net: nn.Module) -> Graph:
    """Put batch norm and dropout in training mode where their modules are, for one forward pass."""

    def follow(node: Node) -> Node:
        if "module" not in node.options or not (module := net.get_submodule(node.options["module"])).training:
            return node
        options = node.options | {"training": True}
        if (batches := getattr(module, "num_batches_tracked", None)) is not None:
            batches.add_(1)
            options["momentum"] = 1 / int(batches) if module.momentum is None else module.momentum
        return replace(node, options=options)

    return Graph(tuple(map(follow, graph.nodes)), graph.patch)
