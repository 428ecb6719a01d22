"""The model file: safetensors, with a model's parts as JSON in its metadata."""

import hashlib
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from torch import Tensor

from patchsweep.errors import Error, FileError
from patchsweep.formats import files
from patchsweep.formats.classes import Classes
from patchsweep.formats.labelled import ValueRange
from patchsweep.formats.weights import refuse_other_weights
from patchsweep.graph import storage
from patchsweep.preprocess import Preprocess, scale_factors

FORMAT_VERSION = 2  # which only a graph with a unit needs
PARTS = ("graphs", "head", "scales", "preprocess", "classes", "value_range", "autoencoder")
_KEY = "patchsweep"


def describe(parts: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    first, *others = parts["graphs"]
    description = {
        "format_version": FORMAT_VERSION if first.unit else 1,
        "graph": storage.to_data(first, tensors),
        "other_graphs": [storage.to_data(graph, tensors, f"graph{n}.") for n, graph in enumerate(others, 1)],
        "head": parts["head"] and storage.to_data(parts["head"], tensors, "head."),
        "scales": parts["scales"],
    }
    if first.unit:
        description["unit"] = first.unit
    if parts["autoencoder"]:
        description["autoencoder"] = storage.to_data(parts["autoencoder"], tensors, "autoencoder.")
    return description | {name: parts[name] and asdict(parts[name]) for name in PARTS[3:6]}, tensors


def checksum(description: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].numpy().data)
    return digest.hexdigest()


def serialised(parts: dict[str, Any], training: dict[str, Any]) -> bytes:
    description, tensors = describe(parts)
    metadata = json.dumps(description | {"checksum": checksum(description, tensors), "training": training})
    # A layer that occurs twice has one tensor under two names, which safetensors would refuse.
    return safetensors.numpy.save({name: tensor.numpy() for name, tensor in tensors.items()}, {_KEY: metadata})


def read(path: Path) -> dict[str, Any]:
    """A model's parts, and its record of training."""
    refuse_other_weights(path)
    with files.reading(path, "a patchsweep model"), safetensors.safe_open(path, "pt") as file:
        if _KEY not in (file.metadata() or {}):
            raise FileError(f"{path}: is a safetensors file, but not a patchsweep model")
        description = json.loads(file.metadata()[_KEY])
        files.check_version(path, description, FORMAT_VERSION)
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        training, recorded = dict(description.pop("training")), description.pop("checksum")
        if recorded != checksum(description, tensors):
            raise ValueError("its checksum does not match")
        try:
            return parts_of(description, tensors) | {"training": training}
        except Error as error:
            raise ValueError(str(error)) from None


def parts_of(description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Raises unless the parts fit each other."""
    stored, unit = (description["graph"], *description.get("other_graphs", ())), description.get("unit")
    graphs = tuple(storage.with_unit(storage.from_data(rows, tensors, bool(unit)), unit) for rows in stored)
    first, preprocess = graphs[0], Preprocess(**description["preprocess"])
    head = storage.from_data(description["head"], tensors) if description.get("head") else None
    scales = scale_factors(description.get("scales", 1), len(first.patch))
    classes = None
    values = description["value_range"]
    preprocess.check_scales(len(scales))
    if fields := description["classes"]:
        classes = Classes(**{key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()})  # type: ignore[arg-type]
        classes.encode(np.arange(-1, len(classes)))
        classes.palette_colours()
    features = first.features * len(scales)
    if not (
        len(graphs) in (1, len(scales))
        and len({(graph.channels, graph.patch, graph.features) for graph in graphs}) == 1
        and first.channels == preprocess.channels_from(3 if preprocess.colour else len(preprocess.mean[0]))
        and not (first.unit and (head or math.prod(map(math.prod, scales)) * len(scales) > 1))
        and (not head or (head.channels, head.patch) == (features, (1,) * len(first.patch)))
        and (not classes or len(classes) == len(classes.names) == (head.features if head else features))
    ):
        raise ValueError("its network, classes and preprocessing do not fit each other")
    value_range = values and ValueRange(np.dtype(values["dtype"]).name, float(values["peak"]))
    autoencoder = storage.from_data(description["autoencoder"], tensors, True) if "autoencoder" in description else None
    return dict(zip(PARTS, (graphs, head, scales, preprocess, classes, value_range, autoencoder), strict=True))
