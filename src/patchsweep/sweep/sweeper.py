"""Sweep a patch network over every pixel of an image, tile by tile."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from patchsweep.errors import ArgumentError, Error
from patchsweep.geometry import Region, Shape, per_axis
from patchsweep.graph.capture import capture, capture_if_obvious
from patchsweep.graph.sources import snapshot
from patchsweep.graph.table import Graph
from patchsweep.kernels.memory import Results
from patchsweep.sweep.borders import BORDERS, read_region
from patchsweep.sweep.engine import Engine
from patchsweep.sweep.plan import DEFAULT_MEMORY, METHODS, Plan, Planner, parse_memory

_MOST_PLANS = 256
Progress = Callable[[int, int], None]  # pixels done, pixels in all


def _as_sliceable(image: Any) -> Any:
    """Anything that has a shape and can be sliced stays lazy."""
    if isinstance(image, torch.Tensor):
        return (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
    image = image if hasattr(image, "shape") else np.asarray(image)
    if np.dtype(image.dtype).kind not in "buif":
        raise ArgumentError(f"the image must be an array of real numbers, not of {image.dtype}")
    return image


class Sweeper:
    """Computes a patch network's output, in eval mode, for every pixel of (C, *S) images with 1 to 3 spatial axes.

    Pixel `c`'s patch is `[c - patch // 2, c - patch // 2 + patch)`. The weights are copied once, when the sweeper is
    made (at its first image, if `net` does not start with a convolution module).

    Args:
        border: how the image goes on past its edge, as in `np.pad`: "reflect", "symmetric", "edge" or "constant".
        preprocess: a function of each pixel alone, from (C, *S) to (C, *S), such as `Normalise`.
        tile: output pixels for each axis. By default the fastest that fits in `memory`.
        memory: bytes, or text such as "2GB". It bounds all but the image and the returned array. The default is 4 GB.
        method: "auto" follows the cost model. "direct", "winograd", "fft" and "torch" force one, where it applies.

    >>> net = nn.Sequential(nn.AvgPool2d(3), nn.Flatten())
    >>> Sweeper(net, patch=3, border="constant")(np.full((1, 2, 3), 9)).round().tolist()
    [[[4.0, 6.0, 4.0], [4.0, 6.0, 4.0]]]
    """

    def __init__(
        self,
        net: nn.Module | Graph,
        patch: int | Sequence[int],
        *,
        border: str = "reflect",
        preprocess: Callable[[np.ndarray], np.ndarray] | None = None,
        tile: int | Sequence[int] | None = None,
        memory: int | str | None = None,
        method: str = "auto",
    ) -> None:
        for name, value, allowed in (("border", border, tuple(BORDERS)), ("method", method, METHODS)):
            if value not in allowed:
                raise ArgumentError(f"{name}={value!r} must be one of {', '.join(allowed)}")
        self._net, self._patch, self._tile, self._method = net, patch, tile, method
        self._border, self._preprocess = border, preprocess
        self._memory = None if memory is None else parse_memory(memory)
        self._lock = threading.Lock()  # calls share one set of buffers
        self._results = Results()
        self._planner: Planner | None = None
        self._plans: dict[tuple[Shape, int], Plan] = {}
        if graph := net if isinstance(net, Graph) else capture_if_obvious(net, patch):
            self._use(graph)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def _use(self, graph: Graph) -> Planner:
        tile = None if self._tile is None else per_axis("tile", self._tile, len(graph.patch))
        graph = graph if isinstance(self._net, Graph) else snapshot(graph, self._net)
        self._planner = planner = Planner(graph, self._method, self._memory, tile)
        self._plans, self._engine = {}, Engine(planner.graph, planner.steps)
        return planner

    def _planner_for(self, shape: Shape) -> Planner:
        if not 2 <= len(shape) <= 4 or min(shape) < 1:
            raise ArgumentError(f"the image has shape {shape}, but (C, *S) with 1 to 3 spatial axes is needed")
        planner, rank = self._planner, len(shape) - 1
        if planner and (planner.graph.channels, len(planner.graph.patch)) == (shape[0], rank):
            return planner
        if isinstance(self._net, nn.Module):
            try:
                return self._use(capture(self._net, shape[0], per_axis("patch", self._patch, rank)))
            except Error:
                if not planner:
                    raise
        assert planner
        wanted = ", ".join([str(planner.graph.channels), *"zyx"[-len(planner.graph.patch) :]])
        raise ArgumentError(f"the image has shape {shape}, but the network takes ({wanted}), channels first")

    def plan(self, shape: Sequence[int]) -> Plan:
        """The printable plan for a (C, *S) image: method for each layer, tile, memory and work saved."""
        shape, threads = tuple(map(int, shape)), torch.get_num_threads()
        with self._lock:
            planner = self._planner_for(shape)
            if (shape, threads) not in self._plans:
                if len(self._plans) >= _MOST_PLANS:
                    self._plans.clear()
                self._plans[shape, threads] = planner.plan(shape, threads)
            return self._plans[shape, threads]

    @property
    def _graph(self) -> Graph:
        assert self._planner
        return self._planner.graph

    def __call__(self, image: Any, out: Any = None, progress: Progress | None = None) -> Any:
        """Return float32 (F, *S). `image` may be lazy. `out` is filled tile by tile, and may be Zarr or a memmap."""
        image = _as_sliceable(image)
        plan = self.plan(image.shape)
        whole = Region.of(plan.shape[1:])
        shape = (self._graph.features, *whole.shape)
        spare_bytes = (self._memory or DEFAULT_MEMORY) - plan.memory
        out = self._results.new(shape, plan.threads, spare_bytes) if out is None else _checked_output(out, shape, image)
        done = 0
        in_place = isinstance(out, np.ndarray)
        for region, values in self._sweep(plan, image, whole, out if in_place else None):
            if not in_place:
                out[region.index] = values  # from this thread alone, since tiles may share a stored chunk
            done += region.size
            if progress:
                progress(done, whole.size)
        return out

    def tiles(self, image: Any, regions: Iterable[Region] | None = None) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield each tile of `regions` (by default the whole image) with its (F, *size) values, to keep or reduce."""
        image = _as_sliceable(image)
        for region in [Region.of(image.shape[1:])] if regions is None else regions:
            yield from self._sweep(self.plan((image.shape[0], *region.shape)), image, region)

    def _convert(self, pixels: np.ndarray) -> np.ndarray:
        converted = np.asarray(self._preprocess(pixels.copy())) if self._preprocess else pixels
        if converted.shape != pixels.shape:
            raise ArgumentError(f"preprocess must keep the shape {pixels.shape}, but returned {converted.shape}")
        return converted

    def _read(self, image: Any, tile: Region) -> np.ndarray:
        return read_region(image, tile.under_patches(self._graph.patch), self._border, self._convert)

    def _sweep(
        self, plan: Plan, image: Any, region: Region, out: np.ndarray | None = None
    ) -> Iterator[tuple[Region, np.ndarray]]:
        self._results.release()  # this plan may leave no room for it
        tiles, features = region.tiles(plan.tile), self._graph.features
        while wave := list(itertools.islice(tiles, plan.workers)):
            outs = [np.empty((features, *t.shape), np.float32) if out is None else out[t.index] for t in wave]
            pixels = [self._read(image, tile) for tile in wave]  # the caller's objects stay on the caller's thread
            with self._lock:
                self._engine.run(plan, pixels, outs)
            yield from zip(wave, outs, strict=True)


def _checked_output(out: Any, shape: Shape, image: Any) -> Any:
    if tuple(getattr(out, "shape", ())) != shape or isinstance(out, torch.Tensor) or np.dtype(out.dtype).kind != "f":
        given = f"{getattr(out, 'dtype', type(out).__name__)} {getattr(out, 'shape', '')}"
        raise ArgumentError(f"out must be a floating-point NumPy or Zarr array of shape {shape}, not {given}")
    in_memory = isinstance(out, np.ndarray)
    if not out.flags.writeable if in_memory else getattr(out, "read_only", False):
        raise ArgumentError("out is read-only")
    if out is image or (in_memory and isinstance(image, np.ndarray) and np.may_share_memory(out, image)):
        raise ArgumentError("out overlaps the image, whose pixels later tiles still need")
    return out
