"""Where the work runs and how precisely, and every call that only a CUDA GPU can answer."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, cuda

from patchsweep.errors import ArgumentError, Error, notify

CPU, CARD = torch.device("cpu"), "cuda"
PRECISIONS = ("float32", "tf32", "bfloat16")


def pick(device: Any) -> torch.device:
    """The device with its number. None is the current GPU, if there is one. If CUDA does not start, it is the CPU."""
    cards = 0 if str(device) == "cpu" else cuda.device_count() * cuda.is_available()
    kind, _, number = str((CARD if cards else "cpu") if device is None else device).partition(":")
    if kind not in ("cpu", "cuda", CARD) or not (number or "0").isdecimal():
        raise ArgumentError(f"device={device!r} must be cpu, cuda or cuda:N")
    if kind == "cpu":
        return CPU
    if int(number or 0) >= cards:
        raise ArgumentError(f"device={str(device)!r} is not there: PyTorch {torch.__version__} sees {cards} CUDA GPUs")
    try:
        current = cuda.current_device()  # which also starts CUDA, and so fills its list of generators
    except Exception as error:  # a broken driver, or a fork of a process that has used CUDA
        tell_of_failure(CARD, error)
        return CPU
    return torch.device(CARD, int(number) if number else current)


def tell_of_failure(gpu: object, error: Exception) -> None:
    """Say that the work moves to the CPU, and why."""
    cause = (str(error).splitlines() or [type(error).__name__])[0]
    notify(f"the GPU ({gpu}) failed, so this runs on the CPU: {cause}")


def checked_precision(precision: Any) -> str:
    if precision not in PRECISIONS:
        raise ArgumentError(f"precision={precision!r} must be one of {', '.join(PRECISIONS)}")
    return precision


def free_bytes(card: torch.device) -> int:
    """Half of what is free at the most, as a power of two, so that small changes don't change a plan."""
    cached = cuda.memory_reserved(card) - cuda.memory_allocated(card)
    return 1 << ((cuda.mem_get_info(card)[0] + cached) // 4).bit_length()


def pinned(shape: Any) -> Tensor:
    """Uninitialised floats that a card can copy while it computes."""
    return torch.empty(shape, dtype=torch.float32, pin_memory=True)


def has_bfloat16(card: torch.device) -> bool:
    return cuda.get_device_capability(card) >= (8, 0)


@functools.cache
def _stream(card: torch.device, purpose: Any) -> Any:
    return cuda.Stream(card)


@contextlib.contextmanager
def own_stream(card: torch.device, number: int) -> Iterator[None]:
    """Its work overlaps that of other numbers, and is finished on leaving."""
    with cuda.stream(stream := _stream(card, number)):
        try:
            yield
        finally:
            stream.synchronize()


def upload(tensor: Any, device: torch.device) -> Any:
    """A tensor, or nested tuples and lists of them, on the device.

    The copy runs beside the work that is queued there, and this thread's later work waits for it.
    """
    if device == CPU or getattr(tensor, "device", None) == device:
        return tensor
    if not isinstance(tensor, Tensor):
        return getattr(tensor, "_make", type(tensor))([upload(each, device) for each in tensor])
    current = cuda.current_stream(device)
    with cuda.stream(stream := _stream(device, "uploads")):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    current.wait_stream(stream)
    copy.record_stream(current)
    return copy


class _FloatMode:
    """PyTorch has one switch for TF32, which its convolutions have on. Threads that want it set alike share it."""

    def __init__(self) -> None:
        self._turn, self._holders, self._mode, self._restore = threading.Condition(), 0, "", contextlib.ExitStack()

    @contextlib.contextmanager
    def held(self, mode: str) -> Iterator[None]:
        with self._turn:
            self._turn.wait_for(lambda: not self._holders or self._mode == mode)
            for switch in () if self._holders else (torch.backends.cudnn.conv, torch.backends.cuda.matmul):  # type: ignore[attr-defined]
                self._restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = self._mode = mode
            self._holders += 1
        try:
            yield
        finally:
            with self._turn:
                self._holders -= 1
                if not self._holders:
                    self._restore.close()
                    self._turn.notify_all()


_float_mode = _FloatMode()


@contextlib.contextmanager
def working_on(device: torch.device, precision: str = "float32") -> Iterator[None]:
    """TF32 is off unless it is asked for, and a card that is full gives an error of ours."""
    with contextlib.nullcontext() if device == CPU else _float_mode.held("tf32" if precision == "tf32" else "ieee"):
        try:
            yield
        except torch.OutOfMemoryError:
            raise Error(f"{device} is out of memory; set a lower memory, or device cpu") from None
