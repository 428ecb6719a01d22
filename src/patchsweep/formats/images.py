"""An image or a volume: its stored values, and what its file says about them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import lazy
from patchsweep.formats.lazy import Array, Lazy
from patchsweep.formats.placement import Grid, Placement
from patchsweep.formats.turns import Turn
from patchsweep.geometry import Region, Shape, show_shape
from patchsweep.preprocess import type_peak

MOST_VALUES, MOST_AT_ONCE = 1 << 44, 1 << 32  # in a file, and in a part of it that decodes only as a whole
LONGEST_SIDE = 1 << 24
_ALWAYS_ROOM = 1 << 25
DEFLATE = 1100  # no deflate stream grows by more


@dataclass(frozen=True)
class FileAxes:
    """The axes of an image's file that are longer than 1, in their stored order."""

    stated: str  # the file's own letters, with "?" for each if it names none
    read_as: str  # letters from TCZYX
    shape: Shape
    is_guess: bool = False  # neither the file nor the user named them


@dataclass(frozen=True)
class OmeLayout:
    """How an OME-Zarr lays an image out. Its results keep that, since viewers line layers up by it."""

    axes: Mapping[str, Mapping[str, str]]  # OME's entry for each axis, by its letter, also those of length 1
    time_scale: float
    time_origin: float
    path: str = ""  # of the image in its plate or collection, such as "B/03/0"
    groups: Mapping[str, Mapping[str, Any]] = field(
        default_factory=dict
    )  # the plate's and the well's metadata, by path
    images: int = 1  # in the whole file


@dataclass(frozen=True, eq=False)
class Image:
    """Stored values, (C, *S), upright. Index it like an array: a file is read only as far as that needs."""

    pixels: Array
    name: str
    palette: np.ndarray | None = None  # (N, 3) uint8, if the file has one
    is_palette_a_lut: bool = False  # it only tints intensities for display, and the pixels are not indices
    has_alpha: bool = False  # the last channel is opacity
    nodata: float | None = None  # a pixel is missing where all its channels have this, unless there is a mask
    is_all_data: bool = False  # the user said that no value stands for missing pixels
    valid: Array | None = None  # (1, *S), and 0 where a raster has no data
    is_lossy: bool = False
    orientation: int = 1  # the EXIF orientation that was applied
    drawn_on: str | None = None  # of labels: "stored" or "upright" pixels, if the program that saved them tells
    rounding: float = 0.0  # the step between values, where a file stores them scaled
    bits: int | None = None  # of each value, where the file has fewer than its type
    placement: Placement = field(default_factory=Placement)
    channel_names: tuple[str, ...] = ()
    class_names: Mapping[int, str] = field(default_factory=dict)  # by value, or by 0xRRGGBB
    class_colours: Mapping[int, int] = field(default_factory=dict)
    has_class_zero: bool = False  # of labels that were drawn from shapes: 0 is a class even in scribbles
    format: str = "array"
    paths: tuple[Path, ...] = ()  # that it was opened from
    file_axes: FileAxes | None = None
    ome: OmeLayout | None = None
    canvas: Region | None = None  # the whole glass of a slide that is cut to its scanned part, at full resolution
    series: int = 0
    time: int = 0
    tag: str = ""  # tells it from the other images in its file, such as "_s1_t04"
    level: int = 0
    finer: Grid | None = None  # where it is a coarser level, or a result with a stride
    pyramid: tuple[Self, ...] = field(default=(), repr=False)  # every level, if there are several
    chosen: tuple[tuple[int, ...], int] | None = None  # the channels that were picked, and out of how many
    slice_files: tuple[Path, ...] = ()  # if the volume is a folder
    may_be_channels: bool = False  # the file does not say what its pages are, and they were taken for slices

    @property
    def colour_table(self) -> np.ndarray | None:
        """(C, N): what each index stands for, if the pixels are indices. A palette of greys gives one channel."""
        if self.palette is None or self.is_palette_a_lut:
            return None
        return self.palette.T[: 1 if is_grey(self.palette.T) else 3]

    @property
    def peak(self) -> float:
        """The measurement of white."""
        if self.colour_table is not None:
            return 255.0
        return float(2**self.bits - 1) if self.bits else type_peak(self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape

    @property
    def ndim(self) -> int:
        return self.pixels.ndim

    @property
    def rank(self) -> int:
        return self.pixels.ndim - 1

    @property
    def dtype(self) -> np.dtype:
        return self.pixels.dtype

    @property
    def measured_type(self) -> np.dtype:
        """The type of `measurements` where nothing is missing."""
        return np.dtype(np.uint8) if self.colour_table is not None or self.dtype == bool else self.dtype

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """A pixel's size along each spatial axis, in `unit`, if the file gives it."""
        return self.placement.sizes(self.rank)

    @property
    def unit(self) -> str:
        return self.placement.unit

    @property
    def grid(self) -> Grid:
        """Its pixels among those of the full resolution."""
        return self.finer or Grid.covering(self.shape[1:], self.shape[1:])

    def __getitem__(self, index: Any) -> np.ndarray:
        values = self.pixels[index]
        return np.ascontiguousarray(values) if isinstance(self.pixels, Lazy) and values.ndim else values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self[...], dtype, copy=copy or None)

    def with_pixels(self, change: Any, **others: Any) -> Self:
        """After a change of the spatial axes, which its mask shares."""
        valid = None if self.valid is None else change(self.valid)
        return replace(self, pixels=change(self.pixels), valid=valid, pyramid=(), **others)

    def turned(self, turn: Turn) -> Self:
        if not turn:
            return self
        finer = self.finer and self.finer.turned(turn, self.shape[1:])
        return self.with_pixels(turn.of, placement=self.placement.turned(turn, self.shape[1:]), finer=finer)

    def loaded(self) -> Self:
        return replace(self, pixels=self[...], valid=None if self.valid is None else self.valid[...])

    def slice(self, z: int) -> Self:
        name = str(self.slice_files[z]) if self.slice_files else f"{self.name}, slice z={z}"
        others: dict[str, Any] = {"name": name, "slice_files": (), "may_be_channels": False, "finer": None}
        return self.with_pixels(lambda pixels: lazy.arranged(pixels, (0, 2, 3), {1: z}), **others)

    def as_plane(self) -> Self:
        """For a caller that knows the image to be 2D: pages that may be channels become channels."""
        if not self.may_be_channels:
            return self
        pixels = lazy.arranged(self.pixels, (1, 2, 3))
        return replace(self, pixels=pixels, pyramid=(), finer=None, may_be_channels=False)

    def overview(self, side: int) -> Self:
        """The coarsest level that still has so many pixels on its longest side."""
        return next((each for each in self.pyramid[: self.level : -1] if max(each.shape[1:]) >= side), self)

    def has_proportions(self, size: Shape) -> bool:
        """Whether its planes have the proportions of those of this size, to within a pixel of its own."""
        own, full = np.array(self.shape[-2:]), np.array(size[-2:])
        return bool((full / (own + 1)).max() <= (full / np.maximum(own - 1, 1e-9)).min())

    def describe_size(self) -> str:
        turned = f", upright by its EXIF orientation {self.orientation}" if self.orientation != 1 else ""
        return f"{show_shape(self.shape[1:])} pixels{turned}"

    def measurements(self) -> Any:
        """What a network should see: colours for indices, no opacity, and NaN where GDAL would mask a pixel.

        A lazy image's are lazy.
        """
        table, has_alpha, nodata = self.colour_table, self.has_alpha, self.nodata
        may_be_marker = bool(nodata) and self.dtype.itemsize > 1 and table is None
        whole, stand_ins = self.pixels, list[np.ndarray]()  # which are measured when they are first needed

        def measured(stored: np.ndarray, valid: np.ndarray | None = None) -> np.ndarray:
            stored = stored[:-1] if has_alpha else stored
            pixels = stored if table is None else table.take(stored[0], axis=1, mode="clip")
            if nodata is None and valid is None:
                return pixels.view(np.uint8) if pixels.dtype == bool else pixels
            with np.errstate(over="ignore"):
                is_nodata, pixels = stored == nodata if nodata is not None else np.False_, pixels.astype(np.float32)
                is_missing = is_nodata.all(0) if valid is None else valid[0] == 0
                if may_be_marker and (is_nodata & ~is_missing).any():
                    stand_ins[:] = stand_ins or [_stand_ins(whole, nodata)]
                    pixels = np.where(is_nodata, stand_ins[0][: len(pixels)], pixels)
            return np.where(is_missing, np.float32(np.nan), pixels)

        if table is None and nodata is None and self.valid is None and not has_alpha and self.dtype != bool:
            return self.pixels
        return lazy.mapped(measured, self.rank, self.pixels, *[] if self.valid is None else [self.valid])


def lies_far(value: float, low: float, high: float) -> bool:
    """Whether a value is further from some others than they are from one another, as a marker of missing data is."""
    return max(low - value, value - high) > high - low


def _stand_ins(pixels: Array, nodata: float | None) -> np.ndarray:
    """For each channel, the value to use where it alone has the nodata value.

    That is the value itself if it could be a measurement, as 0 is in a band over water. A marker that lies far from
    the data, such as -9999, gives way to the channel's median.
    """
    found = np.full(len(pixels), nodata, np.float32)
    for channel, values in enumerate(lazy.sample(pixels)):
        if len(known := values[np.isfinite(values) & (values != nodata)]):
            low, median, high = np.percentile(known.astype(float), (0, 50, 100))
            found[channel] = median if lies_far(found[channel], low, high) else found[channel]
    return found.reshape(-1, *[1] * (pixels.ndim - 1))


def is_grey(pixels: np.ndarray) -> bool:
    """Whether (C, *S) pixels have one channel, or three equal ones."""
    return len(pixels) in (1, 3) and all(np.array_equal(pixels[0], other, equal_nan=True) for other in pixels[1:])


def check_size(path: Path, shape: tuple[int, ...], at_once: bool = False, most_held: float = math.inf) -> None:
    """Refuse a header's claim if it is past the limits, or past `most_held`, what the file's bytes could decode to."""
    claim, most = f"{path}: claims {show_shape(shape)} values", MOST_AT_ONCE if at_once else MOST_VALUES
    if math.prod(shape) > most:
        raise FileError(f"{claim}{' in one piece' * at_once}, past the limit of {most:,}")
    if math.prod(shape) > most_held:
        raise FileError(f"{claim}, more than its bytes can hold; it is truncated or damaged")
    if max(shape, default=0) > LONGEST_SIDE:
        raise FileError(f"{claim}, past the limit of {LONGEST_SIDE:,} on one axis")


def check_room(image: Image, memory: int | None) -> None:
    """A budget that was given is a promise, which a file that decodes only as a whole may break."""
    needed = lazy.as_lazy(image.pixels).working_bytes
    if memory and needed > max(0.8 * memory, _ALWAYS_ROOM):
        raise FileError(
            f"{image.name}: takes {needed / 1e6:,.0f} MB to decode, too much for --memory; raise that, or save it as a"
            " tiled TIFF"
        )
