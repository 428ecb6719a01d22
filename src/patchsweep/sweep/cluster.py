"""Run blocks on Dask distributed. The model goes to each worker once, and only a few tasks exist at any time."""

import contextlib
import hashlib
import os
import pickle
import queue
import re
import threading
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import cloudpickle
import distributed
import torch
from distributed.comm.core import CommClosedError

from patchsweep.errors import ArgumentError, Error
from patchsweep.geometry import Region
from patchsweep.sweep.blocks import Advance, Site, Work

_CONNECT_SECONDS = 10
_TASKS_A_WORKER = 2  # one is read or written while the other is computed
_IMAGES_KEPT_OPEN = 4


class _Resident(distributed.WorkerPlugin):
    """The scheduler gives it to every worker, those that join or restart later too."""

    def __init__(self, pickled: bytes) -> None:
        self._pickled = pickled

    def setup(self, worker: Any) -> None:
        self._threads, self._shared = worker.state.nthreads, None
        self._computing, self._opening = threading.Lock(), threading.Lock()
        self._slots, self._opened = threading.Semaphore(_TASKS_A_WORKER), OrderedDict[bytes, Any]()

    def _steps(self, pickled: bytes) -> Any:
        with self._opening:
            if self._shared is None:
                self._shared = pickle.loads(self._pickled)
            key = hashlib.sha256(pickled).digest()
            self._opened[key] = self._opened.pop(key, None) or pickle.loads(pickled)
            if len(self._opened) > _IMAGES_KEPT_OPEN:
                self._opened.popitem(last=False)
            return self._opened[key]

    def run(self, pickled: bytes, block: Region, pixels: Any) -> Any:
        read, compute, write = self._steps(pickled)
        with self._slots:
            pixels = read(self._shared, block) if read else pickle.loads(pixels)
            with self._computing:
                torch.set_num_threads(self._threads)  # Dask starts its workers with one
                result = compute(self._shared, block, pixels, lambda _: None)
            return write(block, result) if write else result


def _run_block(resident: str, pickled: bytes, block: Region, pixels: Any) -> Any:
    return distributed.get_worker().plugins[resident].run(pickled, block, pixels)  # type: ignore[attr-defined]


class _Call:
    """Calls a function when it is unpickled.

    A task is `pickle.loads` on the bytes of one, so that the scheduler, which unpickles tasks, needs no patchsweep.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._call


@contextlib.contextmanager
def _named_failures() -> Iterator[None]:
    try:
        yield
    except distributed.KilledWorker:
        raise Error("workers kept dying on one block; give them more memory, or lower --memory") from None
    except (CancelledError, CommClosedError) as error:
        raise Error(f"the cluster went away ({error or type(error).__name__})") from None
    except Exception as error:  # what a worker's plugin raises comes back as text in a bare Exception
        if not (missing := re.search(r"No module named '(\w+)", str(error))) or isinstance(error, Error):
            raise
        raise Error(f"a Dask worker does not have {missing[1]}; install it on every worker") from None


class Cluster(Site):
    def __init__(self, client: Any) -> None:
        self._client, self._lock = client, threading.Lock()
        self._residents: dict[Any, str] = {}
        # An adaptive cluster starts a worker only for a task, and keeps it while it holds the task's result.
        self._first_task = None if client.nthreads() else client.submit(os.getpid, pure=False)
        if self._first_task:
            self._first_task.result()
        self.workers = max(len(client.nthreads()), 1)

    def _resident(self, shared: Any) -> str:
        """All workers follow one plan, so a block comes out the same wherever it runs, here included."""
        with self._lock:
            if shared not in self._residents:
                threads = max([torch.get_num_threads(), *self._client.nthreads().values()])
                name = f"patchsweep-{uuid.uuid4()}"
                self._client.register_plugin(_Resident(cloudpickle.dumps(shared.for_workers(threads))), name=name)
                self._residents[shared] = name
            return self._residents[shared]

    @_named_failures()
    def run(self, work: Work, shared: Any, blocks: Sequence[Region], advance: Advance) -> None:
        steps = work.read if work.reads_anywhere else None, work.compute, work.write if work.writes_anywhere else None
        resident, pickled = self._resident(shared), cloudpickle.dumps(steps)
        waiting, running, finished = [*reversed(blocks)], dict[Any, Region](), queue.SimpleQueue[Any]()
        try:
            while waiting or running:
                while waiting and len(running) <= _TASKS_A_WORKER * len(self._client.nthreads()):
                    pixels = None if work.reads_anywhere else cloudpickle.dumps(work.read(shared, waiting[-1]))
                    call = pickle.dumps(_Call(_run_block, resident, pickled, waiting[-1], pixels))
                    task = self._client.submit(pickle.loads, call, key=f"patchsweep-block-{uuid.uuid4().hex}")
                    running[task] = waiting.pop()
                    task.add_done_callback(finished.put)
                task = finished.get()
                result, block = task.result(), running.pop(task)
                if not work.writes_anywhere:
                    work.write(block, result)
                advance(block.size)
        finally:
            with contextlib.suppress(Exception):
                self._client.cancel([*running])

    def close(self) -> None:
        with contextlib.suppress(Exception):  # the scheduler may be gone
            for name in self._residents.values():
                self._client.unregister_worker_plugin(name)


@contextlib.contextmanager
def connected(client: Any) -> Iterator[Cluster]:
    """Through a client, or to the scheduler at an address."""
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            try:
                client = stack.enter_context(distributed.Client(client, timeout=_CONNECT_SECONDS, set_as_default=False))
            except (OSError, ValueError) as error:
                raise Error(f"{client}: no Dask scheduler answers there ({error})") from None
        elif not isinstance(client, distributed.Client):
            raise ArgumentError(f"client must be a Dask Client or a scheduler's address, not a {type(client).__name__}")
        with _named_failures():
            cluster = Cluster(client)
        yield stack.enter_context(contextlib.closing(cluster))
