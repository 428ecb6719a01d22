"""A run of records that lie evenly spaced, in a file or in memory."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from patchsweep import forks
from patchsweep.errors import FileError
from patchsweep.formats.files import reading
from patchsweep.geometry import Shape

TYPES = tuple(map(np.dtype, ("u1", "i1", "u2", "i2", "i4", "f2", "f4", "f8")))


@dataclass(frozen=True)
class Layout:
    """One record's: `skip` bytes of labels, and then its pixels."""

    shape: Shape  # (C, *S)
    dtype: np.dtype
    is_interleaved: bool = False
    skip: int = 0

    @property
    def pitch(self) -> int:
        return self.skip + math.prod(self.shape) * self.dtype.itemsize

    def pixels(self, rows: np.ndarray) -> np.ndarray:
        """A (N, C, *S) view of (N, pitch) bytes."""
        values = rows[:, self.skip :].view(self.dtype)
        if self.is_interleaved:
            return np.moveaxis(values.reshape(len(rows), *self.shape[1:], self.shape[0]), -1, 1)
        return values.reshape(len(rows), *self.shape)


@dataclass(frozen=True, eq=False)
class Segment:
    source: Path | np.ndarray  # a file, or its bytes
    offset: int
    count: int
    layout: Layout

    @classmethod
    def of(cls, images: np.ndarray) -> Self:
        """(N, C, *S) values, which are copied only if the kernels can't read them as they lie."""
        dtype = images.dtype.newbyteorder("=")
        dtype = dtype if dtype in TYPES else np.dtype(np.float32 if dtype.kind == "b" else np.float64)
        is_interleaved = np.moveaxis(images, 1, -1).flags.c_contiguous and not images.flags.c_contiguous
        stored = np.ascontiguousarray(np.moveaxis(images, 1, -1) if is_interleaved else images, dtype)
        return cls(stored.reshape(-1).view(np.uint8), 0, len(images), Layout(images.shape[1:], dtype, is_interleaved))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "rows"}

    def window(self, start: int, stop: int) -> np.ndarray:
        """(stop - start, pitch) bytes. A file's pages count as this process's only while the result lives."""
        first, size = self.offset + start * self.layout.pitch, (stop - start) * self.layout.pitch
        if isinstance(self.source, np.ndarray):
            return self.source[first : first + size].reshape(stop - start, -1)
        with reading(self.source, "a file of records"):
            if self.source.stat().st_size < first + size:
                raise FileError(f"{self.source}: has become shorter since it was opened")
            return np.asarray(np.memmap(self.source, np.uint8, "r", first, (stop - start, self.layout.pitch)))

    @forks.cached_property
    def rows(self) -> np.ndarray:
        return self.window(0, self.count)

    def read(self, numbers: np.ndarray, out: np.ndarray, window_bytes: int) -> None:
        """Copy the records of these rising numbers, with at most so much of the file mapped at a time."""
        done, span = 0, max(window_bytes // self.layout.pitch, 1)
        while done < len(numbers):
            start = int(numbers[done])
            stop = int(numbers.searchsorted(start + span))
            rows = self.window(start, int(numbers[stop - 1]) + 1)
            rows.take(numbers[done:stop] - start, 0, out[done:stop], "clip")
            done = stop
