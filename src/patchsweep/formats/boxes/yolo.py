"""YOLO: a text file for each image. A line is a class number, then a box's middle and size as shares of the image."""

import contextlib
from pathlib import Path

import numpy as np
import yaml

from patchsweep import forks
from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.boxes.annotated import Annotation, Box, checked_size, child, lines_of

MOST_CLASSES = 100_000
_OVERHANG = 0.5  # a share further outside the image than this is taken for pixels
_NOT_LABELS = ("classes", "labels", "train", "val", "valid", "test", "readme")
_ALIASES = {"val": ("val", "valid"), "valid": ("valid", "val")}


def folders(root: Path) -> dict[str, tuple[Path, Path]]:
    """Each split's images and labels: `images/train`, `train/images`, or with no split `images` or the root itself."""
    found: dict[str, tuple[Path, Path]] = {}
    for name, parent in [("", root), *((folder.name.lower(), folder) for folder in files.subfolders(root))]:
        if (images := child(parent, "images")) and images.is_dir() and (labels := child(parent, "labels")):
            found[name] = images, labels
            found |= {
                own.name.lower(): (own, child(labels, own.name) or labels / own.name)
                for own in files.subfolders(images)
            }
    return found or ({"": (root, root)} if _label_files(root) and files.files_in(root, files.PICTURE_SUFFIXES) else {})


def _label_files(folder: Path) -> list[Path]:
    return files.files_in(folder, [".txt"]) if folder.is_dir() else []


def _names(root: Path, labels: Path, described: Path | None) -> list[str] | None:
    if described := described or next(iter(files.files_in(root, [".yaml", ".yml"])), None):
        with files.reading(described, "YAML"):
            content = yaml.load(described.read_bytes(), yaml.BaseLoader)  # which builds only text and containers
        names = content.get("names") if isinstance(content, dict) else None
        names = [names.get(str(number)) for number in range(len(names))] if isinstance(names, dict) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise FileError(f"{described}: needs names, with each class in a list or under its number from 0")
        return [name.strip() for name in names]
    listing = child(root, "classes.txt", "obj.names", "classes.names", "labels.txt") or child(labels, "classes.txt")
    return [name for _, name in lines_of(listing)] if listing else None


def _rows(path: Path) -> list[tuple[int, int, np.ndarray]]:
    """Each line's number, class and corners. A polygon gives the box around it."""
    rows = []
    for number, line in lines_of(path):
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        if not (0 <= label < MOST_CLASSES and label % 1 == 0) or len(values) < 4 or len(values) % 2:
            raise FileError(
                f"{path}: line {number} must be a class number and then x, y, width and height, or a polygon"
            )
        points, is_box = np.reshape(values, (-1, 2)), len(values) == 4
        if not (abs(points - 0.5) <= 0.5 + _OVERHANG).all() or (is_box and points[1].min() < 0):
            raise FileError(f"{path}: line {number} must give shares of the image from 0 to 1, not pixels")
        ends = (points[0] - points[1] / 2, points[0] + points[1] / 2) if is_box else (points.min(0), points.max(0))
        rows.append((number, int(label), np.concatenate(ends)))
    return rows


def _numbered_classes(splits: dict[str, tuple[Path, Path]]) -> list[str]:
    largest = 0
    for path in (path for _, labels in splits.values() for path in _label_files(labels)):
        with contextlib.suppress(FileError):  # it is reported when its own split is read
            largest = max([largest, *(label for _, label, _ in _rows(path))])
    return [*map(str, range(largest + 1))]


def _annotation(names: list[str], image: Path, text: Path | None) -> Annotation:
    size, boxes = checked_size(image, (0, 0), image), []
    for number, label, corners in _rows(text) if text else ():
        if label >= len(names):
            raise FileError(f"{text}: line {number} has the unknown class {label}; {len(names)} are named")
        boxes.append(Box(names[label], (corners * (size[::-1] * 2)).tolist()))
    return Annotation(str(text or image), image, image.stem, size, boxes)


def read(
    root: Path, split: str | None, images: Path | None, described: Path | None, given: list[str] | None
) -> tuple[list[Annotation], list[str]]:
    """An image with no label file has no boxes."""
    splits = folders(root)
    own = (
        [*splits.values()]
        if not split
        else [splits[n] for n in _ALIASES.get(split, [split.lower()]) if n in splits][:1]
    )
    if not own:
        raise FileError(f"{root}: has no split {split!r}, only {', '.join(filter(None, splits)) or 'the whole'}")
    names, found = _names(root, own[0][1], described) or given or _numbered_classes(splits), list[Annotation]()
    for folder, labels in own:
        texts = files.by_stem(_label_files(labels))
        pictures = files.by_stem(files.files_in(images or folder, files.PICTURE_SUFFIXES))
        pairs = [(image, texts.pop(key, None)) for key, image in pictures.items()]
        found += forks.each(lambda pair: _annotation(names, *pair), pairs)
        if lone := [text for key, text in texts.items() if key.partition(".")[0] not in _NOT_LABELS]:
            raise FileError(f"{lone[0]}: its PNG, JPEG or TIFF image is missing from {images or folder}")
    return found, names
