"""Progress bars, on standard error."""

import sys
import time
from typing import Self

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from patchsweep.cli.tables import count, notes, say, show_table
from patchsweep.formats.classes import Classes
from patchsweep.formats.records import Records
from patchsweep.learn.progress import Observer, Status
from patchsweep.learn.spacing import Spacing

_LOG_SECONDS = 10


class Bar:
    """A bar with the time left, from the first `advance` on. A log file gets a line now and then in its place."""

    def __init__(self, title: str) -> None:
        columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), "{task.description}"
        console = Console(stderr=True)
        self._progress = Progress(*columns, console=console, transient=True, refresh_per_second=4)
        self._task = self._progress.add_task("", total=1)
        self._title, self._logged, self._is_live = title, time.monotonic(), console.is_interactive

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._progress.stop()

    def unshared(self, reason: str) -> None:
        print(f"Patches run in batches, which is slower, since {reason}", file=sys.stderr, flush=True)

    def advance(self, done: float, detail: str = "") -> None:
        notes.release()
        self._progress.update(self._task, completed=done, description=detail)
        if self._is_live:
            self._progress.start()
        elif time.monotonic() - self._logged > _LOG_SECONDS and (left := self._progress.tasks[0].time_remaining):
            self._logged = time.monotonic()
            print(f"{self._title} {done:.0%}, {left:.0f} s left  {detail}".rstrip(), file=sys.stderr, flush=True)


class TrainingDisplay(Bar, Observer):
    def __init__(self) -> None:
        super().__init__("Training")

    def start(self, classes: Classes, counts: np.ndarray, images: int) -> None:
        say(f"Labelled pixels in {count(images, 'image')}:")
        rows = ((name, classes.show_value(i), f"{counts[i]:,}") for i, name in enumerate(classes.names))
        show_table(("class", "value", "pixels"), *rows)

    def sampled(self, share: float) -> None:
        say(f"Only {share:.1%} of the labels fit in memory with their surroundings; --memory can raise that")

    def volumes(self, spacing: Spacing, view: str) -> None:
        sizes = "x".join(f"{size:.3g}" for size in spacing.sizes)
        say(f"Voxels of {sizes} ({spacing.source}), so the network sees {view}")

    def pretraining(self, training: Records, held_out: Records, code_size: int, step: int) -> None:
        say(f"{training}; {len(held_out):,} more are held out. Each becomes a code of {count(code_size, 'number')}")
        if step:
            say(f"Going on from the checkpoint at step {step:,}")

    def block(self, step: int, phase: str, rmse: float) -> None:
        say(f"  step {step:,}{phase and f', {phase}'}: held-out RMSE {rmse:.4f}")

    def features(self, done: float) -> None:
        self.advance(done, "computing features")

    def update(self, status: Status) -> None:
        if status.step == 1 and status.done < self._progress.tasks[0].completed:
            self._progress.reset(self._task)
        score = f", held-out mean IoU {status.score.mean_iou:.3f}" if status.score else ""
        work = "computing features" if np.isnan(status.loss) else f"step {status.step}, loss {status.loss:.3f}"
        self.advance(status.done, work + score)

    def skip(self) -> None:
        say("This run's model is already there; --overwrite trains it again")
