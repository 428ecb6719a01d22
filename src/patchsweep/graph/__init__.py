"""A network as a small table of layers: capture, dense rewrite and storage."""
