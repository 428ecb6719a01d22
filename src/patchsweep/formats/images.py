"""An image or a volume: its stored values, and what its file says about them."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from patchsweep.errors import FileError
from patchsweep.geometry import show_shape
from patchsweep.preprocess import type_peak

MOST_VALUES = 1 << 32


@dataclass(frozen=True)
class Image:
    """Stored values, (C, *S), upright. Index it like an array."""

    pixels: np.ndarray
    name: str
    palette: np.ndarray | None = None  # (N, 3) uint8, if the pixels are indices
    has_alpha: bool = False  # the last channel is opacity
    nodata: float | None = None
    is_lossy: bool = False
    orientation: int = 1  # the EXIF orientation that was applied
    bits: int | None = None  # of each value, where the file has fewer than its type
    spacing: tuple[float, ...] | None = None  # of a volume's voxels along z, y and x, if its file gives it
    unit: str = ""  # of the spacing
    slice_files: tuple[Path, ...] = ()  # if the volume is a folder
    may_be_channels: bool = False  # the file does not say what its pages are, and they were taken for slices

    @property
    def peak(self) -> float:
        """The measurement of white."""
        if self.palette is not None:
            return 255.0
        return float(2**self.bits - 1) if self.bits else type_peak(self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape

    @property
    def rank(self) -> int:
        return self.pixels.ndim - 1

    @property
    def dtype(self) -> np.dtype:
        return self.pixels.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.pixels[index]

    def slice(self, z: int) -> Self:
        name = str(self.slice_files[z]) if self.slice_files else f"{self.name}, slice z={z}"
        return replace(self, pixels=self.pixels[:, z], name=name, spacing=None, slice_files=(), may_be_channels=False)

    def as_plane(self) -> Self:
        """For a caller that knows the image to be 2D: pages that may be channels become channels."""
        return (
            replace(self, pixels=self.pixels[0], spacing=None, may_be_channels=False) if self.may_be_channels else self
        )

    def describe_size(self) -> str:
        turned = f", upright by its EXIF orientation {self.orientation}" if self.orientation != 1 else ""
        return f"{show_shape(self.shape[1:])} pixels{turned}"

    def measurements(self) -> np.ndarray:
        """What a network should see: colours for indices, no opacity, and NaN for nodata."""
        pixels = self.pixels[:-1] if self.has_alpha else self.pixels
        if self.palette is not None:
            pixels = self.palette.T.take(pixels[0], axis=1, mode="clip")
        if self.nodata is not None and (missing := pixels == self.nodata).any():
            pixels = np.where(missing, np.nan, pixels.astype(np.float32))
        return pixels.view(np.uint8) if pixels.dtype == bool else pixels


def is_grey(pixels: np.ndarray) -> bool:
    """Whether (C, *S) pixels have one channel, or three equal ones."""
    return len(pixels) in (1, 3) and all(np.array_equal(pixels[0], other, equal_nan=True) for other in pixels[1:])


def check_size(path: Path, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise FileError(f"{path}: claims {show_shape(shape)} values, past the limit of {MOST_VALUES:,}")
