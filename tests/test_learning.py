import contextlib
import copy
import json
import pickle
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_exact, each_pixel, enliven, noise
from tasks import scene, small
from torch import nn

import patchsweep as ps
from patchsweep.formats.labelled import LabelledImages
from patchsweep.graph import storage
from patchsweep.learn.batches import WindowBatches
from patchsweep.learn.fit import Budget
from patchsweep.learn.holdout import hold_out
from patchsweep.learn.model_file import FORMAT_VERSION
from patchsweep.learn.networks import BuiltIn, PixelNetwork
from patchsweep.learn.progress import Observer

IMAGE, SCRIBBLES, TRUTH = scene(0)


def quick(images=IMAGE, scribbles=SCRIBBLES, **options):
    return ps.train(images, scribbles, **{"net": small, "steps": 80} | options)


@pytest.fixture(scope="module")
def model():
    return quick(classes=["dark", "bright"])


def test_the_built_in_network_learns_and_runs_on_the_kernels():
    model = ps.train(IMAGE, scribbles=SCRIBBLES, steps=40, backbone="none")
    image, _, truth = scene(1)
    assert (model.predict(image) == truth).mean() > 0.95
    plan = model.plan((1, 512, 512))
    assert "torch" not in [method for _, method in plan.layers]
    assert "winograd" in str(plan) or "fft" in str(plan)


def test_the_built_in_network_sweeps_exactly():
    net, image = enliven(BuiltIn(3, 4)), noise(3, 21, 30)
    assert_exact(ps.Sweeper(net, net.patch, tile=16)(image), each_pixel(net, image, net.patch))


def test_outputs_follow_from_the_stored_weights(model):
    first, norm, last = (node.tensors for node in model.graphs[0].nodes if node.tensors)
    net, _ = small(1, 2)
    net[0].load_state_dict(first)
    net[1].load_state_dict(
        {key.replace("mean", "running_mean").replace("variance", "running_var"): v for key, v in norm.items()}
    )
    net[5].load_state_dict(last | {"weight": last["weight"].flatten(1)})
    normalised = (IMAGE[None] - IMAGE.mean()) / IMAGE.std()
    expected = each_pixel(nn.Sequential(net, nn.Softmax(1)), normalised, (6, 6))
    assert_exact(model.probabilities(IMAGE), expected)
    assert_exact(model.features(IMAGE), each_pixel(net[:5], normalised, (6, 6)))
    np.testing.assert_array_equal(model.predict(IMAGE), np.array([3, 7], np.uint8)[expected.argmax(0)], strict=True)


def test_a_seed_repeats_a_run_and_leaves_the_callers_state_alone(model):
    state = torch.get_rng_state()
    assert quick(classes=["dark", "bright"]).checksum == model.checksum
    assert quick(classes=["dark", "bright"], seed=1).checksum != model.checksum
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("head", [[nn.Linear(32, 2), nn.Softmax(1)], [nn.Linear(32, 2), nn.LogSoftmax(1)], []], ids=str)
def test_the_users_network_is_copied_and_given_a_head_if_it_needs_one(head, one_thread):
    net = nn.Sequential(*small(1, 2)[0][:5], *head)
    state = copy.deepcopy(net.state_dict())
    model = quick(net=net, patch=6)
    assert model.probabilities(IMAGE)[1][TRUTH == 7].mean() > 0.8
    assert (model.predict(IMAGE) == TRUTH).mean() > 0.95
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"net": nn.Sequential(nn.Conv2d(1, 2, 3), nn.Softmax(2)), "patch": 5}, "layer '1' .Softmax."),
        ({"net": nn.Conv2d(3, 2, 3), "patch": 3}, "1-channel"),
        ({"net": nn.Conv2d(1, 2, 3)}, "patch size"),
        ({"net": "tasks:absent"}, "no function absent"),
        ({"net": "absent:make"}, "can't import absent"),
        ({"net": lambda: 3}, "not a int"),
        ({"scribbles": SCRIBBLES == 3}, "only one class"),
        ({"scribbles": None}, "either scribbles"),
        ({"seconds": 5}, "not both"),
        ({"steps": 0}, "steps=0"),
        ({"backbone": "resnet", "patch": 9}, "take no backbone"),
    ],
)
def test_bad_requests_are_refused_before_training(options, message):
    class Unreached(Observer):
        def update(self, status):
            pytest.fail("training began")

    with pytest.raises(ps.Error, match=message):
        quick(observer=Unreached(), **options)


def test_an_image_without_labels_and_a_class_of_three_pixels():
    class Recorder(Observer):
        def start(self, classes, counts, images):
            seen.append(counts.tolist())

        def update(self, status):
            seen.append(status.loss)

    seen, scribbles = [], SCRIBBLES.copy()
    scribbles[0, :3] = 200
    quick([IMAGE, IMAGE[:5, :3]], [scribbles, np.zeros((5, 3), int)], observer=Recorder())
    assert seen[0] == [(SCRIBBLES == 3).sum(), (SCRIBBLES == 7).sum(), 3]
    assert len(seen) == 81
    assert np.isfinite(seen[1:]).all()


def test_ctrl_c_returns_the_model_so_far():
    class Impatient(Observer):
        def update(self, status):
            if status.step == 60:
                signal.raise_signal(signal.SIGINT)

    handler, model = signal.getsignal(signal.SIGINT), quick(steps=10**6, observer=Impatient())
    assert (model.training["steps"], model.training["interrupted"]) == (61, True)
    assert (model.predict(IMAGE) == TRUTH).mean() > 0.9
    assert signal.getsignal(signal.SIGINT) is handler


def test_missing_pixels_are_filled_and_marked(model):
    holed, filled = IMAGE.astype(np.float32), IMAGE.astype(np.float32)
    holed[4, 5], filled[4, 5] = np.nan, IMAGE.mean()
    expected = model.probabilities(filled)
    expected[:, 4, 5] = np.nan
    assert_exact(model.probabilities(holed), expected)
    assert np.argwhere(model.predict(holed) == 0).tolist() == [[4, 5]]
    assert (quick(holed).predict(IMAGE) == TRUTH).mean() > 0.95


def test_an_image_of_another_kind_is_refused(model):
    np.testing.assert_array_equal(model.predict(np.stack([IMAGE] * 3)), model.predict(IMAGE))
    assert (quick(np.stack([IMAGE] * 3)).predict(IMAGE) == TRUTH).mean() > 0.95
    for image, message in (
        (noise(3, 9, 9), "3 channel"),
        (IMAGE * np.uint16(257), "bit depth"),
        (IMAGE * np.uint16(3), "bit depth"),
        (IMAGE / 255, "bit depth"),
    ):
        with pytest.raises(ps.Error, match=message):
            model.predict(image)


@given(st.integers(1, 8), st.integers(0, 99))
def test_held_out_labels_are_unseen_and_never_all_of_a_class(count, seed):
    images, scribbles, _ = map(list, zip(*map(scene, range(count)), strict=True))
    scribbles[0][30, 30:33] = 9
    data = LabelledImages.load(images, scribbles, None)
    held = hold_out(data, 0.1, seed)
    training = held.training_data()
    assert held.kind == ("image" if count >= 5 else "block")
    assert all((training.targets[image][region.index] == -1).all() for image, region in held.parts)
    assert (training.class_counts() >= data.class_counts() * 2 / 3).all()
    assert training.class_counts()[2] == 3
    assert (training.class_counts()[:2] < data.class_counts()[:2]).all()


def test_the_reported_score_is_the_saved_models(model):
    data = LabelledImages.load(IMAGE, SCRIBBLES, None)
    held_out = np.where(hold_out(data, 0.1, 0).training_data().targets[0] < 0, SCRIBBLES, 0)
    assert model.training["score"] == ps.evaluate(model.predict(IMAGE), held_out, classes="dark,bright").as_dict()


@pytest.mark.parametrize(
    ("keep", "is_expected"),
    [
        (np.s_[::40, ::40], lambda height, width: height == width == 1),
        (np.s_[:, 50::90], lambda height, width: height == 1 < width),
        (np.s_[:], lambda height, width: height * width >= 16),
    ],
)
def test_windows_follow_the_labels_and_keep_each_label_on_its_pixel(keep, is_expected, monkeypatch):
    monkeypatch.setattr("patchsweep.learn.batches._JITTER", 0)
    image = np.random.default_rng(0).integers(1, 6, (200, 200))
    scribbles = np.zeros_like(image)
    scribbles[keep] = image[keep]
    graph = PixelNetwork(None, None, 1, 5, 1).initial
    data = LabelledImages.load(image, scribbles, None)
    batches = WindowBatches(data, graph, ps.Preprocess([1], [1]), [(1, 1), (2, 2), (3, 1)], "all", 0)
    assert is_expected(*batches.shape)
    for group in next(iter(batches)):
        centres = group.pixels[:, 0, 27:-26, 27:-26]
        assert group.places[0, :, 0].bincount().median() >= centres[0].numel() / 2
        assert centres[tuple(group.places)][:, 0].equal(group.targets.float())


def test_each_label_finds_its_own_pixel_at_every_scale_under_every_symmetry(monkeypatch):
    monkeypatch.setattr("patchsweep.learn.batches._JITTER", 0)
    image, scales = np.indices((60, 72)).astype(np.float32), [(1, 1), (2, 2), (3, 4)]
    data = LabelledImages.load(image, np.random.default_rng(0).integers(1, 3, (60, 72)), None)
    batches = WindowBatches(data, PixelNetwork(None, None, 2, 2, 3).initial, ps.Preprocess(), scales, "all", 0)
    for group in next(iter(batches)):
        places = group.pixels[..., 27:-26, 27:-26].movedim(1, -1)[tuple(group.places)].numpy()
        np.testing.assert_array_equal(places, places[:, :1] // scales * scales + (np.array(scales) - 1) / 2)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int16])
@pytest.mark.parametrize("shape", [(1, 256, 256), (1, 257, 256), (1, 2, 70_000), (3, 5, 7)])
def test_statistics_of_the_brightest_integers_do_not_overflow(dtype, shape):
    image = np.iinfo(dtype).max - np.random.default_rng(0).integers(2, size=shape).astype(dtype)
    fitted = ps.Preprocess.fit([image])
    deviation = image.std((1, 2)) if dtype != np.uint32 else np.ones(len(image))  # too faint beside its mean
    np.testing.assert_allclose([*fitted.mean, *fitted.std], [image.mean((1, 2)), deviation])


def test_normalisation_statistics_skip_nan():
    images = [noise(2, 1200, 1000) * 3 + 1e4, noise(2, 9, 9, seed=1) + 1e4]
    images[1][0, 3] = np.nan
    pooled = np.concatenate([image.reshape(2, -1) for image in images], 1, dtype=float)
    fitted = ps.Preprocess.fit(images)
    np.testing.assert_allclose([*fitted.mean, *fitted.std], [np.nanmean(pooled, 1), np.nanstd(pooled, 1)])


@given(st.integers(0, 999))
def test_scores_agree_with_set_arithmetic(seed):
    rng = np.random.default_rng(seed)
    truth, predicted = rng.choice([0, 2, 5, 300], (2, 9, 11)), rng.choice([2, 5, 6, 300], (2, 9, 11))
    score = ps.evaluate(list(predicted), masks=list(truth), ignore=0)
    truth, predicted = truth[truth != 0], predicted[truth != 0]
    ious = {
        str(c): ((truth == c) & (predicted == c)).sum() / ((truth == c) | (predicted == c)).sum() for c in (2, 5, 300)
    }
    assert score.iou == pytest.approx(ious)
    assert score.mean_iou == pytest.approx(np.mean([*ious.values()]))
    assert score.pixel_error == pytest.approx((truth != predicted).mean())
    assert score.confusion[0, 1] == ((truth == 2) & (predicted == 5)).sum()


def test_a_model_survives_saving_and_pickling(model, tmp_path):
    model.save(tmp_path / "m.safetensors")
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as file:
        assert json.loads(file.metadata()["patchsweep"])["format_version"] == 1
    for again in (ps.Model.load(tmp_path / "m.safetensors"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(again.probabilities(IMAGE), model.probabilities(IMAGE))
        assert (again.classes, again.training, again.checksum) == (model.classes, model.training, model.checksum)


def test_foreign_and_newer_files_are_named(tmp_path):
    newer = {"patchsweep": json.dumps({"format_version": FORMAT_VERSION + 1})}
    for metadata, message in ((None, "a safetensors file, but not a"), (newer, "version 3, which needs a newer")):
        safetensors.torch.save_file({"a": torch.zeros(1)}, tmp_path / "m", metadata)
        with pytest.raises(ps.Error, match=message):
            ps.Model.load(tmp_path / "m")


@settings(max_examples=200)
@given(st.randoms(use_true_random=True), st.booleans())
def test_a_damaged_model_never_predicts_differently(model, tmp_path, random, truncate):
    model.save(tmp_path / "m", overwrite=True)
    content = bytearray((tmp_path / "m").read_bytes())
    place = random.randrange(len(content))
    content[place] ^= 1 << random.randrange(8)
    (tmp_path / "m").write_bytes(content[:place] if truncate else content)
    with contextlib.suppress(ps.Error):
        assert ps.Model.load(tmp_path / "m").checksum == model.checksum


def leaves(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from leaves(item)


@settings(max_examples=400)
@given(
    st.integers(0, 999), st.sampled_from([-1, 0, 1, 2, 3, 9, 10**12, 0.5, None, "load", "crop", "max_pool", [], [1, 2]])
)
def test_a_graph_that_loads_sweeps_as_it_evaluates(model, place, value):
    rows = storage.to_data(model.graphs[0], tensors := {})
    rows = json.loads(json.dumps(rows))
    found = list(leaves(rows))
    holder, key = found[place % len(found)]
    holder[key] = value
    try:
        graph = storage.from_data(rows, tensors)
    except Exception:  # Model.load reports these as a damaged file
        return
    image = noise(graph.channels, 9, 17)
    assert_exact(*(ps.Sweeper(graph, graph.patch, method=method)(image) for method in ("auto", "torch")))


@pytest.mark.parametrize(
    ("budget", "steps", "seconds", "share"),
    [((100,), 25, 999, 0.25), ((None, 8), 999, 2, 0.25), ((100, 8), 40, 4, 0.5), ((100, 8), 40, 99, 0.8)],
)
def test_seconds_cut_steps_short_by_half_at_the_most(budget, steps, seconds, share):
    assert Budget(*budget).spent(steps, seconds) == share
