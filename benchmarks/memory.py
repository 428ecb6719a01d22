"""Measure a sweep's peak memory against its budget, and its speed, at one image size and at ten times the pixels.

    python benchmarks/memory.py NETWORK SIZE BUDGET

Linux only. The peak is the process's resident memory above what it held with the network, the image and the output.
"""

import argparse
import re
import time
from pathlib import Path

import networks
import numpy as np
import torch

import patchsweep as ps


def resident(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(name: str, side: int, budget: str) -> None:
    net, channels, patch = getattr(networks, name)()
    image = np.random.default_rng(0).standard_normal((channels, *(side,) * len(patch)), np.float32)
    features = net.eval()(torch.zeros(1, channels, *patch)).numel()
    out = np.ones((features, *image.shape[1:]), np.float32)
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    began = time.perf_counter()
    sweeper = ps.Sweeper(net, patch, memory=budget)
    sweeper(image, out=out)
    speed = out[0].size / (time.perf_counter() - began)
    peak, planned = resident("VmHWM") - before, sweeper.plan(image.shape).memory
    print(f"{name} at {side}: budget {budget}, planned {planned / 1e6:.0f} MB, peak {peak / 1e6:.0f} MB", end=", ")
    print(f"{speed / 1e3:.1f} kpx/s with preparation", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network")
    parser.add_argument("size", type=int, help="pixels on each axis")
    parser.add_argument("budget")
    arguments = parser.parse_args()
    rank = len(getattr(networks, arguments.network)()[2])
    ps.Sweeper(torch.nn.Conv2d(16, 16, 3), 3)(np.ones((16, 64, 64)))  # loads Numba, whose memory is not the sweep's
    for size in (arguments.size, round(arguments.size * 10 ** (1 / rank))):
        measure(arguments.network, size, arguments.budget)
