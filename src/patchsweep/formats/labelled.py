"""Images with their labels, from paths or arrays: the one way in for training, feeds and scoring."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import files
from patchsweep.formats.classes import Classes, Names, unlabelled_codes
from patchsweep.formats.images import Image, as_image, is_grey
from patchsweep.formats.labels import Labels, in_one_coding

MOST_CHANNELS = 1024


def pick_labels(scribbles: Any, masks: Any) -> Any:
    if (scribbles is None) == (masks is None):
        raise ArgumentError("give either scribbles, where 0 is unlabelled, or masks, where every value is a class")
    return masks if scribbles is None else scribbles


def pair_sources(images: Any, labels: Any, rank: int, what: str = "image") -> list[tuple[Any, Any]]:
    """Pair two paths by stem, or two lists or batches in order. An image with no labels is paired with None."""
    if all(isinstance(each, str | os.PathLike) for each in (images, labels)):
        return list(files.pair(images, labels, what))
    image_list, label_list = _listed(images, rank + 2), _listed(labels, rank + 2)
    if len(image_list) != len(label_list) and np.ndim(label_list[0]) == rank + 1:
        label_list = list(label_list[0])  # a batch of (N, *S) labels
        if len(image_list) == 1 and np.shape(image_list[0]) == np.shape(label_list):
            image_list = list(image_list[0])
    if len(image_list) != len(label_list) or not image_list:
        raise ArgumentError(f"there are {len(image_list)} {what}s but {len(label_list)} label images")
    if all(isinstance(each, str | os.PathLike) for each in (*image_list, *label_list)):
        named = [files.by_stem([*map(Path, paths)]) for paths in (image_list, label_list)]
        if named[0].keys() == named[1].keys():
            return [(image, named[1][key]) for key, image in named[0].items()]
    return list(zip(image_list, label_list, strict=True))


def _listed(sources: Any, batch_axes: int) -> list[Any]:
    if isinstance(sources, str | os.PathLike):
        return list(files.list_images(sources))
    is_many = len(sources.shape) == batch_axes if hasattr(sources, "shape") else isinstance(sources, Iterable)
    return list(sources) if is_many else [sources]


def check_same_size(image: Image, labels: Image) -> None:
    if image.shape[1:] != labels.shape[1:]:
        order = "; arrays are channel first" if labels.shape[1:] == image.shape[:-1] else ""
        raise FileError(
            f"{labels.name}: has {labels.describe_size()}, but {image.name} has {image.describe_size()}{order}"
        )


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
        raise FileError(f"{name}: has {len(pixels)} channel(s), but {other} has {channels}")
    return pixels[:channels]


@dataclass(frozen=True)
class LabelledImages:
    """(C, *S) images, and for each the class index of every pixel: int16, and -1 where it is unlabelled."""

    images: Sequence[np.ndarray]
    targets: Sequence[np.ndarray]
    classes: Classes
    peak: float  # the images' value for white

    @classmethod
    def load(
        cls, images: Any, scribbles: Any, masks: Any, ignore: Any = None, names: Names = None, rank: int = 2,
        levels: int | None = None,
    ) -> Self:  # fmt: skip
        """Images that have no label file are left out."""
        opened, labels = [], []
        for number, (image, label) in enumerate(pair_sources(images, pick_labels(scribbles, masks), rank)):
            if label is not None:
                opened.append(as_image(image, f"image {number}", rank))
                labels.append(as_image(label, f"labels {number}", rank))
                check_same_size(opened[-1], labels[-1])
                if len(opened[-1].shape) != rank + 1 or opened[-1].shape[0] > MOST_CHANNELS:
                    limits = f"{rank} spatial axes and at most {MOST_CHANNELS} channels are needed"
                    raise FileError(f"{opened[-1].name}: has shape {opened[-1].shape}, but {limits}")
        coded = in_one_coding([Labels.read(each, levels) for each in labels])
        classes = Classes.find(coded, unlabelled_codes(masks is None, ignore, coded[0].is_colour), names)
        pixels = [image.measurements() for image in opened]
        first = min(range(len(pixels)), key=lambda number: len(pixels[number]))
        values, reference = ValueRange.of(pixels[first]), opened[first].name
        for number, image in enumerate(opened):
            pixels[number] = with_channels(pixels[number], len(pixels[first]), image.name, reference)
            values.check(pixels[number], image.name, reference)
        targets = [classes.indices(each.codes) for each in coded]
        return cls(pixels, targets, classes.as_levels(levels) if levels else classes, max(each.peak for each in opened))

    def class_counts(self) -> np.ndarray:
        return sum((count_classes(target, len(self.classes)) for target in self.targets), np.zeros(1, int))


def count_classes(indices: np.ndarray, classes: int) -> np.ndarray:
    return np.bincount(indices[indices >= 0], minlength=classes)
