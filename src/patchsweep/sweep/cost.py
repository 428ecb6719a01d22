"""What a sweep costs besides its kernels' work, in cycles of one core."""

import math

from patchsweep.graph.table import Node
from patchsweep.kernels.cost import L3

BATCHING = 1.45  # small maps run this much slower than the counts for large ones say
PATCH_CUTTING = 3000  # and sorting, besides the copy
STREAMING = 0.25  # cycles for each byte of weights that come from memory to serve only a few pixels


def moving_cycles(pixels: int, results: int, map_bytes: int, arena_bytes: int, threads: int, team: int) -> float:
    """What a tile costs besides its kernels' work, from the values that it reads, gives and stores."""
    serial = 300_000 + 3 * pixels
    # Maps that outgrow the cache go through memory. Smaller ones, if threads share them, go from core to core.
    per_byte = 0.12 * min(arena_bytes / L3, 1) if team == 1 else 0.12 if arena_bytes > 2 * L3 else 0.3
    return threads * serial + 2 * results + per_byte * map_bytes


def torch_cycles(node: Node) -> float:
    """For one pixel of a step that is no fused layer."""
    if node.op in ("statistics", "sum_pool") and "whole" in node.options:
        return node.channels * math.prod(node.window.kernel) / 4
    work = node.tensors["weight"].numel() / 8 if node.op == "conv" else node.channels * math.prod(node.window.kernel)
    return work + 8 * node.channels


def set_up_cycles(steps: int, threads: int) -> float:
    """Python's work to aim the steps at a tile of a new shape or place, while the other threads wait."""
    return threads * (1_000_000 + 500_000 * steps)
