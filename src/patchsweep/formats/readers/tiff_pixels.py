"""Read a TIFF series by region: its strips and tiles one by one, through tifffile's decoders."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.chunks import bare, chunked
from patchsweep.formats.images import check_size
from patchsweep.formats.lazy import Lazy
from patchsweep.geometry import Region, Shape, shrunk, times

_MOST_GROWTH = 1 << 16  # of any codec's bytes


def _segments(path: Path, pages: list[Any], leading: Shape, fill: float) -> Lazy:
    """(*leading, planes, depth, y, x, samples). No file stays open, since a folder may hold thousands."""
    first = pages[0].keyframe
    sides = (
        (first.tiledepth, first.tilelength, first.tilewidth)
        if first.is_tiled
        else (1, first.rowsperstrip, first.imagewidth)
    )
    shape, chunk = (*leading, *first.shaped), (*[1] * len(leading), 1, *sides, first.shaped[-1])
    grid, dtype = shrunk(shape, chunk), np.dtype(np.uint8 if first.dtype == bool else first.dtype)
    count = math.prod(grid[len(leading) :])
    if any(min(len(page.dataoffsets), len(page.databytecounts)) < count for page in pages):
        raise ValueError(f"its size needs {count:,} strips or tiles a page, and it has fewer")
    offsets, lengths = (
        np.array([getattr(p, name)[:count] for p in pages]) for name in ("dataoffsets", "databytecounts")
    )
    handles = [page.parent.filehandle for page in pages]
    if ((offsets + lengths).max(1) > [handle.size for handle in handles]).any():
        raise ValueError("its pixels run past the end of the file")
    is_bitmap = first.bitspersample == 1  # a blank fax page takes next to nothing
    check_size(path, chunk, True, math.inf if is_bitmap or not lengths.any() else _MOST_GROWTH * int(lengths.max()))
    sources, decoder = [handle.path for handle in handles], first.decode
    tables, header = [page.jpegtables or first.jpegtables for page in pages], first.jpegheader

    def decode(index: Shape) -> np.ndarray:
        page, number = divmod(int(np.ravel_multi_index(index, grid)), count)
        own = Region.of(chunk, times(index, chunk)).intersect(Region.of(shape)).shape[-4:]
        if not offsets[page, number] or not lengths[page, number]:  # a sparse file leaves empty tiles out
            return np.full(own, fill if dtype.kind == "f" or math.isfinite(fill) else 0, dtype)
        with Path(sources[page]).open("rb") as file:
            file.seek(offsets[page, number])
            content = file.read(lengths[page, number])
        return decoder(content, number, jpegtables=tables[page], jpegheader=header)[0][Region.of(own).index]

    return chunked(shape, dtype, chunk, decode)


def _reshaped(pixels: Lazy, shape: Shape) -> Lazy:
    """To a shape that differs only in axes of length 1."""
    long = [axis for axis, size in enumerate(pixels.shape) if size > 1]
    if [pixels.shape[axis] for axis in long] != [size for size in shape if size > 1]:
        return chunked(shape, pixels.dtype, shape, lambda _: np.asarray(pixels))
    return lazy.arranged(pixels, [long.pop(0) if size > 1 else None for size in shape])


def pixels_of(path: Path, run: list[Any], fill: float = 0) -> Lazy:
    """(len(run), *shape), for tifffile's series of one shape."""
    first, shape = run[0], (len(run), *run[0].shape)
    check_size(path, shape)
    if len(run) == 1 and first.dataoffset is not None and not first.is_multifile and first.dtype != bool:
        return bare(path.absolute(), first.dataoffset, shape, first.dtype.newbyteorder(first.parent.byteorder))
    return pixels_of_pages(path, [page for series in run for page in series], shape, fill)


def pixels_of_pages(path: Path, pages: list[Any], shape: Shape, fill: float = 0) -> Lazy:
    """tifffile gives None, or a page at offset 0, for a plane that it can't find."""
    check_size(path, shape)
    if any(page is None or not page.offset for page in pages):
        raise ValueError("some of its planes are missing")
    if sum(page.keyframe.size for page in pages) < math.prod(shape):
        raise ValueError("it has fewer pages than it lists")
    leading = next((shape[:n] for n in range(len(shape)) if math.prod(shape[:n]) == len(pages)), (len(pages),))
    return _reshaped(_segments(path, pages, leading, fill), shape)
