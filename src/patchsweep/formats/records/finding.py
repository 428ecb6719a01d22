"""Find one split's files in a folder or an archive, by the names that CIFAR, MNIST and `pack` give them."""

import json
import re
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import files
from patchsweep.formats.records import parsers
from patchsweep.formats.records.parsers import Blob
from patchsweep.formats.records.segments import Segment

FORMAT_VERSION = 1
DESCRIPTION = "records.json"
SPLITS = ("train", "test", "val")
_ARCHIVE = re.compile(r"\.(tar|tgz|tar\.\w+)$")
_BATCH = re.compile(r"(data_batch_[0-9]+|test_batch|train|test)\.bin(\.gz)?")
_IMAGES = re.compile(r"(.*[-_.])?images([-_.].*)?(ubyte|\.npy|idx[0-9])(\.gz)?")
_COMPANION = re.compile(r".*(\.meta\.txt|_label_names\.txt|labels.*)|records\.json")
_SPLIT_WORDS = {"train": "train", "data_batch": "train", "test": "test", "t10k": "test", "val": "val"}


class NoSuchSplit(FileError):
    """The files are records, but of other splits."""


@dataclass(frozen=True)
class Found:
    segments: list[Segment]
    labels: np.ndarray | None
    names: list[str] | None
    split: str


def split_of(name: str) -> str | None:
    found = {split for word, split in _SPLIT_WORDS.items() if re.search(rf"(?<![a-z]){word}(?![a-z])", name.lower())}
    return found.pop() if len(found) == 1 else None


def holds_pixels(name: str) -> bool:
    return bool(_BATCH.fullmatch(name) or _IMAGES.fullmatch(name)) and name[0] != "."


def archive_members(path: Path, is_wanted: Callable[[str], bool]) -> list[Blob]:
    """The record files and their companions. Only the wanted ones are unpacked, and only into memory."""
    blobs, room = [], parsers.MOST_UNPACKED
    with files.reading(path, "a tar archive"), tarfile.open(path) as archive:
        for member in archive:
            name = Path(member.name).name.lower()
            if member.isfile() and (holds_pixels(name) or (_COMPANION.fullmatch(name) and name[0] != ".")):
                content, stream = np.empty(0, np.uint8), archive.extractfile(member)
                if stream and (is_wanted(name) or not holds_pixels(name)):
                    content = parsers.unpacked(stream, path, room * (member.size <= room))
                blobs.append(Blob(path, member.name, content))
                room -= len(content)
        parsers.unpacked(archive.fileobj, path, room)  # type: ignore[arg-type]  # the checksum comes last
    return blobs


def folder_files(folder: Path) -> list[Blob]:
    """Its own, or else those of the folder that an archive left in it."""
    for pattern in ("*", "*/*"):
        found = [Blob(path) for path in folder.glob(pattern) if path.name[0] != "." and path.is_file()]
        if any(holds_pixels(blob.name) for blob in found):
            break
    return found


def record_files(path: Path) -> list[Path]:
    """The files that records at this path may be read from: their pixels, labels and names."""
    found = [*path.glob("*"), *path.glob("*/*")] if path.is_dir() else [*path.parent.glob("*")]
    own = (
        file for file in found if holds_pixels(file.name) or re.search(r"label|\.meta\.txt$|^records\.json$", file.name)
    )
    return [path, *(file for file in own if file.is_file() and file.suffix not in (".png", ".safetensors"))]


def _pixel_files(blobs: list[Blob], path: Path, split: str) -> list[Blob]:
    """A file that lies beside its gzipped self counts once."""
    holders = sorted((blob for blob in blobs if holds_pixels(blob.name)), key=lambda blob: blob.name, reverse=True)
    if not holders:
        raise FileError(
            f"{path}: holds no CIFAR batches in the binary version, no MNIST files and no records from pack"
        )
    if len({Path(blob.member or blob.path).parent for blob in holders}) > 1:
        raise FileError(f"{path}: holds several sets of records; name the folder of one")
    own = {blob.name.removesuffix(".gz"): blob for blob in holders if (split_of(blob.name) or "train") == split}
    if not own:
        others = " and ".join(sorted({split_of(blob.name) or "train" for blob in holders}))
        raise NoSuchSplit(f"{path}: has no {split} records, only {others}")
    if len(own) > 1 and not all(name.startswith("data_batch") for name in own):
        raise FileError(f"{path}: holds several sets of {split} records ({', '.join(sorted(own))}); name one file")
    return [own[name] for name in sorted(own, key=lambda name: (len(name), name))]


def _companion(blobs: list[Blob], pattern: str) -> Blob | None:
    return min((blob for blob in blobs if re.fullmatch(pattern, blob.name)), key=lambda blob: blob.name, default=None)


def read_description(blob: Blob) -> dict[str, Any]:
    with files.reading(blob.path, "a description of packed records"), blob.open() as file:
        description = json.load(file)
        files.check_version(blob, description, FORMAT_VERSION)
        return description | {"classes": description["classes"] and [*map(str, description["classes"])]}


def _cifar(own: list[Blob], blobs: list[Blob], coarse: bool, split: str) -> Found:
    segments = []
    for blob in own:
        with files.reading(blob.path, "a CIFAR batch"):
            segments.append((blob := blob.gunzipped()).segment(parsers.cifar_layout(blob)))
    is_100 = segments[0].layout == parsers.CIFAR_100
    if coarse and not is_100:
        raise ArgumentError(f"coarse labels are CIFAR-100's, but {own[0]} has one label for each record")
    kind, usual = ("coarse", 20) if coarse else ("fine", 100) if is_100 else ("", 10)
    listing = _companion(blobs, rf"{kind}_label_names\.txt") or _companion(blobs, r".*\.meta\.txt" * (not coarse))
    names = (listing and parsers.read_names(listing)) or [*map(str, range(usual))]
    labels = [parsers.label_bytes(segment, int(kind == "fine")) for segment in segments]
    for blob, values in zip(own, labels, strict=True):
        if values.max() >= len(names):
            known = f"{listing} names {len(names)} classes" if listing else f"CIFAR's run from 0 to {usual - 1}"
            raise FileError(f"{blob}: record {values.argmax()} has the label {values.max()}, but {known}")
    return Found(segments, np.concatenate(labels), names, split)


def _array(images: Blob, blobs: list[Blob], split: str) -> Found:
    wanted = re.escape(images.name.removesuffix(".gz")).replace("images", "labels")
    labels = _companion(blobs, re.sub("idx[0-9]", "idx1", wanted) + r"(\.gz)?") if "images" in images.name else None
    described = _companion(blobs, DESCRIPTION) if images.name == f"{split}-images.npy" else None
    names = read_description(described)["classes"] if described else None
    if names and not labels:
        raise FileError(f"{images}: has lost its labels, {split}-labels.npy")
    segment = parsers.read_images(images, is_channel_first=bool(described))
    return Found([segment], parsers.read_labels(labels) if labels else None, names, split)


def is_one_file(path: Path) -> bool:
    return not path.is_dir() and not _ARCHIVE.search(path.name.lower())


def find(path: Path, split: str | None, shape: Any, coarse: bool) -> Found:
    if not path.exists():
        raise FileError(f"{path}: no such file or folder")
    if is_one_file(path):
        own, named = [Blob(path)], split_of(path.name)
        if split and named and split != named:
            raise FileError(f"{path}: holds {named} records by its name, but split={split!r}")
        split = split or named or "train"
        blobs = [Blob(file) for file in path.parent.iterdir() if file.name[0] != "." and file.is_file()]
    else:
        split = split or "train"
        blobs = (
            folder_files(path) if path.is_dir() else archive_members(path, lambda n: (split_of(n) or "train") == split)
        )
        own = _pixel_files(blobs, path, split)
    if shape is not None:
        if not is_one_file(path):
            raise ArgumentError("shape is for one file of bare pixels")
        with files.reading(path, "a file of pixels"):
            return Found([own[0].gunzipped().segment(parsers.bare_layout(shape))], None, None, split)
    if re.search(r"\.bin(\.gz)?$", own[0].name):
        return _cifar(own, blobs, coarse, split)
    if coarse:
        raise ArgumentError(f"coarse labels are CIFAR-100's, but {own[0]} is no CIFAR batch")
    return _array(own[0], blobs, split)
