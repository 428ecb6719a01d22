"""A small labelled volume, and its slices as files."""

from pathlib import Path

import numpy as np
import PIL.Image


def block(size=(11, 23, 29)):
    """A dark class and a bright one, either side of a tilted plane, with scribbles on every fourth slice."""
    z, _, x = np.indices(size)
    truth, scribbles = np.where(x < 9 + z, 3, 7).astype(np.uint8), np.zeros(size, np.uint8)
    scribbles[::4, 2::5] = truth[::4, 2::5]
    return (truth * 20 + np.random.default_rng(0).normal(0, 15, size)).clip(0, 255).astype(np.uint8), scribbles, truth


VOLUME, SCRIBBLES, TRUTH = block()


def save_slices(folder, volume, step=1, name="{}.png"):
    Path(folder).mkdir()
    for z in range(0, len(volume), step):
        PIL.Image.fromarray(volume[z]).save(Path(folder) / name.format(z))
