"""The mean and deviation of channels, from parts that are measured one at a time."""

import math
from collections.abc import Sequence

import numpy as np

Moments = tuple[int, float, float]  # of a channel's finite values: their count, mean and sum of squared deviations


def measured(pixels: np.ndarray) -> list[Moments]:
    """For each channel of (C, ...) pixels."""
    values = pixels.reshape(len(pixels), -1).astype(np.float64)
    count = values.shape[1]
    if pixels.dtype.kind != "f" and 0 < count << 16 * pixels.itemsize <= 1 << 53:  # these sums are exact
        sums = zip(np.add.reduce(values, 1).tolist(), np.add.reduce(np.square(values, values), 1).tolist(), strict=True)
        return [(count, total / count, (int(squares) * count - int(total) ** 2) / count) for total, squares in sums]
    with np.errstate(invalid="ignore"):
        counts, totals, finite = np.full(len(values), count), values.sum(1), None
    if not np.isfinite(totals).all():
        finite = np.isfinite(values)
        counts, totals = finite.sum(1), values.sum(1, where=finite)
    values -= (means := totals / np.maximum(counts, 1))[:, None]
    values = values if finite is None else np.where(finite, values, 0)
    return [*zip(counts.tolist(), means.tolist(), np.einsum("ij,ij->i", values, values).tolist(), strict=True)]


def pooled(parts: Sequence[Moments]) -> tuple[float, float]:
    """One channel's mean and standard deviation."""
    total = max(sum(count for count, _, _ in parts), 1)
    mean = sum(count * own for count, own, _ in parts) / total
    return mean, math.sqrt(sum(squares + count * (own - mean) * (own - mean) for count, own, squares in parts) / total)
