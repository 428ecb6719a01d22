import itertools
import json
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import scipy.io
import torch
from box_files import CLASSES, COLOURS, IMAGES, coco, voc, yolo
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.apps.detection.utils.box_coder import BoxCoder
from monai.data.box_utils import box_iou
from record_files import CIFAR_10, TRAIN, folder
from tasks import write_task

import patchsweep as ps
from patchsweep.formats.boxes.proposals import read_proposals

PLAIN = {"mean": 0, "std": 1}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def edit(path, old, new):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new, 1))


def assert_is_the_data_set(dataset, stems=IMAGES):
    assert ([item.image.stem for item in dataset], dataset.classes) == ([*stems], CLASSES)
    for item in dataset:
        size, objects = IMAGES[item.image.stem]
        assert (item.size, [CLASSES[label - 1] for label in item.labels]) == (size, [name for name, *_ in objects])
        np.testing.assert_allclose(item.boxes, np.reshape([box for _, *box in objects], (-1, 4)), atol=1e-4)


@pytest.mark.parametrize("write", [voc, coco, yolo])
def test_each_format_gives_the_same_boxes_however_it_was_saved(write):
    assert_is_the_data_set(ps.BoxDataset.open(path := write()))
    for text in [file for file in Path().rglob("*.*") if file.suffix != ".png"]:
        text.write_bytes((text.read_text().replace("\n", " \r\n\r\n")).encode("utf-8-sig"))
        text.with_name(f"._{text.name}").write_bytes(b"\0\5")
    for image in Path().rglob("a2.png") if write is not coco else ():
        image.rename(image.with_suffix(".PNG"))
    assert_is_the_data_set(ps.BoxDataset.open(path))


def test_ids_may_be_floats_and_an_image_may_have_any_name():
    edit(path := coco(), '"id": 100', '"id": 100.0')
    assert_is_the_data_set(ps.BoxDataset.open(path))
    assert len(ps.BoxDataset.open(yolo({"test": IMAGES["a1"]}))[0].boxes) == 2


def test_splits_share_their_classes():
    assert_is_the_data_set(ps.BoxDataset.open(voc(), "val"), ["a2", "a4"])
    assert ps.BoxDataset.open(coco()).category_ids == (3, 6, 9)
    for path, split in (("coco", "val"), (yolo(), "val"), ("yolo/data.yaml", None)):
        assert_is_the_data_set(ps.BoxDataset.open(path, split))
    for path in ("voc", "coco", "yolo"):
        with pytest.raises(ps.Error, match="split"):
            ps.BoxDataset.open(path, "train")
        assert (
            ps.BoxDataset.open(path, classes=["RED", "blue", "green"] if path != "yolo" else CLASSES[::-1])[0].labels[0]
            == 1
        )
    Path("yolo/data.yaml").unlink()
    Path("yolo/labels/val/a2.txt").write_text("1 0.1 0.2 0.5 0.2 0.3 0.6")
    dataset = ps.BoxDataset.open("yolo")
    assert dataset.classes == ("0", "1", "2")
    np.testing.assert_allclose(dataset[1].boxes, [[5.3, 20.2, 26.5, 60.6]], rtol=1e-6)


def test_empty_boxes_are_dropped_and_overhanging_ones_clipped():
    voc()
    edit("voc/Annotations/a1.xml", "<xmax>40<", "<xmax>4<")
    edit("voc/Annotations/a1.xml", "<xmax>97<", "<xmax>120.5<")
    dataset = ps.BoxDataset.open("voc")
    assert (dataset.dropped, dataset.clipped, dataset[0].boxes.tolist()) == (1, 1, [[70, 20, 97, 61]])


def test_public_data_sets_load_whole(public_data):
    cells, objects = ps.BoxDataset.open(public_data / "bccd"), ps.BoxDataset.open(public_data / "coco-tiny")
    stated = sum(path.read_text().count("<object>") for path in (public_data / "bccd/Annotations").iterdir())
    assert (len(cells), cells.dropped, sum(len(item.boxes) for item in cells)) == (364, 2, stated - 2)
    assert len(ps.BoxDataset.open(public_data / "bccd", "test")) == 72
    content = json.loads((public_data / "coco-tiny/annotations/instances_val2017.json").read_text())
    assert sum(len(item.boxes) for item in objects) == len(content["annotations"])
    assert sum(item.is_crowd.sum() for item in objects) == sum(each["iscrowd"] for each in content["annotations"]) > 0
    assert sorted(n for batch in ps.RegionFeed(objects) for n in batch.items.tolist()) == [*range(50)]


XML, JSON, TEXT = "voc/Annotations/a2.xml", "coco/annotations/instances_val2017.json", "yolo/labels/val/a2.txt"
BOMB = '<!DOCTYPE a [<!ENTITY b "green"><!ENTITY c SYSTEM "file:///no/such/file">]><annotation>'


@pytest.mark.parametrize(
    ("write", "path", "old", "new", "cause"),
    [
        (voc, XML, "</annotation>", "", "truncated"),
        (voc, XML, "<annotation>", BOMB, "entities"),
        (voc, XML, "<xmax>21", "<xmax>21,5", "'21,5', not a number"),
        (voc, XML, "<xmax>21", "<xmax>nan", "not finite"),
        (voc, XML, "<xmin>1", "<xmin>30", "ends before it starts"),
        (voc, XML, "<width>53", "<width>106", "101x106 pixels, but"),
        (voc, XML, "<width>53", "<width>inf", "101xinf pixels"),
        (voc, XML, "green", "", "needs a name"),
        (voc, XML, "green", "red </name></object><object><name>x", "not a number"),
        (voc, "voc/Annotations/a1.xml", "blue", "Blue", "repeats"),
        (coco, JSON, '"category_id": 9', '"category_id": 8', "unknown category_id 8"),
        (coco, JSON, '"image_id": 100', '"image_id": 7', "unknown image_id 7"),
        (coco, JSON, '"id": 101', '"id": 100', "repeats the id"),
        (coco, JSON, "a2.png", "../../voc.png", "val2017/voc.png is missing"),
        (coco, JSON, "37,", "-37,", "negative"),
        (coco, JSON, "37,", '"37",', "4 numbers"),
        (coco, JSON, '"images"', '"pictures"', "no list of images"),
        (yolo, TEXT, "1 ", "3 ", "line 1 has the unknown class 3"),
        (yolo, TEXT, "1 ", "1 20 20 9 9\n1 ", "not pixels"),
        (yolo, TEXT, " 0.", " 0,", "line 1 must be"),
        (yolo, "yolo/data.yaml", "names", "namen", "names"),
    ],
)
def test_faults_are_reported_with_their_file_on_opening(write, path, old, new, cause):
    root = write()
    edit(path, old, new)
    with pytest.raises(ps.Error, match=cause) as raised:
        ps.BoxDataset.open(root)
    assert str(raised.value).startswith(path if cause != "repeats" else "voc/Annotations/")


@pytest.mark.parametrize("write", [voc, coco, yolo])
def test_missing_images_and_unknown_classes(write):
    with pytest.raises(ps.Error, match="unknown class 'red'"):
        ps.BoxDataset.open(root := write(), classes=CLASSES[:2])
    next(Path().rglob("a4.png")).write_bytes(b"\x89PNG")
    with pytest.raises(ps.Error, match=r"a4\.png: is truncated"):
        ps.BoxDataset.open(root)
    next(Path().rglob("a4.png")).unlink()
    with pytest.raises(ps.Error, match=r"a4.* is missing"):
        ps.BoxDataset.open(root)


def test_boxes_are_for_the_upright_image():
    voc()
    exif = PIL.Image.Exif()
    exif[274] = 6
    picture = PIL.Image.open("voc/JPEGImages/a1.png").copy()
    picture.transpose(PIL.Image.Transpose.ROTATE_90).save("voc/JPEGImages/a1.png", exif=exif)
    batch = ps.RegionFeed(ps.BoxDataset.open("voc"), 1, train=False, short_side=61, **PLAIN).peek()
    np.testing.assert_allclose(batch.images[0].permute(1, 2, 0) * 255, picture, atol=1e-3)
    picture.save("voc/JPEGImages/a1.png", exif=exif)
    with pytest.raises(ps.Error, match="EXIF orientation 6"):
        ps.BoxDataset.open("voc")


SNIPPETS = ["", "-", "9e99", "1e999", "[", "{}", '"', "<", "&", "null", "\0", " ", "é", "0", "*a", "\n"]


@settings(max_examples=300)
@given(
    st.sampled_from([XML, JSON, TEXT, "yolo/data.yaml"]),
    st.lists(st.tuples(st.floats(0, 1), st.sampled_from(SNIPPETS)), max_size=3),
)
def test_fuzzed_annotations_feed_or_raise_our_error(path, changes):
    if not Path("voc").exists():
        voc(), coco(), yolo()
    text = original = Path(path).read_text()
    for place, snippet in changes:
        text = text[: int(place * len(text))] + snippet + text[int(place * len(text)) + 1 :]
    Path(path).write_text(text)
    try:
        assert ps.RegionFeed(ps.BoxDataset.open(path.split("/")[0]), 5, short_side=20).peek().targets.isfinite().all()
    except ps.Error as error:
        assert path.split("/")[0] in str(error)
    finally:
        Path(path).write_text(original)


@pytest.mark.parametrize("options", [{}, {"short_side": (31, 77, 200), "long_side": 333, "bgr": True}])
def test_a_marker_stays_under_its_box_through_every_scale_and_flip(options):
    dataset, seen = ps.BoxDataset.open(voc()), set()
    feed = ps.RegionFeed(dataset, **options, **PLAIN)
    for batch in itertools.chain.from_iterable([feed] * 8):
        images = batch.images.flip(1) if options else batch.images
        for place, *box, label in batch.boxes.tolist():
            marker = images[int(place), COLOURS[CLASSES[int(label) - 1]].index(255)]
            columns, rows = marker.amax(0), marker.amax(1)
            for profile, start, stop in ((columns, *box[::2]), (rows, *box[1::2])):
                middle = (profile * (torch.arange(len(profile)) + 0.5)).sum() / profile.sum()
                assert (middle, profile.sum()) == pytest.approx(((start + stop) / 2, stop - start), abs=0.25)
            seen.add((batch.items[int(place)].item(), batch.flipped[int(place)].item()))
        limits = batch.sizes[batch.rois[:, 0].long()].flip(1)
        assert (
            (batch.rois[:, 1:3] >= 0) & (batch.rois[:, 1:3] < batch.rois[:, 3:]) & (batch.rois[:, 3:] <= limits)
        ).all()
    assert len(seen) == 8


@pytest.mark.parametrize(("short_side", "size"), [(600, (600, 954)), (20, (20, 32))])
@pytest.mark.parametrize("mode", ["RGB", "L", "I;16"])
def test_images_equal_pillows_and_are_padded_with_zeros(short_side, size, mode):
    voc()
    values = np.random.default_rng(0).integers(0, 256, (61, 97, 3), np.uint8)
    values = values if mode == "RGB" else values[..., :1].repeat(3, 2)
    stored = values if mode == "RGB" else values[..., 0] * (np.uint16(257) if mode == "I;16" else 1)
    PIL.Image.fromarray(stored).save("voc/JPEGImages/a1.png")
    batch = ps.RegionFeed(ps.BoxDataset.open("voc"), 5, train=False, short_side=short_side).peek()
    planes = (PIL.Image.fromarray(plane / np.float32(255)) for plane in values.transpose(2, 0, 1))
    expected = np.zeros(batch.images.shape[1:])
    resized = np.array([plane.resize(size[::-1], PIL.Image.Resampling.BILINEAR) for plane in planes])
    expected[:, : size[0], : size[1]] = ((resized.T - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).T
    np.testing.assert_allclose(batch.images[0], expected, atol=1e-4)
    assert batch.images.shape[2:] == ((1000, 1000) if short_side == 600 else (38, 98))


def torchvision_reference(weights):
    detection = pytest.importorskip("torchvision.models.detection._utils")
    return pytest.importorskip("torchvision.ops").box_iou, detection.BoxCoder(weights).encode_single


@pytest.mark.parametrize(
    "reference", [lambda weights: (box_iou, BoxCoder(weights).encode_single), torchvision_reference]
)
@pytest.mark.parametrize("options", [{}, {"foreground": 0.5, "foreground_iou": 0.6, "background_iou": (0.05, 0.4)}])
def test_matching_and_targets_agree_with_a_reference(reference, options):
    weights = (10.0, 10.0, 5.0, 5.0) if options else (1.0,) * 4
    (iou, encode), feed = (
        reference(weights),
        ps.RegionFeed(ps.BoxDataset.open(coco()), target_weights=weights, **options),
    )
    for batch in feed:
        for place in range(len(batch.images)):
            own, true = batch.rois[:, 0] == place, batch.boxes[batch.boxes[:, 0] == place]
            rois, labels, targets = batch.rois[own, 1:], batch.labels[own], batch.targets[own]
            assert not targets[labels == 0].any()
            if not options:
                assert (len(rois), labels.count_nonzero()) == (64, 16 if len(true) else 0)
            if len(true):
                best, match = iou(rois, true[:, 1:5]).max(1)
                front, (low, high) = best >= options.get("foreground_iou", 0.5), options.get("background_iou", (0, 0.5))
                assert labels.equal(true[match, 5].long() * front)
                assert ((best[~front] >= low) & (best[~front] < high)).all()
                torch.testing.assert_close(
                    targets[front], encode(true[match[front], 1:5], rois[front]), atol=1e-4, rtol=0
                )
                torch.testing.assert_close(
                    feed.decode(rois, targets)[front], true[match[front], 1:5], atol=1e-3, rtol=0
                )


@pytest.mark.parametrize("write", [voc, coco])
def test_crowds_and_difficult_objects_are_neither_foreground_nor_background(write):
    dataset = ps.BoxDataset.open(write({"a2": ((90, 90), [("red", 0, 0, 60, 60, 1), ("blue", 50, 50, 80, 80)])}))
    proposals = {"a2": [[0, 0, 60, 60], [2, 2, 58, 58], [5, 5, 15, 15], [70, 0, 90, 20]]}
    [batch] = ps.RegionFeed(dataset, proposals=proposals, short_side=90, flip=False)
    small = [(0, [5, 5, 15, 15])] * (write is voc)  # inside a crowd it may be one of the crowd
    assert sorted(zip(batch.labels.tolist(), batch.rois[:, 1:].tolist(), strict=True)) == [
        *small,
        (0, [70, 0, 90, 20]),
        (1, [50, 50, 80, 80]),
    ]


def test_each_kind_of_proposal_file():
    items = ps.BoxDataset.open(coco()).items
    boxes = [np.array([[1 + n, 2, 30, 40], [0, 0, 9, 500]], np.uint16) for n in range(5)]
    expected = [np.minimum(own, item.size[::-1] * 2) for own, item in zip(boxes, items, strict=True)]
    np.savez("by-stem.npz", **dict(zip(IMAGES, boxes, strict=True)))
    cells = np.empty(5, object)
    cells[:] = [own[:, [1, 0, 3, 2]] + np.uint16([1, 1, 0, 0]) for own in boxes]
    scipy.io.savemat("in-order.mat", {"boxes": cells})
    scipy.io.savemat("named.mat", {"boxes": cells[::-1], "images": np.array([*IMAGES][::-1], object)})
    results = [
        {"image_id": 100 + n, "bbox": [x, y, r - x, b - y]} for n in range(5) for x, y, r, b in boxes[n].tolist()
    ]
    Path("results.json").write_text(json.dumps(results))
    for name in ("by-stem.npz", "in-order.mat", "named.mat", "results.json"):
        np.testing.assert_array_equal(read_proposals(name, items), expected)
        Path(name).write_bytes(Path(name).read_bytes()[:200])
        with pytest.raises(ps.Error, match=f"{name}: is truncated"):
            read_proposals(name, items)
    with pytest.raises(ps.Error, match=r"no proposals for .*a2\.png"):
        read_proposals({100: boxes[0]}, items)


def stream(batches):
    return [[tensor.numpy().tobytes() for tensor in batch] for batch in batches]


def test_the_feed_contract():
    dataset = ps.BoxDataset.open(voc())
    feeds = [ps.RegionFeed(dataset, short_side=40, threads=threads) for threads in (0, 1, 2, 4)]
    interrupted, resumed = ps.RegionFeed(dataset, short_side=40), pickle.loads(pickle.dumps(feeds[0]))
    first, second = ([stream(list(feed)) for feed in feeds] for _ in range(2))
    assert (first, second) == ([first[0]] * 4, [second[0]] * 4)
    assert first[0] != second[0]
    before = stream(itertools.islice(interrupted, 1))
    resumed.load_state_dict(interrupted.state_dict())
    assert before + stream(resumed) + stream(resumed) == first[0] + second[0]
    for train, count in ((True, 4), (False, 5)):
        shares = [ps.RegionFeed(dataset, train=train, short_side=9, rank=rank, world_size=2) for rank in (0, 1)]
        items = [n for share in shares for batch in share for n in batch.items.tolist()]
        assert len(items) == len(set(items)) == count
    dataset[2].image.write_bytes(dataset[2].image.read_bytes()[:60])
    with pytest.raises(ps.Error, match=r"a3\.png"):
        list(feeds[2])
    assert not [thread for thread in threading.enumerate() if "feed" in thread.name]


def test_like_aspects_go_together_and_no_image_is_dropped():
    feed = ps.RegionFeed(dataset := ps.BoxDataset.open(voc()), short_side=9)
    epochs = [[batch.items.tolist() for batch in feed] for _ in range(12)]
    assert all(sorted(itertools.chain(*epoch)) == [*range(5)] and [1, 3] in map(sorted, epoch) for epoch in epochs)
    assert len({str(epoch) for epoch in epochs}) > 3
    [batch] = ps.RegionFeed(dataset, 8, regions=20, short_side=30)
    assert (len(batch.images), len(batch.rois)) == (5, 11)


@pytest.mark.parametrize(
    "options",
    [{"regions": 1}, {"foreground": 2}, {"background_iou": (0, 0.6)}, {"short_side": 0}, {"target_weights": (1, 1)}],
)
def test_bad_options(options):
    with pytest.raises(ps.Error, match=next(iter(options))):
        ps.RegionFeed(ps.BoxDataset.open(voc()), **options)


def test_inspect_draws_each_feed(run):
    write_task(Path())
    assert "5 images with 6 boxes in 3 classes" in run(f"inspect {voc()}")
    assert "12 train records" in run(f"inspect {folder('data', CIFAR_10)} --pad 2 --flip")
    assert "labelled pixels in 2 classes" in run("inspect images --scribbles scribbles --patch 16")
    assert "--overwrite" in run("inspect voc -o images/0.png", 1)
    assert "1x48x64" in run("inspect images/0.png")
    feed = ps.RegionFeed(ps.BoxDataset.open("voc"), 1, train=False, regions=1, foreground=1, short_side=610, bgr=True)
    picture = ps.inspect(feed)[:, 6:, 6:]
    assert [picture[:, y, x].tolist() for y, x in ((200, 200), (310, 200))] == [[255, 0, 0], [0, 158, 115]]
    picture = ps.inspect(feed := ps.RecordFeed(ps.Records.open("data"), train=False))
    assert np.corrcoef(picture[:, 6:102:3, 6:102:3].ravel(), TRAIN[0][0].ravel())[0, 1] > 0.999
    assert feed.state_dict()["epoch"] == feed.state_dict()["batch"] == 0


def test_the_fast_rcnn_example_runs(public_data, one_thread):
    pytest.importorskip("torchvision")
    pytest.importorskip("pycocotools")
    example = Path(__file__).parent.parent / "examples/fast_rcnn.py"
    command = [sys.executable, example, public_data / "bccd", "--epochs", "1", "--picture", "found.jpg"]
    assert b"AP50" in subprocess.run(command, capture_output=True, check=True).stdout
