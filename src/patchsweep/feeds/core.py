"""The contract that every feed shares: epochs, ranks, resuming and prefetching."""

import abc
import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

import numpy as np

from patchsweep import devices
from patchsweep.errors import ArgumentError, whole_number
from patchsweep.feeds.order import keys, permute
from patchsweep.geometry import ceil_div

Batch = TypeVar("Batch")
_ITEMS_ORDERED_AT_ONCE = 4096  # spreads the cost of the NumPy calls over several batches


def prefetched(work: Callable[[Any], Batch], jobs: Iterator[Any], threads: int, ahead: int) -> Iterator[Batch]:
    """`map`, with so many results under way on other threads. Dropping the iterator ends them."""
    if not threads:
        yield from map(work, jobs)
        return
    pool, process = ThreadPoolExecutor(threads, "patchsweep-feed"), os.getpid()
    pending: deque[Future[Batch]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(work, job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if os.getpid() == process:  # a fork has none of the threads
            pool.shutdown(cancel_futures=True)


class Feed(abc.ABC, Generic[Batch]):
    """Batches of `items` numbered things. Each `iter()` is the next epoch.

    The stream depends on the seed and the epoch alone. The last short batch is kept. Ranks get disjoint shares: equal
    ones in training, which leave out a different remainder each epoch, and each item once with `train=False`.
    """

    def __init__(
        self, items: int, batch_size: int, seed: int, train: bool, rank: int, world_size: int, threads: int, device: Any
    ) -> None:
        self.items, self.train, self.device = items, train, devices.pick(device)
        self.batch_size, self.seed = whole_number("batch_size", batch_size), whole_number("seed", seed, 0)
        self.rank, self.world_size = whole_number("rank", rank, 0), whole_number("world_size", world_size)
        self.threads = whole_number("threads", threads, 0)
        if rank >= world_size:
            raise ArgumentError(f"rank={rank} must be below world_size={world_size}")
        if train and items < world_size:
            raise ArgumentError(f"{items} items can't give each of world_size={world_size} ranks a training share")
        self._share = range(rank, items - items % world_size if train else items, world_size)
        self._batches_at_once = ceil_div(_ITEMS_ORDERED_AT_ONCE, self.batch_size)
        self._position = (0, 0)  # the epoch and the batch that a resumed feed would start at
        self._started = False  # by an iterator of this feed, so that the next one moves on
        self._loaded: tuple[int, int] | None = None  # the position of a loaded state, until a batch is drawn
        self._unread: list[tuple[int, int]] = []  # holds the start of the latest iterator, until its first batch

    @abc.abstractmethod
    def _pick(self, items: np.ndarray, epoch: int) -> np.ndarray:
        """One row for each item that holds all that is random about it. It reads no pixels."""

    @abc.abstractmethod
    def _assemble(self, job: Any, /) -> Any:
        """A new batch in this machine's memory, by default from such rows. It may run on any thread."""

    def _deliver(self, batch: Any, /) -> Batch:
        """On the device. This runs on the caller's thread, whose stream is the one that must wait for it."""
        return devices.upload(batch, self.device)

    def __len__(self) -> int:
        return ceil_div(len(self._share), self.batch_size)

    def _next_start(self) -> tuple[int, int]:
        epoch, first = self._position
        return (epoch + 1, 0) if self._started or first >= len(self) else (epoch, first)

    def __iter__(self) -> Iterator[Batch]:
        self._position, self._started = self._next_start(), True
        self._unread = [self._position]
        return self._epoch(self._unread)

    @property
    def sampler(self) -> Self:
        """The feed itself. Lightning calls `sampler.set_epoch` before each epoch, as it does for a DataLoader."""
        return self

    batch_sampler = sampler  # Lightning reads it from whatever has a `sampler`

    def set_epoch(self, epoch: int) -> None:
        """Make this the epoch of the next `iter()`, and of one that has yielded nothing yet.

        A state that was just loaded holds if it lies within this epoch or a later one.
        """
        start = whole_number("epoch", epoch, 0), 0
        self._position, self._started = max(start, self._loaded or start), False
        if self._unread:
            self._unread[0] = self._position

    def peek(self) -> Batch:
        """The first batch of the next `iter()`, which does not move the feed on."""
        if not len(self):
            raise ArgumentError(f"rank={self.rank} has no share of {self.items} items")
        return self._deliver(self._assemble(next(self._jobs(self._blocks(*self._next_start())))))

    def _items_at(self, places: range, epoch: int) -> np.ndarray:
        """Those at these places of an epoch's order."""
        numbers = np.arange(places.start, places.stop, places.step)
        return permute(numbers, self.items, keys(1, self.seed, epoch)[0]) if self.train else numbers

    def _blocks(self, epoch: int, first: int) -> Iterator[np.ndarray]:
        """The picks of several batches at a time."""
        step = self._batches_at_once * self.batch_size
        for start in range(first * self.batch_size, len(self._share), step):
            yield self._pick(self._items_at(self._share[start : start + step], epoch), epoch)

    def _batches_of(self, picks: np.ndarray) -> Iterator[slice]:
        return (slice(start, start + self.batch_size) for start in range(0, len(picks), self.batch_size))

    def _jobs(self, blocks: Iterator[np.ndarray]) -> Iterator[Any]:
        """What `_assemble` gets for each batch."""
        return (picks[rows] for picks in blocks for rows in self._batches_of(picks))

    def _batches(self, epoch: int, first: int) -> Iterator[Any]:
        """The assembled batches from this one on. A fork loses the threads that work ahead, and so starts new ones."""
        while True:
            jobs, process = self._jobs(self._blocks(epoch, first)), os.getpid()
            for batch in prefetched(self._assemble, jobs, self.threads, 2 * self.threads):
                yield batch
                first += 1
                if os.getpid() != process:
                    break
            else:
                return

    def _epoch(self, start: list[tuple[int, int]]) -> Iterator[Batch]:
        epoch, first = start.pop()
        if self._position == (epoch, first):
            self._started, self._loaded = True, None
        for done, batch in enumerate(self._batches(epoch, first), first + 1):
            if self._position[0] == epoch:  # an older iterator does not move the feed back
                self._position = (epoch, done)
            yield self._deliver(batch)

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("items", "batch_size", "train", "world_size")}

    def state_dict(self) -> dict[str, Any]:
        """After `load_state_dict`, the next `iter()` goes on with the first batch that this feed has not yielded."""
        return {"seed": self.seed, "epoch": self._position[0], "batch": self._position[1], **self._settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in self._settings().items():
            if state.get(name) != value:
                raise ArgumentError(f"the state is of a feed with {name}={state.get(name)}, but this one has {value}")
        self.seed, epoch, batch = (whole_number(name, state.get(name), 0) for name in ("seed", "epoch", "batch"))
        self._position, self._started, self._loaded, self._unread = (epoch, batch), False, (epoch, batch), []
