"""Random numbers and shuffles that depend on a key alone, and take no memory however long they are."""

from typing import Any

import numpy as np

from patchsweep.kernels.codelet import helper, kernel

_ROUNDS = 6
_ONE, _U64 = np.uint64(1), np.uint64


@helper
def _mix(value: Any) -> Any:
    """The finaliser of SplitMix64: every input bit reaches every output bit."""
    value = (value ^ value >> _U64(30)) * _U64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> _U64(27)) * _U64(0x94D049BB133111EB)
    return value ^ value >> _U64(31)


@kernel
def shuffle_in_place(values: Any, lengths: Any, keys: Any) -> None:
    """A Feistel network shuffles a power of four. A result past the end goes through it again, until it is inside."""
    bits, salts = _U64(0), np.empty(_ROUNDS, np.uint64)
    for number in range(len(values)):
        if number == 0 or keys[number] != keys[number - 1] or lengths[number] != lengths[number - 1]:
            bits, salt = _U64(2), keys[number]
            while lengths[number] >> bits >> bits:
                bits += _ONE
            for turn in range(_ROUNDS):
                salts[turn] = salt = _mix(salt + _ONE)
        value, mask = values[number], (_ONE << bits) - _ONE
        while True:
            left, right = value >> bits, value & mask
            for turn in range(_ROUNDS):
                left, right = right, (left + _mix(right + salts[turn])) & mask
            value = left << bits | right
            if value < lengths[number]:
                break
        values[number] = value


@kernel
def draw_below(items: Any, keys: Any, bounds: Any, out: Any) -> None:
    """Fill (items, keys) with a number below each key's bound."""
    for number in range(len(items)):
        for column in range(len(keys)):
            if bounds[column] > _ONE:
                out[number, column] = _mix(_mix(_U64(items[number]) + keys[column]) + keys[column]) % bounds[column]
