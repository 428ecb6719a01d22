"""Read TIFF images and stacks, plain, ImageJ's and OME's, with their axes and voxel spacing."""

import contextlib
import logging
import math
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats.images import Image, check_size
from patchsweep.geometry import show_shape

DEPTHS = "ZIQ"  # tifffile's letters for slices, for a run of pages, and for an axis of a plain saved array
_FIRST_PRIVATE_TAG = 32768
_is_reading = ContextVar("is_reading", default=False)
_MICROMETRES = {"pm": 1e-6, "\u00c5": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6} | dict.fromkeys(
    ("um", "\u00b5m", "\u03bcm", "\\u00B5m", "micron", "microns"), 1.0
)


def checked_axes(axes: str | None) -> str | None:
    letters = None if axes is None else str(axes).upper().replace("S", "C")
    if letters is not None and not (len({*letters}) == len(letters) and {*"YX"} <= {*letters} <= {*"CZYX"}):
        raise ArgumentError(f"axes={axes!r} must be Y, X and any of C and Z in their stored order, such as ZYX or CYX")
    return letters


def _raise_faults(record: logging.LogRecord) -> bool:
    if not _is_reading.get():
        return True
    message = record.getMessage()
    is_fault = record.levelno >= logging.ERROR or "missing" in message or "invalid" in message
    tag = re.search(r"TiffTag ([0-9]+)", message)
    if is_fault and not (tag and int(tag[1]) >= _FIRST_PRIVATE_TAG):  # a maker's own tag does not affect pixels
        raise ValueError(message.rpartition("> ")[2].rstrip("')"))
    return False


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """tifffile logs a broken structure and reads on, which would give a cut file fewer pages or empty pixels."""
    logging.getLogger("tifffile").addFilter(_raise_faults)  # it stays, since other threads may be reading too
    token = _is_reading.set(True)
    try:
        with tifffile.TiffFile(path) as tiff:
            yield tiff
    finally:
        _is_reading.reset(token)


def _layout(tiff: Any, path: Path) -> tuple[list[Any], str, tuple[int, ...]]:
    """The series to read, and the letters and sizes of their axes. Pages that were appended one by one are a run."""
    first = tiff.series[0]
    alike = [series for series in tiff.series if series.shape == first.shape]
    named = [("I", len(alike)), *zip(first.axes, first.shape, strict=True)]
    axes, shape = zip(*(axis for axis in named if axis[1] > 1 or axis[0] in "YX"), strict=True)
    is_run = first.kind in ("shaped", "generic") and len({series.dtype for series in alike}) == 1
    if len(alike) > 1 and not (is_run and len(first.pages) == 1):
        raise FileError(f"{path}: holds {len(tiff.series)} images; one image or stack is needed")
    return alike, "".join(axes), shape


def stored_axes(path: Path) -> str:
    with _opened(path) as tiff:
        return _layout(tiff, path)[1]


def plane_size(path: Path) -> tuple[tuple[int, int], int]:
    """With its orientation."""
    with _opened(path) as tiff:
        page = tiff.pages[0]
        return (page.imagelength, page.imagewidth), int(page.tags.valueof("Orientation", 1))


def _meaning(path: Path, stored: str, shape: tuple[int, ...], given: str | None) -> str:
    """C, Z, Y or X for each stored axis."""
    found = given or re.sub(f"[{DEPTHS}]", "Z", stored.replace("S", "C"))
    if len(found) != len(shape):
        raise FileError(f"{path}: has the axes {show_shape(shape)} ({stored}), which --axes {given} does not fit")
    if len({*found}) < len(found) or not {*found} <= {*"CZYX"}:
        raise FileError(
            f"{path}: is a stack of {show_shape(shape)} ({stored}), but one image or volume is needed;"
            " if it is one, name its axes with --axes, such as ZYX or ZCYX"
        )
    return found


def _spacing(tiff: Any, page: Any) -> tuple[tuple[float, ...] | None, str]:
    """Along z, y and x, in x's unit. A file that lacks z's or x's has none."""
    if tiff.is_ome:
        attributes = re.search(r"<(?:\w+:)?Pixels\s[^>]*", tiff.ome_metadata)
        found = dict(re.findall(r"""PhysicalSize(\w+)\s*=\s*["']([^"']*)""", attributes[0] if attributes else ""))
        sizes, units = [found.get(axis) for axis in "ZYX"], [found.get(f"{axis}Unit", "um") for axis in "ZYX"]
    else:
        found = tiff.imagej_metadata or (tiff.shaped_metadata or [{}])[0]
        sizes = [found.get("spacing"), *(1 / per_unit if per_unit else None for per_unit in page.resolution[::-1])]
        units = [str(found.get(f"{axis}unit", found.get("unit", ""))) for axis in "zyx"]
    with contextlib.suppress(TypeError, ValueError):
        factors = np.array([_MICROMETRES.get(unit, 1.0) for unit in units])
        spacing = abs(np.array(sizes, float)) * (factors / factors[-1])
        if ((spacing > 0) & (spacing < math.inf)).all():
            return tuple(spacing.tolist()), "um" if _MICROMETRES.get(units[-1]) == 1 else units[-1]
    return None, ""


def read(path: Path, axes: str | None) -> Image:
    with _opened(path) as tiff:
        series, stored, shape = _layout(tiff, path)
        check_size(path, shape)
        letters, page = _meaning(path, stored, shape, axes), series[0].keyframe
        if max(np.add(page.dataoffsets, page.databytecounts)) > tiff.filehandle.size:
            raise ValueError("its pixels run past the end of the file")
        pixels = np.stack([each.asarray() for each in series]) if series[1:] else series[0].asarray()
        pixels = pixels.reshape(shape).transpose([letters.index(axis) for axis in "CZYX" if axis in letters])
        pixels = pixels if "C" in letters else pixels[None]
        spacing, unit = _spacing(tiff, page) if "Z" in letters else (None, "")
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
    volume: dict[str, Any] = {"spacing": spacing, "unit": unit, "may_be_channels": not axes and stored == "QYX"}
    return Image(pixels, str(path), palette, has_alpha, missing, is_lossy, orientation, bits, **volume)
