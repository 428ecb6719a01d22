import csv
import functools
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
import zarr
from reference import assert_exact
from torch import nn
from volume_files import SCRIBBLES, TRUTH, VOLUME, save_slices

import patchsweep as ps
from patchsweep.formats.labelled import LabelledImages
from patchsweep.learn.previews import three_cuts

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")
QUICK = f"--net {__file__}:small --steps 60"


def small(channels, classes):
    layers = nn.Conv3d(channels, 8, 3), nn.BatchNorm3d(8), nn.ReLU(), ps.MaxPool3d((1, 2, 2)), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, classes)), (3, 6, 6)


@pytest.fixture
def task():
    metadata = {"axes": "ZYX", "spacing": 0.3, "unit": "um"}
    tifffile.imwrite("volume.tif", VOLUME, imagej=True, resolution=(10, 10), metadata=metadata)
    tifffile.imwrite("scribbles.tif", SCRIBBLES)
    tifffile.imwrite("truth.tif", TRUTH)
    save_slices("slices", VOLUME)
    save_slices("some", SCRIBBLES, 4)


@pytest.fixture
def model(one_thread):
    """The weights depend on the thread count, so this trains as the tests do."""
    return trained_once()


@functools.cache
def trained_once():
    return ps.train(VOLUME, SCRIBBLES, net=small, steps=60)


def test_train_predict_evaluate(task, run):
    assert "0.3x0.1x0.1 (from the files)" in run("train volume.tif --scribbles scribbles.tif -o model --steps 40")
    run("predict model volume.tif -o out.tif --probabilities --areas")
    model, labels = ps.Model.load("model"), tifffile.imread("out.tif")
    assert model.patch == (12, 26, 26)
    np.testing.assert_array_equal(labels, model.predict(VOLUME))
    np.testing.assert_array_equal(tifffile.imread("probabilities/out.tif").swapaxes(0, 1), model.probabilities(VOLUME))
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.series[0].axes, tiff.imagej_metadata["spacing"], tiff.pages[0].resolution) == (
            "ZYX",
            0.3,
            (10, 10),
        )
    preview = np.asarray(PIL.Image.open("previews/out.png")).astype(int)[
        : 23 + 12 + 33, : 29 + 12 + 33
    ]  # above its legend
    is_dark = preview[..., 0] > preview[..., 2]  # orange, and not blue
    np.testing.assert_array_equal(is_dark[:23, :29], labels[5] == 3)
    np.testing.assert_array_equal(is_dark[:23, -33::3], labels[:, :, 14].T == 3)
    np.testing.assert_array_equal(is_dark[-33::3, :29], labels[:, 11] == 3)
    assert [*csv.reader(Path("out.areas.csv").read_text().splitlines())][1][3] == str((labels == 3).sum())
    score = json.loads(run("evaluate out.tif --masks truth.tif --json"))
    assert score["pixel_error"] == pytest.approx((labels != TRUTH).mean())
    assert score["mean_iou"] > 0.85
    assert ps.evaluate(labels, masks=TRUTH).as_dict() == score
    assert "already" in run("predict model volume.tif -o out.tif")


@pytest.mark.parametrize(
    "sources",
    [
        "volume.tif --scribbles scribbles.tif",
        "slices --scribbles some --stack",
        "slices --scribbles scribbles.tif",
        "volume.tif --scribbles all",
        "slices --scribbles all --stack",
        "mislabelled.tif --scribbles mislabelled-too.tif --axes ZYX",
    ],
)
def test_every_way_to_give_a_volume_trains_the_same_model(task, run, model, sources):
    save_slices("all", SCRIBBLES, name="label{:03}.tif")
    tifffile.imwrite("mislabelled.tif", VOLUME, imagej=True)
    tifffile.imwrite("mislabelled-too.tif", SCRIBBLES, imagej=True)
    run(f"train {sources} -o model {QUICK}")
    assert ps.Model.load("model").checksum == model.checksum


def test_opened_folders_and_arrays_pair_too(task, model):
    opened = ps.open_image("slices")
    arrays = ("slices", SCRIBBLES), (VOLUME[None], SCRIBBLES), ([VOLUME], [SCRIBBLES]), (VOLUME, "scribbles.tif")
    for pair in [(opened, "some"), (opened, ps.open_image("some")), *arrays]:
        assert ps.train(*pair, net=small, steps=60).checksum == model.checksum


@pytest.mark.parametrize("images", [[*VOLUME], VOLUME[:, None]])
def test_a_list_or_batch_of_images_is_no_volume(images):
    data = LabelledImages.load(images, SCRIBBLES, None)
    assert (data.rank, len(data.images), data.class_counts().sum()) == (2, 11, np.count_nonzero(SCRIBBLES))


def test_slices_without_a_mask_are_unlabelled(task, run):
    save_slices("masks", TRUTH - 3, 5)
    data = LabelledImages.load("slices", None, "masks", stack=True)
    np.testing.assert_array_equal(data.targets[0], np.where(np.arange(11)[:, None, None] % 5, -1, TRUTH == 7))
    save_slices("guess", np.zeros_like(TRUTH))
    assert ps.evaluate("guess", masks="masks", stack=True).pixel_error == pytest.approx((TRUTH[::5] == 7).mean())


def test_a_folder_of_slices_comes_back_as_slices_or_as_one_file(task, run, model):
    model.save("model")
    expected = model.predict(VOLUME)
    assert (expected == TRUTH).mean() > 0.9
    run("predict model slices -o out --areas")
    np.testing.assert_array_equal([PIL.Image.open(f"out/{z}.png") for z in range(11)], expected)
    assert [path.name for path in Path("out/previews").iterdir()] == ["slices.png"]
    assert len(Path("out/areas.csv").read_text().splitlines()) == 1 + 2 * 11
    Path("out/7.png").unlink()
    assert "Labelled" in run("predict model slices -o out")
    assert "already" in run("predict model slices -o out")
    run("predict model slices --stack -o one.ome.tif")
    np.testing.assert_array_equal(tifffile.imread("one.ome.tif"), expected)
    assert run("evaluate one.ome.tif --masks truth.tif") == run("evaluate out --masks truth.tif")
    PIL.Image.fromarray(VOLUME[0]).save("slices/5.png")
    assert "--overwrite" in run("predict model slices -o out", 1)


@pytest.mark.parametrize("name", ["out.tif", "out.ome.tif"])
@pytest.mark.parametrize("kind", ["palette", "rgb", "16-bit", "negative"])
def test_volumes_come_back_in_the_users_own_coding(task, run, kind, name):
    colours = np.random.default_rng(0).integers(0, 256, (3, 256)).astype(np.uint16)
    mask = {
        "rgb": colours.T[TRUTH].astype(np.uint8),
        "16-bit": TRUTH * np.uint16(9000),
        "negative": TRUTH - np.int32(5),
    }
    tifffile.imwrite("mask.tif", mask.get(kind, TRUTH), colormap=colours * 257 if kind == "palette" else None)
    run(f"train volume.tif --masks mask.tif -o model {QUICK}")
    run(f"predict model volume.tif -o {name}")
    assert (tifffile.imread(name) == mask.get(kind, TRUTH)).mean() > 0.9
    result = ps.open_image(name)
    np.testing.assert_array_equal(result.palette, ps.open_image("mask.tif").palette)
    assert (result.spacing, result.unit) == (pytest.approx((0.3, 0.1, 0.1)), "um")
    assert ps.evaluate(name, masks="mask.tif").pixel_error < 0.1
    assert "already" in run(f"predict model volume.tif -o {name}")


def padded(channels, classes):
    layers = nn.Conv2d(channels, 4, 3, padding=1, padding_mode="reflect"), nn.Upsample(scale_factor=2, mode="bilinear")
    return nn.Sequential(*layers, nn.MaxPool2d(3, 2, 1), nn.Flatten(), nn.Linear(64, classes)), 4


@pytest.mark.parametrize("options", [{"by_slice": True}, {"by_slice": True, "scales": (1, 2)}, {"net": padded}])
def test_a_2d_model_learns_from_slices_and_runs_on_each(task, run, options):
    model = ps.train(VOLUME, SCRIBBLES, steps=3, **options)
    assert model.checksum == ps.train([*VOLUME[::4]], [*SCRIBBLES[::4]], steps=3, **options).checksum
    stack = VOLUME[None].astype(np.float32)
    stack[0, 2, 5, 5] = np.nan
    for method in (model.probabilities, model.features):
        assert_exact(method(stack), np.stack([method(plane) for plane in stack[0]], 1))
    model.save("model")
    run("predict model volume.tif -o out.tif")
    assert (tifffile.imread("out.tif") == [model.predict(plane) for plane in VOLUME]).mean() > 0.999
    run("features model volume.tif -o out.zarr --stride 2")
    assert_exact(zarr.open_array("out.zarr/features")[...], model.features(VOLUME[None])[..., ::2, ::2])


def test_features_equal_the_networks_on_each_patch(task, run):
    net, patch = small(1, 5)
    ps.convert(net, patch, "model", scales=[1, (1, 2, 2)], peak=1)
    coarse = np.pad(VOLUME.astype(float), [(0, 0), (0, 1), (0, 1)], "edge").reshape(11, 12, 2, 15, 2).mean((2, 4))
    places, expected = np.argwhere(SCRIBBLES), []
    for level, scale in ((VOLUME.astype(float), 1), (coarse, (1, 2, 2))):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(level, [(1, 1), (3, 2), (3, 2)], "reflect"), patch)
        expected.append(net.double().eval()(torch.tensor(windows[*(places // scale).T])[:, None]).detach())
    expected = np.hstack(expected)
    for number, sources in enumerate(["volume.tif --where scribbles.tif", "slices --where some"]):
        run(f"features model {sources} -o {number}.zarr")
        group = zarr.open_group(f"{number}.zarr")
        assert_exact(group["features"][...], expected)
        np.testing.assert_array_equal(group["coordinates"], places)
        np.testing.assert_array_equal(group["labels"], SCRIBBLES[SCRIBBLES > 0])
        np.testing.assert_array_equal(group["index"][...][*places.T], np.arange(len(places)))
    run("features model volume.tif -o dense.zarr --preprocessed")
    assert_exact(zarr.open_array("dense.zarr/features")[...][:, *places.T].T, expected)
    assert_exact(zarr.open_array("dense.zarr/preprocessed/1")[0], coarse)
    assert PIL.Image.open("previews/dense.features.png").size == (29 + 12 + 33, 23 + 12 + 33)


@pytest.mark.parametrize("options", [f"{QUICK} --scales 1,1x2x2", "--net trunk --freeze --steps 100"])
def test_scales_and_frozen_networks(task, run, model, options):
    model.save("trunk")
    run(f"train volume.tif --scribbles scribbles.tif -o model {options}")
    trained = ps.Model.load("model")
    assert trained.scales == ((1, 1, 1), (1, 2, 2))[: 1 + ("scales" in options)]
    assert trained.training["score"]["mean_iou"] > 0.8
    assert (trained.predict(VOLUME) == TRUTH).mean() > 0.9


@pytest.mark.parametrize(("patch", "centre"), [(4, (2, 2, 2)), ((3, 4, 5), (1, 2, 2)), ((4, 6), (2, 3))])
def test_the_feed_takes_volumes_or_their_slices(task, patch, centre):
    feed = ps.PatchFeed("slices", "some", stack=True, patch=patch, batch_size=999, train=False)
    [(patches, _)] = feed
    np.testing.assert_array_equal(patches[:, 0, *centre], [*VOLUME[SCRIBBLES == 3], *VOLUME[SCRIBBLES == 7]])


def test_cuts_of_a_huge_volume_fit_a_screen():
    sheet = three_cuts(np.broadcast_to(np.uint8(5), (900, 3000, 70)), (1, 2, 3), (4, 1, 1), 0)
    assert 2000 < max(sheet.shape) <= 2048


def replace_slice(name, pixels):
    return lambda: tifffile.imwrite(name, pixels) if name.endswith("tif") else PIL.Image.fromarray(pixels).save(name)


TRAIN = f"train slices --stack --scribbles some -o new {QUICK}"


@pytest.mark.parametrize(
    ("damage", "command", "cause"),
    [
        (replace_slice("slices/3.png", VOLUME[0, 1:]), TRAIN, "slices/3.png: has 1 channel(s) of uint8 in 22x29"),
        (replace_slice("slices/3.png", VOLUME[0].astype(np.uint16)), TRAIN, "slices/3.png: has 1 channel(s) of uint16"),
        (replace_slice("slices/11.tif", VOLUME), TRAIN, "slices/11.tif: is a stack"),
        (replace_slice("some/12.png", TRUTH[0]), TRAIN, "some/12.png: there is no slice named 12"),
        (replace_slice("some/4.png", TRUTH[0, 1:]), TRAIN, "some/4.png: has 22x29 pixels, but slices/4.png has 23x29"),
        (replace_slice("s.tif", TRUTH[::2]), "train volume.tif --masks s.tif -o new", "6x23x29 pixels, but volume.tif"),
        (str, "train volume.tif --scribbles some -o new", "some: has 3 label images for the 11 slices"),
        (str, "train volume.tif --scribbles some/0.png -o new", "labels have all of its slices"),
        (str, "train slices --scribbles some -o new --spacing 5,1,1", "needs --stack"),
        (str, f"{TRAIN} --spacing 5,0,1", "three positive sizes"),
        (str, f"{TRAIN} --spacing 5,um,1", "three positive sizes"),
        (str, f"{TRAIN} --scales 1,2x2", "3 spatial axes"),
        (str, f"train slices --scribbles some -o new {QUICK}", "has 3 axes, but the images have 2"),
        (str, "predict model volume.tif -o new.png", "PNG can't hold a volume"),
        (str, "predict model slices -o new.png", "PNG can't hold a volume"),
        (str, "predict model slices -o slices/new.tif", "mix with the images"),
        (str, "predict model slices/0.png -o new.png", "slices/0.png: has 2 spatial axes, but the model takes 3"),
        (lambda: tifffile.imwrite("c.tif", VOLUME, imagej=True), "predict model c.tif -o new.tif", "--axes ZYX"),
        (lambda: tifffile.imwrite("c.tif", TRUTH, imagej=True), "train c.tif --masks c.tif -o new", "--axes ZYX"),
    ],
)
def test_bad_volumes_get_one_line_and_leave_nothing(task, run, model, damage, command, cause):
    model.save("model")
    damage()
    before = sorted(Path().rglob("*"))
    [line] = run(command, 1).splitlines()
    assert cause in line
    assert sorted(Path().rglob("*")) == before
