"""Whether writing to one array may change another: in memory, in a mapped file, or in a Zarr or HDF5 store."""

import contextlib
import gc
import os
import sys
import types
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from patchsweep.formats import files

_MAPS = Path("/proc/self/maps")  # where Linux lists the files behind a process's memory
_NOT_FOLLOWED = (type, types.ModuleType, types.FrameType, types.CodeType)  # they lead to the whole program


class _Extent(NamedTuple):
    """Some bytes of this process's memory or of a file, or all of one array in a store."""

    place: Hashable
    start: float = 0
    stop: float = np.inf

    def overlaps(self, other: "_Extent") -> bool:
        return self.place == other.place and self.start < other.stop and other.start < self.stop


def _file(path: files.PathLike) -> Hashable:
    """The same for every name of a file or folder."""
    return files.identity(path) or str(path)


def _mapped_files(array: np.ndarray, start: int, stop: int) -> Iterator[_Extent]:
    while isinstance(owner := getattr(array.base, "obj", array.base), np.ndarray):  # `obj` is a memoryview's
        array = owner
    if isinstance(array, np.memmap) and array.filename:
        shift = array.offset - byte_bounds(array)[0]
        yield _Extent(_file(array.filename), start + shift, stop + shift)
    if array.base is None:
        return
    with contextlib.suppress(OSError):  # shared memory, or a file that another library has mapped
        for line in _MAPS.read_text(errors="replace").splitlines():
            span, _, offset, device, inode, *_ = line.split()
            first, last = (int(address, 16) for address in span.split("-"))
            if inode != "0" and first < stop and start < last:
                file = os.makedev(*(int(number, 16) for number in device.split(":"))), int(inode)
                shift = int(offset, 16) - first
                yield _Extent(file, max(start, first) + shift, min(stop, last) + shift)


def _zarr_place(store: Any, path: str) -> Hashable:
    while hasattr(store, "_store"):  # a wrapper, such as a cache
        store = store._store
    if hasattr(store, "root"):
        return _file(Path(store.root, path))
    if hasattr(store, "_store_dict"):
        return id(store._store_dict), path
    return _file(f"{getattr(store, 'path', store)}/{path}".rstrip("/"))


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _extents(value: Any) -> list[_Extent] | None:
    """Where an array's own values lie. None for anything else, such as an array that reads from others."""
    if isinstance(value, torch.Tensor):
        try:
            return _extents(value.detach().numpy())
        except (TypeError, RuntimeError):  # NumPy can't see its memory, so a sweep reads a copy
            return []
    if isinstance(value, np.ndarray):
        start, stop = byte_bounds(value)
        return [_Extent("memory", start, stop), *_mapped_files(value, start, stop)]
    if _is_a(value, "zarr", "Array") or _is_a(value, "zarr", "AsyncArray"):
        return [_Extent(_zarr_place(value.store, value.path))]
    if _is_a(value, "h5py", "Dataset"):
        return [_Extent((_file(value.file.filename), value.name))]
    return None


def _extents_within(root: Any) -> Iterator[_Extent]:
    """Those of every array and every named file that an object holds, through any wrappers, closures and graphs."""
    waiting, seen = [root], {id(root): root}
    while waiting:
        value = waiting.pop()
        if (own := _extents(value)) is not None:
            yield from own
        elif isinstance(value, str | os.PathLike):
            yield from [_Extent(place)] if (place := files.identity(value)) else []
        elif not isinstance(value, _NOT_FOLLOWED):
            held = {id(each): each for each in _held_by(value) if id(each) not in seen}
            seen |= held
            waiting += held.values()


def _held_by(value: Any) -> list[Any]:
    if not isinstance(value, types.FunctionType):
        return gc.get_referents(value)
    named = (value.__globals__.get(name) for name in value.__code__.co_names)
    own = [value.__closure__, value.__defaults__, value.__kwdefaults__]
    return own + [each for each in named if not callable(each)]


def is_the_image(out: Any, image: Any) -> bool:
    """Whether two arrays are handles on the same values, wholly or in part."""
    return out is image or any(a.overlaps(b) for a in _extents(out) or () for b in _extents(image) or ())


def may_feed_the_image(out: Any, image: Any) -> bool:
    """Whether an image that is read through other objects, as a Dask array is, holds a handle on `out`."""
    written = [*_extents_within(out)]
    return any(own.overlaps(each) for own in _extents_within(image) for each in written)
