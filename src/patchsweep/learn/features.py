"""Write the features of image files, at their labelled pixels or at all of them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats import feature_store, files, writers
from patchsweep.formats.classes import ignored_values, unlabelled_codes
from patchsweep.formats.feature_store import FeatureStore
from patchsweep.formats.images import open_image
from patchsweep.formats.labelled import check_same_size, missing
from patchsweep.formats.labels import Labels
from patchsweep.geometry import Region, Shape, every, per_axis, times
from patchsweep.learn.feature_picture import SAMPLE_ROWS, FeaturePicture
from patchsweep.learn.model import Model, as_model
from patchsweep.learn.runs import Report, for_each
from patchsweep.preprocess import type_peak
from patchsweep.sweep.reader import Reader
from patchsweep.sweep.sparse import Chosen
from patchsweep.sweep.sweeper import Progress, Sweeper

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
        layer: the path of the layer to stop at.
        stride: keeps the pixels 0, stride, 2 * stride and so on.
        inside: leave out the pixels whose patch crosses the image's border at any scale.
        memory: as in `Sweeper`, but it counts the image and its labels too.
        preprocessed: also store each scale of the image as the network sees it.
    """
    if not all(isinstance(path, str | os.PathLike) for path in (images, where or "")):
        raise ArgumentError("images and where must be paths; use Model.features for arrays")
    if where is None and (levels is not None or ignore is not None):
        raise ArgumentError("levels and ignore are for the labels of --where")
    model, images, out = as_model(model), Path(images), Path(out)
    labels = dict.fromkeys(files.list_images(images)) if where is None else dict(files.pair(images, where, "image"))
    into_folder = images.is_dir() or (out.is_dir() and feature_store.read_note(out) is None and out.suffix != ".zarr")
    if into_folder and feature_store.read_note(out) is not None:
        raise FileError(f"{out}: holds one image's features; choose another place")
    wanted = [image for image, label in labels.items() if label or where is None]
    targets = {image: out / f"{files.stem(image)}.zarr" if into_folder else out for image in wanted}
    files.refuse_to_replace(_preview_of(targets[wanted[0]]), overwrite=True)
    if len(model.patch) != 2:
        raise ArgumentError("the model is for volumes, and features reads 2D files; use Model.features on an array")
    levels, stride = levels and whole_number("levels", levels), per_axis("stride", stride, len(model.patch))
    sweeper = model.feature_sweeper(layer, stride=stride, memory=memory)
    job = _Job(model, sweeper, stride, levels, ignore, layer, inside, preprocessed, overwrite)
    report = for_each(targets, lambda image, target, advance: job.run(image, labels[image], target, advance), progress)
    return replace(report, unlabelled=[image for image in labels if image not in targets])


def _preview_of(group: Path) -> Path:
    return group.parent / "previews" / f"{group.name.removesuffix('.zarr')}.features.png"


@dataclass(frozen=True)
class _Job:
    model: Model
    sweeper: Sweeper
    stride: Shape
    levels: int | None
    ignore: Any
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
        }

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
        image = open_image(source)
        pixels, labels = self.model.pixels_of(image), None
        if label_file:
            check_same_size(image, label_image := open_image(label_file))
            labels = Labels.read(label_image, self.levels)
            labels = labels.in_grey() or labels
        region = self._wanted(pixels.shape[1:], source)
        self.sweeper.reserved = _WRITING_BYTES + pixels.nbytes + _BYTES_A_PIXEL * pixels[0].size * bool(labels)
        with files.writing(target, preview) as (group, picture_file):
            store = FeatureStore(group)
            if labels:
                count, picture = self._write_table(store, pixels, labels, region, progress)
                note["labels_are_colours"] = labels.is_colour
            else:
                count, picture = region.size, self._write_map(store, pixels, region, progress)
                note["origin"] = region.scaled(self.stride).start
            if self.preprocessed:
                self._write_preprocessed(store, pixels)
            store.finish(note | {"image_shape": pixels.shape[1:]})
            writers.write_picture(picture_file, picture.colours, "features", fast=True)
        return count

    def _wanted(self, size: Shape, source: Path) -> Region:
        """The part of the thinned output to compute."""
        region, margins = Region.of(size), Region.of((0,) * len(size)).under_patches(self.model.patch)
        for scale in self.model.scales if self.inside else ():
            small = Region.of(size).thinned(scale).grow(margins.start, [-after for after in margins.stop])
            region = region.intersect(small.scaled(scale))
        if not region.thinned(self.stride).size:
            raise FileError(f"{source}: is too small to have a pixel whose patches lie inside it")
        return region.thinned(self.stride)

    def _write_table(
        self, store: FeatureStore, pixels: np.ndarray, labels: Labels, region: Region, progress: Progress
    ) -> tuple[int, FeaturePicture]:
        size, features = pixels.shape[1:], self.sweeper.output_shape(pixels.shape)[0]
        where = np.zeros(size, bool)
        where[every(self.stride)][region.index] = True
        for code in unlabelled_codes(True, self.ignore, labels.is_colour):
            where &= labels.codes != code
        chosen = Chosen(np.flatnonzero(where), size)
        table = store.table(len(chosen), features)
        store.describe_rows(chosen.places, labels.codes)
        # Boxes finish in any order, and scale after scale. A file for each scale puts their rows in order.
        with store.row_files(len(self.model.scales), features // len(self.model.scales)) as scales:
            self.sweeper.fill_rows(
                pixels, chosen, lambda columns: scales[columns.start * len(scales) // features], progress
            )

            def read(first: int, count: int) -> np.ndarray:
                return np.hstack([scale.read(first, count) for scale in scales])

            sample = [read(row, 1) for row in range(0, len(chosen), len(chosen) // SAMPLE_ROWS + 1)]
            picture = FeaturePicture(pixels, np.vstack([*sample, read(0, 0)]))
            for first in range(0, len(chosen), table.chunks[0]):
                values = read(first, table.chunks[0])
                places = chosen.places[first : first + len(values)]
                values[missing(pixels.reshape(len(pixels), -1)[:, places])] = np.nan
                table[first : first + len(values), :] = values
                picture.paint(tuple(axis // picture.step for axis in np.unravel_index(places, size)), values.T)
        return len(chosen), picture

    def _write_map(self, store: FeatureStore, pixels: np.ndarray, region: Region, progress: Progress) -> FeaturePicture:
        features, thinned = self.sweeper.output_shape(pixels.shape)[0], pixels[every(self.stride)]
        dense = store.map("features", "feature", (features, *region.shape))
        rng, done, sample = np.random.default_rng(0), 0, []
        for tile, values in self.sweeper.tiles(pixels, [region]):
            values[:, missing(thinned[tile.index])] = np.nan
            dense[tile.relative_to(region.start).index] = values
            drawn = rng.integers(tile.size, size=SAMPLE_ROWS * tile.size // region.size + 1)
            sample.append(values.reshape(features, -1)[:, drawn].T)
            progress(done := done + tile.size, region.size)
        picture = FeaturePicture(thinned[region.index], np.vstack(sample))
        step = (picture.step,) * len(region.shape)
        for block in Region.of(region.shape).tiles(times(dense.chunks[1:], step)):
            picture.paint(block.thinned(step).index[1:], dense[(..., *map(slice, block.start, block.stop, step))])
        return picture

    def _write_preprocessed(self, store: FeatureStore, pixels: np.ndarray) -> None:
        """The channels come before the recipe repeats them."""
        plain = replace(self.model.preprocess, recipe=None).with_peak(type_peak(pixels.dtype))
        for number, scale in enumerate(self.model.scales):
            reader = Reader(pixels, scale, "reflect", plain.for_scale(number))
            small = Region.of(pixels.shape[1:]).thinned(scale)
            array = store.map(f"preprocessed/{number}", "channel", (plain.channels_from(len(pixels)), *small.shape))
            for band in small.tiles((array.chunks[1], *small.shape[1:])):
                array[band.index] = reader.region(band)
