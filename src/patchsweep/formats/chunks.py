"""The two ways in which files hold pixels: bare, and in chunks that decode only as a whole."""

import math
import os
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import numpy as np

from patchsweep import forks
from patchsweep.errors import FileError
from patchsweep.formats.lazy import Lazy
from patchsweep.geometry import Region, Shape, dense_strides, times

CACHE_BYTES = 1 << 24  # for all files together
_MAPPED_BYTES = 1 << 23  # at a time, since mapped pages count as memory
_LARGE_CHUNK, _THREADED_CHUNK = CACHE_BYTES // 2, 1 << 15
_THREADS, _SPOOLS = min(os.cpu_count() or 1, 4), 4
Decode = Callable[[Shape], np.ndarray | Iterable[np.ndarray]]


def bare(file: Path | IO[bytes], offset: int, shape: Shape, dtype: Any) -> Lazy:
    """Row-major values that start so many bytes into a file."""
    stored = np.dtype(dtype)
    if isinstance(file, Path) and offset + math.prod(shape) * stored.itemsize > file.stat().st_size:
        raise ValueError("its pixels run past the end of the file")
    band = tuple(max(_MAPPED_BYTES // (stride * stored.itemsize), 1) for stride in dense_strides(shape))

    def read(region: Region) -> np.ndarray:
        out = np.empty(region.shape, stored.newbyteorder("="))
        for part in region.tiles(band):
            out[part.relative_to(region.start).index] = np.memmap(file, stored, "r", offset, shape)[part.index]
        return out

    return Lazy(shape, stored.newbyteorder("="), read)


class _Recent:
    """The latest values, up to a total size. An owner's go when it does."""

    def __init__(self, most: int) -> None:
        self._most, self._total, self._lock = most, 0, forks.Lock()
        self._held: OrderedDict[tuple[object, Shape], tuple[Any, int]] = OrderedDict()

    def get(self, owner: object, key: Shape = ()) -> Any:
        with self._lock:
            if found := self._held.pop((owner, key), None):
                self._held[owner, key] = found
            return found and found[0]

    def put(self, owner: object, key: Shape, value: Any, size: int) -> None:
        with self._lock:
            self._total += size - self._held.get((owner, key), (None, 0))[1]
            self._held[owner, key] = value, size
            while self._total > self._most:
                self._total -= self._held.popitem(last=False)[1][1]

    def forget(self, owner: object) -> None:
        with self._lock:
            self._total -= sum(self._held.pop(key, (None, 0))[1] for key in [*self._held] if key[0] is owner)


_decoded, _spools = _Recent(CACHE_BYTES), _Recent(_SPOOLS)


class _Spool:
    """Large chunks, each decoded once into a temporary file, where any part of it can be read."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), forks.Lock()  # noqa: SIM115
        self._chunks: dict[Shape, Lazy] = {}
        weakref.finalize(self, self._file.close)

    def __contains__(self, index: Shape) -> bool:
        return index in self._chunks

    def read(self, index: Shape, shape: Shape, dtype: np.dtype, decode: Decode, part: Region) -> np.ndarray:
        with self._lock:
            if index not in self._chunks:
                offset, decoded = self._file.seek(0, os.SEEK_END), decode(index)
                for band in decoded if not isinstance(decoded, np.ndarray) else [decoded]:
                    self._append(np.ascontiguousarray(band, dtype))
                self._chunks[index] = bare(self._file, offset, shape, dtype)
            return self._chunks[index].read(part)

    def _append(self, values: np.ndarray) -> None:
        try:
            self._file.write(values.data)
            self._file.flush()
        except OSError as error:
            raise FileError(
                f"{tempfile.gettempdir()}: can't hold a decoded image ({error.strerror}); set TMPDIR to a larger folder"
            ) from None


def _joined(decoded: np.ndarray | Iterable[np.ndarray], shape: Shape, dtype: np.dtype) -> np.ndarray:
    if isinstance(decoded, np.ndarray):
        return decoded.astype(dtype, copy=False).reshape(shape)
    out, filled = np.empty(math.prod(shape), dtype), 0
    for band in decoded:
        out[filled : (filled := filled + band.size)] = band.reshape(-1)
    return out[:filled].reshape(shape)


def chunked(shape: Shape, dtype: Any, chunk: Shape, decode: Decode, copies: float = 2) -> Lazy:
    """`decode` takes a chunk's place on the grid, and gives its part of the array, whole or in row-major bands.

    While it does, it holds so many `copies` of the chunk.
    """
    native, whole, owner = np.dtype(dtype).newbyteorder("="), Region.of(shape), object()
    chunk = tuple(max(min(side, size), 1) for side, size in zip(chunk, shape, strict=True))
    size = math.prod(chunk) * native.itemsize

    def part_of(part: Region) -> np.ndarray:
        index = tuple(start // side for start, side in zip(part.start, chunk, strict=True))
        own = Region.of(chunk, times(index, chunk)).intersect(whole)
        within = part.relative_to(own.start)
        if size > _LARGE_CHUNK:
            spool = _spools.get(owner)
            if part == own and index not in (spool or ()):
                return _joined(decode(index), own.shape, native)
            _spools.put(owner, (), spool := spool or _Spool(), 1)
            return spool.read(index, own.shape, native, decode, within)
        if (values := _decoded.get(owner, index)) is None:
            values = _joined(decode(index), own.shape, native)
            if part == own:
                return values
            values.flags.writeable = False
            _decoded.put(owner, index, values, max(size, 1 << 12))
        return values[within.index]

    def read(region: Region) -> np.ndarray:
        if chunk == shape and region == whole and size <= _LARGE_CHUNK:  # as small pictures are read
            return np.require(_joined(decode(whole.start), shape, native), requirements="W")
        parts = [*region.tiles(chunk, aligned=True)]
        if len(parts) == 1:
            return np.require(part_of(parts[0]), requirements="W")
        out = np.empty(region.shape, native)

        def place(part: Region) -> None:
            out[part.relative_to(region.start).index] = part_of(part)

        with ThreadPoolExecutor(_THREADS) as threads:
            list((threads.map if _THREADED_CHUNK <= size <= _LARGE_CHUNK else map)(place, parts))
        return out

    for recent in (_decoded, _spools):
        weakref.finalize(read, recent.forget, owner)
    if size > _LARGE_CHUNK:
        return Lazy(shape, native, read, None, int(copies * size) + CACHE_BYTES)
    return Lazy(shape, native, read, chunk, int(copies * size) * (1 if chunk == shape else _THREADS) + CACHE_BYTES)
