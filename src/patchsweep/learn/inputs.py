"""Hold an image to what a model was trained on: its axes, channels, orientation, scale of values and pixel size."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import files, lazy
from patchsweep.formats.channels import matched_by_name, usable_names
from patchsweep.formats.images import Image, is_grey
from patchsweep.formats.intensities import Spread, check_fill, judged_by
from patchsweep.formats.labelled import ValueRange, with_channels
from patchsweep.formats.lazy import Array
from patchsweep.formats.readers import stored_axes
from patchsweep.formats.readers.choice import Choice, with_channels_at, with_nodata
from patchsweep.formats.turns import Turn
from patchsweep.preprocess import type_peak

if TYPE_CHECKING:
    from patchsweep.learn.model import Model

BRIGHTEST_FLOAT = 4.0  # in an image that is taken to run from 0 to 1
_SAME_SIZE = np.array([2.5, 1.4, 1.4])  # along z, y and x; scans of one kind differ most in their slices
READING_RULES = ("channel_names", "axes", "nodata", "axis_codes")  # the entries of `record` that change an answer


class Allowed(TypedDict, total=False):
    """The keywords that accept an image which differs from the training images."""

    any_pixel_size: bool
    any_values: bool


@dataclass(frozen=True)
class Prepared:
    """An image's values as the model takes them, and the turn that they made for it. Answers make it back."""

    pixels: Array
    turn: Turn


def record(images: Sequence[Image], choice: Choice, spread: Spread | None) -> dict[str, Any]:
    """What a model keeps of its training images, and of the options that they were read with."""
    found: dict[str, Any] = {}
    sizes = np.array([image.placement.micrometres() for image in images]).T
    if np.isfinite(sizes[1:]).all():
        found["micrometres"] = [[row.min(), row.max()] if np.isfinite(row).all() else None for row in sizes]
    if chosen := images[0].chosen:
        found["channels"] = {"chosen": [*chosen[0]], "of": chosen[1]}
    names = [*filter(None, map(usable_names, images))]
    if len({tuple(map(str.casefold, each)) for each in names}) == 1:
        found["channel_names"] = [*names[0]]
    if choice.axes and (stated := sorted({image.file_axes.stated for image in images if image.file_axes})):
        found["axes"] = {"stated": stated, "read_as": choice.axes}
    if choice.nodata is not None:
        found["nodata"] = choice.nodata
    if codes := next(filter(None, (image.placement.axis_codes for image in images)), None):
        found["axis_codes"] = codes
    return found | ({"spread": {name: [*ends] for name, ends in asdict(spread).items()}} if spread else {})


def reading_rules(model: "Model") -> dict[str, Any]:
    return {name: model.training[name] for name in READING_RULES if name in model.training}


def stored_channels(model: "Model") -> int:
    return 3 if model.preprocess.colour else len(model.preprocess.mean[0])


def _takes_grey(model: "Model") -> bool:
    """The training images may have been grey, saved as RGB."""
    return bool(model.preprocess.colour) or is_grey(np.array([*model.preprocess.mean, *model.preprocess.std]).T)


def with_trained_axes(model: "Model", source: Any, choice: Choice) -> Choice:
    """With the `axes` that were given in training, if this file states its own as the training files did."""
    axes, picked = model.training.get("axes"), model.training.get("channels")
    if choice.axes or not axes or not isinstance(source, str | os.PathLike) or files.is_folder(Path(source)):
        return choice
    own = stored_axes(Path(source))
    if own.stated not in axes["stated"] or len(own.shape) != len(axes["read_as"]):
        return choice
    channels = dict(zip(axes["read_as"], own.shape, strict=True)).get("C")
    suits = channels in (None, picked["of"] if picked else stored_channels(model))
    return replace(choice, axes=axes["read_as"]) if suits else choice


def with_trained_channels(model: "Model", image: Image) -> Image:
    """By name where both sides have names, and otherwise those at the places that were picked in training."""
    picked = model.training.get("channels")
    if matched := matched_by_name(image, model.training.get("channel_names", ()), "the model"):
        return matched
    if picked and not image.chosen and image.as_plane().shape[0] == picked["of"]:
        return with_channels_at(image.as_plane(), picked["chosen"])
    return image


def as_trained(model: "Model", image: Image) -> Image:
    """With the channels and the nodata value of training. Pages that may be channels are, unless only slices suit."""
    if not image.is_all_data and image.nodata is None:
        image = with_nodata(image, model.training.get("nodata"))
    image = with_trained_channels(model, image)
    if not image.may_be_channels or len(model.patch) == 3:
        return image
    return image if _takes_grey(model) and image.shape[1] != stored_channels(model) else image.as_plane()


def _check_pixel_size(model: "Model", image: Image) -> None:
    if not (known := model.training.get("micrometres")):
        return
    rank = len(model.patch)
    low, high = np.array([each or [np.nan] * 2 for each in known[-rank:]], float).T

    def suits(level: Image) -> bool:
        own = level.placement.micrometres()[-rank:]
        return not ((own * _SAME_SIZE[-rank:] < low) | (own > high * _SAME_SIZE[-rank:])).any()

    if not suits(image):
        own, trained = (
            "x".join(f"{size:.3g}" for size in each) for each in (image.placement.micrometres()[-rank:], high)
        )
        level = next((f"--level {each.level} matches" for each in image.pyramid if suits(each)), "resample it")
        raise FileError(
            f"{image.name}: has a pixel size of {own} um, but the model was trained on {trained} um; {level}, or go on"
            " with --any-pixel-size"
        )


def _trained_spread(model: "Model", values: ValueRange) -> Spread:
    if stored := model.training.get("spread"):
        return Spread(**{name: tuple(ends) for name, ends in stored.items()})
    own, brightness = model.preprocess, slice(1 if model.preprocess.colour == "yuv" else None)
    mean, std = (np.multiply(rows[0][brightness], own.peak or 1) for rows in (own.mean, own.std))
    return Spread.guessed(mean, std, values.peak)


def _check_values(model: "Model", image: Image, pixels: Array) -> None:
    """Eight bits have only one scale, so that a dark or a blank picture is just that."""
    if not model.value_range or model.value_range.dtype == image.measured_type.name == "uint8":
        return
    trained, own = _trained_spread(model, model.value_range), Spread.of(judged_by(image) if image.pyramid else pixels)
    if own and not trained.suits(own):
        raise FileError(
            f"{image.name}: has values {own}, but the model was trained on values {trained}; bring it to that scale or"
            " bit depth, or go on with --any-values"
        )


def conformed(model: "Model", image: Image, dtype: np.dtype, any_values: bool = False) -> Array:
    """The image's measurements as the model takes them. `dtype` is that of its file."""
    pixels, preprocess = image.measurements(), model.preprocess
    channels, rank = stored_channels(model), len(model.patch)
    if len(pixels) == 1 < channels and not preprocess.colour and _takes_grey(model):
        pixels = lazy.mapped(lambda grey: grey.repeat(channels, 0), image.rank, pixels)
    if image.rank != rank and (rank, image.rank) != (2, 3):
        hint = "; if its channels are slices, add --axes ZYX" * (len(pixels) > 2)
        raise FileError(f"{image.name}: has {image.rank} spatial axes, but the model takes {rank}{hint}")
    if (
        (axes := image.file_axes)
        and len(pixels) == 1 < channels
        and not preprocess.colour
        and (axes.read_as[:1], axes.shape[0]) == ("T", channels)
    ):
        raise FileError(
            f"{image.name}: has 1 channel, but the model has {channels}; if its time points are those channels, add"
            f" --axes C{axes.read_as[1:]}"
        )
    if not preprocess.colour or len(pixels) != 1:
        pixels = with_channels(pixels, channels, image.name, "the model")
    if model.value_range and not any_values:
        model.value_range.check(pixels, dtype, image.name, "the model's training data")
    elif not model.value_range and preprocess.colour and not preprocess.peak:
        if (white := image.peak) != type_peak(pixels.dtype):
            pixels = lazy.mapped(lambda part: part / np.float32(white), image.rank, pixels)
        # Wide integers are never pictures that fill their type, and floats may well hold 8-bit values.
        peak = ValueRange.of(pixels).peak if pixels.dtype.itemsize > 2 else 0
        if pixels.dtype.itemsize > 2 and (pixels.dtype.kind != "f" or peak > BRIGHTEST_FLOAT) and not any_values:
            raise FileError(
                f"{image.name}: has {pixels.dtype} values up to {peak:g}, but the model takes 8 bits, 16 bits or floats"
                " from 0 to 1"
            )
    return pixels


def prepared(model: "Model", image: Image, any_pixel_size: bool = False, any_values: bool = False) -> Prepared:
    """Check an image that is `as_trained`, and turn it to the training volumes' anatomical orientation."""
    turn = Turn.between(image.placement.axis_codes, model.training.get("axis_codes"), image.rank)
    if not any_pixel_size:
        _check_pixel_size(model, image.turned(turn))
    check_fill(image)
    pixels = conformed(model, image, image.measured_type, any_values)
    if not any_values:
        _check_values(model, image, pixels)
    return Prepared(turn.of(pixels), turn)
