"""Orders and random choices that depend on a seed and an epoch alone."""

from collections.abc import Sequence

import numpy as np

from patchsweep.kernels.shuffles import draw_below, shuffle_in_place


def permute(positions: np.ndarray, length: int | np.ndarray, key: int | np.ndarray) -> np.ndarray:
    """Where `positions` go in the shuffle of `range(length)` that `key` picks. Both may differ by position."""
    values = positions.astype(np.uint64)
    shuffle_in_place(values, *(np.full(len(values), each, np.uint64) for each in (length, key)))
    return values.view(np.int64)


def choices(items: np.ndarray, bounds: Sequence[int], *entropy: int) -> np.ndarray:
    """For each item a number below each bound, the same whichever batch it is in."""
    drawn = np.zeros((len(items), len(bounds)), np.int64)
    draw_below(items, keys(len(bounds), *entropy), np.array(bounds, np.uint64), drawn)
    return drawn


def keys(count: int, *entropy: int) -> np.ndarray:
    return np.random.SeedSequence(entropy).generate_state(count, np.uint64)
