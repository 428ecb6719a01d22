"""Write the features of image files, at their labelled pixels or at all of them."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import feature_store, files, writers
from patchsweep.formats.classes import unlabelled_codes
from patchsweep.formats.feature_store import FeatureStore
from patchsweep.formats.images import open_image
from patchsweep.formats.labelled import check_same_size, missing
from patchsweep.formats.labels import Labels
from patchsweep.geometry import Region, Shape, ceil_div, every, per_axis
from patchsweep.learn.feature_picture import SAMPLE_ROWS, FeaturePicture
from patchsweep.learn.model import Model, as_model
from patchsweep.learn.runs import Report, for_each
from patchsweep.preprocess import type_peak
from patchsweep.sweep.plan import DEFAULT_MEMORY, parse_memory
from patchsweep.sweep.reader import Reader
from patchsweep.sweep.sparse import Chosen
from patchsweep.sweep.sweeper import Progress, Sweeper

_SWEEPERS_SHARE = 0.85  # of the budget; the rest is for the image, its labels and the chunks being written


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
    stride = per_axis("stride", stride, len(model.patch))
    budget = None if memory is None else int(_SWEEPERS_SHARE * parse_memory(memory))
    sweeper = model.feature_sweeper(layer, stride=stride, memory=budget or _default_budget(model))
    job = _Job(model, sweeper, stride, levels, ignore, layer, inside, preprocessed, overwrite)
    report = for_each(targets, lambda image, target, advance: job.run(image, labels[image], target, advance), progress)
    return replace(report, unlabelled=[image for image in labels if image not in targets])


def _default_budget(model: Model) -> int:
    weights = sum(tensor.nbytes for node in model.graphs[0].nodes for tensor in node.tensors.values())
    return max(int(_SWEEPERS_SHARE * DEFAULT_MEMORY), 6 * weights)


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

    def run(self, source: Path, label_file: Path | None, target: Path, progress: Progress) -> int | None:
        note = {
            "format_version": feature_store.FORMAT_VERSION,
            "model": self.model.checksum,
            "image": files.digest(source),
            "labels": label_file and files.digest(label_file),
            "patch": [*self.model.patch],
            "scales": [[*scale] for scale in self.model.scales],
            "stride": [*self.stride],
            "ignore": None
            if self.ignore is None
            else [*map(str, self.ignore if isinstance(self.ignore, list) else [self.ignore])],
            **{name: getattr(self, name) for name in ("levels", "layer", "inside", "preprocessed")},
        }
        preview, earlier = _preview_of(target), feature_store.read_note(target) or {}
        if not self.overwrite and all(earlier.get(key, ...) == value for key, value in note.items()):
            return None
        feature_store.refuse_to_replace(target, self.overwrite)
        files.refuse_to_replace(preview, self.overwrite or writers.read_note(preview) is not None)
        if any(
            file and file.resolve().is_relative_to(path.resolve())
            for file in (source, label_file)
            for path in (target, preview)
        ):
            raise FileError(f"{target}: the outputs would replace the inputs; choose another place")
        image = open_image(source)
        pixels, labels = self.model.pixels_of(image), None
        if label_file:
            check_same_size(image, label_image := open_image(label_file))
            labels = Labels.read(label_image, self.levels)
            labels = labels.in_grey() or labels
        region = self._wanted(pixels.shape[1:], source)
        with files.writing(target, preview) as (group, picture_file):
            store = FeatureStore(group)
            if labels:
                count, picture = self._write_table(store, pixels, labels, region, progress)
            else:
                count, picture = region.size, self._write_map(store, pixels, region, progress)
            if self.preprocessed:
                self._write_preprocessed(store, pixels)
            origin = [*region.scaled(self.stride).start]
            store.finish(
                note
                | {
                    "image_shape": [*pixels.shape[1:]],
                    "origin": origin,
                    "labels_are_colours": bool(labels and labels.is_colour),
                }
            )
            writers.write_picture(picture_file, picture.colours, "features", fast=True)
        return count

    def _wanted(self, size: Shape, source: Path) -> Region:
        """The part of the thinned output to compute."""
        region, patch = Region.of(size), np.array(self.model.patch)
        for scale in self.model.scales if self.inside else ():
            small = Region.of([*map(ceil_div, size, scale)]).grow(
                (-(patch // 2)).tolist(), (-((patch - 1) // 2)).tolist()
            )
            region = region.intersect(small.scaled(scale))
        region = Region(*(tuple(map(ceil_div, corner, self.stride)) for corner in (region.start, region.stop)))
        if not region.size:
            raise FileError(f"{source}: is too small to have a pixel whose patches lie inside it")
        return region

    def _write_table(
        self, store: FeatureStore, pixels: np.ndarray, labels: Labels, region: Region, progress: Progress
    ) -> tuple[int, FeaturePicture]:
        size, kept = (
            pixels.shape[1:],
            tuple(map(slice, region.scaled(self.stride).start, region.scaled(self.stride).stop, self.stride)),
        )
        where = np.zeros(size, bool)
        where[kept] = True
        for code in unlabelled_codes(True, self.ignore, labels.is_colour):
            where &= labels.codes != code
        chosen, features = Chosen(np.flatnonzero(where), size), self.sweeper.output_shape(pixels.shape)[0]
        store.describe_rows(chosen.places, labels.codes)
        table = store.table(len(chosen), features)
        with contextlib.ExitStack() as stack:
            scales = [
                stack.enter_context(store.row_file(features // len(self.model.scales))) for _ in self.model.scales
            ]
            remaining = iter(scales)
            self.sweeper.fill_rows(pixels, chosen, lambda _: next(remaining), progress)

            def read(rows: slice) -> np.ndarray:
                return np.hstack([scale[rows] for scale in scales])

            sample = [read(slice(row, row + 1)) for row in range(0, len(chosen), len(chosen) // SAMPLE_ROWS + 1)]
            picture = FeaturePicture(pixels, np.vstack([*sample, np.empty((0, features), np.float32)]))
            for first in range(0, len(chosen), table.chunks[0]):
                rows = slice(first, min(first + table.chunks[0], len(chosen)))
                values, places = read(rows), np.unravel_index(chosen.places[rows], size)
                values[missing(pixels.reshape(len(pixels), -1)[:, chosen.places[rows]])] = np.nan
                table[rows, :] = values
                picture.paint(tuple(place // picture.step for place in places), values.T)
        return len(chosen), picture

    def _write_map(self, store: FeatureStore, pixels: np.ndarray, region: Region, progress: Progress) -> FeaturePicture:
        features, done, sample = self.sweeper.output_shape(pixels.shape)[0], 0, []
        dense, thinned = (
            store.map("features", "feature", (features, *region.shape)),
            pixels[every(self.stride)],
        )
        rng = np.random.default_rng(0)
        for tile, values in self.sweeper.tiles(pixels, [region]):
            values[:, missing(thinned[tile.index])] = np.nan
            dense[tile.relative_to(region.start).index] = values
            sample.append(
                values.reshape(features, -1)[
                    :, rng.integers(tile.size, size=SAMPLE_ROWS * tile.size // region.size + 1)
                ].T
            )
            progress(done := done + tile.size, region.size)
        picture = FeaturePicture(thinned[region.index], np.vstack(sample))
        step = picture.step
        for block in Region.of(region.shape).tiles(tuple(side * step for side in dense.chunks[1:])):
            shown = tuple(
                slice(start // step, ceil_div(stop, step)) for start, stop in zip(block.start, block.stop, strict=True)
            )
            picture.paint(shown, dense[(..., *map(slice, block.start, block.stop, (step, step)))])
        return picture

    def _write_preprocessed(self, store: FeatureStore, pixels: np.ndarray) -> None:
        """The channels come before the recipe repeats them."""
        plain = replace(self.model.preprocess, recipe=None).with_peak(type_peak(pixels.dtype))
        for number, scale in enumerate(self.model.scales):
            reader, size = (
                Reader(pixels, scale, "reflect", plain.for_scale(number)),
                tuple(map(ceil_div, pixels.shape[1:], scale)),
            )
            array = store.map(f"preprocessed/{number}", "channel", (plain.channels_from(len(pixels)), *size))
            for band in Region.of(size).tiles((array.chunks[1], *size[1:])):
                array[band.index] = reader.region(band)
