"""The YAML file of a YOLO data set, as Ultralytics reads it: the classes, the splits and the key points."""

import math
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Self

import yaml

from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.boxes.annotated import lines_of

_SPLITS = ("train", "val", "valid", "test")
_EMPTY = ("", "null", "~")


def _located(name: str, folders: list[Path]) -> Path | None:
    """A path that counts from one of these folders. Failing that, as for one from another machine, its end does."""
    given = PureWindowsPath(name)
    parts = given.parts[bool(given.anchor) :]
    whole = [Path(name)] * Path(name).is_absolute()
    tails = (folder.joinpath(*parts[first:]) for first in range(len(parts) or 1) for folder in folders)
    return next((path for path in (*whole, *tails) if path.exists()), None)


@dataclass(frozen=True)
class Description:
    path: Path
    names: list[str]
    splits: dict[str, list[str]]  # each one's folders or lists of images
    base: str  # the folder that those count from
    key_point_values: int  # after the box, in each row of a pose

    @classmethod
    def read(cls, path: Path) -> Self:
        with files.reading(path, "YAML"):
            content = yaml.load(path.read_bytes(), yaml.BaseLoader)  # which builds only text and containers
        names = content.get("names") if isinstance(content, dict) else None
        names = [names.get(str(number)) for number in range(len(names))] if isinstance(names, dict) else names
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise FileError(f"{path}: needs names, with each class in a list or under its number from 0")
        given = {name: content[name] for name in _SPLITS if content.get(name, "") not in _EMPTY}
        splits = {name: [own] if isinstance(own, str) else own for name, own in given.items()}
        if not all(isinstance(own, list) and all(isinstance(each, str) for each in own) for own in splits.values()):
            raise FileError(f"{path}: each split must be a folder, a text file of images, or a list of those")
        shape = content.get("kpt_shape", ["0", "0"])
        if not isinstance(shape, list) or len(shape) != 2 or not all(str(size).isdecimal() for size in shape):
            raise FileError(f"{path}: kpt_shape must be the number of key points and of values for each, as in [17, 3]")
        base = content.get("path")
        own_names = [name.strip() for name in names]
        return cls(path, own_names, splits, base if isinstance(base, str) else "", math.prod(map(int, shape)))

    @property
    def _roots(self) -> list[Path]:
        base = _located(self.base, [self.path.parent]) if self.base not in _EMPTY else None
        return [*filter(None, [base]), self.path.parent]

    def paths_of(self, split: str) -> list[Path]:
        found = []
        for name in self.splits[split]:
            if not (path := _located(name, self._roots)):
                raise FileError(f"{self.path}: its split {split} names {name}, which is not in {self._roots[0]}")
            found.append(path)
        return found

    def images_listed_in(self, listing: Path) -> list[Path]:
        found, folders = [], [listing.parent, *self._roots]
        for number, name in lines_of(listing):
            if not (path := _located(name, folders)):
                raise FileError(f"{listing}: line {number} names the image {name}, which is missing")
            found.append(path)
        return found
