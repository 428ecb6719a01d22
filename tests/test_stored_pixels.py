"""The pixels are the stored ones: display LUTs, missing pixels, damage and calibration."""

import logging
import struct
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import PIL.Image
import pytest
import rasterio
import skimage.data
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from image_files import noise, save_raster, threshold
from scipy.ndimage import gaussian_filter
from vendor_files import save_micromanager

import patchsweep as ps
from patchsweep.formats.labelled import LabelledImages

pytestmark = pytest.mark.usefixtures("in_a_folder")
RGB, RAMP = noise(3, 37, 53), np.arange(256)
GREY = (gaussian_filter(RGB[0].astype(float), 3) * 8 % 256).astype(np.uint8)
LUTS = {
    "green": np.array([0 * RAMP, RAMP, 0 * RAMP]),
    "fire": np.array([2 * RAMP, 2 * RAMP - 200, 4 * RAMP - 765]).clip(0, 255),
    "HiLo": np.column_stack([(0, 0, 255), np.tile(RAMP[1:-1], (3, 1)), (255, 0, 0)]),
    "inverted": np.tile(RAMP[::-1], (3, 1)),
    "random": noise(3, 256),
}


def seen(path, **options):
    return np.asarray(ps.open_image(path, **options).measurements())


@pytest.mark.parametrize("name", LUTS)
def test_a_display_lut_is_not_data(name):
    lut = {"photometric": "palette", "colormap": LUTS[name].astype(np.uint16) * 257}
    tifffile.imwrite("fiji.tif", GREY, imagej=True, **lut)
    tifffile.imwrite("channels.ome.tif", RGB[:2], metadata={"axes": "CYX"}, **lut)
    tifffile.imwrite("stack.tif", RGB, imagej=True, metadata={"axes": "ZYX"}, **lut)
    np.testing.assert_array_equal(seen("fiji.tif"), GREY[None], strict=True)
    np.testing.assert_array_equal(seen("channels.ome.tif"), RGB[:2], strict=True)
    np.testing.assert_array_equal(seen("channels.ome.tif", channels=1), RGB[1:2], strict=True)
    if name != "random":
        np.testing.assert_array_equal(seen("stack.tif"), RGB[None], strict=True)
    for path in ("a.png", "a.tif") if name in ("green", "fire", "HiLo") else ():
        (picture := PIL.Image.fromarray(GREY)).putpalette(LUTS[name].T.astype(np.uint8).tobytes())
        picture.save(path)
        np.testing.assert_array_equal(seen(path), GREY[None], strict=True)


@pytest.mark.parametrize("photograph", ["astronaut", "immunohistochemistry", "camera"])
def test_an_indexed_photograph_keeps_its_colours(photograph):
    picture = PIL.Image.fromarray(getattr(skimage.data, photograph)()[:200, :300]).convert("RGB").quantize(256)
    colours = np.asarray(picture.convert("RGB")).transpose(2, 0, 1)[: 1 if photograph == "camera" else 3]
    picture.save("a.png"), picture.save("a.tif")
    for name in ("a.png", "a.tif"):
        np.testing.assert_array_equal(seen(name), colours)


def test_imagejs_8_bit_colour_keeps_its_colours():
    picture = PIL.Image.fromarray(skimage.data.astronaut()).quantize(256)
    order = np.random.default_rng(0).permutation(256)
    table = np.reshape(picture.getpalette(), (-1, 3))[order.argsort()].T.astype(np.uint16) * 257
    tifffile.imwrite("a.tif", order.astype(np.uint8)[picture], imagej=True, photometric="palette", colormap=table)
    np.testing.assert_array_equal(seen("a.tif"), np.asarray(picture.convert("RGB")).transpose(2, 0, 1))


def sidecar(name, body):
    Path(f"{name}.aux.xml").write_text(f"<PAMDataset>{body}</PAMDataset>")


def by_band(*values):
    return "".join(
        f'<PAMRasterBand band="{n}"><NoDataValue>{value}</NoDataValue></PAMRasterBand>'
        for n, value in enumerate(values, 1)
    )


def with_alpha(alpha):
    return lambda name: save_raster(
        name, np.vstack([FEW, alpha[None].astype(np.uint8)]), photometric="RGB", alpha="YES"
    )


def with_mask_file(name):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        save_raster(name, FEW, RGB[0] > 90)
    assert Path(f"{name}.msk").is_file()


FEW = RGB % 3
RASTERS = {
    "nodata": lambda name: save_raster(name, FEW, nodata=0),
    "a marker": lambda name: save_raster(name, np.where(FEW, RGB, np.int16(-9999)), nodata=-9999),
    "a mask over nodata": lambda name: save_raster(name, FEW, RGB[0] > 90, nodata=0),
    "a mask file": with_mask_file,
    "nodata beside it": lambda name: (save_raster(name, FEW, nodata=1), sidecar(name, by_band(2, 2, 2))),
    "nodata by band": lambda name: (save_raster(name, FEW), sidecar(name, by_band(0, 1, 2))),
    "a colour for nodata": lambda name: (
        save_raster(name, FEW),
        sidecar(name, '<Metadata><MDI key="NODATA_VALUES">2 0 1</MDI></Metadata>'),
    ),
    "feathered alpha": with_alpha(np.tile((np.arange(53) * 30 - 200).clip(0, 255), (37, 1))),
    "a ramp of alpha": with_alpha(np.tile(np.linspace(-30, 255, 53).clip(0), (37, 1))),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, "a.tif") for kind in RASTERS]
    + [(kind, "a.png") for kind in ("nodata", "nodata by band", "a mask file", "feathered alpha")],
)
def test_missing_pixels_are_those_that_gdal_masks(kind, name):
    RASTERS[kind](name)
    with rasterio.open(name) as raster:
        is_missing = raster.dataset_mask() == 0
    assert 0 < is_missing.mean() < 0.5
    np.testing.assert_array_equal(np.isnan(seen(name)), [is_missing] * 3)
    np.testing.assert_array_equal(np.isnan(seen(name, channels=1)), [is_missing])
    np.testing.assert_array_equal(threshold(3).predict(name) == 0, is_missing)


def test_nodata_in_one_band_is_a_value_unless_it_is_far_from_the_others():
    save_raster("zero.tif", RGB * [[[0]], [[1]], [[1]]], nodata=0)
    assert not seen("zero.tif")[0].any()
    (marked := RGB.astype(np.int16))[0, :5] = -9999
    save_raster("marked.tif", marked, nodata=-9999)
    np.testing.assert_array_equal(seen("marked.tif"), np.where(marked < 0, np.median(RGB[0, 5:]), marked))
    on_a_worker = cloudpickle.loads(cloudpickle.dumps(ps.open_image("marked.tif").measurements()))
    np.testing.assert_array_equal(on_a_worker[...], seen("marked.tif"))


def test_a_mask_file_covers_the_overviews_and_the_labels():
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        save_raster("a.tif", np.ones((1, 64, 64), np.uint8).cumsum(1, np.uint8) % 2 + 1, np.indices((64, 64))[1] >= 16)
    assert LabelledImages.load(noise(64, 64), None, "a.tif").class_counts().sum() == 64 * 48
    with rasterio.open("a.tif", "r+") as raster:
        raster.build_overviews([2])
    np.testing.assert_array_equal(np.isnan(seen("a.tif", level=1)[0]), np.indices((32, 32))[1] < 8)


@pytest.mark.parametrize(
    ("options", "body"),
    [
        ({}, "<SRS>EPSG:32634</SRS><GeoTransform>500250,10,0,4600130,0,-10</GeoTransform>"),
        ({"crs": None}, "<SRS>EPSG:32633</SRS>"),
        ({}, '<Metadata><MDI key="STATISTICS_MEAN">3</MDI></Metadata>'),
    ],
)
def test_a_result_lies_where_gdal_puts_its_source(options, body):
    save_raster("a.tif", RGB[:1], **options)
    sidecar("a.tif", body)
    ps.predict(threshold(), "a.tif", "out.tif")
    with rasterio.open("a.tif") as source, rasterio.open("out.tif") as result:
        assert (result.crs, result.transform) == (source.crs, source.transform)


@pytest.mark.parametrize(
    ("dtype", "text", "marker"),
    [
        *[("i2", "-9999.0", -9999), ("i2", "nan", None), ("u1", "-9999", None), ("i2", "None", None)],
        *[("f4", "-3.40282e+38", np.finfo("f4").min), ("f4", "-9999,5", -9999.5), ("f4", "-1.#INF", None)],
    ],
)
def test_any_nodata_text_leaves_a_file_sound(dtype, text, marker, capfd):
    pixels = RGB[0].astype(dtype)
    pixels[:3] = marker or 7
    tifffile.imwrite("a.tif", pixels, extratags=[(42113, "s", 0, text, True)], metadata=None)
    assert np.isnan(seen("a.tif").astype(float)).sum() == 3 * 53 * bool(marker)
    assert not capfd.readouterr().err


def test_odd_text_in_a_tag_leaves_a_file_sound():
    tags = [(305, "s", 0, b"invalid \x81\x8d missing", True), (42112, "s", 0, b"<GDALMetadata>\xb5 & <", True)]
    tifffile.imwrite("a.tif", RGB[0], description=b"5 \xb5m, \x81", software=False, extratags=tags, metadata=None)
    np.testing.assert_array_equal(seen("a.tif")[0], RGB[0])


@pytest.mark.parametrize("odd", [b"\xb5", b"\x81", b"\x01"])
@pytest.mark.parametrize("dialect", ["ome", "imagej"])
def test_an_odd_byte_in_the_description_keeps_the_axes(dialect, odd):
    said = {"axes": "ZCYX"} | ({"Name": "a?b"} if dialect == "ome" else {"note": "a?b"})
    tifffile.imwrite("a.tif", stack := noise(3, 2, 9, 11), metadata=said, **{dialect: True})
    Path("a.tif").write_bytes(Path("a.tif").read_bytes().replace(b"a?b", b"a" + odd + b"b"))
    np.testing.assert_array_equal(seen("a.tif"), stack.swapaxes(0, 1))


def page_by_page(path, volume):
    with tifffile.TiffWriter(path) as tiff:
        for plane in volume:
            tiff.write(plane, metadata=None, contiguous=False)


def by_libtiff(path, volume):
    first, *others = map(PIL.Image.fromarray, volume)
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")


STACK = noise(6, 9, 11)
STACKS = {
    "pages": page_by_page,
    "libtiff": by_libtiff,
    "shaped": lambda path, volume: tifffile.imwrite(path, volume, compression="zlib"),
    "BigTIFF": lambda path, volume: tifffile.imwrite(path, volume, bigtiff=True, metadata=None, tile=(16, 16)),
    "ImageJ": lambda path, volume: tifffile.imwrite(path, volume, imagej=True, metadata={"axes": "ZYX"}),
    "packed ImageJ": lambda p, v: tifffile.imwrite(p, v, imagej=True, compression="zlib", metadata={"axes": "ZYX"}),
    "OME": lambda path, volume: tifffile.imwrite(path, volume, ome=True, metadata={"axes": "ZYX"}),
    "Micro-Manager": lambda p, v: save_micromanager(p, {(0, z, 0, 0): plane for z, plane in enumerate(v)}),
}


def whole_or_refused(content):
    Path("a.tif").write_bytes(content)
    try:
        np.testing.assert_array_equal(ps.open_image("a.tif")[...], STACK[None], strict=True)
    except ps.Error as error:
        return str(error).startswith("a.tif: ")
    return False


@pytest.mark.parametrize("kind", STACKS)
def test_a_cut_stack_never_opens_short_even_with_logging_off(kind):
    STACKS[kind]("a.tif", STACK)
    content = Path("a.tif").read_bytes()
    with tifffile.TiffFile("a.tif") as tiff:
        starts = [page.offset for page in tiff.pages]
    logging.disable(logging.CRITICAL)
    try:
        assert not whole_or_refused(content)
        assert sum(whole_or_refused(content[:length]) for length in (*starts, *range(0, len(content), 23))) > 20
    finally:
        logging.disable(logging.NOTSET)


@pytest.mark.parametrize("kind", ["shaped", "packed ImageJ", "OME"])
def test_a_stack_that_ends_before_its_description_says_is_refused(kind):
    STACKS[kind]("a.tif", STACK)
    content = bytearray(Path("a.tif").read_bytes())
    with tifffile.TiffFile("a.tif") as tiff:
        struct.pack_into("<I", content, tiff.pages[2].offset + 2 + 12 * len(tiff.pages[2].tags), 0)
    assert whole_or_refused(content)


@pytest.mark.parametrize("damage", [(b"</Pixels>", b"</Pixelz>"), (b"</OME>", b"      "), (b'SizeZ="6"', b'SizeZ="7"')])
def test_broken_ome_xml_is_refused(damage):
    STACKS["OME"]("a.tif", STACK)
    assert whole_or_refused(Path("a.tif").read_bytes().replace(*damage))


def test_a_broken_tag_that_the_pixels_depend_on_is_refused():
    tifffile.imwrite("a.tif", STACK[0].astype(np.int16), compression="zlib", predictor=True, metadata=None)
    Path("a.tif").write_bytes(
        Path("a.tif").read_bytes().replace(struct.pack("<HH", 317, 3), struct.pack("<HH", 317, 99))
    )
    with pytest.raises(ps.Error, match="tag 317"):
        ps.open_image("a.tif")


@given(st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), min_size=1, max_size=3))
def test_fuzzed_sidecars_and_micromanager_files_open_or_raise_our_error(changes):
    RASTERS["nodata by band"]("map.tif")
    STACKS["Micro-Manager"]("run.tif", STACK)
    for changed, opened in (("map.tif.aux.xml", "map.tif"), ("run.tif", "run.tif")):
        content = bytearray(Path(changed).read_bytes())
        for place, value in changes:
            content[place % len(content)] = value
        Path(changed).write_bytes(content)
        try:
            with warnings.catch_warnings(action="ignore"):
                assert ps.open_image(opened).measurements().ndim > 2
        except ps.Error as error:
            assert str(error).startswith(opened)
    Path("map.tif.aux.xml").unlink()


@pytest.mark.parametrize(
    ("summary", "spacing"),
    [({}, (2, 0.65, 0.65)), ({"PixelSize_um": 0.325, "z-step_um": -0.5}, (0.5, 0.325, 0.325))],
)
def test_micromanagers_voxels_and_channel_names(summary, spacing):
    planes = {(c, z, 0, 0): STACK[3 * c + z] for c in range(2) for z in range(3)}
    save_micromanager("run_MMStack.ome.tif", planes, ChNames=["DAPI", "GFP"], **summary)
    image = ps.open_image("run_MMStack.ome.tif", channels="GFP")
    np.testing.assert_array_equal(image[0], STACK[3:])
    assert (image.spacing, image.unit) == (pytest.approx(spacing, 1e-3), "um")


def test_micromanagers_positions_are_series_and_each_counts_once():
    planes = {(0, 0, t, p): STACK[3 * p + t] for t in range(3) for p in range(2)}
    save_micromanager("one/run_MMStack.ome.tif", planes)
    for position in range(2):
        own = {place: plane for place, plane in planes.items() if place[3] == position}
        save_micromanager(f"each/run_MMStack_Pos{position}.ome.tif", own, Positions=2)
    save_micromanager("alone/run_MMStack_Pos1.ome.tif", own, Positions=2)
    for name, times in (("", [0, 1]), ("_1", [2])):  # a full file goes on in the next
        own = {place: plane for place, plane in planes.items() if place[2] in times}
        save_micromanager(f"full/run_MMStack{name}.ome.tif", own, Frames=3)
    for name in ("each", "alone"):
        np.testing.assert_array_equal(ps.open_image(f"{name}/run_MMStack_Pos1.ome.tif", time=2)[0], STACK[5])
    for name in ("one", "full"):
        np.testing.assert_array_equal(ps.open_image(f"{name}/run_MMStack.ome.tif", series=1, time=2)[0], STACK[5])
    for name in ("one", "each", "full"):
        assert ps.predict(threshold(), name, f"{name}-out").pixels == STACK.size


@pytest.mark.parametrize(
    ("unit", "micrometres"),
    [(unit, 1) for unit in ("um", "micron", "Microns", "\\u00B5m", "\\u03BCm", "micrometre", "micrometers")]
    + [("nanometer", 1e-3), ("NM", 1e-3), ("\\u00C5", 1e-4), ("Angstroms", 1e-4), ("millimetres", 1e3)],
)
def test_imagejs_units_in_any_spelling_and_its_omitted_spacing(unit, micrometres):
    tifffile.imwrite("a.tif", STACK, imagej=True, resolution=(5, 5), metadata={"axes": "ZYX", "unit": unit})
    assert ps.open_image("a.tif").placement.micrometres() == pytest.approx(np.multiply((1, 0.2, 0.2), micrometres))


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("crs", ["EPSG:32633", "EPSG:25832+5783", "EPSG:2263", "EPSG:2222", "EPSG:27700", "EPSG:4326"])
def test_a_rasters_pixels_are_in_metres_whatever_its_unit(crs, version):
    save_raster("a.tif", RGB, crs=crs, GEOTIFF_VERSION=version)
    image, system = ps.open_image("a.tif"), rasterio.CRS.from_user_input(crs)
    size, unit = (10 * system.linear_units_factor[1], "m") if system.is_projected else (10, "")
    assert (image.spacing, image.unit) == (pytest.approx((size, size)), unit)
