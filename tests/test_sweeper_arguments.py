"""What a sweeper makes of arguments that would give a wrong result, or that are easily mistaken."""

import functools
import warnings
from multiprocessing import shared_memory
from pathlib import Path

import dask.array
import numpy as np
import pytest
import tifffile
import torch
import zarr
from reference import assert_exact, each_pixel, noise, whole_image
from scipy import ndimage
from torch import nn

import patchsweep as ps
from patchsweep.errors import Notice

pytestmark = [pytest.mark.usefixtures("one_thread", "in_a_folder"), pytest.mark.filterwarnings("error")]
IMAGE = noise(2, 60, 70)


def stored_npy():
    np.save("a.npy", IMAGE)
    return np.load("a.npy", mmap_mode="r+")


def stored_zarr(store="a.zarr"):
    return zarr.create_array(store, data=IMAGE, chunks=(2, 16, 16))


def stored_tiff():
    tifffile.imwrite("a.tif", IMAGE, metadata={"axes": "CYX"})
    return tifffile.memmap("a.tif")


def through_a_link(_):
    Path("link.npy").hardlink_to("a.npy")
    return np.load("link.npy", mmap_mode="r")


class Wrapper:
    def __init__(self, array):
        self.shape, self.dtype, self.read = array.shape, array.dtype, lambda index: array[index]

    def __getitem__(self, index):
        return self.read(index)


HANDLES = {
    "tensor": (IMAGE.copy, torch.from_numpy),
    "view of a tensor": (IMAGE.copy, lambda out: torch.from_numpy(out)[:]),
    "memmap": (stored_npy, lambda _: np.load("a.npy", mmap_mode="r")),
    "tensor on a memmap": (stored_npy, lambda _: torch.from_numpy(np.load("a.npy", mmap_mode="r+"))),
    "link": (stored_npy, through_a_link),
    "zarr": (stored_zarr, lambda _: zarr.open_array(Path("a.zarr").absolute(), mode="r")),
    "zarr in memory": (functools.partial(stored_zarr, None), lambda out: zarr.open_array(out.store, mode="r")),
}
READERS = {
    "dask on zarr": (stored_zarr, lambda _: dask.array.from_zarr("a.zarr") + 0),
    "dask on a file": (
        stored_npy,
        lambda _: dask.array.from_delayed(dask.delayed(np.load)("a.npy"), IMAGE.shape, "f4"),
    ),
    "wrapper": (IMAGE.copy, Wrapper),
    "opened npy": (stored_npy, lambda _: ps.open_image("a.npy", axes="cyx")),
    "opened zarr": (stored_zarr, lambda _: ps.open_image("a.zarr", axes="cyx")),
    "opened tiff": (stored_tiff, lambda _: ps.open_image("a.tif")),
}


@pytest.mark.parametrize("name", HANDLES)
def test_another_handle_on_the_image_is_refused_as_out(name):
    make, handle = HANDLES[name]
    with pytest.raises(ps.Error, match="out overlaps the image"):
        ps.Sweeper(nn.Conv2d(2, 2, 5), 5)(handle(out := make()), out=out)
    np.testing.assert_array_equal(out[...], IMAGE)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists what is mapped")
def test_a_second_handle_on_shared_memory_is_refused_as_out():
    first = shared_memory.SharedMemory(create=True, size=IMAGE.nbytes)
    second = shared_memory.SharedMemory(first.name)
    first.unlink()
    image, out = (np.ndarray(IMAGE.shape, "f4", each.buf) for each in (first, second))
    with pytest.raises(ps.Error, match="out overlaps the image"):
        ps.Sweeper(nn.Conv2d(2, 2, 5), 5)(image, out=out)


@pytest.mark.parametrize("name", READERS)
def test_an_image_that_is_read_from_out_gives_the_right_values(name, small_blocks):
    (make, reader), net = READERS[name], nn.Conv2d(2, 2, 5)
    out = make()
    assert ps.Sweeper(net, 5)(reader(out), out=out) is out
    assert_exact(out[...], each_pixel(net, IMAGE, (5, 5)))


def test_neighbours_in_one_file_or_store_are_no_overlap():
    np.save("both.npy", np.stack([IMAGE, IMAGE]))
    group, net = zarr.open_group("both.zarr"), nn.Conv2d(2, 2, 5)
    for image, out in (
        (np.load("both.npy", mmap_mode="r")[0], np.load("both.npy", mmap_mode="r+")[1]),
        (group.create_array("a", data=IMAGE), group.create_array("ab", data=IMAGE)),
    ):
        assert_exact(ps.Sweeper(net, 5)(image, out=out)[...], each_pixel(net, IMAGE, (5, 5)))


RAMP = (abs(IMAGE) + np.linspace(0, 50, 70)).astype("f4")
FLAT_FIELD = np.linspace(1, 2, 70, dtype="f4")
NOT_PER_PIXEL = {
    "z-score": lambda a: (a - a.mean()) / a.std(),
    "maximum": lambda a: a / a.max(),
    "percentile": lambda a: a.clip(None, np.percentile(a, 99.8)),
    "guessed range": lambda a: a / 255 if a.max() > 25 else a,
    "blur": lambda a: ndimage.uniform_filter(a, 3),
    "flip": lambda a: a[..., ::-1],
    "ramp": lambda a: a * np.linspace(1, 2, a.shape[-1]),
}


@pytest.mark.parametrize("name", NOT_PER_PIXEL)
def test_a_preprocess_that_is_not_per_pixel_is_refused(name):
    options, scribbles = {"preprocess": NOT_PER_PIXEL[name]}, np.ones((60, 70), int)
    for use in (
        lambda: ps.Sweeper(nn.Conv2d(2, 2, 3), tile=8, **options)(RAMP),
        lambda: ps.Sweeper(nn.Conv2d(2, 2, 3), 3, **options).at(RAMP, RAMP[0] % 1 < 0.01),
        lambda: next(iter(ps.PatchFeed(RAMP, scribbles, patch=4, batch_size=32, **options))),
    ):
        with pytest.raises(ps.Error, match="not a function of each pixel alone"):
            use()


def _halves_in_place(a):
    a /= 2
    return a


@pytest.mark.parametrize("function", [np.sqrt, _halves_in_place, lambda a: a[::-1] / a.sum(0), lambda a: a > 20])
def test_a_preprocess_of_each_pixel_is_taken(function):
    net, image = nn.Conv2d(2, 2, 3), RAMP.copy()
    image[0, 5, 7] = np.nan
    expected = whole_image(net, function(image.copy()))
    assert_exact(ps.Sweeper(net, tile=16, preprocess=function)(image), expected)


@pytest.mark.parametrize("patch", [None, 3])
@pytest.mark.parametrize(
    ("channels", "image", "options", "message"),
    [
        (1, noise(1, 1, 9, 9), {}, r"without the batch axis, as image\[0\]"),
        (1, noise(9, 9), {}, r"channel axis, as image\[None\]"),
        (3, noise(9, 9, 3), {}, "moveaxis"),
        (1, Path("a.tif"), {}, r"not a path; pass ps.open_image\('a.tif'\)"),
        (1, noise(1, 9, 9), {"progress": True}, r"progress=True must be a function of \(pixels done"),
        (1, noise(1, 9, 9), {"progress": lambda count=1: None}, "for a tqdm bar"),
    ],
)
def test_a_mistaken_argument_is_named_with_what_would_do(patch, channels, image, options, message):
    with pytest.raises(ps.Error, match=message):
        ps.Sweeper(nn.Conv2d(channels, 2, 3), patch)(image, **options)


def test_a_patch_for_an_image_to_image_network_gets_a_notice():
    net = nn.Conv2d(1, 3, 3, padding=1)
    with pytest.warns(Notice, match="768 values; leave out patch"):
        ps.Sweeper(net, 16)
    assert ps.Sweeper(nn.Sequential(net, nn.Flatten()), 16).output_shape((1, 9, 9)) == (768, 9, 9)


def test_values_past_float32_raise_no_warning():
    with warnings.catch_warnings(action="error"):
        assert np.isinf(ps.Sweeper(nn.Identity(), 1)(np.full((1, 3, 3), 1e300))).all()
