"""Find, pair and write files. An output appears whole or not at all."""

import contextlib
import errno
import hashlib
import os
import re
import shutil
import stat
import tempfile
import unicodedata
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from patchsweep.errors import Error, FileError

PathLike = str | os.PathLike[str]
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
OPENSLIDE_SUFFIXES = (".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide")
SLIDE_SUFFIXES = (".svs", ".qptiff", *OPENSLIDE_SUFFIXES)
_FURTHER_SUFFIXES = (".tga", ".btf", ".tf8", ".zarr", ".nii", ".nii.gz", *SLIDE_SUFFIXES)
IMAGE_SUFFIXES = (*PICTURE_SUFFIXES, *_FURTHER_SUFFIXES, ".npy")
_SHAPE_SUFFIXES = (".geojson", ".json")
_HASHED_BYTES, _HASHED_ENDS = 1 << 30, 1 << 20


def is_zarr(path: Path) -> bool:
    return path.is_dir() and any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def is_folder(path: Path) -> bool:
    """As against one image, which a Zarr is too."""
    return path.is_dir() and not is_zarr(path)


def is_shapes(path: Path) -> bool:
    return suffix(path) in _SHAPE_SUFFIXES


@contextlib.contextmanager
def reading(path: Path, what: str, may_be_zarr: bool = False) -> Iterator[None]:
    """As `reporting`, for a file that is yet to be opened."""
    if not path.is_file() and not (may_be_zarr and is_zarr(path)):
        raise FileError(f"{path}: {f'is a folder, not {what}' if path.is_dir() else 'no such file'}")
    with reporting(path, what):
        yield


@contextlib.contextmanager
def reporting(path: Path, what: str) -> Iterator[None]:
    """Report any failure as this file's. Decoders raise all kinds of exception on damaged input."""
    try:
        yield
    except Error:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise FileError(f"{path}: {error.strerror or error}") from None
    except MemoryError:
        raise FileError(f"{path}: claims more values than the memory can hold") from None
    except Exception as error:
        raise FileError(f"{path}: is truncated, damaged or not {what} ({error or type(error).__name__})") from None


def check_version(source: object, description: Mapping[str, Any], newest: int) -> None:
    if (version := description["format_version"]) not in range(1, newest + 1):
        raise FileError(f"{source}: has format version {version!r}, which needs a newer patchsweep")


def suffix(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def stem(path: Path) -> str:
    """The name that a file pairs by: `a.png`, `a.TIF`, `a.ome.tif`, `a.nii.gz` and `a.svs.geojson` all give `a`."""
    name = path.name[: len(path.name) - len(suffix(path))]
    if is_shapes(path) and suffix(Path(name)) in IMAGE_SUFFIXES:
        return stem(Path(name))
    return re.sub(r"\.ome$", "", name, flags=re.IGNORECASE)


def key(path: Path) -> str:
    return unicodedata.normalize("NFC", stem(path)).casefold()


def _natural_order(path: Path) -> list[str | int]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split("([0-9]+)", key(path)))]


def list_images(path: PathLike) -> list[Path]:
    """A file itself, or the images in a folder in natural order, without hidden files."""
    path = Path(path)
    if not path.exists():
        raise FileError(f"{path}: no such file or folder")
    return list(by_stem(images_in(path)).values()) if is_folder(path) else [path]


def list_labels(path: PathLike, images: PathLike) -> list[Path]:
    """As `list_images`, with GeoJSON files. Those may lie among their images."""
    if not is_folder(path := Path(path)):
        return list_images(path)
    shapes, is_shared = files_in(path, [".geojson"]), path.resolve() in (at := Path(images).resolve(), at.parent)
    rasters = [] if shapes and is_shared else _images_in(path)
    return list(by_stem(rasters + shapes or files_in(path, [".json"]) or images_in(path)).values())


def files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """In natural order, without hidden ones."""
    found = (f for f in folder.iterdir() if suffix(f) in suffixes and f.name[0] != "." and not is_folder(f))
    return sorted(found, key=lambda file: (_natural_order(file), file.name))


def _images_in(folder: Path) -> list[Path]:
    """Arrays beside images are some other tool's results."""
    return files_in(folder, {*PICTURE_SUFFIXES, *_FURTHER_SUFFIXES}) or files_in(folder, [".npy"])


def images_in(folder: Path) -> list[Path]:
    if not (found := _images_in(folder)):
        raise FileError(f"{folder}: holds no PNG, JPEG or TIFF file, nor any other image that patchsweep reads")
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
    image_files, label_files = list_images(images), list_labels(labels, images)
    if not is_folder(Path(images)) and not is_folder(Path(labels)):
        return [(image_files[0], label_files[0])]
    unpaired = by_stem(label_files)
    pairs = [(file, unpaired.pop(key(file), None)) for file in image_files]
    if unpaired and is_folder(Path(images)):
        label = next(iter(unpaired.values()))
        raise FileError(f"{label}: there is no {what} named {stem(label)} in {images}")
    if not any(label for _, label in pairs):
        raise FileError(f"{images}: there are no labels named {stem(image_files[0])} in {labels}")
    return pairs


def digest(path: Path, whole_folder: bool = False) -> str:
    """Of a file, a Zarr, or a folder's slices with their names. Past 1 GiB, sizes and times stand in for content."""
    if not path.is_dir():
        with reading(path, "a file"):
            return _file_digest(path, path.stat().st_size <= _HASHED_BYTES, _HASHED_ENDS)
    if whole_folder or is_zarr(path):
        found = (file for file in sorted(path.rglob("*")) if file.is_file() and file.name != ".DS_Store")
        named = [(file.relative_to(path).as_posix(), file) for file in found]
    else:
        named = [(key(file), file) for file in list_images(path)]
    with reporting(path, "a folder of files"):
        is_small = sum(file.stat().st_size for _, file in named) <= _HASHED_BYTES
        digests = [(name, digest(f) if f.is_dir() else _file_digest(f, is_small, 0)) for name, f in named]
    return hashlib.sha256(ascii(digests).encode()).hexdigest()


def _file_digest(path: Path, is_whole: bool, ends: int) -> str:
    status = path.stat()
    if not is_whole and not ends:
        return f"{status.st_size} {status.st_mtime_ns}"
    with path.open("rb") as file:
        if is_whole:
            return hashlib.file_digest(file, "sha256").hexdigest()
        hashed = hashlib.sha256(f"{status.st_size} {status.st_mtime_ns}".encode() + file.read(ends))
        file.seek(-ends, os.SEEK_END)
        hashed.update(file.read(ends))
        return hashed.hexdigest()


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    """Raise unless `path` can be written. Call it before the work starts. The only folder to give way is a Zarr."""
    if path.is_dir() and not (suffix(path) == ".zarr" and is_zarr(path)):
        raise FileError(f"{path}: is a folder, but a file name is needed")
    if path.exists() and not overwrite:
        raise FileError(f"{path}: a different file is already there; replace it with --overwrite")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = error.strerror if error.errno == errno.ENOSPC else f"{folder} is not a writable folder"
        raise FileError(f"{path}: can't be written, because {cause}") from None


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()


@contextlib.contextmanager
def failing_to_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: can't be written ({error.strerror or error})") from None


def partial_of(path: Path, owner: str | None = None) -> Path:
    """A hidden name with the same ending. Under one `owner` it is always the same, so a rerun finds what was left."""
    name = uuid.uuid4() if owner is None else uuid.uuid5(uuid.NAMESPACE_URL, ascii((owner, path.name)))
    return path.with_name(f".{name.hex}.part{path.name[len(stem(path)) :]}")


@contextlib.contextmanager
def writing(*paths: Path, owner: str | None = None) -> Iterator[list[Path]]:
    """Yield hidden files, or folders, to fill. They take the paths' places, in order, only if the block succeeds."""
    partials = [partial_of(path, owner) for path in paths]
    hidden = [*partials, *(partial.with_suffix(".old") for partial in partials)]
    try:
        with failing_to_write(paths[-1]):
            for path in paths:
                path.parent.mkdir(parents=True, exist_ok=True)
            for path in hidden if owner else ():
                remove(path)
            yield partials
            for partial, path in zip(partials, paths, strict=True):
                if partial.is_dir() and path.exists():  # a folder can't replace anything in one step
                    path.rename(partial.with_suffix(".old"))
                partial.replace(path)
    finally:
        for path in hidden:
            remove(path)
