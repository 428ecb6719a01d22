import gzip
import hashlib
import http.server
import io
import pickle
import threading
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from record_files import CIFAR_10, CIFAR_100, MNIST, NAMES, TEST, TRAIN, archive, folder, idx, pictures
from scipy.ndimage import gaussian_filter
from skimage.color import rgb2yuv

import patchsweep as ps
from patchsweep.formats.records import cache
from patchsweep.preprocess import recipes


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATCHSWEEP_CACHE", str(tmp_path / "cache"))


def assert_holds(records, images, labels):
    np.testing.assert_array_equal(records[:][0], images, strict=True)
    np.testing.assert_array_equal(records.labels, np.asarray(labels, np.int64), strict=True)


@pytest.mark.parametrize("form", ["folder", "parent", "archive", "shouting"])
def test_cifar(form):
    for name, contents in (("ten", CIFAR_10), ("hundred", CIFAR_100)):
        if form == "shouting":
            contents = {key.upper(): value for key, value in contents.items()} | {"._data_batch_2.bin": b"?"}
        if form == "archive":
            Path(f"{name}.tgz").write_bytes(archive(contents))
        else:
            folder(f"{name}/inner" if form == "parent" else name, contents)
    ten, hundred = (name + ".tgz" * (form == "archive") for name in ("ten", "hundred"))
    for split, (images, labels) in (("train", TRAIN), ("test", TEST)):
        assert_holds(ps.Records.open(ten, split), images, labels)
        assert_holds(ps.Records.open(hundred, split), images, labels * 11)
        assert_holds(ps.Records.open(hundred, split, coarse=True), images, labels)
    assert ps.Records.open(ten).classes == tuple(NAMES)
    assert [ps.Records.open(hundred, coarse=coarse).classes[-1] for coarse in (False, True)] == ["fine 99", "coarse 19"]


def test_names_are_optional_and_may_come_from_windows():
    folder("data", {"data_batch_3.bin": CIFAR_10["data_batch_3.bin"]})
    assert ps.Records.open("data").classes == tuple("0123456789")
    Path("data/batches.meta.txt").write_bytes(" \r\n".join(["", *NAMES, ""]).encode("utf-8-sig"))
    assert ps.Records.open("data/data_batch_3.bin").classes == tuple(NAMES)


def test_train_and_test_never_mix():
    folder("data", CIFAR_10)
    assert_holds(alone := ps.Records.open("data/test_batch.bin"), *TEST)
    for attempt, cause in [
        (lambda: ps.Records.open("data/test_batch.bin", "train"), "holds test records"),
        (lambda: ps.Records.open("data/data_batch_1.bin", "test"), "holds train records"),
        (lambda: ps.Records.open(folder("only", {"test_batch.bin": CIFAR_10["test_batch.bin"]})), "only test"),
        (lambda: ps.RecordFeed(alone, normalise=True), "training records alone"),
        (lambda: alone.preprocessed("yuv-contrast", train=alone), "training records alone"),
    ]:
        with pytest.raises(ps.Error, match=cause):
            attempt()
    mean = ps.RecordFeed(ps.Records.open("data", "test"), normalise=True).statistics.mean
    np.testing.assert_allclose(mean[0], TRAIN[0].mean((0, 2, 3)) / 255, rtol=1e-6)


def test_mnist():
    folder("data", MNIST | {"train-images-idx3-ubyte": gzip.decompress(MNIST["train-images-idx3-ubyte.gz"])})
    for split, (images, labels) in (("train", TRAIN), ("test", TEST)):
        assert_holds(ps.Records.open("data", split), images[:, :1], labels)
    assert_holds(ps.Records.open("data/train-images-idx3-ubyte.gz"), TRAIN[0][:, :1], TRAIN[1])
    Path("deep").write_bytes(idx(deep := TEST[0][:, 0].astype(np.int16) * -99))
    assert_holds(ps.Records.open("deep", "test", labels="data/t10k-labels.idx1-ubyte"), deep[:, None], TEST[1])


def test_public_mnist(public_data):
    records = ps.Records.open(public_data / "mnist-idx", "test")
    stored = gzip.decompress((public_data / "mnist-idx/t10k-images-idx3-ubyte.gz").read_bytes())
    assert (records[:][0].tobytes(), records.shape) == (stored[16:], (1, 28, 28))
    assert records.labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]


@pytest.mark.parametrize(
    "stored", [np.asarray, np.asfortranarray, lambda x: x.transpose(0, 2, 3, 1).copy(), lambda x: x.astype(">u2")]
)
def test_npy_files_and_arrays(stored):
    np.save("images.npy", images := stored(TRAIN[0]))
    np.save("labels.npy", TRAIN[1][:, None].astype(float))
    for records in (ps.Records.open("images.npy"), ps.Records.from_arrays(images, TRAIN[1])):
        assert_holds(pickle.loads(pickle.dumps(records)), TRAIN[0].astype(images.dtype.name), TRAIN[1])


def test_bare_pixels_subsets_and_indexing():
    images = pictures(9, shape=(3, 5, 7))[0]
    Path("bare").write_bytes(images.transpose(0, 2, 3, 1).tobytes())
    records = ps.Records.open("bare", shape=(5, 7, 3))
    assert_holds(records, images, [-1] * 9)
    part = ps.Records.open("bare", shape=(5, 7, 3), labels=range(9)).subset(np.s_[::-2]).subset([3, 0, 0])
    assert_holds(part, images[[2, 8, 8]], [2, 8, 8])
    assert [(image.tolist(), label) for image, label in part][-1] == (images[8].tolist(), 8)


def as_npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


GOOD = CIFAR_10["data_batch_1.bin"]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("data_batch_1.bin", GOOD[:-73], {}, "6 leave a remainder of 3000 bytes"),
        ("train.bin", CIFAR_100["train.bin"] + b"abc", {}, "3,074-byte records: 12 leave a remainder of 3 bytes"),
        ("data_batch_1.bin", b"", {}, "holds 0 records"),
        ("data_batch_1.bin", b"\x0a" + GOOD[1:], {}, "record 0 has the label 10"),
        ("data_batch_1.bin", GOOD, {"coarse": True}, "CIFAR-100"),
        ("bare", bytes(107), {"shape": (5, 7, 3)}, "remainder of 2 bytes"),
        ("bare", bytes(105), {}, "give their shape"),
        ("bare", bytes(105), {"shape": (5, 7, 3), "labels": [1, 2]}, "1 images, but labels of shape 2"),
        ("bare", bytes(105), {"shape": (5, 7, 3), "labels": [0.5]}, "whole numbers"),
        ("idx", idx(TEST[0][:, 0])[:-1024], {}, "holds 4 records, but its header says 5"),
        ("idx", idx(TEST[0][:, 0])[:-1000], {}, "remainder of 24 bytes"),
        ("idx.gz", MNIST["train-images-idx3-ubyte.gz"][:-9], {}, "truncated"),
        ("labels", MNIST["t10k-labels.idx1-ubyte"], {}, "holds 5 values"),
        ("a.npy", as_npy(np.full((2, 2, 2), None)), {}, "type object"),
        ("a.tar.gz", archive(CIFAR_10)[:-20], {}, "truncated"),
        ("a.tar.gz", archive({"data_batch_1": b"a pickle"}), {}, "binary version"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause(name, content, options, cause):
    Path(name).write_bytes(content)
    with pytest.raises(ps.Error, match=cause) as raised:
        ps.Records.open(name, **options)
    assert name in str(raised.value)


def test_a_bomb_is_refused(monkeypatch):
    monkeypatch.setattr("patchsweep.formats.records.parsers.MOST_UNPACKED", 10_000)
    Path("a.tgz").write_bytes(archive(CIFAR_10))
    for path in ("a.tgz", folder("data", MNIST)):
        with pytest.raises(ps.Error, match="unpacks to more than"):
            ps.Records.open(path)


FUZZED = {
    "a-images-idx3-ubyte": idx(TEST[0][:, 0, :4, :4]),
    "a.gz": gzip.compress(idx(TEST[0][:, 0, :4, :4]), mtime=0),
    "a.npy": as_npy(TEST[0][:, :, :5, :5].copy()),
    "a.tar": gzip.decompress(archive({"test_batch.bin": GOOD, "data_batch_1.bin": GOOD})),
}


@settings(max_examples=400)
@given(st.sampled_from([*FUZZED]), st.lists(st.tuples(st.integers(0, 140), st.binary(max_size=2)), max_size=4))
@pytest.mark.filterwarnings("ignore")
def test_fuzzed_files_feed_or_raise_our_error(name, changes):
    content = bytearray(FUZZED[name])
    for place, replacement in changes:
        content[place // 8 if place % 2 else place : (place // 8 if place % 2 else place) + 1] = replacement
    Path(name).unlink(missing_ok=True)
    Path(name).write_bytes(content)
    try:
        records = ps.Records.open(name)
    except ps.Error as error:
        assert name in str(error)
    else:
        assert sum(len(images) for images, _ in ps.RecordFeed(records)) == len(records)


@pytest.fixture
def server(monkeypatch):
    """Answers each request with the next of `replies`: a status, a body, and the length that it claims."""
    replies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body, length = replies.pop(0)
            self.send_response(status if self.path.endswith("-binary.tar.gz") else 404)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time.sleep", lambda _: None)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        monkeypatch.setattr(cache, "CIFAR_URL", f"http://127.0.0.1:{running.server_port}/data")
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield replies
        running.shutdown()


@pytest.mark.parametrize(("name", "contents"), [("10", CIFAR_10), ("100", CIFAR_100)])
def test_downloads_survive_broken_transfers(server, monkeypatch, name, contents):
    whole, fetch = archive(contents | {"../../test.meta.txt": b""}), getattr(ps.Records, f"cifar{name}")
    monkeypatch.setitem(cache.CIFAR_MD5, f"cifar-{name}-binary", hashlib.md5(whole).hexdigest())
    for reply, cause in [
        ((200, whole[:999], len(whole)), "can't be downloaded"),
        ((200, whole[:-1] + b"?", len(whole)), "MD5 does not match"),
        ((503, b"", 0), "503"),
    ]:
        server[:] = [reply] * 3
        with pytest.raises(ps.Error, match=cause):
            fetch()
        assert not [path for path in Path().rglob("*") if path.is_file()]
    server[:] = [(200, whole[:999], len(whole)), (200, whole, len(whole))]
    np.testing.assert_array_equal(fetch()[:][0], TRAIN[0])
    next(Path("cache").glob("*/test*.bin")).write_bytes(b"")  # mended from the archive, with no request
    np.testing.assert_array_equal(fetch("test")[:][0], TEST[0])
    assert [path.name for path in Path().iterdir()] == ["cache"]


def varied_pictures():
    images = pictures(40, shape=(3, 19, 23))[0]
    images[0], images[1], images[2, :, :9] = 0, np.array([200, 31, 77])[:, None, None], 255
    images[3:20] = gaussian_filter(images[3:20], (0, 0, 2, 2))
    return images


def test_the_ycrcb_recipe_equals_opencv():
    colours = np.indices((256, 64, 86)).reshape(3, -1, 128, 86).swapaxes(0, 1) * np.array([1, 4, 3])[:, None, None]
    for images in (varied_pictures(), colours.astype(np.uint8)):
        expected = np.array([cv2.cvtColor(image.transpose(1, 2, 0).copy(), cv2.COLOR_RGB2YCrCb) for image in images])
        expected[..., 0] = [cv2.equalizeHist(plane.copy()) for plane in expected[..., 0]]
        result = ps.Records.from_arrays(images).preprocessed("ycrcb-equalised")
        np.testing.assert_array_equal(result[:][0], expected.transpose(0, 3, 1, 2))


def test_the_yuv_recipe_equals_scipy_with_the_training_splits_statistics():
    def blur(planes):
        return gaussian_filter(planes, 1.75, mode="constant", radius=3, axes=(-2, -1))

    train, test = varied_pictures(), varied_pictures() // 3
    result = ps.Records.from_arrays(test, split="test").preprocessed(
        "yuv-contrast", train=ps.Records.from_arrays(train)
    )
    known, (y, *chroma) = (rgb2yuv(each.astype(float), channel_axis=1).swapaxes(0, 1) for each in (train, test))
    cover = blur(np.ones(y.shape))
    detail = y - blur(y) / cover
    luma = detail / np.maximum(np.sqrt(blur(detail**2)) / cover, 1e-4)
    chroma = [(own - all_.mean()) / all_.std() for own, all_ in zip(chroma, known[1:], strict=True)]
    np.testing.assert_allclose(result[:][0], np.stack([luma, *chroma], 1), atol=2e-4)


def test_results_are_cached_by_data_and_settings_and_never_half_written(monkeypatch):
    def cached():
        return sorted(Path("cache").glob("*"))

    def fail(*_):
        raise KeyboardInterrupt

    folder("data", CIFAR_10)
    with monkeypatch.context() as broken, pytest.raises(KeyboardInterrupt):
        broken.setattr(recipes, "yuv_contrast", fail)
        ps.Records.open("data").preprocessed("yuv-contrast")
    assert cached() == []
    first = ps.Records.open("data", "test").preprocessed("yuv-contrast")[:]
    with monkeypatch.context() as broken:
        broken.setattr(recipes, "yuv_contrast", fail)
        assert_holds(ps.Records.open("data", "test").preprocessed("yuv-contrast"), *first)
    cached()[0].write_bytes(cached()[0].read_bytes()[:-5])
    assert_holds(again := ps.Records.open("data", "test").preprocessed("yuv-contrast"), *first)
    assert again.statistics().std[0][1:] == pytest.approx((1, 1), abs=1e-4)
    Path("data/data_batch_3.bin").unlink()
    assert not np.array_equal(ps.Records.open("data", "test").preprocessed("yuv-contrast")[:][0], first[0])
    assert len(cached()) == 3


def save_classes(root, images, labels):
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(root, NAMES[label]).mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(image.transpose(1, 2, 0)).save(Path(root, NAMES[label], f"{number}.PNG"))


def named(images, labels, names):
    return sorted((names[label], image.tobytes()) for image, label in zip(images, labels, strict=True))


def test_pack_class_folders(run):
    train = TRAIN[0].copy(), TRAIN[1]
    first = min(range(12), key=lambda number: NAMES[train[1][number]])
    train[0][first] = train[0][first, :1]
    save_classes("pictures/train", *train)
    save_classes("pictures/Test", *TEST)
    PIL.Image.fromarray(train[0][first, 0]).save(f"pictures/train/{NAMES[train[1][first]]}/{first}.PNG")
    Path("pictures/Test/.hidden").mkdir()
    assert "12 train records of 3x32x32" in run("pack pictures -o out")
    for split, stored in (("train", train), ("test", TEST)):
        records = ps.Records.open("out", split)
        assert named(*records[:], records.classes) == named(*stored, NAMES)
        np.testing.assert_array_equal(np.load(f"out/{split}-images.npy"), records[:][0])
    before = Path("out/records.json").stat().st_mtime_ns
    run("pack pictures -o out")
    assert Path("out/records.json").stat().st_mtime_ns == before
    assert "--overwrite" in run("pack pictures/train -o out", 1)
    assert "would replace the inputs" in run("pack pictures -o pictures --overwrite", 1)
    run("pack pictures/train -o out --overwrite")
    assert not Path("out/test-images.npy").exists()


def test_pack_scales_pictures_without_distortion(run):
    save_classes("pictures", *TEST)
    wide = np.zeros((64, 128), np.uint8)
    wide[:, 32:96] = 200
    PIL.Image.fromarray(wide).save(path := f"pictures/{min(NAMES[label] for label in TEST[1])}/z.png")
    [line] = run("pack pictures -o out", 1).splitlines()
    assert path in line
    assert "--size" in line
    assert [path.name for path in Path().iterdir()] == ["pictures"]
    run("pack pictures -o out --size 16")
    assert any((image[:, :, 1:-1] == 200).all() for image, _ in ps.Records.open("out"))


@pytest.mark.parametrize(("patch", "shape"), [("4", (1, 4, 4, 4)), ("2x3x5", (1, 2, 3, 5)), ("3x5", (1, 3, 5))])
def test_pack_patches(run, patch, shape):
    volume = np.arange(7 * 11 * 13, dtype=np.float32).reshape(7, 11, 13)
    tifffile.imwrite("volume.tif", np.where(volume == 500, np.nan, volume))
    run(f"pack volume.tif -o out --patch {patch} --count 300")
    patches = ps.Records.open("out")[:][0]
    assert patches.shape == (300, *shape)
    corners = patches.reshape(300, -1)[:, :1]
    offsets = volume[tuple(map(slice, (1, *shape[1:])[-3:]))].ravel()
    np.testing.assert_array_equal(patches.reshape(300, -1), corners + offsets)
    assert len(np.unique(corners)) > 150
    assert "too few for a patch" in run("pack volume.tif -o other --patch 12", 1)
