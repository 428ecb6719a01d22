"""Match images with their labels: files by stem, arrays in order, time points in turn and a volume's slices by name."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from patchsweep.errors import ArgumentError, FileError, notify, some_of
from patchsweep.formats import files, lazy, numbering
from patchsweep.formats.alignment import label_axes, on_grid_of
from patchsweep.formats.classes import Classes, Names, parse_names
from patchsweep.formats.geojson import Annotations, class_values, for_training
from patchsweep.formats.images import Image
from patchsweep.formats.labels import unpack_colours
from patchsweep.formats.lazy import Array
from patchsweep.formats.names import plain
from patchsweep.formats.readers import as_images, holds_a_stack, open_slices
from patchsweep.formats.readers.choice import Choice


def pick_labels(scribbles: Any, masks: Any) -> Any:
    if (scribbles is None) == (masks is None):
        raise ArgumentError("give either scribbles, where 0 is unlabelled, or masks, where every value is a class")
    return masks if scribbles is None else scribbles


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _is_folder(source: Any) -> bool:
    return _is_path(source) and files.is_folder(Path(source))


def _shape(source: Any) -> tuple[int, ...]:
    return tuple(source.shape) if hasattr(source, "shape") else np.shape(source)


def _are_one_volume(images: Any, labels: Any) -> bool:
    """Whether one is a folder and the other a volume, which shares its stem with no file in that folder."""
    folder, other = (images, labels) if _is_folder(images) else (labels, images)
    if not _is_folder(folder) or _is_folder(other):
        return False
    listed = files.list_images(folder) if folder is images else files.list_labels(folder, folder)
    if _is_path(other):
        return files.key(Path(other)) not in files.by_stem(listed) and holds_a_stack(Path(other))
    shape: tuple[int, ...] = getattr(other, "shape", ())
    return len(shape) == 4 or (len(shape) == 3 and shape[0] == len(listed) > 3)


def pair_sources(images: Any, labels: Any, what: str = "image", stack: bool = False) -> list[tuple[Any, Any]]:
    """Pair two paths by stem, or two lists in order. An image with no labels is paired with None.

    With `stack`, a folder is the slices of one volume.
    """
    stack = stack or _are_one_volume(images, labels)
    if _is_path(images) and _is_path(labels) and not stack:
        return list(files.pair(images, labels, what))
    image_list = _listed(images, stack)
    label_list: list[Any] = (
        files.list_labels(labels, labels) if _is_folder(labels) and not stack else _listed(labels, stack)
    )
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 4 and shape[0] != shape[1] and getattr(labels, "shape", ()) == (shape[0], *shape[2:]):
        return list(zip(images, labels, strict=True))  # (N, C, y, x) with (N, y, x), which no volume fits
    if len(image_list) > 1 == len(label_list) and _shape(label_list[0])[:-2] == (len(image_list),):
        label_list = list(label_list[0])  # (N, y, x) for a list of N images
    if len(image_list) != len(label_list) or not image_list:
        raise ArgumentError(f"there are {len(image_list)} {what}s but {len(label_list)} label images")
    if all(map(_is_path, (*image_list, *label_list))) and not stack:
        named = [files.by_stem([*map(Path, paths)]) for paths in (image_list, label_list)]
        if named[0].keys() == named[1].keys():
            return [(image, named[1][key]) for key, image in named[0].items()]
        for (key, image), (other, own) in zip(*(each.items() for each in named), strict=True):
            if other != key and other in named[0]:
                raise FileError(f"{own}: is listed for {image}, but has the stem of {named[0][other]}")
    return list(zip(image_list, label_list, strict=True))


def _listed(sources: Any, stack: bool) -> list[Any]:
    if _is_path(sources):
        return [Path(sources)] if stack and _is_folder(sources) else list(files.list_images(sources))
    return list(sources) if isinstance(sources, Iterable) and not hasattr(sources, "shape") else [sources]


def _rank(image: Any, labels: Any) -> int:
    """An array's spatial axes. Labels with three axes are a volume, unless the first could be their colours."""
    shape, labelled = _shape(image), _shape(labels)
    if _is_folder(labels) or (_is_path(labels) and len(shape) == 3 and holds_a_stack(Path(labels))):
        return 3
    is_stack = len(labelled) == 4 or (len(labelled) == 3 and labelled[0] not in (1, 3))
    return 3 if len(shape) == 4 or (len(shape) == 3 and is_stack) else 2


def labels_for(images: list[Image], labels: Any, name: str, choice: Choice) -> list[Image]:
    """The label image of each of a file's images. One that was picked from several may have labels of its own."""
    first = images[0]
    axes = label_axes(Path(labels), first, choice.axes) if _is_path(labels) else None
    found = as_images(labels, name, 2 if len(_shape(labels)) == 2 else first.rank, Choice(axes))
    for option in ("series", "time"):
        if getattr(choice, option) is not None and len({getattr(each, option) for each in found}) > 1:
            found = [each for each in found if getattr(each, option) == getattr(choice, option)]
    if len(found) != len(images):
        counts = f"{len(found)} time point(s) or series, but {first.name.partition(', ')[0]} has {len(images)}"
        remedy = "choose one with --time or --series"
        if first.file_axes and "T" in (axes := first.file_axes.read_as) and "C" not in axes:
            remedy += f", or add --axes {axes.replace('T', 'C')} if they are channels"
        raise FileError(f"{labels if _is_path(labels) else name}: has {counts}; {remedy}")
    return found


@dataclass(frozen=True)
class Pair:
    """An image, and its labels: whole, or for some of a volume's slices."""

    image: Image
    labels: list[Image]
    slices: list[int] | None = None

    @classmethod
    def each(cls, images: list[Image], labels: Any, name: str, choice: Choice) -> list[Self]:
        """For the images of one file, from a path, an Image or an array. `name` is for messages about an array."""
        if _is_folder(labels):
            return [cls._by_slice(image, open_slices(Path(labels)), str(labels), choice) for image in images]
        found = labels_for(images, labels, name, choice)
        return [cls._of(image, own, choice) for image, own in zip(images, found, strict=True)]

    @classmethod
    def _of(cls, image: Image, labels: Image, choice: Choice) -> Self:
        if labels.slice_files and image.slice_files:
            return cls._by_slice(image, [*map(labels.slice, range(labels.shape[1]))], labels.name, choice)
        if image.rank > labels.rank and image.shape[1] == 1:
            return cls._by_slice(image, [labels], labels.name, choice)
        if image.rank != labels.rank:
            image, labels = image.as_plane(), labels.as_plane() if labels.shape[1] == 3 else labels
        return cls(image, [on_grid_of(image, labels, choice)])

    @classmethod
    def _by_slice(cls, image: Image, labels: list[Image], folder: str, choice: Choice) -> Self:
        if image.rank != 3:
            raise FileError(f"{image.name}: is a 2D image, but {folder} is read as the slices of a volume")
        numbers, depth = {files.key(path): z for z, path in enumerate(image.slice_files)}, image.shape[1]
        paths = [Path(each.name) for each in labels]
        slices: list[Any] = [numbers.get(files.key(path)) for path in paths]
        if set(slices) == {None} and len(labels) == depth:
            numbering.check_same_order(image.slice_files, paths) if numbers else numbering.tell_gaps(folder, paths)
            slices = [*range(depth)]
        elif not numbers:
            raise FileError(
                f"{folder}: has {len(labels)} label images for the {depth} slices of {image.name}; to label only some,"
                " save the labels as one stack, or the image as a folder with the same stems"
            )
        elif None in slices:
            lone = paths[slices.index(None)]
            raise FileError(f"{lone}: there is no slice named {files.stem(lone)} in {image.name}")
        planes = (image.slice(z) for z in slices)
        return cls(image, [on_grid_of(plane, each, choice) for plane, each in zip(planes, labels, strict=True)], slices)

    def loaded(self) -> Self:
        return replace(self, image=self.image.loaded(), labels=[each.loaded() for each in self.labels])

    def parts(self) -> list[Image]:
        """The part of the image that each label image covers."""
        return [self.image] if self.slices is None else [*map(self.image.slice, self.slices)]

    def assembled(self, parts: Iterator[Array], missing: int) -> Any:
        """One array of the image's size, from the next of `parts` for each label image."""
        own = [next(parts) for _ in self.labels]
        if self.slices is None:
            return own[0]
        by_slice = dict(zip(self.slices, own, strict=True))
        whole = lazy.stacked([by_slice.get(z) for z in range(self.image.shape[1])], 0, missing)
        return whole[...] if isinstance(own[0], np.ndarray) else whole


def _shape_values(
    annotations: list[Annotations], names: Names, predictions: list[Image], earlier: Classes | None
) -> Mapping[str | int, int]:
    """A class has the value that --classes gives it, or the one that it has in the predictions or an earlier model."""
    if given := parse_names(names, bool(predictions) and predictions[0].shape[0] == 3):
        numbered = given.items() if isinstance(given, dict) else enumerate(given, 1)
        return class_values(annotations, {name: value for value, name in numbered}, adds=False)
    known = {name: value for image in predictions for value, name in image.class_names.items()}
    known |= dict(zip(earlier.names, earlier.values, strict=True)) if earlier and not earlier.is_colour else {}
    drawn = {plain(label) for each in annotations for label in each.labels() if isinstance(label, str)}
    is_named = not drawn.isdisjoint(map(plain, known))
    values = class_values(annotations, known if is_named else {}, adds=True)
    for image in predictions if not is_named and any(isinstance(label, str) for label in values) else ():
        if max(part.max() for part in lazy.parts(image.pixels, image.rank)) != len(values):
            raise FileError(f"{image.name}: does not name its classes; give them as in --classes 1=tumour,2=stroma")
    return values


def _drawn(
    annotations: Annotations, image: Image, values: Mapping[str | int, int], in_colour: bool, choice: Choice
) -> Pair:
    image = image if any(shape.z for shape in annotations.shapes) or image.shape[1] > 4 else image.as_plane()
    labels = annotations.drawn_on(image, values, choice.orientation)
    if in_colour:
        labels = labels.with_pixels(
            lambda codes: lazy.mapped(lambda c: unpack_colours(c[0].astype(int)), image.rank, codes)
        )
    return Pair(image, [labels])


def pairs_of(
    sources: Sequence[tuple[list[Image], Any, str]], choice: Choice, names: Names = None,
    are_predictions: bool = False, known: Classes | None = None,
) -> list[Pair]:  # fmt: skip
    """From the images of each file, with their labels and a name for labels that are an array."""
    paths = {n: Path(own) for n, (_, own, _) in enumerate(sources) if _is_path(own) and files.is_shapes(Path(own))}
    shapes = dict(zip(paths, for_training([*map(Annotations.read, paths.values())]), strict=True))
    predictions = [image for number in shapes for image in sources[number][0]] * are_predictions
    values, pairs = _shape_values([*shapes.values()], names, predictions, known) if shapes else {}, []
    for number, (images, labels, name) in enumerate(sources):
        if number not in shapes:
            pairs += Pair.each(images, labels, name, choice)
        elif len({image.series for image in images}) > 1:
            raise FileError(f"{labels}: does not say which series it is for; choose one with --series")
        else:
            if choice.time is None:
                shapes[number].check_times(images)
            in_colour = are_predictions and images[0].shape[0] == 3
            pairs += [_drawn(shapes[number], each, values, in_colour, choice) for each in images]
    return pairs


def open_pairs(
    images: Any, labels: Any, what: str, stack: bool, choice: Choice, names: Names = None,
    are_predictions: bool = False, known: Classes | None = None,
) -> list[Pair]:  # fmt: skip
    """Images that have no label file are left out."""
    sources = pair_sources(images, labels, what, stack)
    files.by_stem([path for path, _ in sources] if _is_folder(images) else [])  # which refuses two images of one stem
    tell_passed_over(images, labels, sources)
    if left_out := [path.name for path, own in sources if own is None]:
        notify(f"{images}: left out {len(left_out):,} {what}(s) with no label file: {some_of(left_out)}")
    paired = [(n, *both) for n, both in enumerate(sources) if both[1] is not None]
    opened = [(as_images(each, f"{what} {n}", _rank(each, own), choice), own, f"labels {n}") for n, each, own in paired]
    return pairs_of(opened, choice, names, are_predictions, known)


def tell_passed_over(images: Any, labels: Any, sources: Sequence[tuple[Any, Any]], *outputs: Path) -> None:
    """Name what else the folders of some paired sources hold. A folder of slices does so when it is opened."""
    used = [Path(each) for pair in sources for each in pair if _is_path(each)]
    for folder in (images, labels)[: 1 + _is_folder(images)]:  # one image may be picked against a folder of labels
        if _is_folder(folder) and Path(folder) not in used:
            files.tell_passed_over(folder, used, images, labels, *outputs)
