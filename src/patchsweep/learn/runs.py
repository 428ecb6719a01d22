"""Take a command over a folder of images, where a bad one does not stop the others."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from patchsweep.errors import FileError
from patchsweep.formats import files
from patchsweep.formats.images import Image
from patchsweep.formats.readers import holds_a_stack
from patchsweep.formats.readers.choice import Choice
from patchsweep.formats.stage import Stage
from patchsweep.formats.turns import Turn
from patchsweep.geometry import Shape
from patchsweep.learn import inputs, small_images
from patchsweep.learn.model import Model
from patchsweep.sweep.blocks import Cut, Progress, Site, Work, counter

FINISHING_BYTES = 48 * 10**6  # the preview, and the bands and tiles of the file that is being written
_MOST_AT_ONCE = 8


@dataclass
class Report:
    """What became of each image."""

    written: list[Path] = field(default_factory=list)
    already_there: list[Path] = field(default_factory=list)
    failures: list[FileError] = field(default_factory=list)
    unlabelled: list[Path] = field(default_factory=list)  # images that were passed over for want of a label file
    restarted: list[Path] = field(default_factory=list)  # outputs whose unfinished run had other inputs or options
    pixels: int = 0  # that were computed
    resumed: int = 0  # pixels that an earlier run had finished


@dataclass
class Outcome:
    """Of one file."""

    pixels: int = 0
    resumed: int = 0
    restarted: bool = False

    def run(self, site: Site, work: Work, shared: Any, cut: Cut, stage: Stage | None, progress: Progress) -> None:
        """Do the blocks that are not finished yet."""
        left = [block for block in cut if not (stage and stage.has(block))]
        total, own = sum(block.size for block in cut), sum(block.size for block in left)
        site.run(work, shared, left, counter(progress, total, total - own))
        self.pixels, self.resumed = self.pixels + own, self.resumed + total - own


class SomeFailed(FileError):
    """Some images could not be done. The message is the first failure's, and `report` has them all."""

    report: Report


def is_one_volume(model: Model, images: Path, stack: bool, choice: Choice) -> bool:
    """Whether `images` is a folder of slices. A model for volumes can make nothing else of a folder of 2D files."""
    if not files.is_folder(images) or stack or len(model.patch) != 3:
        return stack and files.is_folder(images)
    with contextlib.suppress(FileError):  # a bad file is reported when its turn comes
        axes = ((file, inputs.with_trained_axes(model, file, choice).axes) for file in files.list_images(images))
        return not any(itertools.starmap(holds_a_stack, axes))
    return False


def spacing_of(image: Image, model: Model) -> Sequence[float] | None:
    """To draw a volume by: its own, or else that of the model's training data."""
    return image.spacing or model.training.get("spacing")


def model_stride(stride: Shape, turn: Turn) -> Shape:
    """The user's stride on an image that is turned for the model. A 2D model keeps every slice."""
    return turn.sizes(stride) if len(stride) == len(turn.order) else (1, *stride)


def share_of(progress: Progress, number: int, count: int) -> Progress:
    """For one of so many equal parts."""
    return lambda done, total: progress(number * total + done, count * total)


def for_each(
    targets: Mapping[Path, Path],
    work: Callable[[Path, Progress], Outcome | None],
    progress: Callable[[float], None] | None,
    site: Site,
    processes: Callable[[], int],
    foresee: Callable[[Sequence[Path]], None] = lambda _: None,
) -> Report:
    """Call `work(image, progress)`, which gives None if the output was there. A cluster gets a few at once.

    Here, so many `processes` may share the small ones, once the first has loaded the kernels and packed the weights.
    Each calls `foresee` with the few that it will do next.
    """
    report, shares, total = Report(), dict.fromkeys(targets, 0.0), 0.0
    clashes = files.stem_clashes(targets)

    def advance(source: Path, done: int, pixels: int) -> None:
        nonlocal total
        total, shares[source] = total + done / pixels - shares[source], done / pixels
        if progress:
            progress(min(round(total / len(targets), 9), 1))

    def attempt(source: Path, is_shown: bool = True) -> Outcome | FileError | None:
        try:
            return clashes.get(source) or work(
                source, functools.partial(advance, source) if is_shown else lambda *_: None
            )
        except FileError as error:
            return FileError(str(error))  # without its traceback, which holds the image
        except OSError as error:
            return FileError(f"{source}: {error.strerror or error}")
        finally:
            if is_shown:
                advance(source, 1, 1)

    def here() -> Iterator[Outcome | FileError | None]:
        first, *others = targets
        done = {first: attempt(first)}
        for source, outcome in small_images.results(
            functools.partial(attempt, is_shown=False), others, processes(), foresee
        ):
            done[source] = outcome
            advance(source, 1, 1)
        return (done[source] if source in done else attempt(source) for source in targets)

    with contextlib.ExitStack() as stack:
        threads = ThreadPoolExecutor(min(2 * site.workers + 1, _MOST_AT_ONCE))
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        outcomes = threads.map(attempt, targets) if site.workers and len(targets) > 1 else here()
        for target, outcome in zip(targets.values(), outcomes, strict=True):
            if isinstance(outcome, FileError):
                report.failures.append(outcome)
            elif outcome is None:
                report.already_there.append(target)
            else:
                report.written.append(target)
                report.restarted += [target] * outcome.restarted
                report.pixels, report.resumed = report.pixels + outcome.pixels, report.resumed + outcome.resumed
    if report.failures:
        failure = SomeFailed(str(report.failures[0]))
        failure.report = report
        raise failure
    return report
