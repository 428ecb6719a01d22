"""Labels and results land on the right pixels."""

import itertools
import json
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pytest
import SimpleITK
import tifffile
import zarr
from image_files import AFFINE, noise, save_nifti, save_ome_zarr, save_plate, threshold, thresholded
from ome_zarr_models import open_ome_zarr
from PIL import ImageOps
from test_geojson import box, qupath, save
from vendor_files import save_leica

import patchsweep as ps
from patchsweep.formats.labelled import LabelledImages
from patchsweep.formats.readers.choice import Choice

pytestmark = [pytest.mark.usefixtures("in_a_folder"), pytest.mark.filterwarnings("ignore::patchsweep.Notice")]
VOLUME = noise(5, 7, 11)


def assert_on_their_pixels(images, labels, channel=0, **options):
    """For labels that are `thresholded` pixels."""
    data = LabelledImages.load(images, labels, None, choice=Choice(**options))
    assert data.class_counts().min() > 0
    for image, target in zip(data.images, data.targets, strict=True):
        image, target = np.asarray(image)[channel], np.asarray(target)
        np.testing.assert_array_equal(target[target >= 0], image[target >= 0] > 128)


def save_turned(path, pixels, orientation):
    """Return the pixels as a photo editor shows them."""
    (exif := PIL.Image.Exif())[274] = orientation
    PIL.Image.fromarray(pixels).save("shown.png", exif=exif)
    if path.endswith("tif"):
        tifffile.imwrite(path, pixels, extratags=[(274, "H", 1, orientation, True)])
    else:
        PIL.Image.fromarray(pixels).save(path, exif=exif)
    return np.asarray(ImageOps.exif_transpose(PIL.Image.open("shown.png")))


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize(("name", "size"), [("a.png", (23, 31)), ("a.tif", (29, 29))])
def test_labels_follow_the_stored_or_the_upright_pixels(name, size, orientation):
    upright = save_turned(name, stored := noise(*size), orientation)
    tifffile.imwrite("napari.tif", thresholded(stored).astype(np.uint32))
    PIL.Image.fromarray(thresholded(upright)).save("gimp.png")
    PIL.Image.fromarray(thresholded(stored)).save("stored.png")
    save_turned("tagged.png", thresholded(stored), orientation)
    for labels in ("napari.tif", "gimp.png", "tagged.png", thresholded(upright)):
        assert_on_their_pixels(name, labels)
    assert_on_their_pixels(name, "stored.png", orientation="stored")
    if upright.shape != stored.shape:
        with pytest.warns(ps.Notice, match="stored.png.*EXIF"):
            assert_on_their_pixels(name, "stored.png")
    else:
        tifffile.imwrite("script.tif", thresholded(upright))
        for labels in ("stored.png", "script.tif"):
            with pytest.raises(ps.Error, match=f"{labels}.*EXIF orientation {orientation}.*--orientation stored"):
                LabelledImages.load(name, labels, None)
        assert_on_their_pixels(name, "script.tif", orientation="upright")
    y, x = np.unravel_index(stored.argmax(), size)
    data = LabelledImages.load(name, save([qupath(box(int(x), int(y), int(x) + 1, int(y) + 1), "a")]), None)
    assert data.images[0][0][data.targets[0] == 0].tolist() == [stored.max()]


@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
@pytest.mark.parametrize("out", ["out.png", "out.tif", "out.ome.zarr"])
def test_results_lie_on_the_stored_pixels_and_carry_the_orientation(out, orientation):
    upright = save_turned("a.png", stored := noise(22, 31), orientation)
    tifffile.imwrite("mask.tif", mask := (noise(22, 31, seed=1) > 99).astype(np.uint8))
    ps.predict(threshold(), "a.png", out, where="mask.tif", orientation="stored", probabilities=True)
    read = {"png": PIL.Image.open, "tif": tifffile.imread, "zarr": lambda path: zarr.open_array(f"{path}/0")[...]}
    np.testing.assert_array_equal(read[out.rpartition(".")[2]](out), thresholded(stored) * mask)
    ps.predict(threshold(), "a.png", out, stride=3, overwrite=True)
    np.testing.assert_array_equal(ps.open_image(out)[0], thresholded(upright)[::3, ::3])
    tifffile.imwrite("truth.tif", thresholded(stored))
    assert ps.evaluate(out, masks="truth.tif").pixel_error == 0
    ps.predict(threshold(), "a.png", "upright.tif", orientation="upright")
    np.testing.assert_array_equal(tifffile.imread("upright.tif"), thresholded(upright))


def test_a_leica_slide_counts_from_its_bounds():
    save_leica("a.scn", colours := noise(70, 90, 3), top=192, left=128, canvas=512)
    np.testing.assert_array_equal(ps.open_image("a.scn")[...], colours.transpose(2, 0, 1))
    wanted, canvas = np.zeros((70, 90), np.uint8), np.zeros((512, 512), np.uint8)
    wanted[10:20, 30:50] = canvas[202:212, 158:178] = 1
    tifffile.imwrite("canvas.tif", canvas), tifffile.imwrite("thumbnail.tif", canvas[::2, ::2])
    other = {"type": "Feature", "geometry": box(158, 202, 178, 212), "properties": {"class": "a"}}
    for labels in (save([qupath(box(30, 10, 50, 20), "a")]), save([other], "b.geojson"), "canvas.tif", "thumbnail.tif"):
        if labels != "thumbnail.tif":
            np.testing.assert_array_equal(LabelledImages.load("a.scn", labels, None).targets[0] + 1, wanted)
        ps.predict(threshold(3), "a.scn", "out.tif", where=labels, overwrite=True)
        np.testing.assert_array_equal(tifffile.imread("out.tif"), thresholded(colours[..., 0]) * wanted)


def test_qupaths_detections_are_no_labels():
    def computed(geometry, kind):
        return {"type": "Feature", "geometry": geometry, "properties": {"classification": {"name": "Positive"}} | kind}

    cells = [computed(box(1, 1, 4, 4), {"objectType": kind}) for kind in ("cell", "detection", "tile", "tmaCore")]
    cells.append(computed(box(1, 1, 4, 4), {}) | {"id": "PathCellObject"})
    with pytest.warns(ps.Notice, match="left out 5 detection"):
        data = LabelledImages.load(VOLUME[0], save([qupath(box(0, 0, 6, 5), "Tumor"), *cells]), None)
    assert (data.classes.names, data.class_counts().tolist()) == (("Tumor",), [30])
    assert LabelledImages.load(VOLUME[0], save(cells), None).classes.names == ("Positive",)


@pytest.mark.parametrize(("labels", "names"), [((0, 1), None), (("water", "land"), "0=water,1=land")])
def test_class_zero_of_shapes_is_a_class(labels, names):
    shapes = [
        {"type": "Feature", "geometry": box(4 * n, 0, 4 * n + 2, 5), "properties": {"class": c}}
        for n, c in enumerate(labels)
    ]
    tifffile.imwrite("a.tif", VOLUME[0])
    model = ps.train("a.tif", save(shapes), classes=names, steps=1, holdout=0)
    assert (model.classes.values, model.classes.unlabelled) == ((0, 1), 255)
    assert ps.evaluate(np.zeros((7, 11), np.uint8), "a.geojson", classes=names).confusion.tolist() == [[10, 0], [10, 0]]
    ps.features(threshold(), "a.tif", "a.zarr", where="a.geojson")
    assert zarr.open_array("a.zarr/labels").shape == (20,)


def test_names_may_hold_any_space():
    names = ("red\xa0cell", "red cell", "\u0645\u06cc\u200c\u0631")
    data = LabelledImages.load(
        VOLUME[0], save([qupath(box(n, 0, n + 1, 5), name) for n, name in enumerate(names)]), None
    )
    assert (data.classes.names, data.class_counts().tolist()) == (names[1:], [10, 5])


TURNS = [
    np.column_stack([order, signs])
    for order in itertools.permutations(range(3))
    for signs in ((1, -1, 1), (-1, -1, -1))
]


@pytest.mark.parametrize("turn", TURNS)
def test_nifti_labels_may_be_stored_in_any_orientation(turn):
    save_nifti("a.nii", VOLUME)
    nibabel.save(nibabel.Nifti1Image(thresholded(VOLUME).T, AFFINE).as_reoriented(turn), "labels.nii")
    assert_on_their_pixels("a.nii", "labels.nii")
    ps.predict(threshold(rank=3), "a.nii", "out.nii", where="labels.nii")
    assert ps.evaluate("out.nii", masks="labels.nii").pixel_error == 0


@pytest.mark.parametrize("codes", [(1, 2), (1, 1), (0, 2), (1, 0), (2, 4), (0, 0)])
@pytest.mark.parametrize("stride", [1, 2])
def test_nifti_results_keep_both_forms_as_itk_reads_them(codes, stride):
    scan, moved = nibabel.Nifti1Image(VOLUME.T, None), AFFINE + np.outer([12, -30, 7, 0], [0, 0, 0, 1])
    scan.set_qform(AFFINE, codes[0]), scan.set_sform(moved, codes[1])
    nibabel.save(scan, "a.nii.gz")
    ps.predict(threshold(rank=3), "a.nii.gz", "out.nii.gz", stride=stride)
    given, made = map(SimpleITK.ReadImage, ("a.nii.gz", "out.nii.gz"))
    places = (
        made.TransformIndexToPhysicalPoint((3, 2, 1)),
        given.TransformIndexToPhysicalPoint((3 * stride, 2 * stride, stride)),
    )
    np.testing.assert_allclose(*places, atol=1e-4)
    if any(codes):
        np.testing.assert_allclose(nibabel.load("out.nii.gz").affine[:, 3], nibabel.load("a.nii.gz").affine[:, 3])
    SimpleITK.WriteImage((given > 128) + 1, "drawn.nii.gz")
    assert_on_their_pixels("a.nii.gz", "drawn.nii.gz")


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_a_scale_factor_that_is_only_rounding_leaves_labels_whole(dtype):
    labels = VOLUME % 4
    nibabel.save(nibabel.Nifti1Image(labels.T * 7.0 / 7, AFFINE, dtype=dtype), "labels.nii")
    nibabel.save(nibabel.Nifti1Image(labels.T / 2, AFFINE, dtype=dtype), "halves.nii")
    assert nibabel.load("labels.nii").dataobj.slope != 1
    np.testing.assert_array_equal(LabelledImages.load(VOLUME[None], None, "labels.nii").targets[0], labels)
    with pytest.raises(ps.Error, match="whole numbers"):
        LabelledImages.load(VOLUME[None], None, "halves.nii")


@pytest.mark.parametrize("size", [2, 3, 4, 5])
@pytest.mark.parametrize("axes", ["ZYX", "TYX", "CYX", "ZCYX", "TCYX", "TZCYX"])
def test_a_napari_layer_has_its_images_whole_shape(axes, size):
    plane = noise(*[1 if axis == "C" else size for axis in axes[:-2]], 7, 11)
    pixels = np.broadcast_to(plane, (*[size] * (len(axes) - 2), 7, 11))
    tifffile.imwrite("a.tif", pixels, imagej=True, metadata={"axes": axes})
    labels = thresholded(pixels).astype(np.uint32) * (noise(*pixels.shape, seed=1) > 150)  # on any channel
    tifffile.imwrite(
        "layer.tif",
        labels,
        compression="zlib",
        photometric="rgb" if size in (3, 4) else None,
        planarconfig="separate" if size in (3, 4) else None,
    )
    np.save("layer.npy", labels)
    for name in ("layer.tif", "layer.npy"):
        assert_on_their_pixels("a.tif", name)
    if "T" in axes:
        assert_on_their_pixels("a.tif", "layer.tif", time=1)
    ps.predict(threshold(), "a.tif", "out.tif", where="layer.tif", channels=0 if "C" in axes else None)
    is_painted = labels.any(axes.index("C")) if "C" in axes else labels > 0
    np.testing.assert_array_equal(tifffile.imread("out.tif") > 0, is_painted)
    score = ps.evaluate("out.tif", "layer.tif")
    assert (score.pixels, score.pixel_error) == (is_painted.sum(), 0)


def test_three_unnamed_planes_beside_as_many_labels_are_ambiguous():
    for name, pixels in (("a.tif", VOLUME[:3]), ("layer.tif", thresholded(VOLUME[:3]).astype(np.uint32))):
        tifffile.imwrite(name, pixels, photometric="rgb", planarconfig="separate")
    with pytest.raises(ps.Error, match="--axes ZYX or --axes CYX"):
        LabelledImages.load("a.tif", "layer.tif", None)
    assert_on_their_pixels("a.tif", "layer.tif", axes="ZYX")
    with pytest.raises(ps.Error, match="different classes on different channels"):
        LabelledImages.load("a.tif", "layer.tif", None, choice=Choice("CYX"))


@pytest.mark.parametrize("count", [2, 5])
def test_channels_last_with_no_names_ask_for_their_axes(count):
    tifffile.imwrite("a.tif", pixels := noise(40, 48, count), photometric="minisblack")
    for call in (lambda: ps.train("a.tif", thresholded(pixels[..., 0])), lambda: threshold().predict("a.tif")):
        with pytest.raises(ps.Error, match=r"--axes.*YXC"):
            call()
    assert_on_their_pixels("a.tif", thresholded(pixels[..., 0]), axes="YXC")


def save_numbered(pattern, numbers, planes):
    for number, plane in zip(numbers, planes, strict=True):
        Path(pattern).parent.mkdir(exist_ok=True)
        PIL.Image.fromarray(plane).save(pattern.format(number))


@pytest.mark.parametrize(
    ("slices", "masks", "is_refused"),
    [
        ([0, 1, 3, 4, 5], [0, 1, 2, 3, 5], True),
        ([0, 1, 2, 3, 4], [1, 2, 3, 5, 6], True),
        ([5, 6, 7, 8, 9], [6, 7, 8, 9, 10], True),
        ([0, 1, 3, 4, 5], [0, 1, 3, 4, 5], False),
        ([0, 1, 2, 3, 4], [1, 2, 3, 4, 5], False),
        ([100, 110, 120, 130, 140], [0, 1, 2, 3, 4], False),
    ],
)
def test_a_gap_among_slices_never_shifts_the_labels(slices, masks, is_refused):
    save_numbered("slices/run2_z{}.png", slices, VOLUME)
    save_numbered("masks/mask{:03}.png", masks, thresholded(VOLUME))
    if is_refused:
        with pytest.raises(ps.Error, match="masks: is not numbered as slices is"):
            LabelledImages.load("slices", "masks", None, stack=True)
    else:
        target = LabelledImages.load("slices", "masks", None, stack=True).targets[0]
        np.testing.assert_array_equal(target, VOLUME > 128)


def test_lists_with_a_gap_are_not_paired_in_order():
    save_numbered("images/{}.png", range(3), VOLUME[:3])
    save_numbered("masks/{}.png", (0, 2, 3), thresholded(VOLUME[:3]))
    with pytest.raises(ps.Error, match=r"2\.png: is listed for .*1\.png"):
        LabelledImages.load(*(sorted(Path(name).iterdir()) for name in ("images", "masks")), None)


def scales_of(path):
    group = zarr.open_group(path, mode="r")
    return dict(group.attrs.get("ome", group.attrs))["multiscales"][0]


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("shape", [(5, 1, 1), (1, 2, 1), (1, 1, 5), (1, 1, 1)])
def test_an_ome_zarr_result_keeps_its_sources_axes_and_units(shape, version):
    save_ome_zarr(
        "a.zarr", pixels := noise(*shape, 7, 11), "tczyx", [5, 1, 2, 500, 500], version, origin=[9, 0, 3, 2, 1]
    )
    group = zarr.open_group("a.zarr")
    said = json.loads(json.dumps(dict(group.attrs)).replace("second", "minute"))
    for axis in said.get("ome", said)["multiscales"][0]["axes"][3:]:
        axis["unit"] = "nanometer"
    group.attrs.update(said)
    ps.predict(threshold(shape[1]), "a.zarr", "out.zarr", probabilities=True)
    open_ome_zarr(zarr.open_group("out.zarr", mode="r"))
    np.testing.assert_array_equal(zarr.open_array("out.zarr/0"), thresholded(pixels[:, :1]), strict=True)
    for result in map(scales_of, ("out.zarr", "probabilities/out.zarr")):
        assert result["axes"] == scales_of("a.zarr")["axes"]
        scale, shift = result["datasets"][0]["coordinateTransformations"]
        np.testing.assert_allclose([scale["scale"], shift["translation"]], [[5, 1, 2, 500, 500], [9, 0, 3, 2, 1]])
    if shape[0] > 1:
        ps.predict(threshold(), "a.zarr", "one.zarr", time=3)
        assert scales_of("one.zarr")["datasets"][0]["coordinateTransformations"][1]["translation"][0] == 9 + 3 * 5


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_plate_keeps_its_wells(version):
    fields = {name: plane[None, None, None] for name, plane in zip(("B/3/0", "B/3/1", "C/7/0"), VOLUME, strict=False)}
    save_plate("plate.zarr", fields, version)
    ps.predict(threshold(), "plate.zarr", "out.zarr", areas=True)
    assert type(open_ome_zarr(zarr.open_group("out.zarr", mode="r"))).__name__ == "HCS"
    for name, pixels in fields.items():
        np.testing.assert_array_equal(zarr.open_array(f"out.zarr/{name}/0"), thresholded(pixels), strict=True)
        assert f'({name})",bright,2,{(pixels > 128).sum()},' in Path("out.areas.csv").read_text()
    assert ps.open_image("out.zarr", series=2).class_names == {1: "dark", 2: "bright"}
    ps.predict(threshold(), "plate.zarr", "one.zarr", series=2)
    np.testing.assert_array_equal(zarr.open_array("one.zarr/0"), thresholded(fields["C/7/0"]))
