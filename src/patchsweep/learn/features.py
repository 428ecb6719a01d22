"""Write the features of image files, at their labelled pixels or at all of them."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats import atomic, feature_store, files, lazy, writers
from patchsweep.formats.classes import ignored_values, unlabelled_codes
from patchsweep.formats.feature_store import FeatureStore
from patchsweep.formats.guard import Guard
from patchsweep.formats.images import Image, check_room
from patchsweep.formats.labels import Labels, in_one_coding, total_counts
from patchsweep.formats.lazy import Array
from patchsweep.formats.pairs import Pair, pair_sources, pairs_of, tell_passed_over
from patchsweep.formats.readers import fingerprint
from patchsweep.formats.readers.choice import Choice, Reading
from patchsweep.formats.stage import Claim, is_unfinished
from patchsweep.geometry import Region, Shape, per_axis
from patchsweep.learn import inputs, small_images
from patchsweep.learn.feature_map import FeatureMap
from patchsweep.learn.feature_picture import FeaturePicture
from patchsweep.learn.feature_table import BYTES_A_PIXEL, FeatureTable
from patchsweep.learn.feature_turns import map_turned_back, table_turned_back
from patchsweep.learn.inputs import Allowed, Prepared
from patchsweep.learn.model import Model, as_model
from patchsweep.learn.results import on_top_of
from patchsweep.learn.runs import (
    FINISHING_BYTES,
    Outcome,
    Report,
    for_each,
    is_one_volume,
    model_stride,
    share_of,
    spacing_of,
)
from patchsweep.memory import parse_memory
from patchsweep.preprocess import type_peak
from patchsweep.sweep.arrays import site_for
from patchsweep.sweep.blocks import Progress, Site
from patchsweep.sweep.reader import Reader
from patchsweep.sweep.sweeper import Sweeper

_IMAGE_ENDINGS = (".tif", ".tiff", ".nii", ".nii.gz", ".npy")


def features(
    model: Model | files.PathLike,
    images: files.PathLike,
    out: files.PathLike,
    *,
    where: files.PathLike | None = None,
    levels: int | None = None,
    ignore: Any = None,
    stack: bool = False,
    layer: str | None = None,
    stride: Any = 1,
    inside: bool = False,
    preprocessed: bool = False,
    any_pixel_size: bool = False,
    any_values: bool = False,
    memory: int | str | None = None,
    device: Any = None,
    precision: str | None = None,
    client: Any = None,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
    **reading: Unpack[Reading],
) -> Report:
    """Write a file's features to the Zarr group `out`, or a folder's to `out/<stem>.zarr`, with `previews/`.

    One image's dense map may go to a TIFF, NIfTI or .npy file too. Reruns, failures and `progress` are as in `predict`.

    Args:
        where: labels, paired by stem. The group then has a row for each pixel that is not 0 or `ignore`, and
            otherwise a dense map.
        levels: read the labels as grey levels, where the class is round(levels * value / white).
        layer: the path of the layer to stop at.
        inside: leave out the pixels whose patch crosses the image's border at any scale.
        preprocessed: also store each scale of the image as the network sees it.
        stack, stride, any_pixel_size, any_values, memory, device, precision, client, reading: as in `predict`.
    """
    if not all(isinstance(path, str | os.PathLike) for path in (images, where or "")):
        raise ArgumentError("images and where must be paths; use Model.features for arrays")
    if where is None and (levels is not None or ignore is not None):
        raise ArgumentError("levels and ignore are for the labels of --where")
    model, images, out, choice = as_model(model).to(device, precision), Path(images), Path(out), Choice(**reading)
    stack = is_one_volume(model, images, stack, choice) or (stack and not files.is_folder(images))
    if where is None:
        labels = dict.fromkeys([images] if stack else files.list_files(images))
    else:
        labels = dict(pair_sources(images, where, stack=stack))
    into_folder = (files.is_folder(images) and images not in labels) or (
        out.is_dir() and feature_store.read_note(out) is None and out.suffix != ".zarr"
    )
    if into_folder and feature_store.read_note(out) is not None:
        raise FileError(f"{out}: holds one image's features; choose another place")
    guard = Guard(overwrite, images, where, model.path)
    guard.check_folder(out, labels) if into_folder else guard.check_place(out, is_folder=not _is_image(out))
    tell_passed_over(images, where, [*labels.items()], out)
    if _is_image(out) and not into_folder and (where or preprocessed):
        raise FileError(f"{out}: can hold only a dense map; name a .zarr group")
    wanted = [image for image, label in labels.items() if label or where is None]
    targets = {image: out / f"{files.stem(image)}.zarr" if into_folder else out for image in wanted}
    levels, stride = levels and whole_number("levels", levels), per_axis("stride", stride, len(model.patch))
    memory = parse_memory(memory)

    @functools.cache
    def sweeper_for(steps: Shape) -> Sweeper:
        return model.for_rank(len(steps)).feature_sweeper(layer, stride=1 if where else steps, memory=memory)

    # This also refuses a bad layer before any image is read.
    processes = functools.partial(small_images.processes_for, sweeper_for(stride), memory)
    allowed = Allowed(any_pixel_size=any_pixel_size, any_values=any_values)
    options = levels, ignore, layer, inside, preprocessed, allowed, guard
    with site_for(client) as site:
        job = _Job(model, sweeper_for, site, choice, stride, memory, *options)
        report = for_each(
            targets, lambda image, own: job.run(image, labels[image], targets[image], own), progress, site, processes
        )
    return replace(report, unlabelled=[image for image in labels if image not in targets])


def _is_image(target: Path) -> bool:
    return files.suffix(target) in _IMAGE_ENDINGS and not target.is_dir()


def _note_of(target: Path) -> dict[str, Any]:
    """What the features at this place record of their making. An image of another kind may have any text for a note."""
    if not _is_image(target):
        return feature_store.read_note(target) or {}
    text = writers.read_note(target) or ""
    return json.loads(text) if text.startswith("{") else {}


def _preview_of(target: Path) -> Path:
    name = files.stem(target) if _is_image(target) else target.name.removesuffix(".zarr")
    return target.parent / "previews" / f"{name}.features.png"


def _write_preprocessed(store: FeatureStore, model: Model, pixels: Array) -> None:
    """The channels come before the recipe repeats them."""
    plain = replace(model.preprocess, recipe=None).with_peak(type_peak(pixels.dtype))
    for number, scale in enumerate(model.scales):
        reader = Reader(pixels, scale, "reflect", plain.for_scale(number))
        small = Region.of(pixels.shape[1:]).thinned(scale)
        array = store.map(f"preprocessed/{number}", "channel", (plain.channels_from(len(pixels)), *small.shape))
        for chunk in small.tiles(array.chunks[1:]):
            array[chunk.index] = reader.region(chunk)


@dataclass(frozen=True)
class _Job:
    model: Model
    sweeper_for: Callable[[Shape], Sweeper]
    site: Site
    choice: Choice
    stride: Shape
    memory: int | None
    levels: int | None
    ignore: Any
    layer: str | None
    inside: bool
    preprocessed: bool
    allowed: Allowed
    guard: Guard

    def _note(self, source: Path, label_file: Path | None) -> dict[str, Any]:
        """Everything that the output depends on."""
        return {
            "format_version": feature_store.FORMAT_VERSION,
            "model": self.model.identity,
            "image": fingerprint(source),
            "labels": label_file and fingerprint(label_file),
            "patch": [*self.model.patch],
            "scales": [[*scale] for scale in self.model.scales],
            "stride": [*self.stride],
            "ignore": [*map(str, ignored_values(self.ignore))],
            **{name: getattr(self, name) for name in ("levels", "layer", "inside", "preprocessed")},
            **dict.fromkeys(Reading.__annotations__) | self.choice.given(),
            "trained_channels": self.model.training.get("channels"),
            "trained_reading": inputs.reading_rules(self.model) or None,
        }

    def _wanted(self, image: Image, stride: Shape) -> Region:
        """The part of the thinned output to compute."""
        model, whole = self.model.for_rank(image.rank), Region.of(image.shape[1:])
        region, margins = whole, Region.of((0,) * image.rank).under_patches(model.patch)
        for scale in model.scales if self.inside else ():
            small = whole.thinned(scale).grow(margins.start, [-after for after in margins.stop])
            region = region.intersect(small.scaled(scale))
        if not region.thinned(stride).size:
            raise FileError(f"{image.name}: is too small to have a pixel whose patches lie inside it")
        return region.thinned(stride)

    def _codes(self, pair: Pair) -> tuple[Array, list[int], int, bool]:
        """The labels, the codes that are left out, how many pixels are not, and whether the codes are colours."""
        parts = in_one_coding([Labels.read(each, self.levels) for each in pair.labels])
        greys = [grey for each in parts if (grey := each.in_grey())]
        parts = greys if len(greys) == len(parts) else parts
        unlabelled = unlabelled_codes(parts, True, self.ignore)
        count = sum(pixels for code, pixels in total_counts(parts).items() if code not in unlabelled)
        return pair.assembled((each.codes for each in parts), 0), unlabelled, count, parts[0].is_colour

    def _compute(
        self, source: Image, own: Prepared, pair: Pair | None, claim: Claim, note: dict[str, Any], progress: Progress
    ) -> tuple[FeatureStore, Image | None, np.ndarray, Outcome]:  # fmt: skip
        """The finished group, its dense map if it has one, and its picture."""
        pixels, turn, image, stride = own.pixels, own.turn, source.turned(own.turn), model_stride(self.stride, own.turn)
        model, sweeper, outcome = self.model.for_rank(image.rank), self.sweeper_for(stride), Outcome()
        region, count = self._wanted(image, stride), sweeper.output_shape(pixels.shape)[0]
        spacing, dense = np.array(spacing_of(image, model) or 1) if image.rank == 3 else np.ones(2), None
        if pair:
            codes, unlabelled, rows, are_colours = self._codes(pair)
            cut = sweeper.cut(pixels, BYTES_A_PIXEL, other_bytes=FINISHING_BYTES, is_sparse=True)
            store = FeatureStore((stage := claim.stage("", cut.block)).folder / "group")
            store.check_room("features", rows * region.size // codes.size * count)
            geometry = region, stride, model.scales, model.unit
            table = FeatureTable(pixels, turn.of(codes), unlabelled, *geometry, count, cut, stage)
            outcome.run(self.site, table.work(), sweeper, cut, stage, progress)
            picture: FeaturePicture
            outcome.pixels, picture = table.finish(store)
            if turn:
                table_turned_back(store, turn, store := FeatureStore(claim.scratch() / "group"), claim.scratch())
            note = note | {"labels_are_colours": are_colours}
        else:
            shape = (count, *region.shape)
            cut = sweeper.cut(pixels, 4 * count, feature_store.map_chunk(shape)[1:], region.shape, FINISHING_BYTES)
            store = FeatureStore((stage := claim.stage("", cut.block)).folder / "group")
            whole = FeatureMap(pixels, region, stride, array := store.map("features", "feature", shape), cut, stage)
            outcome.run(self.site, whole.work(), sweeper, cut, stage, progress)
            if turn:
                array = map_turned_back(array, turn, store := FeatureStore(claim.scratch() / "group"))
            origin = turn.first_back(image.shape[1:], region.scaled(stride).start, stride, region.shape)
            picture, spacing, note = whole.picture(), spacing * stride, note | {"origin": origin}
            source = self.choice.for_results(source)
            dense = on_top_of(source, lazy.as_lazy(array), turn.back.sizes(stride), origin, nodata=np.nan)
        if self.preprocessed:
            _write_preprocessed(store, model, pixels)
        store.finish(note | {"image_shape": source.shape[1:]}, (dense or source).placement, image.rank, bool(dense))
        return store, dense, picture.finished(np.broadcast_to(spacing, image.rank).tolist()), outcome

    def _missing(self, target: Path, note: dict[str, Any]) -> list[Path]:
        """Which of the preview and the output are to be written. It raises if they may not be."""
        stored, preview = _note_of(target), _preview_of(target)
        is_there = not self.guard.overwrite and all(stored.get(name) == value for name, value in note.items())
        if is_there and preview.exists():
            return []
        if not is_there:
            self.guard.check(target, is_folder=not _is_image(target))
        self.guard.check(preview, is_by_product=writers.read_note(preview) is not None)
        return [preview] if is_there else [preview, target]

    def _run_one(self, image: Image, pair: Pair | None, target: Path, note: dict[str, Any], progress: Progress) -> Any:
        if not self._missing(target, note) and not is_unfinished(target):
            return None
        check_room(image, self.memory)
        own = inputs.prepared(self.model, image, **self.allowed)
        with Claim.on(target, note) as claim:
            atomic.remove_partials([_preview_of(target), target], target)
            if not (paths := self._missing(target, note)):
                return None
            store, dense, picture, outcome = self._compute(image, own, pair, claim, note, progress)
            with atomic.writing(*paths, owner=target) as (picture_file, *partials):
                writers.write_picture(picture_file, picture, "features")
                for partial in partials:
                    if dense and _is_image(target):
                        writers.write_images(partial, [dense], json.dumps(note), claim.scratch())
                    else:
                        store.path.rename(partial)
            return replace(outcome, restarted=claim.found_other)

    def run(self, source: Path, label_file: Path | None, target: Path, progress: Progress) -> Outcome | None:
        """Each of a file's series and time points gets an output of its own."""
        note, images, outcomes = self._note(source, label_file), self.model.images_of(source, self.choice), []
        small_images.leave_to_parent_if_large(images)
        images = [replace(image, may_be_channels=False) for image in images]
        pairs = pairs_of([(images, label_file, "")], self.choice) if label_file else [None] * len(images)
        for number, (image, pair) in enumerate(zip(images, pairs, strict=True)):
            stem, tag = files.stem(target), image.tag * (len(images) > 1)
            own = target.with_name(stem + tag + target.name[len(stem) :])
            outcomes.append(self._run_one(image, pair, own, note, share_of(progress, number, len(images))))
        done = [each for each in outcomes if each]
        pixels, resumed = sum(each.pixels for each in done), sum(each.resumed for each in done)
        return Outcome(pixels, resumed, any(each.restarted for each in done)) if done else None
