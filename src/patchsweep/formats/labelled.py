"""Images with their labels, from paths or arrays: the one way in for training, feeds and scoring."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError, notify
from patchsweep.formats import lazy
from patchsweep.formats.channels import matched_by_name, usable_names
from patchsweep.formats.classes import Classes, Names
from patchsweep.formats.images import Image, is_grey
from patchsweep.formats.intensities import Spread, check_fill, judged_by
from patchsweep.formats.labels import Labels, in_one_coding
from patchsweep.formats.lazy import Array
from patchsweep.formats.pairs import open_pairs, pick_labels
from patchsweep.formats.readers import EVERYTHING
from patchsweep.formats.readers.choice import Choice
from patchsweep.formats.turns import Turn
from patchsweep.geometry import show_shape

MOST_CHANNELS = 1024
_CROPS_MEASURED = 64
_COUNTED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class ValueRange:
    """The type and largest magnitude of pixel values, to notice an image on another scale."""

    dtype: str
    peak: float

    @classmethod
    def of(cls, pixels: Array, dtype: Any = None) -> Self:
        """`dtype` is the file's, where nodata has turned its values into floats."""
        peak = 0.0
        for part in lazy.parts(pixels, pixels.ndim - 1):
            finite = np.isfinite(part) if part.dtype.kind == "f" else True
            peak = max(peak, *(abs(float(extreme(part, initial=0, where=finite))) for extreme in (np.min, np.max)))
        return cls(np.dtype(dtype or pixels.dtype).name, peak)

    def check(self, pixels: Array, dtype: np.dtype, name: str, other: str) -> None:
        """Another type is fine while the values stay on the same scale, as 8-bit values do in a float array."""
        types = np.dtype(self.dtype), dtype
        if dtype.name == self.dtype or all(each.kind == "f" for each in types):
            return
        peak = self.of(pixels).peak
        deeper = all(each.kind != "f" for each in types) and max(peak, self.peak) > min(np.iinfo(t).max for t in types)
        if deeper or (peak and self.peak and not self.peak / 8 <= peak <= self.peak * 4):
            raise FileError(
                f"{name}: has {dtype} values up to {peak:g}, but {other} has {self.dtype} values up to"
                f" {self.peak:g}; convert it to the same bit depth"
            )


def missing(pixels: np.ndarray) -> np.ndarray:
    """Where any channel of (C, *S) pixels is NaN or infinite."""
    return np.asarray(~np.isfinite(pixels).all(0)) if pixels.dtype.kind == "f" else np.zeros(pixels.shape[1:], bool)


def with_channels(pixels: Array, channels: int, name: str, other: str) -> Any:
    """`pixels`, if they have that many channels. Grey that was saved as RGB counts as one."""

    def checked(part: np.ndarray) -> np.ndarray:
        if not (channels == 1 and is_grey(part)):
            hint = "; choose some with --channels" * (len(part) > channels)
            hint += "; a stack is (1, z, y, x), or needs --axes ZYX" * (
                channels == 1 and part.ndim == 3 and len(part) > 4
            )
            raise FileError(f"{name}: has {len(part)} channel(s), but {other} has {channels}{hint}")
        return part[:1]

    return pixels if len(pixels) == channels else lazy.mapped(checked, pixels.ndim - 1, pixels)


def training_bytes(like: Array, pixels: int, labelled: int) -> int:
    """What so many pixels of this image take in training: with their smaller scales, classes and list of labels."""
    return pixels * (len(like) * (like.dtype.itemsize + 2) + 8) + labelled * 16


def _with_like_channels(images: list[Image]) -> list[Image]:
    """Images that name their channels get those of the one that names the fewest, in its order."""
    first = min(filter(usable_names, images), key=lambda image: image.shape[0], default=None)
    return [(first and matched_by_name(image, first.channel_names, first.name)) or image for image in images]


def _dense(pixels: Array) -> Array:
    return np.ascontiguousarray(pixels) if isinstance(pixels, np.ndarray) else pixels


@dataclass(frozen=True)
class LabelledImages:
    """(C, *S) images, and for each the class index of every pixel: int16, and -1 where it is unlabelled.

    Both are lazy if they don't fit in memory, until they are cut down to the labels' surroundings.
    """

    images: Sequence[Any]
    targets: Sequence[Any]
    classes: Classes
    sources: Sequence[Image]  # as they were opened
    are_whole: bool = True  # and not crops

    @classmethod
    def load(
        cls, images: Any, scribbles: Any, masks: Any, ignore: Any = None, names: Names = None,
        levels: int | None = None, stack: bool = False, choice: Choice = EVERYTHING, memory: float = math.inf,
        known: Classes | None = None, adapt: Callable[[Image], Image] | None = None, axis_codes: str | None = None,
    ) -> Self:  # fmt: skip
        """Images that have no label file are left out. Classes that are `known` keep their values and names.

        `adapt` changes each image before its channels are put in the order of the others'. Volumes are turned to
        `axis_codes`, by default the first one's.
        """
        pairs = open_pairs(images, pick_labels(scribbles, masks), "image", stack, choice, names, known=known)
        sources = _with_like_channels([adapt(pair.image) if adapt else pair.image for pair in pairs])
        pairs = [replace(pair, image=image) for pair, image in zip(pairs, sources, strict=True)]
        for image in sources:
            if image.rank != sources[0].rank:
                raise FileError(
                    f"{image.name}: has {image.rank} spatial axes, but {sources[0].name} has {sources[0].rank}"
                )
            if len(image.pixels) > MOST_CHANNELS:
                raise FileError(
                    f"{image.name}: has shape {image.shape}, but at most {MOST_CHANNELS} channels are needed"
                )
        sizes = ((image.measurements(), math.prod(image.shape[1:])) for image in sources)
        if sum(training_bytes(like, size, size * (masks is not None)) for like, size in sizes) <= memory:
            pairs = [pair.loaded() for pair in pairs]
        coded = in_one_coding([Labels.read(each, levels) for pair in pairs for each in pair.labels])
        classes = Classes.find(coded, masks is None, ignore, names)
        classes = classes.named_like(known) if known and names is None else classes
        pixels = [pair.image.measurements() for pair in pairs]
        first = min(range(len(pixels)), key=lambda number: len(pixels[number]))
        dtype, reference = sources[first].measured_type, sources[first].name
        values = ValueRange.of(pixels[first], dtype) if any(each.measured_type != dtype for each in sources) else None
        for number, image in enumerate(sources):
            pixels[number] = with_channels(pixels[number], len(pixels[first]), image.name, reference)
            check_fill(pairs[number].image)
            if values:
                values.check(pixels[number], image.measured_type, image.name, reference)
        parts = (lazy.mapped(classes.indices, each.image.rank, each.codes) for each in coded)
        targets = [pair.assembled(parts, -1) for pair in pairs]
        wanted = axis_codes or next(filter(None, (image.placement.axis_codes for image in sources)), None)
        for number, image in enumerate(sources):
            if turn := Turn.between(image.placement.axis_codes, wanted, image.rank):
                sources[number] = image.turned(turn)
                pixels[number], targets[number] = (_dense(turn.of(each[number])) for each in (pixels, targets))
        return cls(pixels, targets, classes.as_levels(levels) if levels else classes, sources)

    def spread(self, held: Self) -> Spread | None:
        """Of the images' values, with those of the crops that are `held` of large ones."""
        pairs = zip(self.images, self.sources, strict=True)
        each = [Spread.of(judged_by(source) if isinstance(own, lazy.Lazy) else own) for own, source in pairs]
        known = [
            (source, own) for source, own in zip(self.sources, each, strict=True) if own and source.dtype != np.uint8
        ]
        for source, own in known:
            if not (known[0][1].suits(own) or own.suits(known[0][1])):
                notify(
                    f"{source.name}: has values {own}, but {known[0][0].name} has values {known[0][1]}; a model learns"
                    " best from images on one scale"
                )
                break
        crops = [] if held.are_whole else held.images[:: len(held.images) // _CROPS_MEASURED + 1]
        return Spread.joined([*each, *map(Spread.of, crops)])

    @property
    def peak(self) -> float:
        """The images' value for white."""
        return max(image.peak for image in self.sources)

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """The median, if all the files give one."""
        spacings = [image.spacing for image in self.sources]
        return None if None in spacings else tuple(np.median(np.array(spacings), 0).tolist())

    def value_range(self) -> ValueRange:
        widest = max((image.measured_type for image in self.sources), key=lambda dtype: dtype.itemsize)
        return max((ValueRange.of(pixels, widest) for pixels in self.images), key=lambda each: each.peak)

    @property
    def rank(self) -> int:
        return self.targets[0].ndim

    def for_patch(self, patch: Sequence[int]) -> Self:
        """The same, or for a 2D patch the volumes' labelled slices."""
        if len(patch) == self.rank:
            return self
        if len(patch) != 2:
            raise ArgumentError(f"the patch {show_shape(patch)} has {len(patch)} axes, but the images have {self.rank}")
        kept = [(n, z) for n, target in enumerate(self.targets) for z in np.flatnonzero(target.max((1, 2)) >= 0)]
        images, targets = [self.images[n][:, z] for n, z in kept], [self.targets[n][z] for n, z in kept]
        return replace(self, images=images, targets=targets)

    def training_bytes(self) -> int:
        """What the data takes in training, once it is in memory."""
        pairs = zip(self.images, self.targets, strict=True)
        return sum(training_bytes(image, target.size, int(np.count_nonzero(target >= 0))) for image, target in pairs)

    def class_counts(self) -> np.ndarray:
        return sum((count_classes(target, len(self.classes)) for target in self.targets), np.zeros(1, int))


def count_classes(indices: np.ndarray, classes: int) -> np.ndarray:
    """In parts, since `bincount` copies its input to 64 bits."""
    parts = lazy.parts(indices, indices.ndim, _COUNTED_AT_ONCE) if indices.size > _COUNTED_AT_ONCE else [indices]
    return np.sum([np.bincount(part[part >= 0], minlength=classes) for part in parts], 0)
