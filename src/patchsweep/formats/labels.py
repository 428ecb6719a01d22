"""Read label images as codes: the stored value or palette index, or 0xRRGGBB for a colour."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats import lazy
from patchsweep.formats.images import Image, is_grey
from patchsweep.formats.lazy import Array

MOST_CLASSES, MOST_LEVELS = 1000, 255
_CHUNK, _MOST_VALUES, _NO_DATA = 1 << 18, 1 << 17, -(1 << 31)
_ROUNDING = 1e-3  # by which a label that went through floating point may miss its whole number


def pack_colours(rgb: np.ndarray) -> np.ndarray:
    """(3, ...) uint8 -> (...) codes."""
    return rgb[0].astype(np.int32) << 16 | rgb[1].astype(np.int32) << 8 | rgb[2]


def unpack_colours(codes: np.ndarray) -> np.ndarray:
    return np.stack([(codes >> shift).astype(np.uint8) for shift in (16, 8, 0)])


def show_code(code: int, is_colour: bool) -> str:
    return f"#{code:06x}" if is_colour else str(code)


def summed(counts: Iterable[dict[int, int]]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for each in counts:
        totals.update(each)
    return totals


def count_part(values: np.ndarray) -> dict[int, int]:
    if not values.any():
        return {0: values.size} if values.size else {}
    if values.dtype not in (np.uint8, np.uint16):
        return dict(zip(*(each.tolist() for each in np.unique(values, return_counts=True)), strict=True))
    counts = sum(
        np.bincount(part, minlength=256**values.itemsize) for part in lazy.parts(values.reshape(-1), 1, _CHUNK)
    )
    return {value: int(counts[value]) for value in np.flatnonzero(counts).tolist()}  # type: ignore[index]


def count_values(values: Array, name: str) -> dict[int, int]:
    """How often each value occurs, in rising order."""
    totals: Counter[int] = Counter()
    for part in lazy.parts(values, values.ndim):
        totals.update(count_part(part))
        if len(totals) > _MOST_VALUES:
            raise FileError(f"{name}: has over {_MOST_VALUES:,} values or colours, so it is not an image of classes")
    return dict(sorted(totals.items()))


@dataclass(frozen=True)
class Labels:
    image: Image
    codes: Any  # (*S), lazy if the image is
    is_colour: bool
    counts: dict[int, int] = field(repr=False)

    @classmethod
    def read(cls, image: Image, levels: int | None = None) -> Self:
        """Transparent pixels get code 0. With `levels`, a code is round(levels * grey / white)."""
        if levels is not None:
            codes, plain = _levels(image, levels), replace(image, palette=None, bits=None, nodata=None)
            return cls(plain, codes, False, count_values(codes, image.name))
        if image.is_lossy:
            raise FileError(f"{image.name}: JPEG compression invents values, so labels must be PNG or lossless TIFF")
        pixels, rank = _painted(image) if image.has_alpha else image.pixels, image.rank
        if (
            len(pixels) == 3
            and pixels.dtype == np.uint16
            and not any((p % 257).any() for p in lazy.parts(pixels, rank))
        ):
            pixels = lazy.mapped(lambda part: (part // 257).astype(np.uint8), rank, pixels)
        is_colour = len(pixels) == 3 and pixels.dtype == np.uint8
        if not is_colour and len(pixels) > 1 and not all(map(is_grey, lazy.parts(pixels, rank))):
            kind = f"{len(pixels)} channels of {pixels.dtype}"
            hint = "; if those are slices, add --axes ZYX" * (image.rank == 2)
            raise FileError(f"{image.name}: has {kind}, but labels have one channel or are 8-bit RGB{hint}")
        codes = lazy.mapped(pack_colours if is_colour else functools.partial(_whole_numbers, image), rank, pixels)
        if image.valid is not None and not is_colour and not image.has_alpha:
            codes = lazy.mapped(
                lambda own, valid: np.where(valid[0] == 0, np.int32(_NO_DATA), own), rank, codes, image.valid
            )
        return cls(image, codes, is_colour, count_values(codes, image.name))

    @property
    def nodata(self) -> list[int]:
        """The code of the pixels that its file declares to have no data, if it declares any."""
        nodata = self.image.nodata
        is_code = nodata is not None and abs(nodata) < 2**31 and not nodata % 1 and not self.is_colour
        codes = [int(nodata or 0), _NO_DATA] if is_code else [_NO_DATA]
        return [code for code in codes if code in self.counts]

    def _recoded(self, recode: Callable[[np.ndarray], np.ndarray], is_colour: bool) -> "Labels":
        pairs = zip(recode(np.array([*self.counts])).tolist(), self.counts.values(), strict=True)
        counts = dict(sorted(summed({code: count} for code, count in pairs).items()))
        return replace(self, codes=lazy.mapped(recode, self.image.rank, self.codes), is_colour=is_colour, counts=counts)

    def in_colour(self) -> "Labels":
        if self.is_colour:
            return self
        if self.image.palette is None and not 0 <= min(self.counts) <= max(self.counts) <= 255:
            raise FileError(f"{self.image.name}: has values past 8 bits, but the other labels are RGB colours")
        palette = np.arange(256) * 0x010101 if self.image.palette is None else pack_colours(self.image.palette.T)
        return self._recoded(lambda codes: palette.astype(np.int32).take(codes, mode="clip"), True)

    def in_grey(self) -> "Labels | None":
        """As values, unless it has a colour that is not grey."""
        if not self.is_colour:
            return self
        is_coloured = any(code % 0x010101 for code in self.counts)
        return None if is_coloured else self._recoded(lambda codes: codes.astype(np.uint8), False)

    def locate(self, code: int) -> str:
        """The start of a message about one pixel with this code."""
        found = ((block, self.codes[block.index] == code) for block in lazy.blocks(self.codes, self.image.rank))
        block, holds = next((block, holds) for block, holds in found if holds.any())
        place = np.add(np.unravel_index(holds.argmax(), holds.shape), block.start)
        position = ", ".join(f"{axis}={index}" for axis, index in zip("xyz", reversed(place), strict=False))
        kind = "colour" if self.is_colour else "value"
        return f"{self.image.name}: {kind} {show_code(code, self.is_colour)} at {position}"


def _painted(image: Image) -> Any:
    has_black = has_clear = False
    for part in lazy.parts(image.pixels, image.rank):
        has_clear, has_black = has_clear or not part[-1].all(), has_black or not part[:-1, part[-1] > 0].any(0).all()
    if has_black and has_clear:
        raise FileError(f"{image.name}: has black and transparent pixels, which both read as 0; recolour one")
    return lazy.mapped(lambda part: part[:-1] * (part[-1] > 0), image.rank, image.pixels)


def _levels(image: Image, levels: int) -> Any:
    """The rounding takes up a JPEG's noise, and the small tints that it gives to grey."""
    if whole_number("levels", levels) > MOST_LEVELS:
        raise ArgumentError(f"levels={levels} is past the limit of {MOST_LEVELS}")
    peak, extremes = image.peak, []

    def grey_of(stored: np.ndarray) -> np.ndarray:
        pixels = replace(image, pixels=stored, valid=None).measurements()
        if len(pixels) not in (1, 3) or (len(pixels) == 3 and np.ptp(pixels, axis=0).max() > peak / levels / 4):
            raise FileError(f"{image.name}: has colours, but labels with levels are grey")
        return np.nan_to_num(pixels[0]) if pixels.dtype.kind == "f" else pixels[0]

    def rounded(values: np.ndarray) -> np.ndarray:
        return (values * (levels / peak) + 0.5).astype(np.uint8)

    def codes_of(stored: np.ndarray) -> np.ndarray:
        grey = grey_of(stored)
        codes = rounded(np.arange(peak + 1))[grey] if grey.dtype in (np.uint8, np.uint16) else rounded(grey)
        return codes * (stored[-1] > 0) if image.has_alpha else codes

    for grey in map(grey_of, lazy.parts(image.pixels, image.rank)):
        extremes += [grey.min(), grey.max()]
    low, high = min(extremes), max(extremes)
    if not 0 <= low <= high <= peak:
        raise FileError(f"{image.name}: has values from {low} to {high}, but levels run from 0 to {peak:g}")
    if 0 < high <= levels and not rounded(np.array(high)):
        raise FileError(f"{image.name}: has values up to {high}, which look like classes; leave out --levels")
    return lazy.mapped(codes_of, image.rank, image.pixels)


def _whole_numbers(image: Image, stored: np.ndarray) -> np.ndarray:
    if (values := stored[0]).dtype.kind != "f":
        return values.astype(np.uint8) if values.dtype == bool else values
    # A file that stores floats as scaled integers is off by up to half a step.
    tolerance = _ROUNDING + (image.rounding / 2 if image.rounding < 0.5 else 0)
    with np.errstate(invalid="ignore"):
        fractional = ~(abs(values) < 2**31) | (abs(values - values.round()) > tolerance)
    with np.errstate(over="ignore"):
        wrong = fractional if image.nodata is None else fractional & (values != image.nodata) & ~np.isnan(values)
    if wrong.any():
        raise FileError(f"{image.name}: has the value {values[wrong][0]}, but labels are whole numbers")
    return np.where(fractional, _NO_DATA, values.round()).astype(np.int32)


def in_one_coding(labels: Sequence[Labels]) -> list[Labels]:
    """Make the codes of several files comparable: values if RGB files hold only greys among others, else colours."""
    greys = [grey for each in labels if (grey := each.in_grey())]
    has_palette = any(each.image.palette is not None for each in labels)
    if any(each.is_colour for each in labels) and (len(greys) < len(labels) or has_palette):
        return [each.in_colour() for each in labels]
    return list(labels) if all(each.is_colour for each in labels) else greys


def total_counts(labels: Sequence[Labels]) -> dict[int, int]:
    return dict(sorted(summed(each.counts for each in labels).items()))
