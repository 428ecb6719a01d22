"""Pictures for people to look at: classes in colour over the image."""

import colorsys
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageDraw, ImageFont

from patchsweep.formats import lazy
from patchsweep.formats.classes import Classes
from patchsweep.formats.labels import unpack_colours
from patchsweep.formats.lazy import Array
from patchsweep.formats.placement import Grid
from patchsweep.geometry import Shape, ceil_div

LONGEST_SIDE = 2048
# Okabe and Ito's colours, which stay apart for colour-blind eyes.
_COLOURS = (0xE69F00, 0x56B4E9, 0x009E73, 0xCC79A7, 0xF0E442, 0x0072B2, 0xD55E00)
_MARGIN, _TEXT = 12, 20
_MOST_STRETCH, _VALUES_AT_ONCE = 32, 1 << 18
_DARKEST_SHOWN = 48  # under a grey or red LUT, the labels 1 and 2 are far darker
_UNSURE = (255, 40, 0)
_MOST_IN_LEGEND, _LONGEST_NAME = 48, 40  # classes, and letters of each
_LEGEND_TEXT = (11, 28)  # its least and most height in pixels, which follows the picture's width


def class_colours(classes: Classes) -> np.ndarray:
    """(3, classes) uint8: the user's own colours, if their labels had any that are not all next to black."""
    own = classes.values if classes.is_colour else ()
    if classes.palette and max(classes.values) < len(classes.palette):
        own = tuple(classes.palette[value] for value in classes.values)
    colours = unpack_colours(np.array(own, int))
    return colours if colours.max(initial=0) >= _DARKEST_SHOWN else distinct_colours(len(classes))


@functools.lru_cache(1)
def distinct_colours(count: int) -> np.ndarray:
    others = [colorsys.hsv_to_rgb(n * 0.618 % 1, 0.9, 255 - n % 3 * 60) for n in range(count + 1)]
    return np.hstack([unpack_colours(np.array(_COLOURS)), np.array(others, np.uint8).T])[:, :count]


def displayed(pixels: np.ndarray) -> np.ndarray:
    """(3, *S) uint8 from any (C, *S) values. All but 8-bit ones are stretched between two percentiles."""
    pixels = pixels[: 3 if len(pixels) >= 3 else 1]
    if pixels.dtype != np.uint8:
        sample = pixels.flat[:: ceil_div(pixels.size, 100_003)]
        sample = sample[np.isfinite(sample)]
        low, high = np.percentile(sample.astype(float), (0.5, 99.5)) if sample.size else (0, 1)
        gain = 255 / ((high - low) or 1)
        stored, pixels = pixels, np.empty(pixels.shape, np.uint8)
        for part in lazy.blocks(stored, stored.ndim, values=_VALUES_AT_ONCE):
            pixels[part.index] = np.nan_to_num((stored[part.index] - low) * gain).clip(0, 255)
    return np.broadcast_to(pixels, (3, *pixels.shape[1:]))


def three_cuts(volume: Array, through: Shape, spacing: Sequence[float] | None, gap: Any = None) -> np.ndarray:
    """Lay out the planes of (..., z, y, x) through a voxel: yx, with yz to its right and zx below it.

    Voxels keep their proportions, within 2048 pixels a side. The `gap` between the planes is by default the darkest.
    """
    apart = np.array(spacing or (1, 1, 1))
    lengths = volume.shape[-3:] * (apart / apart.min()).clip(max=_MOST_STRETCH)
    lengths *= min((LONGEST_SIDE - _MARGIN - 2) / (lengths[0] + lengths[1:].max()), 1)
    counts = np.maximum(lengths.round().astype(int), 1)
    picks = [(2 * np.arange(n) + 1) * size // (2 * n) for n, size in zip(counts, volume.shape[-3:], strict=True)]

    def cut(across: int) -> np.ndarray:
        own = {across: np.array([through[across]])} | {axis: picks[axis] for axis in range(-3, 0) if axis != across}
        return np.asarray(lazy.picked(volume, own)).squeeze(across)

    flat, below, right = map(cut, range(-3, 0))
    z, y, x = counts
    sheet = np.full(
        (*volume.shape[:-3], y + _MARGIN + z, x + _MARGIN + z), flat.min() if gap is None else gap, flat.dtype
    )
    sheet[..., :y, :x], sheet[..., :y, -z:], sheet[..., -z:, :x] = flat, right.swapaxes(-1, -2), below
    return sheet


def _on_screen(pixels: Array, indices: Array, spacing: Sequence[float] | None) -> tuple[np.ndarray, np.ndarray]:
    """An image of any resolution and a map on it, thinned to 2048 pixels a side. A volume shows as three cuts."""
    pixels, size = lazy.picked(pixels, {0: range(3 if len(pixels) >= 3 else 1)}), indices.shape
    if pixels.shape[1:] != size:
        pixels = Grid.covering(size, size).sampled(pixels, size)
    if indices.ndim == 3:
        middle = tuple(side // 2 for side in size)
        pixels, indices = three_cuts(pixels, middle, spacing), three_cuts(indices, middle, spacing, -1)
    step = ceil_div(max(indices.shape), LONGEST_SIDE)
    return displayed(pixels[:, ::step, ::step]), indices[::step, ::step]


def doubts(pixels: Array, uncertainty: Array, spacing: Sequence[float] | None) -> np.ndarray:
    """(3, y, x) uint8: the image in dim grey, which turns red where the model is unsure."""
    image, values = _on_screen(pixels, uncertainty, spacing)
    grey, weight = image.mean(0, dtype=np.float32) * 0.7, np.nan_to_num(values).clip(0, 1) * 0.85
    return np.stack([(grey + weight * (level - grey)).astype(np.uint8) for level in _UNSURE])


def overlay(
    pixels: Array, indices: Array, classes: Classes, opacity: float = 0.45, spacing: Sequence[float] | None = None
) -> np.ndarray:
    """(3, y, x) uint8. Where the index is -1 the image shows unchanged."""
    image, indices = _on_screen(pixels, indices, spacing)
    weight, out = (indices >= 0) * np.uint16(opacity * 256), np.empty(image.shape, np.uint8)
    for to, plane, colours in zip(out, image, class_colours(classes).astype(np.uint16), strict=True):
        to[...] = (plane * (256 - weight) + colours[indices] * weight) >> 8
    return out


@functools.lru_cache(4)
def _legend(entries: tuple[tuple[str, tuple[int, ...]], ...], width: int) -> np.ndarray:
    """(3, y, x) uint8: named colours in rows of this width, or of the longest entry's."""
    size = int(np.clip(width // 48, *_LEGEND_TEXT))
    font, gap = ImageFont.load_default(size), size // 2
    lengths = [size + 3 * gap + math.ceil(font.getlength(name)) for name, _ in entries]
    width, corners, left, top = max(width, max(lengths) + gap), [], gap, gap
    for length in lengths:
        left, top = (left, top) if left + length <= width else (gap, top + size + gap)
        corners.append((left, top))
        left += length
    draw = ImageDraw.Draw(band := PIL.Image.new("RGB", (width, top + size + gap), "white"))
    for (name, colour), (left, top) in zip(entries, corners, strict=True):
        if colour:
            draw.rectangle((left, top, left + size - 1, top + size - 1), colour, "grey")
        draw.text((left + size + gap, top + size // 2), name, "black", font, anchor="lm")
    return np.moveaxis(np.asarray(band), -1, 0)


def _over_legend(picture: np.ndarray, entries: Sequence[tuple[str, tuple[int, ...]]]) -> np.ndarray:
    band = _legend(tuple(entries), picture.shape[2])
    sheet = np.full((3, picture.shape[1] + band.shape[1], band.shape[2]), 255, np.uint8)
    sheet[:, : picture.shape[1], : picture.shape[2]], sheet[:, picture.shape[1] :] = picture, band
    return sheet


def with_class_legend(picture: np.ndarray, classes: Classes) -> np.ndarray:
    """The (3, y, x) picture in the top left corner, with each class's colour and name below it."""
    names = (name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..." for name in classes.names)
    entries = [*zip(names, map(tuple, class_colours(classes).T.tolist()), strict=True)]
    more = [(f"and {len(entries) - _MOST_IN_LEGEND} more", ())] * (len(entries) > _MOST_IN_LEGEND)
    return _over_legend(picture, entries[:_MOST_IN_LEGEND] + more)


def with_doubt_legend(picture: np.ndarray) -> np.ndarray:
    return _over_legend(picture, [("unsure", _UNSURE), ("sure", (90, 90, 90))])


def side_by_side(panels: Mapping[str, np.ndarray], classes: Classes) -> np.ndarray:
    """Titled (3, y, x) panels of one size in a row, over a key to the classes."""
    _, height, width = next(iter(panels.values())).shape
    band = _TEXT + 2 * _MARGIN
    sheet = PIL.Image.new("RGB", (len(panels) * (width + _MARGIN) + _MARGIN, height + band + _MARGIN), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(_TEXT)
    for number, (title, panel) in enumerate(panels.items()):
        left = _MARGIN + number * (width + _MARGIN)
        draw.text((left, _MARGIN), title, "black", font)
        sheet.paste(PIL.Image.fromarray(np.moveaxis(panel, 0, -1)), (left, band))
    return with_class_legend(np.moveaxis(np.asarray(sheet), -1, 0), classes)
