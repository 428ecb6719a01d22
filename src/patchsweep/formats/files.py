"""Find, pair and write files. An output appears whole or not at all."""

import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import unicodedata
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from patchsweep.errors import Error, FileError

PathLike = str | os.PathLike[str]
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")


@contextlib.contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Report any failure as this file's. Decoders raise all kinds of exception on damaged input."""
    if not path.is_file():
        raise FileError(f"{path}: {f'is a folder, not {what}' if path.is_dir() else 'no such file'}")
    try:
        yield
    except Error:
        raise
    except PermissionError as error:
        raise FileError(f"{path}: {error.strerror}") from None
    except Exception as error:
        raise FileError(f"{path}: is truncated, damaged or not {what} ({error or type(error).__name__})") from None


def check_version(source: object, description: Mapping[str, Any], known: int) -> None:
    if (version := description["format_version"]) != known:
        raise FileError(f"{source}: has format version {version!r}, which needs a newer patchsweep")


def stem(path: Path) -> str:
    """The name that a file pairs by: `a.png`, `a.TIF` and `a.ome.tif` all give `a`."""
    return re.sub(r"\.ome$", "", path.stem, flags=re.IGNORECASE)


def key(path: Path) -> str:
    return unicodedata.normalize("NFC", stem(path)).casefold()


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split("([0-9]+)", key(path)))]


def list_images(path: PathLike) -> list[Path]:
    """A file itself, or the images in a folder in natural order, without hidden files."""
    path = Path(path)
    if not path.exists():
        raise FileError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    return list(by_stem(images_in(path)).values())


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """In natural order, without hidden ones."""
    found = (f for f in folder.iterdir() if f.suffix.lower() in suffixes and f.name[0] != "." and not f.is_dir())
    return sorted(found, key=lambda file: (_natural_order(file), file.name))


def images_in(folder: Path) -> list[Path]:
    if not (found := files_in(folder, IMAGE_SUFFIXES)):
        raise FileError(f"{folder}: holds no PNG, JPEG or TIFF file")
    return found


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))


def by_stem(files: Sequence[Path]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in files:
        if found.setdefault(key(file), file) is not file:
            raise FileError(f"{found[key(file)]} and {file} have the same stem; rename or move one")
    return found


def pair(images: PathLike, labels: PathLike, what: str) -> list[tuple[Path, Path | None]]:
    """Each image with the labels of the same stem, if it has any. Two single files pair whatever their names.

    Labels that lack their image are an error, unless one image was picked against a whole folder of labels.
    """
    image_files, label_files = list_images(images), list_images(labels)
    if not Path(images).is_dir() and not Path(labels).is_dir():
        return [(image_files[0], label_files[0])]
    unpaired = by_stem(label_files)
    pairs = [(file, unpaired.pop(key(file), None)) for file in image_files]
    if unpaired and Path(images).is_dir():
        label = next(iter(unpaired.values()))
        raise FileError(f"{label}: there is no {what} named {stem(label)} in {images}")
    if not any(label for _, label in pairs):
        raise FileError(f"{images}: there are no labels named {stem(image_files[0])} in {labels}")
    return pairs


def digest(path: Path) -> str:
    """Of a file, or of a folder's slices with their names."""
    if path.is_dir():
        return hashlib.sha256(ascii([(key(file), digest(file)) for file in list_images(path)]).encode()).hexdigest()
    with reading(path, "a file"), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    """Raise unless `path` can be written. Call it before the work starts."""
    if path.is_dir():
        raise FileError(f"{path}: is a folder, but a file name is needed")
    if path.exists() and not overwrite:
        raise FileError(f"{path}: a different file is already there; replace it with --overwrite")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        raise FileError(f"{path}: can't be written, because {folder} is not a writable folder") from None


@contextlib.contextmanager
def writing(*paths: Path) -> Iterator[list[Path]]:
    """Yield hidden files, or folders, to fill. They take the paths' places only if the block succeeds."""
    partials = [path.with_name(f".{uuid.uuid4().hex}.part{path.name[len(stem(path)) :]}") for path in paths]
    try:
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
        yield partials
        for partial, path in [*zip(partials, paths, strict=True)]:
            if partial.is_dir() and path.exists():  # a folder can't replace anything in one step
                partials.append(path.rename(partial.with_suffix(".old")))
            partial.replace(path)
    except OSError as error:
        raise FileError(f"{paths[0]}: can't be written ({error.strerror or error})") from None
    finally:
        for partial in partials:
            with contextlib.suppress(OSError):
                shutil.rmtree(partial) if partial.is_dir() and not partial.is_symlink() else partial.unlink()
