"""Where an image's pixels lie in the world."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from patchsweep.formats import lazy
from patchsweep.formats.geo import Geo
from patchsweep.formats.turns import Turn, axis_codes

# Each unit's length in micrometres, and its name in OME-Zarr.
UNITS = {
    "pm": (1e-6, "picometer"),
    "\u00c5": (1e-4, "angstrom"),
    "nm": (1e-3, "nanometer"),
    "um": (1.0, "micrometer"),
    "mm": (1e3, "millimeter"),
    "cm": (1e4, "centimeter"),
    "inch": (25_400.0, "inch"),
    "m": (1e6, "meter"),
    "km": (1e9, "kilometer"),
}
_SPELLINGS = {unit.casefold(): unit for unit in UNITS} | {name: unit for unit, (_, name) in UNITS.items()}
_SPELLINGS |= dict.fromkeys(("\u03bcm", "\u03bc", "\u00e2\u03bcm", "micron", "micro meter"), "um")
_SPELLINGS |= {"in": "inch", "inche": "inch", "a": "\u00c5", "\u00e5ngstr\u00f6m": "\u00c5", "pixel": "", "px": ""}
_SECONDS = {
    "us": 1e-6,
    "\u03bcs": 1e-6,
    "usec": 1e-6,
    "microsecond": 1e-6,
    "ms": 1e-3,
    "msec": 1e-3,
    "millisecond": 1e-3,
}
_SECONDS |= {"s": 1.0, "sec": 1.0, "second": 1.0, "min": 60.0, "minute": 60.0}
_SECONDS |= {"h": 3600.0, "hr": 3600.0, "hour": 3600.0, "d": 86_400.0, "day": 86_400.0}
_PAPER = ("cm", "inch")  # photographs and scans state a size in these, which says nothing of their subject
_SAME_PLACE = 0.1  # pixels


def _number(value: Any) -> float:
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError):
        return math.nan


def _looked_up(unit: Any, known: Mapping[str, Any]) -> Any:
    """Units are free text in ImageJ, which also writes letters outside ASCII as escapes."""
    text = re.sub(r"\\u([0-9a-fA-F]{4})", lambda found: chr(int(found[1], 16)), str(unit or ""))
    text = unicodedata.normalize("NFKC", text).casefold().strip(" .").replace("metre", "meter")
    return known.get(text, known.get(text.removesuffix("s")))


def length_unit(unit: Any) -> str:
    """The name in `UNITS` for any spelling, "" for pixels, and otherwise the text itself.

    >>> [*map(length_unit, ("Microns", "nanometre", "inches", "pixels", "furlong"))]
    ['um', 'nm', 'inch', '', 'furlong']
    """
    return str(unit or "") if (name := _looked_up(unit, _SPELLINGS)) is None else name


def in_seconds(interval: Any, unit: Any) -> float | None:
    seconds = _number(interval) * (_looked_up(unit, _SECONDS) or 0)
    return seconds if seconds > 0 else None


class Form(NamedTuple):
    """One of a NIfTI file's two affines, from (x, y, z, 1). `code` names the space that it leads to, and 0 none."""

    matrix: np.ndarray
    code: int


@dataclass(frozen=True)
class Grid:
    """An image whose pixel `j` has its centre on that of pixel `first + j * step` of a finer one, of `size`."""

    size: tuple[int, ...]
    step: tuple[float, ...]
    first: tuple[float, ...]

    @classmethod
    def covering(cls, size: Sequence[int], own: Sequence[int]) -> Self:
        """Of the size `own`, with the same edges."""
        step = np.divide(size, own)
        return cls(tuple(size), tuple(step.tolist()), tuple(((step - 1) / 2).tolist()))

    def thinned(self, stride: Sequence[int], first: Sequence[int]) -> Self:
        step, start = np.multiply(self.step, stride), self.first + np.multiply(self.step, first)
        return replace(self, step=tuple(step.tolist()), first=tuple(start.tolist()))

    def turned(self, turn: Turn, own: Sequence[int]) -> Self:
        """For the image of the size `own`, after it and the finer one have both made a turn."""
        last = self.first + np.multiply(self.step, np.subtract(own, 1))
        ends = turn.points(np.array([self.first, last]), [side - 1 for side in self.size])
        return type(self)(turn.sizes(self.size), turn.sizes(self.step), tuple(ends.min(0).tolist()))

    def sampled(self, pixels: Any, own: Sequence[int]) -> Any:
        """A lazy array with the size `own`, from one with the finer image's extent at any size. No value is new."""
        picks = {}
        for axis in range(-len(own), 0):
            centres = (self.first[axis] + 0.5 + np.arange(own[axis]) * self.step[axis]) / self.size[axis]
            picks[axis] = (centres * pixels.shape[axis]).astype(int).clip(0, pixels.shape[axis] - 1)
        return lazy.picked(lazy.as_lazy(pixels), picks)


@dataclass(frozen=True)
class Placement:
    """Its tuples run along z, y and x at any rank. NaN is a size that the file does not give."""

    spacing: tuple[float, ...] = (math.nan,) * 3
    unit: str = ""
    origin: tuple[float, ...] = (0.0,) * 3  # the first pixel's centre, in `unit`
    seconds: float | None = None  # between time points
    geo: Geo | None = None
    forms: tuple[Form, ...] = field(default=(), compare=False)  # NIfTI's sform and qform

    @classmethod
    def of(cls, sizes: Sequence[Any], units: Sequence[Any], origin: Sequence[Any] = (0, 0, 0), **others: Any) -> Self:
        """From a file's own numbers and names. All come to be in x's unit."""
        names = [*map(length_unit, units)]
        factors = np.array(
            [UNITS[name][0] / UNITS[names[-1]][0] if {name, names[-1]} <= {*UNITS} else 1 for name in names]
        )
        spacing = factors * [abs(_number(size)) or math.nan for size in sizes]
        corner = np.nan_to_num([*map(_number, origin)]) * factors
        return cls(tuple(spacing.tolist()), names[-1], tuple(corner.tolist()), **others)

    @property
    def affines(self) -> list[np.ndarray]:
        """The forms that are set. nibabel goes by the first, and ITK mostly by the last."""
        return [form.matrix for form in self.forms if form.code]

    @property
    def axis_codes(self) -> str | None:
        return axis_codes(self.affines[0]) if self.affines else None

    def sizes(self, rank: int) -> tuple[float, ...] | None:
        return None if np.isnan(self.spacing[-rank:]).any() else self.spacing[-rank:]

    def known_sizes(self, rank: int) -> Mapping[str, float]:
        return {axis: size for axis, size in zip("ZYX"[-rank:], self.spacing[-rank:], strict=True) if size > 0}

    def micrometres(self) -> np.ndarray:
        """A pixel's size in its subject."""
        return np.multiply(self.spacing, UNITS[self.unit][0] if self.unit in {*UNITS} - {*_PAPER} else math.nan)

    def described(self, rank: int) -> dict[str, Any]:
        """What is known, as JSON. The transform is GDAL's, in the order a, b, c, d, e, f."""
        said: dict[str, Any] = {"spacing": [*sizes], "unit": self.unit} if (sizes := self.sizes(rank)) else {}
        if self.geo and self.geo.transform is not None:
            said["transform"] = self.geo.transform[:2].ravel().tolist()
        said |= {"crs": self.geo.describe_crs()} if self.geo else {}
        said |= {"affine": self.affines[0].tolist()} if self.affines else {}
        return said | ({"seconds": self.seconds} if self.seconds else {})

    def on_map(self, geo: Geo | None) -> Self:
        if not geo or geo.transform is None:
            return replace(self, geo=geo)
        across, down = (np.hypot(*geo.transform[:2, :2]) * (geo.metres or 1)).tolist()
        return replace(self, spacing=(math.nan, down, across), unit="m" if geo.metres else "", geo=geo)

    def _with_forms(self, into_this: np.ndarray) -> Self:
        return replace(self, forms=tuple(Form(form.matrix @ into_this, form.code) for form in self.forms))

    def turned(self, turn: Turn, size: Sequence[int]) -> Self:
        """For the image of this size after a turn."""
        rank, ends = len(size), [side - 1 for side in turn.sizes(size)]
        corner, *steps = turn.back.points(np.eye(rank + 1, rank, -1), ends)[:, ::-1]
        into_this = np.eye(4)
        into_this[:rank, :rank], into_this[:rank, 3] = np.transpose(steps[::-1] - corner), corner
        return replace(self._with_forms(into_this), spacing=turn.sizes(self.spacing), origin=turn.sizes(self.origin))

    def resampled(self, step: Sequence[float], first: Sequence[float]) -> Self:
        """For a grid whose pixel `j` has its centre on the centre of pixel `first + j * step` of this one."""
        steps, firsts = np.append(np.ones(3 - len(step)), step), np.append(np.zeros(3 - len(first)), first)
        if (steps == 1).all() and not firsts.any():
            return self
        into_this = np.diag([*steps[::-1], 1])
        into_this[:3, 3] = firsts[::-1]
        spacing = np.where(np.isnan(self.spacing) & (not self.unit) & (steps != 1), 1, self.spacing)
        return replace(
            self._with_forms(into_this),
            spacing=tuple((spacing * steps).tolist()),
            origin=tuple((self.origin + np.nan_to_num(spacing, nan=1) * firsts).tolist()),
            geo=self.geo and self.geo.resampled(steps[1:], firsts[1:]),
        )

    def shrunk(self, step: Sequence[float]) -> Self:
        """For a grid with the same corner, whose pixels are so many times larger."""
        return self.resampled(step, [(each - 1) / 2 for each in step])

    def difference(self, other: Self, size: Sequence[int]) -> tuple[str, str] | None:
        """Words for each, if both place an image of this size and do so differently."""
        if self.geo and other.geo and None not in (codes := (self.geo.epsg, other.geo.epsg)) and len({*codes}) > 1:
            return f"the CRS EPSG:{codes[0]}", f"EPSG:{codes[1]}"
        if self.affines and other.affines:
            # ITK writes millimetres whatever it read, and other programs leave the unit out.
            ratio = self.micrometres()[-1] / self.spacing[-1] / (other.micrometres()[-1] / other.spacing[-1])
            scales = (np.diag([factor] * 3 + [1]) for factor in (1, np.nan_to_num(ratio, nan=1)))
            pairs = [(scale @ own, theirs) for scale in scales for own in self.affines for theirs in other.affines]
            return _difference("affine", pairs, size)
        if self.geo and other.geo and self.geo.transform is not None and other.geo.transform is not None:
            return _difference("transform", [(self.geo.transform, other.geo.transform)], size)
        return None


def _difference(name: str, pairs: list[tuple[np.ndarray, np.ndarray]], size: Sequence[int]) -> tuple[str, str] | None:
    """Words for the first pair of matrices, unless some pair puts all the pixels in the same places."""
    for own, theirs in pairs:
        corner = [*[*size[::-1], 1][: len(own) - 1], 1]
        if (abs(own - theirs) @ corner).max() <= _SAME_PLACE * np.linalg.norm(own[:-1, :-1], axis=0).min():
            return None
    shown = [str((matrix[:-1].round(6) + 0).tolist()) for matrix in pairs[0]]
    return f"the {name} {shown[0]}", shown[1]
