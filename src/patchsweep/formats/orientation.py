"""Decide which way labels lie on an image that has an EXIF or TIFF orientation.

Photo editors turn such an image upright, while napari, ImageJ and QuPath show its pixels as they are stored.
"""

import math
from dataclasses import replace

import numpy as np

from patchsweep.errors import FileError, notify
from patchsweep.formats.images import Image
from patchsweep.formats.placement import Grid
from patchsweep.formats.turns import Turn

_MOST_COMPARED = 1 << 20  # pixels
_CLEARLY_BETTER = 0.25  # a difference in the share of the image's variance that the classes explain


def unclear(labels: object, image: Image) -> FileError:
    return FileError(
        f"{labels}: may lie either way on {image.name}, which has the EXIF orientation {image.orientation}; add"
        " --orientation stored if it is from napari, ImageJ or QuPath, or --orientation upright if its program turned"
        " the image"
    )


def _explained(image: Image, labels: Image) -> float:
    """The share of the labelled pixels' variance that lies between the classes."""
    step = math.ceil(math.sqrt(math.prod(image.shape[1:]) / _MOST_COMPARED))
    size = image.shape[1:]
    marks = Grid.covering(size, size).sampled(labels.pixels, size)
    values, marks = (each[..., ::step, ::step].reshape(len(each), -1) for each in (image.measurements(), marks))
    codes = 256.0 ** np.arange(len(marks[:3])) @ np.nan_to_num(marks[:3])
    is_used = np.isfinite(values).all(0) & ((codes != 0) | (len(np.unique(codes)) <= 2))
    values, classes = values[:, is_used].astype(float), np.unique(codes[is_used], return_inverse=True)[1]
    if not len(classes):
        return 0.0
    values -= values.mean(1, keepdims=True)
    between = sum(float((np.bincount(classes, channel) ** 2 / np.bincount(classes)).sum()) for channel in values)
    return between / (float(np.square(values).sum()) or 1)


def upright_labels(image: Image, labels: Image, given: str | None) -> Image:
    """Labels, turned as their image was if they were drawn on its stored pixels.

    The option decides, or else the labels' own orientation or their shape. Failing those, the program that saved them
    does, unless the pixels speak against it. Labels from an unknown program must clearly suit the upright image.
    """
    if image.orientation == 1 or labels.orientation != 1 or given == "upright":
        return labels
    turned = replace(labels.turned(Turn.upright(image.orientation, labels.rank)), orientation=image.orientation)
    if given == "stored":
        return turned
    if not turned.has_proportions(image.grid.size) or labels.rank != image.rank:
        return labels
    if labels.has_proportions(image.grid.size):
        lead = _explained(image, labels) - _explained(image, turned)
        drawn_on = labels.drawn_on or ("upright" if labels.format == "array" or lead > _CLEARLY_BETTER else None)
        if not drawn_on or (lead if drawn_on == "stored" else -lead) > _CLEARLY_BETTER:
            raise unclear(labels.name, image)
        if drawn_on == "upright":
            return labels
    notify(f"{labels.name}: is taken to follow the stored pixels, and not the EXIF orientation, of {image.name}")
    return turned
