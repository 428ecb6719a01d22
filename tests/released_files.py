"""Write one small file of each stored format into the current folder, with the values that they give.

`released/f88d223.zip` holds what that commit wrote. After a release that adds a format version, run this script
on it and keep that archive too.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import zarr
from tasks import saved_backbone, scene, small
from torch import nn

import patchsweep as ps
from patchsweep.learn.progress import Observer

STOPPED_AT = 6


class Stop(Observer):
    def update(self, status):
        if status.step == STOPPED_AT:
            raise KeyboardInterrupt


def autoencoder(channels):
    """Its dropout makes a resumed run depend on the stored random state."""
    return nn.Sequential(nn.Conv2d(channels, 4, 2, 2), nn.Dropout(0.2)), nn.ConvTranspose2d(4, channels, 2, 2)


def pretrain(out=None, observer=None):
    return ps.pretrain("records", out, net=autoencoder, steps=12, block=4, batch_size=8, observer=observer)


def write():
    torch.set_num_threads(1)
    image, scribbles, _ = scene(0, (24, 32))
    PIL.Image.fromarray(image).save("image.png")
    PIL.Image.fromarray(scribbles).save("scribbles.png")
    with tempfile.TemporaryDirectory() as folder:
        trunk = saved_backbone(Path(folder), "resnet18", channels=(4, 4, 4, 4))
        second = ps.train("image.png", "scribbles.png", backbone=trunk, steps=30, classes="dark,bright")
    second.save("model2.safetensors")
    first = ps.train("image.png", "scribbles.png", net=small, steps=80, classes="dark,bright")
    first.save("model1.safetensors")
    ps.predict("model1.safetensors", "image.png", "labels.ome.zarr", areas=True)
    ps.features("model1.safetensors", "image.png", "table.zarr", where="scribbles.png")
    ps.features("model1.safetensors", "image.png", "map.zarr", stride=4, preprocessed=True)
    for seed in range(24):
        Path("pictures", "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(scene(seed, (8, 16))[0]).save(f"pictures/{'ab'[seed % 2]}/{seed}.png")
    records = ps.pack("pictures", "records")["train"]
    with contextlib.suppress(KeyboardInterrupt):
        pretrain("encoder.safetensors", Stop())
    np.savez(
        "values.npz",
        model1=first.probabilities(image),
        model2=second.probabilities(image),
        table=zarr.open_array("table.zarr/features")[...],
        map=zarr.open_array("map.zarr/features")[...],
        records=records[:][0],
        record_labels=records.labels,
        encoder=pretrain().reconstruct(records[:4][0]),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        with contextlib.chdir(scratch):
            write()
        shutil.make_archive("released", "zip", scratch)
