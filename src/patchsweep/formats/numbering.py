"""The numbers in the names of a folder's slices, which tell where one is missing."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from patchsweep.errors import FileError, notify, some_of
from patchsweep.formats import files


def numbers_of(paths: Sequence[Path]) -> list[int] | None:
    """Each file's number, if their names differ in one number and nothing else.

    >>> numbers_of([Path("run2_z08.png"), Path("run2_z10.png")])
    [8, 10]
    """
    names = [re.split("([0-9]+)", files.key(path)) for path in paths]
    if len({*map(len, names)}) > 1:
        return None
    varying = [(place, parts) for place, parts in enumerate(zip(*names, strict=True)) if len({*parts}) > 1]
    return [*map(int, varying[0][1])] if len(varying) == 1 and varying[0][0] % 2 else None


def _steps(numbers: Sequence[int]) -> list[float]:
    """The distances between neighbours, in units of the shortest."""
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    shortest = min(filter(None, steps), default=1)
    return [step / shortest for step in steps]


def tell_gaps(folder: object, paths: Sequence[Path]) -> None:
    steps = _steps(numbers_of(paths) or [])
    if before := [path.name for path, step in zip(paths, steps, strict=False) if step > 1.5]:
        notify(f"{folder}: its numbering has a gap after {some_of(before)}; the slices are stacked as if it had none")


def check_same_order(slices: Sequence[Path], labels: Sequence[Path]) -> None:
    """For as many label files as slices, but with other names: raise unless their numbers run alike."""
    own, theirs = numbers_of(slices), numbers_of(labels)
    if not own or not theirs or own == theirs:
        return
    counts_from_one = {own[0], theirs[0]} == {0, 1}
    if _steps(own) != _steps(theirs) or ({*own} & {*theirs} and not counts_from_one):
        missing = [
            f"{what} {some_of(sorted({*b} - {*a}))}" for what, a, b in (("slice", own, theirs), ("labels", theirs, own))
        ]
        raise FileError(
            f"{labels[0].parent}: is not numbered as {slices[0].parent} is, with no {missing[0]} and no {missing[1]};"
            " give each label file its slice's stem"
        )
    if counts_from_one:
        notify(f"{labels[0]} is taken for the labels of {slices[0]}, and so on in order")
