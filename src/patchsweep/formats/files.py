"""Name, list, pair and hash files, and report a failure to read one."""

import contextlib
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from patchsweep.errors import Error, FileError, notify, some_of
from patchsweep.formats import companions

PathLike = str | os.PathLike[str]
Identity = tuple[int, int]  # a file's device and inode
PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
OPENSLIDE_SUFFIXES = (".ndpi", ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide")
SLIDE_SUFFIXES = (".svs", ".qptiff", *OPENSLIDE_SUFFIXES)
_FURTHER_SUFFIXES = (".tga", ".btf", ".tf8", ".zarr", ".nii", ".nii.gz", *SLIDE_SUFFIXES)
IMAGE_SUFFIXES = (*PICTURE_SUFFIXES, *_FURTHER_SUFFIXES, ".npy")
_SHAPE_SUFFIXES = (".geojson", ".json")
_HASHED_BYTES, _HASHED_ENDS = 1 << 30, 1 << 20
RESULT_FOLDERS = ("previews", "probabilities", "uncertainty")
_LITTER = re.compile(r"\.ds_store|\._.*|thumbs\.db|desktop\.ini|__macosx", re.IGNORECASE)
# Notes, tables, code, models and sidecars, which nobody expects to be labelled.
_NO_IMAGE = re.compile(
    r"|\.(txt|md|rst|log|csv|tsv|xlsx?|ods|docx?|json|geojson|xml|ome|ya?ml|toml|ini|py|ipynb|sh|safetensors|checkpoint"
    r"|onnx|pth?|t7|msk|ovr|prj|wld|(tf|tiff?|pg|png|jg|jpe?g|ta|tga)w)"
)


def identity(path: PathLike) -> Identity | None:
    """The same for a file or folder through any link or letter case, and None if there is none."""
    try:
        status = os.stat(path)  # noqa: PTH116  # as a Path, "" would be the current folder
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def is_litter(name: str) -> bool:
    """Whether a file is one that macOS or Windows leaves in folders."""
    return bool(_LITTER.fullmatch(name))


def is_zarr(path: Path) -> bool:
    """napari leaves an empty group's zarr.json in the folders above labels that it opens, and those stay folders."""
    if not path.is_dir() or not any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup")):
        return False
    with contextlib.suppress(OSError, ValueError, AttributeError):
        said = json.loads((path / "zarr.json").read_bytes())
        return suffix(path) == ".zarr" or said.get("node_type") != "group" or bool(said.get("attributes"))
    return True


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
        with companions.quietly():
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
    return list(by_stem(list_files(path)).values())


def list_files(path: PathLike) -> list[Path]:
    """As `list_images`, but two of them may have the same stem."""
    path = Path(path)
    if not path.exists():
        raise FileError(f"{path}: no such file or folder")
    return images_in(path) if is_folder(path) else [path]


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
    """Arrays beside images are some other tool's results. The first member of a multi-file TIFF stands for all."""
    found = files_in(folder, {*PICTURE_SUFFIXES, *_FURTHER_SUFFIXES}) or files_in(folder, [".npy"])
    tiffs = [file for file in found if file.suffix.lower() in companions.TIFF_SUFFIXES]
    # Opening every header is slow, so files that are not named .ome.tif are judged by the first.
    has_sets = bool(tiffs and companions.members(tiffs[0]))
    later: set[Path] = set()
    for file in tiffs:
        if file not in later and (has_sets or file.stem.lower().endswith(".ome")):
            later.update(companions.members(file))
    return [file for file in found if file not in later]


def images_in(folder: Path) -> list[Path]:
    if not (found := _images_in(folder)):
        others = _passed_over(folder, [])
        raise FileError(
            f"{folder}: holds no PNG, JPEG or TIFF file, nor any other image that patchsweep reads"
            + "".join(f"; passed over {each}" for each in others)
        )
    return found


def _holds_images(folder: Path) -> bool:
    return any(suffix(Path(name)) in IMAGE_SUFFIXES for _, *both in os.walk(folder) for name in (*both[0], *both[1]))


def _passed_over(folder: Path, used: Collection[Path]) -> list[str]:
    """Words for the files and subfolders that may hold images, and are not among those used."""
    names = {path.name for path in used} | {path.stem for path in used if suffix(path) == ".mrxs"}
    left = [folder / name for name in sorted({*os.listdir(folder)} - names)]  # noqa: PTH208  # paths are slow to make
    left = [path for path in left if path.name[0] != "." and not is_litter(path.name)]
    if any(suffix(path) in companions.TIFF_SUFFIXES for path in left):
        members = {member for path in used for member in companions.members(path)}
        left = [path for path in left if path not in members]
    nested = [path.name for path in left if is_folder(path) and path.name not in RESULT_FOLDERS and _holds_images(path)]
    unread = [path.name for path in left if not is_folder(path) and not _NO_IMAGE.fullmatch(suffix(path))]
    words = [f"{some_of(unread)}, which patchsweep does not take as images here"] * bool(unread)
    return words + [f"the subfolder(s) {some_of(nested)}, since subfolders are not searched"] * bool(nested)


def tell_passed_over(source: Any, used: Collection[Path], *other_arguments: Any) -> None:
    """Name what a folder holds beside the files that are `used`, at any depth, and beside the call's other paths."""
    if not isinstance(source, str | os.PathLike) or not is_folder(folder := Path(source)):
        return
    given = [Path(os.path.realpath(each)) for each in other_arguments if isinstance(each, str | os.PathLike)]
    places, own = [*given, *{path.parent for path in used} - {folder}], (folder, folder.resolve())
    inside = [each for path in places for each in (path, *path.parents) if each.parent in own]
    for words in _passed_over(folder, [*(path for path in used if path.parent == folder), *inside]):
        notify(f"{folder}: passed over {words}")


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))


def stem_clashes(files: Iterable[Path]) -> dict[Path, FileError]:
    """An error for each file that shares its stem, and so its labels and results, with another."""
    first: dict[str, Path] = {}
    clashes = {}
    for file in files:
        if (other := first.setdefault(key(file), file)) is not file:
            for one, two in ((other, file), (file, other)):
                clashes[one] = FileError(f"{one} and {two} have the same stem; rename or move one")
    return clashes


def by_stem(files: Sequence[Path]) -> dict[str, Path]:
    found = {key(file): file for file in files}
    for error in stem_clashes(files).values() if len(found) < len(files) else ():
        raise error
    return found


def pair(images: PathLike, labels: PathLike, what: str) -> list[tuple[Path, Path | None]]:
    """Each image with the labels of the same stem, if it has any. Two single files pair whatever their names.

    Labels that lack their image are an error, unless one image was picked against a whole folder of labels.
    """
    image_files, label_files = list_files(images), list_labels(labels, images)
    if not is_folder(Path(images)) and not is_folder(Path(labels)):
        return [(image_files[0], label_files[0])]
    named = by_stem(label_files)
    pairs = [(file, named.get(key(file))) for file in image_files]
    unpaired = {name: named[name] for name in sorted(named.keys() - {*map(key, image_files)})}
    for number, (file, label) in enumerate(pairs):
        if unpaired and not label:  # the labels may be named after another member of a multi-file image
            found = (unpaired.pop(key(member), None) for member in companions.members(file))
            pairs[number] = file, next(filter(None, found), None)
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
