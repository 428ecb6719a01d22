"""Tell a display LUT, which only tints intensities, from the palette of an indexed picture."""

from collections.abc import Callable

import numpy as np

_FEWEST_STEPS = 31  # of a ramp; the palettes of labels and drawings have fewer colours
_SHARPEST_BEND = 3  # levels by which one step of a ramp differs from the next
_SMOOTH_SHARE = 0.9  # of its steps, which leaves room for corners and for marked ends, as in HiLo


def _is_ramp(palette: np.ndarray) -> bool:
    steps = np.diff(palette.astype(int), axis=0)
    steps = steps[steps.any(1)]
    bends = abs(np.diff(steps, axis=0)).max(1)
    return len(steps) >= _FEWEST_STEPS and bool((bends <= _SHARPEST_BEND).mean() >= _SMOOTH_SHARE)


def _roughness(values: np.ndarray) -> float:
    """How much neighbours in a row of (y, x, C) values differ, against how much all of them do."""
    values = values.astype(float)
    return float(np.square(np.diff(values, axis=1)).sum() / (values.var((0, 1)).sum() * values[..., 0].size or 1))


def is_lut(palette: np.ndarray) -> bool:
    """For a picture, whose palette is a LUT only if it is a full ramp of colours. Greys stand for themselves."""
    return len(palette) == 256 and bool(np.ptp(palette, axis=1).any()) and _is_ramp(palette)


def is_lut_in_microscopy(palette: np.ndarray, some_pixels: Callable[[], np.ndarray]) -> bool:
    """For ImageJ's and OME's files, whose palettes are LUTs, except in a photograph reduced to "8-bit Color"."""
    if len(palette) > 256 or _is_ramp(palette):
        return True
    indices = some_pixels()
    return not _roughness(palette.take(indices, 0, mode="clip")) < _roughness(indices[..., None]) / 2
