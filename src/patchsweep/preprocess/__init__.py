"""From stored pixels to a network's input: scales, colour, statistics and the channel recipe."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, whole_number
from patchsweep.geometry import Shape, per_axis, round_up
from patchsweep.preprocess.moments import Moments, Row, measured, pooled

Convert = Callable[[np.ndarray], np.ndarray]  # any function of each pixel alone
_CHUNK, _CACHED, _KNOWN_ROWS = 1 << 20, 1 << 16, 64
MOST_SCALES, LARGEST_SCALE = 16, 1024
_YUV = np.array([[0.299, 0.587, 0.114], [-0.14713, -0.28886, 0.436], [0.615, -0.51499, -0.10001]])
# The letters of each colour space's channels, and its matrix from RGB.
COLOURS = {"rgb": ("RGB", np.eye(3)), "yuv": ("YUV", _YUV), "grey": ("Y", _YUV[:1])}


def listed_scales(scales: Any) -> list[Any]:
    return [*scales] if hasattr(scales, "__iter__") and not isinstance(scales, str) else [scales]


def scale_factors(scales: Any, rank: int) -> tuple[Shape, ...]:
    """Each scale, a number or one for each axis, as a tuple."""
    factors = tuple(per_axis("scales", scale, rank) for scale in listed_scales(scales))
    if not 0 < len(factors) <= MOST_SCALES or max(map(max, factors)) > LARGEST_SCALE:
        raise ArgumentError(f"scales={scales!r} must list 1 to {MOST_SCALES} scales of at most {LARGEST_SCALE}")
    return factors


def count_scales(scales: list[Any]) -> int:
    """Check them before the images' rank is known."""
    return len(scale_factors(scales, max(map(np.size, scales), default=1)))


def box_average(pixels: np.ndarray, scale: Shape) -> np.ndarray:
    """Shrink the trailing axes to ceil(size / scale). A partial box averages the pixels that it has.

    >>> box_average(np.array([[1, 3, 8]]), (2,)).tolist()
    [[2.0, 8.0]]
    """
    for axis, step in enumerate(scale, pixels.ndim - len(scale)):
        if step > 1:
            lines = np.moveaxis(pixels, axis, 0)
            sums = lines[::step].astype(np.float32)
            with np.errstate(invalid="ignore", over="ignore"):
                for first in range(1, min(step, len(lines))):
                    sums[: len(lines[first::step])] += lines[first::step]
            sums[:-1] /= step
            sums[-1] /= (len(lines) - 1) % step + 1
            pixels = np.moveaxis(sums, 0, axis)
    return pixels


@functools.cache
def type_peak(dtype: Any) -> float:
    """The value of white: an integer type's largest, and 1 for floats."""
    return float(np.iinfo(dtype).max) if np.dtype(dtype).kind in "ui" else 1.0


class _Rows(tuple[Row, ...]):
    """Rows of floats of one length, which need no parsing again."""


def _parsed(values: Any) -> _Rows:
    try:
        table = np.array(values, float, ndmin=2)
    except (TypeError, ValueError):
        return _Rows()
    return _Rows(map(tuple, table.tolist()) if table.ndim == 2 and table.size else ())


def _rows(name: str, values: Any) -> _Rows:
    rows = values if type(values) is _Rows else _parsed(values)
    flat = sum(rows, ())
    if not flat or not all(map(math.isfinite, flat)) or (name == "std" and min(flat) <= 0):
        kind = "positive" if name == "std" else "finite"
        raise ArgumentError(
            f"{name}={values!r} must be {kind}: one number, one for each channel, or such a row a scale"
        )
    return rows


@dataclass(frozen=True)
class Preprocess:
    """Converts the colour, takes (value - mean) / std, and lays out the channels by a recipe.

    Args:
        mean, std: one number, one for each converted channel, or a row of those for each scale.
        colour: "rgb", "yuv" or "grey" take RGB or grey pixels as values in 0..1. By default they stay as stored.
        recipe: the channels to give, as the colour's letters ("YYUV") or as indices. Letters imply their colour.
        peak: the stored value that becomes 1. With a colour it is by default the largest of the image's integer type.
        fill: NaN and infinities become the mean.

    >>> Preprocess([10], [2])(np.array([[8, 14]])).tolist()
    [[-1.0, 2.0]]
    >>> Preprocess(recipe="YYV")(np.array([[255], [0], [0]], np.uint8)).astype(float).round(3).tolist()
    [[0.299], [0.299], [0.615]]
    """

    mean: Any = 0.0
    std: Any = 1.0
    colour: str | None = None
    recipe: Any = None
    peak: float | None = None
    fill: bool = False

    def __post_init__(self) -> None:
        colour, recipe = self.colour, self.recipe
        colour = colour.lower().replace("gray", "grey") if isinstance(colour, str) else colour
        if colour is not None and colour not in tuple(COLOURS):
            raise ArgumentError(f"colour={self.colour!r} must be one of {', '.join(COLOURS)}")
        if isinstance(recipe, str):
            colour = colour or ("rgb" if set(recipe.upper()) <= set("RGB") else "yuv")
            if not set(recipe.upper()) <= set(letters := COLOURS[colour][0]):
                raise ArgumentError(f"recipe={recipe!r} must be made of the letters {letters}")
            recipe = [*map(letters.index, recipe.upper())]
        if self.peak is not None and not 0 < self.peak < math.inf:
            raise ArgumentError(f"peak={self.peak!r} must be above 0 and finite")
        recipe = None if recipe is None else tuple(whole_number("recipe", index, 0) for index in recipe)
        if recipe == ():
            raise ArgumentError(f"recipe={self.recipe!r} must name at least one channel")
        vars(self).update(mean=_rows("mean", self.mean), std=_rows("std", self.std), colour=colour, recipe=recipe)
        if colour:
            self.channels_from(3)

    @classmethod
    def fit(cls, images: Iterable[Any], scales: Any = (1,), **options: Any) -> Self:
        """Measure each channel at each scale, over the finite values of (C, *S) images, a band at a time.

        `images` may be a generator of lazy arrays. `options` are the other fields. A constant channel gets std 1.
        """
        plain = cls(**options) if options else None
        moments: dict[int, list[list[Moments]]] = defaultdict(list)
        for image in images:
            convert: Convert = np.asarray
            if plain and (plain.colour or plain.peak or (plain.mean, plain.std) != (((0,),), ((1,),))):
                convert = replace(plain, recipe=None, fill=False).with_peak(type_peak(image.dtype))
            factors = scale_factors(scales, len(image.shape) - 1)
            for index in _bands(image.shape, _CHUNK, math.lcm(*next(zip(*factors, strict=True)))):
                band = np.asarray(image[index])
                for number, scale in enumerate(factors):
                    small = box_average(band, scale)
                    for part in _bands(small.shape):
                        moments[number].append(measured(convert(small[part])))
        if not moments or len({*map(len, moments[0])}) > 1:
            raise ArgumentError("statistics need at least one image, and the same channels in all")
        means, stds = zip(*map(pooled, moments.values()), strict=True)
        is_yuv = bool(plain and plain.colour == "yuv")
        options["mean"], options["std"] = _Rows(means), _Rows(map(_usable, means, stds, [is_yuv] * len(stds)))
        return cls(**options)

    def check_scales(self, count: int) -> None:
        for name, rows in (("mean", self.mean), ("std", self.std)):
            if len(rows) not in (1, count):
                raise ArgumentError(f"{name} has values for {len(rows)} scales, but there are {count}")

    def for_scale(self, number: int) -> Self:
        if len(self.mean) == len(self.std) == 1:
            return self
        mean, std = (rows[min(number, len(rows) - 1)] for rows in (self.mean, self.std))
        return replace(self, mean=mean, std=std)

    def with_peak(self, white: float) -> Self:
        """Settle the default peak, which the pixels' type no longer tells once they are averaged or cut."""
        return replace(self, peak=white) if self.colour and not self.peak else self

    def channels_from(self, stored: int) -> int:
        """How many channels come out when so many go in."""
        if self.colour and stored not in (1, 3):
            raise ArgumentError(f"colour={self.colour!r} is for RGB or grey, but the image has {stored} channels")
        count = len(COLOURS[self.colour][0]) if self.colour else stored
        for needed in (len(self.mean[0]), len(self.std[0]), max(max(self.recipe or [0]) + 1, count)):
            if needed not in (1, count):
                has = f"colour={self.colour!r} gives" if self.colour else "the image has"
                raise ArgumentError(f"preprocess is for {needed} channels, but {has} {count}")
        return len(self.recipe) if self.recipe else count

    def without_repeats(self) -> tuple[Self, Shape]:
        """The same with each of the recipe's channels once, and the indices into those that give the whole recipe."""
        if not self.recipe:
            return self, ()
        once, repeats = np.unique(self.recipe, return_inverse=True)
        return replace(self, recipe=once.tolist()), tuple(repeats.tolist())

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """A new float32 array from (C, ...) pixels, by the first scale's statistics."""
        result = np.empty((self.channels_from(len(pixels)), *pixels.shape[1:]), np.float32)
        peak = self.peak or (type_peak(pixels.dtype) if self.colour else 1.0)
        mean, std = _column(self.mean[0], peak, pixels.ndim), _column(self.std[0], peak, pixels.ndim)
        with np.errstate(invalid="ignore", over="ignore"):
            for band in _bands(pixels.shape):
                planes = pixels[band]
                if self.colour and self.colour != "rgb":
                    planes = _mixed(planes, COLOURS[self.colour][1])
                elif self.colour:
                    planes = np.broadcast_to(planes, (3, *planes.shape[1:]))
                values = np.subtract(planes, mean, None if self.recipe else result[band]).astype(np.float32, copy=False)
                values /= std
                if self.fill and pixels.dtype.kind == "f":
                    values[~np.isfinite(values)] = 0
                if self.recipe:
                    result[band] = values[list(self.recipe)]
        return result


def _usable(means: Row, stds: Row, is_yuv: bool) -> Row:
    """A constant channel gets 1. So does the colour of a grey image, whose rounding error must not be blown up."""
    noise = 1e-4 * max(stds) * is_yuv
    return tuple(std if std > (noise or 1e-7 * abs(mean)) else 1.0 for mean, std in zip(means, stds, strict=True))


def _bands(shape: Shape, values: int = _CACHED, unit: int = 1) -> list[Any]:
    """Indices that cut (C, ...) pixels along their first axis, into whole units and about so many values."""
    if len(shape) < 2 or math.prod(shape) <= values:
        return [...]
    rows = round_up(values * shape[1] // math.prod(shape) + 1, unit)
    return [np.s_[:, top : top + rows] for top in range(0, shape[1], rows)]


@functools.lru_cache(_KNOWN_ROWS)
def _column(row: tuple[float, ...], peak: float, axes: int) -> np.ndarray:
    return (np.array(row) * peak).astype(np.float32).reshape(-1, *[1] * (axes - 1))


def _mixed(planes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """A matrix product this small would only wake the BLAS library's threads."""
    weights = matrix.sum(1, keepdims=True) if len(planes) == 1 else matrix
    return np.einsum("ij,j...->i...", weights.astype(np.float32), planes.astype(np.float32, "C", copy=False))
