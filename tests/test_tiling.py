"""Image-to-image networks: tiles equal one pass over the whole image."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_networks import IMAGE_FORWARDS, WHOLE_IMAGE_FORWARDS, Any, residual_trunk, unets
from reference import assert_exact, each_scale, enliven, noise, whole_image
from torch import nn
from torch.nn import functional as F

import patchsweep as ps

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@given(unets(), st.sampled_from([None, None, 1e6, np.nan]), st.randoms())
def test_random_unets_equal_one_pass(drawn, odd_value, random):
    net, channels, rank, smallest = drawn
    size = [smallest + random.randrange({1: 200, 2: 40, 3: 6}[rank]) for _ in range(rank)]
    image, tile = noise(channels, *size), [random.randint(n // 4, n) for n in size]
    place = tuple(map(random.randrange, image.shape))
    image[place] = np.nan if odd_value else 0
    expected = whole_image(net, image)
    image[place] = odd_value or 0
    compared = ~np.isnan(expected) | np.isnan(image[place])  # float32 can't follow a hot pixel through a tanh
    for method, tiles in (("auto", None), ("direct", tile), ("winograd", tile), ("fft", tile), ("torch", tile)):
        assert_exact(ps.Sweeper(net, tile=tiles, method=method)(image)[compared], expected[compared])


@pytest.mark.parametrize("name", IMAGE_FORWARDS)
def test_any_forward(name):
    net, image = enliven(Any(IMAGE_FORWARDS[name])), noise(3, 37, 43)
    assert_exact(ps.Sweeper(net, tile=(5, 16))(image), whole_image(net, image))


@pytest.mark.parametrize("tile", [None, 1, 3])
def test_one_sweeper_takes_a_residual_trunk_over_every_size(tile):
    net = residual_trunk()
    sweeper = ps.Sweeper(net, tile=tile)
    for size in ((97, 131), (1, 1), (64, 64), (2, 150), (97, 131)):
        assert_exact(sweeper(noise(3, *size)), whole_image(net, noise(3, *size)))


def test_a_hot_pixel_changes_only_what_reads_it():
    net, image = enliven(Any(IMAGE_FORWARDS["unpadded"])), noise(3, 40, 41)
    expected = whole_image(net, image)
    image[:, 0, 0], image[1, -1, 20] = 1e9, -1e7
    for method in ("winograd", "fft"):
        assert_exact(ps.Sweeper(net, method=method)(image)[:, 4:-4], expected[:, 4:-4])


def test_scales_strides_and_chosen_pixels():
    net, image = enliven(Any(IMAGE_FORWARDS["gate"])), noise(3, 37, 43)
    expected, where = each_scale(image, (1, 2), lambda small, _: whole_image(net, small)), image[0] > 1
    sweeper = ps.Sweeper(net, scales=(1, 2), stride=(3, 2), tile=5)
    assert_exact(sweeper(image), expected[:, ::3, ::2])
    assert_exact(sweeper.at(image, where), expected[:, where].T)


@pytest.mark.parametrize("name", WHOLE_IMAGE_FORWARDS)
def test_a_layer_that_looks_at_the_whole_image_is_exact_in_one_tile_and_else_named(name):
    net, image = enliven(Any(WHOLE_IMAGE_FORWARDS[name])), noise(3, 37, 43)
    sweeper = ps.Sweeper(net, tile=8)
    assert_exact(sweeper(image), whole_image(net, image))
    assert f"one tile, since {name} in Any" in str(sweeper.plan(image.shape))
    with pytest.raises(ps.Error, match=f"{name} in Any can't be tiled: it looks at the whole image"):
        sweeper.plan((3, 20_000, 20_000))


def _writes_through_a_view(m, x):
    y = m.a(x)
    y[:, :2].mul_(3)
    return y


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.a(x / x.max().item()), "item in Any can't be tiled: it reads its input's values"),
        (lambda m, x: m.a(x.flip(3)), "layer 'a' .* can't be tiled: .* flipped"),
        (lambda m, x: m.a(x.transpose(2, 3).contiguous()), "transposed"),
        (lambda m, x: m.a(x).cumsum(2), "calls cumsum"),
        (lambda m, x: m.a(x).softmax(2), "other than the channels"),
        (lambda m, x: F.adaptive_avg_pool2d(m.a(x), 6), "windows that differ"),
        (lambda m, x: m.fc(m.a(x).mean((2, 3))), "a patch network needs its patch"),
        (lambda m, x: [m.a(x), x], "returns a list of 2 tensors"),
        (lambda m, x: m.b(x), "layer 'b' .* does not run on 3-channel images of 20x20"),
        (_writes_through_a_view, "in place through a view"),
    ],
)
def test_what_cannot_be_tiled_is_named(forward, message):
    with torch.inference_mode(), pytest.raises(ps.Error, match=message):
        ps.Sweeper(Any(forward))(noise(3, 20, 20))


def test_the_weights_are_those_of_the_sweepers_making():
    net, image = residual_trunk().train(), noise(3, 40, 40)
    expected, sweeper = whole_image(net, image), ps.Sweeper(net)
    nn.init.zeros_(net[0].weight)
    assert_exact(sweeper(image), expected)
    assert net.training


def test_memory_stays_within_the_budget():
    net, image = enliven(Any(IMAGE_FORWARDS["centre crop"])), noise(3, 600, 3001)
    out = ps.Sweeper(net, memory="30MB")(image)  # compiles
    tracemalloc.start()
    sweeper = ps.Sweeper(net, memory="30MB")
    sweeper(image, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= sweeper.plan(image.shape).memory <= 30e6
    assert_exact(out[:, :200, :200], whole_image(net, image[:, :300, :301])[:, :200, :200])


@pytest.mark.parametrize("size", [(64, 96), (131, 97)])
@pytest.mark.parametrize("norm", ["batch", "instance"])
def test_monais_unet(norm, size):
    net = enliven(pytest.importorskip("monai.networks.nets").BasicUNet(2, 3, 4, norm=norm))
    assert_exact(ps.Sweeper(net, tile=40)(noise(3, *size)), whole_image(net, noise(3, *size)))


@pytest.mark.parametrize("size", [(64, 96), (331, 197)])
def test_torchvisions_resnet(size):
    net = enliven(nn.Sequential(*[*pytest.importorskip("torchvision.models").resnet18().children()][:-2]))
    assert_exact(ps.Sweeper(net, tile=2)(noise(3, *size)), whole_image(net, noise(3, *size)))
