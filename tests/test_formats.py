import contextlib
import io
import struct
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageDraw, ImageOps

import patchsweep as ps
from patchsweep.formats import atomic, files
from patchsweep.formats.classes import parse_names
from patchsweep.formats.labelled import LabelledImages
from patchsweep.memory import parse_memory

PIXELS = np.random.default_rng(0).integers(0, 256, (23, 31, 3), np.uint8)
RED, BLUE = (255, 0, 0), (0, 0, 255)


def save(path, pixels, palette=None, **options):
    picture = PIL.Image.fromarray(pixels)
    if palette is not None:
        picture.putpalette(np.array(palette, np.uint8).tobytes())
    path.parent.mkdir(exist_ok=True)
    picture.save(path, **options)
    return path


def load_labels(*paths, **options):
    images = [np.zeros(ps.open_image(path).shape[1:]) for path in paths]
    return LabelledImages.load(images, list(paths), None, **options)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_sixteen_bit_values_are_kept(tmp_path, channels, suffix):
    pixels = np.resize(np.array([0, 255, 40_000, 65_535, 7], np.uint16), (6, 7, channels))
    layout = {
        "photometric": "rgb" if channels > 2 else "minisblack",
        "planarconfig": "contig",
        "extrasample": None if channels % 2 else 2,
    }
    imagecodecs.imwrite(tmp_path / f"a{suffix}", pixels.squeeze(), **layout if suffix == ".tif" else {})
    np.testing.assert_array_equal(ps.open_image(tmp_path / f"a{suffix}")[...], pixels.transpose(2, 0, 1), strict=True)


@pytest.mark.parametrize(
    "options",
    [{"byteorder": ">"}, {"tile": (16, 16), "compression": "lzw"}, {"bigtiff": True}, {"ome": True}, {"imagej": True}],
    ids=str,
)
def test_tiff_layouts_give_the_same_channels(tmp_path, options):
    planes = np.random.default_rng(0).integers(0, 60_000, (5, 23, 31), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", planes, metadata={"axes": "CYX"}, **options)
    np.testing.assert_array_equal(ps.open_image(tmp_path / "a.tif")[...], planes)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    path = save(tmp_path / f"a{suffix}", PIXELS, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(PIL.Image.open(path))).transpose(2, 0, 1)
    np.testing.assert_array_equal(ps.open_image(path)[...], expected)
    if orientation == 6:
        with pytest.raises(ps.Error, match=r"20x31 pixels.*31x23 pixels, upright by its EXIF orientation 6"):
            LabelledImages.load(path, save(tmp_path / "labels.png", PIXELS[:20, :, 0]), None)


def test_an_image_past_pillows_own_limit_opens(tmp_path):
    (tmp_path / "big.png").write_bytes(imagecodecs.png_encode(np.full((14_000, 14_000), 7, np.uint8), level=1))
    tifffile.imwrite(tmp_path / "big.tif", np.broadcast_to(np.uint8(7), (14_000, 14_000)), compression="zstd")
    assert [ps.open_image(tmp_path / name)[0, -1, -1] for name in ("big.png", "big.tif")] == [7, 7]


def test_an_absurd_header_is_refused_before_decoding(tmp_path):
    content = bytearray(save(tmp_path / "a.png", PIXELS).read_bytes())
    content[16:24] = struct.pack(">II", 10**6, 10**6)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ps.Error, match="claims 1000000x1000000x3"):
        ps.open_image(tmp_path / "a.png")


def test_opacity_and_palettes_do_not_change_what_a_network_sees(tmp_path):
    colours = PIXELS[0, :9]
    indices = PIXELS[..., 0] % 9
    rgba = np.dstack([colours[indices], np.full(indices.shape, 255, np.uint8)])
    for suffix in (".png", ".tif"):
        for path in (save(tmp_path / f"a{suffix}", rgba), save(tmp_path / f"p{suffix}", indices, colours)):
            np.testing.assert_array_equal(ps.open_image(path).measurements(), colours[indices].transpose(2, 0, 1))
    tifffile.imwrite(tmp_path / "infrared.tif", np.dstack([PIXELS, indices]), photometric="rgb")
    assert len(ps.open_image(tmp_path / "infrared.tif").measurements()) == 4


def test_a_broken_private_tag_does_not_hide_the_pixels(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, extratags=[(40_000, "s", 0, "a maker's note", True)])
    entry = struct.pack("<HH", 40_000, 2)
    (tmp_path / "a.tif").write_bytes((tmp_path / "a.tif").read_bytes().replace(entry, struct.pack("<HH", 40_000, 99)))
    np.testing.assert_array_equal(ps.open_image(tmp_path / "a.tif")[...], PIXELS.transpose(2, 0, 1))


def encoded(kind):
    buffer = io.BytesIO()
    if kind == "channels":
        tifffile.imwrite(buffer, PIXELS.transpose(2, 0, 1)[:2], imagej=True, metadata={"axes": "CYX"})
    elif kind == "stack":
        volume, metadata = PIXELS.transpose(2, 0, 1), {"axes": "ZYX", "spacing": 2.5, "unit": "nm"}
        tifffile.imwrite(buffer, volume, imagej=True, resolution=(3, 3), metadata=metadata)
    elif kind == "tiled":
        tifffile.imwrite(buffer, PIXELS, tile=(16, 16), compression="zlib")
    else:
        PIL.Image.fromarray(PIXELS).save(buffer, kind)
    return buffer.getvalue()


KINDS = ["PNG", "JPEG", "TIFF", "tiled", "channels", "stack"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_truncated_file_never_gives_other_pixels(tmp_path, kind):
    path, content, refused = tmp_path / "cut.img", encoded(kind), 0
    path.write_bytes(content)
    whole = ps.open_image(path)[...]
    for length in range(0, len(content), 13):
        path.write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(ps.open_image(path)[...], whole)
        except ps.Error as error:
            refused += str(error).startswith(str(path))
    assert refused > len(content) / 13 * 0.8


@settings(max_examples=300)
@given(st.sampled_from(KINDS), st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_fuzzed_images_open_or_raise_our_error(tmp_path, monkeypatch, kind, changes):
    monkeypatch.setattr("patchsweep.formats.images.MOST_VALUES", 1 << 22)
    content = bytearray(encoded(kind))
    for place, value in changes:
        content[place] = value
    (tmp_path / "fuzzed").write_bytes(content)
    with contextlib.suppress(ps.Error):
        assert ps.open_image(tmp_path / "fuzzed").measurements().ndim in (3, 4)


@settings(max_examples=300)
@given(st.text("0123456789,=#-. kKmMgGiIbBaf²\n", max_size=12) | st.text(max_size=8), st.booleans())
def test_fuzzed_options_parse_or_raise_our_error(text, is_colour):
    with contextlib.suppress(ps.Error):
        assert parse_memory(text) >= 1
    with contextlib.suppress(ps.Error):
        assert len(parse_names(text, is_colour)) == text.count(",") + 1


def test_memory_sizes():
    assert [*map(parse_memory, ("2GB", "1.5 gb", "512MiB", "64k", 1000, 2e9))] == [2e9, 1.5e9, 2**29, 64e3, 1e3, 2e9]


def test_folders_list_in_natural_order_without_litter(tmp_path):
    for name in ("10.png", "2.tif", "1.jpeg", "A.PNG", "._a.png", "Thumbs.db"):
        (tmp_path / name).touch()
    (tmp_path / "previews.png").mkdir()
    assert [path.name for path in files.list_images(tmp_path)] == ["1.jpeg", "2.tif", "10.png", "A.PNG"]
    (tmp_path / "2.png").touch()
    with pytest.raises(ps.Error, match="same stem"):
        files.list_images(tmp_path)


def test_files_pair_by_stem_and_a_label_needs_its_image(tmp_path):
    for name in ("images/a.JPG", "images/b.1.ome.tif", "images/c.png", "labels/A.png", "labels/b.1.png"):
        save(tmp_path / name, PIXELS)
    pairs = files.pair(tmp_path / "images", tmp_path / "labels", "image")
    assert [(a.name, b and b.name) for a, b in pairs] == [
        ("a.JPG", "A.png"),
        ("b.1.ome.tif", "b.1.png"),
        ("c.png", None),
    ]
    save(tmp_path / "labels/d.png", PIXELS)
    with pytest.raises(ps.Error, match=r"d\.png: there is no image named d"):
        files.pair(tmp_path / "images", tmp_path / "labels", "image")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a.png").write_text("old")
    with pytest.raises(ps.Error, match="No space"), atomic.writing(tmp_path / "a.png", tmp_path / "b.png") as partials:
        partials[0].write_text("new")
        raise OSError(28, "No space left on device")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.png": "old"}


STRIPES = np.repeat(np.array([0, 1, 2, 1], np.uint8), 6)[None].repeat(9, 0)


def test_labels_give_the_same_classes_however_they_are_saved(tmp_path):
    colours = np.array([(0, 0, 0), BLUE, RED], np.uint8)
    on_glass = np.dstack([np.where(STRIPES[..., None], colours[STRIPES], 255), (STRIPES > 0) * np.uint8(255)])
    forms = [
        (save(tmp_path / "grey.png", STRIPES), (1, 2)),
        (save(tmp_path / "deep.png", STRIPES * np.uint16(30_000)), (30_000, 60_000)),
        (save(tmp_path / "float.tif", STRIPES.astype("f4")), (1, 2)),
        (save(tmp_path / "palette.png", STRIPES, [(9, 9, 9), (200, 200, 200), (5, 5, 5)]), (1, 2)),
        (save(tmp_path / "palette.tif", STRIPES, colours), (1, 2)),
        (save(tmp_path / "rgb.png", colours[STRIPES]), (0x0000FF, 0xFF0000)),
        (save(tmp_path / "rgba.png", on_glass), (0x0000FF, 0xFF0000)),
    ]
    for path, values in forms:
        data = load_labels(path)
        assert data.classes.values == values
        np.testing.assert_array_equal(data.targets[0], STRIPES.astype(int) - 1)
    grey_as_rgb = save(tmp_path / "three.png", np.dstack([STRIPES] * 3))
    for mixed in ((tmp_path / "palette.tif", tmp_path / "rgb.png"), (tmp_path / "grey.png", grey_as_rgb)):
        np.testing.assert_array_equal(load_labels(*mixed).targets, [STRIPES.astype(int) - 1] * 2)


def test_masks_make_every_value_a_class_but_the_ignored(tmp_path):
    mask = np.array([[0, 1, 2, 255]], np.uint8).repeat(3, 1)
    path = save(tmp_path / "voc.png", mask, np.random.default_rng(0).integers(0, 256, (256, 3)))
    assert LabelledImages.load(mask, None, path).classes.values == (0, 1, 2, 255)
    data = LabelledImages.load(mask, None, path, ignore=255, names="2=c,0=a,1=b")
    assert (data.classes.values, data.classes.names, data.classes.unlabelled) == ((0, 1, 2), ("a", "b", "c"), 255)
    assert LabelledImages.load(mask, None, save(tmp_path / "bits.png", mask > 1)).classes.values == (0, 1)


@pytest.mark.parametrize(("mode", "ink"), [("RGB", RED), ("L", 255)])
def test_smoothed_edges_are_refused(tmp_path, mode, ink):
    picture = PIL.Image.new(mode, (400, 400))
    ImageDraw.Draw(picture).ellipse((50, 50, 350, 300), ink)
    picture.resize((100, 100), PIL.Image.Resampling.BOX).save(tmp_path / "smooth.png")
    with pytest.raises(ps.Error, match=r"smooth\.png: (colour #\w{6}|value \d+) at x=\d+, y=\d+"):
        load_labels(tmp_path / "smooth.png")


def test_a_thin_class_between_two_grey_levels_is_a_class():
    mask = np.array([[0, 0, 128, 255, 255]] * 4, np.uint8)
    assert LabelledImages.load(mask, None, mask).classes.values == (0, 128, 255)


def test_a_stray_colour_is_refused_unless_it_is_listed(tmp_path):
    pixels = np.array([(0, 0, 0), BLUE, RED], np.uint8)[STRIPES]
    pixels[4, 8] = (0, 200, 0)
    path = save(tmp_path / "stray.png", pixels)
    with pytest.raises(ps.Error, match=r"stray\.png: colour #00c800 at x=8, y=4"):
        load_labels(path)
    assert load_labels(path, names={RED: "a", BLUE: "b", "#00c800": "dot"}).classes.names == ("b", "dot", "a")


def test_ambiguous_labels_are_refused(tmp_path):
    one, other = (
        save(tmp_path / f"{n}.png", STRIPES, [(0, 0, 0), *c]) for n, c in enumerate([(RED, BLUE), (BLUE, RED)])
    )
    cases = [
        ([one, other], {}, "palette index"),
        ([save(tmp_path / "black.png", np.dstack([STRIPES // 2] * 3 + [STRIPES * 99]))], {}, "black and transparent"),
        ([save(tmp_path / "lossy.jpg", STRIPES)], {}, "JPEG"),
        ([save(tmp_path / "half.tif", STRIPES / np.float32(2))], {}, "0.5"),
        ([save(tmp_path / "empty.png", STRIPES * 0)], {}, "0 classes"),
        ([one], {"names": "a,b,c"}, "3 names"),
        ([one], {"names": "1=a"}, "value 2 at x=12, y=0 is not among"),
        ([one], {"names": "a,a"}, "repeated"),
        ([one], {"ignore": "red"}, "whole number"),
    ]
    for paths, options, message in cases:
        with pytest.raises(ps.Error, match=message):
            load_labels(*paths, **options)


def test_images_of_different_kinds_do_not_train_together():
    grey = PIXELS[..., 0]
    for other, message in ((PIXELS.transpose(2, 0, 1), "3 channel"), (grey * np.uint16(257), "bit depth")):
        with pytest.raises(ps.Error, match=f"image 1: .*{message}"):
            LabelledImages.load([grey, other], [grey % 3] * 2, None)
    with pytest.raises(ps.Error, match="channel first"):
        LabelledImages.load(PIXELS, grey % 3, None)


def test_public_pngs_agree_with_libpng(public_data):
    paths = sorted((public_data / "formats/png").glob("*.png"))
    assert len(paths) > 30
    for path in paths:
        image, expected = ps.open_image(path), np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
        actual, bits = image.measurements(), path.read_bytes()[24]
        if bits < 8 and image.palette is None:
            expected = expected // (255 // (2**bits - 1))
        np.testing.assert_array_equal(actual, expected.transpose(2, 0, 1)[: len(actual)], err_msg=path.name)


@pytest.mark.parametrize("name", ["shapes_lzw.tif", "shapes_lzw_tiled_planar.tif", "shapes_lzw_palette.tif"])
def test_public_tiffs_agree_with_pillow(public_data, name):
    path = public_data / "formats/tiff" / name
    expected = np.asarray(PIL.Image.open(path).convert("RGB")).transpose(2, 0, 1)
    np.testing.assert_array_equal(ps.open_image(path).measurements(), expected)


def test_public_masks_are_not_taken_for_smoothed(public_data):
    camvid = LabelledImages.load(public_data / "camvid/train", None, public_data / "camvid/trainannot", ignore=11)
    assert camvid.classes.values == tuple(range(11))
    root = public_data / "formats/voc-masks/official/2007_000129"
    assert LabelledImages.load(root.with_suffix(".jpg"), None, root.with_suffix(".png")).classes.values == (
        0,
        2,
        15,
        255,
    )
