"""A model: a network with its preprocessing and scales and, if it labels pixels, its classes."""

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np
import torch

from patchsweep import devices, forks
from patchsweep.errors import ArgumentError, Error
from patchsweep.formats import atomic, files, lazy
from patchsweep.formats.classes import Classes
from patchsweep.formats.guard import Guard
from patchsweep.formats.images import Image
from patchsweep.formats.labelled import ValueRange, missing
from patchsweep.formats.readers import EVERYTHING, as_image, as_images
from patchsweep.formats.readers.choice import Choice
from patchsweep.geometry import Region, Shape, times
from patchsweep.graph.dense import why_unshareable
from patchsweep.graph.edits import flattened_at, on_slices, up_to_layer
from patchsweep.graph.growth import for_image
from patchsweep.graph.operators import evaluate
from patchsweep.graph.reach import Reach
from patchsweep.graph.table import Graph
from patchsweep.learn import inputs, model_file
from patchsweep.learn.inputs import Allowed, Prepared
from patchsweep.learn.labeller import Labeller
from patchsweep.memory import remembered
from patchsweep.preprocess import Preprocess
from patchsweep.sweep.blocks import Progress
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.sweeper import Sweeper

_RECONSTRUCTED_AT_ONCE, _MANY_UNITS = 64, 32
SMOOTHING = "the smoothing"  # of a model's scores, which is not its last layer


@dataclass(frozen=True, eq=False)
class Model:
    """What `train`, `pretrain` and `convert` return. Its methods take a path, a (C, *S) array or a grey (*S) one.

    S is (y, x) or (z, y, x). A 2D model takes a (C, z, y, x) stack too, and answers for each slice alone.

    NaN and nodata are filled with the training mean, and marked in the output: as `classes.unlabelled` among labels,
    and as NaN among probabilities and features. `training` records the run: its steps and its held-out score.

    An image is refused if its pixel size or its scale of values is not that of the training images. The keywords
    `any_pixel_size=True` and `any_values=True` accept it.
    """

    graphs: tuple[Graph, ...] = field(repr=False)  # one for all scales, or one for each
    preprocess: Preprocess
    scales: tuple[Shape, ...]
    head: Graph | None = field(default=None, repr=False)  # from the scales' features to a score for each class
    classes: Classes | None = None
    value_range: ValueRange | None = None  # of the training images, if they are known
    autoencoder: Graph | None = field(default=None, repr=False)  # from a record to its reconstruction
    training: dict[str, Any] = field(default_factory=dict)
    device: Any = None  # these three are as in `Sweeper`, and are not saved
    precision: str = "float32"
    method: str = "auto"
    path: Path | None = field(default=None, repr=False)  # the file that it was loaded from

    def to(self, device: Any = None, precision: str | None = None) -> Self:
        """The same model, to run on another device or in another precision. What is left out stays."""
        if device is None and precision is None:
            return self
        precision = devices.checked_precision(precision or self.precision)
        return replace(self, device=self.device if device is None else devices.pick(device), precision=precision)

    def sweeper(self, graphs: Any, patch: Shape, **options: Any) -> Sweeper:
        return Sweeper(graphs, patch, device=self.device, precision=self.precision, method=self.method, **options)

    @forks.cached_property
    def patch(self) -> Shape:
        """The pixels that one answer depends on."""
        if not (graph := self.graphs[0]).unit:
            return graph.patch
        size = times(graph.unit, (_MANY_UNITS,) * len(graph.unit))
        return Reach(for_image(graph, size)).regions(Region.of([1] * len(size), [side // 2 for side in size]))[0].shape

    @property
    def unit(self) -> Shape:
        """A crop that starts at a multiple of this gives the whole image's answers, where it holds their patches."""
        return self.graphs[0].unit or tuple(np.lcm.reduce(self.scales).tolist())

    @forks.cached_property
    def unshared(self) -> str:
        """The layer that makes the network run patch by patch, and why; empty if patches share their work."""
        return next(filter(None, (why_unshareable(graph) for graph in self.graphs if not graph.unit)), "")

    def for_rank(self, rank: int) -> "Model":
        """The model for images with so many spatial axes."""
        return self._on_slices if (len(self.patch), rank) == (2, 3) else self

    @forks.cached_property
    def _on_slices(self) -> "Model":
        graphs, scales = tuple(map(on_slices, self.graphs)), tuple((1, *scale) for scale in self.scales)
        return replace(self, graphs=graphs, scales=scales, head=self.head and on_slices(self.head))

    def known_classes(self) -> Classes:
        if not self.classes:
            raise ArgumentError(
                "the model has features but no classes; convert it with --classes, or train with --net MODEL --freeze"
            )
        return self.classes

    def predict(
        self, image: Any, progress: Progress | None = None, client: Any = None, **allowed: Unpack[Allowed]
    ) -> np.ndarray:
        """Each pixel's class in the training labels' own values, (*S), or colours, (3, *S)."""
        return self.known_classes().encode(self._classify(image, "labels", allowed, progress, client))

    def probabilities(self, image: Any, **allowed: Unpack[Allowed]) -> np.ndarray:
        """float32 (classes, *S), in the order of `classes.values`."""
        return self._classify(image, "probabilities", allowed)

    def uncertainty(self, image: Any, **allowed: Unpack[Allowed]) -> np.ndarray:
        """float32 (*S): 1 less the lead of the likeliest class over the next. Scribble where it is high."""
        return self._classify(image, "uncertainty", allowed)[0]

    def _classify(
        self, image: Any, wanted: str, allowed: Allowed, progress: Progress | None = None, client: Any = None
    ) -> np.ndarray:
        own, extras = self.prepared(image, **allowed), (wanted,) * (wanted != "labels")
        results = self.for_rank(own.pixels.ndim - 1)._labeller.whole(own.pixels, extras, progress, client)
        return np.ascontiguousarray(own.turn.back.of(results[wanted]))

    def features(
        self, image: Any, where: Any = None, layer: str | None = None, **allowed: Unpack[Allowed]
    ) -> np.ndarray:
        """float32 (F, *S), or (K, F) for the pixels of a boolean mask. The scales' features follow one another.

        They are the flattened output of `layer`. By default that is the network's output in a model that was
        converted, frozen or given several scales, and otherwise what its last convolution or dense layer reads.
        """
        own = self.prepared(image, **allowed)
        pixels, turn = own.pixels, own.turn
        rank = pixels.ndim - 1
        sweeper = remembered(
            self._feature_sweepers, 1, (layer, rank), lambda: self.for_rank(rank).feature_sweeper(layer)
        )
        holes = lazy.mapped(missing, rank, pixels)[...] if pixels.dtype.kind == "f" else None
        if where is None:
            features = sweeper(pixels)
            if holes is not None:
                features[:, holes] = np.nan
            return np.ascontiguousarray(turn.back.of(features))
        mask = turn.of(np.asarray(where)) if turn else where
        rows = sweeper.at(pixels, mask)
        if holes is not None:
            rows[holes[np.asarray(mask)]] = np.nan
        return rows[np.lexsort(turn.back.points(np.argwhere(mask), mask.shape).T[::-1])] if turn else rows

    def reconstruct(self, images: Any) -> np.ndarray:
        """What a pretrained model's autoencoder makes of (N, C, *S) records: float32, on the scale of their values."""
        pixels, graph, statistics = np.asarray(images), self.autoencoder, self.preprocess
        if not graph:
            raise ArgumentError("the model holds no decoder: it is not from pretrain, or a model can't hold its layers")
        if pixels.shape[1:] != (graph.channels, *graph.patch):
            raise ArgumentError(
                f"images have shape {pixels.shape}, but the records had {(graph.channels, *graph.patch)}"
            )
        batches = torch.from_numpy(statistics(pixels.swapaxes(0, 1)).swapaxes(0, 1)).split(_RECONSTRUCTED_AT_ONCE)
        mean, std = (np.float32(rows[0]) * (statistics.peak or 1) for rows in (statistics.mean, statistics.std))
        return (torch.cat([evaluate(graph, batch) for batch in batches]).numpy().swapaxes(1, -1) * std + mean).swapaxes(
            1, -1
        )

    def feature_graphs(self, layer: str | None = None) -> tuple[Graph, ...]:
        if layer is not None:
            return tuple(up_to_layer(graph, layer) for graph in self.graphs)
        if self.head or not self.classes:
            return self.graphs
        nodes = self.graphs[0].nodes
        last = next(node for node in reversed(nodes) if node.op == "conv" and node.name != SMOOTHING)
        return (flattened_at(self.graphs[0], last.inputs[0]),)

    def feature_sweeper(self, layer: str | None = None, **options: Any) -> Sweeper:
        """A sweeper from `prepared` pixels to `features`, with any of its options."""
        return self.sweeper(
            self.feature_graphs(layer), self.patch, scales=self.scales, preprocess=self.preprocess, **options
        )

    def plan(self, shape: Shape) -> Plan:
        """How a (C, *S) image will be swept."""
        return self.for_rank(len(shape) - 1)._labeller.sweeper.plan(shape)

    def images_of(self, source: Any, choice: Choice = EVERYTHING) -> list[Image]:
        """Open a path or wrap an array, with the axes and channels that the model was trained on."""
        choice = inputs.with_trained_axes(self, source, choice)
        return [inputs.as_trained(self, image) for image in as_images(source, "the image", len(self.patch), choice)]

    def prepared(self, source: Any, **allowed: Unpack[Allowed]) -> Prepared:
        """One image's values, if they are of the kind that the model takes. A file's are lazy."""
        image = as_image(source, "the image", len(self.patch), inputs.with_trained_axes(self, source, EVERYTHING))
        return inputs.prepared(self, inputs.as_trained(self, image), **allowed)

    @forks.cached_property
    def _labeller(self) -> Labeller:
        return Labeller(self)

    @forks.cached_property
    def _feature_sweepers(self) -> dict[tuple[str | None, int], Sweeper]:
        return {}

    def parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in model_file.PARTS}

    @forks.cached_property
    def checksum(self) -> str:
        """Of everything that predictions depend on."""
        return model_file.checksum(*model_file.describe(self.parts()))

    @property
    def identity(self) -> str:
        """Outputs of the same identity are the same, on any device."""
        return self.checksum + f" in {self.precision}" * (self.precision != "float32")

    def save(self, path: files.PathLike, overwrite: bool = False) -> None:
        """Write one safetensors file, whole or not at all. A different file there is replaced only with `overwrite`."""
        Guard(overwrite).write_bytes(Path(path), model_file.serialised(self.parts(), self.training))

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        """Read a model file. It runs no code from the file and downloads nothing."""
        return cls(**model_file.read(Path(path)), path=Path(path).absolute())


def as_model(model: Model | files.PathLike) -> Model:
    if not isinstance(model, Model | str | os.PathLike):
        raise ArgumentError(
            f"model must be a Model or its file, not a {type(model).__name__}; ps.convert makes one of a patch network,"
            " and ps.Sweeper runs any network on arrays"
        )
    return model if isinstance(model, Model) else Model.load(model)


def earlier_run(path: Path, run: str, guard: Guard) -> Model | None:
    """The model at `path` if it is this run's and may stay. Otherwise None, if the run may write there."""
    atomic.clear_leftovers(path)
    with contextlib.suppress(Error):
        if not guard.overwrite and (model := Model.load(path)).training.get("run") == run:
            return model
    guard.check(path)
    return None
