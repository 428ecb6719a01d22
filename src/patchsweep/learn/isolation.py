"""Keep training apart from the program that calls it: from its random numbers, and from its PyTorch modes."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from patchsweep import devices

_FLOAT_FACTORIES = {"empty", "zeros", "ones", "eye", "rand", "randn"}  # which take the default type


@functools.cache
def _with_generator(operator: Any) -> tuple[Any, int] | None:
    """The overload of a random operator that takes a generator, and that argument's place."""
    own = [argument.name for argument in operator._schema.arguments if argument.name != "generator"]
    for overload in (operator, *(getattr(operator.overloadpacket, n) for n in operator.overloadpacket.overloads())):
        names = [argument.name for argument in overload._schema.arguments]
        if "generator" in names and [name for name in names if name != "generator"] == own:
            return overload, names.index("generator")
    return None


class Randomness(TorchDispatchMode):
    """Within it, this thread's random operators on the CPU draw from `generator`, and new weights are float32.

    Layers draw from the global generator, which belongs to the caller and to all of its threads. Each operator costs a
    call into Python here, so the loops that draw nothing stay outside.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator, self.draws = torch.Generator().manual_seed(seed), 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would spend a second on importing its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.overloadpacket.__name__ in _FLOAT_FACTORIES and "out" not in kwargs and not kwargs.get("dtype"):
            kwargs["dtype"] = torch.float32
        if torch.Tag.nondeterministic_seeded in func.tags and (found := _with_generator(func)):
            device = kwargs.get("device") or next((a.device for a in args if isinstance(a, torch.Tensor)), devices.CPU)
            if device == devices.CPU and not kwargs.get("generator") and len(args) <= found[1]:
                func, kwargs["generator"], self.draws = found[0], self.generator, self.draws + 1
        return func(*args, **kwargs)


_current = ContextVar[Randomness]("randomness")


def own_randomness() -> Randomness:
    """The run's own. Enter it around code that makes layers or may draw random numbers."""
    return _current.get(None) or Randomness(0)


class MayDraw:
    """Enter it around each step's forward pass. It uses `own_randomness` for as long as the steps draw from it."""

    def __init__(self) -> None:
        self._draws = True

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        if not self._draws:
            yield
            return
        with own_randomness() as randomness:
            before = randomness.draws
            yield
            self._draws = randomness.draws > before


@contextlib.contextmanager
def plain_modes() -> Iterator[None]:
    """PyTorch as it starts, whichever modes the caller has entered on this thread."""
    with contextlib.ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))  # which also turns gradients on
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            modes.enter_context(torch.autocast(kind, enabled=False))
        if torch.get_default_device() != devices.CPU:
            modes.enter_context(devices.CPU)
        yield


@contextlib.contextmanager
def training_on(device: torch.device, seed: int) -> Iterator[None]:
    token = _current.set(Randomness(seed))
    try:
        with plain_modes(), devices.working_on(device):
            yield
    finally:
        _current.reset(token)
