"""Arrays as files store them, and how one becomes a channel-first image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats import lazy
from patchsweep.formats.images import Image
from patchsweep.formats.lazy import Lazy
from patchsweep.geometry import show_shape

DEPTHS = "ZIQ"  # tifffile's letters for slices, for a run of pages, and for an axis of a plain saved array
TRANSPOSING = (5, 6, 7, 8)  # of the EXIF orientations
_FEW_CHANNELS = 4


class Reading(TypedDict, total=False):
    """The keywords of `open_image` that choose what to read."""

    axes: str | None
    channels: str | int | Sequence[int | str] | None
    level: int
    series: int | None
    time: int | None


@dataclass(frozen=True)
class Choice:
    """A `Reading`, checked."""

    axes: str | None = None
    channels: Any = None
    level: int = 0
    series: int | None = None
    time: int | None = None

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
        vars(self).update(axes=letters, channels=tuple(str(word).strip() for word in words) or None)
        for name in ("level", "series", "time"):
            if getattr(self, name) is not None:
                vars(self)[name] = whole_number(name, getattr(self, name), 0)

    def given(self) -> dict[str, Any]:
        """What differs from the defaults."""
        values = {each.name: (getattr(self, each.name), each.default) for each in fields(self)}
        return {k: ",".join(v) if k == "channels" else v for k, (v, default) in values.items() if v != default}


@dataclass(frozen=True)
class Stored:
    """One level of one series. `facts` are its images' fields, and `valid` a mask of y and x."""

    pixels: Lazy
    axes: str  # T, C or S, Z, Y and X; one of DEPTHS for pages that are probably slices; "?" for an axis with no name
    facts: dict[str, Any] = field(default_factory=dict)
    valid: Lazy | None = None

    def long_axes(self) -> list[int]:
        """Those longer than 1, with y and x."""
        return [n for n, axis in enumerate(self.axes) if self.pixels.shape[n] > 1 or axis in "YX"]

    @property
    def letters(self) -> str:
        return "".join(self.axes[n] for n in self.long_axes())

    def places(self, path: Path, given: str | None) -> dict[str, int]:
        """The stored axis for each of T, C, Z, Y and X that it has."""
        long, stored = self.long_axes(), self.letters
        shape = [self.pixels.shape[n] for n in long]
        if given and len(given) == self.pixels.ndim != len(long) and "?" in self.axes:
            return {letter: n for n, letter in enumerate(given)}
        found = given or re.sub(f"[{DEPTHS}]", "Z", stored.replace("S", "C"))
        if len(found) != len(long):
            raise FileError(f"{path}: has the axes {show_shape(shape)} ({stored}), which --axes {given} does not fit")
        if len({*found}) < len(found) or not {*"YX"} <= {*found} <= {*"TCZYX"}:
            example = "ZYX, CYX or TYX" if len(found) < 4 else "CZYX, ZCYX or TCYX"
            raise FileError(
                f"{path}: has the axes {show_shape(shape)} ({stored}), whose meaning is ambiguous;"
                f" name them with --axes, such as {example}"
            )
        return dict(zip(found, long, strict=True))

    def image(self, name: str, places: dict[str, int], time: int, is_guess: bool, **facts: Any) -> Image:
        order = [places.get("C"), *(places[axis] for axis in "ZYX" if axis in places)]
        pixels = lazy.arranged(self.pixels, order, {places["T"]: time} if "T" in places else {})
        valid = None if self.valid is None or "Z" in places else lazy.arranged(self.valid, (None, 0, 1))
        facts |= self.facts | {"time": time, "may_be_channels": is_guess and self.letters == "QYX"}
        if len(facts.get("channel_names", ())) != len(pixels):
            facts["channel_names"] = ()
        if len(pixels) not in (2, 4):
            facts["has_alpha"] = False
        return _upright(Image(pixels, name, valid=valid, **facts))


def unnamed_axes(shape: Sequence[int]) -> str:
    """For a bare array. Arrays are channel first, so a short first axis is channels, and failing that a short last."""
    is_short = [size <= _FEW_CHANNELS for size in shape]
    spatial = {2: "YX", 3: "ZYX"}.get(len(shape) - 1)
    if spatial and is_short[0] and not any(is_short[1:]):
        return "C" + spatial
    if spatial and shape[-1] in (1, 3, 4) and not any(is_short[:-1]):
        return spatial + "C"
    return "?" * (len(shape) - 2) + "YX"[: len(shape)]


def _upright(image: Image) -> Image:
    turn, last = image.orientation, image.rank
    if turn in TRANSPOSING:
        order = (*range(last - 1), last, last - 1)
        image = image.with_pixels(lambda each: lazy.arranged(each, order), placement=image.placement.transposed())
    flipped = [axis for axis, turns in ((-2, (3, 4, 7, 8)), (-1, (2, 3, 6, 7))) if turn in turns]
    picks = {axis: range(image.shape[axis])[::-1] for axis in flipped}
    return image.with_pixels(lambda each: lazy.picked(each, picks)) if picks else image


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
    return replace(
        image,
        pixels=lazy.picked(image.pixels, {0: np.array(numbers)}),
        has_alpha=False,
        channel_names=tuple(image.channel_names[number] for number in numbers) if names else (),
        pyramid=tuple(with_chosen_channels(level, words) for level in image.pyramid),
        chosen=(tuple(numbers), count),
    )
