"""Join 2D images into a volume."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import lazy, numbering
from patchsweep.formats.chunks import chunked
from patchsweep.formats.images import Image, check_size, is_grey

_PLANE_BYTES = 1 << 28


def _coding(image: Image) -> tuple[Any, ...]:
    palette = image.palette is None or image.is_palette_a_lut or image.palette.tobytes()
    return len(image.pixels), palette, image.has_alpha, repr(image.nodata), image.bits, image.valid is None


def stacked(slices: list[Image], folder: Path) -> Image:
    """Slices that were saved in different ways give up their stored values for what a network would see."""
    orientations, paths = {each.orientation for each in slices}, [Path(each.name) for each in slices]
    numbering.tell_gaps(folder, paths)
    if len({*map(_coding, slices)}) > 1 or slices[0].valid is not None:
        seen = [each.measurements() for each in slices]
        if all(len(pixels) == 1 or is_grey(np.asarray(pixels)) for pixels in seen):
            seen = [lazy.picked(pixels, {0: range(1)}) for pixels in seen]
        slices = [Image(pixels, each.name) for each, pixels in zip(slices, seen, strict=True)]
    first = slices[0]
    for each in slices:
        if (each.shape, each.dtype) != (first.shape, first.dtype):
            has, other = (f"{len(i.pixels)} channel(s) of {i.dtype} in {i.describe_size()}" for i in (each, first))
            raise FileError(f"{each.name}: has {has}, but {first.name} in the same volume has {other}")
    check_size(folder, (len(slices), *first.shape))
    pixels = lazy.stacked([each.pixels for each in slices], 1)
    decodes_whole = pixels.working_bytes and math.prod(pixels.chunks[2:]) in (1, math.prod(first.shape[1:]))
    if decodes_whole and first.pixels.nbytes <= _PLANE_BYTES:
        plane = (first.shape[0], 1, *first.shape[1:])  # one spool and one pool of threads then serve all slices
        pixels = chunked(pixels.shape, first.dtype, plane, lambda index: slices[index[1]][...], copies=3)
    return replace(
        first,
        pixels=pixels,
        name=str(folder),
        pyramid=(),
        is_lossy=any(each.is_lossy for each in slices),
        slice_files=tuple(paths),
        orientation=min(orientations) if len(orientations) == 1 else 1,
        file_axes=None,
    )
