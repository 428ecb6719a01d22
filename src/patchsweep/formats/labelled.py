"""Images with their labels, from paths or arrays: the one way in for training, feeds and scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats.classes import Classes, Names, unlabelled_codes
from patchsweep.formats.images import is_grey
from patchsweep.formats.labels import Labels, in_one_coding
from patchsweep.formats.pairs import open_pairs, pick_labels
from patchsweep.geometry import show_shape

MOST_CHANNELS = 1024


@dataclass(frozen=True)
class ValueRange:
    """The type and largest magnitude of pixel values, to notice an image on another scale."""

    dtype: str
    peak: float

    @classmethod
    def of(cls, pixels: np.ndarray) -> Self:
        finite = np.isfinite(pixels) if pixels.dtype.kind == "f" else True
        extremes = (float(extreme(pixels, initial=0, where=finite)) for extreme in (np.min, np.max))
        return cls(pixels.dtype.name, max(map(abs, extremes)))

    def check(self, pixels: np.ndarray, name: str, other: str) -> None:
        """Another type is fine while the values stay on the same scale, as 8-bit values do in a float array."""
        types = np.dtype(self.dtype), pixels.dtype
        if pixels.dtype.name == self.dtype or all(each.kind == "f" for each in types):
            return
        peak = self.of(pixels).peak
        deeper = all(each.kind != "f" for each in types) and max(peak, self.peak) > min(np.iinfo(t).max for t in types)
        if deeper or (peak and self.peak and not self.peak / 8 <= peak <= self.peak * 4):
            raise FileError(
                f"{name}: has {pixels.dtype} values up to {peak:g}, but {other} has {self.dtype} values up to"
                f" {self.peak:g}; convert it to the same bit depth"
            )


def missing(pixels: np.ndarray) -> np.ndarray:
    """Where any channel of (C, *S) pixels is NaN or infinite."""
    return np.asarray(~np.isfinite(pixels).all(0)) if pixels.dtype.kind == "f" else np.zeros(pixels.shape[1:], bool)


def with_channels(pixels: np.ndarray, channels: int, name: str, other: str) -> np.ndarray:
    """`pixels`, if they have that many channels. Grey that was saved as RGB counts as one."""
    if len(pixels) != channels and not (channels == 1 and is_grey(pixels)):
        hint = "; a stack is (1, z, y, x), or needs --axes ZYX" * (
            channels == 1 and pixels.ndim == 3 and len(pixels) > 4
        )
        raise FileError(f"{name}: has {len(pixels)} channel(s), but {other} has {channels}{hint}")
    return pixels[:channels]


@dataclass(frozen=True)
class LabelledImages:
    """(C, *S) images, and for each the class index of every pixel: int16, and -1 where it is unlabelled."""

    images: Sequence[np.ndarray]
    targets: Sequence[np.ndarray]
    classes: Classes
    peak: float  # the images' value for white
    spacing: tuple[float, ...] | None = None  # of the volumes' voxels, if all their files give it: the median

    @classmethod
    def load(
        cls, images: Any, scribbles: Any, masks: Any, ignore: Any = None, names: Names = None,
        levels: int | None = None, stack: bool = False, axes: str | None = None,
    ) -> Self:  # fmt: skip
        """Images that have no label file are left out."""
        pairs = open_pairs(images, pick_labels(scribbles, masks), "image", stack, axes)
        opened = [pair.image for pair in pairs]
        for image in opened:
            if image.rank != opened[0].rank:
                raise FileError(
                    f"{image.name}: has {image.rank} spatial axes, but {opened[0].name} has {opened[0].rank}"
                )
            if len(image.pixels) > MOST_CHANNELS:
                raise FileError(
                    f"{image.name}: has shape {image.shape}, but at most {MOST_CHANNELS} channels are needed"
                )
        coded = in_one_coding([Labels.read(each, levels) for pair in pairs for each in pair.labels])
        classes = Classes.find(coded, unlabelled_codes(masks is None, ignore, coded[0].is_colour), names)
        pixels = [image.measurements() for image in opened]
        first = min(range(len(pixels)), key=lambda number: len(pixels[number]))
        values, reference = ValueRange.of(pixels[first]), opened[first].name
        for number, image in enumerate(opened):
            pixels[number] = with_channels(pixels[number], len(pixels[first]), image.name, reference)
            values.check(pixels[number], image.name, reference)
        parts, spacings = (classes.indices(each.codes) for each in coded), [image.spacing for image in opened]
        targets = [pair.assembled(parts, -1) for pair in pairs]
        spacing = None if None in spacings else tuple(np.median(np.array(spacings), 0).tolist())
        classes = classes.as_levels(levels) if levels else classes
        return cls(pixels, targets, classes, max(image.peak for image in opened), spacing)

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
        return replace(self, images=images, targets=targets, spacing=None)

    def class_counts(self) -> np.ndarray:
        return sum((count_classes(target, len(self.classes)) for target in self.targets), np.zeros(1, int))


def count_classes(indices: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(indices[indices >= 0], minlength=classes)
