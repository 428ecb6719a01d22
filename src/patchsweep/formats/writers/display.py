"""The colours and range with which viewers should show a result, since labels 1 and 2 would open black."""

import numpy as np

from patchsweep.formats.images import Image
from patchsweep.formats.labels import unpack_colours


def value_range(image: Image) -> tuple[float, float] | None:
    """Of labels or probabilities. Labels that fit in a LUT take its range, so that each is its own entry."""
    if not image.class_colours or (image.class_names and image.shape[0] > 1):
        return None
    return (min(0, *image.class_names), max(255, *image.class_names)) if image.class_names else (0, 1)


def _with_classes(table: np.ndarray, image: Image, places: np.ndarray) -> np.ndarray:
    table[:, places] = unpack_colours(np.array([*image.class_colours.values()]))
    return table


def colour_table(image: Image) -> np.ndarray | None:
    """(3, N) uint8 with an entry for each value of the labels' type: their classes' colours, over any palette."""
    if image.dtype not in (np.uint8, np.uint16) or not image.class_names or image.shape[0] > 1:
        return None
    table = np.zeros((3, 256**image.dtype.itemsize), np.uint8)
    if image.palette is not None:
        table[:, : len(image.palette)] = image.palette.T[:, : table.shape[1]]
    return _with_classes(table, image, np.array([*image.class_colours]))


def imagej_lut(image: Image) -> np.ndarray | None:
    """(3, 256) uint8, which ImageJ stretches over the labels' `value_range`."""
    if not image.class_names or not (ends := value_range(image)):
        return None
    places = (np.array([*image.class_colours]) - ends[0]) * 256 / (ends[1] - ends[0] + 1)
    return _with_classes(np.zeros((3, 256), np.uint8), image, (places + 0.5).astype(int).clip(max=255))
