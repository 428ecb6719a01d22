"""Nothing is lost: what outputs may replace, and what reruns clear and bring up to date."""

import csv
import os
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from image_files import noise, save_ome_zarr, save_plate, save_raster, threshold
from tasks import scene
from vendor_files import save_ome_set

import patchsweep as ps
from patchsweep.formats import atomic

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")
IMAGE, SCRIBBLES, _ = scene(0)
TRAIN = "train images --scribbles scribbles --steps 1"


def save(path, pixels=IMAGE):
    Path(path).parent.mkdir(exist_ok=True, parents=True)
    PIL.Image.fromarray(pixels).save(path)


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


@pytest.fixture(autouse=True)
def _task(in_a_folder):
    save("images/a.png"), save("images/unlabelled.png"), save("scribbles/a.png", SCRIBBLES)
    threshold(out="m.safetensors")


@pytest.mark.parametrize(
    "command",
    [
        f"{TRAIN} -o scribbles/a.png",
        f"{TRAIN} -o images/unlabelled.png",
        f"{TRAIN} -o link/a.png",
        f"{TRAIN} -o hard.png",
        f"{TRAIN} --net m.safetensors -o m.safetensors",
        f"{TRAIN} --net net.py:make -o net.py",
        f"{TRAIN} --net net:make -o net.py",
        f"{TRAIN} --backbone trunk -o trunk/model.safetensors",
        f"{TRAIN} --mean mean.t7 -o mean.t7",
        "train map.tif --masks map.tif --steps 1 -o map.tif.aux.xml",
        "predict m.safetensors images --where scribbles -o scribbles",
        "predict m.safetensors images/a.png --where scribbles/a.png -o scribbles/a.png",
        "predict m.safetensors images/a.png -o images",
        "predict m.safetensors link -o images",
        "predict m.safetensors previews/a.png -o a.png",
        "predict m.safetensors set/s_C0.ome.tif --channels 0 -o set/s_C1.ome.tif",
        "predict m.safetensors a.zarr -o a.zarr/inner.zarr",
        "predict model.png images/a.png -o model.png",
        "inspect images/a.png --scribbles scribbles/a.png -o scribbles/a.png",
        "inspect images --scribbles scribbles -o images/batch.png",
        "inspect records -o records/train-labels.npy",
        "inspect boxes -o boxes/a.png",
        "pretrain images/a.png --steps 1 -o images/a.png",
        "pretrain images --steps 1 -o p.safetensors --preview images/a.png",
        "pretrain classes --steps 1 -o p.safetensors --preview classes/one/a.png",
        "pretrain records --steps 1 -o records/train-images.npy",
        "features m.safetensors images/a.png -o m.safetensors",
        "features m.safetensors images -o images",
        "features m.safetensors images --where scribbles -o scribbles",
        "features m.safetensors map.tif -o map.tif",
        "pack images/a.png --patch 8 --count 5 -o images/a.png",
        "pack records/train-images.npy --axes TCYX --patch 4 --count 5 -o records",
        "pack classes -o classes/records",
        "convert net.py:make --fit images -o images/a.png",
        "convert net.py:make -o net.py",
        "export model.onnx -o model.onnx",
    ],
)
def test_an_output_never_replaces_or_joins_what_the_call_reads(command, run):
    Path("link").symlink_to("images")
    os.link("images/a.png", "hard.png")
    Path("net.py").write_text("from torch import nn\ndef make(c, k): return nn.Conv2d(1, 2, 3), 3\n")
    for name in ("model.png", "model.onnx", "mean.t7", "trunk/model.safetensors"):
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy("m.safetensors", name)
    for name in ("previews/a.png", "boxes/a.png", "classes/one/a.png", "classes/two/b.png"):
        save(name)
    Path("boxes/a.txt").write_text("0 .5 .5 .2 .2")
    save_raster("map.tif", SCRIBBLES[None])
    Path("map.tif.aux.xml").write_text("<PAMDataset><SRS>EPSG:32634</SRS></PAMDataset>")
    save_ome_set("set", noise(2, 9, 9))
    save_ome_zarr("a.zarr", IMAGE, "yx", (1, 1))
    ps.pack("classes", "records")
    before = contents()
    [line] = run(f"{command} --overwrite", 1).splitlines()
    assert "choose another place" in line
    assert contents() == before


def test_results_may_go_below_their_images_and_be_replaced_there(run):
    for _ in range(2):
        assert "note" not in run("predict m.safetensors images -o images/out --overwrite")
        run(f"{TRAIN} -o images/model.safetensors --overwrite")
    assert sorted(path.name for path in Path("images/out").glob("*.png")) == ["a.png", "unlabelled.png"]


def test_save_keeps_any_other_file_unless_told():
    model, other = threshold(), threshold(classes="x,y")
    model.save("m.safetensors")  # which holds it already
    for name in ("m.safetensors", "scribbles/a.png"):
        before = Path(name).read_bytes()
        with pytest.raises(ps.Error, match=f"{name}: a different .* --overwrite"):
            other.save(name)
        assert Path(name).read_bytes() == before
    other.save("m.safetensors", overwrite=True)
    assert ps.Model.load("m.safetensors").classes.names == ("x", "y")


def add_array(name):
    return lambda path: zarr.open_group(path, mode="a").create_array(name, data=np.ones((4, 4)))


ADDITIONS = {
    "mine": add_array("mine"),
    "7": add_array("7"),
    "notes.txt": lambda path: Path(path, "notes.txt").touch(),
    "notes.md": lambda path: next(each for each in Path(path).iterdir() if each.is_dir()).joinpath("notes.md").touch(),
    "attribute stain": lambda path: zarr.open_group(path, mode="a").attrs.update(stain="DAPI"),
}
ZARRS = [
    "predict m.safetensors images/a.png",
    "predict m.safetensors plate.zarr",
    "predict m.safetensors series.ome.tif",
    "features m.safetensors images/a.png --preprocessed",
    "features m.safetensors images/a.png --where scribbles/a.png",
]


@pytest.mark.parametrize("command", ZARRS)
def test_a_zarr_is_replaced_only_if_patchsweep_wrote_all_of_it(command, run):
    save_plate("plate.zarr", {"B/3/0": IMAGE[None, None, None], "B/7/0": IMAGE[None, None, None]})
    with tifffile.TiffWriter("series.ome.tif") as tiff:
        tiff.write(IMAGE), tiff.write(IMAGE[:9])
    run(f"{command} -o own.zarr")
    Path("own.zarr/.DS_Store").touch()
    run(f"{command} -o own.zarr --overwrite")
    for name, add in ADDITIONS.items():
        shutil.rmtree("out.zarr", ignore_errors=True)
        add(shutil.copytree("own.zarr", "out.zarr"))
        before = contents("out.zarr")
        assert name in run(f"{command} -o out.zarr --overwrite", 1)
        assert contents("out.zarr") == before


def test_other_programs_folders_are_never_replaced(run):
    save_ome_zarr("theirs.zarr", IMAGE, "yx", (1, 1))
    Path("arrays").mkdir()
    np.save("arrays/train-images.npy", IMAGE)
    Path("arrays/records.json").write_text("{}")
    before = contents()
    for command in ("predict m.safetensors images/a.png -o theirs.zarr", "pack images --patch 8 -o arrays"):
        assert "something other than patchsweep's results" in run(f"{command} --overwrite", 1)
    assert contents() == before


def test_a_rerun_of_features_draws_a_lost_preview_and_keeps_the_group(run):
    run("features m.safetensors images -o out")
    add_array("clusters")("out/a.zarr")
    before = contents("out")
    shutil.rmtree("out/previews")
    run("features m.safetensors images -o out")
    assert contents("out") == before


@pytest.mark.parametrize(
    ("command", "outputs"),
    [
        ("pack images --patch 8 --count 9 -o records", ["records"]),
        (f"{TRAIN} -o new", ["new", "previews/new.training.png"]),
        ("pretrain images --steps 1 -o new", ["new", "new.checkpoint", "previews/new.reconstruction.png"]),
        ("export m.safetensors -o m.onnx", ["m.onnx"]),
        ("predict m.safetensors images/a.png -o a.png --areas", ["a.png", "a.areas.csv"]),
        ("features m.safetensors images/a.png -o a.zarr", ["a.zarr"]),
    ],
)
def test_a_rerun_clears_what_a_killed_run_left(command, outputs, run):
    for _ in ("before its output is there", "and after"):
        for output in outputs:
            if not (child := os.fork()):
                with atomic.writing(Path(output)) as (partial,):
                    partial.write_bytes(b"half")
                    os._exit(9)
            os.waitpid(child, 0)
        assert len([*Path().rglob(".*")]) == 2 * len(outputs)
        run(command)
        assert not [*Path().rglob(".*")]


def images_in_table():
    return sorted({row["image"] for row in csv.DictReader(Path("out/areas.csv").read_text().splitlines())})


def test_a_rerun_brings_its_own_table_up_to_date(run):
    run(predict := "predict m.safetensors images -o out --areas")
    save("images/b.png")
    run(predict)
    assert images_in_table() == ["a.png", "b.png", "unlabelled.png"]
    save("images/c.png"), Path("images/b.png").unlink(), Path("images/bad.png").write_text("no image")
    run(predict, 1)
    assert images_in_table() == ["a.png", "c.png", "unlabelled.png"]
    Path("images/bad.png").unlink(), save("images/d.png")
    run(predict.removesuffix(" --areas"))
    assert "d.png" in images_in_table()


@pytest.mark.parametrize("change", [(b"fraction", b"fraction,note"), (b"dark", b"background"), (b",1,", b",1,1")])
def test_a_table_that_was_edited_or_is_of_other_images_stays(change, run):
    run(predict := "predict m.safetensors images -o out --areas")
    save("others/z.png")
    assert "--overwrite" in run("predict m.safetensors others -o out --areas", 1)
    Path("out/areas.csv").write_bytes(edited := Path("out/areas.csv").read_bytes().replace(*change))
    save("images/b.png")
    assert "--overwrite" in run(predict, 1)
    run(predict.removesuffix(" --areas"))
    assert Path("out/areas.csv").read_bytes() == edited


def test_a_folder_that_napari_marked_as_a_group_is_still_a_folder(run):
    zarr.open_group("images")
    assert "Labelled 2 images" in run("predict m.safetensors images -o out")
