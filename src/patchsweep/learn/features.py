"""Write the features of image files, at their labelled pixels or at all of them."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats import feature_store, files, writers
from patchsweep.formats.classes import ignored_values, unlabelled_codes
from patchsweep.formats.feature_store import FeatureStore
from patchsweep.formats.labels import Labels, in_one_coding
from patchsweep.formats.pairs import Pair, pair_sources
from patchsweep.geometry import Shape, per_axis
from patchsweep.learn.feature_writer import FeatureWriter
from patchsweep.learn.model import Model, as_model
from patchsweep.learn.runs import Report, for_each, is_one_volume, spacing_of
from patchsweep.sweep.sweeper import Progress

_WRITING_BYTES = 1 << 26  # chunks on their way to the disk, and the picture
_BYTES_A_PIXEL = 12  # its label, its place in the mask, and its position if it has a row


def features(
    model: Model | files.PathLike,
    images: files.PathLike,
    out: files.PathLike,
    *,
    where: files.PathLike | None = None,
    levels: int | None = None,
    ignore: Any = None,
    stack: bool = False,
    axes: str | None = None,
    layer: str | None = None,
    stride: Any = 1,
    inside: bool = False,
    preprocessed: bool = False,
    memory: int | str | None = None,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
) -> Report:
    """Write a file's features to the Zarr group `out`, or a folder's to `out/<stem>.zarr`, with `previews/`.

    Outputs of the same inputs and options are kept, and others are replaced only with `overwrite`. If an image fails,
    the others are finished before the error is raised. `progress` gets 0 to 1.

    Args:
        where: labels, paired by stem. The group then has a row for each pixel that is not 0 or `ignore`, and
            otherwise a dense map.
        levels: read the labels as grey levels, where the class is round(levels * value / white).
        stack, axes: as in `predict`.
        layer: the path of the layer to stop at.
        stride: keeps the pixels 0, stride, 2 * stride and so on. A 2D model keeps every slice of a stack.
        inside: leave out the pixels whose patch crosses the image's border at any scale.
        memory: as in `Sweeper`, but it counts the image and its labels too.
        preprocessed: also store each scale of the image as the network sees it.
    """
    if not all(isinstance(path, str | os.PathLike) for path in (images, where or "")):
        raise ArgumentError("images and where must be paths; use Model.features for arrays")
    if where is None and (levels is not None or ignore is not None):
        raise ArgumentError("levels and ignore are for the labels of --where")
    model, images, out = as_model(model), Path(images), Path(out)
    stack = is_one_volume(model, images, stack, axes) or (stack and not images.is_dir())
    if where is None:
        labels = dict.fromkeys([images] if stack else files.list_images(images))
    else:
        labels = dict(pair_sources(images, where, stack=stack))
    into_folder = (images.is_dir() and images not in labels) or (
        out.is_dir() and feature_store.read_note(out) is None and out.suffix != ".zarr"
    )
    if into_folder and feature_store.read_note(out) is not None:
        raise FileError(f"{out}: holds one image's features; choose another place")
    wanted = [image for image, label in labels.items() if label or where is None]
    targets = {image: out / f"{files.stem(image)}.zarr" if into_folder else out for image in wanted}
    files.refuse_to_replace(_preview_of(targets[wanted[0]]), overwrite=True)
    levels, stride = levels and whole_number("levels", levels), per_axis("stride", stride, len(model.patch))

    @functools.cache
    def writer_for(rank: int) -> FeatureWriter:
        own, steps = model.for_rank(rank), (1,) * (rank - len(stride)) + stride
        return FeatureWriter(own, own.feature_sweeper(layer, stride=steps, memory=memory), steps, inside)

    writer_for(len(model.patch))  # refuses a bad layer or budget before any image is read
    job = _Job(model, writer_for, stride, levels, ignore, axes, layer, inside, preprocessed, overwrite)
    report = for_each(targets, lambda image, target, advance: job.run(image, labels[image], target, advance), progress)
    return replace(report, unlabelled=[image for image in labels if image not in targets])


def _preview_of(group: Path) -> Path:
    return group.parent / "previews" / f"{group.name.removesuffix('.zarr')}.features.png"


@dataclass(frozen=True)
class _Job:
    model: Model
    writer_for: Callable[[int], FeatureWriter]
    stride: Shape
    levels: int | None
    ignore: Any
    axes: str | None
    layer: str | None
    inside: bool
    preprocessed: bool
    overwrite: bool

    def _note(self, source: Path, label_file: Path | None) -> dict[str, Any]:
        """Everything that the output depends on."""
        return {
            "format_version": feature_store.FORMAT_VERSION,
            "model": self.model.checksum,
            "image": files.digest(source),
            "labels": label_file and files.digest(label_file),
            "patch": [*self.model.patch],
            "scales": [[*scale] for scale in self.model.scales],
            "stride": [*self.stride],
            "ignore": [*map(str, ignored_values(self.ignore))],
            **{name: getattr(self, name) for name in ("levels", "layer", "inside", "preprocessed")},
        } | ({"axes": self.axes.upper()} if self.axes else {})

    def run(self, source: Path, label_file: Path | None, target: Path, progress: Progress) -> int | None:
        note, preview = self._note(source, label_file), _preview_of(target)
        is_there = note.items() <= (feature_store.read_note(target) or {}).items()
        if is_there and not self.overwrite and preview.exists():
            return None
        feature_store.refuse_to_replace(target, self.overwrite or is_there)
        files.refuse_to_replace(preview, self.overwrite or writers.read_note(preview) is not None)
        inputs = [file.resolve() for file in (source, label_file) if file]
        if any(file.is_relative_to(output.resolve()) for file in inputs for output in (target, preview)):
            raise FileError(f"{target}: the outputs would replace the inputs; choose another place")
        image, codes = self.model.image_of(source, self.axes), None
        pixels = self.model.pixels_of(image)
        if label_file:
            pair = Pair.open(replace(image, may_be_channels=False), label_file, axes=self.axes)
            parts = in_one_coding([Labels.read(each, self.levels) for each in pair.labels])
            greys = [grey for each in parts if (grey := each.in_grey())]
            parts = greys if len(greys) == len(parts) else parts
            codes, note["labels_are_colours"] = pair.assembled((each.codes for each in parts), 0), parts[0].is_colour
        writer = self.writer_for(image.rank)
        region = writer.wanted(pixels.shape[1:], source)
        writer.sweeper.reserved = _WRITING_BYTES + pixels.nbytes + _BYTES_A_PIXEL * pixels[0].size * bool(label_file)
        with files.writing(target, preview) as (group, picture_file):
            store = FeatureStore(group)
            if codes is not None:
                unlabelled = unlabelled_codes(True, self.ignore, note["labels_are_colours"])
                count, picture = writer.write_table(store, pixels, codes, unlabelled, region, progress)
            else:
                count, picture = region.size, writer.write_map(store, pixels, region, progress)
                note["origin"] = region.scaled(writer.stride).start
            if self.preprocessed:
                writer.write_preprocessed(store, pixels)
            store.finish(note | {"image_shape": pixels.shape[1:]})
            spacing = spacing_of(image, self.model) or (1,) * image.rank
            apart = (
                spacing
                if codes is not None
                else [size * step for size, step in zip(spacing, writer.stride, strict=False)]
            )
            writers.write_picture(picture_file, picture.finished(apart), "features", fast=True)
        return count
