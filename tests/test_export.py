"""Exported models, run on ONNX Runtime, against the networks themselves in float64."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from reference import (
    FORWARD_PATCH,
    FORWARDS,
    Forward,
    assert_exact,
    each_pixel,
    each_scale,
    enliven,
    networks,
    noise,
    two_pools,
    yuv,
)
from tasks import scene, small
from torch import nn
from torch.nn import functional as F

import patchsweep as ps
from patchsweep.graph import onnx_nodes
from patchsweep.graph.operators import CHANNELWISE, ELEMENTWISE

pytestmark = pytest.mark.usefixtures("in_a_folder")


def exported(model, *images, **options):
    ps.export(model, "m.onnx", overwrite=True, **options)
    onnx.checker.check_model("m.onnx", full_check=True)
    return onnxruntime.InferenceSession("m.onnx").run(None, {"image": np.float32(images)})


@given(networks(ranks=(2, 2, 3)))
def test_random_networks(drawn):
    net, channels, patch = drawn
    net = net[:-1] if "Softmax" in str(net[-1]) else net  # which would make it a classifier
    image = noise(channels, *(4, 7, 9)[-len(patch) :])
    assert_exact(exported(ps.convert(net, patch, peak=1), image)[0][0], each_pixel(net, image, patch))


@pytest.mark.parametrize("name", FORWARDS)
def test_any_forward(name):
    net, image = enliven(Forward(FORWARDS[name])), noise(2, 11, 13)
    assert_exact(exported(ps.convert(net, FORWARD_PATCH), image)[0][0], each_pixel(net, image, FORWARD_PATCH))


ARGUMENTS = {
    "threshold": (0.7, -2),
    "clamp": (None, 1),
    "pow": (3,),
    "local_response_norm": (4, 0.5),
    "softplus": (3, 2),
}
ARGUMENTS |= dict.fromkeys(("softmax", "log_softmax", "softmin"), (1,))


@pytest.mark.parametrize("name", sorted({*ELEMENTWISE, *CHANNELWISE} - {"layer_norm", "rrelu"}))
def test_each_function(name):
    def forward(m, x):
        y = m.a(x).abs() + 0.1 if name in ("log", "log1p", "sqrt", "rsqrt") else m.a(x) * 3
        return (getattr(F, name, None) or getattr(torch, name))(y, *ARGUMENTS.get(name, ())) + y / 100

    net, image = enliven(Forward(forward)), noise(2, 5, 6)
    assert_exact(exported(ps.convert(net, 3), image)[0][0], each_pixel(net, image, (3, 3)))


@pytest.mark.parametrize("size", [(23, 31), (1, 2)])
def test_preprocessing_and_scales_are_inside(size):
    (net, patch), images = two_pools(4), np.random.default_rng(0).integers(256, size=(2, 3, *size))
    means = np.array([[0.4, 0, 0.1], [0.5, 0.1, 0]])
    model = ps.convert(net, patch, scales=(1, 3), recipe="YYUV", mean=means.tolist(), std=0.2)

    def features(small, number):
        return each_pixel(net, ((yuv(small / 255) - means[number, :, None, None]) / 0.2)[[0, 0, 1, 2]], patch)

    for actual, image in zip(exported(model, *images)[0], images, strict=True):
        assert_exact(actual, each_scale(image, (1, 3), features))


@pytest.mark.parametrize("scales", [1, (1, 2)])
def test_a_classifier_gives_the_users_values_and_marks_missing_pixels(scales):
    image, scribbles, _ = scene(0)
    model, image = ps.train(image, scribbles, net=small, scales=scales, steps=20), np.float32(image)
    image[5, 7], image[30, 40] = np.nan, np.inf
    probabilities, labels = exported(model, image[None])
    assert_exact(probabilities[0], model.probabilities(image))
    assert (labels[0] == model.predict(image)).all() and {*labels.flat} == {0, 3, 7}
    assert_exact(exported(model, image[None], features=True)[0][0], model.features(image))


def test_the_command_keeps_other_files_and_refuses_wrong_values(run, monkeypatch):
    ps.convert(*two_pools(), "m.safetensors")
    assert "gives features" in run("export m.safetensors -o m.onnx")
    written = Path("m.onnx").stat().st_mtime_ns
    run("export m.safetensors -o m.onnx")
    assert "--overwrite" in run("export m.safetensors -o m.onnx --layer 1", 1)
    assert "ends in .onnx" in run("export m.safetensors -o m.safetensors --overwrite", 1)
    monkeypatch.setitem(onnx_nodes.FUNCTIONS, "relu", onnx_nodes.FUNCTIONS["abs"])
    assert "was not written" in run("export m.safetensors -o m.onnx --overwrite", 1)
    assert Path("m.onnx").stat().st_mtime_ns == written


def test_a_network_that_shares_no_work_is_refused():
    with pytest.raises(ps.Error, match=r"no dense form.*pads"):
        ps.export(ps.convert(nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Flatten()), 4), "m.onnx")
