"""The `launch` suite's kernel in Triton, which reads its source from a module."""

# Triton gives annotations a meaning of its own.
# ruff: noqa: ANN001, ANN201
import triton  # pyright: ignore[reportMissingImports]
import triton.language as tl  # pyright: ignore[reportMissingImports]


@triton.jit
def saxpy(alpha, x, y, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    tl.store(out + at, alpha * tl.load(x + at, inside) + tl.load(y + at, inside), inside)
