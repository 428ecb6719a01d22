"""Convolution weights in the form that the kernels read."""

import math
import weakref
from collections.abc import Collection
from typing import Literal

import numpy as np
import torch

from patchsweep.geometry import Shape, round_up
from patchsweep.kernels.algorithms import Algorithm
from patchsweep.kernels.codelet import call_from_python
from patchsweep.kernels.memory import aligned_empty, aligned_zeros
from patchsweep.kernels.product import pack, panels
from patchsweep.kernels.transform import scratch_bytes, transform
from patchsweep.kernels.vector import LANES, VECTOR_BYTES, vectors

WORKING_BYTES = 1 << 21  # the products in flight while weights are transformed
Form = Algorithm | Literal["direct", "depthwise", "gains"]


class PackedWeights:
    """Weights in each form that has been asked for, so that a change of plan transforms only what is new.

    A form goes when the array that last asked for it does, since no plan can ask for it again.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[object, ...], tuple[weakref.ref[np.ndarray], np.ndarray]] = {}

    @staticmethod
    def _key(weight: np.ndarray, form: Form) -> tuple[object, ...]:
        return weight.ctypes.data, weight.shape, form  # the address is the weight's own while the weight lasts

    def get(self, weight: np.ndarray, form: Form) -> np.ndarray:
        key = self._key(weight, form)
        if (held := self._held.pop(key, None)) and held[0]() is not None:
            packed = held[1]
        elif isinstance(form, Algorithm):
            packed = pack_transformed(weight, form)
        else:
            packed = channel_gains(weight) if form == "gains" else pack_direct(weight, form == "depthwise")
        self._held[key] = weakref.ref(weight), packed
        return packed

    def __len__(self) -> int:
        return len(self._held)

    def trim(self, wanted: Collection[tuple[np.ndarray, Algorithm]], spare_bytes: int) -> int:
        """Keep what these layers need, and of the rest the latest that fit. Return the bytes of those."""
        forms = ((weight, form) for weight, way in wanted for form in (way, "direct", "depthwise", "gains"))
        needed, extra = {self._key(weight, form): weight for weight, form in forms}, 0  # type: ignore[arg-type]
        for key, (reference, packed) in reversed([*self._held.items()]):
            weight = reference()
            if weight is None or (key not in needed and extra + packed.nbytes + weight.nbytes > spare_bytes):
                del self._held[key]
            elif key in needed:
                self._held[key] = weakref.ref(needed[key]), packed
            else:
                extra += packed.nbytes + weight.nbytes
        return extra


def pack_direct(weight: np.ndarray, by_vector: bool = False, packed: np.ndarray | None = None) -> np.ndarray:
    """Pack (outputs, channels, *kernel) weights for one sum over taps and channels, in panels or tap by tap."""
    matrix = weight.transpose(*range(2, weight.ndim), 1, 0)
    if packed is None:
        packed = aligned_zeros(weight[0].size * round_up(len(weight), LANES))
    elif len(weight) % LANES:
        packed.fill(0)
    if by_vector:
        packed.reshape(*matrix.shape[:-1], -1)[..., : len(weight)] = matrix
    else:
        pack(matrix, packed)
    return packed


def pack_transformed(weight: np.ndarray, algorithm: Algorithm) -> np.ndarray:
    """One packed (channels, outputs) matrix for each of the algorithm's products."""
    outputs, channels = weight.shape[:2]
    taps = weight.reshape(outputs, channels, -1).T
    columns, packing = channels // algorithm.packing * round_up(outputs, LANES), algorithm.packing
    packed = aligned_zeros(algorithm.products * columns).reshape(-1, columns)
    # Winograd's products amplify rounding errors, so its weights are rounded to float32 only at the end.
    matrix = torch.from_numpy(algorithm.weight_matrix()).to(torch.float32 if algorithm.family == "fft" else None)
    plain = packed[None, : len(taps)] if packing == 1 else np.zeros((packing, len(taps), columns), np.float32)
    for first, to in enumerate(plain):
        pack(taps[:, first::packing], to)
    step, results = max(WORKING_BYTES // 8 // len(matrix), LANES), torch.from_numpy(packed)
    with torch.autocast("cpu", enabled=False):
        for part, to in zip(torch.from_numpy(plain).split(step, 2), results.split(step, 1), strict=True):
            values = matrix @ part.permute(1, 2, 0).flatten(1).to(matrix.dtype)
            (to if packing == 1 else to.view(torch.bfloat16)).copy_(values)  # in float32, over its own input
    return packed


def transform_packed(direct: np.ndarray, shape: Shape, algorithm: Algorithm, packed: np.ndarray, pitch: int) -> None:
    """From `pack_direct`'s form of weights of this shape to `pack_transformed`'s: many times sooner, but in float32.

    The products' matrices lie a `pitch` apart.
    """
    outputs, channels, *kernel = shape
    routine, scratch = transform(algorithm=algorithm, role="weights"), aligned_empty(scratch_bytes(algorithm) // 4)
    source, target = direct.ctypes.data, packed.ctypes.data
    for panel in panels(vectors(outputs)):
        skipped, size = 4 * channels * panel.start, 4 * channels * (panel.stop - panel.start)
        places = source + skipped * math.prod(kernel), size, target + skipped, pitch
        call_from_python(routine, *places, size // VECTOR_BYTES, scratch.ctypes.data)


def channel_gains(weight: np.ndarray) -> np.ndarray:
    """How strongly each input channel drives the outputs, relative to the strongest; -1 up to a whole vector."""
    gains = np.maximum(weight.max(0), -weight.min(0)).reshape(weight.shape[1], -1).max(1)
    return np.concatenate([gains / (gains.max() or 1), [-1] * (-len(gains) % LANES)], dtype=np.float32)
