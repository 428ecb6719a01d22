"""Patch-by-patch evaluation in float64, and networks to hold against it. Nothing here uses patchsweep."""

import copy
import math

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

TOLERANCE = 1e-4


def each_patch(net, images, patch):
    """(N, C, *S) -> (N, F, *(S - patch + 1)), differentiably."""
    rank = len(patch)
    for axis, size in enumerate(patch):
        images = images.unfold(axis + 2, size, 1)
    patches = images.movedim(1, rank + 1)
    grid = patches.shape[: rank + 1]
    rows = [net(part.clone()).reshape(len(part), -1) for part in patches.flatten(0, rank).split(256)]
    return torch.cat(rows).reshape(*grid, -1).movedim(-1, 1)


@torch.no_grad()
def each_pixel(net, image, patch, border="reflect"):
    padded = np.pad(image.astype(np.float64), [(0, 0), *((p // 2, p - 1 - p // 2) for p in patch)], border)
    return each_patch(copy.deepcopy(net).double().eval(), torch.from_numpy(padded)[None], patch)[0].numpy()


def assert_exact(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE * np.nanmax(abs(expected), initial=0))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@torch.no_grad()
def enliven(net):
    """Weights that keep the signal alive, since PyTorch's own leave a deep network's output to its last bias."""
    for module in net.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear):
            nn.init.kaiming_normal_(module.weight)
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(std=0.3)
            module.running_var.uniform_(0.5, 2)
            if module.affine:
                module.weight.normal_()
                module.bias.normal_(std=0.3)
    return net.eval()


def two_pools(channels=3):
    layers = [nn.Conv2d(channels, 20, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(20, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return enliven(nn.Sequential(*layers, nn.Conv2d(32, 5, 2), nn.Flatten())), (14, 14)


ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid, nn.Softplus, nn.Softsign, nn.LogSigmoid),
    *(nn.Tanhshrink, nn.Softshrink, nn.Identity, nn.Dropout, nn.AlphaDropout),
    lambda: nn.ReLU(inplace=True),
    lambda: nn.GELU("tanh"),
    lambda: nn.CELU(0.4),
    lambda: nn.Softplus(2),
    lambda: nn.Threshold(0.0, 0.0),
]


@st.composite
def networks(draw, ranks=(1, 2, 2, 2, 3)):
    """(net, channels, patch) for a random stack of convolutions, poolings and dense layers."""
    rank = draw(st.sampled_from(ranks))
    torch.manual_seed(draw(st.integers(0, 99)))

    def sizes(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(rank))

    def layer(name):
        return getattr(nn, f"{name}{rank}d")

    widths = st.sampled_from([1, 2, 3, 6, 16, 18, 36, 52, 84][: 7 if rank == 3 else 9])
    first = channels = draw(widths)
    layers, windows, ones = [], [], (1,) * rank
    for _ in range(draw(st.integers(1, 2 if rank == 3 else 3))):
        kernel = sizes(3, 1, 2) if rank == 3 else sizes(3, 1, 2, 4, 5, 7)
        stride, dilation = sizes(1, 1, 1, 1, 2), sizes(1, 1, 1, 1, 2)
        width = draw(widths)
        groups = draw(st.sampled_from([1, 1, 1, math.gcd(channels, width), math.gcd(channels, 2), channels]))
        width = width if width % groups == 0 else channels
        layers.append(layer("Conv")(channels, width, kernel, stride, 0, dilation, groups, bias=draw(st.booleans())))
        windows.append((kernel, stride, dilation))
        channels = width
        for kind in draw(st.permutations(["norm", "activation", "pool"]))[: draw(st.integers(0, 3))]:
            if kind == "norm":
                layers.append(layer("BatchNorm")(channels, affine=draw(st.booleans())))
            elif kind == "activation":
                layers.append(draw(st.sampled_from(ACTIVATIONS))())
            else:
                windows.append((sizes(2, 1, 3), sizes(2, 1) if len(windows) < 3 else ones, ones))
                layers.append(layer(draw(st.sampled_from(["MaxPool", "AvgPool"])))(*windows[-1][:2]))
    last = patch = sizes(1, 2)
    for window in reversed(windows):  # a remainder below the stride leaves pixels that no output reads
        patch = tuple(
            (size - 1) * stride + (kernel - 1) * dilation + 1 + draw(st.integers(0, stride - 1))
            for size, kernel, stride, dilation in zip(patch, *window, strict=True)
        )
    layers.append(nn.Flatten())
    if draw(st.booleans()):
        layers += [nn.Linear(channels * math.prod(last), 20), nn.BatchNorm1d(20), nn.ReLU(), nn.Linear(20, 3)]
        layers += draw(st.sampled_from([[], [nn.Softmax(1)], [nn.LogSoftmax(-1)]]))
    return enliven(nn.Sequential(*layers)), first, patch


class Forward(nn.Module):
    """A few layers and any forward function over them."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.c = nn.Conv2d(2, 6, 3), nn.Conv2d(6, 6, 3), nn.Conv2d(12, 4, 2)
        self.fc, self.wide = nn.Linear(6, 5), nn.Linear(6 * 6 * 7, 3)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(2, 6, 3))
        self.gain = nn.Parameter(torch.randn(6))
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def _residual_in_place(m, x):
    y = m.a(x).relu_()
    z = m.b(y)
    z += y[:, :, 1:-1, 1:-1]
    z *= 2
    return z


def _branches_on_shape(m, x):
    x = m.a(x)
    while x.shape[-1] > 3:
        x = torch.tanh(m.b(x))
    return x.view(x.size(0), -1)


FORWARD_PATCH = (8, 9)
FORWARDS = {
    "functional": lambda m, x: m.wide(F.dropout(F.relu(m.a(x)), 0.3, m.training).view(-1, 252)).softmax(dim=1),
    "residual in place": _residual_in_place,
    "branches on shape": _branches_on_shape,
    "concatenation": lambda m, x: m.c(torch.cat([m.b(y := m.a(x)), y[..., 2:, :-2]], dim=1)),
    "global mean": lambda m, x: m.fc(m.a(x).relu().mean((2, 3))),
    "mean twice": lambda m, x: m.fc(m.a(x).relu().mean(-1).mean(-1)),
    "flattened maximum": lambda m, x: m.fc(m.a(x).flatten(2).max(-1)[0]),
    "adaptive pooling": lambda m, x: F.adaptive_max_pool2d(F.adaptive_avg_pool2d(m.a(x), (3, 2)), 1).squeeze(),
    "centre pixel": lambda m, x: m.fc(m.a(x)[:, :, 3, 3]),
    "strided slice": lambda m, x: m.b(m.a(x)[:, :, ::2, 1::2]),
    "crop after pooling": lambda m, x: F.max_pool2d(m.a(x), 2)[..., 1:, 2:],
    "channels last": lambda m, x: m.wide(m.a(x).permute(0, 2, 3, 1).reshape(len(x), -1)),
    "linear on each pixel": lambda m, x: m.fc(F.layer_norm(m.a(x).permute(0, 2, 3, 1), [6], m.gain, m.gain)),
    "gate": lambda m, x: (halves := m.a(x).chunk(2, 1))[0] * halves[1].sigmoid(),
    "gated linear unit": lambda m, x: F.glu(m.a(x), 1),
    "constants": lambda m, x: 1 - m.a((x - 0.5) / 4) * m.gain.exp().view(1, -1, 1, 1) + 2 / (3 + x[:, :1, 2:, 2:] ** 2),
    "weight norm": lambda m, x: F.normalize(m.normed(x).flatten(1)),
    "channel mean": lambda m, x: torch.maximum(m.a(x).mean(1, keepdim=True), x[:, :, 1:-1, 2:].clamp(min=0)),
    "matrix product": lambda m, x: m.a(x).amax((-1, -2)) @ m.fc.weight.T + m.fc.bias,
    "local response": lambda m, x: F.local_response_norm(m.a(x), 3, alpha=0.5),
    "pool then activate": lambda m, x: m.b(F.prelu(F.max_pool2d(m.a(x), 2).relu() - 0.5, m.gain)),
    "first channel only": lambda m, x: m.a(x[:, :1].repeat(1, 2, 1, 1).float().to(x.dtype)).contiguous()[:, 0, 0, 0],
}


def box_averaged(image, scale):
    size = [-(-n // scale) for n in image.shape[1:]]
    small = np.empty((len(image), *size))
    for place in np.ndindex(*size):
        box = image[(..., *(slice(i * scale, (i + 1) * scale) for i in place))]
        small[(..., *place)] = box.reshape(len(image), -1).mean(1, dtype=np.float64)
    return small


def each_scale(image, scales, features_of):
    """`features_of(small image, number of the scale)`, taken at c // scale and joined."""
    parts = []
    for number, scale in enumerate(scales):
        places = np.ix_(*(np.arange(n) // scale for n in image.shape[1:]))
        parts.append(features_of(box_averaged(image, scale), number)[(slice(None), *places)])
    return np.concatenate(parts)


def yuv(rgb):
    r, g, b = rgb
    return np.array(
        [
            0.299 * r + 0.587 * g + 0.114 * b,
            -0.14713 * r - 0.28886 * g + 0.436 * b,
            0.615 * r - 0.51499 * g - 0.10001 * b,
        ]
    )


@torch.no_grad()
def whole_image(net, image):
    return copy.deepcopy(net).double().eval()(torch.tensor(image, dtype=torch.float64)[None])[0].numpy()
