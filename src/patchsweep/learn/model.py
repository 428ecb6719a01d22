"""A model: a patch network with its preprocessing and scales and, if it labels pixels, its classes."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from patchsweep.errors import ArgumentError, Error, FileError
from patchsweep.formats import files
from patchsweep.formats.classes import Classes
from patchsweep.formats.images import Image, is_grey
from patchsweep.formats.labelled import ValueRange, missing, with_channels
from patchsweep.formats.readers import as_image
from patchsweep.geometry import Region, Shape
from patchsweep.graph.dense import why_unshareable
from patchsweep.graph.edits import flattened_at, on_slices, up_to_layer
from patchsweep.graph.operators import evaluate
from patchsweep.graph.table import Graph
from patchsweep.learn import model_file
from patchsweep.preprocess import Preprocess, type_peak
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.sweeper import Progress, Sweeper

_RECONSTRUCTED_AT_ONCE = 64
_BRIGHTEST_FLOAT = 4.0  # in an image that is taken to run from 0 to 1


@dataclass(frozen=True, eq=False)
class Model:
    """What `train`, `pretrain` and `convert` return. Its methods take a path, a (C, *S) array or a grey (*S) one.

    S is (y, x) or (z, y, x). A 2D model takes a (C, z, y, x) stack too, and answers for each slice alone.

    NaN and nodata are filled with the training mean, and marked in the output: as `classes.unlabelled` among labels,
    and as NaN among probabilities and features. `training` records the run: its steps and its held-out score.
    """

    graphs: tuple[Graph, ...] = field(repr=False)  # one for all scales, or one for each
    preprocess: Preprocess
    scales: tuple[Shape, ...]
    head: Graph | None = field(default=None, repr=False)  # from the scales' features to a score for each class
    classes: Classes | None = None
    value_range: ValueRange | None = None  # of the training images, if they are known
    autoencoder: Graph | None = field(default=None, repr=False)  # from a record to its reconstruction
    training: dict[str, Any] = field(default_factory=dict)

    @property
    def patch(self) -> Shape:
        return self.graphs[0].patch

    @functools.cached_property
    def unshared(self) -> str:
        """The layer that makes the network run patch by patch, and why; empty if patches share their work."""
        return next(filter(None, map(why_unshareable, self.graphs)), "")

    def for_rank(self, rank: int) -> "Model":
        """The model for images with so many spatial axes."""
        return self._on_slices if (len(self.patch), rank) == (2, 3) else self

    @functools.cached_property
    def _on_slices(self) -> "Model":
        graphs, scales = tuple(map(on_slices, self.graphs)), tuple((1, *scale) for scale in self.scales)
        return replace(self, graphs=graphs, scales=scales, head=self.head and on_slices(self.head))

    def known_classes(self) -> Classes:
        if not self.classes:
            raise ArgumentError(
                "the model has features but no classes; convert it with --classes, or train with --net MODEL --freeze"
            )
        return self.classes

    def predict(self, image: Any, progress: Progress | None = None) -> np.ndarray:
        """Each pixel's class in the training labels' own values, (*S), or colours, (3, *S)."""
        return self.known_classes().encode(self.classify(self.pixels_of(image), progress=progress)[0])

    def probabilities(self, image: Any) -> np.ndarray:
        """float32 (classes, *S), in the order of `classes.values`."""
        probabilities = self.classify(self.pixels_of(image), with_probabilities=True)[1]
        assert probabilities is not None
        return probabilities

    def features(self, image: Any, where: Any = None, layer: str | None = None) -> np.ndarray:
        """float32 (F, *S), or (K, F) for the pixels of a boolean mask. The scales' features follow one another.

        They are the flattened output of `layer`. By default that is the network's output in a model that was
        converted, frozen or given several scales, and otherwise what its last convolution or dense layer reads.
        """
        pixels = self.pixels_of(image)
        if (key := (layer, pixels.ndim - 1)) not in self._feature_sweepers:
            self._feature_sweepers.clear()
            self._feature_sweepers[key] = self.for_rank(pixels.ndim - 1).feature_sweeper(layer)
        if where is None:
            features = self._feature_sweepers[key](pixels)
            features[:, missing(pixels)] = np.nan
        else:
            features = self._feature_sweepers[key].at(pixels, where)
            features[missing(pixels)[np.asarray(where)]] = np.nan
        return features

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
        last = next(node for node in reversed(self.graphs[0].nodes) if node.op == "conv")
        return (flattened_at(self.graphs[0], last.inputs[0]),)

    def feature_sweeper(self, layer: str | None = None, **options: Any) -> Sweeper:
        """A sweeper from `pixels_of` to `features`, with any of its options."""
        return Sweeper(
            self.feature_graphs(layer), self.patch, scales=self.scales, preprocess=self.preprocess, **options
        )

    def plan(self, shape: Shape) -> Plan:
        """How a (C, *S) image will be swept."""
        return self.for_rank(len(shape) - 1)._sweeper.plan(shape)

    @functools.cached_property
    def _channels(self) -> int:
        return 3 if self.preprocess.colour else len(self.preprocess.mean[0])

    @functools.cached_property
    def _takes_grey(self) -> bool:
        """The training images may have been grey, saved as RGB."""
        return bool(self.preprocess.colour) or is_grey(np.array([*self.preprocess.mean, *self.preprocess.std]).T)

    def image_of(self, source: Any, axes: str | None = None) -> Image:
        """Open a path or wrap an array. Pages that may be channels are, unless they suit the model only as slices."""
        image = as_image(source, "the image", len(self.patch), axes)
        are_slices = len(self.patch) == 3 or (self._takes_grey and image.shape[1] != self._channels)
        return image if are_slices else image.as_plane()

    def pixels_of(self, source: Any) -> np.ndarray:
        """An image's values, if they are of the kind that the model takes."""
        image, preprocess = self.image_of(source), self.preprocess
        pixels = image.measurements()
        if len(pixels) == 1 < self._channels and not preprocess.colour and self._takes_grey:
            pixels = pixels.repeat(self._channels, 0)
        if image.rank != len(self.patch) and (len(self.patch), image.rank) != (2, 3):
            hint = "; if its channels are slices, add --axes ZYX" * (len(pixels) > 4)
            raise FileError(f"{image.name}: has {image.rank} spatial axes, but the model takes {len(self.patch)}{hint}")
        if not preprocess.colour or len(pixels) != 1:
            pixels = with_channels(pixels, self._channels, image.name, "the model")
        if self.value_range:
            self.value_range.check(pixels, image.name, "the model's training data")
        elif preprocess.colour and not preprocess.peak:
            pixels = pixels if image.peak == type_peak(pixels.dtype) else pixels / np.float32(image.peak)
            if pixels.dtype.itemsize > 2 and not _runs_to_white(pixels):
                values = f"{pixels.dtype} values up to {ValueRange.of(pixels).peak:g}"
                raise FileError(
                    f"{image.name}: has {values}, but the model takes 8 bits, 16 bits or floats from 0 to 1"
                )
        return pixels

    def classify(
        self, pixels: np.ndarray, with_probabilities: bool = False, progress: Progress | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Class indices, -1 where a pixel is missing, and probabilities if wanted. Scores are reduced tile by tile."""
        classes = self.known_classes()
        indices = np.empty(pixels.shape[1:], np.min_scalar_type(-len(classes)))
        probabilities = np.empty((len(classes), *indices.shape), np.float32) if with_probabilities else None
        done = 0
        for region, scores in self.for_rank(indices.ndim)._scores(pixels):
            unknown = missing(pixels[region.index]) | np.isnan(scores).any(0)
            indices[region.index] = np.where(unknown, -1, scores.argmax(0))
            if probabilities is not None:
                scores = np.exp(scores - scores.max(0))
                probabilities[region.index] = np.where(unknown, np.nan, scores / scores.sum(0))
            done += region.size
            if progress:
                progress(done, indices.size)
        return indices, probabilities

    def classify_at(self, pixels: np.ndarray, where: np.ndarray) -> np.ndarray:
        """The class indices of a mask's pixels."""
        scores = self._sweeper.at(pixels, where)
        if self._head_sweeper:
            scores = self._head_sweeper(scores.T.reshape(-1, *[1] * (where.ndim - 1), len(scores)))
            scores = scores.reshape(len(scores), -1).T
        return scores.argmax(1)

    def _scores(self, pixels: np.ndarray) -> Iterator[tuple[Region, np.ndarray]]:
        for region, values in self._sweeper.tiles(pixels):
            yield region, self._head_sweeper(values) if self._head_sweeper else values

    @functools.cached_property
    def _sweeper(self) -> Sweeper:
        """With one scale, the head runs on each tile of the kernels before it leaves the cache."""
        graphs = [self.graphs[0].followed_by(self.head)] if self.head and len(self.scales) == 1 else self.graphs
        return Sweeper(graphs, self.patch, scales=self.scales, preprocess=self.preprocess)

    @functools.cached_property
    def _head_sweeper(self) -> Sweeper | None:
        return Sweeper(self.head, self.head.patch) if self.head and len(self.scales) > 1 else None

    @functools.cached_property
    def _feature_sweepers(self) -> dict[tuple[str | None, int], Sweeper]:
        return {}

    def parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in model_file.PARTS}

    @functools.cached_property
    def checksum(self) -> str:
        """Of everything that predictions depend on."""
        return model_file.checksum(*model_file.describe(self.parts()))

    def save(self, path: files.PathLike, overwrite: bool = True) -> None:
        """Write one safetensors file, whole or not at all."""
        files.refuse_to_replace(Path(path), overwrite)
        model_file.write(Path(path), self.parts(), self.training)

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        """Read a model file. It runs no code from the file and downloads nothing."""
        return cls(**model_file.read(Path(path)))


def _runs_to_white(pixels: np.ndarray) -> bool:
    """Wide integers are never pictures that fill their type, and floats may well hold 8-bit values."""
    return pixels.dtype.kind == "f" and ValueRange.of(pixels).peak <= _BRIGHTEST_FLOAT


def as_model(model: Model | files.PathLike) -> Model:
    return model if isinstance(model, Model) else Model.load(model)


def earlier_run(path: Path, run: str) -> Model | None:
    """The model at `path` if it is of this run, None if there is no file, and otherwise an error."""
    try:
        if (model := Model.load(path)).training.get("run") == run:
            return model
    except Error:
        pass
    files.refuse_to_replace(path, overwrite=False)
    return None
