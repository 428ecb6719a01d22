"""The codelet that takes a tile to or from the transformed domain, one vector of channels at a time."""

import itertools
import math
from collections import Counter

import numpy as np

from patchsweep.kernels.algorithms import Algorithm, Role, stage_size
from patchsweep.kernels.codelet import codelet
from patchsweep.kernels.vector import VECTOR_BYTES, Emitter, Int, Vector

Row = dict[int, float]  # the coefficient of each term
Sum = tuple[int, int, float]  # a new term: first + ratio * second


def factor(matrix: np.ndarray) -> tuple[list[Sum], list[Row]]:
    """Pull out the two-term sums that most rows share, until none is shared. On a DFT this finds the butterflies."""
    rows = [{term: float(value) for term, value in enumerate(row) if value} for row in matrix]
    sums: list[Sum] = []
    counts: Counter[Sum] = Counter()

    def pairs(row: Row) -> list[Sum]:
        return [(a, b, round(row[b] / row[a], 9)) for a, b in itertools.combinations(row, 2)]

    for row in rows:
        counts.update(pairs(row))
    while counts := +counts:
        best = max(counts, key=lambda pair: (counts[pair], abs(pair[2]) == 1))
        if counts[best] < 2:
            break
        first, second, ratio = best
        for row in rows:
            if first in row and second in row and round(row[second] / row[first], 9) == ratio:
                counts.subtract(pairs(row))
                del row[second]
                row[matrix.shape[1] + len(sums)] = row.pop(first)
                counts.update(pairs(row))
        sums.append(best)
    return sums, rows


def _add_multiple(total: Vector, coefficient: float, term: Vector) -> Vector:
    if abs(coefficient) == 1:
        return total + term if coefficient > 0 else total - term
    return term.fma(coefficient, total)


def _multiply(sums: list[Sum], rows: list[Row], terms: list[Vector]) -> list[Vector]:
    for first, second, ratio in sums:
        terms.append(_add_multiple(terms[first], ratio, terms[second]))
    results = []
    for row in rows:
        (first, scale), *others = sorted(row.items(), key=lambda item: (item[1] != 1, item[1] != -1))
        total = terms[first] * scale
        for term, coefficient in others:
            total = _add_multiple(total, coefficient, terms[term])
        results.append(total)
    return results


def scratch_bytes(algorithm: Algorithm) -> int:
    return 2 * math.prod(algorithm.tile) * VECTOR_BYTES


@codelet
def transform(
    emit: Emitter,
    source: Int,
    source_pitch: Int,
    target: Int,
    target_pitch: Int,
    vectors: Int,
    scratch: Int,
    *,
    algorithm: Algorithm,
    role: Role,
) -> None:
    """Each point of `source` and `target` holds `vectors` vectors of channels, and lies a pitch after the last."""
    stages = algorithm.stages(role)
    factored, packs = {}, role == "forward" and algorithm.packing > 1
    with emit.loop(vectors * VECTOR_BYTES, VECTOR_BYTES) as channel:
        buffers: list[tuple[Int, Int | int]] = [(source + channel, source_pitch)]
        for number, stage in enumerate(stages[:-1]):
            assert stage_size(stage) * VECTOR_BYTES * 2 <= scratch_bytes(algorithm)
            buffers.append((scratch + number % 2 * scratch_bytes(algorithm) // 2, VECTOR_BYTES))
        buffers.append((target + channel // (1 + packs), target_pitch))
        for stage, (reads, read_pitch), (writes, write_pitch) in zip(stages, buffers, buffers[1:], strict=False):
            for each in stage:
                key = each.matrix.shape, each.matrix.tobytes()
                if key not in factored:
                    factored[key] = factor(each.matrix)
                starts, targets = (emit.table(list(column)) for column in zip(*each.lines, strict=True))
                with emit.loop(len(each.lines)) as line:
                    start = reads + starts.entry(line) * read_pitch
                    to = writes + targets.entry(line) * write_pitch
                    terms = [(start + read_pitch * point).load() for point in each.reads]
                    for point, value in zip(each.writes, _multiply(*factored[key], terms), strict=True):
                        (to + write_pitch * point).store(
                            value.as_bfloat16() if packs and stage is stages[-1] else value
                        )
