"""The errors that a user can cause, and the notices that they should see."""

import importlib
import operator
import warnings
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """Base of every error that a user can cause. Its message is one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()))


class ArgumentError(Error, ValueError):
    """An argument has a value that can't be used."""


class PoolError(ArgumentError, RuntimeError):
    """A pooling's arguments don't suit its input. PyTorch raises RuntimeError for those."""


class FileError(Error):
    """A file is missing, damaged, in the way, or does not match its companions."""


class LayerError(Error):
    """A network has a layer that can't run on its input, or that can't be shared, tiled or stored."""


class Notice(UserWarning):
    """Something that the user should know, though the work goes on. The command prints it as one line."""


def notify(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


def some_of(names: Iterable[object], most: int = 8) -> str:
    """The first few names, for a message.

    >>> some_of("abcde", most=3)
    'a, b, c and 2 more'
    """
    listed = [*map(str, names)]
    return ", ".join(listed[:most]) + f" and {len(listed) - most:,} more" * (len(listed) > most)


def extra(module: str, needed_by: object) -> Any:
    """Import one of the libraries that a plain install leaves out."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise FileError(
            f'{needed_by}: needs {module}, which is not installed; run pip install ".[all]" in patchsweep\'s folder'
        ) from None


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an int, or say why argument `name` can't take it."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < minimum:
        raise ArgumentError(f"{name}={value!r} must be a whole number of at least {minimum}")
    return operator.index(value)
