"""Run the record kernel for one layout of records and one set of options."""

import functools
import struct
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from patchsweep.geometry import Shape, dense_strides, power_of_two
from patchsweep.kernels.memory import dense_tensor
from patchsweep.kernels.records import Form, Header, assemble
from patchsweep.kernels.threads import parallel_for
from patchsweep.kernels.vector import LANES
from patchsweep.preprocess import COLOURS

_MOST_TOGETHER = 4  # channels that one vector may interleave
_RECYCLED_FROM = 1 << 20  # bytes; the C library lets dropped batches pile up
_VALUES_A_THREAD = 1 << 15


def resized(images: torch.Tensor, size: Shape) -> torch.Tensor:
    """PyTorch has antialiasing only for two axes at a time."""
    count, channels = images.shape[:2]
    resize = functools.partial(functional.interpolate, mode="bilinear", antialias=True)
    planes = resize(images.flatten(1, -3), size[-2:])
    if len(size) == 3:
        planes = resize(planes.reshape(count, channels, images.shape[2], -1), (size[0], planes[0, 0].numel()))
    return planes.reshape(count, channels, *size).contiguous()


class Assembler:
    """From records that lie as `like` does, (N, C, *S), to float32 batches of (value / peak - mean) / std."""

    def __init__(
        self, like: np.ndarray, peak: float, pad: int, border: str, grey: bool, cutout: int, mean: Any, std: Any,
        channels_last: bool,
    ) -> None:  # fmt: skip
        channels, *size = like.shape[1:]
        outputs = 1 if grey else channels
        self.shape: Shape = (outputs, *size)
        self._strides = dense_strides((1, *self.shape), 1 if channels_last else None)
        out_record, out_channel, *_, out_x = self._strides
        together = channels if channels <= _MOST_TOGETHER else 1
        reads_mixed, writes_mixed = like.strides[-1] > like.itemsize and size[-1] > 1, out_x > 1
        lanes = min(LANES, power_of_two(size[-1] - pad + 1) // 2)
        lanes = 1 if together < channels and (reads_mixed or writes_mixed) else lanes
        weights = tuple(COLOURS["grey"][1][0].tolist()) if grey and channels == 3 else ()
        form = Form(like.dtype.name, peak, together, lanes, reads_mixed, writes_mixed, weights, border == "reflect")
        self._routine = assemble(form=form)
        self._factors = np.empty((outputs, 2), np.float32)
        self._factors[:, 0], self._factors[:, 1] = mean, np.reciprocal(std)
        (depth, height, width), (z_step, y_step, x_step) = (1, *size)[-3:], (0, *like.strides[2:])[-3:]
        header = Header(
            channels // together, depth, height, width, like.strides[1], z_step, y_step, x_step,
            width * together * like.itemsize, out_record, out_channel, out_x, cutout if len(size) == 3 else 1, cutout,
            self._factors.ctypes.data,
        )  # fmt: skip
        self._header = np.array(header, np.int64)
        self._address = self._header.ctypes.data

    def __call__(self, picks: np.ndarray, uses_threads: bool) -> torch.Tensor:
        """`picks` is contiguous, with a `Pick` in each row."""
        batch = dense_tensor((len(picks), *self.shape), self._strides, torch.float32, _RECYCLED_FROM)
        least = _VALUES_A_THREAD // self._strides[0] + 1 if uses_threads else len(picks)
        arguments = struct.pack("3q", self._address, picks.ctypes.data, batch.data_ptr())
        parallel_for(0, len(picks), least, self._routine, arguments)
        return batch
