import copy
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from reference import (
    ACTIVATIONS,
    FORWARD_PATCH,
    FORWARDS,
    Forward,
    assert_exact,
    each_pixel,
    enliven,
    networks,
    noise,
    two_pools,
)
from torch import nn

import patchsweep as ps
from patchsweep.kernels.vector import MULTIPLIES_BFLOAT16

METHODS = ["auto", "direct", "winograd", "fft", "torch"]


@st.composite
def sweeps(draw):
    net, channels, patch = draw(networks())
    longest = {1: 200, 2: 26, 3: 9}[len(patch)]
    size = [longest + 1 - draw(st.integers(1, longest)) for _ in patch]
    tile = draw(st.none() | st.tuples(*[st.integers(longest // 5, longest) for _ in patch]))
    return net, noise(channels, *size), patch, tile


@given(sweeps(), st.sampled_from([None, np.nan, 1e3, -1e6, 1e30]), st.randoms())
def test_random_sweeps_equal_their_patches_on_every_method(sweep, odd_value, random):
    net, image, patch, tile = sweep
    held = np.zeros(image.shape[1:], bool)
    if odd_value is not None:
        place = tuple(map(random.randrange, image.shape))
        image[place] = odd_value
        marker = np.zeros_like(image[:1])
        marker[0][place[1:]] = 1
        held = each_pixel(nn.Flatten(), marker, patch).any(0)
    expected = each_pixel(net, image, patch)
    for method in METHODS:
        actual = ps.Sweeper(net, patch, tile=tile, method=method)(image)
        assert actual.dtype == np.float32
        assert_exact(actual[:, ~held], expected[:, ~held])
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))


@pytest.mark.parametrize("method", ["winograd", "fft"])
@pytest.mark.parametrize("width", [1, 5, 19])
def test_hot_pixels_of_any_strength_and_extent_stay_in_their_patches(method, width):
    layers = nn.Conv2d(16, 128, 3), nn.Conv2d(128, 128, 3), nn.ReLU(), nn.Conv2d(128, 16, 3), nn.Flatten()
    net, clean = enliven(nn.Sequential(*layers)), noise(16, 40, 41)
    expected, sweeper = each_pixel(net, clean, (7, 7)), ps.Sweeper(net, 7, method=method)
    assert str(sweeper.plan(clean.shape)).count(method) == 3
    away = np.ones((40, 41), bool)
    away[8 : 14 + width, 10 : 16 + width] = False
    for value in [*2.0 ** np.arange(2, 22), 1e18, 1e20, -3e38, np.inf, np.nan]:
        image = clean.copy()
        image[3, 11 : 11 + width, 13 : 13 + width] = value
        actual = sweeper(image)
        assert_exact(actual[:, away], expected[:, away])
        if value in (64, 1e18):
            assert_exact(actual, each_pixel(net, image, (7, 7)))


@pytest.mark.parametrize("method", ["auto", "winograd"])
@pytest.mark.parametrize(("depth", "offset"), [(1, 100), (18, 0)])
def test_accuracy_holds_on_a_large_offset_and_in_a_deep_network(method, depth, offset):
    blocks = [(nn.Conv2d(128, 128, 3), nn.BatchNorm2d(128, momentum=1), nn.ReLU()) for _ in range(depth)]
    net = enliven(nn.Sequential(*(layer for block in blocks for layer in block)))
    image = noise(128, 60, 60) + offset
    padded = torch.tensor(np.pad(image, [(0, 0), (depth, depth), (depth, depth)], "reflect"))[None]
    net.train()(padded)  # so that each norm cancels its input's mean, as after training
    expected = copy.deepcopy(net).eval().double()(padded.double())[0].detach().numpy()
    assert_exact(ps.Sweeper(net, 2 * depth + 1, method=method)(image), expected)


def test_a_hot_pixel_in_a_faint_channel_counts_by_its_weight():
    net, image = enliven(nn.Sequential(nn.Conv2d(2, 8, 5), nn.Flatten())), noise(2, 30, 30)
    net[0].weight.data[:, 0] *= 1e-6
    image[0] *= 1e6
    image[1, 20, 20] = 1e6
    assert_exact(ps.Sweeper(net, 5, method="fft")(image)[:, :18], each_pixel(net, image, (5, 5))[:, :18])


@pytest.mark.parametrize("name", FORWARDS)
def test_any_forward(name):
    net, image = Forward(FORWARDS[name]), noise(2, 13, 19)
    assert_exact(ps.Sweeper(net, FORWARD_PATCH, tile=(7, 17))(image), each_pixel(net, image, FORWARD_PATCH))


@pytest.mark.parametrize("make", ACTIVATIONS, ids=lambda make: str(make()))
def test_activations_hold_over_the_whole_range(make):
    sizes = np.geomspace(1e-6, 1e6, 400)
    image = np.concatenate([sizes, -sizes, np.linspace(-9, 9, 300), [0, np.nan]]).astype(np.float32)[None]
    net = nn.Sequential(make(), nn.Flatten())
    np.testing.assert_allclose(ps.Sweeper(net, 1)(image), each_pixel(net, image, (1,)), rtol=1e-5, atol=5e-7)


@pytest.mark.parametrize("channels", [1, 2, 16, 101])
@pytest.mark.parametrize("layer", [nn.Softmax(1), nn.LogSoftmax(1)], ids=str)
def test_softmax_holds_over_the_whole_range(layer, channels):
    image = noise(channels, 300) * np.geomspace(1e-3, 1e3, 300, dtype=np.float32)
    image[0, [7, 11, 15]] = np.nan, np.inf, -np.inf
    np.testing.assert_allclose(ps.Sweeper(layer, 1)(image), each_pixel(layer, image, (1,)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("groups", [2, 4, 8, 24])
@pytest.mark.parametrize("first", [nn.Identity(), nn.Conv2d(24, 24, 1)], ids=["pixels", "features"])
def test_a_nan_keeps_to_its_group(groups, first):
    net, image = nn.Sequential(first, nn.Conv2d(24, 24, 3, groups=groups), nn.Flatten()), noise(24, 20, 21)
    image[5, 9, 9] = np.nan
    assert_exact(ps.Sweeper(net, 3)(image), each_pixel(net, image, (3, 3)))


@pytest.mark.parametrize("tile", [32, 37, 50])
def test_tiles_leave_no_seam(tile):
    (net, patch), image = two_pools(), noise(3, 97, 131)
    assert_exact(ps.Sweeper(net, patch, tile=tile)(image), each_pixel(net, image, patch))


def test_an_identity_network_returns_the_image_unshifted():
    image = np.arange(2 * 600 * 601, dtype=np.float32).reshape(2, 600, 601)
    np.testing.assert_array_equal(ps.Sweeper(nn.Identity(), 1, tile=512)(image), image)


@pytest.mark.parametrize("border", ["reflect", "symmetric", "edge", "constant"])
@pytest.mark.parametrize("size", [(1, 1), (2, 3), (7, 11)])
def test_patches_lie_where_the_convention_says(border, size):
    image, net = np.arange(1.0, np.prod(size) + 1).reshape(1, *size), nn.Flatten()
    actual = ps.Sweeper(net, (8, 5), border=border, tile=3)(image)
    np.testing.assert_array_equal(actual, each_pixel(net, image, (8, 5), border))


def test_lazy_arrays_are_read_and_written_by_region(tmp_path):
    (net, patch), image = two_pools(), (noise(3, 40, 50) * 99 + 500).astype(">u2")
    expected, sweeper = each_pixel(net, image, patch), ps.Sweeper(net, patch, tile=17)
    stored = zarr.create_array(tmp_path / "in", data=image, chunks=(3, 16, 16))
    outs = [
        zarr.create_array(tmp_path / "out", shape=expected.shape, dtype="f4", chunks=(5, 9, 9)),
        np.lib.format.open_memmap(tmp_path / "out.npy", "w+", "f4", expected.shape),
        np.zeros((40, 50, 5), "f4").transpose(2, 0, 1),
        np.zeros(expected.shape),
    ]
    for out in outs:
        assert sweeper(stored, out=out) is out
        assert_exact(out[...], expected)


def test_results_repeat_and_nothing_of_the_callers_changes():
    net, patch = two_pools()
    net.train()
    image, state = torch.from_numpy(noise(3, 45, 33)), copy.deepcopy(net.state_dict())
    sweeper = ps.Sweeper(net, patch)
    first = sweeper(image)
    sweeper(np.full((3, 45, 33), np.nan))
    sweeper(noise(3, 20, 70))
    np.testing.assert_array_equal(sweeper(image), first)
    np.testing.assert_array_equal(ps.Sweeper(net, patch)(image), first)
    np.testing.assert_array_equal(copy.deepcopy(sweeper)(image), first)
    np.testing.assert_array_equal(image, noise(3, 45, 33))
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert net.training


def test_a_results_memory_is_reused_only_after_its_last_view_is_gone():
    sweeper, ones = ps.Sweeper(nn.Identity(), 1), np.ones((4, 1024, 1024), np.float32)
    first = sweeper(ones)
    address, views = first.ctypes.data, [first[1, 2:], torch.from_numpy(first)[3].T]
    del first
    while views:
        second = sweeper(2 * ones)
        assert (views.pop(0) == 1).all()
    assert sweeper(3 * ones).ctypes.data == address
    assert (second == 2).all()


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_follows_torchs_thread_count(set_threads, threads):
    (net, patch), image = two_pools(), noise(3, 30, 41)
    sweeper, expected = ps.Sweeper(net, patch), each_pixel(net, image, patch)
    set_threads(threads)
    assert sweeper.plan(image.shape).threads == threads
    assert_exact(sweeper(image), expected)


def test_one_sweeper_serves_several_threads():
    net, patch = two_pools()
    images, sweeper = [noise(3, 20 + n, 30, seed=n) for n in range(6)], ps.Sweeper(net, patch, tile=12)
    with ThreadPoolExecutor(3) as pool:
        for image, actual in zip(images, pool.map(sweeper, images), strict=True):
            assert_exact(actual, each_pixel(net, image, patch))


def test_preprocessing_comes_before_the_network():
    (net, patch), image = two_pools(), noise(3, 20, 21) * 50 + 100
    actual = ps.Sweeper(net, patch, preprocess=ps.Preprocess([90, 100, 110], [40, 50, 60]))(image)
    assert_exact(actual, each_pixel(net, (image - [[[90]], [[100]], [[110]]]) / [[[40]], [[50]], [[60]]], patch))


@pytest.mark.parametrize("size", [(700, 700), (40, 30_000)])
def test_memory_stays_within_the_budget(size):
    (net, patch), image = two_pools(), noise(3, *size)
    out = ps.Sweeper(net, patch, memory="20MB")(image)  # compiles
    tracemalloc.start()
    sweeper = ps.Sweeper(net, patch, memory="20MB")
    sweeper(image, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    plan = sweeper.plan(image.shape)
    assert plan.tiles > 1
    assert peak <= plan.memory <= 20e6


def test_a_tight_budget_gives_up_transformed_weights():
    net = nn.Sequential(nn.Conv2d(256, 256, 7), nn.Flatten())
    roomy, tight = (ps.Sweeper(net, 7, memory=memory).plan((256, 300, 300)) for memory in ("4 GiB", 6e7))
    assert "fft" in str(roomy)
    assert tight.memory <= 6e7 < roomy.memory


@pytest.mark.parametrize(
    ("options", "image", "message"),
    [
        ({"border": "mirror"}, noise(3, 9, 9), "border='mirror'"),
        ({"method": "fast"}, noise(3, 9, 9), "method='fast'"),
        ({"tile": 0}, noise(3, 9, 9), "tile=0"),
        ({"memory": "lots"}, noise(3, 9, 9), "memory='lots'"),
        ({"memory": "1kB"}, noise(3, 9, 9), "too little"),
        ({"memory": "20MB", "tile": 900}, noise(3, 900, 900), "tiles of 900x900 need"),
        ({}, noise(9, 9, 3), r"takes \(3, y, x\)"),
        ({}, noise(9, 9), r"takes \(3, y, x\)"),
        ({}, noise(3, 0, 9), "shape"),
        ({}, "image.png", "real numbers"),
        ({"preprocess": lambda pixels: pixels[:1]}, noise(3, 9, 9), "preprocess"),
    ],
)
def test_bad_arguments(options, image, message):
    with pytest.raises(ps.Error, match=message):
        ps.Sweeper(*two_pools(), **options)(image)


def test_an_unusable_output_is_refused():
    image, sweeper = noise(5, 9, 9), ps.Sweeper(*two_pools(channels=5))
    for out in (image, np.zeros((5, 9, 8), "f4"), np.zeros((5, 9, 9), int), np.broadcast_to(np.float32(0), (5, 9, 9))):
        with pytest.raises(ps.Error, match="out "):
            sweeper(image, out=out)


@pytest.mark.skipif(not MULTIPLIES_BFLOAT16, reason="the processor has no instructions for it")
@pytest.mark.parametrize("rank, width", [(2, 64), (2, 38), (3, 48)])
def test_bfloat16_is_near_and_keeps_a_nan_in_its_patches(rank, width):
    conv, patch = getattr(nn, f"Conv{rank}d"), (5,) * rank
    net, image = (
        enliven(nn.Sequential(conv(3, width, 3), nn.ReLU(), conv(width, 70, 3))),
        noise(3, *[{2: 64, 3: 16}[rank]] * rank),
    )
    image[(0, *[9] * rank)] = np.nan
    sweeper, expected = ps.Sweeper(net, patch, precision="bfloat16", method="fft"), each_pixel(net, image, patch)
    assert "in bfloat16" in str(sweeper.plan(image.shape))
    np.testing.assert_allclose(sweeper(image), expected, rtol=0, atol=0.01 * np.nanmax(abs(expected)))


def test_results_that_are_written_past_the_cache(monkeypatch):
    monkeypatch.setattr("patchsweep.kernels.copies.STREAM_FROM", 0)
    (net, patch), image = two_pools(), noise(3, 21, 64)
    for tile in (None, (8, 32), (8, 20)):
        assert_exact(ps.Sweeper(net, patch, tile=tile)(image), each_pixel(net, image, patch))
