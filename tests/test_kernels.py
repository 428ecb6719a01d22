import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import assert_exact, noise

import patchsweep
from patchsweep.kernels import layer as layers
from patchsweep.kernels.algorithms import Algorithm
from patchsweep.kernels.fused import Finish, FusedLayer, Method, scratch_size
from patchsweep.kernels.layer import PreparedLayer, Source
from patchsweep.kernels.memory import aligned_zeros
from patchsweep.kernels.moves import Part
from patchsweep.kernels.threads import share
from patchsweep.kernels.vector import LANES
from patchsweep.kernels.weights import PackedWeights

ALGORITHMS = [
    Algorithm("direct", (5, 9), (3, 2)),
    *(Algorithm("winograd", (size, size), (3, 2)) for size in (4, 6, 7, 8)),
    *(Algorithm("fft", (size, size), (7, 4)) for size in (8, 10, 12, 14, 16, 20, 24, 32)),
    Algorithm("winograd", (1, 8), (1, 5)),
    Algorithm("fft", (16,), (9,)),
    Algorithm("winograd", (6, 6, 6), (3, 3, 3)),
    Algorithm("fft", (8, 8, 8), (3, 4, 5)),
    Algorithm("fft", (8, 1, 8), (3, 1, 5)),
]


@pytest.mark.parametrize(("shared", "step"), [(False, 1), (True, 1), (False, 2)])
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=repr)
def test_every_algorithm_and_schedule_equals_torch(algorithm, shared, step, monkeypatch):
    monkeypatch.setattr(layers, "STREAM_FROM", 0 if shared else 1 << 40)
    rank, channels, outputs = len(algorithm.tile), 19, 4 * LANES - 3
    stride, dilation, weight = (1, step, step)[:rank], (2, 3, 1)[:rank], noise(outputs, channels, *algorithm.kernel)
    source = aligned_zeros(channels * 41 * 43 * 23)[: channels * np.prod((41, 43, 17)[:rank])]
    source = source.reshape(*(41, 43, 17)[:rank], channels)
    source[...] = noise(*source.shape, seed=1)
    source.flat[source.size // 3] = np.nan
    convolve = getattr(torch, f"conv{rank}d")
    expected = convolve(
        torch.tensor(source).movedim(-1, 0).double(), torch.tensor(weight).double(), None, stride, 0, dilation
    )
    target = aligned_zeros(expected[0].numel() * 4 * LANES).reshape(*expected.shape[1:], -1)[..., :outputs]
    algorithm = Algorithm(algorithm.family, (1, *algorithm.tile), (1, *algorithm.kernel))
    layer = FusedLayer([Part(channels)], (1, *stride), (1, *dilation), [Finish(outputs)], weight[:, :, None])
    method, origin = Method(algorithm, 16, shared, 8.0), np.zeros(1, int)
    offsets = [
        origin,
        *(np.arange(size) * pitch for size, pitch in zip(source.shape[:-1], source.strides, strict=False)),
    ]
    scratch = aligned_zeros(scratch_size(layer, method, 3) // 4 + 64)
    prepared = PreparedLayer(layer, algorithm, PackedWeights())
    prepared.bind(method, [Source(source.ctypes.data, offsets, origin, origin)], target[None], scratch, 3)()
    assert_exact(target, expected.movedim(0, -1).numpy())
    assert not scratch[-64:].any()


def run_python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("lanes", "cpu", "features"), [(8, "haswell", "+avx,+avx2,+fma,+sse2,+sse4.2"), (4, "x86-64", "+sse2")]
)
def test_narrower_vectors(lanes, cpu, features):
    if lanes >= LANES:
        pytest.skip(f"this processor's vectors have {LANES} lanes")
    target = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features, "PATCHSWEEP_EXAMPLES": "8"}
    assert int(run_python("-c", "from patchsweep.kernels.vector import LANES; print(LANES)", **target)) == lanes
    chosen = "every_algorithm" + " or random_sweeps or activations or hot_pixel or identity" * (lanes == 8)
    others = map(Path(__file__).with_name, ("test_sweeper.py", "test_pooling.py"))
    run_python(
        "-m", "pytest", "-q", __file__, *others, "-k", f"{chosen} or random_poolings or edges_of_memory", **target
    )


SWEEP = """
import numpy, torch, patchsweep
print(patchsweep.__file__, patchsweep.Sweeper(torch.nn.AvgPool2d(2), 2)(numpy.full((1, 3, 3), 5)).mean())
"""


def test_kernels_are_cached_on_disk(tmp_path):
    first, second = (run_python("-c", SWEEP, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2))
    assert first.count("data saved") == second.count("data loaded") > 0
    assert "data saved" not in second


POOL = "import torch, patchsweep as ps; print(ps.max_pool3d(torch.arange(8.0).view(1, 2, 2, 2).half(), 2).item())"
DAMAGES = [
    lambda data: b"",
    lambda data: data[: len(data) // 2],
    lambda data: bytes(reversed(data)),
    lambda data: data[:200] + bytes(len(data) // 2) + data[200 + len(data) // 2 :],  # which may still unpickle
]
KERNELS = """
import numpy, torch, patchsweep as ps
from patchsweep.feeds.order import choices, permute
values = [ps.max_pool3d(torch.arange(8).view(1, 2, 2, 2).to(kind), 2).item() for kind in (torch.float, torch.double)]
print(values, permute(numpy.arange(5), 5, 1), choices(numpy.arange(2), [9], 0).ravel())
"""


def test_a_damaged_cache_heals(tmp_path):
    """Each of four kernels gets its own kind of damage, first in its index and then in its code."""
    cache = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    expected = run_python("-c", KERNELS, **cache).splitlines()[-1]
    for pattern in ("*.nbi", "*.nbc"):
        for path, damage in zip(sorted(tmp_path.rglob(pattern)), DAMAGES, strict=True):
            path.write_bytes(damage(path.read_bytes()))
        output = run_python("-c", KERNELS, **cache)
        assert (output.splitlines()[-1], output.count("data saved")) == (expected, len(DAMAGES))
    assert "data saved" not in run_python("-c", KERNELS, **cache)


def test_a_generic_cpu_target_works():
    sweep, pool = run_python("-c", SWEEP + POOL, NUMBA_CPU_NAME="generic").splitlines()
    assert (sweep.split()[-1], pool) == ("5.0", "7.0")


def test_works_where_no_cache_can_be_written(tmp_path):
    package = tmp_path / "patchsweep"
    shutil.copytree(Path(patchsweep.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "kernels" / "__pycache__"
    blocked.touch()  # a file in the folder's place stops root too
    places = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    assert run_python("-c", SWEEP, PYTHONPATH=str(tmp_path), **places).split() == [str(package / "__init__.py"), "5.0"]
    assert not list(tmp_path.rglob("*.nbi"))


def test_shared_work_runs_once_for_each_thread_and_its_error_is_raised(set_threads):
    set_threads(2)
    done = []
    share(lambda thread, _: share(lambda inner, _: done.append((thread, inner)), 2), 3)
    assert sorted(done) == [(thread, inner) for thread in range(3) for inner in range(2)]
    with pytest.raises(ZeroDivisionError):
        share(lambda thread, _: 1 / (thread - 1), 2)
