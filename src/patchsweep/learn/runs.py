"""Take a command over a folder of images, where a bad one does not stop the others."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.images import Image
from patchsweep.formats.readers import holds_a_stack
from patchsweep.learn.model import Model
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


def is_one_volume(model: Model, images: Path, stack: bool, axes: str | None) -> bool:
    """Whether `images` is a folder of slices. A model for volumes can make nothing else of a folder of 2D files."""
    if not images.is_dir() or stack or len(model.patch) != 3:
        return stack and images.is_dir()
    with contextlib.suppress(FileError):  # a bad file is reported when its turn comes
        return not any(holds_a_stack(file, axes) for file in files.list_images(images))
    return False


def spacing_of(image: Image, model: Model) -> Sequence[float] | None:
    """To draw a volume by: its own, or else that of the model's training data."""
    return image.spacing or model.training.get("spacing")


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
