"""Refuse labels whose codes a program made, and the user did not mean."""

from collections.abc import Collection, Sequence

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import geojson, lazy
from patchsweep.formats.labels import Labels, count_part, pack_colours, show_code, summed, total_counts, unpack_colours
from patchsweep.geometry import Region

_CANVAS_SHARE = 0.5  # of the pixels; strokes cover less
_DARKEST_WHITE = 250


def check_palettes(labels: Sequence[Labels]) -> None:
    """Programs that shrink PNG files renumber their palettes, and then one colour has several indices."""
    seen: dict[int, tuple[int, Labels]] = {}
    for each in labels:
        if each.image.palette is None or each.is_colour:
            continue
        colours = pack_colours(each.image.palette.T).take(list(each.counts), mode="clip").tolist()
        for index, colour in zip(each.counts, colours, strict=True):
            other_index, other = seen.setdefault(colour, (index, each))
            if other_index != index and colours.count(colour) == 1:
                raise FileError(
                    f"{each.image.name}: colour {show_code(colour, True)} has palette index {index}, but {other_index}"
                    f" in {other.image.name}; save the labels as RGB, or with one palette"
                )


def check_canvas(labels: Labels, unlabelled: Collection[int]) -> None:
    """Refuse scribbles on a new white picture, whose canvas would be taken for a class."""
    code, image = max(labels.counts, key=labels.counts.__getitem__), labels.image
    if code in unlabelled or labels.counts[code] <= _CANVAS_SHARE * sum(labels.counts.values()):
        return
    if labels.is_colour or image.palette is not None:
        colour = unpack_colours(np.array(code)) if labels.is_colour else image.palette.take(code, 0, mode="clip")  # type: ignore[union-attr]
        is_white = colour.min() >= _DARKEST_WHITE
    else:
        is_white = code == image.peak > 1 and image.dtype.itemsize <= 2
    if is_white and not image.class_names and image.format != geojson.FORMAT:
        shown = show_code(code, labels.is_colour)
        raise FileError(
            f"{image.name}: is mostly white ({shown}), which would be a class. If that is the empty canvas, give"
            f" --masks in place of --scribbles, with --ignore '{shown}'. If it is a class, list each class as"
            " VALUE=NAME in --classes"
        )


def _blend_counts(labels: Labels, block: Region) -> dict[int, int]:
    """For each code, how many of its pixels in a block lie between two neighbours both in place and in colour."""
    ones = (1,) * len(block.shape)
    around = block.grow(ones, ones).intersect(Region.of(labels.codes.shape))
    codes, own = labels.codes[around.index], block.relative_to(around.start).index
    if not codes.any():
        return {}
    blended = np.zeros(codes.shape, bool)
    for axis in range(codes.ndim):
        along = np.moveaxis(codes, axis, 0)
        before, middle, after = along[:-2], along[1:-1], along[2:]
        where = np.nonzero((before != middle) & (middle != after) & (before != after))
        a, m, b = (
            (unpack_colours(part[where]) if labels.is_colour else part[where][None]).astype(float)
            for part in (before, middle, after)
        )
        share = ((m - a) * (b - a)).sum(0) / np.square(b - a).sum(0)
        on_line = abs(a + share * (b - a) - m).max(0) <= 2
        np.moveaxis(blended, axis, 0)[1:-1][where] |= on_line & (share > 0) & (share < 1) & (abs(b - a).max(0) >= 64)
    return count_part(codes[own][blended[own]])


def check_edges(labels: Sequence[Labels], unlabelled: Collection[int]) -> None:
    """Refuse values that a brush or a resize made, and the user did not mean as classes."""
    totals = {code: count for code, count in total_counts(labels).items() if code not in unlabelled}
    # Palette indices are not blended, and smoothing grey levels leaves more than a handful.
    has_indices = all(each.image.palette is not None for each in labels)
    is_drawn = all(each.image.format == geojson.FORMAT for each in labels)
    if is_drawn or (not labels[0].is_colour and (len(totals) <= 4 or has_indices)):
        return
    blends = summed(_blend_counts(each, block) for each in labels for block in lazy.blocks(each.codes, each.image.rank))
    fewest = max(3, min(sum(totals.values()) // 1000, 16))
    for code in sorted(totals, key=totals.__getitem__):
        if 2 * blends[code] > totals[code]:
            cause = "is a blend of its neighbours; draw without smoothing, and resize with nearest neighbour"
        elif labels[0].is_colour and totals[code] < fewest <= max(totals.values()):
            cause = f"has only {totals[code]} pixel(s) and looks like a stray; remove it"
        else:
            continue
        holder = next(each for each in labels if code in each.counts)
        raise FileError(f"{holder.locate(code)} {cause}. If it is a class, list each class as VALUE=NAME in --classes")
