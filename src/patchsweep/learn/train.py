"""Learn a pixel classifier from scribbles or masks."""

import functools
import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from patchsweep import devices
from patchsweep.errors import ArgumentError, FileError, notify, some_of
from patchsweep.feeds.windows import augmentation
from patchsweep.formats import files, writers
from patchsweep.formats.classes import Classes, Names
from patchsweep.formats.crops import in_memory
from patchsweep.formats.guard import Guard
from patchsweep.formats.images import check_room
from patchsweep.formats.labelled import LabelledImages, missing
from patchsweep.formats.pairs import pick_labels
from patchsweep.formats.readers.choice import Choice, Reading
from patchsweep.geometry import Shape
from patchsweep.learn import frozen, inputs, starts
from patchsweep.learn.charts import training_picture
from patchsweep.learn.fit import Budget, check_budget
from patchsweep.learn.holdout import hold_out
from patchsweep.learn.isolation import own_randomness, training_on
from patchsweep.learn.model import Model, as_model, earlier_run
from patchsweep.learn.networks import names_a_file, source_files
from patchsweep.learn.progress import Curve, Observer
from patchsweep.learn.spacing import find_spacing
from patchsweep.memory import DEFAULT_MEMORY, parse_memory, reusing_freed

DEFAULT_SECONDS = 60.0
DEFAULT_BACKBONE = "resnet18.a1_in1k"
_NOTE = "training"
_NETWORKS_BYTES = 500 * 10**6


def train(
    images: Any,
    scribbles: Any = None,
    *,
    masks: Any = None,
    ignore: Any = None,
    classes: Names = None,
    levels: int | None = None,
    stack: bool = False,
    spacing: Sequence[float] | None = None,
    by_slice: bool = False,
    steps: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    net: Any = None,
    patch: Any = None,
    freeze: bool = False,
    layer: str | None = None,
    scales: Any = None,
    colour: str | None = None,
    recipe: str | Sequence[int] | None = None,
    mean: Any = None,
    std: Any = None,
    backbone: str | None = None,
    augment: str | bool = "all",
    holdout: float = 0.1,
    out: files.PathLike | None = None,
    overwrite: bool = False,
    memory: int | str | None = None,
    device: Any = None,
    observer: Observer | None = None,
    **reading: Unpack[Reading],
) -> Model:
    """Learn a model from labelled pixels. Ctrl-C ends the run early and returns the best model so far.

    Args:
        images: a file, a folder, a (C, *S) or grey (*S) array, or a list of files or arrays. Files pair by stem.
        scribbles: their labels, where 0 is unlabelled. Or `masks`, where every value but `ignore` is a class.
        classes: names in the order of their values, or a mapping from value to name.
        levels: read the labels as grey levels, where the class is round(levels * value / white).
        stack: a folder is the slices of one volume. A folder of labels may have only some of them.
        spacing: of the voxels along z, y and x, for the network's shape. By default the files' own, or an estimate.
        by_slice: train a 2D model on the volumes' labelled slices, as any 2D `net` is.
        steps: the budget, with which `seed` repeats a run. Or `seconds`, by default 60.
        net: a module, a function of (channels, classes) that makes one, or "module:function". It is copied.
            Or a model or its file, such as one from `pretrain`, to go on from. The labels may have new classes.
        patch: `net`'s patch size, unless the function returns (module, patch).
        freeze: keep `net` as it is, and fit a class-weighted MLP to its features, by
            default for 2,000 steps. `layer` names the layer that gives them.
        scales: the network runs on the image box-averaged by each, and a head joins the results.
        colour, recipe: as in `Preprocess`.
        mean, std: numbers, or a Torch7 file, or a list with one of those for each scale. By default the images' own.
        backbone: the frozen trunk: timm's name for it, by default "resnet18.a1_in1k", or a folder that holds one. With
            "none", or with `patch` or `scales`, the built-in patch network is trained from scratch.
        augment: "all" flips and turns, "mirror" flips left and right only, and "none" does neither.
        holdout: the share of the labels that is kept for the score, `model.training["score"]`.
        out: a file to save to, with a picture of the run in `previews/`. If it holds a run on the same data and
            options, that model is returned at once.
        memory: as in `Sweeper`. Of images that don't fit in half of it, only the labels' surroundings are read.
        device: as in `Sweeper`. On a card, a seed repeats a run only to within rounding.
        reading: `axes`, `channels`, `level`, `series`, `time` and `nodata`, as in `open_image`. `orientation` is
            "stored" or "upright": the pixels that the labels follow, in an image with an EXIF orientation.

    >>> image = np.random.default_rng(0).normal(size=(64, 128)) + np.repeat([0, 3], 64)
    >>> scribbles = np.zeros((64, 128), np.uint8)
    >>> scribbles[:, 20], scribbles[:, 100] = 1, 2
    >>> train(image, scribbles=scribbles, steps=40, backbone="none").predict(image)[30, [10, 110]].tolist()
    [1, 2]
    """
    check_budget(steps, seconds, seed)
    picked = devices.pick(device)
    if not 0 <= holdout <= 0.5:
        raise ArgumentError(f"holdout={holdout!r} must be from 0 to 0.5")
    observer, given = (
        observer or Observer(),
        {"patch": patch, "colour": colour, "recipe": recipe, "mean": mean, "std": std},
    )
    backbone, earlier = _backbone(backbone, net, patch, scales), _earlier_model(net, freeze, layer, given)
    steps = frozen.DEFAULT_STEPS if freeze and steps is None and seconds is None else steps
    budget = Budget(steps) if steps else Budget(None, seconds or DEFAULT_SECONDS)
    weights = [Path(backbone, name) for name in ("config.json", "model.safetensors")] if backbone else []
    guard = Guard(overwrite, images, scribbles, masks, weights, source_files([net, mean, std]))
    if out is not None:
        guard.check_place(Path(out))
        writers.check_picture(picture_of(Path(out)), _NOTE, guard)
    memory, augment = parse_memory(memory), augmentation(augment)
    room, known = _room_for_images(memory or DEFAULT_MEMORY), earlier.classes if earlier else None
    choice, like_earlier = _read_like(earlier, images, stack, Choice(**reading))
    labels = scribbles, masks, ignore, classes, levels
    data = LabelledImages.load(images, *labels, stack, choice, room, known, **like_earlier)
    if known:
        _tell_dropped(known, data.classes)
    for image in data.sources:
        check_room(image, memory)

    def check_classes(count: int) -> None:
        if count < 2:
            source = _name_of(pick_labels(scribbles, masks), "the labels")
            hint = "; in scribbles 0 is unlabelled, so use --masks if it is a class" if masks is None else ""
            raise FileError(f"{source}: only one class has labelled pixels, but two or more are needed{hint}")

    def held_for(patch: Shape, scales: Sequence[Shape]) -> LabelledImages:
        own, share = in_memory(data, patch, scales, room, seed)
        own = _without_missing_pixels(own)
        check_classes(int(np.count_nonzero(own.class_counts())))
        if share < 1:
            observer.sampled(share)
        return (own.for_patch((1, 1)) if by_slice else own).for_patch(patch)

    check_classes(len(data.classes))
    voxels = find_spacing(spacing, data.images, data.spacing, by_slice)
    task = starts.Task(data, held_for, voxels, budget, augment, freeze, memory, seed, picked, observer)
    with training_on(picked, seed), reusing_freed(room // 4):
        with own_randomness():
            if earlier:
                start = starts.from_model(task, earlier, layer, scales)
            elif backbone:
                start = starts.from_backbone(task, backbone, given)
            else:
                start = starts.from_network(task, net, layer, scales, given)
        sizes = [voxels.sizes] * (start.data.rank == 3)
        run = _fingerprint(
            start, (budget.steps or budget.seconds, not budget.steps, seed, augment, holdout, freeze, *sizes)
        )
        if out is not None and (finished := earlier_run(Path(out), run, guard)):
            observer.skip()
            return finished.to(device)
        spread = data.spread(start.data)
        held, curve = hold_out(start.data, holdout, seed), Curve()
        observer.start(data.classes, start.data.class_counts(), len(data.sources))
        result = start.run(held, lambda status: observer.update(curve.added(status)))
    record = {"steps": result.steps, "interrupted": result.interrupted, "held_out": str(held)}
    record |= {"score": result.score and result.score.as_dict(), "run": None if result.interrupted else run}
    record |= {"spacing": [*voxels.sizes]} if sizes else {}
    record |= inputs.record(data.sources, choice, spread) | {"curve": curve.lines}
    model = replace(result.model, device=device, training=record)
    if out is not None:
        model.save(out, overwrite)
        writers.save_picture(picture_of(Path(out)), training_picture(model.training), _NOTE)
    return model


def _room_for_images(memory: int) -> int:
    """Half of the budget, or down to a quarter of one that the networks need most of."""
    return min(memory // 2, max(memory - _NETWORKS_BYTES, memory // 4))


def picture_of(model_file: Path) -> Path:
    return model_file.parent / "previews" / f"{model_file.name.removesuffix('.safetensors')}.training.png"


def _read_like(earlier: Model | None, images: Any, stack: bool, choice: Choice) -> tuple[Choice, dict[str, Any]]:
    """The choice and keywords with which `LabelledImages.load` gives images as an earlier model takes them."""
    if not earlier:
        return choice, {}
    if isinstance(images, str | os.PathLike) and not stack:
        choice = inputs.with_trained_axes(earlier, files.list_images(images)[0], choice)
    if choice.nodata is None:
        choice = replace(choice, nodata=earlier.training.get("nodata"))
    adapt = functools.partial(inputs.with_trained_channels, earlier)
    return choice, {"adapt": adapt, "axis_codes": earlier.training.get("axis_codes")}


def _tell_dropped(known: Classes, classes: Classes) -> None:
    kept = classes.values if classes.is_colour == known.is_colour else ()
    if dropped := [name for value, name in zip(known.values, known.names, strict=True) if value not in kept]:
        notify(f"the new model loses the class(es) {some_of(dropped)}, which these labels lack")


def _backbone(backbone: Any, net: Any, patch: Any, scales: Any) -> str | None:
    """The options of a patch network ask for none."""
    own = [name for name, value in (("net", net), ("patch", patch), ("scales", scales)) if value is not None]
    name = str(("none" if own else DEFAULT_BACKBONE) if backbone is None else backbone)
    if name.lower() != "none" and own:
        raise ArgumentError(f"{own[0]} is for patch networks, which take no backbone")
    return None if name.lower() == "none" else name


def _name_of(source: Any, otherwise: str) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else otherwise


def _without_missing_pixels(data: LabelledImages) -> LabelledImages:
    pairs = zip(data.images, data.targets, strict=True)
    known = [np.where(holes, np.int16(-1), to) if (holes := missing(image)).any() else to for image, to in pairs]
    return replace(data, targets=known)


def _earlier_model(net: Any, freeze: bool, layer: str | None, given: dict[str, Any]) -> Model | None:
    """The model that `net` names, if it names one."""
    if freeze and net is None:
        raise ArgumentError("freeze needs a trained network: give --net MODEL")
    if not isinstance(net, Model | os.PathLike) and not (isinstance(net, str) and names_a_file(net)):
        if layer is not None and not freeze:
            raise ArgumentError("layer picks the features of a model or of a frozen network, so it needs --freeze")
        return None
    if extra := [name for name, value in given.items() if value is not None]:
        raise ArgumentError(f"{extra[0]} can't be changed: the model in net brings its own")
    return as_model(net)


def _fingerprint(start: starts.Start, options: Any) -> str:
    arrays = [*start.data.images, *start.data.targets]
    said = start.data.classes, start.identity, options, [array.shape for array in arrays]
    digest = hashlib.sha256(repr(said).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
