"""Records to pretrain on and records to hold out, from records or from patches of whole images."""

import contextlib
import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import files, lazy
from patchsweep.formats.images import Image
from patchsweep.formats.labelled import MOST_CHANNELS
from patchsweep.formats.readers import as_images
from patchsweep.formats.readers.choice import Choice
from patchsweep.formats.records import Records
from patchsweep.formats.records.finding import NoSuchSplit, folder_files, holds_pixels, record_files
from patchsweep.formats.records.gathering import Conformer, conformed, patches_of
from patchsweep.geometry import Shape, patch_shape
from patchsweep.learn import inputs
from patchsweep.learn.spacing import find_spacing

_HELD_SHARE, _MOST_HELD = 0.1, 2000
_PATCH, _MOST_PATCHES, _MOST_VALUES = (16, 32, 32), 40_000, 1 << 26
_FEWEST_IMAGES = 5  # to hold whole ones out
_KEPT_OF_READING = ("channels", "channel_names", "axes", "nodata")


def _image_sources(source: Any, stack: bool) -> list[Any] | None:
    """None if the source is records. A folder of class folders counts as images."""
    if not isinstance(source, str | os.PathLike):
        is_records = isinstance(source, Records) or (
            len(getattr(source, "shape", ())) > 3 and not isinstance(source, Image)
        )
        return None if is_records else [*source] if isinstance(source, list | tuple) else [source]
    path = Path(source)
    if stack or files.is_zarr(path) or files.suffix(path) in {*files.IMAGE_SUFFIXES} - {".npy"}:
        return [path]
    if not path.is_dir() or any(holds_pixels(blob.name) for blob in folder_files(path)):
        return None  # even if a picture of them lies there too
    for folders in ([path], [folder for folder in files.subfolders(path) if folder.name != "previews"]):
        with contextlib.suppress(FileError):
            if found := [file for folder in folders for file in files.images_in(folder)]:
                return found
    return None


def files_read(source: Any, stack: bool) -> list[Any]:
    """The source, with the images or the files of records in it."""
    if (images := _image_sources(source, stack)) is not None:
        return [source, images]
    return [source, record_files(Path(source)) if isinstance(source, str | os.PathLike) else None]


def _split(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    held, training = np.split(rng.permutation(count), [min(math.ceil(count * _HELD_SHARE), _MOST_HELD)])
    return np.sort(training), np.sort(held)


def _from_records(records: Records, held: Records | None, rng: np.random.Generator) -> tuple[Records, Records]:
    if not held and records.open_split and records.split == "train" and records.chosen is None:
        for split in ("val", "test"):
            with contextlib.suppress(NoSuchSplit):
                return records, records.open_split(split)
    if held:
        return records, held
    if len(records) < 2:
        raise ArgumentError(f"{records.name}: has one record, and some must be held out")
    training, others = _split(len(records), rng)
    return records.subset(training), records.subset(others)


def _cut_apart(images: list[Image], patch: Shape) -> tuple[list[Image], list[Image]]:
    """Each image's end along its roomiest axis is held out, so that no held-out patch overlaps a training one."""
    parts: tuple[list[Image], list[Image]] = ([], [])
    for image in images:
        window = (1, *patch)[-image.rank :]
        axis = int(np.argmax(np.divide(image.shape[1:], window)))
        end = max(window[axis], round(image.shape[axis + 1] * _HELD_SHARE))
        whole = range(image.shape[axis + 1])
        for part, span in zip(
            parts, [whole[:-end], whole[-end:]] if len(whole) >= window[axis] + end else [whole], strict=False
        ):
            part.append(image.with_pixels(functools.partial(lazy.picked, picks={axis + 1: span})))
    if not parts[1]:
        raise FileError(f"{images[0].name}: is too small to hold a patch out; give a smaller --patch or more images")
    return parts


def _from_images(
    first: Image, sources: list[Any], patch: Any, choice: Choice, rng: np.random.Generator
) -> tuple[Records, ...]:
    default = tuple(map(min, _PATCH[-first.rank :], first.shape[1:]))
    size = default if patch is None else patch_shape(patch, first.rank)
    if len(sources) < _FEWEST_IMAGES:
        opened = (as_images(source, f"image {n}", choice=choice) for n, source in enumerate(sources))
        groups: Any = _cut_apart([image for images in opened for image in images], size)
    else:
        groups = [[sources[number] for number in numbers] for numbers in _split(len(sources), rng)]
    places = len(sources) * math.prod(
        max(n - side + 1, 1) for n, side in zip(first.shape[::-1], size[::-1], strict=False)
    )
    count = min(_MOST_PATCHES, max(_MOST_VALUES // len(first.pixels) // math.prod(size), 16), max(places, 16))
    counts = math.ceil(count * (1 - _HELD_SHARE)), min(math.ceil(count * _HELD_SHARE), _MOST_HELD)

    def cut(conform: Conformer) -> tuple[Records, ...]:
        drawn = ([*patches_of(group, size, n, rng, conform, choice)] for group, n in zip(groups, counts, strict=True))
        return tuple(Records.from_arrays(np.concatenate(patches)) for patches in drawn)

    return conformed(cut)


def split_records(
    source: Any, held: Records | None, patch: Any, stack: bool, choice: Choice, shape: Any, spacing: Any, seed: int
) -> tuple[Records, Records, tuple[float, ...], dict[str, Any]]:
    """Training records, held-out ones, the spacing of their pixels, and what a model keeps of how they were read."""
    described: dict[str, Any] = {}
    rng, sources, stated = np.random.default_rng(seed), _image_sources(source, stack), None
    if sources is not None:
        if not sources:
            raise ArgumentError("there are no images to pretrain on")
        if not stack:
            files.tell_passed_over(source, sources)
        first = as_images(sources[0], "image 0", choice=choice)[0]
        if len(first.pixels) > MOST_CHANNELS:
            raise FileError(f"{first.name}: has {len(first.pixels):,} channels; grey records are (N, 1, y, x)")
        training, own = _from_images(first, sources, patch, choice, rng)
        held, stated = held or own, first.spacing
        described = {k: v for k, v in inputs.record([first], choice, None).items() if k in _KEPT_OF_READING}
    elif patch is not None:
        raise ArgumentError("patch is for whole images, but these are records")
    else:
        is_path = isinstance(source, str | os.PathLike)
        records = Records.open(source, shape=shape) if is_path else source
        training, held = _from_records(
            records if isinstance(records, Records) else Records.from_arrays(records), held, rng
        )
    if (held.shape, held.dtype) != (training.shape, training.dtype):
        raise ArgumentError(f"there are {training}, but {held} to hold out")
    return training, held, find_spacing(spacing, [*training[:64][0]], stated).sizes, described
