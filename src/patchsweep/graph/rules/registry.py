"""The table of rules, and what all rules build on.

A rule takes the builder, the shape of the function's result and the function's own arguments, in which tensors that
depend on the input are Traced and all others are Constant. Its signature mirrors the function's.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from patchsweep.geometry import Shape
from patchsweep.graph.builder import BATCH, Builder, Traced, Unshareable


@dataclass(frozen=True)
class Constant:
    source: Any
    shape: Shape


Rule = Callable[..., Traced]
RULES: dict[str, Rule] = {}
OWN_STATISTICS = "normalises each input by that input's own statistics"
REASONS = dict.fromkeys(
    ("multi_head_attention_forward", "scaled_dot_product_attention"), "attends across its whole input"
)


def rule(*names: str, with_name: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update({name: functools.partial(function, name) if with_name else function for name in names})
        return function

    return register


def ranks(*patterns: str) -> list[str]:
    return [pattern.format(rank) for pattern in patterns for rank in (1, 2, 3)]


def source_of(constant: Any) -> Any:
    if isinstance(constant, Traced):
        raise Unshareable("computes its weights from its input")
    return None if constant is None else constant.source


def per_pixel(builder: Builder, op: str, x: Traced, axis: int = 1, **fields: Any) -> Traced:
    """An operation on each pixel's channels, which lie along `axis` of `x`."""
    if len(x.shape) < 2:
        raise Unshareable("mixes the patches of a batch")
    moved = x.moved(axis, 1)
    try:
        node = builder.add(op, builder.as_map(moved), **fields)
    except Unshareable:
        if moved is x:
            raise
        raise Unshareable("works along an axis other than the channels") from None
    return builder.traced(node, (BATCH, builder.nodes[node].channels, *moved.shape[2:])).moved(1, axis)


def per_element(builder: Builder, op: str, x: Traced, **fields: Any) -> Traced:
    """An operation on each value alone, which therefore commutes with any view."""
    return replace(x, node=builder.add(op, x.node, **fields))
