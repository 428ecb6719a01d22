"""A small task that a few dozen steps can learn: a dark class on the left, a bright one on the right."""

import json

import numpy as np
import PIL.Image
import safetensors.torch
import torch
from torch import nn


def scene(seed, size=(48, 64)):
    rng = np.random.default_rng(seed)
    truth = np.where(np.indices(size)[1] < size[1] // 2 + rng.integers(-6, 6), 3, 7).astype(np.uint8)
    scribbles = np.zeros_like(truth)
    scribbles[4::10] = truth[4::10]
    return (truth * 20 + rng.normal(0, 15, size)).clip(0, 255).astype(np.uint8), scribbles, truth


def write_task(folder, count=3):
    for seed in range(count):
        for name, pixels in zip(("images", "scribbles", "masks"), scene(seed), strict=True):
            (folder / name).mkdir(exist_ok=True)
            suffix = ("png", "TIF", "jpg")[seed % 3] if name == "images" else "png"
            PIL.Image.fromarray(pixels).save(folder / name / f"{seed}.{suffix}")


def saved_backbone(folder, name, **options):
    import timm  # which is slow to load

    torch.manual_seed(0)
    net = timm.create_model(name, **options)
    net.train()(torch.randn(4, options.get("in_chans", 3), 64, 64))  # gives the batch norms statistics
    for parameter in net.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    config = {"architecture": name, "model_args": options, "pretrained_cfg": net.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(net.state_dict(), folder / "model.safetensors")
    return str(folder)


def small(channels, classes):
    layers = nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, classes)), 6
