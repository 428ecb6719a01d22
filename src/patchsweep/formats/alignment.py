"""Lay a label image on its image's pixels, however its program arranged them."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import lazy
from patchsweep.formats.images import Image
from patchsweep.formats.orientation import upright_labels
from patchsweep.formats.readers import stored_axes
from patchsweep.formats.readers.choice import Choice
from patchsweep.formats.turns import Turn
from patchsweep.geometry import Region, show_shape


def _layouts(image: Image) -> Iterator[tuple[str, dict[str, int]]]:
    """The axes that an image's labels may have, with the sizes of those that don't change with its resolution."""
    if not (own := image.file_axes):
        yield from [("ZYX", {"Z": image.shape[1]})] * (image.rank == 3)
        return
    sizes = {letter: size for letter, size in zip(own.read_as, own.shape, strict=True) if letter not in "YX"}
    for left_out in ("C", "", "CT", "T"):
        yield "".join(letter for letter in own.read_as if letter not in left_out), sizes
    for place in reversed(range(len(own.read_as) - 1)) if image.class_names and "C" not in sizes else ():
        yield f"{own.read_as[:place]}C{own.read_as[place:]}", sizes  # a result has lost its source's channels


def label_axes(path: Path, image: Image, given: str | None) -> str | None:
    """The axes of a label file that names none are its image's: all of them from napari, or all but the channels."""
    own, has_times = stored_axes(path), "_t" in image.tag
    if len(own.shape) == 2:
        return None
    if "?" in own.stated or own.stated == "IYX":
        for axes, sizes in _layouts(image):
            pairs = zip(axes, own.shape, strict=False)
            if len(axes) == len(own.shape) and all(sizes.get(letter, size) == size for letter, size in pairs):
                return axes
    axes = (given or "T" * has_times + "ZYX"[-image.rank :]).replace("C", "")
    lacks_times = has_times and "T" not in own.read_as and "S" not in own.read_as
    return axes if len(axes) == len(own.shape) and (given or lacks_times or "?" in own.read_as) else None


def _one_channel(name: str, layers: np.ndarray) -> np.ndarray:
    lowest, highest = layers.min(0, keepdims=True), layers.max(0, keepdims=True)
    painted = np.where(highest != 0, highest, lowest)
    if ((layers != 0) & (layers != painted)).any():
        raise FileError(
            f"{name}: gives one pixel different classes on different channels; keep one of them, or add --axes ZYX if"
            " those are slices"
        )
    return painted


def with_channels_merged(image: Image, labels: Image) -> Image:
    """A Labels layer in napari has its image's channel axis too, and takes strokes on whichever channel is in view."""
    count, axes = labels.shape[0], labels.file_axes
    is_last = bool(axes and axes.read_as.endswith("C"))
    are_colours = (labels.dtype == np.uint8 and count == 3) or (
        is_last and labels.dtype.itemsize <= 2 and (count == 3 or labels.has_alpha)
    )
    has_as_many = count == (image.chosen[1] if image.chosen else image.shape[0])
    if count == 1 or are_colours or not (has_as_many or image.class_names):
        return labels
    if image.file_axes and image.file_axes.is_guess and image.rank == 2:
        raise FileError(
            f"{image.name}: does not say if its {count} planes are slices or channels, and {labels.name} has as many;"
            " add --axes ZYX or --axes CYX"
        )
    merged = functools.partial(_one_channel, labels.name)
    return labels.with_pixels(lambda pixels: lazy.mapped(merged, labels.rank, pixels), has_alpha=False)


def facing_as(image: Image, labels: Image, choice: Choice) -> Image:
    """Labels in their image's EXIF and anatomical orientation, and without a slide's empty canvas."""
    labels = upright_labels(image, labels, choice.orientation)
    if labels.rank == image.rank:
        turned = labels.turned(Turn.between(labels.placement.axis_codes, image.placement.axis_codes, labels.rank))
        # Labels that lie elsewhere even so are refused with the affine that their file has.
        is_elsewhere = turned.shape[1:] == image.shape[1:] and turned.placement.difference(
            image.placement, image.shape[1:]
        )
        labels = labels if is_elsewhere else turned
    if image.canvas and labels.shape[1:] == image.canvas.shape:
        scanned = Region.of(image.grid.size).relative_to(image.canvas.start)
        labels = labels.with_pixels(lambda pixels: lazy.cropped(pixels, scanned))
    return labels


def on_grid_of(image: Image, labels: Image, choice: Choice) -> Image:
    """Labels with a value for each of the image's pixels. Those at full resolution serve a coarser level too."""
    labels = facing_as(image, with_channels_merged(image, labels), choice)
    if labels.shape[1:] == image.shape[1:]:
        check_same_place(image, labels)
    elif labels.shape[1:] == image.grid.size:
        check_same_place(image.pyramid[0] if image.pyramid else labels, labels)
        return labels.with_pixels(lambda pixels: image.grid.sampled(pixels, image.shape[1:]))
    check_same_size(image, labels)
    return labels


def check_same_place(image: Image, labels: Image) -> None:
    if words := labels.placement.difference(image.placement, image.shape[1:]):
        raise FileError(f"{labels.name}: has {words[0]}, but {image.name} has {words[1]}; resample it onto the image")


def _remedy(image: Image, labels: Image) -> str:
    axes, size = image.file_axes, labels.shape[1:]
    if level := next((each.level for each in image.pyramid if each.shape[1:] == size), None):
        return f"; --level {level} has that size"
    if axes and "?" in axes.stated and axes.shape[:-1] == size:
        return f"; if its last axis of {show_shape(axes.shape)} is channels, add --axes {'ZYXC'[-len(axes.shape) :]}"
    if image.rank != labels.rank and image.shape[-2:] == size[-2:]:
        if size == image.shape:
            return "; if both are stacks, add --axes ZYX"
        return "; a volume's labels have all of its slices, or are a folder with some of them"
    return "; arrays are channel first" if size == image.shape[:-1] else ""


def check_same_size(image: Image, labels: Image) -> None:
    if image.shape[1:] != labels.shape[1:]:
        raise FileError(
            f"{labels.name}: has {labels.describe_size()}, but {image.name} has {image.describe_size()}"
            + _remedy(image, labels)
        )
