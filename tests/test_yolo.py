"""YOLO's splits come from its YAML file, and a pose's key points are no polygon."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import patchsweep as ps

pytestmark = pytest.mark.usefixtures("in_a_folder")


def add(image, row="0 .5 .5 .2 .2"):
    text = Path(image.replace("images", "labels")).with_suffix(".txt")
    for path in (Path(image), text):
        path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.new("RGB", (100, 100)).save(image)
    text.write_text(row)


def describe(text):
    Path("set/data.yaml").write_text(f"{text}\nnames: {{0: tiger}}\n")
    return "set/data.yaml"


def ids(path, split=None):
    dataset = ps.BoxDataset.open(path, split)
    assert all(len(item.boxes) == 1 for item in dataset)
    return "".join(item.id for item in dataset)


@pytest.mark.parametrize(
    "splits",
    [
        "train: fit.txt\nval: held.txt",
        "path: ../datasets/set\ntrain: [images/2017/day1, images/2018]\nval: images/2017/held\ntest:",
        "path: C:\\Users\\me\\set\ntrain: /content/set/fit.txt\nval: ../images/2017/held",
    ],
)
def test_splits_are_those_that_the_yaml_names(splits):
    for image in ("2017/day1/a.jpg", "2018/deep/b.jpg", "2017/held/c.jpg", "train/d.jpg"):
        add(f"set/images/{image}")
    Path("set/fit.txt").write_text("./images/2017/day1/a.jpg\r\n\r\n/home/me/set/images/2018/deep/b.jpg\n")
    Path("set/held.txt").write_text("images\\2017\\held\\c.jpg")
    for path in (describe(splits), "set"):
        assert [ids(path, split) for split in ("train", "val", "valid", None)] == ["ab", "c", "c", "abc"]
    with pytest.raises(ps.Error, match="no split 'test', only train, val"):
        ids("set", "test")


def test_roboflows_layout_and_splits_that_overlap():
    add("set/train/images/a.jpg"), add("set/valid/images/b.jpg")
    path = describe("train: ../train/images\nval: ../valid/images\ntest: ../valid/images")
    assert [ids(path, split) for split in ("train", "test", None)] == ["a", "b", "ab"]


def test_a_split_or_an_image_that_is_missing_is_named():
    add("set/images/train/a.jpg")
    Path("set/val.txt").write_text("images/train/a.jpg\nimages/train/gone.jpg")
    describe("train: fit.txt\nval: val.txt")
    for split, cause in (("train", "its split train names fit.txt"), ("val", "line 2 names the image")):
        with pytest.raises(ps.Error, match=cause):
            ids("set", split)


@pytest.mark.parametrize(("shape", "points"), [("[2, 2]", "0.1 0.1 0.2 0.2"), ("[2, 3]", "0.1 0.1 2 0 0 0")])
def test_a_pose_gives_its_box(shape, points):
    add("set/images/train/a.jpg", f"0 0.8 0.8 0.2 0.2 {points}")
    path = describe(f"train: images/train\nkpt_shape: {shape}")
    np.testing.assert_allclose(ps.BoxDataset.open(path)[0].boxes, [[70, 70, 90, 90]])
    add("set/images/train/a.jpg", f"0 0.8 0.8 0.2 0.2 {points} 0.5 0.5")
    with pytest.raises(ps.Error, match=r"line 1 .* kpt_shape"):
        ps.BoxDataset.open(path)
