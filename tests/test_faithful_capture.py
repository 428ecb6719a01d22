"""A captured network does what its own forward does, or is declined: in-place changes, gradients and later changes."""

import copy
import functools
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_exact, each_patch, each_pixel, noise, whole_image
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import patchsweep as ps
from patchsweep.errors import Notice

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("error")]
PATCH = (5, 5)


class Net(nn.Module):
    """Two convolutions, with any function of (module, input, first map) between them."""

    def __init__(self, between):
        super().__init__()
        self.trunk, self.head, self.between = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 3), between
        self.register_buffer("level", torch.ones(()))
        self.factor = 2.0

    def forward(self, x):
        return self.head(self.between(self, x, self.trunk(x)))


def changing(change):
    def between(m, x, y):
        change(x, y)
        return y + x[:, :1, 1:-1, 1:-1]

    return Net(between)


def _into_a_constant(m, x, y):
    buffer = torch.zeros(1, 4, 1, 1, dtype=y.dtype).expand(y.shape).clone()
    buffer[:, :2].copy_(y[:, :2].clamp(min=10) - 10)
    return y + buffer[:1, :, :1, :1]


def _changes_a_used_constant(m, x, y):
    limit = torch.full((1,), 50.0)
    y = torch.minimum(y, limit)
    limit *= 2
    return y


def _masks_a_copy_of_its_weights(m, x, y):
    weight = m.trunk.weight.clone()
    weight[:, :, 1] = 0
    return F.conv2d(x, weight)


# None of the limits shows on noise from 0 to 1.
CHANGES = {
    "slice": lambda x, y: y[:, 1].clamp_(-10, 10),
    "flat view": lambda x, y: y.flatten(1).clamp_(-10, 10),
    "data": lambda x, y: y.data.clamp_(-10, 10),
    "slice of data": lambda x, y: y.data[:, :2].clamp_(-10, 10),
    "assigned data": lambda x, y: setattr(y, "data", y.data.clamp(-10, 10)),
    "detach": lambda x, y: y.detach().clamp_(-10, 10),
    "numpy": lambda x, y: np.clip(y.detach().numpy(), -10, 10, y.detach().numpy()),
    "dlpack": lambda x, y: np.from_dlpack(y.detach()).clip(-10, 10, np.from_dlpack(y.detach())),
    "out": lambda x, y: torch.clamp(y[:, :1], -10, 10, out=y[:, :1]),
    "masked assignment": lambda x, y: y.__setitem__(y > 10, 10),
    "assignment to a view": lambda x, y: y[:, 0].__setitem__(..., y[:, 0].clamp(-10, 10)),
    "foreach": lambda x, y: torch._foreach_clamp_max_([y], 10),
    "input": lambda x, y: x.clamp_(-10, 10),
    "view of the input": lambda x, y: x[:, 0].clamp_(-10, 10),
}
IN_PLACE = {name: functools.partial(changing, change) for name, change in CHANGES.items()} | {
    each.__name__: functools.partial(Net, each) for each in (_into_a_constant, _changes_a_used_constant)
}
ALWAYS_TILED = ("data", "assigned data", "detach", "input")


@pytest.mark.parametrize("name", [name for name in IN_PLACE if name != "_into_a_constant"])
def test_a_patch_networks_change_in_place_is_kept(name):
    net, image = IN_PLACE[name](), 100 * noise(3, 7, 9)
    assert_exact(ps.Sweeper(net, PATCH)(image), each_pixel(net, image, PATCH))


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_image_networks_change_in_place_is_kept_or_named(name):
    net, image = IN_PLACE[name](), 100 * noise(3, 11, 13)
    if name in ALWAYS_TILED:
        assert_exact(ps.Sweeper(net, tile=4)(image), whole_image(net, image))
    else:
        with pytest.raises(ps.Error, match=r"in place|reads its input's values|calls (setitem|gt|foreach)"):
            ps.Sweeper(net)(image)


def test_weights_that_are_changed_through_a_view_are_swept_as_changed():
    net, image = Net(_masks_a_copy_of_its_weights), noise(3, 11, 13)
    assert_exact(ps.Sweeper(net)(image), whole_image(net, image))


class Pad(nn.Module):
    def __init__(self, sides, mode):
        super().__init__()
        self.sides, self.mode = sides, mode

    def forward(self, x):
        return F.pad(x, self.sides, self.mode)


@pytest.mark.parametrize("mode", ["circular", "reflect", "replicate", "constant"])
@given(st.lists(st.integers(-3, 3), min_size=4, max_size=4))
def test_padding_with_a_crop(mode, sides):
    net, image = Pad(sides, mode), np.arange(77, dtype="f4").reshape(1, 7, 11)
    np.testing.assert_array_equal(ps.Sweeper(net, tile=4)(image), whole_image(net, image))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient.clamp(-0.01, 0.01))


class Signs(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.sign())
    backward = staticmethod(lambda ctx, gradient: gradient)


def _without_gradients(m, x, y):
    with torch.no_grad():
        frozen, gain = m.trunk(x).relu(), m.trunk.weight.norm()
    return frozen + y * gain


def _clamps_without_gradients(m, x, y):
    with torch.no_grad():
        y.clamp_(-0.2, 0.2)
    return y


def _hooks_a_tensor(m, x, y):
    if y.requires_grad:
        y.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return y


def _masks_its_weights(m, x, y):
    m.head.weight.data *= torch.eye(3)
    return y


def hooked(register):
    net = Net(lambda m, x, y: y.tanh())
    register(net)
    return net


SHARED = {
    "no_grad": lambda: Net(_without_gradients),
    "detach": lambda: Net(lambda m, x, y: y + (y.tanh() - y).detach()),
    "data": lambda: Net(lambda m, x, y: y * y.data),
    "function of weights": lambda: Net(lambda m, x, y: F.conv2d(x, Signs.apply(m.trunk.weight)) + y),
    "masked weights": lambda: Net(_masks_its_weights),
    "forward hook": lambda: hooked(lambda net: net.trunk.register_forward_hook(lambda _, __, y: 3 * y)),
    "forward pre-hook": lambda: hooked(lambda net: net.head.register_forward_pre_hook(lambda _, y: y[0].relu())),
    "parameter hook": lambda: hooked(lambda net: net.trunk.weight.register_hook(lambda g: g.clamp(-1, 1))),
    "pruning": lambda: hooked(lambda net: prune.l1_unstructured(net.trunk, "weight", 0.5)),
}
UNSHARED = {
    "gradient reversal": lambda: Net(lambda m, x, y: Reversed.apply(y)),
    "clipping": lambda: Net(lambda m, x, y: Clipped.apply(y)),
    "in place under no_grad": lambda: Net(_clamps_without_gradients),
    "in place through data": lambda: changing(lambda x, y: y.data.clamp_(-0.2, 0.2)),
    "tensor hook": lambda: Net(_hooks_a_tensor),
    "backward hook": lambda: hooked(lambda net: net.head.register_full_backward_hook(lambda _, g, __: (-g[0],))),
    "backward pre-hook": lambda: hooked(lambda net: net.head.register_full_backward_pre_hook(lambda _, g: (2 * g[0],))),
}


def assert_same_gradients(net, dense):
    images = torch.randn(2, 3, 7, 8, dtype=torch.float64, requires_grad=True)
    actual, expected = dense(images), each_patch(net, images, PATCH)
    torch.testing.assert_close(actual, expected)
    weights, inputs = torch.randn_like(expected), [images, *net.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, weights, allow_unused=True) for y in (actual, expected))
    )


@pytest.mark.parametrize("name", SHARED)
def test_densify_gives_the_patches_gradients_with_shared_work(name):
    net = SHARED[name]().double().eval()
    dense = ps.densify(net, PATCH)
    for _ in range(2):
        with torch.no_grad():
            for parameter in net.parameters():
                parameter += torch.randn_like(parameter)
        assert_same_gradients(net, dense)


@pytest.mark.parametrize("name", UNSHARED)
def test_densify_takes_other_gradients_from_the_networks_own_forward(name):
    net, images = UNSHARED[name]().double().eval(), torch.randn(1, 3, 7, 8).double()
    dense = ps.densify(net, PATCH)
    with pytest.warns(Notice, match="runs each patch on its own"):
        assert_same_gradients(net, dense)
    with torch.no_grad():  # with no notice
        torch.testing.assert_close(dense(images), each_patch(net, images, PATCH))
    with pytest.raises(ps.Error, match="separate patches would need"):
        dense(torch.empty(1, 3, 1, 1).double().expand(1, 3, 9000, 9000))


def test_a_hook_that_keeps_a_map_gets_the_real_patches():
    net, images, kept = stock().eval(), torch.randn(1, 3, 6, 6).double(), []
    dense = ps.densify(net, PATCH)
    net[0].register_forward_hook(lambda _, __, y: kept.append(y))
    with pytest.warns(Notice, match="keeps a value"):
        dense(images)
    torch.testing.assert_close(kept[-1][3], F.conv2d(images[0, :, 1:, 1:], net[0].weight, net[0].bias))


def stock():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.LeakyReLU(), nn.Conv2d(4, 2, 3, bias=False)).double()


SCHEDULE = {"factor": 1.0}
LATER_CHANGES = {
    "layer": (stock, lambda net: net.__setitem__(1, nn.Tanh())),
    "added layer": (stock, lambda net: net.append(nn.Conv2d(2, 5, 1).double())),
    "wider layer": (stock, lambda net: net.__setitem__(2, nn.Conv2d(4, 7, 3).double())),
    "attribute": (stock, lambda net: setattr(net[1], "negative_slope", 0.5)),
    "bias": (stock, lambda net: setattr(net[2], "bias", nn.Parameter(torch.ones(2).double()))),
    "forward": (stock, lambda net: setattr(net[1], "forward", torch.sin)),
    "hook": (stock, lambda net: net[0].register_forward_hook(lambda _, __, y: -y)),
    "parametrization": (stock, lambda net: parametrizations.spectral_norm(net[0]).eval()),
    "own attribute": (lambda: Net(lambda m, x, y: y * m.factor), lambda net: setattr(net, "factor", 3.0)),
    "buffer's value": (lambda: Net(lambda m, x, y: y * float(m.level)), lambda net: net.level.fill_(3)),
    "global": (lambda: Net(lambda m, x, y: y * SCHEDULE["factor"]), lambda _: SCHEDULE.update(factor=np.random.rand())),
}


@pytest.mark.parametrize("name", LATER_CHANGES)
def test_densify_follows_a_later_change(name):
    make, change = LATER_CHANGES[name]
    net = make().double().eval()
    dense = ps.densify(net, PATCH)
    assert_same_gradients(net, dense)
    change(net)
    assert_same_gradients(net, dense)


@pytest.mark.parametrize("name", ["layer", "own attribute"])
def test_densify_follows_a_later_change_under_transforms(name):
    make, change = LATER_CHANGES[name]
    net, images = make().double().eval(), torch.randn(1, 3, 7, 8).double()
    dense = ps.densify(net, PATCH)
    change(net)
    expected = each_patch(net, images, PATCH)
    parameters = {name: value.detach() for name, value in dense.named_parameters()}
    gradients = torch.func.grad(lambda own: torch.func.functional_call(dense, own, images).sum())(parameters)
    torch.testing.assert_close(tuple(gradients.values()), torch.autograd.grad(expected.sum(), [*net.parameters()]))
    torch.testing.assert_close(torch.export.export(dense, (images,)).module()(images), expected)


@pytest.mark.parametrize("name", ["layer", "own attribute"])
def test_densify_follows_a_later_change_when_it_is_traced(name, torchscript):
    make, change = LATER_CHANGES[name]
    net, images = make().double().eval(), torch.randn(1, 3, 7, 8).double()
    dense = ps.densify(net, PATCH)
    change(net)
    torch.testing.assert_close(torchscript.trace(dense, images)(images), each_patch(net, images, PATCH))


def test_densify_runs_the_code_of_train_mode():
    net = Net(lambda m, x, y: 2 * y if m.training else y.relu()).double()
    dense = ps.densify(net, PATCH)
    for mode in (True, False, True):
        assert_same_gradients(net, dense.train(mode))


def test_an_own_forward_trains_its_norms_and_dropout_on_the_dense_maps():
    net = Net(lambda m, x, y: F.rrelu(m.drop(m.norm(y)) + y, training=m.training))
    net.norm, net.drop = nn.BatchNorm2d(4, momentum=None), nn.Dropout(0.3)
    twin, dense, results = copy.deepcopy(net), ps.densify(net, PATCH), []
    for run in (dense, twin):
        torch.manual_seed(1)
        results.append([run(torch.randn(2, 3, 7, 8)) for _ in range(2)])
    torch.testing.assert_close(*results)
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


def test_a_running_statistic_of_the_networks_own_never_sees_the_example():
    def between(m, x, y):
        if m.training:
            m.level.add_(y.detach().mean())
        return y

    net, images = Net(between), torch.randn(1, 3, 7, 8)
    twin = copy.deepcopy(net)
    with pytest.warns(Notice, match="keeps a value"):
        ps.densify(net, PATCH)(images)
    each_patch(twin, images, PATCH)
    torch.testing.assert_close(net.level, twin.level)


def _dense_layers():
    return nn.Sequential(nn.Flatten(), nn.Linear(75, 2))


@pytest.mark.parametrize("make", [_dense_layers, lambda: Net(lambda m, x, y: y.cumsum(2)), stock])
def test_a_sweeper_keeps_the_network_of_its_making(make):
    net, image = make(), noise(3, 6, 7)
    expected = each_pixel(net, image, PATCH)
    net.lock = threading.Lock()  # which can't be copied
    sweeper = ps.Sweeper(net, PATCH)
    for parameter in net.parameters():
        nn.init.ones_(parameter)
    assert_exact(sweeper(image), expected)


def test_a_sweeper_leaves_a_network_that_changes_itself_alone():
    net = Net(_masks_its_weights)
    before = copy.deepcopy(net.state_dict())
    ps.Sweeper(net, PATCH)(noise(3, 6, 7))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_the_librarys_own_pool_shares_its_work_with_gradients_on():
    class Pooled(nn.Sequential):
        """Code of its own, so that each call captures it."""

    first, last = nn.Conv3d(1, 2, 2), nn.Conv3d(2, 2, 1)
    volume = torch.rand(1, 1, 5, 4, 6, generator=torch.Generator().manual_seed(0))
    ours, theirs = (
        torch.autograd.grad(ps.densify(Pooled(first, pool(2), last), 3)(volume).square().sum(), first.weight)
        for pool in (ps.MaxPool3d, nn.MaxPool3d)
    )
    torch.testing.assert_close(ours, theirs)
