"""The `random` suite: seeded shapes that the cost model was not fitted on, against cuBLAS."""

from collections.abc import Iterator
from random import Random

from .report import Row
from .shapes import against_cublas

SEED, COUNT = 7, 30
STEP, MOST = 8, 16384


def shapes() -> list[tuple[int, ...]]:
    """Draw half of the extents uniformly, which makes them large, and the other half log-uniformly."""
    draw, steps = Random(SEED).random, MOST // STEP
    even = [tuple(STEP * (1 + int(draw() * steps)) for _ in range(3)) for _ in range(COUNT // 2)]
    return even + [tuple(STEP * round(steps ** draw()) for _ in range(3)) for _ in range(COUNT // 2)]


def rows(quick: bool) -> Iterator[Row]:
    return against_cublas("random", shapes(), quick, with_library=not quick)
