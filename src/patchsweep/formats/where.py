"""The part of an image that is worth labelling: a mask at any resolution, GeoJSON shapes, or a slide's tissue."""

from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import files, lazy
from patchsweep.formats.alignment import facing_as, label_axes, with_channels_merged
from patchsweep.formats.geojson import Annotations, for_training
from patchsweep.formats.images import Image
from patchsweep.formats.lazy import Array
from patchsweep.formats.placement import Grid
from patchsweep.formats.readers import open_images
from patchsweep.formats.readers.choice import Choice
from patchsweep.geometry import ceil_div, show_shape

TISSUE = "tissue"
_THUMBNAIL, _MARGIN = 2048, 4
_GLASS, _DARKER, _UNSCANNED = 200, 16, 8  # grey levels


def is_tissue(where: Any) -> bool:
    return str(where) == TISSUE and not Path(where).exists()


def _tissue(image: Image) -> np.ndarray:
    """Whatever is clearly darker than the glass in some colour, with a margin. It errs on the side of tissue."""
    from scipy import ndimage

    small = image.overview(_THUMBNAIL)
    if image.rank != 2 or len(pixels := small.measurements()) != 3 or image.measured_type != np.uint8:
        raise FileError(f"{image.name}: is not an 8-bit RGB slide, so give --where a mask in place of {TISSUE}")
    step = ceil_div(max(small.shape[1:]), _THUMBNAIL)
    colours = np.nan_to_num(pixels[:, step // 2 :: step, step // 2 :: step]).astype(np.uint8)
    darkest, is_scanned = ndimage.uniform_filter(colours.min(0), 3), colours.max(0) > _UNSCANNED
    counts = np.bincount(darkest[is_scanned], minlength=256)[_GLASS:]
    glass = _GLASS + counts.argmax() if counts.any() else 255
    return ndimage.maximum_filter((darkest < glass - _DARKER) & is_scanned, 2 * _MARGIN + 1)


def _from_file(path: Path, image: Image, choice: Choice) -> Array:
    found = open_images(path, Choice(None if files.is_folder(path) else label_axes(path, image, choice.axes)))
    own = (
        found if len(found) == 1 else [each for each in found if (each.series, each.time) == (image.series, image.time)]
    )
    if not own or own[0].rank != image.rank:
        raise FileError(f"{path}: has no mask with the axes of {image.name}")
    mask = facing_as(image, with_channels_merged(image, own[0]), choice)
    if image.canvas and not mask.has_proportions(image.grid.size) and mask.has_proportions(image.canvas.shape):
        scanned = Grid(image.canvas.shape, (1, 1), tuple(-start for start in image.canvas.start))
        mask = mask.with_pixels(lambda pixels: scanned.sampled(pixels, image.grid.size))
    if not mask.has_proportions(image.grid.size) or mask.is_lossy:
        cause = (
            "is lossy"
            if mask.is_lossy
            else f"has {mask.describe_size()}, but {image.name} has {show_shape(image.grid.size)}"
        )
        raise FileError(f"{path}: {cause}; a mask is lossless, and has its image's proportions")
    if words := mask.shape[1:] == image.shape[1:] and mask.placement.difference(image.placement, image.shape[1:]):
        raise FileError(f"{path}: has {words[0]}, but {image.name} has {words[1]}")
    has_alpha, nodata = mask.has_alpha, mask.nodata

    def is_set(part: np.ndarray) -> np.ndarray:
        values = (part != 0) & (part == part) & (part != nodata)
        return values[:-1].any(0) & values[-1] if has_alpha else np.asarray(values.any(0))

    return lazy.mapped(is_set, mask.rank, mask.pixels)


def mask_of(where: Path, image: Image, choice: Choice) -> Array:
    """A lazy boolean array of the image's size."""
    if files.is_shapes(where):
        [shapes] = for_training([Annotations.read(where)])
        return lazy.mapped(
            lambda part: part[0] > 0, image.rank, shapes.drawn_on(image, None, choice.orientation).pixels
        )
    return image.grid.sampled(_tissue(image) if is_tissue(where) else _from_file(where, image, choice), image.shape[1:])
