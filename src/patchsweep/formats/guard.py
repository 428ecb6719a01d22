"""The one rule for what an output may replace.

It never replaces or joins anything that the same call reads. It replaces a folder only if patchsweep wrote all that is
in it. And it replaces anything else only with `overwrite`, or if that is a by-product of an earlier run.
"""

import errno
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from patchsweep import forks
from patchsweep.errors import FileError
from patchsweep.formats import atomic, companions, files
from patchsweep.formats.ownership import foreign_content

_LONGEST_NAME = 255  # bytes, on every common file system
_LISTED_SUFFIXES = (*files.IMAGE_SUFFIXES, ".geojson")


def paths_in(source: Any) -> Iterator[Path]:
    """The files and folders behind an argument: a path, an open image, a stored array, or a list of those."""
    if isinstance(source, str | os.PathLike):
        yield Path(source)
    elif isinstance(source, list | tuple):
        for each in source:
            yield from paths_in(each) if not isinstance(each, int | float) else ()
    elif source is not None:
        store = getattr(getattr(source, "store", None), "root", None)  # of a Zarr array
        yield from paths_in([getattr(source, "paths", None), getattr(source, "filename", None), store])


class Guard:
    """Decides what one call may write. `reads` are its arguments that may be, or lead to, files."""

    def __init__(self, overwrite: bool, *reads: Any) -> None:
        self.overwrite, self._writable = overwrite, set[Path]()
        self._given = [*paths_in(reads)]

    @forks.cached_property
    def _folders(self) -> dict[files.Identity | None, Path]:
        """The folders and Zarrs that are read, with the Zarrs in those folders."""
        given = [path for path in self._given if os.path.isdir(path)]  # noqa: PTH112  # this never raises
        listed = (file for folder in filter(files.is_folder, given) for file in files.files_in(folder, [".zarr"]))
        return {files.identity(path): path for path in (*given, *listed)}

    @forks.cached_property
    def _read(self) -> dict[files.Identity | None, Path]:
        """Everything that is read, and the folders around it, each with a file that it holds."""
        folders = filter(files.is_folder, self._folders.values())
        inputs = [
            *self._given,
            *(file for each in folders for file in files.files_in(each, [*_LISTED_SUFFIXES, ".json"])),
        ]
        found = {}
        for path in filter(files.identity, inputs):
            for file in (path, *companions.of(path)):
                found[files.identity(file)] = file
        for parent, file in {Path(os.path.realpath(file)).parent: file for file in found.values()}.items():
            for folder in (parent, *parent.parents):
                found.setdefault(files.identity(folder), file)
        return found

    def _check_apart(self, path: Path, identity: files.Identity | None) -> None:
        if identity and (read := self._read.get(identity)):
            raise FileError(f"{path}: the output would replace the inputs, such as {read}; choose another place")
        if not self._folders:
            return
        for depth, parent in enumerate(Path(os.path.realpath(path.parent), path.name).parents):
            if folder := self._folders.get(files.identity(parent)):
                is_listed = not depth and files.suffix(path) in _LISTED_SUFFIXES
                if is_listed or files.is_zarr(folder):
                    raise FileError(f"{path}: the output would mix with the images in {folder}; choose another place")

    def _check_writable(self, path: Path) -> None:
        if path.parent in self._writable:
            return
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        try:
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            cause = error.strerror if error.errno == errno.ENOSPC else f"{folder} is not a writable folder"
            raise FileError(f"{path}: can't be written, because {cause}") from None
        self._writable.add(path.parent)

    def check_folder(self, folder: Path, images: Iterable[Path]) -> None:
        """Raise unless a folder can take results that are named after these images."""
        identity = files.identity(folder)
        if identity and identity in {*self._folders, *map(files.identity, {image.parent for image in images})}:
            raise FileError(f"{folder}: the outputs would replace or mix with the inputs; choose another place")
        if files.is_zarr(folder):
            raise FileError(f"{folder}: is a Zarr, but a folder for several outputs is needed")
        self._check_apart(folder / "an output", None)
        self._check_writable(folder / "an output")

    def check_place(self, path: Path, is_folder: bool = False) -> bool:
        """Raise if an output can't go here even with `overwrite`. Return whether something is in its way."""
        with atomic.failing_to_write(path):
            if len(os.fsencode(path.name)) > _LONGEST_NAME:
                raise OSError("its name is too long")
            self._check_apart(path, identity := files.identity(path))
            self._check_writable(path)
            if identity and path.is_dir():
                if not is_folder and files.suffix(path) != ".zarr":
                    raise FileError(f"{path}: is a folder, but a file name is needed")
                if foreign := foreign_content(path):
                    raise FileError(
                        f"{path}: is a folder that holds something other than patchsweep's results ({foreign}); move"
                        " that away, or choose another place"
                    )
                return not all(files.is_litter(each.name) for each in path.iterdir())
        return bool(identity)

    def check(self, path: Path, is_by_product: bool = False, is_folder: bool = False) -> None:
        """Raise unless an output may be written here. An earlier run's by-product, such as a preview, gives way."""
        if self.check_place(path, is_folder):
            self._check_may_replace(path, is_by_product)

    def _check_may_replace(self, path: Path, is_by_product: bool) -> None:
        if not (self.overwrite or is_by_product):
            raise FileError(f"{path}: a different output or file is already there; replace it with --overwrite")

    def write_bytes(self, path: Path, content: bytes, is_by_product: bool = False) -> None:
        """Write a file, unless it already holds this content."""
        is_taken = self.check_place(path)
        atomic.clear_leftovers(path)
        if path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content:
            return
        if is_taken:
            self._check_may_replace(path, is_by_product)
        with atomic.writing(path) as (partial,):
            partial.write_bytes(content)
