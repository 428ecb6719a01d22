"""The mean and deviation of channels, from parts that are measured one at a time."""

import math
from collections.abc import Sequence

import numpy as np

Moments = tuple[int, float, float]  # of a channel's finite values: their count, mean and sum of squared deviations
Row = tuple[float, ...]


def measured(pixels: np.ndarray) -> list[Moments]:
    """For each channel of (C, ...) pixels."""
    pixels = pixels.reshape(len(pixels), -1)
    count, found = pixels.shape[1], []
    if pixels.dtype.kind == "u" and 0 < (most := count << 16 * pixels.itemsize) <= 1 << 64:  # these sums are exact
        whole = pixels.astype(wide := np.uint32 if most <= 1 << 32 else np.uint64)
        totals = np.add.reduce(whole, 1, wide).tolist()
        for total, squares in zip(totals, np.vecdot(whole, whole).tolist(), strict=True):
            found.append((count, total / count, (squares * count - total * total) / count))
        return found
    values = pixels.astype(np.float64)
    with np.errstate(invalid="ignore"):
        counts, totals, finite = np.full(len(values), count), values.sum(1), None
    if not np.isfinite(totals).all():
        finite = np.isfinite(values)
        counts, totals = finite.sum(1), values.sum(1, where=finite)
    values -= (means := totals / np.maximum(counts, 1))[:, None]
    values = values if finite is None else np.where(finite, values, 0)
    return [*zip(counts.tolist(), means.tolist(), np.einsum("ij,ij->i", values, values).tolist(), strict=True)]


def pooled(parts: Sequence[Sequence[Moments]]) -> tuple[Row, Row]:
    """Each channel's mean and standard deviation, from its moments in each part."""
    means, stds = [], []
    for channel in zip(*parts, strict=True):
        total, mean, spread = 0, 0.0, 0.0
        for count, own, squares in channel:
            gap, share = own - mean, count / (total + count or 1)
            total, mean, spread = total + count, mean + gap * share, spread + squares + gap * gap * total * share
        means.append(mean)
        stds.append(math.sqrt(spread / (total or 1)))
    return tuple(means), tuple(stds)
