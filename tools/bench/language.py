"""The `language` suite: the kernels of `plain_kernels`, untuned, against the better of Triton and PyTorch.

A case makes its tensors on PyTorch's default device. With `small`, they suit the CPU interpreter.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import plain_kernels as kernels
from .contest import Check, Contestant, Inputs, compared, contest
from .report import Row, with_progress

DROPPED = 0.1
RATE, DECAY = 0.01, 0.1


class Case(NamedTuple):
    inputs: Inputs
    check: Check
    settings: tuple[Any, ...] = ()
    """The kernel's further arguments."""
    peers: Mapping[str, Contestant] = MappingProxyType({})
    """PyTorch's. Triton's peer is the function of `plain_peers` with the kernel's name, if there is one."""


def _normal(*shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).bfloat16()


def _near(expected: Tensor, tolerance: float) -> Check:
    """Compare the first rows, which are all that `expected` needs to have."""

    def check(output: Tensor) -> str | None:
        error = (output[: len(expected)].double() - expected).norm() / expected.double().norm()
        return None if error <= tolerance else f"the relative error is {error:.2g}"

    return check


def paged_decoding(small: bool) -> Case:
    batch, heads, pages = (2, 1, 6) if small else (64, 8, 256)
    q, keys, values = _normal(batch, 4 * heads, 128), *(_normal(batch * pages, 16, heads, 128) for _ in "kv")
    table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
    lengths, expected = torch.randint(8 * pages, 16 * pages, (batch,), dtype=torch.int32), []
    for queries, own, length in zip(q, table, lengths.tolist()):
        k, v = (x[own].flatten(0, 1)[:length].transpose(0, 1).float() for x in (keys, values))
        expected.append(functional.scaled_dot_product_attention(queries.view(heads, 4, -1).float(), k, v))
    return Case((q, keys, values, table, lengths), _near(torch.stack(expected).flatten(1, 2), 5e-3))


def expert_matmul(small: bool) -> Case:
    tokens, count, k, n = (60, 2, 128, 256) if small else (8192, 8, 4096, 3584)
    x, weights, chosen = _normal(tokens, k), _normal(count, n, k), torch.rand(tokens, count).topk(2).indices
    groups = [(chosen == expert).any(1).nonzero()[:, 0] for expert in range(count)]
    groups = [functional.pad(rows, (0, -len(rows) % 128), value=-1) for rows in groups]
    experts = torch.tensor([e for e, rows in enumerate(groups) for _ in range(len(rows) // 128)])
    expected = [(x[rows] * (rows[:, None] >= 0)).float() @ w.T.float() for rows, w in zip(groups, weights)]
    return Case((x, weights, torch.cat(groups).int(), experts.int()), _near(torch.cat(expected), 3e-3))


def _recurrence(*shape: int) -> Case:
    a, b = 1 - torch.rand(shape) / 5, torch.randn(shape)
    expected = b.double()
    for t in range(1, shape[1]):
        expected[:, t] += a[:, t] * expected[:, t - 1]
    return Case((a, b), _near(expected, 1e-6))


def recurrence_by_scan(small: bool) -> Case:
    return _recurrence(1 if small else 8192, 4096)


def recurrence_by_steps(small: bool) -> Case:
    return _recurrence(1, 20, 128) if small else _recurrence(8, 1024, 4096)


def histogram(small: bool) -> Case:
    x = torch.randint(256, (2**14 if small else 2**24,), dtype=torch.int32)
    floats = x.float()
    return Case(
        (x,), _near(x.bincount(minlength=256), 0), peers={"PyTorch": lambda _: floats.histc(256, 0, 256)}
    )


def dropout(small: bool) -> Case:
    x = (1 + torch.rand(2**12 if small else 2**26)).bfloat16()

    def check(y: Tensor) -> str | None:
        share = (y == 0).double().mean()
        if abs(share - DROPPED) > 2 * len(x) ** -0.5:
            return f"{share:.3f} of the elements are dropped"
        return _near(x.float() / (1 - DROPPED) * (y != 0), 3e-3)(y)

    return Case((x,), check, (DROPPED, 1), {"PyTorch": partial(functional.dropout, p=DROPPED)})


def gated_linear_attention(small: bool) -> Case:
    shape = (1, 128, 128) if small else (128, 4096, 128)
    q, k, v = (_normal(*shape, scale=0.3) for _ in "qkv")
    log_gates, state, expected = functional.logsigmoid(torch.randn(shape)) / 16, torch.zeros(128, 128), []
    for query, key, value, gate in zip(q[0].float(), k[0].float(), v[0].float(), log_gates[0].exp()):
        state = state * gate[:, None] + key[:, None] * value
        expected.append(query @ state)
    return Case((q, k, v, log_gates), _near(torch.stack(expected)[None], 1e-2))


def prefix_sums(small: bool) -> Case:
    x = torch.randint(8, (20000 if small else 2**25,), dtype=torch.int32)
    return Case(
        (x,), _near(x.cumsum(0), 0), peers={"PyTorch": partial(torch.cumsum, dim=0, dtype=torch.int32)}
    )


def column_sums(small: bool) -> Case:
    x = torch.randn((600, 40) if small else (8192, 4096))
    return Case((x,), _near(x.double().sum(0), 1e-5), peers={"PyTorch": partial(torch.sum, dim=0)})


CASES: dict[str, Callable[[bool], Case]] = {
    make.__name__: make
    for make in (
        *(paged_decoding, expert_matmul, recurrence_by_scan, recurrence_by_steps, histogram, dropout),
        *(gated_linear_attention, prefix_sums, column_sums),
    )
}


def optimisers(small: bool) -> tuple[list[list[Tensor]], torch.optim.AdamW]:
    """The four lists for `adamw`, and PyTorch's optimiser on a copy. They are the tensors of a small GPT."""
    layer = [768 * 2304, 2304, 768 * 768, 768, 768 * 3072, 3072, 3072 * 768, *[768] * 5]
    sizes = [3000, 8, 40] if small else layer * 12 + [768] * 2
    lists = [[make(size) for size in sizes] for make in (torch.randn, torch.randn, torch.zeros, torch.zeros)]
    leaves = [x.clone().requires_grad_() for x in lists[0]]
    for leaf, gradient in zip(leaves, lists[1]):
        leaf.grad = gradient.clone()
    return lists, torch.optim.AdamW(leaves, RATE, weight_decay=DECAY, fused=True, capturable=not small)


def disagreement(weights: list[Tensor], peer: torch.optim.AdamW) -> str | None:
    return _near(torch.cat(peer.param_groups[0]["params"]).detach(), 1e-6)(torch.cat(weights))


def _row(name: str, scores: Mapping[str, Any], inputs: Inputs) -> Row:
    best = min((x for x in scores if x != "ours"), key=lambda x: scores[x].burst or float("inf"), default="")
    return compared(
        name, scores, sum(x.nbytes for x in inputs) / 1e12, "TB/s of inputs", {"ratio": ("ours", best)}
    )


def _race(name: str, quick: bool) -> Row:
    with torch.device("cuda"):
        case = CASES[name](False)
    functions = {"ours": getattr(kernels, name)}
    if find_spec("triton") and (peer := getattr(import_module(".plain_peers", __package__), name, None)):
        functions["Triton"] = peer
    contestants = {who: lambda *x, call=call: call(*x, *case.settings) for who, call in functions.items()}
    copies = [case.inputs, tuple(x.clone() for x in case.inputs)]  # Together they overflow the L2 cache.
    return _row(name, contest({**contestants, **case.peers}, copies, case.check, quick), case.inputs)


def _adamw(quick: bool) -> Row:
    """Each call changes the weights, so one step is checked before the timing."""
    with torch.device("cuda"):
        lists, peer = optimisers(small=False)
    steps: dict[str, Any] = {"ours": partial(kernels.adamw, *lists, 1, RATE, DECAY), "PyTorch": peer.step}
    for step in steps.values():
        step()
    if failure := disagreement(lists[0], peer):
        return {"case": "adamw", "failure": f"ours: {failure}"}
    scores = contest({}, [()], lambda _: None, quick, yardsticks=steps)
    return _row("adamw", scores, tuple(x for tensors in lists for x in tensors))


def rows(quick: bool) -> Iterator[Row]:
    for name in with_progress("language", [*CASES, "adamw"]):
        torch.manual_seed(0)
        yield _race(name, quick) if name in CASES else _adamw(quick)
