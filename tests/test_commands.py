import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from tasks import scene, small, write_task

import patchsweep as ps

QUICK = f"--net {Path(__file__).with_name('tasks.py')}:small --steps 80"
TRAIN = f"train images --scribbles scribbles -o model.safetensors {QUICK} --classes =dark,[bold]bright"


@pytest.fixture
def task(tmp_path, monkeypatch, run, one_thread):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path)
    return run(TRAIN.replace("=dark,", "3==dark,7="))


def contents():
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in Path().rglob("*")}


def test_train_predict_evaluate(task, run):
    assert (
        task.index("[bold]bright")
        < task.index("Trained for 80 steps")
        < task.index("held out")
        < task.index("Mean IoU")
    )
    run("predict model.safetensors images -o out --probabilities --areas")
    assert sorted(path.relative_to("out").as_posix() for path in Path("out").rglob("*.*")) == [
        *("0.png", "1.tif", "2.png", "areas.csv"),
        *(f"previews/{n}.png" for n in range(3)),
        *(f"probabilities/{n}.tif" for n in range(3)),
    ]
    model, labels = ps.Model.load("model.safetensors"), tifffile.imread("out/1.tif")
    np.testing.assert_array_equal(labels, model.predict("images/1.TIF"))
    np.testing.assert_array_equal(tifffile.imread("out/probabilities/1.tif"), model.probabilities("images/1.TIF"))
    preview = np.asarray(PIL.Image.open("out/previews/1.png")).astype(int)[:48, :64]  # above its legend
    np.testing.assert_array_equal(preview[..., 0] > preview[..., 2], labels == 3)  # orange, and not blue
    rows = list(csv.reader(Path("out/areas.csv").read_text().splitlines()))
    assert rows[3][:4] == ["1.TIF", "'=dark", "3", str((labels == 3).sum())]
    score = json.loads(run("evaluate out --masks masks --ignore 0 --json"))
    assert score["mean_iou"] > 0.9
    assert np.sum(score["confusion"]) == score["pixels"] == 3 * 48 * 64
    assert f"{score['confusion'][0][0]:,}" in run("evaluate out --masks masks --classes a,b")


def test_a_file_in_gives_a_file_out(task, run):
    run("predict model.safetensors images/0.png -o one.tiff --areas")
    assert (tifffile.imread("one.tiff") == scene(0)[2]).mean() > 0.95
    assert Path("previews/one.png").is_file()
    assert len(Path("one.areas.csv").read_text().splitlines()) == 3
    assert "Mean IoU" in run("evaluate one.tiff --scribbles scribbles/0.png")
    Path("one.tiff").unlink()
    assert "Labelled 1 image" in run("predict model.safetensors images/2.jpg -o one.tiff")


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("kind", ["palette", "rgb", "16-bit"])
def test_predictions_come_back_in_the_users_own_coding(tmp_path, monkeypatch, run, one_thread, kind, suffix):
    monkeypatch.chdir(tmp_path)
    image, _, truth = scene(0)
    picture = PIL.Image.fromarray(truth * np.uint16(9000) if kind == "16-bit" else truth)
    if kind != "16-bit":
        picture.putpalette(np.random.default_rng(0).bytes(768))
    (picture := picture.convert("RGB") if kind == "rgb" else picture).save("mask.png")
    PIL.Image.fromarray(image).save("image.png")
    run(f"train image.png --masks mask.png -o m {QUICK}")
    run(f"predict m image.png -o labels.{suffix}")
    with PIL.Image.open(f"labels.{suffix}") as labels:
        assert (labels.mode, labels.getpalette()) == (picture.mode, picture.getpalette())
        assert (np.asarray(labels) == np.asarray(picture)).mean() > 0.95
    assert json.loads(run(f"evaluate labels.{suffix} --masks mask.png --json"))["pixel_error"] < 0.05


def test_reruns_keep_their_own_outputs_and_protect_others(task, run):
    predict = "predict model.safetensors images -o out --areas"
    run(predict)
    before = contents()
    assert "already" in run(TRAIN.replace("=dark,", "3==dark,7="))
    assert "already" in run(predict)
    retrain = f"train images --scribbles scribbles -o model.safetensors {QUICK} --seed 1"
    assert "--overwrite" in run(retrain, 1)
    assert contents() == before
    run(f"{retrain} --overwrite")
    before = contents()
    assert "--overwrite" in run(predict, 1)
    assert contents() == before
    assert "Labelled 3 images" in run(f"{predict} --overwrite")


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[: Path(path).stat().st_size // 2])


def replace_with(pixels):
    return lambda path: PIL.Image.fromarray(pixels).save(path)


NEW_MODEL = f"train images --scribbles scribbles -o new/m {QUICK}"
PREDICT = "predict model.safetensors images/0.png -o new/0.png"


@pytest.mark.parametrize(
    ("damage", "path", "command", "cause"),
    [
        (shutil.rmtree, "scribbles", NEW_MODEL, "no such"),
        (cut, "images/1.TIF", NEW_MODEL, "truncated"),
        (cut, "images/2.jpg", NEW_MODEL, "truncated"),
        (cut, "scribbles/2.png", NEW_MODEL, "truncated"),
        (
            replace_with(np.ones((9, 9), np.uint8)),
            "scribbles/1.png",
            NEW_MODEL,
            "9x9 pixels, but images/1.TIF has 48x64",
        ),
        (replace_with(np.ones((9, 9), np.uint8)), "scribbles/extra.png", NEW_MODEL, "no image named extra"),
        (Path.touch, "new", NEW_MODEL, "not a writable folder"),
        (Path.unlink, "model.safetensors", PREDICT, "no such"),
        (cut, "model.safetensors", PREDICT, "truncated"),
        (Path.unlink, "images/0.png", PREDICT, "no such"),
        (cut, "images/0.png", PREDICT, "truncated"),
        (replace_with(np.arange(48, dtype=np.uint8).reshape(4, 4, 3)), "images/0.png", PREDICT, "3 channel"),
        (str, "images/0.png", "predict images/0.png images -o new", "not a patchsweep model"),
        (str, "new.jpg", "predict model.safetensors images/0.png -o new.jpg", "lossless"),
        (str, "images", "predict model.safetensors images -o images --overwrite", "would replace"),
        (cut, "masks/0.png", "evaluate scribbles --masks masks", "truncated"),
        (replace_with(np.ones((9, 9), np.uint8)), "masks/1.png", "evaluate scribbles --masks masks", "9x9"),
        (replace_with(np.ones((9, 9), np.uint8)), "masks/5.png", "evaluate scribbles --masks masks", "no prediction"),
    ],
)
def test_bad_files_get_one_line_and_leave_nothing(task, run, damage, path, command, cause):
    damage(Path(path))
    before = contents()
    [line] = run(command, 1).splitlines()
    assert line.startswith(f"error: {path}")
    assert cause in line
    assert contents() == before


def test_one_bad_image_does_not_stop_a_folder(task, run):
    cut("images/1.TIF")
    [line] = run("predict model.safetensors images -o out", 1).splitlines()
    assert "1.TIF" in line
    assert sorted(path.name for path in Path("out").rglob("*.*")) == ["0.png", "0.png", "2.png", "2.png"]


def test_ctrl_c_saves_a_model(tmp_path, one_thread):
    write_task(tmp_path)
    code = "from patchsweep.cli import display, main; display._LOG_SECONDS = 1; main.main()"
    command = [sys.executable, "-c", code, "train", "images", "--masks", "masks", "-o", "m", "--seconds", "300"]
    command += ["--backbone", "none"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert "s left" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert "kept the best model" in process.communicate()[0]
    assert process.returncode == 0
    assert ps.Model.load(tmp_path / "m").training["interrupted"]


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "patchsweep", "--help"], capture_output=True, text=True
    )
    assert "predict" in done.stdout
    assert not {"torch", "numpy", "numba"} & set(done.stderr.split())


def test_demo(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("patchsweep.learn.demo._STEPS", 100)
    printed = run("demo here")
    run("predict here/model.safetensors here/second.png -o labels.png")
    score = json.loads(run("evaluate labels.png --masks here/second-truth.png --json"))["mean_iou"]
    assert score > 0.8
    assert f"mean IoU {score:.3f}" in printed
    assert ps.open_image("here/demo.png").shape[2] > 3 * 512
    assert "already there" in run("demo here")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_forked_processes_give_the_same_files_and_leave_large_images(tmp_path, monkeypatch, set_threads):
    set_threads(2)
    monkeypatch.setattr("patchsweep.learn.small_images._MOST_VALUES", 1000)
    model, rng, here = ps.convert(small(1, 3), classes="a,b,c"), np.random.default_rng(0), []
    (images := tmp_path / "many").mkdir()
    for number in range(40):
        PIL.Image.fromarray(rng.integers(256, size=(20, 90 if number == 7 else 30), dtype=np.uint8)).save(
            images / f"{number}.png"
        )
    (images / "9.png").write_bytes(b"no image")
    images_of = ps.Model.images_of
    monkeypatch.setattr(
        ps.Model, "images_of", lambda self, path, *rest: here.append(path.stem) or images_of(self, path, *rest)
    )

    def files_of(out, **options):
        with pytest.raises(ps.Error, match=r"9\.png") as failure:
            ps.predict(model, images, out, probabilities=True, **options)
        assert [path.stem for path in failure.value.report.written] == [str(n) for n in range(40) if n != 9]
        return {path.relative_to(out): path.read_bytes() for path in out.rglob("*.*")}

    forked = files_of(tmp_path / "forked")
    assert here == ["0", "7"]
    assert forked == files_of(tmp_path / "alone", memory="4GB") and len(forked) == 3 * 39
