"""Where an image's values lie, to notice one on another scale, or a fill value that its file does not declare."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import lazy
from patchsweep.formats.images import Image, lies_far
from patchsweep.formats.lazy import Array

_SAMPLED_VALUES = 1 << 15
_PRIMES = (1, 7, 31, 127, 509, 2039, 8191)
_MOST_READ = 1 << 21  # values of a file
_OVERVIEW_SIDE = 512  # a pyramid is judged by a level of about this size
_SHARES = (0.05, 0.5, 0.999)  # of the values, which lie below the low, middle and high one
_GAIN = 3.5  # just under the factor of two more bits; exposures of one kind of sample differ by less
_OFFSET = 0.4  # of the span, by which both ends must move to count as an offset
_FAR_FROM_UNIT = 16  # values up to this may belong with those from 0 to 1
_TYPE_EXTREMES = (-(2**15), 1 - 2**15, -(2**31), 1 - 2**31, 2**31 - 1)
_HUGE = 1e20  # as the extremes of float32 are, and netCDF's fill


def _some_values(pixels: Array) -> np.ndarray:
    """All that are in memory, and a few windows of a large file."""
    return pixels if isinstance(pixels, np.ndarray) else lazy.sample(pixels, _MOST_READ)


def _sample(pixels: Array) -> np.ndarray:
    """Some finite values of (C, *S) pixels, in rising order. A prime step falls in with no row or channel."""
    values = _some_values(pixels)
    step = next((prime for prime in _PRIMES if values.size // prime <= _SAMPLED_VALUES), _PRIMES[-1])
    values = np.sort(values.flat[::step].astype(float))
    return values[np.isfinite(values)]


@dataclass(frozen=True)
class Spread:
    """The least and the most that some images' low, middle and high values are. Zeros, often a margin, don't count."""

    low: tuple[float, float]
    middle: tuple[float, float]
    high: tuple[float, float]

    @classmethod
    def of(cls, pixels: Array) -> Self | None:
        """Of one image, unless it is blank."""
        values = _sample(pixels)
        if not len(values := values[values != 0]) or values[0] == values[-1]:
            return None
        return cls(*((float(value),) * 2 for value in values[np.multiply(_SHARES, len(values)).astype(int)]))

    @classmethod
    def joined(cls, spreads: Iterable["Spread | None"]) -> Self | None:
        ends = [np.transpose([each.low, each.middle, each.high]) for each in spreads if each]
        return cls(*zip(np.min(ends, (0, 1)).tolist(), np.max(ends, (0, 1)).tolist(), strict=True)) if ends else None

    @classmethod
    def guessed(cls, mean: Iterable[float], std: Iterable[float], peak: float) -> Self:
        """Wide bounds from the statistics and the largest magnitude, which every trained model holds."""
        means, stds = np.array([*mean]), np.array([*std])
        low, middle = float((means - 2 * stds).min()), float((means + stds).max())
        low = max(low, float(means.min()) / 16) if means.min() > 0 else low
        return cls((low, float(means.max())), (low, middle), (middle, max(middle, peak)))

    def __str__(self) -> str:
        return f"from about {self.low[0]:.4g} to {self.high[1]:.4g}"

    def suits(self, other: "Spread") -> bool:
        """Whether one image's values may be on this scale. An empty or a crowded field moves only one of its ends."""
        (low, _), (middle, _), (high, _) = other.low, other.middle, other.high
        span = self.high[1] - self.low[0]
        is_brighter = high > _GAIN * max(self.high[1], -self.low[0]) and middle > 2 * abs(self.middle[1])
        is_darker = self.low[0] > 0 and high < self.high[0] / _GAIN and middle < self.low[0] / 2
        is_higher = min(low - self.low[1], high - self.high[1]) > _OFFSET * span
        is_lower = min(self.low[0] - low, self.high[0] - high) > _OFFSET * span
        is_wider = min(self.low[0] - low, high - self.high[1]) > span
        is_scaled_to_one = max(-low, high) <= 1 and max(-self.low[1], self.high[0]) > _FAR_FROM_UNIT
        return not (is_brighter or is_darker or is_higher or is_lower or is_wider or is_scaled_to_one)


def judged_by(image: Image) -> Array:
    """The measurements that stand for an image's."""
    return image.overview(_OVERVIEW_SIDE).measurements()


def _is_usual_fill(value: float, dtype: np.dtype) -> bool:
    """In 16 unsigned bits the largest value is a saturated pixel, and only in other types a marker."""
    is_nines = re.fullmatch(r"-9{2,}(\.9+)?|9{4,}(\.9+)?", f"{value:.7g}")
    is_top = value in (2**15 - 1, 2**16 - 1) and dtype.kind == "f"
    return bool(is_nines) or is_top or value in _TYPE_EXTREMES or _HUGE <= abs(value) < math.inf


def check_fill(image: Image) -> None:
    """Refuse an image with a usual marker of missing data far outside its other values, unless that was declared."""
    if image.is_all_data or image.dtype.itemsize == 1 or image.dtype == np.uint16:
        return
    values = _some_values(judged_by(image))
    ends = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    fills = [end for end in ends if _is_usual_fill(end, image.dtype) and np.count_nonzero(values == end) > 1]
    others = _sample(values) if fills else np.empty(0)
    others = others[~np.isin(others, fills)]
    for fill in fills if len(others) else ():
        low, high = others[0], others[-1]
        if lies_far(fill, low, high):
            raise FileError(
                f"{image.name}: has the value {fill:.9g} among others from {low:.4g} to {high:.4g}; if it marks"
                f" missing pixels, add --nodata {fill:.9g}, and otherwise --nodata none"
            )
