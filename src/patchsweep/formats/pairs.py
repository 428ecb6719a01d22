"""Match images with their labels: files by stem, arrays in order, and a volume's slices by name."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import files
from patchsweep.formats.images import Image
from patchsweep.formats.readers import as_image, holds_a_stack, open_slices, stored_axes
from patchsweep.formats.tiffs import checked_axes


def pick_labels(scribbles: Any, masks: Any) -> Any:
    if (scribbles is None) == (masks is None):
        raise ArgumentError("give either scribbles, where 0 is unlabelled, or masks, where every value is a class")
    return masks if scribbles is None else scribbles


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_folder(source: Any) -> bool:
    return _is_path(source) and Path(source).is_dir()


def _are_one_volume(images: Any, labels: Any) -> bool:
    """Whether one is a folder and the other a volume, which shares its stem with no file in that folder."""
    folder, other = (images, labels) if _is_folder(images) else (labels, images)
    if not _is_folder(folder) or _is_folder(other):
        return False
    if _is_path(other):
        return files.key(Path(other)) not in files.by_stem(files.list_images(folder)) and holds_a_stack(Path(other))
    shape: tuple[int, ...] = getattr(other, "shape", ())
    return len(shape) == 4 or (len(shape) == 3 and shape[0] == len(files.list_images(folder)) > 3)


def pair_sources(images: Any, labels: Any, what: str = "image", stack: bool = False) -> list[tuple[Any, Any]]:
    """Pair two paths by stem, or two lists in order. An image with no labels is paired with None.

    With `stack`, a folder is the slices of one volume.
    """
    stack = stack or _are_one_volume(images, labels)
    if _is_path(images) and _is_path(labels) and not stack:
        return list(files.pair(images, labels, what))
    image_list, label_list = _listed(images, stack), _listed(labels, stack)
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 4 and shape[0] != shape[1] and getattr(labels, "shape", ()) == (shape[0], *shape[2:]):
        return list(zip(images, labels, strict=True))  # (N, C, y, x) with (N, y, x), which no volume fits
    if len(image_list) > 1 == len(label_list) and np.shape(label_list[0])[:-2] == (len(image_list),):
        label_list = list(label_list[0])  # (N, y, x) for a list of N images
    if len(image_list) != len(label_list) or not image_list:
        raise ArgumentError(f"there are {len(image_list)} {what}s but {len(label_list)} label images")
    if all(map(_is_path, (*image_list, *label_list))) and not stack:
        named = [files.by_stem([*map(Path, paths)]) for paths in (image_list, label_list)]
        if named[0].keys() == named[1].keys():
            return [(image, named[1][key]) for key, image in named[0].items()]
    return list(zip(image_list, label_list, strict=True))


def _listed(sources: Any, stack: bool) -> list[Any]:
    if _is_path(sources):
        return [Path(sources)] if stack and _is_folder(sources) else list(files.list_images(sources))
    return list(sources) if isinstance(sources, Iterable) and not hasattr(sources, "shape") else [sources]


def _rank(image: Any, labels: Any) -> int:
    """An array's spatial axes. Labels with three axes are a volume, unless the first could be their colours."""
    shape, labelled = np.shape(image), np.shape(labels)
    is_stack = len(labelled) == 4 or (len(labelled) == 3 and labelled[0] not in (1, 3))
    return 3 if len(shape) == 4 or (len(shape) == 3 and is_stack) else 2


def _label_axes(path: Path, image: Image, axes: str | None) -> str | None:
    """`axes` names a stack of labels too, without its channels."""
    spatial = (checked_axes(axes) or "").replace("C", "")
    return spatial if image.rank == 3 == len(spatial) == len(stored_axes(path)) else None


@dataclass(frozen=True)
class Pair:
    """An image, and its labels: whole, or for some of a volume's slices."""

    image: Image
    labels: list[Image]
    slices: list[int] | None = None

    @classmethod
    def open(cls, image: Any, labels: Any, name: str = "image", number: int = 0, axes: str | None = None) -> Self:
        """From paths, Images or arrays. `name` and `number` are for messages about arrays."""
        is_stack = _is_folder(labels) or (
            _is_path(labels) and len(np.shape(image)) == 3 and holds_a_stack(Path(labels))
        )
        image = as_image(image, f"{name} {number}", 3 if is_stack else _rank(image, labels), axes)
        if _is_folder(labels):
            return cls._by_slice(image, open_slices(Path(labels)), str(labels))
        own_axes = _label_axes(Path(labels), image, axes) if _is_path(labels) and axes else None
        is_plane = len(np.shape(labels)) == 2
        labels = as_image(labels, f"labels {number}", 2 if is_plane else image.rank, own_axes)
        if labels.slice_files and image.slice_files:
            return cls._by_slice(image, [*map(labels.slice, range(labels.shape[1]))], labels.name)
        if image.rank > labels.rank and image.shape[1] == 1:
            return cls._by_slice(image, [labels], labels.name)
        if image.rank != labels.rank:
            image, labels = image.as_plane(), labels.as_plane() if labels.shape[1] == 3 else labels
        check_same_size(image, labels)
        return cls(image, [labels])

    @classmethod
    def _by_slice(cls, image: Image, labels: list[Image], folder: str) -> Self:
        if image.rank != 3:
            raise FileError(f"{image.name}: is a 2D image, but {folder} is read as the slices of a volume")
        numbers, depth = {files.key(path): z for z, path in enumerate(image.slice_files)}, image.shape[1]
        slices: list[Any] = [numbers.get(files.key(Path(each.name))) for each in labels]
        if set(slices) == {None} and len(labels) == depth:
            slices = [*range(depth)]
        elif not numbers:
            raise FileError(
                f"{folder}: has {len(labels)} label images for the {depth} slices of {image.name}; to label only some,"
                " save the labels as one stack, or the image as a folder with the same stems"
            )
        elif None in slices:
            lone = Path(labels[slices.index(None)].name)
            raise FileError(f"{lone}: there is no slice named {files.stem(lone)} in {image.name}")
        for z, each in zip(slices, labels, strict=True):
            check_same_size(image.slice(z), each)
        return cls(image, labels, slices)

    def parts(self) -> list[Image]:
        """The part of the image that each label image covers."""
        return [self.image] if self.slices is None else [*map(self.image.slice, self.slices)]

    def assembled(self, parts: Iterator[np.ndarray], missing: int) -> np.ndarray:
        """One array of the image's size, from the next of `parts` for each label image."""
        own = [next(parts) for _ in self.labels]
        if self.slices is None:
            return own[0]
        whole = np.full(self.image.shape[1:], missing, np.result_type(*{part.dtype for part in own}))
        for z, part in zip(self.slices, own, strict=True):
            whole[z] = part
        return whole


def open_pairs(images: Any, labels: Any, what: str, stack: bool, axes: str | None) -> list[Pair]:
    """Images that have no label file are left out."""
    numbered = enumerate(pair_sources(images, labels, what, stack))
    return [Pair.open(image, label, what, number, axes) for number, (image, label) in numbered if label is not None]


def check_same_size(image: Image, labels: Image) -> None:
    if image.shape[1:] != labels.shape[1:]:
        order = "; arrays are channel first" if labels.shape[1:] == image.shape[:-1] else ""
        if image.rank != labels.rank and image.shape[-2:] == labels.shape[-2:]:
            order = "; a volume's labels have all of its slices, or are a folder with some of them"
            order = "; if both are stacks, add --axes ZYX" if labels.shape[1:] == image.shape else order
        raise FileError(
            f"{labels.name}: has {labels.describe_size()}, but {image.name} has {image.describe_size()}{order}"
        )
