"""Read label images as codes: the stored value or palette index, or 0xRRGGBB for a colour."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats.images import Image, is_grey

MOST_CLASSES, MOST_LEVELS = 1000, 255
_CHUNK = 1 << 22


def pack_colours(rgb: np.ndarray) -> np.ndarray:
    """(3, ...) uint8 -> (...) codes."""
    return rgb[0].astype(np.int32) << 16 | rgb[1].astype(np.int32) << 8 | rgb[2]


def unpack_colours(codes: np.ndarray) -> np.ndarray:
    return np.stack([(codes >> shift).astype(np.uint8) for shift in (16, 8, 0)])


def show_code(code: int, is_colour: bool) -> str:
    return f"#{code:06x}" if is_colour else str(code)


def count_values(values: np.ndarray) -> dict[int, int]:
    """How often each value occurs, in rising order."""
    if values.dtype not in (np.uint8, np.uint16):
        return dict(zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True))
    counts, flat = np.zeros(256**values.itemsize, np.int64), values.reshape(-1)
    for start in range(0, flat.size, _CHUNK):  # bincount widens its input to 64 bits
        counts += np.bincount(flat[start : start + _CHUNK], minlength=len(counts))
    return {value: int(counts[value]) for value in np.flatnonzero(counts).tolist()}


@dataclass(frozen=True)
class Labels:
    image: Image
    codes: np.ndarray  # (*S)
    is_colour: bool
    counts: dict[int, int] = field(repr=False)

    @classmethod
    def read(cls, image: Image, levels: int | None = None) -> Self:
        """Transparent pixels get code 0. With `levels`, a code is round(levels * grey / white)."""
        if levels is not None:
            codes = _levels(image, levels)
            return cls(replace(image, palette=None, bits=None, pixels=codes[None]), codes, False, count_values(codes))
        if image.is_lossy:
            raise FileError(f"{image.name}: JPEG compression invents values, so labels must be PNG or lossless TIFF")
        pixels = image.pixels
        if image.has_alpha:
            painted = pixels[-1] > 0
            pixels = pixels[:-1] * painted
            if not painted.all() and not pixels.any(0)[painted].all():
                raise FileError(f"{image.name}: has black and transparent pixels, which both read as 0; recolour one")
        if len(pixels) == 3 and pixels.dtype == np.uint16 and not (pixels % 257).any():
            pixels = (pixels // 257).astype(np.uint8)
        is_colour = len(pixels) == 3 and pixels.dtype == np.uint8
        if not is_colour and not is_grey(pixels):
            kind = f"{len(pixels)} channels of {pixels.dtype}"
            hint = "; if those are slices, add --axes ZYX" * (image.rank == 2)
            raise FileError(f"{image.name}: has {kind}, but labels have one channel or are 8-bit RGB{hint}")
        codes = pack_colours(pixels) if is_colour else _whole_numbers(pixels[0], image.name)
        return cls(image, codes, is_colour, count_values(codes))

    def in_colour(self) -> "Labels":
        if self.is_colour:
            return self
        if self.image.palette is None and not 0 <= min(self.counts) <= max(self.counts) <= 255:
            raise FileError(f"{self.image.name}: has values past 8 bits, but the other labels are RGB colours")
        palette = np.arange(256) * 0x010101 if self.image.palette is None else pack_colours(self.image.palette.T)
        codes = palette.astype(np.int32).take(self.codes, mode="clip")
        return replace(self, codes=codes, is_colour=True, counts=count_values(codes))

    def in_grey(self) -> "Labels | None":
        """As values, unless it has a colour that is not grey."""
        if not self.is_colour:
            return self
        if any(code % 0x010101 for code in self.counts):
            return None
        counts = {code & 255: count for code, count in self.counts.items()}
        return replace(self, codes=self.codes.astype(np.uint8), is_colour=False, counts=counts)

    def locate(self, code: int) -> str:
        """The start of a message about one pixel with this code."""
        place = np.unravel_index(np.argmax(self.codes == code), self.codes.shape)
        position = ", ".join(f"{axis}={index}" for axis, index in zip("xyz", reversed(place), strict=False))
        kind = "colour" if self.is_colour else "value"
        return f"{self.image.name}: {kind} {show_code(code, self.is_colour)} at {position}"


def _levels(image: Image, levels: int) -> np.ndarray:
    """The rounding takes up a JPEG's noise, and the small tints that it gives to grey."""
    if whole_number("levels", levels) > MOST_LEVELS:
        raise ArgumentError(f"levels={levels} is past the limit of {MOST_LEVELS}")
    pixels, peak = image.measurements(), image.peak
    if len(pixels) not in (1, 3) or (len(pixels) == 3 and np.ptp(pixels, axis=0).max() > peak / levels / 4):
        raise FileError(f"{image.name}: has colours, but labels with levels are grey")
    grey = np.nan_to_num(pixels[0]) if pixels.dtype.kind == "f" else pixels[0]
    if not 0 <= grey.min() <= grey.max() <= peak:
        raise FileError(
            f"{image.name}: has values from {grey.min()} to {grey.max()}, but levels run from 0 to {peak:g}"
        )

    def rounded(values: np.ndarray) -> np.ndarray:
        return (values * (levels / peak) + 0.5).astype(np.uint8)

    codes = rounded(np.arange(peak + 1))[grey] if grey.dtype in (np.uint8, np.uint16) else rounded(grey)
    if 0 < grey.max() <= levels and not codes.any():
        raise FileError(f"{image.name}: has values up to {grey.max()}, which look like classes; leave out --levels")
    return codes * (image.pixels[-1] > 0) if image.has_alpha else codes


def _whole_numbers(values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype.kind != "f":
        return values.astype(np.uint8) if values.dtype == bool else values
    if (fractional := ~(abs(values) < 2**31) | (values != values.round())).any():
        raise FileError(f"{name}: has the value {values[fractional][0]}, but labels are whole numbers")
    return values.astype(np.int32)


def in_one_coding(labels: Sequence[Labels]) -> list[Labels]:
    """Make the codes of several files comparable: values if RGB files hold only greys among others, else colours."""
    greys = [grey for each in labels if (grey := each.in_grey())]
    has_palette = any(each.image.palette is not None for each in labels)
    if any(each.is_colour for each in labels) and (len(greys) < len(labels) or has_palette):
        return [each.in_colour() for each in labels]
    return list(labels) if all(each.is_colour for each in labels) else greys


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


def _summed(counts: Iterable[dict[int, int]]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for each in counts:
        totals.update(each)
    return totals


def total_counts(labels: Sequence[Labels]) -> dict[int, int]:
    return dict(sorted(_summed(each.counts for each in labels).items()))


def _blend_counts(labels: Labels) -> dict[int, int]:
    """For each code, how many of its pixels lie between two neighbours both in place and in colour."""
    codes = labels.codes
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
    return count_values(codes[blended])


def check_edges(labels: Sequence[Labels], unlabelled: Collection[int]) -> None:
    """Refuse values that a brush or a resize made, and the user did not mean as classes."""
    totals = {code: count for code, count in total_counts(labels).items() if code not in unlabelled}
    # Palette indices are not blended, and smoothing grey levels leaves more than a handful.
    if not labels[0].is_colour and (len(totals) <= 4 or all(each.image.palette is not None for each in labels)):
        return
    blends = _summed(map(_blend_counts, labels))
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
