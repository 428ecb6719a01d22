"""The options that choose what to read from a file, and how they apply to an open image."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypedDict

import numpy as np

from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats import lazy
from patchsweep.formats.images import Image


class Reading(TypedDict, total=False):
    """The keywords of `open_image` that choose what to read, and the `orientation` of labels and results."""

    axes: str | None
    channels: str | int | Sequence[int | str] | None
    level: int
    series: int | None
    time: int | None
    nodata: float | str | None
    orientation: str | None


def _checked_nodata(nodata: Any) -> float | str | None:
    if nodata is None or str(nodata).lower() == "none":
        return nodata and "none"
    try:
        return "none" if math.isnan(float(nodata)) else float(nodata)
    except (TypeError, ValueError):
        raise ArgumentError(f"nodata={nodata!r} must be a number, such as -9999, or none") from None


@dataclass(frozen=True)
class Choice:
    """A `Reading`, checked."""

    axes: str | None = None
    channels: Any = None
    level: int = 0
    series: int | None = None
    time: int | None = None
    nodata: Any = None
    orientation: str | None = None

    def __post_init__(self) -> None:
        letters = None if self.axes is None else str(self.axes).upper().replace("S", "C")
        if letters is not None and not (len({*letters}) == len(letters) and {*"YX"} <= {*letters} <= {*"TCZYX"}):
            raise ArgumentError(
                f"axes={self.axes!r} must be Y, X and any of T, C and Z in their stored order, such as ZYX or CYX"
            )
        given = self.channels
        words = [] if given is None else given.split(",") if isinstance(given, str) else np.ravel(given).tolist()
        if given is not None and not (words and all(str(word).strip() for word in words)):
            raise ArgumentError(f"channels={given!r} must list numbers from 0 or names, such as 0,2")
        if self.orientation not in (None, "stored", "upright"):
            raise ArgumentError(f"orientation={self.orientation!r} must be stored or upright")
        channels = tuple(str(word).strip() for word in words) or None
        vars(self).update(axes=letters, channels=channels, nodata=_checked_nodata(self.nodata))
        for name in ("level", "series", "time"):
            if getattr(self, name) is not None:
                vars(self)[name] = whole_number(name, getattr(self, name), 0)

    def given(self) -> dict[str, Any]:
        """What differs from the defaults."""
        values = {each.name: (getattr(self, each.name), each.default) for each in fields(self)}
        return {k: ",".join(v) if k == "channels" else v for k, (v, default) in values.items() if v != default}

    def for_results(self, image: Image) -> Image:
        """The image whose orientation its results take."""
        return replace(image, orientation=1) if self.orientation == "upright" else image

    def applied(self, image: Image) -> Image:
        return with_chosen_channels(with_nodata(image, self.nodata), None if image.chosen else self.channels)


def exact_nodata(nodata: float, dtype: np.dtype) -> float:
    """Programs print the extremes of float32 with too few digits."""
    largest = float(np.finfo(np.float32).max)
    is_extreme = dtype.kind == "f" and math.isclose(abs(nodata), largest, rel_tol=1e-3)
    return math.copysign(largest, nodata) if is_extreme else nodata


def with_nodata(image: Image, nodata: float | str | None) -> Image:
    """With the user's nodata value in place of the file's. Pixels that the file masks stay missing."""
    if nodata is None:
        return image
    image = replace(image, pyramid=tuple(with_nodata(level, nodata) for level in image.pyramid))
    if isinstance(nodata, str):
        return replace(image, nodata=None, is_all_data=True)
    image = replace(image, nodata=exact_nodata(nodata, image.dtype))
    if image.valid is None:
        return image
    both = lazy.mapped(lambda mask, own: (mask != 0) & own, image.rank, image.valid, _where_any_band_has_data(image))
    return replace(image, valid=both)


def _where_any_band_has_data(image: Image) -> Any:
    bands, nodata = slice(-1 if image.has_alpha else None), image.nodata

    def has_data(stored: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.asarray((stored[bands] != nodata).any(0, keepdims=True))

    return lazy.mapped(has_data, image.rank, image.pixels)


def with_channels_at(image: Image, numbers: Sequence[int]) -> Image:
    """Only these channels, in this order. The others still count in which pixels are missing."""
    leaves_some_out = image.nodata is not None and len({*numbers}) < image.shape[0]
    earlier, count = image.chosen or (range(image.shape[0]), image.shape[0])
    return replace(
        image,
        pixels=lazy.picked(image.pixels, {0: np.array(numbers)}),
        valid=_where_any_band_has_data(image) if leaves_some_out and image.valid is None else image.valid,
        has_alpha=False,
        channel_names=tuple(image.channel_names[number] for number in numbers) if image.channel_names else (),
        pyramid=tuple(with_channels_at(level, numbers) for level in image.pyramid),
        chosen=(tuple(earlier[number] for number in numbers), count),
    )


def with_chosen_channels(image: Image, words: Sequence[str] | None) -> Image:
    if words is None:
        return image
    image = image.as_plane()
    count, names = image.shape[0], [name.casefold() for name in image.channel_names]
    numbers = []
    for word in words:
        if re.fullmatch("[0-9]{1,9}", word) and int(word) < count:
            numbers.append(int(word))
        elif names.count(word.casefold()) == 1:
            numbers.append(names.index(word.casefold()))
        else:
            named = f" ({', '.join(image.channel_names)})" * bool(names)
            raise FileError(f"{image.name}: has the channels 0 to {count - 1}{named}, so --channels can't pick {word}")
    return with_channels_at(image, numbers)
