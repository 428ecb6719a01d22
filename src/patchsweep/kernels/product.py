"""The matrix product that does a convolution's arithmetic, and the layout of its weights."""

import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from patchsweep.kernels.codelet import codelet
from patchsweep.kernels.vector import LANES, REGISTERS, VECTOR_BYTES, Emitter, Int, Variable, Vector

# A block of ROWS x WIDEST sums fills three quarters of the registers.
ROWS, WIDEST = REGISTERS // 4, 3
Sums = list[list[Variable[Vector]]]


def panels(vectors: int) -> Iterator[slice]:
    """The output channels that each panel of weights holds. Four vectors go as 2 + 2: one alone stalls on loads."""
    done = 0
    while left := vectors - done:
        width = 2 if left == 4 else min(left, WIDEST)
        yield slice(done * LANES, (done + width) * LANES)
        done += width


def pack(matrix: np.ndarray, packed: np.ndarray) -> None:
    """Lay (*batch, *terms, outputs) weights out in zeroed (*batch, terms * padded outputs), panel after panel."""
    depth = math.prod(matrix.shape[packed.ndim - 1 : -1])
    for panel in panels(packed.shape[-1] // depth // LANES):
        columns = matrix[..., panel]
        target = packed[..., panel.start * depth : panel.stop * depth].reshape(*matrix.shape[:-1], -1)
        target[..., : columns.shape[-1]] = columns


def _each_panel(emit: Emitter, vectors: Int, body: Callable[[Int, int], None]) -> None:
    """Emit `body(first vector, width)` for each of the `panels`."""
    done = Variable(emit.integer(0))
    with emit.repeat(lambda: done.value < vectors):
        left = vectors - done.value
        chosen = left.equals(4).choose(2, (left < WIDEST).choose(left, WIDEST))
        for width in range(1, WIDEST + 1):
            with emit.when(chosen.equals(width)):
                body(done.value, width)
        done.value += chosen


def _each_group(emit: Emitter, row_count: Int, body: Callable[[Int, int], None]) -> None:
    """Emit `body(first row, count)` for each group of rows."""
    with emit.loop(row_count, ROWS) as first, emit.either(row_count - first > ROWS // 2) as branches:
        for branch, count in zip(branches, (ROWS, ROWS // 2), strict=True):
            with branch:
                body(first, count)


def _add_term(sums: Sums, starts: list[Int], offset: Int, line: Int, multiply_add: Callable[..., Vector]) -> None:
    factors = [(line + column * VECTOR_BYTES).load() for column in range(len(sums[0]))]
    for start, row_sums in zip(starts, sums, strict=True):
        value = (start + offset).broadcast()
        for factor, total in zip(factors, row_sums, strict=True):
            total.value = multiply_add(value, factor, total.value).settled()


def _places(sums: Sums, corner: Int, pitch: Int) -> Iterator[tuple[Variable[Vector], Int]]:
    for row, row_sums in enumerate(sums):
        yield from ((total, corner + pitch * row + column * VECTOR_BYTES) for column, total in enumerate(row_sums))


@codelet
def product(
    emit: Emitter,
    source: Int,
    rows: Int,
    row_count: Int,
    terms: Int,
    depth: Int,
    weights: Int,
    vectors: Int,
    target: Int,
    target_pitch: Int,
    fetch: Int,
    fetch_step: Int,
    *,
    packing: int,
) -> None:
    """target[r] = sum over k of source[rows[r] + terms[k]] * weights[k], for `row_count` rounded up to ROWS / 2.

    `rows` and `terms` are tables of byte offsets, so the same routine is a direct convolution and a plain product.
    Memory from `fetch` on is brought into the cache meanwhile, `fetch_step` bytes for each term. With a `packing` of 2,
    each term is a pair of bfloat16.
    """
    later, groups = Variable(fetch), (row_count + (ROWS - 1)) // ROWS

    def multiply_panel(done: Int, width: int) -> None:
        panel = weights + depth * done * VECTOR_BYTES
        # Fetching the next panel is spread over all of this one's work, so that weights stream from memory unseen.
        ahead = Variable(panel + depth * (width * VECTOR_BYTES))
        stride = (groups + (WIDEST * VECTOR_BYTES - 1)) // groups

        def multiply_rows(first: Int, count: int) -> None:
            starts = [source + rows.entry(first + row) for row in range(count)]
            sums = [[Variable(emit.vector(0.0)) for _ in range(width)] for _ in starts]
            with emit.loop(depth) as k:
                ahead.value.prefetch()
                ahead.value += stride
                later.value.prefetch()
                later.value += fetch_step
                line = panel + k * (width * VECTOR_BYTES)
                _add_term(sums, starts, terms.entry(k), line, Vector.fma if packing == 1 else Vector.dot_pairs)
            for total, to in _places(sums, target + first * target_pitch + done * VECTOR_BYTES, target_pitch):
                to.store(total.value)

        _each_group(emit, row_count, multiply_rows)

    _each_panel(emit, vectors, multiply_panel)


@codelet
def add_product(
    emit: Emitter, source: Int, rows: Int, row_count: Int, terms: Int, depth: Int, factors: Int, pitch: Int,
    vectors: Int, target: Int, adds: Int,
) -> None:  # fmt: skip
    """As `product` into dense rows, with each term's `factors` a `pitch` after the last. It `adds`, or overwrites."""

    def multiply(done: Int, width: int, first: Int, count: int) -> None:
        starts = [source + rows.entry(first + row) for row in range(count)]
        sums = [[Variable(emit.vector(0.0)) for _ in range(width)] for _ in starts]
        with emit.loop(depth) as k:
            _add_term(sums, starts, terms.entry(k), factors + k * pitch + done * VECTOR_BYTES, Vector.fma)
        for total, to in _places(sums, target + (first * vectors + done) * VECTOR_BYTES, vectors * VECTOR_BYTES):
            to.store((adds > 0).choose(to.load() + total.value, total.value))

    _each_panel(emit, vectors, lambda *panel: _each_group(emit, row_count, functools.partial(multiply, *panel)))


@codelet
def depthwise(
    emit: Emitter,
    source: Int,
    rows: Int,
    row_count: Int,
    terms: Int,
    depth: Int,
    weights: Int,
    vectors: Int,
    target: Int,
    pitch: Int,
) -> None:
    """As `product`, but each channel is summed on its own, and each term's weights lie a `pitch` apart."""
    with emit.loop(row_count, ROWS) as first, emit.loop(pitch, VECTOR_BYTES) as channel:
        starts = [source + rows.entry(first + row) for row in range(ROWS)]
        sums = [Variable(emit.vector(0.0)) for _ in starts]
        with emit.loop(depth) as k:
            factor, offset = (weights + k * pitch + channel).load(), terms.entry(k) + channel
            for start, total in zip(starts, sums, strict=True):
                total.value = (start + offset).load().fma(factor, total.value)
        for row, total in enumerate(sums):
            (target + (first + row) * pitch + channel).store(total.value)
