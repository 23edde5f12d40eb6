"""The `attention` suite: attention against cuDNN through PyTorch, and decoding against a copy."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ... import kernels
from .contest import Check, Inputs, compared, contest, normal, rotating
from .preparing import compile_ahead
from .report import Row, with_progress

TOKENS, HIDDEN = 16384, 2048
SIZES = [(128, 1024), (128, 4096), (128, 16384), (64, 4096), (256, 4096)]  # Head dimension, and sequence.
ERROR_FACTOR = 2  # The error against float64 may be this many times the peer's.


class AttentionCase(NamedTuple):
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    dimension: int
    causal: bool

    def __str__(self) -> str:
        kind = "decode " if self.queries == 1 else "causal " if self.causal else ""
        return f"{kind}dim {self.dimension}, {self.keys} keys"

    def inputs(self) -> Inputs:
        k, v = (normal(self.batch, self.key_heads, self.keys, self.dimension) for _ in range(2))
        return normal(self.batch, self.heads, self.queries, self.dimension), k, v

    def cudnn(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        grouped = self.heads != self.key_heads
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=self.causal, enable_gqa=grouped)

    @property
    def teraflop(self) -> float:
        full = 4 * self.batch * self.heads * self.queries * self.keys * self.dimension / 1e12
        return full / 2 if self.causal else full


CASES = [
    AttentionCase(
        TOKENS // length, HIDDEN // dimension, HIDDEN // dimension, length, length, dimension, causal
    )
    for dimension, length in SIZES
    for causal in (False, True)
]
DECODE = AttentionCase(batch=8, heads=32, key_heads=8, queries=1, keys=8192, dimension=128, causal=False)


PAGED = AttentionCase(batch=32, heads=32, key_heads=8, queries=1, keys=4096, dimension=128, causal=False)
PAGE_SIZE = 16
FP8_ERROR = 0.04  # The relative error that rounding the probabilities to 8 bits may cause.


def as_good_as_cudnn(case: AttentionCase, inputs: Inputs) -> Check:
    """Check two heads against float64, and all heads against cuDNN within the sum of the allowed errors."""
    q, k, v = inputs
    peer, group = case.cudnn(q, k, v), case.heads // case.key_heads
    exact = {
        (batch, head): exact_attention(
            q[batch, head], k[batch, head // group], v[batch, head // group], case.causal
        )
        for batch, head in [(0, 0), (case.batch - 1, case.heads - 1)]
    }

    def error(output: torch.Tensor) -> float:
        return float(torch.stack([(output[at] - wanted).abs().max() for at, wanted in exact.items()]).max())

    def check(output: torch.Tensor) -> str | None:
        if not error(output) <= ERROR_FACTOR * error(peer):
            return f"the error against float64 is {error(output):.3g}, and cuDNN's is {error(peer):.3g}"
        # Other heads may hold larger values than those two, and so round more coarsely.
        allowed = (ERROR_FACTOR + 1) * error(peer) + torch.finfo(peer.dtype).eps * peer.float().abs()
        wrong = int((~((output.float() - peer).abs() <= allowed)).sum())
        return f"{wrong} elements are far from cuDNN's" if wrong else None

    return check


def exact_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    scores = q.double() @ k.double().T * q.shape[1] ** -0.5
    if causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu(1), float("-inf"))
    return scores.softmax(-1) @ v.double()


def _paged_row(case: AttentionCase, quick: bool) -> Row:
    """The same keys and values in shuffled pages. cuDNN reads them from dense arrays."""
    q, k, v = case.inputs()
    table = torch.randperm(case.batch * case.keys // PAGE_SIZE, device=q.device)
    keys, values = [
        x.transpose(1, 2).reshape(len(table), PAGE_SIZE, case.key_heads, -1)[table.argsort()] for x in (k, v)
    ]
    pages, lengths = (
        table.view(case.batch, -1).int(),
        torch.full([case.batch], case.keys, device=q.device).int(),
    )
    contestants = {
        "cuDNN": case.cudnn,
        "warploom": lambda q, *_: kernels.paged_attention(q, keys, values, pages, lengths),
    }
    yardsticks = {"neg": lambda q, k, v: torch.neg(k)}
    scores = contest(contestants, [(q, k, v)], as_good_as_cudnn(case, (q, k, v)), quick, yardsticks)
    ratios = {"ratio": ("warploom", "cuDNN"), "neg ratio": ("warploom", "neg")}
    return compared(f"paged {case}", scores, 2 * k.nbytes / 1e12, "TB/s", ratios)


def _fp8_row(case: AttentionCase, quick: bool) -> Row:
    """Each set of inputs holds the same values in 8 and in 16 bits."""

    def make() -> Inputs:
        narrow = [x.to(torch.float8_e4m3fn) for x in case.inputs()]
        return *narrow, *(x.bfloat16() for x in narrow)

    def check(output: torch.Tensor) -> str | None:
        error = float((output - expected).norm() / expected.norm())
        return None if error <= FP8_ERROR else f"the relative error is {error:.3g}"

    inputs = rotating(make)
    expected = case.cudnn(*inputs[0][3:]).float()
    contestants = {
        "bf16": lambda *x: kernels.attention(x[3], x[4], x[5], case.causal),
        "warploom": lambda *x: kernels.attention(x[0], x[1], x[2], case.causal),
    }
    scores = contest(contestants, inputs, check, quick)
    return compared(f"fp8 {case}", scores, case.teraflop, "TFLOP/s", {"bf16 ratio": ("warploom", "bf16")})


def rows(quick: bool) -> Iterator[Row]:
    cases = [*CASES, DECODE]
    compile_ahead([(kernels.attention, case.inputs(), {"causal": case.causal}) for case in cases])
    for case in with_progress("attention", cases):
        inputs = rotating(case.inputs)
        contestants = {"cuDNN": case.cudnn, "warploom": partial(kernels.attention, causal=case.causal)}
        check, ratios = as_good_as_cudnn(case, inputs[0]), {"ratio": ("warploom", "cuDNN")}
        if case is not DECODE:
            yield compared(
                str(case), contest(contestants, inputs, check, quick), case.teraflop, "TFLOP/s", ratios
            )
            continue
        # Reading and writing the keys moves as many bytes as reading the keys and the values.
        scores = contest(contestants, inputs, check, quick, {"neg": lambda q, k, v: torch.neg(k)})
        ratios["neg ratio"] = ("warploom", "neg")
        yield compared(str(case), scores, 2 * inputs[0][1].nbytes / 1e12, "TB/s", ratios)
    yield _paged_row(PAGED, quick)
    yield from (_fp8_row(case, quick) for case in CASES if (case.dimension, case.keys) == (128, 4096))
