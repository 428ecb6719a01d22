"""Results show: colour tables, display ranges and legends."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import rasterio
import tifffile
from image_files import noise, save_raster, threshold, thresholded

import patchsweep as ps

pytestmark = pytest.mark.usefixtures("in_a_folder")
STACK, ORANGE, BLUE = noise(5, 21, 23), [230, 159, 0], [86, 180, 233]


@pytest.mark.parametrize("value", [2, 1000])
@pytest.mark.parametrize("source", ["plane.tif", "stack.tif"])
def test_imagej_shows_each_class_in_its_colour(source, value):
    tifffile.imwrite("plane.tif", STACK[0]), tifffile.imwrite("stack.tif", STACK)
    ps.predict(threshold(classes=f"1=a,{value}=b"), source, "out.tif", probabilities=True)
    with tifffile.TiffFile("out.tif") as tiff:
        labels, table, said = tiff.asarray().astype(int), tiff.pages[0].colormap >> 8, tiff.imagej_metadata or {}
    low, high = said.get("min", 0), said.get("max", 255)
    entries = ((labels - low) * 256 / (high - low + 1) + 0.5).astype(int).clip(max=255)  # as ImageJ scales to its LUT
    np.testing.assert_array_equal(table.T[entries], np.array([ORANGE, BLUE])[thresholded(tifffile.imread(source)) - 1])
    with tifffile.TiffFile("probabilities/out.tif") as tiff:
        assert tiff.imagej_metadata["Ranges"] == (0, 1, 0, 1)


@pytest.mark.parametrize("value", [2, 1000])
@pytest.mark.parametrize("out", ["out.tif", "out.ome.tif"])
@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
def test_gdal_finds_a_colour_table(out, value):
    save_raster("a.tif", STACK[:1])
    ps.predict(threshold(classes=f"0=a,{value}=b"), "a.tif", out)
    with rasterio.open(out) as raster:
        assert [[*raster.colormap(1)[each][:3]] for each in (0, value)] == [ORANGE, BLUE]


def test_a_colour_table_for_viewers_does_not_change_what_labels_mean():
    tifffile.imwrite("a.tif", STACK[0])
    ps.predict(threshold(), "a.tif", "out.tif")
    PIL.Image.fromarray(thresholded(STACK[0])).convert("RGB").save("grey-as-rgb.png")
    assert ps.evaluate("out.tif", masks="grey-as-rgb.png").pixel_error == 0
    np.testing.assert_array_equal(ps.open_image("out.tif").measurements()[0], thresholded(STACK[0]))


def test_labels_that_were_drawn_under_a_dark_lut_still_show(one_thread):
    red = np.outer([257, 0, 0], np.arange(256)).astype(np.uint16)
    tifffile.imwrite("labels.tif", thresholded(STACK[0]), imagej=True, photometric="palette", colormap=red)
    tifffile.imwrite("a.tif", STACK[0])
    ps.predict(ps.train("a.tif", "labels.tif", steps=1), "a.tif", "out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        assert (tiff.pages[0].colormap.T[1:3] >> 8).tolist() == [ORANGE, BLUE]


def test_a_preview_has_each_classs_colour_and_name_below_it():
    tifffile.imwrite("a.tif", STACK[0])
    legends = []
    for names in ("a,b", "a,a much longer name"):
        ps.predict(threshold(classes=names), "a.tif", "out.tif", uncertainty=True, overwrite=True)
        legends.append(np.asarray(PIL.Image.open("previews/out.png"))[21:])
        assert all((legends[-1] == colour).all(2).sum() > 50 for colour in (ORANGE, BLUE))
    short, long = ((legend.max(2) < 99).sum() for legend in legends)
    assert 0 < short < long / 3
    assert (np.asarray(PIL.Image.open(Path("previews/out.uncertainty.png")))[21:] == [255, 40, 0]).all(2).any()
