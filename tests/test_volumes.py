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
from scipy.ndimage import gaussian_filter
from torch import nn

import patchsweep as ps
from patchsweep.formats.labelled import LabelledImages
from patchsweep.learn.batches import WindowBatches
from patchsweep.learn.built_in import BuiltIn
from patchsweep.learn.networks import PixelNetwork
from patchsweep.learn.previews import three_cuts
from patchsweep.learn.spacing import find_spacing

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")
QUICK = f"--net {__file__}:small --steps 60"


def small(channels, classes):
    layers = nn.Conv3d(channels, 8, 3), nn.BatchNorm3d(8), nn.ReLU(), ps.MaxPool3d((1, 2, 2)), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(32, classes)), (3, 6, 6)


def block(size=(11, 23, 29)):
    """A dark class and a bright one, either side of a tilted plane, with scribbles on every fourth slice."""
    z, _, x = np.indices(size)
    truth, scribbles = np.where(x < 9 + z, 3, 7).astype(np.uint8), np.zeros(size, np.uint8)
    scribbles[::4, 2::5] = truth[::4, 2::5]
    return (truth * 20 + np.random.default_rng(0).normal(0, 15, size)).clip(0, 255).astype(np.uint8), scribbles, truth


VOLUME, SCRIBBLES, TRUTH = block()
NUMBERED = np.arange(2 * 5 * 7 * 11, dtype=np.uint16).reshape(2, 5, 7, 11)


def save_slices(folder, volume, step=1, name="{}.png"):
    Path(folder).mkdir()
    for z in range(0, len(volume), step):
        PIL.Image.fromarray(volume[z]).save(Path(folder) / name.format(z))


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


def pages(path, volume):
    first, *others = map(PIL.Image.fromarray, volume)
    first.save(path, save_all=True, append_images=others)


def appended(path, volume):
    for plane in volume:
        tifffile.imwrite(path, plane, append=True)


OME_SIZES = {"PhysicalSizeZ": 0.05, "PhysicalSizeY": 8, "PhysicalSizeX": 4, "PhysicalSizeYUnit": "nm"}
SAVERS = {
    "plain": (lambda path: tifffile.imwrite(path, NUMBERED[0]), 1, None),
    "with a channel axis": (lambda path: tifffile.imwrite(path, NUMBERED[:1], compression="zlib"), 1, None),
    "pages": (lambda path: pages(path, NUMBERED[0]), 1, None),
    "appended": (lambda path: appended(path, NUMBERED[0]), 1, None),
    "ImageJ": (
        lambda path: tifffile.imwrite(
            path, NUMBERED.swapaxes(0, 1), imagej=True, resolution=(8, 4), metadata={"spacing": 2, "unit": "micron"}
        ),
        2,
        (2, 0.25, 0.125),
    ),
    "OME": (
        lambda path: tifffile.imwrite(
            path, NUMBERED, ome=True, metadata={"axes": "CZYX", "PhysicalSizeXUnit": "nm"} | OME_SIZES
        ),
        2,
        (50, 8, 4),
    ),
}


@pytest.mark.parametrize("kind", SAVERS)
def test_stacks_open_with_their_spacing_and_never_cut_short(kind):
    save, channels, spacing = SAVERS[kind]
    save("a.tif")
    image, content = ps.open_image("a.tif"), Path("a.tif").read_bytes()
    np.testing.assert_array_equal(image[...], NUMBERED[:channels])
    assert image.spacing == (spacing and pytest.approx(spacing))
    for length in range(0, len(content), 37):
        Path("a.tif").write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(ps.open_image("a.tif")[...], NUMBERED[:channels])
        except ps.Error as error:
            assert str(error).startswith("a.tif")


def test_public_stacks(public_data):
    for name in ("mri.tif", "z-series.ome.tif"):
        with PIL.Image.open(path := public_data / "formats/tiff" / name) as stack:
            planes = [stack.seek(z) or np.asarray(stack).astype(np.uint8) for z in range(stack.n_frames)]
        np.testing.assert_array_equal(ps.open_image(path)[...].astype(np.uint8), [planes])
    isbi = ps.open_image(public_data / "isbi2012/train/image")
    assert isbi.shape == (1, 30, 512, 512)
    np.testing.assert_array_equal(isbi[0, 10], PIL.Image.open(public_data / "isbi2012/train/image/10.png"))
    assert find_spacing(None, [isbi[...]]).sizes[0] >= 8


def test_axes_name_what_the_file_does_not():
    tifffile.imwrite("two.tif", NUMBERED)
    tifffile.imwrite("time.tif", NUMBERED[0], imagej=True, metadata={"axes": "TYX"})
    for name in ("two.tif", "time.tif"):
        with pytest.raises(ps.Error, match=f"{name}.*--axes"):
            ps.open_image(name)
    np.testing.assert_array_equal(ps.open_image("two.tif", "zcyx")[...], NUMBERED.swapaxes(0, 1))
    np.testing.assert_array_equal(ps.open_image("time.tif", "YXZ")[...], NUMBERED[:1].transpose(0, 3, 1, 2))
    for axes, cause in (("ZYX", "does not fit"), ("ZZYX", "must be"), ("QZYX", "must be")):
        with pytest.raises(ps.Error, match=cause):
            ps.open_image("two.tif", axes)


def test_unnamed_pages_are_channels_beside_2d_labels():
    tifffile.imwrite("bands.tif", VOLUME)
    PIL.Image.fromarray(TRUTH[5]).save("mask.png")
    model = ps.train("bands.tif", masks="mask.png", steps=1)
    assert (model.patch, model.graphs[0].channels) == ((54, 54), len(VOLUME))
    np.testing.assert_array_equal(model.predict("bands.tif"), model.predict(VOLUME))


def test_a_folder_is_a_volume_however_its_slices_were_saved():
    save_slices("slices", VOLUME, name="Slice {}.PNG")
    PIL.Image.fromarray(VOLUME[3]).convert("RGBA").save("slices/Slice 3.PNG")
    PIL.Image.fromarray(VOLUME[4]).convert("P").save("slices/Slice 4.PNG")
    Path("slices/._Slice 1.PNG").touch()
    np.testing.assert_array_equal(ps.open_image("slices")[...], VOLUME[None])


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
    preview = np.asarray(PIL.Image.open("previews/out.png")).astype(int)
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


def test_the_built_in_network_learns_what_only_other_slices_show():
    volume = np.random.default_rng(0).normal(size=(16, 1, 1)) + np.random.default_rng(1).normal(0, 0.1, (16, 24, 24))
    volume = np.kron(np.random.default_rng(0).choice([-1.0, 1.0], (16, 3, 3)), np.ones((1, 8, 8))) + volume / 9
    neighbours = np.pad(volume, [(1, 1), (0, 0), (0, 0)], "reflect")
    truth = (neighbours[2:] + neighbours[:-2] > 1).astype(np.uint8)
    assert (ps.train(volume, masks=truth, spacing=(10, 1, 1), steps=50).predict(volume) == truth).mean() > 0.9


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 1, 1), (7.9, 1, 1), (50, 4, 4), (1, 9, 1), (1, 3, 20)])
def test_the_built_in_network_sweeps_as_it_runs_on_patches(spacing):
    net = BuiltIn(1, 2, spacing).eval()
    volume = torch.randn(1, *(side + 1 for side in net.patch))
    swept = ps.Sweeper(net, net.patch)(volume)[:, *(side // 2 + 1 for side in net.patch)]
    assert_exact(swept, net.double()(volume[None, :, 1:, 1:, 1:].double())[0].detach().numpy())
    assert np.argmin(net.patch) == np.argmax(spacing)


@pytest.mark.parametrize("thickness", [1, 4, 10])
def test_spacing_is_estimated_where_no_file_gives_it(thickness):
    volume = gaussian_filter(np.random.default_rng(0).normal(size=(120, 96, 96)), 6, mode="wrap")[None, ::thickness]
    volume[0, 1, 2, 3] = np.nan
    z, y, x = find_spacing(None, [volume]).sizes
    assert (z, y, x) == (pytest.approx(thickness, rel=0.3), 1, 1)


@pytest.mark.parametrize("keep", [np.s_[::4, 5::9], np.s_[:, 3::9, 4::9], np.s_[:]])
def test_training_windows_keep_each_label_on_its_voxel(keep, monkeypatch):
    monkeypatch.setattr("patchsweep.learn.batches._JITTER", 0)
    volume, scribbles = np.random.default_rng(0).integers(1, 6, (37, 41, 43)), np.zeros((37, 41, 43), int)
    scribbles[keep] = volume[keep]
    graph, data = PixelNetwork(None, None, 1, 5, 1, (2, 1, 1)).initial, LabelledImages.load(volume, scribbles, None)
    for group in next(iter(WindowBatches(data, graph, ps.Preprocess([1], [1]), [(1, 1, 1), (1, 2, 3)], "all", 0))):
        centres = group.pixels[:, 0, 6:-5, 13:-12, 13:-12]
        assert group.places[0, :, 0].bincount().median() >= max(centres[0].numel() / 2, 2)
        assert centres[tuple(group.places)][:, 0].equal(group.targets.float())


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
