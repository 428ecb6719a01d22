"""Time Sweeper beside patch-by-patch PyTorch and the hand-dilated network on PyTorch and ONNX Runtime.

    python benchmarks/sweep.py [NETWORK ...] [--size N] [--rounds N] [--image FILE] [--bfloat16]

Every engine gets the same float32 image and threads, and is checked against float64 patches. The engines take turns,
and each one's median counts. The peers are given the image already padded and in their own memory layout.
"""

import argparse
import copy
import functools
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import networks
import numpy as np
import torch
from timing import onnx_engine, take_turns
from torch import nn

import patchsweep as ps

SIZES = {"wide100": 256, "scene46": 768, "vgg52": 1024, "membrane95": 1024, "volume24": 96}
CHECKED_PIXELS = 48
TOLERANCE = 1e-4


def dilate_by_hand(net: nn.Sequential, channels: int, patch: tuple[int, ...]) -> nn.Module:
    """The dense network as someone would write it: strides become dilations, and dense layers convolutions."""
    layers, step, example = [], 1, torch.zeros(1, channels, *patch)
    convolution = getattr(nn, f"Conv{len(patch)}d")
    for layer in copy.deepcopy(net):
        if isinstance(layer, nn.Flatten):
            continue
        if isinstance(layer, nn.Linear):
            dense = convolution(example.shape[1], layer.out_features, example.shape[2:])
            dense.load_state_dict({"weight": layer.weight.view(dense.weight.shape), "bias": layer.bias})
            layer = dense
        example = layer(example)
        if isinstance(layer, nn.BatchNorm2d):
            layers[-1] = nn.utils.fuse_conv_bn_eval(layers[-1].eval(), layer)
            continue
        if isinstance(layer, convolution):
            layer.dilation = (step,) * len(patch)
        elif isinstance(layer, nn.MaxPool2d | nn.MaxPool3d):
            layer.dilation, layer.stride, step = step, 1, step * layer.stride
        elif isinstance(layer, nn.ReLU):
            layer.inplace = True
        layers.append(layer)
    return nn.Sequential(*layers).eval()


def make_image(channels: int, size: tuple[int, ...], path: str | None) -> np.ndarray:
    if path is None:
        return np.random.default_rng(0).standard_normal((channels, *size), np.float32)
    picture = ps.open_image(path)[...].astype(np.float32)
    indices = [np.arange(wanted) % held for wanted, held in zip((channels, *size), picture.shape, strict=True)]
    return picture[np.ix_(*indices)] / picture.max()


class Comparison(NamedTuple):
    speeds: dict[str, float]  # pixels a second
    errors: dict[str, float]
    plan: str
    first_call: float


@torch.no_grad()
def compare(
    net: nn.Module, channels: int, patch: tuple[int, ...], size: tuple[int, ...], rounds: int = 3,
    path: str | None = None, pause: float = 0.2, bfloat16: bool = False,
) -> Comparison:  # fmt: skip
    net.eval()
    image = make_image(channels, size, path)
    padded = torch.from_numpy(np.pad(image, [(0, 0), *((p // 2, (p - 1) // 2) for p in patch)], "reflect"))[None]
    places = np.random.default_rng(1).integers(0, size, (CHECKED_PIXELS, len(patch)))
    places[:2] = np.outer([0, 1], np.subtract(size, 1))
    patches = torch.cat([padded[(..., *map(slice, place, place + patch))] for place in places])
    expected = copy.deepcopy(net).double()(patches.double()).numpy()

    layout = torch.channels_last if len(patch) == 2 else torch.channels_last_3d
    dense = dilate_by_hand(net, channels, patch)
    on_onnx = onnx_engine(dense, padded)
    dense, laid_out = dense.to(memory_format=layout), padded.contiguous(memory_format=layout)
    began = time.perf_counter()
    sweeper = ps.Sweeper(net, patch, device="cpu")
    sweeper(image)
    first_call = time.perf_counter() - began
    engines: dict[str, Callable[[], np.ndarray]] = {
        "patch by patch": lambda: net(patches).numpy(),
        "PyTorch, dilated": lambda: dense(laid_out)[0].numpy(),
        "ONNX Runtime": on_onnx,
        "patchsweep": lambda: sweeper(image),
    }
    if bfloat16:
        engines["in bfloat16"] = functools.partial(ps.Sweeper(net, patch, device="cpu", precision="bfloat16"), image)
    errors = dict.fromkeys(engines, 0.0)

    def check(engine: str, result: np.ndarray) -> None:
        values = result[(slice(None), *places.T)].T if result.ndim > 2 else result
        errors[engine] = np.maximum(errors[engine], abs(values - expected).max() / abs(expected).max())

    pixels = dict.fromkeys(engines, math.prod(size)) | {"patch by patch": len(places)}
    speeds = {engine: pixels[engine] / taken for engine, taken in take_turns(engines, rounds, check, pause).items()}
    if wrong := [name for name, error in errors.items() if not error <= (0.05 if "bfloat16" in name else TOLERANCE)]:
        raise SystemExit(f"wrong values from {', '.join(wrong)}")
    return Comparison(speeds, errors, str(sweeper.plan(image.shape)), first_call)


def report(name: str, given: argparse.Namespace) -> None:
    torch.manual_seed(0)
    net, channels, patch = getattr(networks, name)()
    size = (given.size or SIZES[name],) * len(patch)
    found = compare(net, channels, patch, size, given.rounds, given.image, bfloat16=given.bfloat16)
    print(f"\n{name}\n{found.plan}\nfirst call, with preparation: {found.first_call:.1f} s")
    fastest = max(found.speeds["PyTorch, dilated"], found.speeds["ONNX Runtime"])
    for engine, speed in found.speeds.items():
        print(
            f"  {engine:18}{speed / 1e3:10.2f} kpx/s {speed / fastest:6.2f}x   error {found.errors[engine]:.0e}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=list(SIZES), help=", ".join(SIZES))
    parser.add_argument("--size", type=int, help="pixels on each axis")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--image", help="a picture to repeat over the 2D input, in place of noise")
    parser.add_argument("--bfloat16", action="store_true", help="time that precision too")
    arguments = parser.parse_args()
    for network in arguments.networks:
        report(network, arguments)
