import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import FORWARD_PATCH, FORWARDS, Forward, each_patch, enliven, networks
from torch import nn
from torch.nn import functional as F

import patchsweep as ps


def assert_same_values_and_gradients(net, channels, patch, extra):
    net = net.double().eval()
    images = torch.randn(2, channels, *(p + e for p, e in zip(patch, extra, strict=False))).double().requires_grad_()
    actual, expected = ps.densify(net, patch)(images), each_patch(net, images, patch)
    torch.testing.assert_close(actual, expected)
    weights, inputs = torch.randn_like(expected), [images, *net.parameters()]
    gradients = [torch.autograd.grad(y, inputs, weights, materialize_grads=True) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=1e-6)


@given(networks(), st.tuples(*[st.integers(0, 4)] * 3))
def test_random_networks_equal_their_patches(network, extra):
    assert_same_values_and_gradients(*network, extra)


@pytest.mark.parametrize("name", FORWARDS)
def test_any_forward_equals_its_patches(name):
    assert_same_values_and_gradients(Forward(FORWARDS[name]), 2, FORWARD_PATCH, (3, 4))


def small_net():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2)
    return enliven(nn.Sequential(*layers))


def test_follows_the_parameters_through_training_casts_and_copies():
    net = small_net()
    dense = ps.densify(net, 6)
    assert [id(p) for p in dense.parameters()] == [id(p) for p in net.parameters()]
    images = torch.randn(1, 1, 9, 11)
    dense(images).square().sum().backward()
    torch.optim.SGD(dense.parameters(), 0.01).step()
    for each in (dense.double(), copy.deepcopy(dense), pickle.loads(pickle.dumps(dense))):
        torch.testing.assert_close(each(images.double()), each_patch(net, images.double(), (6, 6)))


@pytest.mark.parametrize("momentum", [0.3, None])
def test_train_mode_takes_batch_statistics_from_the_dense_map(momentum):
    net = small_net().train()
    net[1].momentum = momentum
    twin, images = copy.deepcopy(net), torch.randn(3, 1, 9, 11)
    dense = ps.densify(net, 6)
    for _ in range(2):
        pooled = F.max_pool2d(twin[:3](images), 2, stride=1)
        by_hand = F.conv2d(pooled, twin[5].weight.view(2, 4, 2, 2), twin[5].bias, dilation=2)
        torch.testing.assert_close(dense(images), by_hand)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_dropout_acts_only_in_train_mode():
    dense, ones = ps.densify(nn.Sequential(nn.Dropout(0.5), nn.Flatten()), 1), torch.ones(1, 1, 30, 30)
    assert dense.train()(ones).unique().tolist() == [0, 2]
    assert dense.eval()(ones).equal(ones)


def test_capture_leaves_the_network_and_the_random_state_alone():
    net = small_net().train()
    net[2].eval()
    state, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    ps.densify(net, 6)
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    assert [layer.training for layer in net] == [True, True, False, True, True, True]
    assert torch.get_rng_state().equal(random_state)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in net.modules())


def test_a_network_of_dense_layers_learns_its_channels_from_the_input():
    assert_same_values_and_gradients(nn.Sequential(nn.Flatten(), nn.Linear(24, 3)), 2, (3, 4), (2, 2))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.Conv2d(4, 4, 3, padding=1), "pads inside"),
        (nn.Conv2d(4, 4, 2, padding="same"), "pads inside"),
        (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), "pads inside"),
        (nn.MaxPool2d(3, 2, 1), "pads inside"),
        (nn.AvgPool2d(2, ceil_mode=True), "ceil_mode"),
        (nn.AdaptiveAvgPool2d(5), "windows that differ"),
        (nn.InstanceNorm2d(4), "own statistics"),
        (nn.GroupNorm(2, 4), "own statistics"),
        (nn.LayerNorm([4, 7, 7]), "own statistics"),
        (nn.BatchNorm2d(4, track_running_stats=False), "batch's statistics"),
        (nn.Upsample(scale_factor=2), "upsamples"),
        (nn.ConvTranspose2d(4, 4, 2, 2), "upsamples"),
        (nn.Softmax(3), "other than the channels"),
        (nn.Softmax(0), "other than the channels"),
        (nn.Conv2d(4, 4, 8), "does not run on 1-channel patches of 9x9"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_an_unshareable_layer_is_named_with_the_reason(layer, reason):
    with pytest.raises(ps.Error, match=rf"layer '1.0' \({type(layer).__name__}\).*{reason}"):
        ps.densify(nn.Sequential(nn.Conv2d(1, 4, 3), nn.Sequential(layer), nn.Flatten()), 9)


def _writes_through_a_view(m, x):
    y = m.a(x)
    y[:, :2].mul_(3)
    return y


def _assigns(m, x):
    y = m.a(x)
    y[:, 0] = 0
    return y


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda m, x: m.a(x) if x.sum() > 0 else -m.a(x), "reads its input's values"),
        (lambda m, x: m.a(x - x.mean((2, 3), keepdim=True)), "summary of the whole patch"),
        (lambda m, x: m.a(x) - m.a(x).mean(0), "mixes the patches"),
        (lambda m, x: m.a(x.flip(0)), "mixes the patches"),
        (lambda m, x: m.a(x.flip(2)), "flipped"),
        (lambda m, x: m.a(x * torch.rand(8, 9)), "different constant at each place"),
        (lambda m, x: F.dropout(m.a(x)), "even in eval mode"),
        (lambda m, x: m.a(x)[..., :3, :3] + F.max_pool2d(m.a(x), 2), "different strides"),
        (lambda m, x: m.a(x).cumsum(2), "calls cumsum"),
        (lambda m, x: (m.a(x), x), "returns a tuple"),
        (_writes_through_a_view, "in place through a view"),
        (_assigns, "calls setitem"),
    ],
)
def test_an_unshareable_forward_is_refused(forward, reason):
    with pytest.raises(ps.Error, match=f"(Forward|layer 'a').*{reason}"):
        ps.densify(Forward(forward), FORWARD_PATCH)


@pytest.mark.parametrize(
    ("patch", "shape", "message"),
    [
        (0, (1, 1, 8, 8), "patch=0"),
        (10**6, (1, 1, 8, 8), "past the limit"),
        (2, (1, 1, 8, 8), "does not run on 1-channel patches of 2x2"),
        ((6, 6, 6), (1, 1, 8, 8), "3 sizes"),
        (6, (1, 1, 8, 5), "smaller than the 6x6 patch"),
        (6, (1, 3, 8, 8), "3-channel"),
        (6, (8, 8), "shape"),
    ],
)
def test_bad_arguments(patch, shape, message):
    with pytest.raises(ps.Error, match=message):
        ps.densify(small_net(), patch)(torch.zeros(shape))


def test_it_runs_under_torch_compile():
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    dense, images = ps.densify(net, 6), torch.rand(1, 1, 13, 11)
    results = (run(images).square().sum() for run in (torch.compile(dense, backend="aot_eager"), dense))
    torch.testing.assert_close(*(torch.autograd.grad(result, [*net.parameters()]) for result in results))
