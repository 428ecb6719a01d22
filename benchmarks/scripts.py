"""What a user would write in place of each command, with the usual libraries.

python benchmarks/scripts.py NAME ARGUMENT ...
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image


def _each(source: str) -> list[Path]:
    return sorted(Path(source).glob("*.png")) or [Path(source)]


def _on_onnx_runtime(model: str, source: str):
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    for path in _each(source):
        pixels = np.asarray(Image.open(path))
        yield path, pixels, session.run(None, {"image": np.float32(pixels.transpose(2, 0, 1))[None]})[-1][0]


def predict(model: str, source: str, out: str) -> None:
    Path(out, "previews").mkdir(parents=True)
    colours = np.random.default_rng(0).integers(256, size=(256, 3), dtype=np.uint8)
    for path, pixels, labels in _on_onnx_runtime(model, source):
        Image.fromarray(np.uint8(labels)).save(Path(out, path.name))
        overlay = Image.blend(Image.fromarray(pixels), Image.fromarray(colours[labels]), 0.45)
        overlay.thumbnail((2048, 2048))
        overlay.save(Path(out, "previews", path.name))


def features(model: str, source: str, out: str) -> None:
    import zarr

    for path, _, values in _on_onnx_runtime(model, source):
        zarr.save_array(Path(out, f"{path.stem}.zarr"), values)


def evaluate(predictions: str, masks: str) -> None:
    from sklearn.metrics import confusion_matrix

    pairs = ([np.asarray(Image.open(each)).ravel() for each in (Path(masks, p.name), p)] for p in _each(predictions))
    print(sum(confusion_matrix(*pair, labels=range(1, 5)) for pair in pairs))


def pack(source: str, out: str) -> None:
    from torchvision import datasets, transforms

    pictures = datasets.ImageFolder(source, transforms.Compose([transforms.Resize(32), transforms.CenterCrop(32)]))
    images, labels = zip(*pictures, strict=True)
    np.savez(out, images=np.stack(images), labels=labels)


def export(name: str, out: str) -> None:
    import networks
    import torch
    from sweep import dilate_by_hand

    net, channels, patch = getattr(networks, name)()
    torch.onnx.export(dilate_by_hand(net.eval(), channels, patch), (torch.zeros(1, channels, 128, 128),), out)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
