"""Gather pixels for records from many images: make them match, and cut random patches from them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from patchsweep.errors import FileError
from patchsweep.formats.channels import matched_by_name, usable_names
from patchsweep.formats.images import Image, is_grey
from patchsweep.formats.intensities import check_fill
from patchsweep.formats.labelled import missing, with_channels
from patchsweep.formats.lazy import Array
from patchsweep.formats.readers import as_images
from patchsweep.formats.readers.choice import Choice
from patchsweep.geometry import Region, Shape, patch_shape, show_shape

_VALUES_AT_ONCE, _DRAWS = 1 << 24, 50
_MOST_READ_WHOLE, _WINDOWS, _WINDOW_PATCHES = 1 << 28, 256, {2: 16, 3: 4}
T = TypeVar("T")


class Conformer:
    """Makes each (C, ...) image match the first, or says how it differs."""

    def __init__(self, channels: int = 0) -> None:
        self._channels, self._name, self._first = channels, "", np.empty(0)
        self._named: Image | None = None

    def in_order(self, image: Image) -> Image:
        """With its channels in the order of the first image that names them."""
        self._named = self._named or (image if usable_names(image) else None)
        return (self._named and matched_by_name(image, self._named.channel_names, self._named.name)) or image

    def __call__(self, pixels: np.ndarray, name: str, same_size: bool) -> np.ndarray:
        if not self._name:
            self._name, self._first, self._channels = name, pixels, self._channels or len(pixels)
        if (len(pixels), self._channels) == (3, 1) and not is_grey(pixels):
            raise _NeedsColour
        if pixels.dtype != self._first.dtype:
            raise FileError(f"{name}: has {pixels.dtype} values, but {self._name} has {self._first.dtype}")
        if same_size and pixels.shape[1:] != self._first.shape[1:]:
            has, other = (show_shape(each.shape[1:]) for each in (pixels, self._first))
            raise FileError(f"{name}: has {has} pixels, but {self._name} has {other}; scale them with --size")
        pixels = pixels.repeat(3, 0) if (len(pixels), self._channels) == (1, 3) else pixels
        return with_channels(pixels, self._channels, name, self._name)


class _NeedsColour(Exception):
    """The first picture was grey, and a later one is not."""


def conformed(work: Callable[[Conformer], T]) -> T:
    """Do the work, and start again in colour if grey pictures turn out to be mixed with RGB ones."""
    try:
        return work(Conformer())
    except _NeedsColour:
        return work(Conformer(channels=3))


def _random_patches(pixels: np.ndarray, patch: Shape, count: int, rng: np.random.Generator, name: str) -> Iterator[Any]:
    """So many (N, C, *patch) from inside an image, a few at a time, and none with a missing pixel.

    A 2D patch comes from one slice of a volume.
    """
    window = (1,) * (pixels.ndim - 1 - len(patch)) + patch
    if len(window) != pixels.ndim - 1 or any(np.less(pixels.shape[1:], window)):
        raise FileError(
            f"{name}: has {show_shape(pixels.shape[1:])} pixels, too few for a patch of {show_shape(patch)}"
        )
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (len(pixels), *window))[0]
    step, misses = _VALUES_AT_ONCE // windows[(0,) * len(window)].size + 1, 0
    while count:
        corners = rng.integers(windows.shape[: len(window)], size=(min(max(count, 16), step), len(window)))
        drawn = windows[*corners.T].reshape(len(corners), len(pixels), *patch)
        whole = drawn[~missing(drawn.reshape(len(drawn), -1).T)][:count]
        count, misses = count - len(whole), 0 if len(whole) else misses + 1
        if misses > _DRAWS:
            raise FileError(f"{name}: has hardly any patch of {show_shape(patch)} without NaN or nodata")
        if len(whole):
            yield whole


def _shares(count: int, parts: int) -> list[int]:
    return np.diff(np.linspace(0, count, parts + 1).round().astype(int)).tolist()


def _patches_by_window(pixels: Array, patch: Shape, count: int, rng: np.random.Generator, name: str) -> Iterator[Any]:
    """A large file gives its patches from random windows, which are read one at a time."""
    if isinstance(pixels, np.ndarray) or pixels.size <= _MOST_READ_WHOLE:
        yield from _random_patches(np.asarray(pixels), patch, count, rng, name) if count else ()
        return
    window = np.minimum(np.multiply((1, *patch)[-pixels.ndim + 1 :], _WINDOW_PATCHES[len(patch)]), pixels.shape[1:])
    for share in filter(None, _shares(count, _WINDOWS)):
        for tries_left in reversed(range(_DRAWS)):
            corner = rng.integers(np.subtract(pixels.shape[1:], window).astype(int) + 1)
            values = pixels[Region.of(window.tolist(), corner.tolist()).index]
            if missing(values).mean() < 0.5 or not tries_left:
                break
        yield from _random_patches(values, patch, share, rng, name)


def patches_of(
    sources: Sequence[Any], patch: Any, count: int, rng: np.random.Generator, conform: Conformer, choice: Choice,
    advance: Callable[[int], None] = lambda _: None,
) -> Iterator[np.ndarray]:  # fmt: skip
    """An equal share from each image, of which one at a time is open."""
    for number, (source, share) in enumerate(zip(sources, _shares(count, len(sources)), strict=True)):
        images = as_images(source, f"image {number}", choice=choice) if share else []
        for image, own in zip(images, _shares(share, len(images)), strict=True):
            patch, image = patch_shape(patch, image.rank), conform.in_order(image)
            check_fill(image)
            for patches in _patches_by_window(image.measurements(), patch, own, rng, image.name):
                patches = patches.astype(image.measured_type, copy=False)  # nodata made them floats
                yield conform(patches.swapaxes(0, 1), image.name, same_size=False).swapaxes(0, 1)
        advance(1)
