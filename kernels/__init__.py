"""The shipped kernels, written in the tile language.

Each function returns a new array of the caller's kind. `function.compile(same arguments, arch=...)` gives a
program that takes the array arguments and returns the same.
"""

from .attention import attention
from .elementwise import add, saxpy, transpose
from .products import matmul
from .rows import cross_entropy, layer_norm, rms_norm, softmax
from .scaled import scaled_matmul
from .sparse import compress, prune, sparse_matmul

__all__ = [
    "add",
    "attention",
    "compress",
    "cross_entropy",
    "layer_norm",
    "matmul",
    "prune",
    "rms_norm",
    "saxpy",
    "scaled_matmul",
    "softmax",
    "sparse_matmul",
    "transpose",
]
