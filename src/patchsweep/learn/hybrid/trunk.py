"""Get a pretrained trunk through timm, as a graph whose useful maps are marked."""

import logging
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from patchsweep.errors import ArgumentError, Error, LayerError
from patchsweep.formats.labelled import ValueRange
from patchsweep.graph.capture import capture_image, first_convolution
from patchsweep.graph.growth import grown, with_folded_norms
from patchsweep.graph.sources import snapshot
from patchsweep.graph.table import Graph
from patchsweep.preprocess import Preprocess

UNIT, SIDE = 64, 128  # images are padded to whole units, and the graphs are stored at this side
ZOOM = 1.5  # the trunk's coarse maps would lose small objects at the image's own size
_MARK, _LEAST_CONTRAST = "trunk.", 0.08
_LAST_SHALLOW_STRIDE = 8
_FIRST_SPLIT_STRIDE = 8  # from this stage on, its middle block's map counts too
_OTHER_WAYS = "give --backbone a folder with its config.json and model.safetensors, or use --backbone none"


@dataclass(frozen=True)
class Colours:
    """From the networks' input to the trunk's RGB: from 0 to 1 if they `are_natural`, and otherwise standardised."""

    matrix: np.ndarray
    shift: np.ndarray
    are_natural: bool

    @classmethod
    def of(cls, stored: np.ndarray, preprocess: Preprocess) -> Self:
        """For (C, N) pixels. A photograph keeps its colours, and many channels give their principal components."""
        mean, std, white = np.array(preprocess.mean[0]), np.array(preprocess.std[0]), ValueRange.of(stored).peak or 1
        is_plain = len(stored) == 3 and not preprocess.colour and not preprocess.recipe
        if is_plain and std.min() > _LEAST_CONTRAST * white and mean.min() > 0:
            return cls(np.diag(std / white), mean / white, True)
        if len(pixels := preprocess(stored)) in (1, 3):
            return cls(np.eye(3) if len(pixels) == 3 else np.ones((3, 1)), np.zeros(3), False)
        variances, axes = (each[..., ::-1][..., :3] for each in np.linalg.eigh(np.cov(pixels)))
        axes = axes * np.sign(axes[abs(axes).argmax(0), range(axes.shape[1])])
        opponents = np.array([[1, 1, 1], [1.22, 0, -1.22], [-0.71, 1.41, -0.71]]).T  # brightness, and two of hue
        return cls(opponents[:, : axes.shape[1]] @ axes.T / (math.sqrt(variances.sum()) or 1), np.zeros(3), False)

    def for_trunk(self, channels: int, backbone: str) -> Self:
        """For a trunk of other than 3 channels, which takes the mean of the colours or each of the image's own."""
        if channels == len(self.matrix):
            return self
        if channels == 1:
            return replace(self, matrix=self.matrix.mean(0, keepdims=True), shift=self.shift.mean(keepdims=True))
        if channels != (own := self.matrix.shape[1]):
            raise ArgumentError(f"the backbone {backbone} takes {channels} channels, but the images have {own}")
        return replace(self, matrix=np.eye(channels), shift=np.zeros(channels), are_natural=False)

    def of_middle(self, depth: int) -> Self:
        """For an input that has each channel on so many slices."""
        return replace(
            self, matrix=(self.matrix[:, :, None] * (np.arange(depth) == depth // 2)).reshape(len(self.matrix), -1)
        )


class _Marked(nn.Module):
    def __init__(self, stages: Any, count: int, colours: Colours) -> None:
        super().__init__()
        count_in = len(colours.matrix)
        self.colours, self.stages = nn.Conv2d(colours.matrix.shape[1], count_in, 1), stages
        mean, std = (np.resize(stages.pretrained_cfg[name], count_in) for name in ("mean", "std"))
        mean, std = (mean, std) if colours.are_natural else (np.zeros(count_in), np.ones(count_in))
        self.colours.weight.data = torch.tensor(colours.matrix / std[:, None], dtype=torch.float32)[..., None, None]
        self.colours.bias = nn.Parameter(torch.tensor((colours.shift - mean) / std, dtype=torch.float32))
        self.ends = nn.ModuleList(nn.Identity() for _ in range(count))

    def forward(self, images: Tensor) -> Tensor:
        size = [round(side * ZOOM) for side in images.shape[2:]]
        maps = self.stages(functional.interpolate(self.colours(images), size, mode="bilinear"))
        return [end(each) for end, each in zip(self.ends, maps, strict=True)][-1]


def _create(backbone: str) -> Any:
    try:
        import timm
    except (ImportError, RuntimeError) as error:
        raise Error(
            f"--backbone needs timm, which does not load ({error}); mend that, or use --backbone none"
        ) from None
    name = backbone
    if Path(backbone).is_dir():
        if not all(Path(backbone, file).is_file() for file in ("config.json", "model.safetensors")):
            raise ArgumentError(f"{backbone}: needs timm's config.json and model.safetensors to be a backbone")
        name = f"local-dir:{Path(backbone).absolute()}"
    elif os.sep in backbone.removeprefix("timm/") or not timm.is_model(name := backbone.removeprefix("timm/")):
        raise ArgumentError(f"backbone={backbone!r} is no folder and no model of timm's; give one, or none")
    loggers = [logging.getLogger(each) for each in ("timm", "huggingface_hub")]
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)  # they would report the classifier that is left out, and each retry
        return timm.create_model(name, pretrained=True, features_only=True)
    except Exception as error:  # the hub's client and timm raise many kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Error(f"the backbone {backbone} can't be downloaded or loaded ({cause}); {_OTHER_WAYS}") from None
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _middle_block(graph: Graph, start: int, end: int) -> list[int]:
    """The result of a stage's middle residual block, if it has several."""
    nodes = graph.nodes
    sums = [n for n in range(start + 1, end + 1) if nodes[n].op == "arithmetic" and len(nodes[n].inputs) == 2]
    if len(sums) < 2 or nodes[middle := sums[(len(sums) - 1) // 2]].size != nodes[end].size:
        return []
    return [middle + (nodes[middle + 1].op == "elementwise" and nodes[middle + 1].inputs == (middle,))]


def load_trunk(backbone: str, colours: Colours, depth: int = 1) -> Graph:
    """`backbone` is timm's name for a convolutional network, or a folder with one. It gets `depth` slices."""
    stages = _create(backbone)
    first = first_convolution(stages)
    colours = colours.for_trunk(first.in_channels if first else 3, backbone).of_middle(depth)
    strides = stages.feature_info.reduction()
    net = _Marked(stages, len(strides), colours).eval()
    try:
        graph = with_folded_norms(snapshot(capture_image(net, colours.matrix.shape[1], (SIDE, SIDE)), net, copy=False))
        if whole := next((node.name for node in graph.nodes if node.options.get("whole")), None):
            raise LayerError(f"{whole} looks at the whole image")
        grown(graph, (SIDE + UNIT,) * 2)
        ends = [
            next(n for n, node in enumerate(graph.nodes) if f"ends.{k}" in node.output_of) for k in range(len(strides))
        ]
    except (ValueError, LayerError, StopIteration) as error:
        raise ArgumentError(
            f"the backbone {backbone} can't be swept without seams ({error}); a ResNet or a ConvNeXt can"
        ) from None
    spans = zip([0, *ends], ends, strides, strict=False)
    taps = sorted([*ends, *(n for *span, k in spans if k >= _FIRST_SPLIT_STRIDE for n in _middle_block(graph, *span))])
    marks = {number: (f"{_MARK}{place}",) for place, number in enumerate(taps)}
    nodes = (replace(node, output_of=marks.get(number, ())) for number, node in enumerate(graph.nodes))
    return Graph(tuple(nodes), graph.patch)


def taps_of(graph: Graph) -> list[int]:
    """The marked nodes, from fine to coarse."""
    return [n for n, node in enumerate(graph.nodes) if any(name.startswith(_MARK) for name in node.output_of)]


def _is_shallow(trunk: Graph, number: int) -> bool:
    return trunk.nodes[number].size[0] * _LAST_SHALLOW_STRIDE >= trunk.patch[0] * ZOOM


def is_deep(trunk: Graph) -> bool:
    return not _is_shallow(trunk, -1)


def shallow(trunk: Graph) -> Graph:
    """Its first stages, which see texture but no things."""
    return trunk.ending_at(max((number for number in taps_of(trunk) if _is_shallow(trunk, number)), default=0))
