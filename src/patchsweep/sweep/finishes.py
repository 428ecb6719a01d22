"""Per-pixel nodes as work that a kernel does on a tile before the tile leaves the cache."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from patchsweep.graph.operators import as_affine
from patchsweep.graph.table import Node, Window
from patchsweep.kernels.fused import Finish

_LARGEST_HEAD = 1 << 16  # weights of a 1x1 convolution that stay in the cache from tile to tile
_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

# PyTorch's activations as the kernels': a name, two parameters, and a scale and shift that come first.
_ACTIVATIONS: dict[str, Callable[..., tuple[Any, ...] | None]] = {
    **{name: lambda name=name: (name,) for name in ("tanh", "sigmoid", "silu", "mish", "softsign", "hardswish")},
    **{name: lambda name=name: (name,) for name in ("square", "sqrt")},
    "relu": lambda: ("clamp", (0, math.inf)),
    "relu6": lambda: ("clamp", (0, 6)),
    "hardtanh": lambda min_val, max_val: ("clamp", (min_val, max_val)),
    "hardsigmoid": lambda: ("clamp", (0, 1), 1 / 6, 0.5),
    "clamp": lambda min, max: ("clamp", (-math.inf if min is None else min, math.inf if max is None else max)),
    "leaky_relu": lambda negative_slope: ("leaky", (negative_slope, 0)),
    "rrelu": lambda lower, upper: ("leaky", ((lower + upper) / 2, 0)),
    "threshold": lambda threshold, value: ("threshold", (threshold, value)),
    "ones_like": lambda: ("constant", (1, 0)),
    "pow": lambda exponent: ("square",) if exponent == 2 else None,
    "detach": lambda: ("identity",),
    "neg": lambda: ("identity", (0, 0), -1),
    "abs": lambda: ("leaky", (-1, 0)),
    "elu": lambda alpha: ("elu", (alpha, 1)),
    "selu": lambda: ("elu", (_SELU_SCALE * _SELU_ALPHA, _SELU_SCALE)),
    "celu": lambda alpha: ("elu", (alpha, alpha), 1 / alpha) if alpha > 0 else None,
    "gelu": lambda approximate: ("gelu" if approximate == "none" else "tanh_gelu",),
    "softplus": lambda beta, threshold: ("softplus", (1 / beta, threshold), beta),
    "logsigmoid": lambda: ("softplus", (-1, math.inf), -1),
    "softmax": lambda: ("softmax", (1, 0)),
    "log_softmax": lambda: ("log_softmax", (1, 0)),
}


def as_finish(node: Node) -> Finish | None:
    """The node as per-pixel work that a kernel can do on a tile."""
    if affine := as_affine(node):
        return Finish(node.channels, scale=affine[0], shift=affine[1])
    if node.op == "prelu":
        return Finish(node.channels, activation="leaky", parameters=(node.tensors["weight"].numpy(), 0))
    if node.op in ("elementwise", "channelwise") and node.options["function"] in _ACTIVATIONS:
        found = _ACTIVATIONS[node.options["function"]](**node.options["arguments"])
        return Finish(node.channels, *found) if found else None
    is_head = node.op == "conv" and node.options["groups"] == 1 and node.window == Window.of((1,) * len(node.size))
    if is_head and node.tensors["weight"].numel() <= _LARGEST_HEAD:
        return Finish(node.channels, matrix=node.tensors["weight"].flatten(1).numpy(), shift=bias_of(node))
    return None


def never_decreases(finish: Finish) -> bool:
    rising = finish.activation in ("identity", "clamp", "tanh", "sigmoid") or (
        finish.activation in ("leaky", "elu") and np.all(np.greater(finish.parameters[0], 0))
    )
    return bool(rising and finish.matrix is None and np.all(np.greater(finish.scale, 0)))


def extend(finishes: list[Finish], finish: Finish) -> None:
    last = finishes[-1]
    if finish.matrix is None and last.activation == "identity":
        scale, shift = last.scale * finish.scale, last.shift * finish.scale + finish.shift
        finishes[-1] = replace(finish, matrix=last.matrix, scale=scale, shift=shift)
    elif (
        finish.matrix is not None
        or finish.activation != "identity"
        or np.any(finish.scale != 1)
        or np.any(finish.shift)
    ):
        finishes.append(finish)


def bias_of(node: Node) -> np.ndarray:
    return node.tensors.get("bias", torch.zeros(1)).numpy()
