from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from volume_files import TRUTH, VOLUME, save_slices

import patchsweep as ps
from patchsweep.learn.spacing import find_spacing

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")
NUMBERED = np.arange(2 * 5 * 7 * 11, dtype=np.uint16).reshape(2, 5, 7, 11)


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
