"""Time PatchFeed beside a PyTorch DataLoader that crops, flips and transposes one padded patch at a time.

python benchmarks/feed.py
"""

import time

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import patchsweep as ps

BATCH = 64


class Patches(Dataset):
    def __init__(self, image: np.ndarray, scribbles: np.ndarray, patch: int) -> None:
        self.padded = np.pad(image, [(0, 0), (patch, patch), (patch, patch)], "reflect")
        self.places, self.scribbles, self.patch = np.argwhere(scribbles), scribbles, patch

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, item: int) -> tuple[np.ndarray, int]:
        y, x = self.places[item] + self.patch - self.patch // 2
        patch = self.padded[:, y : y + self.patch, x : x + self.patch]
        patch = patch[:, :: 1 - 2 * (item & 1), :: 1 - (item & 2)]
        patch = patch.swapaxes(1, 2) if item & 4 else patch
        return np.ascontiguousarray(patch, np.float32), int(self.scribbles[tuple(self.places[item])])


def patches_per_second(batches) -> float:
    rates = []
    for _ in range(4):  # the first epoch warms up
        began = time.perf_counter()
        count = sum(len(patches) for patches, _ in batches)
        rates.append(count / (time.perf_counter() - began))
    return float(np.median(rates[1:]))


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    for channels, patch in ((1, 24), (3, 46), (3, 100)):
        image = rng.integers(0, 256, (channels, 2000, 2000), np.uint8)
        scribbles = rng.integers(1, 4, (2000, 2000)) * (rng.random((2000, 2000)) < 0.01)
        dataset = Patches(image, scribbles, patch)
        loaders = [DataLoader(dataset, BATCH, shuffle=True, num_workers=n) for n in (0, torch.get_num_threads())]
        peer = max(map(patches_per_second, loaders))
        ours = patches_per_second(ps.PatchFeed(image, scribbles, patch=patch, batch_size=BATCH))
        print(f"{channels}x{patch}x{patch}: PatchFeed {ours:,.0f}/s, DataLoader {peer:,.0f}/s, {ours / peer:.1f}x")
