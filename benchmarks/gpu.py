"""Check the whole GPU path against the processor's, and time it beside the hand-dilated network on cuDNN.

    python benchmarks/gpu.py [--quick]

It fails on a wrong value, and marks a speed below twice the peer's. Both sides go from a NumPy image to a NumPy result,
in float32 with TF32 off. --quick checks on tiny inputs, and times nothing.
"""

import argparse
import functools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import networks
import numpy as np
import torch
from PIL import Image
from sweep import dilate_by_hand
from timing import take_turns
from torch import nn

import patchsweep as ps
from patchsweep import devices
from patchsweep.errors import Notice

SIZES = {"wide100": 512, "scene46": 1536, "vgg52": 2048, "membrane95": 2048, "volume24": 192}
METHODS = ("auto", "direct", "winograd", "fft")
rng = np.random.default_rng(0)


def agree(name: str, actual, expected, tolerance: float = 2e-4) -> None:
    actual, expected = (np.asarray(torch.as_tensor(each).cpu(), float) for each in (actual, expected))
    error = np.nanmax(abs(actual - expected)) / (np.nanmax(abs(expected)) or 1)
    if not error <= tolerance or (np.isnan(actual) != np.isnan(expected)).any():
        raise SystemExit(f"wrong values from {name}: off by {error:.0e}")
    print(f"{name}: off by {error:.0e}", flush=True)


class OwnForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(64, 3)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return self.mix(patches.flatten(1).sort().values)


def check_sweeps(quick: bool) -> None:
    for name in ["scene46"] if quick else SIZES:
        net, channels, patch = getattr(networks, name)()
        image = rng.standard_normal((channels, *(37, 61, 83)[-len(patch) :]), np.float32)
        image[0, 3, 5] = np.nan
        expected, where = ps.Sweeper(net, patch, device="cpu")(image), rng.random(image.shape[1:]) < 0.003
        for method in METHODS:
            agree(f"{name}, {method}", ps.Sweeper(net, patch, method=method, tile=40)(image), expected)
        agree(f"{name} at some pixels", ps.Sweeper(net, patch).at(image, where), expected[:, where].T)
        for precision in ("tf32",) if quick else ("tf32", "bfloat16"):
            agree(f"{name} in {precision}", ps.Sweeper(net, patch, precision=precision)(image), expected, 0.05)
    image, padded = rng.random((1, 40, 50)), nn.Sequential(nn.Conv2d(1, 8, 3, 2, 1), nn.Upsample(None, 2, "bilinear"))
    for name, arguments in {
        "an image network": [padded],
        "padding": [padded, 8],
        "its own forward": [OwnForward(), 8],
    }.items():
        make = functools.partial(ps.Sweeper, *arguments, scales=(1, 1), stride=2)
        agree(name, make()(image), make(device="cpu")(image))


def feeds(folder: Path) -> Iterator[tuple[str, Callable]]:
    for shape, dtype in (((3, 12, 16), np.uint8), ((2, 7, 9, 8), np.uint16)):
        records = ps.Records.from_arrays(rng.integers(256, size=(30, *shape)).astype(dtype), rng.integers(3, size=30))
        feed = functools.partial(ps.RecordFeed, records.subset(slice(3, None)), 8, pad=2, flip=True, normalise=True)
        yield "records", functools.partial(feed, cutout=3, one_hot=True, threads=2)
        yield (
            "resized records",
            functools.partial(feed, size=6, border="constant", grey=shape[0] == 3, channels_last=True),
        )
    labels = rng.integers(3, size=(9, 9))
    yield "patches", functools.partial(ps.PatchFeed, rng.random((3, 9, 9)), labels, patch=6, batch_size=16)
    for part in ("images", "labels"):
        (folder / part).mkdir()
    Image.fromarray(rng.integers(256, size=(40, 60, 3), dtype=np.uint8)).save(folder / "images/a.png")
    (folder / "labels/a.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    yield "regions", functools.partial(ps.RegionFeed, ps.BoxDataset.open(folder), short_side=48)


def check_feeds(folder: Path) -> None:
    for name, make in feeds(folder):
        there, here = ([part for batch in make(device=device) for part in batch] for device in (None, "cpu"))
        if {part.device for part in there} != {devices.pick(None)}:
            raise SystemExit(f"{name} are not on the card")
        agree(name, *(torch.cat([part.cpu().flatten().float() for part in parts]) for parts in (there, here)), 1e-5)


def check_learning(folder: Path, quick: bool, backbone: str | None) -> None:
    truth = np.repeat([[1, 2]], 64, 0).repeat(48, 1)
    image, scribbles = rng.normal(truth * 3.0), truth * (np.arange(64) % 6 == 3)[:, None]
    records = ps.Records.from_arrays(rng.random((40, 1, 1, 1), np.float32) + np.zeros((16, 16), np.float32))
    encoder = ps.pretrain(records, folder / "encoder.safetensors", steps=40, block=20, batch_size=8)
    if not encoder.training["rmse"] < 0.2:
        raise SystemExit(f"pretraining learned nothing: {encoder.training}")
    starts = {"default": {"backbone": backbone}, "scales": {"net": encoder, "scales": (1, 2)}}
    starts |= {"frozen": {"net": encoder, "freeze": True}} | ({} if quick else {"built-in": {"backbone": "none"}})
    for name, start in starts.items():
        began, model = time.perf_counter(), ps.train(image, scribbles, steps=30 if quick else 200, **start)
        if (right := (model.predict(image) == truth).mean()) < 0.9:
            raise SystemExit(f"the {name} model labels only {right:.0%} rightly")
        name += f" model, trained in {time.perf_counter() - began:.1f} s"
        agree(name, model.probabilities(image), model.to("cpu").probabilities(image), 1e-3)


@torch.no_grad()
def time_sweep(name: str, card: torch.device) -> None:
    net, channels, patch = getattr(networks, name)()
    image = rng.standard_normal((channels, *[SIZES[name]] * len(patch)), np.float32)
    padded = np.pad(image, [(0, 0), *((p // 2, (p - 1) // 2) for p in patch)], "reflect")
    padded, dense = torch.from_numpy(padded)[None].pin_memory(), dilate_by_hand(net.eval(), channels, patch).to(card)
    result = devices.pinned(ps.Sweeper(net, patch).output_shape(image.shape))

    def peer(layout: torch.memory_format) -> np.ndarray:
        torch.backends.cudnn.benchmark = True
        with devices.working_on(card):
            result.copy_(dense(padded.to(card).contiguous(memory_format=layout))[0])
        torch.backends.cudnn.benchmark = False
        return result.numpy()

    layouts = torch.contiguous_format, torch.channels_last if len(patch) == 2 else torch.channels_last_3d
    peers = {f"cuDNN, {layout}": functools.partial(peer, layout) for layout in layouts}
    own = {method: functools.partial(ps.Sweeper(net, patch, method=method), image) for method in METHODS}
    agree(f"{name} against cuDNN", own["auto"](), peer(layouts[0]))
    seconds = take_turns(peers | own, 3, lambda *_: None, pause=0)
    print(*(f"  {engine:32}{image[0].size / each / 1e6:8.2f} Mpx/s" for engine, each in seconds.items()), sep="\n")
    ratio = min(seconds[engine] for engine in peers) / seconds["auto"]
    print(f"  {ratio:.2f}x the faster peer" + ", BELOW THE TARGET" * (ratio < 2), flush=True)


def time_records() -> None:
    records = ps.Records.from_arrays(rng.integers(256, size=(50_000, 3, 32, 32), dtype=np.uint8))
    feed = ps.RecordFeed(records, 1024, pad=4, flip=True, normalise=True)
    seconds = take_turns({"feed": lambda: float(sum(images[0].sum() for images, _ in feed))}, 3, lambda *_: None, 0)
    print(f"records on the card: {len(records) / seconds['feed']:,.0f} a second")


def main(quick: bool, backbone: str | None) -> None:
    warnings.filterwarnings("error", "the GPU", Notice)  # or else the CPU would give the values
    began, card = time.perf_counter(), devices.pick("cuda")
    print(devices.cuda.get_device_name(card), "with PyTorch", torch.__version__)
    torch.manual_seed(0)
    check_sweeps(quick)
    with tempfile.TemporaryDirectory() as folder:
        check_feeds(Path(folder))
        check_learning(Path(folder), quick, backbone)
    if not quick:
        time_records()
        for name in SIZES:
            time_sweep(name, card)
    print(f"All values agree, in {time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--backbone", help="a folder that holds one, on a machine that can't download")
    try:
        main(**vars(parser.parse_args()))
    except (ps.Error, Notice) as error:
        raise SystemExit(error) from None
