import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from record_files import CIFAR_10, folder
from reference import assert_exact
from scipy.ndimage import gaussian_filter
from tasks import scene
from torch import nn

import patchsweep as ps
from patchsweep.formats.readers.choice import Choice
from patchsweep.geometry import Region
from patchsweep.learn.autoencoders import Own, Standard
from patchsweep.learn.progress import Observer
from patchsweep.learn.reconstruction import phases_of
from patchsweep.learn.unlabelled import split_records

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")


def smooth(count, shape=(3, 16, 16), seed=0):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=(count, *shape)), (0, 1, *[3] * (len(shape) - 1)))
    return (128 + 40 * noise / noise.std()).clip(0, 255).astype(np.uint8)


TRAINING, HELD = smooth(41), smooth(9, seed=1)


def two_stages(channels):
    encoder = nn.Sequential(
        nn.Sequential(nn.Conv2d(channels, 8, 2, 2), nn.Dropout(0.02)), nn.Sequential(nn.Conv2d(8, 8, 2, 2), nn.Tanh())
    )
    return encoder, nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.ConvTranspose2d(8, channels, 2, 2))


def quick(images=TRAINING, *arguments, **options):
    options = {"steps": 12, "batch_size": 8, "held_out": ps.Records.from_arrays(HELD)} | options
    return ps.pretrain(ps.Records.from_arrays(images), *arguments, **options)


@pytest.mark.parametrize("net", [None, two_stages])
@pytest.mark.parametrize("layerwise", [False, True])
def test_it_learns_and_reports_the_interiors_error(net, layerwise):
    model = quick(
        TRAINING, "model", net=net, layerwise=layerwise, steps=1000 if net else 120, border=3, preview="seen.TGA"
    )
    result, inner = ps.Model.load("model").reconstruct(HELD), np.s_[..., 3:-3, 3:-3]
    assert model.training["rmse"] == pytest.approx(np.sqrt(np.mean((result - HELD)[inner] ** 2)) / 255, rel=1e-3)
    assert model.training["rmse"] < 0.6 * HELD.std() / 255
    assert model.training["code_size"] == (8 * 4 * 4 if net else 16 * 2 * 2)
    with PIL.Image.open("seen.TGA") as picture:
        first = np.asarray(picture).transpose(2, 0, 1)[:, :10, :20]
        assert picture.format == "TGA"
    np.testing.assert_allclose(first, np.concatenate([HELD[0][inner], result[0][inner]], -1).clip(0, 255), atol=0.51)
    assert sorted(path.name for path in Path().iterdir()) == ["model", "seen.TGA"]


def test_the_border_has_no_part_in_the_loss_or_its_gradient():
    net, images = Own((nn.Conv2d(3, 3, 1), nn.Identity()), 3), torch.randn(2, 3, 9, 11, requires_grad=True)
    [(_, phase)] = phases_of(net, False, Region((2, 2), (7, 9)))
    (loss := phase.loss(images)).backward()
    assert loss.item() == pytest.approx((net(images) - images)[..., 2:-2, 2:-2].square().mean().item())
    assert images.grad[..., 2:-2, 2:-2].all()
    assert images.grad.count_nonzero() == 2 * 3 * 5 * 7


def test_a_modules_own_forward_runs_on_values_from_0_to_1():
    class Squashed(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = nn.Conv2d(3, 12, 2, 2), nn.ConvTranspose2d(12, 3, 2, 2)

        def forward(self, images):
            return self.decoder(self.encoder(images)).sigmoid()

    model = quick(net=Squashed(), steps=600)
    assert model.training["rmse"] < 0.3 * HELD.std() / 255
    assert 0 <= model.reconstruct(HELD * 0).min() <= model.reconstruct(HELD | 255).max() <= 255


def test_a_decoder_may_leave_out_the_border_and_no_more():
    net = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 3, 3)
    assert quick(net=net, border=2).reconstruct(HELD).shape == (9, 3, 12, 12)
    with pytest.raises(ps.Error, match="gives 3x12x12 for 3x16x16"):
        quick(net=net, border=1)


def test_layerwise_changes_one_stage_at_a_time(monkeypatch):
    nets, states = [], []
    monkeypatch.setattr("patchsweep.learn.pretrain.Standard", lambda *a: nets.append(Standard(*a)) or nets[0])

    class Watcher(Observer):
        def block(self, *_):
            states.append([torch.cat([v.flatten() for v in stage.state_dict().values()]) for stage in nets[0].encoder])

        pretraining = block

    quick(layerwise=True, steps=16, block=2, observer=Watcher())
    changed = [[n for n in range(4) if not old[n].equal(new[n])] for old, new in itertools.pairwise(states)]
    assert changed == [[0], [1], [2], [3], [], [], [], []]


class Stop(Observer):
    def __init__(self, at):
        self.at, self.steps = at, []

    def update(self, status):
        self.steps.append(status.step)
        if status.step == self.at:
            raise KeyboardInterrupt


@pytest.mark.parametrize("options", [{}, {"layerwise": True}, {"net": two_stages}])
def test_a_stopped_run_resumes_exactly(options):
    options |= {"steps": 24, "block": 5}
    expected = quick(**options)
    for at in (7, 16):
        with pytest.raises(KeyboardInterrupt):
            quick(TRAINING, "model", observer=Stop(at), **options)
    assert not Path("model").exists()
    with pytest.raises(ps.Error, match=r"model\.checkpoint.*other records.*--overwrite"):
        quick(TRAINING[::-1], "model", **options)
    resumed = quick(TRAINING, "model", observer=(watcher := Stop(None)), **options)
    assert watcher.steps == [*range(16, 25)]
    assert (resumed.checksum, resumed.training) == (expected.checksum, expected.training)


def test_the_command_goes_on_after_kill_9(run):
    np.save("images.npy", TRAINING)
    command = "pretrain images.npy --steps 60 --block 4 --batch-size 8 -o"
    with subprocess.Popen(
        [sys.executable, "-m", "patchsweep", *command.split(), "killed"], stdout=subprocess.PIPE
    ) as first:
        next(line for line in first.stdout if b"step 8" in line)
        first.kill()
    assert "Going on from the checkpoint" in run(f"{command} killed")
    run(f"{command} whole")
    assert Path("killed").read_bytes() == Path("whole").read_bytes()
    assert (
        Path("previews/killed.reconstruction.png").read_bytes()
        == Path("previews/whole.reconstruction.png").read_bytes()
    )
    assert "already there" in run(f"{command} whole")
    assert "--overwrite" in run(f"{command} whole --border 1", 1)
    Path("new.checkpoint").write_bytes(b"cut")
    assert "new.checkpoint: is truncated" in run(f"{command} new", 1)


def test_the_test_split_is_held_out_and_gives_no_statistics():
    PIL.Image.new("RGB", (99, 99)).save(folder("data", CIFAR_10) / "batch.png")
    training, held, *_ = split_records("data", None, None, False, Choice(), None, None, 0)
    assert (len(training), held.split) == (12, "test")
    mean = ps.pretrain("data", steps=1).preprocess.mean[0]
    np.testing.assert_allclose(mean, training[:][0].mean((0, 2, 3)) / 255, rtol=1e-6)


@pytest.mark.parametrize("count", [1, 7])
def test_patches_of_images_never_overlap_the_held_out_ones(count):
    images = [*np.arange(count * 40 * 90, dtype=np.int32).reshape(count, 1, 40, 90)]
    training, held, *_ = split_records(images, None, 8, False, Choice(), None, None, 0)
    assert training.shape == (1, 8, 8)
    assert not np.intersect1d(training[:][0], held[:][0]).size


@pytest.mark.parametrize(
    ("shape", "options"), [((1, 13, 10), {"layerwise": True}), ((2, 6, 9, 8), {"spacing": (3, 1, 1)})]
)
def test_odd_sizes_volumes_and_nan(shape, options):
    images = smooth(20, shape).astype(np.float32)
    images[3].flat[7] = np.nan
    model = ps.pretrain(images, steps=100, batch_size=6, preview="seen.png", **options)
    assert np.sqrt(np.nanmean((model.reconstruct(images) - images) ** 2)) < 25


@pytest.mark.parametrize("net", ["", f"--net {__file__}:two_stages --patch 8"])
def test_train_starts_from_the_encoder(run, net):
    image, scribbles, truth = scene(0)
    for name, pixels in (("image", image), ("scribbles", scribbles)):
        PIL.Image.fromarray(pixels).save(f"{name}.png")
    run(f"pretrain image.png -o encoder --steps 10 {net}")
    start = ps.Model.load("encoder")
    barely = ps.train(image, scribbles, net=start, steps=1)
    for before, after in zip(start.graphs[0].nodes, barely.graphs[0].nodes, strict=True):
        if before.op == "conv":
            assert 0 < (before.tensors["weight"] - after.tensors["weight"]).abs().max() < 1e-3
    run("train image.png --scribbles scribbles.png --net encoder --steps 40 -o model")
    assert (ps.Model.load("model").predict(image) == truth).mean() > 0.9


def test_the_encoders_features_are_those_that_it_learned():
    net, image = Standard(1, (1, 1), None).eval(), torch.randn(1, 1, 96, 96)
    trunk, patch = net.patch_network((96, 96))
    deepest = net.encoder(image)[0, :, 6, 6]  # reads the pixels from 25 to 78
    assert_exact(trunk(image[..., 25:79, 25:79]).flatten()[-64:].detach().numpy(), deepest.detach().double().numpy())
    assert patch == (54, 54)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"border": 8}, "leaves nothing"),
        ({"net": nn.ReLU()}, "an encoder and a decoder"),
        ({"net": (nn.Conv2d(4, 3, 1), nn.Identity())}, "does not run on records of 3x16x16"),
        ({"net": (nn.Conv2d(3, 3, 1), nn.Identity()), "layerwise": True}, "equally many stages"),
        ({"net": two_stages, "code": 3}, "built-in"),
        ({"preview": "a.jpg"}, r"\.png or \.tga"),
        ({"patch": 8}, "whole images"),
        ({"seconds": 1}, "not both"),
        ({"held_out": ps.Records.from_arrays(HELD[:, :1])}, "to hold out"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(ps.Error, match=cause):
        quick(TRAINING, "model", **options)
    assert not [*Path().iterdir()]


def test_the_cifar_example_runs():
    example = Path(__file__).parent.parent / "examples/cifar.py"
    done = subprocess.run([sys.executable, example, folder("data", CIFAR_10), "--epochs", "1"], capture_output=True)
    assert b"test accuracy" in done.stdout, done.stderr
