"""The `attention-tiles` suite: other tiles and stages for attention's backward pass, against the default."""

from collections.abc import Iterator
from typing import Any

from .attention_backward import MATMULS, cases, race
from .contest import compared
from .report import Row, with_progress

# For each head dimension, keywords of `kernels.attention_backward`.
CHOICES: dict[int, list[dict[str, Any]]] = {
    64: [{"tile": (64, 128)}, {"tile": (64, 192), "deterministic": True}, {"cluster": 2}],
    128: [{"stages": 2}, {"tile": (64, 64)}, {"cluster": 2}],
}


def rows(quick: bool) -> Iterator[Row]:
    ratios = {"ratio": ("warploom", "cuDNN"), "default ratio": ("warploom", "default")}
    for case in with_progress("attention-tiles", cases((1024, 8192))):
        choices = {", ".join(f"{x}={y}" for x, y in each.items()): each for each in CHOICES[case.dimension]}
        scores = race(case, {"default": {}, **choices}, quick)
        for name in choices:
            three = {"cuDNN": scores["cuDNN"], "default": scores["default"], "warploom": scores[name]}
            yield compared(f"{case}, {name}", three, MATMULS * case.teraflop, "TFLOP/s", ratios)
