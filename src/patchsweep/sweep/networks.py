"""The two kinds of network that a sweeper takes, each with the planners for the ways that it can run."""

import functools
from typing import Any

from torch import nn

from patchsweep.errors import ArgumentError, LayerError
from patchsweep.geometry import Shape
from patchsweep.graph.capture import DoesNotRun, capture, capture_image
from patchsweep.graph.dense import rewrite, why_unshareable
from patchsweep.graph.edits import fold_repeats, thinned
from patchsweep.graph.sources import frozen, snapshot
from patchsweep.graph.table import Graph
from patchsweep.graph.tracer import ReadsValues
from patchsweep.sweep.opaque import OpaqueNetwork
from patchsweep.sweep.planner import Planner

_MOST_SIZES = 16


class PatchNetwork:
    """Its patches share their work unless `unshared` says why not. They can always run in batches.

    `channels` are those that the sweeper reads, and `repeats`, if any, picks the network's own from them.
    """

    def __init__(self, net: nn.Module | Graph, channels: int, patch: Shape, repeats: Shape, method: str) -> None:
        self.channels, self.patch, self._method = channels, patch, method
        self._dense: dict[Shape, Planner] = {}
        self.opaque: OpaqueNetwork | None = None
        try:
            graph = net if isinstance(net, Graph) else snapshot(capture(net, len(repeats) or channels, patch), net)
        except DoesNotRun:
            raise
        except LayerError as refusal:
            assert isinstance(net, nn.Module)
            self.opaque = OpaqueNetwork(net, channels, patch, repeats, may_batch=not isinstance(refusal, ReadsValues))
            self.features, self.unshared = self.opaque.features, str(refusal)
            return
        if len(repeats) not in (0, graph.channels):
            raise ArgumentError(f"the recipe has {len(repeats)} channels, but the network takes {graph.channels}")
        self.graph = fold_repeats(graph, repeats)
        self.channels, self.features, self.unshared = self.graph.channels, graph.features, why_unshareable(graph)

    def dense(self, stride: Shape) -> Planner:
        if stride not in self._dense:
            self._dense[stride] = Planner(rewrite(self.graph, stride), self._method)
        return self._dense[stride]

    @functools.cached_property
    def batches(self) -> Planner | OpaqueNetwork:
        return self.opaque or Planner(self.graph, self._method)


class ImageNetwork:
    """An image-to-image network, captured anew for each size of image."""

    unshared = ""

    def __init__(self, net: nn.Module, repeats: Shape, method: str) -> None:
        self._net, self._repeats, self._method = frozen(net), repeats, method
        self._planners: dict[Any, Planner] = {}

    def dense(self, channels: int, size: Shape, stride: Shape) -> Planner:
        key = channels, size, stride
        if key not in self._planners:
            if len(self._planners) >= _MOST_SIZES:
                self._planners.clear()
            graph = snapshot(capture_image(self._net, len(self._repeats) or channels, size), self._net, copy=False)
            self._planners[key] = Planner(thinned(fold_repeats(graph, self._repeats), stride), self._method)
        return self._planners[key]
