"""Hold an image to what a model was trained on: its channels, bit depth and pixel size."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import lazy
from patchsweep.formats.images import Image, is_grey
from patchsweep.formats.labelled import ValueRange, with_channels
from patchsweep.formats.lazy import Array
from patchsweep.formats.readers.stored import with_chosen_channels
from patchsweep.preprocess import type_peak

if TYPE_CHECKING:
    from patchsweep.learn.model import Model

_BRIGHTEST_FLOAT = 4.0  # in an image that is taken to run from 0 to 1
_SAME_SIZE = np.array([2.5, 1.4, 1.4])  # along z, y and x; scans of one kind differ most in their slices


def record(images: Sequence[Image]) -> dict[str, Any]:
    """What a model keeps of its training images."""
    found: dict[str, Any] = {}
    sizes = np.array([image.placement.micrometres() for image in images]).T
    if np.isfinite(sizes[1:]).all():
        found["micrometres"] = [[row.min(), row.max()] if np.isfinite(row).all() else None for row in sizes]
    if chosen := images[0].chosen:
        found["channels"] = {"chosen": [*chosen[0]], "of": chosen[1]}
    return found


def stored_channels(model: "Model") -> int:
    return 3 if model.preprocess.colour else len(model.preprocess.mean[0])


def _takes_grey(model: "Model") -> bool:
    """The training images may have been grey, saved as RGB."""
    return bool(model.preprocess.colour) or is_grey(np.array([*model.preprocess.mean, *model.preprocess.std]).T)


def as_trained(model: "Model", image: Image) -> Image:
    """With the channels that were picked in training. Pages that may be channels are, unless only slices suit."""
    picked = model.training.get("channels")
    if picked and not image.chosen and image.as_plane().shape[0] == picked["of"]:
        return with_chosen_channels(image, [*map(str, picked["chosen"])])
    if not image.may_be_channels or len(model.patch) == 3:
        return image
    return image if _takes_grey(model) and image.shape[1] != stored_channels(model) else image.as_plane()


def check_pixel_size(model: "Model", image: Image) -> None:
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


def conformed(model: "Model", image: Image, dtype: np.dtype) -> Array:
    """The image's measurements as the model takes them. `dtype` is that of its file."""
    pixels, preprocess, channels, rank = (
        image.measurements(),
        model.preprocess,
        stored_channels(model),
        len(model.patch),
    )
    if len(pixels) == 1 < channels and not preprocess.colour and _takes_grey(model):
        pixels = lazy.mapped(lambda grey: grey.repeat(channels, 0), image.rank, pixels)
    if image.rank != rank and (rank, image.rank) != (2, 3):
        hint = "; if its channels are slices, add --axes ZYX" * (len(pixels) > 4)
        raise FileError(f"{image.name}: has {image.rank} spatial axes, but the model takes {rank}{hint}")
    if not preprocess.colour or len(pixels) != 1:
        pixels = with_channels(pixels, channels, image.name, "the model")
    if model.value_range:
        model.value_range.check(pixels, dtype, image.name, "the model's training data")
    elif preprocess.colour and not preprocess.peak:
        if (white := image.peak) != type_peak(pixels.dtype):
            pixels = lazy.mapped(lambda part: part / np.float32(white), image.rank, pixels)
        # Wide integers are never pictures that fill their type, and floats may well hold 8-bit values.
        peak = ValueRange.of(pixels).peak if pixels.dtype.itemsize > 2 else 0
        if pixels.dtype.itemsize > 2 and (pixels.dtype.kind != "f" or peak > _BRIGHTEST_FLOAT):
            raise FileError(
                f"{image.name}: has {pixels.dtype} values up to {peak:g}, but the model takes 8 bits, 16 bits or floats"
                " from 0 to 1"
            )
    return pixels
