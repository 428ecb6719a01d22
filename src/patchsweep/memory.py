"""The memory budget, and the allocator."""

import contextlib
import ctypes
import platform
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from patchsweep.errors import ArgumentError, whole_number

Value = TypeVar("Value")
DEFAULT_MEMORY = 4 * 10**9
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _LARGEST_ON_HEAP = -1, -3, 1 << 25  # glibc's
_SHARES_OF_A_BUDGET = 3  # a part gets at least a third of what is added to a budget
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def parse_memory(memory: Any) -> int | None:
    """Bytes, from a number or from text such as "2GB" or "512 MiB". None stays."""
    if memory is None:
        return None
    if not isinstance(memory, str):
        return whole_number("memory", int(memory) if isinstance(memory, float) and memory.is_integer() else memory)
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?\s*", memory.lower())
    if not match:
        raise ArgumentError(f"memory={memory!r} must be bytes or a size such as '500MB' or '2GiB'")
    return whole_number("memory", int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""]))


def remembered(known: dict[Any, Value], most: int, key: Any, make: Callable[[], Value]) -> Value:
    """`make()`, kept under `key`. A table that holds `most` values starts afresh."""
    if (value := known.get(key)) is None:
        if len(known) >= most:
            known.clear()
        value = known[key] = make()
    return value


def show_bytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def too_little(what: str, needed: float, left: float) -> ArgumentError:
    """The error for a budget that has only so many bytes `left` for something. Other parts grow with the budget too."""
    more = show_bytes(round(_SHARES_OF_A_BUDGET * (needed - left)) + 10**6)
    return ArgumentError(
        f"memory leaves too little for {what}, which needs {show_bytes(round(needed))}; raise it by {more}"
    )


@contextlib.contextmanager
def reusing_freed(most: int) -> Iterator[None]:
    """glibc would give a training step's tensors back to the system, and spend a third of the next getting them again.

    Afterwards its thresholds stay where it would raise them itself, once a program has freed large arrays.
    """
    libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    try:
        if libc:
            libc.mallopt(_MMAP_THRESHOLD, _LARGEST_ON_HEAP)
            libc.mallopt(_TRIM_THRESHOLD, min(most, 1 << 30))
        yield
    finally:
        if libc:
            libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_ON_HEAP)
