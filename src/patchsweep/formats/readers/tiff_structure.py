"""Judge from a TIFF's own structure whether it is whole. tifffile reads on past damage, with fewer pages or tags."""

import json
import math
import struct
from typing import Any

from defusedxml import ElementTree

# The tags on which the pixels, their order, their size or their place depend.
_ESSENTIAL_TAGS = {
    *(256, 257, 258, 259, 262, 266, 270, 273, 274, 277, 278, 279, 282, 283, 284, 296),
    *(317, 320, 322, 323, 324, 325, 330, 338, 339, 347, 530),
    *(33550, 33922, 34264, 34735, 34736, 34737, 42113),
}


def _directory(tiff: Any, offset: int) -> tuple[list[int], int]:
    """The tag codes in the directory at this offset, and the offset of the next directory."""
    file, layout = tiff.filehandle, tiff.tiff
    try:
        file.seek(offset)
        (count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
        entries = file.read(min(count * layout.tagsize, file.size))
        (following,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))
    except struct.error:
        raise ValueError("a page's header runs past the end of the file") from None
    starts = range(0, len(entries), layout.tagsize)
    return [struct.unpack_from(layout.byteorder + "H", entries, start)[0] for start in starts], following


def _check_tags(tiff: Any, page: Any) -> None:
    codes, _ = _directory(tiff, page.offset)
    for code in _ESSENTIAL_TAGS.intersection(codes):
        if len(page.tags.getall(code, ())) < codes.count(code):
            raise ValueError(f"its tag {code} can't be read")
    for offset in page.subifds or ():
        _directory(tiff, offset)


def _stated_planes(tiff: Any, series: Any) -> int:
    """How many planes the description of a series' first page promises. One for another size of plane is stale."""
    page = series.keyframe
    if page.is_imagej and page.index == 0:
        said = tiff.imagej_metadata
        planes = said.get("slices", 1) * said.get("frames", 1) * said.get("channels", 1)
        return planes if planes > 1 else said.get("images", 1) * (page.samplesperpixel == 1)
    if page.is_shaped and page.shaped_description.startswith("{"):
        shape = json.loads(page.shaped_description)["shape"]
        is_own = page.imagelength in shape and page.imagewidth in shape
        return math.prod(shape) // (page.imagelength * page.imagewidth) * is_own
    return 0


def _check_ome(tiff: Any, found: list[Any]) -> None:
    described = tiff.pages[0].description
    if not tiff.ome_metadata and described.lstrip().startswith("<?xml") and "<OME " in described:
        raise ValueError("its OME-XML ends early")
    if not tiff.ome_metadata or found[0].kind == "mmstack":
        return
    try:
        root = ElementTree.fromstring(tiff.ome_metadata.encode())
    except ElementTree.ParseError as error:
        raise ValueError(f"its OME-XML is broken: {error}") from None
    first = root.find("{*}Image/{*}Pixels")
    if first is not None and found[0].kind != "ome":
        stated = math.prod(int(first.get(f"Size{axis}", 1)) for axis in "XYZCT")
        if stated > math.prod(found[0].shape) and int(first.get("SizeX", 0)) == found[0].keyframe.imagewidth:
            raise ValueError("it has fewer planes than its OME-XML lists")


def checked_series(tiff: Any) -> list[Any]:
    """tifffile's series, if the file holds all that its structure and descriptions promise."""
    found = [*tiff.series]
    if not found or not math.prod(found[0].shape):
        raise ValueError("it has no pixels")
    _check_ome(tiff, found)
    for series in found:
        page = series.keyframe
        for level in series.levels:
            if level.keyframe.parent is tiff:
                _check_tags(tiff, level.keyframe)
        held = math.prod(series.shape) // max(page.imagelength * page.imagewidth, 1)
        if series.kind not in ("ome", "mmstack") and held < (stated := _stated_planes(tiff, series)):
            raise ValueError(f"it holds {held:,} of the {stated:,} planes that it lists")
    is_counted = found[0].kind in ("imagej", "mmstack") and _stated_planes(tiff, found[0]) > 1
    if not is_counted and _directory(tiff, tiff.pages[len(tiff.pages) - 1].offset)[1]:
        raise ValueError(f"it breaks off after page {len(tiff.pages):,}")
    return found
