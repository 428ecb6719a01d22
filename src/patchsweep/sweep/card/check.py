"""Check a GPU's values against the CPU's before a plan runs, and tell a failure of the GPU from any other."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from patchsweep.errors import Error

_TOLERANCES = {"float32": 2e-4, "tf32": 1e-2, "bfloat16": 5e-2}  # of the largest value, for one layer


class GpuFailed(Error):
    """The GPU gave wrong values or none. A sweeper then goes on without it."""


@contextlib.contextmanager
def failures_of_the_gpu() -> Iterator[None]:
    """Around work on a GPU, which may fail with an error of any type."""
    try:
        yield
    except GpuFailed:
        raise
    except Exception as error:
        lines = str(error).splitlines() or [type(error).__name__]
        raise GpuFailed("it is out of memory" if "out of memory" in lines[0] else lines[0]) from error


def compare(layer: str, on_gpu: Tensor, on_cpu: Tensor, precision: str) -> None:
    """Raise GpuFailed unless a layer's two results agree."""
    largest = float(on_cpu.nan_to_num(0, 0, 0).abs().max())
    tolerance = _TOLERANCES[precision] * largest
    if on_gpu.shape != on_cpu.shape or not torch.allclose(on_gpu.float(), on_cpu, 0, tolerance, equal_nan=True):
        raise GpuFailed(f"its values for {layer} differ from the CPU's")
