"""The kernel library, which is written in the tile language and imported as `warploom.kernels`.

Each function returns a new array from the same array library as its arguments. `function.compile(...)` takes
the same arguments, and an optional `arch`. It returns a program that takes only the array arguments and gives
the same results.
"""

from . import gradients  # noqa: F401 (it makes the functions differentiable)
from .attention import attention, paged_attention
from .attention_backward import attention_backward
from .convolution import conv2d
from .dense_matmul import matmul
from .elementwise import add, saxpy, transpose
from .grouped import grouped_matmul
from .microscaled import lay_out_scales, quantize_blocks
from .quantized import quantize, quantized_matmul
from .rows import cross_entropy, layer_norm, rms_norm, softmax
from .scaled import scaled_matmul
from .sparse import compress, prune, sparse_matmul

__all__ = [
    "add",
    "attention",
    "attention_backward",
    "compress",
    "conv2d",
    "cross_entropy",
    "grouped_matmul",
    "lay_out_scales",
    "layer_norm",
    "matmul",
    "paged_attention",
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
