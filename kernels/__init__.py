"""The shipped kernels, written with the public API only."""
