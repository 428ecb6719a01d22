"""Arrays that suit the kernels."""

import functools
import math
import weakref
from collections.abc import Callable

import numpy as np
import torch

from patchsweep.geometry import Shape
from patchsweep.kernels.threads import share

_PAGE = 4096 // 4  # in floats
_SMALL, _LARGE = 1 << 14, 1 << 22
STREAM_FROM = 24 << 20  # more bytes won't be in the cache when they are read, so they are written past it
# As compiled code allocates, in half the usual time.
_empty = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


def _aligned(make: Callable[..., np.ndarray], count: int) -> np.ndarray:
    """Float32 that start on a page, so that no vector straddles two cache lines."""
    buffer = make(count + _PAGE, np.float32)
    return buffer[-buffer.ctypes.data // 4 % _PAGE :][:count]


aligned_zeros, aligned_empty = functools.partial(_aligned, np.zeros), functools.partial(_aligned, np.empty)


class Recycler:
    """Holds the last few large buffers that callers have dropped, to use them again.

    The system takes as long to map and clear fresh pages as a fast kernel takes to fill them, or many times longer.
    """

    def __init__(self, most_buffers: int = 1, most_bytes: float = math.inf) -> None:
        self._limits, self._dropped = (most_buffers, most_bytes), dict[int, np.ndarray]()

    def __reduce__(self) -> tuple[type, tuple[int, float]]:
        return type(self), self._limits

    def release(self) -> None:
        self._dropped.clear()

    def take(self, size: int) -> np.ndarray | None:
        """A dropped buffer of so many elements, if there is one. Other threads may be taking and dropping too."""
        fitting = (key for key, buffer in reversed(self._dropped.copy().items()) if buffer.size == size)
        return next((taken for key in fitting if (taken := self._dropped.pop(key, None)) is not None), None)

    def borrow(self, size: int) -> np.ndarray:
        """So many uninitialised bytes that start on a page, recycled or else on the huge pages that NumPy asks for."""
        if (buffer := self.take(size)) is None:
            buffer = aligned_empty(size // 4 + 1).view(np.uint8)[:size]
        return self.lend(buffer)

    def lend(self, buffer: np.ndarray) -> np.ndarray:
        """The same memory, which comes back when nothing refers to it any more."""
        lent = np.asarray(buffer.data)  # through a memoryview, so that every view keeps `lent` alive and not `buffer`
        weakref.finalize(lent, Recycler._take_back, weakref.ref(self), buffer)
        return lent

    @staticmethod
    def _take_back(owner: "weakref.ref[Recycler]", buffer: np.ndarray) -> None:
        if (self := owner()) and buffer.nbytes <= self._limits[1]:
            self._dropped[id(buffer)], total = buffer, 0
            for count, (key, held) in enumerate(reversed(self._dropped.copy().items()), 1):
                if count > self._limits[0] or (total := total + held.nbytes) > self._limits[1]:
                    self._dropped.pop(key, None)


class Results(Recycler):
    """Uninitialised float32 arrays for callers to keep."""

    def new(self, shape: Shape, threads: int, spare_bytes: int) -> np.ndarray:
        """Only an array of at most `spare_bytes` is held on to after the caller drops it."""
        size = math.prod(shape)
        if size < _SMALL:
            return aligned_empty(size).reshape(shape)
        buffer = self.take(size)
        self.release()
        if buffer is None:
            buffer, threads = aligned_empty(size), threads if size >= _LARGE else 1
            # Threads that first write to the same huge page at once would each clear a page for it.
            parts = np.array_split(buffer[::_PAGE], threads)
            share(lambda thread, _: parts[thread].fill(0), threads)
        return (buffer if buffer.nbytes > spare_bytes else self.lend(buffer)).reshape(shape)


_tensors = Recycler(most_buffers=8, most_bytes=1 << 29)


def dense_tensor(shape: Shape, strides: Shape, dtype: torch.dtype, large: int = _LARGE) -> torch.Tensor:
    """An uninitialised dense tensor. One of `large` bytes or more lies on recycled memory."""
    size = math.prod(shape) * dtype.itemsize
    if size < large:
        return _empty(shape, strides, dtype)
    storage = torch.from_numpy(_tensors.borrow(size)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)
