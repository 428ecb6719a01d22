"""From a Torch7 file to features at labelled pixels, and on to a classifier."""

import copy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import skimage.data
import tifffile
import torch
import zarr
from reference import assert_exact, box_averaged, each_pixel, each_scale, enliven, noise, yuv
from tasks import scene, small
from torch import nn
from torch7_files import Lua, Storage, batch_norm, container, conv, max_pool, save

import patchsweep as ps

RECIPE, PATCH = "YYYUUUVVVYYYYYYY", 12
MEAN, STD = [[0.45, -0.02, 0.03], [0.44, -0.01, 0.04]], [[0.25, 0.04, 0.06], [0.22, 0.03, 0.05]]
CONVERT = f"convert net.t7 -o model --patch {PATCH} --scales 1,2 --colour yuv --recipe {RECIPE}"
CONVERT += " --mean mean1 --mean mean2 --std std1,std2"
FEATURES = "features model photos --where labels --levels 4 -o out"


@pytest.fixture
def banks(tmp_path, monkeypatch):
    """Two branches that share their weights, each with its own batch statistics, and photographs with labels."""
    monkeypatch.chdir(tmp_path)
    layers = nn.Conv2d(16, 8, 5), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 20, 4), nn.BatchNorm2d(20)
    first = enliven(nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(20, 4), nn.LogSoftmax(1)))
    second = copy.deepcopy(first)
    second[1].running_mean += 0.5

    def stored(bank):
        stage = conv(bank[0], "cudnn"), batch_norm(bank[1], old=True), Lua("cudnn.ReLU"), max_pool(2)
        head = Lua("nn.Reshape", size=Storage([20])), Lua("nn.Linear", weight=bank[8].weight, bias=bank[8].bias)
        return container(
            "Sequential", *stage, conv(bank[4]), batch_norm(bank[5]), Lua("nn.ReLU"), *head, Lua("nn.LogSoftMax")
        )

    save(tmp_path / "net.t7", container("ParallelTable", stored(first), stored(second)), cuda=True)
    for scale in (0, 1):
        save(tmp_path / f"mean{scale + 1}", MEAN[scale])
        save(tmp_path / f"std{scale + 1}", np.array(STD[scale]), text=True)
    for folder in ("photos", "labels"):
        Path(folder).mkdir()
    for name, photo in (
        ("a.JPG", skimage.data.astronaut()[100:161, 180:255]),
        ("b.png", skimage.data.coffee()[::8, ::9]),
    ):
        PIL.Image.fromarray(photo).save(f"photos/{name}")
        greys = np.zeros(photo.shape[:2], np.uint8)
        greys[:4, :9], greys[20:30, 20:41], greys[33, 15], greys[-1, -3:], greys[40:44, 30:35] = 64, 127, 191, 255, 31
        PIL.Image.fromarray(greys).save(f"labels/{name[0]}.png")
    return first, second


@torch.no_grad()
def crop_and_forward(banks, photo, places):
    rgb, rows = np.moveaxis(np.asarray(PIL.Image.open(photo)), -1, 0) / 255, []
    for scale, bank, mean, std in zip((1, 2), banks, np.array(MEAN), np.array(STD), strict=True):
        planes = (yuv(box_averaged(rgb, scale)) - mean[:, None, None]) / std[:, None, None]
        planes = np.pad(planes[[*map("YUV".index, RECIPE)]], [(0, 0), (PATCH // 2,) * 2, (PATCH // 2,) * 2], "reflect")
        crops = (torch.tensor(planes[None, :, y : y + PATCH, x : x + PATCH]) for y, x in places // scale)
        rows.append(torch.cat([*map(copy.deepcopy(bank).double(), crops)]).numpy())
    return np.hstack(rows)


def test_from_a_torch7_file_to_the_features_of_labelled_photographs(banks, run):
    assert "8 features" in run(CONVERT)
    run(f"{FEATURES} --layer 8 --preprocessed")
    for photo in Path("photos").iterdir():
        group, greys = (
            zarr.open_group(f"out/{photo.stem}.zarr", mode="r"),
            np.asarray(PIL.Image.open(f"labels/{photo.stem}.png")),
        )
        classes = np.floor(greys / 255 * 4 + 0.5)
        places = np.argwhere(classes)
        np.testing.assert_array_equal(group["coordinates"], places)
        np.testing.assert_array_equal(group["labels"], classes[classes > 0])
        np.testing.assert_array_equal(
            group["index"], np.where(classes, np.cumsum(classes > 0).reshape(greys.shape), 0) - 1
        )
        assert set(group["labels"][...]) == {1, 2, 3, 4}
        assert_exact(group["features"][...], crop_and_forward([bank[:8] for bank in banks], photo, places))
        small_y = box_averaged(yuv(ps.open_image(photo)[...] / 255), 2)[0]
        assert_exact(group["preprocessed/1"][0], (small_y - MEAN[1][0]) / STD[1][0])
        picture = np.asarray(PIL.Image.open(f"out/previews/{photo.stem}.features.png"))
        assert np.ptp(picture[classes == 0], axis=1).max() == 0 < np.ptp(picture[classes > 0], axis=1).mean() - 20


def test_a_branch_skipped_layers_a_stride_and_patches_inside(banks, run):
    run(f"{CONVERT} --branch 2 --skip 2 --skip LogSoftMax")
    reduced = [nn.Sequential(banks[1][0], *banks[1][2:-1])] * 2
    run("features model photos/b.png -o dense.zarr --stride 3 --inside")
    run("features model photos/b.png -o rows --where labels --stride 3 --inside")
    dense, rows = zarr.open_group("dense.zarr", mode="r"), zarr.open_group("rows", mode="r")
    assert dense.attrs["patchsweep"]["origin"] == [12, 12]
    places = np.stack(np.mgrid[12:40:3, 12:58:3], -1)  # the photograph is 50 x 67
    assert_exact(
        dense["features"][...].reshape(8, -1).T, crop_and_forward(reduced, "photos/b.png", places.reshape(-1, 2))
    )
    labelled = places[np.asarray(PIL.Image.open("labels/b.png"))[12:40:3, 12:58:3] > 0]
    np.testing.assert_array_equal(rows["coordinates"], labelled)
    assert_exact(rows["features"][...], crop_and_forward(reduced, "photos/b.png", labelled))


def test_a_converted_classifier_predicts_by_the_mean_of_its_scales(banks, run):
    run(f"{CONVERT} --classes a,b,c,d")
    run("predict model photos -o out")
    scores = crop_and_forward(banks, "photos/b.png", np.argwhere(np.ones((50, 67))))
    assert (
        np.asarray(PIL.Image.open("out/b.png")).ravel() == (scores[:, :4] + scores[:, 4:]).argmax(1) + 1
    ).mean() > 0.999


def test_equal_weights_are_stored_once_and_statistics_can_be_measured(banks):
    model = ps.convert("net.t7", PATCH, "model", scales=(1, 2), recipe=RECIPE, fit="photos")
    first, second = ps.Model.load("model").graphs
    assert first.nodes[1].tensors["weight"] is second.nodes[1].tensors["weight"]
    values = np.hstack(
        [yuv(box_averaged(ps.open_image(path)[...] / 255, 2)).reshape(3, -1) for path in Path("photos").iterdir()]
    )
    np.testing.assert_allclose(
        [model.preprocess.mean[1], model.preprocess.std[1]], [values.mean(1), values.std(1)], atol=1e-6
    )


@pytest.mark.parametrize("kind", ["16 bits", "rgb", "palette", "jpeg", "float", "alpha", "2 bits"])
def test_levels_follow_the_files_own_white(kind, tmp_path):
    classes = np.arange(4, dtype=np.uint8).repeat(16)[None].repeat(16, 0)
    greys, path = PIL.Image.fromarray(classes * 85), tmp_path / "labels.png"
    if kind == "palette":
        greys = PIL.Image.fromarray(3 - classes)
        greys.putpalette([255] * 3 + [170] * 3 + [85] * 3 + [0] * 3)
    elif kind in ("float", "2 bits"):
        path = path.with_suffix(".tif")
        tifffile.imwrite(
            path, classes / 3 if kind == "float" else classes, bitspersample=2 if kind == "2 bits" else None
        )
    if path.suffix == ".png":
        greys = PIL.Image.fromarray(classes * np.uint16(21845)) if kind == "16 bits" else greys
        greys.convert({"rgb": "RGB", "jpeg": "RGB", "alpha": "RGBA"}.get(kind, greys.mode)).save(
            path, "JPEG" if kind == "jpeg" else "PNG"
        )
    PIL.Image.fromarray(classes).save(tmp_path / "image.png")
    ps.features(ps.convert(nn.Conv2d(1, 2, 1), 1), tmp_path / "image.png", tmp_path / "out.zarr", where=path, levels=3)
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "out.zarr", mode="r")["labels"], classes[classes > 0])


def test_bit_depths_grey_and_missing_pixels_give_a_converted_model_the_same_input(tmp_path):
    net, grey = nn.Conv2d(3, 2, 3), np.random.default_rng(0).integers(1, 256, (9, 11), np.uint8)
    model, expected = ps.convert(net, 3, mean=0.5), each_pixel(net, np.array([grey / 255 - 0.5] * 3), (3, 3))
    for image in (grey, np.array([grey] * 3), grey * np.uint16(257), grey / 255):
        assert_exact(model.features(image), expected)
    with pytest.raises(ps.Error, match="floats from 0 to 1"):
        model.features(grey * 1.0)
    grey[0, 0] = 0
    tifffile.imwrite(tmp_path / "a.tif", grey, extratags=[(42113, "s", 0, "0", True)])
    tifffile.imwrite(tmp_path / "all.tif", np.ones_like(grey))
    for where in (None, tmp_path / "all.tif"):
        ps.features(model, tmp_path / "a.tif", tmp_path / "out.zarr", where=where, overwrite=True)
        stored = zarr.open_array(tmp_path / "out.zarr/features")[...]
        stored = stored.T.reshape(2, 9, 11) if where else stored
        assert np.argwhere(np.isnan(stored).any(0)).tolist() == [[0, 0]]
        assert_exact(stored[:, 2:], expected[:, 2:])


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_reruns_empty_labels_and_a_bad_image(banks, run):
    run(CONVERT)
    PIL.Image.new("L", (67, 50)).save("labels/b.png")
    shutil.copy("photos/b.png", "photos/c.png")
    assert "Passed over 1 image" in run(FEATURES)
    assert zarr.open_array("out/b.zarr/features").shape == (0, 8)
    before = snapshot()
    assert "already has the features of 2 images" in run(FEATURES)
    run(CONVERT)
    assert "--overwrite" in run(f"{FEATURES} --layer 7", 1)
    assert snapshot() == before
    Path("photos/a.JPG").write_bytes(Path("photos/a.JPG").read_bytes()[:700])
    assert "a.JPG: is truncated" in run(f"{FEATURES} --layer 7 --overwrite", 1)
    assert [zarr.open_array(f"out/{name}.zarr/features").shape[1] for name in "ab"] == [8, 40]
    assert sorted(path.name for path in Path("out").iterdir()) == ["a.zarr", "b.zarr", "previews"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert net.t7 -o m --patch 12", "--branch 1 to 2"),
        ("convert net.t7 -o m --patch 12 --branch 3", "--branch 1 to 2"),
        ("convert net.t7 -o m --branch 1", "--patch"),
        ("convert net.t7 -o m --patch 9 --branch 1", "net.t7: layer '5' (Conv2d) does not run"),
        ("convert net.t7 -o m --patch 12 --branch 1 --colour yuv", "does not run on 3-channel"),
        ("convert net.t7 -o m --patch 12 --branch 1 --skip 40", "no layer '40'"),
        ("convert net.t7 -o m --patch 12 --branch 1 --classes a,b", "4 outputs"),
        ("convert net.t7 -o model --patch 12 --branch 1", "--overwrite"),
        ("convert mean1 -o m --patch 12", "mean1: holds no networks"),
        ("convert photos/b.png -o m --patch 12", "b.png: is truncated, damaged or not a Torch7 file"),
        ("convert absent.t7 -o m --patch 12", "absent.t7: no such file"),
        (f"{CONVERT} --mean net.t7", "net.t7: does not hold a mean"),
        (f"{CONVERT} --std mean1", "mean1: does not hold a std"),
        (f"{CONVERT} --mean 1,2,3", "3 scales"),
        (f"{FEATURES} --layer fc", "which has 1, 2, 3"),
        (f"{FEATURES} --memory 1MB", "too little"),
        (f"{FEATURES} --stride 0", "stride=0"),
        ("features model photos/a.JPG --where labels/b.png -o x.zarr", "labels/b.png: has 50x67"),
        ("features model photos/b.png --where photos/b.png --levels 4 -o x.zarr", "has colours"),
        ("features model photos/b.png -o keep.zarr --overwrite", "something other than patchsweep's results (thesis)"),
        ("features model photos/b.png -o photos/b.png --overwrite", "would replace the inputs"),
        ("features model photos --levels 4 -o out", "--where"),
        ("train photos --scribbles labels -o m --net model", "--freeze"),
        ("train photos --scribbles labels -o m --net model --freeze --scales 1", "scales can't be changed"),
        ("train photos --scribbles labels -o m --net model --freeze --colour rgb", "colour can't be changed"),
    ],
)
def test_bad_requests_get_one_line_and_change_nothing(command, message, banks, run):
    run(CONVERT)
    Path("keep.zarr").mkdir()
    Path("keep.zarr/thesis").touch()
    before, error = snapshot(), run(command, 1)
    assert message in error
    assert error.count("\n") == 1
    assert snapshot() == before


def test_features_that_the_disk_cannot_hold_are_refused_at_once(banks, run, monkeypatch):
    run(CONVERT)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "out/a.zarr: can't be written (its features need" in run(FEATURES, 1)
    assert not [*Path("out").rglob("*.*")]


def test_a_frozen_network_gives_an_ordinary_model(banks, run):
    run(f"{CONVERT} --layer 7")
    assert "--freeze" in run("predict model photos -o out", 1)
    run("train photos --scribbles labels --levels 4 -o frozen --net model --freeze --steps 600 --holdout 0")
    run("predict frozen photos -o out")
    assert np.unique(PIL.Image.open("out/a.png")).tolist() == [64, 128, 191, 255]
    assert ps.evaluate("out", "labels", levels=4).mean_iou > 0.9  # though one class has a pixel an image
    assert_exact(*(ps.Model.load(name).features("photos/a.JPG") for name in ("frozen", "model")))


@pytest.mark.parametrize(
    "options", [{"scales": (1, 2, 4)}, {"freeze": True}, {"freeze": True, "scales": (1, 2), "layer": "3"}], ids=str
)
def test_the_head_runs_on_the_scales_features(options, tmp_path):
    (image, scribbles, truth), net = scene(0), small(4, 6)[0]
    rgb = np.array([image, image // 2, 255 - image])
    ps.train(rgb, scribbles, net=net, patch=6, recipe="YYUV", steps=80, out=tmp_path / "model", **options)
    model = ps.Model.load(tmp_path / "model")
    assert (model.predict(rgb) == truth).mean() > 0.95
    assert model.training["score"]["mean_iou"] > 0.8
    if options.get("freeze"):

        def features_of(pixels, _):
            planes = yuv(pixels / 255)
            planes = (planes - planes.mean((1, 2), keepdims=True)) / planes.std((1, 2), keepdims=True)
            return each_pixel(net[:4] if "layer" in options else net, planes[[0, 0, 1, 2]], (6, 6))

        assert_exact(model.features(rgb), each_scale(rgb, options.get("scales", (1,)), features_of))


def test_a_coarse_scale_sees_what_one_patch_cannot():
    image = noise(64, 192) / 4
    image[::16, :96] += 3
    image[:, 96::16] += 3
    masks = np.indices(image.shape)[1] // 96
    right = [
        (
            ps.train(image, masks=masks, net=small, scales=scales, augment="none", steps=150).predict(image) == masks
        ).mean()
        for scales in ((1,), (1, 4))
    ]
    assert right[0] < 0.85 < 0.9 < right[1]


def test_an_unshareable_network_trains_and_its_layer_is_shown(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(
        "from torch import nn\nmake = lambda: (nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU()), 4)"
    )
    for name, pixels in zip(("image", "labels", "truth"), scene(0), strict=True):
        PIL.Image.fromarray(pixels).save(f"{name}.png")
    commands = (
        "train image.png --scribbles labels.png --net net.py:make --steps 80 -o m",
        "predict m image.png -o out.png",
    )
    for command in (*commands, "features m image.png -o out.zarr", "convert net.py:make -o converted"):
        assert "0' (Conv2d) can't be shared: it pads" in run(command)
    assert ps.evaluate("out.png", masks="truth.png").mean_iou > 0.9


def test_the_feed_gives_the_patches_that_the_sweeper_sees():
    image, labels = np.random.default_rng(0).integers(0, 256, (3, 13, 18), np.uint8), noise(13, 18) > 1
    options = {"patch": 6, "scales": (1, 2), "preprocess": ps.Preprocess(MEAN, STD, recipe="YVV")}
    ((patches, _),) = ps.PatchFeed(image, labels, batch_size=999, train=False, **options)
    assert patches.shape[1:] == (2, 3, 6, 6)
    assert_exact(patches.flatten(1).numpy(), ps.Sweeper(nn.Flatten(), **options).at(image, labels))
