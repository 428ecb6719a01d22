"""Pascal VOC: an XML file for each image, whose boxes count pixels from 1 and include both ends."""

import contextlib
from pathlib import Path
from typing import Any

import defusedxml
import defusedxml.ElementTree

from patchsweep import forks
from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.boxes.annotated import Annotation, Box, checked_size, child, inside, lines_of

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def annotation_folder(root: Path) -> Path | None:
    """`Annotations`, or the folder itself if the files lie beside their images."""
    folders = (folder for folder in (child(root, "annotations"), root) if folder and folder.is_dir())
    return next((folder for folder in folders if files.files_in(folder, [".xml"])), None)


def _parsed(path: Path) -> Any:
    with files.reading(path, "a VOC annotation"):
        try:
            root = defusedxml.ElementTree.parse(path).getroot()
        except defusedxml.DefusedXmlException:
            raise FileError(f"{path}: declares XML entities, which are never expanded") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise FileError(f"{path}: holds <{root.tag}>, not a VOC <annotation>")
    return root


def _text(element: Any, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _number(element: Any, tag: str, source: str, default: str = "") -> float:
    try:
        return float(_text(element, tag) or default)
    except ValueError:
        raise FileError(f"{source}: its {tag} is {_text(element, tag)!r}, not a number") from None


def _box(element: Any, source: str) -> Box:
    x1, y1, x2, y2 = (_number(element, f"bndbox/{tag}", source) for tag in ("xmin", "ymin", "xmax", "ymax"))
    name, flag = _text(element, "name"), _text(element, "difficult").lower()
    if not name or flag not in _FLAGS:
        raise FileError(f"{source}: needs a name, and 0 or 1 for difficult")
    # Equal ends are a stray click, which stays empty and is dropped.
    return Box(name, (x1 - (x2 > x1), y1 - (y2 > y1), x2, y2), is_difficult=_FLAGS[flag])


def _split_files(root: Path, split: str, annotations: dict[str, Path]) -> list[Path]:
    sets = child(child(root, "imagesets") or root, "main")
    if not sets or not (listing := child(sets, f"{split}.txt")):
        raise FileError(f"{root}: has no split {split!r}, which would be ImageSets/Main/{split}.txt")
    chosen = {}
    for number, line in lines_of(listing):
        keys = (files.key(Path(name)) for name in (f"{line}.xml", f"{line.split()[0]}.xml", Path(line).name or "."))
        if not (key := next((key for key in keys if key in annotations), None)):
            raise FileError(f"{listing}: line {number} names {line!r}, which has no annotation")
        chosen[key] = annotations[key]
    return [*chosen.values()]


def read(root: Path, folder: Path, split: str | None, images: Path | None) -> tuple[list[Annotation], list[str]]:
    """The classes are those of the whole root, so that every split numbers them alike."""
    annotations, images = (
        files.by_stem(files.files_in(folder, [".xml"])),
        images or child(root, "jpegimages", "images") or root,
    )
    pictures = {files.key(path): path for path in files.files_in(images, files.PICTURE_SUFFIXES)}
    own = _split_files(root, split, annotations) if split else [*annotations.values()]

    def annotation(path: Path) -> Annotation:
        element = _parsed(path)
        image = pictures.get(files.key(path)) or inside(images, _text(element, "filename") or f"{path.stem}.jpg")
        stated = [_number(element, f"size/{tag}", str(path), "0") for tag in ("height", "width")]
        boxes = [_box(each, f"{path}: object {number}") for number, each in enumerate(element.findall("object"), 1)]
        return Annotation(str(path), image, path.stem, checked_size(image, stated, path), boxes)

    found = [*forks.each(annotation, own)]
    names = {box.name for each in found for box in each.boxes}
    for path in {*annotations.values()} - {*own}:
        with contextlib.suppress(FileError):  # it is reported when its own split is opened
            names.update(filter(None, (_text(each, "name") for each in _parsed(path).findall("object"))))
    return found, sorted(names, key=lambda name: (name.casefold(), name))
