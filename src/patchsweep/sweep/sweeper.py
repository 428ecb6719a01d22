"""Sweep a network over every pixel of an image, or over chosen pixels."""

import contextlib
import copy
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from torch import nn

from patchsweep import devices, forks
from patchsweep.errors import ArgumentError, Error
from patchsweep.formats import lazy
from patchsweep.formats.lazy import Array, Lazy
from patchsweep.geometry import Region, Shape, minus, per_axis, plus, show_shape, shrunk, square_block
from patchsweep.graph.capture import DoesNotRun, first_convolution, if_obvious
from patchsweep.graph.table import Graph
from patchsweep.kernels.memory import Results
from patchsweep.kernels.threads import planned
from patchsweep.memory import DEFAULT_MEMORY, parse_memory, remembered
from patchsweep.preprocess import Convert, Preprocess, count_scales, listed_scales, scale_factors, type_peak
from patchsweep.sweep import arrays, per_pixel
from patchsweep.sweep.blocks import Advance, Cut, Progress, choose_block, counter
from patchsweep.sweep.card.check import GpuFailed, failures_of_the_gpu
from patchsweep.sweep.card.engine import CardEngine
from patchsweep.sweep.engine import Engine
from patchsweep.sweep.networks import ImageNetwork, PatchNetwork, own_copy
from patchsweep.sweep.passes import Pass, joined_shape, work_shares
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.planner import METHODS, Request
from patchsweep.sweep.reader import BORDERS, Reader
from patchsweep.sweep.runner import Runner
from patchsweep.sweep.sparse import Chosen, chosen_by
from patchsweep.sweep.streaming import stream

Method = TypeVar("Method", bound=Callable[..., Any])
_MOST_BLOCK_BYTES, _MOST_KNOWN = 1 << 28, 16
_LEAST_SHARE = 1 << 12  # pixels that are worth a task of their own


def _on_the_cpu_if_need_be(method: Method) -> Method:
    """Decorate a method of Sweeper that may start again if the GPU fails."""

    @functools.wraps(method)
    def attempt(self: "Sweeper", *arguments: Any, **options: Any) -> Any:
        try:
            return method(self, *arguments, **options)
        except GpuFailed as failure:
            self._leave_gpu(failure)
        return method(self, *arguments, **options)

    return cast(Method, attempt)


class Sweeper:
    """Computes a network's output, in eval mode, for every pixel of (C, *S) images with 1 to 3 spatial axes.

    Pixel `c`'s patch is `[c - patch // 2, c - patch // 2 + patch)`. With no `patch`, `net` maps images to images, and
    the result equals one pass over the whole image. The network is copied when the sweeper is made, and several threads
    may call one sweeper.

    Args:
        net: a module, or a list with one for each scale.
        scales: `net` runs on the image box-averaged by each, and pixel `c` takes the features of `c // scale`.
        stride: keeps the pixels 0, stride, 2 * stride and so on.
        border: how patches go on past the image's edge, as in `np.pad`: "reflect", "symmetric", "edge" or "constant".
        preprocess: a `Preprocess`, or a function of each pixel alone from (C, *S) to (C, *S).
        tile: output pixels for each axis. By default the fastest that fits in `memory`.
        memory: bytes, or text such as "2GB". It bounds all but the image and the returned array. The default is 4 GB.
        device: "cpu" or "cuda". By default a GPU if there is one and it works. Results are NumPy arrays either way.
        precision: "bfloat16", or on a GPU "tf32", trades exactness for speed where that pays.
        method: "auto" follows the cost model. "direct", "winograd", "fft" and "torch" force one, where it applies.

    >>> net = nn.Sequential(nn.AvgPool2d(3), nn.Flatten())
    >>> Sweeper(net, patch=3, border="constant")(np.full((1, 2, 3), 9)).round().tolist()
    [[[4.0, 6.0, 4.0], [4.0, 6.0, 4.0]]]
    """

    def __init__(
        self,
        net: nn.Module | Graph | Sequence[nn.Module | Graph],
        patch: int | Sequence[int] | None = None,
        *,
        scales: Any = (1,),
        stride: int | Sequence[int] = 1,
        border: str = "reflect",
        preprocess: Convert | None = None,
        tile: int | Sequence[int] | None = None,
        memory: int | str | None = None,
        device: Any = None,
        precision: str = "float32",
        method: str = "auto",
    ) -> None:
        for name, value, allowed in (("border", border, tuple(BORDERS)), ("method", method, METHODS)):
            if value not in allowed:
                raise ArgumentError(f"{name}={value!r} must be one of {', '.join(allowed)}")
        self._scales = listed_scales(scales)
        count = count_scales(self._scales)
        self._nets: list[Any] = [*map(own_copy, net if isinstance(net, list | tuple) else [net])]
        if len(self._nets) not in (1, count):
            raise ArgumentError(f"there are {len(self._nets)} networks for {count} scales")
        self._patch, self._stride, self._tile, self._border, self._method = patch, stride, tile, border, method
        self._preprocess = per_pixel.checked(preprocess)
        self._repeats: Shape = ()
        if isinstance(preprocess, Preprocess):
            preprocess.check_scales(count)
            self._preprocess, self._repeats = preprocess.without_repeats()
        self._memory = parse_memory(memory)
        self._threads: int | None = None
        self._known_passes: dict[Any, list[Pass]] = {}
        self._results, self._blocks, self._precision = Results(), Results(), devices.checked_precision(precision)
        self._names_device = device is not None
        self._settling = forks.Lock()
        try:
            self._settle_on(devices.pick(device))
        except GpuFailed as failure:
            self._leave_gpu(failure)
        self._networks = [self._obvious_network(each) for each in self._nets]

    def _settle_on(self, device: torch.device) -> None:
        self.device, is_card = device, device != devices.CPU
        self._engine = CardEngine(device, self._precision) if is_card else Engine()
        with failures_of_the_gpu():
            self._card_bytes = min(devices.free_bytes(device), self._memory or sys.maxsize) if is_card else 0

    def _leave_gpu(self, failure: GpuFailed) -> None:
        """Go on with the CPU, for good. Other threads may meet the same failure."""
        with self._settling:
            if not isinstance(self._engine, Engine):
                devices.tell_of_failure(self.device, failure)
                self.device, self._engine, self._card_bytes = devices.CPU, Engine(), 0
                self._known_passes = {}

    def _obvious_network(self, net: Any) -> PatchNetwork | ImageNetwork | None:
        def make(channels: int, patch: Shape) -> PatchNetwork:
            per_axis("stride", self._stride, len(patch))
            per_axis("tile", 1 if self._tile is None else self._tile, len(patch))
            return PatchNetwork(net, max(self._repeats, default=channels - 1) + 1, patch, self._repeats, self._method)

        if isinstance(net, Graph):
            return ImageNetwork(net, self._repeats, self._method) if net.unit else make(net.channels, net.patch)
        if self._patch is None:
            return ImageNetwork(net, self._repeats, self._method)
        return if_obvious(net, self._patch, make)

    def _network(self, number: int, shape: Shape, channels: int) -> PatchNetwork | ImageNetwork:
        network, net, rank = self._networks[number], self._nets[number], len(shape) - 1
        if isinstance(network, ImageNetwork) or (
            network and (network.channels, len(network.patch)) == (channels, rank)
        ):
            return network
        if isinstance(net, nn.Module):
            try:
                patch = per_axis("patch", self._patch, rank)
                self._networks[number] = found = PatchNetwork(net, channels, patch, self._repeats, self._method)
                return found
            except Error:
                if not network:
                    raise
        assert network
        converted = f" ({channels} channels once preprocessed)" * (channels != shape[0])
        raise arrays.wrong_shape(shape, network.channels, len(network.patch), converted)

    def _passes(self, shape: Sequence[int], stride: Any, reserved: int = 0) -> list[Pass]:
        threads = self._threads or planned()
        key = tuple(map(int, shape)), repr(stride), reserved, threads
        return remembered(
            self._known_passes, _MOST_KNOWN, key, lambda: self._new_passes(key[0], stride, reserved, threads)
        )

    def _new_passes(self, shape: Shape, stride: Any, reserved: int, threads: int) -> list[Pass]:
        rank = len(shape) - 1
        if not 1 <= rank <= 3 or min(shape) < 1:
            advice = "; pass one image without the batch axis, as image[0]" * (rank == 4)
            raise ArgumentError(f"the image has shape {shape}, but (C, *S) with 1 to 3 spatial axes is needed{advice}")
        channels = self._preprocess.channels_from(shape[0]) if isinstance(self._preprocess, Preprocess) else shape[0]
        networks = [self._network(number, shape, channels) for number in range(len(self._nets))]
        tile = None if self._tile is None else per_axis("tile", self._tile, rank)
        with self._settling:
            hardware: dict[str, Any] = {"device": self.device, "card_bytes": self._card_bytes}
        request = Request((), threads, self._memory, tile, reserved=reserved, precision=self._precision, **hardware)
        scales, stride = enumerate(scale_factors(self._scales, rank)), per_axis("stride", stride, rank)
        try:
            return [Pass(networks[n % len(networks)], shape, channels, scale, stride, request) for n, scale in scales]
        except DoesNotRun as failure:
            first = first_convolution(self._nets[0]) if isinstance(self._nets[0], nn.Module) else None
            if failure.past_input or not first or (first.in_channels, len(first.kernel_size)) == (channels, rank):
                raise
            raise arrays.wrong_shape(shape, first.in_channels, len(first.kernel_size)) from failure

    def _runners(self, image: Any, passes: list[Pass]) -> Iterator[tuple[Runner, slice]]:
        """A runner for each pass, and its place among the features."""
        self._results.release()  # the plans may leave no room for it
        first, convert = 0, self._preprocess
        convert = convert.with_peak(type_peak(image.dtype)) if isinstance(convert, Preprocess) else convert
        for number, each in enumerate(passes):
            own = convert.for_scale(number) if isinstance(convert, Preprocess) else convert
            reader = Reader(image, each.scale, self._border, own)
            if isinstance(engine := self._engine, Engine) and each.request.card_bytes:
                raise GpuFailed("another thread has left the GPU since these passes were planned")
            yield Runner(each, reader, engine), slice(first, first + each.features)
            first += each.features

    def output_shape(self, shape: Sequence[int]) -> Shape:
        """The shape of the result for a (C, *S) image."""
        return joined_shape(self._passes(shape, self._stride))

    def plan(self, shape: Sequence[int]) -> Plan:
        """The printable plan for a (C, *S) image: method for each layer, tile, memory and work saved."""
        passes = self._passes(shape, self._stride)
        first, *others = (each.described() for each in passes)
        scales = (
            f"scale {show_shape(each.scale)}: {plan.outline()}" for each, plan in zip(passes[1:], others, strict=True)
        )
        return replace(first, memory=max(plan.memory for plan in (first, *others)), notes=(*first.notes, *scales))

    def _new_result(self, shape: Shape, plans: Sequence[Plan]) -> np.ndarray:
        used = max([self.held_bytes, *(plan.memory for plan in plans)])
        return self._results.new(shape, torch.get_num_threads(), self.budget - used)

    @property
    def held_bytes(self) -> int:
        """For the images so far."""
        return self._engine.held_bytes

    @property
    def budget(self) -> int:
        return self._memory or DEFAULT_MEMORY

    def for_workers(self, threads: int) -> Self:
        """A copy that plans for so many threads on any machine, and holds none of the user's code that it can spare."""
        other = copy.copy(self)
        other._threads, other._known_passes = threads, {}
        if self.device != devices.CPU and not self._names_device:  # the workers may have no card
            other._settle_on(devices.CPU)
        other._nets = [None if ready else net for net, ready in zip(self._nets, self._networks, strict=True)]
        return other

    def under(self, shape: Sequence[int], region: Region) -> Region:
        """The pixels of a (C, *S) image that a region of the output depends on."""
        regions = [each.under(region) for each in self._passes(shape, self._stride)]
        corners = [corner for each in regions for corner in (each.start, np.subtract(each.stop, 1))]
        return Region.around([*np.array(corners).T])

    def halo(self, shape: Sequence[int]) -> Shape:
        """The further pixels that one output depends on, counted in outputs."""
        passes = self._passes(shape, self._stride)
        ones, middle = (1,) * (len(shape) - 1), [side // 2 for side in joined_shape(passes)[1:]]
        return minus(shrunk(self.under(shape, Region.of(ones, middle)).shape, passes[0].stride), ones)

    def read(self, image: Array, region: Region) -> Array:
        """The image, with what a region of the output needs of it in memory."""
        return lazy.holding(image, self.under(image.shape, region)) if isinstance(image, Lazy) else image

    def cut(
        self, image: Array, output_bytes: int, unit: Shape | None = None, size: Shape | None = None,
        other_bytes: int = 0, least_blocks: int = 1, is_sparse: bool = False,
    ) -> Cut:  # fmt: skip
        """Blocks of whole `unit`s for the output, or for a part of this `size`, at so many bytes for each pixel.

        Two blocks are on their way in, and two on their way out. They get at most a quarter of the budget, and all
        of that if the work `is_sparse`.
        """
        passes = self._passes(image.shape, self._stride)
        (_, *whole), stride, ones = joined_shape(passes), passes[0].stride, (1,) * (image.ndim - 1)
        size = size or tuple(whole)
        halo, source = self.halo(image.shape), lazy.as_lazy(image)
        input_bytes = 3 * len(image) * image.dtype.itemsize * math.prod(stride) * isinstance(image, Lazy)
        most = self.budget / 4 / max(input_bytes + 2 * output_bytes, 1)
        most = min(most, max(math.prod(size) / least_blocks, _LEAST_SHARE))
        block = choose_block(size, halo, shrunk(source.chunks[1:], stride), unit or ones, most, is_sparse)
        block = size if any(each.is_one_tile for each in passes) else block
        read = math.prod(map(min, plus(block, halo), whole)) * input_bytes
        held = read + 2 * math.prod(block) * output_bytes
        reserved = other_bytes + source.working_bytes + held // (2 if block == size else 1)
        if block != size and not (unit or is_sparse) and isinstance(passes[0].network, ImageNetwork):
            # Its tiles have fixed places and wide halos, so a block must not cut one.
            tile = self._passes(image.shape, self._stride, reserved)[0].plan().tile
            block = tuple(max(side // step, 1) * step for side, step in zip(block, tile, strict=True))
        return Cut(size, block, reserved)

    def __call__(self, image: Any, out: Any = None, progress: Progress | None = None, client: Any = None) -> Any:
        """Return float32 (F, *S), the scales' features one after another.

        `image` may be lazy. `out` is filled block by block, and may be Zarr or a memmap. `client` is a Dask client or
        a scheduler's address: its workers read a stored image, and write a stored Zarr array, for themselves.
        """
        pixels = arrays.as_array(image)
        passes = self._passes(pixels.shape, self._stride)
        shape = joined_shape(passes)
        whole = Region.of(shape[1:])
        advance = counter(progress, whole.size)
        target: contextlib.AbstractContextManager[Any]
        if out is None:
            target = contextlib.nullcontext(out := self._new_result(shape, [each.plan() for each in passes]))
        else:
            target = arrays.safe_to_write(arrays.checked_output(out, shape, image), image)
        with target as written:
            if client is None and isinstance(pixels, np.ndarray) and isinstance(written, np.ndarray):
                self.block(pixels, whole, Cut(whole.shape, whole.shape), advance, written)
            else:
                with arrays.site_for(client) as site:
                    stream(self, image, written, site, advance)
        return out

    @_on_the_cpu_if_need_be
    def block(self, image: Array, region: Region, cut: Cut, advance: Advance, out: Any = None) -> np.ndarray:
        """A region of the output that is no larger than a block of the `cut`."""
        passes, done = self._passes(image.shape, self._stride, cut.reserved), 0
        if out is None:
            out = self._blocks.new((joined_shape(passes)[0], *region.shape), torch.get_num_threads(), cut.reserved)
        shares = work_shares(passes)
        for (runner, features), share in zip(self._runners(image, passes), shares, strict=True):
            for part, _ in runner.regions(runner.planned.plan(cut.block, cut.repeats), region, out[features]):
                advance((done + part.size * share) // sum(shares) - done // sum(shares))
                done += part.size * share
        return out

    def tiles(
        self, image: Any, regions: Iterable[Region] | None = None, cut: Cut | None = None
    ) -> Iterator[tuple[Region, np.ndarray]]:
        """Yield each tile of `regions` (by default the whole output) with its (F, *size) values, to keep or reduce.

        Regions that lie within the blocks of a `cut` share one plan.
        """
        image, has_scales = arrays.as_array(image), len(self._scales) > 1
        block_bytes = min(self.budget // 16, _MOST_BLOCK_BYTES) * has_scales
        reserved = 2 * block_bytes + (cut.reserved if cut else 0)  # the caller holds the last block
        features, *size = joined_shape(self._passes(image.shape, self._stride, reserved))
        for region in [Region.of(size)] if regions is None else regions:
            own = cut or Cut(region.shape, region.shape)
            if not has_scales:
                yield from self._tiles_of(image, region, own, reserved)
                continue
            smaller = Cut(own.size, square_block(own.block, block_bytes / 4 / features), reserved)
            for part in region.tiles(smaller.block):
                yield part, self.block(image, part, smaller, lambda _: None)

    def _tiles_of(self, image: Array, region: Region, cut: Cut, reserved: int) -> Iterator[tuple[Region, np.ndarray]]:
        """The tiles of one scale. If the GPU fails, the CPU does those that were not yielded yet."""
        passes, last = self._passes(image.shape, self._stride, reserved), None
        try:
            runner, _ = next(self._runners(image, passes))
            for last, values in runner.regions(passes[0].plan(cut.block, cut.repeats), region, None):
                yield last, values
        except GpuFailed as failure:
            self._leave_gpu(failure)
            for rest in region.after(last) if last else [region]:
                yield from self._tiles_of(image, rest, cut, reserved)

    def at(self, image: Any, where: Any, progress: Progress | None = None) -> np.ndarray:
        """Return float32 (K, F) for the K pixels of a boolean mask, in the order of `np.argwhere`.

        Only the work that they need is done: crowded regions are swept, and lone pixels run as patches. The mask has
        the size of the image, whatever the stride, or else that of the output.

        >>> Sweeper(nn.Flatten(), 1, scales=(1, 2)).at(np.array([[1, 3, 8]]), np.array([False, True, True])).tolist()
        [[3.0, 2.0], [8.0, 8.0]]
        """
        image = arrays.as_array(image)
        passes = self._passes(image.shape, 1)
        features, *size = joined_shape(passes)
        chosen = chosen_by(where, tuple(size), per_axis("stride", self._stride, len(size)))
        out = self._new_result((len(chosen), features), ())
        self.fill_rows(image, chosen, lambda columns: out[:, columns], counter(progress, len(chosen)))
        return out

    @_on_the_cpu_if_need_be
    def fill_rows(
        self, image: Any, chosen: Chosen, table: Callable[[slice], Any], advance: Advance, reserved: int = 0
    ) -> None:
        """As `at`, into `table(columns)` for each scale: a float32 array, or anything that takes `[rows] = values`."""
        passes, done = self._passes(image.shape, 1, reserved), 0
        shares = work_shares(passes)
        for (runner, columns), share in zip(self._runners(image, passes), shares, strict=True):
            for count in runner.rows(chosen, table(columns)):
                advance((done + count * share) // sum(shares) - done // sum(shares))
                done += count * share
