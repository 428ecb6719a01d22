"""Learn a pixel classifier from scribbles or masks."""

import hashlib
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from patchsweep.errors import ArgumentError, Error, FileError, whole_number
from patchsweep.formats import files
from patchsweep.formats.classes import Names
from patchsweep.formats.labelled import LabelledImages, ValueRange, missing, pick_labels
from patchsweep.graph import storage
from patchsweep.graph.dense import DenseNetwork
from patchsweep.graph.sources import snapshot
from patchsweep.learn.batches import WindowBatches
from patchsweep.learn.fit import fit
from patchsweep.learn.holdout import hold_out
from patchsweep.learn.model import Model
from patchsweep.learn.networks import make_network
from patchsweep.learn.progress import Observer
from patchsweep.preprocess import Normalise

DEFAULT_SECONDS = 60.0


def train(
    images: Any,
    scribbles: Any = None,
    *,
    masks: Any = None,
    ignore: Any = None,
    classes: Names = None,
    steps: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    net: Any = None,
    patch: Any = None,
    backbone: str | None = None,
    augment: str | bool = "all",
    holdout: float = 0.1,
    out: files.PathLike | None = None,
    overwrite: bool = False,
    observer: Observer | None = None,
) -> Model:
    """Fit a patch network to labelled pixels. Ctrl-C ends the run early and returns the best model so far.

    Args:
        images: a file, a folder, a (C, y, x) or (y, x) array, or a list of files or arrays. Files pair by stem.
        scribbles: their labels, where 0 is unlabelled. Or `masks`, where every value but `ignore` is a class.
        classes: names in the order of their values, or a mapping from value to name.
        steps: the budget, with which `seed` repeats a run. Or `seconds`, by default 60.
        net: a module, a function of (channels, classes) that makes one, or "module:function". It is copied.
        patch: `net`'s patch size, unless the function returns (module, patch).
        backbone: "none", the built-in network trained from scratch, is the only one.
        augment: "all" flips and transposes, "mirror" flips left and right only, and "none" does neither.
        holdout: the share of the labels that is kept for the score, `model.training["score"]`.
        out: a file to save to. If it holds a run on the same data and options, that model is returned at once.

    >>> image = np.random.default_rng(0).normal(size=(64, 128)) + np.repeat([0, 3], 64)
    >>> scribbles = np.zeros((64, 128), np.uint8)
    >>> scribbles[:, 20], scribbles[:, 100] = 1, 2
    >>> train(image, scribbles=scribbles, steps=40).predict(image)[30, [10, 110]].tolist()
    [1, 2]
    """
    _check_options(steps, seconds, seed, backbone, holdout)
    observer, seconds = observer or Observer(), seconds or DEFAULT_SECONDS
    if out is not None:
        files.refuse_to_replace(Path(out), overwrite=True)
    data = _without_missing_pixels(LabelledImages.load(images, scribbles, masks, ignore, classes))
    counts = data.class_counts()
    if np.count_nonzero(counts) < 2:
        labels = pick_labels(scribbles, masks)
        source = labels if isinstance(labels, str | Path) else "the labels"
        hint = "; in scribbles 0 is unlabelled, so use --masks if it is a class" if masks is None else ""
        raise FileError(f"{source}: only one class has labelled pixels, but two or more are needed{hint}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network, graph = make_network(net, patch, len(data.images[0]), len(data.classes))
        initial = snapshot(graph, network)
        run = _fingerprint(data, storage.to_data(initial), (steps or seconds, steps is None, seed, augment, holdout))
        if out is not None and not overwrite and (earlier := _earlier_run(Path(out), run)):
            observer.skip()
            return earlier
        held = hold_out(data, holdout, seed)
        preprocess = Normalise.fit(data.images, fill=True)
        value_range = max(map(ValueRange.of, data.images), key=lambda each: each.peak)
        batches = WindowBatches(held.training_data(), initial, preprocess, augment, seed)
        observer.start(data.classes, counts, len(data.images))
        result = fit(
            DenseNetwork(network.to(memory_format=torch.channels_last), graph.patch),  # type: ignore[call-overload]
            batches,
            lambda: Model(snapshot(graph, network), preprocess, data.classes, value_range),
            held.score if held.parts else None,
            steps,
            seconds,
            observer.update,
        )
    record = {
        "steps": result.steps,
        "interrupted": result.interrupted,
        "held_out": str(held),
        "score": result.score and result.score.as_dict(),
        "run": None if result.interrupted else run,
    }
    model = replace(result.model, training=record)
    if out is not None:
        model.save(out, overwrite)
    return model


def _check_options(steps: Any, seconds: Any, seed: Any, backbone: Any, holdout: Any) -> None:
    if steps is not None and seconds is not None:
        raise ArgumentError("give steps or seconds, not both")
    if steps is not None:
        whole_number("steps", steps)
    if seconds is not None and not 0 < seconds < math.inf:
        raise ArgumentError(f"seconds={seconds!r} must be above 0 and finite")
    if whole_number("seed", seed, 0) >= 1 << 63:
        raise ArgumentError(f"seed={seed} must be below 2^63")
    if backbone not in (None, "none"):
        raise ArgumentError(f"backbone={backbone!r} is not available; 'none' trains the built-in network")
    if not 0 <= holdout <= 0.5:
        raise ArgumentError(f"holdout={holdout!r} must be from 0 to 0.5")


def _without_missing_pixels(data: LabelledImages) -> LabelledImages:
    pairs = zip(data.images, data.targets, strict=True)
    known = [np.where(holes, np.int16(-1), to) if (holes := missing(image)).any() else to for image, to in pairs]
    return replace(data, targets=known)


def _fingerprint(data: LabelledImages, network: tuple[Any, dict[str, torch.Tensor]], options: Any) -> str:
    arrays = [*data.images, *data.targets, *(tensor.numpy() for tensor in network[1].values())]
    digest = hashlib.sha256(repr((data.classes, network[0], options, [array.shape for array in arrays])).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _earlier_run(path: Path, run: str) -> Model | None:
    """The model at `path` if it is of this run, None if there is no file, and otherwise an error."""
    try:
        if (model := Model.load(path)).training.get("run") == run:
            return model
    except Error:
        pass
    files.refuse_to_replace(path, overwrite=False)
    return None
