"""Join the trunk, the small network and the head into one graph, and take one apart again.

The head's first layer is linear, so it runs on each map at that map's own resolution, ahead of any upsampling.
"""

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from patchsweep.errors import ArgumentError
from patchsweep.geometry import Shape, plus
from patchsweep.graph.capture import capture_image
from patchsweep.graph.edits import on_slices
from patchsweep.graph.growth import resized_to
from patchsweep.graph.sources import resolve, snapshot
from patchsweep.graph.table import Graph, Node, Window
from patchsweep.learn.hybrid.columns import CONTEXT, neighbours_of
from patchsweep.learn.hybrid.detail import Detail
from patchsweep.learn.hybrid.head import Head
from patchsweep.learn.hybrid.trunk import SIDE, UNIT, is_deep, taps_of
from patchsweep.learn.model import SMOOTHING

_DETAIL, _HIDDEN = "detail", "hidden"


def _last(graph: Graph) -> int:
    return len(graph.nodes) - 1


def _marked(graph: Graph, mark: str) -> Graph:
    return replace(graph, nodes=(*graph.nodes[:-1], replace(graph.nodes[-1], output_of=(mark,))))


def _projected(graph: Graph, sources: list[int], weight: Tensor, bias: Tensor | None = None) -> Graph:
    if sources[1:]:
        graph, sources = graph.with_node("concat", *sources, channels=weight.shape[1]), [len(graph.nodes)]
    tensors = {"weight": weight[..., None, None].contiguous()} | ({} if bias is None else {"bias": bias})
    return graph.with_node(
        "conv", *sources, name="the head", channels=len(weight), options={"groups": 1}, tensors=tensors
    )


def _added(graph: Graph, first: int, second: int) -> Graph:
    return graph.with_node("arithmetic", first, second, options={"function": "add", "reversed": False})


def _padded(graph: Graph, source: int, sides: Shape, mode: str = "constant") -> Graph:
    size, window = plus(graph.nodes[source].size, plus(sides, sides)), Window.of((1, 1), padding=sides)
    return graph.with_node("pad", source, size=size, window=window, options={"mode": mode, "value": 0.0})


def _averaged(graph: Graph) -> Graph:
    size, half = graph.nodes[-1].size, CONTEXT // 2
    graph = _padded(graph, _last(graph), (half, half))
    for kernel, own in (((CONTEXT, 1), (size[0], size[1] + 2 * half)), ((1, CONTEXT), size)):
        graph = graph.with_node("sum_pool", size=own, window=Window.of(kernel), options={"scale": 1 / CONTEXT})
    return graph


def _from_neighbours(graph: Graph, source: int, apart: int, weights: list[Tensor]) -> Graph:
    """The projections of the pixels above and below, added up."""
    size, window = graph.nodes[source].size, Window.of((2, 1), dilation=(2 * apart, 1))
    fields = {
        "channels": len(weights[0]),
        "options": {"groups": 1},
        "tensors": {"weight": torch.stack(weights, 2)[..., None]},
    }
    return _padded(graph, source, (apart, 0)).with_node("conv", name="the head", size=size, window=window, **fields)


def _smoothed(graph: Graph) -> Graph:
    """A texture's scores are noisy from pixel to pixel."""
    size, classes, taps = graph.nodes[-1].size, graph.features, torch.tensor([1, 4, 1]).float() / 6
    graph = _padded(graph, _last(graph), (1, 1), "replicate")
    tensors = {"weight": taps.outer(taps).repeat(classes, 1, 1, 1)}
    return graph.with_node(
        "conv", name=SMOOTHING, size=size, window=Window.of((3, 3)), options={"groups": classes}, tensors=tensors
    )


def _detail_graph(detail: Detail, channels: int) -> Graph:
    return capture_image(detail, channels, (SIDE, SIDE))


@torch.no_grad()
def joined(trunk: Graph, detail: Detail, head: Head, mean: Tensor, gain: Tensor) -> Graph:
    """The head reads features less `mean` times `gain`. Maps that it does not read are left out."""
    weight = head.hidden.weight * gain[: head.hidden.in_features]
    bias, (own, *weights) = head.hidden.bias - weight @ mean[: weight.shape[1]], weight.split(head.widths, 1)
    small = snapshot(_detail_graph(detail, trunk.channels), detail)
    small = replace(small, nodes=tuple(replace(node, output_of=()) for node in small.nodes))
    graph, taps = _marked(trunk.followed_by(small, 0), _DETAIL), taps_of(trunk)
    near, near_weights, grid, total = [_last(graph)], [own], graph.nodes[-1].size, None
    neighbours = {n: (apart, [weights.pop(-2), weights.pop()]) for n, apart in reversed(neighbours_of(trunk).items())}
    if len(weights) > len(taps):
        graph = _averaged(_projected(graph, [taps[-1]], weights.pop()))
        total = _last(graph)
    pairs = reversed([*zip(taps, weights, strict=False)])
    for size, stage in itertools.groupby(pairs, lambda pair: trunk.nodes[pair[0]].size):
        numbers, parts = map(list, zip(*stage, strict=True))
        if sum(part.shape[1] for part in parts) <= len(weight) and len(numbers) == 1 and numbers[0] not in neighbours:
            # It is as cheap to resize as it is.
            graph = resized_to(graph, numbers[0], grid)
            near, near_weights = [*near, _last(graph)], [*near_weights, *parts]
            continue
        if total is not None and graph.nodes[total].size != size:
            total = _last(graph := resized_to(graph, total, size))
        terms = [_last(graph := _projected(graph, numbers, torch.cat(parts, 1)))]
        if numbers[0] in neighbours:
            terms.append(_last(graph := _from_neighbours(graph, numbers[0], *neighbours[numbers[0]])))
        for term in filter(None, [*terms[:-1], total]):
            graph = _added(graph, _last(graph), term)
        total = _last(graph)
    total = total and _last(graph := resized_to(graph, total, grid))
    graph = _projected(graph, near, torch.cat(near_weights, 1), bias)
    graph = _added(graph, _last(graph), total) if total else graph
    graph = _marked(graph.with_node("elementwise", options={"function": "relu", "arguments": {}}), _HIDDEN)
    graph = _projected(graph, [_last(graph)], head.scores.weight.clone(), head.scores.bias.clone())
    graph = graph if is_deep(trunk) else _smoothed(graph)
    graph = resized_to(graph, _last(graph), trunk.patch)
    return replace(graph.ending_at(_last(graph)), unit=(UNIT, UNIT))


def _before_convolutions(graph: Graph) -> set[int]:
    """The input and its padded copies."""
    found = {0}
    for number, node in enumerate(graph.nodes):
        found |= {number} if node.op != "conv" and found.intersection(node.inputs) else set()
    return found


def for_volumes(graph: Graph, depth: int) -> Graph:
    """From the 2D graph whose channels are each of a volume's on `depth` slices."""
    flat, early = on_slices(graph), _before_convolutions(graph)

    def deepened(number: int, node: Node) -> Node:
        if number in early:
            return replace(node, channels=node.channels // depth, size=(depth, *node.size[1:]))
        if early.isdisjoint(node.inputs):
            return node
        weight = node.tensors["weight"].squeeze(2).unflatten(1, (-1, depth))
        return replace(
            node, window=replace(node.window, kernel=weight.shape[2:]), tensors=node.tensors | {"weight": weight}
        )

    return replace(flat, nodes=tuple(itertools.starmap(deepened, enumerate(flat.nodes))), patch=(depth, *graph.patch))


def _for_planes(graph: Graph) -> Graph:
    """The inverse of `for_volumes`."""
    early = _before_convolutions(graph)

    def flattened(number: int, node: Node) -> Node:
        window, options = Window(*(sizes[1:] for sizes in vars(node.window).values())), node.options
        tensors = node.tensors | ({"weight": node.tensors["weight"].flatten(1, 2)} if node.op == "conv" else {})
        if node.op == "resize":
            options = options | {"mode": options["mode"].replace("tri", "bi")}
        channels = node.channels * (graph.patch[0] if number in early else 1)
        return replace(node, channels=channels, size=node.size[1:], window=window, tensors=tensors, options=options)

    return Graph(tuple(itertools.starmap(flattened, enumerate(graph.nodes))), graph.patch[1:])


@torch.no_grad()
def taken_apart(graph: Graph) -> tuple[Graph, Detail]:
    """A model's trunk, and its small network."""
    graph = _for_planes(graph) if len(graph.patch) == 3 else replace(graph, unit=())
    detail, ends = Detail(graph.channels), [n for n, node in enumerate(graph.nodes) if _DETAIL in node.output_of]
    stored, own = graph.ending_at(max(ends, default=0)), _detail_graph(detail, graph.channels)
    if not taps_of(graph) or [(n.op, n.channels) for n in stored.nodes] != [(n.op, n.channels) for n in own.nodes]:
        raise ArgumentError("the model in net has a small network that this version can't train")
    for node, holder in zip(stored.nodes, own.nodes, strict=True):
        for role, source in holder.tensors.items():
            resolve(source, detail).copy_(node.tensors[role])
    return graph.ending_at(taps_of(graph)[-1]), detail
