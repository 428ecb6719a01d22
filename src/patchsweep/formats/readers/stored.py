"""Arrays as files store them, and how one becomes a channel-first image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from patchsweep.errors import FileError
from patchsweep.formats import lazy
from patchsweep.formats.images import FileAxes, Image
from patchsweep.formats.lazy import Lazy
from patchsweep.formats.turns import Turn
from patchsweep.geometry import Shape, show_shape

DEPTHS = "ZIQ"  # tifffile's letters for slices, for a run of pages, and for an axis of a plain saved array
_FEW_CHANNELS = 4
_MANY_CHANNELS = 64  # a last axis up to this, and a quarter of the other two, is as likely channels as x


@dataclass(frozen=True)
class Stored:
    """One level of one series. `facts` are its images' fields, and `valid` a mask of y and x."""

    pixels: Lazy
    axes: str  # T, C or S, Z, Y and X; one of DEPTHS for pages that are probably slices; "?" for an axis with no name
    facts: dict[str, Any] = field(default_factory=dict)
    valid: Lazy | None = None
    is_named: bool = True  # the file states its axes, and they are not guessed from their sizes

    def long_axes(self) -> list[int]:
        """Those longer than 1, with y and x."""
        return [n for n, axis in enumerate(self.axes) if self.pixels.shape[n] > 1 or axis in "YX"]

    @property
    def letters(self) -> str:
        return "".join(self.axes[n] for n in self.long_axes())

    @property
    def shape(self) -> Shape:
        return tuple(self.pixels.shape[n] for n in self.long_axes())

    @property
    def stated(self) -> str:
        """As `FileAxes.stated`."""
        return self.letters if self.is_named else "?" * len(self.letters)

    def places(self, path: Path, given: str | None) -> dict[str, int]:
        """The stored axis for each of T, C, Z, Y and X that it has."""
        long, stored, shape = self.long_axes(), self.letters, self.shape
        if given and len(given) == self.pixels.ndim != len(long) and "?" in self.axes:
            return {letter: n for n, letter in enumerate(given)}
        found = given or re.sub(f"[{DEPTHS}]", "Z", stored.replace("S", "C"))
        if len(found) != len(long):
            raise FileError(f"{path}: has the axes {show_shape(shape)} ({stored}), which --axes {given} does not fit")
        may_end_in_channels = not self.is_named and shape[-1] <= min(_MANY_CHANNELS, min(shape[-3:-1]) // 4)
        is_unclear = not given and found == "ZYX" and may_end_in_channels
        if is_unclear or len({*found}) < len(found) or not {*"YX"} <= {*found} <= {*"TCZYX"}:
            example = "ZYX, CYX or TYX" if len(found) < 4 else "CZYX, ZCYX or TCYX"
            example = f"{'ZYXC'[-len(found) :]}, {example}" if may_end_in_channels else example
            raise FileError(
                f"{path}: has the axes {show_shape(shape)} ({stored}), whose meaning is ambiguous;"
                f" name them with --axes, such as {example}"
            )
        return dict(zip(found, long, strict=True))

    def image(self, name: str, places: dict[str, int], time: int, is_guess: bool, **facts: Any) -> Image:
        order = [places.get("C"), *(places[axis] for axis in "ZYX" if axis in places)]
        pixels = lazy.arranged(self.pixels, order, {places["T"]: time} if "T" in places else {})
        valid = None if self.valid is None or "Z" in places else lazy.arranged(self.valid, (None, 0, 1))
        long = self.long_axes()
        read_as = "".join(letter for letter, axis in places.items() if axis in long)
        facts |= self.facts | {"time": time, "may_be_channels": is_guess and self.letters == "QYX"}
        if len(facts.get("channel_names", ())) != len(pixels):
            facts["channel_names"] = ()
        if len(pixels) not in (2, 4) or "C" not in places or self.axes[places["C"]] not in "SC":
            facts["has_alpha"] = False
        axes = FileAxes(self.stated, read_as, self.shape, is_guess and not self.is_named)
        image = Image(pixels, name, valid=valid, file_axes=axes, **facts)
        if len(pixels) > 1 + image.has_alpha:  # indices have one channel
            image = replace(image, is_palette_a_lut=True)
        return image.turned(Turn.upright(image.orientation, image.rank))


def unnamed_axes(shape: Sequence[int]) -> str:
    """For a bare array. Arrays are channel first, so a short first axis is channels, and failing that a short last."""
    is_short = [size <= _FEW_CHANNELS for size in shape]
    spatial = {2: "YX", 3: "ZYX"}.get(len(shape) - 1)
    if spatial and is_short[0] and not any(is_short[1:]):
        return "C" + spatial
    if spatial and shape[-1] in (1, 3, 4) and not any(is_short[:-1]):
        return spatial + "C"
    return "?" * (len(shape) - 2) + "YX"[: len(shape)]
