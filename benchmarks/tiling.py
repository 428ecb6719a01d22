"""Time Sweeper on image-to-image networks, beside MONAI's sliding window and whole-image passes.

    python benchmarks/tiling.py [unet unet3d resnet18] [--size N] [--window N] [--memory SIZE] [--rounds N]

Errors are against one whole-image pass in float64, as a share of its largest value. It needs MONAI and torchvision.
"""

import argparse
import copy
import time
from typing import Any

import numpy as np
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import BasicUNet
from timing import onnx_engine, take_turns
from torch import nn
from torchvision.models import resnet18

import patchsweep as ps

# Each is (how to make it, channels, spatial axes, pixels a side, window).
NETWORKS: dict[str, tuple[Any, int, int, int, int | None]] = {
    "unet": (lambda: BasicUNet(2, 3, 2, norm="batch"), 3, 2, 1024, 256),
    "unet3d": (lambda: BasicUNet(3, 1, 2, norm="batch"), 1, 3, 112, 64),
    "resnet18": (lambda: nn.Sequential(*[*resnet18().children()][:-2]), 3, 2, 2048, None),
}


@torch.no_grad()
def compare(name: str, arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    make, channels, rank, side, window = NETWORKS[name]
    net, side = make().eval(), arguments.size or side
    image = np.random.default_rng(0).standard_normal((channels, *[side] * rank), np.float32)
    batch, layout = torch.from_numpy(image)[None], torch.channels_last if rank == 2 else torch.channels_last_3d
    expected = copy.deepcopy(net).double()(batch.double())[0].numpy()
    laid_out, laid_out_batch = copy.deepcopy(net).to(memory_format=layout), batch.contiguous(memory_format=layout)
    began = time.perf_counter()
    sweeper = ps.Sweeper(net, memory=arguments.memory)
    sweeper(image)
    first_call = time.perf_counter() - began
    engines = {
        "PyTorch, whole": lambda: laid_out(laid_out_batch)[0].numpy(),
        "ONNX Runtime, whole": onnx_engine(net, batch),
        "patchsweep": lambda: sweeper(image),
    }
    if window:
        size = min(arguments.window or window, side)
        for label, model in (("sliding window", net), ("  channels last", laid_out)):
            engines[label] = lambda model=model: sliding_window_inference(batch, size, 4, model, 0.25)[0].numpy()
    errors: dict[str, float] = {}

    def check(engine: str, result: np.ndarray) -> None:
        errors[engine] = abs(result - expected).max() / abs(expected).max()

    seconds = take_turns(engines, arguments.rounds, check)
    print(f"\n{name}, {side} a side\n{sweeper.plan(image.shape)}\nfirst call, with preparation: {first_call:.1f} s")
    for engine, taken in seconds.items():
        print(f"  {engine:20}{taken:8.3f} s   {taken / seconds['patchsweep']:5.2f}x   error {errors[engine]:.0e}")
    if not errors["patchsweep"] <= 1e-4:
        raise SystemExit("wrong values from patchsweep")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=list(NETWORKS))
    parser.add_argument("--size", type=int, help="pixels on each axis")
    parser.add_argument("--window", type=int, help="the sliding window's side")
    parser.add_argument("--memory")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    for network in given.networks:
        compare(network, given)
