"""The GPU path without a card: its values on the processor, and its placement on fake and pretend devices."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_networks import IMAGE_FORWARDS, WHOLE_IMAGE_FORWARDS, Any, residual_trunk, unets
from reference import assert_exact, each_pixel, enliven, networks, noise, two_pools, whole_image
from tasks import saved_backbone
from test_sensitivity import MAGNIFIERS, Function, flat_with_edges, whole_numbers
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import patchsweep as ps
from patchsweep import devices
from patchsweep.geometry import Region
from patchsweep.sweep import sweeper
from patchsweep.sweep.card.engine import CardEngine
from patchsweep.sweep.card.program import Program

# A notice would mean that the CPU's engine gave the values.
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "error::patchsweep.errors.Notice")


@pytest.fixture(autouse=True)
def _card_engine_on_the_processor(monkeypatch):
    def settle_on(self, device):
        self.device, self._engine = device, CardEngine(device, self._precision)
        self._card_bytes = self._memory or 1 << 32

    monkeypatch.setattr(sweeper.Sweeper, "_settle_on", settle_on)
    monkeypatch.setattr(devices, "pinned", torch.empty)
    monkeypatch.setattr(devices, "own_stream", lambda *_: torch.no_grad())


@given(networks(), st.sampled_from([None, 1e9, np.nan]), st.randoms())
def test_random_networks(drawn, odd_value, random):
    net, channels, patch = drawn
    image = noise(channels, *{1: (90,), 2: (19, 23), 3: (5, 7, 9)}[len(patch)])
    place = tuple(map(random.randrange, image.shape))
    image[place] = np.nan if odd_value else 0
    expected = each_pixel(net, image, patch)
    image[place] = odd_value or 0
    compared = ~np.isnan(expected) | np.isnan(image[place])
    for method in ("direct", "winograd", "fft"):
        assert_exact(ps.Sweeper(net, patch, method=method, tile=12)(image)[compared], expected[compared])


@given(unets(), st.sampled_from(["auto", "winograd", "fft"]))
def test_random_unets(drawn, method):
    net, channels, rank, smallest = drawn
    image = noise(channels, *range(smallest + 1, smallest + 1 + rank))
    assert_exact(ps.Sweeper(net, tile=smallest // 2 + 1, method=method)(image), whole_image(net, image))


@pytest.mark.parametrize("name", [*IMAGE_FORWARDS, *WHOLE_IMAGE_FORWARDS])
def test_any_forward(name):
    net, image = enliven(Any((IMAGE_FORWARDS | WHOLE_IMAGE_FORWARDS)[name])), noise(3, 37, 43)
    assert_exact(ps.Sweeper(net, tile=(5, 16))(image), whole_image(net, image))


@pytest.mark.parametrize("name", ["normalize", "sqrt", "tanh"])
def test_flat_ground_ahead_of_a_magnifying_layer(name):
    net = nn.Sequential(whole_numbers(3, 3, False), whole_numbers(3, 16, True), Function(MAGNIFIERS[name]))
    assert_exact(ps.Sweeper(net, method="fft")(flat_with_edges()), whole_image(net, flat_with_edges()))


def test_tiles_follow_the_cards_memory_and_wide_layers_take_the_fft():
    net = nn.Sequential(nn.Conv2d(3, 64, 3), nn.MaxPool2d(2), nn.Conv2d(64, 256, 7), nn.Flatten())
    small, large = (ps.Sweeper(net, 16, memory=memory).plan((3, 4000, 4000)) for memory in ("200MB", "8GB"))
    assert small.fits and large.fits and np.prod(small.tile) < np.prod(large.tile)
    assert [way.split()[0] for _, way in large.layers] == ["direct", "fft"]
    with pytest.raises(ps.Error, match=r"don't fit in the 1\.0 MB"):
        ps.Sweeper(net, 16, memory="1MB").plan((3, 40, 40))


@pytest.mark.parametrize("method", ["direct", "winograd"])
@pytest.mark.parametrize("make", [two_pools, lambda: (residual_trunk(),)])
def test_every_tensor_lies_on_the_card(make, method):
    plan = ps.Sweeper(*make(), method=method).plan((3, 64, 80))
    tile, reach = Region.of(plan.tile), plan.layout.reach
    with FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()):
        program = Program(reach, plan.card.ways, torch.device("cuda:0"))
        result = program(torch.empty(1, 3, *reach.regions(tile)[0].shape, device="cuda:0"), tile)
    assert (str(result.device), result.shape[2:]) == ("cuda:0", plan.tile)


def test_tf32_is_off_unless_asked_for_and_is_left_as_it_was():
    def switches():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    before, card = switches(), torch.device("cuda")
    with devices.working_on(card), devices.working_on(card, "bfloat16"):
        assert switches() == ("ieee", "ieee")
    with pytest.raises(ps.Error, match="out of memory"), devices.working_on(card, "tf32"):
        assert switches() == ("tf32", "tf32")
        raise torch.OutOfMemoryError
    assert switches() == before


@pytest.mark.parametrize("device, cause", [("cuda:99", "is not there"), ("tpu", "must be"), ("cuda:x", "must be")])
def test_a_missing_device_is_named(device, cause):
    with pytest.raises(ps.Error, match=cause):
        ps.Sweeper(*two_pools(), device=device)


def run_beside_the_benchmarks(code):
    folders = [str(Path(__file__).parents[1] / name) for name in ("tests", "benchmarks", "src")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)


def test_a_gpu_that_fails_or_is_wrong_leaves_the_work_to_the_cpu(one_thread):
    done = run_beside_the_benchmarks("import failing_gpu; failing_gpu.main()")
    assert "All cases hold" in done.stdout and not done.returncode, done.stderr


def test_the_whole_path_runs_on_a_pretend_card(tmp_path, one_thread):
    code = f"""if 1:
        import gpu, pretend_card
        from patchsweep.learn.hybrid import training
        training._HEAD_STEPS = 40, 40
        pretend_card.install()
        gpu.main(True, {saved_backbone(tmp_path, "resnet18", channels=(16, 16, 32, 32))!r})
        assert all(pretend_card.calls[op] for op in ("bmm", "gather", "sort", "_fused_adamw_"))
    """
    done = run_beside_the_benchmarks(code)
    assert "All values agree" in done.stdout and not done.returncode, done.stderr
