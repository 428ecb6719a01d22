"""COCO: one JSON file of images, categories and boxes given as x, y, width and height."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from patchsweep import forks
from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.boxes.annotated import Annotation, Box, checked_size, child, inside


def annotation_files(root: Path) -> list[Path]:
    """Of instances, where captions and key points lie beside them."""
    found = files.files_in(folder, [".json"]) if (folder := child(root, "annotations") or root).is_dir() else []
    return [path for path in found if "instances" in path.name.lower()] or [
        path for path in found if folder != root or "annotations" in path.name.lower()
    ]


def pick_file(root: Path, found: list[Path], split: str | None) -> Path:
    own = [path for path in found if not split or re.search(rf"(?<![a-z]){re.escape(split)}(?![a-z])", path.stem, re.I)]
    if len(own) != 1:
        raise FileError(f"{root}: has {', '.join(path.name for path in found)}; name one of those, or its split")
    return own[0]


def load(path: Path) -> Any:
    with files.reading(path, "JSON"):
        return json.loads(path.read_bytes())


def entries(path: Path, listed: Any, kind: str, **fields: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each entry of a list with its place, once it has these fields in these types."""
    if not isinstance(listed, list):
        raise FileError(f"{path}: has no list of {kind}, so it is not in COCO's format")
    for number, entry in enumerate(listed):
        for field, types in fields.items():
            if isinstance(entry, dict) and isinstance(entry.get(field), float) and entry[field].is_integer():
                entry[field] = int(entry[field])  # as pandas writes ids
            if not isinstance(entry, dict) or not isinstance(entry.get(field), types):
                raise FileError(f"{path}: {kind}[{number}] lacks a valid {field}{', a whole number' * (types is int)}")
        yield f"{path}: {kind}[{number}]", entry


def _numbers(values: list[Any], count: int, name: str, source: str) -> list[float]:
    if len(values) != count or not all(type(value) in (int, float) and abs(value) < 1e30 for value in values):
        raise FileError(f"{source}: its {name} must be {count} numbers")
    return values


def corners_of(entry: dict[str, Any], source: str) -> tuple[float, ...]:
    x, y, width, height = _numbers(entry["bbox"], 4, "bbox", source)
    if min(width, height) < 0:
        raise FileError(f"{source}: its bbox has a negative size")
    return x, y, x + width, y + height


def _flag(entry: dict[str, Any], name: str, source: str) -> bool:
    if entry.get(name) not in (None, 0, 1):
        raise FileError(f"{source}: its {name} must be 0 or 1")
    return bool(entry.get(name))


def _image_folder(path: Path, first_name: str) -> Path:
    """`annotations/instances_val2017.json` goes with `val2017`."""
    split, root = path.stem.rpartition("_")[2], path.absolute().parent.parent
    folders = root / split, root / "images" / split, path.parent, path.parent / "images", root / "images", root
    return next((folder for folder in folders if inside(folder, first_name).is_file()), folders[0])


def _by_id(path: Path, content: dict[str, Any], kind: str, **fields: Any) -> dict[Any, tuple[str, dict[str, Any]]]:
    found: dict[Any, tuple[str, dict[str, Any]]] = {}
    for source, entry in entries(path, content.get(kind), kind, **fields):
        if found.setdefault(entry["id"], (source, entry))[1] is not entry:
            raise FileError(f"{source}: repeats the id {entry['id']!r}")
    return found


def read(path: Path, images: Path | None) -> tuple[list[Annotation], dict[int, str]]:
    """With the categories' names by id. Those that share a name get their id after it."""
    content = content if isinstance(content := load(path), dict) else {}
    pictures = _by_id(path, content, "images", id=int | str, file_name=str)
    given = {
        key: entry["name"].strip() for key, (_, entry) in _by_id(path, content, "categories", id=int, name=str).items()
    }
    folded = Counter(name.casefold() for name in given.values())
    names = {key: name + f" ({key})" * (folded[name.casefold()] > 1) for key, name in sorted(given.items())}
    boxes: dict[Any, list[Box]] = {key: [] for key in pictures}
    fields = {"image_id": int | str, "category_id": int, "bbox": list}
    for source, entry in entries(path, content.get("annotations", []), "annotations", **fields):
        for field, known in (("image_id", boxes), ("category_id", names)):
            if entry[field] not in known:
                raise FileError(f"{source}: has the unknown {field} {entry[field]!r}")
        flags = _flag(entry, "iscrowd", source), _flag(entry, "ignore", source)
        boxes[entry["image_id"]].append(Box(names[entry["category_id"]], corners_of(entry, source), *flags))
    stated = []
    for source, entry in pictures.values():
        images = images or _image_folder(path, entry["file_name"])
        size = _numbers([entry.get(side) or 0 for side in ("height", "width")], 2, "height and width", source)
        stated.append((inside(images, entry["file_name"]), size, source))
    checked = zip(forks.each(lambda each: checked_size(*each), stated), stated, pictures, strict=True)
    return [Annotation(source, image, key, size, boxes[key]) for size, (image, _, source), key in checked], names
