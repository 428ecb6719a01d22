"""The engine inside another program: forks, threads, and a long life."""

import gc
import multiprocessing
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from image_files import brightest
from numba.core.compiler_lock import global_compiler_lock
from reference import assert_exact, each_pixel, noise, two_pools, whole_image
from torch import nn
from torch.nn import functional as F

import patchsweep as ps

forks = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
HUNG = 120  # seconds; it only bounds a test that fails


def in_a_fork(work):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(False)
    child = context.Process(target=lambda: sender.send(np.asarray(work())))
    child.start()
    sender.close()
    try:
        assert receiver.poll(HUNG), "the child hangs"
        return receiver.recv()
    finally:
        child.kill()
        child.join()


def as_bytes(image):
    return (abs(image) * 99).clip(0, 255).astype(np.uint8)


def transposing(width=16):
    return nn.Sequential(nn.Conv2d(3, width, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(width, width, 4, 2, 1))


@forks
@pytest.mark.parametrize("name", ["sweeper", "image network", "densify", "pool", "model", "records"])
def test_a_fork_gives_its_parents_values(name, set_threads):
    set_threads(2)
    (net, patch), image, other = two_pools(), noise(3, 200, 200), transposing()
    records = ps.Records.from_arrays(noise(300, 3, 32, 32))
    work = {
        "sweeper": lambda: ps.Sweeper(net, patch)(image),
        "image network": lambda: ps.Sweeper(other)(image),
        "densify": lambda: ps.densify(net, patch)(torch.from_numpy(image)[None]).detach(),
        "pool": lambda: ps.max_pool3d(torch.from_numpy(noise(8, 40, 40, 40)), 2),
        "model": lambda: ps.convert(net, patch, classes="a,b,c,d,e").probabilities(as_bytes(image)),
        "records": lambda: next(iter(ps.RecordFeed(records, 256)))[0],
    }[name]
    expected = np.asarray(work())
    assert_exact(in_a_fork(work), expected)


@forks
def test_a_fork_between_the_import_and_the_first_use():
    code = f"""if 1:
        import os, signal, torch, patchsweep as ps
        torch.set_num_threads(2)
        x = torch.rand(8, 40, 40, 40)
        expected = torch.max_pool3d(x, 2)
        if not os.fork():
            signal.alarm({HUNG})
            os._exit(not ps.max_pool3d(x, 2).equal(expected))
        raise SystemExit(os.wait()[1] != 0)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@forks
def test_a_fork_goes_on_with_an_epoch_that_was_under_way():
    feeds = [ps.PatchFeed(noise(1, 9, 9), np.ones((9, 9), int), patch=3, batch_size=4, threads=2) for _ in range(2)]
    expected, batches = torch.cat([patches for patches, _ in feeds[0]]), iter(feeds[1])
    next(batches)
    np.testing.assert_array_equal(in_a_fork(lambda: torch.cat([patches for patches, _ in batches])), expected[4:])


@forks
def test_a_fork_while_another_thread_sweeps(monkeypatch):
    (net, patch), image = two_pools(), noise(3, 20, 20)
    sweeper, is_inside, may_leave = ps.Sweeper(net, patch), threading.Event(), threading.Event()
    with monkeypatch.context() as patched, ThreadPoolExecutor(1) as other:
        patched.setattr("patchsweep.sweep.runner.to_planes", lambda *_: (is_inside.set(), may_leave.wait()))
        other.submit(sweeper, image)
        is_inside.wait()
        patched.undo()
        try:
            assert_exact(in_a_fork(lambda: sweeper(image)), each_pixel(net, image, patch))
        finally:
            may_leave.set()


@forks
def test_a_fork_while_another_thread_compiles():
    ps.max_pool3d(torch.ones(1, 2, 2, 2), 2)  # loads the kernels
    is_inside = threading.Event()

    def compile_slowly():
        with global_compiler_lock:
            is_inside.set()
            threading.Event().wait(0.3)

    threading.Thread(target=compile_slowly).start()
    is_inside.wait()
    assert in_a_fork(lambda: numba.njit(lambda: 3)()) == 3


class KeepsState(nn.Conv2d):
    def forward(self, x):
        self.skip = x.flatten(1).sort().values[:, :2]
        return super().forward(x).flatten(1) + self.skip


@pytest.fixture
def _quick_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.usefixtures("_quick_switches", "one_thread")
def test_threads_share_a_sweeper_a_model_and_a_dense_network():
    images, net, own = [abs(noise(3, 10 + n, 12, seed=n)) for n in range(20)], transposing(), KeepsState(3, 2, 3)
    sweeper, own_sweeper, model = ps.Sweeper(net), ps.Sweeper(own, 3), brightest()
    dense = ps.densify(inner := Wrapped(), 3)
    pairs = [
        (sweeper, lambda image: whole_image(net, image)),
        (own_sweeper, lambda image: each_pixel(own, image, (3, 3))),
        (
            lambda image: dense(torch.from_numpy(image)[None])[0].detach().numpy(),
            lambda image: whole_image(inner, image),
        ),
        (
            lambda image: model.probabilities(as_bytes(image[0])),
            lambda image: brightest().probabilities(as_bytes(image[0])),
        ),
    ]
    with ThreadPoolExecutor(4) as pool:
        for call, reference in pairs:
            for image, actual in zip(images, [*pool.map(call, images)], strict=True):
                assert_exact(actual, reference(image))


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)

    def forward(self, x):
        return F.relu(self.conv(x))


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("last", [nn.ConvTranspose2d(128, 32, 4, 2, 1), nn.Conv2d(128, 128, 3, groups=2)], ids=str)
def test_memory_stays_flat_over_many_sizes(last):
    """Both layers get new weights for each size, which are then packed."""
    sweeper, held = ps.Sweeper(nn.Sequential(nn.Conv2d(3, 128, 1), last), method="direct"), []
    sweeper(noise(3, 40, 40))
    tracemalloc.start()
    for _ in range(3):
        for side in range(8, 8 + 32):
            sweeper(noise(3, side, 8))
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[2] - held[1] < 4 * last.weight.nbytes
