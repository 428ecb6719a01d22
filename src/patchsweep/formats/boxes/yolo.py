"""YOLO: a text file for each image. A line is a class number, then a box's middle and size as shares of the image."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from patchsweep import forks
from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.boxes.annotated import Annotation, Box, checked_size, child, lines_of
from patchsweep.formats.boxes.yolo_description import Description

MOST_CLASSES = 100_000
_OVERHANG = 0.5  # a share further outside the image than this is taken for pixels
_NOT_LABELS = ("classes", "labels", "train", "val", "valid", "test", "readme")
_ALIASES = {"val": ("val", "valid"), "valid": ("valid", "val")}
_Labelled = tuple[Path, Path | None]  # an image, and its text file if it has one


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


def is_described(root: Path) -> bool:
    """Whether a folder holds a YAML file that lists splits, wherever those lie."""
    with contextlib.suppress(FileError, IndexError):
        return bool(Description.read(files.files_in(root, [".yaml", ".yml"])[0]).splits)
    return False


def _label_files(folder: Path) -> list[Path]:
    return files.files_in(folder, [".txt"]) if folder.is_dir() else []


def _listed_names(root: Path, labels: Path) -> list[str] | None:
    listing = child(root, "classes.txt", "obj.names", "classes.names", "labels.txt") or child(labels, "classes.txt")
    return [name for _, name in lines_of(listing)] if listing else None


def _rows(path: Path, key_point_values: int = 0) -> list[tuple[int, int, np.ndarray]]:
    """Each line's number, class and corners. A polygon gives the box around it. Key points are left out."""
    rows = []
    for number, line in lines_of(path):
        try:
            label, *values = map(float, line.split())
        except ValueError:
            label, values = -1, []
        if key_point_values and len(values) not in (4, 4 + key_point_values):
            raise FileError(
                f"{path}: line {number} must be a class, a box and the {key_point_values} values of kpt_shape"
            )
        values = values[:4] if key_point_values else values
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


def _annotation(names: list[str], key_point_values: int, image: Path, text: Path | None) -> Annotation:
    size, boxes = checked_size(image, (0, 0), image), []
    for number, label, corners in _rows(text, key_point_values) if text else ():
        if label >= len(names):
            raise FileError(f"{text}: line {number} has the unknown class {label}; {len(names)} are named")
        boxes.append(Box(names[label], (corners * (size[::-1] * 2)).tolist()))
    return Annotation(str(text or image), image, image.stem, size, boxes)


def _whole_folder(images: Path, labels: Path) -> list[_Labelled]:
    texts = files.by_stem(_label_files(labels))
    pictures = files.by_stem(files.files_in(images, files.PICTURE_SUFFIXES))
    files.tell_passed_over(images, [*pictures.values(), *files.subfolders(images)])
    pairs = [(image, texts.pop(key, None)) for key, image in pictures.items()]
    if lone := [text for key, text in texts.items() if key.partition(".")[0] not in _NOT_LABELS]:
        raise FileError(f"{lone[0]}: its PNG, JPEG or TIFF image is missing from {images}")
    return pairs


def _labels_folder(images: Path) -> Path:
    """As Ultralytics finds it: the last `images` of the path becomes `labels`. Without one, they share the folder."""
    for folder in (images, *images.parents):
        if folder.name.lower() == "images":
            labels = child(folder.parent, "labels")
            if labels and labels.is_dir() and not _label_files(images):
                for part in images.relative_to(folder).parts:
                    labels = child(labels, part) or labels / part
                return labels
            break
    return images


def _from_description(entries: Iterable[Path], description: Description, images: Path | None) -> list[_Labelled]:
    """An entry is a folder of images, at any depth, or a text file that lists them."""
    found: list[_Labelled] = []
    for entry in entries:
        if entry.is_dir():
            for folder in (entry, *sorted(path for path in entry.rglob("[!.]*") if path.is_dir())):
                found += _whole_folder(images if images and folder == entry else folder, _labels_folder(folder))
            continue
        listed = description.images_listed_in(entry)
        texts = {each: files.by_stem(_label_files(_labels_folder(each))) for each in {path.parent for path in listed}}
        found += [(images / path.name if images else path, texts[path.parent].get(files.key(path))) for path in listed]
    return [*dict(found).items()]  # splits may overlap


def _of_split(root: Path, splits: Sequence[str], split: str | None) -> Sequence[str]:
    own = [name for name in _ALIASES.get(split, [split.lower()]) if name in splits][:1] if split else splits
    if not own:
        raise FileError(f"{root}: has no split {split!r}, only {', '.join(filter(None, splits)) or 'the whole'}")
    return own


def read(
    root: Path, split: str | None, images: Path | None, described: Path | None, given: list[str] | None
) -> tuple[list[Annotation], list[str]]:
    """The splits are the YAML file's, or else the folders'. An image with no label file has no boxes."""
    described = described or next(iter(files.files_in(root, [".yaml", ".yml"])), None)
    description = Description.read(described) if described else None
    if description and description.splits:
        entries = (
            path for name in _of_split(root, [*description.splits], split) for path in description.paths_of(name)
        )
        pairs, names = _from_description(entries, description, images), description.names
    else:
        splits = folders(root)
        own = [splits[name] for name in _of_split(root, [*splits], split)]
        pairs = [pair for folder, labels in own for pair in _whole_folder(images or folder, labels)]
        names = (
            (description.names if description else _listed_names(root, own[0][1])) or given or _numbered_classes(splits)
        )
    key_point_values = description.key_point_values if description else 0
    return [*forks.each(lambda pair: _annotation(names, key_point_values, *pair), pairs)], names
