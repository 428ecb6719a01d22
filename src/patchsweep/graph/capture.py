"""Capture a network as a graph by running it on an example and watching the PyTorch functions that it calls.

Any `forward` will do, loops and branches on shapes included.
"""

import contextlib
import functools
import gc
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from patchsweep import forks
from patchsweep.errors import ArgumentError, LayerError
from patchsweep.geometry import Shape, minus, per_axis, show_shape
from patchsweep.graph.builder import BATCH, Traced, Unshareable
from patchsweep.graph.operators import evaluate
from patchsweep.graph.sources import bind, tensors_in
from patchsweep.graph.table import MOST_VALUES, Graph
from patchsweep.graph.tracer import ImageTracer, Tracer

# A capture hooks the network's modules, and may import parts of PyTorch. So one runs at a time, and forks wait.
_capturing = threading.RLock()
forks.wait_for(_capturing)


class DoesNotRun(LayerError):
    """The network itself fails on the example. `past_input` tells that a convolution had accepted it."""

    def __init__(self, message: str, past_input: bool = True) -> None:
        super().__init__(message)
        self.past_input = past_input


@contextlib.contextmanager
def _in_eval_mode(net: nn.Module) -> Iterator[None]:
    with _capturing, contextlib.ExitStack() as undo:
        for module in net.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        yield


@contextlib.contextmanager
def _watched(net: nn.Module, tracer: Tracer) -> Iterator[None]:
    """Tell the tracer which module is running, then leave the network as it was."""
    with contextlib.ExitStack() as undo:
        for path, module in net.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise LayerError(
                    f"{path or 'the network'} is TorchScript, which hides its layers; pass the original module"
                )
            undo.enter_context(module.register_forward_pre_hook(functools.partial(tracer.enter, path)))
            undo.enter_context(module.register_forward_hook(tracer.leave))
        yield


def _run(net: nn.Module, tracer: Tracer, example: Tensor, inputs: str) -> Tensor:
    try:
        with _watched(net, tracer), tracer:
            output = net(example)
    except LayerError:
        raise
    except Exception as error:  # the user's own code may raise anything
        given = f"{example.shape[1]}-channel {inputs} of {show_shape(example.shape[2:])}"
        past_input = any(node.op == "conv" for node in tracer.builder.nodes)
        raise DoesNotRun(f"{tracer.place()} does not run on {given}: {error}", past_input) from None
    if len(outputs := tensors_in(output)) != 1:  # torchvision wraps its one map in a dict
        raise DoesNotRun(
            f"{tracer.place()} returns a {type(output).__name__} of {len(outputs)} tensors, but one is needed"
        )
    return outputs[0]


def _finish(tracer: Tracer, output: Tensor, as_output: Callable[[Traced], Traced]) -> Graph:
    builder, value = tracer.builder, tracer.result(output)
    builder.layer = "the output"
    try:
        last = builder.as_map(as_output(value))
    except Unshareable as reason:
        raise LayerError(tracer.refusal("", reason)) from None
    return Graph(tuple(builder.nodes), builder.nodes[0].size).ending_at(last)


def input_like(net: nn.Module) -> Tensor:
    """A tensor with the type and device that the network's input must have."""
    return next((p for p in itertools.chain(net.parameters(), net.buffers()) if p.is_floating_point()), torch.empty(0))


def _example_patches(net: nn.Module, channels: int, patch: Shape) -> Tensor:
    if channels * math.prod(patch) > MOST_VALUES:
        raise ArgumentError(f"a patch of {show_shape((channels, *patch))} is past the limit of {MOST_VALUES:,} values")
    return torch.rand(BATCH, channels, *patch, generator=torch.Generator().manual_seed(0)).to(input_like(net))


def _trace(net: nn.Module, patches: Tensor, verb: str, follows_members: bool, gradients: bool) -> tuple[Tracer, Tensor]:
    with torch.set_grad_enabled(gradients):
        example = patches.detach().requires_grad_(gradients).clone()
        tracer = Tracer(net, example, verb, follows_members)
        return tracer, _run(net, tracer, example, "patches")


@torch.inference_mode(False)  # which would hide the changes in place
@torch.no_grad()
def capture(
    net: nn.Module, channels: int, patch: Shape, verb: str = "shared", *, follows_members: bool = True,
    gradients: bool = False,
) -> Graph:  # fmt: skip
    """The graph of `net` in eval mode on (N, channels, *patch). A refusal says that a layer can't be `verb`.

    Its tensors are Sources in `net` if it `follows_members`, and otherwise what `net` holds and computes now.
    With `gradients` it has the network's gradients too, or is refused.
    """
    patches = _example_patches(net, channels, patch)
    with _in_eval_mode(net):
        tracer, expected = _trace(net, patches, verb, follows_members, gradients)
    graph = _finish(tracer, expected, Traced.flattened)
    if tracer.unlike_forward:
        raise LayerError(tracer.unlike_forward)
    if not nearly_equal(evaluate(bind(graph, net), patches), expected):
        raise LayerError(tracer.refusal("", "is random, or changes a constant in place through a view"))
    return graph


def capture_call(
    net: nn.Module, channels: int, patch: Shape, follows_members: bool, gradients: bool
) -> tuple[Graph, str]:
    """The graph of one call of `net` in its present mode, and the reason if the graph can't do all that the call does.

    The call's changes to the network's buffers stand only if the graph can take its place.
    """
    with _capturing, torch.inference_mode(False), contextlib.ExitStack() as undo:
        for module in net.modules():
            for name, buffer in module.named_buffers(recurse=False):
                undo.callback(_restore, module, name, buffer, buffer.detach().clone())
        tracer, output = _trace(net, _example_patches(net, channels, patch), "shared", follows_members, gradients)
        graph = _finish(tracer, output, Traced.flattened)
        del output
        if tracer.contents and not tracer.unlike_forward:
            gc.collect()  # what only a cycle holds is not kept
        keeps = tracer.refusal("", "keeps a value from inside its patches, by a hook, an attribute or a buffer")
        reason = tracer.unlike_forward or keeps * bool(tracer.contents)
        if not reason:
            undo.pop_all()
    return graph, reason


def _restore(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    setattr(module, name, buffer)
    if not buffer.equal(values):
        buffer.data.copy_(values)


def nearly_equal(actual: Tensor, expected: Tensor) -> bool:
    actual, expected = actual.flatten().nan_to_num(), expected.flatten().nan_to_num()
    return bool((actual - expected).abs().max() <= torch.finfo(expected.dtype).eps ** 0.5 * expected.abs().max())


@torch.inference_mode(False)  # which would hide the changes in place
@torch.no_grad()
def capture_image(net: nn.Module, channels: int, size: Shape, *, follows_members: bool = True) -> Graph:
    """The graph of an image-to-image network for images of exactly this size, on which its padding may depend."""
    example = torch.empty(BATCH, channels, *size, dtype=input_like(net).dtype, device="meta")
    tracer = ImageTracer(net, example, "tiled", follows_members)
    with _in_eval_mode(net):
        output = _run(net, tracer, example, "images")
    if output.ndim - len(size) not in (1, 2) or (output.ndim == 2 and len(size) > 1):
        shape = show_shape(output.shape[1:])
        raise ArgumentError(f"{tracer.place()} returns {shape} values and not a map; a patch network needs its patch")
    lacks_channels = output.ndim < example.ndim
    return _finish(tracer, output, lambda x: x.rearranged(x.positions().unsqueeze(1)) if lacks_channels else x)


def first_convolution(net: nn.Module) -> nn.Conv1d | nn.Conv2d | nn.Conv3d | None:
    if not isinstance(net, nn.Module):
        raise ArgumentError(f"net must be a torch.nn.Module, not a {type(net).__name__}")
    return next((module for module in net.modules() if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)), None)


def if_obvious(net: nn.Module, patch: Any, make: Callable[[int, Shape], Any]) -> Any:
    """`make(channels, patch)` for the channels and rank of the first convolution, or None if they don't suit `net`."""
    first = first_convolution(net)
    if first is None or not first.in_channels:
        return None
    size = per_axis("patch", patch, len(first.kernel_size))
    try:
        return make(first.in_channels, size)
    except DoesNotRun as failure:
        if failure.past_input or min(minus(size, first.kernel_size)) < 0:
            raise
        return None
