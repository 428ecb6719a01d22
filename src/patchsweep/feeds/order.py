"""Orders that depend on a seed and an epoch alone, and take no memory however long they are."""

import numpy as np

_ROUNDS = 6


def _mix(values: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64: every input bit reaches every output bit."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


def permute(positions: np.ndarray, length: int | np.ndarray, key: int | np.ndarray) -> np.ndarray:
    """Where `positions` go in the shuffle of `range(length)` that `key` picks. Both may differ by position.

    A Feistel network shuffles a power of four. A result past the end goes through it again, until it lands inside.
    """
    lengths, keys = (np.broadcast_to(each, positions.shape).astype(np.uint64) for each in (length, key))
    half_bits = np.maximum((np.frexp(lengths)[1] + 1) // 2, 2).astype(np.uint64)
    result, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        bits, salt = half_bits[pending], keys[pending]
        mask = (1 << bits) - 1
        left, right = result[pending] >> bits, result[pending] & mask
        for _ in range(_ROUNDS):
            salt = _mix(salt + 1)
            left, right = right, (left + _mix(right + salt)) & mask
        result[pending] = left << bits | right
        pending = pending[result[pending] >= lengths[pending]]
    return result.astype(np.int64)


def random_bits(items: np.ndarray, key: int) -> np.ndarray:
    """64 random bits for each item, the same whichever batch it is in."""
    return _mix(_mix(items.astype(np.uint64) + np.uint64(key)) + np.uint64(key))


def keys(count: int, *entropy: int) -> np.ndarray:
    return np.random.SeedSequence(entropy).generate_state(count, np.uint64)
