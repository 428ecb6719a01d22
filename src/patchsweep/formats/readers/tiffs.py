"""Find the images in a TIFF file: plain, ImageJ's, OME's, Micro-Manager's, GeoTIFF and slides, with their pyramids."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from patchsweep.errors import FileError, notify
from patchsweep.formats import companions, lazy, legend
from patchsweep.formats.readers import masks, palettes
from patchsweep.formats.readers.stored import Stored
from patchsweep.formats.readers.tiff_metadata import described, gdal_items, legend_of
from patchsweep.formats.readers.tiff_pixels import pixels_of, pixels_of_pages
from patchsweep.formats.readers.tiff_structure import checked_series

_ASSOCIATED = re.compile(r"(thumbnail|label|macro|overview)( image)?", re.IGNORECASE)
_SAMPLED_SIDE = 512  # of the pixels by which a palette is judged
_PREMULTIPLIED = 1  # the kind of extra sample that can only be opacity


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A member of a multi-file OME-TIFF may keep its description in another file."""
    with contextlib.ExitStack() as stack:
        tiff = stack.enter_context(companions.open_tiff(path))
        if not tiff.is_mmstack and (xml := companions.ome_xml(path, tiff)) != (tiff.ome_metadata or ""):
            tiff = stack.enter_context(companions.open_tiff(path, xml))
        yield tiff


def _runs(found: list[Any]) -> list[list[Any]]:
    """The series that are images. Pages of one kind that were appended one by one are one run."""
    first, *others = found

    def is_image(series: Any) -> bool:
        page, whole = series.keyframe, first.keyframe
        is_small = 2 * page.imagewidth <= whole.imagewidth and 2 * page.imagelength <= whole.imagelength
        is_thumbnail = page.is_reduced or (is_small and series.kind in ("generic", "geotiff"))
        return not (page.is_mask or is_thumbnail or _ASSOCIATED.fullmatch(series.name))

    images = [first, *filter(is_image, others)]
    is_run = first.kind in ("shaped", "generic", "geotiff") and len(first) == 1
    return [images] if is_run and len({(s.shape, s.dtype) for s in images}) == 1 else [[each] for each in images]


def _is_named(tiff: Any, series: Any) -> bool:
    """tifffile saves a bare array of 3 or 4 planes as if those were colours."""
    is_bare = series.kind == "shaped" and "axes" not in tiff.shaped_metadata[0]
    is_picture = series.axes == "YXS" and series.dtype.itemsize <= 2 and series.shape[-1] in (3, 4)
    return not is_bare or is_picture or len(series.shape) == 2


def _palette_facts(tiff: Any, stored: Stored, page: Any) -> dict[str, Any]:
    if page.photometric != tifffile.PHOTOMETRIC.PALETTE or "palette" in stored.facts:
        return {}
    palette = (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)

    def some_pixels() -> np.ndarray:
        middle = {axis: size // 2 for axis, size in enumerate(stored.pixels.shape)}
        plane = lazy.arranged(stored.pixels, [*map(stored.axes.index, "YX")], middle)
        top, left = (max(size - _SAMPLED_SIDE, 0) // 2 for size in plane.shape)
        return plane[top : top + _SAMPLED_SIDE, left : left + _SAMPLED_SIDE]

    if stored.facts.get("class_names"):
        return {"palette": palette}
    is_microscopy = tiff.is_imagej or tiff.is_ome or tiff.is_lsm or tiff.is_mmstack or len(stored.letters) > 2
    is_lut = palettes.is_lut_in_microscopy(palette, some_pixels) if is_microscopy else palettes.is_lut(palette)
    return {"palette": palette, "is_palette_a_lut": is_lut}


def _facts(path: Path, tiff: Any, series: Any, number: int) -> dict[str, Any]:
    page = series.keyframe
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise FileError(f"{path}: has the compression {name}, which patchsweep does not read; save it with LZW or none")
    facts = described(path, tiff, series, number)
    facts["nodata"] = masks.nodata_number(page.tags.valueof("GDAL_NODATA"))
    facts["is_lossy"] = page.compression in (tifffile.COMPRESSION.JPEG, tifffile.COMPRESSION.OJPEG)
    orientation = page.tags.valueof("Orientation")
    facts["orientation"] = int(orientation) if orientation in range(1, 9) and not facts["placement"].geo else 1
    facts["bits"] = page.bitspersample if series.dtype.kind in "bu" and isinstance(page.bitspersample, int) else None
    # napari saves through tifffile, and neither it nor ImageJ turns an image by its orientation.
    facts["drawn_on"] = "stored" if tiff.is_imagej or page.software.startswith("tifffile") else None
    return facts | legend.facts(legend_of(tiff, page))


def _levels(path: Path, tiff: Any, found: list[Any], run: list[Any]) -> list[Stored]:
    first, page = run[0], run[0].keyframe
    facts, levels = _facts(path, tiff, first, [*map(id, found)].index(id(first))), []
    own_masks = {level.shape: level for each in found[1:] if each.keyframe.is_mask for level in each.levels}
    for parts in zip(*(series.levels for series in run), strict=False):
        size = parts[0].keyframe.imagelength, parts[0].keyframe.imagewidth
        placement = facts["placement"].shrunk(np.divide((page.imagelength, page.imagewidth), size).tolist())
        valid = lazy.arranged(pixels_of(path, [own_masks[size]]), (1, 2)) if size in own_masks else None
        pixels = pixels_of(path, [*parts], facts["nodata"] or 0)
        own = facts | {"placement": placement}
        levels.append(Stored(pixels, "I" + parts[0].axes, own, valid, _is_named(tiff, first)))
    more = _palette_facts(tiff, levels[0], page)
    if page.samplesperpixel in (2, 4) and any(page.extrasamples) and "S" in first.axes:
        more["has_alpha"] = page.extrasamples[-1] == _PREMULTIPLIED or masks.is_opacity(levels[0])
    return [replace(level, facts=level.facts | more) for level in levels]


def _positions(path: Path, tiff: Any, series: Any) -> list[list[Stored]]:
    """The stage positions that a Micro-Manager file holds. tifffile adds those of the files beside it, as an axis R."""
    leading = len(series.shape) - len(series.keyframe.shape)
    numbers = np.arange(math.prod(series.shape[:leading])).reshape(series.shape[:leading])
    numbers = np.moveaxis(numbers, series.axes.index("R"), 0) if "R" in series.axes else numbers[None]
    said, axes, found = tiff.micromanager_metadata, series.axes.replace("R", ""), list[list[Stored]]()
    stored_positions = np.unique(said["IndexMap"][:, 3]).tolist()
    every_page = [*series]
    for own in numbers:
        pages = [every_page[number] for number in own.ravel().tolist()]
        if any(page is not None and page.parent is tiff for page in pages):
            pixels = pixels_of_pages(path, pages, (*own.shape, *series.keyframe.shape))
            found.append([Stored(pixels, axes, _facts(path, tiff, series, stored_positions[len(found)]))])
    sizes, planned = dict(zip(series.axes, series.shape, strict=True)), said["Summary"]
    for axis, key in (("T", "Frames"), ("Z", "Slices"), ("C", "Channels")):
        if sizes.get(axis, 1) < int(planned.get(key, 1)):
            notify(f"{path}: has {sizes.get(axis, 1)} of the {planned[key]} {key.lower()} that were planned")
    return found


def read(path: Path, with_sidecars: bool = True) -> list[list[Stored]]:
    with _opened(path) as tiff:
        found = checked_series(tiff)
        if found[0].kind == "mmstack":
            return _positions(path, tiff, found[0])
        images, items = [_levels(path, tiff, found, run) for run in _runs(found)], gdal_items(found[0].keyframe)
    colour = "".join(item.text or "" for item in items if item.get("name") == "NODATA_VALUES")
    if with_sidecars:
        images[0] = masks.with_missing_pixels(path, images[0], read_mask, colour)
    return images


read_mask = functools.partial(read, with_sidecars=False)
