"""The loop that takes a layer over a map, tile by tile: gather, transform, multiply, transform back, scatter.

Maps are (batch, z, y, x, channels). A dilated layer needs no rearranged copy: each tile takes every
`dilation`th pixel, and the tiles of one place interleave. With 2 outputs a tile and dilation 3, along one axis:

    pixel  0 1 2 3 4 5 6 7 8 9
    tile   0 1 2 0 1 2 3 4 5 3
"""

from typing import Any

import numpy as np
from numba import carray

from patchsweep.kernels.codelet import call, helper, pointer, ranged_kernel
from patchsweep.kernels.moves import HOLE
from patchsweep.kernels.product import WIDEST
from patchsweep.kernels.threads import count_done, next_task
from patchsweep.kernels.vector import VECTOR_BYTES

AXES = 4


def record(scalars: str, per_axis: str = "", *others: Any) -> np.dtype:
    fields = [(name, np.int64) for name in scalars.split()] + [(name, np.int64, AXES) for name in per_axis.split()]
    return np.dtype([*fields, *others])


# What happens to a tile's outputs before they leave the cache: an optional 1x1 convolution, then an activation.
FINISH = record("weights depth vectors scatter parameters rows")

# A map that the layer reads. `offsets` has a table for each axis, with the byte offset of each place in the input.
PART = record("source gather window channel fetch_step", "offsets")

# Addresses, byte counts and sizes. The fields from `points` on are offsets into a thread's own scratch memory.
JOB = record(
    """target stream product multiply forward inverse weakest gains probes probe_count probe_size
    depth vectors out_vectors direct direct_weights direct_rows direct_terms direct_depth counting
    products weights weights_pitch fetches block block_rows spectra spectra_pitch results results_pitch rejected
    threads memory own_bytes block_bytes points corners gathered energies scratch outputs spare""",
    "target_strides size kernel stride dilation tile computed skip kept counts",
    ("limit", np.float64),  # the most energy that a transformed tile may have, over that of its weakest probe
    ("ceiling", np.float64),  # the most that it may have at all
    ("loudest", np.int64),  # the address of a float64 for each thread: the most that a transformed tile has had
)

# One phase of a job, on tiles `first` to `stop`. The tables are given by address.
CALL = record("job parts part_count finishes finish_count team phase first stop")

WHOLE, FORWARD, MULTIPLY, INVERSE, PANELS = range(5)


@helper
def _locate(job: Any, tile: int, axis: int) -> tuple[int, int, int]:
    """A tile's first output along an axis, how many of its outputs the map has, and its number on the earlier axes."""
    if job.counts[axis] == 1:
        return 0, job.size[axis], tile
    earlier, place = divmod(tile, job.counts[axis])
    dilation, kept = job.dilation[axis], job.kept[axis]
    start = place // dilation * kept * dilation + place % dilation
    return start, min(kept, (job.size[axis] - start + dilation - 1) // dilation), earlier


@helper
def _corner(job: Any, part: Any, tile: int) -> int:
    """The address of a tile's first input."""
    address = part.source
    for axis in range(AXES - 1, -1, -1):
        start, _, tile = _locate(job, tile, axis)
        address += pointer(part.offsets[axis], np.int64)[start * job.stride[axis]] & (HOLE - 1)
    return address


@helper
def list_points(job: Any, part: Any, tile: int, table: int, reading: bool) -> int:
    """Fill `table` with the byte offsets of a tile's inputs in `part`, or of its outputs, and return their number.

    Past the map's end, inputs repeat the last pixel. There, and where a stride skips them, outputs are negative.
    """
    points = pointer(table, np.int64)
    points[0], count = 0, 1
    for axis in range(AXES - 1, -1, -1):
        start, inside, tile = _locate(job, tile, axis)
        size, dilation = job.tile[axis] if reading else job.computed[axis], job.dilation[axis]
        last = (inside - 1) * job.stride[axis] + job.kernel[axis] - 1
        for step in range(size - 1, -1, -1):
            if reading:
                offset = pointer(part.offsets[axis], np.int64)[start * job.stride[axis] + min(step, last) * dilation]
            else:
                output, skipped = (step, 0) if job.skip[axis] == 1 else divmod(step, job.skip[axis])
                offset = (
                    -HOLE if skipped or output >= inside else (start + output * dilation) * job.target_strides[axis]
                )
            for point in range(count):
                points[step * count + point] = points[point] + offset
        count *= size
    return count


@helper
def _finish(job: Any, parts: Any, finishes: Any, tile: int, own: int, values: int) -> None:
    count = list_points(job, parts[0], tile, own + job.points, np.bool_(False))
    spare = own + job.spare
    for number in range(len(finishes)):
        step = finishes[number]
        if step.weights:
            rows, pitch = finishes[number - 1].rows, step.vectors * VECTOR_BYTES
            call(job.product, (values, rows, count, job.counting, step.depth, step.weights, step.vectors, spare, pitch))
            values, spare = spare, values
        if number == len(finishes) - 1:
            call(step.scatter, (values, count, step.parameters, job.target, own + job.points, job.stream))
        else:
            call(step.scatter, (values, count, step.parameters, values, step.rows, 0))


@helper
def gather(job: Any, parts: Any, tile: int, own: int, gathered: int) -> float:
    """Returns the tile's energy if the job transforms, and otherwise 0."""
    energy = 0.0
    for number in range(len(parts)):
        part = parts[number]
        count = list_points(job, part, tile, own + job.points, np.bool_(True))
        to = (gathered + part.channel, job.vectors * VECTOR_BYTES)
        guard = (job.gains + part.channel, own + job.energies)
        energy += call(part.gather, (part.source, own + job.points, count, *to, part.window, *guard))
    return energy


@helper
def _convolve(job: Any, own: int, first: int, vectors: int, outputs: int) -> None:
    """The direct sums of the gathered tile, for so many vectors of outputs from the `first` on."""
    count, skipped = job.computed[0] * job.computed[1] * job.computed[2] * job.computed[3], first * VECTOR_BYTES
    inputs = (own + job.gathered, job.direct_rows, count, job.direct_terms, job.direct_depth)
    weights = job.direct_weights + skipped * job.direct_depth
    call(job.direct, (*inputs, weights, vectors, outputs + skipped, job.out_vectors * VECTOR_BYTES))


@helper
def _start(job: Any, parts: Any, finishes: Any, tile: int, own: int, spectrum: int) -> bool:
    """Transform a tile into `spectrum`. If it must not be transformed, finish it directly and return True."""
    values = own + job.gathered
    energy = gather(job, parts, tile, own, values)
    if job.products:
        least = call(job.weakest, (own + job.energies, job.probes, job.probe_count, job.probe_size))
        if energy / (least + 1e-37) <= job.limit and energy <= job.ceiling:
            loudest, thread = pointer(job.loudest, np.float64), (own - job.memory) // job.own_bytes
            if energy > loudest[thread]:
                loudest[thread] = energy
            pitch = job.vectors * VECTOR_BYTES
            call(job.forward, (values, pitch, spectrum, job.spectra_pitch, job.vectors, own + job.scratch))
            return False
    if job.direct_weights:
        values = own + job.outputs
        _convolve(job, own, np.int64(0), job.out_vectors, values)
    _finish(job, parts, finishes, tile, own, values)
    return True


@helper
def _share_panels(job: Any, parts: Any, finishes: Any, tile: int, thread: int, team: int) -> None:
    """Convolve one tile together, so that each panel of weights is read once. The last thread to end finishes it."""
    own, outputs = job.memory + thread * job.own_bytes, job.memory + job.outputs
    tasks = max((job.out_vectors + 1) // WIDEST, 1)
    gather(job, parts, tile, own, own + job.gathered)
    while True:
        task = next_task(team, thread, tasks)
        if task < 0:
            return
        _convolve(job, own, task * WIDEST, WIDEST if task + 1 < tasks else job.out_vectors - task * WIDEST, outputs)
        if count_done(team) == tasks:
            _finish(job, parts, finishes, tile, own, outputs)


@helper
def _work(job: Any, parts: Any, finishes: Any, phase: int, first: int, stop: int, thread: int, team: int) -> None:
    """Work on tiles `first` to `stop`, along with the other threads in the `team`.

    In phase WHOLE a task is a block of tiles, taken through every step in memory of this thread's own. Otherwise
    the tiles are one block in `shared` memory, and a task is one tile or one frequency of one phase.
    """
    own = job.memory + thread * job.own_bytes
    shared = job.memory + job.threads * job.own_bytes + thread * job.block_bytes
    rejected = pointer(shared + job.rejected, np.uint8)
    in_pitch, out_pitch = job.vectors * VECTOR_BYTES, job.out_vectors * VECTOR_BYTES
    tasks = job.products if phase == MULTIPLY else stop - first
    while True:
        task = next_task(team, thread, -(-tasks // job.block) if phase == WHOLE else tasks)
        if task < 0:
            return
        base, count = first, stop - first
        rows = frequencies = range(task, task + 1)
        if phase == WHOLE:
            base = first + task * job.block
            count = min(job.block, stop - base)
            rows, frequencies = range(count), range(job.products)
        if phase in (WHOLE, FORWARD):
            for row in rows:
                rejected[row] = _start(job, parts, finishes, base + row, own, shared + job.spectra + row * in_pitch)
        if job.products and phase in (WHOLE, MULTIPLY):
            corners, number = pointer(own + job.corners, np.int64), 0
            for each in range(len(parts)):
                corners[each] = _corner(job, parts[each], base + count)
            for frequency in frequencies:
                spectra = shared + job.spectra + frequency * job.spectra_pitch
                results = shared + job.results + frequency * job.results_pitch
                weights = job.weights + frequency * job.weights_pitch
                inputs = (spectra, job.block_rows, count, job.counting, job.depth)
                fetch = (corners[number] + pointer(job.fetches, np.int64)[frequency], parts[number].fetch_step)
                number = number + 1 if number + 1 < len(parts) else 0
                call(job.multiply, (*inputs, weights, job.out_vectors, results, out_pitch, *fetch))
        if phase in (WHOLE, INVERSE):
            for row in rows:
                if not rejected[row]:
                    results, outputs = shared + job.results + row * out_pitch, own + job.outputs
                    call(
                        job.inverse,
                        (results, job.results_pitch, outputs, out_pitch, job.out_vectors, own + job.scratch),
                    )
                    _finish(job, parts, finishes, base + row, own, outputs)


@ranged_kernel
def run(begin: int, end: int, address: int) -> None:
    """Over threads. Takes a CALL."""
    given = carray(pointer(address, CALL), 1)[0]
    job, parts = carray(pointer(given.job, JOB), 1)[0], carray(pointer(given.parts, PART), given.part_count)
    finishes = carray(pointer(given.finishes, FINISH), given.finish_count)
    for thread in range(begin, end):
        if given.phase == PANELS:
            _share_panels(job, parts, finishes, given.first, thread, given.team)
        else:
            _work(job, parts, finishes, given.phase, given.first, given.stop, thread, given.team)
