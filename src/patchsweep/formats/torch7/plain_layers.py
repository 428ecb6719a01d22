"""The stored layers that have no weights and no parts, as PyTorch modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from patchsweep.formats.torch7 import modules
from patchsweep.formats.torch7.fields import Fields
from patchsweep.formats.torch7.modules import Axis, Layer
from patchsweep.formats.torch7.objects import Instance, Table


def also_single(fields: Fields, module: nn.Module, sample_axes: tuple[int, ...] = (3,)) -> nn.Module:
    return Layer(fields.kind, modules.on_batch, module=module, sample_axes=sample_axes)


def _pads(fields: Fields) -> Any:
    return tuple(fields.signed(f"pad_{side}") for side in "lrtb")


def _swaps(fields: Fields) -> list[tuple[Axis, ...]]:
    pairs = (Fields(Instance(fields.instance.name, pair), False) for pair in fields.listed("permutations", Table, 32))
    sample_axes = fields.sample_axes("numInputDims")
    return [tuple(Axis(pair.signed(n), sample_axes, fields.is_batched) for n in (1, 2)) for pair in pairs]  # type: ignore[arg-type]


def _reshape(fields: Fields) -> nn.Module:
    has_batch = fields.is_batched or (fields.flag("batchMode") if "batchMode" in fields else None)
    if fields.kind == "Reshape" or fields.is_batched:
        return Layer(fields.kind, modules.reshape, size=fields.sizes("size"), has_batch=has_batch)
    return Layer(fields.kind, modules.view, size=fields.sizes("size"), sample_axes=fields.sample_axes("numInputDims"))


def _reduce(fields: Fields) -> nn.Module:
    is_mean = fields.kind == "Mean" or fields.flag("sizeAverage")
    operation = {"Max": torch.amax, "Min": torch.amin}.get(fields.kind, torch.mean if is_mean else torch.sum)
    keeps_axis = not fields.flag("squeeze", True)
    return Layer(fields.kind, modules.reduce, axis=fields.axis("dimension"), operation=operation, keeps_axis=keeps_axis)


def _pad_axis(fields: Fields) -> nn.Module:
    if fields.whole("index", 1) != 1:
        raise ValueError("a Padding layer pads in the middle, which patchsweep does not know")
    amount, value = fields.signed("pad"), fields.number("value", 0)
    return Layer(fields.kind, modules.pad_axis, axis=fields.axis("dim", "nInputDim"), amount=amount, value=value)


def _bilinear(fields: Fields) -> nn.Module:
    size = None if "scale_factor" in fields else [fields.whole("oheight"), fields.whole("owidth")]
    return also_single(
        fields, Layer(fields.kind, modules.upsample_bilinear, factor=fields.whole("scale_factor", 1), size=size)
    )


def _table_slice(fields: Fields) -> slice:
    first = fields.whole("offset") - 1
    return slice(first, first + fields.whole("length", 1))


_SAME = {"Tanh": nn.Tanh, "Sigmoid": nn.Sigmoid, "LogSigmoid": nn.LogSigmoid, "SoftSign": nn.Softsign, "ReLU": nn.ReLU}
_SAME |= {
    "ReLU6": nn.ReLU6,
    "TanhShrink": nn.Tanhshrink,
    **dict.fromkeys(("Identity", "Copy", "Contiguous"), nn.Identity),
}
_FUNCTIONS = {"Abs": torch.abs, "Exp": torch.exp, "Log": torch.log, "Square": torch.square, "Sqrt": torch.sqrt}
_COMBINATIONS: dict[str, Callable[..., Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
}
_COMBINATIONS |= {"Max": torch.maximum, "Min": torch.minimum}
PLAIN: dict[str, Callable[[Fields], nn.Module]] = {
    **dict.fromkeys(_SAME, lambda f: _SAME[f.kind]()),
    **dict.fromkeys(_FUNCTIONS, lambda f: Layer(f.kind, _FUNCTIONS[f.kind])),
    **{
        f"C{name}Table": lambda f: Layer(f.kind, modules.combine, operation=_COMBINATIONS[f.kind[1:4]])
        for name in _COMBINATIONS
    },
    **dict.fromkeys(("HardTanh", "Clamp"), lambda f: nn.Hardtanh(f.number("min_val", -1), f.number("max_val", 1))),
    **dict.fromkeys(("Reshape", "View"), _reshape),
    **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _reduce),
    **dict.fromkeys(("SpatialZeroPadding", "SpatialPadding"), lambda f: nn.ZeroPad2d(_pads(f))),
    "SpatialReflectionPadding": lambda f: nn.ReflectionPad2d(_pads(f)),
    "SpatialReplicationPadding": lambda f: nn.ReplicationPad2d(_pads(f)),
    "Padding": _pad_axis,
    "Threshold": lambda f: nn.Threshold(f.number("threshold"), f.number("val")),
    "ClippedReLU": lambda f: nn.Hardtanh(0, f.number("ceiling")),
    "LeakyReLU": lambda f: nn.LeakyReLU(f.number("negval")),
    "RReLU": lambda f: nn.RReLU(f.number("lower"), f.number("upper")),
    "ELU": lambda f: nn.ELU(f.number("alpha", 1)),
    "SoftPlus": lambda f: nn.Softplus(f.number("beta", 1), f.number("threshold", 20)),
    "SoftShrink": lambda f: nn.Softshrink(f.number("lambda")),
    "HardShrink": lambda f: nn.Hardshrink(f.number("lambda")),
    "Power": lambda f: Layer(f.kind, torch.pow, exponent=f.number("pow")),
    "MulConstant": lambda f: Layer(f.kind, modules.scaled, weight=f.number("constant_scalar")),
    "AddConstant": lambda f: Layer(f.kind, modules.scaled, bias=f.number("constant_scalar")),
    "Normalize": lambda f: Layer(f.kind, modules.normalize, p=f.number("p"), eps=f.number("eps", 1e-10)),
    "SpatialCrossMapLRN": lambda f: also_single(
        f,
        nn.LocalResponseNorm(
            f.signed("size"), f.number("alpha"), f.number("beta"), f.number("k" if "k" in f else "K", 1)
        ),
    ),
    "SpatialAdaptiveMaxPooling": lambda f: nn.AdaptiveMaxPool2d((f.whole("H"), f.whole("W"))),
    "SpatialAdaptiveAveragePooling": lambda f: nn.AdaptiveAvgPool2d((f.whole("H"), f.whole("W"))),
    "SpatialUpSamplingNearest": lambda f: also_single(f, nn.Upsample(scale_factor=f.whole("scale_factor"))),
    "SpatialUpSamplingBilinear": _bilinear,
    "PixelShuffle": lambda f: nn.PixelShuffle(f.whole("upscaleFactor")),
    "Transpose": lambda f: Layer(f.kind, modules.transpose, pairs=_swaps(f)),
    "Narrow": lambda f: Layer(
        f.kind, modules.narrow, axis=f.axis("dimension"), first=f.signed("index"), length=f.signed("length", 1)
    ),
    "Select": lambda f: Layer(f.kind, modules.select, axis=f.axis("dimension"), index=f.signed("index")),
    "Squeeze": lambda f: Layer(f.kind, modules.squeeze, axis=f.axis("dim", "numInputDims", 1), is_all="dim" not in f),
    "Unsqueeze": lambda f: Layer(f.kind, modules.replicate, axis=f.axis("pos", "numInputDims"), count=1),
    "Replicate": lambda f: Layer(f.kind, modules.replicate, axis=f.axis("dim", "ndim", 1), count=f.whole("nfeatures")),
    "JoinTable": lambda f: Layer(f.kind, modules.join, axis=f.axis("dimension")),
    "SplitTable": lambda f: Layer(f.kind, modules.split, axis=f.axis("dimension")),
    "SelectTable": lambda f: Layer(f.kind, modules.pick, index=f.signed("index") - (f.signed("index") > 0)),
    "NarrowTable": lambda f: Layer(f.kind, modules.pick, index=_table_slice(f)),
    "FlattenTable": lambda f: Layer(f.kind, modules.flatten_table),
}
