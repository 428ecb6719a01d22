"""Apply a preprocessing recipe to every record, and keep the result in the cache."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from patchsweep.errors import ArgumentError, FileError
from patchsweep.formats import atomic
from patchsweep.formats.records.parsers import Blob, read_images
from patchsweep.formats.records.segments import Segment
from patchsweep.formats.records.writing import write_array
from patchsweep.preprocess import Preprocess, recipes

RECIPES = ("yuv-contrast", "ycrcb-equalised")
_VERSION = 1  # of the recipes' arithmetic, in each key
Chunks = Callable[[], Iterable[np.ndarray]]  # of (N, C, *S) pixels


def measure(chunks: Iterable[np.ndarray], colour: str | None, peak: float) -> Preprocess:
    """The mean and deviation of each channel, over all records."""
    return Preprocess.fit((np.moveaxis(c, 1, 0).reshape(c.shape[1], -1) for c in chunks), colour=colour, peak=peak)


def digest(chunks: Iterable[np.ndarray]) -> str:
    hashed = hashlib.sha256()
    for chunk in chunks:
        hashed.update(np.ascontiguousarray(chunk).data)
    hashed.update(repr((chunk.dtype, chunk.shape[1:])).encode())
    return hashed.hexdigest()


def check_recipe(recipe: str, shape: tuple[int, ...], dtype: np.dtype, name: str) -> None:
    if recipe not in RECIPES:
        raise ArgumentError(f"recipe={recipe!r} must be one of {', '.join(RECIPES)}")
    if len(shape) != 3 or shape[0] != 3 or dtype != np.uint8:
        raise ArgumentError(f"{recipe} is for 8-bit RGB pictures, but {name} has {dtype} of shape {shape}")


def prepared(recipe: str, own: Chunks, training: Chunks, folder: Path) -> Segment:
    """The key holds the recipe, the pixels and, if the recipe has statistics, the training split's pixels."""
    has_statistics = recipe == "yuv-contrast"
    key = repr((_VERSION, digest(own()), has_statistics and digest(training())))
    path = folder / f"{recipe}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
    with contextlib.suppress(FileError):
        return read_images(Blob(path), is_channel_first=True)
    if has_statistics:
        found = measure(training(), "yuv", peak=1)
        mean, std = np.array(found.mean[0][1:]), np.array(found.std[0][1:])
        results = (recipes.yuv_contrast(chunk, mean, std) for chunk in own())
    else:
        results = (recipes.ycrcb_equalised(chunk) for chunk in own())
    with atomic.writing(path, patience=math.inf) as (partial,):
        write_array(partial, results)
    return read_images(Blob(path), is_channel_first=True)
