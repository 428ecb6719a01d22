"""The matrix product that does a convolution's arithmetic, and the layout of its weights."""

import math
from collections.abc import Iterator

import numpy as np

from patchsweep.kernels.codelet import codelet
from patchsweep.kernels.vector import LANES, REGISTERS, VECTOR_BYTES, Emitter, Int, Variable, Vector

# A block of ROWS x WIDEST sums fills three quarters of the registers.
ROWS, WIDEST = REGISTERS // 4, 3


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
    panel, done, later = Variable(weights), Variable(emit.integer(0)), Variable(fetch)
    groups, multiply_add = (row_count + (ROWS - 1)) // ROWS, Vector.fma if packing == 1 else Vector.dot_pairs

    def multiply_panel(width: int) -> None:
        # Fetching the next panel is spread over all of this one's work, so that weights stream from memory unseen.
        ahead = Variable(panel.value + depth * (width * VECTOR_BYTES))
        stride = (groups + (WIDEST * VECTOR_BYTES - 1)) // groups

        def multiply_rows(first: Int, count: int) -> None:
            starts = [source + rows.entry(first + row) for row in range(count)]
            sums = [[Variable(emit.vector(0.0)) for _ in range(width)] for _ in starts]
            with emit.loop(depth) as k:
                line = panel.value + k * (width * VECTOR_BYTES)
                factors = [(line + column * VECTOR_BYTES).load() for column in range(width)]
                offset = terms.entry(k)
                ahead.value.prefetch()
                ahead.value += stride
                later.value.prefetch()
                later.value += fetch_step
                for start, row_sums in zip(starts, sums, strict=True):
                    value = (start + offset).broadcast()
                    for factor, total in zip(factors, row_sums, strict=True):
                        total.value = multiply_add(value, factor, total.value).settled()
            to = target + first * target_pitch + done.value * VECTOR_BYTES
            for row_sums in sums:
                for column, total in enumerate(row_sums):
                    (to + column * VECTOR_BYTES).store(total.value)
                to += target_pitch

        with emit.loop(row_count, ROWS) as first, emit.either(row_count - first > ROWS // 2) as branches:
            for branch, count in zip(branches, (ROWS, ROWS // 2), strict=True):
                with branch:
                    multiply_rows(first, count)

    with emit.repeat(lambda: done.value < vectors):
        left = vectors - done.value
        chosen = left.equals(4).choose(2, (left < WIDEST).choose(left, WIDEST))
        for width in range(1, WIDEST + 1):
            with emit.when(chosen.equals(width)):
                multiply_panel(width)
        panel.value += depth * chosen * VECTOR_BYTES
        done.value += chosen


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
