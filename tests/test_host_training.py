"""Training behaves inside a host: its generator, its PyTorch modes and its memory."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tasks import saved_backbone, scene, small
from test_faithful_capture import Reversed
from torch import nn

import patchsweep as ps
from patchsweep.learn.hybrid import training
from patchsweep.learn.progress import Observer

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")
IMAGE, SCRIBBLES, _ = scene(0, (32, 40))
RECORDS = np.stack([scene(seed, (8, 8))[0][None] for seed in range(12)])


def with_dropout(channels, classes):
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.Dropout(0.5), nn.Conv2d(4, classes, 1)), 3


def noisy_autoencoder(channels):
    return nn.Sequential(nn.Conv2d(channels, 4, 2, 2), nn.Dropout2d(0.3), nn.RReLU()), nn.ConvTranspose2d(
        4, channels, 2, 2
    )


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "_HEAD_STEPS", (3, 3))
        yield saved_backbone(tmp_path_factory.mktemp("trunk"), "resnet18", channels=(4, 4, 4, 4))


RUNS = {
    "built in": lambda _, **more: ps.train(IMAGE, SCRIBBLES, steps=3, scales=(1, 2), **more),
    "dropout": lambda _, **more: ps.train(IMAGE, SCRIBBLES, net=with_dropout, steps=3, **more),
    "frozen": lambda _, **more: ps.train(IMAGE, SCRIBBLES, net=small, freeze=True, steps=3, **more),
    "backbone": lambda trunk, **more: ps.train(IMAGE, SCRIBBLES, backbone=trunk, steps=3, **more),
    "pretrain": lambda _, **more: ps.pretrain(RECORDS, steps=4, batch_size=4, layerwise=True, **more),
    "own autoencoder": lambda _, **more: ps.pretrain(RECORDS, net=noisy_autoencoder, steps=3, batch_size=4, **more),
}


class Host(Observer):
    """It draws between the steps, as another thread would."""

    def __init__(self):
        self.drawn = []

    def update(self, status):
        self.drawn.append(torch.rand(()).item())


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("kind", RUNS)
def test_training_neither_reads_nor_moves_the_global_generator(kind, trunk):
    alone = RUNS[kind](trunk)
    torch.manual_seed(5)
    model = RUNS[kind](trunk, observer=(host := Host()))
    drawn = [*host.drawn, torch.rand(()).item()]
    torch.manual_seed(5)
    assert drawn == [torch.rand(()).item() for _ in drawn] and len(drawn) > 3
    assert model.checksum == alone.checksum != RUNS[kind](trunk, seed=1).checksum


MODES = [default_float64, torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]


@pytest.mark.parametrize("kind", RUNS)
def test_the_callers_modes_change_nothing(kind, trunk):
    wanted = RUNS[kind](trunk).checksum
    for mode in MODES:
        with mode():
            assert RUNS[kind](trunk).checksum == wanted


@pytest.mark.parametrize("mode", MODES)
def test_a_network_that_was_made_in_a_mode_trains_and_converts_in_it(mode):
    np.save("a.npy", IMAGE)
    with mode():
        net = small(1, 2)
        for model in (ps.train(IMAGE, SCRIBBLES, net=net, steps=2), ps.convert(net, classes="a,b")):
            assert ps.features(model, "a.npy", "a.zarr", overwrite=True).pixels == IMAGE.size
            assert ps.train(IMAGE, SCRIBBLES, net=model, steps=2).predict(IMAGE).shape == IMAGE.shape


def test_a_budget_of_steps_is_reported_whole(trunk):
    assert ps.train(IMAGE, SCRIBBLES, backbone=trunk, steps=30).training["steps"] == 30


@pytest.mark.parametrize("channels", [1, 5])
def test_a_backbone_for_other_channels_takes_grey_or_as_many(channels, trunk, tmp_path):
    folder = saved_backbone(tmp_path, "resnet18", channels=(4, 4, 4, 4), in_chans=channels)
    bands = np.stack([scene(seed, (32, 40))[0] for seed in range(5)])
    assert ps.train(bands, SCRIBBLES, backbone=folder, steps=1).predict(bands).shape == IMAGE.shape
    if channels > 1:
        with pytest.raises(ps.Error, match="takes 5 channels, but the images have 3"):
            ps.train(bands[:3], SCRIBBLES, backbone=folder, steps=1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of the peak")
def test_training_on_dense_masks_keeps_to_its_memory():
    code = """if True:
        import numpy as np, patchsweep as ps
        def status(name): return 1000 * int(open("/proc/self/status").read().split(name)[1].split()[0])
        truth = np.repeat(np.uint8([1, 2]), 200)[None].repeat(400, 0)
        image = np.random.default_rng(0).integers(0, 100, truth.shape, "u1") + truth * 60
        ps.train(image[:8], masks=truth[:8], steps=2, backbone="none", memory="40MB")  # loads the libraries
        before = status("VmRSS:")
        open("/proc/self/clear_refs", "w").write("5")
        ps.train(image, masks=truth, steps=12, backbone="none", memory="120MB")
        print(status("VmHWM:") - before)
    """
    assert int(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout) < 120e6


@pytest.mark.parametrize("has_backbone", [False, True])
def test_a_budget_that_is_too_small_says_by_how_much(has_backbone, trunk):
    options = {"backbone": trunk if has_backbone else "none", "steps": 1}
    with pytest.raises(ps.Error, match=r"memory leaves too little .* raise it by") as refusal:
        ps.train(IMAGE, SCRIBBLES, memory="5MB", **options)
    more = float(str(refusal.value).split()[-2])
    ps.train(IMAGE, SCRIBBLES, memory=f"{5 + more}MB", out="model", **options)
    assert Path("model").is_file()


class TwoLayers(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.last, self.between = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 3, 1), between

    def forward(self, x):
        return self.last(self.between(self, x))


def without_gradient(net, x):
    with torch.no_grad():
        return net.first(x)


@pytest.mark.parametrize(
    ("between", "is_trained"),
    [
        (without_gradient, False),
        (lambda net, x: net.first(x).detach(), False),
        (lambda net, x: nn.functional.dropout(net.first(x), 0.2, net.training), True),
    ],
)
def test_training_stops_where_the_network_stops_gradients(between, is_trained):
    net = TwoLayers(between)
    ps.train(IMAGE, SCRIBBLES, net=(net, 3), steps=5).save("m.safetensors")
    model = ps.Model.load("m.safetensors")
    first, last = [node.tensors["weight"] for node in model.graphs[0].nodes if node.op == "conv"][:2]
    assert first.equal(net.first.weight) != is_trained
    assert not last.equal(net.last.weight)
    assert model.predict(IMAGE).shape == IMAGE.shape


def test_a_backward_function_of_its_own_is_not_ignored():
    with pytest.raises(ps.Error, match="backward"):
        ps.train(IMAGE, SCRIBBLES, net=(TwoLayers(lambda net, x: Reversed.apply(net.first(x))), 3), steps=2)


def test_code_for_train_mode_alone_is_named():
    net = TwoLayers(lambda net, x: net.first(x + torch.randn_like(x) if net.training else x))
    with pytest.warns(ps.Notice, match="train mode"):
        ps.train(IMAGE, SCRIBBLES, net=(net, 3), steps=2)
