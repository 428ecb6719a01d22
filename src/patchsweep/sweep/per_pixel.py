"""Check that a caller's `preprocess` function works on each pixel alone, since it only ever sees parts of an image."""

import math
from typing import Any

import numpy as np

from patchsweep.errors import ArgumentError
from patchsweep.preprocess import Convert, Preprocess

_SPREAD = 14  # pixels that are checked in each call, besides the darkest and the brightest
_TOLERANCE = 1e-5  # of the largest value: vector and scalar code may round differently
_REMEDY = "Apply it to the whole image first, or use ps.Preprocess.fit for the image's statistics"


def checked(preprocess: Convert | None) -> Convert | None:
    """The same preprocessing, which raises if it turns out not to be a function of each pixel alone."""
    if preprocess is not None and not callable(preprocess):
        raise ArgumentError(f"preprocess must be a ps.Preprocess or a function, not a {type(preprocess).__name__}")
    return preprocess if preprocess is None or isinstance(preprocess, Preprocess) else _Checked(preprocess)


def _agree(actual: np.ndarray, expected: np.ndarray) -> bool:
    largest = abs(expected[np.isfinite(expected)]).max(initial=0)
    return actual.shape == expected.shape and np.allclose(actual, expected, 0, _TOLERANCE * largest, equal_nan=True)


class _Checked:
    """At each call it converts a few of the pixels again, alone and among those of the last call, and compares."""

    def __init__(self, function: Convert) -> None:
        self._function = function
        self._earlier: dict[tuple[np.dtype, int], np.ndarray] = {}  # (C, N) pixels, by their type and channels

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        given, count = pixels.copy(), math.prod(pixels.shape[1:])
        extremes = given.argmin() % count, given.argmax() % count
        converted = np.asarray(self._function(given))
        if converted.shape[1:] != pixels.shape[1:]:
            raise ArgumentError(f"preprocess must keep the shape {pixels.shape}, but returned {converted.shape}")
        places = np.array([*extremes, *np.linspace(0, count - 1, _SPREAD, dtype=int)])
        index: Any = slice(None), *np.unravel_index(places, pixels.shape[1:])
        self._check(pixels[index], converted[index].astype(float), pixels.ndim)
        return converted

    def _convert(self, pixels: np.ndarray, axes: int) -> np.ndarray:
        """(C, N) pixels, given to the function as a small image with so many axes."""
        row = pixels.reshape(len(pixels), *[1] * (axes - 2), -1)
        image = np.tile(row, (1, *[2] * (axes - 1)))  # a side of 1 might be squeezed away
        try:
            converted = np.asarray(self._function(image), float)
            return converted.reshape(len(converted), -1)[:, : pixels.shape[1]]
        except Exception as error:  # the user's own code may raise anything
            raise ArgumentError(f"preprocess fails on a small part of the image ({error}). {_REMEDY}") from error

    @np.errstate(all="ignore")
    def _check(self, pixels: np.ndarray, expected: np.ndarray, axes: int) -> None:
        earlier = self._earlier.get((pixels.dtype, len(pixels)), pixels)
        self._earlier[pixels.dtype, len(pixels)] = pixels
        alone = [self._convert(each, axes) for each in (pixels[:, :1], pixels[:, 1:2], earlier)]
        together = self._convert(np.hstack([earlier, pixels]), axes)
        wanted = np.hstack([expected[:, :2], alone[2], expected])
        if len(together) == len(expected) and _agree(np.hstack([*alone[:2], together]), wanted):
            return
        if _agree(self._convert(earlier, axes), alone[2]):  # random noise is no fault of the cutting
            raise ArgumentError(
                "preprocess is not a function of each pixel alone: its result depends on the other pixels or on the"
                f" pixel's place, and it sees only one tile or batch at a time. {_REMEDY}"
            )
