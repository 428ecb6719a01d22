"""The loop that takes a layer over a map, tile by tile: gather, transform, multiply, transform back, scatter.

Maps are channels-last with three spatial axes. A dilated layer needs no rearranged copy: each tile takes every
`dilation`th pixel, and the tiles of one place interleave. With 2 outputs a tile and dilation 3, along one axis:

    pixel  0 1 2 3 4 5 6 7 8 9
    tile   0 1 2 0 1 2 3 4 5 3
"""

from typing import Any

import numpy as np

from patchsweep.kernels.codelet import call, helper, kernel, pointer
from patchsweep.kernels.threads import next_task
from patchsweep.kernels.vector import LANES, VECTOR_BYTES


def _record(scalars: str, triples: str = "", *others: Any) -> np.dtype:
    fields = [(name, np.int64) for name in scalars.split()] + [(name, np.int64, 3) for name in triples.split()]
    return np.dtype([*fields, *others])


# What happens to a tile's outputs before they leave the cache: an optional 1x1 convolution, then an activation.
FINISH = _record("weights depth vectors scatter parameters rows")

# Addresses, byte counts and sizes. The fields from `points` on are offsets into a thread's own scratch memory.
JOB = _record(
    """source target stream gather product forward inverse window gains probes probe_count probe_size
    channels vectors out_vectors direct direct_weights direct_rows direct_terms direct_depth counting
    products weights fetches fetch_step block block_rows spectra spectra_pitch results results_pitch rejected
    threads memory own_bytes block_bytes points gathered energies scratch outputs spare""",
    "source_strides target_strides size dilation tile tile_outputs counts",
    ("limit", np.float64),
)

WHOLE, FORWARD, MULTIPLY, INVERSE = range(4)


@helper
def _locate(job: Any, tile: int, axis: int) -> tuple[int, int]:
    """The first output pixel of a tile along an axis, and how many of its outputs lie inside the map."""
    for later in range(2, axis, -1):
        tile //= job.counts[later]
    place, dilation, outputs = tile % job.counts[axis], job.dilation[axis], job.tile_outputs[axis]
    start = place // dilation * outputs * dilation + place % dilation
    return start, min(outputs, (job.size[axis] - start + dilation - 1) // dilation)


@helper
def _corner(job: Any, tile: int) -> int:
    """The address of a tile's first input."""
    address = job.source
    for axis in range(3):
        address += _locate(job, tile, axis)[0] * job.source_strides[axis]
    return address


@helper
def _list_points(job: Any, tile: int, table: int, reading: bool) -> int:
    """Fill `table` with the byte offsets of a tile's inputs or outputs, and return their number.

    Past the map's end, inputs repeat the last pixel and outputs are negative.
    """
    points = pointer(table, np.int64)
    points[0], count = 0, 1
    for axis in range(2, -1, -1):
        start, inside = _locate(job, tile, axis)
        size = job.tile[axis] if reading else job.tile_outputs[axis]
        stride = job.source_strides[axis] if reading else job.target_strides[axis]
        last = inside + size - job.tile_outputs[axis] - 1
        for step in range(size - 1, -1, -1):
            offset = (start + min(step, last) * job.dilation[axis]) * stride
            if step > last and not reading:
                offset = -(1 << 60)
            for point in range(count):
                points[step * count + point] = points[point] + offset
        count *= size
    return count


@helper
def _finish(job: Any, finishes: Any, tile: int, own: int, values: int) -> None:
    count = _list_points(job, tile, own + job.points, np.bool_(False))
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
def _start(job: Any, finishes: Any, tile: int, own: int, spectrum: int) -> bool:
    """Transform a tile into `spectrum`. If it must not be transformed, finish it directly and return True."""
    points, gathered = own + job.points, own + job.gathered
    count = _list_points(job, tile, points, np.bool_(True))
    guard = (job.gains, own + job.energies, job.probes, job.probe_count, job.probe_size)
    contrast = call(job.gather, (job.source, points, count, gathered, job.window, *guard))
    if job.products and contrast <= job.limit:
        pitch = job.vectors * VECTOR_BYTES
        call(job.forward, (gathered, pitch, spectrum, job.spectra_pitch, job.vectors, own + job.scratch))
        return False
    values = gathered
    if job.direct_weights:
        values, count = own + job.outputs, job.tile_outputs[0] * job.tile_outputs[1] * job.tile_outputs[2]
        rows, terms, depth, vectors = job.direct_rows, job.direct_terms, job.direct_depth, job.out_vectors
        pitch = vectors * VECTOR_BYTES
        call(job.direct, (gathered, rows, count, terms, depth, job.direct_weights, vectors, values, pitch))
    _finish(job, finishes, tile, own, values)
    return True


@kernel
def run(jobs: Any, finishes: Any, phase: int, first: int, stop: int, thread: int, team: int) -> None:
    """Work on tiles `first` to `stop`, along with the other threads in the `team`.

    In phase WHOLE a task is a block of tiles, taken through every step in memory of this thread's own. Otherwise
    the tiles are one block in `shared` memory, and a task is one tile or one frequency of one phase.
    """
    job = jobs[0]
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
                rejected[row] = _start(job, finishes, base + row, own, shared + job.spectra + row * in_pitch)
        if phase in (WHOLE, MULTIPLY):
            ahead = _corner(job, base + count)
            for frequency in frequencies:
                spectra = shared + job.spectra + frequency * job.spectra_pitch
                results = shared + job.results + frequency * job.results_pitch
                weights = job.weights + frequency * job.channels * job.out_vectors * LANES * 4
                inputs = (spectra, job.block_rows, count, job.counting, job.channels)
                fetch = (ahead + pointer(job.fetches, np.int64)[frequency], job.fetch_step)
                call(job.product, (*inputs, weights, job.out_vectors, results, out_pitch, *fetch))
        if phase in (WHOLE, INVERSE):
            for row in rows:
                if not rejected[row]:
                    results, outputs = shared + job.results + row * out_pitch, own + job.outputs
                    call(
                        job.inverse,
                        (results, job.results_pitch, outputs, out_pitch, job.out_vectors, own + job.scratch),
                    )
                    _finish(job, finishes, base + row, own, outputs)


@kernel
def export(
    transpose: int, source: Any, target: Any, channels: int, depth: int, height: int, width: int, thread: int, team: int
) -> None:
    """Copy a channels-last map to channel-first planes, a row for each task.

    `source` and `target` are an address and the byte strides of (z, y, x) and of (channel, z, y).
    """
    while True:
        z, y = divmod(next_task(team, thread, depth * height), height)
        if z < 0:
            return
        pixels, planes = source[0] + z * source[1] + y * source[2], target[0] + z * target[2] + y * target[3]
        call(transpose, (pixels, source[3], width, channels, planes, target[1]))
