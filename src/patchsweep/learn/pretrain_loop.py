"""The pretraining loop, and what it keeps in a checkpoint."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from patchsweep.errors import Error, FileError, LayerError
from patchsweep.feeds.records import RecordFeed
from patchsweep.learn import checkpoint
from patchsweep.learn.fit import learning_rate
from patchsweep.learn.isolation import MayDraw, own_randomness
from patchsweep.learn.optimisers import Optimiser
from patchsweep.learn.progress import Status
from patchsweep.learn.reconstruction import Phase, known


class Run:
    """The state of the training loop, which it takes from the checkpoint at `path` if that is of the same run."""

    def __init__(
        self, name: str, phases: list[tuple[float, Phase]], feed: RecordFeed, path: Path | None, overwrite: bool
    ) -> None:
        self._name, self._phases, self._feed, self.path = name, phases, feed, path
        self._optimisers = [Optimiser(phase.parts.parameters()) for _, phase in phases]
        self.step, self._done, self.phase = 0, 0.0, phases[0][1]
        if not all(optimiser.parameters for optimiser in self._optimisers):
            raise LayerError("net has no weights to train")
        try:
            if path and path.exists():
                self._resume(path)
        except FileError as error:
            if not overwrite:
                raise FileError(f"{error}; start afresh with --overwrite") from None

    def _tensors(self) -> dict[str, Tensor]:
        states = (self.phase.net.state_dict(), *(optimiser.state for optimiser in self._optimisers))
        return {f"{number}.{name}": tensor for number, state in enumerate(states) for name, tensor in state.items()}

    def _resume(self, path: Path) -> None:
        progress, tensors = checkpoint.read(path)
        if progress.get("run") != self._name:
            raise FileError(f"{path}: is the checkpoint of a run with other records or options")
        for name, tensor in self._tensors().items():
            tensor.copy_(tensors[name])  # in place, since the layout decides the order of sums
        own_randomness().generator.set_state(tensors["random"])
        self._feed.load_state_dict(progress["feed"])
        self.step, self._done = progress["step"], progress["done"]

    def save(self) -> None:
        if self.path:
            progress = {"run": self._name, "step": self.step, "done": self._done, "feed": self._feed.state_dict()}
            random = own_randomness().generator.get_state()
            checkpoint.write(self.path, progress, self._tensors() | {"random": random})

    def _batches(self) -> Iterator[Tensor]:
        """Batch norm can't learn from an epoch's last record alone."""
        has_others = min(len(self._feed.records), self._feed.batch_size) > 1
        epochs = itertools.chain.from_iterable(itertools.repeat(self._feed))
        return (known(images) for images, _ in epochs if len(images) > has_others)

    def go(self, steps: int | None, seconds: Any) -> Iterator[Status]:
        """Yield after each step."""
        began, ends = time.perf_counter() - self._done * (seconds or 0), [0.0, *(end for end, _ in self._phases)]
        batches, current = self._batches(), None
        while self._done < 1:
            number = next(n for n, end in enumerate(ends[1:]) if self._done < end)
            if number != current:
                current, self.phase, forward = number, self._phases[number][1], MayDraw()
                self.phase.begin()
            optimiser, share = self._optimisers[number], (self._done - ends[number]) / (ends[number + 1] - ends[number])
            images = next(batches)
            with forward.step():
                loss = self.phase.loss(images)
            gradients = torch.autograd.grad(loss, optimiser.parameters, materialize_grads=True)
            if not loss.isfinite():
                raise Error("training diverged: the network's loss is not finite")
            optimiser.step(gradients, learning_rate(int(optimiser.state["steps"]) + 1, share))
            self.step += 1
            self._done = min(self.step / steps if steps else (time.perf_counter() - began) / seconds, 1)
            yield Status(self._done, self.step, loss.item(), None)
