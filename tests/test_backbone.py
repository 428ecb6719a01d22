"""The default model, on a tiny trunk with random weights unless a test says otherwise."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import PIL.Image
import pytest
import tifffile
import timm
import torch
import zarr
from reference import assert_exact
from tasks import saved_backbone, scene, write_task
from torch.nn import functional

import patchsweep as ps
from patchsweep.formats.labelled import LabelledImages
from patchsweep.graph.growth import maps_at
from patchsweep.learn.hybrid import assembly, detail, training
from patchsweep.learn.hybrid.columns import View, features_at, widths_of
from patchsweep.learn.hybrid.head import Head
from patchsweep.learn.hybrid.trunk import Colours, load_trunk, shallow, taps_of
from patchsweep.learn.hybrid.views import Views
from patchsweep.learn.progress import Observer

pytestmark = pytest.mark.usefixtures("in_a_folder")
PLAIN = Colours(np.eye(3), np.zeros(3), False)
IMAGE, SCRIBBLES, TRUTH = scene(0, (70, 90))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return saved_backbone(tmp_path_factory.mktemp("trunk"), "resnet18", channels=(16, 16, 32, 32))


@pytest.fixture(scope="module", autouse=True)
def _short_heads():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_HEAD_STEPS", (50, 50))
        yield


@pytest.fixture(scope="module")
def model(tiny):
    return ps.train(IMAGE, SCRIBBLES, backbone=tiny, steps=30, classes="dark,bright")


@pytest.mark.parametrize("name", ["resnet18", "test_convnext"])
def test_the_trunk_equals_timms_at_another_size(name, tmp_path):
    trunk, images = load_trunk(saved_backbone(tmp_path, name), PLAIN), torch.randn(1, 3, 64, 192)
    net = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, features_only=True).eval()
    by_size = {each.shape: each for each in maps_at(trunk, images, taps_of(trunk))}  # the last of each stage
    for expected in net(functional.interpolate(images, (96, 288), mode="bilinear")):
        assert_exact(by_size[expected.shape].numpy(), expected.detach().numpy())


@pytest.mark.parametrize("is_deep", [True, False])
def test_the_swept_graph_is_the_head_on_hypercolumns(tiny, is_deep, monkeypatch):
    monkeypatch.setattr("patchsweep.learn.fit._has_bfloat16", lambda _: False)
    trunk, small = load_trunk(tiny, PLAIN), detail.Detail(3).eval()
    trunk = trunk if is_deep else shallow(trunk)
    head, width = Head(trunk, 3), sum(widths_of(trunk))
    mean, gain = torch.randn(width), torch.rand(width)
    image = functional.interpolate(torch.randn(1, 3, 6, 7), (150, 170), mode="bicubic")[0].numpy()
    points = np.argwhere(np.ones((150, 170)))
    rows = torch.hstack([*features_at(*View().of(image, points, torch.device("cpu")), trunk, small)])
    expected = head(((rows - mean) * gain, None))[0].detach().numpy().T.reshape(3, 150, 170)
    swept = ps.Sweeper(assembly.joined(trunk, small, head, mean, gain))(image)
    # Maps are upsampled stage by stage, and the scores last, which smooths them a little.
    errors = [abs(swept - np.roll(expected, shift, (1, 2)))[:, 4:-4, 4:-4].mean() for shift in np.ndindex(2, 2)]
    assert errors[0] < 0.12 * expected.std((1, 2)).mean()
    assert np.argmin(errors) == 0


def test_tiles_and_blocks_leave_no_seam(model, small_blocks):
    image, graph = scene(1, (201, 267))[0][None], model.graphs[0]
    padded = torch.from_numpy(np.pad(model.preprocess(image), ((0, 0), (0, 55), (0, 53)), "reflect"))[None].double()
    expected = maps_at(graph.map_tensors(torch.Tensor.double), padded, [len(graph.nodes) - 1])[0][0, :, :201, :267]
    assert_exact(ps.Sweeper(graph, preprocess=model.preprocess, tile=(90, 101))(image), expected.numpy())
    assert_exact(model.probabilities(zarr.array(image)), expected.softmax(0).numpy())


def test_the_command_saves_a_whole_model_and_a_picture(tiny, run, monkeypatch):
    write_task(Path())
    train = f"train images --scribbles scribbles -o m.safetensors --steps 30 --backbone {tiny}"
    assert "previews/m.training.png" in run(train)
    picture = np.asarray(PIL.Image.open("previews/m.training.png"))
    assert (picture[:, :640] == (0xE6, 0x9F, 0)).all(-1).sum() > 300  # the curve
    assert (picture[:, 640:, 0] < 40).sum() > 10_000  # the matrix's diagonal
    monkeypatch.delattr(timm, "create_model")
    assert "already there" in run(train)
    run("predict m.safetensors images -o out --uncertainty --probabilities")
    assert json.loads(run("evaluate out --masks masks --json"))["mean_iou"] > 0.9
    chances, doubt = tifffile.imread("out/probabilities/0.tif"), np.asarray(PIL.Image.open("out/uncertainty/0.png"))
    np.testing.assert_allclose(doubt, 255 * (1 - abs(chances[0] - chances[1])), atol=0.51)
    preview = np.asarray(PIL.Image.open("out/previews/0.uncertainty.png")).astype(int)[:48, :64]  # above its legend
    assert np.corrcoef(doubt.ravel(), (preview[..., 0] - preview[..., 2]).ravel())[0, 1] > 0.99
    run("features m.safetensors images/0.png --where scribbles/0.png -o rows.zarr")
    dense = ps.Model.load("m.safetensors").features("images/0.png")
    assert_exact(zarr.open_array("rows.zarr/features")[...], dense[:, scene(0)[1] > 0].T)


def test_a_seed_repeats_a_run(tiny, model):
    assert ps.train(IMAGE, SCRIBBLES, backbone=tiny, steps=30, classes="dark,bright").checksum == model.checksum


@pytest.mark.parametrize("kind", ["16-bit", "rgb", "two", "nine", "nan"])
def test_any_kind_of_image_is_learned(tiny, kind, one_thread):
    noise = np.random.default_rng(0).normal(100, 20, (8, *IMAGE.shape))
    image = {
        "16-bit": IMAGE * np.uint16(200),
        "rgb": np.stack([IMAGE, IMAGE, 255 - IMAGE]),
        "two": np.stack([noise[0], IMAGE]),
        "nine": np.vstack([noise, IMAGE[None]]),
        "nan": np.where(noise[0] > 150, np.nan, IMAGE),
    }[kind]
    assert (ps.train(image, SCRIBBLES, backbone=tiny, steps=20, holdout=0).predict(image) == TRUTH).mean() > 0.9


def test_a_volumes_model_reads_the_neighbouring_slices_and_goes_on(tiny, one_thread):
    volume = np.kron(np.random.default_rng(0).choice([-1.0, 1.0], (9, 4, 4)), np.ones((1, 16, 16)))
    padded = np.pad(volume, [(1, 1), (0, 0), (0, 0)], "reflect")
    truth = (padded[2:] + padded[:-2] > 1).astype(np.uint8)
    ps.train(volume, masks=truth, spacing=(10, 1, 1), backbone=tiny, steps=100, holdout=0, out="model")
    again = ps.train(volume, masks=truth, net="model", steps=1, holdout=0)
    for model in (ps.Model.load("model"), again):
        assert model.patch[0] == 3
        assert (model.predict(volume) == truth).mean() > 0.93


@pytest.mark.parametrize("has_backbone", [True, False])
def test_training_goes_on_from_a_model_with_a_new_class(model, has_backbone, one_thread):
    earlier = model if has_backbone else ps.train(IMAGE, SCRIBBLES, steps=60, classes="dark,bright")
    assert (ps.train(IMAGE, SCRIBBLES, net=earlier, steps=1).predict(IMAGE) == TRUTH).mean() > 0.9
    image, truth = IMAGE.copy(), TRUTH.copy()
    image[40:, 60:], truth[40:, 60:] = 250, 5
    later = ps.train(image, truth * (SCRIBBLES > 0), net=earlier, steps=40, holdout=0)
    assert (later.classes.values, later.classes.names) == ((3, 5, 7), ("dark", "5", "bright"))
    assert ps.evaluate(later.predict(image), masks=truth).mean_iou > 0.75


def test_a_model_comes_apart_into_what_it_was_made_of(model):
    frozen = ps.train(IMAGE, SCRIBBLES, net=model, freeze=True, steps=5, holdout=0)
    assert_exact(frozen.features(IMAGE, layer="detail"), model.features(IMAGE, layer="detail"))


@pytest.mark.parametrize(("scores", "is_deep"), [((0.6, 0.4), True), ((0.6, 0.6), False)])
def test_the_held_out_labels_decide_how_much_of_the_trunk_stays(tiny, scores, is_deep, monkeypatch):
    given, score = iter(scores), Head.score

    def scripted(head, rows, classes):
        return type("Score", (), {"mean_iou": value}) if (value := next(given, None)) else score(head, rows, classes)

    monkeypatch.setattr(Head, "score", scripted)
    assert (ps.train(IMAGE, masks=TRUTH, backbone=tiny, steps=10).patch[0] > 200) == is_deep


def test_turned_windows_keep_each_label_on_its_pixel(monkeypatch):
    monkeypatch.setattr(detail, "_JITTER", 0)
    places, labels = np.indices((150, 160)).astype(np.float32), np.zeros((150, 160), np.uint8)
    labels[75, 70:90] = np.arange(1, 21)
    windows = detail.TurnedWindows(
        LabelledImages.load(places, labels, None), ps.Preprocess(), 1, "all", np.random.default_rng(0)
    )
    batch = windows.batch()
    y, x = functional.grid_sample(batch.pixels, batch.points, align_corners=False)[:, :, 0].transpose(0, 1)
    is_label = batch.targets >= 0
    assert is_label.sum() > 200
    np.testing.assert_allclose([y[is_label] - 75, x[is_label] - 70 - batch.targets[is_label]], 0, atol=0.1)


def test_ctrl_c_still_gives_a_model(tiny):
    class Impatient(Observer):
        pressed = False

        def update(self, status):
            if status.step == 20 and not self.pressed:
                self.pressed = True
                signal.raise_signal(signal.SIGINT)

    model = ps.train(IMAGE, SCRIBBLES, backbone=tiny, seconds=600, observer=Impatient())
    assert (model.training["interrupted"], model.training["steps"]) == (True, 20)
    assert (model.predict(IMAGE) == TRUTH).mean() > 0.9


def test_backbones_that_cannot_serve_are_refused(tmp_path, monkeypatch):
    cases = [
        ({"backbone": "resnet1"}, "no folder and no model"),
        ({"backbone": "."}, "needs timm's config.json"),
        ({"backbone": "resnet18", "scales": (1, 2)}, "take no backbone"),
    ]
    for options, cause in cases:
        with pytest.raises(ps.Error, match=cause):
            ps.train(IMAGE, SCRIBBLES, **options)
    with pytest.raises(ps.Error, match=r"without seams.*whole image"):
        ps.train(IMAGE, SCRIBBLES, backbone=saved_backbone(tmp_path, "test_efficientnet"))

    def fail(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", fail)
    with pytest.raises(ps.Error, match=r"no route.*folder.*--backbone none"):
        ps.train(IMAGE, SCRIBBLES, backbone="resnet18.a1_in1k")


def test_a_model_whose_unit_does_not_hold_is_refused(model):
    from patchsweep.learn import model_file

    description, tensors = model_file.describe(model.parts())
    for unit in ([32, 64], [64], [0, 64]):
        with pytest.raises((ValueError, ps.Error)):
            model_file.parts_of(description | {"unit": unit}, tensors)


def test_the_pretrained_trunk_tells_a_streets_things_apart(public_data, monkeypatch):
    monkeypatch.setattr(training, "_HEAD_STEPS", (150, 150))
    images, masks = (sorted((public_data / "camvid" / name).glob("*.png"))[::3] for name in ("train", "trainannot"))
    try:
        model = ps.train(images[1:], masks=masks[1:], ignore=11, backbone="resnet18.a1_in1k", steps=30, holdout=0)
    except ps.Error as error:
        assert "downloaded" in str(error)
        pytest.skip("the model hub can't be reached")
    assert ps.evaluate(model.predict(images[0]), masks=masks[0], ignore=11).pixel_error < 0.25


@pytest.mark.parametrize("size", [(70, 131), (3, 20, 9)])
def test_the_export_equals_the_model(tiny, model, size):
    image = np.random.default_rng(0).integers(256, size=(1, *size), dtype=np.uint8)
    model = model if len(size) == 2 else ps.train(image, image // 100, backbone=tiny, steps=2)
    ps.export(model, "m.onnx")
    probabilities, _ = onnxruntime.InferenceSession("m.onnx").run(None, {"image": np.float32(image)[None]})
    assert_exact(probabilities[0], model.probabilities(image))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_folder_of_tiny_images_gets_each_ones_own_answers_and_resumes_to_the_same_bytes(model, set_threads):
    set_threads(2)
    Path("many").mkdir()
    crops = [IMAGE[..., n : n + 20, n : n + 30 + (n == 20)] for n in range(40)]
    for number, crop in enumerate(crops):
        tifffile.imwrite(f"many/{number}.tif", crop)
    Path("many/9.tif").write_bytes(b"no image")

    def files_of():
        with pytest.raises(ps.Error, match=r"9\.tif") as failure:
            ps.predict(model, "many", "out", probabilities=True)
        return failure.value.report, {path: path.read_bytes() for path in Path("out").rglob("*.*")}

    report, first = files_of()
    assert (len(report.written), report.pixels) == (39, 39 * 600 + 20)
    for number in {*range(40)} - {9}:
        assert_exact(ps.open_image(f"out/probabilities/{number}.tif")[...], model.probabilities(crops[number]))
    for path in Path("out").rglob("3[34].*"):
        path.unlink()
    report, second = files_of()
    assert len(report.written) == 2 and second == first


def test_a_slower_machine_takes_more_rows_from_each_view(tiny, monkeypatch):
    counts, rows = [], Views.rows

    def at_a_quarter_of_the_pace(self, trunk, detail, pixels, most, spent):
        for pace in (1, 4):
            found = rows(self, trunk, detail, 24 * self.pixels, most, lambda seen: pace * seen / 24 / self.pixels)  # noqa: B023
            counts.append(len(found.targets))
        return found

    monkeypatch.setattr(Views, "rows", at_a_quarter_of_the_pace)
    monkeypatch.setattr("patchsweep.learn.hybrid.views._MOST_ROWS", 1200)
    monkeypatch.setattr("patchsweep.learn.hybrid.views._PACING_VIEWS", 2)
    ps.train(IMAGE, masks=TRUTH, backbone=tiny, steps=2, holdout=0)
    assert min(counts) > 950 and max(counts) <= 1200
