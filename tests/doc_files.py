"""Small files under the names that the docs' commands use."""

import json
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import tifffile
import torch7_files as t7
import zarr
from tasks import scene, small
from torch import nn

import patchsweep as ps


def _save(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path)


def _slide(photo):
    with tifffile.TiffWriter("slide.svs") as file:
        for level in (photo.repeat(4, 0).repeat(4, 1), None, photo):
            if level is None:
                file.write(photo[::2, ::2], description="Aperio thumbnail", metadata=None)
            else:
                file.write(level, tile=(16, 16), description="Aperio Image Library|AppMag = 20", metadata=None)
    lines = [
        {
            "type": "Feature",
            "geometry": {"type": "LineString", "coordinates": [[x, 9], [x, 180]]},
            "properties": {"class": name},
        }
        for x, name in ((20, "dark"), (230, "bright"))
    ]
    Path("slide.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": lines}))
    Path("slides").mkdir()
    shutil.copy("slide.svs", "slides")


def _torch7(channels):
    layers = []
    for inputs, kernel in ((channels, 9), (2, 7), (2, 7), (2, 7)):
        norm = t7.batch_norm(nn.BatchNorm2d(2))
        layers += [t7.conv(nn.Conv2d(inputs, 2, kernel)), norm, t7.Lua("nn.ReLU"), t7.max_pool(2)]
    t7.save(Path("net.t7"), t7.container("Sequential", *layers[:-1]))
    for name in ("mean.t7", "std.t7", "mean1", "mean2", "std1", "std2"):
        t7.save(Path(name), [0.4, 0.1, 0.1])


def write(page):
    """Into the current folder."""
    greys, scribbles, truths = map(np.stack, zip(*map(scene, range(3)), strict=True))
    photos = np.stack([greys, greys // 2, 255 - greys], -1)
    for number, (grey, photo, strokes, truth) in enumerate(zip(greys, photos, scribbles, truths, strict=True)):
        folders = {"images": photo, "photos": photo, "slices": grey, "scribbles": strokes, "truth": truth}
        for folder, pixels in (folders | {"labels": strokes * 32, f"pictures/{number}": photo}).items():
            _save(pixels, f"{folder}/{number}.png")
    for name, stack in (("isbi", greys), ("scribbles", scribbles)):
        tifffile.imwrite(f"{name}.tif", stack, imagej=True, metadata={"axes": "ZYX"})
    zarr.create_array("volume.ome.zarr", data=np.moveaxis(photos, -1, 0), dimension_names=[*"czyx"])
    _slide(photos[0])
    _torch7(16 if page == "torch7.md" else 3)
    _save(photos[0], "VOC2007/JPEGImages/a.jpg")
    box = "<name>cell</name><bndbox><xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>30</ymax></bndbox>"
    for path, text in {
        "Annotations/a.xml": f"<annotation><object>{box}</object></annotation>",
        "ImageSets/Main/train.txt": "a",
    }.items():
        Path("VOC2007", path).parent.mkdir(parents=True)
        Path("VOC2007", path).write_text(text)
    Path("mynets.py").write_text("from tasks import small as make")
    ps.pack("pictures", "records")
    ps.convert(small(3, 2), out="model.safetensors", classes="dark,bright")
