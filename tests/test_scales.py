"""Scales, strides, chosen pixels and preprocessing, and patch networks that can't share their work."""

import tracemalloc

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from image_networks import residual_trunk
from reference import (
    FORWARD_PATCH,
    FORWARDS,
    Forward,
    assert_exact,
    box_averaged,
    each_pixel,
    each_scale,
    enliven,
    networks,
    noise,
    two_pools,
    yuv,
)
from torch import nn

import patchsweep as ps
from patchsweep.sweep import cost, passes
from patchsweep.sweep.sparse import Chosen, boxes_to_sweep

RECIPE = "YYYUUUVVVYYYYYYY"


def expected_of(net, image, patch, scales, border="reflect"):
    return each_scale(image, scales, lambda small, _: each_pixel(net, small, patch, border))


@given(networks(), st.sampled_from([(1,), (1, 2), (1, 2, 4), (3, 1)]), st.randoms())
def test_random_scales_strides_and_masks(drawn, scales, random):
    net, channels, patch = drawn
    size = [random.randint(1, {1: 200, 2: 26, 3: 9}[len(patch)]) for _ in patch]
    stride = [random.choice([1, 2, 2, 3, 4, 6, 8, 40]) for _ in patch]
    image, border = noise(channels, *size), random.choice(["reflect", "reflect", "symmetric", "edge", "constant"])
    options = {"method": random.choice(["auto", "winograd", "fft", "torch"]), "tile": random.choice([None, 3, 7])}
    sweeper = ps.Sweeper(net, patch, scales=scales, stride=stride, border=border, **options)
    expected = expected_of(net, image, patch, scales, border)
    atol, thinned = 1e-4 * abs(expected).max(), expected[(..., *(slice(None, None, step) for step in stride))]
    np.testing.assert_allclose(sweeper(image), thinned, 0, atol)
    for region, values in sweeper.tiles(image):
        np.testing.assert_allclose(values, thinned[region.index], 0, atol)
    where = image[0] > random.choice([-9, 0, 1.5, 9])
    for always_gather in (False, True):
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(passes, "_FEW_CYCLES", 1e30 if always_gather else 0)
            patched.setattr(cost, "PATCH_CUTTING", 1e6)
            np.testing.assert_allclose(sweeper.at(image, where), expected[:, where].T, 0, atol, strict=False)


@pytest.mark.parametrize("stride", [2, 3, 4, (1, 6)])
@pytest.mark.parametrize("name", FORWARDS)
def test_any_forward_takes_a_stride(name, stride, monkeypatch):
    monkeypatch.setattr(cost, "PATCH_CUTTING", 1e9)
    net, image, (rows, columns) = Forward(FORWARDS[name]), noise(2, 13, 19), np.broadcast_to(stride, 2)
    expected = each_pixel(net, image, FORWARD_PATCH)[:, ::rows, ::columns]
    assert_exact(ps.Sweeper(net, FORWARD_PATCH, stride=stride)(image), expected)


@pytest.mark.parametrize("tile", [32, 37, 50])
def test_scales_leave_no_seam(tile, tmp_path):
    (net, patch), image = two_pools(), noise(3, 97, 131)
    expected = expected_of(net, image, patch, (1, 2, 4))
    out = zarr.create_array(tmp_path, shape=expected.shape, dtype="f4", chunks=(4, 40, 40))
    assert_exact(ps.Sweeper(net, patch, scales=(1, 2, 4), tile=tile)(image, out=out)[...], expected)


def test_blobs_are_swept_and_lone_pixels_gathered():
    where = np.zeros((3000, 4000), bool)
    where[1000:1050, 2030:2070] = where[10:30, 10:90] = where[2900, 100] = where[40, 3900] = True
    chosen = Chosen(np.flatnonzero(where), where.shape)
    boxes = boxes_to_sweep(chosen, (1, 1), lambda sizes: (sizes + 45.0).prod(1), 46 * 46 / 4)
    assert [where[box.index].sum() for box in boxes] in ([2000, 1600], [1600, 2000])
    assert sum(box.size for box in boxes) < 2 * 3600
    where[::7, ::7] = True
    (box,) = boxes_to_sweep(Chosen(np.flatnonzero(where), where.shape), (2, 2), lambda s: (s + 45.0).prod(1), 529)
    assert box.shape == (1500, 2000)


def test_blobs_and_lone_pixels_together_on_a_lazy_image(tmp_path):
    (net, patch), image = two_pools(), noise(3, 500, 700)
    where = noise(500, 700, seed=1) > 3.7
    where[100:190, 300:400] = where[-40:, :70] = where[0, -1] = True
    sweeper, seen = ps.Sweeper(net, patch, scales=(1, 2)), []
    rows = sweeper.at(zarr.create_array(tmp_path, data=image), where, lambda done, total: seen.append(done / total))
    assert_exact(rows, sweeper(image)[:, where].T)
    assert seen == sorted(seen)
    assert seen[-1] == 1


def test_a_mask_may_have_the_thinned_size():
    (net, patch), image = two_pools(), noise(3, 20, 21)
    sweeper, where = ps.Sweeper(net, patch, stride=4), noise(5, 6) > 0
    assert_exact(sweeper.at(image, where), sweeper(image)[:, where].T)
    for bad in (np.ones((20, 21), np.uint8), np.ones((21, 20), bool)):
        with pytest.raises(ps.Error, match="boolean mask of shape"):
            sweeper.at(image, bad)


@pytest.mark.parametrize(
    "first", [nn.Identity(), nn.ZeroPad2d((1, 0, 0, 0)), nn.BatchNorm2d(16), nn.Softmax(2)], ids=str
)
def test_yuv_statistics_by_scale_and_a_recipe(first):
    net = enliven(nn.Sequential(first, *two_pools(16)[0]))
    image = np.random.default_rng(0).integers(0, 256, (3, 21, 22), np.uint8)
    mean, std = np.array([[0.4, 0.01, -0.02], [0.5, 0, 0.03]]), np.array([[0.2, 0.1, 0.15], [0.1, 0.05, 0.07]])

    def features_of(small, number):
        planes = (yuv(small / 255) - mean[number, :, None, None]) / std[number, :, None, None]
        return each_pixel(net, planes[["YUV".index(letter) for letter in RECIPE]], (14, 14))

    expected = each_scale(image, (1, 2), features_of)
    sweeper = ps.Sweeper(net, 14, scales=(1, 2), preprocess=ps.Preprocess(mean, std, recipe=RECIPE))
    for stored in (image, image.astype(np.uint16) * 257, image / 255):
        assert_exact(sweeper(stored), expected)


def test_repeated_channels_are_folded_into_the_first_layer():
    plan = ps.Sweeper(*two_pools(16), preprocess=ps.Preprocess(recipe=RECIPE)).plan((3, 50, 50))
    assert plan.layout.steps[0].layer.weight.shape[:2] == (20, 3)


def test_statistics_stream_by_scale_and_leave_out_nan(monkeypatch):
    monkeypatch.setattr("patchsweep.preprocess._CHUNK", 100)
    images = [noise(3, 31, 17) + 2, noise(3, 9, 40, seed=1) * 3]
    images[0][1, 4, 5] = np.nan
    fitted = ps.Preprocess.fit(iter(images), scales=(1, 4), colour="yuv")
    for scale, mean, std in zip((1, 4), fitted.mean, fitted.std, strict=True):
        values = np.hstack([yuv(box_averaged(image, scale)).reshape(3, -1) for image in images])
        np.testing.assert_allclose([mean, std], [np.nanmean(values, 1), np.nanstd(values, 1)], atol=1e-6)
    assert ps.Preprocess.fit([images[1][:1]], colour="yuv").std[0][1:] == (1, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": ()}, "1 to 16 scales"),
        ({"scales": (1, 0.5)}, "scales=0.5"),
        ({"stride": 0}, "stride=0"),
        ({"stride": 10**30}, "past the limit"),
        ({"preprocess": {"colour": "hsv"}}, "colour='hsv'"),
        ({"preprocess": {"recipe": "YUX"}}, "letters YUV"),
        ({"preprocess": {"recipe": "YU"}}, "2-channel"),
        ({"preprocess": {"recipe": [0, 1, 7]}}, "for 8 channels"),
        ({"preprocess": {"std": [1, 0, 1]}}, "positive"),
        ({"preprocess": {"mean": [1, 2]}}, "for 2 channels"),
        ({"preprocess": {"mean": [[1], [2]]}}, "for 2 scales, but there are 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ps.Error, match=message):
        preprocess = ps.Preprocess(**options.get("preprocess", {}))
        ps.Sweeper(*two_pools(), **options | {"preprocess": preprocess})(noise(3, 9, 9))


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.attention = nn.Conv2d(3, 8, 3, 3), nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        tokens = self.embed(x).flatten(2).transpose(1, 2)
        return self.attention(tokens, tokens, tokens)[0].mean(1)


class Wraps(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv2d(3, 4, 9), function

    def forward(self, x):
        return self.conv(self.function(x)).view(len(x), -1)


UNSHAREABLE = {
    "layer '0' (Conv2d) can't be shared: it pads": residual_trunk,
    "(InstanceNorm2d)": lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.InstanceNorm2d(4), nn.Conv2d(4, 2, 7)),
    "(BatchNorm2d)": lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, track_running_stats=False)),
    "(Upsample)": lambda: nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(3, 2, 17)),
    "layer 'attention'": Attends,
    "summary of the whole patch": lambda: Wraps(lambda x: x - x.mean((1, 2, 3), keepdim=True)),
    "calls std": lambda: Wraps(lambda x: x / x.std((2, 3), keepdim=True)),
    "mixes the patches": lambda: Wraps(lambda x: x / x.abs().max()),
    "max in Wraps": lambda: Wraps(lambda x: 20 * x / (20 * x).max().clamp(min=62)),  # only a bright patch disturbs
    "values in Python": lambda: Wraps(lambda x: x if x.max() > 3 else -x),
    "flipped": lambda: Wraps(lambda x: x.flip(3)),
}


@pytest.mark.parametrize("reason", UNSHAREABLE)
def test_an_unshareable_network_is_exact_and_its_layer_is_named(reason):
    net, image = UNSHAREABLE[reason]().eval(), noise(3, 11, 14)

    class OneByOne(nn.Sequential):
        def forward(self, patches):
            return torch.cat([self[0](patch[None]) for patch in patches])

    expected, sweeper = expected_of(OneByOne(net), image, (9, 9), (1, 2)), ps.Sweeper(net, 9, scales=(1, 2))
    assert_exact(sweeper(image), expected)
    assert_exact(sweeper.at(image, image[0] > 1), expected[:, image[0] > 1].T)
    assert reason in str(sweeper.plan(image.shape))


def test_torchscript_runs_in_batches(torchscript):
    (net, patch), image = two_pools(), noise(3, 9, 10)
    assert_exact(ps.Sweeper(torchscript.script(net), patch)(image), each_pixel(net, image, patch))


@pytest.mark.parametrize("call", ["scales", "tiles", "at", "batches", "stride"])
def test_memory_stays_within_the_budget(call):
    (net, patch), image = (residual_trunk(), 16) if call == "batches" else two_pools(), noise(3, 90, 90)
    image = image if call == "batches" else noise(3, 400, 2500)
    options = {"scales": (1, 2, 4), "stride": 20 if call == "stride" else 1, "preprocess": ps.Preprocess(colour="yuv")}
    where = image[0] > 2.5
    where[:100, :300] = True
    out = np.empty(ps.Sweeper(net, patch, **options).output_shape(image.shape), np.float32)

    def work(sweeper):
        if call == "tiles":
            return sum(values.size for _, values in sweeper.tiles(image))
        return sweeper.at(image, where) if call == "at" else sweeper(image, out=out)

    work(ps.Sweeper(net, patch, memory="25MB", **options))  # compiles
    tracemalloc.start()
    result = work(ps.Sweeper(net, patch, memory="25MB", **options))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - (result.nbytes if call == "at" else 0) <= 25e6
