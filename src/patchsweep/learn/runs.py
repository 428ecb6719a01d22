"""Take a command over a folder of images, where a bad one does not stop the others."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from patchsweep.errors import FileError
from patchsweep.sweep.sweeper import Progress


@dataclass
class Report:
    """What became of each image."""

    written: list[Path] = field(default_factory=list)
    already_there: list[Path] = field(default_factory=list)
    failures: list[FileError] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)  # images that were passed over for want of a label file
    pixels: int = 0  # that were computed


class SomeFailed(FileError):
    """Some images could not be done. The message is the first failure's, and `report` has them all."""

    report: Report


def for_each(
    targets: Mapping[Path, Path],
    work: Callable[[Path, Path, Progress], int | None],
    progress: Callable[[float], None] | None,
) -> Report:
    """Call `work(image, output, progress)`, which returns its pixels, or None if the output was already there."""
    report = Report()

    def advance(finished: int, done: int, total: int) -> None:
        if progress:
            progress((finished + done / total) / len(targets))

    for number, (source, target) in enumerate(targets.items()):
        try:
            pixels = work(source, target, functools.partial(advance, number))
        except FileError as error:
            report.failures.append(error)
        else:
            (report.already_there if pixels is None else report.written).append(target)
            report.pixels += pixels or 0
        advance(number, 1, 1)
    if report.failures:
        failure = SomeFailed(str(report.failures[0]))
        failure.report = report
        raise failure
    return report
