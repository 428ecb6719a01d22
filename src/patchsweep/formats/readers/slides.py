"""Read the slides whose tiles need their maker's layout, through OpenSlide.

MIRAX and Leica slides lie on a much larger canvas. As in QuPath, the image is just the scanned part.
"""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image

from patchsweep.errors import extra
from patchsweep.formats.chunks import chunked
from patchsweep.formats.images import check_size
from patchsweep.formats.placement import Placement
from patchsweep.formats.readers.stored import Stored
from patchsweep.geometry import Region, Shape, times

_CHUNK, _OPEN_SLIDES, _CACHE_BYTES = (512, 512, 3), 4, 1 << 23


@functools.lru_cache(_OPEN_SLIDES)
def _slide(path: Path, changed: int) -> Any:
    openslide = extra("openslide", path)
    slide = openslide.OpenSlide(path)
    slide.set_cache(openslide.OpenSlideCache(_CACHE_BYTES))
    return slide


def _decode(key: tuple[Path, int], level: int, start: Shape, shape: Shape, index: Shape) -> np.ndarray:
    """What was not scanned has the colour of the glass."""
    slide, region = _slide(*key), Region.of(_CHUNK, times(index, _CHUNK)).intersect(Region.of(shape))
    corner = [start[axis] + math.floor(region.start[axis] * slide.level_downsamples[level] + 0.5) for axis in (1, 0)]
    tile = slide.read_region(corner, level, region.shape[1::-1])
    glass = PIL.Image.new("RGB", tile.size, "#" + slide.properties.get("openslide.background-color", "ffffff"))
    glass.paste(tile, mask=tile)
    return np.asarray(glass)


def _scanned(slide: Any) -> Region:
    whole = Region.of(slide.dimensions[::-1])
    if None in (bounds := [slide.properties.get(f"openslide.bounds-{key}") for key in ("y", "x", "height", "width")]):
        return whole
    return Region.of([*map(int, bounds[2:])], [*map(int, bounds[:2])]).intersect(whole)


def read(path: Path) -> list[list[Stored]]:
    slide, levels = _slide(*(key := (path.absolute(), path.stat().st_mtime_ns))), []
    scanned, whole = _scanned(slide), Region.of(slide.dimensions[::-1])
    placement = Placement.of([None, *(slide.properties.get(f"openslide.mpp-{axis}") for axis in "yx")], ["um"] * 3)
    facts = {
        "format": "slide",
        "is_lossy": True,
        "canvas": None if scanned == whole else whole.relative_to(scanned.start),
    }
    for level, size in enumerate(slide.level_dimensions):
        sides = zip(scanned.shape, size[::-1], whole.shape, strict=True)
        check_size(path, shape := (*(max(own * small // full, 1) for own, small, full in sides), 3))
        decode = functools.partial(_decode, key, level, scanned.start, shape)
        own = placement.shrunk([slide.level_downsamples[level]] * 2)
        levels.append(Stored(chunked(shape, np.uint8, _CHUNK, decode, copies=8), "YXS", facts | {"placement": own}))
    return [levels]
