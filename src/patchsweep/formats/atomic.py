"""Write outputs whole or not at all, one run at a time, and clear what a killed run left."""

import contextlib
import hashlib
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from patchsweep.errors import FileError
from patchsweep.formats import files

PATIENCE = 3.0  # seconds to wait for a lock: enough for another run to finish a small image
_LONGEST_NAME = 200  # bytes of an output's name that still fit in a hidden file's


def hashed(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def hidden(output: Path, ending: str) -> Path:
    """The hidden file or folder with this ending that belongs to an output."""
    name = output.name if len(os.fsencode(output.name)) < _LONGEST_NAME else hashed(output.name)
    return output.absolute().with_name(f".{name}.{ending}")


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()


@contextlib.contextmanager
def failing_to_write(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: can't be written ({error.strerror or error})") from None


def partial_of(path: Path, owner: Path | None = None) -> Path:
    """A hidden name with the same ending. For one `owner` it is always the same, so a rerun finds what was left."""
    name = uuid.uuid4() if owner is None else uuid.uuid5(uuid.NAMESPACE_URL, ascii((owner.name, path.name)))
    return path.with_name(f".{name.hex}.part{path.name[len(files.stem(path)) :]}")


def _remove_empty(folders: Iterable[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def remove_partials(paths: Iterable[Path], owner: Path) -> None:
    for path in paths:
        remove(partial := partial_of(path, owner))
        remove(partial.with_suffix(".old"))


@contextlib.contextmanager
def locked(output: Path, patience: float | None = None) -> Iterator[None]:
    """Give an output to this run. The system frees the lock however the run ends, but a kill leaves its file."""
    lock = hidden(output, "lock")
    made = [parent for parent in lock.parents if not parent.exists()]
    with failing_to_write(output), contextlib.ExitStack() as stack:
        stack.callback(_remove_empty, made)
        try:
            stack.enter_context(filelock.FileLock(lock, PATIENCE if patience is None else patience))
        except filelock.Timeout:
            raise FileError(f"{output}: another run is writing it; let that one finish, or stop it") from None
        stack.callback(remove, lock)
        yield


def clear_leftovers(output: Path) -> None:
    """Remove what a run left that was killed while `writing` this output, unless another is writing it now."""
    if hidden(output, "lock").exists():
        with contextlib.suppress(FileError), locked(output, patience=0):
            remove_partials([output], output)


@contextlib.contextmanager
def writing(*paths: Path, owner: Path | None = None, patience: float | None = None) -> Iterator[list[Path]]:
    """Yield hidden files, or folders, to fill. They take the paths' places, in order, only if the block succeeds.

    `owner` is an output that the caller has `locked`. Without one, the last path is locked here.
    """
    with contextlib.nullcontext() if owner else locked(paths[-1], patience):
        owner = owner or paths[-1]
        partials = [partial_of(path, owner) for path in paths]
        try:
            with failing_to_write(paths[-1]):
                for path in paths:
                    path.parent.mkdir(parents=True, exist_ok=True)
                remove_partials(paths, owner)
                yield partials
                for partial, path in zip(partials, paths, strict=True):
                    if partial.is_dir() and path.exists():  # a folder can't replace anything in one step
                        path.rename(partial.with_suffix(".old"))
                    partial.replace(path)
        finally:
            remove_partials(paths, owner)
