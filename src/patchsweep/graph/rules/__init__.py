"""How each PyTorch function becomes graph nodes. Importing a module of rules registers them."""

from patchsweep.graph.rules import per_pixel, upsampling, windows  # noqa: F401
from patchsweep.graph.rules.registry import REASONS, RULES, Constant

__all__ = ["REASONS", "RULES", "Constant"]
