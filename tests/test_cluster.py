"""On a real cluster of two worker processes, over loopback."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import dask.array
import distributed
import numpy as np
import pytest
import tifffile
import zarr
from image_files import brightest, expected, noise
from reference import assert_exact
from test_large import PLANE, tree, two_pools

import patchsweep as ps

pytestmark = pytest.mark.usefixtures("in_a_folder")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "local_directory": tmp_path_factory.mktemp("dask"),
    }
    with (
        mock.patch.dict(os.environ),  # Dask leaves OMP_NUM_THREADS=1 there
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_workers_whose_tiles_share_a_shard_lose_nothing(client, monkeypatch):
    image, sweeper = noise(1, 197, 231) / 255, ps.Sweeper(two_pools(), 12, scales=(1, 2), tile=13)
    source = zarr.create_array("in.zarr", data=image, chunks=(1, 50, 50))
    out = zarr.create_array("out.zarr", shape=(6, 197, 231), chunks=(2, 8, 8), shards=(6, 40, 56), dtype="f4")
    with monkeypatch.context() as patch:
        for method in ("__getitem__", "__setitem__"):
            patch.setattr(zarr.Array, method, None)  # here, and not in the workers
        sweeper(source, out=out, client=client)
    assert_exact(out[...], sweeper(image))


@pytest.mark.parametrize("wrap", [np.asarray, zarr.array, lambda image: dask.array.from_array(image, 40)])
def test_arrays_that_only_the_caller_has_work_too(client, wrap):
    sweeper, image = ps.Sweeper(two_pools(), 12), PLANE[None] / 255
    assert_exact(sweeper(wrap(image), client=client), sweeper(image))
    assert_exact(sweeper(wrap(image), out=zarr.zeros((3, 97, 131), dtype="f4"), client=client)[...], sweeper(image))
    np.testing.assert_array_equal(brightest().predict(wrap(PLANE), client=client), expected(PLANE))


def test_a_folder_on_the_cluster_equals_a_local_run(client, run, small_blocks, monkeypatch):
    Path("images").mkdir()
    for number in range(3):
        tifffile.imwrite(f"images/{number}.tif", noise(97, 131, seed=number), tile=(32, 32), compression="zlib")
    ps.convert(two_pools(), 12, "model", classes="a,b,c")
    sent, register = [], distributed.Client.register_plugin
    monkeypatch.setattr(distributed.Client, "register_plugin", lambda *a, **k: sent.append(1) or register(*a, **k))
    for folder, options in (("here", ""), ("there", f"--scheduler {client.scheduler.address}")):
        run(f"predict model images -o {folder}/labels --probabilities {options}")
        run(f"features model images/0.tif -o {folder}/map.zarr {options}")
        run(f"features model images/0.tif --where here/labels/1.tif -o {folder}/table.zarr {options}")
    assert tree("there") == tree("here")
    assert len(sent) == 3
    assert not any(
        name.startswith("patchsweep")
        for names in client.run(lambda dask_worker: [*dask_worker.plugins]).values()
        for name in names
    )


def test_a_killed_worker_changes_nothing_and_few_tasks_exist(client, small_blocks):
    np.save("a.npy", noise(300, 300))
    model, victims, tasks = ps.convert(two_pools(), 12, classes="a,b,c"), [*client.run(os.getpid).values()][:1], []

    def watch(done):
        tasks.append(len(client.cluster.scheduler.tasks))
        if done > 0.3 and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    ps.predict(model, "a.npy", "there/a.ome.zarr", probabilities=True, client=client, progress=watch)
    ps.predict(model, "a.npy", "here/a.ome.zarr", probabilities=True)
    assert tree("there") == tree("here")
    assert max(tasks) < len(tasks) / 3


def test_an_adaptive_cluster_starts_a_worker(one_thread):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1, "silence_logs": 50}
    with (
        distributed.LocalCluster(n_workers=0, processes=False, protocol="tcp", **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="100ms")
        client.wait_for_workers = None  # which would wait for ever
        np.testing.assert_array_equal(brightest().predict(PLANE, client=client), expected(PLANE))


@contextlib.contextmanager
def without_patchsweep(*words):
    code = "import sys; sys.modules['patchsweep'] = None; from dask.__main__ import main; main()"
    command = [sys.executable, "-c", code, *words, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    with subprocess.Popen([*command, "--no-dashboard"], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def test_only_the_workers_need_patchsweep(one_thread):
    with without_patchsweep("scheduler", "--port", "0", "--scheduler-file", "s.json") as scheduler:
        while not Path("s.json").exists() or not Path("s.json").read_text().strip().endswith("}"):
            assert scheduler.poll() is None
            time.sleep(0.05)
        address = json.loads(Path("s.json").read_text())["address"]
        with distributed.Client(address, set_as_default=False) as client:

            async def start():
                return await distributed.Worker(address, host="127.0.0.1", nthreads=1, dashboard_address="127.0.0.1:0")

            worker = client.sync(start)
            np.testing.assert_array_equal(brightest().predict(PLANE, client=client), expected(PLANE))
            client.sync(worker.close)
            with (
                without_patchsweep("worker", address, "--nthreads", "1", "--no-nanny"),
                pytest.raises(ps.Error, match="a Dask worker does not have patchsweep"),
            ):
                brightest().predict(PLANE, client=client)


def test_a_workers_failure_is_the_files_error(client, small_blocks):
    tifffile.imwrite("a.tif", PLANE, tile=(32, 32), compression="zlib")
    Path("a.tif").write_bytes(Path("a.tif").read_bytes()[:-20] + bytes(20))
    with pytest.raises(ps.Error, match=r"a\.tif: is truncated, damaged"):
        ps.predict(brightest(), "a.tif", "out.tif", client=client)
    with pytest.raises(ps.Error, match="Dask Client"):
        ps.predict(brightest(), "a.tif", "out.tif", client=3)
