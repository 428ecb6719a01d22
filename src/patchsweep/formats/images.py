"""Read PNG, JPEG and TIFF files as channel-first arrays of their stored values."""

import contextlib
import logging
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, JpegImagePlugin, PngImagePlugin

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats.files import PathLike, reading
from patchsweep.geometry import show_shape
from patchsweep.preprocess import type_peak

MOST_VALUES = 1 << 32
_FIRST_PRIVATE_TAG = 32768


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
    def dtype(self) -> np.dtype:
        return self.pixels.dtype

    def __getitem__(self, index: Any) -> np.ndarray:
        return self.pixels[index]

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


def open_image(path: PathLike) -> Image:
    """Read a 2D PNG, JPEG or TIFF file whole, at its own bit depth. `image[...]` is a (C, y, x) NumPy array."""
    path = Path(path)
    with reading(path, "a PNG, JPEG or TIFF image"):
        with path.open("rb") as file:
            start = file.read(2)
        image = {b"\x89P": _read_png, b"\xff\xd8": _read_jpeg}.get(start, _read_tiff)(path)
    if image.dtype.kind not in "buif" or not image.pixels.size:
        raise FileError(f"{path}: holds {show_shape(image.shape)} values of type {image.dtype}, not an image")
    return replace(image, pixels=np.ascontiguousarray(_upright(image.pixels, image.orientation)))


def as_image(source: Any, name: str, rank: int = 2) -> Image:
    """A path, an Image, or an array of shape (C, *S) or, for one channel, S."""
    if isinstance(source, Image):
        return source
    if isinstance(source, str | os.PathLike):
        return open_image(source)
    pixels = np.asarray(source)
    if pixels.ndim not in (rank, rank + 1) or pixels.dtype.kind not in "buif" or not pixels.size:
        axes = ", ".join("zyx"[-rank:])
        raise ArgumentError(f"{name} is {pixels.dtype} of shape {pixels.shape}, but numbers (C, {axes}) are needed")
    return Image(pixels[None] if pixels.ndim == rank else pixels, name)


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(1, 2)
    return pixels[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MOST_VALUES:
        raise FileError(f"{path}: claims {show_shape(shape)} values, past the limit of {MOST_VALUES:,}")


def _channel_first(pixels: np.ndarray) -> np.ndarray:
    return np.moveaxis(np.atleast_3d(pixels), -1, 0)


def _read_png(path: Path) -> Image:
    # Opening the format's class skips Pillow's limit on pixels, which real micrographs exceed.
    with PngImagePlugin.PngImageFile(path) as png:
        _check_size(path, (len(png.getbands()), png.height, png.width))
        png.verify()
    with PngImagePlugin.PngImageFile(path) as png:
        has_alpha, stored = png.mode in ("LA", "RGBA"), str(png.tile[0].args)
        if ";16" in stored and png.mode in ("RGB", "RGBA"):  # Pillow would keep only the upper 8 bits
            channels = len(stored.partition(";")[0])
            pixels = imagecodecs.png_decode(path.read_bytes())[:, :, :channels]
        else:
            pixels = np.asarray(png)
        bits = {"1": 1, "L;2": 2, "L;4": 4}.get(stored)
        if bits in (2, 4):  # Pillow stretches these to 0..255
            pixels = pixels // (255 // (2**bits - 1))
        palette = np.array(png.getpalette(), np.uint8).reshape(-1, 3) if png.mode == "P" else None
        orientation = png.getexif().get(ExifTags.Base.Orientation, 1)
    pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
    return Image(_channel_first(pixels), str(path), palette, has_alpha, orientation=orientation, bits=bits)


def _read_jpeg(path: Path) -> Image:
    with JpegImagePlugin.JpegImageFile(path) as jpeg:
        _check_size(path, (len(jpeg.getbands()), jpeg.height, jpeg.width))
        pixels = np.asarray(jpeg.convert("RGB") if jpeg.mode == "CMYK" else jpeg)
        orientation = jpeg.getexif().get(ExifTags.Base.Orientation, 1)
    return Image(_channel_first(pixels), str(path), is_lossy=True, orientation=orientation)


@contextlib.contextmanager
def _tiff_faults_raised() -> Iterator[None]:
    """tifffile logs a broken structure and reads on, which would give a cut file fewer pages or empty pixels."""

    def stop(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_fault = record.levelno >= logging.ERROR or "missing" in message or "invalid" in message
        tag = re.search(r"TiffTag ([0-9]+)", message)
        if is_fault and not (tag and int(tag[1]) >= _FIRST_PRIVATE_TAG):  # a maker's own tag does not affect pixels
            raise ValueError(message.rpartition("> ")[2].rstrip("')"))
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(stop)
    try:
        yield
    finally:
        logger.removeFilter(stop)


def _read_tiff(path: Path) -> Image:
    with _tiff_faults_raised(), tifffile.TiffFile(path) as tiff:
        series = tiff.series[0]
        page = series.keyframe
        _check_size(path, series.shape)
        others = [(axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if axis not in "YX"]
        others = [(axis, size) for axis, size in others if size > 1]
        # A plain array saved by tifffile has axis Q. Pages (I), depth (Z) and time (T) are not channels.
        if len(others) > 1 or any(axis not in "CSQ" for axis, _ in others):
            raise FileError(f"{path}: is a stack of {show_shape(series.shape)} ({series.axes}); one 2D image is needed")
        if any(other.shape == series.shape for other in tiff.series[1:]):
            raise FileError(f"{path}: holds {len(tiff.series)} images; one 2D image is needed")
        if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
            raise ValueError("its pixels run past the end of the file")
        pixels = np.moveaxis(series.asarray(), [series.axes.index(axis) for axis in "YX"], (-2, -1))
        pixels = pixels.reshape(-1, *pixels.shape[-2:])
        palette = None
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE:
            palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        # Writers mark any fourth band as alpha, near infrared too. Real opacity is taken to be all or nothing.
        marked = len(pixels) in (2, 4) and any(page.extrasamples)
        has_alpha = marked and bool(((pixels[-1] == 0) | (pixels[-1] == pixels[-1].max())).all())
        nodata = float(page.tags.valueof("GDAL_NODATA", "nan"))
        is_lossy = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
        orientation = int(page.tags.valueof("Orientation", 1))
        bits = page.bitspersample if pixels.dtype.kind in "bu" and isinstance(page.bitspersample, int) else None
    pixels = pixels.astype(np.uint8) if pixels.dtype == bool else pixels
    missing = None if math.isnan(nodata) else nodata
    return Image(pixels, str(path), palette, has_alpha, missing, is_lossy, orientation, bits)
