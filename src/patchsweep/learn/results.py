"""A model's results as images that lie on top of their source."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.classes import Classes
from patchsweep.formats.images import Image
from patchsweep.formats.labels import pack_colours
from patchsweep.formats.lazy import Array
from patchsweep.geometry import Shape
from patchsweep.learn.previews import class_colours


@dataclass(frozen=True)
class Results:
    """Class indices and any extras, by name, for the pixels `first`, `first + stride` and so on of their source."""

    arrays: Mapping[str, Array]
    stride: Shape
    first: Shape


def on_top_of(source: Image, pixels: Array, stride: Shape, first: Shape | None = None, **facts: Any) -> Image:
    """(C, *S) values for the source's pixels `first`, `first + stride` and so on."""
    first = first or (0,) * len(stride)
    grid = source.grid.thinned(stride, first)
    return Image(
        pixels,
        source.name,
        placement=source.placement.resampled(stride, first),
        finer=None if grid.size == pixels.shape[1:] else grid,
        format=source.format,
        orientation=source.orientation,
        ome=source.ome,
        canvas=source.canvas,
        series=source.series,
        time=source.time,
        **facts,
    )


def _colours(classes: Classes) -> dict[int, int]:
    return dict(zip(classes.values, pack_colours(class_colours(classes)).tolist(), strict=True))


def label_image(source: Image, results: Results, classes: Classes) -> Image:
    """In the user's own values or colours."""
    indices, names = results.arrays["labels"], dict(zip(classes.values, classes.names, strict=True))
    pixels = lazy.mapped(lambda part: classes.encode(part).reshape(-1, *part.shape), source.rank, indices)
    image = on_top_of(source, pixels, results.stride, results.first, class_names=names, class_colours=_colours(classes))
    return image if classes.is_colour else replace(image, palette=classes.palette_colours(), nodata=classes.unlabelled)


def probability_image(source: Image, results: Results, classes: Classes) -> Image:
    facts: dict[str, Any] = {"nodata": np.nan, "channel_names": classes.names, "class_colours": _colours(classes)}
    return on_top_of(source, results.arrays["probabilities"], results.stride, results.first, **facts)


def uncertainty_image(source: Image, results: Results, _: Classes) -> Image:
    """In 8 bits, and 0 where a pixel has no label."""
    values = results.arrays["uncertainty"]
    levels = lazy.mapped(lambda part: (np.nan_to_num(part) * 255 + 0.5).astype(np.uint8), source.rank, values)
    return on_top_of(source, levels, results.stride, results.first)
