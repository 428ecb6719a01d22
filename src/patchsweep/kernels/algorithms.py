"""Winograd and FFT convolution as data: small matrices that transform a tile, its weights and their products.

Both compute `outputs = inverse(forward(tile) * weights(kernel))` with real products only, so one kernel runs both.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from patchsweep import forks
from patchsweep.geometry import Shape, show_shape

Role = Literal["forward", "weights", "adjoint", "inverse", "taps"]
_TRANSPOSES: dict[Role, Role] = {"inverse": "adjoint", "taps": "weights"}

FFT_NOISE = 2.0  # its rounding error over that of a direct sum

# Finite interpolation points by tile size; infinity is the last. Pairs of opposite sign share their partial sums.
_POINTS = {
    3: (0, 1),
    4: (0, 1, -1),
    5: (0, 1, -1, 0.5),
    6: (0, 0.6875, -0.6875, 1.5, -1.5),
    7: (0, 1, -1, 0.5, -0.5, 2),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}


@dataclass(frozen=True)
class Pass:
    """One matrix applied to many lines: `target[to + writes] = matrix @ source[start + reads]` for each line."""

    matrix: np.ndarray
    reads: list[int]
    writes: list[int]
    lines: list[tuple[int, int]]  # (start, to)

    def transposed(self) -> "Pass":
        return Pass(self.matrix.T, self.writes, self.reads, [line[::-1] for line in self.lines])


Stage = list[Pass]  # passes that together fill one buffer from the one before


@dataclass(frozen=True)
class Algorithm:
    """A way to correlate a `tile` of inputs with a `kernel`. The first axis is the batch. FFT sides are even or 1."""

    family: Literal["direct", "winograd", "fft"]
    tile: Shape
    kernel: Shape
    stride: Shape = ()  # only a direct sum can leave outputs out
    packing: int = 1  # channels in 32 bits of a transformed tile or weight: 1 in float32, and 2 in bfloat16

    def __post_init__(self) -> None:
        object.__setattr__(self, "stride", self.stride or (1,) * len(self.tile))

    def __str__(self) -> str:
        tile = f" {show_shape(self.tile[1:])}" * (self.family != "direct")
        return self.family + tile + " in bfloat16" * (self.packing > 1)

    @forks.cached_property
    def outputs(self) -> Shape:
        return self.outputs_at(self.stride)

    def outputs_at(self, stride: Shape) -> Shape:
        axes = zip(self.tile, self.kernel, stride, strict=True)
        return tuple((size - taps) // step + 1 for size, taps, step in axes)

    @forks.cached_property
    def products(self) -> int:
        """Multiplications in the transformed domain for each pair of channels. A complex one takes three."""
        if self.family == "fft":
            real = 2 ** sum(size > 1 for size in self.tile)
            return real + 3 * (math.prod(self.tile) - real) // 2
        return math.prod(self.tile) if self.family == "winograd" else 0

    @forks.cached_property
    def noise(self) -> float:
        """How much the worst output's rounding error exceeds that of a direct sum, on white data."""
        if self.family != "winograd":
            return 1.0 if self.family == "direct" else FFT_NOISE
        gain = 1.0
        for size, taps in zip(self.tile, self.kernel, strict=True):
            matrices = _winograd(size, taps)
            power = (matrices["forward"] ** 2).sum(1) * (matrices["weights"] ** 2).sum(1)
            gain *= math.sqrt((power @ matrices["adjoint"] ** 2).max() / taps)
        return gain

    def stages(self, role: Role) -> list[Stage]:
        """The passes from a flat tile, kernel or set of products to the next, in order."""
        if role in _TRANSPOSES:
            return [[each.transposed() for each in stage] for stage in reversed(self.stages(_TRANSPOSES[role]))]
        axis_matrices = _fourier if self.family == "fft" else _winograd
        matrices = [axis_matrices(size, taps)[role] for size, taps in zip(self.tile, self.kernel, strict=True)]
        shape = [matrix.shape[1] for matrix in matrices]
        stages = []
        for axis, matrix in reversed(list(enumerate(matrices))):
            if len(matrix) > 1:
                stages.append([_along_axis(matrix, shape, axis)])
                shape[axis] = len(matrix)
        if self.family == "fft":
            stages.append(_pair_frequencies(self.tile, role))
        return stages

    def weight_matrix(self) -> np.ndarray:
        """(products, taps): the whole weight transform, in float64."""
        values = np.eye(math.prod(self.kernel))
        for stage in self.stages("weights"):
            result = np.empty((stage_size(stage), values.shape[1]))
            for each in stage:
                starts, targets = np.array(each.lines).T[:, :, None]
                result[targets + each.writes] = each.matrix @ values[starts + each.reads]
            values = result
        return values


def stage_size(stage: Stage) -> int:
    return sum(len(each.lines) * len(each.writes) for each in stage)


@functools.cache
def _winograd(size: int, taps: int) -> dict[Role, np.ndarray]:
    """Toom-Cook matrices for one axis. Each has a row for each point."""
    if size == 1:
        return dict.fromkeys(("forward", "weights", "adjoint"), np.ones((1, 1)))

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(np.array(_POINTS[size], float), terms, increasing=True), np.eye(terms)[-1]])

    forward = np.linalg.inv(evaluate(size)).T
    forward[abs(forward) < 1e-12] = 0
    # A leading 1 in each row saves a multiplication for each tile; the weights take the scale once.
    scale = np.array([row[row != 0][-1] for row in forward])[:, None]
    return {"forward": forward / scale, "weights": evaluate(taps) * scale, "adjoint": evaluate(size - taps + 1)}


@functools.cache
def _fourier(size: int, taps: int) -> dict[Role, np.ndarray]:
    """The real DFT of one axis. Its rows are: constant, alternating, then a cosine and a sine for each frequency."""
    angles = 2 * np.pi * np.arange(size) / size
    rows = [np.ones(size), np.cos(angles * (size // 2))][:size]
    rows += [wave(angles * frequency) for frequency in range(1, size // 2) for wave in (np.cos, np.sin)]
    basis = np.round(rows, 14)
    return {"forward": basis, "weights": basis[:, :taps] / size, "adjoint": basis[:, : size - taps + 1]}


def _along_axis(matrix: np.ndarray, shape: list[int], axis: int) -> Pass:
    rows, columns = matrix.shape
    inner = math.prod(shape[axis + 1 :])
    lines = [
        (outer * columns * inner + offset, outer * rows * inner + offset)
        for outer in range(math.prod(shape[:axis]))
        for offset in range(inner)
    ]
    return Pass(matrix, [*range(0, columns * inner, inner)], [*range(0, rows * inner, inner)], lines)


def _pair_frequencies(tile: Shape, role: Role) -> Stage:
    """Combine each frequency's cosines and sines into complex numbers, then into Gauss's three real factors."""
    strides = [math.prod(tile[axis + 1 :]) for axis in range(len(tile))]
    passes, filled = [], 0
    for is_complex in itertools.product(*([False, True][: 1 + (size > 2)] for size in tile)):
        matrix = _gauss_factors(sum(is_complex), role)
        axes = list(zip(tile, strides, is_complex, strict=True))
        reads = itertools.product(*((0, stride) for _, stride, waves in axes if waves))
        starts = itertools.product(
            *(np.array(range(2, size, 2) if waves else range(min(size, 2))) * stride for size, stride, waves in axes)
        )
        lines = [(int(sum(start)), filled + line * len(matrix)) for line, start in enumerate(starts)]
        passes.append(Pass(matrix, [sum(read) for read in reads], [*range(len(matrix))], lines))
        filled += len(lines) * len(matrix)
    return passes


def _gauss_factors(complex_axes: int, role: Role) -> np.ndarray:
    """With x = a + ib and w = c + id: xw = c(a + b) - b(c + d) + i(c(a + b) + a(d - c))."""
    if not complex_axes:
        return np.ones((1, 1))
    rows = []
    for signs in itertools.product((1, -1), repeat=complex_axes - 1):  # the other half are conjugates
        wave = functools.reduce(np.kron, [np.array([1, -1j * sign]) for sign in (1, *signs)])
        a, b = wave.real, wave.imag
        c, d = 2 * a, -2 * b  # correlation conjugates the weights, and each number stands for its conjugate too
        rows += {"forward": [a + b, a, b], "weights": [c, d - c, -c - d], "adjoint": [a + b, b, a]}[role]
    return np.array(rows)
