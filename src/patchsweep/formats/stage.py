"""The hidden folder in which an output's finished blocks wait, and the lock that gives the output to one run."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from patchsweep.formats import atomic
from patchsweep.formats.atomic import hashed, hidden
from patchsweep.geometry import Region


def is_unfinished(output: Path) -> bool:
    return hidden(output, "unfinished").exists() or hidden(output, "lock").exists()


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
        self._root = hidden(output, "unfinished")
        self._own, self.found_other = self._root / hashed(run), False
        self.follows_a_kill = is_unfinished(output)

    def stage(self, image: str, *layout: Any) -> Stage:
        """For one image in one `layout` of blocks."""
        folder = self._own / f"image{image}" / hashed(layout)
        for parent, kept in ((self._root, self._own), (folder.parent, folder)):
            for stale in [each for each in parent.glob("*") if each != kept]:
                self.found_other = True
                atomic.remove(stale)
        folder.mkdir(parents=True, exist_ok=True)
        return Stage(folder)

    def scratch(self) -> Path:
        """A place for files that no later run needs. It may not exist yet."""
        return self._own / "scratch"

    @classmethod
    @contextlib.contextmanager
    def on(cls, output: Path, run: Any) -> Iterator[Self]:
        """Finished blocks outlive a failure."""
        claim = cls(output, run)
        with atomic.locked(output):
            try:
                yield claim
            except BaseException:
                atomic.remove(claim.scratch() if any(claim._root.glob("*/*/*/*.done")) else claim._root)
                raise
            atomic.remove(claim._root)
