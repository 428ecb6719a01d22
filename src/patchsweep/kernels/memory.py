"""Arrays that suit the kernels."""

import numpy as np

from patchsweep.geometry import Shape
from patchsweep.kernels.threads import share

_PAGE = 4096 // 4  # in floats
_WORTH_SHARING = 1 << 22


def aligned_zeros(count: int) -> np.ndarray:
    """Float32 zeros that start on a page, so that no vector straddles two cache lines."""
    buffer = np.zeros(count + _PAGE, np.float32)
    return buffer[-buffer.ctypes.data // 4 % _PAGE :][:count]


def resident_empty(shape: Shape, threads: int) -> np.ndarray:
    """An uninitialised float32 array whose pages are mapped, each by one thread.

    Threads that first write to the same huge page at once would each clear a page for it.
    """
    array = np.empty(shape, np.float32)
    if array.size >= _WORTH_SHARING:
        parts = np.array_split(array.reshape(-1)[::_PAGE], threads)
        share(lambda thread, _: parts[thread].fill(0), threads)
    return array
