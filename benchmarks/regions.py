"""Time RegionFeed's first epoch beside a torchvision DataLoader that only decodes, resizes, flips and normalises.

    python benchmarks/regions.py DATA_SET

Each turn makes a new loader and runs one epoch of it. The loaders take turns, and each one's median counts.
"""

import argparse
import time
from pathlib import Path

import torch
from PIL import Image
from timing import take_turns
from torchvision import io
from torchvision.transforms import v2

import patchsweep as ps

STEPS = v2.Resize(600, max_size=1000), v2.RandomHorizontalFlip(), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)
TRANSFORM = v2.Compose([*STEPS, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])


class Pictures(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path], with_pillow: bool) -> None:
        self.paths, self.with_pillow = paths, with_pillow

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> torch.Tensor:
        path = self.paths[number]
        return TRANSFORM(Image.open(path).convert("RGB") if self.with_pillow else io.decode_image(path, "RGB"))


def torchvision_epoch(dataset: ps.BoxDataset, with_pillow: bool) -> int:
    pictures = Pictures([item.image for item in dataset], with_pillow)
    return sum(map(len, torch.utils.data.DataLoader(pictures, 2, shuffle=True, num_workers=2, collate_fn=list)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    path, opening, feed_of = parser.parse_args().path, ps.BoxDataset.open, ps.RegionFeed
    began = time.perf_counter()
    feed = feed_of(dataset := opening(path))
    print(f"{dataset}\nopened, with the kernels loaded, in {time.perf_counter() - began:.2f} s")
    began = time.perf_counter()
    speed = sum(len(batch.images) for batch in feed) / (time.perf_counter() - began)
    print(f"the process's first epoch: {speed:.0f} images a second")
    engines = {
        "RegionFeed": lambda: sum(len(batch.images) for batch in feed_of(dataset)),
        "torchvision": lambda: torchvision_epoch(dataset, with_pillow=False),
        "torchvision on Pillow": lambda: torchvision_epoch(dataset, with_pillow=True),
    }

    def check(name: str, delivered: int) -> None:
        if delivered != len(dataset):
            raise SystemExit(f"{name} gave {delivered} images")

    seconds = take_turns(engines, 3, check)
    for name, taken in seconds.items():
        print(f"{name:24}{len(dataset) / taken:8.0f} images a second{taken / seconds['RegionFeed']:6.1f}x")
