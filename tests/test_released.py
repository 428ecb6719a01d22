"""What a released version stored opens whole, with the same values. `released_files.py` wrote the archives."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import released_files
import zarr
from test_host_training import Host

import patchsweep as ps

ARCHIVES = sorted(Path(__file__).with_name("released").glob("*.zip"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.stem)
def values(request, in_a_folder, one_thread):
    shutil.unpack_archive(request.param)
    return dict(np.load("values.npz"))


@pytest.mark.parametrize("name", ["model1", "model2"])
def test_models_predict_the_same_and_train_on(name, values):
    model = ps.Model.load(f"{name}.safetensors")
    np.testing.assert_allclose(model.probabilities("image.png"), values[name], atol=1e-4)
    further = ps.train("image.png", "scribbles.png", net=model, steps=1)
    assert model.classes.names == further.classes.names == ("dark", "bright")


@pytest.mark.parametrize(
    ("name", "options"), [("table", {"where": "scribbles.png"}), ("map", {"stride": 4, "preprocessed": True})]
)
def test_features_are_known_again_and_may_be_replaced(name, options, values):
    arguments = "model1.safetensors", "image.png", f"{name}.zarr"
    assert ps.features(*arguments, **options).already_there
    assert ps.inspect(f"{name}.zarr")["arrays"]["features"] == "x".join(map(str, values[name].shape))
    assert ps.features(*arguments, **options, overwrite=True).written
    np.testing.assert_allclose(zarr.open_array(f"{name}.zarr/features"), values[name], atol=1e-4)


def test_labels_are_known_again_and_may_be_replaced(values):
    arguments = "model1.safetensors", "image.png", "labels.ome.zarr"
    np.testing.assert_array_equal(ps.open_image("labels.ome.zarr")[0], np.take([3, 7], values["model1"].argmax(0)))
    assert ps.predict(*arguments, areas=True).already_there
    assert ps.predict(*arguments, overwrite=True).written


def test_packed_records_hold_the_same(values):
    before = Path("records/train-images.npy").stat().st_mtime_ns
    for records in (ps.Records.open("records"), ps.pack("pictures", "records")["train"]):
        np.testing.assert_array_equal(records[:][0], values["records"], strict=True)
        assert (records.classes, records.labels.tolist()) == (("a", "b"), values["record_labels"].tolist())
    assert Path("records/train-images.npy").stat().st_mtime_ns == before


def test_a_checkpoint_goes_on_to_the_same_model(values):
    model = released_files.pretrain("encoder.safetensors", host := Host())
    assert len(host.drawn) == 12 - 4
    np.testing.assert_allclose(model.reconstruct(values["records"][:4]), values["encoder"], atol=0.05)
