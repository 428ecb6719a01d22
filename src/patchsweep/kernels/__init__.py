"""Numba loops: convolution, pooling and batch assembly. No validation and no files."""
