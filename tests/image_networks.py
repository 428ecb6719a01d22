"""Image-to-image networks, written the ways that people write them."""

import torch
from hypothesis import strategies as st
from reference import enliven
from torch import nn
from torch.nn import functional as F

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


class Level(nn.Module):
    """Goes down, runs `inner`, comes up, matches the skip's size in one of three ways, and joins it."""

    def __init__(self, first, down, inner, up, match, join, last):
        super().__init__()
        self.first, self.down, self.inner, self.up, self.last = first, down, inner, up, last
        self.match, self.join = match, join

    def forward(self, x):
        skip = self.first(x)
        x = self.up(self.inner(self.down(skip)))
        extra = [wanted - size for wanted, size in zip(skip.shape[2:], x.shape[2:], strict=True)]
        if self.match in ("constant", "replicate"):
            x = F.pad(x, [amount for n in extra[::-1] for amount in (n // 2, n - n // 2)], self.match)
        else:
            x = F.interpolate(x, skip.shape[2:], mode=self.match)
        return self.last(torch.cat([skip, x], 1) if self.join == "cat" else getattr(torch, self.join)(skip, x))


@st.composite
def unets(draw):
    """(net, channels, rank, smallest side)."""
    rank = draw(st.sampled_from([2, 2, 2, 1, 3]))
    torch.manual_seed(draw(st.integers(0, 99)))

    def layer(name, *arguments, **options):
        return getattr(nn, f"{name}{rank}d")(*arguments, **options)

    def pick(*choices):
        return draw(st.sampled_from(choices))

    def block(inputs, outputs):
        kernel, dilation = pick(3, 3, 3, 1, 2, 5 if rank < 3 else 3), pick(1, 1, 1, 2)
        mode = pick("zeros", "zeros", "zeros", "replicate", "reflect", "circular")
        conv = layer("Conv", inputs, outputs, kernel, padding="same", dilation=dilation, padding_mode=mode)
        return nn.Sequential(
            conv, layer("BatchNorm", outputs), pick(nn.ReLU(inplace=True), nn.LeakyReLU(0.1), nn.Tanh())
        )

    def level(inputs, depth):
        width = pick(16, 32, 5, 20)
        down = pick(
            layer("MaxPool", 2),
            layer("MaxPool", 3, 2, 1),
            layer("MaxPool", 2, ceil_mode=True),
            layer("MaxPool", 2, 2, 1, dilation=2),
            layer("AvgPool", 2),
            layer("AvgPool", 3, 2, 1, count_include_pad=pick(False, True), ceil_mode=pick(False, True)),
            layer("Conv", width, width, 3, 2, 1, groups=pick(1, width)),
            layer("Conv", width, width, 1, 2),
            layer("Conv", width, width, 5 if rank < 3 else 2, 2, 2),
        )
        inner, deep = level(width, depth - 1) if depth else (block(width, 32), 32)
        resize = pick(("nearest", None), ("nearest-exact", None), (LINEAR[rank], False), (LINEAR[rank], True))
        resize = ("bicubic", resize[1]) if rank == 2 and resize[1] is not None and pick(False, False, True) else resize
        up = pick(
            layer("ConvTranspose", deep, width, 2, 2),
            layer("ConvTranspose", deep, width, 4, 2, 1),
            layer("ConvTranspose", deep, width, 3, 2, 1, 1),
            nn.Sequential(
                nn.Upsample(None, pick(2, 2, 1.7), *resize), layer("Conv", deep, width, pick(1, 3), padding="same")
            ),
        )
        match, join = (
            pick("constant", "replicate", "nearest", LINEAR[rank]),
            pick("cat", "cat", "add", "mul", "maximum"),
        )
        last = block(width * (1 + (join == "cat")), width)
        return Level(block(inputs, width), down, inner, up, match, join, last), width

    channels, depth = pick(1, 3, 16), pick(0, 1) if rank < 3 else 0
    body, width = level(channels, depth)
    return enliven(nn.Sequential(body, layer("Conv", width, pick(1, 2, 17), 1))), channels, rank, 12 << depth


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        self.body = nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


def residual_trunk():
    stem = nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return enliven(nn.Sequential(*stem, Residual(16, 16, 1), Residual(16, 24, 2), Residual(24, 48, 2)))


class Any(nn.Module):
    """A few layers and any forward function over them."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(16, 16, 3)
        self.fc, self.gain = nn.Linear(16, 16), nn.Parameter(torch.randn(16))
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def _centre_crop(m, x):
    skip = m.a(x)
    y = F.interpolate(m.b(F.max_pool2d(skip, 2)), scale_factor=2)
    top, left = ((skip.shape[axis] - y.shape[axis]) // 2 for axis in (2, 3))
    return torch.cat([skip[:, :, top : top + y.shape[2], left : left + y.shape[3]], y], 1)


def _excite(m, x):
    y = m.a(x)
    return y * m.fc(y.mean((2, 3))).sigmoid().view(len(y), -1, 1, 1).expand_as(y)


IMAGE_FORWARDS = {
    "identity": lambda m, x: x,
    "unpadded": lambda m, x: m.b(m.b(m.a(x))),
    "centre crop": _centre_crop,
    "strided slice": lambda m, x: F.max_pool2d(m.a(x)[..., 1::2, ::3], 2),
    "blue first": lambda m, x: m.a(x[:, [2, 1, 0]]) + m.a(x.flip(1)) + m.a(x[:, :1].repeat(1, 3, 1, 1)),
    "constants on the device": lambda m, x: m.a(x.cpu() - torch.tensor([1.0, 2, 3], device=x.device).view(3, 1, 1)),
    "constants like the input": lambda m, x: m.a(x.to("cpu")) * m.gain.type_as(x)[:, None, None],
    "pixel shuffle": lambda m, x: F.pixel_shuffle(m.b(m.a(x)), 2),
    "pixel unshuffle": lambda m, x: F.pixel_unshuffle(m.a(x)[..., :36, :40], 2),
    "grouped transpose": lambda m, x: F.conv_transpose2d(m.a(x), m.b.weight[:, :4], None, 3, 4, 1, 4, 2),
    "wide transpose": lambda m, x: F.conv_transpose2d(m.a(x), m.b.weight, m.gain, (3, 1), (2, 0), (2, 0)),
    "two fills": lambda m, x: m.b(F.pad(F.pad(m.a(x), (2, 0, 0, 3), value=1.5), (1, 1, -2, 4))),
    "shrink": lambda m, x: F.interpolate(m.a(x), scale_factor=0.37, mode="bilinear"),
    "atrous": lambda m, x: F.conv2d(m.a(x), m.b.weight, None, (1, 2), 12, (12, 3)),
    "channels last": lambda m, x: m.fc(F.layer_norm(m.a(x).permute(0, 2, 3, 1), [16])).permute(0, 3, 1, 2),
    "gate": lambda m, x: (y := m.a(x)) * y[:, 3:4].sigmoid() - torch.minimum(*y.chunk(2, 1)).repeat(1, 2, 1, 1),
    "tiny maps": lambda m, x: F.conv2d(F.max_pool2d(m.a(x), (20, 5)), m.b.weight, None, 1, (2, 9), (2, 9)),
    "channel shuffle": lambda m, x: m.b(
        (y := m.a(x)).view(len(y), 2, 8, *y.shape[2:]).transpose(1, 2).reshape(y.shape)
    ),
    "own pixel shuffle": lambda m, x: (
        (y := m.a(x)).unflatten(1, (2, 4, 2)).permute(0, 2, 4, 3, 5, 1).reshape(len(y), 4, 74, 86)
    ),
    "padded channels": lambda m, x: F.pad(x, (1, 0, 0, 1, 4, 9), value=0.5) + F.pad(m.a(x), (0, 1, 1, 0)),
    "chained arithmetic": lambda m, x: ((y := m.a(x))[:, 3:8] - y[:, 9:10]) * y[:, 11:] / (3 + y[:, :5].abs()),
    "softmax": lambda m, x: m.a(x).softmax(1),
}
WHOLE_IMAGE_FORWARDS = {
    "instance_norm": lambda m, x: m.b(F.instance_norm(m.a(x), weight=m.gain)),
    "group_norm": lambda m, x: m.b(F.group_norm(m.a(x), 4, m.gain, m.gain)),
    "mean": _excite,
    "adaptive_max_pool2d": lambda m, x: (y := m.a(x)) - F.adaptive_max_pool2d(y, 1),
}
