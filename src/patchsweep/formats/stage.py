"""The hidden folder in which an output's finished blocks wait, and the lock that gives the output to one run."""

import contextlib
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock

from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.geometry import Region

_PATIENCE = 3  # seconds, enough for another run to finish a small image


def _hashed(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _hidden(output: Path, ending: str) -> Path:
    name = output.name if len(output.name.encode(errors="replace")) < 200 else _hashed(output.name)
    return output.absolute().with_name(f".{name}.{ending}")


def is_unfinished(output: Path) -> bool:
    return _hidden(output, "unfinished").exists() or _hidden(output, "lock").exists()


@dataclass(frozen=True)
class Stage:
    """One image's blocks. A block is finished once its mark lists its files, and those still have their sizes."""

    folder: Path

    def file(self, block: Region, ending: object) -> Path:
        return self.folder / f"{'-'.join(map(str, block.start))}.{ending}"

    def finish(self, block: Region, written: Iterable[Path]) -> None:
        sizes = {path.relative_to(self.folder).as_posix(): path.stat().st_size for path in written}
        self.file(block, "done").write_text(json.dumps(sizes))

    def has(self, block: Region) -> bool:
        try:
            sizes = json.loads(self.file(block, "done").read_bytes())
            return all((self.folder / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return False


class Claim:
    """The right to write an output. Blocks of any other `run` are dropped when this one first needs a stage."""

    def __init__(self, output: Path, run: Any) -> None:
        self._root = _hidden(output, "unfinished")
        self._own, self.found_other = self._root / _hashed(run), False

    def stage(self, image: str, *layout: Any) -> Stage:
        """For one image in one `layout` of blocks."""
        folder = self._own / f"image{image}" / _hashed(layout)
        for parent, kept in ((self._root, self._own), (folder.parent, folder)):
            for stale in [each for each in parent.glob("*") if each != kept]:
                self.found_other = True
                files.remove(stale)
        folder.mkdir(parents=True, exist_ok=True)
        return Stage(folder)

    def scratch(self) -> Path:
        """A place for files that no later run needs. It may not exist yet."""
        return self._own / "scratch"

    @classmethod
    @contextlib.contextmanager
    def on(cls, output: Path, run: Any) -> Iterator[Self]:
        """Finished blocks outlive a failure. The system frees the lock however the run ends."""
        claim, lock = cls(output, run), _hidden(output, "lock")
        made = [parent for parent in lock.parents if not parent.exists()]
        with files.failing_to_write(output), contextlib.ExitStack() as stack:
            stack.callback(_remove_empty, made)
            try:
                stack.enter_context(filelock.FileLock(lock, _PATIENCE))
            except filelock.Timeout:
                raise FileError(f"{output}: another run is writing it; let that one finish, or stop it") from None
            stack.callback(files.remove, lock)
            try:
                yield claim
            except BaseException:
                files.remove(claim.scratch() if any(claim._root.glob("*/*/*/*.done")) else claim._root)
                raise
            files.remove(claim._root)


def _remove_empty(folders: Iterable[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
