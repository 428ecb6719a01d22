"""Compute the features of labelled pixels block by block, and merge the blocks' rows into one row-major table."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from patchsweep.formats import atomic, lazy
from patchsweep.formats.feature_store import FeatureStore
from patchsweep.formats.labelled import missing
from patchsweep.formats.lazy import Array
from patchsweep.formats.stage import Stage
from patchsweep.geometry import Region, Shape, every, minus
from patchsweep.learn.feature_picture import SAMPLE_ROWS, FeaturePicture
from patchsweep.sweep.blocks import Advance, Cut, Work
from patchsweep.sweep.sparse import Chosen
from patchsweep.sweep.sweeper import Sweeper

BYTES_A_PIXEL = 24  # if all are labelled: the label, the mask, and the row's position twice
_MERGED_VALUES = 1 << 21
_ENTRY = np.dtype([("place", "<i8"), ("label", "<i8"), ("is_missing", "?")])


class _RowFile:
    """Takes rows of float32 in any order, without holding them in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def __setitem__(self, numbers: np.ndarray, rows: np.ndarray) -> None:
        firsts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1).tolist()
        for first, stop, number in zip(firsts, [*firsts[1:], len(rows)], numbers[firsts].tolist(), strict=True):
            self._file.seek(4 * rows.shape[1] * number)
            self._file.write(rows[first:stop].data)


@dataclass(frozen=True)
class FeatureTable:
    """For the labelled pixels 0, `stride` and so on in `region`. Its sweeper has stride 1, and its blocks cover all."""

    pixels: Array
    codes: Array
    unlabelled: Sequence[int]
    region: Region
    stride: Shape
    scales: Sequence[Shape]
    unit: Shape
    features: int
    cut: Cut
    stage: Stage

    def _read(self, sweeper: Sweeper, block: Region) -> Any:
        """The crop that the block's labels need is an image of its own, with the same patches at every scale."""
        codes, where = self.codes[block.index], np.zeros(block.shape, bool)
        wanted = self.region.scaled(self.stride).intersect(block).thinned(self.stride).scaled(self.stride)
        where[wanted.relative_to(block.start).index][every(self.stride)] = True
        for code in self.unlabelled:
            where &= codes != code
        if not (box := Region.holding(where, block.start)):
            return None
        unit, size = self.unit, self.codes.shape
        crop = sweeper.under(self.pixels.shape, box).covered_by(unit).scaled(unit).intersect(Region.of(size))
        pixels, points = np.ascontiguousarray(self.pixels[crop.index]), np.nonzero(where)
        entries = np.empty(len(points[0]), _ENTRY)
        entries["label"], entries["place"] = codes[points], _flat(points, block.start, size)
        places = _flat(points, minus(block.start, crop.start), crop.shape)
        entries["is_missing"] = missing(pixels).reshape(-1)[places]
        return pixels, Chosen(places, crop.shape), entries

    def _compute(self, sweeper: Sweeper, block: Region, held: Any, advance: Advance) -> dict[Path, Path]:
        """Boxes finish in any order, and scale after scale. A file for each scale puts their rows in order."""
        partials = {
            path: atomic.partial_of(path)
            for path in map(functools.partial(self.stage.file, block), ("entries", *range(len(self.scales))))
        }
        with contextlib.ExitStack() as stack:
            listed, *rows = (stack.enter_context(partial.open("wb")) for partial in partials.values())
            if held:
                pixels, chosen, entries = held
                listed.write(entries.data)
                sweeper.fill_rows(
                    pixels,
                    chosen,
                    lambda columns: _RowFile(rows[columns.start * len(rows) // self.features]),
                    lambda count: advance(count * block.size // len(chosen)),
                    self.cut.reserved,
                )
            else:
                advance(block.size)
        return partials

    def _write(self, block: Region, partials: dict[Path, Path]) -> None:
        self.stage.finish(block, [partial.replace(path) for path, partial in partials.items()])

    def work(self) -> Work:
        return Work(self._read, self._compute, self._write)

    def _entries(self, block: Region, first: int = 0, count: int = -1) -> np.ndarray:
        return np.fromfile(self.stage.file(block, "entries"), _ENTRY, count, offset=first * _ENTRY.itemsize)

    def _rows(self, block: Region, first: int, count: int) -> np.ndarray:
        width = self.features // len(self.scales)
        scales = (
            np.fromfile(self.stage.file(block, n), "f4", count * width, offset=4 * first * width)
            for n in range(len(self.scales))
        )
        return np.hstack([each.reshape(-1, width) for each in scales])

    def _merged(self, counts: dict[Region, int], first_row: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The entries and rows of blocks that lie side by side, in order. Each block also gets its rows' numbers."""
        taken, share = dict.fromkeys(counts, 0), max(_MERGED_VALUES // (self.features + 8) // len(counts), 1)
        for block in counts:
            self.stage.file(block, "numbers").write_bytes(b"")
        while offers := {block: self._entries(block, n, share) for block, n in taken.items() if n < counts[block]}:
            last = min(
                (own["place"][-1] for b, own in offers.items() if taken[b] + len(own) < counts[b]), default=np.inf
            )
            offers = {block: own[own["place"] <= last] for block, own in offers.items()}
            entries = np.concatenate([*offers.values()])
            order = entries["place"].argsort()
            rows = np.vstack([self._rows(block, taken[block], len(own)) for block, own in offers.items()])
            numbers = np.split(order.argsort() + first_row, np.cumsum([*map(len, offers.values())]))
            for (block, own), assigned in zip(offers.items(), numbers, strict=False):
                taken[block] += len(own)
                with self.stage.file(block, "numbers").open("ab") as file:
                    file.write(assigned.data)
            first_row += len(entries)
            yield entries[order], rows[order] if len(offers) > 1 else rows

    def _picture(self, counts: dict[Region, int]) -> FeaturePicture:
        step = sum(counts.values()) // SAMPLE_ROWS + 1
        sample = [self._rows(block, row, 1) for block, count in counts.items() for row in range(0, count, step)]
        fullest = max(counts, key=counts.__getitem__, default=None)
        middle = self._entries(fullest, counts[fullest] // 2, 1)["place"] if fullest else np.empty(0, int)
        through = np.ravel(np.unravel_index(middle, self.codes.shape)).tolist()
        return FeaturePicture(self.pixels, np.vstack([*sample, np.empty((0, self.features), "f4")]), through)

    def finish(self, store: FeatureStore) -> tuple[int, FeaturePicture]:
        """Write the table, and return how many rows it has."""
        counts = {
            block: n for block in self.cut if (n := self.stage.file(block, "entries").stat().st_size // _ENTRY.itemsize)
        }
        size, done = self.codes.shape, 0
        table, coordinates, labels, index = store.table(sum(counts.values()), self.features, size, self.codes.dtype)
        picture = self._picture(counts)
        for _, blocks in itertools.groupby(counts, lambda block: block.start[0]):
            for entries, rows in self._merged({block: counts[block] for block in blocks}, done):
                rows[entries["is_missing"]] = np.nan
                own, points = np.s_[done : (done := done + len(rows))], np.unravel_index(entries["place"], size)
                table[own], coordinates[own], labels[own] = rows, np.column_stack(points), entries["label"]
                picture.paint(tuple(axis // picture.step for axis in points), rows.T)
        for block in counts:
            numbers = np.full(block.shape, -1, index.dtype)
            points = np.unravel_index(self._entries(block)["place"], size)
            numbers.reshape(-1)[_flat(points, [-start for start in block.start], block.shape)] = np.fromfile(
                self.stage.file(block, "numbers"), np.int64
            )
            for part in lazy.blocks(numbers, numbers.ndim, index.chunks):
                if numbers[part.index].max() >= 0:
                    index[part.relative_to([-start for start in block.start]).index] = numbers[part.index]
        return done, picture


def _flat(points: Sequence[np.ndarray], shift: Sequence[int], size: Shape) -> np.ndarray:
    return np.ravel_multi_index([axis + by for axis, by in zip(points, shift, strict=True)], size)
