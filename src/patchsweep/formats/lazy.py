"""Arrays that are read by region, and views of them. Each view takes a NumPy array too, and then gives one."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from patchsweep.geometry import Region, Shape, minus, round_up

BLOCK_VALUES = 1 << 21  # read at once by a pass over a whole array
_SAMPLED_WINDOWS, _WINDOW_PIXELS = 16, 1 << 16


class Lazy:
    """Index it like a NumPy array. `read` takes a region of all its axes.

    A read costs as much as the whole `chunks` that it touches, and may need `working_bytes` beside its result.
    """

    def __init__(
        self, shape: Sequence[int], dtype: Any, read: Callable[[Region], np.ndarray],
        chunks: Sequence[int] | None = None, working_bytes: int = 0,
    ) -> None:  # fmt: skip
        self.shape, self.dtype, self.read = tuple(map(int, shape)), np.dtype(dtype), read
        self.chunks = tuple(max(min(int(a), b), 1) for a, b in zip(chunks or [1] * len(shape), self.shape, strict=True))
        self.ndim, self.size, self.working_bytes = len(shape), math.prod(self.shape), working_bytes
        self.nbytes = self.size * self.dtype.itemsize
        self.reopen: tuple[Callable[..., Any], tuple[Any, ...]] | None = None  # how another process gets its own

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.reopen or super().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return f"Lazy({self.shape}, {self.dtype})"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.read(Region.of(self.shape)), dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        if index is ... and self.size:
            return np.asarray(self)
        items = [*index] if isinstance(index, tuple) else [index]
        is_basic = all(item is ... or isinstance(item, slice | np.integer) or type(item) is int for item in items)
        if not is_basic or sum(item is not ... for item in items) > self.ndim:
            return np.asarray(self)[index]
        place = items.index(...) if ... in items else len(items)
        items[place : place + 1] = [slice(None)] * (self.ndim - len(items) + (place < len(items)))
        spans = [range(size)[item] for size, item in zip(self.shape, items, strict=True)]
        values = gather(self, [span if isinstance(span, range) else range(span, span + 1) for span in spans])
        return values[tuple(slice(None) if isinstance(span, range) else 0 for span in spans)]


Array = np.ndarray | Lazy
Picks = range | np.ndarray


def as_lazy(array: Any) -> Lazy:
    """Of anything that has a shape and can be sliced, such as a NumPy, Zarr or Dask array."""
    if isinstance(array, Lazy):
        return array
    chunks = getattr(array, "chunksize", None) or getattr(array, "chunks", None)
    chunks = chunks if isinstance(chunks, tuple) and all(isinstance(side, int) for side in chunks) else None
    return Lazy(array.shape, array.dtype, lambda region: np.asarray(array[region.index[1:]]), chunks)


def reading_block(shape: Shape, chunks: Shape, unit: Shape | None = None, values: int | None = None) -> Shape:
    """About so many values in multiples of `unit`, and in whole chunks unless those are much larger."""
    unit, values = unit or (1,) * len(shape), values or BLOCK_VALUES
    block = [round_up(min(chunk, size), side) for chunk, size, side in zip(chunks, shape, unit, strict=True)]
    for axis in range(len(block)):
        while math.prod(block) > 4 * values and block[axis] > unit[axis]:
            block[axis] = round_up(block[axis] // 2, unit[axis])
    for axis in reversed(range(len(block))):
        block[axis] = min(block[axis] * max(values // math.prod(block), 1), round_up(shape[axis], block[axis]))
    return tuple(block)


def blocks(pixels: Array, rank: int, unit: Shape | None = None, values: int | None = None) -> Iterator[Region]:
    """Regions that cover the last `rank` axes, each quick to read."""
    size, values = pixels.shape[-rank:], (values or BLOCK_VALUES) // math.prod(pixels.shape[:-rank])
    chunks = pixels.chunks[-rank:] if isinstance(pixels, Lazy) else (1,) * rank
    return Region.of(size).tiles(reading_block(size, chunks, unit, max(values, 1)))


def ahead(work: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """As `map`, on two threads that keep just ahead of the caller."""
    remaining = iter(items)
    if len(firsts := [*itertools.islice(remaining, 2)]) < 2:
        yield from map(work, firsts)
        return
    with ThreadPoolExecutor(2) as threads:
        running = [threads.submit(work, item) for item in firsts]
        while running:
            result = running.pop(0).result()
            running += [threads.submit(work, item) for item in itertools.islice(remaining, 1)]
            yield result


def copy(pixels: Array, regions: Iterable[Region], put: Callable[[Region, np.ndarray], object]) -> None:
    for _ in ahead(lambda region: put(region, pixels[region.index]), regions):
        pass


def parts(pixels: Array, rank: int, values: int | None = None) -> Iterator[np.ndarray]:
    """The values of each of its `blocks`."""
    each = map if isinstance(pixels, np.ndarray) else ahead
    return each(lambda block: pixels[block.index], blocks(pixels, rank, None, values))


def gather(pixels: Lazy, picks: Sequence[Picks]) -> np.ndarray:
    """The values at these indices of each axis. It holds one block at a time beside the result."""
    if not all(map(len, picks)):
        return np.empty([*map(len, picks)], pixels.dtype)
    if all(isinstance(each, range) and (each.step == 1 or len(each) == 1) for each in picks):
        return pixels.read(Region(tuple(int(each[0]) for each in picks), tuple(int(each[-1]) + 1 for each in picks)))
    indices = [np.arange(each.start, each.stop, each.step) if isinstance(each, range) else each for each in picks]
    rising = [np.unique(each) for each in indices]
    out, box = np.empty([*map(len, rising)], pixels.dtype), Region.around(rising)
    for block in box.tiles(reading_block(box.shape, pixels.chunks), aligned=True):
        spans = [slice(*each.searchsorted(ends)) for each, *ends in zip(rising, block.start, block.stop, strict=True)]
        own = [each[span] for each, span in zip(rising, spans, strict=True)]
        if all(map(len, own)):
            values = pixels.read(Region.around(own))
            for axis, each in enumerate(own):
                values = values if len(each) == values.shape[axis] else values.take(each - each[0], axis)
            out[tuple(spans)] = values
    if out.dtype == bool and not out.any():  # most of a slide's mask
        return np.zeros([*map(len, picks)], bool)
    for axis, (each, wanted) in enumerate(zip(rising, indices, strict=True)):
        out = out if np.array_equal(each, wanted) else out.take(each.searchsorted(wanted), axis)
    return out


def picked(pixels: Array, picks: Mapping[int, Picks]) -> Any:
    """Only these indices of some axes, in any order: a crop, a flip, some channels or a nearest-neighbour resize."""
    if isinstance(pixels, np.ndarray):
        for axis, each in picks.items():
            if isinstance(each, range):
                span = slice(each.start, each.stop if each.stop >= 0 else None, each.step)
                pixels = pixels[(slice(None),) * (axis % pixels.ndim) + (span,)]
            else:
                pixels = pixels.take(each, axis)
        return pixels
    source = pixels
    every = [picks.get(axis, picks.get(axis - source.ndim, range(size))) for axis, size in enumerate(source.shape)]

    def read(region: Region) -> np.ndarray:
        return gather(source, [each[span] for each, span in zip(every, region.index[1:], strict=True)])

    apart = [max(abs(int(each[-1] - each[0])) // max(len(each) - 1, 1), 1) for each in every]
    chunks = [side // step for side, step in zip(source.chunks, apart, strict=True)]
    return Lazy([*map(len, every)], source.dtype, read, chunks, source.working_bytes)


def cropped(pixels: Array, region: Region, step: Shape | None = None) -> Any:
    """A region of the last axes, or every `step`th of its pixels."""
    spans = map(range, region.start, region.stop, step or (1,) * len(region.start))
    return picked(pixels, dict(enumerate(spans, -len(region.start))))


def thinned(pixels: Array, region: Region, stride: Shape) -> Any:
    """A region of the image that keeps the pixels 0, stride, 2 * stride and so on."""
    return cropped(pixels, region.scaled(stride).intersect(Region.of(pixels.shape[-len(stride) :])), stride)


def arranged(pixels: Array, order: Sequence[int | None], at: Mapping[int, int] | None = None) -> Any:
    """These axes in this order, where None is a new one. Each of the others stays at its index in `at`, or at 0."""
    kept, fixed = [axis for axis in order if axis is not None], at or {}
    rest = [axis for axis in range(pixels.ndim) if axis not in kept]
    index = (*(None if axis is None else slice(None) for axis in order), *[0] * len(rest))

    def turned(values: np.ndarray) -> np.ndarray:
        return values.transpose(*kept, *rest)[index]

    def under(region: Region) -> Region:
        spans = {axis: (fixed.get(axis, 0), fixed.get(axis, 0) + 1) for axis in rest}
        ends = dict(zip(order, zip(region.start, region.stop, strict=True), strict=True)) | spans
        return Region(*zip(*(ends[axis] for axis in range(pixels.ndim)), strict=True))

    shape = [1 if axis is None else pixels.shape[axis] for axis in order]
    if isinstance(pixels, np.ndarray):
        return turned(pixels[under(Region.of(shape)).index] if rest else pixels)
    chunks = [1 if axis is None else pixels.chunks[axis] for axis in order]
    return Lazy(shape, pixels.dtype, lambda region: turned(pixels.read(under(region))), chunks, pixels.working_bytes)


def mapped(function: Callable[..., np.ndarray], rank: int, *arrays: Array) -> Any:
    """A function of each pixel alone, of arrays whose last `rank` axes are alike. Zeros must not make it raise."""
    if not (lazies := [each for each in arrays if isinstance(each, Lazy)]):
        return function(*arrays)
    like = function(*(np.zeros(each.shape[:-rank] + (1,) * rank, each.dtype) for each in arrays))
    leading, first = like.shape[:-rank], lazies[0]

    def read(region: Region) -> np.ndarray:
        index = region.index[1:]
        return function(*(each[..., *index[-rank:]] for each in arrays))[index[:-rank]]

    working_bytes = max(each.working_bytes for each in lazies)
    return Lazy(leading + first.shape[-rank:], like.dtype, read, leading + first.chunks[-rank:], working_bytes)


def stacked(layers: Sequence[Array | None], axis: int, fill: int = 0) -> Lazy:
    """Arrays of one shape along a new axis. None stands for one that is all `fill`."""
    given = [as_lazy(part) for part in layers if part is not None]
    first, dtype = given[0], np.result_type(*{part.dtype for part in given})

    def read(region: Region) -> np.ndarray:
        out, index = np.empty(region.shape, dtype), [*region.index[1:]]
        for to, part in zip(np.moveaxis(out, axis, 0), layers[index.pop(axis)], strict=True):
            to[...] = fill if part is None else part[tuple(index)]
        return out

    shape, chunks = ((*sizes[:axis], n, *sizes[axis:]) for sizes, n in ((first.shape, len(layers)), (first.chunks, 1)))
    return Lazy(shape, dtype, read, chunks, max(part.working_bytes for part in given))


def holding(pixels: Array, region: Region) -> Array:
    """The same (C, *S) array, of which only this region can be read, from memory."""
    if isinstance(pixels, np.ndarray):
        return pixels
    values, held = np.ascontiguousarray(pixels[region.index]), Region((0, *region.start), (len(pixels), *region.stop))
    if values.shape == pixels.shape:
        return values

    def read(wanted: Region) -> np.ndarray:
        assert wanted.intersect(held) == wanted
        return values[wanted.relative_to(held.start).index]

    return Lazy(pixels.shape, pixels.dtype, read)


def sample(pixels: Array, most: int | None = None) -> np.ndarray:
    """(C, N) from (C, *S): every pixel, or those of a few windows that are spread over more than `most` values."""
    most = most or 8 * BLOCK_VALUES
    if pixels.size <= most:
        return np.asarray(pixels).reshape(len(pixels), -1)
    size, area = pixels.shape[1:], min(_WINDOW_PIXELS, max(most // _SAMPLED_WINDOWS // len(pixels), 16))
    window = (1,) * (len(size) - 2) + tuple(min(side, math.isqrt(area)) for side in size[-2:])
    shares = np.random.default_rng(0).random((_SAMPLED_WINDOWS, len(size)))
    shares[:2] = [[0], [1]]  # a raster's empty margin shows in its corners
    corners = (shares * minus(size, window)).round().astype(int).tolist()
    return np.hstack([pixels[Region.of(window, corner).index].reshape(len(pixels), -1) for corner in sorted(corners)])
