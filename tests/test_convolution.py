import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_exact, noise
from torch import nn

import patchsweep as ps
from patchsweep import convolution, devices
from patchsweep.convolution import own_convolutions, prepared


@pytest.fixture(autouse=True, scope="module")
def any_size_pays():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_LEAST_WORK", 1)
        patch.setattr(convolution, "_LEAST_PIXELS", 1)
        yield


def results(x, weight, bias, gradient_of, *sliding):
    """The output and the three gradients."""
    leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
    with own_convolutions(devices.CPU):
        y = getattr(torch, f"conv{x.ndim - 2}d")(*leaves, *sliding)
    assert ("_Convolution" in y.grad_fn.name()) == (x.dtype == torch.float32)
    return y.detach(), *torch.autograd.grad(y, leaves, gradient_of(y.shape).to(x))


def both(x, outputs, kernel, *sliding, gradient_of=lambda shape: torch.tensor(noise(*shape, seed=3))):
    weight, bias = torch.tensor(noise(outputs, x.shape[1], *kernel, seed=1)), torch.tensor(noise(outputs, seed=2))
    own = results(x, weight, bias, gradient_of, *sliding)
    exact = results(x.double(), weight.double(), bias.double(), gradient_of, *sliding)
    return [(a.numpy(), b.numpy()) for a, b in zip(own, exact, strict=True)]


@given(st.data())
def test_random_convolutions_and_their_gradients_equal_float64(data):
    rank = data.draw(st.integers(1, 3))
    axes = (st.tuples(*[st.integers(*ends)] * rank) for ends in ((1, 3), (1, 2), (0, 3), (1, 3), (7, 13)))
    kernel, stride, padding, dilation, size = map(data.draw, axes)
    batch, channels, outputs = (data.draw(st.sampled_from(each)) for each in ((1, 3), (1, 3, 16), (1, 13, 16)))
    x = torch.tensor(noise(batch, *np.add(size, 1), channels)).movedim(-1, 1)[..., *[slice(1, None)] * rank]
    for own, exact in both(
        x.contiguous() if data.draw(st.booleans()) else x, outputs, kernel, stride, padding, dilation
    ):
        assert_exact(own, exact)


@pytest.mark.parametrize(
    ("method", "size", "kernel", "stride", "dilation"),
    [
        ("winograd 6x6", (61, 83), (3, 3), 1, 1),
        ("winograd 6x6", (61, 83), (3, 3), 1, (2, 3)),
        ("fft 16x16", (97, 131), (7, 7), 1, 1),
        ("fft 16x16", (97, 131), (7, 7), 2, 1),
        ("winograd 6x6x6", (17, 19, 23), (3, 3, 3), 1, 1),
    ],
)
def test_transforms_equal_float64(method, size, kernel, stride, dilation, monkeypatch, set_threads):
    set_threads(2)
    used, forward = set(), prepared._Prepared.weight_gradient
    monkeypatch.setattr(prepared, "_TILES", {method.split()[0]: (int(method.split("x")[-1]),)})
    monkeypatch.setattr(
        prepared._Prepared, "weight_gradient", lambda self, *a: used.add(str(self.algorithm)) or forward(self, *a)
    )
    for own, exact in both(torch.tensor(noise(2, 35, *size)).relu(), 47, kernel, stride, 1, dilation):
        assert_exact(own, exact)
    assert used == {method}


@pytest.mark.parametrize("value", [1e30, np.nan])
def test_a_hot_pixel_or_a_nan_reaches_only_what_it_would_in_torch(value):
    x, gradient = torch.tensor(noise(2, 32, 61, 83)), torch.tensor(noise(2, 32, 59, 81, seed=3))
    x[0, 5, 30, 41], gradient[0, :, 28:31, 39:42] = value, 0
    (y, exact_y), *gradients = both(x, 32, (3, 3), gradient_of=lambda _: gradient)
    y[0, :, 28:31, 39:42] = exact_y[0, :, 28:31, 39:42] = 0
    for own, exact in [(y, exact_y), *gradients]:
        assert_exact(own, exact)


def test_one_outputs_gradient_is_zero_outside_its_window():
    gradient = torch.zeros(2, 32, 59, 81)
    gradient[1, :, 20, 33] = 1
    own, exact = both(torch.tensor(noise(2, 32, 61, 83)), 32, (3, 3), gradient_of=lambda _: gradient)[1]
    assert np.array_equal(own != 0, exact != 0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.MaxPool2d(2), nn.Conv2d(16, 5, 3), nn.Flatten())


def test_densify_follows_changed_weights_keeps_the_layout_and_differentiates_twice():
    net, x = network(), torch.tensor(noise(2, 3, 23, 29))
    dense = ps.densify(net, 8)
    dense(x)
    with torch.no_grad():
        net[0].weight.neg_()
    found = []
    for dtype in (torch.float32, torch.float64):
        y = dense.to(dtype)(image := x.to(dtype, copy=True).requires_grad_())
        [slope] = torch.autograd.grad(y.square().sum(), image, create_graph=True)
        found.append([y.view(-1), slope, *torch.autograd.grad(slope.square().sum(), net[0].weight)])
    for own, exact in zip(*found, strict=True):
        assert_exact(own.detach().numpy(), exact.detach().numpy())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_densify_without_gradients(mode):
    dense, x = ps.densify(network(), 8), torch.tensor(noise(2, 3, 23, 29))
    with mode():
        own = dense(x.clone())
    assert_exact(own.numpy(), dense.double()(x.double()).detach().numpy())


def test_threads_that_convolve_at_once_get_their_own_results():
    dense, images, found = ps.densify(network(), 8), torch.tensor(noise(4, 1, 3, 67, 71)), {}
    expected = [dense(image) for image in images]

    def work(number):
        found[number] = all(torch.equal(dense(images[number]), expected[number]) for _ in range(20))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert found == dict.fromkeys(range(4), True)


def test_what_does_not_fit_gets_pytorchs_own_error():
    with own_convolutions(devices.CPU):
        for shape, match in (((1, 4, 9, 9), "to have 3 channels"), ((1, 3, 2, 2), "Kernel size")):
            with pytest.raises(RuntimeError, match=match):
                torch.conv2d(torch.zeros(shape), torch.zeros(8, 3, 5, 5))
