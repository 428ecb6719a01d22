"""Records that stay on a card, where PyTorch's operators make the same batches as the record kernel."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from patchsweep import devices
from patchsweep.feeds.assembly import resized
from patchsweep.formats.records import Records
from patchsweep.geometry import Shape
from patchsweep.graph.operators import CHANNELS_LAST
from patchsweep.kernels.records import Pick
from patchsweep.preprocess import COLOURS, Preprocess, type_peak

_FLIP = Pick._fields.index("flip")


def _held_type(records: Records) -> torch.dtype:
    return torch.uint8 if records.dtype == np.uint8 else torch.float32  # cards index few other unsigned types


class Resident:
    """From a (B, 8) tensor of picks, each with its record's number, to the batch."""

    @staticmethod
    def fits(records: Records, card: torch.device) -> bool:
        return len(records) * math.prod(records.shape) * _held_type(records).itemsize <= devices.free_bytes(card) // 2

    def __init__(
        self, records: Records, card: torch.device, size: Shape, pad: int, border: str, grey: bool, cutout: int,
        statistics: Preprocess, channels_last: bool,
    ) -> None:  # fmt: skip
        self._pixels, done = torch.empty(len(records), *records.shape, dtype=_held_type(records), device=card), 0
        for chunk in records.chunks():
            values = np.array(chunk, np.uint8 if records.dtype == np.uint8 else np.float32, order="C")
            self._pixels[done : (done := done + len(chunk))] = torch.from_numpy(values).to(card)
        self._size, self._cutout, self._peak = size, cutout, type_peak(records.dtype)
        self._blackens = bool(pad) and border == "constant"
        self._layout = CHANNELS_LAST[len(size)] if channels_last else torch.contiguous_format

        def per_channel(values: object) -> Tensor:
            return torch.tensor(values, dtype=torch.float32).to(card).view(-1, *[1] * len(size))

        self._mean, self._std = per_channel(statistics.mean[0]), per_channel(statistics.std[0])
        self._grey = per_channel(COLOURS["grey"][1][0]) if grey and records.shape[0] == 3 else None
        self._places = [torch.arange(side).to(card) for side in size]

    def __call__(self, picks: Tensor) -> Tensor:
        images, rank = self._pixels[picks[:, 0]] / self._peak, len(self._size)
        images = images if self._grey is None else (images * self._grey).sum(1, keepdim=True)
        images = images if images.shape[2:] == self._size else resized(images, self._size)
        columns, holes = picks.T.reshape(-1, len(picks), *[1] * (rank + 1)), []
        for axis, (places, side) in enumerate(zip(self._places, self._size, strict=True), -rank):
            places = places.view(-1, *[1] * (-axis - 1))
            wanted = (places.where(columns[_FLIP] == 0, side - 1 - places) if axis == -1 else places) + columns[
                _FLIP + axis
            ]
            inside = side - 1 - (side - 1 - wanted.abs()).abs()
            images = images.gather(axis, inside.expand(images.shape))
            images = images.masked_fill_(inside != wanted, 0) if self._blackens else images
            holes += [(places >= columns[axis]) & (places < columns[axis] + self._cutout)] if self._cutout else []
        images = images.sub_(self._mean).div_(self._std)
        images = images.masked_fill_(functools.reduce(torch.logical_and, holes), 0) if holes else images
        return images.contiguous(memory_format=self._layout)
