import contextlib
import json
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from image_files import UTM, brightest, expected, noise, save_raster
from rasterio.features import rasterize
from rasterio.warp import transform_geom
from scipy.ndimage import label

import patchsweep as ps
from patchsweep.formats.geojson import Annotations
from patchsweep.formats.labelled import LabelledImages
from patchsweep.geometry import Region

pytestmark = pytest.mark.usefixtures("in_a_folder")
SIZE = (41, 59)
PIXELS = noise(*SIZE)


def box(left, top, right, bottom):
    return {
        "type": "Polygon",
        "coordinates": [[[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]],
    }


def qupath(geometry, name, **classification):
    said = {"classification": {"name": name} | classification} if name else {}
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": "annotation"} | said}


def save(features, path="a.geojson", **others):
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": features} | others))
    return path


def drawn(*features):
    return Annotations.read(Path(save(features))).drawn_on(ps.open_image(PIXELS), None)


@given(st.integers(0, 10**6))
def test_polygons_with_holes_agree_with_gdal_in_any_region(seed):
    rng = np.random.default_rng(seed)
    rings = [[*ring, ring[0]] for ring in rng.uniform(-15, 70, (2, rng.integers(3, 9), 2)).tolist()]
    rings[0][0] = rings[0][-1] = [20.3, 20.3]
    polygon = {"type": "Polygon", "coordinates": rings}
    image, whole = drawn(qupath(polygon, "a")), rasterize([polygon], SIZE)
    for tile in Region.of(SIZE).tiles((17, 23)):
        np.testing.assert_array_equal(image[0, *tile.index], whole[tile.index])


@given(st.integers(0, 10**6))
def test_lines_are_unbroken_and_stay_on_the_pixels_that_they_touch(seed):
    points = np.random.default_rng(seed).uniform(0, SIZE[::-1], (4, 2))
    line = {"type": "LineString", "coordinates": points.tolist()}
    image = drawn(qupath(line, "a"))
    assert label(image[0], np.ones((3, 3)))[1] == 1
    assert image[0][*points.astype(int).T[::-1]].all()
    assert rasterize([line], SIZE, all_touched=True)[image[0] > 0].all()
    np.testing.assert_array_equal(image[:, 9:30, 11:], image[...][:, 9:30, 11:])


def test_qupath_classes_keep_their_names_and_colours(run):
    PIL.Image.fromarray(PIXELS).save("a.png")
    features = [
        qupath(box(10, 10, 14, 15), "Tumor", color=[200, 0, 0]),
        qupath(box(5, 5, 30, 30), "stroma", colorRGB=-6895466),
        qupath({"type": "MultiPoint", "coordinates": [[50.5, 3.5], [99, 99]]}, "Tumor"),
        qupath(box(0, 0, 50, 40), None),
        qupath(box(0, 0, 50, 40), "Region*"),
    ]
    Path("a.geojson").write_text(json.dumps(features), "utf-8-sig")
    truth = np.zeros(SIZE, np.uint8)
    truth[5:30, 5:30], truth[10:15, 10:14], truth[3, 50] = 1, 2, 2
    np.testing.assert_array_equal(LabelledImages.load("a.png", "a.geojson", None).targets[0] + 1, truth)
    assert "Tumor" in run("train a.png --scribbles a.geojson -o model --steps 2")
    run("predict model a.png -o out.png")
    assert PIL.Image.open("out.png").getpalette()[3:9] == [150, 200, 150, 200, 0, 0]
    by_shapes = json.loads(run("evaluate out.png --scribbles a.geojson --json"))
    assert by_shapes == ps.evaluate("out.png", truth, classes="stroma,Tumor").as_dict()
    assert "Tumor: 3" in run("inspect a.geojson")


def test_truth_that_lacks_a_class_is_scored_by_name():
    tifffile.imwrite("a.tif", PIXELS)
    ps.predict(brightest(classes="1=b,7=a"), "a.tif", "out.ome.zarr")
    score = ps.evaluate("out.ome.zarr", save([qupath(box(0, 0, 30, 20), "a")]))
    assert score.iou == {"a": (expected(PIXELS)[:20, :30] == 7).mean()}
    with pytest.raises(ps.Error, match="--classes"):
        ps.evaluate(expected(PIXELS), "a.geojson")
    assert ps.evaluate(expected(PIXELS), "a.geojson", classes="1=b,7=a").iou == score.iou


def test_shapes_follow_a_stride_and_their_plane():
    tifffile.imwrite("a.tif", PIXELS)
    ps.predict(brightest(), "a.tif", "out.tif", stride=4)
    score = ps.evaluate("out.tif", save([qupath(box(9, 17, 41, 33), "low")]))
    assert (score.pixels, score.iou["low"]) == (32, (expected(PIXELS)[20:33:4, 12:41:4] == 1).mean())
    tifffile.imwrite("b.tif", noise(2, 5, *SIZE), imagej=True, metadata={"axes": "TZYX"})
    features = [qupath(box(0, 0, 2, 1) | {"plane": {"c": -1, "z": 3, "t": 1}}, "a"), qupath(box(4, 4, 5, 5), "b")]
    first, second = LabelledImages.load("b.tif", save(features), None).targets
    assert (np.argwhere(first >= 0).tolist(), np.argwhere(second >= 0).tolist()) == (
        [[0, 4, 4]],
        [[3, 0, 0], [3, 0, 1]],
    )


@pytest.mark.parametrize("crs", ["urn:ogc:def:crs:EPSG::32633", "urn:ogc:def:crs:OGC:1.3:CRS84", "EPSG:3857", None])
@pytest.mark.parametrize("field", ["Class", "id", "landcover"])
def test_qgis_shapes_land_on_the_map(crs, field):
    save_raster("map.tif", PIXELS[None])
    shapes = [(box(500_052, 4_599_903, 500_203, 4_599_801), 4), (box(500_301, 4_599_990, 500_422, 4_599_702), 30)]
    target = crs or "EPSG:4326"
    features = [
        {
            "type": "Feature",
            "geometry": transform_geom(UTM["crs"], target, shape),
            "properties": {"fid": 1, field: value},
        }
        for shape, value in shapes
    ]
    data = LabelledImages.load("map.tif", save(features, **{"crs": {"properties": {"name": crs}}} if crs else {}), None)
    np.testing.assert_array_equal(
        data.classes.encode(data.targets[0]), rasterize(shapes, SIZE, transform=UTM["transform"])
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([qupath(box(500, 500, 600, 600), "a")], "all lie outside"),
        ([qupath(box(0, 0, 9, 9), None)], "none of its shapes has a class"),
        ([qupath(box(0, 0, 9, float("nan")), "a")], "finite"),
        ([qupath({"type": "Circle"}, "a")], "not a kind of geometry"),
        ([qupath(box(0, 0, 9, 9) | {"plane": {"z": 2}}, "a")], "slice z=2"),
        (
            {
                "features": [
                    box(0, 0, 9, 9) | {"type": "Feature", "properties": {"a": 1, "b": 2}, "geometry": box(0, 0, 9, 9)}
                ]
            },
            "a, b",
        ),
        ({"images": []}, "not GeoJSON"),
    ],
)
def test_bad_shapes_name_the_file_and_the_cause(content, cause):
    Path("a.geojson").write_text(json.dumps(content))
    with pytest.raises(ps.Error, match=f"a.geojson: .*{cause}"):
        ps.train(PIXELS, "a.geojson")


JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.sampled_from(["", "a", "Point", "Polygon", "Feature", "EPSG:1234"]),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(["name", "z", "type", "color"]), inner),
    max_leaves=8,
)


@settings(max_examples=300)
@given(st.sampled_from(["coordinates", "type", "plane", "classification", "properties", "point", "crs"]), JSON)
@pytest.mark.filterwarnings("error", "ignore::patchsweep.Notice")
def test_fuzzed_shapes_are_drawn_or_raise_our_error(key, value):
    feature = qupath(box(1, 1, 9, 9), "a")
    feature["geometry"]["coordinates"][0][1] = value if key == "point" else [9, 1]
    {"properties": feature, "classification": feature["properties"]}.get(key, feature["geometry"])[key] = value
    with contextlib.suppress(ps.Error):
        path = save([feature, qupath(box(20, 20, 30, 30), "b")], **{"crs": value} if key == "crs" else {})
        assert LabelledImages.load(PIXELS, path, None).targets[0].shape == SIZE
