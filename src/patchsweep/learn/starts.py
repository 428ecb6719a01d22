"""Where training starts: a backbone, a new patch network, or an earlier model."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from patchsweep.errors import ArgumentError
from patchsweep.formats import files
from patchsweep.formats.classes import Classes
from patchsweep.formats.images import Image
from patchsweep.formats.labelled import LabelledImages
from patchsweep.geometry import Shape, show_shape
from patchsweep.graph.edits import up_to_layer
from patchsweep.graph.operators import CHANNELS_LAST
from patchsweep.graph.table import Graph
from patchsweep.learn import frozen, inputs
from patchsweep.learn.batches import WindowBatches
from patchsweep.learn.fit import Budget, Lesson, Result, fit
from patchsweep.learn.holdout import Holdout
from patchsweep.learn.hybrid.training import LEAST_WORKING_BYTES, SURROUNDINGS, Networks, train_hybrid
from patchsweep.learn.isolation import own_randomness
from patchsweep.learn.model import Model
from patchsweep.learn.networks import PixelNetwork, capture_for_model, resolve_network
from patchsweep.learn.progress import Observer, Status
from patchsweep.learn.spacing import Spacing
from patchsweep.learn.statistics import make_preprocess
from patchsweep.memory import DEFAULT_MEMORY, too_little
from patchsweep.preprocess import Preprocess, count_scales, listed_scales, scale_factors

Run = Callable[[Holdout, Callable[[Status], None]], Result]
_LEAST_SWEEP_BYTES = 12 * 10**6  # beside the weights, to score on held-out labels
_COPIES_OF_WEIGHTS = 8  # in training: with gradients, the optimiser's two moments, and the snapshots that are kept


@dataclass(frozen=True)
class Task:
    """What every start needs. `held_for` gives the data in memory, for a patch and its scales."""

    data: LabelledImages
    held_for: Callable[[Shape, Sequence[Shape]], LabelledImages]
    voxels: Spacing
    budget: Budget
    augment: str
    freeze: bool
    memory: int | None
    seed: int
    device: torch.device
    observer: Observer

    def spare_bytes(self, data: LabelledImages) -> int:
        """What the memory budget has left beside this data."""
        return (self.memory or DEFAULT_MEMORY) - data.training_bytes()


@dataclass(frozen=True)
class Start:
    data: LabelledImages  # as the model takes them
    identity: str  # of the weights and the preprocessing
    run: Run


def _preprocess(task: Task, data: LabelledImages, scales: Sequence[Shape], given: dict[str, Any]) -> Preprocess:
    plain = Preprocess(colour=given["colour"], recipe=given["recipe"]).with_peak(task.data.peak)
    return make_preprocess(plain, given["mean"], given["std"], data.images, scales, len(data.images[0]))


def _as_taken(model: Model, data: LabelledImages) -> LabelledImages:
    first, bits = data.sources[0], int(data.peak).bit_length()
    images = (Image(pixels, first.name, bits=bits) for pixels in data.images)
    return replace(data, images=[inputs.conformed(model, image, first.measured_type) for image in images])


def _hybrid_run(task: Task, start: Model, networks: Callable[[], Networks]) -> Run:
    def run(held: Holdout, report: Callable[[Status], None]) -> Result:
        with own_randomness():
            made = networks()
        if len(task.voxels.sizes) == 3 == held.data.rank:
            task.observer.volumes(task.voxels, f"{made.depth} slices at a time")
        augment = "mirror" if task.augment == "all" and not task.voxels.has_square_pixels else task.augment
        spare = task.spare_bytes(held.data)
        if spare < made.fixed_bytes + LEAST_WORKING_BYTES:
            raise too_little("this backbone", made.fixed_bytes + LEAST_WORKING_BYTES, spare)
        memory = min((task.memory or DEFAULT_MEMORY) // 2, spare - made.fixed_bytes)
        return train_hybrid(
            made, start.to(task.device), held, task.budget, augment, not task.freeze, memory, task.seed, report
        )

    return run


def from_backbone(task: Task, backbone: str, given: dict[str, Any]) -> Start:
    rank = len(task.voxels.sizes)
    data = task.held_for(SURROUNDINGS[-rank:], scales := ((1,) * rank,))
    start = Model((), _preprocess(task, data, scales, given), scales, value_range=data.value_range())
    weights = (
        files.digest(Path(backbone, "model.safetensors")) if Path(backbone, "model.safetensors").is_file() else backbone
    )
    networks = functools.partial(Networks.new, backbone, data, start.preprocess, task.voxels.sizes)
    return Start(data, repr((weights, start.preprocess)), _hybrid_run(task, start, networks))


def _patch_start(
    task: Task, network: PixelNetwork | None, start: Model, data: LabelledImages, is_built_in: bool
) -> Start:
    """Without a network to train, a classifier is fitted to the features of `start`."""

    def run(held: Holdout, report: Callable[[Status], None]) -> Result:
        lesson = _lesson(task, network, start.to(task.device), held) if network else None
        if is_built_in and data.rank == 3:
            task.observer.volumes(task.voxels, f"patches of {show_shape(start.patch)}")
        if start.unshared:
            task.observer.unshared(start.unshared)
        memory = task.memory and task.memory // 2
        lesson = lesson or frozen.frozen_lesson(start.to(task.device), held, task.seed, task.observer.features, memory)
        return fit(lesson, task.budget, report)

    return Start(data, start.checksum, run)


def _lesson(task: Task, network: PixelNetwork, start: Model, held: Holdout) -> Lesson:
    data, square = held.training_data(), task.voxels.has_square_pixels
    weights = _COPIES_OF_WEIGHTS * sum(parameter.nbytes for parameter in network.parameters())
    scoring = task.memory and max(task.memory // 4, weights + _LEAST_SWEEP_BYTES)
    step = task.spare_bytes(data) - weights - (scoring or 0)
    drawing = task.augment, task.seed, square
    batches = WindowBatches(data, network.initial, start.preprocess, start.scales, *drawing, memory=step)
    network.to(task.device).to(memory_format=CHANNELS_LAST[data.rank])

    def snapshot() -> Model:
        graph, head = network.snapshot()
        return replace(start, graphs=(graph,), head=head, classes=held.data.classes)

    score = functools.partial(held.score, memory=scoring)
    return Lesson(network, batches, batches.shares, snapshot, score if held.parts else None)


def from_network(task: Task, net: Any, layer: str | None, scales: Any, given: dict[str, Any]) -> Start:
    """The user's own patch network, or without one the built-in."""
    scales, classes, network = listed_scales(1 if scales is None else scales), len(task.data.classes), None
    channels = Preprocess(colour=given["colour"], recipe=given["recipe"]).channels_from(len(task.data.images[0]))
    if task.freeze:
        module, size = resolve_network(net, given["patch"], channels, classes)
        graph = capture_for_model(module, channels, size)[1]
        graph = graph if layer is None else up_to_layer(graph, layer)
    else:
        network = PixelNetwork(net, given["patch"], channels, classes, count_scales(scales), task.voxels.sizes)
        graph = network.initial
    factors = scale_factors(scales, len(graph.patch))
    data = task.held_for(graph.patch, factors)
    start = Model((graph,), _preprocess(task, data, factors, given), factors, value_range=data.value_range())
    return _patch_start(task, network, start, data, net is None)


def _with_classes(model: Model, classes: Classes) -> Graph | None:
    """The whole model, whose scores go on for the classes that it knows, if any. A new class starts from their mean."""
    known = model.classes.values if model.classes and model.classes.is_colour == classes.is_colour else ()
    graph = model.graphs[0].followed_by(model.head) if model.head else model.graphs[0]
    if len(model.scales) > 1 or {*known}.isdisjoint(classes.values) or (last := graph.nodes[-1]).op != "conv":
        return None
    rows = [known.index(value) if value in known else len(known) for value in classes.values]
    tensors = {role: torch.cat([own, own.mean(0, keepdim=True)])[rows] for role, own in last.tensors.items()}
    return replace(graph, nodes=(*graph.nodes[:-1], replace(last, channels=len(rows), tensors=tensors)))


def from_model(task: Task, model: Model, layer: str | None, scales: Any) -> Start:
    factors = model.scales if scales is None else scale_factors(scales, len(model.patch))
    if factors != model.scales and max(map(len, (model.graphs, model.preprocess.mean, model.preprocess.std))) > 1:
        raise ArgumentError("scales can't be changed: the model in net has weights or statistics for each of its own")
    start = Model(model.graphs, model.preprocess, factors, value_range=model.value_range)
    if model.graphs[0].unit:
        if layer is not None or math.prod(map(math.prod, factors)) * len(factors) > 1:
            raise ArgumentError("layer and scales are for patch networks, and the model in net has a backbone")
        data = _as_taken(model, task.held_for(SURROUNDINGS[-len(model.patch) :], factors))
        return Start(data, model.checksum, _hybrid_run(task, start, functools.partial(Networks.of, model)))
    if len(model.graphs) > 1 and not task.freeze:
        raise ArgumentError("the model in net has a network for each scale, so it needs --freeze")
    data = _as_taken(model, task.held_for(model.patch, factors))
    whole = None if task.freeze or layer is not None or factors != model.scales else _with_classes(model, data.classes)
    start = replace(start, graphs=(whole,) if whole else model.feature_graphs(layer))
    network = (
        None if task.freeze else PixelNetwork(start.graphs[0], None, 0, 0 if whole else len(data.classes), len(factors))
    )
    return _patch_start(task, network, start, data, False)
