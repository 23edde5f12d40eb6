"""The `ampere` suite: sm_80 code, which every later card runs too.

FlashAttention-2 uses the same instructions. On a later card cuBLAS uses better ones, and the ratio shows it.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ... import kernels
from .attention import CASES, as_good_as_cudnn
from .contest import close_to, compared, contest, normal, rotating
from .preparing import compile_ahead
from .report import Row, with_progress

SIZE = 4096
OPTIONS = {"arch": "sm_80"}


def _flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal)


def rows(quick: bool) -> Iterator[Row]:
    cases = [case for case in CASES if case.dimension == 128 and (case.keys == SIZE or not quick)]
    matrices = rotating(lambda: (normal(SIZE, SIZE), normal(SIZE, SIZE)))
    calls = [(kernels.attention, case.inputs(), {"causal": case.causal, **OPTIONS}) for case in cases]
    compile_ahead([(kernels.matmul, matrices[0], OPTIONS), *calls])

    (a, b), ratios = matrices[0], {"ratio": ("warploom", "peer")}
    contestants = {"peer": torch.matmul, "warploom": partial(kernels.matmul, **OPTIONS)}
    scores = contest(contestants, matrices, close_to(a.double() @ b.double()), quick)
    yield compared(f"bf16 {SIZE}x{SIZE}x{SIZE}", scores, 2 * SIZE**3 / 1e12, "TFLOP/s", ratios)
    for case in with_progress("ampere", cases):
        inputs, ours = rotating(case.inputs), partial(kernels.attention, causal=case.causal, **OPTIONS)
        contestants = {"peer": partial(_flash, causal=case.causal), "warploom": ours}
        scores = contest(contestants, inputs, as_good_as_cudnn(case, inputs[0]), quick)
        yield compared(str(case), scores, case.teraflop, "TFLOP/s", ratios)
