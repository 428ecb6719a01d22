"""A trained pixel classifier, and its file."""

import functools
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch

from patchsweep.errors import Error, FileError
from patchsweep.formats import files
from patchsweep.formats.classes import Classes
from patchsweep.formats.images import as_image, is_grey
from patchsweep.formats.labelled import ValueRange, missing, with_channels
from patchsweep.geometry import Region, Shape
from patchsweep.graph import storage
from patchsweep.graph.table import Graph, Node, Window
from patchsweep.preprocess import Normalise
from patchsweep.sweep.plan import Plan
from patchsweep.sweep.sweeper import Progress, Sweeper

FORMAT_VERSION = 1
_KEY = "patchsweep"


@dataclass(frozen=True, eq=False)
class Model:
    """What `train` returns. Its methods take a path, a (C, y, x) array or a grey (y, x) one.

    NaN and nodata are filled with the training mean, and marked in the output: as `classes.unlabelled` among labels,
    and as NaN among probabilities and features. `training` records the run: its steps and its held-out score.
    """

    graph: Graph = field(repr=False)  # to one score for each class
    preprocess: Normalise
    classes: Classes
    value_range: ValueRange
    training: dict[str, Any] = field(default_factory=dict)

    def predict(self, image: Any, progress: Progress | None = None) -> np.ndarray:
        """Each pixel's class in the training labels' own values, (y, x), or colours, (3, y, x)."""
        return self.classes.encode(self.classify(self.pixels_of(image), progress=progress)[0])

    def probabilities(self, image: Any) -> np.ndarray:
        """float32 (classes, y, x), in the order of `classes.values`."""
        probabilities = self.classify(self.pixels_of(image), with_probabilities=True)[1]
        assert probabilities is not None
        return probabilities

    def features(self, image: Any) -> np.ndarray:
        """float32 (F, y, x): the flattened map that the last convolution or dense layer reads."""
        pixels = self.pixels_of(image)
        features = self._feature_sweeper(pixels)
        features[:, missing(pixels)] = np.nan
        return features

    def plan(self, shape: Shape) -> Plan:
        """How a (C, y, x) image will be swept."""
        return self._sweeper.plan(shape)

    def pixels_of(self, source: Any) -> np.ndarray:
        """An image's values, if they are of the kind that the model was trained on."""
        image = as_image(source, "the image", len(self.graph.patch))
        pixels = image.measurements()
        if len(pixels) == 1 < self.graph.channels and is_grey(np.array([self.preprocess.mean, self.preprocess.std]).T):
            pixels = pixels.repeat(self.graph.channels, 0)  # the training images were grey, saved as RGB
        pixels = with_channels(pixels, self.graph.channels, image.name, "the model")
        self.value_range.check(pixels, image.name, "the model's training data")
        return pixels

    def classify(
        self, pixels: np.ndarray, with_probabilities: bool = False, progress: Progress | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Class indices, -1 where a pixel is missing, and probabilities if wanted. Scores are reduced tile by tile."""
        indices = np.empty(pixels.shape[1:], np.min_scalar_type(-len(self.classes)))
        probabilities = np.empty((len(self.classes), *indices.shape), np.float32) if with_probabilities else None
        done = 0
        for region, winners, scores in self.sweep(pixels):
            indices[region.index] = winners
            if probabilities is not None:
                scores = np.exp(scores - scores.max(0))
                probabilities[region.index] = np.where(winners < 0, np.nan, scores / scores.sum(0))
            done += region.size
            if progress:
                progress(done, indices.size)
        return indices, probabilities

    def sweep(
        self, pixels: np.ndarray, regions: Iterable[Region] | None = None
    ) -> Iterator[tuple[Region, np.ndarray, np.ndarray]]:
        """Yield each tile's region, class indices and scores."""
        for region, scores in self._sweeper.tiles(pixels, regions):
            unknown = missing(pixels[region.index]) | np.isnan(scores).any(0)
            yield region, np.where(unknown, -1, scores.argmax(0)), scores

    def _sweeper_of(self, graph: Graph) -> Sweeper:
        return Sweeper(graph, graph.patch, preprocess=self.preprocess)

    @functools.cached_property
    def _sweeper(self) -> Sweeper:
        return self._sweeper_of(self.graph)

    @functools.cached_property
    def _feature_sweeper(self) -> Callable[[np.ndarray], np.ndarray]:
        last = next(node for node in reversed(self.graph.nodes) if node.op == "conv")
        graph = self.graph.ending_at(last.inputs[0])
        read, point = graph.nodes[-1], (1,) * len(graph.patch)
        if read.size != point:
            channels = read.channels * math.prod(read.size)
            flat = Node("unfold", read.name, (len(graph.nodes) - 1,), channels, point, Window.of(read.size))
            graph = Graph((*graph.nodes, flat), graph.patch)
        return self._sweeper_of(graph)

    def _contents(self) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        rows, tensors = storage.to_data(self.graph)
        parts = {name: asdict(getattr(self, name)) for name in ("preprocess", "classes", "value_range")}
        return {"format_version": FORMAT_VERSION, "graph": rows, **parts}, tensors

    @functools.cached_property
    def checksum(self) -> str:
        """Of everything that predictions depend on."""
        return _checksum(*self._contents())

    def save(self, path: files.PathLike, overwrite: bool = True) -> None:
        """Write one safetensors file, whole or not at all."""
        path = Path(path)
        files.refuse_to_replace(path, overwrite)
        description, tensors = self._contents()
        metadata = json.dumps(description | {"checksum": self.checksum, "training": self.training})
        with files.writing(path) as (partial,):
            partial.write_bytes(safetensors.torch.save(tensors, {_KEY: metadata}))

    @classmethod
    def load(cls, path: files.PathLike) -> Self:
        """Read a model file. It runs no code from the file and downloads nothing."""
        path = Path(path)
        with files.reading(path, "a patchsweep model"), safetensors.safe_open(path, "pt") as file:
            if _KEY not in (file.metadata() or {}):
                raise FileError(f"{path}: is a safetensors file, but not a patchsweep model")
            description = json.loads(file.metadata()[_KEY])
            if (version := description["format_version"]) != FORMAT_VERSION:
                raise FileError(f"{path}: has format version {version!r}, which needs a newer patchsweep")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            training, checksum = dict(description.pop("training")), description.pop("checksum")
            if checksum != _checksum(description, tensors):
                raise ValueError("its checksum does not match")
            try:
                return cls._from_description(description, tensors, training)
            except Error as error:
                raise ValueError(str(error)) from None

    @classmethod
    def _from_description(cls, description: Any, tensors: dict[str, torch.Tensor], training: dict[str, Any]) -> Self:
        graph = storage.from_data(description["graph"], tensors)
        fields: Any = {k: tuple(v) if isinstance(v, list) else v for k, v in description["classes"].items()}
        classes = Classes(**fields)
        preprocess = Normalise(**description["preprocess"])
        if not graph.features == len(classes) == len(classes.names) or graph.channels != len(preprocess.mean):
            raise ValueError("its network, classes and preprocessing do not fit each other")
        classes.encode(np.arange(-1, len(classes)))
        classes.palette_colours()
        value_range = ValueRange(
            np.dtype(description["value_range"]["dtype"]).name, float(description["value_range"]["peak"])
        )
        return cls(graph, preprocess, classes, value_range, training)


def _checksum(description: dict[str, Any], tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().data)
    return digest.hexdigest()
