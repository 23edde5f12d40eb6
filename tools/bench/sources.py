"""The graphs that the suites compile."""

from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...frontend.graph_builder import TensorSpec, trace

WIDTH, HIDDEN, HEADS, KEY_HEADS, HEAD = 4096, 14336, 32, 8, 128  # Those of Llama 3 8B.


def gemm(m: int | None, n: int | None, k: int | None, layout: str = "kn") -> str:
    """Return a bf16 matmul that accumulates in f32.

    An extent of None is dynamic. `layout` gives B as [K,N] (`kn`) or [N,K] (`nk`).
    """
    extents = {axis: "?" if extent is None else str(extent) for axis, extent in zip("mnk", (m, n, k))}

    def tensor(axes: str, element: str) -> str:
        return f"tensor<{'x'.join(extents[axis] for axis in axes)}x{element}>"

    a, b, sums, c = tensor("mk", "bf16"), tensor(layout, "bf16"), tensor("mn", "f32"), tensor("mn", "bf16")
    sizes = ", ".join(f"%{axis}" for axis in "mn" if extents[axis] == "?")
    return f"""
func.func @matmul(%a: {a}, %b: {b}) -> {c} {{
  %rows = arith.constant 0 : index
  %columns = arith.constant {layout.index("n")} : index
  %m = tensor.dim %a, %rows : {a}
  %n = tensor.dim %b, %columns : {b}
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty({sizes}) : {sums}
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : {sums}) -> {sums}
  %sums = linalg.generic {{
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> ({", ".join(layout)})>,
                       affine_map<(m, n, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction"]}}
      ins(%a, %b : {a}, {b}) outs(%zeros : {sums}) {{
  ^body(%x: bf16, %y: bf16, %sum: f32):
    %left = arith.extf %x : bf16 to f32
    %right = arith.extf %y : bf16 to f32
    %product = arith.mulf %left, %right : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  }} -> {sums}
  %out = tensor.empty({sizes}) : {c}
  %c = linalg.generic {{
      indexing_maps = [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (m, n)>],
      iterator_types = ["parallel", "parallel"]}}
      ins(%sums : {sums}) outs(%out : {c}) {{
  ^body(%sum: f32, %unused: bf16):
    %rounded = arith.truncf %sum : f32 to bf16
    linalg.yield %rounded : bf16
  }} -> {c}
  func.return %c : {c}
}}
"""


def _rms_norm(x: Any, weight: Any) -> Any:
    wide = x.astype(np.float32)
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * weight


def _rotated(x: Any, cos: Any, sin: Any) -> Any:
    return x * cos + np.concatenate([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], axis=-1) * sin


def _decoder_layer(x: Any, cos: Any, sin: Any, *weights: Any) -> Any:
    first_norm, second_norm, *projections, output, gate, up, down = weights
    normed = _rms_norm(x, first_norm)
    q, k, v = ((normed @ w.T).reshape(len(x), KEY_HEADS, -1, HEAD).transpose(1, 2, 0, 3) for w in projections)
    scores = np.matmul(_rotated(q, cos, sin), _rotated(k, cos, sin).mT, dtype=np.float32) * HEAD**-0.5
    scores = np.where(np.tril(np.ones_like(scores, dtype=bool)), scores, -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    mixed = (powers / powers.sum(-1, keepdims=True)).astype(x.dtype) @ v
    x = x + mixed.transpose(2, 0, 1, 3).reshape(x.shape) @ output.T
    normed = _rms_norm(x, second_norm)
    gated = normed @ gate.T
    return x + (gated / (1 + np.exp(-gated)) * (normed @ up.T)) @ down.T


def llama(layers: int, tokens: int = 4096) -> ModuleOp:
    """Decoder layers of Llama 3 8B in bf16, each with weights of its own."""
    keys = KEY_HEADS * HEAD
    matrices = [(rows, WIDTH) for rows in (WIDTH, keys, keys, WIDTH, HIDDEN, HIDDEN)]
    shapes = [(WIDTH,), (WIDTH,), *matrices, (WIDTH, HIDDEN)]

    def model(x: Any, cos: Any, sin: Any, *weights: Any) -> Any:
        for first in range(0, len(weights), len(shapes)):
            x = _decoder_layer(x, cos, sin, *weights[first : first + len(shapes)])
        return x

    inputs = [(tokens, WIDTH), (tokens, HEAD), (tokens, HEAD), *shapes * layers]
    return trace(model, *(TensorSpec(shape, "bfloat16") for shape in inputs))


def recurrent(steps: int) -> ModuleOp:
    """An unrolled recurrent network, in which each step reads its own slice of the input."""

    def model(xs: Any, state: Any, weight: Any) -> Any:
        for step in range(steps):
            state = np.tanh(xs[step] + state @ weight)
        return state

    return trace(model, *(TensorSpec(x, "bfloat16") for x in [(steps, 64, 256), (64, 256), (256, 256)]))
