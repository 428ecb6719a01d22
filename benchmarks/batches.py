"""Time Sweeper on patch networks that can't share their work, beside a PyTorch loop over batches of patches.

    python benchmarks/batches.py

The peer is the fastest of two batch sizes and two memory layouts. It needs torchvision.
"""

import copy
import functools
import itertools

import numpy as np
import torch
from timing import take_turns
from torch import nn
from torchvision.models import resnet18

import patchsweep as ps


def padded() -> nn.Module:
    stages = [(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for a, b in ((3, 32), (32, 64))]
    return nn.Sequential(*itertools.chain(*stages), nn.Flatten(), nn.Linear(64 * 36, 10))


def normed() -> nn.Module:
    stages = [(nn.Conv2d(a, 32, 3), nn.InstanceNorm2d(32), nn.ReLU()) for a in (3, 32)]
    return nn.Sequential(*itertools.chain(*stages), nn.Flatten(), nn.Linear(32 * 144, 4))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.layer = nn.Conv2d(3, 32, 4, 4), nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.layer(self.embed(patches).flatten(2).transpose(1, 2)).mean(1)


@torch.no_grad()
def compare(name: str, net: nn.Module, patch: int, side: int) -> None:
    image, sweeper = (
        np.random.default_rng(0).standard_normal((3, side, side), np.float32),
        ps.Sweeper(net.eval(), patch),
    )
    extended = torch.from_numpy(np.pad(image, [(0, 0), *[(patch // 2, (patch - 1) // 2)] * 2], "reflect"))
    windows = extended.unfold(1, patch, 1).unfold(2, patch, 1).permute(1, 2, 0, 3, 4)

    def loop(model: nn.Module, batch: int, layout: torch.memory_format) -> np.ndarray:
        rows = [model(part.contiguous(memory_format=layout)) for part in windows.flatten(0, 1).split(batch)]
        return torch.cat(rows).T.reshape(-1, side, side).numpy()

    def check(engine: str, result: np.ndarray) -> None:
        if not abs(result - expected).max() <= 1e-4 * abs(expected).max():
            raise SystemExit(f"wrong values from {engine}")

    expected, engines = loop(net, 128, torch.contiguous_format), {"patchsweep": lambda: sweeper(image)}
    for batch, layout in itertools.product((128, 512), (torch.contiguous_format, torch.channels_last)):
        model = copy.deepcopy(net).to(memory_format=layout)
        engines[f"{batch} {layout}"] = functools.partial(loop, model, batch, layout)
    ours, *peers = take_turns(engines, 3, check).values()
    print(f"{name:12}{side**2 / ours:10,.0f} patches a second, {min(peers) / ours:.2f}x the loop", flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    compare("padded", padded(), 24, 100)
    compare("resnet18", resnet18(), 32, 48)
    compare("normed", normed(), 16, 100)
    compare("attention", Attention(), 24, 100)
