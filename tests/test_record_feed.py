import copy
import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from record_files import CIFAR_10, TRAIN, batch, folder, pictures

import patchsweep as ps


def numbered(count, shape=(1, 4, 4)):
    return ps.Records.from_arrays(pictures(count, shape=shape)[0], range(count))


def labels_of(feed):
    return [label for _, labels in feed for label in labels.tolist()]


def stream(batches):
    return [(images.numpy().tobytes(), labels.tolist()) for images, labels in batches]


def test_without_options_it_gives_the_values_over_255(tmp_path):
    [(images, labels)] = ps.RecordFeed(ps.Records.open(folder(tmp_path / "a", CIFAR_10)), train=False, pad=4, flip=True)
    torch.testing.assert_close((images, labels), (torch.tensor(TRAIN[0]) / 255, torch.tensor(TRAIN[1])), rtol=0, atol=0)


def one_item(image, pick, peak, pad, border, grey, mean, std, cutout):
    rank, (_, *shifts, flip), holes = image.ndim - 1, pick[:5], pick[5:]
    padded = np.pad(image / peak, [(0, 0), *[(pad, pad)] * rank], border)
    cropped = padded[:, *(slice(pad + s, pad + s + n) for s, n in zip(shifts[-rank:], image.shape[1:], strict=True))]
    cropped = cropped[..., :: -1 if flip else 1]
    cropped = np.tensordot([[0.299, 0.587, 0.114]], cropped, 1) if grey else cropped
    result = ((cropped.T - mean) / std).T
    result[:, *(slice(start, start + cutout) for start in holes[-rank:])] = 0
    return result


@given(st.integers(0, 2**32))
def test_random_batches_equal_numpy(seed):
    rng = np.random.default_rng(seed)
    size = (*rng.integers(2, 7, rng.integers(1, 3)).tolist(), int(rng.choice([2, 5, 19, 32, 45])))
    channels, dtype = rng.choice([1, 2, 3, 3, 4, 7]), rng.choice(["u1", "u1", "i1", "u2", "i2", "i4", "f2", "f4", "f8"])
    images = rng.integers(-100 * (dtype[0] != "u"), 100, (5, channels, *size)).astype(dtype)
    stored = np.moveaxis(np.moveaxis(images, 1, -1).copy(), -1, 1) if rng.integers(2) else images
    grey, peak = channels == 3 and rng.random() < 0.3, np.iinfo(dtype).max if dtype[0] != "f" else 1
    mean, std = rng.uniform(0.2, 2, (2, 1 if grey else channels)) * 100 / peak
    options = {"pad": rng.integers(min(size)), "border": rng.choice(["reflect", "constant"]), "grey": grey}
    options |= {"mean": mean, "std": std, "cutout": rng.integers(min(size) + 1)}
    last, records = bool(rng.integers(2)), ps.Records.from_arrays(stored, range(5))
    feed = ps.RecordFeed(records, 5, seed, flip=True, channels_last=last, **options)
    [(result, labels)] = feed
    picks = feed._pick(labels.numpy(), 0)
    expected = [one_item(images[pick[0]].astype(float), pick, peak, **options) for pick in picks]
    np.testing.assert_allclose(result, expected, atol=1e-5)
    assert (result.movedim(1, -1) if last else result).is_contiguous()


def test_shifts_flips_and_holes_cover_their_ranges_evenly():
    image = np.arange(1, 1 + 7 * 9, dtype=np.float32).reshape(1, 1, 7, 9).repeat(6000, 0)
    [(shifted, _)] = ps.RecordFeed(ps.Records.from_arrays(image), 6000, pad=1, flip=True)
    [(holed, _)] = ps.RecordFeed(ps.Records.from_arrays(image), 6000, cutout=5)
    for result, ways in ((shifted, 3 * 3 * 2), (holed, 3 * 5)):
        counts = result.unique(dim=0, return_counts=True)[1]
        assert len(counts) == ways
        assert (counts - 6000 / ways).abs().max() < 4.5 * (6000 / ways) ** 0.5


@pytest.mark.parametrize("size", [(13, 20), (50, 40)])
def test_resizing_equals_pillow(size):
    feed = ps.RecordFeed(ps.Records.from_arrays(*TRAIN), train=False, size=size, mean=0.5, std=2, one_hot=True)
    [(images, labels)] = feed
    planes = (PIL.Image.fromarray(plane / np.float32(255)) for plane in TRAIN[0].reshape(-1, 32, 32))
    expected = np.array([plane.resize(size[::-1], PIL.Image.Resampling.BILINEAR) for plane in planes])
    np.testing.assert_allclose(images.flatten(0, 1), (expected - 0.5) / 2, atol=1e-5)
    np.testing.assert_array_equal(labels, np.eye(10, dtype=np.float32)[TRAIN[1]], strict=True)


def test_volumes_are_resized_on_each_axis():
    volumes = np.random.default_rng(0).random((3, 2, 4, 5, 6), np.float32)
    [(result, _)] = ps.RecordFeed(ps.Records.from_arrays(volumes), train=False, size=(7, 9, 11))
    torch.testing.assert_close(
        result, torch.nn.functional.interpolate(torch.tensor(volumes), (7, 9, 11), mode="trilinear")
    )


@pytest.mark.parametrize("grey", [False, True])
def test_normalising(grey):
    [(images, _)] = ps.RecordFeed(ps.Records.from_arrays(*TRAIN), normalise=True, grey=grey)
    std, mean = torch.std_mean(images, (0, 2, 3), correction=0)
    np.testing.assert_allclose([mean, std - 1], 0, atol=1e-5)


@pytest.fixture
def on_disk(tmp_path):
    images, labels = pictures(230)
    parts = {f"data_batch_{n + 1}.bin": batch(images[n::2], labels[n::2]) for n in range(2)}
    return ps.Records.open(folder(tmp_path / "data", parts))


def test_the_stream_depends_on_neither_threads_nor_memory(on_disk):
    settings = itertools.product((0, 1, 2, 4), (None, 1, "600kB"))
    feeds = [ps.RecordFeed(on_disk, 7, pad=3, flip=True, threads=t, memory=m) for t, m in settings]
    assert {feed._window_bytes is None for feed in feeds} == {False, True}
    epochs = [[stream([*feed]) for feed in feeds] for _ in range(2)]
    assert all(own == [own[0]] * len(feeds) for own in epochs)
    assert epochs[0][0] != epochs[1][0]
    assert stream(copy.deepcopy(feeds[0])) == stream(feeds[1])


def test_each_epoch_is_a_fresh_unbiased_order_of_every_record(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((12, 1, 8, 8), np.uint8))
    feed = ps.RecordFeed(ps.Records.open(tmp_path / "a.npy", labels=range(12)), 5, memory=1)
    orders = np.array([labels_of(feed) for _ in range(600)])
    assert (np.sort(orders) == np.arange(12)).all()
    places = np.bincount((orders * 12 + np.arange(12)).ravel())
    assert abs(places - 50).max() < 4.5 * 50**0.5


@pytest.mark.parametrize("memory", [None, "400kB"])
def test_resuming_gives_the_uninterrupted_stream(on_disk, memory):
    whole, interrupted, resumed = (ps.RecordFeed(on_disk, 16, seed, pad=2, memory=memory) for seed in (3, 3, 0))
    before = stream(interrupted) + stream(itertools.islice(interrupted, 5))
    resumed.load_state_dict(json.loads(json.dumps(interrupted.state_dict())))
    assert before + [b for _ in range(4) for b in stream(resumed)] == [b for _ in range(5) for b in stream(whole)]


def test_ranks_and_subsets():
    shares = [labels_of(ps.RecordFeed(numbered(10), 2, train=False, rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(itertools.chain(*shares)) == [*range(10)]
    subset = numbered(10).subset([9, 2, 4, 7])
    assert sorted(n for rank in (0, 1) for n in labels_of(ps.RecordFeed(subset, rank=rank, world_size=2))) == [
        2,
        4,
        7,
        9,
    ]


def test_a_failure_in_the_background_reaches_the_caller_and_no_thread_is_left(on_disk):
    for _ in ps.RecordFeed(on_disk, 7, memory=1, threads=2):
        break
    on_disk.segments[1].source.write_bytes(b"")
    with pytest.raises(ps.Error, match=r"data_batch_2\.bin: has become shorter"):
        list(ps.RecordFeed(on_disk, 7, memory=1, threads=2))
    assert not [thread for thread in threading.enumerate() if "feed" in thread.name]


UNDER_TORCHRUN = """
import json, numpy, torch.distributed as distributed
import patchsweep as ps

distributed.init_process_group("gloo")
records = ps.Records.from_arrays(numpy.zeros((101, 1, 4, 4), "u1"), range(101))
place = {"rank": distributed.get_rank(), "world_size": distributed.get_world_size()}
training, scoring = (ps.RecordFeed(records, 8, train=train, **place) for train in (True, False))
own, both = [[n for _, labels in feed for n in labels.tolist()] for feed in (training, training, scoring)], [None] * 2
distributed.all_gather_object(both, own)
if place["rank"] == 0:
    print(json.dumps(both))
distributed.destroy_process_group()
"""


def test_two_processes_under_torchrun_get_disjoint_shares(tmp_path, monkeypatch):
    Path(script := tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *loopback, "--nproc-per-node=2", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    *epochs, scoring = zip(*json.loads(done.stdout), strict=True)
    assert [(len(first), len(second), len({*first, *second})) for first, second in epochs] == [(50, 50, 100)] * 2
    assert epochs[0] != epochs[1]
    assert sorted(scoring[0] + scoring[1]) == [*range(101)]


@pytest.mark.parametrize(
    "options",
    [
        {"pad": 4},
        {"pad": -1},
        {"cutout": 5},
        {"border": "wrap"},
        {"size": (1, 2, 3)},
        {"std": 0},
        {"normalise": True, "mean": 1},
        {"memory": "lots"},
        {"grey": True},
    ],
)
def test_bad_options(options):
    with pytest.raises(ps.Error, match=next(iter(options))):
        ps.RecordFeed(numbered(3, (2, 4, 4)), **options)
