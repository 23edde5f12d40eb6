"""The `attention-backward` suite: the gradients of bf16 attention, against cuDNN's through PyTorch.

Each time covers all the kernels of the backward pass. The rates count five matmuls.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from ... import kernels
from .attention import ERROR_FACTOR, HIDDEN, TOKENS, AttentionCase, exact_attention
from .contest import Inputs, Score, compared, contest, normal, rotating
from .preparing import compile_ahead
from .report import Row, with_progress

MATMULS = 5 / 2  # For each matmul of the forward pass.
Gradients = Sequence[torch.Tensor]

CASES = [
    AttentionCase(TOKENS // length, HIDDEN // dim, HIDDEN // dim, length, length, dim, causal)
    for dim in (64, 128)
    for length in (1024, 4096, 16384)
    for causal in (False, True)
]
VARIANTS: dict[str, dict[str, Any]] = {"warploom": {}, "deterministic": {"deterministic": True}}
RATIOS = {"ratio": ("warploom", "cuDNN"), "deterministic ratio": ("deterministic", "cuDNN")}


def _inputs(case: AttentionCase) -> Inputs:
    """The arrays that `kernels.attention_backward` takes, then cuDNN's output with its autograd node."""
    q, k, v = case.inputs()
    theirs = case.cudnn(*(x.detach().requires_grad_() for x in (q, k, v)))
    return normal(*q.shape), q, k, v, *kernels.attention(q, k, v, case.causal, lse=True), theirs


def _cudnn(grad: torch.Tensor, *arrays: Any) -> Gradients:
    """Call the node itself. The autograd engine would leave the stream that the contest is capturing."""
    with torch.no_grad():
        return arrays[-1].grad_fn(grad)[:3]


def _ours(*arrays: torch.Tensor, **keywords: Any) -> Gradients:
    grad, q, k, v, out, lse, _ = arrays
    return kernels.attention_backward(grad, q, k, v, out, lse, **keywords)


def _as_good_as_cudnn(case: AttentionCase, inputs: Inputs) -> Callable[[Gradients], str | None]:
    """Check the last head against float64, and that the others are near cuDNN's."""
    grad, *leaves = (x[-1, -1].double().requires_grad_() for x in inputs[:4])
    exact = torch.autograd.grad(exact_attention(leaves[0], leaves[1], leaves[2], case.causal), leaves, grad)
    peers = _cudnn(*inputs)

    def check(gradients: Gradients) -> str | None:
        for name, ours, peer, wanted in zip(("dq", "dk", "dv"), gradients, peers, exact):
            error, allowed = (float((x[-1, -1] - wanted).abs().max()) for x in (ours, peer))
            if not error <= ERROR_FACTOR * allowed:
                return f"the error of {name} against float64 is {error:.3g}, and cuDNN's is {allowed:.3g}"
            distance = (ours.float() - peer).norm(dim=(2, 3)) / peer.float().norm(dim=(2, 3))
            if not distance.max() <= 2 * torch.finfo(peer.dtype).eps:
                return f"a head of {name} is far from cuDNN's"
        return None

    return check


def _scores(case: AttentionCase, quick: bool) -> dict[str, Score]:
    inputs, latest = rotating(partial(_inputs, case)), list[torch.Tensor]()
    calls = {name: {"causal": case.causal, **keywords} for name, keywords in VARIANTS.items()}
    compile_ahead([(kernels.attention_backward, inputs[0][:-1], keywords) for keywords in calls.values()])

    def contestant(function: Callable[..., Gradients], *arrays: torch.Tensor) -> torch.Tensor:
        latest[:] = function(*arrays)  # A contest knows of only one output.
        return latest[0]

    functions = {"cuDNN": _cudnn, **{name: partial(_ours, **keywords) for name, keywords in calls.items()}}
    check = _as_good_as_cudnn(case, inputs[0])
    contestants = {name: partial(contestant, function) for name, function in functions.items()}
    return contest(contestants, inputs, lambda _: check(latest), quick)


def rows(quick: bool) -> Iterator[Row]:
    for case in with_progress("attention-backward", CASES):
        yield compared(str(case), _scores(case, quick), MATMULS * case.teraflop, "TFLOP/s", RATIOS)
