"""The entry points: `wl.compile`, the tile language, the graph builder and the PyTorch backend."""
