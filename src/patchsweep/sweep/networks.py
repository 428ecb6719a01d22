"""The two kinds of network that a sweeper takes, each with the planners for the ways that it can run."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn

from patchsweep import devices
from patchsweep.errors import ArgumentError, LayerError, notify
from patchsweep.geometry import Region, Shape, show_shape
from patchsweep.graph.capture import DoesNotRun, capture, capture_image, first_convolution, input_like
from patchsweep.graph.dense import rewrite, why_unshareable
from patchsweep.graph.edits import fold_repeats, thinned
from patchsweep.graph.growth import for_image
from patchsweep.graph.operators import evaluate
from patchsweep.graph.sources import SharedTensors, copied, freeze, snapshot, tensors_in
from patchsweep.graph.table import Graph
from patchsweep.graph.tracer import ReadsValues
from patchsweep.memory import remembered
from patchsweep.sweep.card.check import GpuFailed, compare, failures_of_the_gpu
from patchsweep.sweep.layout import Layout
from patchsweep.sweep.planner import Planner, Request
from patchsweep.sweep.torch_batches import TorchBatches

_MOST_SIZES = 16


def own_copy(net: Any) -> nn.Module | Graph:
    """Later changes to the caller's network must not reach a sweeper."""
    if isinstance(net, Graph):
        return net
    first_convolution(net)  # refuses what is no module
    if any(map(nn.parameter.is_lazy, net.parameters())):
        raise LayerError("net has lazy layers with no weights yet; run it once, or load its weights, first")
    return copied(net)


def _suits_the_kernels(layout: Layout) -> bool:
    """Not if many of its pixels leave most of a vector empty, or must be copied to PyTorch's operators and back."""
    steps = [(step, layout.graph.nodes[step.output]) for step in layout.steps]
    unsuited = sum(math.prod(node.size) for step, node in steps if step.kind == "torch" or node.channels < 4)
    return 5 * unsuited <= sum(math.prod(node.size) for _, node in steps)


def _patch_graph(net: nn.Module, channels: int, patch: Shape) -> Graph:
    return snapshot(capture(net, channels, patch, follows_members=False), net, copy=False)


@torch.no_grad()
def _note_if_image_to_image(net: nn.Module, channels: int, patch: Shape, features: int, may_batch: bool = True) -> None:
    """`patch` is easily taken for a sliding window's size. Flattening such a network's maps is allowed all the same."""
    if math.prod(patch) == 1 or features % math.prod(patch) or next(net.parameters(), None) is None:
        return
    if tensors_in(net(input_like(net).new_zeros(1 + may_batch, channels, *patch)))[0].shape[2:] == patch:
        notify(
            f"the network maps {show_shape(patch)} patches to maps of that size, so each pixel gets {features:,}"
            " values; leave out patch to run an image-to-image network, and bound its memory with tile or memory"
        )


class PatchNetwork:
    """Its patches share their work unless `unshared` says why not. They can always run in batches.

    A module must be the sweeper's own copy. `channels` are those that the sweeper reads, and `repeats`, if any,
    picks the network's own from them.
    """

    def __init__(self, net: nn.Module | Graph, channels: int, patch: Shape, repeats: Shape, method: str) -> None:
        self.channels, self.patch, self._method = channels, patch, method
        self._dense: dict[Shape, Planner] = {}
        self._batches: dict[torch.device, Planner | TorchBatches] = {}
        self._own_forward: Callable[..., TorchBatches] | None = None
        try:
            graph = net if isinstance(net, Graph) else _patch_graph(net, len(repeats) or channels, patch)
        except DoesNotRun:
            raise
        except LayerError as refusal:
            assert isinstance(net, nn.Module)
            net, may_batch = freeze(net), not isinstance(refusal, ReadsValues)
            options = type(net).__name__, [*net.state_dict().values()], channels, patch, repeats, may_batch
            self._own_forward = functools.partial(TorchBatches, net, *options)
            self._batches[devices.CPU] = batches = self._own_forward()
            self.features, self.unshared = batches.features, str(refusal)
            _note_if_image_to_image(net, len(repeats) or channels, patch, self.features, may_batch=False)
            return
        if len(repeats) not in (0, graph.channels):
            raise ArgumentError(f"the recipe has {len(repeats)} channels, but the network takes {graph.channels}")
        self.graph = fold_repeats(graph, repeats)
        self.channels, self.features, self.unshared = self.graph.channels, graph.features, why_unshareable(graph)
        if isinstance(net, nn.Module):
            _note_if_image_to_image(net.eval(), graph.channels, patch, self.features)

    def in_image(self, region: Region) -> Region:
        """A region of the network's input as pixels of the image, where pixel 0's patch starts at -(patch // 2)."""
        return region.relative_to([size // 2 for size in self.patch])

    def dense(self, stride: Shape) -> Planner:
        if stride not in self._dense:
            self._dense[stride] = Planner(rewrite(self.graph, stride), self._method)
        return self._dense[stride]

    def batches(self, request: Request) -> Planner | TorchBatches:
        if request.device not in self._batches:
            self._batches[request.device] = self._new_batches(request.device)
        return self._batches[request.device]

    def _new_batches(self, device: torch.device) -> Planner | TorchBatches:
        if self._own_forward:
            on_cpu = self._batches[devices.CPU]
            try:
                with failures_of_the_gpu():  # as when its forward makes tensors on the CPU
                    on_gpu = self._own_forward(device)
                compare("the network", on_gpu.example_results, cast(TorchBatches, on_cpu).example_results, "float32")
            except GpuFailed as failure:
                devices.tell_of_failure(device, failure)
                return on_cpu
            return on_gpu
        planner, graph = Planner(self.graph, self._method), self.graph
        if self._method != "auto" or not self.unshared or device != devices.CPU or _suits_the_kernels(planner.layout):
            return planner
        weights = (node.tensors for node in graph.nodes)
        return TorchBatches(functools.partial(evaluate, graph), "the network", weights, graph.channels, graph.patch)


class ImageNetwork:
    """An image-to-image network, captured anew or grown for each size of image. A module must be a private copy."""

    unshared = ""

    def __init__(self, net: nn.Module | Graph, repeats: Shape, method: str) -> None:
        self._net, self._repeats, self._method = net, repeats, method
        if isinstance(net, nn.Module):
            freeze(net)
        self._planners: dict[Any, Planner] = {}
        self._tensors = SharedTensors()

    def dense(self, channels: int, size: Shape, stride: Shape) -> Planner:
        key = channels, size, stride
        return remembered(self._planners, _MOST_SIZES, key, lambda: self._new_planner(*key))

    def _new_planner(self, channels: int, size: Shape, stride: Shape) -> Planner:
        net, channels = self._net, len(self._repeats) or channels
        if isinstance(net, nn.Module):
            graph = snapshot(capture_image(net, channels, size, follows_members=False), net, copy=False)
        elif (channels, len(size)) == (net.channels, len(net.patch)):
            graph = for_image(net, size)
        else:
            raise ArgumentError(f"the image has shape {(channels, *size)}, which does not suit the network")
        graph = self._tensors.in_place_of_equals(fold_repeats(graph, self._repeats), net)
        return Planner(thinned(graph, stride), self._method)
