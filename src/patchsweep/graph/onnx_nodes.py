"""A dense or growing graph as ONNX nodes, for inputs of any size."""

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from patchsweep.errors import extra
from patchsweep.geometry import Region, Shape, minus, plus, times
from patchsweep.graph.table import PLACED, Graph, Node

OPSET = 20
_END = 1 << 62
_PADDING = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Writer:
    """Collects nodes. Values are their names; anything else becomes a constant, of float32 or int64."""

    def __init__(self) -> None:
        self.onnx = extra("onnx", "export")
        self.nodes: list[Any] = []
        self.constants: dict[Any, tuple[str, np.ndarray]] = {}

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64, "C", copy=False)
        key = array.shape, array.dtype, hashlib.sha256(array.data).digest()  # scales share their weights
        return self.constants.setdefault(key, (f"constant{len(self.constants)}", array))[0]

    def add_constants(self, graph: Any) -> None:
        """In place, since ONNX's helpers copy all that they are given."""
        for name, array in self.constants.values():
            kind = self.onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.initializer.add(name=name, data_type=kind, dims=array.shape, raw_data=array.tobytes())

    def __call__(self, op: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        name = name or f"{op}{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(op, [*map(self._name, inputs)], [name], name, **attributes))
        return name

    def size(self, x: str) -> str:
        return self("Shape", x, start=2)

    def cut(self, x: str, before: Sequence[int], after: Sequence[int], stride: Shape = ()) -> str:
        """Without so many pixels at each end."""
        if not any((*before, *after)) and max(stride, default=1) == 1:
            return x
        ends = [-count or _END for count in after]
        return self("Slice", x, before, ends, range(2, 2 + len(before)), stride or [1] * len(before))


def per_channel(values: Any, rank: int) -> np.ndarray:
    return np.asarray(values, np.float32).reshape(-1, *[1] * rank)


def _softplus(op: Writer, x: str, beta: float, threshold: float) -> str:
    return op(
        "Where", op("Greater", scaled := op("Mul", x, beta), threshold), x, op("Div", op("Softplus", scaled), beta)
    )


def _normalize(op: Writer, x: str, p: float, eps: float) -> str:
    if p == math.inf:
        return op("Div", x, op("Max", op("ReduceMax", op("Abs", x), [1]), eps))
    return op("Div", x, op("Max", op("Pow", op("ReduceSum", op("Pow", op("Abs", x), p), [1]), 1 / p), eps))


def _layer_norm(op: Writer, x: str, eps: float) -> str:
    x = op("Sub", x, op("ReduceMean", x, [1]))
    return op("Div", x, op("Sqrt", op("Add", op("ReduceMean", op("Mul", x, x), [1]), eps)))


def _local_response_norm(op: Writer, x: str, size: float, alpha: float, beta: float, k: float) -> str:
    """Runtimes take ONNX's own only in 2D and with an odd size."""
    count = int(size)
    squares = op("Pad", op("Mul", x, x), [count // 2, (count - 1) // 2], 0.0, [1])
    total = op("Sum", *(op("Slice", squares, [n], [n + 1 - count or _END], [1]) for n in range(count)))
    return op("Div", x, op("Pow", op("Add", op("Mul", total, alpha / size), k), beta))


def _same(name: str, **attributes: Any) -> Callable[..., str]:
    return lambda op, x, **own: op(name, x, **attributes, **own)


_ALIKE = "Relu Mish Selu HardSwish Tanh Sigmoid Softsign Abs Neg Exp Log Sqrt Sin Cos Erf Elu Celu Gelu"
FUNCTIONS: dict[str, Callable[..., str]] = {
    **{name.lower(): _same(name) for name in _ALIKE.split()},
    "detach": _same("Identity"),
    "hardsigmoid": _same("HardSigmoid", alpha=1 / 6),
    "softmax": _same("Softmax", axis=1),
    "log_softmax": _same("LogSoftmax", axis=1),
    "softmin": lambda op, x: op("Softmax", op("Neg", x), axis=1),
    "relu6": lambda op, x: op("Clip", x, 0.0, 6.0),
    "hardtanh": lambda op, x, min_val, max_val: op("Clip", x, min_val, max_val),
    "clamp": lambda op, x, min, max: op("Clip", x, *("" if bound is None else bound for bound in (min, max))),
    "silu": lambda op, x: op("Mul", x, op("Sigmoid", x)),
    "logsigmoid": lambda op, x: op("Neg", op("Softplus", op("Neg", x))),
    "tanhshrink": lambda op, x: op("Sub", x, op("Tanh", x)),
    "ones_like": lambda op, x: op("Expand", 1.0, op("Shape", x)),
    "log1p": lambda op, x: op("Log", op("Add", x, 1.0)),
    "rsqrt": lambda op, x: op("Reciprocal", op("Sqrt", x)),
    "square": lambda op, x: op("Mul", x, x),
    "pow": lambda op, x, exponent: op("Pow", x, exponent),
    "leaky_relu": lambda op, x, negative_slope: op("LeakyRelu", x, alpha=negative_slope),
    "rrelu": lambda op, x, lower, upper: op("LeakyRelu", x, alpha=(lower + upper) / 2),
    "hardshrink": _same("Shrink"),
    "softshrink": lambda op, x, lambd: op("Shrink", x, lambd=lambd, bias=lambd),
    "threshold": lambda op, x, threshold, value: op("Where", op("LessOrEqual", x, threshold), value, x),
    "softplus": _softplus,
    "normalize": _normalize,
    "layer_norm": _layer_norm,
    "local_response_norm": _local_response_norm,
}
_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "maximum": "Max", "minimum": "Min"}


def _unfold(op: Writer, node: Node, x: str) -> str:
    window = node.window
    corners = [times(cell, window.dilation) for cell in itertools.product(*map(range, window.kernel))]
    cells = op("Concat", *(op.cut(x, each, minus(corners[-1], each), window.stride) for each in corners), axis=1)
    return op("Gather", cells, np.arange(node.channels).reshape(len(corners), -1).T.ravel(), axis=1)


def _resize(op: Writer, node: Node, x: str, before: Shape) -> str:
    mode = node.options["mode"]
    size = op("Concat", op("Shape", x, end=2), op("Div", op("Mul", op.size(x), node.size), before), axis=0)
    places = (
        "align_corners" if node.options.get("align_corners") else "asymmetric" if mode == "nearest" else "half_pixel"
    )
    kind = next(kind for kind in ("nearest", "linear", "cubic") if kind in mode)
    rounding = "floor" if mode == "nearest" else "round_prefer_ceil"
    return op("Resize", x, "", "", size, mode=kind, coordinate_transformation_mode=places, nearest_mode=rounding)


def _written(op: Writer, node: Node, inputs: list[Any], before: Shape) -> str:
    x, window, options, rank = inputs[0], node.window, node.options, len(node.size)
    tensors = {role: tensor.numpy() for role, tensor in node.tensors.items()}
    sliding: dict[str, Any] = {"kernel_shape": window.kernel, "strides": window.stride, "dilations": window.dilation}
    match node.op:
        case "conv":
            return op("Conv", x, tensors["weight"], tensors.get("bias", ""), group=options["groups"], **sliding)
        case "max_pool":
            return op("MaxPool", x, **sliding)
        case "sum_pool":
            return op("Mul", op("AveragePool", x, **sliding), float(options["scale"] * math.prod(window.kernel)))
        case "batch_norm":
            affine = tensors.get("weight", np.ones(node.channels)), tensors.get("bias", np.zeros(node.channels))
            return op("BatchNormalization", x, *affine, tensors["mean"], tensors["variance"], epsilon=options["eps"])
        case "elementwise" | "channelwise":
            given = {k: float(v) if isinstance(v, int) else v for k, v in options["arguments"].items()}
            return FUNCTIONS[options["function"]](op, x, **given)
        case "arithmetic":
            operands = [x, per_channel(tensors["constant"], rank)] if "constant" in tensors else inputs
            return op(_ARITHMETIC[options["function"]], *operands[:: -1 if options["reversed"] else 1])
        case "prelu":
            return op("PRelu", x, per_channel(tensors["weight"], rank))
        case "concat":
            return op("Concat", *inputs, axis=1)
        case "select":
            return op("Gather", x, options["channels"], axis=1)
        case "crop" | "dropout":
            return op.cut(x, (0,) * rank, (0,) * rank, window.stride)
        case "pad":
            sides = (0, 0, *window.padding, 0, 0, *minus(node.size, plus(window.padding, before)))
            return op("Pad", x, sides, float(options["value"] or 0), mode=_PADDING[options["mode"]])
        case "resize":
            return _resize(op, node, x, before)
    assert node.op == "unfold"  # the others neither share their work nor follow an image's size
    return _unfold(op, node, x)


def write_graph(op: Writer, graph: Graph, x: str) -> str:
    """What a node leaves unread of its input is the same at any size."""
    values = [x]

    def read(node: Node, source: int) -> str:
        size = graph.nodes[source].size
        needed = Region.of(size) if node.op in PLACED else node.window.reads(node.size)
        return op.cut(values[source], needed.start, minus(size, needed.stop))

    for node in graph.nodes[1:]:
        inputs = [*map(functools.partial(read, node), node.inputs)]
        values.append(_written(op, node, inputs, graph.nodes[node.inputs[0]].size))
    return values[-1]
