"""Images with labelled boxes, from Pascal VOC, COCO or YOLO annotations."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.boxes import coco, voc, yolo
from patchsweep.formats.boxes.annotated import Annotated, Annotation, check_corners, child, clipped, has_area, is_broken


class NotBoxes(FileError):
    """The path holds none of the three formats."""


def _read(
    path: Path, split: str | None, images: Path | None, classes: list[str] | None
) -> tuple[list[Annotation], list[str], dict[str, int]]:
    """The annotations, their classes, and COCO's id for each."""
    if path.suffix.lower() in (".yaml", ".yml"):
        return *yolo.read(path.parent, split, images, path, classes), {}
    if path.suffix.lower() == ".json" and not path.is_dir():
        annotations, names = coco.read(path, images)
        return annotations, [*names.values()], {name: key for key, name in names.items()}
    if not path.is_dir():
        raise NotBoxes(
            f"{path}: {'is not a folder, a .json or a .yaml' if path.exists() else 'no such file or folder'}"
        )
    if folder := voc.annotation_folder(path):
        return *voc.read(path, folder, split, images), {}
    if found := coco.annotation_files(path):
        return _read(coco.pick_file(path, found, split), None, images, classes)
    if split and (own := child(path, split)) and (voc.annotation_folder(own) or coco.annotation_files(own)):
        return _read(own, None, images, classes)
    if yolo.folders(path) or yolo.is_described(path):
        return *yolo.read(path, split, images, None, classes), {}
    raise NotBoxes(f"{path}: holds no VOC, COCO or YOLO annotations")


def _numbered(names: list[str], annotations: list[Annotation], path: object) -> dict[str, int]:
    numbers: dict[str, int] = {}
    for number, name in enumerate(names, 1):
        if not name:
            raise FileError(f"{path}: its class number {number} has an empty name")
        if (first := numbers.setdefault(name.casefold(), number)) != number:
            source = next((each.source for each in annotations if any(box.name == name for box in each.boxes)), path)
            raise FileError(f"{source}: the class {name!r} repeats {names[first - 1]!r}; list each once in classes=")
    return numbers


def _annotated(annotations: list[Annotation], numbers: dict[str, int]) -> tuple[tuple[Annotated, ...], int, int]:
    """With how many boxes were clipped, and how many dropped. All images' boxes are checked at once."""
    boxes = [box for each in annotations for box in each.boxes]
    owners = np.arange(len(annotations)).repeat([len(each.boxes) for each in annotations])
    labels = np.array([numbers.get(box.name.casefold(), 0) for box in boxes], np.int64)
    stated = np.array([box.corners for box in boxes], float).reshape(-1, 4)
    if (is_bad := (labels == 0) | is_broken(stated)).any():
        source = annotations[owner := owners[first := is_bad.argmax()]].source
        if not labels[first]:
            raise FileError(f"{source}: has the unknown class {boxes[first].name!r}")
        check_corners(stated[owners == owner], source)
    kept = has_area(corners := clipped(stated, np.array([each.size for each in annotations])[owners]))
    flags = np.array([(box.is_crowd, box.is_difficult) for box in boxes], bool).reshape(-1, 2)
    columns, here = (corners[kept], labels[kept], *flags[kept].T), Path.cwd()
    spans = itertools.pairwise(owners[kept].searchsorted(range(len(annotations) + 1)).tolist())
    items = (
        Annotated(here / each.image, each.id, each.size, *(column[start:stop] for column in columns))
        for each, (start, stop) in zip(annotations, spans, strict=True)
    )
    changed = (abs(corners - stated) > 1).any(1)  # rounding, or VOC counted from 0, is not
    return tuple(items), int(changed[kept].sum()), int((~kept).sum())


@dataclass(frozen=True, eq=False, repr=False)
class BoxDataset:
    """`dataset[i]` is an `Annotated` image. Label `n` is `classes[n - 1]`, which leaves 0 for the background.

    Boxes are clipped to their image, and those with no area are left out. `clipped` and `dropped` count them.
    """

    items: tuple[Annotated, ...]
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]  # COCO's for each class, or else its label
    clipped: int
    dropped: int

    @classmethod
    def open(
        cls,
        path: files.PathLike,
        split: str | None = None,
        *,
        images: files.PathLike | None = None,
        classes: Sequence[str] | None = None,
    ) -> Self:
        """Read and check every annotation, and the size of every image.

        Args:
            path: a VOC root, a COCO JSON file or its root, or a YOLO root or its YAML file.
            split: such as "train". By default the whole.
            images: their folder, if it is not the format's usual one.
            classes: the names in the order of their labels, in any letter case. Any other class is then an error.
        """
        given = None if classes is None else [*classes]
        if images is not None and not Path(images).is_dir():
            raise FileError(f"{images}: no such folder")
        annotations, found, ids = _read(Path(path), split, None if images is None else Path(images), given)
        names = given or found
        numbers = _numbered(names, annotations, path)
        if not annotations:
            raise FileError(f"{path}: has no images{f' in the split {split!r}' if split else ''}")
        items, changed, dropped = _annotated(annotations, numbers)
        folded = {name.casefold(): key for name, key in ids.items()}
        keys = tuple(folded.get(name, number) for name, number in numbers.items())
        return cls(items, tuple(names), keys, changed, dropped)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, number: int) -> Annotated:
        return self.items[number]

    def __iter__(self) -> Iterator[Annotated]:
        return iter(self.items)

    def __repr__(self) -> str:
        boxes = f"{sum(len(item.boxes) for item in self):,} boxes in {len(self.classes)} classes"
        return f"{len(self):,} images with {boxes}; {self.clipped:,} clipped, and {self.dropped:,} with no area dropped"
