"""The gradient of a convolution's weights: over all tiles, the products of their inputs and their outputs' gradients.

With a transform both go to its domain, so that this costs what the convolution itself does.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from patchsweep.geometry import round_up
from patchsweep.kernels import moves, tiled
from patchsweep.kernels.codelet import call, helper, pointer, ranged_kernel
from patchsweep.kernels.fused import odd_lines
from patchsweep.kernels.layer import ORIGIN, BoundLayer
from patchsweep.kernels.product import ROWS, add_product
from patchsweep.kernels.threads import Team
from patchsweep.kernels.transform import transform
from patchsweep.kernels.vector import VECTOR_BYTES, vectors

_TRANSFORMED_TILES, _DIRECT_PIXELS = 48, 128  # that are summed at a time

# The fields from `sums` on are offsets into a thread's own memory. A pitch leads to the next frequency, and a step to
# the next tile.
_SUM = tiled.record(
    """job part tiles block gather adjoint untransform product rows row_count terms terms_a_tile origin energies
    memory own_bytes sums sums_pitch inputs inputs_pitch inputs_step outputs outputs_pitch outputs_step"""
)


@helper
def _load(given: Any, job: Any, parts: Any, tile: int, own: int, inputs: int, outputs: int) -> None:
    """A tile's inputs and its outputs' gradient, transformed if the job is."""
    plain_inputs, plain_outputs = (own + job.gathered, own + job.outputs) if job.products else (inputs, outputs)
    pointer(given.energies, np.float32)[tile] = tiled.gather(job, parts, tile, own, plain_inputs)
    count = tiled.list_points(job, parts[0], tile, own + job.points, np.bool_(False))
    pitch = job.out_vectors * VECTOR_BYTES if job.products else given.outputs_step // count
    call(given.gather, (job.target, own + job.points, count, plain_outputs, pitch, given.origin))
    if job.products:
        scratch = own + job.scratch
        call(job.forward, (plain_inputs, job.vectors * VECTOR_BYTES, inputs, given.inputs_pitch, job.vectors, scratch))
        call(given.adjoint, (plain_outputs, pitch, outputs, given.outputs_pitch, job.out_vectors, scratch))


@helper
def _sum(given: Any, job: Any, parts: Any, first: int, stop: int, thread: int) -> None:
    own, mine = job.memory + thread * job.own_bytes, given.memory + thread * given.own_bytes
    inputs, outputs, sums = mine + given.inputs, mine + given.outputs, mine + given.sums
    for start in range(first, stop, given.block):
        count = min(given.block, stop - start)
        for row in range(count):
            _load(
                given,
                job,
                parts,
                start + row,
                own,
                inputs + row * given.inputs_step,
                outputs + row * given.outputs_step,
            )
        for frequency in range(max(job.products, 1)):
            rows = (inputs + frequency * given.inputs_pitch, given.rows, given.row_count)
            factors = (outputs + frequency * given.outputs_pitch, given.outputs_step // given.terms_a_tile)
            target = (job.out_vectors, sums + frequency * given.sums_pitch, start > first)
            call(given.product, (*rows, given.terms, count * given.terms_a_tile, *factors, *target))
    if job.products:
        count = given.row_count * job.out_vectors
        call(given.untransform, (sums, given.sums_pitch, mine, count * VECTOR_BYTES, count, own + job.scratch))


@ranged_kernel
def _run(begin: int, end: int, address: int) -> None:
    """Each thread has fixed tiles, so that the sums are the same from run to run."""
    given = carray(pointer(address, _SUM), 1)[0]
    job, parts = carray(pointer(given.job, tiled.JOB), 1)[0], carray(pointer(given.part, tiled.PART), 1)
    for thread in range(begin, end):
        _sum(given, job, parts, given.tiles * thread // job.threads, given.tiles * (thread + 1) // job.threads, thread)


class WeightGradient:
    """For a bound layer of one part, with no more threads than tiles, whose target holds the outputs' gradient."""

    def __init__(self, bound: BoundLayer) -> None:
        prepared, job = bound.prepared, bound.job[0]
        layer, algorithm, products = prepared.layer, prepared.algorithm, prepared.algorithm.products
        pixel, row = (vectors(channels) * VECTOR_BYTES for channels in (layer.channels, layer.finishes[0].channels))
        self._bound, self._team = bound, Team(int(job["threads"]))
        self._shape = layer.channels * math.prod(layer.kernel), row // 4
        self.energies = np.zeros(job["counts"].prod(), np.float32)  # of each tile, if it is transformed
        if products:
            block, rows, terms, step = _TRANSFORMED_TILES, np.arange(layer.channels) * 4, ORIGIN, odd_lines(pixel)
        else:
            rows, terms, step = prepared.direct_terms, prepared.direct_rows, pixel * math.prod(algorithm.tile)
            block = max(_DIRECT_PIXELS // len(terms), 1)
        self._tables = np.resize(rows, round_up(len(rows), ROWS)), np.add.outer(np.arange(block) * step, terms)
        fields = {"inputs_step": step, "outputs_step": odd_lines(row) * len(terms), "terms_a_tile": len(terms)}
        end = odd_lines(4 * math.prod(self._shape)) * bool(products)  # the result comes first
        sizes = {"sums": len(self._tables[0]) * row, "inputs": block * step, "outputs": block * fields["outputs_step"]}
        for name, size in sizes.items():
            fields |= {name: end, f"{name}_pitch": odd_lines(size)}
            end += max(products, 1) * odd_lines(size)
        fields |= {"own_bytes": end, "block": block, "row_count": len(rows), "tiles": len(self.energies)}
        fields |= {"gather": moves.gather(part=moves.Part(row // 4, fill=0.0), guard="")}
        if products:
            fields |= {"adjoint": transform(algorithm=algorithm, role="adjoint")}
            fields |= {"untransform": transform(algorithm=algorithm, role="taps")}
        arrays = {"job": bound.job, "part": bound.parts, "energies": self.energies, "origin": ORIGIN}
        arrays |= {"rows": self._tables[0], "terms": self._tables[1]}
        self._given, self.size = np.zeros(1, _SUM), self._team.threads * end // 4
        for name, value in (fields | {name: array.ctypes.data for name, array in arrays.items()}).items():
            self._given[name] = value
        self._given["product"] = add_product()

    def __call__(self, memory: np.ndarray) -> np.ndarray:
        """(taps and channels, padded outputs), within `size` floats of memory."""
        self._given["memory"] = memory.ctypes.data
        self._team.run(_run(), self._given.ctypes.data)
        total, *others = memory[: self.size].reshape(self._team.threads, -1)[:, : math.prod(self._shape)]
        for other in others:
            total += other
        return total.reshape(self._shape)
