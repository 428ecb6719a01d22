"""The whole job on scenes with known truth, made from three photographs that scikit-image ships."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import skimage.data
from skimage.filters import gaussian
from skimage.morphology import isotropic_dilation, isotropic_erosion

from patchsweep.formats import files, writers
from patchsweep.formats.guard import Guard
from patchsweep.learn import previews
from patchsweep.learn.metrics import Score, evaluate
from patchsweep.learn.progress import Observer
from patchsweep.learn.train import train

_NAMES = ("brick", "grass", "gravel")
_SIDE, _STROKES, _STEPS = 512, 5, 400
_NOTE = "demo"


@dataclass(frozen=True)
class Demo:
    score: Score  # on the second scene
    pixels_per_second: float
    picture: Path


def _scene(half: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """An image and its classes, from 1. Each scene takes its own half of the photographs."""
    fields = np.array([gaussian(rng.normal(size=(_SIDE, _SIDE)), 45) for _ in _NAMES])
    truth = (fields - fields.mean((1, 2), keepdims=True)).argmax(0)
    textures = []
    for name in _NAMES:
        part = np.split(getattr(skimage.data, name)().astype(float), 2)[half]
        part = (part - part.mean()) / part.std()  # so that brightness gives nothing away
        textures.append(np.pad(part, [(0, _SIDE - size) for size in part.shape], "symmetric"))
    return (128 + 40 * np.choose(truth, textures)).clip(0, 255).astype(np.uint8), (truth + 1).astype(np.uint8)


def _scribble(truth: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Curved strokes that stay inside their class, as a hand would draw them."""
    scribbles = np.zeros_like(truth)
    for value in np.unique(truth):
        inside, drawn = isotropic_erosion(np.pad(truth == value, 1), 5)[1:-1, 1:-1], np.zeros(truth.shape, bool)
        for _ in range(_STROKES):
            place = rng.choice(np.argwhere(inside & ~isotropic_dilation(drawn, 25) if drawn.any() else inside)) + 0.0
            angle, bend = rng.uniform(0, 2 * np.pi), rng.normal(0, 0.01)
            for _ in range(220):
                ahead = place + np.array([np.sin(angle), np.cos(angle)])
                if inside[tuple(ahead.round().astype(int))]:
                    place, angle = ahead, angle + bend
                    drawn[tuple(place.round().astype(int))] = True
                else:
                    angle += np.copysign(0.15, bend)
        scribbles[isotropic_dilation(drawn, 2)] = value
    return scribbles


def demo(out: files.PathLike = "patchsweep-demo", overwrite: bool = False, observer: Observer | None = None) -> Demo:
    """Scribble on one scene, train, and label a second. `out` gets the scenes, the model and `demo.png`."""
    out, rng = Path(out), np.random.default_rng(0)
    paths = [out / f"{name}.png" for name in ("demo", "first", "first-scribbles", "second", "second-truth")]
    for path in paths:
        writers.check_picture(path, _NOTE, Guard(overwrite))
    (first, first_truth), (second, truth) = _scene(0, rng), _scene(1, rng)
    scribbles = _scribble(first_truth, rng)
    saved = out / "model.safetensors"
    model = train(
        first,
        scribbles,
        classes=_NAMES,
        steps=_STEPS,
        backbone="none",
        out=saved,
        overwrite=overwrite,
        observer=observer,
    )
    model.predict(first)  # loads the kernels, so that the clock sees the sweep alone
    began = time.perf_counter()
    predicted = model.predict(second)
    speed = second.size / (time.perf_counter() - began)
    score, classes = evaluate(predicted, masks=truth, classes=_NAMES), model.known_classes()
    panels = {
        "Scribbles on one scene": previews.overlay(first[None], classes.indices(scribbles), classes, opacity=1),
        "A second scene": previews.displayed(second[None]),
        f"Its labels: mean IoU {score.mean_iou:.2f}": previews.overlay(
            second[None], classes.indices(predicted), classes
        ),
    }
    pictures = previews.side_by_side(panels, classes), first, scribbles, second, truth
    for path, picture in zip(paths, pictures, strict=True):
        writers.save_picture(path, picture, _NOTE)
    return Demo(score, speed, paths[0])
