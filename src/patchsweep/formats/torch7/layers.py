"""Turn stored `nn` and `cudnn` layers into PyTorch modules."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from patchsweep.errors import LayerError
from patchsweep.formats.torch7 import modules
from patchsweep.formats.torch7.fields import Fields
from patchsweep.formats.torch7.modules import Branches, Layer
from patchsweep.formats.torch7.objects import Instance
from patchsweep.formats.torch7.plain_layers import PLAIN, also_single
from patchsweep.graph.storage import MOST_NODES

_DEEPEST = 64
_SPARE_VALUES = 1 << 24  # weights may outgrow the file by this much, as a connection table's zeros do
_PACKAGES = ("nn", "cudnn", "inn")
Rule = Callable[["Translator", Fields, str], nn.Module]
_RULES: dict[str, Rule] = {}


def is_layer(instance: Instance) -> bool:
    return "Criterion" not in instance.name and (
        instance.name.partition(".")[0] in _PACKAGES or "gradInput" in instance.fields or "modules" in instance.fields
    )


class Translator:
    """Builds the networks of one file.

    Args:
        skip: layers to leave out, by path ("1.2") or by class ("SpatialBatchNormalization").
        is_batched: give a batch axis to a network that was written for single samples.
    """

    def __init__(self, path: Path, skip: Collection[str] = (), is_batched: bool = False) -> None:
        self._path, self._skip, self.is_batched = path, {name.lower() for name in skip}, is_batched
        self.skipped: set[str] = set()
        self._layers_left, self._values_left = MOST_NODES, 2 * path.stat().st_size + _SPARE_VALUES
        self._parameters: dict[Any, nn.Parameter] = {}

    def build(self, instance: Instance, path: str = "") -> nn.Module:
        """A layer that occurs twice is built twice, with the same parameters."""
        self._layers_left -= 1
        if self._layers_left < 0 or path.count(".") > _DEEPEST:
            raise ValueError(f"its network is past the limit of {MOST_NODES:,} layers or {_DEEPEST} levels")
        fields = Fields(instance, self.is_batched)
        if names := self._skip & {path, instance.name.lower(), fields.kind.lower()}:
            self.skipped |= names
            return nn.Identity()
        if fields.kind not in _RULES or instance.name.partition(".")[0] not in _PACKAGES:
            place = f"layer '{path}'" if path else "the network"
            raise LayerError(f"{self._path}: {place} is a {instance.name[:80]}, which patchsweep does not know")
        return _RULES[fields.kind](self, fields, path)

    def children(self, fields: Fields, path: str) -> OrderedDict[str, nn.Module]:
        numbered = ((str(number), child) for number, child in enumerate(fields.listed("modules"), 1))
        return OrderedDict((name, self.build(child, f"{path}.{name}".lstrip("."))) for name, child in numbered)

    def on_batches(self, fields: Fields, key: str, path: str) -> nn.Module:
        """A part of a layer, which always gets batches."""
        was_batched, self.is_batched = self.is_batched, True
        module = self.build(fields.layer(key), f"{path}.{key}")
        self.is_batched = was_batched
        return module

    def spend(self, values: int) -> None:
        self._values_left -= values
        if self._values_left < 0:
            raise ValueError("its layers claim far more weights than it holds")

    def parameter(self, fields: Fields, key: str, shape: list[int] | None = None) -> nn.Parameter:
        """Layers that shared their weights in Torch7 share them here."""
        stored = fields.tensor(key, shape)
        identity = stored.data_ptr(), stored.shape, stored.stride(), tuple(shape or ())
        if identity not in self._parameters:
            self.spend(stored.numel())
            dtype = torch.float64 if stored.dtype == torch.float64 else torch.float32
            is_part = stored.nbytes != stored.untyped_storage().nbytes()  # which would keep the whole alive
            values = stored.to(dtype, copy=is_part).contiguous()
            self._parameters[identity] = nn.Parameter(values.view(shape or stored.shape))
        return self._parameters[identity]

    def with_weights(self, module: nn.Module, fields: Fields) -> nn.Module:
        """Fill a module that was made on the meta device."""
        for key, empty in [*module.named_parameters()]:
            setattr(
                module, key, self.parameter(fields, key, [*empty.shape]) if key == "weight" or key in fields else None
            )
        return module


def _rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _both(*kinds: str) -> list[str]:
    return [prefix + kind for kind in kinds for prefix in ("Spatial", "Volumetric")]


def _module(fields: Fields, name: str) -> Any:
    return getattr(nn, f"{name}{len(fields.axis_letters)}d")


@_rule("Sequential", "SpatialLPPooling", "Maxout")
def _sequence(translator: Translator, fields: Fields, path: str) -> nn.Module:
    return nn.Sequential(translator.children(fields, path))


@_rule("DataParallelTable")
def _first_copy(translator: Translator, fields: Fields, path: str) -> nn.Module:
    return nn.Sequential(
        OrderedDict({"1": translator.build(fields.listed("modules", most=64)[0], f"{path}.1".lstrip("."))})
    )


@_rule("ParallelTable", "ConcatTable", "MapTable", "Concat", "DepthConcat", "Parallel")
def _branches(translator: Translator, fields: Fields, path: str) -> nn.Module:
    split = fields.axis("inputDimension") if fields.kind == "Parallel" else None
    join = None if fields.kind.endswith("Table") else fields.axis("outputDimension" if split else "dimension")
    return Branches(translator.children(fields, path), fields.kind, split, join)


@_rule(*_both("Convolution", "DilatedConvolution", "FullConvolution"), "SpatialConvolutionMM")
def _convolution(translator: Translator, fields: Fields, path: str) -> nn.Module:
    sizes = fields.whole("nInputPlane"), fields.whole("nOutputPlane"), fields.per_axis("k"), fields.per_axis("d", 1)
    options = {"dilation": fields.per_axis("dilation", 1), "groups": fields.whole("groups", 1), "device": "meta"}
    if "Full" in fields.kind:
        module = _module(fields, "ConvTranspose")(*sizes, fields.padding(), fields.per_axis("adj", 0), **options)
    else:
        module = _module(fields, "Conv")(*sizes, fields.padding(), **options)
    return translator.with_weights(module, fields)


@_rule("SpatialConvolutionMap")
def _connection_table(translator: Translator, fields: Fields, path: str) -> nn.Module:
    """Each row of the table joins one input plane to one output plane by a kernel of its own."""
    inputs, outputs, kernel = fields.whole("nInputPlane"), fields.whole("nOutputPlane"), fields.per_axis("k")
    table = translator.parameter(fields, "connTable").detach().view(-1, 2).long() - 1
    kernels = translator.parameter(fields, "weight", [len(table), *kernel]).detach()
    if table.min() < 0 or table[:, 0].max() >= inputs or table[:, 1].max() >= outputs:
        raise ValueError("a connection table names a plane that its layer does not have")
    groups = inputs if inputs == outputs and table[:, 0].equal(table[:, 1]) else 1
    module = nn.Conv2d(inputs, outputs, kernel, fields.per_axis("d", 1), groups=groups, device="meta")  # type: ignore[arg-type]
    translator.spend(module.weight.numel())
    places = table[:, 1], table[:, 0] * (groups == 1)
    module.weight = nn.Parameter(kernels.new_zeros(module.weight.shape).index_put_(places, kernels, accumulate=True))
    module.bias = translator.parameter(fields, "bias", [outputs])
    return module


@_rule("Linear", "LinearNoBias")
def _linear(translator: Translator, fields: Fields, path: str) -> nn.Module:
    outputs, inputs = fields.tensor("weight").shape
    return translator.with_weights(nn.Linear(inputs, outputs, device="meta"), fields)


@_rule("BatchNormalization", *_both("BatchNormalization"))
def _batch_norm(translator: Translator, fields: Fields, path: str) -> nn.Module:
    mean, eps = translator.parameter(fields, "running_mean").detach().flatten(), fields.number("eps", 1e-5)
    kind = nn.BatchNorm1d if fields.kind == "BatchNormalization" else _module(fields, "BatchNorm")
    is_affine = fields.flag("affine", True) and "weight" in fields
    module = kind(len(mean), eps, fields.number("momentum", 0.1), is_affine, device="meta")
    if "running_var" in fields:
        variance = translator.parameter(fields, "running_var", [len(mean)]).detach()
    else:  # the old running_std is really 1 / sqrt(variance + eps)
        variance = (translator.parameter(fields, "running_std", [len(mean)]).detach().double() ** -2 - eps).to(mean)
    module.running_mean, module.running_var, module.num_batches_tracked = mean, variance, torch.tensor(0)
    return translator.with_weights(module, fields)


@_rule(*_both("MaxPooling", "DilatedMaxPooling"))
def _max_pool(translator: Translator, fields: Fields, path: str) -> nn.Module:
    window = fields.per_axis("k"), fields.per_axis("d"), fields.padding(), fields.per_axis("dilation", 1)
    return _module(fields, "MaxPool")(*window, ceil_mode=fields.flag("ceil_mode"))


@_rule(*_both("AveragePooling"))
def _average_pool(translator: Translator, fields: Fields, path: str) -> nn.Module:
    only_sums = fields.instance.name == "nn.SpatialAveragePooling" and not fields.flag("divide")  # as it did at first
    counts_padding = fields.flag("count_include_pad", "EXCLUDE" not in fields.text("mode"))
    window = fields.per_axis("k"), fields.per_axis("d"), fields.padding(), fields.flag("ceil_mode")
    return _module(fields, "AvgPool")(*window, counts_padding, 1 if only_sums else None)


@_rule("Dropout", *_both("Dropout"))
def _dropout(translator: Translator, fields: Fields, path: str) -> nn.Module:
    """Only the second version of plain dropout scales up in training. The others scale down afterwards."""
    chance = fields.number("p")
    dropout = nn.Dropout(chance) if fields.kind == "Dropout" else _module(fields, "Dropout")(chance)
    return dropout if fields.flag("v2") else Layer(fields.kind, modules.kept_share, dropout=dropout)


@_rule("SoftMax", "LogSoftMax", "SoftMin", *_both("SoftMax", "LogSoftMax"))
def _softmax(translator: Translator, fields: Fields, path: str) -> nn.Module:
    operation = (
        torch.log_softmax if "Log" in fields.kind else functional.softmin if "Min" in fields.kind else torch.softmax
    )
    over_map = fields.instance.name in ("cudnn.SoftMax", "cudnn.LogSoftMax")
    return Layer(fields.kind, modules.softmax, operation=operation, over_map=over_map)


@_rule("PReLU")
def _prelu(translator: Translator, fields: Fields, path: str) -> nn.Module:
    module = translator.with_weights(nn.PReLU(fields.tensor("weight").numel(), device="meta"), fields)
    return also_single(fields, module, (1, 3))


@_rule("SpatialSubSampling", "Mul", "CMul", "Add", "CAdd")
def _learned_scale(translator: Translator, fields: Fields, path: str) -> nn.Module:
    keys = ("weight", "bias") if "Sub" in fields.kind else ("weight",) if "Mul" in fields.kind else ("bias",)
    weights = {key: translator.parameter(fields, key) for key in keys}
    if fields.kind == "SpatialSubSampling":
        return Layer(
            fields.kind, modules.subsample, kernel=fields.per_axis("k"), stride=fields.per_axis("d"), **weights
        )
    return Layer(fields.kind, modules.scaled, **weights)


@_rule("SpatialClassifier")
def _pixel_classifier(translator: Translator, fields: Fields, path: str) -> nn.Module:
    classifier = translator.build(fields.layer("classifier"), f"{path}.classifier".lstrip("."))
    return Layer(fields.kind, modules.classify_pixels, classifier=classifier)


@_rule("SpatialContrastiveNormalization")
def _contrastive(translator: Translator, fields: Fields, path: str) -> nn.Module:
    return translator.build(fields.layer("normalizer"), path or "normalizer")


@_rule("SpatialNormalization", "SpatialSubtractiveNormalization", "SpatialDivisiveNormalization")
def _local_norm(translator: Translator, fields: Fields, path: str) -> nn.Module:
    """Each holds small networks that blur, and these are used as they are stored."""

    def parts(**keys: str) -> dict[str, Any]:
        return {name: translator.on_batches(fields, key, path) for name, key in keys.items()}

    if fields.kind == "SpatialNormalization":
        least = fields.number("fixedThres") if "fixedThres" in fields else None
        layer = Layer(fields.kind, modules.normalise_contrast, least=least, **parts(mean="convo", variance="convostd"))
    elif fields.kind == "SpatialSubtractiveNormalization":
        layer = Layer(fields.kind, modules.subtract_local_mean, **parts(mean="meanestimator"))
    else:
        members = parts(mean="meanestimator", deviation="stdestimator", threshold="thresholder")
        layer = Layer(fields.kind, modules.divide_by_local_deviation, **members)
    return also_single(fields, layer)


_RULES.update(dict.fromkeys(PLAIN, lambda _, fields, __: PLAIN[fields.kind](fields)))
