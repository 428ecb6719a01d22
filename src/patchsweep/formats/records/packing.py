"""Write records from folders of pictures, one for each class, or from random patches of big images or volumes."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import PIL.Image

from patchsweep import forks
from patchsweep.errors import ArgumentError, FileError, whole_number
from patchsweep.formats import atomic, files
from patchsweep.formats.guard import Guard
from patchsweep.formats.readers import open_image
from patchsweep.formats.readers.choice import Choice, Reading
from patchsweep.formats.records import Records
from patchsweep.formats.records.finding import DESCRIPTION, FORMAT_VERSION, SPLITS, read_description
from patchsweep.formats.records.gathering import Conformer, conformed, patches_of
from patchsweep.formats.records.parsers import Blob
from patchsweep.formats.records.writing import write_array
from patchsweep.geometry import Shape, per_axis

DEFAULT_PATCHES = 10_000
_PICTURES_AT_ONCE = 256
_THREADS_FROM = 20_000  # bytes of a file; smaller ones take longer in Python than in the decoder
Labelled = list[tuple[Path, int]]


def _class_folders(source: Path, split: str) -> tuple[dict[str, Labelled], list[str]]:
    """Each split's pictures with their labels, and the classes of all splits in alphabetical order."""
    if not source.is_dir() or not (folders := files.subfolders(source)):
        raise FileError(f"{source}: is not a folder of class folders; to cut patches from images, give --patch")
    has_splits = all(folder.name.lower() in SPLITS and files.subfolders(folder) for folder in folders)
    splits = {f.name.lower(): files.subfolders(f) for f in folders} if has_splits else {split: folders}
    classes = sorted({folder.name for own in splits.values() for folder in own})
    numbers = {name: number for number, name in enumerate(classes)}
    pictures = {folder: files.images_in(folder) for own in splits.values() for folder in own}
    for parent in {source, *(folder.parent for folder in pictures)}:
        files.tell_passed_over(parent, files.subfolders(parent))
    for folder, own in pictures.items():
        files.tell_passed_over(folder, own)
    return {
        name: [(path, numbers[folder.name]) for folder in own for path in pictures[folder]]
        for name, own in splits.items()
    }, classes


def _fitted(pixels: np.ndarray, size: Shape) -> np.ndarray:
    """Scaled to cover `size` without distortion, and cut to it about the middle."""
    _, height, width = pixels.shape
    scale = min(height / size[0], width / size[1])
    top, left = max(height - size[0] * scale, 0) / 2, max(width - size[1] * scale, 0) / 2

    def resized(picture: np.ndarray) -> np.ndarray:
        box = left, top, width - left, height - top
        return np.asarray(PIL.Image.fromarray(picture).resize((size[1], size[0]), PIL.Image.Resampling.BILINEAR, box))

    if pixels.dtype == np.uint8 and len(pixels) == 3:
        return resized(pixels.transpose(1, 2, 0)).transpose(2, 0, 1)
    scaled = np.array([resized(plane if plane.dtype == np.uint8 else plane.astype(np.float32)) for plane in pixels])
    return (scaled.round() if scaled.dtype.kind == "f" != pixels.dtype.kind else scaled).astype(pixels.dtype)


def _on_threads(read: Callable[[Path], np.ndarray], paths: list[Path]) -> Iterator[np.ndarray]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
        for start in range(0, len(paths), _PICTURES_AT_ONCE):
            yield from threads.map(read, paths[start : start + _PICTURES_AT_ONCE])


def _pictures(
    labelled: Labelled, size: Shape | None, conform: Conformer, advance: Callable[[int], None]
) -> Iterator[np.ndarray]:
    def read(path: Path) -> np.ndarray:
        if (image := open_image(path).as_plane()).rank == 3 and size:
            raise FileError(f"{path}: is a stack, which --size can't scale")
        pixels = np.asarray(image.measurements())
        return _fitted(pixels, size) if size and size != image.shape[1:] else pixels

    paths = [path for path, _ in labelled]
    each = _on_threads if paths[len(paths) // 2].stat().st_size > _THREADS_FROM else forks.each
    for number, (pixels, path) in enumerate(zip(each(read, paths), paths, strict=True), 1):
        yield conform(pixels, str(path), same_size=True)[None]
        if number % _PICTURES_AT_ONCE == 0:
            advance(_PICTURES_AT_ONCE)
    advance(len(paths) % _PICTURES_AT_ONCE)


def _is_there(out: Path, run: str, guard: Guard) -> bool:
    """Whether this run's records are there. If not, it raises unless they may be written."""
    atomic.clear_leftovers(out)
    with contextlib.suppress(FileError, KeyError):
        description = read_description(Blob(out / DESCRIPTION))
        is_same = not guard.overwrite and description["run"] == run
        if is_same and all(Records.open(out, split) for split in description["splits"]):
            return True
    guard.check(out, is_folder=True)
    return False


def pack(
    source: files.PathLike,
    out: files.PathLike,
    *,
    size: Any = None,
    patch: Any = None,
    count: int | None = None,
    seed: int = 0,
    split: str = "train",
    stack: bool = False,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
    **reading: Unpack[Reading],
) -> dict[str, Records]:
    """Write the folder `out`, which `Records.open` reads, and return each split's records.

    Args:
        source: a folder of class folders, or of `train`, `test` and `val` folders of those. With `patch`, images.
        size: scale each picture to cover this, and cut it about its middle. By default all must have one size.
        patch: cut `count` random, unlabelled patches of this size, by default 10,000, an equal share from each image.
        split: what to call the records, unless `source` has a folder for each split.
        stack, reading: with `patch`, as in `train`.
    """
    source, out, choice = Path(source), Path(out), Choice(**reading)
    if split not in SPLITS:
        raise ArgumentError(f"split={split!r} must be one of {', '.join(SPLITS)}")
    if (size is not None and patch is not None) or (count is not None and patch is None):
        raise ArgumentError("size is for class folders, and count goes with patch")
    size, total = size and per_axis("size", size, 2), whole_number("count", DEFAULT_PATCHES if count is None else count)
    if patch is None:
        if source.resolve() in out.resolve().parents:
            raise FileError(f"{out}: would be one of the class folders in {source}; choose another place")
        splits, classes = _class_folders(source, split)
    else:
        sources = [source] if stack else files.list_images(source)
        splits, classes = {split: [(path, -1) for path in sources]}, None
        if not stack:
            files.tell_passed_over(source, sources, out)
    listed = [(name, label, files.digest(path)) for name, own in splits.items() for path, label in own]
    options: tuple[Any, ...] = (
        classes,
        size,
        np.ravel(patch).tolist(),
        total,
        whole_number("seed", seed, 0),
        reading.get("axes"),
    )
    options += tuple(item for item in choice.given().items() if item[0] != "axes")
    run, done = hashlib.sha256(ascii((listed, options)).encode()).hexdigest(), 0

    def advance(files_done: int) -> None:
        nonlocal done
        if progress:
            progress(min((done := done + files_done) / len(listed), 1))

    def write(folder: Path, conform: Conformer) -> None:
        for name, own in splits.items():
            if patch is None:
                np.save(folder / f"{name}-labels.npy", np.array([label for _, label in own], np.int64))
                parts = _pictures(own, size, conform, advance)
            else:
                parts = patches_of(sources, patch, total, np.random.default_rng(seed), conform, choice, advance)
            write_array(folder / f"{name}-images.npy", parts)

    if not _is_there(out, run, Guard(overwrite, source, [path for own in splits.values() for path, _ in own])):
        with atomic.writing(out) as (folder,):
            folder.mkdir()
            conformed(functools.partial(write, folder))
            description = {"format_version": FORMAT_VERSION, "classes": classes, "splits": [*splits], "run": run}
            (folder / DESCRIPTION).write_text(json.dumps(description, indent=1))
    return {name: Records.open(out, name) for name in splits}
