"""Write a model as one ONNX graph from stored pixels to its answers, and check that on ONNX Runtime."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from patchsweep.errors import FileError, LayerError, extra
from patchsweep.formats import files
from patchsweep.formats.guard import Guard
from patchsweep.geometry import Shape, minus
from patchsweep.graph.dense import rewrite
from patchsweep.graph.growth import with_folded_norms
from patchsweep.graph.onnx_nodes import OPSET, Writer, per_channel, write_graph
from patchsweep.graph.operators import multiply_adds
from patchsweep.graph.table import Graph
from patchsweep.learn import inputs
from patchsweep.learn.model import Model, as_model
from patchsweep.preprocess import COLOURS, Preprocess

_TOLERANCE, _MOST_BYTES, _IR_VERSION = 2e-4, 2 * 10**9, 9  # each side may be off by half the tolerance
_CHECKED_SIZES: dict[int, list[Shape]] = {2: [(37, 70), (5, 3)], 3: [(5, 11, 18), (1, 3, 2)]}
_HEAVY = 10**9  # multiply-adds for a patch, past which only the small image is checked


@dataclass(frozen=True)
class Exported:
    takes: str
    outputs: tuple[str, ...]
    error: float  # on ONNX Runtime, as a share of the largest value


def _round_up(op: Writer, size: str, step: Shape) -> str:
    return op("Sub", size, op("Mod", size, np.negative(step)))


def _counting(op: Writer, size: str, axis: int) -> str:
    return op("Range", 0, op("Gather", size, axis), 1)


def _box_averaged(op: Writer, x: str, scale: Shape) -> str:
    if max(scale) == 1:
        return x
    size = op.size(x)
    sides = op("Concat", [0] * (len(scale) + 4), op("Sub", _round_up(op, size, scale), size), axis=0)
    ones = op("Expand", 1.0, op("Concat", [1, 1], size, axis=0))
    return op(
        "Div", *(op("AveragePool", op("Pad", each, sides), kernel_shape=scale, strides=scale) for each in (x, ones))
    )


def _is_missing(op: Writer, x: str) -> str:
    return op("Or", op("IsNaN", x), op("IsInf", x))


def _preprocessed(op: Writer, x: str, preprocess: Preprocess, rank: int) -> str:
    x = op("Expand", x, [3, *[1] * rank]) if preprocess.colour else x  # it may be grey
    if preprocess.colour not in (None, "rgb"):
        x = op("Conv", x, COLOURS[str(preprocess.colour)][1].reshape(-1, 3, *[1] * rank))
    mean, std = (
        per_channel(np.multiply(rows[0], preprocess.peak or 1), rank) for rows in (preprocess.mean, preprocess.std)
    )
    x = op("Div", op("Sub", x, mean), std)
    x = op("Where", _is_missing(op, x), 0.0, x) if preprocess.fill else x
    return op("Gather", x, preprocess.recipe, axis=1) if preprocess.recipe else x


def _swept(op: Writer, x: str, graph: Graph) -> str:
    """The image is mirrored by indices, since ONNX's own padding can't reach past the far side of a small one."""
    size, lost = op.size(x), minus(graph.patch, graph.nodes[-1].size)
    padded = op("Add", _round_up(op, size, graph.unit) if graph.unit else size, lost)
    periods = op("Max", op("Sub", op("Add", size, size), 2), 1)
    for axis, before in enumerate(lost if graph.unit else graph.patch):
        period = op("Gather", periods, axis)
        places = op("Mod", op("Sub", _counting(op, padded, axis), before // 2), period)
        x = op("Gather", x, op("Min", places, op("Sub", period, places)), axis=axis + 2)
    x = write_graph(op, with_folded_norms(graph if graph.unit else rewrite(graph)), x)
    return op("Slice", x, [0] * len(lost), size, range(2, 2 + len(lost))) if graph.unit else x


def _on_eight_bits(op: Writer, x: str, rank: int) -> str:
    """Each image from 0 to 255. The input is float32 whatever its type was, so its values must tell which that was."""
    axes, known = range(1, rank + 2), op("Where", _is_missing(op, x), 0.0, x)
    peak = op("ReduceMax", known, axes)
    is_whole = op("Equal", op("ReduceMax", op("Abs", op("Sub", known, op("Round", known))), axes), 0.0)
    is_deep = op("Greater", peak, op("Where", is_whole, 255.0, 255 * inputs.BRIGHTEST_FLOAT))
    is_unit = op("And", op("Not", is_whole), op("LessOrEqual", peak, inputs.BRIGHTEST_FLOAT))
    return op("Mul", x, op("Where", is_deep, 255 / 65535, op("Where", is_unit, 255.0, 1.0)))


def _answers(
    op: Writer, model: Model, graphs: tuple[Graph, ...], gives_classes: bool, finds_white: bool
) -> dict[str, tuple[int, Any]]:
    """Each output's type, and its shape between the batch and the image's axes."""
    size, parts, types = op.size("image"), [], op.onnx.TensorProto
    image = _on_eight_bits(op, "image", len(model.scales[0])) if finds_white else "image"
    for number, scale in enumerate(model.scales):
        x = _preprocessed(op, _box_averaged(op, image, scale), model.preprocess.for_scale(number), len(scale))
        x = _swept(op, x, graphs[number % len(graphs)])
        for axis in np.flatnonzero(np.subtract(scale, 1)).tolist():
            x = op("Gather", x, op("Div", _counting(op, size, axis), scale[axis]), axis=axis + 2)
        parts.append(x)
    x, holes = op("Concat", *parts, axis=1), _is_missing(op, op("ReduceSum", op("Mul", "image", 0.0), [1]))
    if not gives_classes:
        op("Where", holes, np.nan, x, name="features")
        return {"features": (types.FLOAT, [graphs[0].features * len(parts)])}
    classes, scores = model.known_classes(), write_graph(op, model.head, x) if model.head else x
    op("Where", holes, np.nan, op("Softmax", scores, axis=1), name="probabilities")
    labels = op("Where", holes, classes.unlabelled, op("Gather", classes.values, op("ArgMax", scores, axis=1)))
    op("Squeeze", labels, [1], name="labels")
    return {"probabilities": (types.FLOAT, [len(classes)]), "labels": (types.INT64, [])}


def _channels(model: Model) -> int | str:
    return "1 or 3" if model.preprocess.colour else inputs.stored_channels(model)


def _serialised(op: Writer, model: Model, outputs: dict[str, tuple[int, Any]]) -> bytes:
    if sum(array.nbytes for _, array in op.constants.values()) > _MOST_BYTES:
        raise LayerError("the model's weights are past the 2 GB that one ONNX file holds")
    helper, axes = op.onnx.helper, "zyx"[-len(model.scales[0]) :]
    described = {"image": (op.onnx.TensorProto.FLOAT, [_channels(model)])} | outputs
    image, *results = (
        helper.make_tensor_value_info(n, kind, ["n", *own, *axes]) for n, (kind, own) in described.items()
    )
    graph = helper.make_graph(op.nodes, "patchsweep", [image], results)
    versions = {"opset_imports": [helper.make_opsetid("", OPSET)], "ir_version": _IR_VERSION}
    written = helper.make_model(graph, producer_name="patchsweep", **versions)
    op.add_constants(written.graph)
    facts: dict[str, Any] = {"patch": model.patch, "scales": model.scales, "unit": model.unit}
    if model.classes and "labels" in outputs:
        facts |= {"classes": model.classes.names, "values": model.classes.values}
    facts |= {name: model.training[name] for name in ("channel_names", "axis_codes") if name in model.training}
    helper.set_model_props(written, {name: json.dumps(value) for name, value in facts.items()})
    return written.SerializeToString()


def _examples(model: Model, layer: str | None, gives_classes: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Noise of the training images' strength, with the model's own answers."""
    model = replace(model, method="torch", training={})  # the images are too small to pay for compiling and packing
    rng, rank, own = np.random.default_rng(0), len(model.scales[0]), model.preprocess
    mean = per_channel(0.5 if own.colour else own.mean[0], rank)
    std = per_channel(0.2 if own.colour else own.std[0], rank)
    is_heavy = multiply_adds(model.graphs[0]) > _HEAVY and not model.graphs[0].unit
    noises = (rng.normal(size=(inputs.stored_channels(model), *size)) for size in _CHECKED_SIZES[rank][is_heavy:])
    images = (((noise * std + mean) * (own.peak or 1)).astype(np.float32) for noise in noises)
    return [
        (each, model.probabilities(each) if gives_classes else model.features(each, layer=layer)) for each in images
    ]


def _error(session: Any, output: str, image: np.ndarray, expected: np.ndarray) -> float:
    """Probabilities are compared as logarithms, since most are 0 or 1."""
    actual = session.run([output], {"image": image[None]})[0][0]
    if output == "probabilities":
        actual, expected = np.log(actual + 1e-30), np.log(expected + 1e-30)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_same, 0, abs(actual - expected)).max() / (np.nanmax(abs(expected)) or 1)


def export(
    model: Model | files.PathLike, out: files.PathLike, *, features: bool = False, layer: str | None = None,
    overwrite: bool = False,
) -> Exported:  # fmt: skip
    """Write the dense model as ONNX, if ONNX Runtime gives the same values with it as patchsweep does.

    It takes "image", float32 (N, C, *S) of stored values at any size. It gives "probabilities", (N, classes, *S), and
    "labels", int64 (N, *S) in the training labels' values; or else "features", if asked or if there are no classes.

    >>> import tempfile, torch, patchsweep as ps
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     export(ps.convert(torch.nn.Conv2d(1, 4, 5), patch=5), f"{folder}/model.onnx").outputs
    ('features',)
    """
    model, out = as_model(model), Path(out)
    if out.suffix.lower() != ".onnx":
        raise FileError(f"{out}: needs a name that ends in .onnx")
    (guard := Guard(overwrite, model.path)).check_place(out)
    gives_classes = bool(model.classes) and not features and layer is None
    graphs = model.graphs if gives_classes else model.feature_graphs(layer)
    if unshared := replace(model, graphs=graphs).unshared:
        raise LayerError(f"the model has no dense form to export: {unshared}")
    finds_white = bool(model.preprocess.colour and not model.preprocess.peak)  # in each image's type
    model = replace(model.to("cpu", "float32"), preprocess=model.preprocess.with_peak(255), value_range=None)
    with ThreadPoolExecutor(1) as thread:  # writing the graph and loading it take only one core
        examples = thread.submit(_examples, model, layer, gives_classes)
        outputs = _answers(op := Writer(), model, graphs, gives_classes, finds_white)
        content = _serialised(op, model, outputs)
        session = extra("onnxruntime", "export").InferenceSession(content, providers=["CPUExecutionProvider"])
    error = float(np.max([_error(session, next(iter(outputs)), *each) for each in examples.result()]))
    if not error <= _TOLERANCE:
        raise LayerError(f"{out}: was not written, since on ONNX Runtime it is off by {error:.0e} of the largest value")
    guard.write_bytes(out, content)
    shape = f"(N, {_channels(model)}, {', '.join('zyx'[-len(model.scales[0]) :])})"
    scale = f" where white is {model.preprocess.peak:g}" if model.preprocess.peak else ""
    scale = " in 8 bits, in 16 bits or from 0 to 1" if finds_white else scale
    return Exported(f"float32 {shape} of stored values{scale}", (*outputs,), error)
