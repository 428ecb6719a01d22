"""Make a model file from a Torch7 file or a PyTorch module, with the preprocessing that the network expects."""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from patchsweep.errors import ArgumentError, LayerError
from patchsweep.formats import files, lazy, torch7
from patchsweep.formats.classes import Classes, Names, parse_names
from patchsweep.formats.guard import Guard
from patchsweep.formats.labels import MOST_CLASSES
from patchsweep.formats.lazy import Array
from patchsweep.formats.torch7.branches import read_branches
from patchsweep.formats.torch7.layers import Translator
from patchsweep.formats.weights import refuse_other_weights
from patchsweep.geometry import Shape, show_shape
from patchsweep.graph.builder import BATCH
from patchsweep.graph.capture import first_convolution
from patchsweep.graph.edits import up_to_layer
from patchsweep.graph.sources import tensors_in
from patchsweep.graph.table import MOST_VALUES, Graph, Node, Window
from patchsweep.learn import model_file
from patchsweep.learn.isolation import plain_modes
from patchsweep.learn.model import Model
from patchsweep.learn.networks import capture_for_model, names_a_file, resolve_network, source_files
from patchsweep.learn.statistics import make_preprocess, read_statistic
from patchsweep.preprocess import Preprocess, listed_scales, scale_factors


@plain_modes()
def convert(
    source: Any,
    patch: Any = None,
    out: files.PathLike | None = None,
    *,
    scales: Any = (1,),
    colour: str | None = None,
    recipe: str | Sequence[int] | None = None,
    peak: float | None = None,
    mean: Any = None,
    std: Any = None,
    fit: files.PathLike | None = None,
    branch: int | Sequence[int] | None = None,
    skip: str | Sequence[str] = (),
    layer: str | None = None,
    classes: Names = None,
    overwrite: bool = False,
) -> Model:
    """Return a model whose features are a patch network's output, and save it to `out`.

    Args:
        source: a Torch7 file, a module, or "module:function".
        colour, recipe, peak: as in `Preprocess`. A network on 1 or 3 channels takes "grey" or "rgb" by default.
        mean, std: numbers, or a Torch7 file, or a list with one of those for each scale.
        fit: the training images, to measure the statistics that are not given. Without them those are 0 and 1.
        branch: of a ParallelTable, counted from 1; or one for each scale, which is the default if the numbers agree.
        skip: Torch7 layers to leave out, by path ("2,6") or by class ("SpatialBatchNormalization").
        layer: the path of the layer to stop at.
        classes: names for the outputs, so that the model can predict. One that ends in a softmax numbers them from 1.

    >>> net = nn.Sequential(nn.Conv2d(3, 8, 5), nn.Flatten())
    >>> convert(net, 5, scales=(1, 2), colour="yuv").features(np.zeros((3, 9, 7), np.uint8)).shape
    (16, 9, 7)
    """
    if out is not None:
        Guard(overwrite, source_files([source, mean, std]), fit).check_place(Path(out))
    plain, skip = Preprocess(colour=colour, recipe=recipe, peak=peak), _listed(skip)
    if isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_file(source)):
        refuse_other_weights(Path(source))
        graphs = _from_torch7(Path(source), patch, plain, branch, skip, len(listed_scales(scales)))
    elif branch is not None or skip:
        raise ArgumentError("branch and skip are for Torch7 files")
    else:
        graphs = [_graph_of(source, patch, plain)]
    graphs = [up_to_layer(graph, layer) for graph in graphs] if layer is not None else graphs
    factors, channels = scale_factors(scales, len(graphs[0].patch)), graphs[0].channels
    if len(graphs) not in (1, len(factors)) or len({(graph.channels, graph.features) for graph in graphs}) > 1:
        raise ArgumentError(f"branch must pick one branch, or {len(factors)} with the same inputs and outputs")
    if not plain.colour and not plain.recipe:
        plain = replace(plain, colour={1: "grey", 3: "rgb"}.get(channels))
    if plain.colour:
        channels = 3
    elif plain.recipe:  # the images have at least the channels that it or the statistics name
        channels = max(
            max(plain.recipe) + 1, np.atleast_2d(read_statistic("mean", 0 if mean is None else mean)).shape[-1]
        )
    model = Model(tuple(graphs), make_preprocess(plain, mean, std, None, factors, channels), factors)
    if fit is not None:
        files.tell_passed_over(fit, paths := files.list_images(fit))
        found = (model.prepared(image).pixels for path in paths for image in model.images_of(path))
        images = (image for each in found for image in _of_rank(each, len(factors[0])))
        model = replace(model, preprocess=make_preprocess(plain, mean, std, images, factors, channels))
    # As read from a file, the branches hold their equal weights once.
    model = Model(**model_file.parts_of(*model_file.describe(_with_classes(model, classes).parts())))
    if out is not None:
        model.save(out, overwrite)
    return model


def _of_rank(pixels: Array, rank: int) -> Iterator[Array]:
    """An image, or each slice of a stack."""
    if pixels.ndim == rank + 1:
        return iter([pixels])
    return (lazy.arranged(pixels, (0, 2, 3), {1: z}) for z in range(pixels.shape[1]))


def _listed(names: str | Sequence[Any]) -> list[str]:
    return [
        name for each in ([names] if isinstance(names, str) else names) for name in str(each).replace(",", " ").split()
    ]


def _refuse_giant_maps(net: nn.Module, channels: int, patch: Shape) -> None:
    """Run on shapes alone first, since a few stored numbers can ask for maps of any size."""
    total = 0

    def count(module: nn.Module, _: Any, output: Any) -> None:
        nonlocal total
        total += sum(tensor.numel() for tensor in tensors_in(output)) * (next(module.children(), None) is None)

    hooks = [module.register_forward_hook(count) for module in net.modules()]
    shapes = {name: tensor.to("meta") for name, tensor in net.state_dict().items()}
    with contextlib.suppress(Exception):  # the capture meets the same fault, and names its layer
        torch.func.functional_call(net, shapes, torch.empty(BATCH, channels, *patch, device="meta"), tie_weights=False)
    for hook in hooks:
        hook.remove()
    if total > BATCH * MOST_VALUES:
        raise LayerError(f"the network is past the limit of {MOST_VALUES:,} values for a patch of {show_shape(patch)}")


def _graph_of(source: Any, patch: Any, preprocess: Preprocess, is_trusted: bool = True) -> Graph:
    wanted = len(preprocess.recipe) if preprocess.recipe else preprocess.channels_from(3)
    net, size = resolve_network(source, patch, wanted, 2)
    first = first_convolution(net)
    channels = first.in_channels if first and not preprocess.recipe and not preprocess.colour else wanted
    if not is_trusted:
        _refuse_giant_maps(net, channels, size)
    return capture_for_model(net, channels, size)[1]


def _from_torch7(
    path: Path, patch: Any, preprocess: Preprocess, branch: Any, skip: list[str], scales: int
) -> list[Graph]:
    with files.reading(path, torch7.KIND):
        branches = read_branches(path, branch, scales)
        failures = []
        for is_batched in (False, True):  # the oldest networks number their axes without a batch
            translator = Translator(path, skip, is_batched)
            nets = [*map(translator.build, branches)]
            if unused := [name for name in skip if name.lower() not in translator.skipped]:
                raise ArgumentError(f"{path}: has no layer {unused[0]!r} to skip")
            try:
                return [_graph_of(net, patch, preprocess, is_trusted=False) for net in nets]
            except LayerError as error:
                failures.append(error)
        raise LayerError(f"{path}: {failures[0]}")


def _with_classes(model: Model, names: Names) -> Model:
    """Class values count from 1, as in Torch7. The head takes the mean of the scales' scores."""
    last, count = model.graphs[0].nodes[-1], model.graphs[0].features
    function = last.options.get("function", "")
    if names is None and not ("softmax" in function and 1 < count <= MOST_CLASSES):
        return model
    given = parse_names(names, is_colour=False) or [str(number + 1) for number in range(count)]
    by_value = given if isinstance(given, dict) else dict(enumerate(given, 1))
    if len(by_value) != count or count > MOST_CLASSES or not 0 <= min(by_value) <= max(by_value) < 65535:
        raise ArgumentError(f"classes must name each of the network's {count} outputs, with values from 0 to 65534")
    point, order = Window.of((1,) * len(last.size)), np.argsort([*by_value])
    weight = torch.eye(count, dtype=torch.float32)[order].repeat(1, len(model.scales)) / len(model.scales)
    tensors = {"weight": weight.view(*weight.shape, *last.size)}
    nodes = [Node("input", "the features", (), weight.shape[1], last.size, point)]
    nodes.append(Node("conv", "the mean over scales", (0,), count, last.size, point, {"groups": 1}, tensors))
    if function == "softmax":  # scores are logarithms
        for name, arguments in (("clamp", {"min": math.ldexp(1, -100), "max": None}), ("log", {})):
            options = {"function": name, "arguments": arguments}
            nodes.append(Node("elementwise", name, (len(nodes) - 1,), count, last.size, point, options))
    values, dtype = tuple(sorted(by_value)), np.min_scalar_type(max(by_value) + 1)
    unlabelled = np.iinfo(dtype).max if 0 in values else 0
    classes = Classes(values, tuple(by_value[value] for value in values), unlabelled, dtype=dtype.name)
    return replace(model, head=Graph(tuple(nodes), last.size), classes=classes)
