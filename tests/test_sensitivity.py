"""Transforms keep 1e-4 ahead of layers that magnify their rounding errors, and stay in use on ordinary input."""

import copy

import numpy as np
import pytest
import torch
from reference import assert_exact, enliven, noise, whole_image
from torch import nn
from torch.nn import functional as F

import patchsweep as ps

pytestmark = pytest.mark.usefixtures("one_thread")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def whole_numbers(inputs, outputs, is_edge_filter):
    """Its direct sums of whole numbers are exact, and an edge filter's are 0 on flat ground."""
    conv, taps = nn.Conv2d(inputs, outputs, 5, bias=False), torch.randint(-2, 3, (outputs, inputs, 5, 5)).float()
    conv.weight.data = taps - taps.flip(2, 3) if is_edge_filter else taps
    return conv


def flat_with_edges():
    image = np.full((3, 60, 64), 201, "f4")
    image[:, 20:33, 25:41] = np.random.default_rng(0).integers(100, 256, (3, 13, 16))
    return image


def layer_norm(y):
    return F.layer_norm(y.movedim(1, -1), y.shape[1:2]).movedim(-1, 1)


MAGNIFIERS = {
    "normalize": F.normalize,
    "layer norm": layer_norm,
    "sqrt": lambda y: y.abs().sqrt(),
    "root": lambda y: y.relu() ** 0.3,
    "log": lambda y: (y.abs() + 1e-3).log(),
    "rsqrt": lambda y: (y * y + 1e-6).rsqrt(),
    "division": lambda y: y / (y.abs() + 1e-2),
    "reciprocal": lambda y: 1 / (y.abs() + 1e-2),
    "jump": lambda y: F.threshold(y, 0, -1e3),
    "tanh": lambda y: (8 * y).tanh(),
    "sigmoid": lambda y: (16 * y).sigmoid(),
    "softmax": lambda y: (32 * y).softmax(1),
    "clamp": lambda y: y.clamp(-0.1, 0.1),
    "relu6": lambda y: F.relu6(64 * y),
}


@pytest.mark.parametrize("name", MAGNIFIERS)
@pytest.mark.parametrize("depth", [1, 2])
def test_flat_ground_ahead_of_a_magnifying_layer(name, depth):
    layers = [whole_numbers(3, 3, False)] * (depth - 1) + [whole_numbers(3, 16, True), Function(MAGNIFIERS[name])]
    net, image = nn.Sequential(*layers), flat_with_edges()
    for method in ("winograd", "fft"):
        assert_exact(ps.Sweeper(net, method=method)(image), whole_image(net, image))


@pytest.mark.parametrize("name", ["normalize", "sqrt", "tanh"])
def test_flat_ground_under_densify(name):
    net = nn.Sequential(whole_numbers(3, 32, False), whole_numbers(32, 32, True), Function(MAGNIFIERS[name]))
    images = torch.from_numpy(np.tile(flat_with_edges(), (1, 2, 2)))[None]
    with torch.no_grad():
        assert_exact(ps.densify(net, 9)(images).numpy(), copy.deepcopy(net).double()(images.double()).numpy())


def test_one_loud_image_leaves_no_trace_on_the_next():
    net = nn.Sequential(whole_numbers(3, 16, True), Function(F.normalize))
    sweeper, ordinary = ps.Sweeper(net, method="fft"), noise(*flat_with_edges().shape)
    first = sweeper(ordinary)
    assert_exact(sweeper(flat_with_edges()), whole_image(net, flat_with_edges()))
    np.testing.assert_array_equal(sweeper(ordinary), first)


@pytest.mark.parametrize("function", [torch.tanh, F.normalize, layer_norm, lambda y: y.softmax(1), F.relu6])
def test_ordinary_input_is_still_transformed(function):
    """A transform gives other bits than the direct sums at nearly every pixel."""
    net = enliven(nn.Sequential(nn.Conv2d(3, 32, 5), nn.ReLU(), nn.Conv2d(32, 32, 5), Function(function)))
    auto, direct = (ps.Sweeper(net, method=method)(noise(3, 96, 96)) for method in ("auto", "direct"))
    assert_exact(auto, whole_image(net, noise(3, 96, 96)))
    assert (auto != direct).any(0).mean() > 0.99
