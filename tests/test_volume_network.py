import numpy as np
import pytest
import torch
from reference import assert_exact
from scipy.ndimage import gaussian_filter

import patchsweep as ps
from patchsweep.formats.labelled import LabelledImages
from patchsweep.learn.batches import WindowBatches
from patchsweep.learn.built_in import BuiltIn
from patchsweep.learn.networks import PixelNetwork
from patchsweep.learn.spacing import find_spacing

pytestmark = pytest.mark.usefixtures("in_a_folder", "one_thread")


def test_the_built_in_network_learns_what_only_other_slices_show():
    volume = np.random.default_rng(0).normal(size=(16, 1, 1)) + np.random.default_rng(1).normal(0, 0.1, (16, 24, 24))
    volume = np.kron(np.random.default_rng(0).choice([-1.0, 1.0], (16, 3, 3)), np.ones((1, 8, 8))) + volume / 9
    neighbours = np.pad(volume, [(1, 1), (0, 0), (0, 0)], "reflect")
    truth = (neighbours[2:] + neighbours[:-2] > 1).astype(np.uint8)
    assert (ps.train(volume, masks=truth, spacing=(10, 1, 1), steps=50).predict(volume) == truth).mean() > 0.9


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 1, 1), (7.9, 1, 1), (50, 4, 4), (1, 9, 1), (1, 3, 20)])
def test_the_built_in_network_sweeps_as_it_runs_on_patches(spacing):
    net = BuiltIn(1, 2, spacing).eval()
    volume = torch.randn(1, *(side + 1 for side in net.patch))
    swept = ps.Sweeper(net, net.patch)(volume)[:, *(side // 2 + 1 for side in net.patch)]
    assert_exact(swept, net.double()(volume[None, :, 1:, 1:, 1:].double())[0].detach().numpy())
    assert np.argmin(net.patch) == np.argmax(spacing)


@pytest.mark.parametrize("thickness", [1, 4, 10])
def test_spacing_is_estimated_where_no_file_gives_it(thickness):
    volume = gaussian_filter(np.random.default_rng(0).normal(size=(120, 96, 96)), 6, mode="wrap")[None, ::thickness]
    volume[0, 1, 2, 3] = np.nan
    z, y, x = find_spacing(None, [volume]).sizes
    assert (z, y, x) == (pytest.approx(thickness, rel=0.3), 1, 1)


@pytest.mark.parametrize("keep", [np.s_[::4, 5::9], np.s_[:, 3::9, 4::9], np.s_[:]])
def test_training_windows_keep_each_label_on_its_voxel(keep, monkeypatch):
    monkeypatch.setattr("patchsweep.learn.batches._JITTER", 0)
    volume, scribbles = np.random.default_rng(0).integers(1, 6, (37, 41, 43)), np.zeros((37, 41, 43), int)
    scribbles[keep] = volume[keep]
    graph, data = PixelNetwork(None, None, 1, 5, 1, (2, 1, 1)).initial, LabelledImages.load(volume, scribbles, None)
    for group in next(iter(WindowBatches(data, graph, ps.Preprocess([1], [1]), [(1, 1, 1), (1, 2, 3)], "all", 0))):
        centres = group.pixels[:, 0, 6:-5, 13:-12, 13:-12]
        assert group.places[0, :, 0].bincount().median() >= max(centres[0].numel() / 2, 2)
        assert centres[tuple(group.places)][:, 0].equal(group.targets.float())
