"""Nothing is skipped or counted twice in silence, and messages name the real cause."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from image_files import noise, save_nifti, save_raster, threshold, thresholded
from tasks import scene, write_task
from test_geojson import box, qupath
from test_geojson import save as save_shapes
from vendor_files import save_ome_set

import patchsweep as ps

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")
PLANE = noise(21, 23)


def save(*paths, pixels=PLANE):
    for path in paths:
        Path(path).parent.mkdir(exist_ok=True, parents=True)
        PIL.Image.fromarray(pixels).save(path)


@pytest.mark.parametrize(
    "command",
    [
        "predict model in -o out",
        "predict model in --stack -o out.tif",
        "features model in -o out",
        "train in --masks masks --steps 1 -o out",
        "evaluate in --masks masks",
        "pack in --patch 4 --count 3 -o out",
        "pretrain in --steps 1 --patch 8 -o out",
        "inspect in --level 0",
    ],
)
def test_files_and_subfolders_that_are_passed_over_are_named(command, run):
    threshold(out="model")
    save("in/a.png", "in/b.bmp", "in/day2/deep/c.png", "in/previews/a.png")
    save("masks/a.png", pixels=thresholded(PLANE))
    np.save("in/d.npy", PLANE)
    for name in ("notes.txt", "Thumbs.db", "._a.png", "e.czi"):
        Path("in", name).touch()
    files, folders = (line for line in run(command).splitlines() if line.startswith("note: "))
    assert files.startswith("note: in: passed over b.bmp, d.npy, e.czi, which")
    assert folders.startswith("note: in: passed over the subfolder(s) day2, since")


def test_a_folder_with_nothing_to_read_says_what_it_has(run):
    threshold(out="model")
    save("in/day1/a.png", "in/b.gif")
    assert all(word in run("predict model in -o out", 1) for word in ("b.gif", "day1", "subfolders are not searched"))


def test_a_clean_task_gets_no_notice_and_no_other_librarys_warning(tmp_path):
    write_task(tmp_path)
    save_raster("images/map.tif", scene(0)[0][None], nodata=0)
    Path("images/map.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:32633</SRS></PAMDataset>")
    save_nifti("images/scan.nii", scene(0)[0][None])
    for name in ("map", "scan"):
        save(f"scribbles/{name}.png", pixels=scene(0)[1])
    with warnings.catch_warnings(action="error"):
        ps.predict(ps.train("images", "scribbles", steps=2), "images", "out", areas=True)
        assert ps.evaluate("out", "scribbles").pixels == 5 * np.count_nonzero(scene(0)[1])


def test_the_command_prints_no_other_librarys_warning_or_log():
    threshold(out="model")
    save("in/a.jpg")
    PIL.Image.fromarray(PLANE).save("in/b.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x05\0broken")
    tifffile.imwrite("in/c.tif", PLANE, extratags=[(42113, "s", 0, "-9999.5", True)])
    save_nifti("in/d.nii", PLANE[None])
    content = bytearray(Path("in/d.nii").read_bytes())
    content[76:80] = bytes(4)  # a qfac of 0, which nibabel mends aloud
    Path("in/d.nii").write_bytes(content)
    done = subprocess.run(
        [sys.executable, "-m", "patchsweep", "predict", "model", "in", "-o", "out"], capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_labels_that_are_left_out_are_counted():
    save("images/a.png", "images/b.png")
    shapes = [qupath(box(0, 0, 5, 5), "x"), qupath(box(9, 9, 12, 12), "y"), qupath(box(0, 0, 9, 9), None)]
    save_shapes([*shapes, qupath(box(90, 90, 99, 99), "y")], "images/a.geojson")
    with pytest.warns(ps.Notice) as told:
        ps.train("images", "images", steps=1)
    assert [str(each.message).partition("left out ")[2] for each in told if each.category is ps.Notice] == [
        "1 image(s) with no label file: b.png",
        "1 shape(s) with no class",
        "1 shape(s) that lie outside images/a.png",
    ]
    with pytest.raises(ps.Error, match="at time t=2"):
        ps.train(PLANE, save_shapes([*shapes, qupath(box(0, 0, 5, 5) | {"plane": {"t": 2}}, "x")]))


def test_a_class_that_further_training_drops_is_named(run):
    ps.train(PLANE, PLANE % 4, classes="sky,road,tree", steps=1, out="model")
    save("a.png"), save("s.png", pixels=PLANE % 3)
    assert "note: the new model loses the class(es) tree" in run(
        "train a.png --scribbles s.png --net model --steps 1 -o new"
    )


def test_a_gap_in_a_folder_of_slices_is_named():
    save(*(f"slices/z{z}.png" for z in (8, 9, 11, 12)))
    with pytest.warns(ps.Notice, match="gap after z9.png"):
        assert ps.open_image("slices").shape == (1, 4, 21, 23)


@pytest.mark.parametrize("options", [{}, {"ending": ".tif"}, {"companion": "s.companion.ome"}], ids=str)
@pytest.mark.filterwarnings("error::patchsweep.Notice")
def test_a_multi_file_ome_tiff_is_one_image(options):
    save_ome_set("in", planes := noise(3, 21, 23), **options)
    [result] = ps.predict(threshold(3), "in", "out").written
    np.testing.assert_array_equal(tifffile.imread(result), thresholded(planes[0]))
    save("labels/s_C1.png", pixels=thresholded(planes[0]))
    assert ps.PatchFeed("in", "labels", patch=1, batch_size=9).items == PLANE.size
    next(Path("in").glob("s_C2*")).unlink()
    with pytest.raises(ps.Error, match=r"planes are missing|fewer planes"):
        ps.predict(threshold(3), "in", "other")


def test_a_renamed_copy_of_an_ome_tiff_is_an_image_of_its_own():
    save_ome_set("in", PLANE[None])
    Path("in/copy.ome.tif").write_bytes(Path("in/s_C0.ome.tif").read_bytes())
    assert len(ps.predict(threshold(), "in", "out").written) == 2


@pytest.mark.parametrize("command", ["predict model in -o out --uncertainty --areas", "features model in -o out"])
def test_one_bad_name_does_not_stop_a_folder(command, run):
    threshold(out="model")
    save("in/" + "0" * 248 + ".png", "in/twin.png", "in/twin.tif", "in/z.png", os.fsdecode(b"in/\xe9t\xe9.png"))
    Path("in/loop.png").symlink_to("loop.png"), Path("in/gone.png").symlink_to("nowhere"), os.mkfifo("in/pipe.png")
    assert len(run(command, 1).splitlines()) == 6
    assert {path.stem for path in Path("out").glob("*.*")} - {"areas"} == {"z", os.fsdecode(b"\xe9t\xe9")}


@pytest.mark.parametrize("name", ["a.bmp", "a.gif", "a.jp2", "a.webp", "webp.jpg", "a.nrrd", "a.czi", "a.unknown"])
@pytest.mark.parametrize("command", ["inspect {}", "train {} --scribbles s.png -o m"])
def test_a_sound_file_of_another_format_is_not_called_damaged(command, name, run):
    save("s.png")
    start = {"a.nrrd": b"NRRD0004\n", "a.czi": b"ZISRAWFILE", "a.unknown": b"\1\2\3"}.get(name)
    Path(name).write_bytes(start) if start else PIL.Image.fromarray(PLANE).save(
        name, "WEBP" if "webp" in name else None
    )
    said = run(command.format(name), 1)
    assert "damaged" not in said
    assert said.startswith(f"error: {name}: is ") and "save it as TIFF" in said


@pytest.mark.parametrize("link", ["in/a.png", "in/cells/a.png"])
def test_linked_images_that_are_used_are_not_called_passed_over(link, run):
    save("elsewhere/a.png")
    Path(link).parent.mkdir(parents=True)
    Path(link).symlink_to(Path("elsewhere/a.png").absolute())
    assert "passed over" not in run("pretrain in --steps 1 --patch 8 -o out")
