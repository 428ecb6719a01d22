"""Images that don't fit in memory: blocks, budgets, resuming and locks."""

import errno
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from image_files import brightest, expected, noise
from reference import assert_exact
from tasks import small
from torch import nn

import patchsweep as ps
from patchsweep.formats import pieces
from patchsweep.formats.crops import in_memory
from patchsweep.formats.labelled import LabelledImages
from patchsweep.formats.stage import Claim
from patchsweep.sweep import runner
from patchsweep.sweep.blocks import choose_block

pytestmark = pytest.mark.usefixtures("in_a_folder")
PLANE = noise(97, 131)


def two_pools(features=3):
    layers = nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Tanh(), nn.Conv2d(4, 4, 2), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, features))


def tree(path="."):
    found = [Path(path)] if Path(path).is_file() else Path(path).rglob("*")
    return {file.relative_to(path): file.read_bytes() for file in found if file.is_file()}


@pytest.mark.parametrize("tile", [32, 37, 50])
def test_blocks_and_tiles_equal_the_untiled_result(tile, small_blocks):
    net, image = two_pools(), PLANE[None] / np.float32(255)
    out = zarr.create_array({}, shape=(9, 97, 131), chunks=(2, 8, 8), shards=(4, 16, 24), dtype="f4")
    ps.Sweeper(net, 12, scales=(1, 2, 4), tile=tile)(zarr.array(image, chunks=(1, 20, 20)), out=out)
    assert_exact(out[...], ps.Sweeper(net, 12, scales=(1, 2, 4), method="torch")(image))


@given(st.integers(0, 10**6))
def test_any_block_finds_its_halo(seed):
    rng = np.random.default_rng(seed)
    image = rng.normal(size=(1, *rng.integers(1, 70, 2))).astype("f4")
    options = {
        "scales": rng.choice(5, 2) + 1,
        "stride": rng.integers(1, 5),
        "border": rng.choice(["reflect", "symmetric"]),
    }
    sweeper = ps.Sweeper(nn.Sequential(nn.Conv2d(1, 2, (9, 4))), (9, 4), **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("patchsweep.sweep.blocks._MOST_PIXELS", int(rng.integers(30, 400)))
        assert_exact(sweeper(zarr.array(image)), sweeper(image))


def test_an_image_to_image_network_runs_block_by_block(small_blocks):
    layers = nn.Conv2d(1, 4, 5, 2, 2, padding_mode="reflect"), nn.Upsample(scale_factor=2, mode="bilinear")
    net, image = nn.Sequential(*layers, nn.Conv2d(4, 2, 3, padding=1)), PLANE[None].astype("f4")
    assert_exact(
        ps.Sweeper(net)(zarr.array(image)), net.double()(torch.tensor(image).double()[None])[0].detach().numpy()
    )


def test_an_identity_network_writes_each_pixel_once():
    class Counting:
        shape, dtype, values, writes = (1, 600, 600), "f4", np.zeros((1, 600, 600)), np.zeros((1, 600, 600))

        def __setitem__(self, index, values):
            self.values[index], self.writes[index] = values, self.writes[index] + 1

    out = ps.Sweeper(nn.Flatten(), 1, tile=512, memory="40MB")(image := noise(1, 600, 600), out=Counting())
    np.testing.assert_array_equal(out.values, image)
    assert (out.writes == 1).all()


def test_blocks_follow_the_halo_and_how_the_file_is_stored():
    def block(chunk, halo=(53, 53)):
        return choose_block((40_000, 40_000), halo, chunk, (1, 1), 1e8, False)

    assert block((512, 512)) == (2048, 4096)
    assert block((512, 512), (200, 200)) == (4096, 4096)
    assert block((1, 40_000))[1] > 8 * block((1, 40_000))[0]


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_follows_neither_the_classes_nor_a_strips_width():
    def labelled(classes, width):
        model = ps.convert(nn.Conv2d(1, classes, 1), 1, classes=[*map(str, range(classes))])
        zarr.create_array(f"{width}.zarr", shape=(512, width), chunks=(512, 512), dtype="u1", overwrite=True)
        return peak_bytes(lambda: ps.predict(model, f"{width}.zarr", "out.ome.tif", memory="150MB", overwrite=True))

    labelled(100, 99)
    assert labelled(100, 10_000) < 150e6
    assert labelled(2, 200_000) < 1.25 * labelled(2, 20_000)


def test_where_reads_and_computes_only_what_it_needs(small_blocks, monkeypatch):
    tifffile.imwrite("a.tif", PLANE)
    mask = np.zeros((25, 33), np.uint8)
    mask[3:9, 4:8], mask[20, 30] = 255, 1
    PIL.Image.fromarray(mask).save("mask.png")
    tiles, task = [], runner.Runner._task
    monkeypatch.setattr(
        runner.Runner, "_task", lambda self, plan, tile, *rest: tiles.append(tile) or task(self, plan, tile, *rest)
    )
    ps.predict(brightest(), "a.tif", "out.tif", where="mask.png", probabilities=True)
    inside = np.asarray(PIL.Image.fromarray(mask).resize((131, 97), PIL.Image.Resampling.NEAREST)) > 0
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected(PLANE) * inside)
    np.testing.assert_array_equal(np.isfinite(tifffile.imread("probabilities/out.tif")), [inside] * 2)
    assert sum(tile.size for tile in tiles) == inside.sum()
    PIL.Image.fromarray(mask.T).save("mask.png")
    with pytest.raises(ps.Error, match=r"mask\.png: has 33x25 pixels, but a\.tif has 97x131"):
        ps.predict(brightest(), "a.tif", "other.tif", where="mask.png")


@pytest.mark.parametrize("options", [{}, {"stride": 3, "inside": True}])
def test_features_in_blocks_equal_features_in_one(options, request, monkeypatch):
    model, image = ps.convert(two_pools(), 12, scales=(1, 3)), np.where(PLANE > 3, PLANE / 255, np.nan).astype("f4")
    np.save("a.npy", image)
    np.save("labels.npy", noise(97, 131, seed=1) // 100 * (np.arange(131) < 90))
    for folder in ("one", "many"):
        ps.features(model, "a.npy", f"{folder}/map.zarr", **options)
        ps.features(model, "a.npy", f"{folder}/table.zarr", where="labels.npy", **options)
        request.getfixturevalue("small_blocks")
        monkeypatch.setattr("patchsweep.formats.feature_store._CHUNK_VALUES", 900)
        monkeypatch.setattr("patchsweep.learn.feature_table._MERGED_VALUES", 5000)
    for name in ("map.zarr/features", *(f"table.zarr/{n}" for n in ("features", "labels", "coordinates", "index"))):
        np.testing.assert_allclose(zarr.open_array(f"many/{name}"), zarr.open_array(f"one/{name}"), atol=1e-5)


def lazy_task(labels):
    tifffile.imwrite("a.tif", image := noise(*labels.shape), tile=(64, 64))
    tifffile.imwrite("labels.tif", labels, tile=(64, 64), compression="zlib")
    return image


def test_crops_hold_each_labels_own_patch_at_every_scale(monkeypatch):
    labels = np.zeros((601, 703), np.uint8)
    labels[0, :300], labels[250:262, 500], labels[-1, -1] = 1, 2, 3
    image, options = lazy_task(labels), {"patch": 9, "batch_size": 999, "scales": (1, 2, 3), "train": False}
    [(whole, _)] = ps.PatchFeed(image, labels, **options)
    monkeypatch.setattr("patchsweep.feeds.patches._WHOLE_BYTES", 0)
    [(cropped, _)] = ps.PatchFeed("a.tif", "labels.tif", **options)
    assert cropped.equal(whole)


def test_training_samples_labels_that_do_not_fit_and_keeps_the_rare_class(run):
    labels = np.ones((3000, 3000), np.uint8)
    labels[1500:], labels[77, 2000:2003] = 2, 3
    lazy_task(labels)
    data = LabelledImages.load("a.tif", None, "labels.tif", memory=0)
    held, share = in_memory(data, (6, 6), [(1, 1)], 10**7)
    assert (held.class_counts()[2], share) == (3, pytest.approx(held.class_counts().sum() / labels.size))
    assert 0 < share < 0.05
    ps.train(PLANE, PLANE % 3, net=small, steps=2)
    assert peak_bytes(lambda: ps.train("a.tif", masks="labels.tif", net=small, steps=2, memory="100MB")) < 100e6
    assert peak_bytes(lambda: ps.evaluate("labels.tif", masks="labels.tif", memory="100MB")) < 100e6


def test_a_picture_that_decodes_only_whole_must_fit():
    PIL.Image.new("L", (9000, 9000)).save("a.jpg")
    with pytest.raises(ps.Error, match=r"a\.jpg: takes .* MB to decode"):
        ps.predict(brightest(), "a.jpg", "out.png", memory="100MB")


def interrupted(work, after):
    def stop(done):
        if done > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        work(progress=stop)


JOBS = {
    "labels": lambda model, out, **more: ps.predict(model, "a.npy", f"{out}/a.ome.tif", probabilities=True, **more),
    "map": lambda model, out, **more: ps.features(model, "a.npy", f"{out}/a.zarr", **more),
    "table": lambda model, out, **more: ps.features(model, "a.npy", f"{out}/a.zarr", where="where.npy", **more),
}


@pytest.fixture
def model(small_blocks, monkeypatch):
    monkeypatch.setattr("patchsweep.formats.feature_store._CHUNK_VALUES", 900)
    np.save("a.npy", PLANE)
    np.save("where.npy", PLANE % 2)
    return ps.convert(two_pools(), 12, "model", classes="a,b,c")


@pytest.mark.parametrize("job", JOBS)
def test_a_stopped_run_goes_on_even_if_a_block_was_cut_short(model, job):
    JOBS[job](model, "calm")
    interrupted(lambda **more: JOBS[job](model, "out", **more), 0.6)
    assert not [path for path in Path("out").iterdir() if path.name[0] != "."]
    marks = sorted(Path("out").rglob("*.done"))
    os.truncate(marks[0].parent / max(json.loads(marks[0].read_text())), 5)
    marks[1].write_text("{")
    report = JOBS[job](model, "out")
    assert 0 < report.resumed < 0.6 * PLANE.size
    assert tree("out") == tree("calm")


@pytest.mark.parametrize("change", ["model", "image", "stride"])
def test_a_changed_run_starts_again(model, change, run):
    interrupted(lambda **more: ps.predict(model, "a.npy", "out/a.png", **more), 0.5)
    if change == "model":
        ps.convert(two_pools(), 12, "model", classes="a,b,c", overwrite=True)
    np.save("a.npy", PLANE[::-1] if change == "image" else PLANE)
    options = "--stride 1x2" * (change == "stride")
    assert "started again" in run(f"predict model a.npy -o out/a.png {options}")
    run(f"predict model a.npy -o calm/a.png {options}")
    assert tree("out") == tree("calm")


@pytest.mark.parametrize("failing", [(pieces.Pieces, "put", 9), (tifffile.TiffWriter, "write", 2)])
def test_a_full_disk_loses_nothing(model, failing, monkeypatch, run):
    owner, name, calls = failing
    original, left = getattr(owner, name), iter(range(calls, 0, -1))

    def fail(*arguments, **options):
        if next(left, 0) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, fail)
    command = "predict model a.npy --probabilities -o {}/a.tif"
    assert run(command.format("out"), 1) == "error: out/a.tif: can't be written (No space left on device)\n"
    assert not [*Path("out").rglob("a.*")]
    assert "Went on" in run(command.format("out"))
    run(command.format("calm"))
    assert tree("out") == tree("calm")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each victim is a fork, which saves its start-up")
@pytest.mark.parametrize("out", ["a.ome.zarr", "a.png"])
def test_a_run_that_is_killed_at_any_moment_ends_the_same(model, out):
    code = f"""if True:
        import os, random, signal, sys, patchsweep as ps, patchsweep.sweep.blocks as blocks, torch
        blocks._MOST_PIXELS = 1500
        torch.set_num_threads(1)
        run = lambda folder: ps.predict("model", "a.npy", folder + "/{out}", probabilities=True)
        run("calm")
        events = []
        def count(name, _):
            if name in ("open", "os.rename", "os.remove", "os.rmdir"):
                events.append(name)
                if len(events) == fatal:
                    os.kill(os.getpid(), signal.SIGKILL)
        fatal = 0
        sys.addaudithook(count)
        run("counted")
        for number, fatal in enumerate(random.Random(0).sample(range(1, len(events)), 10) + [len(events) - 3]):
            events.clear()
            if not os.fork():
                run(f"out{{number}}")
                os._exit(0)
            status = os.wait()[1]
            has = [os.path.exists(f"out{{number}}/{{name}}") for name in ("{out}", "previews/a.png")]
            print(status, has == [True, False])
            fatal = 0
            run(f"out{{number}}")
    """
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines.count(f"{signal.SIGKILL.value} False") >= 10
    for number in range(11):
        assert tree(f"out{number}") == tree("calm")


def test_a_second_run_leaves_the_firsts_output_alone(model, monkeypatch):
    monkeypatch.setattr("patchsweep.formats.atomic.PATIENCE", 0.05)
    refusals = []

    def intrude(done):
        if 0.5 < done < 1 and not refusals:
            with pytest.raises(ps.Error, match=r"a\.tif: another run is writing it") as refusal:
                ps.predict(brightest(), "a.npy", "out/a.tif", overwrite=True)
            refusals.append(refusal)

    ps.predict(model, "a.npy", "out/a.tif", progress=intrude)
    ps.predict(model, "a.npy", "calm/a.tif")
    assert refusals
    assert tree("out") == tree("calm")
    with Claim.on(Path("out/other.tif"), ""):
        assert ps.predict(model, "a.npy", "out/a.tif").already_there


def test_patches_of_a_large_file_come_from_windows(monkeypatch):
    monkeypatch.setattr("patchsweep.formats.records.gathering._MOST_READ_WHOLE", 0)
    np.save("a.npy", places := np.arange(300 * 401, dtype=np.float32).reshape(300, 401))
    patches = ps.pack("a.npy", "records", patch=4, count=600)["train"][:][0]
    np.testing.assert_array_equal(patches - patches[..., :1, :1], np.broadcast_to(places[:4, :4], patches.shape))
    assert np.ptp(patches) > 0.9 * places.size
