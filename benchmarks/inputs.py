"""The generated images, labels, boxes and tensors that table.py runs on."""

import functools
import json
import struct
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from skimage import data

SIZES = {"small": (64, 64), "middle": (512, 512), "large": (2048, 3072)}


@functools.cache
def photograph(name: str) -> np.ndarray:
    """(3, y, x) uint8."""
    places = np.ix_(range(3), *(np.arange(side) % 512 for side in SIZES[name]))
    return np.ascontiguousarray(data.astronaut().transpose(2, 0, 1)[places])


def labels(name: str, channel: int = 0) -> np.ndarray:
    """1 to 4, by brightness."""
    return photograph(name)[channel] // 64 + 1


def _save(pixels: np.ndarray, path: str) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.transpose(1, 2, 0) if pixels.ndim == 3 else pixels).save(path)


def _crop(number: int) -> np.ndarray:
    return photograph("middle")[:, number % 443 :, number // 23 :][:, :64, :64]


def _boxes(count: int) -> None:
    _save(photograph("middle")[:, :375, :500], first := f"coco{count}/images/0.jpg")
    for number in range(1, count):
        Path(first).with_stem(str(number)).hardlink_to(first)
    images = [{"id": n, "file_name": f"{n}.jpg", "height": 375, "width": 500} for n in range(count)]
    boxes = [
        {"id": n, "image_id": n % count, "category_id": 1, "bbox": [n % 300, n % 200, 90, 70]} for n in range(7 * count)
    ]
    listed = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "thing"}]}
    Path(f"coco{count}/annotations.json").write_text(json.dumps(listed))


def _torch7(count: int) -> None:
    def start(number: int, name: bytes) -> bytes:
        return struct.pack("<3i", 4, number, 3) + b"V 1" + struct.pack("<i", len(name)) + name

    tensor = start(1, b"torch.FloatTensor") + struct.pack("<i3q", 1, count, 1, 1)
    Path(f"{count}.t7").write_bytes(
        tensor + start(2, b"torch.FloatStorage") + struct.pack("<q", count) + bytes(4 * count)
    )


def write_files() -> None:
    """Into the current folder."""
    for name in SIZES:
        _save(photograph(name), f"{name}.png")
        _save(labels(name), f"{name}-truth/a.png")
        _save(labels(name, 1), f"{name}-guess/a.png")
        tifffile.imwrite(f"{name}.tif", photograph(name).transpose(1, 2, 0), tile=(256, 256), compression="zlib")
    for number in range(10_000):
        _save(_crop(number), path := f"classes/{number % 10}/{number}.png")
        for other in [f"many/{number}.png"] * (number < 1000) + [f"few-{path}"] * (number < 100):
            Path(other).parent.mkdir(parents=True, exist_ok=True)
            Path(other).hardlink_to(path)
    for count in (20, 200, 20_000):
        _boxes(count)
    for count in (1000, 50_000_000):
        _torch7(count)
