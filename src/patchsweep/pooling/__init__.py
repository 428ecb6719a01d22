"""Max pooling for PyTorch, on the kernels."""
