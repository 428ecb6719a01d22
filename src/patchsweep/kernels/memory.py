"""Arrays that suit the kernels."""

import math
import weakref
from collections import deque

import numpy as np

from patchsweep.geometry import Shape
from patchsweep.kernels.threads import share

_PAGE = 4096 // 4  # in floats
_LARGE = 1 << 22


def aligned_zeros(count: int) -> np.ndarray:
    """Float32 zeros that start on a page, so that no vector straddles two cache lines."""
    buffer = np.zeros(count + _PAGE, np.float32)
    return buffer[-buffer.ctypes.data // 4 % _PAGE :][:count]


class Results:
    """Uninitialised float32 arrays for callers to keep. One that they have dropped is used again.

    The system takes about as long to map and clear fresh pages as a network with many outputs takes to fill them.
    """

    def __init__(self) -> None:
        self._dropped: deque[np.ndarray] = deque(maxlen=1)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Results, ()

    def release(self) -> None:
        self._dropped.clear()

    def new(self, shape: Shape, threads: int, spare_bytes: int) -> np.ndarray:
        """Only an array of at most `spare_bytes` is held on to after the caller drops it."""
        size = math.prod(shape)
        if size < _LARGE:
            return np.empty(shape, np.float32)
        try:
            buffer = self._dropped.pop()
        except IndexError:
            buffer = np.empty(0, np.float32)
        if buffer.size != size:
            buffer = np.empty(size, np.float32)
            # Threads that first write to the same huge page at once would each clear a page for it.
            parts = np.array_split(buffer[::_PAGE], threads)
            share(lambda thread, _: parts[thread].fill(0), threads)
        if buffer.nbytes > spare_bytes:
            return buffer.reshape(shape)
        lent = np.asarray(buffer.data)  # through a memoryview, so that every view keeps `lent` alive and not `buffer`
        weakref.finalize(lent, _give_back, weakref.ref(self), buffer)
        return lent.reshape(shape)


def _give_back(owner: "weakref.ref[Results]", buffer: np.ndarray) -> None:
    if results := owner():
        results._dropped.append(buffer)
