"""Sweep on a CUDA card, with PyTorch's own operators."""
