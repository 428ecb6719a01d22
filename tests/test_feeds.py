import copy
import itertools
import json
import threading
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import patchsweep as ps
from patchsweep.feeds.order import permute

# Each pixel holds its own number, so that a patch tells where it came from.
IMAGES = [np.arange(2 * 13 * 17).reshape(2, 13, 17), 1000 + np.arange(2 * 7 * 5).reshape(2, 7, 5)]
SCRIBBLES = [
    np.random.default_rng(n).choice([0, 4, 9], image.shape[1:], p=(0.5, 0.45, 0.05)) for n, image in enumerate(IMAGES)
]
LABELLED = sorted(np.concatenate([image[0][labels > 0] for image, labels in zip(IMAGES, SCRIBBLES, strict=True)]))


def make(**options):
    return ps.PatchFeed(IMAGES, scribbles=SCRIBBLES, **{"patch": (4, 7), "batch_size": 16} | options)


def stream(batches):
    return [(patches.numpy().tobytes(), labels.tolist()) for patches, labels in batches]


def centres(feed):
    return [int(value) for patches, _ in feed for value in patches[:, 0, 2, 3]]


@pytest.mark.parametrize(("augment", "count"), [("none", 1), ("mirror", 2), ("all", 8)])
def test_patches_are_symmetries_about_their_labelled_pixel(augment, count):
    used, feed = set(), make(augment=augment)
    for patch, label in itertools.chain.from_iterable(zip(*batch, strict=True) for batch in feed):
        number = int(patch[0, 2, 3] >= 1000)
        y, x = np.argwhere(IMAGES[number][0] == int(patch[0, 2, 3]))[0]
        assert feed.classes.values[label] == SCRIBBLES[number][y, x]
        around = np.pad(IMAGES[number], [(0, 0), (9, 9), (9, 9)], "reflect")[:, y : y + 19, x : x + 19]
        views = [view[:, ::dy, ::dx] for view in (around, around.swapaxes(1, 2)) for dy in (1, -1) for dx in (1, -1)]
        used.add(next(n for n, view in enumerate(views) if np.array_equal(view[:, 7:11, 6:13], patch)))
    assert used == set(range(count))


def test_volumes_and_preprocessing():
    volume, labels = np.arange(5 * 6 * 7).reshape(5, 6, 7), np.zeros((5, 6, 7), int)
    labels[2, 3, 4] = 1
    options = {"patch": (3, 2, 4), "batch_size": 1, "train": False, "preprocess": ps.Preprocess([10], [2])}
    [(patches, _)] = ps.PatchFeed(volume, scribbles=labels, **options)
    np.testing.assert_array_equal(patches[0, 0], (volume[1:4, 2:4, 2:6] - 10) / 2)


def test_balancing():
    counts = Counter(label for _, labels in make() for label in labels.tolist())
    assert abs(counts[0] - counts[1]) <= 1
    assert sorted(centres(make(balance=0))) == LABELLED
    feed = make()
    assert set(itertools.chain.from_iterable(centres(feed) for _ in range(20))) == set(LABELLED)


def test_the_stream_depends_on_the_seed_and_the_epoch_alone():
    feeds = [make(threads=threads) for threads in (0, 1, 2, 4)]
    assert len(feeds[1]) == -(-len(LABELLED) // 16)
    first, second = ([stream(feed) for feed in feeds] for _ in range(2))
    assert first == [first[0]] * 4
    assert second == [second[0]] * 4
    assert first[0] != second[0]
    assert first[0] != stream(make(seed=1))
    abandoned = make()
    next(iter(abandoned))
    assert stream(abandoned) == second[0]


@pytest.mark.parametrize("taken", [0, 3, len(make())])
def test_resuming_gives_the_uninterrupted_stream(taken):
    whole, interrupted, resumed = make(seed=5), make(seed=5, threads=3), make()
    expected = [batch for _ in range(5) for batch in stream(whole)]
    before = stream(interrupted) + stream(itertools.islice(interrupted, taken))
    resumed.load_state_dict(json.loads(json.dumps(interrupted.state_dict())))
    after = [batch for _ in range(4) for batch in stream(resumed)]
    assert (before + after)[: len(expected)] == expected
    with pytest.raises(ps.Error, match="batch_size"):
        make(batch_size=3).load_state_dict(interrupted.state_dict())


def test_ranks_get_disjoint_shares():
    assert len(LABELLED) % 6
    assert sorted(c for rank in range(6) for c in centres(make(train=False, rank=rank, world_size=6))) == LABELLED
    feeds, left_out = [make(balance=0, rank=rank, world_size=6) for rank in range(6)], []
    for _ in range(2):
        shares = [centres(feed) for feed in feeds]
        assert {len(share) for share in shares} == {len(LABELLED) // 6}
        left_out.append(set(LABELLED).difference(*shares))
        assert len(left_out[-1]) == len(LABELLED) % 6
    assert left_out[0] != left_out[1]


def test_batches_are_the_callers_to_keep_and_a_copy_stands_alone():
    feed = copy.deepcopy(make())
    assert stream(list(feed)) == stream(make())


def test_failures_reach_the_caller_and_no_thread_is_left():
    def fail(_):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        list(make(preprocess=fail, threads=2))
    for _ in make(threads=2):
        break
    assert not [thread for thread in threading.enumerate() if "feed" in thread.name]


@pytest.mark.parametrize("options", [{"batch_size": 0}, {"rank": 2, "world_size": 2}, {"balance": 2}, {"augment": "x"}])
def test_bad_options(options):
    with pytest.raises(ps.Error, match=next(iter(options))):
        make(**options)


@given(st.integers(1, 3000), st.integers(0, 2**63))
def test_orders_are_permutations(length, key):
    assert sorted(permute(np.arange(length), length, key)) == list(range(length))


@pytest.mark.parametrize("length", [3, 10])
def test_orders_are_unbiased(length):
    keys = np.arange(20_000).repeat(length)
    places = np.tile(np.arange(length), 20_000)
    counts = np.bincount(places * length + permute(places, length, keys))
    assert abs(counts - 20_000 / length).max() < 4.5 * (20_000 / length) ** 0.5


def test_an_iterator_that_yields_nothing_still_counts_as_an_epoch():
    plain, skipping = make(), make()
    epochs = [stream(plain) for _ in range(3)]
    first, _, third = iter(skipping), iter(skipping), iter(skipping)
    assert (stream(third), stream(first)) == (epochs[2], epochs[0])


def test_set_epoch_picks_the_next_epoch_and_keeps_a_loaded_place_within_it():
    plain, feed = make(), make()
    epochs = [stream(plain) for _ in range(3)]
    feed.set_epoch(1)
    assert [stream(feed), stream(feed)] == epochs[1:]
    for epoch, expected in ((1, epochs[1][2:]), (2, epochs[2])):
        feed.load_state_dict(plain.state_dict() | {"epoch": 1, "batch": 2})
        feed.set_epoch(epoch)
        assert stream(feed) == expected
