"""A convolution made ready for maps of one shape. Its weights and the maps' addresses change from call to call."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from patchsweep import forks
from patchsweep.geometry import Shape, dense_strides, round_up
from patchsweep.kernels.cost import options_for
from patchsweep.kernels.fused import Finish, FusedLayer, odd_lines, scratch_size, tile_counts
from patchsweep.kernels.gradient import WeightGradient
from patchsweep.kernels.layer import ORIGIN, PreparedLayer, Source
from patchsweep.kernels.memory import aligned_empty, dense_tensor
from patchsweep.kernels.moves import HOLE, Part
from patchsweep.kernels.vector import LANES
from patchsweep.kernels.weights import channel_gains, pack_direct, transform_packed

_TILES = {"winograd": (6,), "fft": (8, 16)}  # each further one would have to be compiled
_LAYERS = 12  # whose rounding errors may add up, forward and backward
_MOST_WEIGHT_BYTES, _CYCLES_PER_BYTE, _MOST_KEPT = 1 << 25, 0.3, 1 << 24
_HOT = 1e4  # times the usual tile's energy


class Sliding(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape

    @classmethod
    def of(cls, rank: int, *arguments: Any) -> Self | None:
        sizes = [(each,) * rank if type(each) is int else tuple(each) for each in arguments]
        if not all(len(each) == rank and {*map(type, each)} == {int} for each in sizes):
            return None
        return cls(*sizes) if min(*sizes[0], *sizes[2]) > 0 <= min(sizes[1]) else None

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> Shape:
        return tuple((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in zip(size, kernel, *self, strict=True))

    def reversed(self, kernel: Sequence[int]) -> "Sliding | None":
        """That of the convolution from the outputs' gradient to the inputs', if there is one."""
        padding = tuple(d * (k - 1) - p for k, _, p, d in zip(kernel, *self, strict=True))
        return self._replace(padding=padding) if max(self.stride) == 1 and min(padding) >= 0 else None


class _Workspace(threading.local):
    _held = aligned_empty(0)

    def take(self, size: int) -> np.ndarray:
        if size <= len(self._held):
            return self._held
        found = aligned_empty(size)
        self._held = found if size <= _MOST_KEPT else self._held
        return found


_workspace = _Workspace()


class _Prepared:
    """From a channels-last (N, *S, C) map to one with `target_strides`, both counted in floats. It is one thread's."""

    def __init__(
        self, shape: Shape, strides: Shape, target_strides: Shape, weight_shape: Shape, sliding: Sliding,
        may_transform: bool, threads: int, _thread: int,
    ) -> None:  # fmt: skip
        outputs, channels, *kernel = weight_shape
        size = (shape[0], *sliding.output_size(shape[1:-1], kernel))
        weight = np.broadcast_to(np.float32(0), (outputs, channels, 1, *kernel))
        part = Part(channels, fill=0.0)
        layer = FusedLayer([part], (1, *sliding.stride), (1, *sliding.dilation), [Finish(outputs)], weight)
        options = [
            option
            for option in options_for(layer, size, threads, _LAYERS, "float32", _TILES if may_transform else {})
            if option.weight_bytes <= _MOST_WEIGHT_BYTES or not option.method.algorithm.products
        ]
        method = min(options, key=lambda each: each.cycles + threads * _CYCLES_PER_BYTE * each.weight_bytes).method
        self.algorithm, offsets = method.algorithm, []
        threads = min(threads, math.prod(tile_counts(layer, self.algorithm, size)))
        for count, stride, padding in zip(shape, strides, (0, *sliding.padding), strict=False):
            places = np.arange(-padding, count + padding)
            offsets.append(places.clip(0, count - 1) * 4 * stride + ((places < 0) | (places >= count)) * HOLE)
        target = np.lib.stride_tricks.as_strided(weight, (*size, outputs), [4 * each for each in target_strides])
        self._layer = PreparedLayer(layer, self.algorithm, None)
        self.bound = self._layer.bind(method, [Source(0, offsets, ORIGIN, ORIGIN)], target, weight, threads)
        self._even_gains = channel_gains(np.ones((1, channels), np.float32))
        self._columns = channels * round_up(outputs, LANES)
        self._scratch = round_up(scratch_size(layer, method, threads) // 4, LANES)

    def forward(
        self, source: int, weight: np.ndarray, bias: Tensor | None, target: int, is_backward: bool, later_gain: float
    ) -> None:
        products, end = self.algorithm.products, self._scratch + weight[0, 0].size * self._columns
        pitch = odd_lines(4 * self._columns)
        memory = _workspace.take(end + products * pitch // 4)
        direct, gains = pack_direct(weight, packed=memory[self._scratch : end]), self._even_gains
        if products:
            transform_packed(direct, weight.shape, self.algorithm, memory[end:], pitch)
            gains = gains if is_backward else channel_gains(weight)
        self._layer.set_shift(0 if bias is None else bias.detach().numpy())
        start = memory.ctypes.data
        weights = {"direct_weights": start + 4 * self._scratch, "weights": start + 4 * end, "weights_pitch": pitch}
        ceiling = self._layer.ceiling(self.bound.method, later_gain, gains)
        self.bound.move(source, target=target, memory=start, gains=gains.ctypes.data, ceiling=ceiling, **weights)
        self.bound()

    @forks.cached_property
    def _gradient(self) -> WeightGradient:
        return WeightGradient(self.bound)

    def weight_gradient(self, source: int, target: int) -> np.ndarray | None:
        """(taps and channels, outputs) in the workspace, or None if a transform met a hot pixel or a NaN."""
        kernel, gains = self._gradient, self._even_gains
        memory = _workspace.take(self._scratch + kernel.size)
        self.bound.move(source, target=target, memory=memory.ctypes.data, gains=gains.ctypes.data)
        with np.errstate(all="ignore"):
            sums = kernel(memory[self._scratch :])[:, : self._layer.layer.finishes[0].channels]
        energies = np.sort(kernel.energies[kernel.energies != 0])
        is_even = not len(energies) or energies[-1] / _HOT <= energies[len(energies) // 2] < np.inf
        return sums if is_even else None


_prepared = functools.lru_cache(512)(_Prepared)


def _prepare(source: Tensor, target: Tensor, weight_shape: Shape, sliding: Sliding, may_transform: bool) -> _Prepared:
    threads = torch.get_num_threads(), threading.get_ident()
    return _prepared(source.shape, source.stride(), target.stride(), weight_shape, sliding, may_transform, *threads)


def _readable(x: Tensor) -> Tensor:
    """Channels last, with room for a whole vector at any pixel."""
    x = x.detach().movedim(1, -1)
    if x.stride(-1) == 1 and not x.shape[-1] % LANES:
        return x
    return dense_tensor((x.numel() + LANES,), (1,), x.dtype)[:-LANES].view(x.shape).copy_(x)


def convolved(
    x: Tensor, weight: np.ndarray, bias: Tensor | None, sliding: Sliding, is_backward: bool, later_gain: float = 0.0
) -> Tensor:
    """The convolution's result. `later_gain` is as a fused layer's `bounded_gain`."""
    source, outputs = _readable(x), len(weight)
    shape = (len(x), round_up(outputs, LANES), *sliding.output_size(x.shape[2:], weight.shape[2:]))
    result = dense_tensor(shape, dense_strides(shape, 1), x.dtype)
    prepared = _prepare(source, result.movedim(1, -1), weight.shape, sliding, later_gain < math.inf)
    prepared.forward(source.data_ptr(), weight, bias, result.data_ptr(), is_backward, later_gain)
    return result[:, :outputs].clone() if outputs % LANES else result


def weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor, sliding: Sliding) -> Tensor:
    source, target = _readable(x), _readable(gradient)
    tries = (_prepare(source, target, tuple(weight.shape), sliding, may_transform) for may_transform in (True, False))
    sums = next(
        found for each in tries if (found := each.weight_gradient(source.data_ptr(), target.data_ptr())) is not None
    )
    result = torch.empty_like(weight)
    packed = torch.from_numpy(sums).view(*weight.shape[2:], -1, len(weight))
    result.permute(*range(2, weight.ndim), 1, 0).copy_(packed)
    return result
