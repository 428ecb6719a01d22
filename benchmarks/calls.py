"""The library's rows of table.py. Each is a name, its input, a call, and the name and call of a peer or a floor."""

import contextlib
import hashlib
import io
from functools import partial
from pathlib import Path

import feed
import inputs
import networks
import numpy as np
import onnxruntime
import records
import regions
import tifffile
import torch
from PIL import Image
from pycocotools.coco import COCO
from skimage import color
from sklearn.metrics import confusion_matrix
from sweep import dilate_by_hand
from tiling import NETWORKS
from timing import onnx_engine
from torch.nn import functional

import patchsweep as ps
from patchsweep.learn.previews import overlay

PICTURES = {"small": "64²", "large": "2048x3072"}
rng = np.random.default_rng(0)


def sweeper():
    net, channels, patch = networks.vgg52()
    unet, own = NETWORKS["unet"][0]().eval(), ps.Sweeper(net.eval(), patch, device="cpu")
    for side in (64, 1024):
        padded = torch.randn(1, channels, side + 51, side + 51)
        image = padded[0, :, :side, :side].contiguous().numpy()
        yield (
            "Sweeper",
            f"`vgg52`, {side}²",
            partial(own, image),
            "ONNX Runtime",
            onnx_engine(dilate_by_hand(net, channels, patch), padded),
        )
        where = rng.random((side, side)) < 0.002

        @torch.no_grad()
        def by_patches(windows=padded[0].unfold(1, 52, 1).unfold(2, 52, 1).permute(1, 2, 0, 3, 4), where=where):  # noqa: B008
            return [net(part.contiguous(memory_format=torch.channels_last)) for part in windows[where].split(32)]

        yield "Sweeper.at", f"0.2% of {side}²", partial(own.at, image, where), "PyTorch on patches", by_patches
        peer = onnx_engine(unet, torch.from_numpy(image)[None])
        yield "Sweeper", f"U-Net, {side}²", partial(ps.Sweeper(unet, device="cpu"), image), "ONNX Runtime", peer


def densify():
    net, channels, patch = networks.vgg52()
    net.to(memory_format=torch.channels_last)
    both = ps.densify(net, patch), dilate_by_hand(net, channels, patch).to(memory_format=torch.channels_last)
    for side in (64, 256):
        x = torch.randn(1, channels, side, side).contiguous(memory_format=torch.channels_last)
        own, peer = (lambda each=each, x=x: each(x).sum().backward() for each in both)
        yield "densify", f"{side}², with backward", own, "hand-dilated PyTorch", peer


def model():
    default, features = (ps.Model.load(f"{name}.model").to("cpu") for name in ("default", "patch"))
    for name, own, file in (
        ("predict", default, "default"),
        ("probabilities", default, "default"),
        ("features", features, "features"),
    ):
        session = onnxruntime.InferenceSession(f"{file}.onnx")
        for side in (64, 1024):
            image = inputs.photograph("large")[:, :side, :side].copy()
            peer = partial(session.run, None, {"image": np.float32(image)[None]})
            yield f"Model.{name}", f"{side}²", partial(getattr(own, name), image), "its export, on ONNX Runtime", peer
    for name, size in (("patch", "0.4 MB"), ("default", "48 MB")):
        path = Path(f"{name}.model")
        yield (
            "Model.load",
            size,
            partial(ps.Model.load, path),
            "floor: read and hash",
            lambda path=path: hashlib.sha256(path.read_bytes()),
        )
        model, content = ps.Model.load(path), path.read_bytes()
        yield (
            "Model.save",
            size,
            lambda model=model: (Path("saved").unlink(missing_ok=True), model.save("saved")),
            "floor: hash and write",
            lambda content=content: (hashlib.sha256(content), Path("saved").write_bytes(content)),
        )


def preprocess():
    for name, size in PICTURES.items():
        image, own = inputs.photograph(name), ps.Preprocess(0.4, 0.2, "yuv")
        yield (
            "Preprocess",
            f"YUV, {size}",
            partial(own, image),
            "scikit-image",
            lambda image=image: (color.rgb2yuv(image, channel_axis=0) - 0.4) / 0.2,
        )
        yield (
            "Preprocess.fit",
            size,
            partial(ps.Preprocess.fit, [image]),
            "NumPy",
            lambda image=image: (image.mean((1, 2)), image.std((1, 2))),
        )


def open_image():
    for name, size in PICTURES.items():
        for kind, other, read in (
            ("png", "Pillow", lambda path: np.asarray(Image.open(path))),
            ("tif", "tifffile", tifffile.imread),
        ):
            path = f"{name}.{kind}"
            yield (
                "open_image",
                f"{kind.upper()}, {size}",
                lambda path=path: ps.open_image(path)[...],
                f"floor: decoding in {other}",
                partial(read, path),
            )
    for count, size in ((1000, "4 kB"), (50_000_000, "200 MB")):
        yield "load_torch7", size, partial(ps.load_torch7, f"{count}.t7"), "floor: read", Path(f"{count}.t7").read_bytes


def evaluate():
    classes = ps.Model.load("patch.model").classes
    for name, size in PICTURES.items():
        truth, guess, image = inputs.labels(name), inputs.labels(name, 1), inputs.photograph(name)
        yield (
            "evaluate",
            size,
            partial(ps.evaluate, guess, masks=truth),
            "scikit-learn",
            partial(confusion_matrix, truth.ravel(), guess.ravel()),
        )
        step = -(-max(truth.shape) // 2048)
        peer = partial(color.label2rgb, truth[::step, ::step], image[:, ::step, ::step].transpose(1, 2, 0))
        yield (
            "overlay",
            f"a preview of {size}",
            partial(overlay, image, np.int8(truth) - 1, classes),
            "scikit-image",
            peer,
        )


def feeds():
    for count in (500, 50_000):
        images, labels = rng.integers(256, size=(count, 3, 32, 32), dtype=np.uint8), rng.integers(10, size=count)
        np.save(path := f"{count}.npy", images)
        opening = partial(ps.Records.open, path, labels=labels)
        yield "Records.open", f"{count:,}", opening, "floor: map the file", partial(np.load, path, "r")
        both = ps.RecordFeed(opening(), **records.AUGMENTED, device="cpu"), records.WholeBatches(images, labels, 256)
        own, peer = (partial(records.one_epoch, each) for each in both)
        yield "RecordFeed", f"{count:,} of 32²", own, "whole-batch PyTorch", peer
        image = inputs.photograph("large")
        scribbles = inputs.labels("large") * (rng.random(image.shape[1:]) < count / image[0].size)
        loader = torch.utils.data.DataLoader(feed.Patches(image, scribbles, 46), 64, shuffle=True)
        own, peer = (
            partial(records.one_epoch, each)
            for each in (ps.PatchFeed(image, scribbles, patch=46, batch_size=64, device="cpu"), loader)
        )
        yield "PatchFeed", f"{count:,} of 46²", own, "`DataLoader`", peer


def boxes():
    for count in (20, 20_000):
        path = f"coco{count}/annotations.json"
        yield (
            "BoxDataset.open",
            f"{count:,} images",
            partial(ps.BoxDataset.open, path),
            "floor: pycocotools, which opens no image",
            partial(_quiet_coco, path),
        )
    for count in (20, 200):
        dataset = ps.BoxDataset.open(f"coco{count}/annotations.json")
        yield (
            "RegionFeed",
            f"{count} images",
            lambda dataset=dataset: sum(1 for _ in ps.RegionFeed(dataset, device="cpu")),
            "torchvision",
            partial(regions.torchvision_epoch, dataset, False),
        )


def _quiet_coco(path: str) -> COCO:
    with contextlib.redirect_stdout(io.StringIO()):
        return COCO(path)


def max_pool3d():
    for shape in ((2, 8, 16, 16, 16), (2, 32, 64, 64, 64)):
        own, peer = (partial(pool, torch.randn(shape), 2) for pool in (ps.max_pool3d, functional.max_pool3d))
        yield "max_pool3d", "x".join(map(str, shape)), own, "PyTorch", peer


ALL = sweeper, densify, model, preprocess, open_image, evaluate, feeds, boxes, max_pool3d
