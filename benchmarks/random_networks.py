"""Time Sweeper on random networks with odd channel counts, beside the hand-dilated ones.

python benchmarks/random_networks.py [--count 30] [--seed 0]
"""

import argparse
import math
import random
import statistics

import torch
from sweep import compare
from torch import nn

MOST_WORK = 6e10  # multiply-adds for one image, so that the peers take seconds at the most


def draw(rng: random.Random) -> tuple[nn.Module, int, tuple[int, ...], tuple[int, ...]]:
    """A network, its channels and patch, and an image size. One in five is 3D."""
    rank = rng.choice([2, 2, 2, 2, 3])
    conv, norm, pool = (getattr(nn, f"{name}{rank}d") for name in ("Conv", "BatchNorm", "MaxPool"))
    channels = width = rng.choice([1, 1, 3, 3, 5])
    layers, patch, step = [], 1, 1
    for _ in range(rng.randint(2, 6 - rank + 1)):
        kernel = rng.choice([2, 3, 3, 3, 4, 5, 5, 7] if rank == 2 else [2, 3, 3, 3, 5])
        layers.append(conv(width, width := 2 * round(2 ** rng.uniform(2, 8 - rank)) + 1, kernel))
        layers += [norm(width)] * (rng.random() < 0.3) + [rng.choice([nn.ReLU, nn.ReLU, nn.LeakyReLU, nn.Tanh])()]
        patch += (kernel - 1) * step
        if step < 32 >> rank and rng.random() < 0.6:
            layers.append(pool(window := rng.choice([2, 2, 2, 3])))
            patch, step = patch + (window - 1) * step, step * window
    last = rng.randint(1, 3)
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * last**rank, rng.choice([2, 3, 7, 21])))
    patch += (last - 1) * step
    most = (MOST_WORK / sum(each.numel() for each in net.parameters())) ** (1 / rank) - patch
    least, most = (64, min(most, 1024)) if rank == 2 else (16, min(most, 96))
    side = math.exp(rng.uniform(math.log(least), math.log(max(most, least))))
    return net, channels, (patch,) * rank, tuple(max(round(side * rng.uniform(0.7, 1.3)), least) for _ in range(rank))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    given, ratios = parser.parse_args(), []
    for number in range(given.count):
        torch.manual_seed(number)
        net, channels, patch, size = draw(random.Random(f"{given.seed} {number}"))
        speeds = compare(net, channels, patch, size, pause=0.05).speeds
        own, dilated = speeds["patchsweep"], speeds["PyTorch, dilated"]
        ratios.append((own / max(dilated, speeds["ONNX Runtime"]), own / dilated))
        shapes = " ".join(f"{each.out_channels}@{each.kernel_size[0]}" for each in net if hasattr(each, "out_channels"))
        print(
            f"{number:2} {ratios[-1][0]:6.2f}x the fastest, {ratios[-1][1]:6.2f}x PyTorch: {size}, {shapes}", flush=True
        )
    for name, column in zip(("the fastest peer", "hand-dilated PyTorch"), zip(*ratios, strict=True), strict=True):
        print(f"over {name}: geometric mean {statistics.geometric_mean(column):.2f}x, least {min(column):.2f}x")
