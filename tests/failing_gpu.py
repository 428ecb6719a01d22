"""Sweeps on a pretend GPU that gives wrong values or errors. It changes PyTorch, so it runs in a process of its own."""

import contextlib
import itertools
import warnings
from unittest import mock

import numpy as np
import pretend_card
import pytest
import torch
from reference import assert_exact, each_pixel, noise, two_pools, whole_image
from torch import nn

import patchsweep as ps
from patchsweep import devices
from patchsweep.errors import Notice


class OwnForward(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).flatten(1).sort().values


@contextlib.contextmanager
def convolutions(fault, after=0):
    """Each convolution on the GPU, after so many, passes its result through `fault`."""
    dispatch, count = pretend_card.OnCard.__torch_dispatch__, itertools.count()

    def faulty(_, func, *arguments):
        result = dispatch(func, *arguments)
        return fault(result) if "convolution" in str(func) and next(count) >= after else result

    with mock.patch.object(pretend_card.OnCard, "__torch_dispatch__", classmethod(faulty)):
        yield


def raising(error):
    return mock.Mock(side_effect=error)


def joined_tiles(sweeper, image):
    """The sum of the tiles, in which one that comes twice or never shows."""
    total = np.zeros(sweeper.output_shape(image.shape))
    for region, values in sweeper.tiles(image):
        total[region.index] += values
    return total


def main():
    pretend_card.install()
    warnings.simplefilter("error", Notice)
    (net, patch), image, own = two_pools(), noise(3, 30, 41), OwnForward(3, 2, 3)
    expected, padded, options = each_pixel(net, image, patch), nn.Conv2d(3, 4, 3, padding=1), {"method": "direct"}
    uses = [
        (lambda: ps.Sweeper(net, patch, tile=12, **options)(image), expected),
        (lambda: joined_tiles(ps.Sweeper(net, patch, tile=12, **options), image), expected),
        (lambda: ps.Sweeper(padded, tile=12, **options)(image), whole_image(padded, image)),
        (lambda: ps.Sweeper(net, patch, **options).at(image, image[0] > 2), expected[:, image[0] > 2].T),
        (lambda: ps.Sweeper(own, 4)(image), each_pixel(own, image, (4, 4))),
    ]
    faults = [
        (lambda result: pretend_card.OnCard(result.held * 1.01), "differ from the CPU's"),
        (raising(RuntimeError("CUDA error: no kernel image")), "CUDA error: no kernel image"),
        (raising(torch.OutOfMemoryError()), "out of memory"),
    ]
    for use, wanted in uses:
        assert_exact(use(), wanted)  # a sound GPU raises no notice
        for fault, cause in faults:
            with convolutions(fault), pytest.warns(Notice, match=f"runs on the CPU.*{cause}") as notices:
                assert_exact(use(), wanted)
            assert len(notices) == 1
    for use, wanted in uses[:3]:
        with convolutions(faults[1][0], after=10), pytest.warns(Notice, match="no kernel image"):  # past the check
            assert_exact(use(), wanted)
    for call in ("current_device", "mem_get_info"):
        with mock.patch.object(devices.cuda, call, raising(RuntimeError("no driver"))):
            with pytest.warns(Notice, match="no driver"):
                sweeper = ps.Sweeper(net, patch)
            assert sweeper.device == devices.CPU
            assert_exact(sweeper(image), expected)
    print("All cases hold")
