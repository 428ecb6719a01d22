"""Batches of records, for any PyTorch training loop."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from patchsweep import devices, forks
from patchsweep.errors import ArgumentError, whole_number
from patchsweep.feeds.assembly import Assembler, resized
from patchsweep.feeds.core import Feed, prefetched
from patchsweep.feeds.order import choices
from patchsweep.feeds.resident import Resident
from patchsweep.formats.records import Records
from patchsweep.geometry import per_axis, show_shape
from patchsweep.kernels.memory import Recycler
from patchsweep.kernels.records import Pick
from patchsweep.memory import DEFAULT_MEMORY, parse_memory
from patchsweep.preprocess import Preprocess, type_peak

_BORDERS = ("reflect", "constant")
_BOOKKEEPING = 256  # bytes for each record of a block


class _Job(NamedTuple):
    picks: np.ndarray
    labels: np.ndarray
    memory: Any  # that the picks point into


class RecordFeed(Feed[tuple[torch.Tensor, torch.Tensor]]):
    """Yields (images, labels): float32 (B, C, *S), with integers scaled to 0..1, and int64 (B,).

    Args:
        train: False gives each record once, in order, and does not pad, flip or cut out.
        size: resize to this first, with antialiasing.
        pad: shift each record by up to so many pixels on each axis, as padding and a random crop do.
        border: what the padding holds: "reflect", or "constant" for black.
        flip: mirror half of the records left and right.
        grey: turn RGB into one channel.
        mean, std: one number or one for each channel, on the scale 0..1. `normalise` takes the training split's.
        cutout: set a square of this side to 0 after normalising, at a random place inside each record.
        one_hot: give float32 (B, classes).
        memory: bytes, or text such as "2GB". Files that are larger are read in blocks, for the same stream.
        threads: how many assemble batches ahead of the caller. With 0, PyTorch's threads do when it asks.
        device: as in `PatchFeed`. Records that take at most a quarter of a GPU's free memory stay on it.

    >>> records = Records.from_arrays(np.full((5, 3, 8, 8), 51, np.uint8), [0, 1, 1, 0, 1])
    >>> [(images.shape, round(images.mean().item(), 3)) for images, _ in RecordFeed(records, 4, pad=2, flip=True)]
    [(torch.Size([4, 3, 8, 8]), 0.2), (torch.Size([1, 3, 8, 8]), 0.2)]
    """

    def __init__(
        self,
        records: Records,
        batch_size: int = 256,
        seed: int = 0,
        train: bool = True,
        pad: int = 0,
        flip: bool = False,
        rank: int = 0,
        world_size: int = 1,
        *,
        size: Any = None,
        border: str = "reflect",
        grey: bool = False,
        normalise: bool = False,
        mean: Any = None,
        std: Any = None,
        cutout: int = 0,
        one_hot: bool = False,
        channels_last: bool = False,
        memory: int | str | None = None,
        threads: int = 0,
        device: Any = None,
    ) -> None:
        if not isinstance(records, Records):
            raise ArgumentError(
                f"records must come from Records.open or from_arrays, not be a {type(records).__name__}"
            )
        super().__init__(len(records), batch_size, seed, train, rank, world_size, threads, device)
        self.records, self._one_hot, self._channels_last, self._grey = records, one_hot, channels_last, grey
        self._size = records.shape[1:] if size is None else per_axis("size", size, len(records.shape) - 1)
        pad, cutout = whole_number("pad", pad, 0), whole_number("cutout", cutout, 0)
        if max(pad + 1, cutout) > min(self._size):
            raise ArgumentError(f"pad={pad} or cutout={cutout} is too large for records of {show_shape(self._size)}")
        if border not in _BORDERS:
            raise ArgumentError(f"border={border!r} must be one of {', '.join(_BORDERS)}")
        if grey and records.shape[0] not in (1, 3):
            raise ArgumentError(f"grey is for RGB, but the records have {records.shape[0]} channels")
        if one_hot and not records.classes:
            raise ArgumentError(f"one_hot needs labels, but {records.name} has none")
        self._pad, self._flip, self._cutout, self._border = pad * train, bool(flip and train), cutout * train, border
        self.statistics = self._statistics(normalise, mean, std)
        self._plan_reads(parse_memory(memory) or DEFAULT_MEMORY)
        self._is_resident = self.device != devices.CPU and Resident.fits(records, self.device)

    def _statistics(self, normalise: bool, mean: Any, std: Any) -> Preprocess:
        if normalise and (mean is not None or std is not None):
            raise ArgumentError("give normalise, which measures mean and std, or those themselves")
        if normalise:
            return self.records.statistics("grey" if self._grey else None)
        given = Preprocess(0 if mean is None else mean, 1 if std is None else std)
        given.check_scales(1)
        given.channels_from(1 if self._grey else self.records.shape[0])
        return given

    def _plan_reads(self, budget: int) -> None:
        """While one block is served the next is read, and batches in flight may still hold the one before."""
        records, values = (
            self.records,
            self.records.shape[0] * max(map(math.prod, (self._size, self.records.shape[1:]))),
        )
        mapped = sum(each.count for each in records.segments if isinstance(each.source, Path)) * records.layout.pitch
        room = max(budget - (2 * self.threads + 3) * 4 * self.batch_size * values, budget // 4)
        self._window_bytes, self._spare_blocks = room // 8 if mapped > room else None, Recycler(most_buffers=2)
        if self._window_bytes is not None:
            self._batches_at_once = max(room // 4 // (records.layout.pitch + _BOOKKEEPING) // self.batch_size, 1)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_assemblers", "_resident")}

    @forks.cached_property
    def _assemblers(self) -> list[Assembler]:
        """One for the whole job, or one for before the resizing and one for after it."""
        layout, peak, statistics = self.records.layout, type_peak(self.records.dtype), self.statistics
        like = layout.pixels(np.empty((1, layout.pitch), np.uint8))
        options = self._cutout, statistics.mean[0], statistics.std[0], self._channels_last
        if self._size == layout.shape[1:]:
            return [Assembler(like, peak, self._pad, self._border, self._grey, *options)]
        first = Assembler(like, peak, 0, self._border, self._grey, 0, 0, 1.0, False)
        resized = np.empty((1, first.shape[0], *self._size), np.float32)
        return [first, Assembler(resized, 1, self._pad, self._border, False, *options)]

    @forks.cached_property
    def _resident(self) -> Resident:
        options = self._size, self._pad, self._border, self._grey, self._cutout, self.statistics, self._channels_last
        return Resident(self.records, self.device, *options)

    def _pick(self, items: np.ndarray, epoch: int) -> np.ndarray:
        """A `Pick` for each, with its record's number in place of the address."""
        flat = (1,) * (3 - len(self._size))
        shifts, holes = [2 * self._pad + 1] * len(self._size), [side - self._cutout + 1 for side in self._size]
        bounds = 1, *flat, *shifts, 1 + self._flip, *flat, *(holes if self._cutout else [1] * len(holes))
        picks = choices(items, bounds, self.seed, epoch, 3)
        picks[:, 0] = items
        picks[:, 1 + len(flat) : Pick._fields.index("flip")] -= self._pad
        return picks

    def _locate(self, picks: np.ndarray) -> _Job:
        """Turn the numbers into addresses, in the mapped files or else in a block that is read now."""
        records, numbers, layout = self.records, self.records.stored_numbers(picks[:, 0]), self.records.layout
        labels = records.stored_labels[numbers].astype(np.int64)
        if self._is_resident:
            return _Job(picks, labels, None)
        if self._window_bytes is None:
            memory: Any = [segment.rows for segment in records.segments]
            bases = [rows.ctypes.data for rows in memory] - records.starts[:-1] * layout.pitch
            addresses = bases[records.starts.searchsorted(numbers, "right") - 1] + numbers * layout.pitch
        else:
            rising, places = np.unique(numbers, return_inverse=True)
            block = self._spare_blocks.borrow(min(self._batches_at_once * self.batch_size, self.items) * layout.pitch)
            memory = records.read(rising, self._window_bytes, block)
            addresses = memory.ctypes.data + places * layout.pitch
        picks[:, 0] = addresses + layout.skip
        return _Job(picks, labels, memory)

    def _jobs(self, blocks: Iterator[np.ndarray]) -> Iterator[_Job]:
        for block in prefetched(self._locate, blocks, threads=int(self._window_bytes is not None), ahead=1):
            for rows in self._batches_of(block.picks):
                yield _Job(block.picks[rows], block.labels[rows], block.memory)
            del block

    def _assemble(self, job: _Job) -> tuple[torch.Tensor, torch.Tensor]:
        """Of resident records, it gives only the picks."""
        labels = torch.from_numpy(job.labels.copy())
        labels = functional.one_hot(labels, len(self.records.classes)).float() if self._one_hot else labels
        if self._is_resident:
            return torch.from_numpy(job.picks), labels
        picks, (*before, last) = job.picks, self._assemblers
        if before:
            images = resized(before[0](picks * np.eye(1, picks.shape[1], dtype=int), not self.threads), self._size)
            picks[:, 0] = images.data_ptr() + np.arange(len(picks)) * images[0].nbytes
        return last(picks, not self.threads), labels

    def _deliver(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
        images, labels = super()._deliver(batch)
        return self._resident(images) if self._is_resident else images, labels
