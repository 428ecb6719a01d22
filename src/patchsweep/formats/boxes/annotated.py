"""One image with its boxes, and the checks that every annotation format shares."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.readers import upright_size
from patchsweep.geometry import show_shape

_PLAIN_NAME = re.compile(r"\w[\w.-]*")


class Box(NamedTuple):
    """As its file has it: x1, y1, x2, y2 in pixels from the image's corner."""

    name: str
    corners: Sequence[float]
    is_crowd: bool = False
    is_difficult: bool = False


class Annotation(NamedTuple):
    source: str  # the file, for messages
    image: Path
    id: int | str
    size: tuple[int, int]  # upright
    boxes: list[Box]


@dataclass(frozen=True, eq=False)
class Annotated:
    """`boxes` is float32 (M, 4) of x1, y1, x2, y2 inside the upright image, whose `size` is (height, width)."""

    image: Path
    id: int | str  # COCO's, or else the image's stem
    size: tuple[int, int]
    boxes: np.ndarray
    labels: np.ndarray  # int64, from 1
    is_crowd: np.ndarray
    is_difficult: np.ndarray


def checked_size(image: Path, stated: Sequence[float], source: object) -> tuple[int, int]:
    """The image's own. Annotations that state none, or 0, are trusted."""
    if not image.is_file():
        raise FileError(f"{source}: its image {image} is missing")
    size, orientation = upright_size(image)
    if all(stated) and tuple(stated) != size:
        turned = f", upright by its EXIF orientation {orientation}" * (orientation != 1)
        sizes = f"{stated[0]:g}x{stated[1]:g} pixels, but {image} has {show_shape(size)}{turned}"
        raise FileError(f"{source}: is for {sizes}")
    return size


def clipped(corners: np.ndarray, size: Any) -> np.ndarray:
    """To one height and width, or to a pair for each box."""
    return corners.astype(float).reshape(-1, 4).clip(0, np.tile(np.flip(size, -1), 2)).astype(np.float32)


def has_area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] > boxes[:, :2]).all(1)  # type: ignore[return-value]


def is_broken(corners: np.ndarray) -> np.ndarray:
    return ~(np.isfinite(corners).all(1) & (corners[:, 2:] >= corners[:, :2]).all(1))


def check_corners(corners: np.ndarray, source: object) -> None:
    if (broken := is_broken(corners)).any():
        raise FileError(f"{source}: box {broken.argmax() + 1} is not finite, or ends before it starts")


def inside(folder: Path, name: str) -> Path:
    """The file that an annotation names. A path from another machine, or out of the folder, counts by its end."""
    if _PLAIN_NAME.fullmatch(name):
        return folder / name
    given = PureWindowsPath(name)
    is_relative = not given.anchor and ".." not in given.parts
    return whole if is_relative and (whole := folder.joinpath(*given.parts)).is_file() else folder / given.name


def child(folder: Path, *names: str) -> Path | None:
    """The first of these in a folder, in any letter case."""
    found = {path.name.lower(): path for path in folder.iterdir()} if folder.is_dir() else {}
    return next((found[name.lower()] for name in names if name.lower() in found), None)


def lines_of(path: Path) -> list[tuple[int, str]]:
    """Those that are not blank, stripped and with their numbers."""
    with files.reading(path, "UTF-8 text"):
        text = path.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it holds zero bytes")
    return [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1) if line.strip()]
