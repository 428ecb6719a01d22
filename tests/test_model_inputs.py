"""A model gets what it was trained on: channels, axes, anatomical orientation and scale of values."""

from pathlib import Path

import nibabel
import numpy as np
import onnxruntime
import PIL.Image
import pytest
import tifffile
import torch
import zarr
from image_files import AFFINE, noise, save_nifti, thresholded
from scipy.ndimage import gaussian_filter
from tasks import scene
from test_alignment import TURNS
from torch import nn

import patchsweep as ps

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")
PLANES = dict(zip(("DAPI", "CD3", "CD8", "CD4"), noise(4, 21, 23), strict=True))
LABELS = thresholded(PLANES["DAPI"])


def train(images, labels, rank=2, **options):
    def net(channels, classes):
        return getattr(nn, f"Conv{rank}d")(channels, classes, (2, 3, 4)[-rank:]), (2, 3, 4)[-rank:]

    return ps.train(images, labels, **{"net": net, "steps": 2, "holdout": 0} | options)


def save_channels(path, order, names=None):
    Path(path).parent.mkdir(exist_ok=True)
    pixels, names = np.stack([PLANES[name] for name in order.split()]), (names or order).split()
    if ".ome" in path:
        tifffile.imwrite(path, pixels, photometric="minisblack", metadata={"axes": "CYX", "Channel": {"Name": names}})
    else:
        tifffile.imwrite(path, pixels, imagej=True, metadata={"axes": "CYX", "Labels": names})
    return path


@pytest.mark.parametrize("channels", [None, "CD8,DAPI", "2,0"])
def test_channels_are_matched_by_name(channels):
    model = train(save_channels("a.ome.tif", "DAPI CD3 CD8"), LABELS, channels=channels)
    wanted = model.probabilities("a.ome.tif")
    for other in (
        save_channels("b.ome.tif", "CD3 CD8 DAPI"),
        save_channels("c.tif", "CD4 CD8 CD3 DAPI", "cd4 cd8 cd3 Dapi"),
        save_channels("d.ome.tif", "DAPI CD3 CD8", "Ch1 Ch2 Ch3"),
        save_channels("e.tif", "DAPI CD3 CD8", "e_1.tif e_2.tif e_3.tif"),
    ):
        np.testing.assert_array_equal(model.probabilities(other), wanted, other)
    renamed = save_channels("f.ome.tif", "DAPI CD3 CD8", "Hoechst CD3 CD8")
    with pytest.raises(ps.Error, match=r"f\.ome\.tif: has the channels Hoechst, CD3, CD8.*DAPI.*--channels 0,1"):
        model.predict(renamed)
    np.testing.assert_array_equal(
        model.probabilities(ps.open_image(renamed, channels="2,0" if channels else "0,1,2")), wanted
    )


def test_training_images_and_patches_get_one_order_of_channels():
    orders = {"same": ["DAPI CD3", "DAPI CD3"], "mixed": ["DAPI CD3", "CD3 DAPI"]}
    paths = {k: [save_channels(f"{k}/{n}.ome.tif", each) for n, each in enumerate(own)] for k, own in orders.items()}
    same, mixed = (train(own, [LABELS] * 2) for own in paths.values())
    assert same.checksum == mixed.checksum
    further = [train(path, LABELS, net=same) for path in paths["mixed"]]
    assert further[0].checksum == further[1].checksum
    np.testing.assert_array_equal(*(ps.pack(name, f"{name}-out", patch=4, count=9)["train"][:][0] for name in orders))


@pytest.mark.parametrize("turn", TURNS[::3] + TURNS[-1:])
def test_volumes_are_turned_to_the_training_orientation_and_back(turn):
    scan = nibabel.Nifti1Image((volume := noise(7, 9, 12)).T, AFFINE)
    labels = nibabel.Nifti1Image(thresholded(volume).T * (volume.T % 3 == 0), AFFINE)
    for name, image in (("a", scan), ("labels", labels)):
        nibabel.save(image, f"same-{name}.nii")
        nibabel.save(image, f"{name}.nii"), nibabel.save(image.as_reoriented(turn), f"turned-{name}.nii")

    def turned(values):
        return np.stack([nibabel.apply_orientation(each.T, turn).T for each in values])

    model = train("a.nii", "labels.nii", rank=3)
    chances = turned(model.probabilities("a.nii"))
    np.testing.assert_array_equal(model.probabilities("turned-a.nii"), chances)
    ps.predict(model, "turned-a.nii", "out.nii", stride=(2, 1, 3), probabilities=True)
    result, source = nibabel.load("probabilities/out.nii"), nibabel.load("turned-a.nii")
    corner, far = nibabel.affines.apply_affine(np.linalg.inv(source.affine) @ result.affine, [[0] * 3, [1] * 3]).round()
    picks = [slice(int(start), None, int(step)) for start, step in zip(corner, far - corner, strict=True)]
    assert (far - corner).tolist() == [3, 1, 2]
    np.testing.assert_allclose(np.asarray(result.dataobj).T, chances[:, *picks[::-1]], atol=1e-5)

    features, mask = turned(model.features("a.nii")), turned([np.asarray(labels.dataobj).T])[0] > 0
    np.testing.assert_array_equal(model.features("turned-a.nii"), features)
    np.testing.assert_allclose(model.features("turned-a.nii", where=mask), features[:, mask].T, atol=1e-5)
    ps.features(model, "turned-a.nii", "map.zarr")
    ps.features(model, "turned-a.nii", "table.zarr", where="labels.nii")
    table = zarr.open_group("table.zarr", mode="r")
    np.testing.assert_allclose(zarr.open_array("map.zarr/features"), features, atol=1e-5)
    np.testing.assert_allclose(table["features"], features[:, mask].T, atol=1e-5)
    np.testing.assert_array_equal(table["coordinates"], np.argwhere(mask))
    np.testing.assert_array_equal(table["index"], np.where(mask, mask.cumsum().reshape(mask.shape) - 1, -1))

    both = [
        train(["a.nii", f"{name}-a.nii"], ["labels.nii", f"{name}-labels.nii"], rank=3) for name in ("same", "turned")
    ]
    assert both[0].checksum == both[1].checksum


def test_a_model_remembers_the_axes_that_it_was_given(run):
    sequences = noise(4, 5, 9, 12)
    save_nifti("a.nii", sequences), save_nifti("labels.nii", thresholded(sequences[0]))
    with pytest.raises(ps.Error, match="--axes CZYX"):
        train("a.nii", "labels.nii", rank=3)
    with pytest.raises(ps.Error, match="--axes CZYX"):
        ps.predict(train(sequences, thresholded(sequences[0]), rank=3), "a.nii", "out.nii")
    model = train("a.nii", "labels.nii", rank=3, axes="CZYX", out="model")
    run("predict model a.nii -o out.nii")
    np.testing.assert_array_equal(ps.open_image("out.nii")[0], model.predict(sequences))
    assert train("a.nii", "labels.nii", net=model).training["axes"] == model.training["axes"]
    tifffile.imwrite("last.tif", last := noise(21, 23, 5), photometric="minisblack")
    model = train("last.tif", LABELS, axes="YXC")
    np.testing.assert_array_equal(model.predict("last.tif"), model.predict(last.transpose(2, 0, 1)))


def field(seed, share=0.3, ground=200, signal=2500, noise=25):
    """Fluorescent blobs on this share of a 12-bit camera's field."""
    rng = np.random.default_rng(seed)
    smooth = gaussian_filter(rng.normal(size=(64, 64)), 3)
    is_blob = smooth > np.quantile(smooth, 1 - share)
    return np.where(is_blob, signal, ground) + rng.normal(0, noise, is_blob.shape), is_blob.astype(np.uint8) + 1


RESCALED = {
    "12 bits, then 16": (lambda x: x.astype("u2"), lambda x: (x * 16).astype("u2")),
    "12 bits, then 14": (lambda x: x.astype("u2"), lambda x: (x * 4).astype("u2")),
    "16 bits, then 12": (lambda x: (x * 16).astype("u2"), lambda x: x.astype("u2")),
    "0..255, then 0..1": (lambda x: (x / 16).astype("f4"), lambda x: (x / 4096).astype("f8")),
    "0..1, then 0..255": (lambda x: (x / 4096).astype("f4"), lambda x: (x / 16).astype("f4")),
    "0..1, then standardised": (lambda x: (x / 4096).astype("f4"), lambda x: (x - 900) / 1000),
    "Hounsfield, then offset": (lambda x: (x / 2 - 1100).astype("i2"), lambda x: (x / 2 - 76).astype("i2")),
    "Hounsfield, then 0..1": (lambda x: (x / 2 - 1100).astype("f4"), lambda x: (x / 4096).astype("f4")),
}


@pytest.mark.parametrize("change", RESCALED)
def test_another_scale_of_values_is_refused_and_another_field_is_not(change, run):
    (before, after), (pixels, labels) = RESCALED[change], field(0)
    model = train(before(pixels), labels, out="model")
    for options in ({"share": 0}, {"share": 0.002}, {"share": 0.99}, {"signal": 1200}, {"signal": 4000, "ground": 300}):
        assert model.predict(before(field(1, **options)[0])).shape == labels.shape
    assert model.predict(before(pixels) * 0).shape == labels.shape
    tifffile.imwrite("b.tif", after(field(1)[0]))
    assert "b.tif: has values from about" in run("predict model b.tif -o out.tif", 1)
    run("predict model b.tif -o out.tif --any-values")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), model.predict("b.tif", any_values=True))
    if "16" in change or "255" in change:  # a model without the record still has its statistics
        del model.training["spread"]
        model.predict(before(field(1, share=0)[0]))
        with pytest.raises(ps.Error, match="--any-values"):
            model.predict("b.tif")


def test_a_model_of_mixed_scales_says_so_and_takes_both():
    pixels, labels = field(0)
    with pytest.warns(ps.Notice, match="image 1: has values .* one scale"):
        model = train([pixels, pixels * 100], [labels] * 2)
    assert model.predict(pixels).shape == model.predict(pixels * 100).shape


@pytest.mark.parametrize(
    ("dtype", "fill"), [("f4", -9999), ("i2", -32768), ("f4", np.finfo("f4").min), ("f8", 9.96921e36)]
)
def test_an_undeclared_fill_is_named_and_its_option_is_remembered(dtype, fill):
    pixels, labels = field(0)
    (filled := pixels.astype(dtype))[:, :4] = fill
    tifffile.imwrite("a.tif", filled)
    with pytest.raises(ps.Error, match=r"a\.tif: has the value .* --nodata") as refusal:
        train("a.tif", labels)
    model = train("a.tif", labels, nodata=str(refusal.value).split("--nodata ")[1].partition(",")[0])
    assert model.preprocess.mean[0][0] == pytest.approx(filled[:, 4:].mean(dtype=float), rel=1e-5)
    np.testing.assert_array_equal(model.predict("a.tif") == 0, filled == filled[0, 0])
    clean = train(pixels.astype(dtype), labels)
    with pytest.raises(ps.Error, match="--nodata"):
        clean.predict(filled)
    assert clean.predict(ps.open_image(filled, nodata="none"), any_values=True).all()


def test_saturated_pixels_and_the_padding_of_a_ct_scan_are_data():
    pixels, labels = field(0)
    for dtype, value in (("u2", 65535), ("i2", -2000), ("i2", -999)):
        (own := (pixels - 1200 * (dtype == "i2")).astype(dtype))[:2] = value
        assert train(own, labels).predict(own).all()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L"])
def test_a_white_canvas_is_named_and_its_option_works(mode):
    image, scribbles, _ = scene(0)
    colours = np.full((8, 3), 255, np.uint8)
    colours[3], colours[7] = (0, 0, 0), (200, 0, 0)
    PIL.Image.fromarray(colours[scribbles]).convert(mode, dither=PIL.Image.Dither.NONE).save("s.png")
    with pytest.raises(ps.Error, match=r"s\.png: is mostly white .* --masks .* --ignore") as refusal:
        train(image, "s.png")
    assert len(train(image, None, masks="s.png", ignore=str(refusal.value).split("'")[1]).classes) == 2


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_an_export_takes_every_type_that_its_converted_model_does(dtype):
    model = ps.convert(nn.Conv2d(3, 2, 3), patch=3, scales=(1, 2), classes="a,b")
    ps.export(model, "m.onnx")
    photo = (noise(3, 9, 11) * {"u1": 1, "u2": 200.0, "f4": 1 / 255}[dtype]).astype(dtype)
    batch = np.float32([photo, noise(3, 9, 11)])
    exported = onnxruntime.InferenceSession("m.onnx").run(None, {"image": batch})[0]
    np.testing.assert_allclose(exported, [model.probabilities(photo), model.probabilities(noise(3, 9, 11))], atol=1e-5)


@pytest.mark.parametrize("command", ["predict weights a.png -o out.png", "convert weights --patch 3 -o m"])
def test_pytorchs_own_files_are_not_called_damaged(command, run):
    PIL.Image.fromarray(LABELS).save("a.png")
    for is_zip in (True, False):
        torch.save({"a": torch.zeros(1)}, "weights", _use_new_zipfile_serialization=is_zip)
        assert "weights: is a PyTorch file" in run(command, 1)
    with pytest.raises(ps.Error, match=r"not a Conv2d; ps.convert"):
        ps.predict(nn.Conv2d(1, 1, 1), "a.png", "out.png")
