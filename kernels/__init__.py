"""The shipped kernels, written in the tile language.

Each function returns a new array of the caller's kind. `function.compile(same arguments, arch=...)` gives a
program that takes the array arguments and returns the same.
"""

from .attention import attention
from .convolution import conv2d
from .elementwise import add, saxpy, transpose
from .grouped import grouped_matmul
from .microscaled import lay_out_scales, quantize_blocks
from .products import matmul
from .quantized import quantize, quantized_matmul
from .rows import cross_entropy, layer_norm, rms_norm, softmax
from .scaled import scaled_matmul
from .sparse import compress, prune, sparse_matmul

__all__ = [
    "add",
    "attention",
    "compress",
    "conv2d",
    "cross_entropy",
    "grouped_matmul",
    "lay_out_scales",
    "layer_norm",
    "matmul",
    "prune",
    "quantize",
    "quantize_blocks",
    "quantized_matmul",
    "rms_norm",
    "saxpy",
    "scaled_matmul",
    "softmax",
    "sparse_matmul",
    "transpose",
]
