"""What the benchmarks share: engines that take turns, and ONNX Runtime."""

import io
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def take_turns(
    engines: dict[str, Callable[[], Any]], rounds: int, check: Callable[[str, Any], None], pause: float = 0.2
) -> dict[str, float]:
    """Each engine's median seconds, after a first round that warms up. `check` sees every result."""
    seconds: dict[str, list[float]] = {engine: [] for engine in engines}
    for _ in range(rounds + 1):
        for engine, run in engines.items():
            time.sleep(pause)  # the last engine's threads spin for a while
            began = time.perf_counter()
            result = run()
            seconds[engine].append(time.perf_counter() - began)
            check(engine, result)
            del result
    return {engine: statistics.median(times[1:]) for engine, times in seconds.items()}


def onnx_engine(net: nn.Module, images: torch.Tensor) -> Callable[[], Any]:
    import onnxruntime

    model = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (images,), model, input_names=["image"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.getvalue(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"image": images.numpy()})[0][0]
